"""Fills a panel at run time, from a tensor with any layout."""

import copy
from collections.abc import Callable

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.codegen.cpu import shuffles
from tenjit.compiler.codegen.cpu.kernel import Task
from tenjit.compiler.codegen.cpu.tile import Prefetch
from tenjit.compiler.codegen.span import Span
from tenjit.compiler.codegen.storage import converted, storage_dtype
from tenjit.compiler.target import CACHE_LINE
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import DType, widened

#: A transposition finishes so many rows of its result, in the first-level cache, before the next.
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

        Columns past the span are written too, as stale bits could be slow subnormals.
        """
        width, lanes = self.width, self.lanes
        if not by_column:
            if columns.length != width:
                with b.when(b.number(columns.length) < width):
                    for place in Span.whole(self.capacity * width).vectors(lanes):
                        self.data[place] = 0
            for row in rows.each():
                for column in columns.vectors(lanes):
                    self.row(row - rows.start)[column - columns.start] = read(row, column)
            return
        staging = self.task.scratch(self.dtype, self.capacity * width)
        # `vectors` has loops only for the extent's own remainder, wherever the rows stop.
        rows = Span(rows.start, dims.minimum(round_up(rows.stop, lanes), rows.extent), rows.extent)
        for column in columns.each():
            for row in rows.vectors(lanes):
                staging[(column - columns.start) * self.capacity + row - rows.start] = read(
                    row, column
                )
        self.fill_columns(staging, self.capacity, rows.length, columns.length)

    def fill_columns(
        self,
        first: Pointer,
        pitch: Dim,
        rows: Dim,
        columns: Dim,
        types: tuple[DType, DType] | None = None,
        ahead: Prefetch | None = None,
    ) -> None:
        """Copy contiguous columns that lie `pitch` apart, and repeat the last to fill the width.

        `types` are the one in which they are stored and the one that they are rounded to.
        """
        pace = (
            (ahead.start, ahead.pace(2 * CACHE_LINE // self.dtype.itemsize))
            if ahead
            else (first, 0)
        )
        function = self._transposition(*types or (self.dtype, self.dtype))
        function(first, pitch, columns, rows, self.data, self.width, self.width, *pace)

    def transposed(self, rows: Dim) -> Pointer:
        """A copy of the first `rows` rows in which column `c` starts at `c * capacity`."""
        out, width = self.task.scratch(self.dtype, self.capacity * self.width), self.width
        function = self._transposition(self.dtype, self.dtype)
        function(self.data, width, rows, width, out, self.capacity, rows, out, 0)
        return out

    def _transposition(self, stored: DType, exact: DType) -> b.Function:
        lanes, target = self.lanes, self.task.target
        # Loads put half vectors in their place, which saves the costliest round of shuffles.
        side = lanes // 2 if target.vector_bytes > 16 else lanes

        def widen(raw: Value) -> Value:
            return converted(raw, stored, exact, target)

        def body(
            source: Pointer,
            pitch: Value,
            count: Value,
            length: Value,
            out: Pointer,
            out_pitch: Value,
            filled: Value,
            ahead: Pointer,
            pace: Value,
        ) -> None:
            """`count` runs of `length` become the first of `filled` columns of `out`."""
            apart, runs, total, down, wide = map(
                b.variable, (pitch, count, length, out_pitch, filled)
            )
            fetched = b.Cell(ahead.address)
            for number in Span.whole(dims.ceildiv(total, BLOCK)).each():
                block = Span.block(number, BLOCK, total).named()
                for vector in Span.whole(dims.ceildiv(wide, lanes)).each():
                    numbers = (dims.minimum(vector * lanes + n, runs - 1) for n in range(lanes))
                    starts = [source + number * apart for number in numbers]
                    home, whole = out + vector * lanes, block.stop // side
                    for square in Span(number * (BLOCK // side), whole, total).each():
                        parts = [(start + square * side).load(side) for start in starts]
                        rows = [widen(shuffles.joined(parts[n::side])) for n in range(side)]
                        for n, column in enumerate(shuffles.transposed(rows)):
                            (home + square * side * down + n * down).store(column)
                        for _ in range(max(side * target.vector_bytes // CACHE_LINE // 2, 1)):
                            Pointer.at(fetched.value, b.BYTE).prefetch(2)
                            fetched.value += pace
                    for at in Span(whole * side, block.stop, total).each():
                        (home + at * down).store(widen(b.from_lanes([run[at] for run in starts])))

        parameters = [storage_dtype(stored), None, None, None, widened(exact), None, None, b.BYTE]
        name = f"transpose_{stored}_to_{exact}"
        return self.task.kernel.program.shared(name, [*parameters, None], body)
