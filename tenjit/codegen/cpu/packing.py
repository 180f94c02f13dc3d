"""Fills a panel at run time, from a tensor with any layout.

Packs a product's right operand at run time, from wherever and however it lies in memory.
"""

import copy
from collections.abc import Callable

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import simd
from tenjit.codegen.cpu.kernel import Task
from tenjit.codegen.cpu.microkernel import Columns, Prefetch, Stream
from tenjit.codegen.elementwise import converted
from tenjit.codegen.loops import Span
from tenjit.codegen.products import Product
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.groups import is_free, locate_through_cast
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import DType
from tenjit.target import CACHE_LINE

#: Packing finishes so many rows of a panel, in the first-level cache, before the next.
BLOCK = 64


def round_up(size: Dim, unit: int) -> Dim:
    return dims.ceildiv(size, unit) * unit


class Panel:
    """Scratch for up to `capacity` rows of `width` elements."""

    def __init__(
        self,
        task: Task,
        dtype: DType,
        capacity: Dim,
        width: int,
        count: Dim = 1,
        shared: bool = False,
    ) -> None:
        self.task, self.dtype, self.width = task, dtype, width
        self.lanes = task.target.lanes(dtype)
        self.capacity = round_up(capacity, self.lanes)
        scratch = task.shared_scratch if shared else task.scratch
        self.data = scratch(dtype, count * self.capacity * width)

    def nth(self, number: Dim) -> "Panel":
        """One of the `count` panels that lie in a row."""
        panel = copy.copy(self)
        panel.data = self.row(number * self.capacity)
        return panel

    def row(self, row: Dim) -> Pointer:
        return self.data + row * self.width

    def fill(
        self, rows: Span, columns: Span, read: Callable[[Dim, Dim], Value], by_column: bool
    ) -> None:
        """Copy `read(row, column)`, down the columns if that is how the source lies in memory.

        Columns past the span become 0, as stale bits could be slow subnormals.
        """
        width, lanes = self.width, self.lanes
        if not by_column:
            self._clear_unless_full(self.data, columns)
            for row in rows.each():
                for column in columns.vectors(lanes):
                    self.row(row - rows.start)[column - columns.start] = read(row, column)
            return
        staging = self.task.scratch(self.dtype, self.capacity * width)
        self._clear_unless_full(staging, columns)
        # `vectors` has loops only for the extent's own remainder, wherever the rows stop.
        rows = Span(rows.start, dims.minimum(round_up(rows.stop, lanes), rows.extent), rows.extent)
        for column in columns.each():
            for row in rows.vectors(lanes):
                staging[(column - columns.start) * self.capacity + row - rows.start] = read(
                    row, column
                )
        self._transpose(staging, self.capacity, self.data, width, width, rows.length)

    def transposed(self, rows: Dim) -> Pointer:
        """A copy of the first `rows` rows in which column `c` starts at `c * capacity`."""
        out = self.task.scratch(self.dtype, self.capacity * self.width)
        self._transpose(self.data, self.width, out, self.capacity, rows, self.width)
        return out

    def fill_columns(
        self, source: Columns, rows: Dim, types: tuple[DType, DType], ahead: Prefetch | None
    ) -> None:
        """Copy columns straight from memory, and repeat the last to fill the width.

        `types` are the one in which they are stored and the one that they are rounded to.
        """
        lanes, width, side, target = self.lanes, self.width, self._side, self.task.target

        def widen(raw: Value) -> Value:
            return converted(raw, *types, target)

        def body(first: Pointer, out: Pointer, ahead: Pointer, pace: Value, *sizes: Value) -> None:
            (pitch, count, rows), fetched = map(b.variable, sizes), b.Alloca(ahead.address)
            for number in Span.whole(dims.ceildiv(rows, BLOCK)).each():
                block = Span.block(number, BLOCK, rows).named()
                for vector in Span.whole(width // lanes).each():
                    columns = (dims.minimum(vector * lanes + n, count - 1) for n in range(lanes))
                    starts = [first + column * pitch for column in columns]
                    home, whole = out + vector * lanes, block.stop // side
                    for step in Span(number * (BLOCK // side), whole, rows).each():
                        parts = [(start + step * side).load(side) for start in starts]
                        for n, row in enumerate(_turned(parts, widen)):
                            (home + (step * side + n) * width).store(row)
                        for _ in range(max(side * target.vector_bytes // CACHE_LINE // 2, 1)):
                            Pointer.at(fetched.value, b.BYTE).prefetch(2)
                            fetched.value += pace
                    for at in Span(whole * side, block.stop, rows).each():
                        (home + at * width).store(widen(b.from_lanes([run[at] for run in starts])))

        parameters = [source.first.dtype, self.dtype, b.BYTE, None, None, None, None]
        name = f"pack_{width}_{types[0]}_as_{types[1]}"
        read = 2 * CACHE_LINE // self.dtype.itemsize
        fetch = (ahead.start, ahead.pace(read)) if ahead else (self.data, 0)
        function = self.task.kernel.program.shared(name, parameters, body)
        function(source.first, self.data, *fetch, source.pitch, source.count, rows)

    @property
    def _side(self) -> int:
        """Loads put half vectors in their place, which saves the costliest round of shuffles."""
        return self.lanes // 2 if self.task.target.vector_bytes > 16 else self.lanes

    def _clear_unless_full(self, data: Pointer, columns: Span) -> None:
        if columns.length != self.width:
            with b.when(b.number(columns.length) < self.width):
                for place in Span.whole(self.capacity * self.width).vectors(self.lanes):
                    data[place] = 0

    def _transpose(
        self,
        source: Pointer,
        source_stride: Dim,
        out: Pointer,
        out_stride: Dim,
        rows: Dim,
        columns: Dim,
    ) -> None:
        """In whole vectors, for which scratch has room."""
        lanes, side, dtype = self.lanes, self._side, self.dtype

        def body(source: Pointer, down: Value, out: Pointer, across: Value, *counts: Value) -> None:
            high, wide, step, out_step = map(b.variable, (*counts, down, across))
            for i in Span.whole(high).each():
                for j in Span.whole(wide).each():
                    for at in range(0, lanes, side):
                        rows = (
                            source + ((i * lanes + n) * step + j * lanes + at) for n in range(lanes)
                        )
                        for n, column in enumerate(_turned([row.load(side) for row in rows]), at):
                            (out + ((j * lanes + n) * out_step + i * lanes)).store(column)

        parameters = [dtype, None, dtype, None, None, None]
        function = self.task.kernel.program.shared(f"transpose_{dtype}", parameters, body)
        counts = (dims.ceildiv(n, lanes) for n in (rows, columns))
        function(source, source_stride, out, out_stride, *counts)


def _turned(rows: list[Value], widen: Callable[[Value], Value] = lambda x: x) -> list[Value]:
    """The columns of some short rows, each as a vector."""
    side = rows[0].lanes
    return simd.transposed([widen(simd.joined(rows[n::side])) for n in range(side)])


#: A matrix that is packed row by row is fetched this many rows ahead.
ROWS_AHEAD = 16


class Packer:
    """A panel's rows keep the order that they have in memory, so packing at most transposes."""

    def __init__(self, product: Product) -> None:
        self.product, taps, depth = product, product.taps, product.depth
        tap, step = indexing.index("tap", taps), Index("step", depth)
        column, batch = Index("column", product.columns), indexing.identity(product.batch)
        self.source, offset = locate_through_cast(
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
        corner = locate_through_cast(self.product.right, self.product.in_right(batch, 0, 0))[1]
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
                task.prefetch_at(*locate_through_cast(product.right, later), width)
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
