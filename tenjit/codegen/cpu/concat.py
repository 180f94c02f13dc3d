"""`concat` kernels: the loop nest of `loop.py` for each operand, with all tasks in one phase."""

from tenjit.codegen import builder as b
from tenjit.codegen.copies import concat_parts
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.loop import VectorLoops
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim


def concat(kernel: CpuKernel, anchor: Tensor) -> None:
    parts = concat_parts(kernel.group, anchor)
    nests = {part: VectorLoops(kernel, part.shape, part.offsets) for part in parts}
    counts = [dims.product(loops.blocks.grid) for loops in nests.values()]

    def body(task: Task, number: Dim) -> None:
        for (part, loops), within in zip(
            nests.items(), b.switch_on_ranges(number, counts), strict=True
        ):
            task_id = indexing.unravel(within, grid := loops.blocks.grid)
            for point in loops.points(task, [b.named(*entry) for entry in zip(task_id, grid)]):
                part.store(task, point)

    kernel.phase((dims.total(counts),), body)
