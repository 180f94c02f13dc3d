"""Matmuls and convolutions of bfloat16 or bytes on the matrix unit, AMX.

    parallel for ic in range(0, M, MC), jc in range(0, N, NC):
        copy A[ic : ic + MC] to scratch, unless tiles can be loaded where it lies     # L2
        for jr in range(jc, jc + NC, 32):
            pack panel jr of B                           # unless packed already
            for ir in range(ic, ic + MC, 32):
                c = microkernel(A[ir], panel)            # all of K; prefetches the next panel
                C[ir : ir + 32, jr : jr + 32] = epilogue(c)

The unit is so fast that the weights' way from memory sets the pace. So a task reads them in one
stream, and K is not blocked. For a convolution, the copy of A is an im2col of MC pixels.
"""

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import amx
from tenjit.codegen.cpu.amx import MR, TileMicrokernel
from tenjit.codegen.cpu.indirect import IndirectProduct
from tenjit.codegen.cpu.kernel import CpuKernel, Pages, Task
from tenjit.codegen.cpu.packing import Packer, Panel, round_up
from tenjit.codegen.loops import Span
from tenjit.dialect import dims, indexing, ops
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.groups import TILE_BYTES, TILE_PANEL, k_per_lane, tile_depth
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import FLOAT32, INT32
from tenjit.target import CACHE_LINE

#: MC where B stays in L2. The rows that the panels' epilogues share then stay in cache too.
SHORT_MC = 2 * MR
#: Otherwise each block of rows streams B again, which takes as long as multiplying so many rows.
LONG_MC = 8 * MR
#: The tasks that keep the threads even, and fewer where each has to copy its rows of A.
WANTED_TASKS, WANTED_TASKS_COPYING = 24, 4


