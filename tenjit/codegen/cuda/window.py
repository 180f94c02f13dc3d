"""The `window` schedule, for pooling and depthwise convolution.

A thread computes a run of pixels for one vector of channels.
"""

from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.cuda.loop import THREADS, loop_indices, vector_lanes
from tenjit.codegen.elements import point_at
from tenjit.codegen.reductions import Window
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim, Index

#: A longer run would leave small images with too few threads.
PIXELS = 2


def window(kernel: CudaKernel, anchor: Tensor) -> None:
    sliding, (*outer, width, channels) = Window(anchor, PIXELS), anchor.shape
    extents = *outer, dims.ceildiv(width, sliding.pixels), channels
    loops = [Index(f"loop{axis}", extent) for axis, extent in enumerate(extents)]
    lanes = vector_lanes(kernel, channels)
    count = dims.product(extents) // lanes

    def body(block: Block, number: Dim) -> None:
        with nvvm.below(number * THREADS + block.thread, count) as index:
            image, *above, run, channel = loop_indices(loops, index, lanes).values()
            first = run * sliding.pixels
            for step, total in enumerate(sliding.totals(block, image, (*above, first), channel)):
                with nvvm.below(first + step, width) as pixel:
                    block.bind(anchor, total)
                    block.store_all(point_at(anchor.shape, (image, *above, pixel, channel)))

    kernel.launch((dims.ceildiv(count, THREADS),), THREADS, body)
