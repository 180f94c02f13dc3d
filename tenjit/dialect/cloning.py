"""Copies the ops of a block to the insertion point, with other values for some of its symbols."""

from collections.abc import Mapping, Sequence

from mlir import ir

from tenjit.dialect import dims, indexing, ops
from tenjit.dialect.dims import BoundedSymbol, Dim, Variable
from tenjit.dialect.graph import Graph, Tensor
from tenjit.dialect.interpreter import specialize
from tenjit.dialect.module import (
    CONTROL_FLOW,
    blocks_of,
    defined_symbols,
    iteration_of,
    terminator_of,
)
from tenjit.dialect.types import TensorType


class Cloner:
    """Makes one copy. Each symbol that the copied ops define gets a new one in its place."""

    def __init__(self, graph: Graph, sizes: Mapping[Variable, Dim] | None = None) -> None:
        self.graph, self.sizes = graph, dict(sizes or {})
        self._values: dict[ir.Value, ir.Value] = {}

    def __getitem__(self, original: Tensor) -> Tensor:
        """The copy of a tensor. One from outside the block stands for itself."""
        return Tensor(self.graph, self._values.get(original.value, original.value))

    def inline(self, block: ir.Block, arguments: Sequence[Tensor] = ()) -> list[Tensor]:
        """Copy all but the terminator, and return the copies of the operands of that."""
        self._values.update(zip(block.arguments, (x.value for x in arguments), strict=True))
        *body, terminator = (op.operation for op in block.operations)
        for operation in body:
            self._values.update(zip(operation.results, self._clone(operation)))
        return [self[Tensor(self.graph, value)] for value in terminator.operands]

    def _clone(self, operation: ir.Operation) -> Sequence[ir.Value]:
        graph, operands = self.graph, [self._values.get(v, v) for v in operation.operands]
        for symbol in defined_symbols(graph, operation) if operation.name != "tj.seed" else ():
            if symbol not in self.sizes:
                is_bounded = isinstance(symbol, BoundedSymbol)
                extent = dims.substitute(symbol.extent, self.sizes) if is_bounded else None  # type: ignore[attr-defined]
                self.sizes[symbol] = graph.fresh_symbol(symbol.name.rstrip("_0123456789"), extent)
        if operation.name in CONTROL_FLOW:
            return [x.value for x in self._clone_regions(operation, operands)]
        op = specialize(graph.codec.decode_op(operation), self.sizes)
        if isinstance(op, ops.Weight):
            return [graph.constant(graph.weights[op.key]).value]
        if op.result != "tensor":
            copy = graph.create(op, operands, *(result.type for result in operation.results))
            copy.location = operation.location
            return list(copy.results)
        tensor = graph.emit(op, *(Tensor(graph, value) for value in operands))
        tensor.operation.location = operation.location
        # The same size may be spelt in another way, now that other bounds are known.
        shape = self._type(operation.result).shape
        respelt = tensor if tensor.shape == shape else tensor.view(shape, indexing.identity(shape))
        return [respelt.value]

    def _clone_regions(self, operation: ir.Operation, operands: list[ir.Value]) -> list[Tensor]:
        graph, blocks, attributes = self.graph, [], {}
        for original in blocks_of(operation):
            blocks.append(block := graph.new_block())
            arguments = [graph.add_argument(block, self._type(x)) for x in original.arguments]
            with graph.inside(block):
                forwarded = [x.value for x in self.inline(original, arguments)]
                graph.end_block(terminator_of(original).name, forwarded)
        if operation.name == "scf.while":
            counter = self.sizes[iteration_of(graph, operation)]
            attributes["tj.iteration"] = graph.codec.encode_declarations((counter,))
        types = list(map(self._type, operation.results))
        return graph.add_control_flow(operation.name, operands, types, blocks, attributes)

    def _type(self, original: ir.Value) -> TensorType:
        type = Tensor(self.graph, original).type
        return TensorType(tuple(dims.substitute(n, self.sizes) for n in type.shape), type.dtype)
