"""The arithmetic of pooling and depthwise convolution, in which each channel is on its own.

A few neighbouring pixels are computed together. Their windows overlap, so one load serves several
of them, and their independent sums hide the latency of an FMA.
"""

from collections.abc import Iterator

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.accumulator import Accumulator
from tenjit.compiler.codegen.builder import Value
from tenjit.compiler.codegen.elements import Elements
from tenjit.compiler.codegen.span import Span, sweep
from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.indexing import Position

#: A wider window is looped over, for one pixel at a time.
WIDEST_UNROLLED = 9


class Window:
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
        op, x, lanes = self.op, self.x, b.lane_count(channel)
        source = (
            channel // (self.anchor.shape[-1] // x.shape[-1])
            if isinstance(op, ops.Conv)
            else channel
        )
        totals = [
            Accumulator(self.combining, x.dtype, elements.target, lanes) for _ in range(self.pixels)
        ]
        corner = self.corner(first)
        neutral, size = self.combining.neutral(x.dtype), x.shape[-2]
        for tap in self._taps(corner):
            *above, left = (start + t * step for start, t, step in zip(corner, tap, op.dilations))
            for pixel, total in enumerate(totals):
                column = left + pixel * op.strides[-1]
                within = b.named(dims.minimum(dims.maximum(column, 0), size - 1), size)
                value = elements.value(x, (image, *above, within, source)).spread(lanes)
                if (op.pad_before[-1], op.pad_after[-1]) != (0, 0):
                    value = b.select(b.number(within).eq(b.number(column)), value, neutral)
                if isinstance(op, ops.Conv):
                    total.add_product(
                        value, elements.value(self.anchor.operands[1], (*tap, 0, channel))
                    )
                else:
                    total.add(value)
        return [total.result(lanes) for total in totals]

    def _taps(self, corner: list[Dim]) -> Iterator[Position]:
        """The places in the window. Loops skip the padding; an unrolled last axis does not."""
        spans = {}
        for axis, extent in enumerate(self.extents[: -1 if self.unrolled else None]):
            start, step, size = corner[axis], self.op.dilations[axis], self.x.shape[axis + 1]
            first = dims.maximum(dims.ceildiv(-start, step), 0)
            last = dims.minimum(dims.ceildiv(size - start, step), extent)
            spans[Index(f"tap{axis}", extent)] = Span(first, last, extent)
        if not self.unrolled:
            yield from (tuple(turns.values()) for turns in sweep(spans))
            return
        # Padding reads the nearest pixel and discards it, so there has to be one.
        with b.when(b.number(self.x.shape[-2]) > 0):
            for turns in sweep(spans):
                yield from ((*turns.values(), n) for n in range(dims.estimate(self.extents[-1])))
