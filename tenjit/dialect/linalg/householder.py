"""Householder's reflections, and the reductions to triangular, tridiagonal and bidiagonal form.

A reflection is `I - tau v v^H` with `v[0] == 1`, and has LAPACK's sign. The matrices are held
transposed, so that a column is contiguous. A reduction leaves each `v` where it has made zeros.
A block of reflections is applied at once by matrix products, in what is known as the WY form.
"""

from dataclasses import dataclass

import numpy as np

from tenjit.dialect import dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Tensor
from tenjit.dialect.linalg.elimination import BLOCK, fits_a_block, substitute
from tenjit.dialect.linalg.matrices import (
    Matrix,
    divided,
    filled,
    identity,
    largest,
    magnitude,
    product,
    repeat,
    stored,
    times,
    total,
    transposed,
)


def scale_of(x: Tensor, *axes: int) -> Tensor:
    """A power of two near the largest element along `axes`. After an exact division by it, no
    square overflows, and those that underflow do not matter. A NaN makes it infinite."""
    peak = largest(magnitude(x), *axes)
    peak, info = fn.maximum(peak, np.finfo(peak.dtype).tiny), np.finfo(peak.dtype)
    bits = peak.apply(ops.Bitcast(np.dtype(f"i{peak.dtype.itemsize}")))
    return (bits & ((1 << info.nexp) - 1 << info.nmant)).apply(ops.Bitcast(peak.dtype))


def is_negligible(square: Tensor) -> Tensor:
    """Whether a sum of squares is so small that underflow may have cost it digits."""
    info = np.finfo(square.dtype)
    return square < float(info.tiny / info.eps)


@dataclass(frozen=True)
class Reflections:
    """A product of `count` reflections. Row `j` of `rows` has one's `v` from `j + offset` on."""

    rows: Tensor
    taus: Tensor
    count: Dim
    offset: int = 0

    def applied_to(self, vectors: Tensor, is_identity: bool = False) -> Tensor:
        """The product times each row of `vectors`."""
        x, rows, taus = (
            Matrix(vectors.astype(self.rows.dtype)),
            Matrix(self.rows),
            Matrix(self.taus),
        )

        width = 1 if fits_a_block(self.count) else BLOCK
        blocks = dims.ceildiv(self.count, width)

        @repeat(0, blocks, x)
        def _(step: Dim) -> None:
            k = (blocks - 1 - step) * width
            own = slice(k, k + 1 if width == 1 else dims.minimum(k + width, self.count))
            start = k + self.offset
            key = slice(start if is_identity else 0, None), slice(start, None)
            x[key] = _reflected_by_block(x[key], rows[own, start : vectors.shape[1]], taus[own, 0])

        return x.tensor


def _with_first(row: Tensor, value: Tensor | int) -> Tensor:
    return fn.where(fn.positions(row, 1).equal(0), value, row)


