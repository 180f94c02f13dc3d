"""Winograd's F(4, 3): its tiling, its three transforms, and a fallback where it is inaccurate.

    Y = At [ sum over channels of (G g Gt) * (Bt d B) ] A      # g: 3 x 3, d: 6 x 6, Y: 4 x 4

Four outputs of a three-tap filter are coefficients of a product of polynomials, which its values at
six *points* determine. That takes six multiplications instead of twelve, or 36 instead of 144 on
two axes. `conv.py` has the loop nest, in which the sum over channels is a GEMM at each point.

The result is cut into *patches* of 4 x 4 pixels (the literature's tiles), and a larger window into
*pieces* of 3 x 3 taps. At most two axes are cut so. Along the others, and along any with a stride,
patches and pieces have length 1.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import simd
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.microkernel import Microkernel, TileOperands, new_table
from tenjit.codegen.cpu.packing import Panel
from tenjit.codegen.elementwise import from_storage, storage_dtype
from tenjit.codegen.loops import Span, nested
from tenjit.codegen.products import Convolution
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import FIXED_POINT
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import BOOL, FLOAT32, INT32, INT64, DType

OUTPUTS, TAPS, POINTS = 4, 3, 6
#: The points are 0, ±P, ±Q and infinity. Their powers are exact, and as P * Q is near 1 they round
#: less than the usual 1 and 2.
P, Q = 0.625, 1.5
#: What each transform costs for a vector at a point, in FMAs.
INPUT_COST, FILTER_COST, OUTPUT_COST = 9, 5, 7
#: The GEMMs have a small K, and so are this much slower for each FMA than a direct convolution's.
SLOWER = 1.2
#: About the largest factor by which each point's product enters an output.
POINT_WEIGHTS = 1.0, 0.7, 0.7, 0.4, 0.4, 1.0
#: Along one axis, the products' weighted magnitudes add up to about so many times an output's.
GAIN = 8.0
#: The outputs cannot overflow while those magnitudes add up to less than this.
NEAR_OVERFLOW = 1e38
#: An output below this fraction of its patch's scale is a suspect. By chance, one in 150 is.
LEAST_OUTPUT = 1 / 128
#: A suspect is cleared once the magnitudes of its terms add up to this fraction of the scale.
LEAST_TERMS = 1 / 2
#: So many terms are added between two comparisons, each of which may be mispredicted.
_TERMS_AT_ONCE = 16
#: The points that a patch's peak is taken over. Every input pixel enters one of them, but for the
#: corners, each of which affects only its own output.
_PEAK_POINTS = {(1,), (1, 1), (0, 1), (1, 0), (POINTS - 1, 1), (1, POINTS - 1)}

#: The values along one axis of a patch, of a piece or of their transforms.
Line = Sequence[Value]


@dataclass(frozen=True)
class PatchAxis:
    """A spatial axis of the result, cut into patches. A patch's pixels are a dilation apart."""

    size: Dim
    window: int
    stride: int
    dilation: int
    pad_before: Dim
    #: The lengths of a patch, of a piece and of their transforms: all 1 if the axis has none.
    outputs: int = 1
    taps: int = 1
    points: int = 1

    @property
    def patches(self) -> Dim:
        return dims.ceildiv(self.size, self.outputs * self.dilation) * self.dilation

    @property
    def pieces(self) -> int:
        return -(-self.window // self.taps)

    def output_pixel(self, patch: Dim, within: Dim = 0) -> Dim:
        first = patch // self.dilation * self.outputs * self.dilation + patch % self.dilation
        return first + within * self.dilation

    def input_pixel(self, patch: Dim, piece: Dim, within: Dim) -> Dim:
        offset = (piece * self.taps + within) * self.dilation
        return self.output_pixel(patch) * self.stride + offset - self.pad_before

    def pixels(self, patch: Dim) -> Span:
        """The pixels of a patch, without those that lie beyond the edge of the result."""
        left = dims.ceildiv(dims.maximum(self.size - self.output_pixel(patch), 0), self.dilation)
        return Span(0, dims.minimum(left, self.outputs), self.outputs)


def axes(product: Convolution) -> list[PatchAxis]:
    op, window = product.op, map(dims.estimate, product.window)
    sizes = product.anchor.shape[1:-1]
    spatial = list(map(PatchAxis, sizes, window, op.strides, op.dilations, op.pad_before))
    suited = [n for n, axis in enumerate(spatial) if axis.stride == 1 and axis.window >= TAPS]
    for n in suited[-2:]:
        spatial[n] = replace(spatial[n], outputs=OUTPUTS, taps=TAPS, points=POINTS)
    return spatial


def patch_count(product: Convolution) -> Dim:
    return dims.product([product.anchor.shape[0], *(axis.patches for axis in axes(product))])


def is_profitable(product: Convolution, lanes: int) -> bool:
    """Whether the method takes fewer FMAs, transforms included, than a direct convolution."""
    channels, patches = dims.estimate(product.depth), dims.estimate(patch_count(product))
    k = channels * math.prod(axis.pieces for axis in axes(product))
    vectors = -(-dims.estimate(product.columns) // lanes)
    transforms = INPUT_COST * k // math.gcd(channels, lanes) + OUTPUT_COST * vectors
    each_point = patches * transforms + (patches + FILTER_COST) * k * vectors
    direct = dims.estimate(product.rows) * product.taps * channels * vectors
    return SLOWER * math.prod(axis.points for axis in axes(product)) * each_point < direct


class OutputPatch(NamedTuple):
    """What the output transform gives for one patch and NC filters."""

    #: `[pixels, nc]`.
    outputs: Pointer
    #: For each filter, the magnitude at which its outputs were rounded. NaN if they may overflow.
    scales: Pointer
    #: For each filter, a bit for each pixel whose output is small beside the scale.
    suspects: Pointer


@dataclass(frozen=True)
class Transforms:
    """Calls of the three transforms, whose functions all of a model's convolutions share.

    Their vectors run across channels or filters.
    """

    kernel: CpuKernel
    #: How many axes are transformed: 1 or 2.
    rank: int
    lanes: int

    def input(
        self, table: Pointer, channels: Dim, out: Pointer, stride: Dim, peak: Pointer
    ) -> None:
        """`Bt d B`, from the pixels that `table` points at to a row of A for each point.

        The rows lie `stride` apart. `peak` gets about the largest magnitude in them.
        """

        def body(
            table: Pointer, vectors: Value, out: Pointer, stride: Value, peak: Pointer
        ) -> None:
            apart, most = b.variable(stride), b.Alloca(b.constant(0, FLOAT32, self.lanes))
            with b.loop(0, b.variable(vectors)) as vector:
                at = vector.index * self.lanes
                for point, value in self._along_axes(
                    _input_line, lambda n: (Pointer.at(table[n], FLOAT32) + at).load(self.lanes)
                ):
                    (out + at + point * apart).store(value)
                    if self._indices(point) in _PEAK_POINTS:
                        most.value = b.larger(abs(value), most.value)
            peak.store(simd.reduce_each([most.value], b.larger))

        self._call("input", body, table, channels // self.lanes, out, stride, peak)

    def filter(
        self,
        table: Pointer,
        stored: DType,
        layout: tuple[Dim, int, int],
        row: Dim,
        out: Pointer,
        stride: Dim,
    ) -> None:
        """One `row` of `G g Gt`, from a panel for each tap in `table` to one for each point.

        `layout` is how many rows a tap's panel has, their width, and how far apart they lie.
        """
        kc, nr, ldb = layout
        across = nr // self.lanes

        def body(table: Pointer, row: Value, vectors: Value, out: Pointer, stride: Value) -> None:
            taps = [Pointer.at(table[n], storage_dtype(stored)) for n in range(TAPS**self.rank)]
            panels = [out + stride * point for point in range(POINTS)]
            for number in range(POINTS ** (self.rank - 1)):
                with b.when(row.eq(number)), b.loop(0, b.variable(vectors)) as vector:
                    at, line = vector.index * self.lanes, []
                    source = at + vector.index // across * (ldb - nr)
                    for column in range(TAPS):
                        raw = ((tap + source).load(self.lanes) for tap in taps[column::TAPS])
                        weights = [from_storage(x, stored, self.kernel.target) for x in raw]
                        line.append(_filter_at(weights, number))
                    for point, panel in enumerate(panels):
                        (panel + at).store(_filter_at(line, point))

        name = f"filter_{stored}" + (f"_{nr}_of_{ldb}" if ldb != nr else "")
        self._call(name, body, table, row, kc * across, out, stride)

    def output(
        self, c: Pointer, stride: Dim, nc: Dim, peak: Pointer, weights: Pointer, out: OutputPatch
    ) -> None:
        """`At m A`, from a row of C for each point, `stride` apart.

        Huge pixels may cancel across channels, and leave no trace in C. So the scale also counts
        the patch's `peak` times one of each filter's `weights`.
        """

        def body(stride: Value, vectors: Value, peak: Pointer, *rows: Pointer) -> None:
            apart, count = b.variable(stride), b.variable(vectors)
            with b.loop(0, count) as vector:
                c, weights, *parts = (row + vector.index * self.lanes for row in rows)
                out, zero = OutputPatch(*parts), b.constant(0, FLOAT32, self.lanes)
                # In three chains, as one would wait on the FMAs' latency.
                totals = [weights.load(self.lanes) * peak.load(), zero, zero]

                def read(point: int) -> Value:
                    value, chain = (c + point * apart).load(self.lanes), point % len(totals)
                    weight = math.prod(POINT_WEIGHTS[n] for n in self._indices(point))
                    totals[chain] = b.fma(abs(value), weight, totals[chain])
                    return value

                outputs, total = self._along_axes(_output_line, read), reduce(Value.__add__, totals)
                scale = b.select(total < NEAR_OVERFLOW, total * GAIN**-self.rank, math.nan)
                least, suspects = scale * LEAST_OUTPUT, b.constant(0, INT32)
                for pixel, value in outputs:
                    (out.outputs + pixel * count * self.lanes).store(value)
                    suspects |= b.select(abs(value) >= least, b.constant(0, INT32), 1 << pixel)
                out.scales.store(scale)
                out.suspects.store(suspects)

        self._call("output", body, stride, nc // self.lanes, peak, c, weights, *out)

    def _along_axes(
        self, transform: Callable[[Line], Line], read: Callable[[int], Value]
    ) -> Iterator[tuple[int, Value]]:
        """Apply `transform` along each axis, a line at a time so that few values are live.

        Everything is read at once. Each result, with its number, is emitted when it is asked for.
        """
        starts = range(0, POINTS**self.rank, POINTS)
        lines = [transform([read(at + n) for n in range(POINTS)]) for at in starts]
        return (
            (row * len(lines[0]) + column, value)
            for column, line in enumerate(zip(*lines))
            for row, value in enumerate(transform(line) if self.rank == 2 else line)
        )

    def _call(self, name: str, body: Callable[..., None], *arguments: b.Argument) -> None:
        self.kernel.program.call(f"winograd_{name}_{self.rank}d_{self.lanes}", body, *arguments)

    def _indices(self, point: int) -> tuple[int, ...]:
        """A point's index along each transformed axis."""
        return divmod(point, POINTS)[-self.rank :]


def _input_line(d: Line) -> Line:
    """`Bt d`."""
    ends = [b.fma(d[n], (P * Q) ** 2, b.fma(d[n + 2], -P * P - Q * Q, d[n + 4])) for n in (0, 1)]
    pairs: list[Value] = []
    for point, other in (P, Q), (Q, P):
        odd, even = (b.fma(d[n], -other * other, d[n + 2]) for n in (1, 2))
        pairs += b.fma(odd, point, even), b.fma(odd, -point, even)
    return ends[0], *pairs, ends[1]


def _filter_at(g: Line, number: int) -> Value:
    """An element of `G g`: the polynomial with coefficients `g`, at one of the points."""
    if number in (0, POINTS - 1):
        return g[-1 if number else 0]
    point = (P, -P, Q, -Q)[number - 1]
    return b.fma(g[1], point, b.fma(g[2], point * point, g[0]))


def _output_line(m: Line) -> Line:
    """`At m`. It takes the interpolation's divisors from G, as outputs are fewer than weights."""
    by_p, by_q = (1 / (2 * x * x * (x * x - y * y)) for x, y in [(P, Q), (Q, P)])
    pairs = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    ends = {0: m[0] * (P * Q) ** -2, OUTPUTS - 1: m[-1]}
    outputs = []
    for power in range(OUTPUTS):
        (p, q), scale = pairs[power % 2], by_q * Q**power
        rest = b.fma(q, scale, ends[power]) if power in ends else q * scale
        outputs.append(b.fma(p, by_p * P**power, rest))
    return outputs


class Fallback:
    """Finds the patches that the method got wrong for block `jc` of filters, and redoes them.

    The method's error is relative to the *scale* of a whole patch, where a direct sum's is relative
    to its own terms. So an output stands only if it, or the sum of its terms' magnitudes, is not
    far below that scale. The output transform tests the first. The few *suspects* that fail, mostly
    by cancellation, are cleared here by their first few terms. The rest lie beside an outlier or
    have only zeros to sum, and their patches are convolved directly.
    """

    def __init__(
        self, task: Task, product: Convolution, nr: int, kc: int, jc: Dim, panels: int
    ) -> None:
        self.task, self.product, self.nr, self.kc = task, product, nr, kc
        self.first_panel, self.panels = jc * panels, panels
        self.axes = axes(product)
        self.patch_shape = tuple(axis.outputs for axis in self.axes)
        #: For each panel, 1 if it has a fixed-point filter, and so is always convolved directly.
        self.exact = b.stack_array(INT64, panels)
        #: The magnitude of one weight of each filter.
        self.weights = task.scratch(FLOAT32, panels * self.nr)
        for j in Span.whole(panels * self.nr).vectors(task.target.lanes(FLOAT32)):
            self.weights[j] = 0
        for panel, filters in self._panels():
            self.exact[panel] = 0
            for filter in filters.each():
                exact, self.weights[filter - self.first_panel * self.nr] = self._inspect(filter)
                self.exact[panel] |= exact.astype(INT64)

    def repair(self, patch: Position, out: OutputPatch) -> None:
        """Correct `out` if need be. `patch` is its image, and then its index along each axis."""
        space = self.product.anchor.shape[1:-1]
        for panel, filters in self._panels():
            wrong = b.Alloca(self.exact[panel].ne(0))
            first = panel * self.nr
            for j in _set_bits(b.lane_bits((out.suspects + first).load(self.nr).ne(0)), self.nr):
                filter = b.named(filters.start + j, self.product.columns)
                for number in _set_bits(out.suspects[first + j], math.prod(self.patch_shape)):
                    pixel, bound = self._pixel(patch, number), out.scales[first + j] * LEAST_TERMS
                    exists = in_bounds([*pixel[1:], j], [*space, filters.length])
                    with b.when(exists & ~wrong.value):
                        wrong.value = ~self._terms_reach(pixel, filter, bound)
            with b.when(wrong.value):
                self._convolve(patch, filters, out.outputs + panel * self.nr)

    def _inspect(self, filter: Dim) -> tuple[Value, Value]:
        """Whether a filter is fixed-point, and its largest magnitude up to the first weight that is
        not. A filter of zeros does not count as fixed-point, since it is exact either way."""
        fixed, most = b.Alloca(b.constant(True, BOOL)), b.Alloca(b.constant(0, FLOAT32))
        for tap in _range_while(lambda: fixed.value, self.product.taps):
            for channel in _range_while(lambda: fixed.value, self.product.depth):
                size = abs(self._weight(tap, channel, filter))
                units = b.smaller(size / FIXED_POINT, 2.0**23)
                fixed.value = (units + 2.0**23 - 2.0**23).eq(units)
                most.value = b.larger(size, most.value)
        return fixed.value & (most.value > 0), most.value

    def _terms_reach(self, pixel: Position, filter: Dim, bound: Value) -> Value:
        """Whether the magnitudes of an output's terms add up to `bound`. False if that is NaN."""
        product, total = self.product, b.Alloca(b.constant(0, FLOAT32))
        lanes = math.gcd(dims.estimate(product.depth), _TERMS_AT_ONCE)
        for tap in _range_while(lambda: total.value < bound, product.taps):
            under = product.under(pixel, tap)
            with b.when(in_bounds(under[1:], product.left.shape[1:])):
                first = self.task.address(product.left, (*under, 0))
                for vector in _range_while(lambda: total.value < bound, product.depth // lanes):
                    channel = vector * lanes + b.lanes(lanes)
                    terms = abs(first[channel] * self._weight(tap, channel, filter))
                    total.value += simd.reduce_each([terms], Value.__add__)
        return total.value >= bound

    def _convolve(self, patch: Position, filters: Span, c: Pointer) -> None:
        """Convolve one patch directly by one panel of filters, packing KC channels at a time."""
        task, product = self.task, self.product
        panel, table = Panel(task, FLOAT32, self.kc, self.nr), new_table()
        zeros = task.kernel.program.data(bytes(self.kc * FLOAT32.itemsize)).address
        k_blocks, ldc = dims.ceildiv(product.depth, self.kc), self.panels * self.nr
        for pc, tap in nested(map(Span.whole, (k_blocks, product.taps))):
            channels = Span.block(pc, self.kc, product.depth)
            panel.pack(channels, filters, partial(self._weight, tap), column_major=False)
            for ir in Span.whole(math.prod(self.patch_shape) // OUTPUTS).each():
                for i in Span.whole(OUTPUTS).each():
                    under = product.under(self._pixel(patch, ir * OUTPUTS + i), tap)
                    first = task.address(product.left, (*under, 0)) + channels.start
                    inside = in_bounds(under[1:], product.left.shape[1:])
                    table[i] = b.select(inside, first.address, zeros)
                c_tile = c + ir * OUTPUTS * ldc
                tile = TileOperands(table, channels.length, panel.data, c_tile, ldc, pc + tap)
                Microkernel(task.kernel, FLOAT32, self.nr).call(OUTPUTS, OUTPUTS, tile)

    def _panels(self) -> Iterator[tuple[Dim, Span]]:
        for panel in Span.whole(self.panels).each():
            yield panel, Span.block(self.first_panel + panel, self.nr, self.product.columns)

    def _pixel(self, patch: Position, number: Dim) -> Position:
        within = indexing.unravel(number, self.patch_shape)
        return patch[0], *map(PatchAxis.output_pixel, self.axes, patch[1:], within)

    def _weight(self, tap: Dim, channel: Dim, filter: Dim) -> Value:
        position = *indexing.unravel(tap, self.product.window), channel, filter
        return self.task.value(self.product.right, position)


def in_bounds(indices: Iterable[Dim | Value], sizes: Iterable[Dim]) -> Value:
    """Whether each index is in the range of its size."""
    pairs = zip(map(b.number, indices), sizes)
    return reduce(Value.__and__, ((index >= 0) & (index < size) for index, size in pairs))


def _range_while(condition: Callable[[], Value], extent: Dim) -> Iterator[Dim]:
    """A loop over `range(extent)` that ends early once `condition` fails."""
    with b.loop_while(lambda n: (n < extent) & condition(), [b.number(0)]) as iteration:
        yield b.variable(iteration.carry[0], extent)
        iteration.carry = [iteration.carry[0] + 1]


def _set_bits(word: Value, extent: Dim) -> Iterator[Dim]:
    """A loop over the positions of the set bits of `word`."""
    with b.loop_while(lambda bits: bits.ne(0), [word.astype(INT64)]) as iteration:
        (bits,) = iteration.carry
        yield b.variable(b.apply("math.cttz", bits), extent)
        iteration.carry = [bits & (bits - 1)]
