"""Linear algebra over the last two axes. Each function is one loop over the columns."""

from tenjit.dialect import Tensor, control, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions.checks import ensure, expect
from tenjit.frontends.decompositions.rearranging import diagonal, diagonal_numbers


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
    y, is_regular = try_solve(x, right)
    ensure(is_regular, "a matrix is singular")
    return y


def try_solve(x: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """With whether each pivot is not 0, along a last axis."""
    a, message = _squares(x), f"cannot solve {x.type} for {right.type}"
    expect(right.rank >= 2, f"matrices, got {right.type}")
    batch, size = shapes.broadcast(x.graph, a.shape[:-2], right.shape[:-2]), a.shape[-1]
    b = right.with_shape([*right.shape[:-2], size, right.shape[-1]], message).astype(a.dtype)
    sides = [side.broadcast_to([*batch, *side.shape[-2:]]) for side in (a, b)]
    reduced, pivots = _eliminate(fn.concat(sides, -1))
    return reduced.narrow(-1, size, b.shape[-1]).astype(x.dtype), ~pivots.move_axis(0, -1).equal(0)


def solve_lower(x: Tensor, right: Tensor, unit: bool = False) -> Tensor:
    """Forward substitution. It reads the lower triangle, and with `unit` not even the diagonal."""
    a = _squares(x)
    batch = shapes.broadcast(x.graph, a.shape[:-2], right.shape[:-2])
    b = right.astype(a.dtype).broadcast_to([*batch, a.shape[-1], right.shape[-1]])
    rows = fn.positions(b, -2)

    def turn(k: Dim, carries: list[Tensor]) -> control.Turn:
        (y,), column = carries, a.narrow(-1, k, 1)
        row = y.narrow(-2, k, 1) if unit else y.narrow(-2, k, 1) / column.narrow(-2, k, 1)
        return control.Turn([fn.where(rows > k, y - column * row, fn.where(rows < k, y, row))])

    return right if b.size == 0 else control.loop(turn, [b], a.shape[-1])[0][0].astype(x.dtype)


def inverse(x: Tensor) -> Tensor:
    identity = diagonal_numbers(_squares(x)).equal(0)
    return solve(x, identity)


def cholesky(x: Tensor, upper: bool = False) -> Tensor:
    """It reads only that triangle of `x`. One that is not positive definite fails the call."""
    factor = try_cholesky(x, upper)
    ensure(diagonal(factor, 0) > 0, "a matrix is not positive definite")
    return factor


def try_cholesky(x: Tensor, upper: bool) -> Tensor:
    """The diagonal is positive as far as `x` is positive definite."""
    if upper:
        return try_cholesky(x.move_axis(-1, -2), False).move_axis(-1, -2)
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
    return columns.move_axis(0, -1).astype(x.dtype)
