"""Merges ops that compute the same thing from the same operands."""

from collections.abc import Hashable

from tenjit.dialect import Graph, Tensor, ops

# Not max and min: which of 0.0 and -0.0 they pick depends on the order.
_COMMUTATIVE = {f"tj.{op.name}" for op in (ops.Add, ops.Mul, ops.And, ops.Or, ops.Xor, ops.Equal)}


def cse(graph: Graph) -> None:
    first: dict[Hashable, Tensor] = {}
    for tensor in graph.tensors():
        operation = tensor.operation
        if operation.name in ops.OPS:
            collect = frozenset if operation.name in _COMMUTATIVE else tuple
            key = graph.codec.key(operation), collect(operation.operands)
            if (earlier := first.setdefault(key, tensor)) is not tensor:
                graph.replace(tensor, earlier)
