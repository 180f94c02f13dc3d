"""A model's inputs, with their sizes as symbols."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from onnx import GraphProto, ValueInfoProto

from tenjit.dialect import Graph, Tensor, TensorType
from tenjit.dialect.dims import Symbol
from tenjit.dialect.types import DType
from tenjit.errors import Error, ModelError, UnsupportedError
from tenjit.frontends.onnx.errors import within
from tenjit.frontends.onnx.files import ELEMENT_TYPES, element_type

#: The name, element type and shape of an input or output.
Declaration: TypeAlias = tuple[str, DType, tuple[int | str, ...]]


def true_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """An input that has an initializer is a constant."""
    stored = {proto.name for proto in graph.initializer}
    return [info for info in graph.input if info.name not in stored]


def declare_inputs(
    graph: Graph, inputs: Sequence[ValueInfoProto], pinned: Mapping[str, int]
) -> dict[str, Tensor]:
    named = {size.dim_param for info in inputs for size in info.type.tensor_type.shape.dim}
    types: dict[str, TensorType] = {}
    labels: dict[str, None] = {}
    for info in inputs:
        with within(f"input {info.name!r}"):
            if not info.name or info.name in types:
                raise ModelError("expected a name of its own")
            sizes = _declared_sizes(info, named)
            labels |= dict.fromkeys(size for size in sizes if isinstance(size, str))
            fixed = (pinned.get(size, size) if isinstance(size, str) else size for size in sizes)
            shape = tuple(graph.symbol(size) if isinstance(size, str) else size for size in fixed)
            dtype = element_type(info.type.tensor_type.elem_type)
            types[info.name] = TensorType(shape, dtype)
    if unknown := [label for label in pinned if label not in labels]:
        known = ", ".join(map(repr, labels)) or "none"
        raise Error(f"there is no dimension {unknown[0]!r} to pin; the inputs have {known}")
    return graph.add_inputs(types)


def declared_signature(
    source: GraphProto, pinned: Mapping[str, int]
) -> tuple[list[Declaration], list[Declaration]]:
    """The inputs and outputs, without tracing. An output that declares no type holds objects."""
    graph = Graph()
    inputs: list[Declaration] = [
        (name, x.dtype, tuple(graph.labels[n] if isinstance(n, Symbol) else n for n in x.shape))  # type: ignore[misc]
        for name, x in declare_inputs(graph, true_inputs(source), pinned).items()
    ]
    outputs = []
    for info in source.output:
        declared = info.type.tensor_type
        sizes = _declared_sizes(info, set()) if declared.HasField("shape") else []
        outputs.append(
            (info.name, ELEMENT_TYPES.get(declared.elem_type, np.dtype(object)), (*sizes,))
        )
    return inputs, outputs


def _declared_sizes(info: ValueInfoProto, named: set[str]) -> list[int | str]:
    """An integer or a label for each axis. An axis without either gets a label not in `named`."""
    if (kind := info.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(f"expected a tensor, got {kind or 'no type'}")
    if not info.type.tensor_type.HasField("shape"):
        raise UnsupportedError("expected a shape: the rank of an input must be declared")
    sizes: list[int | str] = []
    for axis, size in enumerate(info.type.tensor_type.shape.dim):
        if size.HasField("dim_value") and size.dim_value >= 0:
            sizes.append(size.dim_value)
        elif size.dim_param not in ("", "?", "-1"):
            sizes.append(size.dim_param)
        else:
            label = f"{info.name}_{axis}"
            while label in named:
                label += "_"
            named.add(label)
            sizes.append(label)
    return sizes
