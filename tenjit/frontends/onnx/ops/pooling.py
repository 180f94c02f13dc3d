"""Pooling: MaxPool, AveragePool, LpPool, their global forms, MaxUnpool and RoiAlign."""

import math
import operator
from functools import reduce
from typing import Literal

from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.types import INT64, widened
from tenjit.frontends.decompositions import windows
from tenjit.frontends.decompositions.resampling import corners
from tenjit.frontends.onnx.ops.convolution import Window
from tenjit.frontends.onnx.registry import OnnxNode, Sizes, expect, onnx_op


@onnx_op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    ceil_mode: bool = False,
    storage_order: Literal[0, 1] = 0,
    window: Window,
    node: OnnxNode,
) -> list[Tensor]:
    axes = window.padded_axes(x, ceil_mode)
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
    x: Tensor, indices: Tensor, output_shape: Sizes | None = None, *, window: Window
) -> Tensor:
    axes = window.axes(x)
    space = ((a.size - 1) * a.stride + a.window - a.before - a.after for a in axes)
    shape: Shape = (*x.shape[:2], *space) if output_shape is None else tuple(output_shape)
    expect(len(shape) == x.rank, f"{x.rank} sizes in output_shape, got {list(shape)}")
    zeros = fn.full(x.graph, shape, 0, x.dtype).reshape([dims.product(shape)])
    return fn.put_nd(zeros, [indices], x, ops.Scatter("set")).reshape(shape)


@onnx_op("AveragePool")
def average_pool(
    x: Tensor, *, ceil_mode: bool = False, count_include_pad: bool = False, window: Window
) -> Tensor:
    given, auto_pad = window.axes(x), window.auto_pad
    for axis in given if ceil_mode and count_include_pad and auto_pad in ("NOTSET", "") else ():
        # The standard does not say whether the part of a window beyond the padding counts. It cites
        # PyTorch, where it does not. PyTorch has no dilation here, and with dilation ONNX Runtime
        # and ONNX's own test disagree.
        if axis.dilation > 1:
            overhang = axis.padded(ceil_mode=True).count - axis.count
            message = "the average of a dilated window that overhangs its padding is ambiguous"
            x.graph.require(overhang, f"{message}: turn off count_include_pad or ceil_mode")
    return windows.average_pool(x, given, ceil_mode, count_include_pad, auto_pad)


def _abs_power(x: Tensor, p: float) -> Tensor:
    expect(p > 0, f"a positive p, got {p}")
    wide = abs(x.astype(widened(x.dtype)))
    return fn.power(wide, wide.like(p))


@onnx_op("LpPool")
def lp_pool(x: Tensor, *, ceil_mode: bool = False, p: int = 2, window: Window) -> Tensor:
    axes = window.padded_axes(x, ceil_mode)
    total = windows.pool(_abs_power(x, p), "sum", axes)
    return _abs_power(total, 1 / p).astype(x.dtype)


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    total = fn.reduce(_abs_power(x, p), "sum", range(2, x.rank), keepdims=True)
    return _abs_power(total, 1 / p).astype(x.dtype)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return fn.mean(x, range(2, x.rank), keepdims=True)


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return fn.reduce(x, "max", range(2, x.rank), keepdims=True)


def _bin_points(
    start: Tensor, extent: Tensor, bins: int, ratio: int, node: OnnxNode
) -> tuple[Tensor, Tensor]:
    """The sample points along one axis, as `[regions, bins, samples]`, and a mask of used ones."""
    step = (extent / bins).unsqueeze(1, 2)
    max_samples: Dim = ratio
    count = step.like(ratio).broadcast_to(step.shape)
    if ratio <= 0:
        count = fn.ceil(step)
        largest = fn.maximum(fn.reduce(count, "max", range(3)), 1).astype(INT64)
        [max_samples] = node.sizes(largest, "the size of a region")
    sample = fn.iota(start.graph, max_samples).astype(step.dtype)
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
    node: OnnxNode,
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
