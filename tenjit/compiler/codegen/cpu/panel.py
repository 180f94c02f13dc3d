"""Fills a panel at run time, from a tensor with any layout."""

import copy
from collections.abc import Callable

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.codegen.cpu.kernel import Task
from tenjit.compiler.codegen.span import Span
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import DType


def round_up(size: Dim, unit: int) -> Dim:
    return dims.ceildiv(size, unit) * unit


class Panel:
    """Scratch for up to `capacity` rows of `width` elements."""

    def __init__(self, task: Task, dtype: DType, capacity: Dim, width: int, count: Dim = 1) -> None:
        self.task, self.dtype, self.width = task, dtype, width
        self.lanes = task.target.lanes(dtype)
        self.capacity = round_up(capacity, self.lanes)
        self.data = task.scratch(dtype, count * self.capacity * width)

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
                    self.data[(row - rows.start) * width + column - columns.start] = read(
                        row, column
                    )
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
        lanes, dtype = self.lanes, self.dtype

        def body(source: Pointer, down: Value, out: Pointer, across: Value, *counts: Value) -> None:
            high, wide, step, out_step = map(b.variable, (*counts, down, across))
            for i in Span.whole(high).each():
                for j in Span.whole(wide).each():
                    rows = [source + ((i * lanes + n) * step + j * lanes) for n in range(lanes)]
                    for n, column in enumerate(transpose([row.load(lanes) for row in rows])):
                        (out + ((j * lanes + n) * out_step + i * lanes)).store(column)

        parameters = [dtype, None, dtype, None, None, None]
        function = self.task.kernel.program.shared(f"transpose_{dtype}", parameters, body)
        function(
            source,
            source_stride,
            out,
            out_stride,
            *(dims.ceildiv(n, lanes) for n in (rows, columns)),
        )


def transpose(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors. Each round swaps one bit of the row with that of the lane."""
    size, bit = len(rows), 1
    rows = list(rows)
    while bit < size:
        low = [size + lane - bit if lane & bit else lane for lane in range(size)]
        high = [lane + bit for lane in low]
        for row in (row for row in range(size) if not row & bit):
            pair = rows[row], rows[row + bit]
            rows[row], rows[row + bit] = b.shuffle(*pair, low), b.shuffle(*pair, high)
        bit *= 2
    return rows
