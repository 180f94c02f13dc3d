"""The ops of dense linear algebra, each with its derivative in closed form.

They work on the last two axes of real or complex floats, and never fail: a singular matrix or a
lack of convergence shows in the result. An op has one result, so a factorisation is an op for each
`part`. The pass `expand-linalg` computes together the parts that a program uses.

`elimination.py`, `householder.py` and `spectral.py` have the algorithms, as loops of the dialect.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np

from tenjit.dialect import control, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import Iterative
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.graph import Tensor
from tenjit.dialect.linalg import elimination, householder, spectral
from tenjit.dialect.linalg.matrices import Matrix, divided, filled, times, transposed
from tenjit.dialect.tj import Flag
from tenjit.dialect.types import (
    BOOL,
    COMPLEXES,
    FLOAT64,
    INEXACT,
    INT64,
    TensorType,
    real_dtype,
    widened,
)

#: Values that are so many rounding errors of the largest apart, or fewer, count as repeated.
_REPEATED_ULP = 8


def _rules(*methods: str | None) -> tuple[Any, ...]:
    """`Op.derivatives` from methods that follow the literature, where a cotangent is the conjugate
    of ours."""

    def rule(method: str, g: Tensor, y: Tensor, *operands: Tensor) -> Tensor:
        return fn.conj(getattr(y.op, method)(fn.conj(g), y, *operands))

    return tuple(method and partial(rule, method) for method in methods)


class MatrixOp(Iterative, abstract=True):
    """An op on matrices that have the same leading axes and the same type."""

    operands: ClassVar[tuple[str, ...]] = ("a",)
    needs_squares: ClassVar[bool] = True

    def infer(self, a: TensorType, *others: TensorType) -> TensorType:
        is_wide = a.dtype in INEXACT and a.dtype == widened(a.dtype)
        self.check(a.rank >= 2 and is_wide, "matrices of at least float32", a)
        self.check(not self.needs_squares or a.shape[-1] == a.shape[-2], "square matrices", a)
        for name, x in zip(self.operands[1:], others):
            expected = TensorType((*a.shape[:-1], *x.shape[-1:]), a.dtype)
            if name == "cutoff":
                expected = TensorType((*a.shape[:-2], 1, 1), real_dtype(a.dtype))
            self.check(x == expected, f"{expected} for {name}", x)
        matrix = self.matrix(*(TensorType(x.shape[-2:], x.dtype) for x in (a, *others)))
        return TensorType((*a.shape[:-2], *matrix.shape), matrix.dtype)

    def matrix(self, *operands: TensorType) -> TensorType:
        """The type of one result, given those of one matrix of each operand."""
        return operands[-1]

    def __call__(self, *operands: Tensor) -> Tensor:
        return operands[0].graph.emit(self, *operands)


class Algorithm(MatrixOp, abstract=True):
    """An op that expands to loops. Every other `MatrixOp` expands to these ops."""

    @classmethod
    def trace(cls, wanted: Collection[Self], *operands: Tensor) -> dict[Any, Tensor]:
        """The result of each op that is `wanted`, in the notation of `matrices.py`."""
        raise NotImplementedError

    def definition(self, *operands: Tensor) -> Tensor:
        return together([self], *operands)[0]


def together(wanted: Sequence[Algorithm], *operands: Tensor) -> list[Tensor]:
    """Expand ops of one class on the same operands, with a lane for each matrix."""
    lanes = dims.product(operands[0].shape[:-2])
    matrices = (x.reshape((lanes, *x.shape[-2:])).move_axis(0, 2) for x in operands)
    results = wanted[0].trace(wanted, *matrices)
    shapes = (op.infer(*(x.type for x in operands)).shape for op in wanted)
    return [
        respelt(results[op], (*shape[-2:], lanes)).move_axis(2, 0).reshape(shape)
        for op, shape in zip(wanted, shapes)
    ]


def respelt(x: Tensor, shape: Shape) -> Tensor:
    """`x`, with other formulas for sizes that are known to be equal."""
    return x.view(shape, indexing.identity(shape))


def adjoint(x: Tensor) -> Tensor:
    return fn.conj(x.move_axis(-1, -2))


def diagonal(x: Tensor) -> Tensor:
    """The diagonal of square matrices, along a last axis."""
    position = indexing.identity(x.shape[:-1])
    return x.view(x.shape[:-1], (*position, position[-1]))


def _by_triangle(below: Tensor, on: Any, above: Any) -> Tensor:
    i, j = fn.positions(below, -2), fn.positions(below, -1)
    return fn.where(i.equal(j), on, fn.where(i > j, below, above))


def identity_like(x: Tensor) -> Tensor:
    return _by_triangle(x.like(0).broadcast_to(x.shape), 1, 0)


def _chain(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return fn.matmul(fn.matmul(first, second), third)


def _of_lower_triangle(g: Tensor) -> Tensor:
    """The cotangent of the lower triangle that stands for a Hermitian matrix with cotangent `g`."""
    return _by_triangle(g + adjoint(g), fn.real(g).astype(g.dtype), 0)


# Linear systems


class TriangularSolve(Algorithm):
    """`x` with `a @ x == b`. It reads only the `lower` or else the upper triangle of `a`, and takes
    a `unit` diagonal to be 1."""

    lower: bool
    unit: Flag = False
    operands = ("a", "b")
    derivatives = _rules("by_a", "by_b")

    @classmethod
    def trace(cls, wanted: Collection[Self], *operands: Tensor) -> dict[Any, Tensor]:
        a, b = operands
        return {op: elimination.solve_triangular(a, b, op.lower, op.unit) for op in wanted}

    def by_b(self, g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return replace(self, lower=not self.lower)(adjoint(a), g)

    def by_a(self, g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        i, j = fn.positions(a, -2), fn.positions(a, -1)
        is_read = (i - j if self.lower else j - i) >= int(self.unit)
        return fn.where(is_read, -fn.matmul(self.by_b(g, x, a, b), adjoint(x)), 0)


class Cholesky(Algorithm):
    """The lower triangular `L` with `L @ L^H == a`, of which it reads the lower triangle. If there
    is none, the diagonal stops being positive at the step that fails."""

    derivatives = _rules("by_a")

    @classmethod
    def trace(cls, wanted: Collection[Self], *operands: Tensor) -> dict[Any, Tensor]:
        return {cls(): elimination.cholesky(*operands)}

    def by_a(self, g: Tensor, factor: Tensor, a: Tensor) -> Tensor:
        upper, solve = adjoint(factor), TriangularSolve(lower=False)
        inner = fn.matmul(upper, _by_triangle(g, g, 0))
        return _of_lower_triangle(
            solve(upper, adjoint(solve(upper, _by_triangle(inner, inner * 0.5, 0))))
        )


class Lu(Algorithm):
    """Gaussian elimination with partial pivoting. The "factors" are U, and L without its unit
    diagonal. The column "order" has the rows of `a` that make up `L @ U`."""

    part: Literal["factors", "order"]

    def matrix(self, *operands: TensorType) -> TensorType:
        (a,) = operands
        return a if self.part == "factors" else TensorType((a.shape[0], 1), INT64)

    @classmethod
    def trace(cls, wanted: Collection[Self], *operands: Tensor) -> dict[Any, Tensor]:
        return dict(zip((cls("factors"), cls("order")), elimination.lu(*operands)))


class Solve(MatrixOp):
    """`x` with `a @ x == b`, or with `a^H` in place of `a` if it is `adjoint`."""

    adjoint: Flag = False
    operands = ("a", "b")
    derivatives = _rules("by_a", "by_b")

    def definition(self, a: Tensor, b: Tensor) -> Tensor:
        factors, order = Lu("factors")(a), Lu("order")(a)
        if not self.adjoint:
            halfway = TriangularSolve(lower=True, unit=True)(factors, _rows(b, order))
            return TriangularSolve(lower=False)(factors, halfway)
        halfway = TriangularSolve(lower=True)(adjoint(factors), b)
        is_source = adjoint(order).equal(fn.positions(a, -2))
        back = fn.reduce(fn.where(is_source, fn.positions(a, -1), 0), "max", [-1], keepdims=True)
        return _rows(TriangularSolve(lower=False, unit=True)(adjoint(factors), halfway), back)

    def by_b(self, g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return Solve(not self.adjoint)(a, g)

    def by_a(self, g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        left, right = (x, self.by_b(g, x, a, b))[:: 1 if self.adjoint else -1]
        return -fn.matmul(left, adjoint(right))


def _rows(x: Tensor, order: Tensor) -> Tensor:
    """The rows of each matrix that a column names."""
    *batch, height, width = x.shape
    starts = fn.iota(x.graph, dims.product(batch)).reshape((*batch, 1)) * height
    rows = x.reshape((dims.product(x.shape[:-1]), width))
    return x.graph.emit(ops.Gather(0), rows, order.squeeze(-1) + starts)


class Determinant(MatrixOp):
    """The determinant's "value", its "sign", or the "log" of its magnitude."""

    part: Literal["value", "sign", "log"]
    derivatives = _rules("by_a")

    def matrix(self, *operands: TensorType) -> TensorType:
        dtype = operands[0].dtype
        return TensorType((), real_dtype(dtype) if self.part == "log" else dtype)

    def definition(self, a: Tensor) -> Tensor:
        pivots = diagonal(Lu("factors")(a))
        if self.part == "log":
            return fn.reduce(fn.log(abs(pivots)), "sum", [-1])
        order = Lu("order")(a)
        is_inverted = (order > adjoint(order)) & (fn.positions(a, -2) < fn.positions(a, -1))
        is_odd = (fn.reduce(is_inverted.astype(INT64), "sum", [-2, -1]) & 1).equal(1)
        value = _product(pivots) if self.part == "value" else _sign_of_product(pivots)
        return fn.where(is_odd, 0 - value, value)

    def by_a(self, g: Tensor, y: Tensor, a: Tensor) -> Tensor:
        if self.part == "value":
            return g.unsqueeze(-2, -1) * _conjugate_cofactors(a, y)
        g = g.astype(a.dtype) if self.part == "log" else g * fn.conj(y)
        if self.part == "sign":  # It can only turn.
            if a.dtype not in COMPLEXES:
                return a.like(0).broadcast_to(a.shape)
            g = g - fn.real(g).astype(a.dtype)
        return g.unsqueeze(-2, -1) * Solve(adjoint=True)(a, identity_like(a))


