"""Composite ops, which are defined by their expansion into primitives.

They exist so that a pass or a schedule can treat the whole better than it could the parts.
"""

import math
from typing import Any, ClassVar

from tenjit.dialect import dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.graph import Tensor
from tenjit.dialect.tj import Flag
from tenjit.dialect.types import BOOL, FLOATS, INT64, TensorType, widened


class Composite(ops.Op, abstract=True):
    #: Takes the operands, with halves widened to float32, and traces the result.
    definition: ClassVar[Any]

    def expand(self, *operands: Tensor) -> Tensor:
        """Trace the primitives that this op stands for."""
        wide = (operand.astype(widened(operand.dtype)) for operand in operands)
        return self.definition(*wide).astype(operands[0].dtype)


class Routine(Composite, abstract=True):
    """A composite that has a schedule of its own on a CPU, and is expanded for a GPU."""


class Iterative(Composite, abstract=True):
    """A composite whose expansion has loops. It is not folded, as loops are slow to interpret."""

    def expand(self, *operands: Tensor) -> Tensor:
        return self.definition(*operands)


class ScaleBias(Composite, ops.Elementwise):
    """`x * scale + bias` as one FMA. An absent bias is -0.0, which keeps the sign of zero."""

    scale: float
    bias: float
    accepts = FLOATS

    def definition(self, x: Tensor) -> Tensor:
        return x * self.scale + self.bias


