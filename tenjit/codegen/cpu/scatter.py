"""`scatter` kernels: a copy of the operand, and then the updates in order.

parallel for block in blocks:                # as in `loop.py`
    result[block] = operand[block]
parallel for owner in range(OWNERS), columns in blocks of COLUMNS:
    for n, row in enumerate(indices):
        if row % OWNERS == owner:            # one task for each element, so no races
            result[row, columns] = combine(result[row, columns], updates[n, columns])
"""

from contextlib import nullcontext

from tenjit.codegen import builder as b
from tenjit.codegen.copies import apply_update, copy_operand, log_bytes, log_shape, move_logged
from tenjit.codegen.cpu.kernel import GRAIN, CpuKernel, Task
from tenjit.codegen.cpu.loop import VectorLoops
from tenjit.codegen.loops import Span, vector_lanes
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim

#: How many columns a task of the second phase owns.
COLUMNS = 256
#: Among how many tasks the rows of a large scatter are dealt, such as an embedding's gradient.
OWNERS = 8
#: Each of those reads all indices, which takes too long beside a row of fewer elements.
WIDE_ROW = 64


def scatter(kernel: CpuKernel, anchor: Tensor) -> None:
    loops, width = VectorLoops(kernel, anchor.shape, kernel.group.offsets()), anchor.shape[1]
    lanes = vector_lanes(kernel.group, kernel.target)

    indices = anchor.operands[1]
    is_narrow = kernel.is_inline or dims.estimate(width) < WIDE_ROW
    is_large = 0 if is_narrow else dims.is_negative(OWNERS * GRAIN - indices.size * width)
    owners = 1 + (OWNERS - 1) * is_large

    def copy(task: Task, *task_id: Dim) -> None:
        for point in loops.points(task, task_id):
            copy_operand(task, anchor, point)

    def update(task: Task, owner: Dim, block: Dim) -> None:
        for number in Span.whole(indices.size).each():
            row = b.variable(task.value(indices, (number,)), anchor.shape[0])
            with b.when((b.number(row) & owners - 1).eq(owner)) if owners != 1 else nullcontext():
                for column in Span.block(block, COLUMNS, width).vectors(lanes):
                    apply_update(task, anchor, number, row, column)

    if not kernel.is_in_place:
        kernel.phase(loops.blocks.grid, copy)
    kernel.phase((owners, dims.ceildiv(width, COLUMNS)), update)


def undo_log(kernel: CpuKernel, anchor: Tensor, restore: bool) -> None:
    """Save the rows that an in-place scatter will overwrite, or `restore` them after a fault."""
    entries, width = log_shape(anchor)

    def move(task: Task) -> None:
        log = task.shared_scratch(b.BYTE, log_bytes(anchor))
        for entry in Span.whole(entries).each():
            for column in Span.whole(width).vectors(vector_lanes(kernel.group, kernel.target)):
                move_logged(task, anchor, log, restore, entry, column)

    kernel.phase((), move)
