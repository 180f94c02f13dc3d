"""The arithmetic of a product with a block-quantized matrix. Schedules choose loops and lanes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value
from tenjit.codegen.elements import Elements, point_at
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.quantized import BLOCK, WORD, Field, QuantizedMatmul
from tenjit.dialect.types import FLOAT32, INT32


@dataclass(frozen=True)
class Run:
    """The codes of a column that share their scales, unpacked: a part of a block, or all of it."""

    block: Dim
    part: int
    quads: list[Value]
    scale: Value
    offset: Value | None
    #: Whether the format's zero is to be taken off.
    centred: bool
    #: Which bits of the codes it holds.
    field: Field


#: The int32 sum of the dot products of a run's quads with as many of int8.
Dot: TypeAlias = Callable[[Run, Sequence[Value]], Value]


class QuantizedProduct:
    def __init__(self, anchor: Tensor) -> None:
        assert isinstance(anchor.op, QuantizedMatmul)
        self.anchor, self.op = anchor, anchor.op
        self.codes, self.steps, self.sums, self.words, *self.planes = anchor.operands
        self.rows, self.columns = dims.product(anchor.shape[:-1]), anchor.op.columns
        self.blocks = dims.estimate(self.steps.shape[-1])
        self.parts = dims.estimate(self.sums.shape[-1]) // self.blocks

    def runs(self, elements: Elements, column: Dim, block: Dim) -> Iterator[Run]:
        count, runs = BLOCK // 4 // self.parts, self.blocks * self.parts

        def bits(field: Field, quad: int) -> Value:
            word = elements.value(self.words, (column, block * self.op.bits + field.word(quad)))
            move = field.shift(quad) - field.place
            moved = word >> move if move >= 0 else word << -move
            return moved & b.constant(field.mask << field.place, WORD)

        def factor(planes: Sequence[Tensor], run: Dim) -> Value:
            present = (plane for plane in planes if plane.rank)
            values = (elements.value(x, (column, run // (runs // x.shape[1]))) for x in present)
            return reduce(Value.__mul__, (value.astype(FLOAT32) for value in values))

        for part in range(self.parts):
            run, fields = block * self.parts + part, Field.all_of(self.op.bits)
            quads = [
                reduce(Value.__or__, (bits(field, quad) for field in fields)).bitcast(INT32)
                for quad in range(part * count, part * count + count)
            ]
            scale = factor(self.planes[:2], run)
            offset = factor(self.planes[2:], run) if self.planes[2].rank else None
            yield Run(block, part, quads, scale, offset, bool(self.op.zero), Field(0, self.op.bits))

    def add(self, elements: Elements, total: Value, run: Run, row: Dim, dot: Dot) -> Value:
        """`total`, plus the product of `run` with its part of a row."""
        start = run.block * BLOCK + run.part * 4 * len(run.quads)
        first = elements.address(self.codes, self._at(row, start)).to(INT32)
        value = dot(run, [first[quad] for quad in range(len(run.quads))]).astype(FLOAT32)
        step = elements.value(self.steps, self._at(row, run.block))
        whole = elements.value(self.sums, self._at(row, run.block * self.parts + run.part))
        total = b.fma(b.fma(value, step, whole) if run.centred else value * step, run.scale, total)
        return total if run.offset is None else b.fma(whole, run.offset, total)

    def _at(self, row: Dim, entry: Dim) -> indexing.Position:
        return *indexing.unravel(row, self.anchor.shape[:-1]), entry

    def finish(self, elements: Elements, row: Dim, column: Dim, total: Value) -> None:
        elements.bind(self.anchor, total)
        elements.store_all(point_at(self.anchor.shape, self._at(row, column)))
