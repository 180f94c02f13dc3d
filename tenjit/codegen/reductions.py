"""What both devices' reductions share: accumulators, row passes and sliding windows."""

from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from itertools import product

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen import elementwise
from tenjit.codegen.builder import Value
from tenjit.codegen.elements import Elements, Point
from tenjit.codegen.loops import LoopNest, Span, nested
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import Group
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import BOOL, FLOATS, DType, widened
from tenjit.target import Processor


def spill_dtype(dtype: DType) -> DType:
    """The type in which an accumulator is stored in memory without rounding."""
    return b.BYTE if dtype == BOOL else widened(dtype)


class Accumulator:
    """A running sum, product, maximum or minimum, in registers.

    It keeps a partial result for each vector width in `widths`, so that a vector loop and its
    remainder loops can all add to it.
    """

    def __init__(self, op: ops.Combining, dtype: DType, target: Processor, *widths: int) -> None:
        self.op, self.dtype, self.target = op, widened(dtype), target
        neutral = op.neutral(dtype)
        self._partials = {
            width: b.Alloca(b.constant(neutral, self.dtype, width)) for width in widths
        }

    def combine(self, x: Value, y: Value) -> Value:
        dtype = self.dtype
        return elementwise.lower(self.op.combiner, [x, y], [dtype, dtype], dtype, self.target)

    def add(self, value: Value) -> None:
        running = self._partials[value.lanes]
        running.value = self.combine(running.value, value)

    def add_product(self, x: Value, y: Value) -> None:
        running = self._partials[x.lanes]
        running.value = b.fma(x, y, running.value)

    def add_all(self, other: "Accumulator") -> None:
        for width in other._partials:
            self.add(other._content(width))

    def add_seldom(self, value: Value) -> None:
        """Like `add`, but into the scalar partial result, which saves a vector register."""
        self.add(self._fold(value, 1))

    def resume(self, value: Value) -> None:
        """Continue from a partial result that was stored in memory."""
        self._partials[value.lanes].value = value.astype(self.dtype)

    def partials(self) -> list[Value]:
        """The partial results that exist: a vector of the narrowest width, then a scalar."""
        values = [self._content(width) for width in sorted(self._partials, reverse=True)]
        vectors = [value for value in values if value.lanes > 1]
        return ([self._merge(vectors)] if vectors else []) + values[len(vectors) :]

    def result(self, lanes: int) -> Value:
        """The result, reduced across lanes until `lanes` are left."""
        return self._fold(self._merge(self.partials()), lanes)

    def _content(self, width: int) -> Value:
        return self._partials[width].value

    def _merge(self, widest_first: list[Value]) -> Value:
        return reduce(lambda x, y: self.combine(self._fold(x, y.lanes), y), widest_first)

    def _fold(self, value: Value, lanes: int) -> Value:
        while value.lanes > lanes:
            halves = range(value.lanes // 2), range(value.lanes // 2, value.lanes)
            value = self.combine(*(b.shuffle(value, value, half) for half in halves))
        return value


class FloatExtreme(Accumulator):
    """A float maximum or minimum. It tracks NaNs in a mask, so a comparison is one instruction."""

    def __init__(self, op: ops.Combining, dtype: DType, target: Processor, *widths: int) -> None:
        super().__init__(op, dtype, target, *widths)
        self._bits = np.dtype(f"i{self.dtype.itemsize}")
        self._nans = {width: b.Alloca(b.constant(0, self._bits, width)) for width in widths}

    def add(self, value: Value) -> None:
        running, nans = self._partials[value.lanes], self._nans[value.lanes]
        running.value = (b.larger if self.op.kind == "max" else b.smaller)(value, running.value)
        nans.value |= -b.isnan(value).astype(self._bits)

    def _content(self, width: int) -> Value:
        bits = self._partials[width].value.bitcast(self._bits) | self._nans[width].value
        return bits.bitcast(self.dtype)  # With all bits set, it is NaN.


class RowPasses:
    """The loop structure of a group with reductions, such as a softmax or a layer norm.

    A *row* is the set of elements that differ only along the reduced axes. The kernel makes one
    pass over a row for each reduction, and one more if it has *wide* results, which vary along the
    row.
    """

    def __init__(self, group: Group, anchor: Tensor) -> None:
        assert isinstance(anchor.op, ops.Reduce)
        self.everywhere = indexing.identity(group.domain)
        self.reduced = {self.everywhere[axis] for axis in anchor.op.axes}
        self.reductions = [m for m in group.members if isinstance(m.op, ops.Reduce)]
        self.wide_results = [n for n, (_, at) in enumerate(group.stores) if self.varies(at)]
        #: For each pass, the tensors that it computes and their positions.
        self.passes = [[(r.operands[0], self.everywhere)] for r in self.reductions]
        self.passes += [[group.stores[n] for n in self.wide_results]] if self.wide_results else []

        loads = group.load_offsets([root for roots in self.passes for root in roots] + group.stores)
        loads.sort(key=lambda load: len(dims.variables(load[1])), reverse=True)
        offsets = [offset for _, offset in loads] + group.store_offsets()
        self.nest = nest = LoopNest.plan(group.domain, offsets, self.reduced)
        #: The offsets of all loads and stores, in terms of the loops.
        self.offsets = [dims.substitute(offset, nest.axes) for offset in offsets]
        self.outer = [loop for loop in nest.loops if loop not in nest.reduced]
        self.inner = [loop for loop in nest.loops if loop in nest.reduced]
        self.length = dims.product(loop.extent for loop in self.inner)

    def varies(self, position: Position) -> bool:
        return not dims.variables(*position).isdisjoint(self.reduced)

    def store_row_results(self, elements: Elements, row: Point) -> None:
        """Store the results that have one element for each row."""
        for result in range(len(elements.group.results)):
            if result not in self.wide_results:
                elements.store(result, self.nest.point(row))


#: A wider window is looped over, for one pixel at a time.
WIDEST_UNROLLED = 9


class Window:
    """The arithmetic of pooling, and of convolutions with few channels in a group (depthwise).

    A *run* of neighbouring output pixels is computed together. Their windows overlap, so one load
    serves several of them, and their independent sums hide the latency of an FMA.
    """

    #: Whether a run may reach past the end of the result's row.
    overhangs = True

    def __init__(self, anchor: Tensor, most_pixels: int) -> None:
        assert isinstance(anchor.op, ops.Sliding)
        self.anchor, self.op, self.x = anchor, anchor.op, anchor.operands[0]
        pool = self.op if isinstance(self.op, ops.Pool) else None
        self.extents = pool.window if pool else anchor.operands[1].shape[:-2]
        self.combining = pool or ops.Reduce("sum", ())
        self.unrolled = dims.estimate(self.extents[-1]) <= WIDEST_UNROLLED
        #: The pixels in a run. A constant width is divided into runs evenly.
        self.pixels = most_pixels if self.unrolled else 1
        if isinstance(width := anchor.shape[-2], int):
            self.pixels = -(-width // -(-width // self.pixels))

    def corner(self, pixel: Position) -> list[Dim]:
        """The input coordinates at which the window of an output pixel starts."""
        return [at * n - pad for at, n, pad in zip(pixel, self.op.strides, self.op.pad_before)]

    def totals(self, elements: Elements, image: Dim, first: Position, channel: Dim) -> list[Value]:
        """The results for the run that starts at pixel `first`. Any past the edge are unused."""
        op, lanes, corner = self.op, b.lane_count(channel), self.corner(first)
        totals = [
            Accumulator(self.combining, self.x.dtype, elements.target, lanes)
            for _ in range(self.pixels)
        ]
        for outer, last in self._taps(corner):
            above = [at + t * dilation for at, t, dilation in zip(corner, outer, op.dilations)]
            row_start = (image, *above, corner[-1])
            for member, source, order in self._sources(channel):
                read = cache(partial(self._read, elements, row_start, source, order))
                for tap, pixel in product(last, range(self.pixels)):
                    value = read(tap * op.dilations[-1] + pixel * op.strides[-1])
                    if isinstance(op, ops.Conv):
                        at = (*outer, tap, member, channel)
                        weight = elements.value(self.anchor.operands[1], at)
                        totals[pixel].add_product(value, weight)
                    else:
                        totals[pixel].add(value)
        return [total.result(lanes) for total in totals]

    def _sources(self, channel: Dim) -> Iterator[tuple[Dim, Dim, Sequence[int]]]:
        """For each input channel of a group: its number, the channel to load, and a lane shuffle.

        Where a vector spans several groups, it is loaded whole and shuffled within each.
        """
        lanes, channels = b.lane_count(channel), self.x.shape[-1]
        depth = channels // self.op.groups if isinstance(self.op, ops.Conv) else 1
        if depth == 1:
            filters = self.anchor.shape[-1] // channels if isinstance(self.op, ops.Conv) else 1
            yield 0, channel // filters, range(lanes)
        elif (size := dims.estimate(depth)) < lanes:
            for member in range(size):
                yield member, channel, [lane - lane % size + member for lane in range(lanes)]
        else:
            for index in Span.whole(size).each():
                yield index, b.first_lane(channel) // size * size + index, range(lanes)

    def _read(
        self, elements: Elements, corner: Position, source: Dim, order: Sequence[int], shift: Dim
    ) -> Value:
        """Load the input pixel `shift` columns from `corner`. Padding gives the neutral element."""
        op, size, row, column = self.op, self.x.shape[-2], corner[:-1], corner[-1] + shift
        last = (self.pixels - 1) * op.strides[-1] + (self.extents[-1] - 1) * op.dilations[-1]
        margins = shift - op.pad_before[-1], last - shift - op.pad_after[-1]
        if not self.overhangs and all(map(dims.is_nonnegative, margins)):
            value = elements.value(self.x, (*row, b.named(column, size), source)).splat(len(order))
        else:
            within = b.named(dims.minimum(dims.maximum(column, 0), size - 1), size)
            # A variable of this scope, or the load would be hoisted past the test for an empty row.
            clamped = b.variable(b.number(within), size)
            value = elements.value(self.x, (*row, clamped, source)).splat(len(order))
            if (op.pad_before[-1], op.pad_after[-1]) != (0, 0):
                value = self._unless_padding(value, column, within)
        return value if isinstance(order, range) else b.shuffle(value, value, order)

    def _unless_padding(self, value: Value, column: Dim, within: Dim) -> Value:
        neutral, bits = self.combining.neutral(self.x.dtype), np.dtype(f"i{value.dtype.itemsize}")
        if neutral != 0 or value.dtype not in FLOATS:
            return b.select(b.number(within).eq(b.number(column)), value, neutral)
        with b.hoisted(b.depth_of(column)):  # LLVM would turn a select into a branch.
            mask = -b.number(within).eq(b.number(column)).astype(bits).splat(value.lanes)
        return (value.bitcast(bits) & mask).bitcast(value.dtype)

    def _taps(self, corner: list[Dim]) -> Iterator[tuple[Sequence[Dim], Sequence[Dim]]]:
        """Yield the outer coordinates of each row of the window, and the taps along that row. Loops
        skip the padding, but an unrolled row includes it."""
        spans = []
        for axis, extent in enumerate(self.extents[: -1 if self.unrolled else None]):
            start, dilation, size = corner[axis], self.op.dilations[axis], self.x.shape[axis + 1]
            first = dims.maximum(dims.ceildiv(-start, dilation), 0)
            last = dims.minimum(dims.ceildiv(size - start, dilation), extent)
            spans.append(Span(first, last, extent))
        if not self.unrolled:
            yield from ((taps[:-1], taps[-1:]) for taps in nested(spans))
            return
        # Padding reads the nearest pixel and discards it, so there has to be one.
        with b.when(b.number(self.x.shape[-2]) > 0):
            yield from ((taps, range(dims.estimate(self.extents[-1]))) for taps in nested(spans))
