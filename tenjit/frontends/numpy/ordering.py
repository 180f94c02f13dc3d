"""Sorting, searching and counting: `sort`, quantiles, `interp`, `nonzero`, `unique`, histograms."""

from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, shapes, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, FLOAT64, FLOATS, INT64, INTEGERS, widened
from tenjit.frontends.decompositions import movement
from tenjit.frontends.decompositions.movement import forbid_negative
from tenjit.frontends.numpy.context import NEEDS_PYTHON, current, expect, unsupported
from tenjit.frontends.numpy.conversion import (
    as_array,
    as_axes,
    as_axis,
    as_floats,
    as_sequence,
    as_shape,
    as_tensor,
    flat_if_none,
    promoted,
    promotes_as,
    store,
)
from tenjit.frontends.numpy.masks import true_positions
from tenjit.frontends.numpy.tracers import (
    FUNCTIONS,
    SymInt,
    Tracer,
    as_dim,
    call,
    implements,
    is_python_number,
)


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tracer:
    x, axis = flat_if_none(a, axis if axis is None else as_axis(axis, np.ndim(a)))
    return Tracer.owning(sorting.sort(x, axis, bool(stable) or kind in ("stable", "mergesort")))


@implements(np.argsort)
def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tracer:
    return Tracer.owning(sorting.argsort(*flat_if_none(a, axis)))


def _partition(function: Any, a: Any, kth: Any, axis: Any = -1) -> Tracer:
    x, along = flat_if_none(a, axis)
    positions, length = list(map(as_dim, as_sequence(kth))), x.shape[along]
    for position in positions:
        reach = dims.maximum(position + 1, -position) * dims.minimum(x.size, 1)
        x.graph.require_at_most(reach, length, f"kth={position} is out of bounds")
    ranks = fn.sizes(x.graph, [shapes.wrap(position, length) for position in positions])
    return Tracer.owning(function(x, ranks, along))


FUNCTIONS[np.partition] = partial(_partition, sorting.partition)
FUNCTIONS[np.argpartition] = partial(_partition, sorting.argpartition)
FUNCTIONS[np.ndarray.sort] = lambda a, axis=-1, kind=None, *, stable=None: store(
    a, sort(a, axis, kind, stable=stable)
)
FUNCTIONS[np.ndarray.partition] = lambda a, kth, axis=-1: store(a, np.partition(a, kth, axis))


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Tracer:
    first, *others = map(as_tensor, keys)
    order = sorting.argsort(first, axis := as_axis(axis, first.rank))
    for key in others:
        key = key.with_shape(first.shape, "all keys need to be the same shape")
        refined = sorting.argsort(fn.take_along_axis(key, order, axis), axis)
        order = fn.take_along_axis(order, refined, axis)
    return Tracer.owning(order)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    if side not in ("left", "right") or np.ndim(a) != 1:
        raise ValueError("the side must be 'left' or 'right', and the array must have one axis")
    table, values = promoted(as_array(a) if sorter is None else as_array(a)[sorter], as_array(v))
    positions = sorting.searchsorted(table, values.reshape((values.size,)), side == "right")
    return Tracer.result(positions.reshape(values.shape))


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = as_array(bins), "left" if right else "right"
    falls = np.any(edges[:1] > edges[-1:])
    if edges.dtype.kind == "f":
        has_nan = np.isnan(edges[:-1]).any()
        current().check(as_tensor(~has_nan), f"a bin among edges with NaN {NEEDS_PYTHON}")
    unordered = np.where(falls, edges[:-1] < edges[1:], edges[:-1] > edges[1:])
    message = "bins must be monotonically increasing or decreasing"
    current().check(as_tensor(~unordered.any()), message)
    positions = searchsorted(np.where(falls, edges[::-1], edges), x, side)
    return np.where(falls, edges.size - positions, positions)[()]


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    x, table = as_array(element), as_array(test_elements)
    if {x.dtype, table.dtype} <= {*INTEGERS} and np.result_type(x.dtype, table.dtype) in FLOATS:
        # Signed and unsigned integers are equal if their bits are, and the sign bit is clear.
        x, table = x.astype(INT64), table.astype(INT64)
        may_match = x >= 0
    else:
        may_match = x == x
    table = sort(table, None)
    found = (searchsorted(table, x) < searchsorted(table, x, "right")) & may_match
    return call(np.asarray, ~found if invert else found)


