"""The adjoint of a view, which sends each element of a cotangent back to where the view read it.

| the index map | its adjoint |
| --- | --- |
| ignores an axis | sums over that axis first |
| is a bijection | is the inverse view |
| is a large slice, or overlapping windows | is a masked view, summed over the overlaps |
| reads no element twice | updates those elements of the total in place |
| any other | is a scatter-add |
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tenjit.dialect import dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Index, Shape, Variable
from tenjit.dialect.graph import Tensor
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import widened

#: A term of a cotangent that touches few elements: it adds itself to a total, and returns that.
Sparse: TypeAlias = Callable[[Tensor], Tensor]

#: A masked view may visit so many times more elements than the cotangent has.
_MAX_WASTE = 3


def view_adjoint(g: Tensor, index: Position, base: Shape) -> Tensor | Sparse:
    """For the cotangent `g` of a view with the map `index`, the term of its operand's."""
    position = indexing.identity(g.shape)
    split, axes = indexing.split_axes(indexing.axes_of(position), index)
    index = tuple(dims.substitute(entry, split) for entry in index)
    g = g.view(*_over(axes, [dims.substitute(i, split) for i in position]))
    read = dims.variables(*index)
    g = fn.reduce(g, "sum", [n for n, axis in enumerate(axes) if axis not in read])
    shape, index = _over([axis for axis in axes if axis in read], index)
    if (back := indexing.invert(index, shape, base)) is not None:
        return g.view(base, back)
    lines = [_Line.of(entry) for entry in index]
    determined = {axis for line in lines if line and line.is_injective for axis in line.strides}
    is_injective = len(determined) == g.rank
    if all(lines) and (masked := _as_masked_view(g, lines, base, is_injective)):  # type: ignore[arg-type]
        return masked
    if is_injective:
        return lambda total: fn.update_at(total, index, total.view(shape, index) + g)
    return lambda total: _scatter_add(total, g, index)


def _over(axes: Sequence[Index], index: Sequence[Dim]) -> tuple[Shape, Position]:
    """The shape that `axes` make, and `index` written in the indices of that."""
    shape = tuple(axis.extent for axis in axes)
    renamed = dict[Variable, Dim](zip(axes, indexing.identity(shape)))
    return shape, tuple(dims.substitute(entry, renamed) for entry in index)


@dataclass(frozen=True)
class _Line:
    """An entry of an index map that is `start + sum(stride * axis)`, least stride first."""

    start: Dim
    strides: dict[Index, Dim]

    @staticmethod
    def of(entry: Dim) -> "_Line | None":
        axes = sorted((v for v in dims.variables(entry) if isinstance(v, Index)), key=str)
        found = {axis: s for axis in axes if (s := indexing.stride(entry, axis)) is not None}
        ordered = sorted(found.items(), key=lambda pair: abs(dims.estimate(pair[1])))
        start = dims.substitute(entry, dict.fromkeys(axes, 0))
        return _Line(start, dict(ordered)) if len(found) == len(axes) else None

    @property
    def is_injective(self) -> bool:
        """Whether each stride steps over all that the lesser ones reach."""
        reach: Dim = 0
        for axis, stride in self.strides.items():
            step = stride if dims.is_nonnegative(stride) else -stride
            if not dims.is_nonnegative(step - reach - 1):
                return False
            reach += step * (axis.extent - 1)
        return True

    @property
    def digits(self) -> list[Index]:
        """The axes that a place on the line is solved for, most significant first: all of them
        if they count like the digits of a number, and otherwise the longest."""
        axes, strides = list(self.strides)[::-1], list(self.strides.values())[::-1]
        if not axes or indexing.is_contiguous([a.extent for a in axes], strides, unit=strides[-1]):
            return axes
        return [max(axes, key=lambda axis: dims.estimate(axis.extent))]


