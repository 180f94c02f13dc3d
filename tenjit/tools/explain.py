"""What became of a model: its kernels, why they are not fewer, and where its time goes.

Which launches of a fused graph feed which, and why they are not one.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tenjit.codegen.sizes import bytes_moved
from tenjit.compiler import pipeline
from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.dims import Dim, Variable
from tenjit.dialect.groups import Group, buffer_of, forwarded_operands, groups, is_free
from tenjit.dialect.module import CONTROL_FLOW, blocks_of, terminator_of
from tenjit.dialect.quantized import QuantizedMatmul
from tenjit.dialect.types import BYTES, INT16, Array
from tenjit.errors import UnsupportedError
from tenjit.options import Options
from tenjit.passes.fuse import Unfused
from tenjit.runtime import link
from tenjit.runtime.executable import KernelProfile
from tenjit.runtime.linked import host_features
from tenjit.runtime.threads import thread_count
from tenjit.target import Target, find_target
from tenjit.tools.roofline import Roofline


@dataclass(frozen=True)
class LaunchReport:
    name: str
    ops: tuple[str, ...]
    #: The types of what it writes.
    results: list[str]
    reads: list["Edge"]
    #: Those of the model's that it reads, and that it writes.
    inputs: list[str]
    outputs: list[str]
    #: The rest is for all its turns in one call, and None where it was not measured.
    seconds: float | None = None
    gflops: float | None = None
    gbps: float | None = None
    #: The least time that the machine's peaks allow, and which of "compute" and "memory" sets it.
    roofline_seconds: float | None = None
    bound: str | None = None

    @property
    def of_roofline(self) -> float | None:
        return self.roofline_seconds / self.seconds if self.bound and self.seconds else None  # type: ignore[operator]


@dataclass(frozen=True)
class Explanation:
    device: str
    threads: int
    launches: list[LaunchReport]
    #: The source ops that became views, were folded or repeated others, or that nothing needs.
    ops_without_kernel: list[str]
    weight_bytes: int
    #: None if this CPU cannot run the code that works it out.
    arena_bytes: int | None
    seconds: float | None = None
    peak_gflops: float | None = None
    #: For a working set of the weights and the arena.
    peak_gbps: float | None = None


def explain(graph: Graph, inputs: Sequence[Array], options: Options, timed: bool) -> Explanation:
    """Compile `graph`, which is used up. Without `timed`, only the shapes of `inputs` count."""
    sources = dict.fromkeys(source for tensor in graph.tensors() for source in tensor.sources)
    artifact, threads = pipeline.build(graph, options), thread_count(options.threads)
    model, wiring = link(artifact, threads), Wiring(graph)
    sizes: dict[Any, Dim] = {
        symbol: size
        for tensor, array in zip(graph.inputs, inputs)
        for symbol, size in zip(tensor.shape, array.shape)
        if isinstance(symbol, Variable)
    }
    launches = [
        LaunchReport(
            kernel.name,
            kernel.ops,
            [f"{t.dtype}{[dims.substitute(n, sizes) for n in t.shape]}" for t in group.results],
            wiring.edges(group),
            wiring.inputs(group),
            wiring.outputs(group),
        )
        for kernel, group in zip(artifact.kernels, wiring.groups, strict=True)
    ]
    computed = {source for launch in launches for source in launch.ops}
    shapes, runs_here = tuple(x.shape for x in inputs), artifact.features <= host_features()
    found = Explanation(
        artifact.device,
        threads,
        launches,
        [source for source in sources if source not in computed],
        artifact.weights.nbytes,
        model.plan(shapes).arena_bytes if runs_here else None,
    )
    if not timed:
        return found

    try:
        profile = model.profile(inputs)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}; --no-time explains it without running it") from None
    launches = [
        dataclasses.replace(launch, seconds=k.seconds, gflops=k.gflops, gbps=k.gbps)
        for launch, k in zip(launches, profile)
    ]
    # Sizes that show in mid-run may have made the arena grow.
    arena = max(found.arena_bytes or 0, model.grown_arena_bytes)
    found = dataclasses.replace(
        found, launches=launches, arena_bytes=arena, seconds=profile.seconds
    )
    if artifact.device != "cpu":
        return found
    roofline, everything = (
        Roofline(find_target(options.target), threads),
        found.weight_bytes + arena,
    )
    for number, (group, work) in enumerate(zip(wiring.groups, profile)):
        times = _least_times(roofline, everything, group, sizes, work)
        bound = max(times, key=times.__getitem__)
        launches[number] = dataclasses.replace(
            launches[number], roofline_seconds=times[bound], bound=bound
        )
    return dataclasses.replace(
        found,
        peak_gflops=roofline.flops_per_second / 1e9,
        peak_gbps=roofline.bytes_per_second(everything) / 1e9,
    )


def _least_times(
    roofline: Roofline,
    everything: int,
    group: Group,
    sizes: Mapping[Variable, Dim],
    work: KernelProfile,
) -> dict[str, float]:
    """All of a call passes through the caches between two reads of a weight. The kernel's other
    tensors may well be as near as their own size allows."""
    moved = max(dims.estimate(dims.substitute(bytes_moved(group), sizes)), 1)
    weights = [t.type.nbytes for t in group.inputs if isinstance(t.op, ops.Weight)]
    far = min(dims.estimate(dims.total(weights)) / moved, 1)
    a_byte = far / roofline.bytes_per_second(everything)
    a_byte += (1 - far) / roofline.bytes_per_second(int((1 - far) * moved))
    peak = roofline.flops_per_second * _products_a_lane(group, roofline.target)
    return {"memory": work.bytes * a_byte, "compute": work.flops / peak}


def _products_a_lane(group: Group, target: Target) -> int:
    """Of one instruction. That of bytes is taken to be as quick as an FMA."""
    product = group.anchor
    if product is None or not isinstance(product.op, ops.Matmul | ops.Conv | QuantizedMatmul):
        return 1
    widest = 4 if target.has_quad_dot else 2
    dtype = product.operands[0].dtype
    return widest if dtype in BYTES else 2 if dtype == INT16 else 1


@dataclass(frozen=True)
class Edge:
    """A launch reads from memory what another has written."""

    #: The number of the other.
    launch: int
    not_fused_because: str


class Wiring:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.groups = graph, groups(graph)
        self._names = dict(zip(graph.inputs, graph.input_names))
        #: For each result, its launch and the member behind it.
        self._writers = {
            result: (number, member)
            for number, group in enumerate(self.groups)
            for result, member in zip(group.results, group.yields)
        }
        #: What control flow may hand to each of its results and arguments.
        self._senders: dict[Tensor, list[Tensor]] = {}
        for flow in (op for op in graph.operations() if op.name in CONTROL_FLOW):
            blocks = blocks_of(flow)
            receivers = [flow.results, *(block.arguments for block in blocks)]
            for sender in [flow, *map(terminator_of, blocks)]:
                for values in receivers:
                    for value, tensor in zip(values, forwarded_operands(graph, sender)):
                        self._senders.setdefault(Tensor(graph, value), []).append(buffer_of(tensor))
        self._outputs = [
            (name, self._origins(buffer_of(tensor)))
            for name, tensor in zip(graph.output_names, graph.outputs)
        ]

    def edges(self, group: Group) -> list[Edge]:
        """One for each launch that it reads, with the reason of the first op that does."""
        reasons: dict[int, str] = {}
        inputs = set(group.inputs)
        for member in (member for member in group.members if not is_free(member)):
            for read in inputs.intersection(x.unview()[0] for x in member.operands):
                for origin in self._origins(read) & self._writers.keys():
                    number, writer = self._writers[origin]
                    noted = self.graph.unfused.get((writer.value, member.value))
                    # Fusion notes all that it refuses, and never sees two segments at once.
                    reasons.setdefault(number, str(noted or Unfused.OTHER_SEGMENT))
        return [Edge(*entry) for entry in sorted(reasons.items())]

    def inputs(self, group: Group) -> list[str]:
        """The model's inputs that it reads."""
        origins = {origin for tensor in group.inputs for origin in self._origins(tensor)}
        return [name for tensor, name in self._names.items() if tensor in origins]

    def outputs(self, group: Group) -> list[str]:
        return [name for name, origins in self._outputs if not origins.isdisjoint(group.results)]

    def _origins(self, tensor: Tensor) -> set[Tensor]:
        found, pending = set(), [tensor]
        while pending:
            if (tensor := pending.pop()) not in found:
                found.add(tensor)
                pending += self._senders.get(tensor, ())
        return found