def _sign_of_product(x: Tensor) -> Tensor:
    return fn.reduce(fn.sign(x), "prod", [-1])


def _product(x: Tensor) -> Tensor:
    """Along the last axis. It goes by logarithms where a partial product could leave the range."""
    sizes, plain = fn.where(x.equal(0), 1, abs(x)), fn.reduce(x, "prod", [-1])
    limit = -float(np.log(np.finfo(sizes.dtype).tiny))

    def with_logarithms() -> list[Tensor]:
        logs, sign = fn.log(sizes.astype(FLOAT64)), _sign_of_product(x)
        size = fn.exp(fn.reduce(logs, "sum", [-1])).astype(sizes.dtype)
        is_risky = fn.reduce(abs(logs), "sum", [-1]) > limit
        value = fn.each_part(lambda part: fn.where(part.equal(0), 0, part * size), sign)
        return [fn.where(is_risky, value, plain)]

    # Logarithms are slow, and factors from `1 / safe` to `safe` need none.
    safe = fn.exp(limit / sizes.like(x.shape[-1]))
    is_extreme = fn.reduce((sizes > safe) | (sizes < 1 / safe), "max", [-1])
    any_extreme = fn.reduce(is_extreme, "max", range(plain.rank))
    return control.branch(any_extreme, with_logarithms, lambda: [plain])[0]


