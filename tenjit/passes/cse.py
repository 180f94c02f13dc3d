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
        for inner in blocks_of(operation):
            _merge(graph, inner, dict(first))
        op = ops.OPS.get(operation.name)
        if op and op.result == "tensor" and op is not ops.Rebind:
            collect = frozenset if operation.name in _COMMUTATIVE else tuple
            key = graph.codec.key(operation), collect(operation.operands)
            tensor = Tensor(graph, operation.result)
            if (earlier := first.setdefault(key, tensor)) is not tensor:
                graph.replace(tensor, earlier)
