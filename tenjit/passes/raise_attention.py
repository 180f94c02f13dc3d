"""Recognises `softmax(q @ k.T) @ v` with its scales, mask and bias. `raise-softmax` runs first."""

import math
from dataclasses import dataclass, replace

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Attention, Softmax
from tenjit.dialect.dims import Shape
from tenjit.dialect.types import BOOL, widened
from tenjit.passes import Pass, rewrite
from tenjit.passes.matching import (
    MAX_DEPTH,
    Read,
    affine_step,
    emit_unbroadcast,
    is_normal,
    is_self_contained,
    selection,
)

#: A smaller scale stays on its operand, as it may be what keeps the product from overflowing.
_LEAST_MOVED_SCALE = 1 / 32


@dataclass(frozen=True)
class _Scores:
    """`where(keep, product * scale, fill) + bias`, and the tensors that it is made from."""

    product: Read
    inputs: tuple[Tensor, ...]
    scale: float = 1.0
    keep: Tensor | None = None
    fill: float = -math.inf
    bias: Tensor | None = None


class RaiseAttention(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _attention, on=ops.Matmul)


def _attention(tensor: Tensor) -> Tensor | None:
    graph, (weights, v) = tensor.graph, tensor.operands
    shape = weights.shape
    zeroed, read = _before_zeroed_rows(Read.of(weights), shape)
    softmax = _before_zeroed_nans(read) or read
    if not _is_softmax_over_keys(softmax, shape):
        return None
    scores = _scores(Read.of(softmax.tensor.operands[0], softmax.position), shape)
    outside = [v.base, *([zeroed.tensor] if zeroed else [])]
    if scores is None or not is_self_contained(tensor, *outside, *scores.inputs):
        return None
    (q, q_scale), (k, k_scale) = _queries_and_keys(scores.product, shape)
    scale = scores.scale * q_scale * k_scale
    if not is_normal(scale, widened(tensor.dtype)):
        return None
    result = graph.emit(
        Attention(scale, scores.fill, zero_nans=softmax != read),
        q,
        k,
        v.broadcast_to((*shape[:-2], *v.shape[-2:])),
        scores.keep or graph.constant(True, BOOL),
        scores.bias or v.like(-0.0),
    )
    if zeroed is None:
        return result
    # Weights of 0 still make a NaN of a value that is not finite.
    nothing = fn.reduce(v * 0, "sum", [-2], keepdims=True)
    return fn.where(zeroed.over(tensor.shape), nothing, result)


def _before_zeroed_rows(read: Read, shape: Shape) -> tuple[Read | None, Read]:
    """`(zeroed, w)` if `read` is `where(zeroed, 0, w)` by whole rows; else `(None, read)`."""
    key = indexing.identity(shape)[-1]
    match selection(read):
        case zeroed, Read(scalar=0), w if key not in dims.variables(*zeroed.position):
            return zeroed, w
    return None, read


def _before_zeroed_nans(read: Read) -> Read | None:
    """`w`, if `read` is `where(isnan(w), 0, w)`."""
    match selection(read):
        case Read(op=ops.Equal(), operands=compared), w, Read(scalar=0) if compared == [w, w]:
            return w
    return None


def _is_softmax_over_keys(read: Read, shape: Shape) -> bool:
    match read.op:
        case Softmax(axes=[axis]):
            key = indexing.identity(shape)[-1]
            others = dims.variables(*read.position[:axis], *read.position[axis + 1 :])
            whole = (read.position[axis], read.tensor.shape[axis]) == (key, shape[-1])
            return whole and key not in others
    return False


def _scores(read: Read, shape: Shape, depth: int = MAX_DEPTH) -> _Scores | None:
    """`read` as a matmul with scales, masks and biases applied to it, if it is one."""
    if isinstance(read.op, ops.Matmul):
        *_, query, key = indexing.identity(shape)
        batched = dims.variables(*read.position[:-2]).isdisjoint([query, key])
        inputs = tuple(x.base for x in read.tensor.operands)
        return _Scores(read, inputs) if batched and read.position[-2:] == (query, key) else None
    if not depth:
        return None
    if (step := affine_step(read)) and (inner := _scores(step.x, shape, depth - 1)):
        if step.scale != 1 and inner.bias:
            return None
        fill = inner.fill * step.scale if inner.keep else inner.fill
        inner = replace(inner, scale=inner.scale * step.scale, fill=fill)
        return _biased(inner, Read.of(read.tensor.like(step.bias)), shape)
    for x, bias in read.orders(ops.Add):
        if inner := _scores(x, shape, depth - 1):
            return _biased(inner, bias, shape)
    if choice := selection(read):
        condition, x, y = choice
        kept, fill = (x, y.scalar) if y.scalar is not None else (y, x.scalar)
        if fill is not None and (inner := _scores(kept, shape, depth - 1)):
            # Layers share the condition as it is written, negated or not.
            inner = replace(inner, inputs=(*inner.inputs, read.operands[0].tensor))
            return _masked(inner, condition, kept is x, fill, shape)
    return None


def _biased(scores: _Scores, bias: Read, shape: Shape) -> _Scores:
    if bias.scalar == 0:
        return scores
    total = bias.over(shape)
    if scores.bias:
        total = emit_unbroadcast(ops.Add(), scores.bias, total)
    return replace(scores, bias=total, inputs=(*scores.inputs, bias.tensor))


def _masked(
    scores: _Scores, condition: Read, keeps: bool, fill: float, shape: Shape
) -> _Scores | None:
    """`scores` where `condition` equals `keeps`, and `fill` elsewhere."""
    if scores.keep and scores.fill != fill:
        return None
    keep, bias = condition.over(shape), scores.bias
    if not keeps:
        keep = emit_unbroadcast(ops.Xor(), keep, keep.like(True))
    if bias:  # The bias came first, so it must not reach the fill.
        bias = emit_unbroadcast(ops.Select(), keep, bias, bias.like(-0.0))
    if scores.keep:
        keep = emit_unbroadcast(ops.And(), scores.keep, keep)
    return replace(scores, keep=keep, fill=fill, bias=bias)


def _queries_and_keys(product: Read, shape: Shape) -> list[tuple[Tensor, float]]:
    """The operands of the first matmul with the batch axes of the second, and their scales."""
    (q, k), batch = product.tensor.operands, product.position[:-2]
    q_shape, k_shape = (*shape[:-1], q.shape[-1]), (*shape[:-2], shape[-1], q.shape[-1])
    *_, key, depth = indexing.identity(k_shape)
    return [
        _unscaled(Read.of(q, (*batch, *indexing.identity(q_shape)[-2:])), q_shape),
        _unscaled(Read.of(k, (*batch[: k.rank - 2], depth, key)), k_shape),
    ]


def _unscaled(read: Read, shape: Shape) -> tuple[Tensor, float]:
    """`read` without the scalar factors that were applied to it, and their product."""
    scale = 1.0
    for _ in range(MAX_DEPTH):
        step = affine_step(read)
        if step is None or step.has_bias or not read.tensor.has_one_user:
            break
        if abs(scale * step.scale) < _LEAST_MOVED_SCALE:
            break
        read, scale = step.x, scale * step.scale
    return read.over(shape), scale
