"""Packing at run time: copying B into panels of NR columns, whatever its layout in memory.

Constant weights do not come here, since a pass has packed them at compile time.
"""

import copy
from collections.abc import Callable

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import simd
from tenjit.codegen.cpu.kernel import Task
from tenjit.codegen.cpu.microkernel import BlockPrefetch, ColumnMajorB, Prefetch
from tenjit.codegen.elementwise import converted, from_storage, to_flushed_bfloat16
from tenjit.codegen.loops import Span, nested
from tenjit.codegen.products import Product
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.groups import is_free, k_per_lane, locate_through_cast
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import BFLOAT16, FLOAT32, DType
from tenjit.target import CACHE_LINE

#: A row-major B is prefetched this many rows ahead.
ROWS_AHEAD = 16
#: A column-major B is transposed this many rows at a time, which stay in L1 until they are full.
TRANSPOSE_ROWS = 64


def round_up(size: Dim, unit: int) -> Dim:
    return dims.ceildiv(size, unit) * unit


class Packer:
    """Packs the B of one product.

    A panel's rows keep the order that they have in memory, so packing at most transposes.
    """

    def __init__(self, product: Product) -> None:
        self.product, taps, depth = product, product.taps, product.depth
        tap, k = indexing.index("tap", taps), Index("step", depth)
        j, batch = Index("column", product.columns), indexing.identity(product.batch)
        self.source, offset = locate_through_cast(
            product.right, product.in_right(batch, tap * depth + k, j)
        )
        #: The type in which B is stored, and the one that it is rounded to.
        self.types = self.source.dtype, product.right.dtype
        #: How many values of k share a lane. Two bfloat16 are packed as if they were one float32.
        self.kr = k_per_lane(product.left.dtype, product.right.dtype)
        *row_strides, ldb = (indexing.stride(offset, axis) for axis in (tap, k, j))
        strided = ldb is not None and not is_free(self.source)
        #: How many taps lie between one k and the next: all of them in an OIHW filter.
        self.interleaved = taps if strided and row_strides == [1, taps] else 1
        contiguous = self.interleaved > 1 or indexing.is_contiguous((taps, depth), row_strides)
        #: Whether each column of B is contiguous, and then how far apart the columns lie.
        self.column_major, self.ldb = strided and contiguous, ldb or 0
        #: Whether the columns have no gaps between them, so that NC of them are one range.
        self.dense = self.column_major and isinstance(depth, int) and ldb == taps * depth

    def pack(
        self,
        panels: "Panel",
        batch: Position,
        rows: Span,
        columns: Span,
        ahead: BlockPrefetch | None = None,
    ) -> None:
        """Pack `B[rows, columns]` into `panels`, and prefetch the first share of `ahead`."""
        product, task, nr = self.product, panels.task, panels.nr
        count, kr = dims.ceildiv(columns.length, nr), self.kr
        rows = Span(rows.start // kr, rows.stop // kr, rows.extent // kr)

        def read(k: Dim, j: Dim) -> Value:
            positions = (product.in_right(batch, k * kr + n, j) for n in range(kr))
            values = [task.value(product.right, position) for position in positions]
            return values[0] if kr == 1 else simd.bfloat16_pairs(*values)

        # A row-major B fills all the full panels together, and so is read several lines at a time.
        full = 0 if self.column_major else columns.length // nr
        for k in rows.each() if full != 0 else ():
            for jr in Span.whole(full).each():
                j = b.named(columns.start + jr * nr, product.columns)
                for n in range(kr):
                    later = product.in_right(batch, k * kr + n + ROWS_AHEAD, j)
                    task.prefetch_at(*locate_through_cast(product.right, later), nr)
                for lane in (n + b.lanes(panels.lanes) for n in range(0, nr, panels.lanes)):
                    panels.nth(jr).row(k - rows.start)[lane] = read(k, j + lane)
        for jr in Span(full, count, count).each():
            panel = panels.nth(jr)
            part = Span.block(columns.start // nr + jr, nr, product.columns)
            if self.column_major:
                source = self.columns(task, batch, rows.start * kr, part)
                share = ahead.share(jr, 0) if ahead else None
                panel.pack_columns(source, rows.length, self.types, share, kr)
            else:
                panel.pack(rows, part, read, column_major=False)

    def address(self, task: Task, batch: Position, k: Dim, j: Dim) -> Pointer:
        """The address of `B[k, j]`, if B is column-major."""
        corner = locate_through_cast(self.product.right, self.product.in_right(batch, 0, 0))[1]
        return task.buffers[self.source] + (corner + j * self.ldb + k)

    def columns(self, task: Task, batch: Position, k: Dim, columns: Span) -> ColumnMajorB:
        """`B[k:, columns]` in place, if B is column-major."""
        return ColumnMajorB(self.address(task, batch, k, columns.start), self.ldb, columns.length)


class Panel:
    """Scratch for a panel of up to `capacity` rows of `nr` elements, or for `count` such panels."""

    def __init__(
        self, task: Task, dtype: DType, capacity: Dim, nr: int, count: Dim = 1, shared: bool = False
    ) -> None:
        self.task, self.dtype, self.nr = task, dtype, nr
        self.lanes = task.target.lanes(dtype)
        self.capacity = round_up(capacity, self.lanes)
        scratch = task.shared_scratch if shared else task.scratch
        self.data = scratch(dtype, count * self.capacity * nr)

    def nth(self, number: Dim) -> "Panel":
        """One of the `count` panels."""
        panel = copy.copy(self)
        panel.data = self.row(number * self.capacity)
        return panel

    def row(self, row: Dim) -> Pointer:
        return self.data + row * self.nr

    def scale(self, rows: Dim, factor: Value) -> None:
        """Multiply the first `rows` rows by a number, or by one for each column."""
        for row in map(self.row, Span.whole(rows).each()):
            row.store(row.load(self.nr) * factor)

    def pack(
        self, rows: Span, columns: Span, read: Callable[[Dim, Dim], Value], column_major: bool
    ) -> None:
        """Pack `read(row, column)`, reading down the columns if the source is `column_major`.

        Columns past the span become 0, as stale bits could be slow subnormals.
        """
        nr, lanes = self.nr, self.lanes
        if not column_major:
            self._clear_unless_full(self.data, columns)
            for k in rows.each():
                for j in columns.vectors(lanes):
                    self.row(k - rows.start)[j - columns.start] = read(k, j)
            return
        staging = self.task.scratch(self.dtype, self.capacity * nr)
        self._clear_unless_full(staging, columns)
        # `vectors` has loops only for the extent's own remainder, wherever the rows stop.
        rows = Span(rows.start, dims.minimum(round_up(rows.stop, lanes), rows.extent), rows.extent)
        for j in columns.each():
            for k in rows.vectors(lanes):
                staging[(j - columns.start) * self.capacity + k - rows.start] = read(k, j)
        self._transpose(staging, self.capacity, self.data, nr, nr, rows.length)

    def pack_columns(
        self,
        source: ColumnMajorB,
        rows: Dim,
        types: tuple[DType, DType],
        ahead: Prefetch | None,
        kr: int = 1,
    ) -> None:
        """Pack columns straight from memory, transposing them in registers.

        The last column is repeated to fill the panel. `types` are the type in which the columns
        are stored and the one that they are rounded to. A row takes `kr` elements of each column.
        """
        lanes, nr, side, target = self.lanes, self.nr, self._side, self.task.target

        def widen(raw: Value) -> Value:
            if kr == 1:
                return converted(raw, *types, target)
            if types[0] != BFLOAT16:
                raw = to_flushed_bfloat16(from_storage(raw, types[0], target), target)
            return simd.reinterpret(raw, FLOAT32)

        def body(first: Pointer, out: Pointer, ahead: Pointer, step: Value, *sizes: Value) -> None:
            (ldb, count, rows), fetched = map(b.variable, sizes), b.Alloca(ahead.address)
            for number in Span.whole(dims.ceildiv(rows, TRANSPOSE_ROWS)).each():
                block = Span.block(number, TRANSPOSE_ROWS, rows).named()
                for vector in Span.whole(nr // lanes).each():
                    columns = (dims.minimum(vector * lanes + n, count - 1) for n in range(lanes))
                    starts = [first + column * ldb for column in columns]
                    to, full = out + vector * lanes, block.stop // side
                    for tile in Span(number * (TRANSPOSE_ROWS // side), full, rows).each():
                        parts = [(start + tile * side * kr).load(side * kr) for start in starts]
                        for n, row in enumerate(simd.columns_of(parts, widen, kr)):
                            (to + (tile * side + n) * nr).store(row)
                        for _ in range(max(side * target.vector_bytes // CACHE_LINE // 2, 1)):
                            Pointer.at(fetched.value, b.BYTE).prefetch(2)
                            fetched.value += step
                    for k in Span(full * side, block.stop, rows).each():
                        row = b.from_lanes([x[k * kr + n] for x in starts for n in range(kr)])
                        (to + k * nr).store(widen(row))

        name = f"pack_{nr}_{types[0]}_as_{types[1]}" + "_pairs" * (kr > 1)
        read = 2 * CACHE_LINE // self.dtype.itemsize
        start, step = (ahead.start, ahead.stride(read)) if ahead else (self.data, 0)
        arguments = source.first, self.data, start.to(b.BYTE), step, source.ldb, source.count, rows
        self.task.kernel.program.call(name, body, *arguments)

    def transposed(self, rows: Dim) -> Pointer:
        """A column-major copy of the first `rows` rows. Column `j` starts at `j * capacity`."""
        out = self.task.scratch(self.dtype, self.capacity * self.nr)
        self._transpose(self.data, self.nr, out, self.capacity, rows, self.nr)
        return out

    @property
    def _side(self) -> int:
        """How many elements a transpose loads from each row at once.

        Loads can put half vectors in their place, which saves the costliest round of shuffles.
        """
        return self.lanes // 2 if self.task.target.vector_bytes > 16 else self.lanes

    def _clear_unless_full(self, data: Pointer, columns: Span) -> None:
        if columns.length != self.nr:
            with b.when(b.number(columns.length) < self.nr):
                for offset in Span.whole(self.capacity * self.nr).vectors(self.lanes):
                    data[offset] = 0

    def _transpose(
        self, source: Pointer, ld_source: Dim, out: Pointer, ld_out: Dim, rows: Dim, columns: Dim
    ) -> None:
        """Transpose a matrix. Its sizes are rounded up to whole vectors, which scratch can hold."""
        lanes, side = self.lanes, self._side

        def body(source: Pointer, down: Value, out: Pointer, across: Value, *counts: Value) -> None:
            high, wide, ld_source, ld_out = map(b.variable, (*counts, down, across))
            for i, j in nested(map(Span.whole, (high, wide))):
                for at in range(0, lanes, side):
                    offsets = ((i * lanes + n) * ld_source + j * lanes + at for n in range(lanes))
                    rows = [(source + offset).load(side) for offset in offsets]
                    for n, column in enumerate(simd.columns_of(rows), at):
                        (out + ((j * lanes + n) * ld_out + i * lanes)).store(column)

        counts = (dims.ceildiv(size, lanes) for size in (rows, columns))
        arguments = source, ld_source, out, ld_out, *counts
        self.task.kernel.program.call(f"transpose_{self.dtype}", body, *arguments)
