"""Concatenation: a plain loop for each part."""

from tenjit.codegen import builder as b
from tenjit.codegen.copies import concat_parts
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.loop import Loops
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim


def concat(kernel: CpuKernel, anchor: Tensor) -> None:
    nests = {
        part: Loops(kernel, part.shape, part.offsets) for part in concat_parts(kernel.group, anchor)
    }
    counts = [dims.product(loops.blocks.grid) for loops in nests.values()]

    def body(task: Task, number: Dim) -> None:
        for (part, loops), own in zip(
            nests.items(), b.switch_on_ranges(number, counts), strict=True
        ):
            cell = indexing.unravel(own, grid := loops.blocks.grid)
            for point in loops.points(task, [b.named(*entry) for entry in zip(cell, grid)]):
                part.store(task, point)

    kernel.phase((dims.total(counts),), body)
