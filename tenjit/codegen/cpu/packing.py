"""Packs a product's right operand at run time, from wherever and however it lies in memory."""

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import Task
from tenjit.codegen.cpu.panel import Panel
from tenjit.codegen.cpu.tile import Columns, Stream
from tenjit.codegen.products import Product
from tenjit.codegen.span import Span
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.groups import is_free
from tenjit.dialect.indexing import Position
from tenjit.dialect.layouts import uncast

#: A matrix that is packed row by row is fetched this many rows ahead.
ROWS_AHEAD = 16


class Packer:
    """A panel's rows keep the order that they have in memory, so packing at most transposes."""

    def __init__(self, product: Product) -> None:
        self.product, taps, depth = product, product.taps, product.depth
        tap, step = indexing.index("tap", taps), Index("step", depth)
        column, batch = Index("column", product.columns), indexing.identity(product.batch)
        self.source, offset = uncast(
            product.right, product.in_right(batch, tap * depth + step, column)
        )
        self.types = self.source.dtype, product.right.dtype
        *down, across = (indexing.stride(offset, axis) for axis in (tap, step, column))
        is_even = across is not None and not is_free(self.source)
        #: How many taps lie between one step and the next: all of them in an OIHW filter.
        self.interleaved = taps if is_even and down == [1, taps] else 1
        in_order = self.interleaved > 1 or indexing.is_contiguous((taps, depth), down)
        #: Whether each column is contiguous, and then how far apart they lie.
        self.by_column, self.pitch = is_even and in_order, across or 0
        #: Whether the source of a strip is one block of memory, with the next strip's behind it.
        self.dense = self.by_column and isinstance(depth, int) and across == taps * depth

    def address(self, task: Task, batch: Position, row: Dim, column: Dim) -> Pointer:
        """Of an element of a matrix that lies by column."""
        corner = uncast(self.product.right, self.product.in_right(batch, 0, 0))[1]
        return task.buffers[self.source] + (corner + column * self.pitch + row)

    def columns(self, task: Task, batch: Position, row: Dim, columns: Span) -> Columns:
        return Columns(self.address(task, batch, row, columns.start), self.pitch, columns.length)

    def pack(
        self, panels: Panel, batch: Position, rows: Span, columns: Span, ahead: Stream | None = None
    ) -> None:
        """Fill as many panels as `columns` need, and fetch the first share of `ahead`."""
        product, task, width = self.product, panels.task, panels.width
        count = dims.ceildiv(columns.length, width)

        def read(step: Dim, column: Dim) -> Value:
            return task.value(product.right, product.in_right(batch, step, column))

        whole = 0 if self.by_column else columns.length // width
        # Across all the whole panels, since the source then comes in runs of several lines.
        for row in rows.each() if whole != 0 else ():
            for number in Span.whole(whole).each():
                side = b.named(columns.start + number * width, product.columns)
                later = product.in_right(batch, row + ROWS_AHEAD, side)
                task.prefetch_at(*uncast(product.right, later), width)
                for lane in (n + b.lanes(panels.lanes) for n in range(0, width, panels.lanes)):
                    panels.nth(number).row(row - rows.start)[lane] = read(row, side + lane)
        for number in Span(whole, count, count).each():
            panel = panels.nth(number)
            part = Span.block(columns.start // width + number, width, product.columns)
            if self.by_column:
                source = self.columns(task, batch, rows.start, part)
                fetch = ahead.share(number, 0) if ahead else None
                panel.fill_columns(source, rows.length, self.types, fetch)
            else:
                panel.fill(rows, part, read, by_column=False)
