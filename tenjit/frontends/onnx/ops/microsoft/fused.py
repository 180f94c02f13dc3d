"""Activations, norms and products that were fused with their neighbours."""

from typing import Literal

from tenjit.dialect import Tensor
from tenjit.dialect import functions as fn
from tenjit.dialect.types import INT32, widened
from tenjit.errors import ModelError
from tenjit.frontends.decompositions import nn
from tenjit.frontends.decompositions.nn import affine
from tenjit.frontends.onnx.ops.normalization import axes_from
from tenjit.frontends.onnx.ops.products import scaled
from tenjit.frontends.onnx.registry import expect, onnx_op


@onnx_op("Gelu", "BiasGelu", domain="com.microsoft")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(affine(x, None, bias))


@onnx_op("FastGelu", domain="com.microsoft")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(affine(x, None, bias), approximate=True)


@onnx_op("QuickGelu", domain="com.microsoft")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * fn.sigmoid(x * alpha)


@onnx_op("FusedMatMul", domain="com.microsoft")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Tensor:
    def arranged(x: Tensor, rows_first: bool, transposed: bool) -> Tensor:
        x = x.move_axis(0, -2) if rows_first else x
        return x.move_axis(-1, -2) if transposed and x.rank > 1 else x

    y = fn.matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return scaled(y, alpha)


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
    total = affine(x, None, bias) + skip.broadcast_to(x.shape)
    mean, variance = nn.moments(total, [-1])
    y = affine(nn.layer_norm(total, [-1], epsilon), gamma, beta)
    return [y, mean, 1 / fn.sqrt(variance + epsilon), total]


@onnx_op("SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    total = affine(x, None, bias) + skip.broadcast_to(x.shape)
    y, inverse = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return [y, inverse.like(0).broadcast_to(inverse.shape), inverse, total]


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
