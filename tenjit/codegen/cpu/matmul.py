"""Matrix products, and convolution as a product whose rows are gathered by pointer.

A task takes a block of rows and a strip of a few panels. It walks down the block a register tile
at a time, so the strip stays in the second-level cache while the next one is prefetched. Each
tile's results wait in a small buffer in the first-level cache, from which the epilogue reads them.

Constant weights are packed already. Any other right operand is packed here, a strip at a time, and
it is then the next strip's source that is prefetched.

A few rows by a row-major matrix that nobody packed, as when GPT-2 decodes a batch.

Packing would cost more than the product. Instead the matrix is read once, along its rows, and each
few of those add their outer products to sums that stay in the first-level cache.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer
from tenjit.codegen.cpu.kernel import CpuKernel, Pages, Task
from tenjit.codegen.cpu.microkernel import (
    ROWS,
    DotTile,
    Operands,
    Prefetch,
    Rows,
    Stream,
    Tile,
    panel_width,
)
from tenjit.codegen.cpu.packing import Packer, Panel, round_up
from tenjit.codegen.loops import Span
from tenjit.codegen.products import MatrixProduct, Product
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.groups import DOT_K_UNIT, is_free, k_per_lane, locate_through_cast
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import FLOATS

#: With fewer tiles in a block, weights would not arrive from memory as fast as they are used.
LEAST_TILES = 12
#: Enough that threads finish at about the same time.
WANTED_TASKS = 32
#: The same two where each task packs its own strip, which is worth doing less often.
PACKING = 96, 8
#: With few rows, a matrix of so many bytes is not worth sharing out. With many, rows will do.
SMALL_MATRIX = 32 << 10
#: How much of each row a pass takes where a tile's rows have to stay in the first-level cache.
RUN_BYTES = 4096
#: Beside so many rows, packing costs little even if its loads from memory are not hidden.
MANY_ROWS = 512
#: Dot products beat packing up to so many rows, if there are so many steps for each.
DOT_ROWS, STEPS_A_DOT = 24, 16


class TabledProduct(Product):
    """A product whose left operand is read through a table of pointers to its rows."""

    @abstractmethod
    def fill_table(
        self, task: Task, table: Pointer, batch: Position, rows: Span, taps: Span, steps: Span
    ) -> None:
        """Point `table[tap * ROWS + row]` at the first of `steps` in each row."""

    def prepare(self, task: Task, steps: Dim) -> None:
        """Set up what `fill_table` needs for runs of at most `steps`."""

    def right_offset(self, batch: Position) -> tuple[Index, Index, Dim]:
        """Variables for a step and a column, and that element's offset in the right operand."""
        step, column = Index("step", self.taps * self.depth), Index("column", self.columns)
        return step, column, self.right.locate(self.in_right(batch, step, column))[1]

    def is_packed(self, width: int) -> bool:
        """Whether the right operand lies in memory as whole panels."""
        base = self.right.unview()[0]
        step, column, offset = self.right_offset(indexing.identity(self.batch))
        panel = indexing.index("panel", dims.ceildiv(self.columns, width))
        lane = Index("within", width)
        steps = k_per_lane(self.left.dtype, self.right.dtype)
        words = step.extent // steps
        word, part = indexing.index("word", words), indexing.index("part", steps)
        place = 0 if self.columns == 1 else panel * width + lane
        offset = dims.substitute(offset, {column: place, step: word * steps + part})
        if self.columns == 1:  # An index map says nothing of an axis of one element.
            offset += lane * steps
        across, *strides = (indexing.stride(offset, axis) for axis in (panel, word, lane, part))
        last = (width, steps) if steps > 1 else (width,)
        whole = base.shape[-len(last) :] == last and (offset - lane * steps - part) % width == 0
        in_order = indexing.is_contiguous((words, width, steps), strides)
        stored = not is_free(base) and not isinstance(base.op, ops.Cast)
        return whole and stored and across is not None and in_order


