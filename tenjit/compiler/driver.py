"""The compiler's driver: takes a source through the cache and the pipeline to an executable."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenjit import hub
from tenjit.compiler import auto, cache, progress
from tenjit.compiler.cache import keys
from tenjit.compiler.cache.manifest import Manifest
from tenjit.compiler.cache.store import Store
from tenjit.compiler.garbage import rare_collections
from tenjit.compiler.sources import Source, TracedGraph
from tenjit.errors import ModelError
from tenjit.options import Options
from tenjit.runtime import link
from tenjit.runtime.artifact import Artifact
from tenjit.runtime.executable import Executable
from tenjit.runtime.linked import LinkedExecutable, release_llvm
from tenjit.runtime.model import Model

if TYPE_CHECKING:
    from tenjit.dialect import Graph


def compile_source(source: Source, options: Options, examples: Iterable[Any] = ()) -> Executable:
    """`examples` are inputs like those to come. They help `device="auto"` to choose."""
    if options.device == "auto":
        return _compile_for_auto(source, options, examples)
    return link(_build(source, options), options.threads)


def _build(source: Source, options: Options) -> Artifact:
    options = options.resolved()
    entry = cache.Entry(source.digest, source.manifests, options)
    if artifact := entry.load():
        return artifact
    with rare_collections(), entry.saving() as save, progress.shown(source.title):
        from tenjit.compiler import pipeline  # Only now, as it loads MLIR.

        compiled = pipeline.build(source.import_graph(), options)
        save(compiled)
    return compiled


def compile_graph(
    graph: "Graph", title: str, options: Options, examples: Iterable[Any] = ()
) -> Executable:
    """`compile_source` for a traced graph, which the passes change."""
    return compile_source(TracedGraph(graph, title), options, examples)


def _compile_for_auto(source: Source, options: Options, examples: Iterable[Any]) -> Executable:
    """Compile for the likelier device now, and for the other when a call first needs it."""
    if not auto.has_gpu(options):
        on_cpu = link(_build(source, options.on("cpu")), options.threads)
        return auto.AutoExecutable(on_cpu, options)
    graph = source.snapshot()

    def build_for(device: str) -> LinkedExecutable:
        return link(_build(TracedGraph(graph.copy(), title), options.on(device)), options.threads)

    title, first = source.title, auto.likely_device(graph, options, examples)
    other = "cpu" if first == "cuda" else "cuda"
    return auto.AutoExecutable(build_for(first), options, lambda: build_for(other))


def compile_derived(
    files: Sequence[str | os.PathLike[str]],
    key: Hashable,
    build: Callable[[list[Path], dict[str, Any]], tuple[Model, Any]],
    keywords: Mapping[str, Any],
) -> tuple[Model, Any]:
    """Cache a model that a program derives from files, as `tenjit.llm` does from a checkpoint.

    `build` takes the local files and the options to compile with, and returns the model and plain
    values to keep with it. It is skipped while the files, `key` and the options are unchanged.
    The model takes and returns flat arrays. One device serves all its calls, so "auto" means the
    GPU if there is one.
    """
    options = Options.from_keywords(keywords)
    if options.device == "auto":
        options = options.on("cuda" if auto.has_gpu(options) else "cpu")
    options, paths = options.resolved(), list(map(hub.fetch, files))
    store = cache.open_store(options)
    manifests = [_manifest(store, path) for path in paths] if store else []
    entry = cache.Entry(
        lambda: keys.digest([manifest.digest() for manifest in manifests], key), manifests, options
    )
    release_llvm()  # Before the weights come in.
    if found := entry.load():
        return Model(link(found, options.threads)), found.metadata
    with rare_collections(), entry.saving() as save, progress.shown(os.path.basename(files[0])):
        model, metadata = build(paths, {**keywords, "device": options.device, "cache": False})
        artifact = model.executable.artifact
        assert artifact
        save(artifact, metadata)
    return Model(link(artifact, options.threads)), metadata


def _manifest(store: Store, path: Path) -> Manifest:
    try:
        manifest = Manifest(store, path)
        manifest.revalidate()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    return manifest