@implements(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, xp, fp = (Tracer.owning(as_tensor(part, FLOAT64)) for part in (x, xp, fp))
    if xp.ndim != 1 or fp.ndim != 1:
        raise ValueError("xp and fp must have one axis")
    graph, count = x.tensor.graph, xp.memory.shape[0]
    graph.require(count - fp.memory.shape[0], "fp and xp are not of the same length")
    graph.require_at_most(1, count, "the array of sample points is empty")
    if period is not None:
        x, xp, period = x % abs(period), xp % abs(period), abs(period)
        xp, fp = sort(xp), fp[argsort(xp)]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        return interp(x, xp, np.concatenate([fp[-1:], fp, fp[:1]]))
    after = searchsorted(xp, x, "right")
    low, high = np.maximum(after - 1, 0), np.minimum(after, xp.size - 1)
    # Each `where` comes before the arithmetic that it guards, which keeps NaN out of gradients.
    is_outside, x0, x1, f0, f1 = low == high, xp[low], xp[high], fp[low], fp[high]
    slope = (f1 - f0) / np.where(is_outside, 1, x1 - x0)
    is_on_knot = is_outside | (x == x0)
    # Where an infinity makes NaN of the line from the left knot, NumPy draws it from the right.
    from_left = is_on_knot | ~np.isnan(slope * (x - x0) + f0)
    offset = np.where(is_outside, 0, x - np.where(from_left, x0, x1))
    result = slope * offset + np.where(from_left, f0, f1)
    result = np.where(np.isnan(result) & (is_on_knot | (f0 == f1)), f0, result)
    result = np.where(np.isnan(x) & (high > 0), x, result)
    result = np.where(x < xp[0], fp[0] if left is None else left, result)
    return np.where(x > xp[-1], fp[-1] if right is None else right, result)[()]


# Quantiles


class _Ranked:
    """The values along some axes, gathered into one last axis. NaN ranks last."""

    def __init__(self, a: Any, axis: Any, skip_nan: bool) -> None:
        x = as_tensor(a)
        self._axes = as_axes(axis, x.rank)
        kept = [n for n in range(x.rank) if n not in self._axes]
        length = dims.product(x.shape[n] for n in self._axes)
        x = x.transpose([*kept, *self._axes]).reshape((*(x.shape[n] for n in kept), length))
        nan = np.isnan(Tracer.owning(x)).sum(-1, keepdims=True)
        self.count = SymInt.of(length) - (nan if skip_nan else np.zeros_like(nan))
        self._is_nan = self.count == 0 if skip_nan else (nan > 0) | (self.count == 0)
        self._values = x

    def at(self, *ranks: Any) -> list[Any]:
        """The values of some ranks. Each argument lists a row's along its last axis."""
        x, ranks = self._values, tuple(each.astype(INT64) for each in ranks)
        wanted: Any = np.concatenate(ranks, -1)
        ordered = sorting.partition(x, wanted.tensor, x.rank - 1)
        # One more element gives an empty axis something to read.
        spare = [0] * x.rank, [*[0] * (x.rank - 1), 1 - dims.minimum(x.shape[-1], 1)]
        values: Any = Tracer.owning(fn.pad(ordered, *spare))
        return [np.take_along_axis(values, each, -1) for each in ranks]

    def finish(self, found: Any, shape: tuple[Any, ...], keepdims: bool) -> Tracer:
        """Move the last axis of `found`, which runs over quantiles, to leading axes of `shape`."""
        if found.dtype in FLOATS:
            found = np.where(self._is_nan, found.dtype.type(np.nan), found)
        result: Tensor = np.moveaxis(found, -1, 0).reshape((*shape, *found.shape[:-1])).tensor
        kept = [len(shape) + axis for axis in self._axes if keepdims]
        return Tracer.result(result.unsqueeze(*kept))


def _median(
    skip_nan: bool,
    a: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tracer:
    values = _Ranked(a, axis, skip_nan)
    low, high = values.at(np.maximum(values.count - 1, 0) // 2, values.count // 2)
    middle = np.where(values.count % 2 == 1, low, np.stack([low, high]).mean(0))
    return values.finish(middle, (), keepdims)


#: How each method moves a position that lies between two values.
_ROUNDINGS: dict[str, Any] = {
    "linear": np.positive,
    "lower": np.floor,
    "higher": np.ceil,
    "nearest": np.rint,
    "midpoint": lambda position: (np.floor(position) + np.ceil(position)) / 2,
}


def _quantile(
    function: Any,
    whole: int,
    skip_nan: bool,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Tracer:
    expect("method", method, *_ROUNDINGS)
    x, shares = as_array(a), as_array(q)
    # NumPy checks a constant `q`, and its releases differ in the result's type.
    sample = q
    if isinstance(q, Tracer | SymInt) or shares.tensor.constant is None:
        zeros = np.zeros((1,) * shares.ndim, shares.dtype)
        sample = promotes_as(q) if is_python_number(q) else zeros
    dtype = function(np.zeros(2, x.dtype), sample, method=method).dtype
    values, share = _Ranked(x, axis, skip_nan), as_floats(shares).reshape(-1) / whole
    last = np.maximum(values.count - 1, 0)
    # The position is rounded to the type of `q`, which may carry it past the last value.
    position = np.minimum(_ROUNDINGS[method](last.astype(share.dtype) * share), last)
    # A share outside [0, 1] gets an index that fails the call.
    below = np.where((share >= 0) & (share <= 1), np.floor(position), 2.0**62)
    is_integral = whole == 1 and shares.dtype not in FLOATS
    if method != "midpoint" and (method != "linear" or is_integral):
        (found,) = values.at(below)
    else:
        found, high = values.at(below, np.minimum(below + 1, last))
        gap = high - found if x.dtype in FLOATS else high.astype(dtype) - found.astype(dtype)
        part = (position - below).astype(widened(dtype))
        found = np.where(part < 0.5, found + gap * part, high - gap * (1 - part))
    return values.finish(found.astype(dtype), shares.shape, keepdims)


FUNCTIONS[np.median], FUNCTIONS[np.nanmedian] = partial(_median, False), partial(_median, True)
FUNCTIONS[np.quantile] = partial(_quantile, np.quantile, 1, False)
FUNCTIONS[np.percentile] = partial(_quantile, np.percentile, 100, False)
FUNCTIONS[np.nanquantile] = partial(_quantile, np.nanquantile, 1, True)
FUNCTIONS[np.nanpercentile] = partial(_quantile, np.nanpercentile, 100, True)


# Finding and counting, where most results have a data-dependent size


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Tracer:
    return Tracer.owning(true_positions(as_tensor(a, BOOL)))


def _digits(positions: Tensor, shape: tuple[Dim, ...]) -> tuple[Tracer, ...]:
    """Flat positions as one array of indices for each axis of `shape`."""
    digits = []
    for size in reversed(shape[1:]):
        digits.append(fn.rem(positions, size))
        positions = positions / size
    return tuple(map(Tracer.result, [positions, *reversed(digits)][: len(shape)]))


@implements(np.nonzero)
def nonzero(a: Any) -> tuple[Tracer, ...]:
    if not (x := as_array(a)).ndim:
        raise ValueError("nonzero needs an array with at least one axis")
    return _digits(flatnonzero(x).tensor, x.memory.shape)


FUNCTIONS[np.argwhere] = lambda a: np.stack(nonzero(np.atleast_1d(a)), 1)[:, : np.ndim(a)]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> tuple[Tracer, ...]:
    sizes, positions = as_shape(shape), as_array(indices).astype(INT64, casting="same_kind").tensor
    return _digits(fn.check_index(forbid_negative(positions), dims.product(sizes)), sizes)


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any) -> Tracer:
    position: Any = 0
    for index, size in zip(multi_index, as_shape(dims), strict=True):
        index = as_array(index).astype(INT64, casting="same_kind").tensor
        position = fn.check_index(forbid_negative(index), size) + position * size
    return Tracer.result(position)


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
) -> Any:
    x = as_tensor(ar)
    along = None if axis is None else as_axis(axis, x.rank)
    values, first, inverse, counts = sorting.unique(x, along, equal_nan=equal_nan)
    inverse = inverse.reshape(x.shape) if axis is None else inverse
    extras = zip((first, inverse, counts), (return_index, return_inverse, return_counts))
    results = tuple(map(Tracer.owning, [values, *(extra for extra, wanted in extras if wanted)]))
    return results if results[1:] else results[0]


FUNCTIONS[np.union1d] = lambda ar1, ar2: unique(call(np.concatenate, (ar1, ar2), None))


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any) -> Any:
    values = unique(as_array(ar1).astype(np.result_type(as_array(ar1).dtype, as_array(ar2).dtype)))
    return values[np.isin(values, ar2)]


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any) -> Any:
    values = unique(ar1)
    return values[~np.isin(values, ar2)]