def _conjugate_cofactors(a: Tensor, determinant: Tensor) -> Tensor:
    """From the inverse, or from the SVD where the `determinant` is 0 or out of range."""
    determinant = determinant.unsqueeze(-2, -1)
    regular = fn.conj(determinant) * Solve(adjoint=True)(a, identity_like(a))
    size = abs(determinant)
    is_singular = (size < float(np.finfo(size.dtype).tiny)) | size.equal(np.inf)

    def with_singular() -> list[Tensor]:
        u, s, v = svd_parts(a)
        is_own = fn.positions(a, -2).equal(fn.positions(a, -1))
        others = _product(fn.where(is_own, 1, s)).unsqueeze(-2)
        phase = Determinant("sign")(fn.matmul(v, adjoint(u))).unsqueeze(-2, -1)
        return [fn.where(is_singular, phase * fn.matmul(times(u, others), adjoint(v)), regular)]

    any_singular = fn.reduce(is_singular, "max", range(a.rank))
    return control.branch(any_singular, with_singular, lambda: [regular])[0]


# Orthogonal factorisations


def _of_complement(g: Tensor, a: Tensor) -> Tensor:
    """Any basis of the complement would do, so a function of the one that came out has no slope."""
    message = "the extra columns of a complete QR or SVD have no derivative: use the reduced form"
    control.check(fn.reduce(g.equal(0), "min", range(g.rank)), message)
    return a.like(0).broadcast_to(a.shape)