class Gelu(Composite, ops.Math):
    """`x` times the normal distribution function of `x`, or its approximation by tanh."""

    approximate: bool

    def definition(self, x: Tensor) -> Tensor:
        if self.approximate:
            return x * 0.5 * (1 + fn.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
        return x * 0.5 * (1 + fn.erf(x * math.sqrt(0.5)))


class Rowwise(Composite, abstract=True):
    """Rescales each row of `x`, a row being the elements that differ only along `axes`."""

    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        self.check_real(x)
        self.check(x.dtype in FLOATS, "floats", x)
        ops.Reduce("sum", self.axes).infer(x)
        return x

    def row_sum(self, x: Tensor) -> Tensor:
        return fn.reduce(x, "sum", self.axes, keepdims=True)

    def row_mean(self, x: Tensor) -> Tensor:
        return fn.mean(x, self.axes, keepdims=True)


class Softmax(Rowwise):
    """`exp(x) / sum(exp(x))`, without overflow."""

    derivatives = (lambda g, y, x: y * (g - y.op.row_sum(g * y)),)

    def definition(self, x: Tensor) -> Tensor:
        weights = fn.exp(x - fn.reduce(x, "max", self.axes, keepdims=True))
        return weights * (1 / self.row_sum(weights))


class LogSoftmax(Rowwise):
    """`x - log(sum(exp(x)))`, without overflow, and accurate near 0."""

    derivatives = (lambda g, y, x: g - fn.exp(y) * y.op.row_sum(g),)

    def definition(self, x: Tensor) -> Tensor:
        shifted = x - fn.reduce(x, "max", self.axes, keepdims=True)
        # The peak's own 1 stays out of the sum, where it would swallow a result near zero.
        peaks = shifted.equal(0)
        rest = self.row_sum(fn.where(peaks, 0, fn.exp(shifted)))
        ties = self.row_sum(peaks.astype(x.dtype)) - 1
        return shifted - fn.log1p(rest + ties)


class RmsNorm(Rowwise):
    """`x / sqrt(mean(x**2) + epsilon)`."""

    epsilon: float
    derivatives = (lambda g, y, x: y.op.derivative(g, y, x),)

    def spread(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What is to be rescaled, and the mean of its squares."""
        return x, self.row_mean(x * x)

    def factor(self, mean_square: Tensor) -> Tensor:
        return 1 / fn.sqrt(mean_square + self.epsilon)

    def definition(self, x: Tensor) -> Tensor:
        x, mean_square = self.spread(x)
        return x * self.factor(mean_square)

    def derivative(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return self.tangential(g, y) * self.factor(self.spread(x)[1])

    def tangential(self, g: Tensor, y: Tensor) -> Tensor:
        """`g`, less the directions in which `y` cannot move."""
        return g - y * self.row_mean(g * y)


class LayerNorm(RmsNorm):
    """`(x - mean) / sqrt(variance + epsilon)`. Centring first keeps a large mean harmless."""

    def spread(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, error, variance = fn.two_pass_moments(x, self.axes)
        return x - mean - error, variance

    def tangential(self, g: Tensor, y: Tensor) -> Tensor:
        return super().tangential(g, y) - self.row_mean(g)


class Attending(Composite, abstract=True):
    """What attention shares with its backward pass: the weights, from the first five operands."""

    scale: float
    fill: float
    zero_nans: bool

    def scores(self, q: Tensor, k: Tensor, keep: Tensor, bias: Tensor) -> Tensor:
        return fn.where(keep, fn.matmul(q, k.move_axis(-1, -2)) * self.scale, self.fill) + bias

    def weights(self, scores: Tensor) -> Tensor:
        weights = Softmax((scores.rank - 1,)).definition(scores)
        return fn.where(fn.isnan(weights), 0, weights) if self.zero_nans else weights


class Attention(Attending):
    """`softmax(where(keep, q @ k.T * scale, fill) + bias) @ v`.

    `q` is `[*batch, queries, depth]`, `k` is `[*batch, keys, depth]` and `v` is
    `[*batch, keys, width]`. `keep` and `bias` are `[*batch, queries, keys]` or scalars: true and
    -0.0 where absent. With `zero_nans`, weights that are NaN (a fully masked row) count as 0.
    With `narrow`, which only a pass sets, `k` and `v` may be halves beside float32. With `rounds`
    too, they are bfloat16, and a kernel may round the queries and the weights to that.
    """

    narrow: Flag = False
    rounds: Flag = False
    operands: ClassVar[tuple[str, ...]] = ("q", "k", "v", "keep", "bias")

    def infer(self, *types: TensorType) -> TensorType:
        q, k, v, keep, bias = types
        floats = q.dtype in FLOATS and q.dtype == bias.dtype and k.dtype == v.dtype
        floats = floats and q.dtype == (widened(k.dtype) if self.narrow else k.dtype)
        self.check(floats and keep.dtype == BOOL, "one type of float, and a bool mask", *types)
        fits = q.rank == k.rank >= 2 and q.shape[:-2] == k.shape[:-2] and q.shape[-1] == k.shape[-1]
        self.check(fits and k.shape[:-1] == v.shape[:-1], "shapes that multiply", q, k, v)
        scores: dims.Shape = (*q.shape[:-1], k.shape[-2])
        self.check({keep.shape, bias.shape} <= {(), scores}, "the scores' shape", keep, bias)
        return TensorType((*q.shape[:-1], v.shape[-1]), q.dtype)

    def definition(self, q: Tensor, k: Tensor, v: Tensor, keep: Tensor, bias: Tensor) -> Tensor:
        return fn.matmul(self.weights(self.scores(q, k, keep, bias)), v)

    def derivative(
        self, number: int, g: Tensor, *operands: Tensor, kept: Tensor | None = None
    ) -> Tensor:
        """The cotangent of one operand. With `kept`, dropout has zeroed the other weights."""
        op, graph = AttentionGradients(self.scale, self.fill, self.zero_nans), g.graph
        (q, k, *_), kept = operands, kept or graph.constant(True)
        if number > 2 or q.shape != g.shape or 0 in (q.size, k.size):
            return op.separately(*operands, kept, g)[self.operands[number]]
        # A kernel has a task for each head, so the queries of a few heads are cut into parts.
        parts, count = 1, q.shape[-2]
        while dims.estimate(dims.product(q.shape[:-2])) * parts < 8 and count % 128 == 0:
            parts, count = 2 * parts, count // 2
        batch, keys = (*q.shape[:-2], parts), k.shape[-2]
        k, v = (x.unsqueeze(-3).broadcast_to((*batch, *k.shape[-2:])) for x in operands[1:3])
        q, keep, bias, kept, g = (
            x.reshape((*batch, count, x.shape[-1])) if x.rank else x
            for x in (q, *operands[3:], kept, g)
        )
        found = graph.emit(op, q, k, v, keep, bias, graph.constant(0, INT64), kept, g)
        if number == 0:
            return found.narrow(-2, 0, count).reshape(operands[0].shape)
        terms = found.narrow(-2, count + (number - 1) * keys, keys)
        return fn.reduce(terms, "sum", [-3]) if parts > 1 else terms.squeeze(-3)

    derivatives = tuple(
        None if name == "keep" else lambda g, y, *xs, n=n: y.op.derivative(n, g, *xs)
        for n, name in enumerate(operands)
    )


class LimitedAttention(Attention):
    """Attention where only the first `visible_keys` keys of each query can have any weight.

    A kernel may skip the others.
    """

    operands = (*Attention.operands, "visible_keys")
    derivatives = None  # type: ignore[assignment]

    def infer(self, *types: TensorType) -> TensorType:
        *others, visible_keys = types
        counts = TensorType(others[0].shape[:-1], INT64)
        self.check(visible_keys == counts, "a count for each query", visible_keys)
        return super().infer(*others)

    def expand(self, *operands: Tensor) -> Tensor:
        return super().expand(*operands[:-1])


class AttentionGradients(Attending, Routine):
    """The cotangents of attention's `q`, `k` and `v`, joined along the axis of the positions.

    `g` is the cotangent of its result, which is as wide as `q`. `visible_keys` is as for
    `limited_attention`, and `kept` is a mask of the weights that dropout has left. Either is a
    scalar where it is absent. A query with all keys masked has no weights.
    """

    operands = (*LimitedAttention.operands, "kept", "g")

    def infer(self, *types: TensorType) -> TensorType:
        q, k, v, keep, bias, visible_keys, kept, g = types
        attention = Attention(self.scale, self.fill, self.zero_nans)
        (result,) = {attention.infer(q, k, v, mask, bias) for mask in (keep, kept)}
        self.check(
            q == g == result and q.dtype == widened(q.dtype), "wide floats of one shape", q, g
        )
        counts = visible_keys.dtype == INT64 and visible_keys.shape in ((), q.shape[:-1])
        self.check(counts, "a count for each query", visible_keys)
        return TensorType((*q.shape[:-2], q.shape[-2] + 2 * k.shape[-2], q.shape[-1]), q.dtype)

    def separately(self, *operands: Tensor) -> dict[str, Tensor]:
        """Each cotangent, by way of the whole matrix of scores."""
        q, k, v, keep, bias, kept, g = operands
        scores = self.scores(q, k, keep, bias)
        is_empty = fn.reduce(scores, "max", [-1], keepdims=True).equal(-math.inf)
        weights = fn.where(is_empty, 0, self.weights(scores))
        of_weights = fn.where(kept, fn.matmul(g, v.move_axis(-1, -2)), 0)
        of_scores = weights * (of_weights - fn.reduce(weights * of_weights, "sum", [-1], True))
        of_dots = fn.where(keep, of_scores, 0) * self.scale
        return {
            "q": fn.matmul(of_dots, k),
            "k": fn.matmul(of_dots.move_axis(-1, -2), q),
            "v": fn.matmul(fn.where(kept, weights, 0).move_axis(-1, -2), g),
            "bias": of_scores,
        }

    def definition(self, *operands: Tensor) -> Tensor:
        found = self.separately(*operands[:5], *operands[6:])
        return fn.concat([found[name] for name in "qkv"], -2)
