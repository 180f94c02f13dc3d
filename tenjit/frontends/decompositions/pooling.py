"""Pooling of channels-first tensors."""

import dataclasses
from collections.abc import Sequence

from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOATS, widened
from tenjit.frontends.decompositions.windows import AutoPad, Axis, offsets, sliding, unfold


def pool(x: Tensor, kind: ops.Kind, axes: Sequence[Axis]) -> Tensor:
    """Padding takes no part."""
    window = tuple(axis.window for axis in axes)
    return fn.pool(x, ops.Pool(kind=kind, window=window, **sliding(axes)))


def average_pool(
    x: Tensor,
    given: Sequence[Axis],
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    auto_pad: AutoPad = "NOTSET",
) -> Tensor:
    counted = axes = [axis.padded(auto_pad, ceil_mode) for axis in given]
    total = pool(x.astype(widened(x.dtype)), "sum", axes)
    if count_include_pad:  # The padding counts, but what `ceil_mode` adds beyond it does not.
        counted = [
            dataclasses.replace(
                a, size=a.before + a.size + a.after, before=0, after=b.after - a.after
            )
            for a, b in zip((axis.padded(auto_pad) for axis in given), axes)
        ]
    if all(axis.before == axis.after == 0 for axis in counted):
        return (total / dims.product(axis.window for axis in axes)).astype(x.dtype)
    ones = fn.full(x.graph, [1, 1, *(axis.size for axis in counted)], 1, total.dtype)
    return (total / pool(ones, "sum", counted)).astype(x.dtype)


def _first_best(under: Tensor, places: Tensor, outside: Dim, window: Sequence[int]) -> Tensor:
    """The least of `places` at which `under` has its maximum along `window`. NaN counts as one."""
    hit = under.equal(fn.reduce(under, "max", window, keepdims=True))
    hit = hit | fn.isnan(under) if under.dtype in FLOATS else hit
    return fn.reduce(fn.where(hit, places, outside), "min", window)


def max_pool_indices(x: Tensor, axes: Sequence[Axis]) -> Tensor:
    """The row-major offset of each window's first maximum, within its channel."""
    under = unfold(x, axes, ops.Reduce("max", ()).neutral(x.dtype))
    window = range(x.rank, under.rank)
    return _first_best(under, offsets(x.graph, axes), dims.product(x.shape[2:]), window)


def _bins(x: Tensor, axis: int, count: Dim) -> tuple[Tensor, Tensor]:
    """The positions in each of `count` bins that cover an axis, and which of them are not repeats.

    Bins differ in length, and a short one repeats its last position.
    """
    size, number = x.shape[axis], fn.iota(x.graph, count).unsqueeze(1)
    start, last = number * size / count, ((number + 1) * size - 1) / count
    places = start + fn.iota(x.graph, dims.ceildiv(size - 1, dims.maximum(count, 1)) + 1)
    return fn.minimum(places, last), places <= last


def adaptive_average_pool(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    """The means of so many bins along each of the last axes. Neighbouring bins may overlap."""
    y, first = x.astype(widened(x.dtype)), x.rank - len(counts)
    whole = [axis for axis, count in enumerate(counts, first) if count == 1]
    y = fn.mean(y, whole, keepdims=True) if whole else y
    for axis, count in enumerate(counts, first):
        if count != y.shape[axis]:
            places, fresh = _bins(y, axis, count)
            fresh = fresh.unsqueeze(*range(2, y.rank + 1 - axis))
            total = fn.reduce(fn.where(fresh, fn.take(y, places, axis), 0), "sum", [axis + 1])
            y = total / fn.reduce(fresh.astype(y.dtype), "sum", [1])
    return y.astype(x.dtype)


def adaptive_max_pool(x: Tensor, counts: Sequence[Dim]) -> tuple[Tensor, Tensor]:
    """The maxima of those bins, and the row-major offset of each within the pooled axes."""
    first = x.rank - len(counts)
    plane = x.shape[first:]
    under, places = x, fn.iota(x.graph, dims.product(plane)).reshape(plane)
    for n, count in reversed(list(enumerate(counts))):
        bins, _ = _bins(x, first + n, count)
        under, places = fn.take(under, bins, first + n), fn.take(places, bins, n)
    window = range(first + 1, under.rank, 2)
    return fn.reduce(under, "max", window), _first_best(under, places, dims.product(plane), window)
