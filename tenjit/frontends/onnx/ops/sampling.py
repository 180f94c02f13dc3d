"""Ops that read images between their pixels."""

import math
import operator
from functools import reduce
from typing import Literal

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT64, widened
from tenjit.frontends.decompositions.nn import in_groups, per_channel
from tenjit.frontends.decompositions.resampling import (
    SampleMode,
    SamplePadding,
    corners,
    grid_sample,
)
from tenjit.frontends.onnx.ops.windows import filter_axes
from tenjit.frontends.onnx.registry import Ints, Node, expect, onnx_op


@onnx_op("GridSample")
def grid_sample_(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: bool = False,
    mode: Literal[SampleMode, "bilinear", "bicubic"] = "linear",
    padding_mode: SamplePadding = "zeros",
) -> Tensor:
    mode = "linear" if mode == "bilinear" else "cubic" if mode == "bicubic" else mode
    return grid_sample(x, grid, mode, padding_mode, align_corners)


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
    axes = filter_axes(x, w, "NOTSET", dilations, group, kernel_shape, pads, strides)
    batch, rank, wide = x.shape[0], len(axes), widened(x.dtype)
    window, space = [axis.window for axis in axes], [axis.count for axis in axes]
    taps, message = math.prod(window), f"the offsets or the mask do not fit {x.type} and {w.type}"
    offset = offset.with_shape([batch, offset_group * taps * rank, *space], message)
    offset = offset.astype(wide).reshape([batch, offset_group, *window, rank, *space])
    points = []
    for n, axis in enumerate(axes):
        moved = offset.narrow(2 + rank, n, 1).squeeze(2 + rank)
        tap, place = fn.positions(moved, 2 + n), fn.positions(moved, 2 + rank + n)
        points.append(
            (tap * axis.dilation + place * axis.stride - axis.before).astype(wide) + moved
        )
    pixels = in_groups(x.astype(wide), offset_group).move_axis(2, -1)
    leading = [fn.positions(points[0], axis) for axis in (0, 1)]
    under = reduce(operator.add, corners(pixels, leading, points))
    if mask is not None:
        mask = mask.with_shape([batch, offset_group * taps, *space], message)
        under = under * mask.astype(wide).reshape([*under.shape[:-1], 1])
    depth = w.shape[1] * taps
    columns = under.move_axis(-1, 2).reshape([batch, group, depth, dims.product(space)])
    y = fn.matmul(w.astype(wide).reshape([group, w.shape[0] // group, depth]), columns)
    y = y.reshape([batch, w.shape[0], *space]).astype(x.dtype)
    return y if bias is None else y + per_channel(bias, y)


def _bin_points(
    start: Tensor, extent: Tensor, bins: int, ratio: int, node: Node
) -> tuple[Tensor, Tensor]:
    """`[regions, bins, samples]`: points spread over each bin along an axis, and which to use."""
    step = (extent / bins).unsqueeze(1, 2)
    most: Dim = ratio
    count = step.like(ratio).broadcast_to(step.shape)
    if ratio <= 0:
        count = fn.ceil(step)
        largest = fn.maximum(fn.reduce(count, "max", range(3)), 1).astype(INT64)
        [most] = node.bind(largest, "the size of a region")
    sample = fn.iota(start.graph, most).astype(step.dtype)
    first = (
        start.unsqueeze(1, 2) + fn.iota(start.graph, bins).astype(step.dtype).unsqueeze(1) * step
    )
    return first + (sample + 0.5) * step / fn.maximum(count, 1), sample < count


@onnx_op("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    expect(x.rank == 4 and batch_indices.rank == 1, f"images and a vector of indices: {x.type}")
    expect(min(output_height, output_width) > 0, "a positive output_height and output_width")
    message = f"expected four corners for each of {batch_indices.type}, got {rois.type}"
    centred = coordinate_transformation_mode == "half_pixel" and node.opset >= 16
    pixels = x.astype(widened(x.dtype)).move_axis(1, -1)
    rois = rois.with_shape([batch_indices.size, 4], message).astype(pixels.dtype)
    rois = rois * spatial_scale - 0.5 * centred
    points, used, inside = [], x.graph.constant(True), x.graph.constant(True)
    for n, (bins, others) in enumerate([(output_height, (3, 4)), (output_width, (1, 2))]):
        start, end = (rois.narrow(1, corner - n, 1).squeeze(1) for corner in (1, 3))
        extent = end - start if centred else fn.maximum(end - start, 1)
        at, wanted = (
            t.unsqueeze(*others) for t in _bin_points(start, extent, bins, sampling_ratio, node)
        )
        points.append(at)
        used, inside = used & wanted, inside & (at >= -1) & (at <= x.shape[2 + n])
    terms = corners(pixels, [batch_indices.unsqueeze(1, 2, 3, 4)], points, padding="border")
    used, inside = used.unsqueeze(-1), inside.unsqueeze(-1)
    count = fn.reduce(used.astype(pixels.dtype), "sum", [2, 4])
    if mode == "avg":
        total = fn.reduce(fn.where(used & inside, reduce(operator.add, terms), 0), "sum", [2, 4])
        y = total / fn.maximum(count, 1)
    else:  # The standard takes the largest weighted corner, not the largest interpolated value.
        values = fn.where(used, fn.where(inside, reduce(fn.maximum, terms), 0), -math.inf)
        y = fn.where(count > 0, fn.reduce(values, "max", [2, 4]), 0)
    return y.move_axis(-1, 1).astype(x.dtype)
