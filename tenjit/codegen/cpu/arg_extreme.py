"""`argmax` and `argmin` of a long row in one pass, for `reduce.py`.

    for block in row:                            # a few vectors; the last overlaps its neighbour
        peak = the largest of its vectors, lane by lane
        where = select(peak > best, block, where)
        best = maximum(best, peak)
    search the first block in which a lane has found the maximum

As two reductions, the maximum and then a search for it, they would read half of the row twice.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value
from tenjit.codegen.loops import Span
from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, FLOATS, INT64, widened
from tenjit.target import Target

#: A block has so many vectors, unless it would have more lanes than a word has bits.
BLOCK_VECTORS = 8
_UNORDERED = "14"  # The predicate of `arith.cmpf` that holds if either operand is NaN.


def marks_extreme(mask: Tensor, extreme: Tensor) -> bool:
    """Whether `mask` is true just where the reduction `extreme` is attained, if no NaN is met."""
    (x,), kind = extreme.operands, extreme.op.kind
    if isinstance(mask.op, ops.Or):
        first, second = mask.operands
        pairs = (first, second), (second, first)
        return any(marks_extreme(hit, extreme) and _is_nan_test(nan, x) for hit, nan in pairs)
    if not isinstance(mask.op, ops.Equal) or kind not in ("max", "min"):
        return False
    compared = {y if y == x else y.base for y in mask.operands}
    return compared == {x, extreme} and widened(x.dtype).itemsize >= 4


def _is_nan_test(mask: Tensor, x: Tensor) -> bool:
    if not isinstance(mask.op, ops.Xor) or mask.operands[1].scalar is not True:
        return False
    return isinstance(mask.first_operand.op, ops.Equal) and mask.first_operand.operands == [x, x]


@dataclass(frozen=True)
class BlockSearch:
    extreme: Tensor
    target: Target

    @property
    def lanes(self) -> int:
        return self.target.lanes(widened(self.extreme.dtype))

    @property
    def width(self) -> int:
        """The elements in a block. A row must have at least so many."""
        return min(BLOCK_VECTORS * self.lanes, 64)

    def scan(self, length: Dim, elements: Callable[[Dim], Value]) -> tuple[Value, Dim, Value]:
        """The extreme of a row, the start of the first block that has it, and whether the row has a
        NaN, which voids both. `elements` gives the block that starts at a position."""
        op, lanes, width = self.extreme.op, self.lanes, self.width
        dtype = widened(self.extreme.dtype)
        bits, better = np.dtype(f"i{dtype.itemsize}"), b.larger if op.kind == "max" else b.smaller
        best = b.Alloca(b.constant(op.neutral(self.extreme.dtype), dtype, lanes))
        where, nans = (b.Alloca(b.constant(0, bits, lanes)) for _ in range(2))

        def start_of(number: Dim) -> Dim:
            return b.variable(b.smaller(number * width, length - width), length)

        for number in Span.whole(dims.ceildiv(length, width)).each():
            block = elements(start_of(number))
            if dtype in FLOATS:
                predicate = b.attribute(_UNORDERED)
                pairs = b.apply("arith.cmpf", *_halves(block), dtype=BOOL, predicate=predicate)
                nans.value |= _fold(-pairs.astype(bits), operator.or_, lanes)
            peak = _fold(block, better, lanes)
            improves = peak > best.value if op.kind == "max" else peak < best.value
            where.value = b.select(improves, b.number(number).astype(bits), where.value)
            best.value = better(peak, best.value)
        value = _fold(best.value, better)
        first = _fold(b.select(best.value.eq(value), where.value, np.iinfo(bits).max), b.smaller)
        return value, start_of(b.variable(first.astype(INT64))), b.any_lane(nans.value < 0)


def first_true(mask: Value) -> Dim:
    return b.variable(b.apply("math.cttz", b.lane_bits(mask)), mask.lanes)


def _halves(x: Value) -> tuple[Value, Value]:
    return b.shuffle(x, x, range(x.lanes // 2)), b.shuffle(x, x, range(x.lanes // 2, x.lanes))


def _fold(x: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    return x if x.lanes == lanes else _fold(combine(*_halves(x)), combine, lanes)
