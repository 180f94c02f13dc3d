"""Runs a graph with NumPy. It folds constants, and is the oracle that passes are tested against."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mlir import ir

from tenjit.dialect import dims, indexing, ops
from tenjit.dialect.blocks import segments, terminator_of, turn_of
from tenjit.dialect.composites import Composite
from tenjit.dialect.dims import Dim, Expr, Variable
from tenjit.dialect.graph import Graph
from tenjit.dialect.types import INT64, Array, TensorType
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


def interpret(graph: Graph, inputs: Sequence[Array], seed: int = 0) -> list[Array]:
    """The outputs of `graph`, at any stage before code generation."""
    return Interpreter(graph, seed).run(inputs)


class Interpreter:
    def __init__(self, graph: Graph, seed: int = 0) -> None:
        self.graph, self.seed = graph, seed
        self.sizes: dict[Variable, Dim] = {}
        self.values: dict[ir.Value, Any] = {}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        graph, sizes = self.graph, self.sizes
        for name, tensor, array in zip(graph.input_names, graph.inputs, inputs, strict=True):
            given = zip(tensor.shape, array.shape)
            expected = [sizes.setdefault(d, n) if isinstance(d, Variable) else d for d, n in given]
            if (array.dtype, array.ndim, [*array.shape]) != (tensor.dtype, tensor.rank, expected):
                raise InputError(f"input {name!r} must be {tensor.type}")
        for requirement, _ in graph.requirements():
            specialize(requirement, sizes).evaluate()
        return self._block(graph.body, inputs)

    def _block(self, block: ir.Block, arguments: Sequence[Array] = ()) -> list[Any]:
        self._receive(block.arguments, arguments)
        for segment in segments(block):
            # An op may stand before the condition that makes it valid.
            for operation in sorted(segment.operations, key=lambda op: op.name != "tj.require"):
                self._operation(operation)
            if segment.end != terminator_of(block):
                self._operation(segment.end)
        return [self.values[operand] for operand in segment.end.operands]

    def _receive(self, values: Sequence[ir.Value], arrays: Sequence[Array]) -> None:
        for value, array in zip(values, arrays):
            self.values[value] = array
            shape = self.graph.codec.decode_type(value.type).shape
            self.sizes.update((d, n) for d, n in zip(shape, array.shape) if isinstance(d, Variable))

    def _operation(self, operation: ir.Operation) -> None:
        operands = [self.values[operand] for operand in operation.operands]
        if operation.regions:
            self._receive(operation.results, self._regions(operation, operands))
        elif (result := self._op(self.graph.codec.decode_op(operation), operands)) is not None:
            self.values[operation.result] = result

    def _regions(self, operation: ir.Operation, operands: list[Any]) -> list[Array]:
        blocks = [region.blocks[0] for region in operation.regions]
        if operation.name != "scf.while":
            return self._block(blocks[0 if all(operands) else 1])
        for turn in itertools.count():
            self.sizes[turn_of(self.graph, operation)] = turn
            going, *operands = self._block(blocks[0], operands)
            if not going:
                break
            operands = self._block(blocks[1], operands)
        return operands

    def _op(self, op: ops.Op, operands: list[Array]) -> Any:
        match op:
            case ops.Weight():
                return self.graph.weights[op.key]
            case ops.Seed(counted=counted):
                return np.array(1 if counted else self.seed, INT64)
            case ops.Rebind():
                return operands[0]
            case ops.Holds():
                return dims.substitute(op.nonzero, self.sizes) != 0
            case ops.Require():
                return specialize(op, self.sizes).evaluate()
            case ops.Bind():
                if not all(0 <= size <= dims.MAX_SIZE for size in operands[0]):
                    raise InputError(op.message)
                return self.sizes.update(zip(op.symbols, operands[0].tolist()))  # type: ignore[arg-type]
        return evaluate(specialize(op, self.sizes), *operands)
