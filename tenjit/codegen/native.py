"""From the builder's MLIR to LLVM IR, and from there to machine code."""

from collections.abc import Sequence
from functools import cache

import llvmlite.binding as llvm
from mlir.passmanager import PassManager

from tenjit.codegen.builder import Program
from tenjit.codegen.translation import translate_module_to_llvmir
from tenjit.target import Target

_LOWERING = (
    "builtin.module(cse, convert-scf-to-cf, convert-vector-to-llvm, convert-to-llvm,"
    " reconcile-unrealized-casts)"
)


def to_llvm_ir(program: Program) -> str:
    """Lower the program in place and translate it."""
    operation = program.module.operation
    operation.verify()
    passes = PassManager.parse(_LOWERING, program.context)
    passes.enable_verifier(False)
    passes.run(operation)
    return translate_module_to_llvmir(operation)


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _optimized(llvm_ir: str, target: Target) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    # In this order, since a feature brings back those that it builds on.
    features = [f"-{name}" for name in sorted(target.unused)]
    features += [f"+{name}" for name in sorted(target.features)]
    if target.architecture == "x86_64":
        # Otherwise LLVM would split 512-bit vectors in two for Intel's CPUs.
        features.append("-prefer-256-bit")
    return optimize(llvm_ir, target.triple, target.cpu, features)


def optimize(
    llvm_ir: str, triple: str, cpu: str, features: Sequence[str] = ()
) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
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


def to_object(llvm_ir: str, target: Target) -> bytes:
    machine, module = _optimized(llvm_ir, target)
    return machine.emit_object(module)


def to_assembly(llvm_ir: str, target: Target) -> str:
    machine, module = _optimized(llvm_ir, target)
    return machine.emit_assembly(module)
