"""The discrete Fourier transform, as matrix products. A last axis holds the real part, and then
the imaginary part if there is one."""

import math

from tenjit.dialect import Graph, Tensor, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOAT64, widened

#: Up to this length, one product with the whole matrix is as fast as splitting it.
_DIRECT = 512


def _rotations(graph: Graph, rows: Dim, columns: Dim, length: Dim, sign: int) -> Tensor:
    """`[rows, 2, columns, 2]`: multiplication by `exp(sign * 2j * pi * row * column / length)`."""
    steps = fn.iota(graph, rows).unsqueeze(1, 2, 3) * fn.iota(graph, columns).unsqueeze(1)
    part = fn.iota(graph, 2)
    # Every entry is a sine, some quarter turns on. Folding into one quadrant keeps zeros exact.
    quarters = steps * (4 * sign) + (1 + part.unsqueeze(1, 2) - part) * length
    length = dims.maximum(length, 1)
    folded = length - abs(fn.modulo(quarters + length, quarters.like(4 * length)) - 2 * length)
    return elementwise(ops.Sin(), folded.astype(FLOAT64) * (math.pi / 2) / length)


def _transform(x: Tensor, bins: Dim, sign: int) -> Tensor:
    *lead, length, parts = x.shape
    few = 1
    if isinstance(length, int) and length > _DIRECT:
        few = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if few == 1:
        matrix = _rotations(x.graph, length, bins, length, sign).narrow(1, 0, parts)
        matrix = matrix.reshape([length * parts, bins * 2]).astype(x.dtype)
        return fn.matmul(x.reshape([*lead, length * parts]), matrix).reshape([*lead, bins, 2])
    # Cooley and Tukey: transform the columns of a grid, turn each element, transform the rows.
    many = length // few
    columns = _transform(x.reshape([*lead, many, few, parts]).move_axis(-2, -3), many, sign)
    turns = _rotations(x.graph, few, many, length, sign).move_axis(1, 2).astype(x.dtype)
    turned = fn.reduce(columns.unsqueeze(-1) * turns, "sum", [-2])
    rows = _transform(turned.move_axis(-2, -3), few, sign)
    return rows.move_axis(-2, -3).reshape([*lead, length, 2]).narrow(-2, 0, bins)


def dft(x: Tensor, inverse: bool = False, onesided: bool = False) -> Tensor:
    """Along the last axis but one. `onesided` leaves out the negative frequencies."""
    length = x.shape[-2]
    bins = length // 2 + 1 if onesided else length
    y = _transform(x.astype(widened(x.dtype)), bins, 1 if inverse else -1)
    return (y / length if inverse else y).astype(x.dtype)


def real_inverse_dft(x: Tensor, length: Dim) -> Tensor:
    """The real signal of which `x` holds the first `length // 2 + 1` frequencies."""
    frequency, wide = fn.positions(x, -2), x.astype(widened(x.dtype))
    doubled = fn.where((frequency > 0) & (frequency * 2 < length), wide * 2, wide)
    after = [length - x.shape[-2] if axis == x.rank - 2 else 0 for axis in range(x.rank)]
    return dft(fn.pad(doubled, [0] * x.rank, after), inverse=True).narrow(-1, 0, 1).astype(x.dtype)
