"""Running sums and their kin. Each row is sequential, so vectors run across rows."""

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.accumulator import Accumulator
from tenjit.compiler.codegen.cpu.blocks import Blocks
from tenjit.compiler.codegen.cpu.kernel import Kernel, Task
from tenjit.compiler.codegen.nest import vector_lanes
from tenjit.compiler.codegen.span import Span, sweep
from tenjit.dialect import Tensor, indexing, ops
from tenjit.dialect.dims import Dim, Index


def scan(kernel: Kernel, anchor: Tensor) -> None:
    op = anchor.op
    assert isinstance(op, ops.Scan)
    everywhere, length = indexing.identity(anchor.shape), anchor.shape[op.axis]
    axes, along = indexing.axes_of(everywhere), everywhere[op.axis]
    width = 1 if axes[-1:] == [along] else vector_lanes(kernel.group, kernel.target)
    blocks = Blocks.of([axis for axis in axes if axis != along], work=length, unit=width)

    def body(task: Task, *cell: Dim) -> None:
        for row in sweep(blocks.spans(cell), width):
            lanes = b.lane_count(*row.values())
            running = Accumulator(op, anchor.dtype, task.target, lanes)
            for place in Span.whole(length).each():
                point = {**row, along: place} if isinstance(along, Index) else row
                running.add(task.value(anchor.operands[0], everywhere, point).spread(lanes))
                task.give(anchor, running.result(lanes))
                task.store_all(point)

    kernel.phase(blocks.grid, body)
