"""The host program's `run` function: it allocates buffers, launches kernels and runs control flow.

`plan-memory` has given each intermediate tensor a *slot*. `run` cuts the slots from the arena as
each segment needs them. If the arena runs out, the call stops, and the caller starts it again with
a larger one. That never happens in a program of one segment, which `plan` has measured exactly.

At the end of the file is the code that lets Ctrl-C stop a long call.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from mlir import ir

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.host import Host, KernelCall, slot_sizes
from tenjit.codegen.sizes import bind_symbols, buffer_bytes
from tenjit.dialect import Tensor, ops
from tenjit.dialect.dims import MAX_SIZE, Dim, Symbol
from tenjit.dialect.groups import NO_SLOT, buffer_of, forwarded_operands
from tenjit.dialect.module import (
    Segment,
    blocks_of,
    defined_symbols,
    iteration_of,
    segments,
    terminator_of,
    trip_count,
)
from tenjit.dialect.types import BOOL, INT32, INT64
from tenjit.runtime.artifact import ARENA_TOO_SMALL, CLOCK_WORDS, INTERRUPTED, Frame
from tenjit.runtime.signals import PYTHON_API, Signals

#: LLVM's time grows with the square of a block's length, so an inlined branch ends each early.
LAUNCHES_IN_BLOCK = 64
#: A loop polls for signals once in this many iterations, as a short one costs less than a poll.
POLL_EVERY = 16


class RunBuilder:
    """Emits the body of `run` into the function that is being built."""

    def __init__(self, host: Host[Any], frame: Pointer) -> None:
        self.host, self.graph, self.frame = host, host.graph, frame
        graph, launches = host.graph, host.launches
        first = Frame.SYMBOLS + len(host.symbols)
        #: The word of the frame that holds the address of each input and output.
        self.io_words = list(enumerate([*graph.inputs, *map(buffer_of, graph.outputs)], first))
        self.slot_of = {t: s for x in launches for t, s in zip(x.group.results, x.group.slots)}
        self.caller_buffers = {
            t: n for n, t in self.io_words if self.slot_of.get(t, NO_SLOT) == NO_SLOT
        }
        spares = [s for end in host.segments if end.name == "scf.while" for s in _spares(end)]
        self.scratch_slot = max([NO_SLOT, *self.slot_of.values(), *spares]) + 1
        #: The allocator's state: the bytes taken, then the address and capacity of each slot.
        self.table = b.stack_array(INT64, words := 2 * self.scratch_slot + 3)
        host.program.libc("memset", self.table, 0, 8 * words, returns=INT64)
        #: A variable for the address of each tensor that outlives its segment: its slot may move.
        self.address_vars: dict[Tensor, Pointer] = {}
        for end, segment in host.segments.items():
            own = {result for launch in segment for result in launch.group.results}
            read = [t for launch in segment for t in launch.group.inputs if t not in own]
            for tensor in [*read, *map(buffer_of, forwarded_operands(graph, end))]:
                if self.slot_of.get(tensor, NO_SLOT) != NO_SLOT:
                    self._address_var(tensor)

    def run(self) -> None:
        for symbol, counted in self.host.seeds.items():
            with b.when(self._word(symbol)[0].eq(0)):  # A restarted call keeps its seed.
                if counted:
                    self._word(symbol)[0] = self.host.program.counter().atomic("add", 1) + 1
                else:
                    self.host.program.libc("getrandom", self._word(symbol), 8, 0, returns=INT64)
        self._block(self.graph.body)
        self.frame[Frame.ARENA_BYTES] = self.table[0]
        with b.when(self._is_ok()):
            for word, tensor in self.io_words:
                if tensor not in self.caller_buffers:
                    self.frame[word] = self.address(tensor)

    def undo(self) -> None:
        """Restore the rows that a failed run has overwritten. The frame's fault must be 0."""
        bind_symbols(self.frame, self.host.symbols)
        for count, number in enumerate(self.host.logs):
            with b.when(self.frame[Frame.LOGGED] > count), self._if_in_place(number):
                self._launch_on_log(self.host.logs[number].restore)
        self.frame[Frame.LOGGED] = 0

    def address(self, tensor: Tensor) -> Value:
        if tensor in self.caller_buffers:
            return self.frame[self.caller_buffers[tensor]]
        if tensor in self.address_vars:
            return self.address_vars[tensor][0]
        if tensor in self.slot_of:
            return self._slot(self.slot_of[tensor])[0]
        return self.frame[Frame.WEIGHTS] + self.host.weights.offsets[tensor]

    def _slot(self, slot: int) -> Pointer:
        return self.table + (1 + 2 * slot)

    def _address_var(self, tensor: Tensor) -> Pointer:
        if tensor not in self.address_vars:
            self.address_vars[tensor] = b.stack_array(INT64, 1)
        return self.address_vars[tensor]

    def _word(self, symbol: Dim) -> Pointer:
        """Where the frame holds the value of `symbol`."""
        assert isinstance(symbol, Symbol)
        return self.frame + (Frame.SYMBOLS + self.host.symbols[symbol])

    def _is_ok(self) -> Value:
        return self.frame[Frame.FAULT].eq(0)

    @contextmanager
    def _unless_failed(self) -> Iterator[None]:
        """Open a block that runs unless the call has failed, with the symbols loaded afresh."""
        with b.when(self._is_ok()):
            bind_symbols(self.frame, self.host.symbols)
            yield

    def _block(self, block: ir.Block) -> None:
        for segment in segments(block):
            self._segment(segment)
            if segment.end.name == "tj.bind":
                self._bind(segment.end)
            elif segment.end.name == "scf.if":
                self._branch(segment.end)
            elif segment.end.name == "scf.while":
                self._loop(segment.end)

    # Kernels

    def _segment(self, segment: Segment) -> None:
        host, launches = self.host, self.host.segments[segment.end]
        if segment.operations and segment.end != next(iter(host.segments)):  # `plan` checks that.
            with self._unless_failed():
                self.frame[Frame.FAULT] = -host.check_segment(segment)
        if launches:
            with self._unless_failed():
                self._allocate(launches)
                with b.when(self._is_ok()):
                    scratch = self._slot(self.scratch_slot)[0]
                    to_emit = self._logged(self._timed(launches))
                    host.launch(self.frame, launches, to_emit, self.address, scratch)

    def _allocate(self, launches: Sequence[KernelCall[Any]]) -> None:
        """Grow the slots that `launches` write, and fail the call if the arena is too small."""
        host, frame = self.host, self.frame
        reserve = host.program.shared("reserve", [INT64, INT64, INT64, None], _reserve)
        if host.logs:
            self.table[0] = b.number(host.log_bytes)
        for slot, sizes in slot_sizes(launches).items():
            reserve(frame, self.table, self._slot(slot), buffer_bytes(sizes))
        scratch = self._slot(self.scratch_slot)
        reserve(frame, self.table, scratch, host.scratch_bytes(frame, launches))
        with b.when(self.table[0] > frame[Frame.ARENA_BYTES]):
            frame[Frame.FAULT] = ARENA_TOO_SMALL
        for result in (result for launch in launches for result in launch.group.results):
            if result in self.address_vars:
                self.address_vars[result][0] = self._slot(self.slot_of[result])[0]

    def _logged(self, launches: Iterable[KernelCall[Any]]) -> Iterator[KernelCall[Any]]:
        """Yield each launch, after saving the rows that it overwrites to its undo log."""
        count = 0
        for launch in launches:
            if log := self.host.logs.get(launch.number):
                count += 1
                with self._if_in_place(launch.number):
                    self._launch_on_log(log.save)
                    with b.when(self.host.is_launching(self.frame)):
                        self.frame[Frame.LOGGED] = count
            yield launch

    def _if_in_place(self, number: int) -> AbstractContextManager[None]:
        launch = self.host.launches[number]
        return b.when(launch.in_place(self.address) & b.number(launch.group.results[0].size).ne(0))

    def _launch_on_log(self, launch: KernelCall[Any]) -> None:
        log = self.frame[Frame.ARENA] + self.host.logs[launch.number].start
        self.host.launch(self.frame, [launch], [launch], self.address, log)

    def _timed(self, launches: Sequence[KernelCall[Any]]) -> Iterator[KernelCall[Any]]:
        """Yield each launch, and read the clock around it if the caller is profiling."""
        host, frame = self.host, self.frame

        def tick_if_asked(frame: Pointer, number: Value) -> None:
            with b.when(frame[Frame.CLOCKS].ne(0)):
                host.tick(frame, Pointer.at(frame[Frame.CLOCKS], INT64) + number * CLOCK_WORDS)

        tick = host.program.shared("tick", [INT64, None], tick_if_asked)
        tick(frame, launches[0].number)
        for launch in launches:
            yield launch
            inlined = launch.number % LAUNCHES_IN_BLOCK == 0
            (tick_if_asked if inlined else tick)(frame, b.number(launch.number + 1))
        with b.when(frame[Frame.CLOCKS].ne(0)):
            first = Pointer.at(frame[Frame.CLOCKS], INT64) + launches[0].number * CLOCK_WORDS
            host.settle_clocks(frame, first, len(launches) + 1)
            with b.loop(0, len(launches)) as iteration:
                clock = first + iteration.index * CLOCK_WORDS
                clock[1], clock[2] = clock[1] + (clock[CLOCK_WORDS] - clock[0]), clock[2] + 1

    # Control flow

    def _bind(self, operation: ir.Operation) -> None:
        """Read data-dependent sizes from a tensor into the frame, and check their range."""
        op = self.graph.codec.decode_op(operation)
        (sizes,) = forwarded_operands(self.graph, operation)
        assert isinstance(op, ops.Bind)
        with b.when(self._is_ok()):
            words, count = self._word(op.symbols[0]), len(op.symbols)  # They lie in a row.
            self.host.read(self.frame, words, self.address(buffer_of(sizes)), 8 * count)
            with b.loop(0, count) as iteration:
                size = words[iteration.index]
                with b.when((size < 0) | (size > MAX_SIZE)):
                    self.frame[Frame.FAULT] = -self.host.status_for(op.message, operation)

    def _holds(self, user: ir.Operation) -> Value:
        """The condition of an `scf.if` or an `scf.condition`."""
        op = self.graph.codec.decode_op(user.operands[0].owner.operation)
        assert isinstance(op, ops.Holds)
        return b.number(op.nonzero).ne(0)

    def _assign(self, user: ir.Operation, receivers: Sequence[Tensor]) -> None:
        """Point `receivers` at the tensors that `user` passes on, and update their symbolic sizes.
        All are read before any is written, since a loop's carries may trade places."""
        words: list[tuple[Pointer, Value]] = []
        for tensor, receiver in zip(forwarded_operands(self.graph, user), receivers):
            words.append((self._address_var(receiver), self.address(buffer_of(tensor))))
            if isinstance(tensor.op, ops.Rebind):
                size_of = dict(zip(tensor.shape, tensor.operands[0].shape))
                new = defined_symbols(self.graph, tensor.operation)
                words += ((self._word(symbol), b.number(size_of[symbol])) for symbol in new)
        for word, value in words:
            word[0] = value

    def _branch(self, operation: ir.Operation) -> None:
        with self._unless_failed():
            holds = self._holds(operation)
            for block, taken in zip(blocks_of(operation), (holds, ~holds)):
                with b.when(taken):
                    self._block(block)
                    with self._unless_failed():
                        self._assign(terminator_of(block), self.graph.tensors([operation]))

    def _loop(self, operation: ir.Operation) -> None:
        graph, (test, body) = self.graph, blocks_of(operation)
        carries, iteration = graph.tensors([operation]), self._word(iteration_of(graph, operation))
        for block in test, body:
            arguments = (Tensor(graph, argument) for argument in block.arguments)
            self.address_vars.update(zip(arguments, map(self._address_var, carries)))
        with self._unless_failed():
            self._assign(operation, carries)
            iteration[0] = 0

        def continues() -> Value:
            again = b.Alloca(b.constant(False, BOOL))
            self._block(test)
            with self._unless_failed():
                again.value = self._holds(terminator_of(test))
                if (count := trip_count(graph, operation)) is not None:
                    again.value &= iteration[0] < count
            return again.value

        with b.loop_while(continues):
            self._block(body)
            with self._unless_failed():
                self._assign(terminator_of(body), carries)
                with b.when((iteration[0] & POLL_EVERY - 1).eq(0)):
                    poll(self.host.program, self.frame)
                iteration[0] += 1
                yielded = forwarded_operands(graph, terminator_of(body))
                for tensor, spare in zip(yielded, _spares(operation)):
                    if spare != NO_SLOT:
                        one, other = self._slot(self.slot_of[buffer_of(tensor)]), self._slot(spare)
                        one[0], one[1], other[0], other[1] = other[0], other[1], one[0], one[1]


