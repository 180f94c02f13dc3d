"""The driver that applies a rewrite rule until nothing changes."""

from collections.abc import Callable

from tenjit.dialect import Graph, Tensor

#: Given an op's result, traces and returns its replacement, or returns None.
Rule = Callable[[Tensor], Tensor | None]


def rewrite(graph: Graph, *rules: Rule) -> None:
    """Visit each op once, producers first, and replace it by the first rule that applies.

    Ops that a rule builds are visited next, so each rule must make progress. What a rule builds
    and does not use is erased. Only the op in hand and its producers are ever erased, so no
    pending handle dangles.
    """
    pending = graph.tensors()[::-1]
    while pending:
        tensor = pending.pop()
        if tensor.op is None or not tensor.is_used:
            graph.erase_unused(tensor)
            continue
        for rule in rules:
            with graph.before(tensor.operation) as created:
                replacement = rule(tensor)
            # Newest first, each alone: erasing upward could take the replacement's operands.
            kept = [new for new in reversed(created) if new == replacement or not _drop(new)]
            if replacement is not None and replacement != tensor:
                graph.replace(tensor, replacement)
                pending += kept
                break


def _drop(tensor: Tensor) -> bool:
    unused = not tensor.is_used
    if unused:
        tensor.graph.erase(tensor)
    return unused
