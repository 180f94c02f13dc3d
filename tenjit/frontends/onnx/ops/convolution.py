"""Convolutions: Conv, ConvTranspose, DeformConv and Col2Im. For integers, see `quantization`."""

import dataclasses
import math
import operator
from functools import reduce

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions import windows
from tenjit.frontends.decompositions.nn import in_groups, per_channel
from tenjit.frontends.decompositions.resampling import corners
from tenjit.frontends.decompositions.windows import AutoPad, WindowAxis
from tenjit.frontends.onnx.registry import Ints, Sizes, expect, onnx_op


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


@onnx_op("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """Sample the input at each tap's offset position, as im2col would, and then multiply."""
    axes = filter_axes(x, w, "NOTSET", dilations, group, kernel_shape, pads, strides)
    batch, rank, wide = x.shape[0], len(axes), widened(x.dtype)
    window, space = [axis.window for axis in axes], [axis.count for axis in axes]
    taps, message = math.prod(window), f"the offsets or the mask do not fit {x.type} and {w.type}"
    offset = offset.with_shape([batch, offset_group * taps * rank, *space], message)
    offset = offset.astype(wide).reshape([batch, offset_group, *window, rank, *space])
    points = []
    for n, axis in enumerate(axes):
        shift = offset.narrow(2 + rank, n, 1).squeeze(2 + rank)
        tap, place = fn.positions(shift, 2 + n), fn.positions(shift, 2 + rank + n)
        regular = tap * axis.dilation + place * axis.stride - axis.before
        points.append(regular.astype(wide) + shift)
    pixels = in_groups(x.astype(wide), offset_group).move_axis(2, -1)
    leading = [fn.positions(points[0], axis) for axis in (0, 1)]
    samples = reduce(operator.add, corners(pixels, leading, points))
    if mask is not None:
        mask = mask.with_shape([batch, offset_group * taps, *space], message)
        samples = samples * mask.astype(wide).reshape([*samples.shape[:-1], 1])
    depth = w.shape[1] * taps
    columns = samples.move_axis(-1, 2).reshape([batch, group, depth, dims.product(space)])
    y = fn.matmul(w.astype(wide).reshape([group, w.shape[0] // group, depth]), columns)
    y = y.reshape([batch, w.shape[0], *space]).astype(x.dtype)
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
    """`window_axes` for a convolution with the filters `w`, which are checked against `x`."""
    window = windows.filter_window(x, w, group)
    expect(not kernel_shape or kernel_shape == window, f"{window} as kernel_shape: {kernel_shape}")
    return window_axes(x, window, strides, dilations, pads, auto_pad)


def window_axes(
    x: Tensor, window: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> list[WindowAxis]:
    """The sliding window along each spatial axis of `x`. The caller applies `auto_pad`."""
    expect(auto_pad in ("NOTSET", "") or not any(pads), "either 'pads' or 'auto_pad', not both")
    return windows.spatial_axes(x.shape, window, strides, dilations, pads)
