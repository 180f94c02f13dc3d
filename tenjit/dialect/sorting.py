"""Sorting and searching, and the selections that are built on them: `nonzero` and `unique`.

NaN is the largest value, and equals itself. -0.0 equals 0.0. An argsort maps the elements to
unsigned keys, so its kernels know only one order. It is stable in both directions.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from tenjit.dialect import control, dims, indexing, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Routine
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Tensor, elementwise
from tenjit.dialect.types import BOOL, FLOATS, INT64, SIGNED, TensorType
from tenjit.errors import ModelError


class Sort(Routine):
    """Each row of the matrix `x` in ascending order. 0.0 and -0.0 may come in either order."""

    def infer(self, x: TensorType) -> TensorType:
        self.check(x.rank == 2, "a matrix", x)
        self.check_real(x)
        return x

    def definition(self, x: Tensor) -> Tensor:
        return _pick(x, argsort(x, 1))


class Partition(Routine):
    """Each row of `x` in some order in which the elements at that row's `ranks` are as if sorted,
    with none greater before them and none less after them. Ranks outside the row mean nothing."""

    operands = ("x", "ranks")

    def infer(self, x: TensorType, ranks: TensorType) -> TensorType:
        fits = x.rank == ranks.rank == 2 and x.shape[0] == ranks.shape[0] and ranks.dtype == INT64
        self.check(fits, "a matrix, and int64 ranks for each of its rows", x, ranks)
        self.check_real(x)
        return x

    def definition(self, x: Tensor, ranks: Tensor) -> Tensor:
        return Sort().definition(x)

    @staticmethod
    def _derivative(g: Tensor, y: Tensor, x: Tensor, _: Tensor) -> Tensor:
        """Whatever order the kernel chose, `x` and `y` agree once both are sorted."""
        return _pick(_pick(g, argsort(y, 1)), argsort(argsort(x, 1), 1))

    derivatives = (_derivative, None)


def sort_keys(x: Tensor) -> Tensor:
    """Unsigned integers of the same width, which compare as the elements of `x` sort."""
    ops.Argsort(0).check_real(x.type)
    unsigned, sign = np.dtype(f"u{x.dtype.itemsize}"), 1 << (x.dtype.itemsize * 8 - 1)
    if x.dtype not in FLOATS:
        return x.astype(unsigned) ^ sign if x.dtype in SIGNED else x.astype(unsigned)
    bits = elementwise(ops.Bitcast(unsigned), x)
    magnitude = bits & (sign - 1)
    keys = fn.where(bits < sign, sign + magnitude, sign - magnitude)
    return fn.where(fn.isnan(x), 2 * sign - 1, keys)


def _by_rows(x: Tensor, axis: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of a matrix's rows along `axis`."""
    *rows, length = (x := x.move_axis(axis, -1)).shape
    result = function(x.reshape((dims.product(rows), length)))
    return result.reshape((*rows, result.shape[1])).move_axis(-1, axis)


def argsort(x: Tensor, axis: int, descending: bool = False, count: Dim | None = None) -> Tensor:
    """The indices that sort `x` along `axis`, or only the first `count` of them."""
    length = x.shape[shapes.axis(axis, x.rank)]
    op = ops.Argsort(length if count is None else count)
    return _by_rows(~sort_keys(x) if descending else sort_keys(x), axis, partial(x.graph.emit, op))


def sort(x: Tensor, axis: int, stable: bool = False) -> Tensor:
    """Only a `stable` sort keeps the order of 0.0 and -0.0."""
    if stable and x.dtype in FLOATS:
        return _by_rows(x, axis, Sort().definition)
    return _by_rows(x, axis, partial(x.graph.emit, Sort()))


def partition(x: Tensor, ranks: Tensor, axis: int) -> Tensor:
    """`np.partition`. The last axis of `ranks` lists them, and its others broadcast to those that
    `x` has beside `axis`."""
    *rows, _ = x.move_axis(axis, -1).shape
    count = ranks.shape[-1]
    ranks = ranks.broadcast_to((*rows, count)).reshape((dims.product(rows), count))
    return _by_rows(x, axis, lambda matrix: x.graph.emit(Partition(), matrix, ranks))


def argpartition(x: Tensor, ranks: Tensor, axis: int) -> Tensor:
    """The indices that partition `x` along `axis` at the vector `ranks`, which are in range."""
    if x.dtype.itemsize == 8 and ranks.size != 1:
        return argsort(x, axis)
    keys, length = sort_keys(x), x.shape[shapes.axis(axis, x.rank)]
    if x.dtype.itemsize == 8:  # Beside the index there is room only to say on which side a key is.
        axis, rank = shapes.axis(axis, x.rank), ranks.broadcast_to((dims.minimum(length, 1),))
        at_pivot = [0 if n == axis else at for n, at in enumerate(indexing.identity(x.shape))]
        pivot = _take(partition(keys, ranks, axis), rank, axis).view(x.shape, at_pivot)
        keys = (keys >= pivot).astype(INT64) + (keys > pivot).astype(INT64)
    x.graph.require_at_most(length, 1 << 31, "cannot argpartition more than 2**31 elements")
    entries = keys.astype(INT64) * (1 << 31) + fn.positions(x, axis)
    return partition(entries, ranks, axis) & (1 << 31) - 1


