"""The host program: generated code that checks sizes, allocates buffers and launches kernels.

It has two entry points, which take a *frame* of int64 words (`runtime/artifact.py`). `plan`, in
this file, computes the output shapes and the size of the arena from the symbolic sizes. `run`, in
`run.py`, launches the kernels. `cpu.py` and `cuda.py` add what a launch is on each device.

A *segment* is a straight run of groups. It ends at control flow, or where the host has to read a
data-dependent size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from mlir import ir

from tenjit.codegen import builder as b
from tenjit.codegen import sizes
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.copies import log_bytes
from tenjit.codegen.cpu.inline import Report
from tenjit.codegen.cpu.kernel import CpuKernel
from tenjit.codegen.elements import index_checks
from tenjit.codegen.host.weights import WeightBlock
from tenjit.dialect import Graph, Tensor, TensorType, dims, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import NO_SLOT, Group, buffer_of, is_free, is_group
from tenjit.dialect.module import Segment, all_segments, defined_symbols, segments, sources_of
from tenjit.dialect.slots import assigned_slots, has_loops, is_small, loop_depth
from tenjit.dialect.types import INT64
from tenjit.errors import ModelError
from tenjit.runtime.artifact import PLAN_SYMBOL, Artifact, Frame, Kernel, TensorInfo
from tenjit.target import AMX, Target

if TYPE_CHECKING:
    from tenjit.codegen.cuda import CudaKernel

#: With so many, the host program is mostly calls and their arguments, and not worth optimising.
MANY_LAUNCHES = 48
TOO_LARGE = "a tensor would have more than 2**48 elements"

#: Emits the address of a tensor's buffer.
Address = Callable[[Tensor], Value]
#: The condition under which a check fails, and the status that it then has.
Failure = tuple[Value, int]


class Memory(Protocol):
    """What an inline kernel needs of `buffers.py`."""

    def pointers(self, tensors: Sequence[Tensor]) -> dict[Tensor, Pointer]: ...

    def address(self, tensor: Tensor) -> Value: ...

    def spill(self, tensors: Sequence[Tensor]) -> None: ...


def has_work(group: Group) -> Dim:
    """1 if the group has any result element, else 0. If not, its inputs may be empty too."""
    written = [group.update.operands[1]] if group.update else group.results
    return dims.minimum(dims.total(tensor.size for tensor in written), 1)


def any_failure(failures: Sequence[Failure]) -> Value:
    return reduce(or_, (failed for failed, _ in failures))


def first_status(failures: Sequence[Failure]) -> Value:
    """The status of the first of `failures` that happens, or 0."""
    status = b.number(0)
    for failed, number in reversed(failures):
        status = b.select(failed, number, status)
    return status


_Kernel = TypeVar("_Kernel", bound="CpuKernel | CudaKernel")


@dataclass(frozen=True)
class KernelCall(Generic[_Kernel]):
    """A call site of a kernel, with the group whose tensors it gets."""

    number: int
    group: Group
    kernel: _Kernel
    #: The number of its first index check, if it has any.
    first_check: int | None = None
    #: The input that it may update in place.
    updated: Tensor | None = None
    #: 1 if its code is part of the loop round it and 0 if it is launched, or a formula for which.
    inline: Dim = 0

    def tasks(self, phase: int, count: Dim, address: Address) -> Value:
        """How many tasks or blocks to run for one phase of the kernel, which asks for `count`. An
        update in place skips phase 0, the copy."""
        tasks = b.number(count * has_work(self.group))
        is_copy = phase == 0 and self.updated is not None
        return b.select(self.in_place(address), 0, tasks) if is_copy else tasks

    def in_place(self, address: Address) -> Value:
        assert self.updated is not None
        return address(self.updated).eq(address(self.group.results[0]))


@dataclass(frozen=True)
class UndoLog(Generic[_Kernel]):
    """The undo log of a scatter whose input and output the caller may pass as the same buffer."""

    output: int
    input: int
    #: Its offset in the arena.
    start: Dim
    save: KernelCall[_Kernel]
    restore: KernelCall[_Kernel]


class Host(ABC, Generic[_Kernel]):
    """The host program and the kernels of one fused graph. Constructing it builds all the MLIR.

    A subclass for each device supplies the schedules and the code that launches a kernel.
    """

    #: The schedule for each type of anchor. It takes the kernel, and the anchor if there is one.
    schedules: Mapping[type | None, Callable[..., None]]
    #: Takes the kernel, the scatter, and whether to restore the rows or to save them.
    schedule_undo_log: Callable[..., None]
    #: Whether the kernels run in the host's memory. They can then use its stack and its heap.
    shares_memory = False
    #: Whether a tool looks at each kernel, in order, and finds its symbols in the frame.
    is_watched = False

    def __init__(self, graph: Graph, program: b.Program) -> None:
        self.graph, self.weights, self.program = graph, WeightBlock(graph), program
        operations = graph.operations()
        grouped = {op: Group(graph, op) for op in operations if is_group(op)}
        members = (member for group in grouped.values() for member in group.members)
        #: The symbol of each seed, and whether it counts the calls.
        self.seeds = {
            symbol: member.op.counted
            for member in members
            if isinstance(member.op, ops.Seed)
            for symbol in defined_symbols(graph, member.operation)
        }
        data_dependent = (symbol for op in operations for symbol in defined_symbols(graph, op))
        symbols = dict.fromkeys([*graph.symbols, *data_dependent, *self.seeds])
        #: Every symbol, with its number in the frame.
        self.symbols = {symbol: number for number, symbol in enumerate(symbols)}
        #: The status of each error message. They count from 1.
        self.messages: dict[str, int] = {}
        self.index_checks: list[Tensor] = []
        self.slot_of, given = assigned_slots(graph), set(graph.symbols)
        outputs = (buffer_of(t) for t in graph.outputs if dims.variables(*t.shape) <= given)
        #: The slots that are the buffers of outputs, and those that are variables, with a tenant.
        self.output_slots = {self.slot_of[tensor] for tensor in outputs} - {NO_SLOT}
        small = self.slot_of.items() if self.shares_memory and has_loops(graph) else ()
        self.local_slots = {slot: t for t, slot in small if slot != NO_SLOT and is_small(t)}

        kernels: dict[Hashable, _Kernel] = {}
        self.launches: list[KernelCall[_Kernel]] = []
        #: The launches of each segment, by the op that ends it.
        self.segments: dict[ir.Operation, list[KernelCall[_Kernel]]] = {}
        #: The FLOPs and the bytes moved of each distinct kernel. Equal groups share a kernel.
        self.work: dict[_Kernel, tuple[Dim, Dim]] = {}
        for segment in all_segments(graph.body):
            first = len(self.launches)
            for group in filter(None, map(grouped.get, segment.operations)):
                inline = self._runs_inline(group) if loop_depth(group.operation) else 0
                if (key := (group.key(), inline == 1)) not in kernels:
                    kernels[key] = self._schedule(group, len(kernels), inline != 1)
                number, checks = len(self.launches), index_checks(group)
                first_check = len(self.index_checks) if checks else None
                launch = KernelCall(number, group, kernels[key], first_check, group.updated, inline)
                self.launches.append(launch)
                self.index_checks += checks
            self.segments[segment.end] = self.launches[first:]
        #: The undo logs, by the number of their launch. They lie at the start of the arena.
        self.logs: dict[int, UndoLog[_Kernel]] = {}
        self.log_bytes: Dim = 0
        if len(self.segments) == 1:  # Otherwise a call may have to start again, from its inputs.
            self._add_logs()
        #: Whether `run` takes more memory from the heap when the arena runs out.
        self.overflows = self.shares_memory and len(self.segments) > 1
        self.program.define(PLAN_SYMBOL, [INT64], self._plan, exported=True)

    def _schedule(self, group: Group, number: int, is_launched: bool) -> _Kernel:
        """Build the kernel for a group. It is named after its schedule, as in `matmul_3`."""
        for tensor in group.members:
            if isinstance(tensor.size, int) and tensor.size > dims.MAX_SIZE:
                raise ModelError(f"{TOO_LARGE}: {tensor.type}")
        schedule, anchors = self._schedule_for(group)
        kernel = self._new_kernel(f"{schedule.__name__}_{number}", group)
        if is_launched and has_work(group) != 0:
            schedule(kernel, *anchors)
        self.work[kernel] = sizes.flops_of(group.members), sizes.bytes_moved(group)
        return kernel

    def _schedule_for(self, group: Group) -> tuple[Callable[..., None], list[Tensor]]:
        anchors = [group.anchor] if group.anchor else []
        return self.schedules[type(anchors[0].op) if anchors else None], anchors

    def cost(self, kernel: _Kernel) -> Dim:
        return sizes.cost_of(*self.work[kernel])

    def arena_sizes(self, launches: Sequence[KernelCall[Any]]) -> dict[int, set[Dim]]:
        """For each slot of the arena that a segment's `launches` fill, its tenants' byte sizes.

        A slot that already holds one of their inputs has the right size, and is left out.
        """
        results = {result for launch in launches for result in launch.group.results}
        held = {self.slot_of.get(t) for x in launches for t in x.group.inputs if t not in results}
        elsewhere = {NO_SLOT, *held, *self.output_slots, *self.local_slots}
        found: dict[int, set[Dim]] = {}
        for result in (result for launch in launches for result in launch.group.results):
            if (slot := self.slot_of[result]) not in elsewhere:
                found.setdefault(slot, set()).add(result.type.nbytes)
        return found

    def _add_logs(self) -> None:
        """Add an undo log for each scatter that may update an input of the model in place."""
        last_reader = {tensor: x for x in self.launches for tensor in x.group.inputs}
        inputs = {tensor: n for n, tensor in enumerate(self.graph.inputs)}
        outputs = {buffer_of(t): (n, t.type) for n, t in enumerate(self.graph.outputs)}
        kernels: dict[_Kernel, list[_Kernel]] = {}
        for launch in self.launches:
            group, state = launch.group, launch.updated
            if state is None or state not in inputs or last_reader[state] is not launch:
                continue
            output, type = outputs.get(group.results[0], (0, None))
            if type != state.type or has_work(group) == 0:
                continue
            if launch.kernel not in kernels:
                kernels[launch.kernel] = [self._log_kernel(launch, x) for x in (False, True)]
            save, restore = (KernelCall(launch.number, group, x) for x in kernels[launch.kernel])
            self.logs[launch.number] = UndoLog(output, inputs[state], self.log_bytes, save, restore)
            assert group.anchor is not None
            self.log_bytes += sizes.aligned(log_bytes(group.anchor))

    def _log_kernel(self, launch: KernelCall[_Kernel], restore: bool) -> _Kernel:
        name = f"{launch.kernel.name}_{'restore' if restore else 'save'}"
        kernel = self._new_kernel(name, launch.group)
        self.schedule_undo_log(kernel, launch.group.anchor, restore)
        self.work[kernel] = 0, 0  # So it stays on one thread, and no signal stops it halfway.
        return kernel

    # What a device adds

    @abstractmethod
    def _new_kernel(self, name: str, group: Group) -> _Kernel: ...

    @abstractmethod
    def scratch_bytes(self, frame: Pointer, launches: Sequence[KernelCall[_Kernel]]) -> Value: ...

    @abstractmethod
    def has_scratch(self, kernel: _Kernel) -> bool: ...

    def _runs_inline(self, group: Group) -> Dim:
        """For a group in a loop, what `KernelCall.inline` is to be."""
        return 0

    def inline(
        self, frame: Pointer, launch: KernelCall[_Kernel], memory: Memory, report: Report
    ) -> None:
        """Emit the code of a kernel on the spot."""
        raise NotImplementedError

    def start(self, arguments: Pointer, task: b.Function, count: Value, work: Dim) -> None:
        """Run `count` tasks on the host, with all its threads if their `work` is worth it."""
        raise NotImplementedError

    def _device_limits(self, launches: Sequence[KernelCall[_Kernel]]) -> list[tuple[Value, str]]:
        """The device's own limits, each as a condition for failure and a message."""
        return []

    @abstractmethod
    def launch(
        self,
        frame: Pointer,
        launches: Sequence[KernelCall[_Kernel]],
        to_emit: Iterable[KernelCall[_Kernel]],
        address: Address,
        scratch: Value,
    ) -> None:
        """Emit a segment's `launches`. `to_emit` yields the same ones, but may emit code of its own
        between them, such as timing."""

    @abstractmethod
    def is_launching(self, frame: Pointer) -> Value:
        """Whether every launch so far has really been started."""

    @abstractmethod
    def read(self, frame: Pointer, destination: Pointer, source: Value, size: int) -> None:
        """Copy bytes that a kernel wrote to the host's memory."""

    @abstractmethod
    def tick(self, frame: Pointer, clock: Pointer) -> None:
        """Record the time in `clock[0]`, in any form that `settle_clocks` can convert."""

    def settle_clocks(self, frame: Pointer, first: Pointer, count: int) -> None:
        """Convert `count` clocks, from `first` on, to nanoseconds."""
        return

    # Checks

    def status_for(self, message: str, origin: ir.Operation | None = None) -> int:
        """The status with which the program reports `message`, prefixed by the source op."""
        text = ": ".join([*(sources_of(origin.location)[:1] if origin else ()), message])
        return self.messages.setdefault(text, len(self.messages) + 1)

    def check_segment(self, segment: Segment) -> list[Failure]:
        """Emit the checks of a segment that `plan` could not make."""
        limits = self._limits(self.segments[segment.end], loop_depth(segment.end) > 0)
        return self._conditions([segment], early=False) + limits

    def _conditions(self, parts: Iterable[Segment], early: bool) -> list[Failure]:
        """The failure condition and status of each `tj.require`. With `early`, those that `plan`
        can check; otherwise the rest."""
        found, given = [], set(self.graph.symbols)
        for operation in (operation for segment in parts for operation in segment.operations):
            if operation.name == "tj.require":
                op = self.graph.codec.decode_op(operation)
                assert isinstance(op, ops.Require)
                if early == (operation.parent == self.graph.function and op.variables <= given):
                    found.append((b.number(op.zero).ne(0), self.status_for(op.message, operation)))
        return found

    def _limits(
        self, launches: Sequence[KernelCall[_Kernel]], in_loop: bool = False
    ) -> list[Failure]:
        """The limits on sizes. A loop tests only for those sizes that might wrap around."""
        groups = [kernel.group for kernel in {launch.kernel for launch in launches}]
        symbolic = {t.size for g in groups for t in g.members if not isinstance(t.size, int)}
        if in_loop:
            symbolic -= {tensor.size for group in groups for tensor in group.inputs}
            symbolic = {size for size in symbolic if not sizes.cannot_wrap(size)}
        limits = [(sizes.any_too_large(symbolic), TOO_LARGE)] if symbolic else []
        limits += self._device_limits(launches) if launches else []
        return [(failed, self.status_for(message)) for failed, message in limits]

    def _plan(self, frame: Pointer) -> Value:
        """The body of `plan`: write the arena size, the output shapes and each launch's FLOPs and
        bytes to the frame, and return a status."""
        if len(self.launches) >= MANY_LAUNCHES:
            b.mark_unoptimized()
        sizes.bind_symbols(frame, self.symbols)
        outermost = list(segments(self.graph.body))
        unconditional = [launch for segment in outermost for launch in self.segments[segment.end]]
        needs: dict[int, set[Dim]] = {}
        for segment in outermost:
            for slot, tenants in self.arena_sizes(self.segments[segment.end]).items():
                needs.setdefault(slot, set()).update(tenants)
        slots = map(sizes.buffer_bytes, needs.values())
        scratch = self.scratch_bytes(frame, unconditional)
        frame[Frame.ARENA_BYTES] = sum(slots, scratch + self.log_bytes)
        output_sizes = [size for output in self.graph.output_types for size in output.shape]
        first = Frame.SYMBOLS + len(self.symbols)
        for number, size in enumerate(output_sizes, first):
            frame[number] = size
        # Through calls: LLVM takes quadratic time to schedule a long run of stores.
        write_pair = self.program.define("write_pair", [INT64, None, None], _write_pair)
        for launch in self.launches:
            word = first + len(output_sizes) + 2 * launch.number
            write_pair(frame + word, *self.work[launch.kernel])
        conditions = self._conditions(outermost, early=True)
        return first_status(conditions + self._limits(self.segments[outermost[0].end]))

    @property
    def extensions(self) -> frozenset[str]:
        """The features that the code uses, of those that a process has to ask for."""
        return frozenset()

    def artifact(
        self,
        device: str,
        target: Target,
        code: tuple[bytes, ...],
        runtime_code: bytes,
        stages: Mapping[str, Callable[[], str]],
    ) -> Artifact:
        """Package the compiled code with the weights and the signature."""
        graph, given = self.graph, self.graph.symbols
        data_dependent = self.symbols.keys() - given

        def describe(size: Dim) -> int | str:
            return size if isinstance(size, int) else graph.labels.get(size, str(size))  # type: ignore[call-overload]

        def signature(names: Iterable[str], types: Iterable[TensorType]) -> tuple[TensorInfo, ...]:
            pairs = zip(names, types)
            return tuple(TensorInfo(n, t.dtype, tuple(map(describe, t.shape))) for n, t in pairs)

        return Artifact(
            device=device,
            code=code,
            runtime_code=runtime_code,
            features=(target.features - AMX) | self.extensions,
            weights=self.weights.data,
            symbols=tuple(str(describe(symbol)) for symbol in given),
            data_dependent_symbols=tuple(map(str, list(self.symbols)[len(given) :])),
            data_dependent_outputs=tuple(
                n for n, t in enumerate(graph.outputs) if dims.variables(*t.shape) & data_dependent
            ),
            inputs=signature(graph.input_names, graph.input_types),
            outputs=signature(graph.output_names, graph.output_types),
            in_place=tuple((log.output, log.input) for log in self.logs.values()),
            kernels=tuple(Kernel(x.kernel.name, _sources(x.group)) for x in self.launches),
            requirements=tuple(self.messages),
            index_checks=tuple(next(iter(x.sources), "a gather") for x in self.index_checks),
            stages=stages,
        )


def _sources(group: Group) -> tuple[str, ...]:
    """The ops of the source model that a group computes."""
    computed = (member for member in group.members if not is_free(member))
    return tuple(dict.fromkeys(source for member in computed for source in member.sources))


def _write_pair(words: Pointer, first: Value, second: Value) -> None:
    words[0], words[1] = first, second
