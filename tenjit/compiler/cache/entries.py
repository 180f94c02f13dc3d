"""An artifact as the cache stores it."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tenjit.compiler.cache.store import ENTRY, Draft, Store
from tenjit.runtime.artifact import Artifact
from tenjit.runtime.model import Model
from tenjit.target import Target


@dataclasses.dataclass(frozen=True)
class CachedArtifact(Artifact):
    """One that this process did not compile."""

    #: The plain values that were saved with it.
    notes: Any = None


def is_cached(model: Model) -> bool:
    return isinstance(model.executable.artifact, CachedArtifact)


@contextmanager
def saving(store: Store, key: str) -> Iterator[Callable[..., None]]:
    """Gives `save(artifact, notes=None)`. Weights that are packed meanwhile are written at once."""
    from tenjit.codegen import weights

    with store.draft(key + ENTRY) as draft, weights.sent_to(draft.begin):
        yield partial(_save, store, draft)


def _save(store: Store, draft: Draft, artifact: Artifact, notes: Any = None) -> None:
    fields = {field.name: getattr(artifact, field.name) for field in dataclasses.fields(artifact)}
    # Compressed, as the checksum makes every byte of an entry resident.
    fields["stages"] = {
        stage: zlib.compress(text().encode(), level=1)
        for stage, text in artifact.stages.items()
        if stage != "asm"  # That would take as long as the object code did.
    }
    try:
        draft.finish(fields | {"notes": notes})
    except OSError as error:
        store.warn(error.strerror)


def load(store: Store, key: str, target: Target) -> CachedArtifact | None:
    if (fields := store.get(key + ENTRY)) is None:
        return None
    stages = {stage: partial(_text, content) for stage, content in fields["stages"].items()}
    if fields["device"] == "cpu":
        stages["asm"] = partial(_assembly, stages["llvm"], target)
    return CachedArtifact(**fields | {"stages": stages})


def _text(content: bytes) -> str:
    return zlib.decompress(content).decode()


def _assembly(llvm_ir: Callable[[], str], target: Target) -> str:
    from tenjit.codegen import native

    return native.to_assembly(llvm_ir(), target)
