"""The host program's `run` function: it checks sizes, launches kernels and runs control flow.

Branches and loops become those of the generated code, with their counters and conditions in
registers. After anything that can fail comes a *guard*, a branch that holds the rest of the block,
and a loop's condition includes that nothing has failed. LLVM turns these into jumps to the exit.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import groupby
from typing import Any

from mlir import ir

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.host import Host, KernelCall, any_failure, first_status
from tenjit.codegen.host.buffers import Buffers
from tenjit.codegen.host.parallel import Iterations, ParallelLoop
from tenjit.codegen.host.signals import poll
from tenjit.codegen.loops import Span
from tenjit.dialect import dims, ops
from tenjit.dialect.dims import MAX_SIZE, BoundedSymbol, Dim, Symbol, Variable
from tenjit.dialect.groups import buffer_of, forwarded_operands
from tenjit.dialect.module import (
    Segment,
    all_segments,
    blocks_of,
    condition_of,
    defined_symbols,
    iteration_of,
    segments,
    terminator_of,
    trip_count,
)
from tenjit.dialect.slots import loop_depth
from tenjit.dialect.types import BOOL, INT64
from tenjit.runtime.artifact import CLOCK_WORDS, Frame

#: LLVM's time grows with the square of a block's length, so an inlined branch ends each early.
LAUNCHES_IN_BLOCK = 64
#: Guards nest up to so deep in one block. Then they are closed, and symbols reloaded.
NESTED_GUARDS = 16
#: The loops poll for signals once in so many iterations, of which one with a launch counts as many.
POLL_EVERY, LAUNCH_ITERATIONS = 4096, 256


class RunBuilder:
    """Emits the body of `run` into the function that is being built."""

    def __init__(
        self,
        host: Host[Any],
        frame: Pointer,
        buffers: Buffers | None = None,
        shared_frame: Pointer | None = None,
    ) -> None:
        """A thread of a parallel loop has a frame and buffers of its own, beside the call's."""
        self.host, self.graph, self.frame = host, host.graph, frame
        self.buffers, self.shared_frame = buffers or Buffers(host, frame), shared_frame
        #: The variable of each symbol in scope that a loop sets.
        self._locals: dict[Symbol, Pointer] = {}
        #: Whether the frame's fault is 0, and how many iterations are left before the next poll.
        self.ok, self.fuel = b.Alloca(b.constant(True, BOOL)), b.Alloca(b.number(0))
        #: How many places that can fail have been emitted, and how many of those a guard follows.
        self._risks = self._guarded = 0

    def run(self) -> None:
        for symbol, counted in self.host.seeds.items():
            with b.when(self._word(symbol)[0].eq(0)):  # A restarted call keeps its seed.
                if counted:
                    self._word(symbol)[0] = self.host.program.counter().atomic("add", 1) + 1
                else:
                    self.host.program.libc("getrandom", self._word(symbol), 8, 0, returns=INT64)
        self._load_symbols(self.host.symbols)
        self._block(self.graph.body)
        self.buffers.finish()

    def undo(self) -> None:
        """Restore the rows that a failed run has overwritten. The frame's fault must be 0."""
        self._load_symbols(self.host.symbols)
        for count, number in enumerate(self.host.logs):
            with b.when(self.frame[Frame.LOGGED] > count), self._if_in_place(number):
                self._launch_on_log(self.host.logs[number].restore)
        self.frame[Frame.LOGGED] = 0

    # Symbols. Launched kernels and errors find them in the frame. Those that a loop sets are local
    # variables, and are *published* there only when that is needed.

    def _word(self, symbol: Dim) -> Pointer:
        assert isinstance(symbol, Symbol)
        return self.frame + (Frame.SYMBOLS + self.host.symbols[symbol])

    def _load_symbols(self, symbols: Iterable[Any]) -> None:
        b.bind_lazily(symbols, lambda symbol: (self._locals.get(symbol) or self._word(symbol))[0])

    def _set(self, symbol: Any, value: Value, in_loop: bool) -> None:
        if in_loop:
            self._locals[symbol] = b.stack_array(INT64, 1)
        (self._locals.get(symbol) or self._word(symbol))[0] = value
        b.bind(symbol, value)

    def _publish(self, needed: Container[Variable] | None = None) -> None:
        for symbol, variable in self._locals.items():
            if needed is None or symbol in needed:
                self._word(symbol)[0] = variable[0]

    # Failures

    def _fail(self, status: Dim | Value, index: Dim | Value = 0, extent: Dim = 0) -> None:
        """Record a fault, unless another came first."""
        self.host.program.call("fail", _record_fault, self.frame, status, index, extent)
        self.ok.value = b.constant(False, BOOL)
        self._risks += 1

    def _see_fault(self) -> None:
        """Follow a call that may have recorded a fault."""
        self.ok.value = self.frame[Frame.FAULT].eq(0)
        self._risks += 1

    def _block(self, block: ir.Block, finish: Callable[[], None] | None = None) -> None:
        """Emit `block`, and then `finish` unless it has failed. It must start with no failure."""
        emitters = {"tj.bind": self._bind, "scf.if": self._branch, "scf.while": self._timed_loop}
        defined: list[Symbol] = []
        self._guarded, opened, outer = self._risks, 0, dict(self._locals)
        with ExitStack() as guards:

            def guard() -> None:
                nonlocal opened
                if self._guarded == self._risks:
                    return
                if is_too_deep := (opened := opened + 1) % NESTED_GUARDS == 0:
                    guards.close()
                guards.enter_context(b.when(self.ok.value))
                self.ok.value, self._guarded = b.constant(True, BOOL), self._risks
                if is_too_deep:
                    self._load_symbols(defined)

            for segment in segments(block):
                self._segment(segment, guard)
                if emit := emitters.get(segment.end.name):
                    guard()
                    before = self._guarded
                    defined += emit(segment.end)
                    self._guarded = before
            if finish:
                guard()
                finish()
        self._locals = outer

    # Kernels

    def _segment(self, segment: Segment, guard: Callable[[], None]) -> None:
        host, launches = self.host, self.host.segments[segment.end]
        if segment.operations and segment.end != next(iter(host.segments)):  # `plan` checks that.
            guard()
            if failures := host.check_segment(segment):
                with b.when(any_failure(failures)):
                    self._publish()
                    self._fail(-first_status(failures))
        if not launches:
            return
        guard()
        self.buffers.reserve(launches, self._see_fault)
        guard()
        for inline, alike in groupby(launches, key=lambda launch: launch.inline):
            if inline == 0:
                self._launch(list(alike))
                continue
            for launch in alike:
                for is_inline in b.specialize(inline):
                    self._inline(launch) if is_inline else self._launch([launch])

    def _inline(self, launch: KernelCall[Any]) -> None:
        def report(check: int, index: Value, extent: Dim) -> None:
            self._fail((launch.first_check or 0) + check + 1, index, extent)

        b.mark_scalar()
        if self.host.is_watched:
            self._publish(launch.group.variables)
        self.host.inline(self.frame, launch, self.buffers, report)

    def _launch(self, launches: Sequence[KernelCall[Any]]) -> None:
        if self._locals:
            self._publish({symbol for launch in launches for symbol in launch.group.variables})
        to_emit = self._spilled(self._logged(self._timed(launches)))
        self.host.launch(self.frame, launches, to_emit, self.buffers.address, self.buffers.scratch)
        self._see_fault()

    def _spilled(self, launches: Iterable[KernelCall[Any]]) -> Iterator[KernelCall[Any]]:
        """Yield each launch, while the variables that it reads and writes are in memory."""
        for launch in launches:
            self.buffers.spill(launch.group.inputs)
            yield launch
            self.buffers.spill(launch.group.results, reload=True)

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
        return b.when(
            launch.in_place(self.buffers.address) & b.number(launch.group.results[0].size).ne(0)
        )

    def _launch_on_log(self, launch: KernelCall[Any]) -> None:
        log = self.frame[Frame.ARENA] + self.host.logs[launch.number].start
        self.host.launch(self.frame, [launch], [launch], self.buffers.address, log)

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

    # Control flow. Each of these returns the symbols that it has given values.

    def _bind(self, operation: ir.Operation) -> list[Symbol]:
        """Read data-dependent sizes from a tensor, and check their range."""
        op, symbols = self.graph.codec.decode_op(operation), defined_symbols(self.graph, operation)
        (sizes,) = map(buffer_of, forwarded_operands(self.graph, operation))
        assert isinstance(op, ops.Bind)
        words = self._word(symbols[0])  # They lie in a row.
        if variable := self.buffers.variable(sizes):
            for number, symbol in enumerate(symbols):
                self._set(symbol, variable[number], in_loop=loop_depth(operation) > 0)
        else:
            self.host.read(self.frame, words, self.buffers.address(sizes), 8 * len(symbols))
            self._load_symbols(symbols)
        if not isinstance(symbols[0], BoundedSymbol):
            for word in range(len(symbols)) if variable else Span.whole(len(symbols)).each():
                size = (variable or words)[word]
                with b.when((size < 0) | (size > MAX_SIZE)):
                    self._fail(-self.host.status_for(op.message, operation))
        return symbols

    def _rebound(self, user: ir.Operation) -> dict[Symbol, Dim]:
        """The new symbols of the tensors that `user` passes on, each with the size that it gets."""
        found: dict[Symbol, Dim] = {}
        for tensor in forwarded_operands(self.graph, user):
            if isinstance(tensor.op, ops.Rebind):
                size_of = dict(zip(tensor.shape, tensor.operands[0].shape))
                found |= {
                    new: size_of[new] for new in defined_symbols(self.graph, tensor.operation)
                }
        return found

    def _pass_on(self, user: ir.Operation) -> None:
        # All sizes are read before any is written, since a loop's carries may trade places.
        values = {symbol: b.number(size) for symbol, size in self._rebound(user).items()}
        for symbol, value in values.items():
            self._word(symbol)[0] = value
        if user.name == "scf.yield":
            self.buffers.hand_over(user)

    def _branch(self, operation: ir.Operation) -> list[Symbol]:
        holds, sides = b.number(condition_of(self.graph, operation)).ne(0), blocks_of(operation)
        for side, _ in zip(sides, b.either(holds), strict=True):
            self._block(side, partial(self._pass_on, terminator_of(side)))
        changed = list(self._rebound(terminator_of(sides[0])))
        self._load_symbols(changed)
        return changed

    def _loop(self, operation: ir.Operation) -> list[Symbol]:
        host = self.host
        may_spread = host.shares_memory and not host.is_watched and not self.shared_frame
        if may_spread and "tj.parallel" in operation.attributes:
            loop = ParallelLoop(host, operation)
            if loop.is_worthwhile() and loop.is_race_free(self.buffers):
                self._publish()
                loop.launch(self.frame, self.buffers, partial(_for_thread, host, operation))
                self._see_fault()
                return []
        self._pass_on(operation)
        count = trip_count(self.graph, operation)
        return self.iterations(operation, b.number(0), None if count is None else b.number(count))

    def iterations(self, operation: ir.Operation, first: Value, end: Value | None) -> list[Symbol]:
        """Emit a loop's iterations from `first` up to `end`, as long as its condition holds."""
        graph, (test, body), outer = self.graph, blocks_of(operation), dict(self._locals)
        counter, count = iteration_of(graph, operation), trip_count(graph, operation)
        changed = [*self._rebound(operation), *self._rebound(terminator_of(body))]
        inside = list(all_segments(body))
        launches = any(x.inline != 1 for s in inside for x in self.host.segments[s.end])
        is_innermost = not launches and all(segment.end.name != "scf.while" for segment in inside)

        def enter(iteration: Value) -> None:
            self._set(counter, iteration, in_loop=True)
            self._load_symbols(changed)

        def continues(iteration: Value, stop: Value | None) -> Value:
            may = self.ok.value if stop is None else self.ok.value & (iteration < stop)
            if len(test.operations) == 2 and condition_of(graph, operation) == 1:
                return may
            again = b.Alloca(b.constant(False, BOOL))

            def decide() -> None:
                again.value = b.number(condition_of(graph, operation)).ne(0)

            with b.when(may):
                enter(iteration)
                self._block(test, decide)
            return again.value

        def finish() -> None:
            self._pass_on(terminator_of(body))
            if not is_innermost:
                self._spend(LAUNCH_ITERATIONS if launches else 1)

        def run(start: Value, stop: Value | None) -> Value:
            with b.loop_while(partial(continues, stop=stop), [start]) as state:
                (iteration,) = state.carry
                self.ok.value = b.constant(True, BOOL)
                enter(iteration)
                self._block(body, finish)
                state.carry = [iteration + 1]
            return state.carry[0]

        with self.buffers.in_loop(operation):
            if not is_innermost:
                run(first, end)
            elif count is not None and dims.is_nonnegative(POLL_EVERY - count):
                self.fuel.value -= run(first, end) - first
            else:
                self._in_strips(run, first, end)
        self._locals = outer
        self._load_symbols(changed)
        return changed

    def _in_strips(
        self, run: Callable[[Value, Value], Value], first: Value, end: Value | None
    ) -> None:
        """Run an innermost loop a strip at a time, so that it has no poll in it."""
        with b.loop_while(lambda _, more: more, [first, b.constant(True, BOOL)]) as state:
            start = state.carry[0]
            full = start + POLL_EVERY
            reached = run(start, full if end is None else b.smaller(full, end))
            with b.when(self.ok.value):
                self._spend(reached - start)
            state.carry = [reached, reached.eq(full) & self.ok.value]

    def _spend(self, iterations: Value | int) -> None:
        """Count iterations, and poll for signals if there have been enough."""
        self.fuel.value -= iterations
        with b.when(self.fuel.value < 0):
            self.fuel.value = b.number(POLL_EVERY)
            poll(self.host.program, self.shared_frame or self.frame)
            if self.shared_frame:  # Another thread's fault stops this one too.
                self.frame[Frame.FAULT] = (self.shared_frame + Frame.FAULT).atomic_load()
            self._see_fault()

    def _timed_loop(self, operation: ir.Operation) -> list[Symbol]:
        """A loop. If the caller is profiling, the time of all its inline kernels, which is too
        short to measure one by one, goes to the first that is nested deepest."""
        inside = (s for block in blocks_of(operation) for s in all_segments(block))
        launches = [x for segment in inside for x in self.host.segments[segment.end]]
        inline = [launch for launch in launches if launch.inline != 0]
        if not inline or loop_depth(operation):
            return self._loop(operation)
        deepest = max(inline, key=lambda launch: loop_depth(launch.group.operation))
        clocks, times = Pointer.at(self.frame[Frame.CLOCKS], INT64), b.stack_array(INT64, 2)
        with b.when(clocks.address.ne(0)):
            self.host.tick(self.frame, times)
        changed = self._loop(operation)
        with b.when(clocks.address.ne(0)):
            self.host.tick(self.frame, times + 1)
            for number in Span(launches[0].number, end := launches[-1].number + 1, end).each():
                times[0] += clocks[number * CLOCK_WORDS + 1]
            clocks[deepest.number * CLOCK_WORDS + 1] += times[1] - times[0]
        return changed


def _for_thread(
    host: Host[Any], loop: ir.Operation, frame: Pointer, buffers: Buffers, shared_frame: Pointer
) -> Iterations:
    builder = RunBuilder(host, frame, buffers, shared_frame)
    builder._load_symbols(host.symbols)
    return partial(builder.iterations, loop)


def _record_fault(frame: Pointer, status: Value, index: Value, extent: Value) -> None:
    b.mark_cold()
    with b.when(frame[Frame.FAULT].eq(0)):
        frame[Frame.FAULT], frame[Frame.FAULT_INDEX] = status, index
        frame[Frame.FAULT_EXTENT] = extent
