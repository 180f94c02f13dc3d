"""Rewrites from `tj` to `tj`, one a file. `tenjit.compiler.pipeline` puts them in order.

The driver that applies rewrite rules to each op of a graph.
"""

from collections.abc import Callable
from types import UnionType

from tenjit.dialect import Graph, Tensor, ops

#: Given an op's result, traces and returns its replacement, or returns None.
Rule = Callable[[Tensor], Tensor | None]


def rewrite(graph: Graph, *rules: Rule, on: type[ops.Op] | UnionType = ops.Op) -> None:
    """Visit each op of the classes `on`, producers first, and apply the first rule that fits.

    Ops that a rule builds are visited next, so each rule must make progress. What a rule builds
    and does not use is erased. A scalar may stand for any shape. Only the op in hand and its
    producers are ever erased, so no pending handle dangles.
    """
    names = {name for name, op in ops.OPS.items() if issubclass(op, on) and op.result == "tensor"}
    pending = [Tensor(graph, op.result) for op in reversed(graph.operations()) if op.name in names]
    while pending:
        tensor = pending.pop()
        if not tensor.is_used:
            graph.erase_unused(tensor)
            continue
        with graph.before(tensor.operation) as built:
            new = next((found for rule in rules if (found := rule(tensor)) is not None), None)
            if new is not None and new.rank == 0:
                new = new.broadcast_to(tensor.shape)
        # Newest first, each alone: erasing upward could take the replacement's operands.
        kept = [each for each in reversed(built) if each == new or not _erase_if_unused(each)]
        if new is not None:
            graph.replace(tensor, new, built=kept)
            pending += [each for each in kept if isinstance(each.op, on)]


def _erase_if_unused(tensor: Tensor) -> bool:
    unused = not tensor.is_used
    if unused:
        tensor.graph.erase(tensor)
    return unused
