"""From the builder's MLIR to PTX."""

from dataclasses import dataclass

from tenjit.codegen import native
from tenjit.codegen.builder import Program
from tenjit.errors import UnsupportedError
from tenjit.target import Gpu

#: How many words a kernel can take: 32,764 bytes since PTX 8.1, and 4 KB before.
MOST_PARAMETERS, _MOST_BEFORE_8_1 = 32764 // 8, 4096 // 8


@dataclass(frozen=True)
class DeviceCode:
    #: What LLVM's code generator was given.
    llvm_ir: str
    ptx: str


def to_ptx(program: Program, gpu: Gpu, parameters: int = 0) -> DeviceCode:
    """Lower the program in place, whose kernels take at most so many `parameters`."""
    if parameters > MOST_PARAMETERS:
        raise UnsupportedError(
            f"a GPU's kernel takes at most {MOST_PARAMETERS} tensors and symbolic sizes, and this"
            f" model needs {parameters}: pin some sizes with dims"
        )
    # LLVM takes the oldest version of PTX that knows the GPU, which after sm_90 is later than 8.1.
    features = ["+ptx81"] if parameters > _MOST_BEFORE_8_1 and gpu.capability <= 90 else []
    llvm_ir = native.to_llvm_ir(program)
    machine, module = native.optimize(llvm_ir, "nvptx64-nvidia-cuda", gpu.arch, features)
    return DeviceCode(str(module), machine.emit_assembly(module))
