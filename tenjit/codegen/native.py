"""From the builder's MLIR to LLVM IR, and from there to object code, assembly or PTX.

Upstream MLIR passes convert `scf`, `vector` and `arith` to the LLVM dialect. llvmlite does the
rest.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
from mlir import ir
from mlir._mlir_libs import _mlirDialectsLLVM
from mlir.passmanager import PassManager

from tenjit.codegen.builder import Program
from tenjit.errors import UnsupportedError
from tenjit.target import Gpu, Target

_LOWERING = (
    "builtin.module(cse, convert-scf-to-cf, convert-vector-to-llvm, convert-to-llvm,"
    " reconcile-unrealized-casts)"
)
#: How many words a kernel can take: 32,764 bytes since PTX 8.1, and 4 KB before.
MOST_PARAMETERS, _MOST_BEFORE_8_1 = 32764 // 8, 4096 // 8


def to_llvm_ir(program: Program) -> str:
    """Convert the program in place to the LLVM dialect, and translate that to LLVM IR."""
    operation = program.module.operation
    operation.verify()
    passes = PassManager.parse(_LOWERING, program.context)
    passes.enable_verifier(False)
    passes.run(operation)
    return _translate_to_llvm_ir(operation)


def to_object(llvm_ir: str, target: Target) -> bytes:
    machine, module = _optimize_for_cpu(llvm_ir, target)
    return machine.emit_object(module)


def to_assembly(llvm_ir: str, target: Target) -> str:
    machine, module = _optimize_for_cpu(llvm_ir, target)
    return machine.emit_assembly(module)


@dataclass(frozen=True)
class DeviceCode:
    #: What LLVM's code generator was given.
    llvm_ir: str
    ptx: str


def to_ptx(program: Program, gpu: Gpu, parameters: int = 0) -> DeviceCode:
    """Compile the program, in place, to PTX. No kernel of it has more than `parameters`."""
    if parameters > MOST_PARAMETERS:
        raise UnsupportedError(
            f"a GPU's kernel takes at most {MOST_PARAMETERS} tensors and symbolic sizes, and this"
            f" model needs {parameters}: pin some sizes with dims"
        )
    # LLVM takes the oldest version of PTX that knows the GPU, which after sm_90 is later than 8.1.
    features = ["+ptx81"] if parameters > _MOST_BEFORE_8_1 and gpu.capability <= 90 else []
    llvm_ir = to_llvm_ir(program)
    machine, module = _optimize(llvm_ir, "nvptx64-nvidia-cuda", gpu.arch, features)
    return DeviceCode(str(module), machine.emit_assembly(module))


def _optimize_for_cpu(llvm_ir: str, target: Target) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    # Disabled features come first, since enabling one also enables those that it builds on.
    features = [f"-{name}" for name in sorted(target.unused)]
    features += [f"+{name}" for name in sorted(target.features)]
    if target.architecture == "x86_64":
        # Otherwise LLVM would split 512-bit vectors in two for Intel's CPUs.
        features.append("-prefer-256-bit")
    return _optimize(llvm_ir, target.triple, target.cpu, features)


def _optimize(
    llvm_ir: str, triple: str, cpu: str, features: Sequence[str] = ()
) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    """Parse LLVM IR and run the few passes that it needs. Returns the machine and the module."""
    _initialize()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu, ",".join(features), opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(llvm_ir, llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    # The schedules have already vectorised, unrolled and hoisted, so O2 would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    # llvmlite's classes inherit in an order that would skip this.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()
    return machine, module


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


_library = ctypes.PyDLL(_mlirDialectsLLVM.__file__)  # `dlsym` searches its dependencies too.
_translate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
    ("mlirTranslateModuleToLLVMIRToString", _library)
)
_dispose = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("LLVMDisposeMessage", _library))
_unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _translate_to_llvm_ir(module: ir.Operation) -> str:
    """Call MLIR's translation through its C interface, as the Python binding leaks the text."""
    text = _translate(_unwrap(module._CAPIPtr, b"mlir.ir.Operation._CAPIPtr"))
    try:
        return ctypes.string_at(text).decode()
    finally:
        _dispose(text)
