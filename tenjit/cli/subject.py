"""What `explain` and `check` work on: a model's imported graph, and inputs for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tenjit import hub
from tenjit.cli.data import Arrays, choose_sizes, make_inputs, sizes_of
from tenjit.compiler.sources import download
from tenjit.dialect import Graph
from tenjit.errors import InputError, UnsupportedError, ValuesNeeded
from tenjit.jit.torch import is_exported, require_torch
from tenjit.options import Options
from tenjit.runtime.artifact import TensorInfo
from tenjit.runtime.inputs import Array, Binder, as_array, as_arrays, bind_sizes


@dataclass(frozen=True)
class Subject:
    source: str
    graph: Graph
    #: In the order of the signature.
    inputs: list[Array]
    sizes: dict[str, int]
    made_up: list[str]

    def figures(self) -> dict[str, Any]:
        """The first keys of the JSON."""
        return {"model": self.source, "sizes": self.sizes, "made_up_inputs": self.made_up}

    def heading(self) -> dict[str, str]:
        """The same for the text and the page."""
        return {
            "model": self.source,
            "made-up inputs": ", ".join(self.made_up),
            "sizes": ", ".join(f"{name}={size}" for name, size in self.sizes.items()),
        }


def read(
    source: str, options: Options, given: Arrays, sizes: Mapping[str, int], varied: bool = False
) -> Subject:
    """Import `source`, and make up the inputs that are not `given`."""
    if is_exported(source):
        graph = _exported(source, options)
    else:
        graph = _onnx(download(source, options), options, given)
    labels: dict[Any, Any] = graph.labels
    infos = [
        TensorInfo(name, x.dtype, tuple(labels.get(size, size) for size in x.shape))
        for name, x in zip(graph.input_names, graph.inputs)
    ]
    chosen = choose_sizes(infos, {**sizes, **sizes_of(infos, given)})
    missing = [info for info in infos if info.name not in given]
    feeds = given | make_inputs(missing, chosen, varied)
    arrays = as_arrays(infos, Binder(infos).bind((), feeds))
    bind_sizes(infos, [array.shape for array in arrays])
    return Subject(source, graph, arrays, chosen, [info.name for info in missing])


def _exported(source: str, options: Options) -> Graph:
    require_torch(source)
    from tenjit.jit.torch.snapshot import Exported, load_program

    return Exported(load_program(hub.fetch(source)), Path(source).name, options.dims).graph


def _onnx(path: Path, options: Options, given: Arrays) -> Graph:
    """Import with the values of inputs that must be constants. A failure lists all that is
    unsupported, and not just the first op."""
    from tenjit.frontends.onnx import import_onnx
    from tenjit.frontends.onnx.files import ParsedModel
    from tenjit.frontends.onnx.importer import all_unsupported, declared_signature

    source = ParsedModel.read(path)
    values: Arrays = {}
    while True:
        try:
            return import_onnx(source, options.dims, values)
        except ValuesNeeded as need:
            if absent := [name for name in need.names if name not in given]:
                raise InputError(f"{need}: give {absent[0]!r} with --input") from None
            for name, *rest in declared_signature(source.model.graph, options.dims)[0]:
                if name in need.names:
                    values[name] = as_array(TensorInfo(name, *rest), given[name])  # type: ignore[arg-type]
        except UnsupportedError:
            if len(found := all_unsupported(source, options.dims)) < 2:
                raise
            heading = f"{source.title}: these are not supported:"
            raise UnsupportedError("\n  ".join([heading, *found])) from None
