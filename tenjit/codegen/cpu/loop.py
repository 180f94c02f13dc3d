"""Plain loops: element-wise ops and gathers over any views."""

from collections.abc import Iterator, Sequence

from tenjit.codegen import builder as b
from tenjit.codegen.cpu.kernel import Blocks, CpuKernel, Task
from tenjit.codegen.cpu.simd import fitting_lanes, in_tiles, is_heavy, is_short
from tenjit.codegen.elements import Point
from tenjit.codegen.loops import LoopNest, Span, sweep, vector_lanes
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim, Index, Shape
from tenjit.target import CACHE_LINE

#: How far a transpose follows the rows that it reads, before it turns to the next few.
TRANSPOSE_RUN = 256


class Loops:
    """Vectorised loops over `domain`, in tasks."""

    def __init__(self, kernel: CpuKernel, domain: Shape, offsets: Sequence[Dim]) -> None:
        self.nest = LoopNest.plan(domain, offsets)
        loops, lanes = list(self.nest.loops), vector_lanes(kernel.group, kernel.target)
        #: An innermost loop too short for a vector, which is unrolled inside the one before it.
        self.short = loops.pop() if len(loops) > 1 and is_short(loops[-1], lanes) else None
        self.widths: tuple[int, ...] = (fitting_lanes(loops[-1], lanes),) if loops else ()
        self.tiled = self.nest.transposes and not self.short and not is_short(loops[-2], lanes)
        if not self.tiled:
            if loops and is_heavy(kernel.group):
                self.widths = (2 * lanes, *self.widths)
            work = self.short.extent if self.short else 1
            self.blocks = Blocks.of(loops, work, max(self.widths, default=1))
            return
        # A whole line is written at once: rows that are a power of two apart evict each other.
        self.widths = (lanes * min(CACHE_LINE // kernel.target.vector_bytes, 2), *self.widths)
        *outer, across, along = loops
        run = dims.minimum(across.extent, TRANSPOSE_RUN)
        around, last = Blocks.of(outer, run * along.extent), Blocks.of([along], run, self.widths[0])
        self.blocks = Blocks(loops, [*around.sizes, TRANSPOSE_RUN, *last.sizes])

    def points(self, task: Task, cell: Sequence[Dim]) -> Iterator[Point]:
        spans = self.blocks.spans(cell)
        for turns in self._tiles(task, spans) if self.tiled else sweep(spans, *self.widths):
            if self.short is None:
                yield self.nest.point(turns)
                continue
            for number in task.accesses.together(dims.estimate(self.short.extent)):
                yield self.nest.point({**turns, self.short: number})

    def _tiles(self, task: Task, spans: dict[Index, Span]) -> Iterator[Point]:
        *outer, (across, rows), (along, columns) = spans.items()
        groups, last_rows = in_tiles(rows)
        for turns in sweep({**dict(outer), along: columns}, *self.widths):
            vectorised = b.lane_count(turns[along]) > 1
            for group in groups.each() if vectorised else ():
                for row in task.accesses.tile(group, across.extent):
                    yield {**turns, across: row}
            for row in (last_rows if vectorised else rows).each():
                yield {**turns, across: row}


def loop(kernel: CpuKernel) -> None:
    loops = Loops(kernel, kernel.group.domain, kernel.group.offsets())

    def body(task: Task, *cell: Dim) -> None:
        for point in loops.points(task, cell):
            task.store_all(point)

    kernel.phase(loops.blocks.grid, body)
