"""Parallel loops: the threads share out the iterations of a loop that `parallelize-loops` marked.

    parallel for thread in threads:
        while chunk := the next few iterations:
            for i in chunk: the loop's body, as `run.py` emits it anywhere else

Each thread works in a copy of the frame, which has one thread and an empty arena. So the body's
symbols, faults and temporaries are its own, and only the tensors from outside are shared.
"""

from collections.abc import Callable
from typing import Any

from mlir import ir

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import kernel as abi
from tenjit.codegen.host import Host
from tenjit.codegen.host.buffers import Buffers
from tenjit.codegen.host.signals import is_interrupted, poll
from tenjit.codegen.sizes import PARALLEL_WORK
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import BoundedSymbol, Dim, Index
from tenjit.dialect.groups import NO_SLOT, buffer_of, forwarded_operands
from tenjit.dialect.module import (
    all_segments,
    blocks_of,
    iteration_of,
    segments,
    symbols_inside,
    trip_count,
)
from tenjit.dialect.slots import loop_depth
from tenjit.dialect.types import INT64
from tenjit.runtime.artifact import ARENA_TOO_SMALL, INTERRUPTED, Frame

#: After a kernel's own arguments: the next iteration that nobody has taken, how many are taken at
#: once, how many tasks are at work, the threads for the body, the bytes that a task could not
#: allocate, and then the address of each shared tensor.
NEXT, CHUNK, WORKING, THREADS, REFUSED, TENSORS = range(abi.BUFFERS, abi.BUFFERS + 6)
#: Iterations may differ in cost, so each thread's share is cut into so many chunks.
CHUNKS = 16
#: The calling thread offers its core to others after so many spins: some tens of microseconds.
SPINS = 1 << 16
#: What a trip count or a size is taken to be if the loop's own data decides it.
UNKNOWN_COUNT = 16
#: The work from which a loop is shared out, though its data has to move between the threads'
#: caches. A single kernel with as much keeps the threads busy by itself.
ENOUGH_WORK = 8 * PARALLEL_WORK

#: Emits the iterations from the first value up to the second.
Iterations = Callable[[Value, Value], object]


