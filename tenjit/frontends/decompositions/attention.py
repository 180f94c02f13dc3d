"""Attention and rotary position embedding.

Queries, keys and values have the shape `[*batch, heads, positions, depth]`.
"""

import math
from dataclasses import dataclass, replace

from tenjit.dialect import Tensor, composites, dims, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Operand
from tenjit.dialect.types import BOOL, widened
from tenjit.frontends.decompositions import expect
from tenjit.frontends.decompositions.movement import remap
from tenjit.frontends.decompositions.nn import softmax


@dataclass(frozen=True)
class Mask:
    """An attention mask: the scores become `where(keep, scores, -inf) + bias`. Either part may be
    missing, and both broadcast to the shape of the scores."""

    keep: Tensor | None = None
    bias: Tensor | None = None

    def __and__(self, more: Tensor | None) -> "Mask":
        """This mask combined with `more`: bools are and-ed into `keep`, floats added to `bias`."""
        if more is None:
            return self
        if more.dtype == BOOL:
            return replace(self, keep=more if self.keep is None else self.keep & more)
        return replace(self, bias=more if self.bias is None else self.bias + more)

    def apply(self, scores: Tensor) -> Tensor:
        if self.keep is not None:
            scores = fn.where(self.keep.broadcast_to(scores.shape), scores, -math.inf)
        if self.bias is not None:
            scores = scores + self.bias.astype(scores.dtype).broadcast_to(scores.shape)
        return scores

    def zero_empty_rows(self, y: Tensor) -> Tensor:
        """`y`, with zeros instead of NaNs in the rows of queries whose keys are all masked."""
        seen = (Mask(self.keep) & (self.bias and ~self.bias.equal(-math.inf))).keep
        if seen is None:
            return y
        return fn.where(fn.reduce(seen, "max", [-1] if seen.rank else [], keepdims=True), y, 0)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None = None) -> Tensor:
    """Fused attention, which never stores the scores. A query with all keys masked gives NaN."""
    message = f"cannot attend with {q.type}, {k.type} and {v.type}"
    expect(min(q.rank, k.rank, v.rank) >= 2, f"matrices, got {q.type}, {k.type} and {v.type}")
    (q, scale), k, v = _scaled(q, scale), repeat_kv(k, q), repeat_kv(v, q)
    batch, keys = shapes.broadcast(q.graph, q.shape[:-2], k.shape[:-2], v.shape[:-2]), k.shape[-2]
    k = k.with_shape((*k.shape[:-1], q.shape[-1]), message)
    v = v.with_shape((*v.shape[:-2], keys, v.shape[-1]), message)
    shape = (*batch, q.shape[-2], keys)
    return q.graph.emit(
        composites.Attention(scale, -math.inf, zero_nans=False),
        *(x.broadcast_to((*batch, *x.shape[-2:])) for x in (q, k, v)),
        mask.keep.broadcast_to(shape) if mask.keep else q.graph.constant(True),
        mask.bias.astype(q.dtype).broadcast_to(shape) if mask.bias else q.like(-0.0),
    )


def scores(q: Tensor, k: Tensor, scale: float | None = None) -> Tensor:
    """`q @ k.T * scale`, in float32 at least. This is the first half of unfused attention."""
    wide, scale = _scaled(q.astype(widened(q.dtype)), scale)
    return fn.matmul(wide, repeat_kv(k, q).astype(wide.dtype).move_axis(-1, -2)) * scale


def attend_with_scores(scores: Tensor, v: Tensor, mask: Mask) -> tuple[Tensor, Tensor]:
    """The second half of unfused attention: the result, and the softmax weights. A query with all
    keys masked gives zeros."""
    weights = mask.zero_empty_rows(softmax(mask.apply(scores), [-1]))
    return fn.matmul(weights, repeat_kv(v, scores).astype(weights.dtype)), weights


def _scaled(q: Tensor, scale: float | None) -> tuple[Tensor, float]:
    """The queries, and the constant by which to scale their scores: by default `1 / sqrt(depth)`.
    If the depth is symbolic, the queries are scaled instead and the constant is 1."""
    depth = q.shape[-1]
    if scale is None and not isinstance(depth, int):
        wide = q.astype(widened(q.dtype))
        return (wide / fn.sqrt(wide.like(depth))).astype(q.dtype), 1.0
    return q, 1 / math.sqrt(dims.estimate(depth) or 1) if scale is None else scale


def lag(q: Tensor, k: Tensor, offset: Operand = 0) -> Tensor:
    """The matrix of each query's position minus each key's. The first query is at `offset`. `lag(q,
    k) >= 0` is the causal mask."""
    queries, keys = fn.iota(q.graph, q.shape[-2]), fn.iota(q.graph, k.shape[-2])
    return queries.unsqueeze(1) + offset - keys


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """`[batch, positions, heads * depth]` as `[batch, heads, positions, depth]`."""
    expect(x.rank == 3 and dims.estimate(heads) > 0, f"3 axes and heads, got {x.type} and {heads}")
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).move_axis(2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, positions, depth = x.shape
    return x.move_axis(1, 2).reshape([batch, positions, heads * depth])


def repeat_kv(x: Tensor, q: Tensor) -> Tensor:
    """Grouped-query attention: view the keys or values `x` with a head for each head of `q`."""
    if min(x.rank, q.rank) < 3 or 1 in (x.shape[-3], q.shape[-3]) or x.shape[-3] == q.shape[-3]:
        return x
    heads, group = q.shape[-3], q.shape[-3] // dims.maximum(x.shape[-3], 1)
    x.graph.require(heads - group * x.shape[-3], f"the heads of {q.type} cannot share {x.type}")
    return remap(x, x.rank - 3, heads, lambda head: head // dims.maximum(group, 1))


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotary embedding: rotate pairs of features by the angles on the last axis of `cos` and `sin`.

    If `interleaved`, a pair is two neighbours; otherwise it has one feature from each half.
    Features beyond the last pair are unchanged.
    """
    *lead, depth = x.shape
    pairs = cos.shape[-1]
    x.graph.require_at_most(2 * pairs, depth, f"cannot rotate {x.type} by {cos.type}")
    axis = x.rank if interleaved else x.rank - 1
    rotated = x.narrow(-1, 0, 2 * pairs).astype(widened(x.dtype))
    rotated = rotated.reshape([*lead, pairs, 2] if interleaved else [*lead, 2, pairs])
    cos, sin = (
        t.astype(rotated.dtype).broadcast_to([*lead, pairs]).unsqueeze(axis) for t in (cos, sin)
    )
    partner = rotated.slice(axis, None, None, -1) * sin
    rotated = rotated * cos + fn.where(fn.positions(rotated, axis).equal(0), -partner, partner)
    rest = x.narrow(-1, 2 * pairs, depth - 2 * pairs)
    return fn.concat([rotated.reshape([*lead, 2 * pairs]).astype(x.dtype), rest], -1)
