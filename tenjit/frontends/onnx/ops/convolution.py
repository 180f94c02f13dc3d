"""Convolutions: Conv, ConvTranspose, DeformConv and Col2Im. For integers, see `quantization`."""

import math
import operator
from dataclasses import dataclass, replace
from functools import reduce

from tenjit.dialect import Tensor, dims, sliding
from tenjit.dialect import functions as fn
from tenjit.dialect.sliding import AutoPad, WindowAxis
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions import windows
from tenjit.frontends.decompositions.nn import in_groups, per_channel
from tenjit.frontends.decompositions.resampling import corners
from tenjit.frontends.decompositions.windows import spatial_axes
from tenjit.frontends.onnx.registry import Ints, ParameterGroup, Sizes, expect, onnx_op


@dataclass(frozen=True, kw_only=True)
class Window(ParameterGroup):
    """The attributes of a sliding window, which convolutions and pools share."""

    auto_pad: AutoPad = "NOTSET"
    dilations: Ints = ()
    kernel_shape: Ints = ()
    pads: Ints = ()
    strides: Ints = ()

    def axes(self, x: Tensor) -> list[WindowAxis]:
        """The window along each spatial axis of `x`, before `auto_pad` is applied."""
        is_explicit = self.auto_pad in ("NOTSET", "")
        expect(is_explicit or not any(self.pads), "either 'pads' or 'auto_pad', not both")
        return spatial_axes(x.shape, self.kernel_shape, self.strides, self.dilations, self.pads)

    def padded_axes(self, x: Tensor, ceil_mode: bool = False) -> list[WindowAxis]:
        return [axis.padded(self.auto_pad, ceil_mode) for axis in self.axes(x)]

    def for_filters(self, x: Tensor, w: Tensor, group: int) -> "Window":
        """This window with the `kernel_shape` of the filters `w`, which are checked against `x`."""
        shape, given = windows.filter_window(x, w, group), self.kernel_shape
        expect(not given or given == shape, f"{shape} as kernel_shape: {given}")
        return replace(self, kernel_shape=shape)


@onnx_op("Conv")
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, window: Window
) -> Tensor:
    y = sliding.conv(x, w, window.for_filters(x, w, group).padded_axes(x), group)
    return y if bias is None else y + per_channel(bias, y)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    window: Window,
) -> Tensor:
    axes = window.for_filters(x, w, group).axes(x)
    expect(len(output_padding) in (0, len(axes)), f"{len(axes)} entries in output_padding")
    expect(len(output_shape) in (0, len(axes), x.rank), f"{len(axes)} entries in output_shape")
    extra = output_padding or [0] * len(axes)
    if output_shape or window.auto_pad.startswith("SAME"):
        for n, axis in enumerate(axes):
            wanted = output_shape[n - len(axes)] if output_shape else axis.size * axis.stride
            total = (axis.size - 1) * axis.stride + axis.reach + 1 + extra[n] - wanted
            before = dims.maximum((total + int(window.auto_pad != "SAME_UPPER")) // 2, 0)
            axes[n] = replace(axis, before=before, after=total - before)
    y = sliding.conv_transpose(x, w, axes, group, extra)
    return y if bias is None else y + per_channel(bias, y)


@onnx_op("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    window: Window,
) -> Tensor:
    """Sample the input at each tap's offset position, as im2col would, and then multiply."""
    axes = window.for_filters(x, w, group).axes(x)
    batch, rank, wide = x.shape[0], len(axes), widened(x.dtype)
    kernel, space = [axis.window for axis in axes], [axis.count for axis in axes]
    taps, message = math.prod(kernel), f"the offsets or the mask do not fit {x.type} and {w.type}"
    offset = offset.with_shape([batch, offset_group * taps * rank, *space], message)
    offset = offset.astype(wide).reshape([batch, offset_group, *kernel, rank, *space])
    points = []
    for n, axis in enumerate(axes):
        shift = offset.narrow(2 + rank, n, 1).squeeze(2 + rank)
        tap, output = fn.positions(shift, 2 + n), fn.positions(shift, 2 + rank + n)
        regular = tap * axis.dilation + output * axis.stride - axis.before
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
    axes = spatial_axes((1, 1, *image_shape), block_shape, strides, dilations, pads)
    return windows.fold(columns, axes)
