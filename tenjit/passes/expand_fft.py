"""Expands Fourier transforms into matrix products and element-wise ops, for a GPU.

A fixed length is split by Cooley and Tukey's method, until its factors are small enough for
products with the DFT matrix. Any other transform becomes a convolution by Bluestein's method, whose
length is a power of two. If that is symbolic, a loop takes it in radix-2 steps.
"""

import math

from tenjit.dialect import Graph, Tensor, control, dims, elementwise, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOAT64, INT64, DType
from tenjit.passes import Pass, rewrite

#: Up to this length a product with the DFT matrix beats a split, and up to the next a convolution.
SMALL, SMALL_PRIME = 64, 512


class ExpandFft(Pass):
    def run(self, graph: Graph) -> None:
        rewrite(graph, _expand, on=ops.Fft)


def _expand(tensor: Tensor) -> Tensor:
    op, (real, imag) = tensor.op, tensor.operands
    assert isinstance(op, ops.Fft)
    imag = fn.imag(real) if op.kind == "rfft" else imag
    real, imag = real.move_axis(op.axis, -1), imag.move_axis(op.axis, -1)
    if op.kind == "irfft":
        real, imag = _hermitian(real, imag, op.length)
    order = -1 if op.kind.startswith("i") else 1  # Swapping the parts reverses the direction.
    y = _dft(fn.from_parts(*(real, imag)[::order])).narrow(-1, 0, op.outputs).move_axis(-1, op.axis)
    real, imag = (fn.real(y), fn.imag(y))[::order]
    result = real if op.kind == "irfft" else fn.side_by_side(real, imag)
    length = result.like(op.length)
    return result / (length if op.power == 1 else fn.sqrt(length)) if op.power else result


def _hermitian(real: Tensor, imag: Tensor, length: Dim) -> tuple[Tensor, Tensor]:
    """The whole spectrum of a real signal, from its first half."""
    shape = (*real.shape[:-1], length)
    *rows, k = indexing.identity(shape)
    real, imag = (x.view(shape, [*rows, dims.minimum(k, length - k)]) for x in (real, imag))
    twice = fn.iota(real.graph, length) * 2
    return real, fn.where(twice > length, -imag, fn.where((twice > 0) & (twice < length), imag, 0))


def _dft(z: Tensor) -> Tensor:
    """The forward transform along the last axis."""
    *rows, length = z.shape
    if not isinstance(length, int):
        return _bluestein(z)
    few = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= (SMALL if few > 1 else SMALL_PRIME):
        return fn.matmul(z, _root_table(z, length, length, length))
    if few == 1:
        return _bluestein(z)
    many = length // few
    columns = _dft(z.reshape([*rows, many, few]).move_axis(-1, -2))
    twiddled = columns * _root_table(z, few, many, length)
    return _dft(twiddled.move_axis(-1, -2)).move_axis(-1, -2).reshape(z.shape)


def _bluestein(z: Tensor) -> Tensor:
    graph, length = z.graph, z.shape[-1]
    size: Dim
    if isinstance(length, int):
        size, dft = 1 << (2 * length - 2).bit_length(), _dft
    else:
        powers = graph.constant([1 << n for n in range(48)], INT64)
        count = fn.reduce((powers < 2 * length - 1).astype(INT64), "sum", [0], keepdims=True)
        both = fn.concat([count, elementwise(ops.ShiftLeft(), 1, count)], 0)
        steps, size = control.bind_sizes(both, "a Fourier transform is too long")

        def dft(z: Tensor) -> Tensor:
            return _radix_2(z, steps)

    k = fn.iota(graph, size)
    distance = fn.minimum(k, size - k)
    chirp = _roots(distance * distance, 2 * length, z.dtype)
    padded = fn.where(k < length, _gather(z, fn.minimum(k, length - 1)) * chirp, 0)
    product = dft(padded) * dft(fn.where(distance < length, fn.conj(chirp), 0))
    convolved = fn.each_part(lambda part: part / size, fn.conj(dft(fn.conj(product))))
    return (convolved * chirp).narrow(-1, 0, length)


def _radix_2(z: Tensor, steps: Dim) -> Tensor:
    """Stockham's algorithm, for a length of `2 ** steps`."""
    size = z.shape[-1]
    k = fn.iota(z.graph, size)

    def iteration(step: Dim, carries: list[Tensor]) -> control.Iteration:
        half = elementwise(ops.ShiftLeft(), 1, k.like(step))
        first = elementwise(ops.ShiftRight(), k & (half * -2), 1) + (k & (half - 1))
        twiddles = _roots((k & (2 * half - 1)) * (k.like(size // 2) / half), size, z.dtype)
        even, odd = (_gather(carries[0], first + start) for start in (0, size // 2))
        return control.Iteration([even + odd * twiddles])

    return control.loop(iteration, [z], steps)[0][0]


def _gather(z: Tensor, indices: Tensor) -> Tensor:
    return z.graph.emit(ops.Gather(z.rank - 1), z, indices)


def _root_table(z: Tensor, rows: int, columns: int, order: int) -> Tensor:
    return _roots(fn.iota(z.graph, rows).unsqueeze(1) * fn.iota(z.graph, columns), order, z.dtype)


def _roots(powers: Tensor, order: Dim, dtype: DType) -> Tensor:
    """`exp(-2j * pi * powers / order)`. Angles are reduced in integers, so zeros are exact."""

    def sine(quarters: Tensor) -> Tensor:
        folded = order - abs(fn.rem(quarters + order, 4 * order) - 2 * order)
        return elementwise(ops.Sin(), folded.astype(FLOAT64) / order * (math.pi / 2))

    quarters = fn.rem(powers, order) * 4
    return fn.from_parts(sine(quarters + order), -sine(quarters)).astype(dtype)
