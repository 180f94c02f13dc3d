"""Activation functions of floats. Each keeps NaN, and is finite wherever its true value is."""

import math
from collections.abc import Sequence

from tenjit.dialect import Tensor, composites, elementwise, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.tensor import Operand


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
    return fn.maximum(x, 0) + fn.log1p(fn.exp(-abs(x)))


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
