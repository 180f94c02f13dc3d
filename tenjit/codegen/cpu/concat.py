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
        branches = b.switch_on_ranges(number, counts)
        for (part, loops), within in zip(nests.items(), branches, strict=True):
            grid = loops.blocks.grid
            task_id = list(map(b.named, indexing.unravel(within, grid), grid))
            for point in loops.points(task, task_id):
                part.store(task, point)

    def one_by_one(task: Task) -> None:
        for part, loops in nests.items():
            for point in loops.points(task, ()):
                part.store(task, point)

    if kernel.is_inline:
        kernel.phase((), one_by_one)
    else:
        kernel.phase((dims.total(counts),), body)
