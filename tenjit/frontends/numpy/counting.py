"""Finding and counting elements. Most of these results have a size that depends on the data."""

from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, FLOAT64, FLOATS, INT64
from tenjit.frontends.decompositions import movement
from tenjit.frontends.decompositions.movement import forbid_negative
from tenjit.frontends.numpy.context import unsupported
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_array,
    as_axis,
    as_shape,
    as_tensor,
    example,
    implements,
)
from tenjit.frontends.numpy.masks import true_positions
from tenjit.frontends.numpy.values import Size, Traced, as_dim, call


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Traced:
    return Traced.owning(true_positions(as_tensor(a, BOOL)))


def _digits(places: Tensor, shape: tuple[Dim, ...]) -> tuple[Traced, ...]:
    digits = []
    for size in reversed(shape[1:]):
        digits.append(fn.rem(places, size))
        places = places / size
    return tuple(map(Traced.result, [places, *reversed(digits)][: len(shape)]))


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Traced, ...]:
    if not (x := as_array(a)).ndim:
        raise ValueError("nonzero needs an array with at least one axis")
    return _digits(flatnonzero(x).tensor, x.memory.shape)


FUNCTIONS[np.argwhere] = lambda a: np.stack(nonzero(np.atleast_1d(a)), 1)[:, : np.ndim(a)]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Traced, ...]:
    sizes, places = as_shape(shape), as_array(indices).astype(INT64, casting="same_kind").tensor
    return _digits(fn.check_index(forbid_negative(places), dims.product(sizes)), sizes)


def _ravel_multi_index(multi_index: Any, shape: Any) -> Traced:
    place: Any = 0
    for index, size in zip(multi_index, as_shape(shape), strict=True):
        index = as_array(index).astype(INT64, casting="same_kind").tensor
        place = fn.check_index(forbid_negative(index), size) + place * size
    return Traced.result(place)


FUNCTIONS[np.ravel_multi_index] = lambda multi_index, dims: _ravel_multi_index(multi_index, dims)


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
) -> Any:
    x = as_tensor(ar)
    along = None if axis is None else as_axis(axis, x.rank)
    values, first, inverse, counts = sorting.unique(x, along)
    inverse = inverse.reshape(x.shape) if axis is None else inverse
    extras = zip((first, inverse, counts), (return_index, return_inverse, return_counts))
    results = tuple(map(Traced.owning, [values, *(extra for extra, wanted in extras if wanted)]))
    return results if results[1:] else results[0]


FUNCTIONS[np.union1d] = lambda ar1, ar2: unique(call(np.concatenate, (ar1, ar2), None))


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any) -> Any:
    values = unique(as_array(ar1).astype(np.result_type(example(ar1), example(ar2))))
    return values[np.isin(values, ar2)]


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any) -> Any:
    values = unique(ar1)
    return values[~np.isin(values, ar2)]


def _terms(weights: Any) -> Tensor:
    return as_tensor(1, INT64) if weights is None else as_tensor(weights, FLOAT64)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Traced:
    if np.ndim(x) != 1:
        raise ValueError("the values must have one axis")
    values = as_array(x).astype(INT64, casting="same_kind").tensor
    return Traced.owning(movement.bincount(values, _terms(weights), as_dim(minlength)))


def _edges(x: Any, bins: Any, limits: Any) -> Any:
    if isinstance(bins, str):
        raise unsupported(f"bins={bins!r} cannot be traced: give a number, or the edges")
    if np.ndim(bins):
        return as_array(bins).copy()
    x.tensor.graph.require_at_most(1, as_dim(bins), "the number of bins must be positive")
    if limits is None:
        # With no values, the range is from 0 to 1.
        spare = call(np.arange, 2).astype(x.dtype)[
            : Size.of(2 - 2 * dims.minimum(x.tensor.size, 1))
        ]
        values = np.concatenate([x, spare])
        first, last = values.min(), values.max()
    else:
        first, last = limits
    dtype = np.result_type(example(first), example(last), x.dtype)
    dtype = dtype if dtype in FLOATS else FLOAT64
    if not isinstance(first, Traced) and not isinstance(last, Traced):
        if first > last:
            raise ValueError("the range must not end before it starts")
        first, last = (first - 0.5, last + 0.5) if first == last else (first, last)
    else:
        margin = call(np.where, first == last, 0.5, 0).astype(dtype)
        first, last = first - margin, last + margin
    return as_array(call(np.linspace, first, last, bins + 1, dtype=dtype))


def _binned(columns: list[Any], edges: list[Any], weights: Any, density: Any) -> Any:
    """Counts of points, with one column of coordinates for each axis. Outliers get spare bins."""
    place: Any = 0
    for x, bounds in zip(columns, edges):
        bin = np.searchsorted(bounds, x, "right") - (x == bounds[-1])
        # Edges out of order, or NaN, as NaN among the values makes them, fail the call.
        bin = np.where((bounds[:-1] <= bounds[1:]).all(), bin, -1)
        place = place * (bounds.size + 1) + Traced.owning(
            fn.check_index(forbid_negative(as_tensor(bin)), as_dim(bounds.size + 1))
        )
    shape = [bounds.size + 1 for bounds in edges]
    tally = movement.count_into(place.tensor, _terms(weights), dims.product(as_shape(shape)))
    counts = Traced.owning(tally).reshape(shape)
    counts = counts[(slice(1, -1),) * len(edges)].copy()
    if not density:
        return counts
    total = counts.sum()
    for widths in np.ix_(*(np.diff(bounds).astype(FLOAT64) for bounds in edges)):
        counts = counts / widths
    return counts / total


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    x = as_array(a).ravel()
    x = x.astype(np.uint8) if x.dtype == BOOL else x
    weights = None if weights is None else as_array(weights).ravel()
    edges = _edges(x, bins, range)
    counts = _binned([x], [edges], weights, density)
    return counts if density or weights is None else counts.astype(weights.dtype), edges


FUNCTIONS[np.histogram_bin_edges] = lambda a, bins=10, range=None: histogram(a, bins, range)[1]


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, ...]:
    columns = list(call(np.stack, [x, y]))
    each = bins if isinstance(bins, list | tuple) and len(bins) == 2 else (bins, bins)
    limits = (None, None) if range is None else range
    edges = [
        _edges(
            column if ends is None and 0 not in column.memory.shape else column.astype(FLOAT64),
            count,
            ends,
        )
        for column, count, ends in zip(columns, each, limits)
    ]
    return _binned(columns, edges, weights, density).astype(FLOAT64), *edges