def _reflector(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`v` and `tau` of the reflection whose adjoint leaves only a real first element of the row
    `x`, and the row that records them, which has that element in place of `v[0]`."""
    first = Matrix(x)[0, 0]
    real, imag = fn.real(first), fn.imag(first)
    rest = total(_with_first(fn.abs_squared(x), 0), 1) + imag * imag
    square = rest + real * real
    is_done = rest.equal(0) | is_negligible(square)
    beta = fn.where(is_done, real, -fn.copysign(fn.sqrt(square), real))
    step = first - beta.astype(x.dtype)
    tau, factor = (stored(fn.where(is_done, 0, y)) for y in (divided(step, -beta), 1 / step))
    v = stored(_with_first(x * factor, 1))
    return v, tau, _with_first(v, stored(beta).astype(x.dtype))


def _reflected(vectors: Tensor, v: Tensor, tau: Tensor) -> Tensor:
    return vectors - stored(total(vectors * fn.conj(v), 1) * tau) * v


def _reflected_by_block(
    vectors: Tensor, records: Tensor, taus: Tensor, is_adjoint: bool = False
) -> Tensor:
    """Apply a product of reflections, or its adjoint. Each takes a multiple of its `v` from a
    vector, and a triangular system says how the ones before it change that multiple."""
    i, j = fn.positions(records, 0), fn.positions(records, 1)
    v = stored(fn.where(j > i, records, j.equal(i).astype(records.dtype)))
    taus, across = fn.conj(taus) if is_adjoint else taus, fn.conj(transposed(v))
    if records.shape[0] == 1:
        return _reflected(vectors, v, taus)
    overlaps, dots = fn.conj(product(v, across)), transposed(product(vectors, across))
    multiples = substitute(overlaps * taus, dots * taus, lower=is_adjoint, unit=True)
    return vectors - product(transposed(multiples), v)


def _reduce_column(a: Matrix, taus: Matrix, j: Dim, stop: Dim | None = None) -> None:
    """Make zeros below the diagonal in column `j` of the matrix whose transpose is `a`. The columns
    from `stop` on are left for later."""
    v, tau, record = _reflector(a[j, j:])
    a[j, j:], taus[j, 0] = record, tau
    a[j + 1 : stop, j:] = _reflected(a[j + 1 : stop, j:], v, fn.conj(tau))


def qr(x: Tensor, columns: Dim) -> tuple[Tensor, Tensor]:
    """So many `columns` of Q, and R, for a matrix that has at least as many rows as columns."""
    height, width = x.shape[:2]
    scale = scale_of(x, 0)
    a, taus = Matrix(transposed(divided(x, scale))), Matrix(filled(x, width, 1))

    @repeat(0, 1 if fits_a_block(width) else dims.ceildiv(width, BLOCK), a, taus)
    def _(number: Dim) -> None:
        k, stop = number * BLOCK, dims.minimum((number + 1) * BLOCK, width)
        repeat(k, stop, a, taus)(lambda j: _reduce_column(a, taus, j, stop))
        if not fits_a_block(width):
            block = a[k:stop, k:], taus[k:stop, 0]
            a[stop:, k:] = _reflected_by_block(a[stop:, k:], *block, is_adjoint=True)

    q = identity(x, columns, height)
    if columns != 0:
        q = Reflections(a.tensor, taus.tensor, width).applied_to(q, is_identity=True)
    r = times(transposed(a[:, :width]), scale)
    return transposed(q), fn.where(fn.positions(r, 0) <= fn.positions(r, 1), r, 0)


def tridiagonalize(x: Tensor) -> tuple[Tensor, Reflections]:
    """`T` and `Q` with `x == Q T Q^H`. The first is valid on and just above its diagonal."""
    size = x.shape[0]
    a, taus = Matrix(fn.conj(x)), Matrix(filled(x, size, 1))

    @repeat(0, size - 1, a, taus)
    def _(j: Dim) -> None:
        rest = slice(j + 1, None)
        v, tau, record = _reflector(a[j, rest])
        a[j, rest], taus[j, 0] = record, tau
        p = stored(transposed(total(fn.conj(a[rest, rest]) * v, 1)) * tau)
        w = stored(p - total(fn.conj(p) * v, 1) * tau * 0.5 * v)
        a[rest, rest] -= fn.conj(transposed(w)) * v + fn.conj(transposed(v)) * w

    return fn.real(a.tensor), Reflections(a.tensor, taus.tensor, size - 1, offset=1)


def bidiagonalize(x: Tensor) -> tuple[Tensor, Reflections, Reflections]:
    """`B`, `Q` and `P` with `x == Q B P^H`, for at least as many rows as columns. The first is
    valid on and just above its diagonal."""
    width = x.shape[1]
    # With a further column of zeros, the last step is like the others.
    a = Matrix(fn.pad(transposed(x), [0, 0, 0], [1, 0, 0]))
    left, right = Matrix(filled(x, width, 1)), Matrix(filled(x, width, 1))

    @repeat(0, width, a, left, right)
    def _(j: Dim) -> None:
        _reduce_column(a, left, j)
        rest = slice(j + 1, None)
        v, tau, record = _reflector(stored(fn.conj(transposed(a[rest, j]))))
        a[rest, j], right[j, 0] = transposed(record), tau
        v = transposed(v)
        a[rest, rest] -= fn.conj(v) * stored(total(a[rest, rest] * v, 0) * tau)

    upright = transposed(a[:width, :width])
    q, p = (
        Reflections(a.tensor, left.tensor, width),
        Reflections(upright, right.tensor, width - 1, 1),
    )
    return fn.real(upright), q, p
