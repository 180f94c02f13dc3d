"""Matmul and convolution, both seen as batches of matrix products."""

from abc import ABC, abstractmethod

from tenjit.codegen.elements import Point, point_at
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.indexing import Position


class Product(ABC):
    """For each of `batch`: `[rows, taps * depth] @ [taps * depth, columns]`."""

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

    @abstractmethod
    def in_left(self, batch: Position, row: Dim, step: Dim) -> Position: ...

    @abstractmethod
    def in_right(self, batch: Position, step: Dim, column: Dim) -> Position: ...

    @abstractmethod
    def in_result(self, batch: Position, row: Dim, column: Dim) -> Position: ...

    def point(self, batch: Position, row: Dim, column: Dim) -> Point:
        return point_at(self.anchor.shape, self.in_result(batch, row, column))


class MatrixProduct(Product):
    def __init__(self, anchor: Tensor) -> None:
        super().__init__(anchor)
        self.batch = self.right.shape[:-2]
        self.row_axes = self.left.shape[len(self.batch) : -1]
        self.rows = dims.product(self.row_axes)
        self.depth, self.columns = self.right.shape[-2:]

    def in_left(self, batch: Position, row: Dim, step: Dim) -> Position:
        return *batch, *indexing.unravel(row, self.row_axes), step

    def in_right(self, batch: Position, step: Dim, column: Dim) -> Position:
        return *batch, step, column

    def in_result(self, batch: Position, row: Dim, column: Dim) -> Position:
        return self.in_left(batch, row, column)


class Convolution(Product):
    """A product for each group, with a row for each pixel and a run of channels for each tap."""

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
        """The image and the pixel that a tap of a result's window falls on."""
        op, (image, *space) = self.op, pixel
        moves = zip(space, op.strides, indexing.unravel(tap, self.window), op.dilations)
        reached = (at * stride + t * step for at, stride, t, step in moves)
        return image, *(at - pad for at, pad in zip(reached, op.pad_before))

    def in_left(self, batch: Position, row: Dim, step: Dim) -> Position:
        under = self.under(self.pixel(row), step // self.depth)
        return *under, batch[0] * self.depth + step % self.depth

    def in_right(self, batch: Position, step: Dim, column: Dim) -> Position:
        return *indexing.unravel(step, self.right.shape[:-1]), batch[0] * self.columns + column

    def in_result(self, batch: Position, row: Dim, column: Dim) -> Position:
        return *self.pixel(row), batch[0] * self.columns + column