class TabledMatmul(MatrixProduct, TabledProduct):
    def fill_table(
        self, task: Task, table: Pointer, batch: Position, rows: Span, taps: Span, steps: Span
    ) -> None:
        for row in rows.each():
            first = task.address(self.left, self.in_left(batch, row, 0)) + steps.start
            table[row - rows.start] = first.address


def matmul(kernel: CpuKernel, anchor: Tensor) -> None:
    product = TabledMatmul(anchor)
    blocking = Blocking(kernel, product)
    few = suits(product) if blocking.own else 0
    if few != 0:
        rank_updates(kernel, product, few)
    if few != 1:
        blocking.schedule(chosen=1 - few)


@dataclass(frozen=True)
class Strip:
    """Panels that lie `stride` apart, and what to fetch for those that will take their place."""

    first: Pointer
    stride: Dim
    following: Stream | None = None
    pages: Pages | None = None


class Blocking:
    """Cuts a product's depth into passes, its columns into strips and its rows into blocks."""

    def __init__(self, kernel: CpuKernel, product: TabledProduct) -> None:
        self.kernel, self.product, self.dtype = kernel, product, product.anchor.dtype
        target = kernel.target
        self.width = width = panel_width(target, self.dtype, product.columns)
        self.lanes = target.lanes(self.dtype)
        self.packer = packer = None if product.is_packed(width) else Packer(product)
        stored = product.left.dtype, self.dtype if packer else product.right.dtype
        interleaved = packer.interleaved if packer else 1
        self.tile = Tile(kernel.program, target, self.dtype, width, stored, interleaved)
        left_size, size = (dtype.itemsize for dtype in stored)

        elements, many = product.right.size, dims.estimate(product.rows, 1) >= MANY_ROWS
        small = isinstance(elements, int) and elements * size <= 2 * target.l2_bytes
        #: The packer, if each task packs its own strip. A first phase packs a small matrix by
        #: many rows, whose tasks can then be as short as for one that was packed already.
        self.own = own = None if small and many else packer
        #: 1 where dot products take the place of packing, or else 0. Symbols leave it to the call.
        self.dots = self._favours_dots(own) if own else 0
        streams = not own or (own.dense and not many)  # Whether the next strip is prefetched.

        # A strip, the one being prefetched, and the rows that pass by share the cache.
        most_steps = max(target.l2_bytes // 4 // (width * size * self.lanes), 1) * self.lanes
        strip_steps, unit = most_steps * (1 if streams else 2), self.lanes
        if not streams or self.dots != 0:
            most_steps = min(most_steps, RUN_BYTES // left_size)
            unit = unit if self.dots == 0 else DOT_K_UNIT
        self.steps = run = round_up(max(most_steps // interleaved, 1), unit)
        depth = dims.maximum(product.depth, 1)
        if isinstance(depth, int):
            self.steps = round_up(dims.ceildiv(depth, dims.ceildiv(depth, run)), unit)
        self.step_blocks = dims.ceildiv(depth, self.steps)
        most_taps = max(dims.estimate(most_steps // depth), interleaved)
        self.tap_blocks = dims.ceildiv(product.taps, most_taps)

        # Whatever is not known is taken at its worst: a great depth, and few rows.
        total = product.taps * dims.estimate(depth, size=most_steps)
        panels, self.tiles = dims.ceildiv(product.columns, width), Tile.count(product.rows)
        least, tasks = PACKING if own else (LEAST_TILES, WANTED_TASKS)
        pieces = dims.product(product.batch) * panels * dims.maximum(self.tiles // least, 1)
        fitting = strip_steps // (total if streams else min(total, most_steps))
        count = dims.minimum(pieces // (WANTED_TASKS if streams else tasks), panels)
        if streams and dims.estimate(panels) * total * width * size <= SMALL_MATRIX:
            count = panels
        count = dims.maximum(dims.minimum(count, fitting), 1)
        self.panels = count if own else dims.estimate(count, size=1)
        self.strips = dims.ceildiv(panels, self.panels)
        # A single strip stays in the cache, and then it is the rows that have to be fetched.
        self.rows_follow = streams and self.strips == self.step_blocks == product.taps == 1
        self.streams = streams and not self.rows_follow

        cached = target.l2_bytes // 2 // (ROWS * total * left_size)
        self.block_tiles = max(cached, 2 * least if own else least)
        others = dims.maximum(dims.product(product.batch) * self.strips, 1)
        wanted = dims.minimum(dims.ceildiv(tasks, others), self.tiles // LEAST_TILES)
        self.row_blocks = dims.maximum(dims.ceildiv(self.tiles, self.block_tiles), wanted)

    def _favours_dots(self, packer: Packer) -> Dim:
        product, depth = self.product, self.product.depth
        suits = packer.by_column and product.taps == 1 and self.dtype in FLOATS
        if not suits or not isinstance(depth, int) or depth % DOT_K_UNIT:
            return 0
        # Each tile would round the weights again.
        most = DOT_ROWS if len(set(packer.types)) == 1 else ROWS
        return dims.is_negative(product.rows - 1 - min(most, depth // STEPS_A_DOT))

    def schedule(self, chosen: Dim = 1) -> None:
        """Nothing runs where `chosen` is 0."""
        if self.packer and not self.own:
            panels = dims.ceildiv(self.product.columns, self.width)
            self.kernel.phase((*self.product.batch, panels), partial(self._pack, self.packer))
        self.kernel.phase((*self.product.batch, self.row_blocks * chosen, self.strips), self._task)

    def _shared_panel(self, task: Task, batch: Position, number: Dim) -> Panel:
        product = self.product
        grid = *product.batch, dims.ceildiv(product.columns, self.width)
        depth, count = product.taps * product.depth, dims.product(grid)
        panels = Panel(task, self.dtype, depth, self.width, count, shared=True)
        return panels.nth(indexing.ravel((*batch, number), grid))

    def _pack(self, packer: Packer, task: Task, *cell: Dim) -> None:
        product, batch, number = self.product, cell[:-1], cell[-1]
        rows = Span.whole(product.taps * product.depth)
        columns = Span.block(number, self.width, product.columns)
        packer.pack(self._shared_panel(task, batch, number), batch, rows, columns)

    def _task(self, task: Task, *cell: Dim) -> None:
        product, width, strip_width = self.product, self.width, self.panels * self.width
        batch, (row_block, strip) = cell[:-2], cell[-2:]
        tiles = Span.share(row_block, self.row_blocks, self.tiles)
        columns = Span.block(strip, strip_width, product.columns)
        table = self.tile.new_table(dims.estimate(dims.ceildiv(product.taps, self.tap_blocks)))
        # With several passes over the depth, every tile of the block holds its partial sums.
        passes = self.tap_blocks * self.step_blocks
        held = 0 if passes == 1 else ROWS * strip_width
        results = task.scratch(self.dtype, ROWS * strip_width + (self.block_tiles - 1) * held)
        product.prepare(task, self.steps)
        # Packing takes about as long as a tile, and fetches as large a share of the next strip.
        packs = 1 - self.dots if self.own else 0

        for number in Span.whole(passes).each():
            taps = Span.share(number // self.step_blocks, self.tap_blocks, product.taps)
            steps = Span.block(number % self.step_blocks, self.steps, product.depth)
            start = taps.start * product.depth + steps.start * self.tile.interleaved
            depth = Span(start, start + taps.length * steps.length, product.taps * product.depth)
            if self.own:
                panels = self._pack_strip(
                    self.own, task, batch, depth, columns, tiles.length + packs
                )
            else:
                rewinds = self._rewinds(row_block, strip, number)
                panels = self._find_strip(task, batch, depth, columns, tiles.length, rewinds)
            for tile in tiles.each():
                rows, turn = Span.share(tile, self.tiles, product.rows).named(), tile - tiles.start
                if panels.pages:
                    with b.when(b.number(turn + packs).eq(1)):
                        panels.pages.wake()
                out = results + turn * held
                product.fill_table(task, table, batch, rows, taps, steps)
                for panel in Span.whole(dims.ceildiv(columns.length, width)).each():
                    side = Span.block(strip * self.panels + panel, width, product.columns)
                    for row in rows.each():
                        task.prefetch_results(product.point(batch, row, side.start), width)
                    operands = Operands(
                        Rows(table, taps.length, steps.length),
                        panels.first + panel * panels.stride,
                        out + panel * width,
                        strip_width,
                        accumulate=number,
                    )
                    if panels.following:
                        ahead = panels.following.share(panel, turn + packs)
                    else:
                        ahead = self._share_of_next_rows(table, rows, panel)
                    for dots in b.specialize(self.dots):
                        if self.own and dots:
                            right = self.own.columns(task, batch, start, side)
                            dot = DotTile(self.kernel.program, self.kernel.target, self.own.types)
                            dot.multiply(rows.length, product.rows, operands, right, ahead)
                        else:
                            self.tile.multiply(rows.length, product.rows, operands, ahead)
                with b.when(b.number(number).eq(passes - 1)):
                    self._epilogue(task, batch, rows, columns, out)

    def _pack_strip(
        self, packer: Packer, task: Task, batch: Position, depth: Span, columns: Span, shares: Dim
    ) -> Strip:
        """The passes over a strip fetch all of the next one's source, in its order in memory."""
        # With room to spare, or rows would be written to lines that evict each other.
        most = dims.ceildiv(self.product.taps, self.tap_blocks) * self.steps + 1
        scratch = Panel(task, self.dtype, most, self.width, self.panels)
        size, following, pages = depth.length * self.width, None, None
        if self.streams:
            first = packer.address(
                task, batch, depth.start * self.panels * self.width, columns.stop
            )
            following = Stream(first, size, size, shares)
            pages = Pages(task, first, size * self.panels * first.dtype.itemsize, packer.source)
            pages.announce()
        if self.dots != 1:
            with b.when(b.number(self.dots).eq(0)):
                packer.pack(scratch, batch, depth, columns, following)
        return Strip(scratch.data, scratch.capacity * self.width, following, pages)

    def _find_strip(
        self, task: Task, batch: Position, depth: Span, columns: Span, shares: Dim, rewinds: Dim
    ) -> Strip:
        """In a matrix that is packed already, where the next pass or strip lies right behind."""
        product, width = self.product, self.width
        if self.packer:
            panel = self._shared_panel(task, batch, columns.start // width)
            first, stride = panel.row(depth.start), panel.capacity * width
        else:
            step, column, offset = product.right_offset(batch)
            here, beside = (
                dims.substitute(offset, {step: depth.start, column: columns.start + shift})
                for shift in (0, width)
            )
            first, stride = task.buffers[product.right.unview()[0]] + here, beside - here
        if not self.streams:
            return Strip(first, stride)
        count, size = dims.ceildiv(columns.length, width), depth.length * width
        back = rewinds * dims.ceildiv(product.columns, width) * stride
        following = first + ((count - 1) * stride + size - back)
        pages = None if self.packer else Pages(task, following, count * size * first.dtype.itemsize)
        if pages:
            pages.announce()
        return Strip(first, stride, Stream(following, size, stride, shares), pages)

    def _rewinds(self, row_block: Dim, strip: Dim, number: Dim) -> Dim:
        """1 in a block's last pass over the matrix, if another block follows, and otherwise 0."""
        to_come = self.strips - 1 - strip + self.tap_blocks * self.step_blocks - 1 - number
        again = dims.is_negative(to_come - 1) * dims.is_negative(row_block + 1 - self.row_blocks)
        return b.variable(b.number(again)) if again != 0 else 0

    def _share_of_next_rows(self, table: Pointer, rows: Span, panel: Dim) -> Prefetch:
        """What the product by one panel fetches of the next tile's rows, if they follow these."""
        depth, dtype, last = self.product.depth, self.product.left.dtype, table[rows.length - 1]
        if not self.rows_follow:  # A row each, as their runs may lie apart.
            pitch = table[dims.minimum(rows.length - 1, 1)] - table[0]
            row = last + pitch * b.number(dims.minimum(panel + 1, ROWS))
            return Prefetch(Pointer.at(row, dtype), self.width)
        following, share = Pointer.at(last, dtype) + depth, ROWS * depth // self.panels
        parts = dims.maximum(self.width * self.panels // ROWS, 1)
        return Prefetch(following + panel * share, parts)

    def _epilogue(
        self, task: Task, batch: Position, rows: Span, columns: Span, out: Pointer
    ) -> None:
        # Two vectors at once halve the loop's cost, and hide the latencies of a long epilogue.
        pair = 2 * self.lanes
        even = self.width % pair == self.product.columns % pair == 0
        for row in rows.each():
            for column in columns.vectors(pair if even else self.lanes):
                place = (row - rows.start) * self.panels * self.width + column - columns.start
                task.bind(self.product.anchor, out[place])
                task.store_all(self.product.point(batch, row, column))


MOST_ROWS = 24
#: About how many columns make a task. In shorter runs, memory is slow to read.
STRIP = 256
#: How many rows of the matrix an update takes, and how many ahead they are fetched.
RANK, AHEAD = 4, 12


def suits(product: Product) -> Dim:
    """1 or 0. Symbolic rows leave it to the call."""
    depth, columns = product.depth, product.columns
    if product.batch or not isinstance(depth, int) or not isinstance(columns, int):
        return 0
    position = indexing.identity((depth, columns))
    by_row = indexing.stride(locate_through_cast(product.right, position)[1], position[1]) == 1
    if not by_row or depth % RANK or columns < STRIP or product.anchor.dtype not in FLOATS:
        return 0
    return dims.is_negative(product.rows - 1 - MOST_ROWS)


def rank_updates(kernel: CpuKernel, product: Product, chosen: Dim) -> None:
    """Nothing runs where `chosen` is 0."""
    dtype, rows = product.anchor.dtype, Span.whole(product.rows)
    width = kernel.target.lanes(dtype) * kernel.target.registers // 8
    strips = round_up(dims.ceildiv(product.columns, STRIP), 2)
    size = round_up(dims.ceildiv(product.columns, strips), width)
    pitch = size + width  # Rows that are a power of two apart would evict each other.

    def body(task: Task, _: Dim, strip: Dim) -> None:
        columns = Span.block(strip, size, product.columns)
        left, sums = (task.scratch(dtype, MOST_ROWS * count) for count in (RANK, pitch))
        for place in Span.whole(product.rows * pitch).vectors(width):
            sums[place] = 0
        for number in Span.whole(product.depth // RANK).each():
            steps = [number * RANK + n for n in range(RANK)]
            for row in rows.each():
                position = product.in_left((), row, steps[0] + b.lanes(RANK))
                left[row * RANK + b.lanes(RANK)] = task.value(product.left, position)
            for column in columns.vectors(width):
                right = [task.value(product.right, (step, column)) for step in steps]
                for step in steps:
                    later = step + AHEAD, b.first_lane(column)
                    task.prefetch_at(*locate_through_cast(product.right, later), width)
                for row in rows.each():
                    total = sums[place := row * pitch + column - columns.start]
                    for n, vector in enumerate(right):
                        total = b.fma(left[row * RANK + n], vector, total)
                    sums[place] = total
        for row in rows.each():
            for column in columns.vectors(width):
                task.bind(product.anchor, sums[row * pitch + column - columns.start])
                task.store_all(product.point((), row, column))

    kernel.phase((chosen, dims.ceildiv(product.columns, size)), body)