def _terms(weights: Any) -> Tensor:
    return as_tensor(1, INT64) if weights is None else as_tensor(weights, FLOAT64)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Tracer:
    if np.ndim(x) != 1:
        raise ValueError("the values must have one axis")
    values = as_array(x).astype(INT64, casting="same_kind").tensor
    return Tracer.owning(movement.bincount(values, _terms(weights), as_dim(minlength)))


def _edges(x: Any, bins: Any, limits: Any) -> Any:
    if isinstance(bins, str):
        raise unsupported(f"bins={bins!r} cannot be traced: give a number, or the edges")
    if np.ndim(bins):
        return as_array(bins).copy()
    x.tensor.graph.require_at_most(1, as_dim(bins), "the number of bins must be positive")
    if limits is None:
        # With no values, the range is from 0 to 1.
        spare = SymInt.of(2 - 2 * dims.minimum(x.tensor.size, 1))
        values = np.concatenate([x, call(np.arange, 2).astype(x.dtype)[:spare]])
        first, last = values.min(), values.max()
    else:
        first, last = limits
    dtype = np.result_type(promotes_as(first), promotes_as(last), x.dtype)
    dtype = dtype if dtype in FLOATS else FLOAT64
    if not isinstance(first, Tracer) and not isinstance(last, Tracer):
        if first > last:
            raise ValueError("the range must not end before it starts")
        first, last = (first - 0.5, last + 0.5) if first == last else (first, last)
    else:
        margin = call(np.where, first == last, 0.5, 0).astype(dtype)
        first, last = first - margin, last + margin
    return as_array(call(np.linspace, first, last, bins + 1, dtype=dtype))


