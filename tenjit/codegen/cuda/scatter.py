"""The `scatter` schedule: a copy, then a thread for each element of the updates.

Where indices may repeat they are sorted first, and one thread applies all the updates of an element
in their order. A few that only set their rows, as a step of decoding does, need no launch for that:
each thread looks whether a later index repeats its own.
"""

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value
from tenjit.codegen.copies import apply_update, copy_operand, log_bytes, log_shape, move_logged
from tenjit.codegen.cuda import Block, CudaKernel
from tenjit.codegen.cuda.loop import each_point, each_thread
from tenjit.codegen.cuda.sort import MergeSort
from tenjit.codegen.loops import Span
from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT64

#: Up to so many indices, a scan of the later ones is shorter than a launch.
FEW_INDICES = 64


def scatter(kernel: CudaKernel, anchor: Tensor) -> None:
    op, (_, indices, updates) = anchor.op, anchor.operands
    assert isinstance(op, ops.Scatter)
    count = indices.size
    few = 0 if op.combiner else dims.is_negative(count - FEW_INDICES - 1)
    sorter = MergeSort(kernel, (1 - few, count), INT64, count)

    def apply(block: Block, number: Value, row: Value, column: Dim) -> None:
        numbers = b.variable(number, count), b.variable(row, anchor.shape[0])
        apply_update(block, anchor, *numbers, column)

    def update_alone(block: Block, number: Dim, column: Dim) -> None:
        apply(block, b.number(number), block.value(indices, (number,)), column)

    def update_if_last(block: Block, _: Dim, number: Dim, column: Dim) -> None:
        row, repeats = block.value(indices, (number,)), b.Alloca(b.number(0))
        for later in Span(number + 1, count, count).each():
            repeats.value += block.value(indices, (later,)).eq(row).astype(INT64)
        with b.when(repeats.value.eq(0)):
            apply(block, b.number(number), row, column)

    def update_in_order(block: Block, _: Dim, rank: Dim, column: Dim) -> None:
        rows, numbers = sorter.result(block)
        row, here = rows[rank], b.number(rank)

        def has_same_row(other: Value) -> Value:
            within = b.smaller(b.larger(other, 0), count - 1)
            return within.eq(other) & rows[within].eq(row)

        if op.combiner is None:
            with b.when(~has_same_row(here + 1)):
                apply(block, numbers[rank], row, column)
        else:
            with b.when(~has_same_row(here - 1)), b.loop_while(has_same_row, [here]) as scan:
                apply(block, numbers[scan.carry[0]], row, column)
                scan.carry = [scan.carry[0] + 1]

    each_point(kernel, anchor.shape, lambda block, point: copy_operand(block, anchor, point))
    if op.distinct or dims.is_nonnegative(1 - count):
        each_thread(kernel, updates.shape, update_alone)
    else:
        sorter.sort(lambda block, _, number: block.value(indices, (number,)))
        each_thread(kernel, (1 - few, *updates.shape), update_in_order)
        each_thread(kernel, (few, *updates.shape), update_if_last)


def undo_log(kernel: CudaKernel, anchor: Tensor, restore: bool) -> None:
    def move(block: Block, entry: Dim, column: Dim) -> None:
        log = block.scratch(b.BYTE, log_bytes(anchor))
        move_logged(block, anchor, log, restore, entry, column)

    each_thread(kernel, log_shape(anchor), move)
