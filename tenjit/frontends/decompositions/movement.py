"""Ops that move elements: splitting, repeating, padding, advanced indexing and counting.

Most are views, which cost nothing until a kernel reads them.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from tenjit.dialect import Tensor, control, dims, indexing, ops, shapes, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Operand
from tenjit.dialect.types import BOOL, INT64, DType

_NEGATIVE = "cannot repeat a negative number of times"


def broadcast_for_assignment(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Broadcast `x` as `y[...] = x` does, which may also drop leading axes of size 1."""
    return x.squeeze(*range(x.rank - len(shape))).broadcast_to(shape)


def pieces(x: Tensor, axis: int, lengths: Sequence[Dim]) -> list[Tensor]:
    message = f"cannot split axis {axis} of {x.type} into {list(lengths)}"
    x.graph.require(x.shape[axis] - dims.total(lengths), message)
    for length in lengths:
        x.graph.require_at_most(0, length, message)
    starts = itertools.accumulate(lengths, initial=0)
    return [x.narrow(axis, start, length) for start, length in zip(starts, lengths)]


def tile(x: Tensor, counts: Sequence[Dim]) -> Tensor:
    """`np.tile`. Counts and axes align at the end, and the shorter list is padded with ones."""
    x, counts = x.unsqueeze(*range(len(counts) - x.rank)), [*[1] * (x.rank - len(counts)), *counts]
    for count in counts:
        x.graph.require_at_most(0, count, _NEGATIVE)
    shape = tuple(size * count for size, count in zip(x.shape, counts))
    return x.view(shape, [dims.mod(i, size) for i, size in zip(indexing.identity(shape), x.shape)])


def repeat_each(x: Tensor, axis: int, count: Dim) -> Tensor:
    """Repeat each element `count` times along `axis`, as `np.repeat` does."""
    x.graph.require_at_most(0, count, _NEGATIVE)
    axis = shapes.axis(axis, x.rank)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    wide = x.unsqueeze(axis + 1).broadcast_to((*before, size, count, *after))
    return wide.reshape((*before, size * count, *after))


def repeated_positions(counts: Tensor, total: Dim | None = None) -> Tensor:
    """`np.repeat(arange(len(counts)), counts)`. Without `total`, its length is data-dependent."""
    if total is None:
        sums = [fn.reduce(terms, "sum", [0], True) for terms in (counts, fn.minimum(counts, 0))]
        total, _ = control.bind_sizes(fn.concat(sums, 0), _NEGATIVE)
    return sorting.searchsorted(fn.scan(counts, "sum", 0), fn.iota(counts.graph, total), right=True)


def sliding_windows(x: Tensor, axis: int, length: Dim, step: Dim = 1) -> Tensor:
    """A view in which `axis` counts the windows, and a new last axis runs through each window."""
    axis = shapes.axis(axis, x.rank)
    for small, large in (0, length), (length, x.shape[axis]):
        x.graph.require_at_most(small, large, f"a window of {length} does not fit in {x.type}")
    shape = (*x.shape[:axis], (x.shape[axis] - length) // step + 1, *x.shape[axis + 1 :], length)
    *index, within = indexing.identity(shape)
    index[axis] = index[axis] * step + within
    return x.view(shape, index)


def diagonal(x: Tensor, offset: int, first: int = -2, second: int = -1) -> Tensor:
    """The diagonal of the axes `first` and `second`, as a new last axis."""
    starts = {first % x.rank: max(-offset, 0), second % x.rank: max(offset, 0)}
    length = dims.maximum(dims.minimum(*(x.shape[a] - start for a, start in starts.items())), 0)
    shape = (*(size for axis, size in enumerate(x.shape) if axis not in starts), length)
    *others, along = indexing.identity(shape)
    index = [along + starts[axis] if axis in starts else others.pop(0) for axis in range(x.rank)]
    return x.view(shape, index)


def diagonal_offsets(x: Tensor) -> Tensor:
    """Column minus row, for each element of the matrices in the last two axes."""
    return fn.positions(x, -1) - fn.positions(x, -2)


def triangle(x: Tensor, edge: Operand, upper: bool) -> Tensor:
    """The upper or lower triangle of `x`, up to the diagonal `edge`. The rest is zero."""
    return fn.where(diagonal_offsets(x) >= edge if upper else diagonal_offsets(x) <= edge, x, 0)


# Padding


#: NumPy's names. "symmetric" repeats the element at the border, and "reflect" does not.
PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def pad(
    x: Tensor,
    axes: Iterable[int],
    before: Sequence[Dim],
    after: Sequence[Dim],
    mode: PadMode = "constant",
    value: Operand = 0,
) -> Tensor:
    """Pad each of `axes`. A negative amount crops. Every mode but "constant" gives a view."""
    fill = x.like(value).reshape(())
    for axis, first, last in zip(axes, before, after, strict=True):
        x = _pad_axis(x, shapes.axis(axis, x.rank), first, last, mode, fill)
    return x


def _pad_axis(x: Tensor, axis: int, before: Dim, after: Dim, mode: PadMode, fill: Tensor) -> Tensor:
    def crop(x: Tensor, length: Dim) -> Tensor:
        message = f"cannot pad axis {axis} of {x.type} by {before} and {after}"
        x.graph.require_at_most(0, length, message)
        return x.narrow(axis, dims.maximum(-before, 0), length)

    length = before + x.shape[axis] + after
    first, last = dims.maximum(before, 0), dims.maximum(after, 0)
    if mode == "constant":
        ahead, behind = ([n if a == axis else 0 for a in range(x.rank)] for n in (first, last))
        return crop(fn.pad(x, ahead, behind, fill), length)
    if first == last == 0:  # An index map that only amounts to the identity hides the layout.
        return crop(x, length)
    kept = length - first - last
    return remap(crop(x, kept), axis, length, lambda i: _BORDERS[mode](i - first, kept))


def remap(x: Tensor, axis: int, length: Dim, source: Callable[[Dim], Dim]) -> Tensor:
    """The view whose position `i` along `axis` shows position `source(i)` of `x`."""
    message = f"cannot fill an axis from the empty axis {axis} of {x.type}"
    x.graph.require_at_most(dims.minimum(length, 1), x.shape[axis], message)
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    index = list(indexing.identity(shape))
    index[axis] = source(index[axis])
    return x.view(shape, index)


def clamp(position: Dim, size: Dim) -> Dim:
    """The position within an axis of `size` elements that is nearest to `position`."""
    return dims.minimum(dims.maximum(position, 0), size - 1)


def _mirror(position: Dim, size: Dim, repeated: int) -> Dim:
    """Reflect `position` into an axis. `repeated` is 1 if the border shows twice, or else 0."""
    if dims.is_nonnegative(position + size - 1) and dims.is_nonnegative(2 * size - 2 - position):
        inside = dims.maximum(position, -repeated - position)
        return dims.minimum(inside, 2 * size - 2 + repeated - position)
    period = dims.maximum(2 * (size - 1 + repeated), 1)
    return dims.minimum(dims.mod(position, period), dims.mod(-repeated - position, period))


#: For each mode, maps a position outside an axis, and the axis's size, to the position to read.
_BORDERS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "edge": clamp,
    "reflect": partial(_mirror, repeated=0),
    "symmetric": partial(_mirror, repeated=1),
    "wrap": dims.mod,
}


