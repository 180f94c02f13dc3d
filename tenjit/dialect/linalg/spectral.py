"""Eigenvalues of Hermitian matrices and singular values, by the implicit QR algorithm.

Reflections first reduce the matrix to a real *band*: a diagonal `d`, and the elements `e` next to
it. The band is the column `0, d[0], e[0], d[1], ..., d[n - 1], 0`. Each *sweep* then chases a bulge
down the last block in which no `e` is zero, by plane rotations, until all of them have vanished.

Each lane has its own block. Outside that its bulge is zero, and so its rotations do nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tenjit.dialect import control, dims, indexing
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Tensor
from tenjit.dialect.linalg import householder
from tenjit.dialect.linalg.matrices import (
    Matrix,
    assign,
    divided,
    filled,
    hermitian,
    identity,
    largest,
    repeat,
    take_rows,
    total,
    transposed,
)
from tenjit.dialect.types import INT64

#: A value takes about two sweeps. After the first of these many for each, an `e` need only be small
#: beside the whole matrix. After the second, the iteration has failed.
CAREFUL_SWEEPS, MOST_SWEEPS = 6, 30


def eigh(x: Tensor, with_vectors: bool) -> list[Tensor]:
    """The row of eigenvalues in ascending order, and then the matrix of eigenvectors. Only the
    lower triangle of `x` is read."""
    x = hermitian(x, 0)
    scale = householder.scale_of(x, 0, 1)
    tridiagonal, q = householder.tridiagonalize(divided(x, scale))
    values, bases = _diagonalize(tridiagonal, _SYMMETRIC, [with_vectors])
    order = _ascending(values)
    vectors = (transposed(q.applied_to(take_rows(basis, order))) for basis in bases)
    return [transposed(take_rows(values, order)) * scale, *vectors]


def svd(x: Tensor, columns: Dim) -> list[Tensor]:
    """For at least as many rows as columns: the row of singular values in descending order. Unless
    `columns` is 0, so many columns of U follow, and V."""
    (height, width, _), scale = x.shape, householder.scale_of(x, 0, 1)
    bidiagonal, q, p = householder.bidiagonalize(divided(x, scale))
    values, bases = _diagonalize(bidiagonal, _BIDIAGONAL, [columns != 0] * 2)
    order = _ascending(-abs(values))
    values = take_rows(values, order)
    if not bases:
        return [transposed(abs(values)) * scale]
    left, right = (take_rows(basis, order) for basis in bases)
    u = Matrix(identity(left, columns, height))
    u[:width, :width] = left
    vectors = q.applied_to(u.tensor), p.applied_to(fn.where(values < 0, -right, right))
    return [transposed(abs(values)) * scale, *map(transposed, vectors)]


def _ascending(column: Tensor) -> Tensor:
    """An argsort by counting, which is little beside the sweeps and runs across lanes."""
    row = transposed(column)
    i, j = fn.positions(column, 0), fn.positions(row, 1)
    ranks = total(((column < row) | (column.equal(row) & (i < j))).astype(INT64), 0)
    return largest(fn.where(ranks.equal(i), j, 0), 1)


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor

    @staticmethod
    def onto_first(x: Tensor, y: Tensor) -> tuple["Rotation", Tensor]:
        """The rotation that makes `y` zero, and what it makes of `x`."""
        square = x * x + y * y
        is_done, length = y.equal(0) | householder.is_negligible(square), fn.sqrt(square)
        rotation = Rotation(fn.where(is_done, 1, x / length), fn.where(is_done, 0, y / length))
        return rotation, fn.where(is_done, x, length)

    def first(self, x: Tensor, y: Tensor) -> Tensor:
        return self.cos * x + self.sin * y

    def second(self, x: Tensor, y: Tensor) -> Tensor:
        return self.cos * y - self.sin * x


#: What a step leaves: `d[k]`, `e[k]` and `d[k + 1]`, and a rotation for each set of vectors, of
#: which the first also acts on `e[k + 1]`.
_Stepped = tuple[list[Tensor], list[Rotation]]


@dataclass(frozen=True)
class _Method:
    #: Given the band and its block's first and last row, the element that the first rotation of a
    #: sweep keeps: the first `d`, as the shift changes it.
    start: Callable[[Tensor, Tensor, Tensor], Tensor]
    #: Applies a rotation to `d[k]`, `e[k]` and `d[k + 1]`.
    step: Callable[[Rotation, Tensor, Tensor, Tensor], _Stepped]


def _corner(band: Tensor, last: Tensor) -> list[Tensor]:
    """`d[last - 1]`, `e[last - 1]` and `d[last]`."""
    return [take_rows(band, fn.maximum(last, 1) * 2 + offset) for offset in (-1, 0, 1)]


def _symmetric_start(band: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Wilkinson's shift is the eigenvalue of the last corner that is nearer to its last element."""
    a, b, c = _corner(band, last)
    half = (a - c) * 0.5
    shift = c - b * b / (half + fn.copysign(fn.sqrt(half * half + b * b), half))
    return take_rows(band, first * 2 + 1) - shift


def _symmetric_step(rotation: Rotation, a: Tensor, b: Tensor, c: Tensor) -> _Stepped:
    common = rotation.first(b + b, c - a)
    moved = rotation.sin * common
    return [a + moved, rotation.cos * common - b, c - moved], [rotation]


