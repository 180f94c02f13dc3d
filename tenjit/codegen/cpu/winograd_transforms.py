"""The three transforms of Winograd's F(4, 3), along one axis or two, in vectors across channels.

Four results of a three-tap filter are coefficients of a product of polynomials, which its values
at six *points* determine: six multiplications instead of twelve, or 36 instead of 144 on two axes.
All of a model's convolutions call the same few functions from here.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.storage import from_storage, storage_dtype
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOAT32, INT32, INT64, DType
from tenjit.target import Target

RESULTS, TAPS, POINTS = 4, 3, 6
#: The points are 0, ±P, ±Q and infinity. Their powers are exact, and as P * Q is near 1 they round
#: less than the usual 1 and 2.
P, Q = 0.625, 1.5
#: About the largest factor by which each point's product enters a result.
REACH = 1.0, 0.7, 0.7, 0.4, 0.4, 1.0
#: Along one axis, the products' magnitudes then add up to about so many times a result's.
GAIN = 8.0
#: Results of products whose magnitudes add up to less cannot overflow.
NEAR_OVERFLOW = 1e38
#: A result below this share of its patch's scale is a suspect. By chance, one in 150 is.
LEAST_RESULT = 1 / 128
#: Each pixel that is not in a corner, where only its own result meets it, enters one of these.
_WATCHED = {(1,), (1, 1), (0, 1), (1, 0), (POINTS - 1, 1), (1, POINTS - 1)}

Line = Sequence[Value]


class Patch(NamedTuple):
    """The results of one patch, as runs of filters."""

    #: A run for each pixel, all in a row.
    results: Pointer
    #: The size by which the results were rounded, or NaN if they may not be finite.
    scales: Pointer
    #: A bit for each pixel whose result is small beside the scale.
    suspects: Pointer


def _of_pixels(d: Line) -> Line:
    ends = [b.fma(d[n], (P * Q) ** 2, b.fma(d[n + 2], -P * P - Q * Q, d[n + 4])) for n in (0, 1)]
    pairs: list[Value] = []
    for point, other in (P, Q), (Q, P):
        odd, even = (b.fma(d[n], -other * other, d[n + 2]) for n in (1, 2))
        pairs += b.fma(odd, point, even), b.fma(odd, -point, even)
    return ends[0], *pairs, ends[1]


def _at_point(g: Line, number: int) -> Value:
    """The polynomial with coefficients `g`, at one of the points."""
    if number in (0, POINTS - 1):
        return g[-1 if number else 0]
    point = (P, -P, Q, -Q)[number - 1]
    return b.fma(g[1], point, b.fma(g[2], point * point, g[0]))


def _to_results(m: Line) -> Line:
    """Interpolation's divisors are applied here, as there are fewer results than weights."""
    by_p, by_q = (1 / (2 * x * x * (x * x - y * y)) for x, y in [(P, Q), (Q, P)])
    pairs = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    ends = {0: m[0] * (P * Q) ** -2, RESULTS - 1: m[-1]}
    results = []
    for power in range(RESULTS):
        (p, q), scale = pairs[power % 2], by_q * Q**power
        rest = b.fma(q, scale, ends[power]) if power in ends else q * scale
        results.append(b.fma(p, by_p * P**power, rest))
    return results


