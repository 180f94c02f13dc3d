"""`tenjit opt --passes lower`: the kernels of a graph as readable MLIR.

The compiler's own code generator builds them. This file drops the host program, tidies what is left
with upstream passes, and names the values.
"""

from collections.abc import Iterator
from typing import Any

from mlir import ir
from mlir.passmanager import PassManager

from tenjit.codegen.builder import Program, label
from tenjit.codegen.host import Host
from tenjit.codegen.host.cpu import CpuHost
from tenjit.codegen.host.cuda import CudaHost
from tenjit.compiler.pipeline import pipeline_for, run_passes
from tenjit.compiler.reproducer import Settings, blamed
from tenjit.dialect import Graph
from tenjit.dialect.groups import Group, groups
from tenjit.errors import Error, InternalError
from tenjit.passes.plan_memory import PlanMemory
from tenjit.target import Gpu

_TIDY = "builtin.module(canonicalize, cse, symbol-dce)"
#: The name of a value that the builder has not labelled, by the op that defines it.
_NAMES = {
    "llvm.alloca": "var",
    "llvm.intr.fmuladd": "fma",
    "nvvm.read.ptx.sreg.ctaid.x": "block",
    "nvvm.read.ptx.sreg.tid.x": "thread",
    "vector.broadcast": "splat",
}
#: Ops whose result is named after the pointer that is their first operand, with this suffix.
_SUFFIXES = {"llvm.getelementptr": "_ptr", "llvm.addrspacecast": "_ptr", "llvm.load": "_val"}


def lower(graph: Graph, settings: Settings) -> str:
    """The text of the graph's kernels. Unless it is fused already, the pipeline runs first."""
    if not (fused := groups(graph)):
        run_passes(graph, pipeline_for(settings.processor, settings.options))
        return _kernels(graph, settings)
    try:
        if any("tj.slots" not in group.operation.attributes for group in fused):
            run_passes(graph, [PlanMemory()])
        return _kernels(graph, settings)
    except InternalError as error:
        raise Error(
            "cannot lower these groups. The schedules rely on the passes that come before fuse,"
            " such as expand-composites and materialize, for the same device and target. Give"
            f" lower the IR before fusion, and it runs them. The failure was: {error.__cause__!r}"
        ) from error


def _kernels(graph: Graph, settings: Settings) -> str:
    with blamed("code generation"):
        if isinstance(settings.processor, Gpu):
            host = CudaHost(graph, settings.processor)
            return _listing(host.device_program, dict(_headings(host)))
        cpu_host = CpuHost(graph, settings.cpu)
        return _listing(cpu_host.program, dict(_headings(cpu_host)))


def _listing(program: Program, headings: dict[str, str]) -> str:
    """The functions in `headings`, and all that they call. The program is changed in place."""
    with program.context:
        program.module.operation.verify()
        for symbol in program.module.body.operations:
            if symbol.attributes["sym_name"].value not in headings:
                # So that symbol-dce drops it, unless a kernel uses it.
                symbol.attributes["sym_visibility"] = ir.StringAttr.get("private")
        PassManager.parse(_TIDY).run(program.module.operation)
        texts = []
        for symbol in program.module.body.operations:
            if "sym_visibility" in symbol.attributes:
                del symbol.attributes["sym_visibility"]
            _name_values(symbol.operation, depth=0)
            text = symbol.get_asm(use_local_scope=True, use_name_loc_as_prefix=True)
            texts.append(headings.get(symbol.attributes["sym_name"].value, "") + text.rstrip())
    return "\n\n".join(texts) or "// There are no kernels."


def _headings(host: Host[Any]) -> Iterator[tuple[str, str]]:
    """The name of each kernel function, and a comment on how it is launched and what it gets."""
    for kernel in host.work:
        buffers = _buffers(kernel.group)
        if isinstance(host, CudaHost):
            for f in kernel.functions:
                grid = f"blocks: {f.blocks}, threads: {f.threads}, shared bytes: {f.shared_bytes}"
                yield f.name, f"// {grid}\n// {buffers}\n"
        else:
            for phase in kernel.phases:
                yield phase.function.name, f"// tasks: {phase.count}\n// {buffers}\n"


def _buffers(group: Group) -> str:
    inputs = (f"in{n}: {tensor.value.type}" for n, tensor in enumerate(group.inputs))
    results = (f"out{n}: {tensor.value.type}" for n, tensor in enumerate(group.results))
    return ", ".join([*inputs, *results])


def _name_values(parent: ir.Operation, depth: int) -> None:
    """Give name locations to what is inside `parent`. MLIR prints those in place of numbers."""
    for block in (block for region in parent.regions for block in region.blocks):
        if parent.name == "scf.for":
            index, *carries = block.arguments
            label(index, f"i{depth - 1}")
            for carry in carries:
                label(carry, "carry")
        for operation in (view.operation for view in block.operations):
            if len(operation.results) == 1 and (name := _name_for(operation)):
                label(operation.result, name)
            _name_values(operation, depth + (operation.name == "scf.for"))


def _name_for(operation: ir.Operation) -> str | None:
    if operation.location.is_a_name():
        return None
    if operation.name in _SUFFIXES and (base := operation.operands[0].location).is_a_name():
        return str(base.name_str.removesuffix("_ptr") + _SUFFIXES[operation.name])
    return _NAMES.get(operation.name)