class ParallelLoop:
    """A marked loop, with what it shares and about how much work it is."""

    def __init__(self, host: Host[Any], loop: ir.Operation) -> None:
        self.host, self.loop, graph = host, loop, host.graph
        body, self.varying = blocks_of(loop)[1], symbols_inside(graph, loop)
        self.count: Dim = trip_count(graph, loop) or 0
        self.segments = list(all_segments(body))
        launches = [launch for segment in self.segments for launch in host.segments[segment.end]]
        self.groups = [launch.group for launch in launches]
        operations = graph.operations(body)
        blocks = (block for operation in operations for block in blocks_of(operation))
        own = {*graph.tensors(operations), *(Tensor(graph, a) for x in blocks for a in x.arguments)}
        read = [tensor for group in self.groups for tensor in group.inputs]
        read += [buffer_of(t) for s in self.segments for t in forwarded_operands(graph, s.end)]
        #: The carries, and the tensors from outside that the body reads.
        self.shared = [tensor for tensor in dict.fromkeys(read) if tensor not in own]
        self.work = self._work_of(loop)
        self.largest = dims.maximum(0, *(self._typical(host.cost(x.kernel)) for x in launches))

    def _typical(self, dim: Dim) -> Dim:
        """`dim` in a middling iteration, up to where more makes no difference."""
        while varying := dims.variables(dim) & self.varying:
            bounded = [symbol for symbol in varying if isinstance(symbol, BoundedSymbol)]
            if len(bounded) < len(varying):
                return max(dims.estimate(dim, UNKNOWN_COUNT), UNKNOWN_COUNT)
            dim = dims.substitute(dim, {symbol: symbol.extent // 2 for symbol in bounded})
        return dims.minimum(dims.maximum(dim, 0), ENOUGH_WORK)

    def _work_of(self, operation: ir.Operation) -> Dim:
        host, inside = self.host, [s for block in blocks_of(operation) for s in segments(block)]
        costs = [self._typical(host.cost(x.kernel)) for s in inside for x in host.segments[s.end]]
        work = dims.total([*costs, *(self._work_of(segment.end) for segment in inside)])
        if operation.name == "scf.while":
            count = trip_count(host.graph, operation)
            work *= UNKNOWN_COUNT if count is None else self._typical(count)
        return dims.minimum(work, ENOUGH_WORK)

    def _chunks(self) -> int:
        """Iterations that write neighbouring columns share cache lines, so they stay together."""
        counter = iteration_of(self.host.graph, self.loop)
        positions = (group.stores[0][1] for group in self.groups if group.update)
        for *rows, column in filter(None, positions):
            walks_down = any(
                isinstance(v, Index) or v in self.varying for v in dims.variables(*rows)
            )
            if walks_down and counter in dims.variables(column) - dims.variables(*rows):
                return 1
        return CHUNKS

    def is_worthwhile(self) -> bool:
        """Whether the threads may gain. A short inner loop of scalars is not worth even a call."""
        is_plain = all(segment.end.name != "scf.while" for segment in self.segments)
        if is_plain and loop_depth(self.loop) and not any(group.domain for group in self.groups):
            return False
        too_little = ENOUGH_WORK - 1 - self.work, 1 - self.count, self.largest - ENOUGH_WORK
        return not any(map(dims.is_nonnegative, too_little))

    def is_race_free(self, buffers: Buffers) -> bool:
        """Whether the memory plan has the body write to shared buffers only by its updates."""
        host = self.host
        shared = {host.slot_of.get(tensor) for tensor in self.shared} - host.local_slots.keys()
        written = {slot for group in self.groups if not group.update for slot in group.slots}
        written.update(buffers.swapped_in(self.segments))
        return written.isdisjoint({NO_SLOT, *shared, *host.output_slots})

    def launch(
        self,
        frame: Pointer,
        buffers: Buffers,
        new_builder: Callable[[Pointer, Buffers, Pointer], Iterations],
    ) -> None:
        """`new_builder` gets a thread's frame and buffers, and then the call's frame."""
        host, arguments = self.host, b.stack_array(INT64, TENSORS + len(self.shared))

        def task(arguments: Pointer, _: Value, thread: Value) -> None:
            self._task(arguments, thread, new_builder)

        name = f"parallel_{iteration_of(host.graph, self.loop)}"
        function = host.program.define(name, [INT64, None, None], task)
        buffers.spill(self.shared)
        for word, tensor in enumerate(self.shared, TENSORS):
            arguments[word] = buffers.address(tensor)
        spreads = (b.number(self.work) >= ENOUGH_WORK) & (b.number(self.largest) < ENOUGH_WORK)
        tasks = b.select(spreads, b.smaller(frame[Frame.THREADS], self.count), 1)
        tasks = b.larger(tasks, 1)
        arguments[abi.FRAME], arguments[NEXT], arguments[WORKING] = frame.address, 0, 0
        arguments[CHUNK] = b.larger(
            b.number(self.count) / b.select(tasks > 1, tasks * self._chunks(), 1), 1
        )
        arguments[THREADS], arguments[REFUSED] = b.select(tasks > 1, 1, frame[Frame.THREADS]), 0
        host.start(arguments, function, tasks, PARALLEL_WORK)
        buffers.count_as_taken(arguments[REFUSED])

    def _task(
        self,
        arguments: Pointer,
        thread: Value,
        new_builder: Callable[[Pointer, Buffers, Pointer], Iterations],
    ) -> None:
        host, shared = self.host, Pointer.at(arguments[abi.FRAME], INT64)
        (arguments + WORKING).atomic("add", 1)
        frame = b.stack_array(INT64, words := Frame.SYMBOLS + len(host.symbols))
        host.program.libc("memcpy", frame, shared, 8 * words, returns=INT64)
        frame[Frame.ARENA_BYTES], frame[Frame.OVERFLOW], frame[Frame.FAULT] = 0, 0, 0
        frame[Frame.THREADS] = arguments[THREADS]
        frame[Frame.CLOCKS] = b.select(thread.eq(0), frame[Frame.CLOCKS], 0)
        addresses = {tensor: arguments[word] for word, tensor in enumerate(self.shared, TENSORS)}
        buffers = Buffers(host, frame, addresses)
        iterations, chunk = new_builder(frame, buffers, shared), arguments[CHUNK]

        def take() -> Value:
            return (arguments + NEXT).atomic("add", chunk)

        def continues(first: Value) -> Value:
            faults = frame[Frame.FAULT] | (shared + Frame.FAULT).atomic_load()
            return (first < self.count) & faults.eq(0)

        with b.loop_while(continues, [take()]) as state:
            (first,) = state.carry
            iterations(first, b.smaller(first + chunk, self.count))
            state.carry = [take()]
        with b.when(frame[Frame.FAULT].eq(ARENA_TOO_SMALL)):
            (arguments + REFUSED).atomic("add", buffers.taken)
        buffers.free_overflow()
        with b.when(frame[Frame.FAULT].ne(0)):
            _pass_up_fault(host, frame, shared)
        (arguments + WORKING).atomic("add", -1)
        with b.when(thread.eq(0)):
            _listen_until_idle(host.program, arguments + WORKING, shared)


def _listen_until_idle(program: b.Program, working: Pointer, frame: Pointer) -> None:
    """Only the calling thread can hear of Ctrl-C, so it polls until every iteration has ended."""
    with b.loop_while(lambda _: working.atomic_load().ne(0), [b.number(1)]) as wait:
        with b.when((wait.carry[0] & SPINS - 1).eq(0)):
            program.libc("sched_yield")
            poll(program, frame)
        wait.carry = [wait.carry[0] + 1]


def _pass_up_fault(host: Host[Any], own: Pointer, shared: Pointer) -> None:
    """Report a thread's fault with the symbols that its message names, unless one came first."""
    with b.when((shared + Frame.FAULT).compare_and_swap(0, own[Frame.FAULT])):
        for word in Frame.FAULT_INDEX, Frame.FAULT_EXTENT:
            shared[word] = own[word]
        to, source = shared + Frame.SYMBOLS, own + Frame.SYMBOLS
        host.program.libc("memcpy", to, source, 8 * len(host.symbols), returns=INT64)
    with b.when(is_interrupted(own)):  # A signal's exception has been taken, and must be raised.
        shared[Frame.FAULT] = INTERRUPTED
