"""Scatter. A thread owns one column of some of the rows, and looks through every index."""

from tenjit.compiler.codegen.cuda import device
from tenjit.compiler.codegen.cuda.kernel import Block, Kernel
from tenjit.compiler.codegen.cuda.loop import THREADS, Threads
from tenjit.compiler.codegen.scatters import apply_updates, copy_operand
from tenjit.compiler.codegen.span import Span
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim

#: Narrow rows are shared among owners until there are this many threads.
ENOUGH_THREADS = 4096


def scatter(kernel: Kernel, anchor: Tensor) -> None:
    threads, (rows, width) = Threads(kernel, anchor.shape, kernel.group.offsets()), anchor.shape
    owners = dims.minimum(dims.ceildiv(ENOUGH_THREADS, dims.maximum(width, 1)), rows)

    def copy(block: Block, number: Dim) -> None:
        for point in threads.points(block, number):
            copy_operand(block, anchor, point)

    def update(block: Block, number: Dim) -> None:
        with device.below(number * THREADS + block.thread, owners * width) as mine:
            owner, column = indexing.unravel(mine, (owners, width))
            apply_updates(block, anchor, Span(column, column + 1, width), 1, owner, owners)

    kernel.launch((threads.blocks,), THREADS, copy)
    kernel.launch((dims.ceildiv(owners * width, THREADS),), THREADS, update)