def _as_masked_view(
    g: Tensor, lines: list[_Line], base: Shape, is_injective: bool
) -> Tensor | None:
    """Each element of the base gathers what it is owed. Sizes must be fixed, as it reads the edge
    of `g` for the elements that are masked, and an empty `g` has none."""
    if dims.variables(*g.shape, *base, *(s for line in lines for s in line.strides.values())):
        return None
    overlaps = [axis for line in lines for axis in line.strides if axis not in line.digits]
    shape = (*base, *(axis.extent for axis in overlaps))
    has_gaps = any(line.strides[line.digits[-1]] not in (1, -1) for line in lines if line.strides)
    shares_axes = sum(len(line.strides) for line in lines) > g.rank
    is_wasteful = dims.estimate(dims.product(shape) - _MAX_WASTE * g.size) > 0
    if shares_axes or is_wasteful or (is_injective and (has_gaps or overlaps)):
        return None
    position, whole, masks = indexing.identity(shape), fn.full(g.graph, shape, 0, g.dtype), []
    place = dict[Variable, Dim](zip(overlaps, position[len(base) :]))
    for n, line in enumerate(lines):
        digits, offset, numbers = line.digits, position[n] - line.start, fn.positions(whole, n)
        numbers -= line.start
        for axis in (axis for axis in line.strides if axis not in digits):
            offset -= place[axis] * line.strides[axis]
            numbers -= fn.positions(whole, len(base) + overlaps.index(axis)) * line.strides[axis]
        step = dims.estimate(line.strides[digits[-1]]) if digits else 1
        if step < 0:
            offset, numbers, step = -offset, -numbers, -step
        extents = tuple(dims.estimate(axis.extent) for axis in digits)
        last = (math.prod(extents) - 1) * step
        clamped = dims.minimum(dims.maximum(offset, 0), last)
        place.update(zip(digits, indexing.unravel(clamped // step, extents)))
        masks += [] if clamped == offset else [(numbers >= 0) & (numbers <= last)]
        masks += [] if step == 1 else [fn.rem(numbers, step).equal(0)]
    terms = g.view(shape, [dims.substitute(i, place) for i in indexing.identity(g.shape)])
    for mask in masks:
        terms = fn.where(mask, terms, 0)
    return fn.reduce(terms, "sum", range(len(base), len(shape)))


def _scatter_add(total: Tensor, g: Tensor, index: Position) -> Tensor:
    """The axes that the map passes through unchanged make the rows of the scatter."""
    position = indexing.identity(g.shape)
    kept = [
        n
        for n, entry in enumerate(index)
        if entry in indexing.axes_of(position) and entry.extent == total.shape[n]  # type: ignore[union-attr]
        if entry not in dims.variables(*index[:n], *index[n + 1 :])
    ]
    moved = [n for n in range(total.rank) if n not in kept]
    inner = [position.index(index[n]) for n in kept]
    outer = [n for n in range(g.rank) if n not in inner]
    space = tuple(total.shape[n] for n in moved)
    row = indexing.ravel(tuple(index[n] for n in moved), space)
    rows = fn.iota(g.graph, dims.product(space))
    rows = rows.view(*_over(indexing.axes_of(position[n] for n in outer), [row]))
    return add_rows(total, moved, rows, g.transpose([*outer, *inner]))


def add_rows(total: Tensor, axes: Sequence[int], rows: Tensor, terms: Tensor) -> Tensor:
    """Add `terms` to `total`, at the offsets `rows` along its `axes`, which are in range.

    The first axes of `terms` are those of `rows`, and the others are the rest of `total`'s.
    """
    order = [*axes, *(n for n in range(total.rank) if n not in axes)]
    shape = (total := total.transpose(order)).shape
    height, width = dims.product(shape[: len(axes)]), dims.product(shape[len(axes) :])
    wide = widened(total.dtype)  # A sum of bfloat16 would stall at 256.
    parts = total.astype(wide).reshape((height, width)), rows.reshape((rows.size,))
    terms = terms.astype(wide).reshape((rows.size, width))
    added = total.graph.emit(ops.Scatter("sum"), *parts, terms).astype(total.dtype)
    return added.reshape(shape).transpose([order.index(n) for n in range(total.rank)])
