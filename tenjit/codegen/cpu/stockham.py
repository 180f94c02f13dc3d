"""Fourier transforms of a *tile*, which holds one signal in each lane of its vectors.

A tile of real signals is a run of vectors. One of complex signals has a vector of real parts and
then one of imaginary parts for each element, so no butterfly needs a shuffle. A transform is
Stockham's: a pass for each factor of the length, from one buffer to the other, with no reordering.

Lengths are arguments, so that all the transforms of a program share these functions. The direction
lies in the table of roots of unity, which has `exp(sign * 2j * pi * k / length)` at `k`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from tenjit.codegen import builder as b
from tenjit.codegen import math
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.loops import Span
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOAT64, DType

#: These radices have unrolled butterflies. Any other prime takes a loop.
RADICES = (4, 2, 3, 5)
#: A twiddle is the product of two roots, one of which is among so many.
_FINE_ROOTS = 8


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        real = b.fma(self.real, other.real, -(self.imag * other.imag))
        return Complex(real, b.fma(self.real, other.imag, self.imag * other.real))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def times_i(self) -> Complex:
        return Complex(-self.imag, self.real)

    def scaled(self, factor: b.Number) -> Complex:
        return Complex(self.real * factor, self.imag * factor)

    def plus_scaled(self, other: Complex, factor: Value) -> Complex:
        return Complex(b.fma(other.real, factor, self.real), b.fma(other.imag, factor, self.imag))


@dataclass(frozen=True)
class Tile:
    """Indexing reads and writes complex elements. With one lane, it is a table of scalars."""

    start: Pointer
    lanes: int

    def vector(self, number: Dim) -> Pointer:
        return self.start + number * self.lanes

    def __getitem__(self, index: Dim) -> Complex:
        first = self.vector(2 * index)
        return Complex(first.load(self.lanes), (first + self.lanes).load(self.lanes))

    def __setitem__(self, index: Dim, value: Complex) -> None:
        first = self.vector(2 * index)
        first.store(value.real)
        (first + self.lanes).store(value.imag)

    def clear(self, vectors: Span) -> None:
        for number in vectors.each():
            self.vector(number).store(b.constant(0, self.start.dtype, self.lanes))


@dataclass(frozen=True)
class Buffers:
    """Two tiles, between which the steps of a transform alternate."""

    first: Tile
    second: Tile

    def other(self, tile: Tile) -> Tile:
        """One of the two that is not `tile`."""
        first, second = self.first.start.address, self.second.start.address
        address = b.select(tile.start.address.eq(first), second, first)
        return Tile(Pointer.at(address, tile.start.dtype), tile.lanes)


@dataclass(frozen=True)
class Stockham:
    """Emits the transforms of lengths that divide `length`."""

    program: b.Program
    dtype: DType
    lanes: int
    length: Dim

    def fill_roots(self, table: Pointer, length: Dim, sign: int) -> None:
        """Write the table of roots. It may write a vector too many."""

        def body(table: Pointer, length: Value, sign: Value) -> None:
            for vector in Span.whole(dims.ceildiv(b.variable(length), self.lanes)).each():
                root = self._root(vector * self.lanes + b.lanes(self.lanes), length, sign)
                store_pairs(table + 2 * vector * self.lanes, root)

        self._call("roots", body, table, length, sign)

    def twiddle(self, tile: Tile, count: Dim, column: Dim, length: Dim, sign: int) -> None:
        """Multiply element `k` of each lane by the root number `k * (column + lane)`."""

        def body(start: Pointer, count: Value, column: Value, length: Value, sign: Value) -> None:
            tile, columns = Tile(start, self.lanes), b.variable(column) + b.lanes(self.lanes)
            fine = Tile(b.stack_array(self.dtype, 2 * _FINE_ROOTS, self.lanes), self.lanes)

            def root(k: Dim) -> Complex:
                return self._root(b.number(k).astype(FLOAT64) * _as_floats(columns), length, sign)

            for k in Span.whole(_FINE_ROOTS).each():
                fine[k] = root(k)
            for block in Span.whole(dims.ceildiv(extent := b.variable(count), _FINE_ROOTS)).each():
                coarse = root(block * _FINE_ROOTS)
                for k in Span.block(block, _FINE_ROOTS, extent).each():
                    tile[k] = tile[k] * (coarse * fine[k - block * _FINE_ROOTS])

        self._call("twiddle", body, tile.start, count, column, length, sign)

    def _root(self, number: Dim | Value, length: Value, sign: Value) -> Complex:
        turn = number if isinstance(number, Value) else _as_floats(number)
        cos, sin = math.root_of_unity(turn, length.astype(FLOAT64), self.dtype)
        return Complex(cos, sin * sign.astype(self.dtype))

    def complex(
        self, x: Tile, buffers: Buffers, length: Dim, roots: Pointer, step: Dim = 1
    ) -> Tile:
        """The transform of `x`, which may be one of the `buffers`. It takes each `step`th root."""
        fixed = isinstance(self.length, int)
        radices = tuple(n for n in RADICES if not fixed or self.length % n == 0)
        has_others = not fixed or 30**64 % self.length != 0

        def body(x: Pointer, one: Pointer, two: Pointer, roots: Pointer, *sizes: Value) -> Value:
            buffers = Buffers(Tile(one, self.lanes), Tile(two, self.lanes))
            return self._passes(x, buffers, roots, sizes[0], sizes[1], radices, has_others)

        name = "".join(map(str, radices)) + "n" * has_others
        tiles = x.start, buffers.first.start, buffers.second.start
        address = self._call(f"radix_{name}", body, *tiles, roots, length, step)
        return Tile(Pointer.at(address, self.dtype), self.lanes)

    def _passes(
        self,
        x: Pointer,
        buffers: Buffers,
        roots: Pointer,
        length: Value,
        step: Value,
        radices: Sequence[int],
        has_others: bool,
    ) -> Value:
        source, left, done = b.Alloca(x.address), b.Alloca(length), b.Alloca(b.number(1))

        def passes_of(radix: int | Value) -> None:
            with b.loop_while(lambda: b.apply("arith.remui", left.value, radix).eq(0)):
                x = Tile(Pointer.at(source.value, self.dtype), self.lanes)
                y, groups = buffers.other(x), b.apply("arith.divui", left.value, radix)
                factor = radix if isinstance(radix, int) else b.variable(radix)
                _pass(x, y, roots, factor, *map(b.variable, (groups, done.value, step)))
                source.value, left.value, done.value = y.start.address, groups, done.value * radix

        for radix in radices:
            passes_of(radix)
        if has_others:
            prime = b.Alloca(b.number(max(RADICES) + 2))
            with b.loop_while(lambda: left.value > 1):
                passes_of(prime.value)
                prime.value += 2
        return source.value

    def real(self, x: Tile, buffers: Buffers, length: Dim, roots: Pointer) -> Tile:
        """The first `length // 2 + 1` frequencies of the real tile `x`.

        An even length is read as half as many complex numbers, whose transform is then unpacked.
        """
        result = b.Alloca(x.start.address)
        for is_odd in b.specialize(length % 2):
            if is_odd:
                z, zero = buffers.other(x), b.constant(0, self.dtype, self.lanes)
                for k in Span.whole(length).each():
                    z[k] = Complex(x.vector(k).load(self.lanes), zero)
                y = self.complex(z, buffers, length, roots)
                y.vector(1).store(zero)
            else:
                y = self.complex(x, buffers, length // 2, roots, 2)
                y[length // 2] = y[0]
                _unpack(y, length // 2, Tile(roots, 1), is_inverse=False)
            result.value = y.start.address
        return Tile(Pointer.at(result.value, self.dtype), self.lanes)

    def inverse_real(self, x: Tile, buffers: Buffers, length: Dim, roots: Pointer) -> Tile:
        """The real tile whose first frequencies are `x`, which is overwritten."""
        result, zero = b.Alloca(x.start.address), b.constant(0, self.dtype, self.lanes)
        x.vector(1).store(zero)
        for is_odd in b.specialize(length % 2):
            if is_odd:
                z = buffers.other(x)
                for k in Span.whole(length // 2 + 1).each():
                    z[length - k], z[k] = x[k].conj(), x[k]
                y = self.complex(z, buffers, length, roots)
                for k in Span.whole(length).each():
                    y.vector(k).store(y[k].real)
            else:
                x.vector(length + 1).store(zero)
                _unpack(x, length // 2, Tile(roots, 1), is_inverse=True)
                y = self.complex(x, buffers, length // 2, roots, 2)
            result.value = y.start.address
        return Tile(Pointer.at(result.value, self.dtype), self.lanes)

    def _call(self, name: str, body: Callable[..., Value | None], *arguments: b.Argument) -> Value:
        return self.program.call(f"fft_{name}_{self.dtype}", body, *arguments)


def _as_floats(lanes: Dim) -> Value:
    """Consecutive integers as float64. AVX2 cannot convert a vector of int64."""
    steps = b.constant(range(b.lane_count(lanes)), FLOAT64, b.lane_count(lanes))
    with b.hoisted(b.depth_of(lanes)):
        return b.number(b.first_lane(lanes)).astype(FLOAT64) + steps


def store_pairs(first: Pointer, z: Complex, backward: bool = False) -> None:
    """Store the lanes of `z` one after another, each with its two parts side by side."""
    lanes = z.real.lanes
    order = [n + part * lanes for n in range(lanes)[:: -1 if backward else 1] for part in (0, 1)]
    for start in 0, lanes:
        (first + start).store(b.shuffle(z.real, z.imag, order[start : start + lanes]))


def load_pairs(first: Pointer, lanes: int, backward: bool = False) -> Complex:
    low, high = first.load(lanes), (first + lanes).load(lanes)
    orders = (range(part, 2 * lanes, 2)[:: -1 if backward else 1] for part in (0, 1))
    return Complex(*(b.shuffle(low, high, order) for order in orders))


def _unpack(z: Tile, half: Dim, roots: Tile, is_inverse: bool) -> None:
    """Turn the transform of `x[::2] + 1j * x[1::2]` into that of `x`, in place, or back."""
    for k in Span.whole(half // 2 + 1).each():
        near, far, root = z[k], z[half - k].conj(), roots[k].times_i()
        if is_inverse:
            even, odd = near + far, (near - far) * root
        else:
            even, odd = (near + far).scaled(0.5), (near - far) * root.scaled(-0.5)
        z[half - k], z[k] = (even - odd).conj(), even + odd


def _pass(x: Tile, y: Tile, roots: Pointer, radix: Dim, groups: Dim, run: Dim, step: Dim) -> None:
    """`y[j, q, k] = root(j * q) * sum(x[p, j, k] * root(p * q * groups) for p in range(radix))`,
    for `j` in `groups` and `k` in `run`."""
    table = Tile(roots, 1)

    def root(number: Dim) -> Complex:
        return table[number * run * step]

    def turn(number: Dim) -> Complex:
        return root(number * groups)

    butterfly: Callable[[_Element], Iterable[tuple[Dim, Complex]]]
    if radix in (2, 4):
        butterfly = _radix_2 if radix == 2 else partial(_radix_4, turn(1).imag)
    else:
        butterfly = partial(_odd_radix, radix, turn)

    def butterflies(j: Dim) -> None:
        hoisted = range(1, radix) if j != 0 and isinstance(radix, int) else ()
        twiddles: dict[Dim, Complex] = {q: root(j * q) for q in hoisted}
        for k in Span.whole(run).each():
            inputs = Tile(x.vector(2 * (j * run + k)), x.lanes)
            outputs = Tile(y.vector(2 * (j * radix * run + k)), x.lanes)
            element = cache(lambda p, inputs=inputs: inputs[p * groups * run])
            for q, value in butterfly(element):
                is_plain = j == 0 or q == 0
                outputs[q * run] = value if is_plain else value * (twiddles.get(q) or root(j * q))

    butterflies(0)  # Its twiddles are 1.
    for j in Span(1, groups, groups).each():
        butterflies(j)


_Element = Callable[[Dim], Complex]


def _radix_2(x: _Element) -> Iterable[tuple[Dim, Complex]]:
    return enumerate([x(0) + x(1), x(0) - x(1)])


def _radix_4(sign: Value, x: _Element) -> Iterable[tuple[Dim, Complex]]:
    evens, odds, near, far = x(0) + x(2), x(1) + x(3), x(0) - x(2), (x(1) - x(3)).times_i()
    first, third = near.plus_scaled(far, sign), near.plus_scaled(far, -sign)
    return enumerate([evens + odds, first, evens - odds, third])


def _odd_radix(radix: Dim, turn: _Element, x: _Element) -> Iterator[tuple[Dim, Complex]]:
    """The outputs `q` and `radix - q` share their products, with the opposite sign of the sines."""

    def first_half() -> Iterable[Dim]:
        stop = radix // 2 + 1
        return range(1, stop) if isinstance(stop, int) else Span(1, stop, radix).each()

    total = _Sum(x(0))
    for p in first_half():
        total.value += x(p) + x(radix - p)
    yield 0, total.value
    zero = b.constant(0, x(0).real.dtype, x(0).real.lanes)
    for q in first_half():
        cosines, sines, angle = _Sum(x(0)), _Sum(Complex(zero, zero)), b.Alloca(b.number(0))
        for p in first_half():
            ahead = angle.value + q  # It is `p * q % radix`, without a division.
            angle.value = b.select(ahead < radix, ahead, ahead - radix)
            root, even, odd = (
                turn(b.variable(angle.value)),
                x(p) + x(radix - p),
                x(p) - x(radix - p),
            )
            cosines.value = cosines.value.plus_scaled(even, root.real)
            sines.value = sines.value.plus_scaled(odd, root.imag)
        yield q, cosines.value + sines.value.times_i()
        yield radix - q, cosines.value - sines.value.times_i()


class _Sum:
    """A mutable complex variable."""

    def __init__(self, first: Complex) -> None:
        self._real, self._imag = b.Alloca(first.real), b.Alloca(first.imag)

    @property
    def value(self) -> Complex:
        return Complex(self._real.value, self._imag.value)

    @value.setter
    def value(self, value: Complex) -> None:
        self._real.value, self._imag.value = value.real, value.imag
