"""Linear quantization, and products of quantized tensors."""

from tenjit.dialect import Tensor, dims, shapes
from tenjit.dialect.types import FLOAT32, FLOAT64, FLOATS, widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import quantization
from tenjit.frontends.decompositions.movement import remap
from tenjit.frontends.decompositions.nn import per_channel
from tenjit.frontends.decompositions.quantization import FORMATS, UINT8, saturate
from tenjit.frontends.decompositions.windows import AutoPad
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.ops.windows import filter_axes
from tenjit.frontends.onnx.registry import Ints, expect, onnx_op

onnx_op("DynamicQuantizeLinear")(quantization.quantize_dynamically)


def along(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zeros, to broadcast against `x`: one for all, or for each position or block."""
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
    saturate: bool = True,  # It concerns only 8-bit floats.
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else UINT8
    zero = x.graph.constant(0, dtype) if zero is None else along(zero, x, axis, block_size)
    expect(zero.dtype == dtype, f"a zero point of type {dtype}, got {zero.type}")
    working = element_type(precision) if precision else scale.dtype
    working = working if working in FLOATS else FLOAT64
    steps = x.astype(working) / along(scale, x, axis, block_size).astype(working)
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
        steps = steps - along(zero, x, axis, block_size).astype(steps.dtype)
    return (steps * along(scale, x, axis, block_size).astype(steps.dtype)).astype(dtype)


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
    return along(values, a, -2) if values.rank <= 1 else values


def _by_column(values: Tensor, b: Tensor) -> Tensor:
    return along(values, b, -1) if values.rank <= 1 else values


@onnx_op("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero, b_zero = a_zero and _by_row(a_zero, a), b_zero and _by_column(b_zero, b)
    return quantization.integer_matmul(a, b, a_zero, b_zero)


def product_scale(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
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
    factor = product_scale(a, b, a_scale, b_scale) / y_scale.reshape(()).astype(FLOAT32)
    return saturate(y * factor.broadcast_to(y.shape), y_zero.reshape(()))


@onnx_op("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = filter_axes(x, w, auto_pad, dilations, group, kernel_shape, pads, strides)
    x_zero, w_zero = x_zero and x_zero.reshape(()), w_zero and along(w_zero, w, 0)
    axes = [axis.padded(auto_pad) for axis in axes]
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
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = filter_axes(x, w, auto_pad, dilations, group, kernel_shape, pads, strides)
    axes = [axis.padded(auto_pad) for axis in axes]
    y = quantization.integer_conv(x, w, x_zero.reshape(()), along(w_zero, w, 0), axes, group)
    y = y if bias is None else y + per_channel(bias, y)
    factor = x_scale.reshape(()) * along(w_scale, y, 1) / y_scale.reshape(())
    return saturate(y.astype(FLOAT32) * factor, y_zero.reshape(()))
