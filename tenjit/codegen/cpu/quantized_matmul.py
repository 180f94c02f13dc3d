"""`quantized_matmul` kernels: int8 rows times block-quantized weights, a column in each lane.

    parallel for ic in range(0, M, MC), jc in range(0, N, NC):
        for jr in range(jc, jc + NC, NR):                   # a panel, streamed from memory once
            for block in range(0, K, BLOCK):
                codes = unpack(B[block, jr])                # in registers
                for i in range(ic, ic + MC):
                    c[i] += scales * integer_dot(A[i, block], codes)
            C[ic : ic + MC, jr] = epilogue(c)

With M = 1, `c` stays in registers too, and the kernel runs at the speed of memory. Without VNNI a
dot product is a long chain of instructions, so several rows make a register tile. Where each row
picks a matrix, a task groups its rows by matrix, and streams the panel of each that has any.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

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
#: The registers that hold a tile's int16 sums: one for each row and bit field.
INT16_SUMS = 12
_INT16_MAX = (1 << 15) - 1


def quantized_matmul(kernel: CpuKernel, anchor: Tensor) -> None:
    is_indexed = isinstance(anchor.op, IndexedQuantizedMatmul)
    gemm = (IndexedGemm if is_indexed else QuantizedGemm)(kernel, anchor)
    kernel.phase((dims.ceildiv(gemm.rows, gemm.mc), -(-gemm.panels // gemm.nc_panels)), gemm.task)


def panel_width(target: Target) -> int:
    """NR, such that one block of a panel fills half the registers."""
    return target.lanes(INT32) * target.registers // 16


@dataclass(frozen=True)
class SplitRun:
    """A run of codes, and the quads of each bit field that is multiplied on its own."""

    run: CodeRun
    fields: dict[BitField, list[Value]]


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
        #: Two products of whole bytes could overflow an int16, so those go as nibbles.
        nibbles = self.via_int16 and self.op.bits == 8
        self.fields = [BitField(0, 4), BitField(4, 4)] if nibbles else [BitField(0, self.op.bits)]
        #: How many quads' products an int16 lane can add up.
        self.int16_quads = _INT16_MAX // (2 * 127 * ((1 << self.fields[0].width) - 1))
        #: The rows of a register tile, or 0 where they go one by one.
        run_fits = self.via_int16 and self.int16_quads >= BLOCK // 4 // self.parts
        self.mr = INT16_SUMS // len(self.fields) if run_fits else 0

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
        tiles = Span(0, rows.length // self.mr if self.mr else 0, self.mc)
        for runs in self._along_k(task, panel):
            for number, split in enumerate(runs) if tiles.length != 0 else ():
                self._add_tiles(task, split, rows, tiles, totals + number * self.lanes)
            for row in Span(rows.start + tiles.stop * self.mr, rows.stop, self.rows).each():
                self._add_row(task, runs, row, totals + (row - rows.start) * self.nr)

    def _clear(self, rows: Span, totals: Pointer) -> None:
        for offset in Span.whole(rows.length * self.nr).vectors(self.lanes):
            totals[offset] = 0

    def _add_row(self, task: Task, runs: Sequence[SplitRun], row: Dim, totals: Pointer) -> None:
        for number, split in enumerate(runs):
            self._add(task, totals + number * self.lanes, split, row, self._dot(task, split, row))

    def _add(self, task: Task, total: Pointer, split: SplitRun, row: Dim, dot: Value) -> None:
        total.store(self.add_scaled(task, total.load(self.lanes), split.run, row, dot))

    def _add_tiles(
        self, task: Task, split: SplitRun, rows: Span, tiles: Span, totals: Pointer
    ) -> None:
        """Multiply MR rows at a time, whose sums stay in int16 lanes for a whole run.

        The quads are a real loop. Unrolled, LLVM would finish one row after another, and spill.
        """
        lanes, count, fields = self.lanes, len(split.run.quads), len(split.fields)
        codes = task.scratch(INT32, count * fields * lanes)
        for n, code in enumerate(chain(*zip(*split.fields.values()))):
            (codes + n * lanes).store(code)
        for tile in tiles.each():
            first = tile * self.mr
            in_tile = [b.named(rows.start + first + i, self.rows) for i in range(self.mr)]
            activations = [self.activations(task, split.run, row) for row in in_tile]
            sums = [[b.Alloca(b.constant(0, INT32, lanes)) for _ in range(fields)] for _ in in_tile]
            for quad in Span.whole(count).each():
                vectors = [(codes + (quad * fields + n) * lanes).load(lanes) for n in range(fields)]
                for words, of_row in zip(activations, sums):
                    word = words[quad].splat(lanes)
                    for pairs, code in zip(of_row, vectors):
                        pairs.value = short_pairs(pairs.value, code, word, self.target)
            for i, (row, of_row) in enumerate(zip(in_tile, sums)):
                dot = self._widen(zip(split.fields, (pairs.value for pairs in of_row)))
                self._add(task, totals + (first + i) * self.nr, split, row, dot)

    def _single_row(self, task: Task, panel: Dim, rows: Span, totals: Pointer) -> None:
        zero = b.constant(0, FLOAT32, self.lanes)
        accumulators = [b.Alloca(zero) for _ in range(self.nr // self.lanes)]
        for runs in self._along_k(task, panel):
            for total, split in zip(accumulators, runs):
                dot = self._dot(task, split, 0)
                total.value = self.add_scaled(task, total.value, split.run, 0, dot)
        for number, total in enumerate(accumulators):
            (totals + number * self.lanes).store(total.value)

    def _along_k(self, task: Task, panel: Dim) -> Iterator[Sequence[SplitRun]]:
        """Emit the loop over K. Yields the unpacked codes of each vector of the panel's columns."""
        first = panel * self.nr
        for block in Span.whole(self.blocks).each():
            self._prefetch(task, first, block)
            columns = (first + n + b.lanes(self.lanes) for n in range(0, self.nr, self.lanes))
            for runs in zip(*(self.runs(task, column, block) for column in columns)):
                yield list(map(self._split, runs))

    def _split(self, run: CodeRun) -> SplitRun:
        def bits(field: BitField) -> list[Value]:
            is_whole = field.width == self.op.bits
            return [x if is_whole else (x >> field.low_bit) & field.mask for x in run.quads]

        return SplitRun(run, {field: bits(field) for field in self.fields})

    def _dot(self, task: Task, split: SplitRun, row: Dim) -> Value:
        """The integer dot product of a run with `row`, as floats."""
        words, target = self.activations(task, split.run, row), self.target
        quads = [words[n].splat(self.lanes) for n in range(len(split.run.quads))]
        if not self.via_int16:
            total = b.constant(0, INT32, self.lanes)
            for code, quad in zip(split.run.quads, quads):
                total = quad_dot(total, code, quad, target)
            return total.astype(FLOAT32)
        sums = []
        for field, codes in split.fields.items():
            for start in range(0, len(quads), self.int16_quads):
                pairs = short_pairs(None, codes[start], quads[start], target)
                for code, quad in list(zip(codes, quads))[start + 1 : start + self.int16_quads]:
                    pairs = short_pairs(pairs, code, quad, target)
                sums.append((field, pairs))
        return self._widen(sums)

    def _widen(self, sums: Iterable[tuple[BitField, Value]]) -> Value:
        """The total of these int16 sums, each shifted to its field's place, as floats."""
        total = b.constant(0, INT32, self.lanes)
        for field, pairs in sums:
            weight = b.constant(0x1_0001 << field.low_bit, INT32, self.lanes)
            total = pair_dot(total, pairs, weight, self.target)
        return total.astype(FLOAT32)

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
