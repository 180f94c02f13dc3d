"""Convolution as a matrix product: a row for each pixel, and a run of channels for each tap."""

from functools import reduce

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer
from tenjit.compiler.codegen.cpu.kernel import Kernel, Task
from tenjit.compiler.codegen.cpu.matmul import Blocking, Product
from tenjit.compiler.codegen.cpu.tile import ROWS
from tenjit.compiler.codegen.cpu.window import window
from tenjit.compiler.codegen.span import Span
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position
from tenjit.passes.materialize import is_depthwise


def conv(kernel: Kernel, anchor: Tensor) -> None:
    if is_depthwise(anchor):
        window(kernel, anchor)
    else:
        Blocking(kernel, Convolution(anchor)).schedule()


class Convolution(Product):
    def __init__(self, anchor: Tensor) -> None:
        super().__init__(anchor)
        assert isinstance(anchor.op, ops.Conv)
        self.op, self.window = anchor.op, self.right.shape[:-2]
        self.batch, self.taps = (self.op.groups,), dims.estimate(dims.product(self.window))
        self.rows = dims.product(anchor.shape[:-1])
        self.depth, self.columns = self.right.shape[-2], anchor.shape[-1] // self.op.groups
        self.padded = [pads != (0, 0) for pads in zip(self.op.pad_before, self.op.pad_after)]

    def prepare(self, task: Task, steps: Dim) -> None:
        if any(self.padded):
            # A tap that falls on padding points here.
            self.zeros = task.scratch(self.anchor.dtype, steps)
            for place in Span.whole(steps).vectors(task.target.lanes(self.anchor.dtype)):
                self.zeros[place] = 0

    def fill_table(
        self, task: Task, table: Pointer, batch: Position, rows: Span, taps: Span, steps: Span
    ) -> None:
        op, space = self.op, self.left.shape[1:-1]
        for row in rows.each():
            image, *pixel = indexing.unravel(row, self.anchor.shape[:-1])
            for tap in taps.each():
                moves = zip(pixel, op.strides, indexing.unravel(tap, self.window), op.dilations)
                under = [at * stride + t * step for at, stride, t, step in moves]
                under = [at - pad for at, pad in zip(under, op.pad_before)]
                first = task.address(self.left, (image, *under, 0))
                address = (first + (batch[0] * self.depth + steps.start)).address
                if any(self.padded):
                    edges = [(b.number(at), n) for at, n, p in zip(under, space, self.padded) if p]
                    inside = reduce(b.Value.__and__, ((at >= 0) & (at < n) for at, n in edges))
                    address = b.select(inside, address, self.zeros.address)
                table[(tap - taps.start) * ROWS + row - rows.start] = address

    def in_right(self, batch: Position, step: Dim, column: Dim) -> Position:
        return *indexing.unravel(step, self.right.shape[:-1]), batch[0] * self.columns + column

    def in_result(self, batch: Position, row: Dim, column: Dim) -> Position:
        return *indexing.unravel(row, self.anchor.shape[:-1]), batch[0] * self.columns + column
