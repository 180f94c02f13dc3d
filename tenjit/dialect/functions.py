"""Functions on tensors, as in `jax.numpy`. Import this module as `fn`.

It has the primitives with their broadcasts and checks, and the small decompositions that several
front ends need.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tenjit.dialect import dims, indexing, ops, shapes
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Graph, Operand, Tensor, elementwise
from tenjit.dialect.types import (
    BOOL,
    COMPLEXES,
    FLOAT64,
    FLOATS,
    INEXACT,
    INT64,
    INTEGERS,
    UNSIGNED,
    DType,
    widened,
)
from tenjit.errors import ModelError


def _function(op: ops.Elementwise) -> Callable[..., Tensor]:
    return lambda *operands: elementwise(op, *operands)


maximum = _function(ops.Max())
minimum = _function(ops.Min())
floor = _function(ops.Floor())
sqrt = _function(ops.Sqrt())
exp = _function(ops.Exp())
log = _function(ops.Log())
log1p = _function(ops.Log1p())
tanh = _function(ops.Tanh())
erf = _function(ops.Erf())
sigmoid = _function(ops.Sigmoid())
rem = _function(ops.Rem())


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """`np.where`. At least one of `x` and `y` must be a tensor."""
    return elementwise(ops.Select(), condition, x, y)


def isnan(x: Tensor) -> Tensor:
    return ~x.equal(x)


def ceil(x: Tensor) -> Tensor:
    return -floor(-x)


def signbit(x: Tensor) -> Tensor:
    return elementwise(ops.Bitcast(np.dtype(f"i{x.dtype.itemsize}")), x) < 0


def copysign(x: Tensor, y: Tensor) -> Tensor:
    return where(signbit(y), -abs(x), abs(x))


def square_safe_scale(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """A power of four that lets `x` and `y` be squared without overflow or underflow, and its
    reciprocal."""
    limit, factor = (2.0**500, 2.0**600) if x.dtype == FLOAT64 else (2.0**50, 2.0**100)
    size = abs(x) + abs(y)
    is_huge, is_tiny, one = size > limit, size < 1 / limit, x.like(1)
    scale, back = (where(is_huge, 1 / n, where(is_tiny, n, one)) for n in (factor, 1 / factor))
    return scale, back


def hypot(x: Tensor, y: Tensor) -> Tensor:
    """`sqrt(x * x + y * y)`, without overflow or underflow in the squares."""
    dtype, x, y = x.dtype, x.astype(widened(x.dtype)), y.astype(widened(x.dtype))
    scale, back = square_safe_scale(x, y)
    u, v, infinite = x * scale, y * scale, abs(x).equal(math.inf) | abs(y).equal(math.inf)
    return where(infinite, math.inf, sqrt(u * u + v * v) * back).astype(dtype)


# Complex numbers. `real`, `imag` and `conj` take real tensors too.

from_parts = _function(ops.Complex())


def real(x: Tensor) -> Tensor:
    return elementwise(ops.Real(), x) if x.dtype in COMPLEXES else x


def imag(x: Tensor) -> Tensor:
    return elementwise(ops.Imag(), x) if x.dtype in COMPLEXES else x.like(0).broadcast_to(x.shape)


def conj(x: Tensor) -> Tensor:
    return from_parts(real(x), -imag(x)) if x.dtype in COMPLEXES else x


def abs_squared(x: Tensor) -> Tensor:
    return real(x) * real(x) + imag(x) * imag(x) if x.dtype in COMPLEXES else x * x


def each_part(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function` of a real `x`, or of both parts of a complex one."""
    return from_parts(function(real(x)), function(imag(x))) if x.dtype in COMPLEXES else function(x)


def as_pairs(z: Tensor) -> Tensor:
    """The real tensor that has a last axis for the two parts of `z`."""
    return side_by_side(*(z.operands if isinstance(z.op, ops.Complex) else (real(z), imag(z))))


def side_by_side(x: Tensor, y: Tensor) -> Tensor:
    """`x` and `y` along a new last axis. If they lie so already, that is a view."""
    (base, first), (other, second) = x.unview(), y.unview()
    shape = shapes.broadcast(x.graph, x.shape, y.shape)
    if base == other and first[:-1] == second[:-1] and first[-1:] + second[-1:] == (0, 1):
        return base.view((*shape, 2), (*first[:-1], indexing.identity((*shape, 2))[-1]))
    return concat([part.broadcast_to(shape).unsqueeze(-1) for part in (x, y)], -1)