# Indexing by arrays


def forbid_negative(indices: Tensor) -> Tensor:
    """`indices` as int64, changed so that a negative one fails the call instead of wrapping."""
    indices = indices.astype(INT64)
    return fn.where(indices < 0, np.iinfo(INT64).min, indices)


def reduction_kind(dtype: DType, kind: ops.Kind) -> ops.Kind:
    """The reduction that computes `kind` on `dtype`. Bools sum by "any" and multiply by "all"."""
    on_bools: dict[ops.Kind, ops.Kind] = {"sum": "max", "prod": "min"}
    return on_bools.get(kind, kind) if dtype == BOOL else kind


@dataclass(frozen=True)
class AdvancedIndex:
    """An index by integer arrays, with the rules that NumPy and PyTorch share.

    `indices` has an array for each of `axes`. The arrays broadcast together, and in the result
    their common axes start at the axis `place`.
    """

    axes: Sequence[int]
    indices: Sequence[Tensor]
    place: int

    def take(self, x: Tensor) -> Tensor:
        if list(self.axes) == [self.place]:
            return fn.take(x, self.indices[0], self.place)
        picked = fn.take_nd(x.transpose(leading(self.axes, x.rank)), self.indices)
        count = picked.rank - x.rank + len(self.axes)
        return picked.transpose(_swapped(count, self.place, picked.rank))

    def put(self, x: Tensor, values: Tensor, op: ops.Scatter) -> Tensor:
        """`x` with `values` scattered into it. They broadcast to the shape that `take` gives."""
        order = leading(self.axes, x.rank)
        picked = shapes.broadcast(x.graph, *(index.shape for index in self.indices))
        rest = [x.shape[axis] for axis in order[len(self.axes) :]]
        shape = (*rest[: self.place], *picked, *rest[self.place :])
        values = broadcast_for_assignment(values, shape)
        values = values.transpose(_swapped(self.place, len(picked), values.rank))
        updated = fn.put_nd(x.transpose(order), self.indices, values, op)
        return updated.transpose([order.index(axis) for axis in range(x.rank)])


def leading(axes: Sequence[int], rank: int) -> list[int]:
    """The permutation that puts `axes` first."""
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _swapped(first: int, second: int, rank: int) -> list[int]:
    """The permutation that swaps the `first` leading axes with the `second` that follow them."""
    return [*range(first, first + second), *range(first), *range(first + second, rank)]


def count_into(indices: Tensor, terms: Tensor, length: Dim) -> Tensor:
    """A vector of `length` bins, to which each of `terms` is added at its index in `indices`. A
    scalar `terms` is added for every index."""
    terms = terms if terms.rank else terms.broadcast_to(indices.shape)
    terms = terms.with_shape(indices.shape, "the weights must have the shape of the values")
    zeros = fn.full(indices.graph, (length,), 0, terms.dtype)
    return fn.put_nd(zeros, [indices], terms, ops.Scatter("sum"))


def bincount(indices: Tensor, terms: Tensor, least: Dim) -> Tensor:
    """`count_into` with as many bins as the int64 `indices` need, and at least `least`."""
    indices.graph.require_at_most(0, least, "minlength must not be negative")
    needed = fn.maximum(fn.reduce(indices, "max", [0], True), least - 1) + 1
    bounds = fn.concat([needed, fn.minimum(fn.reduce(indices, "min", [0], True), 0)], 0)
    length, _ = control.bind_sizes(bounds, "bincount takes no negative values")
    return count_into(indices, terms, length)
