"""The cache for a model that a program derives from files, such as a language model."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tenjit.compiler import auto, progress
from tenjit.compiler.cache import entries, keys
from tenjit.compiler.cache.manifest import Manifest
from tenjit.compiler.cache.store import Store
from tenjit.errors import ModelError
from tenjit.frontends import hub
from tenjit.options import Options
from tenjit.runtime.linked import link
from tenjit.runtime.model import Model
from tenjit.runtime.pages import release_llvm
from tenjit.target import find_target

#: From the local files and the options to compile with, to a model and notes of plain values.
Build = Callable[[list[Path], dict[str, Any]], tuple[Model, Any]]


def for_files(
    sources: Sequence[str | os.PathLike[str]],
    key: Hashable,
    build: Build,
    options: Mapping[str, Any],
) -> tuple[Model, Any]:
    """What `build` gives. While the files, `key` and the options stand, it is not called again.

    The model takes and gives plain arrays, in the order of its signature. One device serves all
    calls, so "auto" is the GPU if there is one.
    """
    chosen = Options.from_keywords(options)
    if chosen.device == "auto":
        chosen = auto.on("cuda" if auto.has_gpu(chosen) else "cpu", chosen)
    chosen, paths = chosen.settled(), list(map(hub.fetch, sources))
    store = Store()
    manifests = [_manifest(store, p) for p in paths] if chosen.cache and store.open() else []
    content = keys.digest([manifest.digest() for manifest in manifests], key)
    name = keys.of_compilation(content, chosen)
    release_llvm()  # Before the weights come in.
    searched = manifests and not os.environ.get("TENJIT_DUMP")
    if searched and (found := entries.load(store, name, find_target(chosen.target))):
        for manifest in manifests:
            manifest.save()
        return Model(link(found, chosen.threads)), found.notes

    with progress.shown(os.path.basename(sources[0])):
        progress.step("import")
        model, notes = build(paths, {**options, "device": chosen.device, "cache": False})
    artifact = model.executable.artifact
    assert artifact
    unchanged = manifests and all(manifest.confirm() for manifest in manifests)
    if unchanged and keys.of_compiler() == keys.COMPILER:
        with entries.saving(store, name) as save:
            save(artifact, notes)
    return Model(link(artifact, chosen.threads)), notes


def _manifest(store: Store, path: Path) -> Manifest:
    try:
        manifest = Manifest(store, path)
        manifest.recall()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    return manifest
