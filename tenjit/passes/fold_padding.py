"""Folds zeros that are concatenated to a convolution's input into its padding, which is free."""

from dataclasses import replace

from tenjit.dialect import Graph, Tensor, ops
from tenjit.passes import Pass, rewrite


class FoldPadding(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _absorb_zeros, on=ops.Conv)


def _absorb_zeros(tensor: Tensor) -> Tensor | None:
    conv, (x, w) = tensor.op, tensor.operands
    if not (isinstance(conv, ops.Conv) and isinstance(x.op, ops.Concat)):
        return None
    axis, (first, second) = x.op.axis, x.operands
    if not 0 < axis < x.rank - 1:
        return None
    before, after = list(conv.pad_before), list(conv.pad_after)
    for zeros, rest, padding in (first, second, before), (second, first, after):
        if zeros.scalar == 0:
            padding[axis - 1] += zeros.shape[axis]
            padded = replace(conv, pad_before=tuple(before), pad_after=tuple(after))
            return tensor.graph.emit(padded, rest, w)
    return None
