"""Gives the artifact for each kind of source: from the cache, or else by compiling it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tenjit.compiler import progress
from tenjit.compiler.cache import entries, keys
from tenjit.compiler.cache.manifest import Manifest
from tenjit.compiler.cache.store import Store
from tenjit.frontends import hub
from tenjit.options import Options
from tenjit.runtime.artifact import Artifact
from tenjit.target import find_target

if TYPE_CHECKING:
    from onnx import ModelProto

    from tenjit.dialect import Graph


def for_graph(graph: "Graph", title: str, options: Options) -> Artifact:
    """`graph` is used up."""
    if store := _store(options):
        return _cached(store, keys.of_graph(graph), lambda: graph, title, options)
    return _compiled(lambda: graph, title, options)


def for_proto(model: "ModelProto", options: Options) -> Artifact:
    from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

    read, title = reader(model, options), "a model"
    if not (store := _store(options)):
        return _compiled(read, title, options)
    try:
        content = keys.digest(model.SerializeToString(deterministic=True))
    except (EncodeError, ValueError):  # Protobuf stops at 2 GB.
        return for_graph(read(), title, options)
    return _cached(store, content, read, title, options)


def for_file(source: str | os.PathLike[str], options: Options) -> Artifact:
    store = _store(options)
    path, manifest = _fetch(source, store)
    read = reader(path, options)
    if not (store and manifest):
        return _compiled(read, path.name, options)
    artifact = _cached(store, manifest.digest(), read, path.name, options, manifest.confirm)
    if isinstance(artifact, entries.CachedArtifact):
        manifest.save()
    return artifact


def download(source: str | os.PathLike[str], options: Options) -> Path:
    """As `hub.resolve`, but without parsing a model that was compiled before."""
    has_data = hub.is_remote(source) and os.fspath(source).endswith(".onnx")
    return _fetch(source, _store(options) if has_data else None)[0]


def _store(options: Options) -> Store | None:
    return store if options.cache and (store := Store()).open() else None


def _fetch(source: str | os.PathLike[str], store: Store | None) -> tuple[Path, Manifest | None]:
    """The local file, with its data files beside it, and what they hold if that can be told."""
    if store is None:
        return hub.resolve(source), None
    path = hub.fetch(source)
    try:
        manifest = Manifest(store, path)
        if not manifest.recall():
            manifest.add(hub.fetch_data(source, path))
    except OSError:  # It is for the importer to say what is wrong, if anything is.
        return path, None
    return path, manifest


def reader(source: "Path | ModelProto", options: Options) -> Callable[[], "Graph"]:
    def read() -> "Graph":
        from tenjit.frontends.onnx import import_onnx

        return import_onnx(source, options.dims)

    return read


def _cached(
    store: Store,
    content: str,
    read: Callable[[], "Graph"],
    title: str,
    options: Options,
    unchanged: Callable[[], bool] = lambda: True,
) -> Artifact:
    """`content` is the source's digest. After a compile, `unchanged` says if it still holds."""
    options = options.settled()
    key = keys.of_compilation(content, options)
    dumping = os.environ.get("TENJIT_DUMP")
    if not dumping and (found := entries.load(store, key, find_target(options.target))):
        return found
    with entries.saving(store, key) as save:
        artifact = _compiled(read, title, options)
        # The compiler is imported piece by piece, so an upgrade under a running process mixes two.
        if unchanged() and keys.of_compiler() == keys.COMPILER:
            save(artifact)
    return artifact


def _compiled(read: Callable[[], "Graph"], title: str, options: Options) -> Artifact:
    with progress.shown(title):
        progress.step("import")
        from tenjit.compiler.pipeline import build

        return build(read(), options)