@dataclass(frozen=True)
class Transforms:
    program: b.Program
    target: Target
    #: How many axes are transformed: 1 or 2.
    rank: int
    lanes: int

    def pixels(
        self, table: Pointer, channels: Dim, out: Pointer, stride: Dim, peak: Pointer
    ) -> None:
        """From the runs of `channels` that `table` points at, to a run for each point.

        `peak` gets about the largest magnitude among those.
        """

        def body(
            table: Pointer, vectors: Value, out: Pointer, stride: Value, peak: Pointer
        ) -> None:
            apart, most = b.variable(stride), b.Alloca(b.constant(0, FLOAT32, self.lanes))
            with b.loop(0, b.variable(vectors)) as vector:
                at = vector.index * self.lanes
                for point, value in self._apply(
                    _of_pixels, lambda n: (Pointer.at(table[n], FLOAT32) + at).load(self.lanes)
                ):
                    (out + at + point * apart).store(value)
                    if divmod(point, POINTS)[-self.rank :] in _WATCHED:
                        most.value = b.larger(abs(value), most.value)
            peak.store(reduce(b.larger, most.value.unpack()))

        function = self._shared("pixels", [INT64, None, FLOAT32, None, FLOAT32], body)
        function(table, channels // self.lanes, out, stride, peak)

    def filters(
        self,
        table: Pointer,
        stored: DType,
        rows: tuple[Dim, int, int],
        row: Dim,
        out: Pointer,
        stride: Dim,
    ) -> None:
        """From the weights of each tap in `table`, to a run for each point in one row.

        `rows` are how many rows of weights a tap has, their width, and how far apart they lie.
        """
        count, width, pitch = rows
        across = width // self.lanes

        def body(table: Pointer, row: Value, vectors: Value, out: Pointer, stride: Value) -> None:
            taps = [Pointer.at(table[n], storage_dtype(stored)) for n in range(TAPS**self.rank)]
            runs = [out + stride * point for point in range(POINTS)]
            for number in range(POINTS ** (self.rank - 1)):
                with b.when(row.eq(number)), b.loop(0, b.variable(vectors)) as vector:
                    at, line = vector.index * self.lanes, []
                    source = at + vector.index // across * (pitch - width)
                    for column in range(TAPS):
                        raw = ((tap + source).load(self.lanes) for tap in taps[column::TAPS])
                        weights = [from_storage(x, stored, self.target) for x in raw]
                        line.append(_at_point(weights, number))
                    for point, run in enumerate(runs):
                        (run + at).store(_at_point(line, point))

        name = f"filters_{stored}" + (f"_{width}_of_{pitch}" if pitch != width else "")
        function = self._shared(name, [INT64, None, None, FLOAT32, None], body)
        function(table, row, count * across, out, stride)

    def results(
        self,
        products: Pointer,
        stride: Dim,
        filters: Dim,
        peak: Pointer,
        weights: Pointer,
        out: Patch,
    ) -> None:
        """From a run of `filters` for each point.

        Huge pixels may cancel across channels, and leave no trace in the products. So the scale
        also counts the patch's `peak` times one of each filter's `weights`.
        """

        def body(stride: Value, vectors: Value, peak: Pointer, *runs: Pointer) -> None:
            apart, count = b.variable(stride), b.variable(vectors)
            with b.loop(0, count) as vector:
                first, weights, *places = (run + vector.index * self.lanes for run in runs)
                out, total = Patch(*places), b.Alloca(weights.load(self.lanes) * peak.load())

                def read(point: int) -> Value:
                    value = (first + point * apart).load(self.lanes)
                    along = divmod(point, POINTS)[-self.rank :]
                    total.value = b.fma(abs(value), math.prod(REACH[n] for n in along), total.value)
                    return value

                results = self._apply(_to_results, read)
                fits = total.value < NEAR_OVERFLOW
                scale = b.select(fits, total.value * GAIN**-self.rank, math.nan)
                least, suspects = scale * LEAST_RESULT, b.constant(0, INT32)
                for pixel, value in results:
                    (out.results + pixel * count * self.lanes).store(value)
                    suspects |= b.select(abs(value) >= least, b.constant(0, INT32), 1 << pixel)
                out.scales.store(scale)
                out.suspects.store(suspects)

        function = self._shared("results", [None, None, *[FLOAT32] * 5, INT32], body)
        function(stride, filters // self.lanes, peak, products, weights, *out)

    def _apply(
        self, step: Callable[[Line], Line], read: Callable[[int], Value]
    ) -> Iterator[tuple[int, Value]]:
        """Apply `step` along each axis, a line at a time so that few values are live.

        All is read at once. Each result, with its number, is emitted when it is asked for.
        """
        starts = range(0, POINTS**self.rank, POINTS)
        lines = [step([read(at + n) for n in range(POINTS)]) for at in starts]
        return (
            (row * len(lines[0]) + column, value)
            for column, line in enumerate(zip(*lines))
            for row, value in enumerate(step(line) if self.rank == 2 else line)
        )

    def _shared(
        self, name: str, parameters: Sequence[DType | None], body: Callable[..., None]
    ) -> b.Function:
        return self.program.shared(f"winograd_{name}_{self.rank}d_{self.lanes}", parameters, body)
