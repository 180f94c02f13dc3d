"""Common subexpression elimination: merges equal ops that have the same operands."""

from collections.abc import Hashable

from mlir import ir

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect.module import blocks_of
from tenjit.passes import Pass

# Not max and min: which of 0.0 and -0.0 they pick depends on the order.
_COMMUTATIVE = {f"tj.{op.name}" for op in (ops.Add, ops.Mul, ops.And, ops.Or, ops.Xor, ops.Equal)}


class Cse(Pass):
    def run(self, graph: Graph) -> None:
        _merge(graph, graph.body, {})


def _merge(graph: Graph, block: ir.Block, first: dict[Hashable, Tensor]) -> None:
    """`first` holds the earliest op of each kind among those that dominate `block`."""
    for operation in [op.operation for op in block.operations]:
        if (op := ops.OPS.get(name := operation.name)) is None:
            for inner in blocks_of(operation):
                _merge(graph, inner, dict(first))
        elif op.result == "tensor" and op is not ops.Rebind:
            tensor = Tensor(graph, operation.result)
            collect = frozenset if name in _COMMUTATIVE else tuple
            key = tensor.key, collect(operation.operands if op.operands else ())
            if (earlier := first.setdefault(key, tensor)) is not tensor:
                graph.replace(tensor, earlier)
