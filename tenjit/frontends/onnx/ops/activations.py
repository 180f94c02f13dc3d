"""Activation functions."""

from typing import Literal

from tenjit.dialect import Tensor
from tenjit.dialect import functions as fn
from tenjit.frontends.decompositions import nn
from tenjit.frontends.onnx.registry import onnx_op

onnx_op("Relu")(nn.relu)
onnx_op("LeakyRelu")(nn.leaky_relu)
onnx_op("Elu")(nn.elu)
onnx_op("Celu")(nn.celu)
onnx_op("HardSwish")(nn.hard_swish)
onnx_op("Softplus")(nn.softplus)


@onnx_op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return nn.leaky_relu(x, slope.broadcast_to(x.shape))


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return fn.where(x > alpha, x, 0)


@onnx_op("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681, gamma: float = 1.05070102214813) -> Tensor:
    return nn.elu(x, alpha) * gamma


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return nn.hard_sigmoid(x, alpha, beta)


@onnx_op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return nn.gelu(x, approximate == "tanh")
