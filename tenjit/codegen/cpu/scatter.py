"""`scatter` kernels: a copy of the operand, and then the updates in order.

parallel for block in blocks:                # as in `loop.py`
    result[block] = operand[block]
parallel for columns in blocks of COLUMNS:   # one owner for each element, so no races
    for n, row in enumerate(indices):
        result[row, columns] = combine(result[row, columns], updates[n, columns])
"""

from tenjit.codegen import builder as b
from tenjit.codegen.copies import apply_update, copy_operand, log_bytes, log_shape, move_logged
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.loop import VectorLoops
from tenjit.codegen.loops import Span, vector_lanes
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim

#: How many columns a task of the second phase owns.
COLUMNS = 256


def scatter(kernel: CpuKernel, anchor: Tensor) -> None:
    loops, width = VectorLoops(kernel, anchor.shape, kernel.group.offsets()), anchor.shape[1]
    lanes = vector_lanes(kernel.group, kernel.target)

    def copy(task: Task, *task_id: Dim) -> None:
        for point in loops.points(task, task_id):
            copy_operand(task, anchor, point)

    def update(task: Task, block: Dim) -> None:
        indices = anchor.operands[1]
        for number in Span.whole(indices.size).each():
            row = b.variable(task.value(indices, (number,)), anchor.shape[0])
            for column in Span.block(block, COLUMNS, width).vectors(lanes):
                apply_update(task, anchor, number, row, column)

    if not kernel.is_in_place:
        kernel.phase(loops.blocks.grid, copy)
    kernel.phase((dims.ceildiv(width, COLUMNS),), update)


def undo_log(kernel: CpuKernel, anchor: Tensor, restore: bool) -> None:
    """Save the rows that an in-place scatter will overwrite, or `restore` them after a fault."""
    entries, width = log_shape(anchor)

    def move(task: Task) -> None:
        log = task.shared_scratch(b.BYTE, log_bytes(anchor))
        for entry in Span.whole(entries).each():
            for column in Span.whole(width).vectors(vector_lanes(kernel.group, kernel.target)):
                move_logged(task, anchor, log, restore, entry, column)

    kernel.phase((), move)