def from_pairs(pairs: Tensor) -> Tensor:
    return from_parts(*(pairs.narrow(-1, part, 1).squeeze(-1) for part in (0, 1)))


def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1, or the direction of a complex number. NaN stays NaN."""
    if x.dtype in COMPLEXES:
        length = abs(x)

        def direction(part: Tensor) -> Tensor:
            return where(abs(part).equal(math.inf), sign(part), part / length)

        return where(length.equal(0), 0, each_part(direction, x))
    if x.dtype in UNSIGNED:
        return minimum(x, 1)
    return where(x > 0, 1, where(x < 0, -1, where(x.equal(0), 0, x)))


def modulo(x: Tensor, y: Tensor) -> Tensor:
    """The remainder with the sign of `y`."""
    remainder = rem(x, y)
    return where(~remainder.equal(0) & ((remainder < 0) ^ (y < 0)), remainder + y, remainder)


def power(x: Tensor, y: Tensor) -> Tensor:
    """`x ** y`. Integers wrap, and a negative integer power rounds toward zero."""
    if x.dtype in INEXACT:
        return elementwise(ops.Pow(), x, y)
    exponent = y.scalar if y.scalar is not None and y.scalar >= 0 else None
    shape = shapes.broadcast(x.graph, x.shape, y.shape)
    result, square = x.like(1).broadcast_to(shape), x
    for bit in range(x.dtype.itemsize * 8 if exponent is None else exponent.bit_length()):
        if exponent is None:
            is_set = (elementwise(ops.ShiftRight(), y, bit) & 1).equal(1)
            result = where(is_set, result * square, result)
        elif exponent >> bit & 1:
            result = result * square
        square = square * square
    return where((y < 0) & ~abs(x).equal(1), 0, result) if exponent is None else result


def full(graph: Graph, shape: Sequence[Dim], value: complex, dtype: DType) -> Tensor:
    for size in shape:
        graph.require_at_most(0, size, f"the shape {list(shape)} has a negative size")
    return graph.constant(value, dtype).broadcast_to(shape)


def iota(graph: Graph, length: Dim) -> Tensor:
    return graph.emit(ops.Iota((length,)))


def positions(x: Tensor, axis: int) -> Tensor:
    """Each element's position along `axis`, shaped to broadcast against `x`."""
    axis = shapes.axis(axis, x.rank)
    return iota(x.graph, x.shape[axis]).unsqueeze(*(a for a in range(x.rank) if a != axis))