def _binned(columns: list[Any], edges: list[Any], terms: Tensor, density: Any) -> Any:
    """Count the points in each bin. `columns` holds their coordinates along each axis. Points
    outside the edges go to spare bins, which are cut off."""
    position: Any = 0
    for x, bounds in zip(columns, edges):
        bin = np.searchsorted(bounds, x, "right") - (x == bounds[-1])
        # Edges that are out of order fail the call. So do NaN edges, which NaN values cause.
        bin = np.where((bounds[:-1] <= bounds[1:]).all(), bin, -1)
        checked = fn.check_index(forbid_negative(as_tensor(bin)), as_dim(bounds.size + 1))
        position = position * (bounds.size + 1) + Tracer.owning(checked)
    shape = [bounds.size + 1 for bounds in edges]
    tally = movement.count_into(position.tensor, terms, dims.product(as_shape(shape)))
    counts = Tracer.owning(tally).reshape(shape)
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
    # Between given edges NumPy adds integers as such, and otherwise as floats.
    is_exact = weights is not None and weights.dtype in INTEGERS and np.ndim(bins)
    counts = _binned([x], [edges], weights.tensor if is_exact else _terms(weights), density)
    return counts if density or weights is None else counts.astype(weights.dtype), edges


FUNCTIONS[np.histogram_bin_edges] = lambda a, bins=10, range=None: histogram(a, bins, range)[1]


def _is_pair(bins: Any) -> bool:
    """Whether `bins` has an entry for each of two axes. Even an array of two numbers has."""
    if isinstance(bins, list | tuple):
        return len(bins) == 2
    length = as_tensor(bins).shape[0] if np.ndim(bins) else 1
    if not current().depends_on_data(length):
        return current().equal(length, 2)
    current().check(~as_tensor(SymInt.of(length)).equal(2), f"a pair of bins {NEEDS_PYTHON}")
    return False


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, ...]:
    columns = list(call(np.stack, [x, y]))
    each = (bins[0], bins[1]) if _is_pair(bins) else (bins, bins)
    limits = (None, None) if range is None else range
    edges = []
    for column, count, ends in zip(columns, each, limits):
        has_own_range = ends is None and 0 not in column.memory.shape
        edges.append(
            _edges(as_floats(column) if has_own_range else column.astype(FLOAT64), count, ends)
        )
    return _binned(columns, edges, _terms(weights), density).astype(FLOAT64), *edges
