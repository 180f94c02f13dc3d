"""Index maps: how a position in one tensor becomes a position, or an offset, in another.

A *position* has a symbolic integer for each axis. An *index map* is a position that is written in
the indices `i0, i1, ...` of another shape, like the results of an MLIR affine map.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

from tenjit.dialect import dims
from tenjit.dialect.dims import Dim, Index, Shape, Variable

Position: TypeAlias = tuple[Dim, ...]

#: The most floordivs, mods, mins and maxes in an index map that is still composed further.
_MAX_CALLS = 48


def index(name: str, extent: Dim) -> Dim:
    """An index over `range(extent)`. For an axis of size 1 it is 0, so its stride never matters."""
    return 0 if extent == 1 else Index(name, extent)


@lru_cache(maxsize=4096)
def identity(shape: Shape) -> Position:
    """The position `(i0, i1, ...)` that index maps over `shape` are written in."""
    return tuple(index(f"i{axis}", extent) for axis, extent in enumerate(shape))


def axes_of(position: Iterable[Dim]) -> list[Index]:
    """The entries of `position` that are plain indices. Axes of size 1 drop out."""
    return [axis for axis in position if isinstance(axis, Index)]


@lru_cache(maxsize=1 << 14)
def apply(index_map: Position, shape: Shape, position: Position) -> Position:
    """Where `index_map`, written over `shape`, sends `position`."""
    values: dict[Variable, Dim] = {
        axis: value for axis, value in zip(identity(shape), position) if isinstance(axis, Index)
    }
    return tuple(dims.substitute(entry, values) for entry in index_map)


def are_apart(one: Sequence[Dim], other: Sequence[Dim]) -> bool:
    """Whether two positions provably differ, whatever the values of their variables."""
    return any(
        dims.is_nonnegative(gap) for a, b in zip(one, other) for gap in (a - b - 1, b - a - 1)
    )


def is_too_complex(position: Position) -> bool:
    """Whether copying the data beats composing this map further. Each step can double it."""
    return sum(1 for entry in position for _ in dims.calls(entry)) > _MAX_CALLS


@lru_cache(maxsize=1 << 14)
def ravel(position: Position, shape: Shape) -> Dim:
    """The offset of `position` in a row-major tensor."""
    offset: Dim = 0
    for entry, extent in zip(position, shape):
        offset = offset * extent + entry
    return dims.join_digits(offset)


def unravel(offset: Dim, shape: Shape) -> Position:
    """The position at `offset` in a row-major tensor."""
    position = [dims.floordiv(offset, dims.product(shape[a + 1 :])) for a in range(len(shape))]
    return tuple(
        0 if extent == 1 else dims.mod(entry, extent) if set(shape[:axis]) - {1} else entry
        for axis, (entry, extent) in enumerate(zip(position, shape))
    )


def stride(offset: Dim, axis: Dim) -> Dim | None:
    """How far `offset` moves for each step along the index `axis`, or None if that varies."""
    if not isinstance(axis, Index):
        return 0
    factor, rest = dims.divide(offset, axis)
    moving = any(isinstance(variable, Index) for variable in dims.variables(factor))
    return None if moving or axis in dims.variables(rest) else factor


def is_contiguous(
    shape: Sequence[Dim], strides: Sequence[Dim | None], start: int = 0, unit: Dim = 1
) -> bool:
    """Whether the axes from `start` on could be merged into one axis of stride `unit`.

    The stride of an axis of size 1 is ignored.
    """
    expected = unit
    for extent, actual in reversed(list(zip(shape, strides))[start:]):
        if extent != 1 and actual != expected:
            return False
        expected = expected * extent
    return True


def split_axes(
    axes: Sequence[Index], offsets: Sequence[Dim]
) -> tuple[dict[Variable, Dim], list[Index]]:
    """Split axes as `high*radix + low` wherever that rids `offsets` of a floordiv or mod.

    Returns each old axis in terms of the new ones, and the new axes, outermost first.
    """
    current = list(axes)
    values: dict[Variable, Dim] = {axis: axis for axis in axes}
    while split := _find_split(current, offsets):
        axis, radix, count = split
        high, low = Index(axis.name + "h", count), Index(axis.name + "l", radix)
        current[current.index(axis) : current.index(axis) + 1] = high, low
        step: dict[Variable, Dim] = {axis: high * radix + low}
        values = {old: dims.substitute(new, step) for old, new in values.items()}
        offsets = [dims.substitute(offset, step) for offset in offsets]
    return values, current


def _find_split(axes: Sequence[Index], offsets: Sequence[Dim]) -> tuple[Index, Dim, Dim] | None:
    """An axis to split, and the extents of its low and its high part."""
    for call in (call for offset in offsets for call in dims.calls(offset)):
        if call.function not in ("floordiv", "mod"):
            continue
        for axis in axes:
            step = stride(call.args[0], axis)
            radix = dims.exact_quotient(call.args[1], step) if step else None
            if radix and radix != 1 and dims.is_nonnegative(radix):
                count = dims.exact_quotient(axis.extent, radix)
                if count and count != 1:
                    return axis, radix, count
    return None


@lru_cache(maxsize=4096)
def invert(index_map: Position, shape: Shape, target: Shape) -> Position | None:
    """The inverse of `index_map`, from `target` back to `shape`, if it provably is a bijection."""
    if dims.product(shape) != dims.product(target) or 0 in shape:
        return None
    offset = ravel(index_map, target)
    values, axes = split_axes(axes_of(identity(shape)), [offset])
    offset = dims.substitute(offset, values)
    # The map is one-to-one when the axes are the digits of the offset, in some order.
    digits: list[Index] = []
    rest, place_value = offset, dims.product([])
    while axes:
        digit = next((axis for axis in axes if stride(offset, axis) == place_value), None)
        if digit is None:
            return None
        axes.remove(digit)
        digits.insert(0, digit)
        rest, place_value = rest - digit * place_value, place_value * digit.extent
    if rest != 0:
        return None
    found = unravel(ravel(identity(target), target), tuple(digit.extent for digit in digits))
    solved: dict[Variable, Dim] = dict(zip(digits, found))
    return tuple(dims.substitute(dims.substitute(axis, values), solved) for axis in identity(shape))
