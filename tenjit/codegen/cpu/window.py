"""`window` kernels: pooling, with vectors across channels.

    parallel for image, row, run of up to PIXELS pixels:
        for channels, by vectors:
            for tap in window:
                totals[run] = combine(totals[run], x[run + tap, channels])    # in registers
            result[run, channels] = epilogue(totals[run])

Depthwise convolutions, and others with narrow groups, take this schedule under the name `conv`.
"""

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
    for schedule, enabled in (runs, 1 - short), (WindowTasks(kernel, anchor, 1), short):
        kernel.phase(schedule.blocks.grid, schedule.task, enabled)


class WindowTasks(Window):
    """The tasks for runs of up to `most_pixels` pixels.

    A row's last run is moved back to end with the row, so only a run's ends can meet the padding.
    """

    overhangs = False

    def __init__(self, kernel: CpuKernel, anchor: Tensor, most_pixels: int) -> None:
        super().__init__(anchor, most_pixels)
        self.lanes = vector_lanes(kernel.group, kernel.target)
        *outer, width, channels = anchor.shape
        extents = *outer, dims.ceildiv(width, self.pixels)
        loops = [Index(f"loop{axis}", extent) for axis, extent in enumerate(extents)]
        work = self.pixels * channels * dims.product(self.extents) // 8
        self.blocks = Blocks.of(loops, work)

    def task(self, task: Task, *task_id: Dim) -> None:
        anchor, (width, channels) = self.anchor, self.anchor.shape[-2:]
        results = task.scratch(spill_dtype(anchor.dtype), self.pixels * self.lanes)
        for indices in sweep(self.blocks.spans(task_id)):
            image, *outer, run = indices.values()
            pixels = Span.block(run, self.pixels, width)
            first = b.named(dims.minimum(pixels.start, width - self.pixels), width)
            for channel in Span.whole(channels).vectors(self.lanes):
                self._prefetch(task, image, (*outer, pixels.start + self.pixels), channel)
                totals = self.totals(task, image, (*outer, first), channel)
                # Through memory, so that the epilogue is emitted once and not for each pixel.
                count = totals[0].lanes
                for n, total in enumerate(totals):
                    (results + n * count).store(total.astype(results.dtype))
                for pixel in pixels.each():
                    total = (results + (pixel - first) * count).load(count).astype(totals[0].dtype)
                    task.epilogue(anchor, (image, *outer, pixel, channel), total)

    def _prefetch(self, task: Task, image: Dim, first: Position, channel: Dim) -> None:
        """Prefetch this channel's share of what the next run, from `first` on, newly touches.

        The channel loop hops from pixel to pixel, which the hardware's prefetcher cannot follow.
        """
        op, lanes = self.op, b.lane_count(channel)
        if lanes == 1:
            return
        done, share = b.first_lane(channel) * self.pixels, lanes * self.pixels
        task.prefetch_epilogue(point_at(self.anchor.shape, (image, *first, done)), share)
        *above, left = self.corner(first)
        reach = [(n - 1) * step for n, step in zip(self.extents, op.dilations)]
        *far, stride = op.strides
        for back in range(min(far[-1], dims.estimate(self.extents[-2])) if far else 1):
            row = [start + last - back for start, last in zip(above, reach)]
            for part in range(min(stride, dims.estimate(self.extents[-1]))):
                position = (image, *row, left + reach[-1], done * stride + part * share)
                task.prefetch(self.x, position, share)
