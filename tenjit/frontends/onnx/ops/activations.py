"""Activation functions. Each keeps NaN, and is finite wherever its true value is."""

from typing import Literal

from tenjit.dialect import Tensor, composites, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL
from tenjit.errors import UnsupportedError
from tenjit.frontends.onnx.registry import Node, onnx_op


@onnx_op("Relu")
def relu(x: Tensor) -> Tensor:
    return fn.maximum(x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return fn.where(x < 0, x * alpha, x)


@onnx_op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return fn.where(x < 0, x * slope.broadcast_to(x.shape), x)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return fn.where(x > alpha, x, 0)


@onnx_op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return fn.where(x < 0, elementwise(ops.Expm1(), x) * alpha, x)


@onnx_op("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681, gamma: float = 1.05070102214813) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@onnx_op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return fn.where(x < 0, elementwise(ops.Expm1(), x / alpha) * alpha, x)


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return fn.minimum(fn.maximum(x * alpha + beta, 0), 1)


@onnx_op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@onnx_op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return fn.maximum(x, 0) + fn.log1p(fn.exp(-abs(x)))


@onnx_op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return x.graph.emit(composites.Gelu(approximate == "tanh"), x)


@onnx_op("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float = 0.5,
    training_mode: bool = False,
    *,
    seed: int = 0,
    node: Node,
) -> list[Tensor]:
    if training_mode:
        raise UnsupportedError("training_mode is not supported")
    if node.outputs == 1:
        return [x]
    return [x, fn.full(x.graph, x.shape, 1, BOOL if node.opset >= 10 else x.dtype)]
