"""Pooling and depthwise convolution: each channel on its own, with vectors across channels.

A few neighbouring pixels are computed together. Their windows overlap, so one load serves several
of them, and their independent sums hide the latency of an FMA.
"""

from collections.abc import Iterator

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Value
from tenjit.compiler.codegen.cpu.accumulator import Accumulator, spilled
from tenjit.compiler.codegen.cpu.kernel import Kernel, Span, Task
from tenjit.compiler.codegen.cpu.nest import Blocks, sweep, vector_lanes
from tenjit.compiler.codegen.elements import point_at
from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.indexing import Position

#: The most pixels in a run.
PIXELS = 8
#: A wider window is looped over, for one pixel at a time.
WIDEST_UNROLLED = 9


def window(kernel: Kernel, anchor: Tensor) -> None:
    schedule = Window(kernel, anchor)
    kernel.phase(schedule.blocks.grid, schedule.task)


class Window:
    def __init__(self, kernel: Kernel, anchor: Tensor) -> None:
        assert isinstance(anchor.op, ops.Sliding)
        self.anchor, self.op, self.x = anchor, anchor.op, anchor.operands[0]
        pool = self.op if isinstance(self.op, ops.Pool) else None
        self.extents = pool.window if pool else anchor.operands[1].shape[:-2]
        self.combining = pool or ops.Reduce("sum", ())
        self.lanes = vector_lanes(kernel.group, kernel.target)

        *outer, width, channels = anchor.shape
        self.unrolled = dims.estimate(self.extents[-1]) <= WIDEST_UNROLLED
        self.pixels = PIXELS if self.unrolled else 1
        if isinstance(width, int):
            self.pixels = -(-width // -(-width // self.pixels))
        extents = *outer, dims.ceildiv(width, self.pixels)
        loops = [Index(f"loop{axis}", extent) for axis, extent in enumerate(extents)]
        self.blocks = Blocks.of(
            loops, work=self.pixels * channels * dims.product(self.extents) // 8
        )

    def task(self, task: Task, *cell: Dim) -> None:
        anchor, (width, channels) = self.anchor, self.anchor.shape[-2:]
        results = task.scratch(spilled(anchor.dtype), self.pixels * self.lanes)
        for turns in sweep(self.blocks.spans(cell)):
            image, *outer, run = turns.values()
            pixels = Span.block(run, self.pixels, width)
            for channel in Span.whole(channels).vectors(self.lanes):
                self._prefetch(task, image, (*outer, pixels.start + self.pixels), channel)
                totals = self._totals(task, image, (*outer, pixels.start), channel)
                # Through memory, so that the epilogue is emitted once and not for each pixel.
                count = totals[0].lanes
                for place, total in enumerate(totals):
                    (results + place * count).store(total.astype(results.dtype))
                for pixel in pixels.each():
                    total = (results + (pixel - pixels.start) * count).load(count)
                    task.give(anchor, total.astype(totals[0].dtype))
                    task.store_all(point_at(anchor.shape, (image, *outer, pixel, channel)))

    def _prefetch(self, task: Task, image: Dim, first: Position, channel: Dim) -> None:
        """Ask for a share of what the run from `first` on is the first to touch.

        The channel loop hops from pixel to pixel, which the hardware's prefetcher cannot follow.
        """
        op, lanes = self.op, b.lane_count(channel)
        if lanes == 1:
            return
        done = (
            dims.substitute(channel, dict.fromkeys(dims.variables(b.lanes(lanes)), 0)) * self.pixels
        )
        task.prefetch_results(
            point_at(self.anchor.shape, (image, *first, done)), lanes * self.pixels
        )
        *above, left = self._corner(first)
        reach = [(n - 1) * step for n, step in zip(self.extents, op.dilations)]
        *far, stride = op.strides
        for back in range(min(far[-1], dims.estimate(self.extents[-2])) if far else 1):
            row = [start + last - back for start, last in zip(above, reach)]
            position = (image, *row, left + reach[-1], done * stride)
            task.prefetch(self.x, position, lanes * self.pixels * stride)

    def _corner(self, pixel: Position) -> list[Dim]:
        return [at * n - pad for at, n, pad in zip(pixel, self.op.strides, self.op.pad_before)]

    def _totals(self, task: Task, image: Dim, first: Position, channel: Dim) -> list[Value]:
        """The results for the run of pixels from `first` on. Those past the edge are unused."""
        op, x, lanes = self.op, self.x, b.lane_count(channel)
        source = (
            channel // (self.anchor.shape[-1] // x.shape[-1])
            if isinstance(op, ops.Conv)
            else channel
        )
        totals = [
            Accumulator(self.combining, x.dtype, task.target, lanes) for _ in range(self.pixels)
        ]
        corner = self._corner(first)
        neutral, size = self.combining.neutral(x.dtype), x.shape[-2]
        for tap in self._taps(corner):
            *above, left = (start + t * step for start, t, step in zip(corner, tap, op.dilations))
            for pixel, total in enumerate(totals):
                column = left + pixel * op.strides[-1]
                within = b.named(dims.minimum(dims.maximum(column, 0), size - 1), size)
                value = task.value(x, (image, *above, within, source)).spread(lanes)
                if (op.pad_before[-1], op.pad_after[-1]) != (0, 0):
                    value = b.select(b.number(within).eq(b.number(column)), value, neutral)
                if isinstance(op, ops.Conv):
                    total.add_product(
                        value, task.value(self.anchor.operands[1], (*tap, 0, channel))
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
