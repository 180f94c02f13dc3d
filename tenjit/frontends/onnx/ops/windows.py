"""Convolution and pooling."""

import dataclasses
from typing import Literal

from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Shape
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions import windows
from tenjit.frontends.decompositions.nn import per_channel
from tenjit.frontends.decompositions.windows import AutoPad, WindowAxis
from tenjit.frontends.onnx.registry import Ints, Node, Sizes, expect, onnx_op


def _axes(
    x: Tensor, window: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> list[WindowAxis]:
    expect(auto_pad in ("NOTSET", "") or not any(pads), "either 'pads' or 'auto_pad', not both")
    return windows.spatial_axes(x.shape, window, strides, dilations, pads)


def filter_axes(
    x: Tensor,
    w: Tensor,
    auto_pad: AutoPad,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> list[WindowAxis]:
    """From the attributes that all convolutions have. `auto_pad` is checked, but not applied."""
    window = windows.filter_window(x, w, group)
    expect(not kernel_shape or kernel_shape == window, f"{window} as kernel_shape: {kernel_shape}")
    return _axes(x, window, strides, dilations, pads, auto_pad)


@onnx_op("Conv")
def conv(
    x: Tensor,
    w: Tensor,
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
    y = windows.conv(x, w, [axis.padded(auto_pad) for axis in axes], group)
    return y if bias is None else y + per_channel(bias, y)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = filter_axes(x, w, auto_pad, dilations, group, kernel_shape, pads, strides)
    expect(len(output_padding) in (0, len(axes)), f"{len(axes)} entries in output_padding")
    expect(len(output_shape) in (0, len(axes), x.rank), f"{len(axes)} entries in output_shape")
    extra = output_padding or [0] * len(axes)
    if output_shape or auto_pad.startswith("SAME"):
        for n, axis in enumerate(axes):
            wanted = output_shape[n - len(axes)] if output_shape else axis.size * axis.stride
            total = (axis.size - 1) * axis.stride + axis.reach + 1 + extra[n] - wanted
            before = dims.maximum((total + int(auto_pad != "SAME_UPPER")) // 2, 0)
            axes[n] = dataclasses.replace(axis, before=before, after=total - before)
    y = windows.conv_transpose(x, w, axes, group, extra)
    return y if bias is None else y + per_channel(bias, y)


@onnx_op("Col2Im")
def col2im(
    columns: Tensor,
    image_shape: Sizes,
    block_shape: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    for size in image_shape:
        columns.graph.require_at_most(0, size, f"the image shape {image_shape} is negative")
    axes = windows.spatial_axes((1, 1, *image_shape), block_shape, strides, dilations, pads)
    return windows.fold(columns, axes)


@onnx_op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Literal[0, 1] = 0,
    strides: Ints = (),
    node: Node,
) -> list[Tensor]:
    given = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    axes = [axis.padded(auto_pad, ceil_mode) for axis in given]
    y = windows.pool(x, "max", axes)
    if node.outputs == 1:
        return [y]
    offsets, plane = windows.max_pool_indices(x, axes), x.shape[2:]
    if storage_order:
        by_columns = fn.iota(x.graph, dims.product(plane)).reshape(plane[::-1])
        offsets = fn.take(by_columns.transpose(range(len(plane))[::-1]).reshape([-1]), offsets, 0)
    channel = fn.positions(y, 0) * x.shape[1] + fn.positions(y, 1)
    return [y, channel * dims.product(plane) + offsets]


@onnx_op("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Sizes | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = windows.spatial_axes(x.shape, kernel_shape, strides, pads=pads)
    space = ((a.size - 1) * a.stride + a.window - a.before - a.after for a in axes)
    shape: Shape = (*x.shape[:2], *space) if output_shape is None else tuple(output_shape)
    expect(len(shape) == x.rank, f"{x.rank} sizes in output_shape, got {list(shape)}")
    zeros = fn.full(x.graph, shape, 0, x.dtype).reshape([dims.product(shape)])
    return fn.put_nd(zeros, [indices], x, ops.Scatter("set")).reshape(shape)


@onnx_op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    given = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    for axis in given if ceil_mode and count_include_pad and auto_pad in ("NOTSET", "") else ():
        # The text is silent on whether what overhangs the padding counts. It cites PyTorch, where
        # it does not. That has no dilation, on which ONNX Runtime and ONNX's own test disagree.
        if axis.dilation > 1:
            overhang = axis.padded(ceil_mode=True).count - axis.count
            message = "the average of a dilated window that overhangs its padding is ambiguous"
            x.graph.require(overhang, f"{message}: turn off count_include_pad or ceil_mode")
    return windows.average_pool(x, given, ceil_mode, count_include_pad, auto_pad)


def _raised(x: Tensor, p: float) -> Tensor:
    expect(p > 0, f"a positive p, got {p}")
    wide = abs(x.astype(widened(x.dtype)))
    return fn.power(wide, wide.like(p))


@onnx_op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad)
    total = windows.pool(_raised(x, p), "sum", [axis.padded(auto_pad, ceil_mode) for axis in axes])
    return _raised(total, 1 / p).astype(x.dtype)


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    total = fn.reduce(_raised(x, p), "sum", range(2, x.rank), keepdims=True)
    return _raised(total, 1 / p).astype(x.dtype)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return fn.mean(x, range(2, x.rank), keepdims=True)


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return fn.reduce(x, "max", range(2, x.rank), keepdims=True)
