"""Describes a compiled model: its kernels, why they did not fuse, and where its time goes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tenjit.codegen.sizes import bytes_moved
from tenjit.compiler import pipeline
from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.dims import Dim, Variable
from tenjit.dialect.groups import Group, buffer_of, forwarded_operands, groups, is_free, k_per_lane
from tenjit.dialect.module import CONTROL_FLOW, blocks_of, terminator_of
from tenjit.dialect.quantized import QuantizedMatmul
from tenjit.dialect.types import BYTES, Array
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
class Edge:
    """A launch's read of memory that another launch has written."""

    #: The number of the launch that wrote it.
    launch: int
    not_fused_because: str


@dataclass
class LaunchReport:
    """One launch. The names of its fields are the keys of `tenjit explain --json`."""

    name: str
    ops: tuple[str, ...]
    #: The types of what it writes.
    results: list[str]
    reads: list[Edge]
    #: The model's inputs that it reads, and the model's outputs that it writes.
    inputs: list[str]
    outputs: list[str]
    #: The rest covers all its runs in one call, and is None where it was not measured.
    seconds: float | None = None
    gflops: float | None = None
    gbps: float | None = None
    #: The least time that the machine's peaks allow, and which of "compute" and "memory" sets it.
    roofline_seconds: float | None = None
    bound: str | None = None

    @property
    def of_roofline(self) -> float | None:
        return self.roofline_seconds / self.seconds if self.bound and self.seconds else None  # type: ignore[operator]


@dataclass
class Explanation:
    device: str
    threads: int
    launches: list[LaunchReport]
    #: The source ops that became views, were folded or repeated others, or that nothing needs.
    ops_without_kernel: list[str]
    weight_bytes: int
    #: None if this CPU cannot run the model's `plan`.
    arena_bytes: int | None
    seconds: float | None = None
    peak_gflops: float | None = None
    #: For a working set of the weights and the arena.
    peak_gbps: float | None = None


def explain(
    graph: Graph, inputs: Sequence[Array], options: Options, timed: bool, in_place: bool = False
) -> Explanation:
    """Compile `graph`, which the passes change, and describe it. Without `timed` the model is not
    run, and only the shapes of `inputs` count. With `in_place`, it updates them as in a session."""
    sources = dict.fromkeys(source for tensor in graph.tensors() for source in tensor.sources)
    sources |= dict.fromkeys(graph.repeated)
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
    explanation = Explanation(
        artifact.device,
        threads,
        launches,
        [source for source in sources if source not in computed],
        artifact.weights.nbytes,
        model.plan(shapes).arena_bytes if runs_here else None,
    )
    if not timed:
        return explanation

    try:
        profile = model.profile(inputs, dict(artifact.in_place) if in_place else {})
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}; --no-time explains it without running it") from None
    explanation.seconds = profile.seconds
    for launch, work in zip(launches, profile):
        launch.seconds, launch.gflops, launch.gbps = work.seconds, work.gflops, work.gbps
    # Data-dependent sizes may have made the arena grow.
    explanation.arena_bytes = max(explanation.arena_bytes or 0, model.grown_arena_bytes)
    if artifact.device == "cpu":
        roofline = Roofline(find_target(options.target), threads)
        working_set = explanation.weight_bytes + explanation.arena_bytes
        for launch, group, work in zip(launches, wiring.groups, profile):
            times = _least_times(roofline, working_set, group, sizes, work)
            launch.bound = max(times, key=times.__getitem__)
            launch.roofline_seconds = times[launch.bound]
        explanation.peak_gflops = roofline.flops_per_second / 1e9
        explanation.peak_gbps = roofline.bytes_per_second(working_set) / 1e9
    return explanation


def _least_times(
    roofline: Roofline,
    working_set: int,
    group: Group,
    sizes: Mapping[Variable, Dim],
    work: KernelProfile,
) -> dict[str, float]:
    """A kernel's least time by memory bandwidth, and that by arithmetic.

    The model's whole `working_set` passes through the caches between two reads of a weight, so
    weights count at the bandwidth for that size. The kernel's other tensors count at that for their
    own size, which may fit a cache.
    """
    moved = max(dims.estimate(dims.substitute(bytes_moved(group), sizes)), 1)
    weights = [t.type.nbytes for t in group.inputs if isinstance(t.op, ops.Weight)]
    weight_share = min(dims.estimate(dims.total(weights)) / moved, 1)
    byte_seconds = weight_share / roofline.bytes_per_second(working_set)
    byte_seconds += (1 - weight_share) / roofline.bytes_per_second(int((1 - weight_share) * moved))
    peak = roofline.flops_per_second * _products_per_lane(group, roofline.target)
    return {"memory": work.bytes * byte_seconds, "compute": work.flops / peak}


def _products_per_lane(group: Group, target: Target) -> int:
    """How many products one instruction does in a 32-bit lane. An integer dot product is taken to
    be as fast as an FMA."""
    product = group.anchor
    if product is None or not isinstance(product.op, ops.Matmul | ops.Conv | QuantizedMatmul):
        return 1
    widest = 4 if target.has_quad_dot else 2
    left, right = (x.dtype for x in product.operands[:2])
    return widest if left in BYTES else k_per_lane(left, right) if product.dtype != left else 1


class Wiring:
    """The data flow between the launches of a fused graph, also through branches and loops."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.groups = graph, groups(graph)
        self._names = dict(zip(graph.inputs, graph.input_names))
        #: For each result of a launch, the launch's number and the op in it that computes that.
        self._writers = {
            result: (number, member)
            for number, group in enumerate(self.groups)
            for result, member in zip(group.results, group.yields)
        }
        #: For each result and block argument of a control-flow op, the tensors it may receive.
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
        """An edge for each launch that `group` reads, with the reason for its first op that
        does."""
        reasons: dict[int, str] = {}
        inputs = set(group.inputs)
        for member in (member for member in group.members if not is_free(member)):
            for read in inputs.intersection(x.unview()[0] for x in member.operands):
                for origin in self._origins(read) & self._writers.keys():
                    number, writer = self._writers[origin]
                    noted = self.graph.unfused.get((writer.value, member.value))
                    # Fusion records every refusal, so a pair with none lies in two segments.
                    reasons.setdefault(number, str(noted or Unfused.OTHER_SEGMENT))
        return [Edge(*entry) for entry in sorted(reasons.items())]

    def inputs(self, group: Group) -> list[str]:
        """The names of the model's inputs that `group` reads."""
        origins = {origin for tensor in group.inputs for origin in self._origins(tensor)}
        return [name for tensor, name in self._names.items() if tensor in origins]

    def outputs(self, group: Group) -> list[str]:
        return [name for name, origins in self._outputs if not origins.isdisjoint(group.results)]

    def _origins(self, tensor: Tensor) -> set[Tensor]:
        """`tensor`, and all that control flow may forward to it."""
        origins, pending = set(), [tensor]
        while pending:
            if (tensor := pending.pop()) not in origins:
                origins.add(tensor)
                pending += self._senders.get(tensor, ())
        return origins
