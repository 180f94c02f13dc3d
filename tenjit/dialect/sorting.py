"""Sorting and searching. Elements are mapped onto unsigned keys, so kernels know only one order.

NaN is the largest value, and equals itself. -0.0 equals 0.0. Equal elements keep their order,
whichever the direction.
"""

import numpy as np

from tenjit.dialect import control, dims, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.tensor import Tensor, elementwise
from tenjit.dialect.types import FLOATS, INT64, SIGNED
from tenjit.errors import ModelError


def sort_keys(x: Tensor) -> Tensor:
    """Unsigned integers of the same width, which compare as the elements of `x` sort."""
    unsigned, sign = np.dtype(f"u{x.dtype.itemsize}"), 1 << (x.dtype.itemsize * 8 - 1)
    if x.dtype not in FLOATS:
        return x.astype(unsigned) ^ sign if x.dtype in SIGNED else x.astype(unsigned)
    bits = elementwise(ops.Bitcast(unsigned), x)
    magnitude = bits & (sign - 1)
    keys = fn.where(bits < sign, sign + magnitude, sign - magnitude)
    return fn.where(fn.isnan(x), 2 * sign - 1, keys)


def argsort(x: Tensor, axis: int, descending: bool = False) -> Tensor:
    return _first_places(x, x.shape[shapes.axis(axis, x.rank)], axis, descending)


def sort(x: Tensor, axis: int, descending: bool = False) -> Tensor:
    return top_k(x, x.shape[shapes.axis(axis, x.rank)], axis, descending)[0]


def top_k(x: Tensor, k: Dim, axis: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest (or smallest) elements along `axis`, the most extreme first, and where."""
    message = f"cannot take the top {k} along axis {axis} of {x.type}"
    x.graph.require_at_most(0, k, message)
    x.graph.require_at_most(k, x.shape[shapes.axis(axis, x.rank)], message)
    places = _first_places(x, k, axis, largest)
    values = _pick(x.move_axis(axis, -1), places.move_axis(axis, -1))
    return values.move_axis(-1, axis), places


def searchsorted(sorted: Tensor, values: Tensor, right: bool = False) -> Tensor:
    """How many elements of `sorted` are less than each value or, with `right`, no greater.

    `sorted` is a vector, or has a row for each row of `values`.
    """
    message = f"cannot search {sorted.type} for {values.type}"
    if not sorted.rank or sorted.dtype != values.dtype:
        raise ModelError(message)
    if sorted.rank > 1:
        values = values.with_shape((*sorted.shape[:-1], *values.shape[-1:]), message)
    wanted, length = sort_keys(values), sorted.shape[-1]

    def advance(found: Tensor, step: Tensor | int) -> Tensor:
        probed = sort_keys(_pick(sorted, found + (step - 1)))
        return fn.where(probed <= wanted if right else probed < wanted, found + step, found)

    # The answer is one of the `choices` numbers from `found` on, and each turn halves them.
    found = fn.full(values.graph, values.shape, 0, INT64)
    if isinstance(length, int):
        choices = length + 1
        while choices > 1:
            found, choices = advance(found, choices // 2), choices - choices // 2
        return found

    def halve(_: Dim, carries: list[Tensor]) -> control.Turn:
        found, choices = carries
        left = choices - choices / 2
        return control.Turn([advance(found, choices / 2), left], condition=left > 1)

    everything = found.like(length + 1)
    return control.loop(halve, [found, everything], condition=everything > 1)[0][0]


def _first_places(x: Tensor, count: Dim, axis: int, descending: bool) -> Tensor:
    keys = (~sort_keys(x) if descending else sort_keys(x)).move_axis(axis, -1)
    *rows, length = keys.shape
    places = x.graph.emit(ops.Argsort(count), keys.reshape((dims.product(rows), length)))
    return places.reshape((*rows, count)).move_axis(-1, axis)


def _pick(x: Tensor, places: Tensor) -> Tensor:
    """From each row of `x`, the elements at `places`, which are known to exist."""
    if x.rank > 1:
        *rows, length = x.shape
        places += fn.iota(x.graph, dims.product(rows)).reshape((*rows, 1)) * length
    return x.graph.emit(ops.Gather(0), x.reshape((x.size,)), places)
