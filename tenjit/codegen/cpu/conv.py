"""Convolution as a matrix product: a row for each pixel, and a run of channels for each tap.

Convolution with fewer multiplications, by Winograd's method.

Each patch of the input, and the filters, are transformed to 36 points. At each point there is a
plain matrix product, with a row for each patch, and the 36 products transform back to results.

Filters are transformed at run time, so that weights take no more memory, nor time to fetch, than
for a direct convolution. A first phase transforms the filters if they are few, and otherwise the
patches. Each task of the second transforms its part of the other operand, within the cache.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import CpuKernel, Pages, Task
from tenjit.codegen.cpu.matmul import Blocking, TabledProduct
from tenjit.codegen.cpu.microkernel import ROWS, Operands, Prefetch, Rows, Tile
from tenjit.codegen.cpu.packing import Packer, Panel
from tenjit.codegen.cpu.window import window
from tenjit.codegen.cpu.winograd import (
    POINTS,
    TAPS,
    Axis,
    Fallback,
    Patch,
    Transforms,
    cut,
    patch_count,
    pays,
)
from tenjit.codegen.elements import point_at
from tenjit.codegen.elementwise import storage_dtype
from tenjit.codegen.loops import Span, nested
from tenjit.codegen.products import Convolution
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import has_narrow_groups
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import FLOAT32, INT32, INT64
from tenjit.target import CACHE_LINE


def conv(kernel: CpuKernel, anchor: Tensor) -> None:
    if has_narrow_groups(anchor):
        return window(kernel, anchor)
    product = TabledConvolution(anchor)
    direct = Blocking(kernel, product)
    suits_winograd = product.batch == (1,) and anchor.dtype == FLOAT32
    if suits_winograd and pays(product, direct.lanes):
        return winograd(kernel, product, direct.width, direct.packer)
    return direct.schedule()


class TabledConvolution(Convolution, TabledProduct):
    def prepare(self, task: Task, steps: Dim) -> None:
        if self.padded:
            # A tap that falls on padding points here.
            self.zeros = task.scratch(self.anchor.dtype, steps)
            for place in Span.whole(steps).vectors(task.target.lanes(self.anchor.dtype)):
                self.zeros[place] = 0

    def fill_table(
        self, task: Task, table: Pointer, batch: Position, rows: Span, taps: Span, steps: Span
    ) -> None:
        for row, pixel in self._pixels(rows):
            for tap in taps.each():
                under = self.under(pixel, tap)
                first = task.address(self.left, (*under, 0))
                address = (first + (batch[0] * self.depth + steps.start)).address
                if self.padded:
                    edges = [(b.number(under[axis]), self.left.shape[axis]) for axis in self.padded]
                    inside = reduce(b.Value.__and__, ((at >= 0) & (at < n) for at, n in edges))
                    address = b.select(inside, address, self.zeros.address)
                table[(tap - taps.start) * ROWS + row - rows.start] = address

    def _pixels(self, rows: Span) -> Iterator[tuple[Dim, Position]]:
        """A loop over rows. It counts the pixels along where finding each would take divisions."""
        sizes = self.anchor.shape[:-1]
        if not dims.variables(*sizes[1:]) or (self.taps == 1 and self.left.shape[:-1] == sizes):
            yield from ((row, self.pixel(row)) for row in rows.each())
            return
        counters = [b.Alloca(b.number(at)) for at in self.pixel(rows.start)]
        for row in rows.each():
            yield row, tuple(b.variable(at.value, size) for at, size in zip(counters, sizes))
            carry = b.number(1)
            for counter, size in reversed(list(zip(counters, sizes))):
                full = (moved := counter.value + carry).eq(b.number(size))
                counter.value, carry = b.select(full, 0, moved), full.astype(INT64)


#: In elements: half of a first-level cache.
NEAR = 4096
#: In filters. A wider strip would crowd the cache, and a narrower one write its results in scraps.
STRIP = 64
#: Transformed filters up to so many times the second-level cache come soon enough from the third.
FEW_FILTERS = 5
#: Register tiles in a band: enough to use the filters as fast as they come, and to share threads.
LEAST_TILES, MOST_TILES = 2, 16
_LINE = CACHE_LINE // FLOAT32.itemsize


def winograd(kernel: CpuKernel, product: Convolution, width: int, packer: Packer | None) -> None:
    """For a convolution of one group in float32, whose filters lie in panels of `width` unless
    there is a `packer`."""
    axes, filters = cut(product), dims.estimate(product.columns)
    patches = dims.estimate(patch_count(product))
    transformed = dims.estimate(product.depth) * filters * FLOAT32.itemsize
    transformed *= math.prod(axis.points * axis.pieces for axis in axes)
    few = transformed <= FEW_FILTERS * kernel.target.l2_bytes and filters < patches
    (FiltersFirst if few else PatchesFirst)(kernel, product, width, packer).schedule()


def _staggered(count: Dim) -> Dim:
    """Room for `count` elements in an odd number of lines, so that runs fall in different sets."""
    return (dims.ceildiv(count, _LINE) // 2 * 2 + 1) * _LINE


class Winograd:
    """Cuts the depth into *chunks*, each some channels of one piece of the window, the filters
    into *strips* of panels, and the patches into *bands*."""

    def __init__(
        self,
        kernel: CpuKernel,
        product: Convolution,
        width: int,
        packer: Packer | None,
        steps: int,
        panels: int,
    ) -> None:
        """`steps` and `panels` are the most in a chunk and in a strip."""
        self.kernel, self.product, self.width, self.axes = kernel, product, width, cut(product)
        program, target, self.packer = kernel.program, kernel.target, packer
        self.tile, self.lanes = Tile(program, target, FLOAT32, width), target.lanes(FLOAT32)
        self.grid = product.anchor.shape[0], *(axis.patches for axis in self.axes)
        self.patches = dims.product(self.grid)
        rank = sum(axis.points > 1 for axis in self.axes)
        self.points, self.transforms = POINTS**rank, Transforms(program, target, rank, self.lanes)

        self.interleaved = packer.interleaved if packer else 1
        self.channels = dims.estimate(product.depth)
        self.unit, blocks = math.gcd(self.channels, self.lanes), -(-self.channels // steps)
        self.steps = -(-self.channels // (blocks * self.unit)) * self.unit
        self.chunk_grid = *(axis.pieces for axis in self.axes), -(-self.channels // self.steps)
        self.chunks = math.prod(self.chunk_grid)

        total = -(-dims.estimate(product.columns) // width)
        self.panels = max(n for n in range(1, panels + 1) if total % n == 0)
        self.strips, self.strip = total // self.panels, self.panels * width

    def cut_bands(self, held: int) -> None:
        """For tasks that hold so many elements for each point of each patch."""
        fitting = self.kernel.target.l2_bytes // 2 // (self.points * held * FLOAT32.itemsize)
        self.band = min(max(fitting // ROWS, LEAST_TILES), MOST_TILES) * ROWS
        self.band = min(self.band, self.patches) if isinstance(self.patches, int) else self.band
        self.bands = dims.ceildiv(self.patches, self.band)
        #: From one point's matrix to the next one's, among the patches and among the sums.
        self.apart = _staggered(dims.minimum(self.band, self.patches) * self.steps)
        self.sums_apart = _staggered(dims.minimum(self.band, self.patches) * self.strip)
        #: A band's transforms are `[chunks, points, patches, steps]`, and then their peaks.
        self.peaks = self.chunks * self.points * self.apart
        self.band_size = self.peaks + _staggered(self.band * self.chunks)

    def chunk(self, chunk: Dim) -> tuple[Position, Span]:
        """Its piece of the window, and its channels."""
        *piece, block = indexing.unravel(chunk, self.chunk_grid)
        return tuple(piece), Span.block(block, self.steps, self.channels)

    def _zeros(self, count: int) -> Value:
        return self.kernel.program.data(bytes(count * FLOAT32.itemsize)).address

    def taps(self, task: Task, panel: Dim, chunk: Dim) -> Pointer:
        """A table of where each tap's weights are, once packed. Beyond the window are zeros."""
        (piece, channels), sizes = self.chunk(chunk), tuple(axis.taps for axis in self.axes)
        product, packer, table = self.product, self.packer, b.stack_array(INT64, math.prod(sizes))
        columns, total = (
            Span.block(panel, self.width, product.columns),
            product.taps * self.channels,
        )
        if packer:
            scratch = Panel(
                task,
                FLOAT32,
                self.interleaved * self.steps,
                self.width,
                product.taps // self.interleaved,
            )
            # Interleaved taps are one run of rows.
            for run in Span.whole(product.taps // self.interleaved).each():
                start = run * self.channels + channels.start * self.interleaved
                rows = Span(start, start + channels.length * self.interleaved, total)
                packer.pack(scratch.nth(run), (0,), rows, columns)
        for within in nested(map(Span.whole, sizes)):
            tap = tuple(n * size + at for n, size, at in zip(piece, sizes, within))
            number = indexing.ravel(tap, product.window)
            start = number * self.channels + channels.start
            if not packer:
                first = (
                    task.buffers[product.right.unview()[0]] + (panel * total + start) * self.width
                )
            else:
                first = scratch.row(number * (1 if self.interleaved > 1 else scratch.capacity))
            address = first.address
            for axis, at in zip(self.axes, tap):
                if axis.window % axis.taps:
                    zeros = self._zeros(self.steps * self.width * self.interleaved)
                    address = b.select(b.number(at) < axis.window, address, zeros)
            table[indexing.ravel(within, sizes)] = address
        return table

    def transform_filters(
        self, table: Pointer, chunk: Dim, row: Dim, out: Pointer, stride: Dim
    ) -> None:
        # A whole line at once: the taps are often a power of two apart, and evict each other.
        transforms = replace(self.transforms, lanes=math.gcd(self.width, _LINE))
        rows = self.chunk(chunk)[1].length, self.width, self.width * self.interleaved
        stored = FLOAT32 if self.packer else self.product.right.dtype
        transforms.filters(table, stored, rows, row, out, stride)

    def transform_patches(self, task: Task, patches: Span, chunk: Dim, left: Pointer) -> None:
        x, (piece, channels) = self.product.left, self.chunk(chunk)
        table, sizes = b.stack_array(INT64, self.points), tuple(axis.points for axis in self.axes)
        transforms, zeros = replace(self.transforms, lanes=self.unit), self._zeros(self.steps)
        for patch in patches.each():
            image, *cell = indexing.unravel(patch, self.grid)
            for point in nested(map(Span.whole, sizes)):
                under = list(map(Axis.under, self.axes, cell, piece, point))
                edges = zip(map(b.number, under), x.shape[1:])
                inside = reduce(Value.__and__, ((at >= 0) & (at < n) for at, n in edges))
                first = task.address(x, (image, *under, 0)) + channels.start
                table[indexing.ravel(point, sizes)] = b.select(inside, first.address, zeros)
            out = left + (chunk * self.points * self.apart + (patch - patches.start) * self.steps)
            peak = self._peak(left, chunk, patch - patches.start)
            transforms.pixels(table, channels.length, out, self.apart, peak)

    def _peak(self, left: Pointer, chunk: Dim, patch: Dim) -> Pointer:
        return left + (self.peaks + chunk * self.band + patch)

    def multiply(
        self,
        patches: Span,
        chunk: Dim,
        point: Dim,
        left: Pointer,
        panel: Pointer,
        sums: Pointer,
        ahead: Prefetch,
    ) -> None:
        """One point's product by one panel, into `sums`, which is `[points, patches, strip]`."""
        count = b.named(patches.length, self.band + 1)
        tiles, table = Tile.count(count), self.tile.new_table()
        left += (chunk * self.points + point) * self.apart
        for tile in Span.whole(tiles).each():
            rows, parts = Span.share(tile, tiles, count).named(), ahead.parts * tiles
            for row in range(ROWS):
                table[row] = (left + (rows.start + row) * self.steps).address
            a = Rows(table, 1, self.chunk(chunk)[1].length)
            out = sums + (point * self.sums_apart + rows.start * self.strip)
            share = Prefetch(ahead.start + tile * (self.steps * self.width // parts), parts)
            self.tile.multiply(
                rows.length, count, Operands(a, panel, out, self.strip, chunk), share
            )

    def finish(self, task: Task, patches: Span, strip: Dim, left: Pointer, sums: Pointer) -> None:
        anchor, sizes = self.product.anchor, tuple(axis.results for axis in self.axes)
        results = task.scratch(FLOAT32, math.prod(sizes) * self.strip)
        out = Patch(results, task.scratch(FLOAT32, self.strip), task.scratch(INT32, self.strip))
        fallback = Fallback(task, self.product, self.tile, self.steps, strip, self.panels)
        filters, peak = (
            Span.block(strip, self.strip, self.product.columns),
            b.stack_array(FLOAT32, 1),
        )
        for patch in patches.each():
            image, *cell = indexing.unravel(patch, self.grid)
            first = sums + (patch - patches.start) * self.strip
            peak[0] = 0
            for chunk in Span.whole(self.chunks).each():
                peak[0] = b.larger(self._peak(left, chunk, patch - patches.start).load(), peak[0])
            self.transforms.results(first, self.sums_apart, self.strip, peak, fallback.weights, out)
            fallback.repair((image, *cell), out)
            for within in nested(map(Axis.pixels, self.axes, cell)):
                places = zip(self.axes, cell, within)
                pixel = [b.named(a.first(n) + at * a.dilation, a.size) for a, n, at in places]
                row = results + (indexing.ravel(within, sizes) * self.strip - filters.start)
                for filter in filters.vectors(self.lanes):
                    task.bind(anchor, row[filter])
                    task.store_all(point_at(anchor.shape, (image, *pixel, filter)))


class FiltersFirst(Winograd):
    """A task transforms a band of patches, and multiplies it by all the filters."""

    def __init__(
        self, kernel: CpuKernel, product: Convolution, width: int, packer: Packer | None
    ) -> None:
        super().__init__(kernel, product, width, packer, NEAR // width, max(STRIP // width, 1))
        self.cut_bands(held=self.strip + self.chunks * self.steps)

    def schedule(self) -> None:
        self.kernel.phase((self.strips, self.chunks, self.panels), self._share)
        self.kernel.phase((self.bands,), self._task)

    def _panel(self, task: Task, *place: Dim) -> Pointer:
        shape = self.strips, self.chunks, self.points, self.panels, self.steps * self.width
        return task.shared_scratch(FLOAT32, math.prod(shape)) + indexing.ravel((*place, 0), shape)

    def _share(self, task: Task, strip: Dim, chunk: Dim, panel: Dim) -> None:
        table = self.taps(task, strip * self.panels + panel, chunk)
        for row in Span.whole(self.points // POINTS).each():
            out = self._panel(task, strip, chunk, row * POINTS, panel)
            self.transform_filters(table, chunk, row, out, self.steps * self.strip)

    def _task(self, task: Task, band: Dim) -> None:
        patches = Span.block(band, self.band, self.patches)
        left = task.scratch(FLOAT32, self.band_size)
        sums = task.scratch(FLOAT32, self.points * self.sums_apart)
        for chunk in Span.whole(self.chunks).each():
            self.transform_patches(task, patches, chunk, left)
        for strip in Span.whole(self.strips).each():
            for chunk, point, n in nested(map(Span.whole, (self.chunks, self.points, self.panels))):
                panel = self._panel(task, strip, chunk, point, n)
                ahead = Prefetch(panel + self.steps * self.width, 1)
                self.multiply(patches, chunk, point, left, panel, sums + n * self.width, ahead)
            self.finish(task, patches, strip, left, sums)


class PatchesFirst(Winograd):
    """A task transforms one panel, a row of points at a time, and multiplies a band by it."""

    def __init__(
        self, kernel: CpuKernel, product: Convolution, width: int, packer: Packer | None
    ) -> None:
        # Longer chunks save the sums some trips to memory, but one tile needs its panels near.
        one_tile = dims.estimate(patch_count(product)) <= ROWS
        super().__init__(
            kernel, product, width, packer, NEAR // (8 if one_tile else 4) // width, panels=1
        )
        self.cut_bands(held=width)

    def schedule(self) -> None:
        self.kernel.phase((self.bands, self.chunks), self._share)
        self.kernel.phase((self.bands, self.strips), self._task)

    def _band(self, task: Task, band: Dim) -> tuple[Span, Pointer]:
        """Its patches, and their transforms. Bands are even, as each pays for all the filters."""
        left = task.shared_scratch(FLOAT32, self.bands * self.band_size) + band * self.band_size
        return Span.share(band, self.bands, self.patches).named(), left

    def _share(self, task: Task, band: Dim, chunk: Dim) -> None:
        patches, left = self._band(task, band)
        self.transform_patches(task, patches, chunk, left)

    def _task(self, task: Task, band: Dim, strip: Dim) -> None:
        (patches, left), size = self._band(task, band), _staggered(self.steps * self.width)
        panels = task.scratch(FLOAT32, POINTS * size)
        sums = task.scratch(FLOAT32, self.points * self.sums_apart)
        # The products at so many points fetch as much from memory as one tap of a chunk has.
        parts = self.points // TAPS**self.transforms.rank
        for chunk in Span.whole(self.chunks).each():
            table, following = self.taps(task, strip, chunk), self._following(task, strip, chunk)
            for pages in self._pages(task, following):
                pages.announce()
            for row in Span.whole(self.points // POINTS).each():
                self.transform_filters(table, chunk, row, panels, size)
                with b.when(b.number(row).eq(0)):
                    for pages in self._pages(task, following):
                        pages.wake()
                for column in Span.whole(POINTS).each():
                    point, panel = row * POINTS + column, panels + column * size
                    start = following[point // parts] + point % parts * (self._tap_bytes // parts)
                    ahead = Prefetch(Pointer.at(start, storage_dtype(self._source.dtype)), parts)
                    self.multiply(patches, chunk, point, left, panel, sums, ahead)
        self.finish(task, patches, strip, left, sums)

    @property
    def _source(self) -> Tensor:
        return self.packer.source if self.packer else self.product.right

    @property
    def _tap_bytes(self) -> int:
        return self.steps * self.width * self._source.dtype.itemsize

    def _following(self, task: Task, strip: Dim, chunk: Dim) -> Pointer:
        """A table of what to fetch during a chunk: the next one, or a share of the next strip."""
        if not self.packer:
            return self.taps(task, strip + (chunk + 1) // self.chunks, (chunk + 1) % self.chunks)
        taps = TAPS**self.transforms.rank
        table, size = b.stack_array(INT64, taps), self.product.taps * self.channels * self.width
        first = self.packer.address(task, (0,), 0, 0) + (strip + 1) * size
        for tap in Span.whole(taps).each():
            table[tap] = (first + (chunk * taps + tap) * (size // (self.chunks * taps))).address
        return table

    def _pages(self, task: Task, taps: Pointer) -> Iterator[Pages]:
        source = self._source if self.packer else None
        for tap in Span.whole(TAPS**self.transforms.rank).each():
            yield Pages(task, Pointer.at(taps[tap], b.BYTE), self._tap_bytes, source)
