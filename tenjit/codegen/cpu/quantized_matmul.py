"""Products with a block-quantized matrix, a column in each lane.

A task streams a few panels from memory once. Each block of one is unpacked into registers, and the
rows pass by it. A lone row keeps its totals in registers too, and runs at the memory's speed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.simd import pair_dot, quad_dot, short_pairs
from tenjit.codegen.loops import Span
from tenjit.codegen.products import CodeRun, QuantizedProduct
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.quantized import BLOCK, BitField
from tenjit.dialect.types import FLOAT32, INT32
from tenjit.target import CACHE_LINE, Target

#: A task reads at least this many bytes of codes, and fetches so many ahead of its place.
TASK_BYTES, AHEAD_BYTES = 16 << 10, 2 << 10
#: Their totals stay in the first-level cache.
MOST_ROWS = 128
_INT16_MAX = (1 << 15) - 1


def panel_width(target: Target) -> int:
    """A block of a panel fills half the registers."""
    return target.lanes(INT32) * target.registers // 16


def quantized_matmul(kernel: CpuKernel, anchor: Tensor) -> None:
    Panels(kernel, anchor).schedule()


class Panels(QuantizedProduct):
    def __init__(self, kernel: CpuKernel, anchor: Tensor) -> None:
        super().__init__(anchor)
        self.kernel, self.target = kernel, kernel.target
        self.lanes, self.width = self.target.lanes(INT32), panel_width(self.target)
        self.panels = -(-self.columns // self.width)
        self.strip = -(-TASK_BYTES * 8 // (self.width * self.blocks * BLOCK * self.op.bits))
        self.height = min(max(self.target.l2_bytes // 2 // (self.blocks * BLOCK), 16), MOST_ROWS)
        self.through_shorts = self.target.has_small_quad_dot and not self.target.has_quad_dot

    def schedule(self) -> None:
        grid = dims.ceildiv(self.rows, self.height), -(-self.panels // self.strip)
        self.kernel.phase(grid, self._task)

    def _task(self, task: Task, row_block: Dim, strip: Dim) -> None:
        rows = Span.block(row_block, self.height, self.rows).named()
        totals = task.scratch(FLOAT32, self.height * self.width)
        for panel in Span.block(strip, self.strip, self.panels).each():
            for several in b.specialize(dims.minimum(dims.maximum(self.rows - 1, 0), 1)):
                (self._rows if several else self._lone_row)(task, panel, rows, totals)
            columns = Span.block(panel, self.width, self.columns)
            for row in rows.each():
                for column in columns.vectors(self.lanes):
                    place = (row - rows.start) * self.width + column - columns.start
                    self.finish(task, row, column, totals[place])

    def _rows(self, task: Task, panel: Dim, rows: Span, totals: Pointer) -> None:
        for place in Span.whole(rows.length * self.width).vectors(self.lanes):
            totals[place] = 0
        for runs in self._along_depth(task, panel):
            for row in rows.each():
                for number, run in enumerate(runs):
                    total = totals + ((row - rows.start) * self.width + number * self.lanes)
                    total.store(self.add(task, total.load(self.lanes), run, row, self._dot))

    def _lone_row(self, task: Task, panel: Dim, rows: Span, totals: Pointer) -> None:
        cells = [
            b.Alloca(b.constant(0, FLOAT32, self.lanes)) for _ in range(self.width // self.lanes)
        ]
        for runs in self._along_depth(task, panel):
            for cell, run in zip(cells, runs):
                cell.value = self.add(task, cell.value, run, 0, self._dot)
        for number, cell in enumerate(cells):
            (totals + number * self.lanes).store(cell.value)

    def _along_depth(self, task: Task, panel: Dim) -> Iterator[Sequence[CodeRun]]:
        """A loop that gives a run for each vector of the panel's columns."""
        first = panel * self.width
        for block in Span.whole(self.blocks).each():
            self._prefetch(task, first, block)
            columns = (first + n + b.lanes(self.lanes) for n in range(0, self.width, self.lanes))
            for runs in zip(*(self.runs(task, column, block) for column in columns)):
                yield from zip(*map(self._narrowed, runs))

    def _narrowed(self, run: CodeRun) -> Iterator[CodeRun]:
        """Where two products could overflow an int16, each half of the codes is a run."""
        if not self.through_shorts or run.field.width < 8:
            yield run
            return
        low, high = BitField(0, 4), BitField(4, 4)
        yield replace(run, quads=[quad & low.mask for quad in run.quads], field=low)
        quads = [(quad >> high.place) & high.mask for quad in run.quads]
        yield replace(run, quads=quads, offset=None, centred=False, field=high)

    def _dot(self, run: CodeRun, activations: Sequence[Value]) -> Value:
        total, target = b.constant(0, INT32, self.lanes), self.target
        pairs = [(code, quad.splat(self.lanes)) for code, quad in zip(run.quads, activations)]
        if not self.through_shorts:
            for code, quad in pairs:
                total = quad_dot(total, code, quad, target)
            return total
        # Pairs of products add up in int16 lanes for as many steps as cannot overflow them.
        most = _INT16_MAX // (2 * 127 * ((1 << run.field.width) - 1))
        weight = b.constant(0x1_0001 << run.field.place, INT32, self.lanes)
        for start in range(0, len(pairs), most):
            shorts = short_pairs(None, *pairs[start], target)
            for code, quad in pairs[start + 1 : start + most]:
                shorts = short_pairs(shorts, code, quad, target)
            total = pair_dot(total, shorts, weight, target)
        return total

    def _prefetch(self, task: Task, column: Dim, block: Dim) -> None:
        """The hardware's own prefetcher stops at the end of each page."""
        words = task.address(self.words, (column, block * self.op.bits)).to(b.BYTE)
        for line in range(0, self.op.bits * self.width * 4, CACHE_LINE):
            (words + (AHEAD_BYTES + line)).prefetch(1)
        for plane in self.planes:
            if plane.rank:
                entry = block * plane.shape[1] // self.blocks
                (task.address(plane, (column, entry)).to(b.BYTE) + AHEAD_BYTES // 4).prefetch(1)
