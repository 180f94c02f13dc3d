"""The `concat` schedule: one launch, with a range of blocks for each part."""

from tenjit.codegen import builder as b
from tenjit.codegen.copies import concat_parts
from tenjit.codegen.cuda import Block, CudaKernel
from tenjit.codegen.cuda.loop import THREADS, ThreadMap
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim


def concat(kernel: CudaKernel, anchor: Tensor) -> None:
    plans = {p: ThreadMap(kernel, p.shape, p.offsets) for p in concat_parts(kernel.group, anchor)}
    counts = [threads.blocks for threads in plans.values()]

    def body(block: Block, number: Dim) -> None:
        branches = b.switch_on_ranges(number, counts)
        for (part, threads), own in zip(plans.items(), branches, strict=True):
            for point in threads.points(block, own):
                part.store(block, point)

    kernel.launch((dims.total(counts),), THREADS, body)
