"""Activation functions, softmax, losses and normalisations.

A `native_` normalisation also returns its statistics, which are computed only if they are read.
"""

import math
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import torch
from torch._decomp import decompositions

from tenjit.dialect import Tensor, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import vjp
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions import nn
from tenjit.frontends.torch.ops.views import with_an_axis
from tenjit.frontends.torch.registry import Dims, Node, aten, decomposition

aten("relu")(nn.relu)
aten("relu6")(lambda x: fn.minimum(fn.maximum(x, 0), 6))
aten("gelu")(lambda x, *, approximate: nn.gelu(x, approximate == "tanh"))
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


@aten("softmax.int _softmax")
def softmax(x: Tensor, dim: int, *, node: Node) -> Tensor:
    return nn.softmax(with_an_axis(node.tensor(x)), [dim])


@aten("_safe_softmax")
def safe_softmax(x: Tensor, dim: int, *, node: Node) -> Tensor:
    """A softmax that gives zeros, not NaNs, for a row that is all -inf."""
    peak = fn.reduce(with_an_axis(node.tensor(x)), "max", [dim], keepdims=True)
    return fn.where(peak.equal(-math.inf), 0, softmax(x, dim, node=node))


@aten("log_softmax.int _log_softmax")
def log_softmax(x: Tensor, dim: int, *, node: Node) -> Tensor:
    return nn.log_softmax(with_an_axis(node.tensor(x)), [dim])


@decomposition("binary_cross_entropy")
def binary_cross_entropy(x: Any, target: Any, *rest: Any, **named: Any) -> Any:
    """Torch's own decomposition, plus the check of the range that only its kernel makes."""
    is_valid = ((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)).all()
    torch._assert_async(is_valid, "all elements of input and target should be between 0 and 1")
    return decompositions.binary_cross_entropy(x, target, *rest, **named)


# Normalisations


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    return nn.affine(x, scale and scale.astype(x.dtype), bias and bias.astype(x.dtype))


def _statistics(x: Tensor, axes: Iterable[int], epsilon: float, node: Node) -> list[Tensor]:
    """The mean and the reciprocal of the standard deviation, or nothing if neither is read."""
    if not (node.uses(1) or node.uses(2)):
        return []
    mean, variance = nn.moments(x, axes)
    return [mean, 1 / fn.sqrt(variance + epsilon)]


def _last_axes(x: Tensor, shape: Dims) -> range:
    return range(x.rank - len(shape), x.rank)


@aten("layer_norm")
def layer_norm(x: Tensor, shape: Dims, scale: Any, bias: Any, epsilon: float) -> Tensor:
    return _affine(nn.layer_norm(x, _last_axes(x, shape), epsilon), scale, bias)


@aten("native_layer_norm")
def native_layer_norm(
    x: Tensor, shape: Dims, scale: Any, bias: Any, epsilon: float, *, node: Node
) -> list[Tensor]:
    y = layer_norm(x, shape, scale, bias, epsilon)
    return [y, *_statistics(x, _last_axes(x, shape), epsilon, node)]


@aten("rms_norm")
def rms_norm(x: Tensor, shape: Dims, scale: Tensor | None, epsilon: float | None) -> Tensor:
    epsilon = float(ml_dtypes.finfo(widened(x.dtype)).eps) if epsilon is None else epsilon
    return _affine(nn.rms_norm(x, _last_axes(x, shape), epsilon), scale, None)


@aten("_weight_norm", promotes=2)
def weight_norm(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    axes = [axis for axis in range(direction.rank) if dim == -1 or axis != dim % direction.rank]
    return direction * (length / fn.sqrt(fn.reduce(direction * direction, "sum", axes, True)))


@aten("_weight_norm_interface_backward")
def weight_norm_backward(g: Tensor, direction: Tensor, length: Tensor, _: Any, dim: int) -> Any:
    return vjp(lambda v, n: [weight_norm(v, n, dim)], [direction, length], [g])


@aten("group_norm")
def group_norm(x: Tensor, groups: int, scale: Any, bias: Any, epsilon: float) -> Tensor:
    scale, bias = (values and nn.per_channel(values, x) for values in (scale, bias))
    return _affine(nn.group_norm(x, groups, epsilon), scale, bias)


@aten("native_group_norm")
def native_group_norm(x: Tensor, scale: Any, bias: Any, *rest: Any, node: Node) -> list[Tensor]:
    batch, _channels, _plane, groups, epsilon = rest
    statistics = _statistics(nn.in_groups(x, groups), range(2, x.rank + 1), epsilon, node)
    y = group_norm(x, groups, scale, bias, epsilon)
    return [y, *(value.reshape([batch, groups]) for value in statistics)]


@aten("batch_norm")
def batch_norm(
    x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, eps: float
) -> Tensor:
    """Inference only. A program that trains is decomposed to `batch_norm_functional`."""
    return nn.batch_norm(x, scale, bias, mean, variance, eps)


@aten("_native_batch_norm_legit_no_training")
def batch_norm_no_training(
    x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, epsilon: float
) -> list[Tensor]:
    nothing = fn.full(x.graph, [0], 0, x.dtype)
    return [nn.batch_norm(x, scale, bias, mean, variance, epsilon), nothing, nothing]


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_no_stats(
    x: Tensor, scale: Any, bias: Any, training: bool, _: float, epsilon: float
) -> list[Tensor]:
    axes = [0, *range(2, x.rank)]
    mean, variance = (value.squeeze(*axes) for value in nn.moments(x, axes))
    scale, bias = (values and nn.per_channel(values, x) for values in (scale, bias))
    y = _affine(nn.layer_norm(x, axes, epsilon), scale, bias)
    return [y, mean, 1 / fn.sqrt(variance + epsilon)]


@aten("_native_batch_norm_legit_functional")
def batch_norm_functional(x: Tensor, scale: Any, bias: Any, *rest: Any) -> list[Tensor]:
    """Batch normalisation that returns the new running statistics as its last two results."""
    mean, variance, training, momentum, epsilon = rest
    if not training:
        return [*batch_norm_no_training(x, scale, bias, mean, variance, 0, epsilon), mean, variance]
    axes = [0, *range(2, x.rank)]
    new_mean, new_variance = (value.squeeze(*axes) for value in nn.moments(x, axes))
    count = new_mean.like(dims.product(x.shape[axis] for axis in axes))
    running = [
        old.astype(new.dtype) * (1 - momentum) + new * momentum
        for old, new in ((mean, new_mean), (variance, new_variance * (count / (count - 1))))
    ]
    return [*batch_norm_no_stats(x, scale, bias, training, momentum, epsilon), *running]


@decomposition("_native_batch_norm_legit_functional")
def _batch_norm_in_steps(*args: Any) -> Any:
    """In training, the statistics and then element-wise ops, which a backward pass can repeat."""
    return decompositions._native_batch_norm_legit_functional(*args) if args[5] else NotImplemented
