"""The compile cache: keeps artifacts between processes. A hit imports neither MLIR nor ONNX.

`Entry` is the interface. `keys` names a compilation, `manifest` avoids hashing unchanged model
files again, and `store` manages the folder and its files.
"""

import dataclasses
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tenjit.compiler.cache import keys
from tenjit.compiler.cache.manifest import Manifest
from tenjit.compiler.cache.store import ENTRY, PendingFile, Store
from tenjit.options import Options
from tenjit.runtime.artifact import Artifact
from tenjit.runtime.model import Model
from tenjit.target import Target, find_target


@dataclasses.dataclass(frozen=True)
class CachedArtifact(Artifact):
    """An artifact that this process loaded and did not compile."""

    #: The plain values that were saved with it.
    metadata: Any = None


def is_cached(model: Model) -> bool:
    return isinstance(model.executable.artifact, CachedArtifact)


def open_store(options: Options) -> Store | None:
    """None if the cache is switched off, or its folder cannot be used."""
    return store if options.cache and (store := Store()).open() else None


class Entry:
    """The cache's entry for one compilation. With the cache off, it loads and saves nothing."""

    def __init__(
        self, digest: Callable[[], str | None], manifests: Sequence[Manifest], options: Options
    ) -> None:
        """`digest` hashes the source, or gives None if it cannot. `manifests` list its files."""
        store = manifests[0].store if manifests else open_store(options)
        content = digest() if store else None
        self._store = store if content else None
        self._name = keys.of_compilation(content, options) + ENTRY if content else ""
        self._manifests, self._target = manifests, find_target(options.target)

    def load(self) -> CachedArtifact | None:
        if not self._store or os.environ.get("TENJIT_DUMP"):  # A dump needs a compilation.
            return None
        if (fields := self._store.get(self._name)) is None:
            return None
        for manifest in self._manifests:
            manifest.save()
        stages = {stage: partial(_unpack, packed) for stage, packed in fields["stages"].items()}
        if fields["device"] == "cpu":
            stages["asm"] = partial(_assembly, stages["llvm"], self._target)
        return CachedArtifact(**fields | {"stages": stages})

    @contextmanager
    def saving(self) -> Iterator[Callable[..., None]]:
        """Yields `save(artifact, metadata=None)`.

        Weights that are packed inside the block go straight to the file, while LLVM is still
        running. The artifact maps them from there, as one that is loaded later does.
        """
        if not self._store:
            yield lambda artifact, metadata=None: None
            return
        from tenjit.codegen.host.weights import weights_kept_in

        with self._store.create(self._name) as file, weights_kept_in(file.begin):
            yield partial(self._save, self._store, file)

    def _save(
        self, store: Store, file: PendingFile, artifact: Artifact, metadata: Any = None
    ) -> None:
        if not all(manifest.confirm() for manifest in self._manifests):
            return  # The model's files changed during the compilation.
        if keys.of_compiler() != keys.COMPILER:
            return  # So did tenjit. It is imported piece by piece, so two versions may have run.
        fields = {f.name: getattr(artifact, f.name) for f in dataclasses.fields(artifact)}
        fields["stages"] = {
            stage: _pack(text)
            for stage, text in artifact.stages.items()
            if stage != "asm"  # That would take as long as the object code did.
        }
        try:
            file.finish(fields | {"metadata": metadata})
        except OSError as error:
            store.warn(error.strerror)


def _pack(stage: Callable[[], str]) -> bytes | tuple[bytes, ...]:
    """A stage in few bytes, as the checksum makes every byte of an entry resident."""
    from tenjit.codegen.native import Bytecode

    return stage.modules if isinstance(stage, Bytecode) else zlib.compress(stage().encode(), 1)


def _unpack(packed: bytes | tuple[bytes, ...]) -> str:
    if isinstance(packed, bytes):
        return zlib.decompress(packed).decode()
    from tenjit.codegen.native import Bytecode

    return Bytecode(packed)()


def _assembly(llvm_ir: Callable[[], str], target: Target) -> str:
    from tenjit.codegen import native

    return native.to_assembly(llvm_ir(), target)
