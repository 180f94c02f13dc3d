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

    def row_mean(self, x: Tensor) -> Tensor:
        return fn.mean(x, self.axes, keepdims=True)


class Softmax(Rowwise):
    """`exp(x) / sum(exp(x))`, without overflow."""

    def definition(self, x: Tensor) -> Tensor:
        weights = fn.exp(x - fn.reduce(x, "max", self.axes, keepdims=True))
        return weights * (1 / fn.reduce(weights, "sum", self.axes, keepdims=True))


class LogSoftmax(Rowwise):
    """`x - log(sum(exp(x)))`, without overflow, and accurate near 0."""

    def definition(self, x: Tensor) -> Tensor:
        shifted = x - fn.reduce(x, "max", self.axes, keepdims=True)
        # The peak's own 1 stays out of the sum, where it would swallow a result near zero.
        peaks = shifted.equal(0)
        rest = fn.reduce(fn.where(peaks, 0, fn.exp(shifted)), "sum", self.axes, keepdims=True)
        ties = fn.reduce(peaks.astype(x.dtype), "sum", self.axes, keepdims=True) - 1
        return shifted - fn.log1p(rest + ties)


class RmsNorm(Rowwise):
    """`x / sqrt(mean(x**2) + epsilon)`."""

    epsilon: float

    def definition(self, x: Tensor) -> Tensor:
        return x * (1 / fn.sqrt(self.row_mean(x * x) + self.epsilon))


class LayerNorm(RmsNorm):
    """`(x - mean) / sqrt(variance + epsilon)`. Centring first keeps a large mean harmless."""

    def definition(self, x: Tensor) -> Tensor:
        return super().definition(x - self.row_mean(x))


class Attention(Composite):
    """`softmax(where(keep, q @ k.T * scale, fill) + bias) @ v`.

    `q` is `[*batch, queries, depth]`, `k` is `[*batch, keys, depth]` and `v` is
    `[*batch, keys, width]`. `keep` and `bias` are `[*batch, queries, keys]` or scalars: true and
    -0.0 where absent. With `zero_nans`, weights that are NaN (a fully masked row) count as 0.
    With `narrow`, which only a pass sets, `k` and `v` may be halves beside float32. With `rounds`
    too, they are bfloat16, and a kernel may round the queries and the weights to that.
    """

    scale: float
    fill: float
    zero_nans: bool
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
        scores = fn.where(keep, fn.matmul(q, k.move_axis(-1, -2)) * self.scale, self.fill) + bias
        weights = Softmax((scores.rank - 1,)).definition(scores)
        return fn.matmul(fn.where(fn.isnan(weights), 0, weights) if self.zero_nans else weights, v)


class LimitedAttention(Attention):
    """Attention where only the first `visible_keys` keys of each query can have any weight.

    A kernel may skip the others.
    """

    operands = (*Attention.operands, "visible_keys")

    def infer(self, *types: TensorType) -> TensorType:
        *others, visible_keys = types
        counts = TensorType(others[0].shape[:-1], INT64)
        self.check(visible_keys == counts, "a count for each query", visible_keys)
        return super().infer(*others)

    def expand(self, *operands: Tensor) -> Tensor:
        return super().expand(*operands[:-1])
