"""Triangular solves, and the factorisations LU and Cholesky, in blocks.

Each block of columns, a *panel*, first gets all that the earlier ones owe it from one matrix
product, as in Crout's method. So nearly all the work is in products with a long K. The panel is
then factorised column by column. It is transposed for that, so that its columns are contiguous.
"""

from collections.abc import Sequence

from tenjit.dialect import control, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Tensor
from tenjit.dialect.linalg.matrices import (
    Matrix,
    filled,
    magnitude,
    product,
    repeat,
    stored,
    times,
    total,
    transposed,
)

#: The width of a panel, which is a multiple of every CPU's NR.
BLOCK = 32
#: With fewer right-hand sides, a triangular solve gains nothing from matrix products.
MANY_COLUMNS = 8


def fits_a_block(size: Dim) -> bool:
    return dims.is_nonnegative(BLOCK - size)


def solve_triangular(triangle: Tensor, right: Tensor, lower: bool, unit: bool) -> Tensor:
    size, columns = right.shape[:2]
    t, x = Matrix(triangle), Matrix(right)
    if fits_a_block(size) or columns in range(MANY_COLUMNS):
        return substitute(triangle, right, lower, unit)

    @repeat(0, dims.ceildiv(size, BLOCK), x)
    def _(number: Dim) -> None:
        done = number * BLOCK
        height = dims.minimum(size - done, BLOCK)
        start, first_known = (done, 0) if lower else (size - done - height, size - done)
        rows, known = slice(start, start + height), slice(first_known, first_known + done)
        rest = _less_product(x[rows, :], t[rows, known], x[known, :])
        x[rows, :] = substitute(t[rows, rows], rest, lower, unit)

    return x.tensor


def substitute(triangle: Tensor, right: Tensor, lower: bool, unit: bool, skip: Dim = 0) -> Tensor:
    """Forward or back substitution, row by row. The first `skip` steps are padding."""
    t, x, size = Matrix(triangle), Matrix(right), right.shape[0]

    @repeat(skip, size, x)
    def _(step: Dim) -> None:
        j = step if lower else size - 1 - step
        known = slice(skip, j) if lower else slice(j + 1, size - skip)
        row = x[j, :] - total(transposed(t[j, known]) * x[known, :], 0)
        x[j, :] = row if unit else row / t[j, j]

    return x.tensor


def _less_product(c: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return c if 0 in (a.shape[1], c.size) else c - product(a, b)


class _Panels:
    """Cuts a square matrix into panels. Padding in front of it makes them all equally wide, and
    whole vectors long. No step is taken for the padding, so it costs next to nothing."""

    def __init__(self, size: Dim) -> None:
        self.width = size if fits_a_block(size) else BLOCK
        self.count = 1 if fits_a_block(size) else dims.ceildiv(size, BLOCK)
        self.size = self.count * self.width
        self.padding = self.size - size

    def padded(self, x: Tensor) -> Matrix:
        # Rows that lie a large power of two apart would evict each other from the cache.
        matrix = Matrix(filled(x, self.size, self.size + (0 if self.count == 1 else BLOCK // 4)))
        matrix[self.real, self.real] = x
        return matrix

    @property
    def real(self) -> slice:
        return slice(self.padding, self.size)

    def at(self, number: Dim) -> tuple[Dim, slice, slice, Dim]:
        """A panel's first column, all its columns, the real ones before it, and its own padding."""
        k, padding = number * self.width, self.padding
        before = slice(padding, padding + dims.maximum(k - padding, 0))
        return k, slice(k, k + self.width), before, dims.maximum(padding - k, 0)


def cholesky(x: Tensor) -> Tensor:
    panels = _Panels(x.shape[0])
    a = panels.padded(x)

    @repeat(0, panels.count, a)
    def _(number: Dim) -> None:
        k, own, before, skip = panels.at(number)
        owed = a[k:, before], fn.conj(transposed(a[own, before]))
        panel = Matrix(transposed(_less_product(a[k:, own], *owed)))

        @repeat(skip, panels.width, panel)
        def _(j: Dim) -> None:
            column = panel[j, :] - total(fn.conj(panel[skip:j, j]) * panel[skip:j, :], 0)
            root, i = fn.sqrt(fn.real(Matrix(column)[0, j])), fn.positions(column, 1)
            panel[j, :] = fn.where(i > j, times(column, 1 / root), root.astype(x.dtype))

        a[k:, own] = transposed(panel.tensor)

    factor = a[panels.real, panels.real]
    return fn.where(fn.positions(x, 0) >= fn.positions(x, 1), factor, 0)


def lu(x: Tensor) -> tuple[Tensor, Tensor]:
    """L and U in one matrix, and the column of the rows of `x` that their product has."""
    panels = _Panels(x.shape[0])
    a = panels.padded(x)
    order = Matrix((fn.positions(a.tensor, 0) - panels.padding).broadcast_to(a[:, 0].shape))
    permuted = [order] if panels.count == 1 else [order, a]

    @repeat(0, panels.count, a, order)
    def _(number: Dim) -> None:
        k, own, before, skip = panels.at(number)
        panel = Matrix(transposed(_less_product(a[k:, own], a[k:, before], a[before, own])))

        @repeat(skip, panels.width, panel, *permuted)
        def _(j: Dim) -> None:
            i = fn.positions(panel.tensor, 1)
            best = fn.arg_extreme(fn.where(i >= j, magnitude(panel[j, :]), -1), "max", 1)
            _pivot(panel, permuted, k, j, best.unsqueeze(1))
            pivot, column = panel[j, j], panel[j, :]
            factors = stored(fn.where(i > j, column / fn.where(pivot.equal(0), 1, pivot), 0))
            panel[j, :] = fn.where(i > j, factors, column)
            panel[j + 1 :, :] -= stored(panel[j + 1 :, j]) * factors

        a[k:, own] = transposed(panel.tensor)
        if panels.count != 1:
            after = slice(own.stop, panels.size)
            rest = _less_product(a[own, after], a[own, before], a[before, after])
            a[own, after] = substitute(a[own, own], rest, lower=True, unit=True, skip=skip)

    return a[panels.real, panels.real], order[panels.real, :]


def _pivot(panel: Matrix, others: Sequence[Matrix], k: Dim, j: Dim, best: Tensor) -> None:
    """Swap rows `j` and `best` of a transposed panel, and the rows `k` further of `others`."""
    if best.size != 1:
        panel.tensor = _swapped_by_lane(panel.tensor, 1, j, best)
        for matrix in others:
            matrix.tensor = _swapped_by_lane(matrix.tensor, 0, k + j, best + k)
        return
    p = control.bind_index(best, panel.tensor.shape[1])
    panel[:, j], panel[:, p] = panel[:, p], stored(panel[:, j])
    for matrix in others:
        matrix[k + j, :], matrix[k + p, :] = matrix[k + p, :], stored(matrix[k + j, :])


def _swapped_by_lane(x: Tensor, axis: int, j: Dim, other: Tensor) -> Tensor:
    i = fn.positions(x, axis)
    here, there = stored(x.narrow(axis, j, 1)), total(fn.where(i.equal(other), x, 0), axis)
    return fn.where(i.equal(j), there, fn.where(i.equal(other), here, x))