class Qr(Algorithm):
    """`a == q @ r`, for at least as many rows as columns, with LAPACK's signs. The "complement" has
    the columns that make "q" square."""

    part: Literal["q", "r", "complement"]
    needs_squares = False
    derivatives = _rules("by_a")

    def matrix(self, *operands: TensorType) -> TensorType:
        (m, n), dtype = operands[0].shape, operands[0].dtype
        self.check(not dims.is_nonnegative(n - m - 1), "no more columns than rows", *operands)
        return TensorType({"q": (m, n), "r": (n, n), "complement": (m, m - n)}[self.part], dtype)

    @classmethod
    def trace(cls, wanted: Collection[Self], *operands: Tensor) -> dict[Any, Tensor]:
        (a,), q, rest = operands, cls("q"), cls("complement")
        m, n, _ = a.shape
        basis, r = householder.qr(a, m if rest in wanted else n if q in wanted else 0)
        spans = {op: span for op, span in [(q, (0, n)), (rest, (n, m - n))] if op in wanted}
        return {cls("r"): r, **{op: basis.narrow(1, *span) for op, span in spans.items()}}

    def by_a(self, g: Tensor, y: Tensor, a: Tensor) -> Tensor:
        if self.part == "complement":
            return _of_complement(g, a)
        q, r = Qr("q")(a), Qr("r")(a)
        if self.part == "r":
            inner = fn.matmul(r, adjoint(_by_triangle(g.like(0).broadcast_to(g.shape), g, g)))
        else:
            inner = -fn.matmul(adjoint(g), q)
        outer = fn.matmul(q, _by_triangle(inner, fn.real(inner).astype(a.dtype), adjoint(inner)))
        outer = outer + g if self.part == "q" else outer
        return adjoint(TriangularSolve(lower=False)(r, adjoint(outer)))


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, and 0 on the diagonal. A gap that is only a rounding
    error gives NaN, unless nothing depends on it."""
    gaps, epsilon = values - adjoint(values), float(np.finfo(values.dtype).eps)
    noise = fn.reduce(abs(values), "max", [-1], keepdims=True) * (_REPEATED_ULP * epsilon)
    is_diagonal = fn.positions(x, -2).equal(fn.positions(x, -1))
    gaps = fn.where((abs(gaps) <= noise) & ~x.equal(0), np.nan, gaps)
    return fn.where(is_diagonal, 0, divided(x, fn.where(is_diagonal, 1, gaps)))


class Eigh(Algorithm):
    """The row of eigenvalues of a Hermitian matrix in ascending order, or its eigenvectors as
    columns. It reads the lower triangle. The derivative takes no account of the vectors' phases."""

    part: Literal["values", "vectors"]
    derivatives = _rules("by_a")

    def matrix(self, *operands: TensorType) -> TensorType:
        (a,) = operands
        return a if self.part == "vectors" else TensorType((1, a.shape[0]), real_dtype(a.dtype))

    @classmethod
    def trace(cls, wanted: Collection[Self], *operands: Tensor) -> dict[Any, Tensor]:
        parts = cls("values"), cls("vectors")
        return dict(zip(parts, spectral.eigh(operands[0], parts[1] in wanted)))

    def by_a(self, g: Tensor, y: Tensor, a: Tensor) -> Tensor:
        v = Eigh("vectors")(a)
        if self.part == "values":
            return _of_lower_triangle(fn.matmul(times(v, g), adjoint(v)))
        inner = _over_gaps(fn.matmul(adjoint(v), g), Eigh("values")(a))
        return _of_lower_triangle(_chain(v, inner, adjoint(v)))


