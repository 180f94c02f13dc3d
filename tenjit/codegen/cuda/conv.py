"""The `conv` schedule: an implicit GEMM, which gathers its left operand into shared memory."""

from tenjit.codegen.cuda import CudaKernel
from tenjit.codegen.cuda.matmul import TiledProduct
from tenjit.codegen.cuda.window import window
from tenjit.codegen.products import Convolution
from tenjit.dialect import Tensor
from tenjit.dialect.groups import has_narrow_groups


def conv(kernel: CudaKernel, anchor: Tensor) -> None:
    if has_narrow_groups(anchor):
        window(kernel, anchor)
    else:
        TiledProduct(kernel, Convolution(anchor)).schedule()
