"""`quantized_matmul` kernels: int8 rows times block-quantized weights, a column in each lane.

    parallel for ic in range(0, M, MC), jc in range(0, N, NC):
        for jr in range(jc, jc + NC, NR):                   # a panel, streamed from memory once
            for block in range(0, K, BLOCK):
                codes = unpack(B[block, jr])                # in registers
                for i in range(ic, ic + MC):
                    c[i] += scales * integer_dot(A[i, block], codes)
            C[ic : ic + MC, jr] = epilogue(c)

With M = 1, `c` stays in registers too, and the kernel runs at the speed of memory. Where each row
picks a matrix, a task groups its rows by matrix, and streams the panel of each that has any.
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
from tenjit.dialect.quantized import BLOCK, BitField, IndexedQuantizedMatmul
from tenjit.dialect.types import FLOAT32, INT32, INT64
from tenjit.target import CACHE_LINE, Target

#: The least size of the codes that a task reads, and their prefetch distance.
TASK_BYTES, AHEAD_BYTES = 16 << 10, 2 << 10
#: The totals of so many rows stay in L1.
MAX_MC = 128
#: Rows that pick their matrices share few of them, so a task takes many more.
INDEXED_MC = 2048
_INT16_MAX = (1 << 15) - 1


def quantized_matmul(kernel: CpuKernel, anchor: Tensor) -> None:
    is_indexed = isinstance(anchor.op, IndexedQuantizedMatmul)
    gemm = (IndexedGemm if is_indexed else QuantizedGemm)(kernel, anchor)
    kernel.phase((dims.ceildiv(gemm.rows, gemm.mc), -(-gemm.panels // gemm.nc_panels)), gemm.task)


def panel_width(target: Target) -> int:
    """NR, such that one block of a panel fills half the registers."""
    return target.lanes(INT32) * target.registers // 16


class QuantizedGemm(QuantizedProduct):
    def __init__(self, kernel: CpuKernel, anchor: Tensor) -> None:
        super().__init__(anchor)
        self.target = kernel.target
        self.lanes, self.nr = self.target.lanes(INT32), panel_width(self.target)
        self.panels = -(-self.columns // self.nr)
        self.nc_panels = -(-TASK_BYTES * 8 // (self.nr * self.blocks * BLOCK * self.op.bits))
        self.mc = min(max(self.target.l2_bytes // 2 // (self.blocks * BLOCK), 16), MAX_MC)
        #: Without VNNI, products of bytes go through int16 lanes (`pmaddubsw`).
        self.via_int16 = self.target.has_small_quad_dot and not self.target.has_quad_dot

    def task(self, task: Task, ic: Dim, jc: Dim) -> None:
        rows = Span.block(ic, self.mc, self.rows).named()
        totals = task.scratch(FLOAT32, self.mc * self.nr)
        for panel in Span.block(jc, self.nc_panels, self.panels).each():
            self._multiply(task, panel, rows, totals)
            columns = Span.block(panel, self.nr, self.columns)
            for row in rows.each():
                for column in columns.vectors(self.lanes):
                    offset = (row - rows.start) * self.nr + column - columns.start
                    self.finish(task, row, column, totals[offset])

    def _multiply(self, task: Task, panel: Dim, rows: Span, totals: Pointer) -> None:
        for several in b.specialize(dims.minimum(dims.maximum(self.rows - 1, 0), 1)):
            (self._rows if several else self._single_row)(task, panel, rows, totals)

    def _rows(self, task: Task, panel: Dim, rows: Span, totals: Pointer) -> None:
        self._clear(rows, totals)
        for runs in self._along_k(task, panel):
            for row in rows.each():
                self._add_row(task, runs, row, totals + (row - rows.start) * self.nr)

    def _clear(self, rows: Span, totals: Pointer) -> None:
        for offset in Span.whole(rows.length * self.nr).vectors(self.lanes):
            totals[offset] = 0

    def _add_row(self, task: Task, runs: Sequence[CodeRun], row: Dim, totals: Pointer) -> None:
        for number, run in enumerate(runs):
            total = totals + number * self.lanes
            total.store(self.add(task, total.load(self.lanes), run, row, self._dot))

    def _single_row(self, task: Task, panel: Dim, rows: Span, totals: Pointer) -> None:
        zero = b.constant(0, FLOAT32, self.lanes)
        accumulators = [b.Alloca(zero) for _ in range(self.nr // self.lanes)]
        for runs in self._along_k(task, panel):
            for total, run in zip(accumulators, runs):
                total.value = self.add(task, total.value, run, 0, self._dot)
        for number, total in enumerate(accumulators):
            (totals + number * self.lanes).store(total.value)

    def _along_k(self, task: Task, panel: Dim) -> Iterator[Sequence[CodeRun]]:
        """Emit the loop over K. Yields the unpacked codes of each vector of the panel's columns."""
        first = panel * self.nr
        for block in Span.whole(self.blocks).each():
            self._prefetch(task, first, block)
            columns = (first + n + b.lanes(self.lanes) for n in range(0, self.nr, self.lanes))
            for runs in zip(*(self.runs(task, column, block) for column in columns)):
                yield from zip(*map(self._narrowed, runs))

    def _narrowed(self, run: CodeRun) -> Iterator[CodeRun]:
        """`run`, or its low and high nibbles where two products could overflow an int16."""
        if not self.via_int16 or run.field.width < 8:
            yield run
            return
        low, high = BitField(0, 4), BitField(4, 4)
        yield replace(run, quads=[quad & low.mask for quad in run.quads], field=low)
        quads = [(quad >> high.low_bit) & high.mask for quad in run.quads]
        yield replace(run, quads=quads, offset=None, centred=False, field=high)

    def _dot(self, run: CodeRun, activations: Sequence[Value]) -> Value:
        total, target = b.constant(0, INT32, self.lanes), self.target
        pairs = [(code, quad.splat(self.lanes)) for code, quad in zip(run.quads, activations)]
        if not self.via_int16:
            for code, quad in pairs:
                total = quad_dot(total, code, quad, target)
            return total
        # Pairs of products add up in int16 lanes for as many steps as cannot overflow them.
        most = _INT16_MAX // (2 * 127 * ((1 << run.field.width) - 1))
        weight = b.constant(0x1_0001 << run.field.low_bit, INT32, self.lanes)
        for start in range(0, len(pairs), most):
            shorts = short_pairs(None, *pairs[start], target)
            for code, quad in pairs[start + 1 : start + most]:
                shorts = short_pairs(shorts, code, quad, target)
            total = pair_dot(total, shorts, weight, target)
        return total

    def _prefetch(self, task: Task, column: Dim, block: Dim) -> None:
        """Prefetch codes and scales, since the hardware's prefetcher stops at each page."""
        words = task.address(self.words, (column, block * self.op.bits)).to(b.BYTE)
        for line in range(0, self.op.bits * self.nr * 4, CACHE_LINE):
            (words + (AHEAD_BYTES + line)).prefetch(1)
        for plane in self.planes:
            if plane.rank:
                entry = block * plane.shape[1] // self.blocks
                (task.address(plane, (column, entry)).to(b.BYTE) + AHEAD_BYTES // 4).prefetch(1)


class IndexedGemm(QuantizedGemm):
    def __init__(self, kernel: CpuKernel, anchor: Tensor) -> None:
        super().__init__(kernel, anchor)
        self.mc = INDEXED_MC

    def _multiply(self, task: Task, panel: Dim, rows: Span, totals: Pointer) -> None:
        # Each matrix has a linked list of its rows, which ends in -1.
        firsts, links = task.scratch(INT64, self.count), task.scratch(INT64, self.mc)
        for matrix in Span.whole(self.count).each():
            firsts[matrix] = -1
        for row in rows.each():
            matrix = self.matrix_of(task, row)
            links[row - rows.start], firsts[matrix] = firsts[matrix], b.number(row - rows.start)
        self._clear(rows, totals)
        for matrix in Span.whole(self.count).each():
            with b.when((first := firsts[matrix]) >= 0):
                for runs in self._along_k(task, matrix * (self.stride // self.nr) + panel):
                    with b.loop_while(lambda member: member >= 0, [first]) as walk:
                        member = b.variable(walk.carry[0], self.mc)
                        row = b.named(rows.start + member, self.rows)
                        self._add_row(task, runs, row, totals + member * self.nr)
                        walk.carry = [links[member]]
