"""Compares a compiled model with the interpreter, and finds the kernel or the pass that differs.

Each launch is compared on the inputs that it really had, so one kernel's rounding is never blamed
on the next. For that, the host code gets *taps*: callbacks that copy a launch's operands and
results to Python. The kernels, their order and the arena are those of any other compilation. Then
the outputs are compared with those of the graph as it was imported.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.inline import Report
from tenjit.codegen.host import Address, Host, KernelCall, Memory
from tenjit.codegen.host.cpu import CpuHost
from tenjit.codegen.host.cuda import CudaHost
from tenjit.compiler import progress
from tenjit.compiler.interrupts import handling_interrupts
from tenjit.compiler.pipeline import pipeline_for, run_passes
from tenjit.compiler.reproducer import Settings, blamed, written_on_failure
from tenjit.dialect import Graph, Tensor, dims
from tenjit.dialect.dims import Dim, Variable
from tenjit.dialect.groups import Group
from tenjit.dialect.interpreter import Interpreter, interpret
from tenjit.dialect.types import INT64, Array
from tenjit.errors import InputError
from tenjit.options import Options
from tenjit.passes.differentiate import Differentiate
from tenjit.runtime import link
from tenjit.runtime.artifact import Artifact, Frame
from tenjit.runtime.memory import address
from tenjit.target import Gpu
from tenjit.tools.rounding import Difference, Reference


@dataclass(frozen=True)
class Fault:
    """The first place where the compiled model differs from the interpreter."""

    #: "kernel", "pass", or "host" for the program between the kernels.
    kind: str
    name: str | None
    detail: str
    #: For a kernel.
    launch: int | None = None
    ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    fault: Fault | None
    #: How many launches there are, and how many ran and agree.
    launches: int
    launches_checked: int
    #: The passes that change the numbers on purpose, and so are taken on trust.
    lossy_passes: list[str]
    #: The outputs of the compiled model, and those of the interpreter for the imported graph.
    got: Sequence[Array]
    want: Sequence[Array]


def check(graph: Graph, inputs: Sequence[Array], options: Options) -> Outcome:
    """Compile `graph`, which the passes change, and check one call on `inputs`."""
    settings, names = Settings.chosen(options), graph.output_names
    with written_on_failure(str(graph), settings):
        phases = _run_passes(graph, settings)
        progress.step("generate code")
        program = TappedProgram(graph, settings)
    kernels, checked = program.artifact.kernels, set()
    faults: list[Fault] = []

    def watch(record: LaunchRecord) -> bool:
        kernel = kernels[record.number]
        progress.step(f"compare launch {record.number}")
        try:
            difference = _difference_in(record)
        except InputError:  # A bad index, which the call reports if a result needs it.
            return True
        if difference:
            checked.discard(record.number)
            detail = difference.description
            faults.append(Fault("kernel", kernel.name, detail, record.number, kernel.ops))
        else:
            checked.add(record.number)
        return not faults

    got = program.run(inputs, watch)
    progress.step("compare the outputs")
    seed = program.seed
    references = [Reference(s[0].graph(), seed, lambda x: x.run(inputs)) for s in phases]

    def outputs_after(stage: _Stage) -> list[Array]:
        return interpret(stage.graph(), inputs, seed)

    def described(difference: Difference) -> str:
        return f"in the output {names[difference.number]!r}, {difference.description}"

    def other_faults() -> Iterator[Fault]:
        for stages, reference in zip(phases, references):
            last = got if stages is phases[-1] else outputs_after(stages[-1])
            if difference := reference.difference(last):
                for stage in stages[1:]:
                    if earlier := reference.difference(outputs_after(stage)):
                        yield Fault("pass", stage.name, described(earlier))
                yield Fault("host", None, described(difference))

    fault = faults[0] if faults else next(other_faults(), None)
    lossy = [stages[0].name for stages in phases[1:]]
    return Outcome(fault, len(kernels), len(checked), lossy, got, references[0].results)


@dataclass(frozen=True)
class _Stage:
    """The graph after a pass that changed it."""

    name: str
    text: str
    weights: dict[str, Array]

    def graph(self) -> Graph:
        graph = Graph(self.text)
        graph.weights = self.weights
        return graph


def _run_passes(graph: Graph, settings: Settings) -> list[list[_Stage]]:
    """Run the passes, and return the graph after each, in phases.

    The graphs of one phase must all give the same results, up to rounding. A pass that changes the
    numbers on purpose, such as by quantizing weights, starts a new phase.
    """
    lossy = {"quantize-weights", "pack-quantized"}
    lossy |= {"narrow-weights"} if settings.options.weights else set()
    lossy |= {"quantize-products", "narrow-to-bfloat16"} if settings.options.precision else set()

    def snapshot(name: str) -> _Stage:
        text = graph.module.operation.get_asm(assume_verified=True)
        return _Stage(name, text, dict(graph.weights))

    run_passes(graph, [Differentiate()])  # The interpreter cannot evaluate a `tj.gradient`.
    phases = [[snapshot("import")]]
    for step in pipeline_for(settings.processor, settings.options):
        progress.step(step.name)
        run_passes(graph, [step])
        if (stage := snapshot(step.name)).text != phases[-1][-1].text:
            if step.name in lossy:
                phases.append([])
            phases[-1].append(stage)
    return phases


def _difference_in(record: "LaunchRecord") -> Difference | None:
    """Interpret a launch's group on the recorded operands, and compare with its results."""
    group, got = record.group, [record.arrays[result] for result in record.group.results]
    if not any(array.size for array in got):
        return None

    def run(interpreter: Interpreter) -> list[Array]:
        interpreter.sizes.update(record.sizes)
        for tensor in group.inputs:
            interpreter.values[tensor.value] = record.arrays.get(tensor, tensor.constant)
        return interpreter._block(group.operation.regions[0].blocks[0])

    return Reference(group.graph, record.seed, run).difference(got)


