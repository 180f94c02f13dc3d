"""Pooling and depthwise convolution, with vectors across channels."""

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.accumulator import spilled
from tenjit.compiler.codegen.cpu.blocks import Blocks
from tenjit.compiler.codegen.cpu.kernel import Kernel, Task
from tenjit.compiler.codegen.elements import point_at
from tenjit.compiler.codegen.nest import vector_lanes
from tenjit.compiler.codegen.span import Span, sweep
from tenjit.compiler.codegen.windows import Window
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.indexing import Position

#: The most pixels in a run.
PIXELS = 8


def window(kernel: Kernel, anchor: Tensor) -> None:
    schedule = WindowTasks(kernel, anchor)
    kernel.phase(schedule.blocks.grid, schedule.task)


class WindowTasks(Window):
    def __init__(self, kernel: Kernel, anchor: Tensor) -> None:
        super().__init__(anchor, PIXELS)
        self.lanes = vector_lanes(kernel.group, kernel.target)
        *outer, width, channels = anchor.shape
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
                totals = self.totals(task, image, (*outer, pixels.start), channel)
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
        done, share = b.first_lane(channel) * self.pixels, lanes * self.pixels
        task.prefetch_results(point_at(self.anchor.shape, (image, *first, done)), share)
        *above, left = self.corner(first)
        reach = [(n - 1) * step for n, step in zip(self.extents, op.dilations)]
        *far, stride = op.strides
        for back in range(min(far[-1], dims.estimate(self.extents[-2])) if far else 1):
            row = [start + last - back for start, last in zip(above, reach)]
            for part in range(min(stride, dims.estimate(self.extents[-1]))):
                position = (image, *row, left + reach[-1], done * stride + part * share)
                task.prefetch(self.x, position, share)