def _spares(loop: ir.Operation) -> list[int]:
    """For each carry of a loop, the second slot that it alternates with, or `NO_SLOT`."""
    return list(loop.attributes["tj.spares"])


def _reserve(frame: Pointer, taken: Pointer, slot: Pointer, size: Value) -> None:
    """Make a slot hold `size` bytes. A slot that grows at least doubles, to bound the waste."""
    with b.when((size > slot[1]) | slot[0].eq(0)):
        slot[0], slot[1] = frame[Frame.ARENA] + taken[0], b.larger(size, 2 * slot[1])
        taken[0] += slot[1]


# Signals

#: Taking the GIL from a busy thread costs 5 ms, which a shorter call never pays.
POLL_NANOSECONDS = 100_000_000
_CLOCK_MONOTONIC_COARSE = 6


def nanoseconds(program: b.Program, clock: int) -> Value:
    time = b.stack_array(INT64, 2)
    program.libc("clock_gettime", b.constant(clock, INT32), time)
    return time[0] * 10**9 + time[1]


def is_interrupted(frame: Pointer) -> Value:
    return frame[Frame.FAULT].eq(INTERRUPTED)


def poll(program: b.Program, frame: Pointer) -> None:
    """Every `POLL_NANOSECONDS`, on the main thread, ask Python whether a signal stops the call."""
    program.shared("poll", [INT64], lambda frame: _poll(program, frame))(frame)


