"""Results whose size depends on the data: the true elements, and the distinct ones."""

from tenjit.dialect import control, dims, indexing, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.sorting import argsort, sort_keys
from tenjit.dialect.tensor import Tensor
from tenjit.dialect.types import BOOL, INT64
from tenjit.errors import ModelError


def flat_nonzero(mask: Tensor) -> Tensor:
    """The row-major offsets of the elements that are not zero, ascending."""
    chosen = mask.astype(BOOL).reshape((mask.size,))
    ones, offsets = chosen.astype(INT64), fn.positions(chosen, 0)
    (count,) = control.bind_sizes(fn.reduce(ones, "sum", [0], keepdims=True), "too many elements")
    # The others fill the places from the end backward, so that no two elements share one.
    so_far = fn.scan(ones, "sum", 0)
    places = fn.where(chosen, so_far, so_far - offsets + mask.size) - 1
    return _permute(offsets, places).narrow(0, 0, count)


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
    x: Tensor, axis: int | None, ordered: bool = True
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct slices along `axis`, or elements: ascending, or else as they first appear.

    With them come three vectors: where each first appears, which of them each slice of `x` is,
    and how often each appears. All NaNs are one value.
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
    starts = flat_nonzero(is_start)
    ends = fn.concat([starts, fn.sizes(x.graph, [length])], 0).narrow(0, 1, starts.size)
    first, counts = _take(order, starts), ends - starts
    inverse = _permute(fn.scan(is_start.astype(INT64), "sum", 0) - 1, order)
    if not ordered:
        by_age = argsort(first, 0)
        first, counts = _take(first, by_age), _take(counts, by_age)
        inverse = _take(_permute(fn.positions(by_age, 0), by_age), inverse)
    return _take(x, first, axis), first, inverse, counts


def _lexical_order(keys: Tensor) -> Tensor:
    """The order of a matrix's rows, by a stable sort on each column from the last to the first."""
    length, width = keys.shape
    if width == 1:
        return argsort(keys.squeeze(1), 0)

    def by_column(turn: Dim, carries: list[Tensor]) -> control.Turn:
        (order,) = carries
        column = keys.narrow(1, width - 1 - turn, 1).squeeze(1)
        return control.Turn([_take(order, argsort(_take(column, order), 0))])

    return control.loop(by_column, [fn.iota(keys.graph, length)], count=width)[0][0]


def _take(x: Tensor, places: Tensor, axis: int = 0) -> Tensor:
    """The slices at `places`, which are known to exist."""
    return x.graph.emit(ops.Gather(axis), x, places)


def _permute(values: Tensor, places: Tensor) -> Tensor:
    """The vector with each of `values` at its place. Every place occurs once."""
    column = values.unsqueeze(1)
    blank = fn.full(values.graph, column.shape, 0, values.dtype)
    return values.graph.emit(ops.Scatter("set", distinct=True), blank, places, column).squeeze(1)
