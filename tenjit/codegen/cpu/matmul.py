"""`matmul` kernels: `C = epilogue(A @ B)` for an M x K matrix A and a K x N matrix B, after BLIS.

    parallel for ic in range(0, M, MC), jc in range(0, N, NC):       # one task
        for pc in range(0, K, KC):
            pack B[pc : pc + KC, jc : jc + NC] into panels           # L2; unless packed already
            for ir in range(ic, ic + MC, MR):                        # the macro-kernel
                point a table at MR rows of A                        # L1; A is never packed
                for jr in range(jc, jc + NC, NR):
                    c[ir, jr] += microkernel(table, panel jr)        # MR x NR, in registers
                if this is the last pc:
                    C[ir : ir + MR, jc : jc + NC] = epilogue(c[ir])  # c is scratch, in L1

Unlike in BLIS, the loop over ir is outside the one over jr, and it is the block of B that stays in
L2. While the microkernels read it, they prefetch the next block, or the source that it will be
packed from. The epilogue is the element-wise ops that were fused after the product.

`conv.py` runs the same loops with a table of its own. Its K is `taps * depth`, and a matmul has one
tap. A small M by a B that is not packed takes `DotMicrokernel` or `_rank_updates` instead, and
narrow operands go to `amx_matmul.py` if the CPU has a matrix unit. An A that is stored transposed
goes to `transposed_matmul.py`.
"""

from dataclasses import dataclass
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer
from tenjit.codegen.cpu.amx_matmul import TileGemm
from tenjit.codegen.cpu.indirect import IndirectMatmul, IndirectProduct
from tenjit.codegen.cpu.kernel import CpuKernel, Pages, Task
from tenjit.codegen.cpu.microkernel import (
    BlockPrefetch,
    DotMicrokernel,
    Microkernel,
    Prefetch,
    TileOperands,
    new_table,
    tiles_of,
)
from tenjit.codegen.cpu.packing import Packer, Panel, round_up
from tenjit.codegen.cpu.transposed_matmul import TransposedGemm
from tenjit.codegen.elementwise import storage_dtype
from tenjit.codegen.loops import Span
from tenjit.codegen.products import Product
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import (
    DOT_K_UNIT,
    MR,
    SMALL_M,
    column_run,
    locate_through_cast,
    panel_width,
    suits_tiles,
)
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import FLOATS

#: The least MC / MR. With fewer tiles, B would not arrive from memory as fast as it is used.
LEAST_TILES = 12
#: Enough tasks that the threads finish at about the same time.
WANTED_TASKS = 32
#: The same two where each task packs its own block of B, which is worth doing less often.
LEAST_TILES_PACKING, WANTED_TASKS_PACKING = 96, 8
#: A B of up to so many bytes is not split along N. It is little work, unless M is large and splits.
SMALL_B_BYTES = 32 << 10
#: The bytes in KC elements of a row of A, where a tile's rows have to stay in L1.
KC_BYTES = 4096
#: From this M on, packing costs little even if its loads from memory are not hidden.
LARGE_M = 512
#: Dot products also need K to be so many times M, to pay for their horizontal sums.
DOT_K_PER_ROW = 16
#: About how many columns make a task of rank updates. In shorter runs, memory is slow to read.
UPDATE_COLUMNS = 256
#: How many rows of B one update takes, and how many rows ahead they are prefetched.
RANK, UPDATE_ROWS_AHEAD = 4, 12


def matmul(kernel: CpuKernel, anchor: Tensor) -> None:
    product = IndirectMatmul(anchor)
    if kernel.target.has_tiles and suits_tiles(anchor):
        return TileGemm(kernel, product).schedule()
    if run := column_run(anchor):
        return TransposedGemm(kernel, product, run).schedule()
    gemm = Gemm(kernel, product)
    by_updates = _suits_rank_updates(product) if gemm.task_packer else 0
    if by_updates != 0:
        _rank_updates(kernel, product, by_updates)
    if by_updates != 1:
        gemm.schedule(enabled=1 - by_updates)
    return None


@dataclass(frozen=True)
class PackedBlock:
    """A KC x NC block of B, as panels that lie `stride` apart, and where the next block is."""

    first: Pointer
    stride: Dim
    following: BlockPrefetch | None = None
    following_pages: Pages | None = None