class Svd(Algorithm):
    """`a == (u * s) @ v^H`, where "s" is a row in descending order. The complements have the
    columns that make "u" and "v" square. The derivative ignores a phase that both share."""

    part: Literal["s", "u", "v", "u_complement", "v_complement"]
    needs_squares = False
    derivatives = _rules("by_a")

    def matrix(self, *operands: TensorType) -> TensorType:
        (a,) = operands
        rows, rank = a.shape[self.part.startswith("v")], dims.minimum(*a.shape)
        if self.part == "s":
            return TensorType((1, rank), real_dtype(a.dtype))
        return TensorType((rows, rank if self.part in ("u", "v") else rows - rank), a.dtype)

    @classmethod
    def trace(cls, wanted: Collection[Self], *operands: Tensor) -> dict[Any, Tensor]:
        (a,), parts = operands, {op.part for op in wanted}
        m, n, lanes = a.shape
        long, short = dims.maximum(m, n), dims.minimum(m, n)
        is_wide = fn.sizes(a.graph, [dims.is_negative(m - n)]).astype(BOOL)

        def either(rows: Dim, columns: Dim, *sides: Callable[[], Tensor]) -> Tensor:
            """The first of `sides` if `a` is wide, and is factorised as its adjoint."""
            shaped = (lambda x=x: [respelt(x(), (rows, columns, lanes))] for x in sides)
            return control.branch(is_wide, *shaped)[0]

        tall = either(long, short, lambda: fn.conj(transposed(a)), lambda: a)
        columns = 0 if parts == {"s"} else short if parts <= {"s", "u", "v"} else long
        s, *vectors = spectral.svd(tall, columns)
        u, v = map(Matrix, vectors or [filled(a, long, 0), filled(a, short, 0)])
        results = {cls("s"): s}
        for op in set(wanted) - set(results):
            rows, count = op.matrix(TensorType((m, n), a.dtype)).shape
            start = 0 if op.part in ("u", "v") else short
            sides = (partial(x.__getitem__, np.s_[:rows, start : start + count]) for x in (v, u))
            results[op] = either(rows, count, *list(sides)[:: 1 if op.part[0] == "u" else -1])
        return results

    def by_a(self, g: Tensor, y: Tensor, a: Tensor) -> Tensor:
        u, s, v = svd_parts(a)
        if self.part == "s":
            return fn.matmul(times(u, g), adjoint(v))
        if self.part == "u":
            return self._by_left_vectors(g, u, s, v)
        if self.part == "v":
            return adjoint(self._by_left_vectors(g, v, s, u))
        return _of_complement(g, a)

    @staticmethod
    def _by_left_vectors(g: Tensor, u: Tensor, s: Tensor, v: Tensor) -> Tensor:
        inside = fn.matmul(adjoint(u), g)
        skew = inside - adjoint(inside)
        inner = times(_over_gaps(skew, s), s / (s + adjoint(s)))
        turn = divided(skew, s * 4) if g.dtype in COMPLEXES else 0
        left = fn.matmul(u, _by_triangle(inner, turn, inner))
        return fn.matmul(left + _outside(divided(g - fn.matmul(u, inside), s)), adjoint(v))