def sizes(graph: Graph, values: Sequence[Dim]) -> Tensor:
    """An int64 vector of sizes."""
    if dims.variables(*values):
        return graph.emit(ops.Sizes(tuple(values)))
    return graph.constant(values, INT64)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if not parts:
        raise ModelError("there is nothing to concatenate")
    axis = shapes.axis(axis, parts[0].rank)
    message = f"cannot concatenate {', '.join(str(part.type) for part in parts[:8])} on axis {axis}"
    if len({(part.rank, part.dtype) for part in parts}) > 1:
        raise ModelError(message)
    by_axis = zip(*(part.shape for part in parts))
    common = [min(sizes, key=lambda n: len(dims.variables(n))) for sizes in by_axis]
    fitted = [
        part.with_shape([*common[:axis], part.shape[axis], *common[axis + 1 :]], message)
        for part in parts
    ]

    def tree(parts: Sequence[Tensor]) -> Tensor:
        if (half := len(parts) // 2) == 0:
            return parts[0]
        return parts[0].graph.emit(ops.Concat(axis), tree(parts[:half]), tree(parts[half:]))

    return tree([part for part in fitted if part.shape[axis] != 0] or fitted[:1])


def pad(x: Tensor, before: Sequence[Dim], after: Sequence[Dim], value: Operand = 0) -> Tensor:
    """Surround `x` with the scalar `value`. The amounts must not be negative."""
    for axis in reversed(range(x.rank)):
        if before[axis] != 0 or after[axis] != 0:
            first, last = (
                x.like(value).broadcast_to((*x.shape[:axis], amount, *x.shape[axis + 1 :]))
                for amount in (before[axis], after[axis])
            )
            x = concat([first, x, last], axis)
    return x


def update(x: Tensor, part: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """`x` with `values` in place of `part(x)`, which is a view that repeats no element."""
    probe = x.graph.emit(ops.Copy(), x)  # So that the view is not composed with any behind `x`.
    view = part(probe)
    base, index = view.unview()
    if base != probe:  # The index map was too complex, so let a kernel work out the positions.
        positions = part(iota(x.graph, x.size).reshape(x.shape)).reshape((view.size,))
        matrix, rows = x.reshape((x.size, 1)), values.reshape((view.size, 1))
        return x.graph.emit(ops.Scatter("set", True), matrix, positions, rows).reshape(x.shape)
    return update_at(x, index, values.with_shape(view.shape, f"cannot store {values.type}"))


def update_at(x: Tensor, index: indexing.Position, values: Tensor) -> Tensor:
    """`x` with `values` stored where the index map `index`, over their shape, sends them."""
    shape = values.shape
    if values.size == 0 or _is_view(values, x, index):
        return x
    if (back := indexing.invert(index, shape, x.shape)) is not None:
        return values.view(x.shape, back)
    if isinstance(inner := values.op, ops.Update) and _is_view(values.operands[0], x, index):
        return update_at(x, indexing.apply(index, shape, inner.index), values.operands[1])
    return x.graph.emit(ops.Update(shape, index), x, values)


def _is_view(view: Tensor, x: Tensor, index: indexing.Position) -> bool:
    """Whether `view` holds the elements of `x` at `index`."""
    return view.locate(indexing.identity(view.shape)) == x.locate(index)


def check_index(indices: Tensor, extent: Dim) -> Tensor:
    """`indices` as int64 in `range(extent)`. Negatives wrap, and a bad one fails the call."""
    if indices.dtype not in INTEGERS:
        raise ModelError(f"indices must be integers, got {indices.type}")
    # A bad index is replaced by 0 until the kernel ends, so position 0 has to exist.
    message = "cannot index an axis of size 0"
    indices.graph.require_at_most(dims.minimum(indices.size, 1), extent, message)
    if indices.dtype == np.uint64:
        indices = minimum(indices, np.iinfo(INT64).max)
    return elementwise(ops.CheckIndex(extent), indices.astype(INT64))


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`np.take`. One constant index gives a view."""
    axis = shapes.axis(axis, x.rank)
    extent = x.shape[axis]
    if indices.size == 1 and indices.dtype in INTEGERS and (index := indices.scalar) is not None:
        message = f"index {index} is out of range for an axis of size {extent}"
        x.graph.require_at_most(index + 1 if index >= 0 else -index, extent, message)
        picked = x.narrow(axis, shapes.wrap(index, extent), 1).squeeze(axis)
        return picked.unsqueeze(*range(axis, axis + indices.rank))
    return x.graph.emit(ops.Gather(axis), x, check_index(indices, extent))


def _flatten_indices(x: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`x` with the axes that `indices` address merged into one, and the positions along that."""
    count = len(indices)
    offset = check_index(indices[0], x.shape[0])
    for entry, extent in zip(indices[1:], x.shape[1:]):
        offset = offset * extent + check_index(entry, extent)
    return x.reshape((dims.product(x.shape[:count]), *x.shape[count:])), offset


def take_nd(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`x[indices[0], indices[1], ...]`: the indices broadcast, and address the leading axes."""
    return x.graph.emit(ops.Gather(0), *_flatten_indices(x, indices))


def put_nd(x: Tensor, indices: Sequence[Tensor], updates: Tensor, op: ops.Scatter) -> Tensor:
    """`x` with `updates` scattered, in order, to the positions that `take_nd` would read."""
    flat, offset = _flatten_indices(x, indices)
    shape, width = (*offset.shape, *flat.shape[1:]), dims.product(flat.shape[1:])
    updates = updates.with_shape(shape, f"the updates must be {list(shape)}, got {updates.type}")
    matrix, rows = flat.reshape((flat.shape[0], width)), updates.reshape((offset.size, width))
    return x.graph.emit(op, matrix, offset.reshape((offset.size,)), rows).reshape(x.shape)


def indices_along_axis(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """The indices for `take_nd` that pick by `indices` along `axis`, and keep the other axes."""
    axis = shapes.axis(axis, x.rank)
    if indices.rank != x.rank:
        raise ModelError(f"indices {indices.type} must have the rank of {x.type}")
    return [indices if a == axis else positions(indices, a) for a in range(x.rank)]


def take_along_axis(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`np.take_along_axis`, except that `indices` may be smaller than `x` on the other axes."""
    return take_nd(x, indices_along_axis(x, indices, axis))


def reduce(x: Tensor, kind: ops.Kind, axes: Iterable[int], keepdims: bool = False) -> Tensor:
    axes = shapes.axes(axes, x.rank)
    if not axes:
        return x
    result = x.graph.emit(ops.Reduce(kind, axes), x)
    return result.unsqueeze(*axes) if keepdims else result


def mean(x: Tensor, axes: Iterable[int], keepdims: bool = False) -> Tensor:
    axes = shapes.axes(axes, x.rank)
    count = dims.product(x.shape[axis] for axis in axes)
    return (reduce(x.astype(widened(x.dtype)), "sum", axes, keepdims) / count).astype(x.dtype)


def two_pass_moments(x: Tensor, axes: Iterable[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean as it is first summed, its rounding error, and the biased variance, by the corrected
    two-pass algorithm. A norm would blow that error up where `x` is nearly constant."""
    axes = list(axes)
    centred = x - (first := mean(x, axes, keepdims=True))
    error, squares = (mean(terms, axes, keepdims=True) for terms in (centred, centred * centred))
    return first, error, where(squares < np.inf, maximum(squares - error * error, 0), squares)


def arg_extreme(x: Tensor, kind: ops.Kind, axis: int, last: bool = False) -> Tensor:
    """The position of the first (or `last`) "max" or "min" along `axis`. NaN counts as both."""
    position = positions(x, axis)
    message = f"cannot find the {kind} along an empty axis of {x.type}"
    x.graph.require_at_most(1, x.shape[axis], message)
    hit = x.equal(reduce(x, kind, [axis], keepdims=True))
    if x.dtype in FLOATS:
        hit = hit | isnan(x)
    miss = np.iinfo(INT64).min if last else np.iinfo(INT64).max
    return reduce(where(hit, position, miss), "max" if last else "min", [axis])


def scan(x: Tensor, kind: ops.Kind, axis: int) -> Tensor:
    return x.graph.emit(ops.Scan(kind, shapes.axis(axis, x.rank)), x)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`np.matmul`: vectors are promoted, and leading axes broadcast."""
    message = f"cannot multiply {a.type} by {b.type}"
    if not a.rank or not b.rank or a.dtype != b.dtype:
        raise ModelError(message)
    if a.dtype == BOOL:
        return matmul(a.astype(INT64), b.astype(INT64)).astype(BOOL)
    if b.rank == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    k = a.shape[-1] if isinstance(a.shape[-1], int) else b.shape[-2]
    a = a.with_shape((*a.shape[:-1], k), message)
    b = b.with_shape((*b.shape[:-2], k, b.shape[-1]), message)
    batch = shapes.broadcast(a.graph, a.shape[:-2], b.shape[:-2])
    shared = all(size == 1 for size in b.shape[:-2])
    b = b.reshape(b.shape[-2:]) if shared else b.broadcast_to((*batch, *b.shape[-2:]))
    return a.graph.emit(ops.Matmul(), a.broadcast_to((*batch, *a.shape[-2:])), b)


def _slide(op: ops.Sliding, window: Sequence[Dim], x: Tensor, *rest: Tensor) -> Tensor:
    """Apply a channels-last `op` to channels-first `x`, and check that the window fits."""
    result = x.graph.emit(op, x.move_axis(1, -1), *rest)
    for amount in (*op.pad_before, *op.pad_after):
        x.graph.require_at_most(0, amount, "padding cannot be negative")
    for slack in op.slack(x.shape[2:], tuple(window)):
        x.graph.require_at_most(0, slack, f"a window of {list(window)} does not fit in {x.type}")
    return result.move_axis(-1, 1)


def conv(x: Tensor, w: Tensor, op: ops.Conv) -> Tensor:
    """Convolve channels-first `x` with `w`, which is `[filters, channels / groups, *window]`."""
    message = f"cannot convolve {x.type} with {w.type} in {op.groups} group(s)"
    if not x.rank == w.rank > 2:
        raise ModelError(message)
    x = x.with_shape((x.shape[0], w.shape[1] * op.groups, *x.shape[2:]), message)
    return _slide(op, w.shape[2:], x, w.transpose([*range(2, w.rank), 1, 0]))


def pool(x: Tensor, op: ops.Pool) -> Tensor:
    """Pool channels-first `x`."""
    if x.rank < 3:
        raise ModelError(f"pooling needs batch, channel and spatial axes, got {x.type}")
    return _slide(op, op.window, x)
