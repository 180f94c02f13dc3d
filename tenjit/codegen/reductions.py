"""A running sum, product, maximum or minimum, in registers.

The loops and passes of a group with reductions.

A *row* is the elements that differ only along the reduced axes. The kernel passes over a row once
for each reduction, and once more if it has results of the row's size.

The arithmetic of pooling and depthwise convolution, and of groups nearly as narrow.

A few neighbouring pixels are computed together. Their windows overlap, so one load serves several
of them, and their independent sums hide the latency of an FMA.
"""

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
    """The type in which a result waits in memory for its epilogue, with nothing rounded off."""
    return b.BYTE if dtype == BOOL else widened(dtype)


class Accumulator:
    """It keeps a partial result for each width of vector that it may be given."""

    def __init__(self, op: ops.Combining, dtype: DType, target: Processor, *widths: int) -> None:
        self.op, self.dtype, self.target = op, widened(dtype), target
        neutral = op.neutral(dtype)
        self._cells = {width: b.Alloca(b.constant(neutral, self.dtype, width)) for width in widths}

    def combine(self, x: Value, y: Value) -> Value:
        dtype = self.dtype
        return elementwise.lower(self.op.combiner, [x, y], [dtype, dtype], dtype, self.target)

    def add(self, value: Value) -> None:
        cell = self._cells[value.lanes]
        cell.value = self.combine(cell.value, value)

    def add_product(self, x: Value, y: Value) -> None:
        cell = self._cells[x.lanes]
        cell.value = b.fma(x, y, cell.value)

    def add_all(self, other: "Accumulator") -> None:
        for width in other._cells:
            self.add(other._content(width))

    def add_seldom(self, value: Value) -> None:
        """Like `add`, but to the scalar, which leaves the vector registers to others."""
        self.add(self._fold(value, 1))

    def resume(self, value: Value) -> None:
        """Start again from a result that waited in memory."""
        self._cells[value.lanes].value = value.astype(self.dtype)

    def partials(self) -> list[Value]:
        """All that was added: in the narrowest vector, and then in a scalar, where it has each."""
        cells = [self._content(width) for width in sorted(self._cells, reverse=True)]
        vectors = [cell for cell in cells if cell.lanes > 1]
        return ([self._merge(vectors)] if vectors else []) + cells[len(vectors) :]

    def result(self, lanes: int) -> Value:
        """All that was added, folded down to `lanes` lanes."""
        return self._fold(self._merge(self.partials()), lanes)

    def _content(self, width: int) -> Value:
        return self._cells[width].value

    def _merge(self, widest_first: list[Value]) -> Value:
        return reduce(lambda x, y: self.combine(self._fold(x, y.lanes), y), widest_first)

    def _fold(self, value: Value, lanes: int) -> Value:
        while value.lanes > lanes:
            halves = range(value.lanes // 2), range(value.lanes // 2, value.lanes)
            value = self.combine(*(b.shuffle(value, value, half) for half in halves))
        return value


class FloatExtreme(Accumulator):
    """A maximum or minimum that notes NaNs on the side, so that the rest is one instruction."""

    def __init__(self, op: ops.Combining, dtype: DType, target: Processor, *widths: int) -> None:
        super().__init__(op, dtype, target, *widths)
        self._bits = np.dtype(f"i{self.dtype.itemsize}")
        self._nans = {width: b.Alloca(b.constant(0, self._bits, width)) for width in widths}

    def add(self, value: Value) -> None:
        cell, nans = self._cells[value.lanes], self._nans[value.lanes]
        cell.value = (b.larger if self.op.kind == "max" else b.smaller)(value, cell.value)
        nans.value |= -b.isnan(value).astype(self._bits)

    def _content(self, width: int) -> Value:
        bits = self._cells[width].value.bitcast(self._bits) | self._nans[width].value
        return bits.bitcast(self.dtype)  # With all bits set, it is NaN.


class RowPasses:
    def __init__(self, group: Group, anchor: Tensor) -> None:
        assert isinstance(anchor.op, ops.Reduce)
        self.everywhere = indexing.identity(group.domain)
        self.reduced = {self.everywhere[axis] for axis in anchor.op.axes}
        self.reductions = [m for m in group.members if isinstance(m.op, ops.Reduce)]
        self.wide_results = [n for n, (_, at) in enumerate(group.stores) if self.varies(at)]
        #: The elements that each pass asks for.
        self.passes = [[(r.operands[0], self.everywhere)] for r in self.reductions]
        self.passes += [[group.stores[n] for n in self.wide_results]] if self.wide_results else []

        loads = group.load_offsets([root for roots in self.passes for root in roots] + group.stores)
        loads.sort(key=lambda load: len(dims.variables(load[1])), reverse=True)
        offsets = [offset for _, offset in loads] + group.store_offsets()
        self.nest = nest = LoopNest.plan(group.domain, offsets, self.reduced)
        #: Those of all loads and stores, in terms of the loops.
        self.offsets = [dims.substitute(offset, nest.axes) for offset in offsets]
        self.outer = [loop for loop in nest.loops if loop not in nest.reduced]
        self.inner = [loop for loop in nest.loops if loop in nest.reduced]
        self.length = dims.product(loop.extent for loop in self.inner)

    def varies(self, position: Position) -> bool:
        return not dims.variables(*position).isdisjoint(self.reduced)

    def store_row_results(self, elements: Elements, row: Point) -> None:
        for result in range(len(elements.group.results)):
            if result not in self.wide_results:
                elements.store(result, self.nest.point(row))


#: A wider window is looped over, for one pixel at a time.
WIDEST_UNROLLED = 9


class Window:
    #: Whether a run may reach past the end of the result's row.
    overhangs = True

    def __init__(self, anchor: Tensor, most_pixels: int) -> None:
        assert isinstance(anchor.op, ops.Sliding)
        self.anchor, self.op, self.x = anchor, anchor.op, anchor.operands[0]
        pool = self.op if isinstance(self.op, ops.Pool) else None
        self.extents = pool.window if pool else anchor.operands[1].shape[:-2]
        self.combining = pool or ops.Reduce("sum", ())
        self.unrolled = dims.estimate(self.extents[-1]) <= WIDEST_UNROLLED
        #: How many pixels make a run. A fixed width is shared out evenly.
        self.pixels = most_pixels if self.unrolled else 1
        if isinstance(width := anchor.shape[-2], int):
            self.pixels = -(-width // -(-width // self.pixels))

    def corner(self, pixel: Position) -> list[Dim]:
        return [at * n - pad for at, n, pad in zip(pixel, self.op.strides, self.op.pad_before)]

    def totals(self, elements: Elements, image: Dim, first: Position, channel: Dim) -> list[Value]:
        """The results for the run of pixels from `first` on. Those past the edge are unused."""
        op, lanes, corner = self.op, b.lane_count(channel), self.corner(first)
        totals = [
            Accumulator(self.combining, self.x.dtype, elements.target, lanes)
            for _ in range(self.pixels)
        ]
        for outer, last in self._taps(corner):
            above = [start + t * step for start, t, step in zip(corner, outer, op.dilations)]
            for member, source, order in self._sources(channel):
                read = cache(
                    partial(self._read, elements, (image, *above, corner[-1]), source, order)
                )
                for tap, pixel in product(last, range(self.pixels)):
                    value = read(tap * op.dilations[-1] + pixel * op.strides[-1])
                    if isinstance(op, ops.Conv):
                        place = (*outer, tap, member, channel)
                        weight = elements.value(self.anchor.operands[1], place)
                        totals[pixel].add_product(value, weight)
                    else:
                        totals[pixel].add(value)
        return [total.result(lanes) for total in totals]

    def _sources(self, channel: Dim) -> Iterator[tuple[Dim, Dim, Sequence[int]]]:
        """For each channel of a group: its number, what to load, and the lane that each lane takes.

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
            for turn in Span.whole(size).each():
                yield turn, b.first_lane(channel) // size * size + turn, range(lanes)

    def _read(
        self, elements: Elements, corner: Position, source: Dim, order: Sequence[int], shift: Dim
    ) -> Value:
        op, size, row, column = self.op, self.x.shape[-2], corner[:-1], corner[-1] + shift
        last = (self.pixels - 1) * op.strides[-1] + (self.extents[-1] - 1) * op.dilations[-1]
        margins = shift - op.pad_before[-1], last - shift - op.pad_after[-1]
        if not self.overhangs and all(map(dims.is_nonnegative, margins)):
            place = b.named(column, size)
            value = elements.value(self.x, (*row, place, source)).splat(len(order))
        else:
            within = b.named(dims.minimum(dims.maximum(column, 0), size - 1), size)
            # A variable of this scope, or the load would be hoisted past the test for an empty row.
            place = b.variable(b.number(within), size)
            value = elements.value(self.x, (*row, place, source)).splat(len(order))
            if (op.pad_before[-1], op.pad_after[-1]) != (0, 0):
                value = self._unless_padding(value, column, within)
        return value if isinstance(order, range) else b.shuffle(value, value, order)

    def _unless_padding(self, value: Value, column: Dim, within: Dim) -> Value:
        neutral, bits = self.combining.neutral(self.x.dtype), np.dtype(f"i{value.dtype.itemsize}")
        if neutral != 0 or value.dtype not in FLOATS:
            return b.select(b.number(within).eq(b.number(column)), value, neutral)
        with b.hoisted(b.depth_of(column)):  # Of a select, LLVM would make a branch.
            mask = -b.number(within).eq(b.number(column)).astype(bits).splat(value.lanes)
        return (value.bitcast(bits) & mask).bitcast(value.dtype)

    def _taps(self, corner: list[Dim]) -> Iterator[tuple[Sequence[Dim], Sequence[Dim]]]:
        """A row of the window, and places along it. Loops skip the padding; unrolling does not."""
        spans = []
        for axis, extent in enumerate(self.extents[: -1 if self.unrolled else None]):
            start, step, size = corner[axis], self.op.dilations[axis], self.x.shape[axis + 1]
            first = dims.maximum(dims.ceildiv(-start, step), 0)
            last = dims.minimum(dims.ceildiv(size - start, step), extent)
            spans.append(Span(first, last, extent))
        if not self.unrolled:
            yield from ((taps[:-1], taps[-1:]) for taps in nested(spans))
            return
        # Padding reads the nearest pixel and discards it, so there has to be one.
        with b.when(b.number(self.x.shape[-2]) > 0):
            yield from ((taps, range(dims.estimate(self.extents[-1]))) for taps in nested(spans))
