"""`matmul` kernels for an A that is stored transposed, as in the gradient of any weight.

    parallel for ic, jc, part of K:
        for pc in part:
            pack B[pc, jc] into panels
            pack A[ic, pc] into strips                       # a vector of rows for each k
            for ir, jr:
                c[ir, jr] += microkernel(rows ir of the strips, panel jr)
    C[ic, jc] = epilogue(sum of the parts' c)                # a second phase, if there are several

Packing A moves whole vectors and transposes nothing, since the microkernel reads its rows at any
stride. A may be a view of an image's windows, which gives the gradient of a convolution's filters.
Such a product has a small C and a long K, so K is split to make enough tasks.
"""

import math

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.microkernel import Microkernel, TileOperands, new_table, tiles_of
from tenjit.codegen.cpu.packing import ROWS_AHEAD, Packer, Panel
from tenjit.codegen.loops import Span
from tenjit.codegen.products import MatrixProduct
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import panel_width
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import INT64

#: K is split until there are so many tasks.
WANTED_TASKS = 8
#: The two strips that a tile may read stay in L1.
MAX_KC = 256


class TransposedGemm:
    """The rows of A lie side by side in *runs*. Each run is cut into *strips* of one vector, and
    its last strip is moved back to end with it."""

    def __init__(self, kernel: CpuKernel, product: MatrixProduct, run: int) -> None:
        self.kernel, self.product, self.run = kernel, product, run
        target, self.dtype = kernel.target, product.anchor.dtype
        self.lanes, self.packer = target.lanes(self.dtype), Packer(product)
        self.nr = panel_width(target.vector_bytes, target.registers, self.dtype, product.columns)
        self.microkernel = Microkernel(kernel, self.dtype, self.nr)
        self.strip_rows = min(self.lanes, 1 << run.bit_length() - 1)
        self.strips_per_run = -(-run // self.strip_rows)
        self.strips = dims.estimate(product.rows) // run * self.strips_per_run

        # Three square blocks, of A, B and C, take three quarters of L2.
        side = math.isqrt(target.l2_bytes // 4 // self.dtype.itemsize)
        self.m_blocks = -(-self.strips // max(side // self.lanes, 1))
        self.mc_strips = -(-self.strips // self.m_blocks)
        self.nc_panels, panels = -(-side // self.nr), dims.ceildiv(product.columns, self.nr)
        self.n_blocks = dims.ceildiv(panels, self.nc_panels)
        if isinstance(panels, int) and panels:  # Even blocks.
            self.nc_panels = -(-panels // dims.estimate(self.n_blocks))
        self.nc, self.kc = self.nc_panels * self.nr, min(side, MAX_KC)
        self.c_size = self.mc_strips * self.strip_rows * self.nc

        self.grid = *product.batch, self.m_blocks, self.n_blocks
        wanted = -(-WANTED_TASKS // max(dims.estimate(dims.product(self.grid)), 1))
        self.parts = dims.maximum(dims.minimum(wanted, product.depth // self.kc), 1)
        self.steps = dims.maximum(dims.ceildiv(product.depth, self.parts * self.kc), 1)

    def schedule(self) -> None:
        self.kernel.phase((*self.grid, self.parts), self._task)
        if self.parts != 1:
            self.kernel.phase(self.grid, self._add_parts)

    def _task(self, task: Task, *task_id: Dim) -> None:
        product, nr, batch, (ic, jc, part) = self.product, self.nr, task_id[:-3], task_id[-3:]
        strips, rows, columns = self._block(ic, jc)
        m = b.named(rows.length, product.rows + 1)
        # With a spare row each, or they would lie on cache lines that evict each other.
        a = Panel(task, self.dtype, self.kc + 1, self.lanes, self.mc_strips)
        panels = Panel(task, self.dtype, self.kc + 1, nr, self.nc_panels)
        c_block, table = self._c_block(task, task_id), new_table()
        sources = self._strip_addresses(task, batch, strips)
        steps = b.named(self.steps, product.depth + 2)
        may_skip = product.is_upper and self.parts != 1  # With one part, the epilogue is here.
        is_needed = dims.is_negative(rows.start - columns.stop) if may_skip else 1
        for pc in Span(0, steps * is_needed, steps).each():
            depth = Span.share(part * steps + pc, self.parts * steps, product.depth).named()
            self.packer.pack(panels, batch, depth, columns)
            self._pack_strips(a, sources, batch, strips, depth)
            for ir in Span.whole(tiles_of(m)).each():
                own = Span.share(ir, tiles_of(m), m).named()
                tile_rows = Span(rows.start + own.start, rows.start + own.stop, product.rows)
                for row in tile_rows.each():
                    strip, lane = self._place(row)
                    table[row - tile_rows.start] = (a.nth(strip - strips.start).data + lane).address
                c = c_block + own.start * self.nc
                for jr in product.panels(tile_rows, columns, nr).each():
                    for row in tile_rows.each() if self.parts == 1 else ():
                        task.prefetch_epilogue(
                            product.point(batch, row, columns.start + jr * nr), nr
                        )
                    operands = table, depth.length, panels.nth(jr).data, c + jr * nr, self.nc, pc
                    tile = TileOperands(*operands, a_stride=self.lanes)
                    self.microkernel.call(own.length, m, tile)
                if self.parts == 1:
                    with b.when(b.number(pc).eq(b.number(steps - 1))):
                        self._epilogue(task, batch, tile_rows, columns, c)

    def _block(self, ic: Dim, jc: Dim) -> tuple[Span, Span, Span]:
        """The strips, the rows and the columns of a block of C."""
        strips = Span.share(ic, self.m_blocks, self.strips).named()
        rows = Span(self._first_row(strips.start), self._first_row(strips.stop), self.product.rows)
        return strips, rows.named(), Span.block(jc, self.nc, self.product.columns)

    def _first_row(self, strip: Dim) -> Dim:
        """The first row that no earlier strip has."""
        run, within = strip // self.strips_per_run, strip % self.strips_per_run
        return run * self.run + within * self.strip_rows

    def _start_in_run(self, within: Dim) -> Dim:
        return dims.minimum(within * self.strip_rows, self.run - self.strip_rows)

    def _place(self, row: Dim) -> tuple[Dim, Dim]:
        """The strip and the lane that hold a row."""
        within = row % self.run // self.strip_rows
        strip = row // self.run * self.strips_per_run + within
        return strip, row % self.run - self._start_in_run(within)

    def _strip_addresses(self, task: Task, batch: Position, strips: Span) -> Pointer:
        """A table of where each strip lies in A, for k = 0."""
        table, product = b.stack_array(INT64, self.mc_strips), self.product
        for strip in strips.each():
            run, within = strip // self.strips_per_run, strip % self.strips_per_run
            row = b.named(run * self.run + self._start_in_run(within), product.rows)
            first = task.address(product.left, product.in_left(batch, row, 0))
            table[strip - strips.start] = first.address
        return table

    def _pack_strips(
        self, a: Panel, sources: Pointer, batch: Position, strips: Span, depth: Span
    ) -> None:
        def offset(k: Dim) -> Dim:
            return self.product.left.locate(self.product.in_left(batch, 0, k))[1]

        for k in depth.each():
            now, later = (b.number(offset(at) - offset(0)) for at in (k, k + ROWS_AHEAD))
            for number in Span(0, strips.length, self.mc_strips).each():
                source = Pointer.at(sources[number], self.dtype)
                (source + later).prefetch(1)
                a.nth(number).row(k - depth.start).store((source + now).load(self.strip_rows))

    def _c_block(self, task: Task, task_id: Position) -> Pointer:
        if self.parts == 1:
            return task.scratch(self.dtype, self.c_size)
        grid = *self.grid, self.parts
        blocks = task.shared_scratch(self.dtype, dims.product(grid) * self.c_size)
        return blocks + indexing.ravel(task_id, grid) * self.c_size

    def _add_parts(self, task: Task, *task_id: Dim) -> None:
        _, rows, columns = self._block(*task_id[-2:])
        self._epilogue(task, task_id[:-2], rows, columns, self._c_block(task, (*task_id, 0)))

    def _epilogue(self, task: Task, batch: Position, rows: Span, columns: Span, c: Pointer) -> None:
        for i in rows.each():
            for j in columns.vectors(self.lanes):
                offset = (i - rows.start) * self.nc + j - columns.start
                total = b.Alloca(c[offset])
                for part in Span(1, self.parts, self.parts).each():
                    total.value += c[part * self.c_size + offset]
                position = self.product.in_result(batch, i, j)
                task.epilogue(self.product.anchor, position, total.value)
