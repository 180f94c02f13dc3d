"""`loop` kernels: element-wise ops and gathers, over any views.

    parallel for block in blocks:                # about GRAIN elements each
        for i in block.outer:                    # ordered and merged by their strides
            for j in block.inner, by vectors:    # then the remainder, in scalars
                store(results[i, j])

A transpose also tiles the loop over `i`, so that it both reads and writes whole vectors.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from tenjit.codegen import builder as b
from tenjit.codegen.cpu.kernel import Blocks, CpuKernel, OneBlock, Task
from tenjit.codegen.cpu.simd import fitting_lanes, is_latency_bound, is_short, split_tiles
from tenjit.codegen.elements import Point
from tenjit.codegen.loops import LoopNest, Span, sweep, vector_lanes
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim, Index, Shape
from tenjit.target import CACHE_LINE

#: How far a transpose follows the rows that it reads, before it moves on to the next few.
TRANSPOSE_RUN = 256
#: An inline kernel computes up to so many elements as scalars, which have the shortest latency.
FEW_ELEMENTS = 4


def loop(kernel: CpuKernel) -> None:
    loops = VectorLoops(kernel, kernel.group.domain, kernel.group.offsets())

    def body(task: Task, *task_id: Dim) -> None:
        for point in loops.points(task, task_id):
            task.store_all(point)

    kernel.phase(loops.blocks.grid, body)


class VectorLoops:
    """A vectorised loop nest over `domain` that suits accesses at `offsets`, cut into tasks."""

    def __init__(self, kernel: CpuKernel, domain: Shape, offsets: Sequence[Dim]) -> None:
        self.nest = LoopNest.plan(domain, offsets)
        loops, lanes = list(self.nest.loops), vector_lanes(kernel.group, kernel.target)
        self.is_unrolled = kernel.is_inline and not is_latency_bound(kernel.group)
        self.is_unrolled &= dims.product(domain) in range(FEW_ELEMENTS + 1)
        #: An innermost loop too short for a vector, which is unrolled inside the one before it.
        self.short = loops.pop() if len(loops) > 1 and is_short(loops[-1], lanes) else None
        #: The vector widths of the innermost loop, which has a remainder loop for each next one.
        self.widths: tuple[int, ...] = (fitting_lanes(loops[-1], lanes),) if loops else ()
        self.tiled = self.nest.transposes and not self.short and not is_short(loops[-2], lanes)
        self.tiled &= not kernel.is_inline
        if not self.tiled:
            if loops and is_latency_bound(kernel.group):
                self.widths = (2 * lanes, *self.widths)
            work = self.short.extent if self.short else 1
            unit = max(self.widths, default=1)
            self.blocks = OneBlock(loops) if kernel.is_inline else Blocks.of(loops, work, unit)
            return
        # A whole line is written at once: rows that are a power of two apart evict each other.
        self.widths = (lanes * min(CACHE_LINE // kernel.target.vector_bytes, 2), *self.widths)
        *outer, across, along = loops
        run = dims.minimum(across.extent, TRANSPOSE_RUN)
        around, last = Blocks.of(outer, run * along.extent), Blocks.of([along], run, self.widths[0])
        self.blocks = Blocks(loops, [*around.sizes, TRANSPOSE_RUN, *last.sizes])

    def points(self, task: Task, task_id: Sequence[Dim]) -> Iterator[Point]:
        """Emit the loops of one task, and yield the point of each copy of their body."""
        if self.is_unrolled:
            for numbers in product(*(range(dims.estimate(x.extent)) for x in self.nest.loops)):
                yield self.nest.point(dict(zip(self.nest.loops, numbers)))
            return
        spans = self.blocks.spans(task_id)
        for indices in self._tiles(task, spans) if self.tiled else sweep(spans, *self.widths):
            if self.short is None:
                yield self.nest.point(indices)
                continue
            for number in task.accesses.unrolled(dims.estimate(self.short.extent)):
                yield self.nest.point({**indices, self.short: number})

    def _tiles(self, task: Task, spans: dict[Index, Span]) -> Iterator[Point]:
        """The loops of a transpose: vectors along the last loop, and tiles along the one before."""
        *outer, (across, rows), (along, columns) = spans.items()
        groups, last_rows = split_tiles(rows)
        for indices in sweep({**dict(outer), along: columns}, *self.widths):
            vectorised = b.lane_count(indices[along]) > 1
            for group in groups.each() if vectorised else ():
                for row in task.accesses.tile(group, across.extent):
                    yield {**indices, across: row}
            for row in (last_rows if vectorised else rows).each():
                yield {**indices, across: row}
