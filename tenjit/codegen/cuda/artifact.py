"""Turns a fused graph into host code that carries its kernels as PTX."""

from functools import cache

from tenjit.codegen import native
from tenjit.codegen.cuda.host import CudaHost
from tenjit.codegen.cuda.ptx import to_ptx
from tenjit.codegen.cuda.runtime import build_runtime
from tenjit.dialect import Graph
from tenjit.runtime.artifact import Artifact
from tenjit.target import Gpu, Target, baseline


def generate(graph: Graph, gpu: Gpu, cpu: Target, imported: str) -> Artifact:
    return finish(CudaHost(graph, gpu), cpu, imported)


def finish(host: CudaHost, cpu: Target, imported: str) -> Artifact:
    fused, lowered = (
        str(host.graph),
        host.device_program.module.operation.get_asm(assume_verified=True),
    )
    device_code = to_ptx(host.device_program, host.gpu, host.most_parameters)
    host.embed(device_code.ptx)
    stages = {
        "imported": lambda: imported,
        "fused": lambda: fused,
        "lowered": lambda: lowered,
        "llvm": lambda: device_code.llvm_ir,
        "ptx": lambda: device_code.ptx,
    }
    cpu = baseline(cpu)  # The host only queues work, so it need not be tied to one kind of CPU.
    code = native.to_object(native.to_llvm_ir(host.program), cpu)
    return host.artifact("cuda", cpu, code, _runtime_code(cpu), stages)


@cache
def _runtime_code(target: Target) -> bytes:
    return native.to_object(native.to_llvm_ir(build_runtime()), target)
