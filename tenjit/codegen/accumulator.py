"""A running sum, product, maximum or minimum, in registers."""

from functools import reduce

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen import elementwise
from tenjit.codegen.builder import Value
from tenjit.dialect import ops
from tenjit.dialect.types import BOOL, DType, widened
from tenjit.target import Processor


def spilled(dtype: DType) -> DType:
    """The type in which a result waits in memory for its epilogue, with nothing rounded off."""
    return b.BYTE if dtype == BOOL else widened(dtype)


class Accumulator:
    """It keeps a partial result for each width of vector that it may be given."""

    def __init__(self, op: ops.Combining, dtype: DType, target: Processor, *widths: int) -> None:
        self.op, self.dtype, self.target = op, widened(dtype), target
        neutral = op.neutral(dtype)
        self._cells = {width: b.Alloca(b.constant(neutral, self.dtype, width)) for width in widths}

    def combine(self, x: Value, y: Value) -> Value:
        dtype = self.dtype
        return elementwise.lower(self.op.combiner, [x, y], [dtype, dtype], dtype, self.target)

    def add(self, value: Value) -> None:
        cell = self._cells[value.lanes]
        cell.value = self.combine(cell.value, value)

    def add_product(self, x: Value, y: Value) -> None:
        cell = self._cells[x.lanes]
        cell.value = b.fma(x, y, cell.value)

    def add_all(self, other: "Accumulator") -> None:
        for width in other._cells:
            self.add(other._content(width))

    def add_seldom(self, value: Value) -> None:
        """Like `add`, but to the scalar, which leaves the vector registers to others."""
        self.add(self._fold(value, 1))

    def resume(self, value: Value) -> None:
        """Start again from a result that waited in memory."""
        self._cells[value.lanes].value = value.astype(self.dtype)

    def partials(self) -> list[Value]:
        """All that was added: in the narrowest vector, and then in a scalar, where it has each."""
        cells = [self._content(width) for width in sorted(self._cells, reverse=True)]
        vectors = [cell for cell in cells if cell.lanes > 1]
        return ([self._merge(vectors)] if vectors else []) + cells[len(vectors) :]

    def result(self, lanes: int) -> Value:
        """All that was added, folded down to `lanes` lanes."""
        return self._fold(self._merge(self.partials()), lanes)

    def _content(self, width: int) -> Value:
        return self._cells[width].value

    def _merge(self, widest_first: list[Value]) -> Value:
        return reduce(lambda x, y: self.combine(self._fold(x, y.lanes), y), widest_first)

    def _fold(self, value: Value, lanes: int) -> Value:
        while value.lanes > lanes:
            halves = range(value.lanes // 2), range(value.lanes // 2, value.lanes)
            value = self.combine(*(b.shuffle(value, value, half) for half in halves))
        return value


class FloatExtreme(Accumulator):
    """A maximum or minimum that notes NaNs on the side, so that the rest is one instruction."""

    def __init__(self, op: ops.Combining, dtype: DType, target: Processor, *widths: int) -> None:
        super().__init__(op, dtype, target, *widths)
        self._bits = np.dtype(f"i{self.dtype.itemsize}")
        self._nans = {width: b.Alloca(b.constant(0, self._bits, width)) for width in widths}

    def add(self, value: Value) -> None:
        cell, nans = self._cells[value.lanes], self._nans[value.lanes]
        cell.value = (b.larger if self.op.kind == "max" else b.smaller)(value, cell.value)
        nans.value |= -b.isnan(value).astype(self._bits)

    def _content(self, width: int) -> Value:
        bits = self._cells[width].value.bitcast(self._bits) | self._nans[width].value
        return bits.bitcast(self.dtype)  # With all bits set, it is NaN.
