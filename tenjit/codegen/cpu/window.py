"""Pooling and depthwise convolution, with vectors across channels."""

from tenjit.codegen import builder as b
from tenjit.codegen.cpu.kernel import Blocks, CpuKernel, Task
from tenjit.codegen.elements import point_at
from tenjit.codegen.loops import Span, sweep, vector_lanes
from tenjit.codegen.reductions import Window, spill_dtype
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.indexing import Position

#: The most pixels in a run. Their sums and the values that they share nearly fit 16 registers.
PIXELS = 7


def window(kernel: CpuKernel, anchor: Tensor) -> None:
    runs = WindowTasks(kernel, anchor, PIXELS)
    # 0 or 1. A row that is shorter than a run goes pixel by pixel.
    short = dims.is_negative(anchor.shape[-2] - runs.pixels) if runs.pixels > 1 else 0
    for schedule, chosen in (runs, 1 - short), (WindowTasks(kernel, anchor, 1), short):
        if chosen != 0:
            kernel.phase((chosen, *schedule.blocks.grid), schedule.task)


class WindowTasks(Window):
    """A row's last run moves back to end with it, so only a run's ends can meet the padding."""

    overhangs = False

    def __init__(self, kernel: CpuKernel, anchor: Tensor, most_pixels: int) -> None:
        super().__init__(anchor, most_pixels)
        self.lanes = vector_lanes(kernel.group, kernel.target)
        *outer, width, channels = anchor.shape
        extents = *outer, dims.ceildiv(width, self.pixels)
        loops = [Index(f"loop{axis}", extent) for axis, extent in enumerate(extents)]
        self.blocks = Blocks.of(
            loops, work=self.pixels * channels * dims.product(self.extents) // 8
        )

    def task(self, task: Task, _: Dim, *cell: Dim) -> None:
        anchor, (width, channels) = self.anchor, self.anchor.shape[-2:]
        results = task.scratch(spill_dtype(anchor.dtype), self.pixels * self.lanes)
        for turns in sweep(self.blocks.spans(cell)):
            image, *outer, run = turns.values()
            pixels = Span.block(run, self.pixels, width)
            first = b.named(dims.minimum(pixels.start, width - self.pixels), width)
            for channel in Span.whole(channels).vectors(self.lanes):
                self._prefetch(task, image, (*outer, pixels.start + self.pixels), channel)
                totals = self.totals(task, image, (*outer, first), channel)
                # Through memory, so that the epilogue is emitted once and not for each pixel.
                count = totals[0].lanes
                for place, total in enumerate(totals):
                    (results + place * count).store(total.astype(results.dtype))
                for pixel in pixels.each():
                    total = (results + (pixel - first) * count).load(count)
                    task.bind(anchor, total.astype(totals[0].dtype))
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
