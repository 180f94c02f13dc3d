"""Matrix products, and convolution as a product whose rows are gathered by pointer.

A task takes a block of rows and a strip of a few panels. It walks down the block a register tile
at a time, so the strip stays in the second-level cache while the next one is prefetched. Each
tile's results wait in a small buffer in the first-level cache, from which the epilogue reads them.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.codegen.cpu.idle_pages import Pages
from tenjit.compiler.codegen.cpu.kernel import Kernel, Task
from tenjit.compiler.codegen.cpu.panel import Panel, round_up
from tenjit.compiler.codegen.cpu.tile import ROWS, Operands, Prefetch, Rows, Tile, panel_width
from tenjit.compiler.codegen.products import MatrixProduct, Product
from tenjit.compiler.codegen.span import Span
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.groups import is_free
from tenjit.dialect.indexing import Position
from tenjit.passes.pack_weights import steps_in_word

#: With fewer tiles in a block, weights would not arrive from memory as fast as they are used.
LEAST_TILES = 12
#: Enough that threads finish at about the same time.
WANTED_TASKS = 32
#: The same two where each task packs its own strip, which is worth doing less often.
PACKING = 96, 8
#: With few rows, a matrix of so many bytes is not worth sharing out. With many, rows will do.
SMALL_MATRIX = 32 << 10
#: How much of each row a pass takes there.
RUN_BYTES = 4096
#: A matrix that is packed row by row is fetched this many rows ahead.
ROWS_AHEAD = 16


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
        steps = steps_in_word(self.left.dtype, self.right.dtype)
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
        return whole and not is_free(base) and across is not None and in_order


class TabledMatmul(MatrixProduct, TabledProduct):
    def fill_table(
        self, task: Task, table: Pointer, batch: Position, rows: Span, taps: Span, steps: Span
    ) -> None:
        for row in rows.each():
            first = task.address(self.left, self.in_left(batch, row, 0)) + steps.start
            table[row - rows.start] = first.address


def matmul(kernel: Kernel, anchor: Tensor) -> None:
    Blocking(kernel, TabledMatmul(anchor)).schedule()


@dataclass(frozen=True)
class Strip:
    first: Pointer
    count: Dim
    stride: Dim
    #: How many elements of each panel come from memory, with those for the next pass or strip
    #: right after the last; 0 for panels in scratch.
    streamed: Dim = 0
    #: How far back from there they lie, when the next block of rows starts the matrix again.
    rewind: Dim = 0

    def share_of_next(self, panel: Dim, tile: Dim, tiles: Dim) -> Prefetch:
        """What a tile fetches of the panel that will take the place of `panel`."""
        successor = (self.count - 1 + panel) * self.stride + self.streamed - self.rewind
        return Prefetch(self.first + (successor + tile * (self.streamed // tiles)), tiles)


class Blocking:
    """Cuts a product's depth into passes, its columns into strips and its rows into blocks."""

    def __init__(self, kernel: Kernel, product: TabledProduct) -> None:
        self.kernel, self.product, self.dtype = kernel, product, product.anchor.dtype
        target = kernel.target
        self.width = width = panel_width(target, self.dtype, product.columns)
        self.lanes = target.lanes(self.dtype)
        self.in_place = product.is_packed(width)
        stored = product.left.dtype, product.right.dtype if self.in_place else self.dtype
        self.tile = Tile(kernel.program, target, self.dtype, width, stored)
        left_size, size = (dtype.itemsize for dtype in stored)

        # A strip, the one being prefetched, and the rows that pass by share the cache.
        most_steps = max(target.l2_bytes // 4 // (width * size * self.lanes), 1) * self.lanes
        strip_steps = most_steps
        if not self.in_place:  # No strip is prefetched, and a tile's rows stay in the first level.
            strip_steps, most_steps = 2 * most_steps, min(most_steps, RUN_BYTES // left_size)
        self.steps: Dim = most_steps
        depth = dims.maximum(product.depth, 1)
        if isinstance(depth, int):
            self.steps = round_up(dims.ceildiv(depth, dims.ceildiv(depth, most_steps)), self.lanes)
        self.step_blocks = dims.ceildiv(depth, self.steps)
        self.tap_blocks = dims.ceildiv(product.taps, max(dims.estimate(most_steps // depth), 1))

        # Whatever is not known is taken at its worst: a great depth, and few rows.
        total = product.taps * dims.estimate(depth, size=most_steps)
        panels, self.tiles = dims.ceildiv(product.columns, width), Tile.count(product.rows)
        least, tasks = (LEAST_TILES, WANTED_TASKS) if self.in_place else PACKING
        pieces = dims.product(product.batch) * panels * dims.maximum(self.tiles // least, 1)
        fitting = strip_steps // (total if self.in_place else min(total, most_steps))
        count = dims.maximum(dims.minimum(pieces // tasks, dims.minimum(panels, fitting)), 1)
        if self.in_place and dims.estimate(panels) * total * width * size <= SMALL_MATRIX:
            count = dims.maximum(dims.minimum(panels, fitting), 1)
        self.panels = dims.estimate(count, size=1) if self.in_place else count
        self.strips = dims.ceildiv(panels, self.panels)
        # A single strip stays in the cache, and then it is the rows that have to be fetched.
        self.rows_stream = self.in_place and self.strips == self.step_blocks == product.taps == 1

        cached = target.l2_bytes // 2 // (ROWS * total * left_size)
        self.block_tiles = max(cached, least if self.in_place else 2 * least)
        others = dims.maximum(dims.product(product.batch) * self.strips, 1)
        wanted = dims.minimum(dims.ceildiv(tasks, others), self.tiles // LEAST_TILES)
        self.row_blocks = dims.maximum(dims.ceildiv(self.tiles, self.block_tiles), wanted)

    def schedule(self) -> None:
        self.kernel.phase((*self.product.batch, self.row_blocks, self.strips), self._task)

    def _task(self, task: Task, *cell: Dim) -> None:
        product, strip_width = self.product, self.panels * self.width
        batch, (row_block, strip) = cell[:-2], cell[-2:]
        tiles = Span.share(row_block, self.row_blocks, self.tiles)
        columns = Span.block(strip, strip_width, product.columns)
        table = self.tile.new_table(dims.estimate(dims.ceildiv(product.taps, self.tap_blocks)))
        # With several passes over the depth, every tile of the block holds its partial sums.
        passes = self.tap_blocks * self.step_blocks
        held = 0 if passes == 1 else ROWS * strip_width
        results = task.scratch(self.dtype, ROWS * strip_width + (self.block_tiles - 1) * held)
        product.prepare(task, self.steps)

        for number in Span.whole(passes).each():
            taps = Span.share(number // self.step_blocks, self.tap_blocks, product.taps)
            steps = Span.block(number % self.step_blocks, self.steps, product.depth)
            panels = self._panels(task, batch, taps, steps, columns)
            pages = None
            if self.in_place and not self.rows_stream:
                panels = replace(panels, rewind=self._rewind(panels, row_block, strip, number))
                size = panels.count * panels.streamed * product.right.dtype.itemsize
                pages = Pages(task, panels.share_of_next(0, 0, 1).start, size)
                pages.announce()
            for tile in tiles.each():
                rows, turn = Span.share(tile, self.tiles, product.rows).named(), tile - tiles.start
                if pages:
                    with b.when(b.number(turn).eq(1)):
                        pages.wake()
                out = results + turn * held
                product.fill_table(task, table, batch, rows, taps, steps)
                for panel in Span.whole(panels.count).each():
                    for row in rows.each():
                        first = product.point(batch, row, columns.start + panel * self.width)
                        task.prefetch_results(first, self.width)
                    operands = Operands(
                        Rows(table, taps.length, steps.length),
                        panels.first + panel * panels.stride,
                        out + panel * self.width,
                        strip_width,
                        accumulate=number,
                    )
                    if self.rows_stream or not self.in_place:
                        ahead = self._share_of_next_rows(table, rows, panel)
                    else:
                        ahead = panels.share_of_next(panel, turn, tiles.length)
                    self.tile.multiply(rows.length, product.rows, operands, ahead)
                with b.when(b.number(number).eq(passes - 1)):
                    self._epilogue(task, batch, rows, columns, out)

    def _rewind(self, panels: Strip, row_block: Dim, strip: Dim, number: Dim) -> Dim:
        """The size of the matrix in a block's last pass over it, if another block follows."""
        to_come = self.strips - 1 - strip + self.tap_blocks * self.step_blocks - 1 - number
        again = dims.is_negative(to_come - 1) * dims.is_negative(row_block + 1 - self.row_blocks)
        size = dims.ceildiv(self.product.columns, self.width) * panels.stride
        return b.variable(b.number(again * size)) if again != 0 else 0

    def _share_of_next_rows(self, table: Pointer, rows: Span, panel: Dim) -> Prefetch:
        """What the product by one panel fetches of the next tile's rows, if they follow these."""
        depth, dtype, last = self.product.depth, self.product.left.dtype, table[rows.length - 1]
        if not self.in_place:  # A row each, as their runs may lie apart.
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
                task.give(self.product.anchor, out[place])
                task.store_all(self.product.point(batch, row, column))

    def _panels(self, task: Task, batch: Position, taps: Span, steps: Span, columns: Span) -> Strip:
        """The panels of a strip: in place if the matrix is packed, and otherwise in scratch."""
        product, width = self.product, self.width
        count, length = dims.ceildiv(columns.length, width), taps.length * steps.length
        total, start = product.taps * product.depth, taps.start * product.depth + steps.start
        step, column, offset = product.right_offset(batch)
        if self.in_place:
            here, beside = (
                dims.substitute(offset, {step: start, column: columns.start + shift})
                for shift in (0, width)
            )
            first = task.buffers[product.right.unview()[0]] + here
            return Strip(first, count, beside - here, streamed=length * width)

        most = dims.ceildiv(product.taps, self.tap_blocks) * self.steps
        scratch = Panel(task, self.dtype, most, width, count=self.panels)
        by_column = product.taps == 1 and indexing.stride(offset, step) == 1

        def read(step: Dim, column: Dim) -> Value:
            return task.value(product.right, product.in_right(batch, step, column))

        whole = 0 if by_column else columns.length // width
        # Across all the whole panels, since the source then comes in runs of several lines.
        for row in Span(start, start + length, total).each() if whole != 0 else ():
            for number in Span.whole(whole).each():
                side = b.named(columns.start + number * width, product.columns)
                task.prefetch(product.right, product.in_right(batch, row + ROWS_AHEAD, side), width)
                for lane in (n + b.lanes(self.lanes) for n in range(0, width, self.lanes)):
                    scratch.nth(number).row(row - start)[lane] = read(row, side + lane)
        for number in Span(whole, count, count).each():
            scratch.nth(number).fill(
                Span(start, start + length, total),
                Span.block(columns.start // width + number, width, product.columns),
                read,
                by_column,
            )
        return Strip(scratch.data, count, scratch.capacity * width)
