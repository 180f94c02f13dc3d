"""The arithmetic of pooling and depthwise convolution, and of groups nearly as narrow.

A few neighbouring pixels are computed together. Their windows overlap, so one load serves several
of them, and their independent sums hide the latency of an FMA.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.accumulator import Accumulator
from tenjit.codegen.builder import Value
from tenjit.codegen.elements import Elements
from tenjit.codegen.span import Span, nested
from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import FLOATS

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
