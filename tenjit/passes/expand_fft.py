"""Expands the Fourier transforms that the device has no kernel for.

A CPU's kernel takes a length with small prime factors. A GPU has none: there Cooley and Tukey's
method splits a fixed length into products with DFT matrices, and a symbolic power of two is a loop
of radix-2 steps. Any other length becomes a convolution of such a length, by Bluestein's method.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from tenjit.dialect import Graph, Tensor, control, dims, elementwise, fourier, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import MAX_SIZE, Dim
from tenjit.dialect.ops.fourier import LARGEST_RADIX
from tenjit.dialect.types import FLOAT64, INT64, DType
from tenjit.passes import Pass, rewrite

#: Up to this length a product with the DFT matrix beats a split, and up to the next a convolution.
SMALL, SMALL_PRIME = 64, 512
_PRIMES = [p for p in range(2, LARGEST_RADIX + 1) if all(p % n for n in range(2, p))]
#: The powers of those primes, each with its prime.
_POWERS = {p**n: p for p in _PRIMES for n in range(1, 33) if p**n < 2**32}
_POWERS_OF_TWO = [1 << n for n in range(MAX_SIZE.bit_length())]
#: The lengths that a CPU's convolutions may have.
_FAST_LENGTHS = [factor * power for factor in (1, 3, 5) for power in _POWERS_OF_TWO]


class ExpandFft(Pass):
    device: Literal["cpu", "cuda"] = "cpu"

    def run(self, graph: Graph) -> None:
        rewrite(graph, _for_cpu if self.device == "cpu" else _for_gpu, on=ops.Fft)


def _for_cpu(tensor: Tensor) -> Tensor | None:
    op, graph = tensor.op, tensor.graph
    assert isinstance(op, ops.Fft)

    def directly() -> list[Tensor]:
        return [graph.emit(replace(op, direct=True), *tensor.operands)]

    def by_convolution() -> list[Tensor]:
        return [_by_complex(tensor, partial(_bluestein, sizes=_FAST_LENGTHS))]

    if op.direct:
        return None
    # The length is the product of its small factors. Floats divide faster than integers.
    powers, primes = (graph.constant([*x], FLOAT64) for x in (_POWERS, _POWERS.values()))
    length = powers.like(op.length)
    factors = fn.where((fn.floor(length / powers) * powers).equal(length), primes, 1)
    is_smooth = fn.reduce(factors, "prod", [0]).equal(length)
    if isinstance(op.length, int):
        is_smooth = graph.constant(math.prod(_PRIMES) ** 64 % op.length == 0)
    return control.branch(is_smooth, directly, by_convolution)[0]


def _for_gpu(tensor: Tensor) -> Tensor:
    op = tensor.op
    assert isinstance(op, ops.Fft)
    if isinstance(op.length, int):
        return _by_complex(tensor, _cooley_tukey)
    return _by_complex(tensor, _radix_2 if op.direct else partial(_bluestein, sizes=_POWERS_OF_TWO))


def _by_complex(tensor: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
    """A transform of any kind, by the `forward` one of complex numbers along the last axis."""
    op, (real, imag) = tensor.op, tensor.operands
    assert isinstance(op, ops.Fft)
    imag = fn.imag(real) if op.kind == "rfft" else imag
    real, imag = real.move_axis(op.axis, -1), imag.move_axis(op.axis, -1)
    if op.kind == "irfft":
        real, imag = _hermitian(real, imag, op.length)
    order = -1 if op.kind.startswith("i") else 1  # Swapping the parts reverses the direction.
    y = forward(fn.from_parts(*(real, imag)[::order])).narrow(-1, 0, op.outputs)
    real, imag = (part(y).move_axis(-1, op.axis) for part in (fn.real, fn.imag)[::order])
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


def _cooley_tukey(z: Tensor) -> Tensor:
    *rows, length = z.shape
    assert isinstance(length, int)
    few = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if length <= (SMALL if few > 1 else SMALL_PRIME):
        return fn.matmul(z, _root_table(z, length, length, length))
    if few == 1:
        return _bluestein(z, _POWERS_OF_TWO)
    many = length // few
    columns = _cooley_tukey(z.reshape([*rows, many, few]).move_axis(-1, -2))
    twiddled = columns * _root_table(z, few, many, length)
    return _cooley_tukey(twiddled.move_axis(-1, -2)).move_axis(-1, -2).reshape(z.shape)


def _bluestein(z: Tensor, sizes: Sequence[int]) -> Tensor:
    """The transform as a cyclic convolution with a chirp, of the least of `sizes` that holds it."""
    graph, length = z.graph, z.shape[-1]
    size: Dim
    if isinstance(length, int):
        size = min(n for n in sizes if n >= 2 * length - 1)
    else:
        choices = graph.constant(sizes, FLOAT64)  # With integers, it would be one huge formula.
        least = fn.reduce(fn.where(choices < 2 * length - 1, max(sizes), choices), "min", [0])
        (size,) = control.bind_sizes(least.astype(INT64), "a Fourier transform is too long")
    k, (place,) = fn.iota(graph, length), indexing.identity((size,))
    chirp = _roots(k * k, 2 * length, z.dtype)
    # What lies between the chirp and its mirror image reaches no result that is kept.
    mirrored = fn.conj(chirp).view((size,), [dims.minimum(place, size - place, length - 1)])
    forward = partial(fourier.transform, kind="fft", axis=-1, length=size, direct=True)
    # Dividing any later would let sums overflow that are `size` times as large as the result.
    response = fn.each_part(lambda part: part / size, forward(mirrored))
    # Conjugates reverse the direction, so that one kernel serves both ways.
    convolved = forward(fn.conj(forward(z * chirp) * response)).narrow(-1, 0, length)
    return fn.conj(convolved) * chirp


def _radix_2(z: Tensor) -> Tensor:
    """Stockham's algorithm, for a power of two."""
    size = z.shape[-1]
    k, below = fn.iota(z.graph, size), z.graph.constant(_POWERS_OF_TWO, FLOAT64) < size
    (steps,) = control.bind_sizes(fn.reduce(below.astype(INT64), "sum", [0]), "")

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
    """`exp(-2j * pi * powers / order)`. Angles are reduced exactly, so quarter turns are exact."""
    quarters = fn.rem(powers, order).astype(FLOAT64) * 4
    quadrant = elementwise(ops.Round(), quarters / order)
    angle = (quarters - quadrant * order) / order * (math.pi / 2)
    # `tj.sin` is several times as long to compile, as it has to reduce angles of any size.
    cos, sin = _series(angle * angle, 0), _series(angle * angle, 1) * angle
    is_odd = quadrant.equal(1) | quadrant.equal(3)
    real, imag = fn.where(is_odd, -sin, cos), -fn.where(is_odd, cos, sin)
    sign = fn.where(quadrant.equal(2) | quadrant.equal(3), -1, angle.like(1))
    return fn.from_parts(real * sign, imag * sign).astype(dtype)


def _series(square: Tensor, first: int) -> Tensor:
    """Taylor's series of `cos(x)` or `sin(x) / x`, as exact as a double up to `pi / 4`."""
    total = square.like(0)
    for n in reversed(range(9)):
        total = total * square + (-1) ** n / math.factorial(2 * n + first)
    return total
