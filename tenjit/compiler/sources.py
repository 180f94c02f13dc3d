"""The things that can be compiled. Each has a digest for the cache, and imports to a `tj` graph.

A front end is imported only when its graph is asked for, so a cache hit does without.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tenjit import hub
from tenjit.compiler import cache
from tenjit.compiler.cache import keys
from tenjit.compiler.cache.manifest import Manifest
from tenjit.options import Options

if TYPE_CHECKING:
    from onnx import ModelProto

    from tenjit.dialect import Graph
    from tenjit.frontends.onnx.files import ParsedModel


class Source(ABC):
    #: What the progress line calls it.
    title: str
    #: The manifests of the files that it is read from.
    manifests: Sequence[Manifest] = ()

    @abstractmethod
    def digest(self) -> str | None:
        """A hash of its content. None if it has none that lasts, as with a pipe."""

    @abstractmethod
    def import_graph(self) -> "Graph":
        """A graph that the caller may change."""

    def snapshot(self) -> "Graph":
        """Like `import_graph`, but independent of any file, for a much later compilation."""
        return self.import_graph()


class TracedGraph(Source):
    """A graph that exists already, such as a traced function's. Compiling it changes it."""

    def __init__(self, graph: "Graph", title: str) -> None:
        self._graph, self.title = graph, title

    def digest(self) -> str:
        return keys.of_graph(self._graph)

    def import_graph(self) -> "Graph":
        return self._graph


class OnnxSource(Source):
    def __init__(self, model: "Path | ModelProto", options: Options) -> None:
        self.model, self._dims = model, options.dims

    def import_graph(self) -> "Graph":
        return self._import(self.model)

    def snapshot(self) -> "Graph":
        from tenjit.frontends.onnx.files import ParsedModel

        return self._import(ParsedModel.read(self.model).in_memory())

    def _import(self, model: "Path | ModelProto | ParsedModel") -> "Graph":
        from tenjit.frontends.onnx import import_onnx

        return import_onnx(model, self._dims)


class OnnxProto(OnnxSource):
    model: "ModelProto"
    title = "a model"
    #: The graph that was imported only to hash it. It serves the next request.
    _spare: "Graph | None" = None

    def import_graph(self) -> "Graph":
        graph, self._spare = self._spare, None
        return graph or super().import_graph()

    def digest(self) -> str:
        from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

        try:
            return keys.digest(self.model.SerializeToString(deterministic=True))
        except (EncodeError, ValueError):  # Protobuf stops at 2 GB.
            self._spare = self.import_graph()
            return keys.of_graph(self._spare)


class OnnxFile(OnnxSource):
    """A path or a Hub address. Making one downloads the model and its external data."""

    model: Path
    #: The model, if it was parsed to find its data files. It serves the next import.
    _parsed: "ParsedModel | None" = None

    def __init__(self, address: str | os.PathLike[str], options: Options) -> None:
        super().__init__(hub.fetch(address), options)
        self.title = self.model.name
        if store := cache.open_store(options):
            try:
                manifest = Manifest(store, self.model)
                if manifest.is_new:
                    self._hash_beside_imports(manifest, address)
                elif not manifest.revalidate():  # An unchanged model is not even parsed.
                    manifest.add(self._data_files(address))
                self.manifests = [manifest]
            except OSError:
                pass  # It is for the importer to say what is wrong, if anything is.
        elif hub.is_remote(address):
            self._data_files(address)

    def digest(self) -> str | None:
        return self.manifests[0].digest() if self.manifests else None

    def import_graph(self) -> "Graph":
        parsed, self._parsed = self._parsed, None
        return self._import(parsed or self.model)

    def _hash_beside_imports(self, manifest: Manifest, address: str | os.PathLike[str]) -> None:
        """A new model will hardly be in the cache, so the compiler loads while a thread hashes."""
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as worker:
            read = worker.submit(lambda: (manifest.revalidate(), self.model.read_bytes()))
            import tenjit.frontends.onnx

            hashed = worker.submit(manifest.add, self._data_files(address, read.result()[1]))
            import tenjit.compiler.pipeline  # noqa: F401

            hashed.result()

    def _data_files(
        self, address: str | os.PathLike[str], content: bytes | None = None
    ) -> list[str]:
        from tenjit.frontends.onnx.files import ParsedModel

        self._parsed = ParsedModel.read(self.model, content)
        return fetch_external_data(address, self._parsed.model)


def fetch_external_data(address: str | os.PathLike[str], model: "Path | ModelProto") -> list[str]:
    """The data files that the ONNX `model` names. If it came from the Hub, so do they."""
    from tenjit.frontends.onnx.files import data_locations, load_model

    locations = data_locations(load_model(model) if isinstance(model, Path) else model)
    for location in locations if hub.is_remote(address) else ():
        hub.fetch_beside(address, location)
    return locations


def download(address: str | os.PathLike[str], options: Options) -> Path:
    """The local file of any kind of model, with the data files of an ONNX model beside it."""
    may_have_data = hub.is_remote(address) and os.fspath(address).endswith(".onnx")
    return OnnxFile(address, options).model if may_have_data else hub.fetch(address)
