"""Softmax and the normalizations, including ONNX Runtime's fused ones.

Statistics are computed in float32 or wider, whatever `stash_type` asks for.
"""

from typing import Literal

from tenjit.dialect import Tensor, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.types import INT32, widened
from tenjit.errors import ModelError
from tenjit.frontends.decompositions import nn
from tenjit.frontends.decompositions.nn import affine, per_channel
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.registry import Ints, OnnxNode, expect, onnx_op


def axes_from(axis: int, x: Tensor) -> tuple[int, ...]:
    return tuple(range(shapes.axis(axis, x.rank), x.rank))


def _softmax_axes(x: Tensor, axis: int | None, node: OnnxNode) -> tuple[int, ...]:
    if node.opset < 13:
        return axes_from(1 if axis is None else axis, x)
    return (shapes.axis(-1 if axis is None else axis, x.rank),)


@onnx_op("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, node: OnnxNode) -> Tensor:
    return nn.softmax(x, _softmax_axes(x, axis, node))


@onnx_op("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, node: OnnxNode) -> Tensor:
    return nn.log_softmax(x, _softmax_axes(x, axis, node))


@onnx_op("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, node: OnnxNode) -> Tensor:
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
    node: OnnxNode,
) -> list[Tensor]:
    axes = axes_from(axis, x)
    y = nn.affine(nn.layer_norm(x, axes, epsilon), scale, bias)
    if node.outputs == 1:
        return [y]
    (mean, variance), stash = nn.moments(x, axes), element_type(stash_type)
    return [y, mean.astype(stash), (1 / fn.sqrt(variance + epsilon)).astype(stash)]


@onnx_op("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    y = nn.rms_norm(x, axes_from(axis, x), epsilon)
    return y.astype(scale.dtype) * scale.broadcast_to(x.shape)


@onnx_op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    y = nn.layer_norm(x, axes_from(2, x), epsilon)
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
    node: OnnxNode,
) -> Tensor:
    if node.opset < 21:  # The scale and bias are per group, not per channel.
        groups = nn.in_groups(x, num_groups)
        return instance_norm(groups, scale, bias, epsilon=epsilon).reshape(x.shape)
    return nn.group_norm(x, num_groups, epsilon) * per_channel(scale, x) + per_channel(bias, x)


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
) -> list[Tensor]:
    y = x if x.rank > 1 else x.unsqueeze(-1)
    running = []
    if training_mode:
        others = [0, *range(2, y.rank)]
        current = [moment.squeeze(*others) for moment in nn.moments(y, others)]
        for old, new in zip((mean, variance), current):
            blend = old.astype(new.dtype) * momentum + new * (1 - momentum)
            running.append(blend.astype(old.dtype))
        mean, variance = current
    return [nn.batch_norm(y, scale, bias, mean, variance, epsilon).reshape(x.shape), *running]


@onnx_op("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    """Before opset 29, ONNX's function body takes a variance that a large mean cancels."""
    mean, variance = nn.moments(x, axes or range(x.rank))
    return ((x.astype(mean.dtype) - mean) / (fn.sqrt(variance) + epsilon)).astype(x.dtype)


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


@onnx_op("SkipLayerNormalization", domain="com.microsoft")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _residual_sum(x, skip, bias)
    mean, variance = nn.moments(total, [-1])
    y = affine(nn.layer_norm(total, [-1], epsilon).astype(x.dtype), gamma, beta)
    return [y, mean, 1 / fn.sqrt(variance + epsilon), total.astype(x.dtype)]


@onnx_op("SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = _residual_sum(x, skip, bias)
    y, inverse = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return [y, inverse.like(0).broadcast_to(inverse.shape), inverse, total.astype(x.dtype)]


def _residual_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    """In float32 at least: the sum may overflow a half although its norm does not."""
    wide = widened(x.dtype)
    total = affine(x.astype(wide), None, bias and bias.astype(wide))
    return affine(total, None, skip.astype(wide))


@onnx_op("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    axes, wide = axes_from(axis, x), x.astype(widened(x.dtype))
    y = affine(nn.rms_norm(x, axes, epsilon).astype(scale.dtype), scale, None)
    return [y, 1 / fn.sqrt(fn.mean(wide * wide, axes, keepdims=True) + epsilon)]


@onnx_op("EmbedLayerNormalization", domain="com.microsoft")
def embed_layer_norm(
    input_ids: Tensor,
    segment_ids: Tensor | None = None,
    words: Tensor | None = None,
    positions: Tensor | None = None,
    segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> list[Tensor]:
    """The second output counts the tokens that `mask` keeps."""
    if words is None or positions is None or input_ids.rank != 2:
        raise ModelError("expected a matrix of ids, and embeddings of words and positions")
    expect((segment_ids is None) == (segments is None), "segment ids together with their embedding")
    total = fn.take(words, input_ids, 0)
    total = affine(total, None, fn.take(positions, position_ids or fn.positions(input_ids, 1), 0))
    total = affine(total, None, segments and segment_ids and fn.take(segments, segment_ids, 0))
    kept = (mask or input_ids.like(0)).broadcast_to(input_ids.shape).equal(1).astype(INT32)
    y = affine(nn.layer_norm(total, [-1], epsilon), gamma, beta)
    return [y, fn.reduce(kept, "sum", [1]), total]
