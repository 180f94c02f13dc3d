"""Turns a fused graph into the artifact that the runtime loads."""

from collections.abc import Iterable
from functools import cache

from tenjit.compiler.codegen import native
from tenjit.compiler.codegen.cpu.host import TOO_LARGE, Host
from tenjit.compiler.codegen.cpu.thread_pool import PoolBuilder
from tenjit.compiler.codegen.elements import index_checks
from tenjit.compiler.codegen.weights import Weights
from tenjit.compiler.target import TARGETS, Target
from tenjit.dialect import Graph, Tensor
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import Group, is_free
from tenjit.runtime.artifact import Artifact, Kernel, TensorInfo


def generate(graph: Graph, target: Target, imported: str) -> Artifact:
    weights = Weights(graph)
    host = Host(graph, weights, target)
    fused, lowered = str(graph), host.program.module.operation.get_asm(assume_verified=True)
    llvm_ir = native.to_llvm_ir(host.program)

    def describe(size: Dim) -> int | str:
        return size if isinstance(size, int) else graph.labels.get(size, str(size))  # type: ignore[call-overload]

    def signature(names: Iterable[str], tensors: Iterable[Tensor]) -> tuple[TensorInfo, ...]:
        pairs = zip(names, tensors)
        return tuple(TensorInfo(name, t.dtype, tuple(map(describe, t.shape))) for name, t in pairs)

    return Artifact(
        code=native.to_object(llvm_ir, target),
        pool_code=_pool_code(target.architecture),
        features=target.features,
        weights=weights.data,
        symbols=tuple(str(describe(symbol)) for symbol in host.symbols),
        inputs=signature(graph.input_names, graph.inputs),
        outputs=signature(graph.output_names, graph.outputs),
        kernels=tuple(Kernel(kernel.name, _sources(group)) for group, kernel in host.launches),
        requirements=(
            *(": ".join([*sources[:1], op.message]) for op, sources in graph.requirements()),
            TOO_LARGE,
        ),
        index_checks=tuple(
            next(iter(check.sources), "a gather")
            for group, _ in host.launches
            for check in index_checks(group)
        ),
        stages={
            "imported": lambda: imported,
            "fused": lambda: fused,
            "lowered": lambda: lowered,
            "llvm": lambda: llvm_ir,
            "asm": lambda: native.to_assembly(llvm_ir, target),
        },
    )


def _sources(group: Group) -> tuple[str, ...]:
    computed = (member for member in group.members if not is_free(member))
    return tuple(dict.fromkeys(source for member in computed for source in member.sources))


@cache
def _pool_code(architecture: str) -> bytes:
    baseline = next(target for target in TARGETS.values() if target.architecture == architecture)
    return native.to_object(native.to_llvm_ir(PoolBuilder(baseline).program), baseline)
