"""`scan` kernels: cumulative sums and their kin. A row is sequential, so vectors run across rows.

parallel for block of rows:
    for rows in block, by vectors:
        for index in range(length):
            total = combine(total, x[rows, index])
            result[rows, index] = epilogue(total)
"""

from collections.abc import Iterator

from tenjit.codegen import builder as b
from tenjit.codegen.cpu.kernel import STRIP_ROWS, Blocks, CpuKernel, Task, typical
from tenjit.codegen.cpu.simd import fitting_lanes, split_tiles
from tenjit.codegen.elements import Point
from tenjit.codegen.loops import Span, sweep, vector_lanes
from tenjit.codegen.reductions import Accumulator, spill_dtype
from tenjit.dialect import Tensor, indexing, ops
from tenjit.dialect.dims import Dim, Index

#: How many rows a task scans together where they are adjacent in memory.
ADJACENT_ROWS = 512
#: More rows than this, if each is a stream of its own, evict each other from the cache.
MOST_STREAMS = 8


def scan(kernel: CpuKernel, anchor: Tensor) -> None:
    op = anchor.op
    assert isinstance(op, ops.Scan)
    everywhere, length = indexing.identity(anchor.shape), anchor.shape[op.axis]
    axes, along = indexing.axes_of(everywhere), everywhere[op.axis]
    others, contiguous = [axis for axis in axes if axis != along], axes[-1:] == [along]
    width = vector_lanes(kernel.group, kernel.target)
    width = min(width, MOST_STREAMS) if contiguous else width
    width = fitting_lanes(others[-1], width) if others else 1

    def scan_element(task: Task, running: Accumulator, row: Point, index: Dim) -> None:
        point = {**row, along: index} if isinstance(along, Index) else row
        lanes = b.lane_count(*row.values())
        running.add(task.value(anchor.operands[0], everywhere, point).splat(lanes))
        task.bind(anchor, running.result(lanes))
        task.store_all(point)

    def positions(task: Task, lanes: int) -> Iterator[Dim]:
        rest = Span.whole(length)
        if contiguous and lanes > 1:
            groups, rest = split_tiles(rest)
            for group in groups.each():
                yield from task.accesses.tile(group, length)
        yield from rest.each()

    def in_registers(task: Task, *task_id: Dim) -> None:
        for row in sweep(blocks.spans(task_id), width):
            lanes = b.lane_count(*row.values())
            running = Accumulator(op, anchor.dtype, task.target, lanes)
            for index in positions(task, lanes):
                scan_element(task, running, row, index)

    def in_memory(task: Task, *task_id: Dim) -> None:
        """Swap the loops, with the totals in scratch, so that memory is read in its order."""
        *outer, (last, span) = blocks.spans(task_id).items()
        carried = task.scratch(spill_dtype(anchor.dtype), ADJACENT_ROWS)
        for indices in sweep(dict(outer)):
            for column in span.vectors(width):
                carried[column - span.start] = op.neutral(anchor.dtype)
            for index in Span.whole(length).each():
                for column in span.vectors(width):
                    lanes, at = b.lane_count(column), column - span.start
                    running = Accumulator(op, anchor.dtype, task.target, lanes)
                    running.resume(carried[at])
                    scan_element(task, running, {**indices, last: column}, index)
                    carried[at] = running.result(lanes).astype(carried.dtype)

    adjacent = others and not contiguous and typical(others[-1].extent) > width
    if adjacent and typical(length) > STRIP_ROWS:
        around = Blocks.of(others[:-1], work=length * others[-1].extent)
        blocks = Blocks(others, [*around.sizes, ADJACENT_ROWS])
        kernel.phase(blocks.grid, in_memory)
    else:
        blocks = Blocks.of(others, work=length, unit=width)
        kernel.phase(blocks.grid, in_registers)
