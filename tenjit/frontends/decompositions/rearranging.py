"""Cutting, repeating and masking by position. Most of these are views."""

import itertools
from collections.abc import Sequence

from tenjit.dialect import Tensor, control, dims, indexing, shapes, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.tensor import Operand

_NEGATIVE = "cannot repeat a negative number of times"


def fitted(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Broadcast as an assignment does, which also drops leading axes of size 1."""
    return x.squeeze(*range(x.rank - len(shape))).broadcast_to(shape)


def pieces(x: Tensor, axis: int, lengths: Sequence[Dim]) -> list[Tensor]:
    message = f"cannot split axis {axis} of {x.type} into {list(lengths)}"
    x.graph.require(x.shape[axis] - dims.total(lengths), message)
    for length in lengths:
        x.graph.require_at_most(0, length, message)
    starts = itertools.accumulate(lengths, initial=0)
    return [x.narrow(axis, start, length) for start, length in zip(starts, lengths)]


def tile(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    """Counts and axes are matched from the last, and the shorter list is filled up with ones."""
    x, counts = x.unsqueeze(*range(len(counts) - x.rank)), [*[1] * (x.rank - len(counts)), *counts]
    for count in counts:
        x.graph.require_at_most(0, count, _NEGATIVE)
    shape = tuple(size * count for size, count in zip(x.shape, counts))
    return x.view(shape, [dims.mod(i, size) for i, size in zip(indexing.identity(shape), x.shape)])


def repeat_each(x: Tensor, axis: int, count: Dim) -> Tensor:
    x.graph.require_at_most(0, count, _NEGATIVE)
    axis = shapes.axis(axis, x.rank)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    wide = x.unsqueeze(axis + 1).broadcast_to((*before, size, count, *after))
    return wide.reshape((*before, size * count, *after))


def repeated_positions(counts: Tensor, total: Dim | None = None) -> Tensor:
    """Each position in the int64 vector `counts`, as often as it says."""
    if total is None:
        sums = [fn.reduce(terms, "sum", [0], True) for terms in (counts, fn.minimum(counts, 0))]
        total, _ = control.bind_sizes(fn.concat(sums, 0), _NEGATIVE)
    return sorting.searchsorted(fn.scan(counts, "sum", 0), fn.iota(counts.graph, total), right=True)


def sliding_windows(x: Tensor, axis: int, length: Dim, step: Dim = 1) -> Tensor:
    """`axis` counts the windows, and a new last axis runs through each."""
    axis = shapes.axis(axis, x.rank)
    for small, large in (0, length), (length, x.shape[axis]):
        x.graph.require_at_most(small, large, f"a window of {length} does not fit in {x.type}")
    shape = (*x.shape[:axis], (x.shape[axis] - length) // step + 1, *x.shape[axis + 1 :], length)
    *index, within = indexing.identity(shape)
    index[axis] = index[axis] * step + within
    return x.view(shape, index)


def diagonal(x: Tensor, offset: int, first: int = -2, second: int = -1) -> Tensor:
    """It becomes the last axis."""
    starts = {first % x.rank: max(-offset, 0), second % x.rank: max(offset, 0)}
    length = dims.maximum(dims.minimum(*(x.shape[a] - start for a, start in starts.items())), 0)
    shape = (*(size for axis, size in enumerate(x.shape) if axis not in starts), length)
    *others, along = indexing.identity(shape)
    index = [along + starts[axis] if axis in starts else others.pop(0) for axis in range(x.rank)]
    return x.view(shape, index)


def diagonal_numbers(x: Tensor) -> Tensor:
    """How far each element of the matrices is to the right of the main diagonal."""
    return fn.positions(x, -1) - fn.positions(x, -2)


def triangle(x: Tensor, edge: Operand, upper: bool) -> Tensor:
    """With zeros on the other side of the diagonal `edge`."""
    return fn.where(diagonal_numbers(x) >= edge if upper else diagonal_numbers(x) <= edge, x, 0)
