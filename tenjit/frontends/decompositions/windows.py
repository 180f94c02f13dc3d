"""Sliding windows beyond `dialect/sliding.py`: checks of their layout, fold, and pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.sliding import AutoPad, WindowAxis, attributes, unfold
from tenjit.dialect.types import FLOATS, widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import expect

Ints: TypeAlias = Sequence[int]


def spatial_axes(
    shape: Shape, window: Ints, strides: Ints = (), dilations: Ints = (), pads: Ints = ()
) -> list[WindowAxis]:
    """The window's axes over a channels-first `shape`. `pads` has all befores, then all afters."""
    count = len(shape) - 2
    expect(count > 0, f"batch, channel and spatial axes, got {list(shape)}")
    lists = {"kernel_shape": window, "strides": strides, "dilations": dilations}
    for name, entries in lists.items():
        fits = len(entries) == count and min(entries) > 0
        optional = not entries and name != "kernel_shape"
        expect(fits or optional, f"{count} positive {name} for {list(shape)}, got {list(entries)}")
    expect(len(pads) in (0, 2 * count), f"{2 * count} pads for {list(shape)}, got {list(pads)}")
    expect(min(pads, default=0) >= 0, f"no negative pads, got {list(pads)}")
    ones, pads = [1] * count, pads or [0] * 2 * count
    fields = zip(shape[2:], window, strides or ones, dilations or ones, pads, pads[count:])
    return [WindowAxis(*entry) for entry in fields]


def offsets(graph: Graph, axes: Sequence[WindowAxis]) -> Tensor:
    """The offset of each element of `unfold` in the flattened plane. Padding lies just past it."""
    plane = [axis.size for axis in axes]
    return unfold(fn.iota(graph, dims.product(plane)).reshape(plane), axes, dims.product(plane))


