"""From the builder's MLIR to PTX."""

from dataclasses import dataclass

from tenjit.compiler.codegen import native
from tenjit.compiler.codegen.builder import Program
from tenjit.compiler.target import Gpu


@dataclass(frozen=True)
class DeviceCode:
    #: What LLVM's code generator was given.
    llvm_ir: str
    ptx: str


def to_ptx(program: Program, gpu: Gpu) -> DeviceCode:
    """Lower the program in place. LLVM takes the oldest version of PTX that knows the GPU."""
    machine, module = native.optimize(native.to_llvm_ir(program), "nvptx64-nvidia-cuda", gpu.arch)
    return DeviceCode(str(module), machine.emit_assembly(module))