class TileGemm:
    def __init__(self, kernel: CpuKernel, product: IndirectProduct) -> None:
        self.kernel, self.product, left = kernel, product, product.left
        self.microkernel, self.size = TileMicrokernel(kernel, left.dtype), left.dtype.itemsize
        self.scaled, depth = product.scaled, dims.estimate(product.depth)
        #: The bytes that a tap takes of a row of A, and of a row of the copy. Without a scale.
        self.tap_bytes = (depth - 4 * self.scaled) * self.size
        self.padded_bytes = dims.estimate(round_up(self.tap_bytes, TILE_BYTES))
        self.steps = product.taps * self.padded_bytes // TILE_BYTES
        #: An odd number of lines, so that a tile's rows fall in different sets of the cache.
        self.copy_lda = (self.steps + self.scaled | 1) * TILE_BYTES
        self.lda = self._stride_in_place()

        kr, weights = k_per_lane(left.dtype, product.right.dtype), product.right.base
        words = tile_depth(product.anchor) // kr
        is_constant = isinstance(weights.op, ops.Weight | ops.Constant)
        packed = is_constant and weights.shape[-3:] == (words, TILE_PANEL, kr)
        self.packer = None if packed else Packer(product)
        self.panel_bytes = product.taps * words * amx.ROW_BYTES

        self.panels, l2_bytes = dims.ceildiv(product.columns, TILE_PANEL), kernel.target.l2_bytes
        small_b = packed and dims.estimate(self.panels) * self.panel_bytes <= l2_bytes // 4
        fitting = max(l2_bytes * 5 // 8 // self.copy_lda // MR, 1) * MR
        short = small_b and dims.estimate(product.rows, 1) > LONG_MC
        self.mc = min(SHORT_MC if short else LONG_MC * (1 if packed else 2), fitting)
        self.tiles = dims.ceildiv(product.rows, MR)
        self.m_blocks = dims.ceildiv(product.rows, self.mc)
        wanted = WANTED_TASKS_COPYING if self.lda is None else WANTED_TASKS
        others = dims.maximum(dims.product(product.batch) * self.m_blocks, 1)
        self.n_blocks = dims.minimum(dims.ceildiv(wanted, others), self.panels)

    def _stride_in_place(self) -> Dim | None:
        """The bytes between rows of A, if it is a matrix of whole tiles along K."""
        product, row = self.product, Index("row", self.product.rows)
        if product.padded or product.taps > 1 or self.tap_bytes != self.padded_bytes:
            return None
        first = product.in_left(indexing.identity(product.batch), row, 0)
        stride = indexing.stride(product.left.locate(first)[1], row)
        return None if stride is None else stride * self.size

    def schedule(self) -> None:
        self.kernel.phase((*self.product.batch, self.m_blocks, self.n_blocks), self._task)

    def _task(self, task: Task, *task_id: Dim) -> None:
        product, batch, (ic, jc) = self.product, task_id[:-2], task_id[-2:]
        tiles = Span.share(ic, self.m_blocks, self.tiles).named()
        stop = dims.minimum(tiles.stop * MR, product.rows)
        # A last tile that is not full would read past the end of A, so it is copied in any case.
        start = tiles.start * MR if self.lda is None else stop // MR * MR
        copied = Span(start, stop, product.rows).named()
        copy = task.scratch(b.BYTE, (self.mc if self.lda is None else MR) * self.copy_lda)
        if self.lda is None or product.rows % MR != 0:
            self._copy_rows(task, batch, copied, copy)
        c = task.scratch(INT32 if self.size == 1 else FLOAT32, MR * TILE_PANEL)
        with amx.configured(self.kernel):
            for jr in Span.share(jc, self.n_blocks, self.panels).named().each():
                columns = Span.block(jr, TILE_PANEL, product.columns)
                panel, following, size = self._panel(task, batch, columns)
                lines = b.named(dims.ceildiv(size, CACHE_LINE * self.steps * tiles.length), size)
                for ir in tiles.each():
                    rows = Span.block(ir, MR, product.rows)
                    for row in rows.each():
                        task.prefetch_epilogue(product.point(batch, row, columns.start), TILE_PANEL)
                    a, lda = self._rows(task, batch, rows, copy, copied)
                    ahead = following + (ir - tiles.start) * lines * self.steps * CACHE_LINE, lines
                    self.microkernel.call(rows.length, a, lda, panel, self.steps, c, ahead=ahead)
                    self._epilogue(task, batch, rows, columns, c, a, lda, panel)

    def _copy_rows(self, task: Task, batch: Position, rows: Span, copy: Pointer) -> None:
        """Copy rows of A, with the taps side by side. Each tap is padded to a tile with zeros."""
        product, count = self.product, self.tap_bytes + 4 * self.scaled
        product.prepare(task, product.depth)
        taps, depth = Span.whole(product.taps), Span.whole(product.depth)
        for row, tap, address in product.row_addresses(task, batch, rows, taps, depth):
            source = Pointer.at(address, b.BYTE)
            out = copy + ((row - rows.start) * self.copy_lda + tap * self.padded_bytes)
            for line in Span.whole(count // TILE_BYTES).each():
                (out + line * TILE_BYTES).store((source + line * TILE_BYTES).load(TILE_BYTES))
            if rest := count % TILE_BYTES:
                tail, zeros = (source + (count - rest)).load(rest), b.constant(0, b.BYTE, rest)
                lanes = [min(lane, rest) for lane in range(TILE_BYTES)]
                (out + (count - rest)).store(b.shuffle(tail, zeros, lanes))

    def _rows(
        self, task: Task, batch: Position, rows: Span, copy: Pointer, copied: Span
    ) -> tuple[Pointer, Value]:
        """Where a tile's rows of A start, and the bytes between them."""
        product, in_copy = self.product, copy + (rows.start - copied.start) * self.copy_lda
        if self.lda is None:
            return in_copy, b.number(self.copy_lda)
        in_place = task.address(product.left, product.in_left(batch, rows.start, 0))
        is_full = b.number(rows.length).eq(MR)
        first = Pointer.at(b.select(is_full, in_place.address, in_copy.address), b.BYTE)
        return first, b.select(is_full, b.number(self.lda), self.copy_lda)

    def _panel(self, task: Task, batch: Position, columns: Span) -> tuple[Pointer, Pointer, int]:
        """The panel of these columns. Then where the next one comes from, and its bytes."""
        product, packer, size = self.product, self.packer, self.panel_bytes
        if packer is None:
            panel = task.address(product.right, product.in_right(batch, 0, columns.start))
            following = panel.to(b.BYTE) + size
            Pages(task, following, size).touch()
            return panel.to(b.BYTE), following, size
        scratch = Panel(task, FLOAT32, size // amx.ROW_BYTES, TILE_PANEL)
        packer.pack(scratch, batch, Span.whole(product.taps * product.depth), columns)
        if not packer.dense:
            return scratch.data.to(b.BYTE), scratch.data.to(b.BYTE), 0
        following = packer.address(task, batch, 0, columns.start + TILE_PANEL).to(b.BYTE)
        size = size * packer.source.dtype.itemsize // self.size
        Pages(task, following, size, packer.source).touch()
        return scratch.data.to(b.BYTE), following, size

    def _epilogue(
        self,
        task: Task,
        batch: Position,
        rows: Span,
        columns: Span,
        c: Pointer,
        a: Pointer,
        lda: Value,
        panel: Pointer,
    ) -> None:
        product, offsets = self.product, (panel + self.steps * amx.STEP_BYTES).to(INT32)
        for i in rows.each():
            for j in columns.vectors(TILE_PANEL, TILE_PANEL // 2):
                total = c[(i - rows.start) * TILE_PANEL + j - columns.start]
                if self.scaled:
                    scale = (a + lda * b.number(i - rows.start) + self.tap_bytes).to(FLOAT32).load()
                    total = (total + offsets[j - columns.start]).astype(FLOAT32) * scale
                task.epilogue(product.anchor, product.in_result(batch, i, j), total)
