"""Ops on quantized tensors."""

import operator
from collections.abc import Callable
from typing import Literal

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT32, FLOATS
from tenjit.errors import ModelError
from tenjit.frontends.decompositions.nn import affine, leaky_relu, softmax
from tenjit.frontends.decompositions.quantization import bit_fields, quantize_dynamically, saturate
from tenjit.frontends.decompositions.windows import AutoPad, average_pool, spatial_axes
from tenjit.frontends.onnx.ops.normalization import axes_from
from tenjit.frontends.onnx.ops.quantization import dequantize, matmul_integer, product_scale
from tenjit.frontends.onnx.registry import Ints, expect, onnx_op


@onnx_op("MatMulIntegerToFloat", domain="com.microsoft")
def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = matmul_integer(a, b, a_zero, b_zero).astype(FLOAT32)
    y = affine(y, product_scale(a, b, a_scale, b_scale), bias and bias.astype(FLOAT32))
    return y.astype(a_scale.dtype)


@onnx_op("DynamicQuantizeMatMul", domain="com.microsoft")
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = quantize_dynamically(a)
    return matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@onnx_op("QGemm", domain="com.microsoft")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    a, b = (x.transpose([1, 0] if swap else [0, 1]) for x, swap in ((a, transA), (b, transB)))
    y = affine(matmul_integer(a, b, a_zero, b_zero), None, c).astype(FLOAT32)
    y = affine(y, product_scale(a, b, a_scale, b_scale) * alpha, None)
    return y if y_scale is None else _requantized(y, y_scale, y_zero, a)


@onnx_op("MatMulNBits", domain="com.microsoft")
def matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,  # The least precision that will do. We compute in that of `a`.
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`b` holds `N` columns of `K` codes, in blocks that each have a scale and a zero."""
    expect(min(K, N, block_size) > 0, "a positive K, N and block_size")
    blocks = dims.ceildiv(K, block_size)
    codes = bit_fields(b.reshape([N, blocks * block_size * bits // 8]), bits).narrow(1, 0, K)
    scales = scales.reshape([N, blocks])
    if zeros is None:
        zeros = fn.full(a.graph, scales.shape, 1 << bits - 1, codes.dtype)
    elif zeros.dtype not in FLOATS:
        packed = zeros.reshape([N, dims.ceildiv(blocks * bits, 8)])
        zeros = bit_fields(packed, bits).narrow(1, 0, blocks)
    zeros = zeros.reshape(scales.shape)
    if g_idx is not None:  # It names each row's block.
        scales, zeros = (fn.take(t, g_idx.narrow(0, 0, K), 1) for t in (scales, zeros))
    w = dequantize(codes, scales, zeros, block_size=1 if g_idx else block_size)
    return affine(fn.matmul(a, w.transpose([1, 0])), None, bias)


def _requantized(y: Tensor, scale: Tensor | None, zero: Tensor | None, like: Tensor) -> Tensor:
    if scale is None:
        raise ModelError("the scale of the result is required")
    return saturate(y / scale.reshape(()), (zero or like.like(0)).reshape(()))


def _binary(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def definition(*inputs: Tensor | None) -> Tensor:
        expect(len(inputs) in (7, 8), f"7 or 8 inputs, got {len(inputs)}")
        a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (*inputs, None)[:8]
        if not (a and a_scale and b and b_scale):
            raise ModelError("expected two operands with their scales")
        y = combine(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _requantized(y, scale, zero, a)

    return definition


onnx_op("QLinearAdd", domain="com.microsoft")(_binary(operator.add))
onnx_op("QLinearMul", domain="com.microsoft")(_binary(operator.mul))


@onnx_op("QLinearGlobalAveragePool", domain="com.microsoft")
def qlinear_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: bool = False,
) -> Tensor:
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    mean = fn.mean(dequantize(x, x_scale, x_zero), space, keepdims=True)
    return _requantized(mean, y_scale, y_zero, x)


@onnx_op("QLinearConcat", domain="com.microsoft")
def qlinear_concat(*inputs: Tensor, axis: int) -> Tensor:
    """The result's scale and zero, then each part with its own."""
    expect(len(inputs) >= 5 and len(inputs) % 3 == 2 and all(inputs), "a scale and zero a tensor")
    parts = [dequantize(*inputs[n : n + 3]) for n in range(2, len(inputs), 3)]
    return _requantized(fn.concat(parts, axis), inputs[0], inputs[1], inputs[2])


@onnx_op("QLinearAveragePool", domain="com.microsoft")
def qlinear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: Literal[0] = 0,
    count_include_pad: bool = False,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = spatial_axes(x.shape, kernel_shape, strides, pads=pads)
    y = average_pool(dequantize(x, x_scale, x_zero), axes, ceil_mode, count_include_pad, auto_pad)
    return _requantized(y, y_scale, y_zero, x)


@onnx_op("QLinearSigmoid", domain="com.microsoft")
def qlinear_sigmoid(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
) -> Tensor:
    return _requantized(fn.sigmoid(dequantize(x, x_scale, x_zero)), y_scale, y_zero, x)


@onnx_op("QLinearLeakyRelu", domain="com.microsoft")
def qlinear_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _requantized(leaky_relu(dequantize(x, x_scale, x_zero), alpha), y_scale, y_zero, x)


@onnx_op("QLinearSoftmax", domain="com.microsoft")
def qlinear_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    y = softmax(dequantize(x, x_scale, x_zero), axes_from(axis, x) if opset < 13 else [axis])
    return _requantized(y, y_scale, y_zero, x)
