"""The `scan` schedule, for cumulative sums, products, maxima and minima.

A *team* scans one segment of a row. It is a warp if the row is contiguous, and otherwise a single
thread. If rows have several segments, an earlier launch computes the total of each.
"""

from collections.abc import Callable

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.cuda.loop import each_thread
from tenjit.codegen.cuda.nvvm import WARP
from tenjit.codegen.loops import Span
from tenjit.codegen.reductions import Accumulator, spill_dtype
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim

#: A segment is a multiple of this, and a row has at most as many. So adding up the totals before a
#: segment takes no longer than the segment itself.
SEGMENT = 4096


def scan(kernel: CudaKernel, anchor: Tensor) -> None:
    op, (x,) = anchor.op, anchor.operands
    assert isinstance(op, ops.Scan)
    before, length, after = x.shape[: op.axis], x.shape[op.axis], x.shape[op.axis + 1 :]
    rows, team = dims.product((*before, *after)), WARP if dims.product(after) == 1 else 1
    size = dims.maximum(dims.ceildiv(length, SEGMENT**2), 1) * SEGMENT
    segments = dims.ceildiv(length, size)
    leading = dims.maximum(segments - 1, 0)

    def position(row: Dim, index: Dim) -> indexing.Position:
        others = indexing.unravel(row, (*before, *after))
        return *others[: op.axis], index, *others[op.axis :]

    def totals(block: Block) -> Pointer:
        return block.scratch(spill_dtype(x.dtype), leading * rows)

    def total_of(block: Block, member: Dim, count: Dim, term: Callable[[Dim], Value]) -> Value:
        """Reduce `count` terms across the team. Every member gets the total."""
        partial = Accumulator(op, x.dtype, block.target, 1)
        for iteration in Span.whole(dims.ceildiv(count, team)).each():
            with nvvm.below(iteration * team + member, count) as number:
                partial.add(term(number).astype(partial.dtype))
        return nvvm.all_reduce(partial.result(1), partial.combine, team)

    def sum_segment(block: Block, segment: Dim, row: Dim, member: Dim) -> None:
        def element(number: Dim) -> Value:
            return block.value(x, position(row, b.named(segment * size + number, length)))

        total = total_of(block, member, size, element)
        with b.when(b.number(member).eq(0)):
            totals(block)[segment * rows + row] = total.astype(spill_dtype(x.dtype))

    def scan_segment(block: Block, segment: Dim, row: Dim, member: Dim) -> None:
        earlier = Accumulator(op, x.dtype, block.target, 1)
        if leading != 0:
            earlier.add(total_of(block, member, segment, lambda n: totals(block)[n * rows + row]))
        count = dims.minimum(length - segment * size, size)
        for iteration in Span.whole(dims.ceildiv(count, team)).each():
            # Members past the end repeat the last element, which affects no earlier member.
            index = segment * size + iteration * team + member
            read = b.variable(b.number(dims.minimum(index, length - 1)), length)
            value = block.value(x, position(row, read))
            for distance in (1 << bit for bit in range(team.bit_length() - 1)):
                joined = earlier.combine(nvvm.shuffle_from(value, member - distance), value)
                value = b.select(b.number(member) >= distance, joined, value)
            with nvvm.below(index, length) as index:
                total = earlier.combine(earlier.result(1), value)
                block.epilogue(anchor, position(row, index), total)
            earlier.add(nvvm.shuffle_from(value, WARP - 1) if team > 1 else value)

    each_thread(kernel, (leading, rows, team), sum_segment)
    each_thread(kernel, (segments, rows, team), scan_segment)