def svd_parts(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return Svd("u")(a), Svd("s")(a), Svd("v")(a)


def _outside(x: Tensor) -> Tensor:
    """`x` lies outside the span of as many vectors as it has columns, so it is 0 if square."""
    is_tall = fn.sizes(x.graph, [x.shape[-2] - x.shape[-1]]).squeeze(0) > 0
    return fn.where(is_tall, x, 0)


class PseudoInverse(MatrixOp):
    """Moore and Penrose's inverse. Singular values up to `cutoff` count as zero."""

    operands: ClassVar[tuple[str, ...]] = ("a", "cutoff")
    needs_squares = False
    derivatives = _rules("by_a", None)

    def matrix(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].shape[::-1], operands[0].dtype)

    def definition(self, a: Tensor, cutoff: Tensor) -> Tensor:
        u, s, v = svd_parts(a)
        return fn.matmul(times(v, _reciprocals(s, cutoff)), adjoint(u))

    def by_a(self, g: Tensor, y: Tensor, a: Tensor, cutoff: Tensor) -> Tensor:
        return _through_reciprocals(adjoint(g), a, cutoff)


class LeastSquares(MatrixOp):
    """`pseudo_inverse(a, cutoff) @ b`, in the order that leaves the smallest residual."""

    operands = ("a", "b", "cutoff")
    needs_squares = False
    derivatives = _rules("by_a", "by_b", None)

    def matrix(self, *operands: TensorType) -> TensorType:
        a, b, _ = operands
        return TensorType((a.shape[1], b.shape[1]), a.dtype)

    def definition(self, a: Tensor, b: Tensor, cutoff: Tensor) -> Tensor:
        u, s, v = svd_parts(a)
        return fn.matmul(times(v, _reciprocals(s, cutoff)), fn.matmul(adjoint(u), b))

    def by_a(self, g: Tensor, x: Tensor, a: Tensor, b: Tensor, cutoff: Tensor) -> Tensor:
        return _through_reciprocals(fn.matmul(b, adjoint(g)), a, cutoff)

    def by_b(self, g: Tensor, x: Tensor, a: Tensor, b: Tensor, cutoff: Tensor) -> Tensor:
        return fn.matmul(adjoint(PseudoInverse()(a, cutoff)), g)


def _reciprocals(s: Tensor, cutoff: Tensor) -> Tensor:
    return fn.where(s <= cutoff, 0, 1 / s)


def _through_reciprocals(g: Tensor, a: Tensor, cutoff: Tensor) -> Tensor:
    """The cotangent of `a`, given that of `(u / s) @ v^H`. The divided differences of the
    reciprocals have a form that also holds where singular values are repeated."""
    u, s, v = svd_parts(a)
    f, is_dropped = _reciprocals(s, cutoff), s <= cutoff
    is_mixed, both = is_dropped ^ adjoint(is_dropped), f * adjoint(f)
    stretch = fn.where(is_mixed, (f - adjoint(f)) / (s - adjoint(s)), -both)
    turn = fn.where(is_mixed, (f + adjoint(f)) / (s + adjoint(s)), both)
    of_u, of_v = fn.matmul(g, v), fn.matmul(adjoint(g), u)
    inside = fn.matmul(adjoint(u), of_u)
    inner = times(inside, (stretch + turn) * 0.5) + times(adjoint(inside), (stretch - turn) * 0.5)
    left = fn.matmul(u, inner) + _outside(times(of_u - fn.matmul(u, inside), f * f))
    right = _outside(times(of_v - fn.matmul(v, adjoint(inside)), f * f))
    return fn.matmul(left, adjoint(v)) + fn.matmul(u, adjoint(right))
