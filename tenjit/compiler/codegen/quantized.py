"""The arithmetic of a product with a block-quantized matrix. Schedules choose loops and lanes."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Value
from tenjit.compiler.codegen.elements import Elements, point_at
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.quantized import BLOCK, WORD, Field, QuantizedMatmul
from tenjit.dialect.types import FLOAT32, INT32

Place: TypeAlias = tuple[Dim, Dim]
#: Takes steps, each of which gives a quad of int8 for each row and one of codes for each column.
#: Gives the int32 sum of their dot products for each row and column.
Step: TypeAlias = tuple[Callable[[Dim], Value], Callable[[Dim], Value]]
Dots: TypeAlias = Callable[[Sequence[Step], Sequence[Dim], Sequence[Dim]], Mapping[Place, Value]]


class QuantizedProduct:
    def __init__(self, anchor: Tensor) -> None:
        assert isinstance(anchor.op, QuantizedMatmul)
        self.anchor, self.op = anchor, anchor.op
        self.codes, self.steps, self.sums, self.words, *self.planes = anchor.operands
        self.rows, self.columns = dims.product(anchor.shape[:-1]), anchor.op.columns
        self.blocks = dims.estimate(self.steps.shape[-1])
        self.runs_in_block = dims.estimate(self.sums.shape[-1]) // self.blocks

    def add_block(
        self, elements: Elements, block: Dim, totals: Mapping[Place, b.Cell], dots: Dots
    ) -> None:
        """Add what one block of the depth gives to the total of each row and column."""
        rows, columns = (list(dict.fromkeys(axis)) for axis in zip(*totals))
        quads = BLOCK // 4 // self.runs_in_block
        for part in range(self.runs_in_block):
            steps = [self._step(elements, block, part * quads + quad) for quad in range(quads)]
            self._scale(elements, block, part, dots(steps, rows, columns), totals)

    def _step(self, elements: Elements, block: Dim, quad: int) -> Step:
        def of_row(row: Dim) -> Value:
            first = elements.address(self.codes, self._at(row, block * BLOCK + quad * 4))
            return first.to(INT32).load()

        def of_column(column: Dim) -> Value:
            def part(field: Field) -> Value:
                word = elements.value(self.words, (column, block * self.op.bits + field.word(quad)))
                move = field.shift(quad) - field.place
                moved = word >> move if move >= 0 else word << -move
                return moved & b.constant(field.mask << field.place, WORD)

            return reduce(Value.__or__, map(part, Field.all_of(self.op.bits))).bitcast(INT32)

        return of_row, of_column

    def _scale(
        self,
        elements: Elements,
        block: Dim,
        part: int,
        dots: Mapping[Place, Value],
        totals: Mapping[Place, b.Cell],
    ) -> None:
        run, runs = block * self.runs_in_block + part, self.blocks * self.runs_in_block

        def factor(column: Dim, planes: Sequence[Tensor]) -> Value:
            present = (plane for plane in planes if plane.rank)
            values = (elements.value(x, (column, run // (runs // x.shape[1]))) for x in present)
            return reduce(Value.__mul__, (value.astype(FLOAT32) for value in values))

        for (row, column), dot in dots.items():
            step = elements.value(self.steps, self._at(row, block))
            whole = elements.value(self.sums, self._at(row, run)).spread(dot.lanes)
            value = dot.astype(FLOAT32)
            value = b.fma(value, step, whole * -self.op.zero) if self.op.zero else value * step
            total = b.fma(value, factor(column, self.planes[:2]), totals[row, column].value)
            if self.planes[2].rank:
                total = b.fma(whole, factor(column, self.planes[2:]), total)
            totals[row, column].value = total

    def _at(self, row: Dim, entry: Dim) -> indexing.Position:
        return *indexing.unravel(row, self.anchor.shape[:-1]), entry

    def finish(self, elements: Elements, row: Dim, column: Dim, total: Value) -> None:
        elements.give(self.anchor, total)
        elements.store_all(point_at(self.anchor.shape, self._at(row, column)))
