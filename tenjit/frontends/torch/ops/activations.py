"""Activation functions, softmax and losses."""

import math
from typing import Any

import torch
from torch._decomp import decompositions

from tenjit.dialect import Tensor, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.frontends.decompositions import nn
from tenjit.frontends.torch.ops.views import with_an_axis
from tenjit.frontends.torch.registry import Node, aten, decomposition

aten("relu")(nn.relu)
aten("relu6")(lambda x: fn.minimum(fn.maximum(x, 0), 6))
aten("silu", promotes=1)(nn.silu)
aten("hardswish", promotes=1)(nn.hard_swish)
aten("hardsigmoid", promotes=1)(lambda x: nn.hard_sigmoid(x, 1 / 6))
aten("leaky_relu", promotes=2)(nn.leaky_relu)
aten("mish", promotes=1)(lambda x: x * fn.tanh(nn.softplus(x)))
aten("log_sigmoid", promotes=1)(lambda x: -nn.softplus(-x))


@aten("glu", promotes=1)
def glu(x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    x.graph.require(x.shape[dim] % 2, f"cannot halve axis {dim} of {x.type}")
    return x.narrow(dim, 0, half) * fn.sigmoid(x.narrow(dim, half, half))


@aten("elu", promotes=1)
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return fn.where(x > 0, x * scale, elementwise(ops.Expm1(), x * input_scale) * (alpha * scale))


@aten("softplus", promotes=1)
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return fn.where(x * beta > threshold, x, nn.softplus(x * beta) / beta)


@aten("gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return nn.gelu(x, approximate == "tanh")


@aten("softmax.int _softmax")
def softmax(x: Tensor, dim: int, *, node: Node) -> Tensor:
    return nn.softmax(with_an_axis(node.tensor(x)), [dim])


@aten("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, *, node: Node) -> Tensor:
    peak = fn.reduce(with_an_axis(node.tensor(x)), "max", [dim], keepdims=True)
    return fn.where(peak.equal(-math.inf), 0, softmax(x, dim, node=node))


@aten("log_softmax.int _log_softmax")
def log_softmax(x: Tensor, dim: int, *, node: Node) -> Tensor:
    return nn.log_softmax(with_an_axis(node.tensor(x)), [dim])


@decomposition("binary_cross_entropy")
def binary_cross_entropy(x: Any, target: Any, *rest: Any, **named: Any) -> Any:
    """Torch's own rule leaves out the kernel's check."""
    is_valid = ((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)).all()
    torch._assert_async(is_valid, "all elements of input and target should be between 0 and 1")
    return decompositions.binary_cross_entropy(x, target, *rest, **named)
