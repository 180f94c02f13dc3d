"""How a CPU's schedules find the operands of a product: the address of each row of A, for each tap.

A convolution thus needs no im2col copy, as with XNNPACK's indirection buffer.
"""

from abc import abstractmethod
from collections.abc import Iterator

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import Task
from tenjit.codegen.cpu.winograd import in_bounds
from tenjit.codegen.loops import Span
from tenjit.codegen.products import Convolution, MatrixProduct, Product
from tenjit.dialect import dims, indexing, ops
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.groups import MR, is_free, k_per_lane
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import INT64


class IndirectProduct(Product):
    """A product whose A is read through a table of pointers to its rows."""

    @abstractmethod
    def row_addresses(
        self, task: Task, batch: Position, rows: Span, taps: Span, depth: Span
    ) -> Iterator[tuple[Dim, Dim, Value]]:
        """A loop over rows and taps, each with the address in A where `depth` starts."""

    def fill_table(
        self, task: Task, table: Pointer, batch: Position, rows: Span, taps: Span, depth: Span
    ) -> None:
        for row, tap, address in self.row_addresses(task, batch, rows, taps, depth):
            table[(tap - taps.start) * MR + row - rows.start] = address

    def prepare(self, task: Task, kc: Dim) -> None:
        """Set up what `row_addresses` needs for a `depth` of up to `kc` elements."""

    def b_offset(self, batch: Position) -> tuple[Index, Index, Dim]:
        """Variables `k` and `j`, and the offset of `B[k, j]` in terms of them."""
        k, j = Index("step", self.taps * self.depth), Index("column", self.columns)
        return k, j, self.right.locate(self.in_right(batch, k, j))[1]

    def is_packed(self, nr: int) -> bool:
        """Whether B lies in memory as whole panels: `[N / nr, K / kr, nr, kr]`."""
        base = self.right.unview()[0]
        k, j, offset = self.b_offset(indexing.identity(self.batch))
        panel, lane = indexing.index("panel", dims.ceildiv(self.columns, nr)), Index("within", nr)
        kr = k_per_lane(self.left.dtype, self.right.dtype)
        words = k.extent // kr
        word, part = indexing.index("word", words), indexing.index("part", kr)
        column = 0 if self.columns == 1 else panel * nr + lane
        offset = dims.substitute(offset, {j: column, k: word * kr + part})
        if self.columns == 1:  # An index map says nothing of an axis of one element.
            offset += lane * kr
        across, *strides = (indexing.stride(offset, axis) for axis in (panel, word, lane, part))
        last = (nr, kr) if kr > 1 else (nr,)
        whole = base.shape[-len(last) :] == last and (offset - lane * kr - part) % nr == 0
        contiguous = indexing.is_contiguous((words, nr, kr), strides)
        stored = not is_free(base) and not isinstance(base.op, ops.Cast)
        return whole and stored and across is not None and contiguous


class IndirectMatmul(MatrixProduct, IndirectProduct):
    def row_addresses(
        self, task: Task, batch: Position, rows: Span, taps: Span, depth: Span
    ) -> Iterator[tuple[Dim, Dim, Value]]:
        for row in rows.each():
            first = task.address(self.left, self.in_left(batch, row, 0)) + depth.start
            yield row, taps.start, first.address


class IndirectConvolution(Convolution, IndirectProduct):
    def prepare(self, task: Task, kc: Dim) -> None:
        if self.padded:
            # A tap that falls on padding points here.
            self.zeros = task.scratch(self.anchor.dtype, kc)
            for k in Span.whole(kc).vectors(task.target.lanes(self.anchor.dtype)):
                self.zeros[k] = 0

    def row_addresses(
        self, task: Task, batch: Position, rows: Span, taps: Span, depth: Span
    ) -> Iterator[tuple[Dim, Dim, Value]]:
        for row, pixel in self._pixels(rows):
            for tap in taps.each():
                under = self.under(pixel, tap)
                first = task.address(self.left, (*under, 0))
                address = (first + (batch[0] * self.depth + depth.start)).address
                if self.padded:
                    indices = [b.number(under[axis]) for axis in self.padded]
                    inside = in_bounds(indices, [self.left.shape[axis] for axis in self.padded])
                    address = b.select(inside, address, self.zeros.address)
                yield row, tap, address

    def _pixels(self, rows: Span) -> Iterator[tuple[Dim, Position]]:
        """A loop over rows of A, each with its pixel of the result.

        With symbolic sizes, counters follow the pixel, since unravelling would take divisions.
        """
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
