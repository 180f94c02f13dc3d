"""The host program: `plan` sizes the buffers, and `run` launches every kernel."""

from collections.abc import Hashable, Iterable
from functools import reduce
from itertools import accumulate

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.codegen.cpu import kernel as abi
from tenjit.compiler.codegen.cpu.kernel import Kernel, aligned, bind_symbols
from tenjit.compiler.codegen.cpu.schedules import schedule, schedule_name
from tenjit.compiler.codegen.elements import index_checks
from tenjit.compiler.codegen.weights import Weights
from tenjit.compiler.codegen.work import bytes_moved, flops
from tenjit.compiler.target import Target
from tenjit.dialect import Graph, Tensor, dims
from tenjit.dialect.dims import Call, Dim, Symbol
from tenjit.dialect.groups import NO_SLOT, Group, groups
from tenjit.dialect.types import FLOAT64, INT32, INT64
from tenjit.errors import ModelError
from tenjit.runtime.artifact import PLAN_SYMBOL, RUN_SYMBOL, Frame

#: Below this, in operations plus four for each byte, waking other threads costs more than it saves.
PARALLEL_WORK = 400_000
#: No memory holds more elements, and below this a sum of many sizes in bytes cannot overflow.
MAX_ELEMENTS = 1 << 48
TOO_LARGE = "a tensor would have more than 2**48 elements"
_CLOCK_MONOTONIC = 1


