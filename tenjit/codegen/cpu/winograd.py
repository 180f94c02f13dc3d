"""The three transforms of Winograd's F(4, 3), along one axis or two, in vectors across channels.

Four results of a three-tap filter are coefficients of a product of polynomials, which its values
at six *points* determine: six multiplications instead of twelve, or 36 instead of 144 on two axes.
All of a model's convolutions call the same few functions from here.

How Winograd's method cuts up a convolution, and whether that pays.

The result is cut into *patches* of 4 x 4 pixels, and the window into *pieces* of 3 x 3 taps. Only
two axes are cut so. Along the others, and any with a stride, a patch and a piece are one long.

Finds the patches that Winograd's method got wrong, and convolves them directly.

The method rounds each result by the *scale* of its whole patch, where a plain sum rounds by its
own terms. So a result stands only if it, or the sum of its terms' magnitudes, is not far below
that scale. The transform tests the first. The few *suspects* that fail, mostly by cancellation, are
cleared here by their first few terms. The rest lie beside an outlier, or have only zeros to sum.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import Task
from tenjit.codegen.cpu.microkernel import Operands, Rows, Tile
from tenjit.codegen.cpu.packing import Panel
from tenjit.codegen.elementwise import from_storage, storage_dtype
from tenjit.codegen.loops import Span, nested
from tenjit.codegen.products import Convolution
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import FIXED_POINT
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import BOOL, FLOAT32, INT32, INT64, DType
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


#: What a transform costs for each vector at each point, in FMAs.
PIXEL_COST, FILTER_COST, RESULT_COST = 9, 5, 7
#: The products are shallow, and so further from the peak than a direct convolution's.
SLOWER = 1.2


@dataclass(frozen=True)
class Axis:
    """An axis of the result, cut into patches. A patch's pixels are a dilation apart."""

    size: Dim
    window: int
    stride: int
    dilation: int
    before: Dim
    #: The sizes of a patch, of a piece and of their transforms; all 1 if it is not transformed.
    results: int = 1
    taps: int = 1
    points: int = 1

    @property
    def patches(self) -> Dim:
        return dims.ceildiv(self.size, self.results * self.dilation) * self.dilation

    @property
    def pieces(self) -> int:
        return -(-self.window // self.taps)

    def first(self, patch: Dim) -> Dim:
        return patch // self.dilation * self.results * self.dilation + patch % self.dilation

    def pixels(self, patch: Dim) -> Span:
        """Those of the patch's that are inside the result."""
        left = dims.ceildiv(dims.maximum(self.size - self.first(patch), 0), self.dilation)
        return Span(0, dims.minimum(left, self.results), self.results)

    def under(self, patch: Dim, piece: Dim, point: Dim) -> Dim:
        reach = (piece * self.taps + point) * self.dilation
        return self.first(patch) * self.stride + reach - self.before


def cut(product: Convolution) -> list[Axis]:
    op, window = product.op, map(dims.estimate, product.window)
    sizes = product.anchor.shape[1:-1]
    axes = list(map(Axis, sizes, window, op.strides, op.dilations, op.pad_before))
    suited = [n for n, axis in enumerate(axes) if axis.stride == 1 and axis.window >= TAPS]
    for n in suited[-2:]:
        axes[n] = replace(axes[n], results=RESULTS, taps=TAPS, points=POINTS)
    return axes


def patch_count(product: Convolution) -> Dim:
    return dims.product([product.anchor.shape[0], *(axis.patches for axis in cut(product))])


def pays(product: Convolution, lanes: int) -> bool:
    """Whether it takes fewer FMAs, transforms included, than the direct way."""
    axes, channels = cut(product), dims.estimate(product.depth)
    patches = dims.estimate(patch_count(product))
    depth = channels * math.prod(axis.pieces for axis in axes)
    vectors = -(-dims.estimate(product.columns) // lanes)
    transforms = PIXEL_COST * depth // math.gcd(channels, lanes) + RESULT_COST * vectors
    each_point = patches * transforms + (patches + FILTER_COST) * depth * vectors
    direct = dims.estimate(product.rows) * product.taps * channels * vectors
    return SLOWER * math.prod(axis.points for axis in axes) * each_point < direct


#: The share of the scale that a suspect's terms must reach.
LEAST_TERMS = 1 / 2


class Fallback:
    """For one strip of filters. It packs weights as it needs them, `steps` channels at a time."""

    def __init__(
        self, task: Task, product: Convolution, tile: Tile, steps: int, strip: Dim, panels: int
    ) -> None:
        self.task, self.product, self.tile, self.steps = task, product, tile, steps
        self.axes, self.first, self.panels = cut(product), strip * panels, panels
        self.sizes = tuple(axis.results for axis in self.axes)
        #: For each panel, 1 if it has a fixed-point filter, and so is always convolved directly.
        self.exact = b.stack_array(INT64, panels)
        #: The magnitude of one weight of each filter.
        self.weights = task.scratch(FLOAT32, panels * tile.width)
        for at in Span.whole(panels * tile.width).vectors(task.target.lanes(FLOAT32)):
            self.weights[at] = 0
        for panel, filters in self._panels():
            self.exact[panel] = 0
            for filter in filters.each():
                exact, self.weights[filter - self.first * tile.width] = self._scan(filter)
                self.exact[panel] |= exact.astype(INT64)

    def repair(self, cell: Position, patch: Patch) -> None:
        """`cell` is the patch's image, and its place along each axis."""
        for panel, filters in self._panels():
            wrong = b.Alloca(self.exact[panel].ne(0))
            for filter in filters.each():
                at = filter - self.first * self.tile.width
                suspects = patch.suspects[at].astype(INT64)
                with b.loop_while(lambda bits: bits.ne(0), [suspects]) as left:
                    (bits,) = left.carry
                    number = b.variable(b.apply("math.cttz", bits), math.prod(self.sizes))
                    pixel = self._pixel(cell, number)
                    with b.when(~wrong.value & _inside(pixel, self.product.anchor.shape)):
                        wrong.value = ~self._reaches(pixel, filter, patch.scales[at] * LEAST_TERMS)
                    left.carry = [bits & (bits - 1)]
            with b.when(wrong.value):
                self._convolve(cell, filters, patch.results + panel * self.tile.width)

    def _panels(self) -> Iterator[tuple[Dim, Span]]:
        for panel in Span.whole(self.panels).each():
            yield panel, Span.block(self.first + panel, self.tile.width, self.product.columns)

    def _pixel(self, cell: Position, number: Dim) -> Position:
        places = zip(self.axes, cell[1:], indexing.unravel(number, self.sizes))
        return cell[0], *(axis.first(n) + at * axis.dilation for axis, n, at in places)

    def _weight(self, tap: Dim, channel: Dim, filter: Dim) -> Value:
        product = self.product
        position = *indexing.unravel(tap, product.window), channel, filter
        return self.task.value(product.right, position)

    def _scan(self, filter: Dim) -> tuple[Value, Value]:
        """Whether it is fixed-point, and the largest magnitude up to the first weight that is not.

        A filter of zeros does not count, as it is exact either way.
        """
        whole, most = b.Alloca(b.constant(True, BOOL)), b.Alloca(b.constant(0, FLOAT32))
        for tap in _while(lambda: whole.value, self.product.taps):
            for channel in _while(lambda: whole.value, self.product.depth):
                size = abs(self._weight(tap, channel, filter))
                units = b.smaller(size / FIXED_POINT, 2.0**23)
                whole.value = (units + 2.0**23 - 2.0**23).eq(units)
                most.value = b.larger(size, most.value)
        return whole.value & (most.value > 0), most.value

    def _reaches(self, pixel: Position, filter: Dim, bound: Value) -> Value:
        """Whether the magnitudes of a result's terms add up to `bound`. Never to a NaN."""
        product, total = self.product, b.Alloca(b.constant(0, FLOAT32))
        for tap in _while(lambda: total.value < bound, product.taps):
            under = product.under(pixel, tap)
            with b.when(_inside(under, product.left.shape)):
                run = self.task.address(product.left, (*under, 0))
                for channel in _while(lambda: total.value < bound, product.depth):
                    total.value += abs(run[channel] * self._weight(tap, channel, filter))
        return total.value >= bound

    def _convolve(self, cell: Position, filters: Span, out: Pointer) -> None:
        task, product, tile = self.task, self.product, self.tile
        panel, table = Panel(task, FLOAT32, self.steps, tile.width), tile.new_table()
        zeros = task.kernel.program.data(bytes(self.steps * FLOAT32.itemsize)).address
        blocks, pitch = dims.ceildiv(product.depth, self.steps), self.panels * tile.width
        for block, tap in nested(map(Span.whole, (blocks, product.taps))):
            channels = Span.block(block, self.steps, product.depth)
            panel.fill(channels, filters, partial(self._weight, tap), by_column=False)
            for line in Span.whole(math.prod(self.sizes) // RESULTS).each():
                for row in Span.whole(RESULTS).each():
                    under = product.under(self._pixel(cell, line * RESULTS + row), tap)
                    run = task.address(product.left, (*under, 0)) + channels.start
                    table[row] = b.select(_inside(under, product.left.shape), run.address, zeros)
                rows, sums = Rows(table, 1, channels.length), out + line * RESULTS * pitch
                tile.multiply(
                    RESULTS, RESULTS, Operands(rows, panel.data, sums, pitch, block + tap)
                )


def _inside(pixel: Position, shape: dims.Shape) -> Value:
    edges = zip(map(b.number, pixel[1:]), shape[1:])
    return reduce(Value.__and__, ((at >= 0) & (at < size) for at, size in edges))


def _while(condition: Callable[[], Value], extent: Dim) -> Iterator[Dim]:
    """A loop over `range(extent)` that ends early once `condition` fails."""
    with b.loop_while(lambda n: (n < extent) & condition(), [b.number(0)]) as step:
        yield b.variable(step.carry[0], extent)
        step.carry = [step.carry[0] + 1]
