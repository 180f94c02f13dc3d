"""Linear algebra over the last two axes. Each function is one loop over the columns."""

from tenjit.dialect import Tensor, control, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import widened
from tenjit.frontends.shared.checks import ensure, expect
from tenjit.frontends.shared.rearranging import diagonal, diagonal_numbers


def _squares(x: Tensor) -> Tensor:
    expect(x.rank >= 2, f"matrices, got {x.type}")
    message = f"expected square matrices, got {x.type}"
    return x.with_shape([*x.shape[:-1], x.shape[-2]], message).astype(widened(x.dtype))


def _eliminate(x: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss and Jordan's, with the largest pivot of each column, until the left square is 1.

    The pivots lie along a new first axis, negated where rows were swapped.
    """
    *batch, size, width = x.shape
    if size == 0:
        return x, fn.full(x.graph, [0, *batch], 1, x.dtype)
    rows = fn.positions(x, -2)

    def turn(k: Dim, carries: list[Tensor]) -> control.Turn:
        (a,) = carries
        candidates = fn.where(rows >= k, abs(a.narrow(-1, k, 1)), -1)
        best = fn.arg_extreme(candidates, "max", -2).unsqueeze(-1)
        row = fn.take_along_axis(a, best.broadcast_to([*batch, 1, width]), -2)
        pivot, swapped = row.narrow(-1, k, 1), fn.where(rows.equal(best), a.narrow(-2, k, 1), a)
        factors = fn.where(pivot.equal(0), 0, swapped.narrow(-1, k, 1) / pivot)
        signed = fn.where(best.equal(k), pivot, -pivot).squeeze(-2, -1)
        following = fn.where(rows.equal(k), row / pivot, swapped - factors * row)
        return control.Turn([following], [signed])

    (reduced,), (pivots,) = control.loop(turn, [x], size)
    return reduced, pivots


def determinant(x: Tensor) -> Tensor:
    return fn.reduce(_eliminate(_squares(x))[1], "prod", [0]).astype(x.dtype)


def log_determinant(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sign, and the logarithm of the magnitude."""
    _, pivots = _eliminate(_squares(x))
    parts = fn.reduce(fn.sign(pivots), "prod", [0]), fn.reduce(fn.log(abs(pivots)), "sum", [0])
    return parts[0].astype(x.dtype), parts[1].astype(x.dtype)


def solve(x: Tensor, right: Tensor) -> Tensor:
    """`y` with `x @ y == right`. Leading axes broadcast, and a singular matrix fails the call."""
    a, message = _squares(x), f"cannot solve {x.type} for {right.type}"
    expect(right.rank >= 2, f"matrices, got {right.type}")
    batch, size = shapes.broadcast(x.graph, a.shape[:-2], right.shape[:-2]), a.shape[-1]
    b = right.with_shape([*right.shape[:-2], size, right.shape[-1]], message).astype(a.dtype)
    sides = [side.broadcast_to([*batch, *side.shape[-2:]]) for side in (a, b)]
    reduced, pivots = _eliminate(fn.concat(sides, -1))
    ensure(~pivots.equal(0), "a matrix is singular")
    return reduced.narrow(-1, size, b.shape[-1]).astype(x.dtype)


def inverse(x: Tensor) -> Tensor:
    identity = diagonal_numbers(_squares(x)).equal(0)
    return solve(x, identity)


def cholesky(x: Tensor, upper: bool = False) -> Tensor:
    """It reads only that triangle of `x`. One that is not positive definite fails the call."""
    if upper:
        return cholesky(x.move_axis(-1, -2)).move_axis(-1, -2)
    start = _squares(x)
    if start.shape[-1] == 0:
        return x
    rows = fn.positions(start, -2)

    def turn(k: Dim, carries: list[Tensor]) -> control.Turn:
        (a,) = carries
        column = a.narrow(-1, k, 1)
        column = fn.where(rows >= k, column / fn.sqrt(column.narrow(-2, k, 1)), 0)
        return control.Turn([a - column * column.move_axis(-1, -2)], [column.squeeze(-1)])

    _, (columns,) = control.loop(turn, [start], start.shape[-1])
    factor = columns.move_axis(0, -1)
    ensure(diagonal(factor, 0) > 0, "a matrix is not positive definite")
    return factor.astype(x.dtype)
