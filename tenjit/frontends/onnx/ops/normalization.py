"""Softmax and the normalisations. Statistics are never narrower than float32, whatever
`stash_type` asks for."""

from typing import Literal

from tenjit.dialect import Tensor, composites, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.types import widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.registry import Node, expect, onnx_op


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """`values`, one for each channel of `x`, shaped to broadcast against it."""
    message = f"expected a value for each channel of {x.type}, got {values.type}"
    values = values.with_shape(x.shape[1 : 1 + max(values.rank, 1)], message)
    return values.unsqueeze(*range(values.rank, x.rank - 1))


def _axes_from(axis: int, x: Tensor) -> tuple[int, ...]:
    return tuple(range(shapes.axis(axis, x.rank), x.rank))


def _softmax_axes(x: Tensor, axis: int | None, node: Node) -> tuple[int, ...]:
    if node.opset < 13:
        return _axes_from(1 if axis is None else axis, x)
    return (shapes.axis(-1 if axis is None else axis, x.rank),)


@onnx_op("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    return x.graph.emit(composites.Softmax(_softmax_axes(x, axis, node)), x)


@onnx_op("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    axes, wide = _softmax_axes(x, axis, node), x.astype(widened(x.dtype))
    shifted = wide - fn.reduce(wide, "max", axes, keepdims=True)
    # The peak's own 1 stays out of the sum, where it would swallow a log-probability near zero.
    peaks = shifted.equal(0)
    rest = fn.reduce(fn.where(peaks, 0, fn.exp(shifted)), "sum", axes, keepdims=True)
    ties = fn.reduce(peaks.astype(wide.dtype), "sum", axes, keepdims=True) - 1
    return (shifted - fn.log1p(rest + ties)).astype(x.dtype)


@onnx_op("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    first, *others = _softmax_axes(x, axis, node)
    rows = x.reshape([*x.shape[:first], -1]) if others else x
    best = fn.arg_extreme(rows, "max", first).unsqueeze(first)
    return fn.positions(rows, first).equal(best).astype(x.dtype).reshape(x.shape)


@onnx_op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Tensor]:
    axes = _axes_from(axis, x)
    y = x.graph.emit(composites.LayerNorm(axes, epsilon), x) * scale.broadcast_to(x.shape)
    y = y if bias is None else y + bias.broadcast_to(x.shape)
    if node.outputs == 1:
        return [y]
    wide, stash = x.astype(widened(x.dtype)), element_type(stash_type)
    mean = fn.mean(wide, axes, keepdims=True)
    centred = wide - mean
    deviation = fn.sqrt(fn.mean(centred * centred, axes, keepdims=True) + epsilon)
    return [y, mean.astype(stash), (1 / deviation).astype(stash)]


@onnx_op("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y = x.graph.emit(composites.RmsNorm(_axes_from(axis, x), epsilon), x)
    return y.astype(scale.dtype) * scale.broadcast_to(x.shape)


@onnx_op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    y = x.graph.emit(composites.LayerNorm(_axes_from(2, x), epsilon), x)
    return y * per_channel(scale, x) + per_channel(bias, x)


@onnx_op("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> Tensor:
    expect(x.rank >= 2 and num_groups > 0, f"channels and groups, got {x.type} and {num_groups}")
    groups = x.reshape([x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]])
    if node.opset < 21:  # Until then, a scale and a bias served a whole group.
        return instance_norm(groups, scale, bias, epsilon=epsilon).reshape(x.shape)
    y = x.graph.emit(composites.LayerNorm(_axes_from(2, groups), epsilon), groups)
    return y.reshape(x.shape) * per_channel(scale, x) + per_channel(bias, x)


@onnx_op("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
) -> Tensor:
    """One product and one sum, which can fold into the weights before them."""
    if training_mode:
        raise UnsupportedError("training_mode is not supported")
    wide = widened(x.dtype)
    scale, bias, mean, variance = (t.astype(wide) for t in (scale, bias, mean, variance))
    factor = scale / fn.sqrt(variance + epsilon)
    y = (x if x.rank > 1 else x.unsqueeze(-1)).astype(wide)
    y = y * per_channel(factor, y) + per_channel(bias - mean * factor, y)
    return y.astype(x.dtype).reshape(x.shape)


@onnx_op("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    wide = x.astype(widened(x.dtype))
    total = fn.reduce(abs(wide) if p == 1 else wide * wide, "sum", [axis], keepdims=True)
    norm = total if p == 1 else fn.sqrt(total)
    return fn.where(norm.equal(0), 0, wide / norm).astype(x.dtype)


@onnx_op("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    expect(x.rank >= 2 and size > 0, f"channels and a positive size, got {x.type} and {size}")
    wide = x.astype(widened(x.dtype))
    window = ops.Pool("sum", (1,), (1,), ((size - 1) // 2,), (size // 2,), window=(size,))
    squares = (wide * wide).reshape([*x.shape[:2], -1]).move_axis(1, 2)
    total = fn.pool(squares, window).move_axis(2, 1).reshape(x.shape)
    return (wide / fn.power(total * (alpha / size) + bias, wide.like(beta))).astype(x.dtype)