class Host:
    def __init__(self, graph: Graph, weights: Weights, target: Target) -> None:
        self.graph, self.weights, self.program = graph, weights, b.Program()
        sizes = (size for tensor in graph.inputs for size in tensor.shape)
        self.symbols = list(dict.fromkeys(size for size in sizes if isinstance(size, Symbol)))

        kernels: dict[Hashable, Kernel] = {}
        self.launches: list[tuple[Group, Kernel]] = []
        #: The symbolic sizes of all that kernels touch, for the call to check.
        self.sizes: set[Dim] = set()
        for group in groups(graph):
            if (key := group.key()) not in kernels:
                for tensor in group.members:
                    if not isinstance(tensor.size, int):
                        self.sizes.add(tensor.size)
                    elif tensor.size > MAX_ELEMENTS:
                        raise ModelError(f"{TOO_LARGE}: {tensor.type}")
                name = f"{schedule_name(group)}_{len(kernels)}"
                kernels[key] = Kernel(name, group, self.program, target, self.symbols)
                schedule(kernels[key])
            self.launches.append((group, kernels[key]))
        self.work = {k: (flops(k.group), bytes_moved(k.group)) for k in kernels.values()}

        # The arena: the slots, the scratch that threads share, then each thread's own.
        tenants: dict[int, set[Dim]] = {}
        for group, _ in self.launches:
            for slot, result in zip(group.slots, group.results):
                if slot != NO_SLOT:
                    tenants.setdefault(slot, set()).add(result.type.nbytes)
        self.regions = [tenants[slot] for slot in sorted(tenants)]
        self.regions += [{k.shared_scratch for k in self.work}, {k.own_scratch for k in self.work}]

        self.program.define(PLAN_SYMBOL, [INT64], self._plan, exported=True)
        self.program.define(RUN_SYMBOL, [INT64], self._run, exported=True)

    def _region_sizes(self) -> list[Value]:
        def largest(sizes: Iterable[Dim]) -> Value:
            value = b.number(max((size for size in sizes if isinstance(size, int)), default=0))
            for size in sorted((size for size in sizes if not isinstance(size, int)), key=str):
                value = b.larger(size, value)
            return b.number(aligned(b.variable(value)))

        return [largest(sizes) for sizes in self.regions]

    def _plan(self, frame: Pointer) -> Value:
        bind_symbols(frame, self.symbols)
        *shared, own = self._region_sizes()
        frame[Frame.ARENA] = sum(shared, own * frame[Frame.THREADS])
        answers = [size for output in self.graph.outputs for size in output.shape]
        answers += (amount for _, kernel in self.launches for amount in self.work[kernel])
        for number, answer in enumerate(answers, Frame.SYMBOLS + len(self.symbols)):
            frame[number] = answer
        conditions = list(enumerate(self.graph.requirements(), 1))
        largest = reduce(b.larger, map(_bound, sorted(self.sizes, key=str)), _bound(0))
        status = b.select(largest > MAX_ELEMENTS, len(conditions) + 1, 0)
        for number, (condition, _) in reversed(conditions):
            status = b.select(b.number(condition.zero).ne(0), number, status)
        return status

    def _run(self, frame: Pointer) -> Value:
        bind_symbols(frame, self.symbols)
        *sizes, own = self._region_sizes()
        starts = list(accumulate(sizes, initial=frame[Frame.ARENA]))
        first = Frame.SYMBOLS + len(self.symbols)
        given = {t: first + n for n, t in enumerate([*self.graph.inputs, *self.graph.outputs])}
        slot_of = {t: slot for g, _ in self.launches for t, slot in zip(g.results, g.slots)}

        def address(tensor: Tensor) -> Value:
            if tensor in given:
                return frame[given[tensor]]
            if tensor in slot_of:
                return starts[slot_of[tensor]]
            return frame[Frame.WEIGHTS] + self.weights.offsets[tensor]

        most = max((len(g.inputs) + len(g.results) for g, _ in self.launches), default=0)
        arguments = b.stack(INT64, abi.BUFFERS + most)
        arguments[abi.FRAME], arguments[abi.SCRATCH_STRIDE] = frame.address, own
        arguments[abi.SHARED_SCRATCH], arguments[abi.OWN_SCRATCH] = starts[-2:]
        launch = self.program.define("launch", [INT64, b.BYTE, None, None], _launch)
        tick = self.program.define("tick", [INT64, None], self._tick)
        tick(frame, checks := 0)
        for number, (group, kernel) in enumerate(self.launches, 1):
            for place, tensor in enumerate([*group.inputs, *group.results], abi.BUFFERS):
                arguments[place] = address(tensor)
            if count := len(index_checks(group)):
                arguments[abi.FIRST_CHECK], checks = checks, checks + count
            operations, traffic = self.work[kernel]
            # An empty result needs no work, and its inputs may have no element to read.
            wanted = dims.minimum(dims.total(result.size for result in group.results), 1)
            for phase in kernel.phases:
                launch(
                    arguments,
                    phase.function.pointer,
                    phase.count * wanted,
                    operations + 4 * traffic,
                )
            tick(frame, number)
        return frame[Frame.FAULT]

    def _tick(self, frame: Pointer, number: Value) -> None:
        with b.when(frame[Frame.CLOCKS].ne(0)):
            clock = Pointer.at(frame[Frame.CLOCKS], INT64) + number * 2
            self.program.libc("clock_gettime", b.constant(_CLOCK_MONOTONIC, INT32), clock)


def _bound(size: Dim) -> Value:
    """At least `size`, worked out in floats, which do not wrap around."""
    if isinstance(size, Symbol):
        return b.number(size).astype(FLOAT64)
    if isinstance(size, Call):
        # While its arguments have not overflowed, its integer value is right.
        arguments = reduce(b.larger, map(_bound, size.args))
        return b.select(arguments < 2.0**62, abs(b.number(size).astype(FLOAT64)), arguments)
    total = b.constant(0, FLOAT64)
    for monomial, scale in dims.terms(size).items():
        total += reduce(Value.__mul__, map(_bound, monomial), b.constant(abs(scale), FLOAT64))
    return total


def _launch(arguments: Pointer, task: Pointer, count: Value, work: Value) -> None:
    frame = Pointer.at(arguments[abi.FRAME], INT64)
    threads = b.smaller(frame[Frame.THREADS], count)
    parallel = (threads > 1) & (work >= PARALLEL_WORK)
    with b.when(parallel):
        pool = Pointer.at(frame[Frame.POOL], INT64)
        b.call_pointer(Pointer.at(pool[0], b.BYTE), pool, task, arguments, count, threads)
    with b.when(~parallel), b.loop(0, b.variable(count)) as turn:
        b.call_pointer(task, arguments, turn.index, 0)
