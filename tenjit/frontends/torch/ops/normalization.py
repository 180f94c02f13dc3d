"""Normalisations. The native forms also give their statistics, which are seldom read."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions import nn
from tenjit.frontends.torch.registry import Dims, Node, aten
from tenjit.frontends.torch.vjp import vjp


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    return nn.affine(x, scale and scale.astype(x.dtype), bias and bias.astype(x.dtype))


def _statistics(x: Tensor, axes: Iterable[int], epsilon: float, node: Node) -> list[Tensor]:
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
def native_group_norm(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    batch: Dim,
    channels: Dim,
    plane: Dim,
    groups: int,
    epsilon: float,
    *,
    node: Node,
) -> list[Tensor]:
    statistics = _statistics(nn.in_groups(x, groups), range(2, x.rank + 1), epsilon, node)
    y = group_norm(x, groups, scale, bias, epsilon)
    return [y, *(value.reshape([batch, groups]) for value in statistics)]


@aten("batch_norm")
def batch_norm(
    x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, training: bool, _: float, eps: float
) -> Tensor:
    """A program that trains is decomposed, and never gets here."""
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
def batch_norm_functional(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    """The last two results are the new running statistics."""
    if not training:
        return [*batch_norm_no_training(x, scale, bias, mean, variance, 0, epsilon), mean, variance]
    axes = [0, *range(2, x.rank)]
    centre, spread = (value.squeeze(*axes) for value in nn.moments(x, axes))
    count = spread.like(dims.product(x.shape[axis] for axis in axes))
    running = [
        old.astype(new.dtype) * (1 - momentum) + new * momentum
        for old, new in ((mean, centre), (variance, spread * (count / (count - 1))))
    ]
    return [*batch_norm_no_stats(x, scale, bias, training, momentum, epsilon), *running]
