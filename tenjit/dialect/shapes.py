"""NumPy's shape rules on symbolic sizes. What cannot be proved here is checked at the call."""

from collections.abc import Iterable

from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Call, Dim, Shape
from tenjit.dialect.indexing import Position
from tenjit.dialect.module import TjModule
from tenjit.errors import ModelError
from tenjit.limits import check_rank


def axis(axis: int, rank: int) -> int:
    """`axis` as a non-negative number, counting a negative one from the end."""
    check_rank(rank)
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def axes(given: Iterable[int], rank: int) -> tuple[int, ...]:
    """The axes as non-negative numbers, in ascending order."""
    found = sorted(axis(entry, rank) for entry in given)
    if len(set(found)) != len(found):
        raise ModelError(f"an axis is repeated in {found}")
    return tuple(found)


def _is_clamp_of(small: Dim, large: Dim) -> bool:
    """Whether `small` is `min(large, n)` with n > 1, so that neither is 1 unless both are."""
    if not (isinstance(small, Call) and small.function == "min" and large in small.args):
        return False
    return all(arg == large or dims.is_nonnegative(arg - 2) for arg in small.args)


def broadcast(graph: TjModule, *shapes: Shape) -> Shape:
    check_rank(rank := max(map(len, shapes)))
    message = f"cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}"
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        size = dims.broadcast(*(a for a in sizes if not any(_is_clamp_of(a, b) for b in sizes)))
        for given in sizes:
            _broadcast_stride(graph, given, size, message)
        result.append(size)
    return tuple(result)


def _broadcast_stride(graph: TjModule, size: Dim, target: Dim, message: str) -> Dim:
    """The stride along an axis of `size` that is broadcast to `target`.

    It is 0 if `size` is 1 and otherwise 1, or an expression where only the call can tell.
    """
    if size == target or size == 1:
        return int(size != 1)
    if _is_clamp_of(size, target) or dims.is_nonnegative(size - 2) or size == 0:
        graph.require(size - target, message)
        return 1
    graph.require((size - 1) * (size - target), message)
    return dims.minimum(dims.maximum(size - 1, 0), 1)


def broadcast_index(graph: TjModule, shape: Shape, target: Shape) -> Position:
    """The index map of a broadcast from `shape` to `target`."""
    message = f"cannot broadcast {list(shape)} to {list(target)}"
    if len(shape) > len(target):
        raise ModelError(message)
    new_axes = len(target) - len(shape)
    aligned = zip(indexing.identity(target)[new_axes:], shape, target[new_axes:])
    return tuple(i * _broadcast_stride(graph, size, n, message) for i, size, n in aligned)


def reshape(graph: TjModule, shape: Shape, target: Shape) -> tuple[Shape, Position]:
    """`target` with its -1 filled in, and the index map of a reshape from `shape` to it."""
    check_rank(len(target))
    message = f"cannot reshape {list(shape)} to {list(target)}"
    size, given = dims.product(shape), dims.product(n for n in target if n != -1)
    if target.count(-1) > 1 or (-1 in target and given == 0):
        raise ModelError(message)
    for extent in target:
        if extent != -1:
            graph.require_at_most(0, extent, message)
    target = tuple(dims.floordiv(size, given) if n == -1 else n for n in target)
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
    """`position` along an axis of `size`, counting a negative one from the end."""
    # `n - 1` is negative only if `n` is 0, so only that case of the size counts. This keeps the
    # formula piecewise linear, and so short.
    # A counter's range may depend on `n` too, which a substitution would not follow.
    is_plain = all(type(variable) is dims.Symbol for variable in dims.variables(position))
    for symbol in dims.variables(position) & dims.variables(size):
        if is_plain and dims.is_nonnegative(dims.substitute(position, {symbol: symbol + 1})):
            size = dims.substitute(size, {symbol: 0})
    return position + size * dims.is_negative(position)


def slice_range(size: Dim, start: Dim | None, stop: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first position and the length of `range(size)[start:stop:step]`."""
    if step == 0:
        raise ModelError("a slice's step cannot be zero")

    def resolved(bound: Dim | None, default: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= dims.MAX_SIZE:  # It means "to the end".
            return size if bound > 0 else -1
        return default if bound is None else wrap(bound, size)

    # A bound is clamped on one side only: beyond the other, the slice is empty anyway. That
    # keeps the lengths of `x[1:]` and `x[:-1]` the same expression.
    if step > 0:
        first = dims.maximum(resolved(start, 0), 0)
        span = dims.minimum(resolved(stop, size), size) - first
    else:
        first = dims.minimum(resolved(start, size - 1), size - 1)
        span = first - dims.maximum(resolved(stop, -1), -1)
    return first, dims.maximum(dims.ceildiv(span, abs(step)), 0)
