"""Activation functions, softmax and normalisations, all of floats.

An activation propagates NaN, and is finite wherever its true value is. A normalisation computes its
statistics in float32 at least.
"""

import math
from collections.abc import Iterable, Sequence

from tenjit.dialect import Tensor, composites, elementwise, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.graph import Operand
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions import expect


def relu(x: Tensor) -> Tensor:
    return fn.maximum(x, 0)


def leaky_relu(x: Tensor, alpha: Operand = 0.01) -> Tensor:
    return fn.where(x < 0, x * alpha, x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return fn.where(x < 0, elementwise(ops.Expm1(), x) * alpha, x)


def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return fn.where(x < 0, elementwise(ops.Expm1(), x / alpha) * alpha, x)


def hard_sigmoid(x: Tensor, alpha: float, beta: float = 0.5) -> Tensor:
    return fn.minimum(fn.maximum(x * alpha + beta, 0), 1)


def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, 1 / 6)


def softplus(x: Tensor) -> Tensor:
    """Both terms go by one test: the slopes of `maximum` and `abs` at 0 would cancel."""
    return fn.where(x > 0, x, 0) + fn.log1p(fn.exp(fn.where(x > 0, -x, x)))


def silu(x: Tensor) -> Tensor:
    return x * fn.sigmoid(x)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    return x.graph.emit(composites.Gelu(approximate), x)


def softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.graph.emit(composites.Softmax(shapes.axes(axes, x.rank)), x)


def log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.graph.emit(composites.LogSoftmax(shapes.axes(axes, x.rank)), x)


def log_sum_exp(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    peak = fn.reduce(x, "max", axes, keepdims=True)
    shift = fn.where(abs(peak) < math.inf, peak, 0)
    result = fn.log(fn.reduce(fn.exp(x - shift), "sum", axes, keepdims=True)) + shift
    return result if keepdims else result.squeeze(*axes)


# Normalisations


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """`values`, which has one element for each channel of `x`, shaped to broadcast against `x`."""
    message = f"expected a value for each channel of {x.type}, got {values.type}"
    values = values.with_shape(x.shape[1 : 1 + max(values.rank, 1)], message)
    return values.unsqueeze(*range(values.rank, x.rank - 1))


def affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """`x * scale + bias`. Either may be missing, and both must broadcast to the shape of `x`."""
    x = x if scale is None else x * scale.broadcast_to(x.shape)
    return x if bias is None else x + bias.broadcast_to(x.shape)


def moments(x: Tensor, axes: Iterable[int]) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance over `axes`, which are kept with size 1."""
    mean, error, variance = fn.two_pass_moments(x.astype(widened(x.dtype)), axes)
    return fn.where(abs(error) < math.inf, mean + error, mean), variance


def layer_norm(x: Tensor, axes: Iterable[int], epsilon: float) -> Tensor:
    return x.graph.emit(composites.LayerNorm(shapes.axes(axes, x.rank), epsilon), x)


def rms_norm(x: Tensor, axes: Iterable[int], epsilon: float) -> Tensor:
    return x.graph.emit(composites.RmsNorm(shapes.axes(axes, x.rank), epsilon), x)


def in_groups(x: Tensor, groups: int) -> Tensor:
    """`[batch, channels, ...]` as `[batch, groups, channels / groups, ...]`."""
    expect(x.rank >= 2 and groups > 0, f"channels and groups, got {x.type} and {groups}")
    return x.reshape([x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])


def group_norm(x: Tensor, groups: int, epsilon: float) -> Tensor:
    return layer_norm(in_groups(x, groups), range(2, x.rank + 1), epsilon).reshape(x.shape)


def batch_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
) -> Tensor:
    """Batch normalisation for inference, as one product and one sum that can fold into weights."""
    y = x.astype(widened(x.dtype))
    deviation = fn.sqrt(variance.astype(y.dtype) + epsilon)
    factor = (1 if scale is None else scale.astype(y.dtype)) / deviation
    shift = (0 if bias is None else bias.astype(y.dtype)) - mean.astype(y.dtype) * factor
    return (y * per_channel(factor, y) + per_channel(shift, y)).astype(x.dtype)
