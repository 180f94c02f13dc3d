"""The `window` schedule, for pooling and depthwise convolution.

A thread computes a run of pixels for one vector of channels.
"""

from tenjit.codegen import builder as b
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.cuda.loop import each_thread, vector_lanes
from tenjit.codegen.reductions import Window
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim

#: A longer run would leave small images with too few threads.
PIXELS = 2


def window(kernel: CudaKernel, anchor: Tensor) -> None:
    sliding, (*outer, width, channels) = Window(anchor, PIXELS), anchor.shape
    lanes = vector_lanes(kernel, channels)

    def body(block: Block, image: Dim, *cell: Dim) -> None:
        *above, run, vector = cell
        first, channel = run * sliding.pixels, vector * lanes + b.lanes(lanes)
        for number, total in enumerate(sliding.totals(block, image, (*above, first), channel)):
            with nvvm.below(first + number, width) as pixel:
                block.epilogue(anchor, (image, *above, pixel, channel), total)

    each_thread(kernel, (*outer, dims.ceildiv(width, sliding.pixels), channels // lanes), body)