_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


@dataclass(frozen=True)
class LaunchRecord:
    """What one run of one launch read and wrote."""

    number: int
    group: Group
    sizes: dict[Variable, Dim]
    seed: int
    #: Its inputs as they were before it ran, and its results.
    arrays: dict[Tensor, Array] = field(repr=False)


class TappedProgram:
    """A compiled graph whose host code reports each launch to Python."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        """`graph` has been through the passes."""
        #: What each tap does, given the symbols. It returns where to copy a tensor to, or 0.
        self.taps: list[Callable[[dict[Variable, Dim]], int]] = []
        self.callback = _CALLBACK(self._on_tap)
        #: The seed of the random ops in the latest call.
        self.seed = 0
        self._arrays: dict[Tensor, Array] = {}
        self._watch: Callable[[LaunchRecord], bool] | None = None
        self._failure: BaseException | None = None
        with blamed("code generation"):
            self.artifact = self._generate(graph, settings)
        self._model = link(self.artifact, settings.options.threads)

    def run(self, inputs: Sequence[Array], watch: Callable[[LaunchRecord], bool]) -> list[Array]:
        """Call the program. `watch` gets a record of each launch, until it returns False."""
        self._watch = watch
        try:
            with handling_interrupts(self._on_interrupt):
                return self._model.execute(inputs)
        finally:
            if self._failure:
                raise self._failure

    def _generate(self, graph: Graph, settings: Settings) -> Artifact:
        if isinstance(gpu := settings.processor, Gpu):
            self._host: Host[Any] = (host := _Cuda(self, graph, gpu))
            return host.compile(settings.cpu)
        self._host = _Cpu(self, graph, settings.cpu)
        return self._host.compile()

    def _on_tap(self, tap: int, frame: Any) -> int:
        try:
            if self._watch and not self._failure:
                symbols = enumerate(self._host.symbols, Frame.SYMBOLS)
                return self.taps[tap]({symbol: frame[word] for word, symbol in symbols})
        except BaseException as error:  # It cannot unwind through native code.
            self._failure = error
        if self._failure:  # The call ends as if an index were bad, and `run` raises this instead.
            frame[Frame.FAULT] = 1
        return 0

    def _on_interrupt(self, _: int, frame: FrameType | None) -> None:
        """A Ctrl-C during a kernel is raised as the next tap starts, where ctypes would drop it."""
        self._failure = KeyboardInterrupt()
        if frame is None or frame.f_code is not self._on_tap.__code__:
            raise self._failure

    def allocate_copy(self, tensor: Tensor, sizes: dict[Variable, Dim]) -> int:
        shape = [dims.estimate(dims.substitute(size, sizes)) for size in tensor.shape]
        self._arrays[tensor] = array = np.empty(shape, tensor.dtype)
        return address(array) if array.size else 0

    def report(self, launch: KernelCall[Any], sizes: dict[Variable, Dim]) -> int:
        drawn = (symbol for symbol, counted in self._host.seeds.items() if not counted)
        self.seed = next((dims.estimate(sizes[symbol]) for symbol in drawn), 0)
        arrays, self._arrays = self._arrays, {}
        record = LaunchRecord(launch.number, launch.group, sizes, self.seed, arrays)
        if self._watch and not self._watch(record):
            self._watch = None
        return 0


class _Tapping(Host[Any]):
    """A mixin for a device's `Host` that emits taps before and after each launch."""

    is_watched = True

    def __init__(self, owner: TappedProgram, *arguments: Any) -> None:
        self._owner = owner
        super().__init__(*arguments)

    def launch(
        self,
        frame: Pointer,
        launches: Sequence[KernelCall[Any]],
        to_emit: Iterable[KernelCall[Any]],
        address: Address,
        scratch: Value,
    ) -> None:
        tapped = self._between_taps(frame, to_emit, address)
        super().launch(frame, launches, tapped, address, scratch)  # type: ignore[safe-super]

    def inline(
        self, frame: Pointer, launch: KernelCall[Any], memory: Memory, report: Report
    ) -> None:
        memory.spill(launch.group.inputs)
        for _ in self._between_taps(frame, [launch], memory.address):
            super().inline(frame, launch, memory, report)
            memory.spill(launch.group.results)

    def _between_taps(
        self, frame: Pointer, launches: Iterable[KernelCall[Any]], address: Address
    ) -> Iterator[KernelCall[Any]]:
        owner = self._owner
        copy_out = self.program.shared("copy_out", [INT64, None, None, None], self._copy_out)

        def tap(action: Callable[..., int], source: Value | int = 0, size: Dim = 0) -> None:
            copy_out(frame, len(owner.taps), source, size)
            owner.taps.append(action)

        def tap_each(tensors: Iterable[Tensor]) -> None:
            for tensor in tensors:
                tap(partial(owner.allocate_copy, tensor), address(tensor), tensor.type.nbytes)

        for launch in launches:
            tap_each(tensor for tensor in launch.group.inputs if tensor.constant is None)
            yield launch
            tap_each(launch.group.results)
            tap(partial(owner.report, launch))

    def _copy_out(self, frame: Pointer, tap: Value, source: Value, size: Any) -> None:
        callback = ctypes.cast(self._owner.callback, ctypes.c_void_p).value or 0
        destination = b.call_pointer(Pointer.at(b.number(callback), b.BYTE), tap, frame)
        with b.when(destination.ne(0)):
            self.read(frame, Pointer.at(destination, b.BYTE), source, size)


class _Cpu(_Tapping, CpuHost): ...


class _Cuda(_Tapping, CudaHost): ...
