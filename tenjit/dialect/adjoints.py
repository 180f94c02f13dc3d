"""The derivatives of the primitives that move or combine elements, as `Op.derivatives` has them.

They are written with `functions` and `control`, which the op classes lie below.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tenjit.dialect import control, dims, fourier, ops, sliding
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Tensor
from tenjit.dialect.types import INT64
from tenjit.dialect.view_adjoint import Sparse, add_rows, view_adjoint


def _flip(x: Tensor, axis: int) -> Tensor:
    return x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)


def _gather(g: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> Sparse:
    axis, picked = y.op.axis, range(y.op.axis, y.op.axis + indices.rank)
    terms = g.transpose([*picked, *(n for n in range(g.rank) if n not in picked)])
    return lambda total: add_rows(total, [axis], indices, terms)


def _overwritten(g: Tensor, y: Tensor, x: Tensor, values: Tensor) -> Tensor:
    return fn.update_at(g, y.op.index, fn.full(g.graph, values.shape, 0, g.dtype))


def _written(g: Tensor, y: Tensor, x: Tensor, values: Tensor) -> Tensor:
    """A copy, so that `g` is not read later, and can be overwritten in place."""
    return g.graph.emit(ops.Copy(), g.view(values.shape, y.op.index))


# Reductions and scans


def _reduce(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    axes, kind = y.op.axes, y.op.kind
    g, y = g.unsqueeze(*axes), y.unsqueeze(*axes)
    if kind == "sum":
        return g.broadcast_to(x.shape)
    if kind == "prod":
        order = [*(n for n in range(x.rank) if n not in axes), *axes]
        moved = x.transpose(order)
        rows = moved.reshape((*moved.shape[: -len(axes)], dims.product(moved.shape[-len(axes) :])))
        others = _products_before(rows, -1) * _flip(_products_before(_flip(rows, -1), -1), -1)
        return g * others.reshape(moved.shape).transpose([order.index(n) for n in range(x.rank)])
    is_extreme = x.equal(y)  # Ties share the gradient equally.
    return is_extreme.astype(g.dtype) * (g / _count(is_extreme, axes).astype(g.dtype))


def _count(mask: Tensor, axes: Sequence[int]) -> Tensor:
    return fn.reduce(mask.astype(INT64), "sum", axes, keepdims=True)


def _products_before(x: Tensor, axis: int) -> Tensor:
    """Each element's exclusive running product. Unlike a quotient, it is right beside zeros."""
    before = [int(n == axis % x.rank) for n in range(x.rank)]
    return fn.pad(fn.scan(x, "prod", axis), before, [0] * x.rank, 1).narrow(axis, 0, x.shape[axis])


