"""Runs a graph with NumPy. It folds constants, and is the oracle that passes are tested against."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from tenjit.dialect import dims, indexing, ops
from tenjit.dialect.composites import Composite
from tenjit.dialect.dims import Dim, Expr, Variable
from tenjit.dialect.graph import Graph
from tenjit.dialect.types import Array, TensorType
from tenjit.errors import InputError


def evaluate(op: ops.Op, *arrays: Array) -> Array:
    """The result of one op whose attributes hold no symbols."""
    types = [TensorType(array.shape, array.dtype) for array in arrays]
    if isinstance(op, Composite):
        graph = Graph()
        inputs = [graph.add_input(name, type) for name, type in zip(op.operands, types)]
        graph.set_outputs({"result": op.expand(*inputs)})
        return interpret(graph, arrays)[0]
    with np.errstate(all="ignore"):
        return np.asarray(op.evaluate(*arrays)).astype(op.infer(*types).dtype, copy=False)


def specialize(op: ops.Op, sizes: Mapping[Variable, Dim]) -> ops.Op:
    """`op` with values in place of its symbols."""

    def bind(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(bind, value))
        return dims.substitute(value, sizes) if isinstance(value, Expr) else value

    fields = {f.name: bind(getattr(op, f.name)) for f in dataclasses.fields(op)}  # type: ignore[arg-type]
    if isinstance(op, ops.View):
        renamed = zip(indexing.identity(op.shape), indexing.identity(fields["shape"]))
        values = {**sizes, **{old: new for old, new in renamed if isinstance(old, Variable)}}
        fields["index"] = tuple(dims.substitute(entry, values) for entry in op.index)
    return type(op)(**fields)


def interpret(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of `graph`, at any stage before code generation."""
    sizes: dict[Variable, Dim] = {}
    values: dict[ir.Value, Array] = {}
    for name, tensor, array in zip(graph.input_names, graph.inputs, inputs, strict=True):
        given = zip(tensor.shape, array.shape)
        expected = [sizes.setdefault(d, n) if isinstance(d, Variable) else d for d, n in given]
        if (array.dtype, array.ndim, [*array.shape]) != (tensor.dtype, tensor.rank, expected):
            raise InputError(f"input {name!r} must be {tensor.type}")
        values[tensor.value] = array
    for requirement, _ in graph.requirements():
        specialize(requirement, sizes).evaluate()

    def run(block: ir.Block) -> list[Array]:
        *body, terminator = (op.operation for op in block.operations)
        for operation in body:
            if operation.regions:
                values.update(zip(operation.results, run(operation.regions[0].blocks[0])))
            elif operation.results:
                op = graph.codec.decode_op(operation)
                operands = [values[operand] for operand in operation.operands]
                values[operation.result] = (
                    graph.weights[op.key]
                    if isinstance(op, ops.Weight)
                    else evaluate(specialize(op, sizes), *operands)
                )
        return [values[operand] for operand in terminator.operands]

    return run(graph.body)
