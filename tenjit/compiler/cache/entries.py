"""An artifact as the cache stores it."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

from tenjit.compiler.cache.records import Bytes
from tenjit.compiler.cache.store import ENTRY, Store
from tenjit.compiler.target import Target
from tenjit.runtime.artifact import Artifact
from tenjit.runtime.compiled_model import CompiledModel
from tenjit.runtime.model import Model


class CachedArtifact(Artifact):
    """One that this process did not compile."""


def is_cached(model: Model) -> bool:
    return isinstance(model, CompiledModel) and isinstance(model._artifact, CachedArtifact)


def save(store: Store, key: str, artifact: Artifact) -> None:
    fields = {field.name: getattr(artifact, field.name) for field in dataclasses.fields(artifact)}
    # As arrays, the texts stay in the file until they are asked for.
    fields["stages"] = {
        stage: np.frombuffer(text().encode(), np.uint8)
        for stage, text in artifact.stages.items()
        if stage != "asm"  # That would take as long as the object code did.
    }
    try:
        store.put(key + ENTRY, fields)
    except OSError as error:
        store.warn(error.strerror)


def load(store: Store, key: str, target: Target) -> CachedArtifact | None:
    if (fields := store.get(key + ENTRY)) is None:
        return None
    stages = {stage: partial(_text, content) for stage, content in fields["stages"].items()}
    stages["asm"] = partial(_assembly, stages["llvm"], target)
    return CachedArtifact(**fields | {"stages": stages})


def _text(content: Bytes) -> str:
    return content.tobytes().decode()


def _assembly(llvm_ir: Callable[[], str], target: Target) -> str:
    from tenjit.compiler.codegen import native

    return native.to_assembly(llvm_ir(), target)
