"""Turns a fused graph into the artifact that the runtime loads."""

from functools import cache

from tenjit.codegen import native
from tenjit.codegen.cpu.host import CpuHost
from tenjit.codegen.cpu.thread_pool import PoolBuilder
from tenjit.dialect import Graph
from tenjit.runtime.artifact import Artifact
from tenjit.target import Target, baseline


def generate(graph: Graph, target: Target, imported: str) -> Artifact:
    return finish(CpuHost(graph, target), imported)


def finish(host: CpuHost, imported: str) -> Artifact:
    target = host.target
    fused, lowered = str(host.graph), host.program.module.operation.get_asm(assume_verified=True)
    llvm_ir = native.to_llvm_ir(host.program)
    stages = {
        "imported": lambda: imported,
        "fused": lambda: fused,
        "lowered": lambda: lowered,
        "llvm": lambda: llvm_ir,
        "asm": lambda: native.to_assembly(llvm_ir, target),
    }
    code = native.to_object(llvm_ir, target)
    return host.artifact("cpu", target, code, _runtime_code(baseline(target)), stages)


@cache
def _runtime_code(target: Target) -> bytes:
    return native.to_object(native.to_llvm_ir(PoolBuilder(target).program), target)
