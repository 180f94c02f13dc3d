"""A register tile of dot products, for a few rows by a matrix whose columns are contiguous.

Vectors run along the depth, so both operands are read where they lie. Instead of a transposition
for each weight, it costs a sum across the lanes for each result.
"""

from dataclasses import dataclass
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.shuffles import fold_each
from tenjit.codegen.cpu.tile import Columns, Microkernels, Operands, Prefetch
from tenjit.codegen.span import Span
from tenjit.codegen.storage import converted, storage_dtype
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.layouts import DOT_STEPS
from tenjit.dialect.types import INT64, DType, widened
from tenjit.target import CACHE_LINE, Target


@dataclass(frozen=True)
class DotTile:
    program: b.Program
    target: Target
    #: The type in which the columns are stored, and the one that they are rounded to.
    types: tuple[DType, DType]

    def multiply(
        self, height: Dim, of: Dim, operands: Operands, columns: Columns, ahead: Prefetch
    ) -> None:
        """As `Tile.multiply`, with `columns` in place of the panel."""
        (stored, exact), rows = self.types, operands.rows
        parameters = [INT64, None, storage_dtype(stored), None, None, widened(exact), None, None]
        name, pace = f"dot_tile_{stored}_as_{exact}", ahead.pace(CACHE_LINE // stored.itemsize)
        family = Microkernels(
            self.program, name, [*parameters, b.BYTE, None], lambda rows: partial(self._body, rows)
        )
        right = columns.first, columns.pitch, columns.count
        results = operands.out, operands.out_stride, operands.accumulate
        family.call(height, of, rows.table, rows.depth, *right, *results, ahead.start, pace)

    def _body(
        self,
        height: int,
        table: Pointer,
        depth: Value,
        matrix: Pointer,
        pitch: Value,
        columns: Value,
        out: Pointer,
        out_stride: Value,
        accumulate: Value,
        ahead: Pointer,
        pace: Value,
    ) -> None:
        target, dtype, lanes = self.target, out.dtype, self.target.lanes(out.dtype)
        # The sums, one side's vectors and one of the other's have to fit the registers.
        fitting = (n for n in (4, 2) if height * n + min(height, n) < target.registers)
        width = min(next(fitting), lanes)
        count, apart, fetched = b.variable(columns), b.variable(pitch), b.Alloca(ahead.address)
        rows = [Pointer.at(table[row], dtype) for row in range(height)]
        for group in Span.whole(dims.ceildiv(count, width)).each():
            numbers = (dims.minimum(group * width + n, count - 1) for n in range(width))
            starts = [matrix + number * apart for number in numbers]
            sums = [[b.Alloca(b.constant(0, dtype, lanes)) for _ in starts] for _ in rows]
            for step in Span.whole(b.variable(depth) // DOT_STEPS).each():
                for at in (step * DOT_STEPS + n for n in range(0, DOT_STEPS, lanes)):
                    raw = ((start + at).load(lanes) for start in starts)
                    right = [converted(vector, *self.types, target) for vector in raw]
                    for first, cells in zip(rows, sums):
                        left = (first + at).load(lanes)
                        for cell, vector in zip(cells, right):
                            cell.value = b.fma(left, vector, cell.value)
                for _ in range(max(width * DOT_STEPS * matrix.dtype.itemsize // CACHE_LINE, 1)):
                    Pointer.at(fetched.value, b.BYTE).prefetch(2)
                    fetched.value += pace
            for row, cells in enumerate(sums):
                home = out + out_stride * row + group * width
                total = fold_each([cell.value for cell in cells], Value.__add__)
                home.store(b.select(accumulate.ne(0), total + home.load(width), total))