def top_k(x: Tensor, k: Dim, axis: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest (or smallest) elements along `axis`, in that order, and their indices."""
    message = f"cannot take the top {k} along axis {axis} of {x.type}"
    x.graph.require_at_most(0, k, message)
    x.graph.require_at_most(k, x.shape[shapes.axis(axis, x.rank)], message)
    indices = argsort(x, axis, largest, count=k)
    values = _pick(x.move_axis(axis, -1), indices.move_axis(axis, -1))
    return values.move_axis(-1, axis), indices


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

    # The answer is one of the `choices` numbers from `found` on, and each step halves them.
    found = fn.full(values.graph, values.shape, 0, INT64)
    if isinstance(length, int):
        choices = length + 1
        while choices > 1:
            found, choices = advance(found, choices // 2), choices - choices // 2
        return found

    def halve(_: Dim, carries: list[Tensor]) -> control.Iteration:
        found, choices = carries
        left = choices - choices / 2
        return control.Iteration([advance(found, choices / 2), left], condition=left > 1)

    everything = found.like(length + 1)
    return control.loop(halve, [found, everything], condition=everything > 1)[0][0]


def _pick(x: Tensor, indices: Tensor) -> Tensor:
    """From each row of `x`, the elements at `indices`, without a bounds check."""
    if x.rank > 1:
        *rows, length = x.shape
        indices += fn.iota(x.graph, dims.product(rows)).reshape((*rows, 1)) * length
    return _take(x.reshape((x.size,)), indices)


# Results whose size depends on the data


def flat_nonzero(mask: Tensor) -> Tensor:
    """The row-major offsets of the elements that are not zero, ascending."""
    chosen = mask.astype(BOOL).reshape((mask.size,))
    ones, offsets = chosen.astype(INT64), fn.positions(chosen, 0)
    (count,) = control.bind_sizes(fn.reduce(ones, "sum", [0], keepdims=True), "too many elements")
    # The other elements fill the result from its end, so that no two share a position.
    so_far = fn.scan(ones, "sum", 0)
    indices = fn.where(chosen, so_far, so_far - offsets + mask.size) - 1
    return _permute(offsets, indices).narrow(0, 0, count)


def nonzero(x: Tensor) -> Tensor:
    """The positions of the elements that are not zero, with a row for each axis."""
    offsets = flat_nonzero(x).unsqueeze(0)
    if x.rank < 2:
        return offsets.narrow(0, 0, x.rank)
    strides = [dims.product(x.shape[axis + 1 :]) for axis in range(x.rank)]
    return fn.concat([fn.rem(offsets / stride, n) for stride, n in zip(strides, x.shape)], 0)


def compress(x: Tensor, mask: Tensor, axis: int | None) -> Tensor:
    """`np.compress`: the slices that the vector `mask` chooses. It may be shorter than the axis."""
    if mask.rank != 1:
        raise ModelError(f"the condition must be a vector, got {mask.type}")
    if axis is None:
        x, axis = x.reshape((x.size,)), 0
    return fn.take(x, flat_nonzero(mask), shapes.axis(axis, x.rank))


def unique(
    x: Tensor, axis: int | None, ordered: bool = True, equal_nan: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`np.unique`: the distinct slices along `axis`, or with None the distinct elements.

    They ascend if `ordered`, and otherwise come as they first appear. Three vectors follow them:
    the index of each one's first appearance, the inverse indices, and the counts. With `equal_nan`,
    all NaNs among elements are one value. A row that holds a NaN equals no other.
    """
    if axis is None:
        x, axis = x.reshape((x.size,)), 0
    axis = shapes.axis(axis, x.rank)
    slices = x.move_axis(axis, 0)
    length = slices.shape[0]
    keys = sort_keys(slices).reshape((length, dims.product(slices.shape[1:])))
    order = _lexical_order(keys)
    rows = _take(keys, order)
    row, column = indexing.identity(rows.shape)
    changes = ~rows.equal(rows.view(rows.shape, (dims.maximum(row - 1, 0), column)))
    is_start = fn.reduce(changes, "max", [1]) | fn.positions(order, 0).equal(0)
    if x.dtype in FLOATS and not (equal_nan and x.rank == 1):
        is_start |= _take(fn.reduce(fn.isnan(slices).reshape(keys.shape), "max", [1]), order)
    starts = flat_nonzero(is_start)
    ends = fn.concat([starts, fn.sizes(x.graph, [length])], 0).narrow(0, 1, starts.size)
    first, counts = _take(order, starts), ends - starts
    inverse = _permute(fn.scan(is_start.astype(INT64), "sum", 0) - 1, order)
    if not ordered:
        by_first = argsort(first, 0)
        first, counts = _take(first, by_first), _take(counts, by_first)
        inverse = _take(_permute(fn.positions(by_first, 0), by_first), inverse)
    return _take(x, first, axis), first, inverse, counts


def _lexical_order(keys: Tensor) -> Tensor:
    """The order of a matrix's rows, by a stable sort on each column from the last to the first."""
    length, width = keys.shape
    if width == 1:
        return argsort(keys.squeeze(1), 0)

    def by_column(iteration: Dim, carries: list[Tensor]) -> control.Iteration:
        (order,) = carries
        column = keys.narrow(1, width - 1 - iteration, 1).squeeze(1)
        return control.Iteration([_take(order, argsort(_take(column, order), 0))])

    return control.loop(by_column, [fn.iota(keys.graph, length)], count=width)[0][0]


def _take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """The slices at `indices`, without a bounds check."""
    return x.graph.emit(ops.Gather(axis), x, indices)


def _permute(values: Tensor, indices: Tensor) -> Tensor:
    """The vector with `result[indices[i]] = values[i]`. `indices` must be a permutation."""
    column = values.unsqueeze(1)
    blank = fn.full(values.graph, column.shape, 0, values.dtype)
    return values.graph.emit(ops.Scatter("set", distinct=True), blank, indices, column).squeeze(1)