def _poll(program: b.Program, frame: Pointer) -> None:
    table = Pointer.at(frame[Frame.SIGNALS], INT64)
    with (
        b.when(table.address.ne(0) & ~is_interrupted(frame)),
        b.when(program.libc("pthread_self", returns=INT64).eq(table[Signals.MAIN_THREAD])),
    ):
        now = nanoseconds(program, _CLOCK_MONOTONIC_COARSE)
        with b.when(frame[Frame.NEXT_POLL].eq(0)):
            frame[Frame.NEXT_POLL] = now + POLL_NANOSECONDS
        with b.when(now > frame[Frame.NEXT_POLL]):
            frame[Frame.NEXT_POLL] = 0
            with b.when(_ask_python(table, frame)):
                frame[Frame.FAULT] = INTERRUPTED


def _ask_python(table: Pointer, frame: Pointer) -> Value:
    """Take the GIL, and return whether the call must stop. While the undo log holds rows, no Python
    handler may run, so only Ctrl-C is looked for."""

    def python(name: str, *arguments: b.Argument) -> Value:
        function = Pointer.at(table[Signals.API + PYTHON_API.index(name)], b.BYTE)
        return b.call_pointer(function, *arguments).astype(INT32)

    gil, stops = python("PyGILState_Ensure"), b.Alloca(b.constant(0, INT32))
    with b.when(frame[Frame.LOGGED].ne(0)):
        stops.value = python("PyOS_InterruptOccurred")
    with b.when(frame[Frame.LOGGED].eq(0)):
        stops.value = python("PyErr_CheckSignals")
        with b.when(stops.value.ne(0)):
            python("PyErr_Fetch", *(table + (Signals.EXCEPTION + n) for n in range(3)))
    python("PyGILState_Release", gil)
    return stops.value.ne(0)
