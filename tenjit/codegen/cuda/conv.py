"""Convolution as a matrix product, whose left operand is gathered on its way to shared memory."""

from tenjit.codegen.cuda.kernel import Kernel
from tenjit.codegen.cuda.matmul import Blocking
from tenjit.codegen.cuda.window import window
from tenjit.codegen.products import Convolution
from tenjit.dialect import Tensor
from tenjit.dialect.layouts import has_narrow_groups


def conv(kernel: Kernel, anchor: Tensor) -> None:
    if has_narrow_groups(anchor):
        window(kernel, anchor)
    else:
        Blocking(kernel, Convolution(anchor)).schedule()
