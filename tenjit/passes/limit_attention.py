"""Tells attention how many keys each query can see, so that it skips the rest.

That covers a causal mask, padding at the end, and a cache that is not yet full. Layers that share
a mask share the one reduction over it.
"""

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Attention, LimitedAttention
from tenjit.dialect.types import widened
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import unbroadcast

#: A key whose score is masked to this or less has a weight of exactly 0, unless all keys are.
HIDDEN = -1e30
#: With fewer keys there is little to skip.
MIN_KEYS = 32


class LimitAttention(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _limit, on=Attention)


def _limit(tensor: Tensor) -> Tensor | None:
    op, (_, k, _, keep, bias, *limited) = tensor.op, tensor.operands
    assert isinstance(op, Attention)
    if limited or dims.estimate(k.shape[-2]) < MIN_KEYS:
        return None
    scores = (*tensor.shape[:-1], k.shape[-2])
    masks = [keep] if keep.scalar is None and op.fill <= HIDDEN else []
    # Reading a bias of the scores' whole size once more would cost more than it is likely to save.
    masks += [bias] if bias.scalar is None and unbroadcast([bias], scores)[0] != scores else []
    if not masks or not all(mask.rank for mask in masks):
        return None
    shape, reads = unbroadcast(masks, scores)
    if shape[-1] != scores[-1]:
        return None
    visible = tensor.graph.constant(True)
    for mask in (read.over(shape) for read in reads):
        visible &= (
            mask if mask.dtype == keep.dtype else ~(mask.astype(widened(mask.dtype)) <= HIDDEN)
        )
    last = fn.reduce(fn.where(visible, fn.positions(visible, -1), -1), "max", [-1])
    visible_keys = fn.where(last < 0, scores[-1], last + 1).broadcast_to(scores[:-1])
    limited_op: ops.Op = LimitedAttention(op.scale, op.fill, op.zero_nans, op.narrow)
    return tensor.graph.emit(limited_op, *tensor.operands, visible_keys)