def fold(columns: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """col2im: sum `[batch, channels * window, positions]` back into the unfolded images."""
    plane, taps = [axis.size for axis in axes], dims.product(axis.window for axis in axes)
    expect(columns.rank == 3, f"batch, channel and block axes, got {columns.type}")
    batch, channels = columns.shape[0], columns.shape[1] // taps
    count, size = dims.product(axis.count for axis in axes), dims.product(plane)
    message = f"expected {count} blocks of {taps} elements a channel, got {columns.type}"
    columns = columns.with_shape([batch, channels * taps, count], message)
    updates = columns.reshape([batch, channels, taps, count]).transpose([3, 2, 0, 1])
    indices = offsets(columns.graph, axes).reshape([count, taps])
    zeros = fn.full(columns.graph, [size + 1, batch, channels], 0, columns.dtype)
    total = fn.put_nd(zeros, [indices], updates, ops.Scatter("sum"))
    return total.narrow(0, 0, size).move_axis(0, 2).reshape([batch, channels, *plane])


def filter_window(x: Tensor, w: Tensor, groups: int) -> list[int]:
    """The spatial sizes of the filters `w`, after checking that they suit `x`."""
    expect(x.rank == w.rank, f"filters of the rank of {x.type}, got {w.type}")
    expect(groups > 0, f"a positive group, got {groups}")
    if dims.variables(*w.shape):
        raise UnsupportedError(f"the shape of the filters must be fixed, got {w.type}")
    return [dims.estimate(size) for size in w.shape[2:]]


# Pooling


def pool(x: Tensor, kind: ops.Kind, axes: Sequence[WindowAxis]) -> Tensor:
    """Reduce each window. The padding takes no part in the reduction."""
    window = tuple(axis.window for axis in axes)
    return fn.pool(x, ops.Pool(kind=kind, window=window, **attributes(axes)))


def average_pool(
    x: Tensor,
    given: Sequence[WindowAxis],
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    auto_pad: AutoPad = "NOTSET",
) -> Tensor:
    counted = axes = [axis.padded(auto_pad, ceil_mode) for axis in given]
    total = pool(x.astype(widened(x.dtype)), "sum", axes)
    if count_include_pad:  # The padding counts, but what `ceil_mode` adds beyond it does not.
        counted = [
            replace(a, size=a.before + a.size + a.after, before=0, after=b.after - a.after)
            for a, b in zip((axis.padded(auto_pad) for axis in given), axes)
        ]
    if all(axis.before == axis.after == 0 for axis in counted):
        return (total / dims.product(axis.window for axis in axes)).astype(x.dtype)
    ones = fn.full(x.graph, [1, 1, *(axis.size for axis in counted)], 1, total.dtype)
    return (total / pool(ones, "sum", counted)).astype(x.dtype)


def max_pool_indices(x: Tensor, axes: Sequence[WindowAxis]) -> Tensor:
    """The row-major offset of each window's first maximum, within its channel."""
    peaks, window = pool(x, "max", axes), range(x.rank, x.rank + len(axes))
    at = indexing.identity(shape := (*peaks.shape, *(axis.window for axis in axes)))
    # Padding repeats the edge, which needs no copy. Its offsets are too large to be chosen.
    reads = (
        dims.minimum(dims.maximum(i * a.stride + k * a.dilation - a.before, 0), a.size - 1)
        for a, i, k in zip(axes, at[2:], at[x.rank :])
    )
    patches, indices = x.view(shape, [*at[:2], *reads]), offsets(x.graph, axes)
    indices = indices.view(shape[2:], indexing.identity(shape[2:]))
    return _argmax(patches, peaks, indices, dims.product(x.shape[2:]), window)


def adaptive_average_pool(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    """The means of `counts` bins along the last axes. Neighbouring bins may overlap."""
    y, first = x.astype(widened(x.dtype)), x.rank - len(counts)
    whole = [axis for axis, count in enumerate(counts, first) if count == 1]
    y = fn.mean(y, whole, keepdims=True) if whole else y
    for axis, count in enumerate(counts, first):
        if count != y.shape[axis]:
            indices, is_valid = _bins(y, axis, count)
            is_valid = is_valid.unsqueeze(*range(2, y.rank + 1 - axis))
            total = fn.reduce(fn.where(is_valid, fn.take(y, indices, axis), 0), "sum", [axis + 1])
            y = total / fn.reduce(is_valid.astype(y.dtype), "sum", [1])
    return y.astype(x.dtype)


def adaptive_max_pool(x: Tensor, counts: Sequence[Dim]) -> tuple[Tensor, Tensor]:
    """The maxima of `counts` bins along the last axes, and their row-major offsets in them."""
    first = x.rank - len(counts)
    plane = x.shape[first:]
    patches, indices = x, fn.iota(x.graph, dims.product(plane)).reshape(plane)
    for n, count in reversed(list(enumerate(counts))):
        bins, _ = _bins(x, first + n, count)
        patches, indices = fn.take(patches, bins, first + n), fn.take(indices, bins, n)
    window = range(first + 1, patches.rank, 2)
    peaks = fn.reduce(patches, "max", window)
    return peaks, _argmax(patches, peaks, indices, dims.product(plane), window)


def _bins(x: Tensor, axis: int, count: Dim) -> tuple[Tensor, Tensor]:
    """Cover an axis with `count` bins. Returns each bin's positions, and a mask of the valid ones.
    Bins differ in length, so a short one is filled up by repeating its last position."""
    size, number = x.shape[axis], fn.iota(x.graph, count).unsqueeze(1)
    start, last = number * size / count, ((number + 1) * size - 1) / count
    indices = start + fn.iota(x.graph, dims.ceildiv(size - 1, dims.maximum(count, 1)) + 1)
    return fn.minimum(indices, last), indices <= last


def _argmax(
    patches: Tensor, peaks: Tensor, indices: Tensor, outside: Dim, window: Sequence[int]
) -> Tensor:
    """The least of `indices` at which `patches` has its `peaks` over `window`. NaN is a maximum."""
    hit = patches.equal(peaks.unsqueeze(*window))
    hit = hit | fn.isnan(patches) if patches.dtype in FLOATS else hit
    return fn.reduce(fn.where(hit, indices, outside), "min", window)
