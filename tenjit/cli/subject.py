"""What `explain` and `check` work on: a model's imported graph, and inputs for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tenjit import hub
from tenjit.cli.data import Arrays, complete_inputs
from tenjit.compiler.sources import download
from tenjit.dialect import Graph
from tenjit.errors import InputError, UnsupportedError, ValuesNeeded
from tenjit.jit.torch import is_exported, require_torch
from tenjit.options import Options
from tenjit.runtime.artifact import TensorInfo
from tenjit.runtime.inputs import Array, Binder, as_array, as_arrays, bind_sizes


def read(
    source: str, options: Options, given: Arrays, sizes: Mapping[str, int], varied: bool = False
) -> tuple[Graph, list[Array], dict[str, Any]]:
    """The graph of `source`, its inputs in order, and the first keys of the JSON."""
    if is_exported(source):
        graph = _exported(source, options)
    else:
        graph = _onnx(download(source, options), options, given)
    labels: dict[Any, Any] = graph.labels
    infos = [
        TensorInfo(name, x.dtype, tuple(labels.get(size, size) for size in x.shape))
        for name, x in zip(graph.input_names, graph.inputs)
    ]
    feeds, figures = complete_inputs(infos, given, sizes, varied)
    arrays = as_arrays(infos, Binder(infos).bind((), feeds))
    bind_sizes(infos, [array.shape for array in arrays])
    return graph, arrays, {"model": source} | figures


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
            for name, dtype, shape in declared_signature(source.model.graph, options.dims)[0]:
                if name in need.names:
                    values[name] = as_array(TensorInfo(name, dtype, shape), given[name])
        except UnsupportedError:
            if len(found := all_unsupported(source, options.dims)) < 2:
                raise
            heading = f"{source.title}: these are not supported:"
            raise UnsupportedError("\n  ".join([heading, *found])) from None