def _bidiagonal_start(band: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """The shift is the smaller singular value of the last corner. It would not get past a tiny `d`,
    so then there is none, and the sweep moves that element to the end."""
    a, b, c = map(abs, _corner(band, last))
    shift = a * c * 2 / (fn.sqrt((a + c) * (a + c) + b * b) + fn.sqrt((a - c) * (a - c) + b * b))
    i, sizes = fn.positions(band, 0), abs(band)
    is_inside = (i > first * 2) & (i <= last * 2 + 1)
    most = largest(fn.where(is_inside, sizes, 0), 0)
    least = -largest(fn.where(is_inside & (i & 1).equal(1), -sizes, -np.inf), 0)
    top, is_graded = take_rows(band, first * 2 + 1), least <= most * _epsilon(band) ** 0.5
    return fn.where(is_graded, top, (top - shift) * (top + shift) / top)


def _bidiagonal_step(right: Rotation, a: Tensor, b: Tensor, c: Tensor) -> _Stepped:
    """Rotating two columns makes a bulge below the diagonal, which rotating two rows removes."""
    left, diagonal = Rotation.onto_first(right.first(a, b), right.sin * c)
    column = right.second(a, b), right.cos * c
    return [diagonal, left.first(*column), left.second(*column)], [left, right]


_SYMMETRIC = _Method(_symmetric_start, _symmetric_step)
_BIDIAGONAL = _Method(_bidiagonal_start, _bidiagonal_step)


def _epsilon(x: Tensor) -> float:
    return float(np.finfo(x.dtype).eps)


def _diagonalize(x: Tensor, method: _Method, wanted: Sequence[bool]) -> tuple[Tensor, list[Tensor]]:
    """The column that the diagonal of `x` converges to, or NaN. For each of a step's rotations that
    is `wanted`, their product follows, with a vector in each row."""
    size, _, lanes = x.shape
    i, _, lane = indexing.identity(shape := (dims.maximum(2 * size - 1, 0), 1, lanes))
    zigzag = x.view(shape, (i // 2, (i + 1) // 2, lane))
    band = Matrix(fn.pad(zigzag, [1, 0, 0], [2 * size - shape[0], 0, 0]))
    bases = [Matrix(identity(x, size, size)) for is_wanted in wanted if is_wanted]
    state = [band, *bases]

    def iteration(number: Dim, carries: list[Tensor]) -> control.Iteration:
        assign(state, carries)
        band.tensor = _deflated(band.tensor, dims.is_negative(number - CAREFUL_SWEEPS * size))
        has_work = _sweep(band, bases, method)
        return control.Iteration([variable.tensor for variable in state], condition=has_work)

    if size not in (0, 1):
        first = [variable.tensor for variable in state]
        assign(state, control.loop(iteration, first, MOST_SWEEPS * (size - 1))[0])
    has_failed = largest(abs(band.tensor.narrow(0, 0, size + 1, 2)), 0) > 0
    values = fn.where(has_failed, np.nan, band.tensor.narrow(0, 1, size, 2))
    return values, [basis.tensor for basis in bases]


def _deflated(band: Tensor, is_careful: Dim) -> Tensor:
    """`band` with zeros for each `e` that is a rounding error beside its neighbours, or NaN."""
    epsilon, length = _epsilon(band), band.shape[0]
    sizes = Matrix(abs(band))
    floor = fn.where(band.like(is_careful) > 0, epsilon, band.like(1))
    bound = (sizes[: length - 2, :] + sizes[2:, :] + floor) * (epsilon / 2)
    inner, is_diagonal = Matrix(band)[1 : length - 1, :], (fn.positions(bound, 0) & 1).equal(0)
    return fn.pad(fn.where(is_diagonal | (abs(inner) > bound), inner, 0), [1, 0, 0], [1, 0, 0])


def _sweep(band: Matrix, bases: Sequence[Matrix], method: _Method) -> Tensor:
    """Returns whether any lane had a block left."""
    x, size = band.tensor, band.tensor.shape[0] // 2
    is_split = x.narrow(0, 0, size, 2).equal(0)  # From the row above.
    rows = fn.positions(is_split, 0)
    last = largest(fn.where(is_split, 0, rows), 0)
    first = largest(fn.where(is_split & (rows < last), rows, 0), 0)
    bottom = fn.maximum(largest(last, 2), 0)  # There may be no lanes.
    top = fn.minimum(fn.reduce(fn.where(last > 0, first, size), "min", [2]), bottom)
    start, stop = control.bind_index(top, size), control.bind_index(bottom, size)
    shifted, bulge = method.start(x, first, last), Matrix(filled(x, 1, 1))
    angles = [Matrix(filled(x, size, 2)) for _ in bases]

    @repeat(start, stop, band, bulge, *angles)
    def _(k: Dim) -> None:
        above, a, b, c, below = (band[2 * k + offset, 0] for offset in range(5))
        is_first = first.equal(k)
        pair = fn.where(is_first, shifted, above), fn.where(is_first, b, bulge.tensor)
        rotation, length = Rotation.onto_first(*pair)
        middle, rotations = method.step(rotation, a, b, c)
        bulge.tensor, below = rotations[0].sin * below, rotations[0].cos * below
        window = fn.concat([fn.where(is_first, above, length), *middle, below], 0)
        band[2 * k : 2 * k + 5, :] = window
        for table, each in zip(angles, rotations):
            table[k, 0], table[k, 1] = each

    for basis, table in zip(bases, angles):
        _rotate(basis, table, start, stop)
    return bottom > 0


def _rotate(basis: Matrix, angles: Matrix, start: Dim, stop: Dim) -> None:
    """Apply a sweep's rotations, each to a row of `basis` and the next."""
    row = Matrix(basis[start, :])

    @repeat(start, stop, basis, row)
    def _(k: Dim) -> None:
        rotation = Rotation(angles[k, 0], angles[k, 1])
        basis[k, :] = rotation.first(row.tensor, basis[k + 1, :])
        row.tensor = rotation.second(row.tensor, basis[k + 1, :])

    basis[stop, :] = row.tensor
