"""Concatenation: one launch, with a range of blocks for each part."""

from tenjit.codegen import builder as b
from tenjit.codegen.cuda.kernel import Block, Kernel
from tenjit.codegen.cuda.loop import THREADS, Threads
from tenjit.codegen.parts import parts
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim


def concat(kernel: Kernel, anchor: Tensor) -> None:
    plans = {p: Threads(kernel, p.shape, p.offsets) for p in parts(kernel.group, anchor)}
    counts = [threads.blocks for threads in plans.values()]

    def body(block: Block, number: Dim) -> None:
        for (part, threads), own in zip(
            plans.items(), b.switch_on_ranges(number, counts), strict=True
        ):
            for point in threads.points(block, own):
                part.store(block, point)

    kernel.launch((dims.total(counts),), THREADS, body)
