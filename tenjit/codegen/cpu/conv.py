"""Convolution as a matrix product: a row for each pixel, and a run of channels for each tap."""

from collections.abc import Iterator
from functools import reduce

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer
from tenjit.codegen.cpu.kernel import Kernel, Task
from tenjit.codegen.cpu.matmul import Blocking, TabledProduct
from tenjit.codegen.cpu.tile import ROWS
from tenjit.codegen.cpu.window import window
from tenjit.codegen.cpu.winograd import winograd
from tenjit.codegen.cpu.winograd_patches import pays
from tenjit.codegen.products import Convolution
from tenjit.codegen.span import Span
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position
from tenjit.dialect.layouts import has_narrow_groups
from tenjit.dialect.types import FLOAT32, INT64


def conv(kernel: Kernel, anchor: Tensor) -> None:
    if has_narrow_groups(anchor):
        return window(kernel, anchor)
    product = TabledConvolution(anchor)
    direct = Blocking(kernel, product)
    suits_winograd = product.batch == (1,) and anchor.dtype == FLOAT32
    if suits_winograd and pays(product, direct.lanes):
        return winograd(kernel, product, direct.width, direct.packer)
    return direct.schedule()


class TabledConvolution(Convolution, TabledProduct):
    def prepare(self, task: Task, steps: Dim) -> None:
        if self.padded:
            # A tap that falls on padding points here.
            self.zeros = task.scratch(self.anchor.dtype, steps)
            for place in Span.whole(steps).vectors(task.target.lanes(self.anchor.dtype)):
                self.zeros[place] = 0

    def fill_table(
        self, task: Task, table: Pointer, batch: Position, rows: Span, taps: Span, steps: Span
    ) -> None:
        for row, pixel in self._pixels(rows):
            for tap in taps.each():
                under = self.under(pixel, tap)
                first = task.address(self.left, (*under, 0))
                address = (first + (batch[0] * self.depth + steps.start)).address
                if self.padded:
                    edges = [(b.number(under[axis]), self.left.shape[axis]) for axis in self.padded]
                    inside = reduce(b.Value.__and__, ((at >= 0) & (at < n) for at, n in edges))
                    address = b.select(inside, address, self.zeros.address)
                table[(tap - taps.start) * ROWS + row - rows.start] = address

    def _pixels(self, rows: Span) -> Iterator[tuple[Dim, Position]]:
        """A loop over rows. It counts the pixels along where finding each would take divisions."""
        sizes = self.anchor.shape[:-1]
        if not dims.variables(*sizes[1:]) or (self.taps == 1 and self.left.shape[:-1] == sizes):
            yield from ((row, self.pixel(row)) for row in rows.each())
            return
        counters = [b.Alloca(b.number(at)) for at in self.pixel(rows.start)]
        for row in rows.each():
            yield row, tuple(b.variable(at.value, size) for at, size in zip(counters, sizes))
            carry = b.number(1)
            for counter, size in reversed(list(zip(counters, sizes))):
                full = (moved := counter.value + carry).eq(b.number(size))
                counter.value, carry = b.select(full, 0, moved), full.astype(INT64)
