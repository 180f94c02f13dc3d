"""`conv` kernels: convolution of channels-last images as a GEMM, directly or by Winograd's method.

Directly, it is the loop nest of `matmul.py` with M = pixels, N = filters and K = taps x channels.
For each tap, the table points at the pixel under it, or at zeros. Groups with few channels go to
`window.py` instead.

Winograd's method, whose transforms are in `winograd.py`, has a GEMM at each of 36 points, with
M = patches, N = filters and K = channels:

    for ic in range(0, M, MC), jc in range(0, N, NC):
        for pc in range(0, K, KC):
            A[point] = input_transform(patches[ic, pc])       # for all 36 points
            B[point] = filter_transform(filters[pc, jc])      # as panels
            for point in range(36):
                c[point] += A[point] @ B[point]               # the macro-kernel
        for patch in range(ic, ic + MC):
            pixels = output_transform(c[:, patch])            # convolved again if inaccurate
            result[patch] = epilogue(pixels)

One of the two transforms is hoisted into a first phase: the filters' if they are few, and otherwise
the patches'. Even constant filters are transformed at run time, so that they take no more memory,
nor time to fetch, than for a direct convolution.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import winograd
from tenjit.codegen.cpu.amx_matmul import TileGemm
from tenjit.codegen.cpu.indirect import IndirectConvolution
from tenjit.codegen.cpu.kernel import CpuKernel, Pages, Task
from tenjit.codegen.cpu.matmul import Gemm
from tenjit.codegen.cpu.microkernel import Microkernel, Prefetch, TileOperands, new_table, tiles_of
from tenjit.codegen.cpu.packing import Panel
from tenjit.codegen.cpu.window import window
from tenjit.codegen.cpu.winograd import POINTS, TAPS, Fallback, PatchAxis, in_bounds
from tenjit.codegen.elementwise import storage_dtype
from tenjit.codegen.loops import Span, nested
from tenjit.codegen.products import Convolution
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import MR, has_narrow_groups, suits_tiles
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import FLOAT32, INT32, INT64
from tenjit.target import CACHE_LINE

#: Half of L1, in floats.
HALF_L1 = 4096
#: Winograd's NC. A wider block would crowd the cache, and a narrower one write short runs.
WINOGRAD_NC = 64
#: Transformed filters of up to so many times the size of L2 come soon enough from L3.
FEW_FILTERS = 5
#: Bounds on Winograd's MC / MR: enough to use the filters as fast as they come, and no more than
#: leaves tasks for all threads.
LEAST_TILES, MOST_TILES = 2, 16
_LINE = CACHE_LINE // FLOAT32.itemsize


def conv(kernel: CpuKernel, anchor: Tensor) -> None:
    if has_narrow_groups(anchor):
        return window(kernel, anchor)
    product = IndirectConvolution(anchor)
    if kernel.target.has_tiles and suits_tiles(anchor):
        return TileGemm(kernel, product).schedule()
    direct = Gemm(kernel, product)
    suits_winograd = product.batch == (1,) and product.left.dtype == FLOAT32
    if not suits_winograd or not winograd.is_profitable(product, direct.lanes):
        return direct.schedule()
    filters, patches = dims.estimate(product.columns), dims.estimate(winograd.patch_count(product))
    transformed_bytes = dims.estimate(product.depth) * filters * FLOAT32.itemsize
    transformed_bytes *= math.prod(axis.points * axis.pieces for axis in winograd.axes(product))
    few = transformed_bytes <= FEW_FILTERS * kernel.target.l2_bytes and filters < patches
    schedule = FiltersFirst if few else PatchesFirst
    return schedule(product, direct).schedule()


class Winograd:
    """The blocking and the steps that both Winograd schedules share, for one group in float32.

    A block along K is KC channels of one piece of the window. `ic`, `jc` and `pc` count in blocks.
    """

    def __init__(self, product: Convolution, direct: Gemm, max_kc: int, max_panels: int) -> None:
        """The filters lie in the panels of the `direct` schedule, unless that has a packer."""
        kernel, nr, packer = direct.kernel, direct.nr, direct.packer
        self.kernel, self.product, self.nr, self.packer = kernel, product, nr, packer
        self.microkernel, self.axes = Microkernel(kernel, FLOAT32, nr), winograd.axes(product)
        self.lanes, self.interleaved = direct.lanes, direct.microkernel.interleaved
        self.patch_grid = product.anchor.shape[0], *(axis.patches for axis in self.axes)
        self.m = dims.product(self.patch_grid)
        rank = sum(axis.points > 1 for axis in self.axes)
        self.points = POINTS**rank
        self.transforms = winograd.Transforms(kernel, rank, self.lanes)

        self.channels = dims.estimate(product.depth)
        self.unit, blocks = math.gcd(self.channels, self.lanes), -(-self.channels // max_kc)
        self.kc = -(-self.channels // (blocks * self.unit)) * self.unit
        self.k_grid = *(axis.pieces for axis in self.axes), -(-self.channels // self.kc)
        self.k_blocks = math.prod(self.k_grid)

        panels = -(-dims.estimate(product.columns) // nr)
        self.nc_panels = max(n for n in range(1, max_panels + 1) if panels % n == 0)
        self.nc, self.n_blocks = self.nc_panels * nr, panels // self.nc_panels

    def choose_mc(self, held: int) -> None:
        """Fill half of L2, if a task holds `held` floats for each point of each patch."""
        fitting = self.kernel.target.l2_bytes // 2 // (self.points * held * FLOAT32.itemsize)
        self.mc = min(max(fitting // MR, LEAST_TILES), MOST_TILES) * MR
        self.mc = min(self.mc, self.m) if isinstance(self.m, int) else self.mc
        self.m_blocks = dims.ceildiv(self.m, self.mc)
        #: The distances from one point's matrix to the next one's, in A and in C.
        self.a_stride = _odd_lines(dims.minimum(self.mc, self.m) * self.kc)
        self.c_stride = _odd_lines(dims.minimum(self.mc, self.m) * self.nc)
        #: A block of A is `[k_blocks, points, mc, kc]`, and then the peaks, `[k_blocks, mc]`.
        self.peaks_offset = self.k_blocks * self.points * self.a_stride
        self.a_size = self.peaks_offset + _odd_lines(self.mc * self.k_blocks)

    def k_block(self, pc: Dim) -> tuple[Position, Span]:
        """The piece of the window and the channels that make up block `pc` of K."""
        *piece, block = indexing.unravel(pc, self.k_grid)
        return tuple(piece), Span.block(block, self.kc, self.channels)

    def transform_patches(self, task: Task, patches: Span, pc: Dim, a: Pointer) -> None:
        """Fill block `pc` of `a` with the input transforms of `patches`."""
        x, (piece, channels) = self.product.left, self.k_block(pc)
        table, sizes = b.stack_array(INT64, self.points), tuple(axis.points for axis in self.axes)
        transforms, zeros = replace(self.transforms, lanes=self.unit), self._zeros(self.kc)
        for patch in patches.each():
            image, *patch_index = indexing.unravel(patch, self.patch_grid)
            for point in nested(map(Span.whole, sizes)):
                pixel = list(map(PatchAxis.input_pixel, self.axes, patch_index, piece, point))
                inside = in_bounds(pixel, x.shape[1:])
                first = task.address(x, (image, *pixel, 0)) + channels.start
                table[indexing.ravel(point, sizes)] = b.select(inside, first.address, zeros)
            out = a + (pc * self.points * self.a_stride + (patch - patches.start) * self.kc)
            peak = self._peak(a, pc, patch - patches.start)
            transforms.input(table, channels.length, out, self.a_stride, peak)

    def tap_table(self, task: Task, panel: Dim, pc: Dim) -> Pointer:
        """A table of where a panel's weights lie for each tap of block `pc`.

        It packs them if need be. A tap that lies beyond the window points at zeros.
        """
        (piece, channels), sizes = self.k_block(pc), tuple(axis.taps for axis in self.axes)
        product, packer, table = self.product, self.packer, b.stack_array(INT64, math.prod(sizes))
        columns, k = Span.block(panel, self.nr, product.columns), product.taps * self.channels
        if packer:
            runs = product.taps // self.interleaved  # Interleaved taps are one run of rows.
            packed = Panel(task, FLOAT32, self.interleaved * self.kc, self.nr, runs)
            for run in Span.whole(runs).each():
                start = run * self.channels + channels.start * self.interleaved
                rows = Span(start, start + channels.length * self.interleaved, k)
                packer.pack(packed.nth(run), (0,), rows, columns)
        for within in nested(map(Span.whole, sizes)):
            tap = tuple(n * size + at for n, size, at in zip(piece, sizes, within))
            number = indexing.ravel(tap, product.window)
            if packer:
                first = packed.row(number * (1 if self.interleaved > 1 else packed.capacity))
            else:
                row = panel * k + number * self.channels + channels.start
                first = task.buffers[product.right.unview()[0]] + row * self.nr
            address = first.address
            for axis, at in zip(self.axes, tap):
                if axis.window % axis.taps:
                    zeros = self._zeros(self.kc * self.nr * self.interleaved)
                    address = b.select(b.number(at) < axis.window, address, zeros)
            table[indexing.ravel(within, sizes)] = address
        return table

    def transform_filters(
        self, taps: Pointer, pc: Dim, row: Dim, out: Pointer, stride: Dim
    ) -> None:
        """Write a panel of B for each point in one `row` of points, `stride` apart."""
        # A whole line at once: the taps are often a power of two apart, and evict each other.
        transforms = replace(self.transforms, lanes=math.gcd(self.nr, _LINE))
        layout = self.k_block(pc)[1].length, self.nr, self.nr * self.interleaved
        stored = FLOAT32 if self.packer else self.product.right.dtype
        transforms.filter(taps, stored, layout, row, out, stride)

    def macro_kernel(
        self,
        patches: Span,
        pc: Dim,
        point: Dim,
        a: Pointer,
        panel: Pointer,
        c: Pointer,
        ahead: Prefetch,
    ) -> None:
        """Multiply one point's A by one panel, into `c`, which is `[points, mc, nc]`."""
        m = b.named(patches.length, self.mc + 1)
        tiles, table, depth = tiles_of(m), new_table(), self.k_block(pc)[1].length
        a += (pc * self.points + point) * self.a_stride
        for ir in Span.whole(tiles).each():
            rows, parts = Span.share(ir, tiles, m).named(), ahead.parts * tiles
            for i in range(MR):
                table[i] = (a + (rows.start + i) * self.kc).address
            c_tile = c + (point * self.c_stride + rows.start * self.nc)
            share = Prefetch(ahead.start + ir * (self.kc * self.nr // parts), parts)
            tile = TileOperands(table, depth, panel, c_tile, self.nc, accumulate=pc)
            self.microkernel.call(rows.length, m, tile, share)

    def finish(self, task: Task, patches: Span, jc: Dim, a: Pointer, c: Pointer) -> None:
        """For each patch: the output transform, the check of its accuracy, and the epilogue."""
        anchor, sizes = self.product.anchor, tuple(axis.outputs for axis in self.axes)
        outputs = task.scratch(FLOAT32, math.prod(sizes) * self.nc)
        scales, suspects = task.scratch(FLOAT32, self.nc), task.scratch(INT32, self.nc)
        out = winograd.OutputPatch(outputs, scales, suspects)
        fallback = Fallback(task, self.product, self.nr, self.kc, jc, self.nc_panels)
        filters, peak = Span.block(jc, self.nc, self.product.columns), b.stack_array(FLOAT32, 1)
        for patch in patches.each():
            image, *patch_index = indexing.unravel(patch, self.patch_grid)
            first = c + (patch - patches.start) * self.nc
            peak[0] = 0
            for pc in Span.whole(self.k_blocks).each():
                peak[0] = b.larger(self._peak(a, pc, patch - patches.start).load(), peak[0])
            self.transforms.output(first, self.c_stride, self.nc, peak, fallback.weights, out)
            fallback.repair((image, *patch_index), out)
            for within in nested(map(PatchAxis.pixels, self.axes, patch_index)):
                along = zip(self.axes, patch_index, within)
                pixel = [b.named(axis.output_pixel(n, at), axis.size) for axis, n, at in along]
                row = outputs + (indexing.ravel(within, sizes) * self.nc - filters.start)
                for j in filters.vectors(self.lanes):
                    task.epilogue(anchor, (image, *pixel, j), row[j])

    def _peak(self, a: Pointer, pc: Dim, patch: Dim) -> Pointer:
        """Where the largest magnitude in a patch's input transform is kept."""
        return a + (self.peaks_offset + pc * self.mc + patch)

    def _zeros(self, count: int) -> Value:
        return self.kernel.program.data(bytes(count * FLOAT32.itemsize)).address


class FiltersFirst(Winograd):
    """A first phase transforms all filters. Then a task transforms MC patches, and multiplies them
    by all of B."""

    def __init__(self, product: Convolution, direct: Gemm) -> None:
        super().__init__(product, direct, HALF_L1 // direct.nr, max(WINOGRAD_NC // direct.nr, 1))
        self.choose_mc(held=self.nc + self.k_blocks * self.kc)

    def schedule(self) -> None:
        self.kernel.phase((self.n_blocks, self.k_blocks, self.nc_panels), self._transform)
        self.kernel.phase((self.m_blocks,), self._task)

    def _transform(self, task: Task, jc: Dim, pc: Dim, jr: Dim) -> None:
        taps = self.tap_table(task, jc * self.nc_panels + jr, pc)
        for row in Span.whole(self.points // POINTS).each():
            out = self._panel(task, jc, pc, row * POINTS, jr)
            self.transform_filters(taps, pc, row, out, self.kc * self.nc)

    def _task(self, task: Task, ic: Dim) -> None:
        patches = Span.block(ic, self.mc, self.m)
        a = task.scratch(FLOAT32, self.a_size)
        c = task.scratch(FLOAT32, self.points * self.c_stride)
        for pc in Span.whole(self.k_blocks).each():
            self.transform_patches(task, patches, pc, a)
        for jc in Span.whole(self.n_blocks).each():
            grid = self.k_blocks, self.points, self.nc_panels
            for pc, point, jr in nested(map(Span.whole, grid)):
                panel = self._panel(task, jc, pc, point, jr)
                ahead = Prefetch(panel + self.kc * self.nr, 1)
                self.macro_kernel(patches, pc, point, a, panel, c + jr * self.nr, ahead)
            self.finish(task, patches, jc, a, c)

    def _panel(self, task: Task, jc: Dim, pc: Dim, point: Dim, jr: Dim) -> Pointer:
        shape = self.n_blocks, self.k_blocks, self.points, self.nc_panels, self.kc * self.nr
        offset = indexing.ravel((jc, pc, point, jr, 0), shape)
        return task.shared_scratch(FLOAT32, math.prod(shape)) + offset


class PatchesFirst(Winograd):
    """A first phase transforms all patches. Then a task transforms one panel of filters, a row of
    points at a time, and multiplies MC patches by it."""

    def __init__(self, product: Convolution, direct: Gemm) -> None:
        # A larger KC saves C some trips to memory, but a single tile needs its panels in L1.
        one_tile = dims.estimate(winograd.patch_count(product)) <= MR
        max_kc = HALF_L1 // (8 if one_tile else 4) // direct.nr
        super().__init__(product, direct, max_kc, max_panels=1)
        self.choose_mc(held=self.nr)
        self.taps = TAPS**self.transforms.rank
        self.source = self.packer.source if self.packer else product.right
        #: The size of the weights of one tap, in one panel of a block along K.
        self.tap_bytes = self.kc * self.nr * self.source.dtype.itemsize

    def schedule(self) -> None:
        self.kernel.phase((self.m_blocks, self.k_blocks), self._transform)
        self.kernel.phase((self.m_blocks, self.n_blocks), self._task)

    def _transform(self, task: Task, ic: Dim, pc: Dim) -> None:
        patches, a = self._m_block(task, ic)
        self.transform_patches(task, patches, pc, a)

    def _task(self, task: Task, ic: Dim, jc: Dim) -> None:
        (patches, a), size = self._m_block(task, ic), _odd_lines(self.kc * self.nr)
        panels = task.scratch(FLOAT32, POINTS * size)
        c = task.scratch(FLOAT32, self.points * self.c_stride)
        parts = self.points // self.taps  # The GEMMs at so many points prefetch one tap.
        for pc in Span.whole(self.k_blocks).each():
            taps, following = self.tap_table(task, jc, pc), self._prefetch_table(task, jc, pc)
            for pages in self._pages(task, following):
                pages.prefetch()
            for row in Span.whole(self.points // POINTS).each():
                self.transform_filters(taps, pc, row, panels, size)
                with b.when(b.number(row).eq(0)):
                    for pages in self._pages(task, following):
                        pages.touch()
                for column in Span.whole(POINTS).each():
                    point, panel = row * POINTS + column, panels + column * size
                    start = following[point // parts] + point % parts * (self.tap_bytes // parts)
                    ahead = Prefetch(Pointer.at(start, storage_dtype(self.source.dtype)), parts)
                    self.macro_kernel(patches, pc, point, a, panel, c, ahead)
        self.finish(task, patches, jc, a, c)

    def _m_block(self, task: Task, ic: Dim) -> tuple[Span, Pointer]:
        """The patches of block `ic`, and its A. Blocks are even, as each transforms all filters."""
        a = task.shared_scratch(FLOAT32, self.m_blocks * self.a_size) + ic * self.a_size
        return Span.share(ic, self.m_blocks, self.m).named(), a

    def _prefetch_table(self, task: Task, jc: Dim, pc: Dim) -> Pointer:
        """A table of the weights to prefetch during block `pc`: the next block's if the filters are
        packed, and otherwise a share of the next panel's source."""
        if not self.packer:
            return self.tap_table(task, jc + (pc + 1) // self.k_blocks, (pc + 1) % self.k_blocks)
        table, size = b.stack_array(INT64, self.taps), self.product.taps * self.channels * self.nr
        first = self.packer.address(task, (0,), 0, 0) + (jc + 1) * size
        share = size // (self.k_blocks * self.taps)
        for tap in Span.whole(self.taps).each():
            table[tap] = (first + (pc * self.taps + tap) * share).address
        return table

    def _pages(self, task: Task, table: Pointer) -> Iterator[Pages]:
        source = self.source if self.packer else None
        for tap in Span.whole(self.taps).each():
            yield Pages(task, Pointer.at(table[tap], b.BYTE), self.tap_bytes, source)


def _odd_lines(count: Dim) -> Dim:
    """`count` floats padded to an odd number of lines, so that matrices fall in different sets."""
    return (dims.ceildiv(count, _LINE) // 2 * 2 + 1) * _LINE
