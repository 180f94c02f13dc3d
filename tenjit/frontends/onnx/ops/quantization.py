"""Quantization: QuantizeLinear, DequantizeLinear, and the ops that take quantized tensors."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tenjit.dialect import Tensor, dims, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.sliding import AutoPad
from tenjit.dialect.types import FLOAT32, FLOAT64, FLOATS, widened
from tenjit.errors import ModelError, UnsupportedError
from tenjit.frontends.decompositions import quantization
from tenjit.frontends.decompositions.movement import remap
from tenjit.frontends.decompositions.nn import affine, leaky_relu, per_channel, softmax
from tenjit.frontends.decompositions.quantization import FORMATS, UINT8, bit_fields, saturate
from tenjit.frontends.decompositions.windows import average_pool, spatial_axes
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.ops.convolution import Window
from tenjit.frontends.onnx.ops.normalization import axes_from
from tenjit.frontends.onnx.registry import Ints, ParameterGroup, expect, onnx_op

onnx_op("DynamicQuantizeLinear")(quantization.quantize_dynamically)


def _along_axis(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Make scales or zero points broadcast against `x`. They are per tensor, axis or block."""
    if values.size == 1 and not block_size:
        return values.reshape(())
    axis = shapes.axis(axis, x.rank)
    size, message = x.shape[axis], f"{values.type} does not fit axis {axis} of {x.type}"
    if not block_size:
        return values.with_shape([size], message).unsqueeze(*range(1, x.rank - axis))
    expect(block_size > 0, f"a positive block_size, got {block_size}")
    blocks = (*x.shape[:axis], dims.ceildiv(size, block_size), *x.shape[axis + 1 :])
    return remap(values.with_shape(blocks, message), axis, size, lambda i: i // block_size)


@onnx_op("QuantizeLinear")
@onnx_op("QuantizeLinear", domain="com.microsoft")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: bool = True,  # Only for 8-bit floats, which are not supported.
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else UINT8
    zero = x.graph.constant(0, dtype) if zero is None else _along_axis(zero, x, axis, block_size)
    expect(zero.dtype == dtype, f"a zero point of type {dtype}, got {zero.type}")
    working = element_type(precision) if precision else scale.dtype
    working = working if working in FLOATS else FLOAT64
    steps = x.astype(working) / _along_axis(scale, x, axis, block_size).astype(working)
    return quantization.saturate(steps, zero)


@onnx_op("DequantizeLinear")
@onnx_op("DequantizeLinear", domain="com.microsoft")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    steps = x.astype(widened(dtype))
    if zero is not None:
        steps = steps - _along_axis(zero, x, axis, block_size).astype(steps.dtype)
    return (steps * _along_axis(scale, x, axis, block_size).astype(steps.dtype)).astype(dtype)


@onnx_op("DequantizePacked")
def dequantize_packed(x: Tensor, *, format: str, shape: Ints, output_dtype: int = 1) -> Tensor:
    formats = {f"gguf:{name}": layout for name, layout in FORMATS.items()}
    if (layout := formats.get(format)) is None:
        raise UnsupportedError(f"the format {format!r} is not among {', '.join(formats)}")
    whole = shape and min(shape) >= 0 and shape[-1] % layout.elements == 0
    expect(whole, f"a shape whose rows are blocks of {layout.elements}, got {shape}")
    blocks = dims.product(shape) // layout.elements
    message = f"expected {blocks * layout.nbytes} bytes for {shape} in {format}, got {x.type}"
    rows = x.with_shape([blocks * layout.nbytes], message).reshape([blocks, layout.nbytes])
    return layout.decode(rows).reshape(shape).astype(element_type(output_dtype))


def _by_row(values: Tensor, a: Tensor) -> Tensor:
    return _along_axis(values, a, -2) if values.rank <= 1 else values


def _by_column(values: Tensor, b: Tensor) -> Tensor:
    return _along_axis(values, b, -1) if values.rank <= 1 else values


@onnx_op("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero, b_zero = a_zero and _by_row(a_zero, a), b_zero and _by_column(b_zero, b)
    return quantization.integer_matmul(a, b, a_zero, b_zero)


def _product_scale(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """The scale of `a @ b`, in float32."""
    return _by_row(a_scale, a).astype(FLOAT32) * _by_column(b_scale, b).astype(FLOAT32)


@onnx_op("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = matmul_integer(a, b, a_zero, b_zero).astype(FLOAT32)
    factor = _product_scale(a, b, a_scale, b_scale) / y_scale.reshape(()).astype(FLOAT32)
    return saturate(y * factor.broadcast_to(y.shape), y_zero.reshape(()))


@onnx_op("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    group: int = 1,
    window: Window,
) -> Tensor:
    axes = window.for_filters(x, w, group).padded_axes(x)
    x_zero, w_zero = x_zero and x_zero.reshape(()), w_zero and _along_axis(w_zero, w, 0)
    return quantization.integer_conv(x, w, x_zero, w_zero, axes, group)


@onnx_op("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    window: Window,
) -> Tensor:
    y = conv_integer(x, w, x_zero, w_zero, group=group, window=window)
    y = y if bias is None else y + per_channel(bias, y)
    factor = x_scale.reshape(()) * _along_axis(w_scale, y, 1) / y_scale.reshape(())
    return saturate(y.astype(FLOAT32) * factor, y_zero.reshape(()))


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
    """Here a vector `a_scale` has an entry for each column, as `b_scale` does."""
    y = matmul_integer(a, b, a_zero, b_zero).astype(FLOAT32)
    scale = _by_column(a_scale, b).astype(FLOAT32) * _by_column(b_scale, b).astype(FLOAT32)
    y = affine(y, scale, bias and bias.astype(FLOAT32))
    return y.astype(a_scale.dtype)


@onnx_op("DynamicQuantizeMatMul", domain="com.microsoft")
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = quantization.quantize_dynamically(a)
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
    y = affine(y, _product_scale(a, b, a_scale, b_scale) * alpha, None)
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
    accuracy_level: int = 0,  # A lower bound on precision. That of `a` is used.
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """`b` holds `N` columns of `K` packed integers, in blocks with a scale and zero point each."""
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
    if g_idx is not None:  # The block that each of the K rows belongs to.
        scales, zeros = (fn.take(t, g_idx.narrow(0, 0, K), 1) for t in (scales, zeros))
    w = dequantize(codes, scales, zeros, block_size=1 if g_idx else block_size)
    return affine(fn.matmul(a, w.transpose([1, 0])), None, bias)


def _requantized(y: Tensor, scale: Tensor | None, zero: Tensor | None, like: Tensor) -> Tensor:
    """Quantize the result of a QLinear op. The default zero point has the dtype of `like`."""
    if scale is None:
        raise ModelError("the scale of the result is required")
    return saturate(y / scale.reshape(()), (zero or like.like(0)).reshape(()))


def _qlinear_binary(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def definition(*inputs: Tensor | None) -> Tensor:
        expect(len(inputs) in (7, 8), f"7 or 8 inputs, got {len(inputs)}")
        a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (*inputs, None)[:8]
        if not (a and a_scale and b and b_scale):
            raise ModelError("expected two operands with their scales")
        y = combine(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _requantized(y, scale, zero, a)

    return definition


onnx_op("QLinearAdd", domain="com.microsoft")(_qlinear_binary(operator.add))
onnx_op("QLinearMul", domain="com.microsoft")(_qlinear_binary(operator.mul))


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
    """The inputs are the result's scale and zero point, and then each tensor with its own."""
    expect(len(inputs) >= 5 and len(inputs) % 3 == 2 and all(inputs), "a scale and zero a tensor")
    parts = [dequantize(*inputs[n : n + 3]) for n in range(2, len(inputs), 3)]
    return _requantized(fn.concat(parts, axis), inputs[0], inputs[1], inputs[2])


@dataclass(frozen=True)
class _UnaryInputs(ParameterGroup):
    """The inputs of a QLinear op with one operand, which is computed in floats."""

    x: Tensor
    x_scale: Tensor
    x_zero: Tensor | None = None
    y_scale: Tensor | None = None
    y_zero: Tensor | None = None

    def apply(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        y = function(dequantize(self.x, self.x_scale, self.x_zero))
        return _requantized(y, self.y_scale, self.y_zero, self.x)


@onnx_op("QLinearAveragePool", domain="com.microsoft")
def qlinear_average_pool(
    inputs: _UnaryInputs,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: Literal[0] = 0,
    count_include_pad: bool = False,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = spatial_axes(inputs.x.shape, kernel_shape, strides, pads=pads)
    # Unlike AveragePool, it counts what `ceil_mode` adds as padding.
    axes = [axis.padded(auto_pad, ceil_mode) for axis in axes]
    return inputs.apply(lambda x: average_pool(x, axes, count_include_pad=count_include_pad))


@onnx_op("QLinearSigmoid", domain="com.microsoft")
def qlinear_sigmoid(inputs: _UnaryInputs) -> Tensor:
    return inputs.apply(fn.sigmoid)


@onnx_op("QLinearLeakyRelu", domain="com.microsoft")
def qlinear_leaky_relu(inputs: _UnaryInputs, *, alpha: float = 0.01) -> Tensor:
    return inputs.apply(lambda x: leaky_relu(x, alpha))


@onnx_op("QLinearSoftmax", domain="com.microsoft")
def qlinear_softmax(inputs: _UnaryInputs, *, opset: int, axis: int = -1) -> Tensor:
    return inputs.apply(lambda x: softmax(x, axes_from(axis, x) if opset < 13 else [axis]))