def _scan(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    axis, length = y.op.axis, x.shape[y.op.axis]
    if y.op.kind == "sum":
        return _flip(fn.scan(_flip(g, axis), "sum", axis), axis)

    def step(number: Dim, carries: list[Tensor]) -> control.Iteration:
        """`sums[i] = g[i] + x[i + 1] * sums[i + 1]`, from the end."""
        (sums,), at = carries, length - 2 - number
        later = x.narrow(axis, at + 1, 1) * sums.narrow(axis, at + 1, 1)
        here = partial(Tensor.narrow, axis=axis, start=at, length=1)
        return control.Iteration([fn.update(sums, here, here(sums) + later)])

    return _products_before(x, axis) * control.loop(step, [g], length - 1)[0][0]


def _running_extreme(y: Tensor, x: Tensor) -> Tensor:
    """A scan by `max` or `min`, as a gather. Of equal elements it takes the latest."""
    axis = y.op.axis
    latest = fn.scan(fn.where(x.equal(y) | fn.isnan(x), fn.positions(x, axis), 0), "max", axis)
    return fn.take_along_axis(x, latest, axis)


# Scatters


def _scatter(
    of_updates: bool, g: Tensor, y: Tensor, x: Tensor, rows: Tensor, new: Tensor
) -> Tensor:
    graph, op = g.graph, y.op

    def at_rows(matrix: Tensor) -> Tensor:
        return graph.emit(ops.Gather(0), matrix, rows)

    if op.kind == "sum":
        return at_rows(g) if of_updates else g
    if op.kind != "set":  # Ties share the gradient equally.
        was, is_now = x.equal(y).astype(g.dtype), new.equal(at_rows(y)).astype(g.dtype)
        share = g / graph.emit(ops.Scatter("sum"), was, rows, is_now)
        return is_now * at_rows(share) if of_updates else was * share
    if not of_updates:
        return graph.emit(op, g, rows, fn.full(graph, new.shape, 0, g.dtype))
    if op.distinct:
        return at_rows(g)
    numbers = fn.positions(new, 0)  # Of the updates of one row, only the last one counts.
    last = graph.emit(op, fn.full(graph, (x.shape[0], 1), 0, INT64), rows, numbers)
    return fn.where(at_rows(last).equal(numbers), at_rows(g), 0)


def _scatter_in_a_loop(_: Tensor, x: Tensor, rows: Tensor, factors: Tensor) -> Tensor:
    def step(number: Dim, carries: list[Tensor]) -> control.Iteration:
        (matrix,), row = carries, rows.narrow(0, number, 1)
        product = x.graph.emit(ops.Gather(0), matrix, row) * factors.narrow(0, number, 1)
        return control.Iteration([x.graph.emit(ops.Scatter("set", True), matrix, row, product)])

    return control.loop(step, [x], rows.size)[0][0]


# Products and windows


def _right_factor(g: Tensor, _: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """If `b` has no batch axes, those of `a` join the depth."""
    if b.rank < a.rank:
        a, g = (x.reshape([dims.product(x.shape[:-1]), x.shape[-1]]) for x in (a, g))
    return fn.matmul(a.move_axis(-1, -2), g)


def _window_axes(op: ops.Sliding, x: Tensor, window: dims.Shape) -> list[sliding.WindowAxis]:
    sizes = x.shape[1:], map(dims.estimate, window)
    return list(
        map(sliding.WindowAxis, *sizes, op.strides, op.dilations, op.pad_before, op.pad_after)
    )


def _conv(of_filters: bool, g: Tensor, y: Tensor, x: Tensor, w: Tensor) -> Tensor:
    axes, g, window = _window_axes(y.op, x, w.shape[:-2]), g.move_axis(-1, 1), range(w.rank - 2)
    if of_filters:
        found = sliding.filter_gradient(g, x.move_axis(-1, 1), axes, y.op.groups)
        return found.transpose([*(n + 2 for n in window), 1, 0])
    return sliding.input_gradient(g, w.transpose([-1, -2, *window]), axes, y.op.groups).move_axis(
        1, -1
    )


def _pool(g: Tensor, y: Tensor, x: Tensor) -> Tensor:
    op, axes = y.op, _window_axes(y.op, x, y.op.window)
    g, y, x = (each.move_axis(-1, 1) for each in (g, y, x))
    if op.kind == "sum":
        return sliding.sum_covers(sliding.covering(g, axes), axes).move_axis(1, -1)
    window = range(x.rank, x.rank + len(axes))  # Ties share the gradient equally.
    ties = _count(sliding.unfold(x, axes, op.neutral(x.dtype)).equal(y.unsqueeze(*window)), window)
    shares = sliding.covering(g / ties.squeeze(*window).astype(g.dtype), axes)
    is_extreme = sliding.covering(y, axes).equal(x.unsqueeze(*window))
    return sliding.sum_covers(is_extreme.astype(g.dtype) * shares, axes).move_axis(1, -1)


def _pool_as_product(y: Tensor, x: Tensor) -> Tensor:
    windows = sliding.unfold(x.move_axis(-1, 1), _window_axes(y.op, x, y.op.window), 1)
    return fn.reduce(windows, "prod", range(x.rank, windows.rank)).move_axis(1, -1)


def _fft(of_imag: bool, g: Tensor, y: Tensor, real: Tensor, _: Tensor) -> Tensor:
    """The conjugate transpose. The frequencies of a real signal that have a mirror count twice."""
    op, kind = y.op, y.op.kind
    frequency = fn.positions(real if kind == "irfft" else g, op.axis)
    copies = fn.where(frequency.equal(0) | (frequency * 2).equal(op.length), 1, g.like(2))
    signal = g if kind == "irfft" else fn.from_pairs(g / copies if kind == "rfft" else g)
    opposite: Any = kind[1:] if kind.startswith("i") else f"i{kind}"
    z = fourier.transform(signal, opposite, op.axis, op.length, op.power)
    part = fn.imag(z) if of_imag else fn.real(z)
    return part * copies if kind == "irfft" else part


DERIVATIVES: dict[type[ops.Op], Sequence[Callable[..., Tensor | Sparse] | None]] = {
    ops.View: [lambda g, y, x: view_adjoint(g, y.op.index, x.shape)],
    ops.Update: [_overwritten, _written],
    ops.Concat: [
        lambda g, y, a, b: g.narrow(y.op.axis, 0, a.shape[y.op.axis]),
        lambda g, y, a, b: g.narrow(y.op.axis, a.shape[y.op.axis], b.shape[y.op.axis]),
    ],
    ops.Gather: [_gather, None],
    ops.Scatter: [partial(_scatter, False), None, partial(_scatter, True)],
    ops.Reduce: [_reduce],
    ops.Scan: [_scan],
    ops.Matmul: [lambda g, y, a, b: fn.matmul(g, b.move_axis(-1, -2)), _right_factor],
    ops.Conv: [partial(_conv, False), partial(_conv, True)],
    ops.Pool: [_pool],
    ops.Fft: [partial(_fft, False), partial(_fft, True)],
}


def expansion(op: ops.Op) -> Callable[..., Tensor] | None:
    """For a primitive that is differentiated through simpler ops: how to trace it again in those,
    from its result and its operands."""
    match op:
        case ops.Pool(kind="prod"):
            return _pool_as_product
        case ops.Scan(kind="max" | "min"):
            return _running_extreme
        case ops.Scatter(kind="prod"):
            return _scatter_in_a_loop
    return None
