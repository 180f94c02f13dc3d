"""NumPy's shape arithmetic on symbolic sizes. What cannot be proved is required of the call."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Call, Dim, Shape
from tenjit.dialect.indexing import Position
from tenjit.errors import ModelError
from tenjit.limits import check_rank

if TYPE_CHECKING:
    from tenjit.dialect.graph import Graph


def axis(axis: int, rank: int) -> int:
    check_rank(rank)
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def axes(given: Iterable[int], rank: int) -> tuple[int, ...]:
    """Non-negative and ascending."""
    found = sorted(axis(entry, rank) for entry in given)
    if len(set(found)) != len(found):
        raise ModelError(f"an axis is repeated in {found}")
    return tuple(found)


def _clamps(small: Dim, large: Dim) -> bool:
    """Whether `small` is `min(large, n)` with n > 1, so that neither is 1 unless both are."""
    if not (isinstance(small, Call) and small.function == "min" and large in small.args):
        return False
    return all(arg == large or dims.is_nonnegative(arg - 2) for arg in small.args)


def broadcast(graph: Graph, *shapes: Shape) -> Shape:
    check_rank(rank := max(map(len, shapes)))
    message = f"cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}"
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        size = dims.broadcast(*(a for a in sizes if not any(_clamps(a, b) for b in sizes)))
        for given in sizes:
            _stretch(graph, given, size, message)
        result.append(size)
    return tuple(result)


def _stretch(graph: Graph, size: Dim, target: Dim, message: str) -> Dim:
    """The step along an axis of `size` that is broadcast to `target`: 1, 0, or either."""
    if size == target or size == 1:
        return int(size != 1)
    if _clamps(size, target) or dims.is_nonnegative(size - 2) or size == 0:
        graph.require(size - target, message)
        return 1
    graph.require((size - 1) * (size - target), message)
    return dims.minimum(dims.maximum(size - 1, 0), 1)


def broadcast_index(graph: Graph, shape: Shape, target: Shape) -> Position:
    message = f"cannot broadcast {list(shape)} to {list(target)}"
    if len(shape) > len(target):
        raise ModelError(message)
    aligned = list(zip(indexing.identity(target), target))[len(target) - len(shape) :]
    return tuple(i * _stretch(graph, size, n, message) for size, (i, n) in zip(shape, aligned))


def reshape(graph: Graph, shape: Shape, target: Shape) -> tuple[Shape, Position]:
    """`target` with its -1 filled in, and the index map."""
    check_rank(len(target))
    message = f"cannot reshape {list(shape)} to {list(target)}"
    size, known = dims.product(shape), dims.product(n for n in target if n != -1)
    if target.count(-1) > 1 or (-1 in target and known == 0):
        raise ModelError(message)
    for extent in target:
        if extent != -1:
            graph.require_at_most(0, extent, message)
    target = tuple(dims.floordiv(size, known) if n == -1 else n for n in target)
    graph.require(size - dims.product(target), message)
    # Axes that the two shapes share at either end pass through, whatever their sizes.
    position = indexing.identity(target)
    front = _common_prefix(shape, target)
    back = _common_prefix(shape[front:][::-1], target[front:][::-1])
    middle = slice(front, len(target) - back)
    offset = indexing.ravel(position[middle], target[middle])
    inner = indexing.unravel(offset, shape[front : len(shape) - back])
    return target, (*position[:front], *inner, *position[middle.stop :])


def _common_prefix(a: Shape, b: Shape) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def wrap(position: Dim, size: Dim) -> Dim:
    """A negative position counts from the end."""
    return position + size * dims.is_negative(position)


def slice_range(size: Dim, start: Dim | None, stop: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first position and the length of `range(size)[start:stop:step]`."""
    if step == 0:
        raise ModelError("a slice's step cannot be zero")

    def place(bound: Dim | None, default: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= dims.MAX_SIZE:  # It means "to the end".
            return size if bound > 0 else -1
        return default if bound is None else wrap(bound, size)

    # A bound is clamped on one side only: beyond the other, the slice is empty anyway. That
    # keeps the lengths of `x[1:]` and `x[:-1]` the same expression.
    if step > 0:
        first = dims.maximum(place(start, 0), 0)
        span = dims.minimum(place(stop, size), size) - first
    else:
        first = dims.minimum(place(start, size - 1), size - 1)
        span = first - dims.maximum(place(stop, -1), -1)
    return first, dims.maximum(dims.ceildiv(span, abs(step)), 0)