class Gemm:
    """Chooses KC, NC and MC for a product from the size of L2, and emits the loop nest."""

    def __init__(self, kernel: CpuKernel, product: IndirectProduct) -> None:
        self.kernel, self.product, self.dtype = kernel, product, product.anchor.dtype
        target = kernel.target
        self.nr = nr = panel_width(
            target.vector_bytes, target.registers, self.dtype, product.columns
        )
        self.lanes = target.lanes(self.dtype)
        self.packer = packer = None if product.is_packed(nr) else Packer(product)
        widens = packer and packer.kr == 1
        stored = product.left.dtype, self.dtype if widens else product.right.dtype
        interleaved = packer.interleaved if packer else 1
        self.microkernel = Microkernel(kernel, self.dtype, nr, stored, interleaved, product.scaled)
        a_size, b_size = (dtype.itemsize for dtype in stored)

        elements, large_m = product.right.size, dims.estimate(product.rows, 1) >= LARGE_M
        small_b = isinstance(elements, int) and elements * b_size <= 2 * target.l2_bytes
        #: The packer, if each task packs its own block. With a small B and a large M, a first
        #: phase packs all of B instead, and tasks can be as short as for constant weights.
        self.task_packer = packs = None if small_b and large_m else packer
        #: 1 where dot products replace packing, or else 0. With a symbolic M, the call decides.
        self.dots = self._favours_dots(packs) if packs else 0
        prefetches = not packs or (packs.dense and not large_m)

        # KC. This block of B, the one being prefetched and the rows of A that pass by share L2.
        max_kc = max(target.l2_bytes // 4 // (nr * b_size * self.lanes), 1) * self.lanes
        panel_rows_in_l2, unit = max_kc * (1 if prefetches else 2), self.lanes
        if not prefetches or self.dots != 0:
            max_kc = min(max_kc, KC_BYTES // a_size)
            unit = unit if self.dots == 0 else DOT_K_UNIT
        #: For each tap. A block along K is `kc` of the depth for a share of the taps.
        self.kc = round_up(max(max_kc // interleaved, 1), unit)
        depth = dims.maximum(product.depth, 1)
        if isinstance(depth, int):  # Even blocks.
            self.kc = round_up(dims.ceildiv(depth, dims.ceildiv(depth, self.kc)), unit)
        if product.scaled:  # A row's scale comes after all of its depth.
            self.kc = depth
        self.depth_blocks = dims.ceildiv(depth, self.kc)
        max_taps = max(dims.estimate(max_kc // depth), interleaved)
        self.tap_blocks = dims.ceildiv(product.taps, max_taps)
        self.k_blocks = self.tap_blocks * self.depth_blocks

        # NC. Symbolic sizes are taken at their worst: a large K, and a small M.
        k = product.taps * dims.estimate(depth, size=max_kc)
        panels, self.tiles = dims.ceildiv(product.columns, nr), tiles_of(product.rows)
        least_tiles = LEAST_TILES_PACKING if packs else LEAST_TILES
        tasks = WANTED_TASKS_PACKING if packs else WANTED_TASKS
        most_tasks = (
            dims.product(product.batch) * panels * dims.maximum(self.tiles // least_tiles, 1)
        )
        fitting = panel_rows_in_l2 // (k if prefetches else min(k, max_kc))
        count = dims.minimum(most_tasks // (WANTED_TASKS if prefetches else tasks), panels)
        if prefetches and dims.estimate(panels) * k * nr * b_size <= SMALL_B_BYTES:
            count = panels
        count = dims.maximum(dims.minimum(count, fitting), 1)
        self.nc_panels = count if packs else dims.estimate(count, size=1)
        self.nc, self.n_blocks = self.nc_panels * nr, dims.ceildiv(panels, self.nc_panels)
        # A B of a single block stays in L2, and then it is A that has to be prefetched.
        self.prefetches_a = prefetches and self.n_blocks == self.depth_blocks == product.taps == 1
        self.prefetches_b = prefetches and not self.prefetches_a

        # MC is at most `mc_tiles * MR`. The blocks share the tiles evenly.
        cached = target.l2_bytes // 2 // (MR * k * a_size)
        self.mc_tiles = max(cached, 2 * least_tiles if packs else least_tiles)
        others = dims.maximum(dims.product(product.batch) * self.n_blocks, 1)
        wanted = dims.minimum(dims.ceildiv(tasks, others), self.tiles // LEAST_TILES)
        self.m_blocks = dims.maximum(dims.ceildiv(self.tiles, self.mc_tiles), wanted)

    def _favours_dots(self, packer: Packer) -> Dim:
        product, k = self.product, self.product.depth
        suits = packer.column_major and product.taps == packer.kr == 1 and self.dtype in FLOATS
        if not suits or not isinstance(k, int) or k % DOT_K_UNIT:
            return 0
        # Where B is cast, each tile would round it again.
        max_m = SMALL_M if len(set(packer.types)) == 1 else MR
        return dims.is_negative(product.rows - 1 - min(max_m, k // DOT_K_PER_ROW))

    def schedule(self, enabled: Dim = 1) -> None:
        """Add the phases. The product has no tasks in a call where `enabled` is 0."""
        batch = self.product.batch
        if self.packer and not self.task_packer:
            panels = dims.ceildiv(self.product.columns, self.nr)
            self.kernel.phase((*batch, panels), partial(self._pack_shared, self.packer))
        self.kernel.phase((*batch, self.m_blocks * enabled, self.n_blocks), self._task)

    def _task(self, task: Task, *task_id: Dim) -> None:
        """The loops over pc, ir and jr, for one MC x NC block of C. Each counts in blocks."""
        product, nr, batch, (ic, jc) = self.product, self.nr, task_id[:-2], task_id[-2:]
        tiles = Span.share(ic, self.m_blocks, self.tiles)
        columns = Span.block(jc, self.nc, product.columns)
        table = new_table(dims.estimate(dims.ceildiv(product.taps, self.tap_blocks)))
        # With several blocks along K, each tile keeps its partial sums. Otherwise all reuse one.
        tile_stride = 0 if self.k_blocks == 1 else MR * self.nc
        c_block = task.scratch(self.dtype, MR * self.nc + (self.mc_tiles - 1) * tile_stride)
        product.prepare(task, self.kc)
        # Packing takes about as long as a tile, and prefetches as large a share of the next block.
        packs = 1 - self.dots if self.task_packer else 0

        for pc in Span.whole(self.k_blocks).each():
            taps = Span.share(pc // self.depth_blocks, self.tap_blocks, product.taps)
            depth = Span.block(pc % self.depth_blocks, self.kc, product.depth)
            k = taps.start * product.depth + depth.start * self.microkernel.interleaved
            b_rows = Span(k, k + taps.length * depth.length, product.taps * product.depth)
            shares = tiles.length + packs
            if packer := self.task_packer:
                block = self._pack_block(packer, task, batch, b_rows, columns, shares)
            else:
                wraps = self._wraps_around(ic, jc, pc)
                block = self._find_block(task, batch, b_rows, columns, shares, wraps)

            # The macro-kernel.
            for ir in tiles.each():
                rows, number = Span.share(ir, self.tiles, product.rows).named(), ir - tiles.start
                if block.following_pages:
                    with b.when(b.number(number + packs).eq(1)):
                        block.following_pages.touch()
                c = c_block + number * tile_stride
                product.fill_table(task, table, batch, rows, taps, depth)
                for jr in product.panels(rows, columns, nr).each():
                    in_panel = Span.block(jc * self.nc_panels + jr, nr, product.columns)
                    for row in rows.each():
                        task.prefetch_epilogue(product.point(batch, row, in_panel.start), nr)
                    panel = block.first + jr * block.stride
                    tile = TileOperands(
                        table, depth.length, panel, c + jr * nr, self.nc, pc, taps=taps.length
                    )
                    if block.following:
                        ahead = block.following.share(jr, number + packs)
                    else:
                        ahead = self._next_rows_of_a(table, rows, jr)
                    for dots in b.specialize(self.dots):
                        if packer and dots:
                            in_place = packer.columns(task, batch, k, in_panel)
                            dot = DotMicrokernel(self.kernel, packer.types)
                            dot.call(rows.length, product.rows, tile, in_place, ahead)
                        else:
                            self.microkernel.call(rows.length, product.rows, tile, ahead)
                with b.when(b.number(pc).eq(self.k_blocks - 1)):
                    self._epilogue(task, batch, rows, columns, c)

    def _epilogue(self, task: Task, batch: Position, rows: Span, columns: Span, c: Pointer) -> None:
        # Two vectors at once halve the loop's cost, and hide the latencies of a long epilogue.
        pair = 2 * self.lanes
        even = self.nr % pair == self.product.columns % pair == 0
        for i in rows.each():
            for j in columns.vectors(pair if even else self.lanes):
                total = c[(i - rows.start) * self.nc + j - columns.start]
                task.epilogue(self.product.anchor, self.product.in_result(batch, i, j), total)

    def _pack_block(
        self, packer: Packer, task: Task, batch: Position, rows: Span, columns: Span, shares: Dim
    ) -> PackedBlock:
        """Pack `B[rows, columns]` into the task's scratch.

        Over all pc, the task prefetches the source of the next NC columns, in its order in memory.
        """
        # With a spare row, or the panels would lie on cache lines that evict each other.
        capacity = dims.ceildiv(self.product.taps, self.tap_blocks) * self.kc // packer.kr + 1
        panels = Panel(task, self.dtype, capacity, self.nr, self.nc_panels)
        size, following, pages = rows.length * self.nr, None, None
        if self.prefetches_b:
            first = packer.address(task, batch, rows.start * self.nc, columns.stop)
            following = BlockPrefetch(first, size, size, shares)
            pages = Pages(task, first, size * self.nc_panels * first.dtype.itemsize, packer.source)
            pages.prefetch()
        if self.dots != 1:
            with b.when(b.number(self.dots).eq(0)):
                packer.pack(panels, batch, rows, columns, following)
        return PackedBlock(*self._in_scratch(panels, 0), following, pages)

    def _find_block(
        self, task: Task, batch: Position, rows: Span, columns: Span, shares: Dim, wraps: Dim
    ) -> PackedBlock:
        """Find `B[rows, columns]` in a packed B. The next block lies right behind its last panel,
        or at the start of B where `wraps` is 1."""
        product, nr = self.product, self.nr
        if self.packer:
            panel = self._shared_panel(task, batch, columns.start // nr)
            first, stride = self._in_scratch(panel, rows.start)
        else:
            k, j, offset = product.b_offset(batch)
            here = dims.substitute(offset, {k: rows.start, j: columns.start})
            beside = dims.substitute(offset, {k: rows.start, j: columns.start + nr})
            first, stride = task.buffers[product.right.unview()[0]] + here, beside - here
        if not self.prefetches_b:
            return PackedBlock(first, stride)
        count, size = dims.ceildiv(columns.length, nr), rows.length * nr
        back = wraps * dims.ceildiv(product.columns, nr) * stride
        following = first + ((count - 1) * stride + size - back)
        pages = None if self.packer else Pages(task, following, count * size * first.dtype.itemsize)
        if pages:
            pages.prefetch()
        return PackedBlock(first, stride, BlockPrefetch(following, size, stride, shares), pages)

    def _in_scratch(self, panels: Panel, k: Dim) -> tuple[Pointer, Dim]:
        """Row `k` of panels that were packed at run time, and their stride, in elements of B."""
        kr, dtype = self.microkernel.kr, storage_dtype(self.microkernel.b_dtype)
        return panels.row(k // kr).to(dtype), panels.capacity * self.nr * kr

    def _wraps_around(self, ic: Dim, jc: Dim, pc: Dim) -> Dim:
        """1 at the last block of B, if another ic will start again from the first. Otherwise 0."""
        to_come = self.n_blocks - 1 - jc + self.k_blocks - 1 - pc
        again = dims.is_negative(to_come - 1) * dims.is_negative(ic + 1 - self.m_blocks)
        return b.variable(b.number(again)) if again != 0 else 0

    def _next_rows_of_a(self, table: Pointer, rows: Span, jr: Dim) -> Prefetch:
        """Panel `jr`'s share of the next tile's rows of A, which are taken to follow `rows`."""
        k, dtype, last = self.product.depth, self.product.left.dtype, table[rows.length - 1]
        if not self.prefetches_a:  # One row for each panel, as there may be gaps between the rows.
            lda = table[dims.minimum(rows.length - 1, 1)] - table[0]
            row = last + lda * b.number(dims.minimum(jr + 1, MR))
            return Prefetch(Pointer.at(row, dtype), self.nr)
        following, share = Pointer.at(last, dtype) + k, MR * k // self.nc_panels
        return Prefetch(following + jr * share, dims.maximum(self.nc // MR, 1))

    def _pack_shared(self, packer: Packer, task: Task, *task_id: Dim) -> None:
        """A task of the first phase, which packs one panel for all the tasks of the second."""
        product, batch, panel = self.product, task_id[:-1], task_id[-1]
        rows = Span.whole(product.taps * product.depth)
        columns = Span.block(panel, self.nr, product.columns)
        packer.pack(self._shared_panel(task, batch, panel), batch, rows, columns)

    def _shared_panel(self, task: Task, batch: Position, panel: Dim) -> Panel:
        product = self.product
        grid = *product.batch, dims.ceildiv(product.columns, self.nr)
        k, count = product.taps * product.depth // self.microkernel.kr, dims.product(grid)
        panels = Panel(task, self.dtype, k, self.nr, count, shared=True)
        return panels.nth(indexing.ravel((*batch, panel), grid))


def _suits_rank_updates(product: Product) -> Dim:
    """1 for a small M and a row-major B, or else 0. With a symbolic M, the call decides."""
    k, n = product.depth, product.columns
    if product.batch or not isinstance(k, int) or not isinstance(n, int):
        return 0
    position = indexing.identity((k, n))
    row_major = indexing.stride(locate_through_cast(product.right, position)[1], position[1]) == 1
    if not row_major or k % RANK or n < UPDATE_COLUMNS or product.anchor.dtype not in FLOATS:
        return 0
    return dims.is_negative(product.rows - 1 - SMALL_M)


def _rank_updates(kernel: CpuKernel, product: Product, enabled: Dim) -> None:
    """Multiply a small M by a row-major B that is not packed, as when GPT-2 decodes a batch.

    Packing would cost more than the product. Instead B is read once, along its rows, and every
    `RANK` rows add their outer products with A to a block of C that stays in L1.
    """
    dtype, rows = product.anchor.dtype, Span.whole(product.rows)
    width = kernel.target.lanes(dtype) * kernel.target.registers // 8
    n_blocks = round_up(dims.ceildiv(product.columns, UPDATE_COLUMNS), 2)
    nc = round_up(dims.ceildiv(product.columns, n_blocks), width)
    ldc = nc + width  # Rows that are a power of two apart would evict each other.

    def body(task: Task, jc: Dim) -> None:
        columns = Span.block(jc, nc, product.columns)
        a, c = (task.scratch(dtype, SMALL_M * count) for count in (RANK, ldc))
        for offset in Span.whole(product.rows * ldc).vectors(width):
            c[offset] = 0
        for update in Span.whole(product.depth // RANK).each():
            ks = [update * RANK + n for n in range(RANK)]
            for i in rows.each():
                position = product.in_left((), i, ks[0] + b.lanes(RANK))
                a[i * RANK + b.lanes(RANK)] = task.value(product.left, position)
            for j in columns.vectors(width):
                b_vectors = [task.value(product.right, (k, j)) for k in ks]
                for k in ks:
                    later = k + UPDATE_ROWS_AHEAD, b.first_lane(j)
                    task.prefetch_at(*locate_through_cast(product.right, later), width)
                for i in rows.each():
                    total = c[offset := i * ldc + j - columns.start]
                    for n, b_vector in enumerate(b_vectors):
                        total = b.fma(a[i * RANK + n], b_vector, total)
                    c[offset] = total
        for i in rows.each():
            for j in columns.vectors(width):
                total = c[i * ldc + j - columns.start]
                task.epilogue(product.anchor, product.in_result((), i, j), total)

    kernel.phase((dims.ceildiv(product.columns, nc),), body, enabled)
