"""Matmul, convolution and quantized matmul, each described as a batch of matrix products.

These classes hold the index arithmetic and the unpacking. The schedules choose tiles and loops.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.elements import Elements, Point, point_at
from tenjit.codegen.loops import Span
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.indexing import Position
from tenjit.dialect.quantized import BLOCK, PLANES, WORD, BitField, QuantizedMatmul
from tenjit.dialect.types import FLOAT32, INT32


class Product(ABC):
    """A batch of `[M, K] @ [K, N]` products: M is `rows`, N is `columns`, K is `taps * depth`.

    `in_left`, `in_right` and `in_result` map matrix coordinates to positions in the op's tensors.
    """

    batch: Shape
    rows: Dim
    columns: Dim
    depth: Dim
    taps = 1
    #: The axes along which `in_left` can fall outside the operand, where there are zeros.
    padded: tuple[int, ...] = ()

    def __init__(self, anchor: Tensor) -> None:
        self.anchor = anchor
        self.left, self.right = anchor.operands
        #: Whether each tap's `depth` ends in a word that holds A's scales and B's offsets.
        self.scaled = isinstance(anchor.op, ops.Matmul | ops.Conv) and anchor.op.scaled
        self.is_upper = isinstance(anchor.op, ops.Matmul) and anchor.op.upper

    @abstractmethod
    def in_left(self, batch: Position, row: Dim, k: Dim) -> Position: ...

    @abstractmethod
    def in_right(self, batch: Position, k: Dim, column: Dim) -> Position: ...

    @abstractmethod
    def in_result(self, batch: Position, row: Dim, column: Dim) -> Position: ...

    def panels(self, rows: Span, columns: Span, nr: int) -> Span:
        """The panels of `columns` in which some element of `rows` has to be computed."""
        count = dims.ceildiv(columns.length, nr)
        first = dims.maximum(rows.start - columns.start, 0) // nr if self.is_upper else 0
        return Span(first, count, count)

    def point(self, batch: Position, row: Dim, column: Dim) -> Point:
        """The point at which the epilogue computes this element of the result."""
        return point_at(self.anchor.shape, self.in_result(batch, row, column))


class MatrixProduct(Product):
    def __init__(self, anchor: Tensor) -> None:
        super().__init__(anchor)
        self.batch = self.right.shape[:-2]
        self.row_axes = self.left.shape[len(self.batch) : -1]
        self.rows = dims.product(self.row_axes)
        self.depth, self.columns = self.right.shape[-2:]

    def in_left(self, batch: Position, row: Dim, k: Dim) -> Position:
        return *batch, *indexing.unravel(row, self.row_axes), k

    def in_right(self, batch: Position, k: Dim, column: Dim) -> Position:
        return *batch, k, column

    def in_result(self, batch: Position, row: Dim, column: Dim) -> Position:
        return self.in_left(batch, row, column)


class Convolution(Product):
    """A convolution as an implicit GEMM, with a product for each group.

    M runs over the output pixels, and N over the group's filters. K runs over the *taps* (the
    positions in the window) and, within each, over the group's input channels.
    """

    def __init__(self, anchor: Tensor) -> None:
        super().__init__(anchor)
        assert isinstance(anchor.op, ops.Conv)
        self.op, self.window = anchor.op, self.right.shape[:-2]
        self.batch, self.taps = (self.op.groups,), dims.estimate(dims.product(self.window))
        self.rows = dims.product(anchor.shape[:-1])
        self.depth, self.columns = self.right.shape[-2], anchor.shape[-1] // self.op.groups
        pads = enumerate(zip(self.op.pad_before, self.op.pad_after), 1)
        self.padded = tuple(axis for axis, pair in pads if pair != (0, 0))

    def pixel(self, row: Dim) -> Position:
        return indexing.unravel(row, self.anchor.shape[:-1])

    def under(self, pixel: Position, tap: Dim) -> Position:
        """The image and the input pixel that a tap of an output pixel's window falls on."""
        op, (image, *space) = self.op, pixel
        axes = zip(space, op.strides, indexing.unravel(tap, self.window), op.dilations)
        reached = (at * stride + t * dilation for at, stride, t, dilation in axes)
        return image, *(at - pad for at, pad in zip(reached, op.pad_before))

    def in_left(self, batch: Position, row: Dim, k: Dim) -> Position:
        under = self.under(self.pixel(row), k // self.depth)
        return *under, batch[0] * self.depth + k % self.depth

    def in_right(self, batch: Position, k: Dim, column: Dim) -> Position:
        return *indexing.unravel(k, self.right.shape[:-1]), batch[0] * self.columns + column

    def in_result(self, batch: Position, row: Dim, column: Dim) -> Position:
        return *self.pixel(row), batch[0] * self.columns + column


@dataclass(frozen=True)
class CodeRun:
    """The unpacked codes of one column that share a scale: a whole block, or a part of one."""

    block: Dim
    part: int
    #: The number, in the block, of its first quad.
    first: Dim
    #: Words of four codes, one to a byte.
    quads: list[Value]
    scale: Value
    offset: Value | None


class QuantizedProduct:
    """A product of int8 activations with a block-quantized matrix."""

    def __init__(self, anchor: Tensor) -> None:
        assert isinstance(anchor.op, QuantizedMatmul)
        self.anchor, self.op = anchor, anchor.op
        self.codes, self.steps, self.sums, *others = anchor.operands
        self.words, *self.planes = others[: len(PLANES)]
        #: If each row picks a matrix: their numbers, and how many matrices there are.
        self.matrices, self.count = (
            next(iter(others[len(PLANES) :]), None),
            getattr(self.op, "count", 1),
        )
        #: The columns from one matrix to the next, with those that fill its last panel.
        self.stride = dims.estimate(self.words.shape[0]) // self.count
        self.rows, self.columns = dims.product(anchor.shape[:-1]), anchor.op.columns
        self.blocks = dims.estimate(self.steps.shape[-1])
        self.parts = dims.estimate(self.sums.shape[-1]) // self.blocks

    def matrix_of(self, elements: Elements, row: Dim) -> Dim:
        """The number of the matrix that `row` is multiplied by."""
        if self.matrices is None:
            return 0
        return b.variable(elements.value(self.matrices, self._at(row, 0)[:-1]), self.count)

    def runs(
        self, elements: Elements, column: Dim, block: Dim, share: Dim = 0, shares: int = 1
    ) -> Iterator[CodeRun]:
        """Load and unpack one block of one column of the weights, or a `share` of each run."""
        count, runs = BLOCK // 4 // self.parts // shares, self.blocks * self.parts

        def bits(field: BitField, quad: Dim) -> Value:
            word = elements.value(self.words, (column, block * self.op.bits + field.word(quad)))
            move = field.shift(quad) - field.low_bit
            if isinstance(move, int):
                moved = word >> move if move >= 0 else word << -move
            else:
                moved = word >> b.number(field.shift(quad)).astype(WORD) << field.low_bit
            return moved & b.constant(field.mask << field.low_bit, WORD)

        def factor(planes: Sequence[Tensor], run: Dim) -> Value:
            present = (plane for plane in planes if plane.rank)
            values = (elements.value(x, (column, run // (runs // x.shape[1]))) for x in present)
            return reduce(Value.__mul__, (value.astype(FLOAT32) for value in values))

        for part in range(self.parts):
            run, fields = block * self.parts + part, BitField.all_of(self.op.bits)
            first = (part * shares + share) * count
            quads = [
                reduce(or_, (bits(field, first + n) for field in fields)).bitcast(INT32)
                for n in range(count)
            ]
            scale = factor(self.planes[:2], run)
            offset = factor(self.planes[2:], run) if self.planes[2].rank else None
            yield CodeRun(block, part, first, quads, scale, offset)

    def activations(self, elements: Elements, run: CodeRun, row: Dim) -> Pointer:
        """The words of a row that meet the quads of `run`."""
        start = run.block * BLOCK + run.first * 4
        return elements.address(self.codes, self._at(row, start)).to(INT32)

    def add_scaled(
        self, elements: Elements, total: Value, run: CodeRun, row: Dim, value: Value
    ) -> Value:
        """`total` plus what `value`, the dot product of the codes of `run` and `row`, means."""
        step = elements.value(self.steps, self._at(row, run.block))
        whole = elements.value(self.sums, self._at(row, run.block * self.parts + run.part))
        total = b.fma(b.fma(value, step, whole) if self.op.zero else value * step, run.scale, total)
        return total if run.offset is None else b.fma(whole, run.offset, total)

    def _at(self, row: Dim, column: Dim) -> Position:
        return *indexing.unravel(row, self.anchor.shape[:-1]), column

    def finish(self, elements: Elements, row: Dim, column: Dim, total: Value) -> None:
        """Run the epilogue on a finished sum, and store the results."""
        elements.epilogue(self.anchor, self._at(row, column), total)
