"""An executable whose artifact is linked into this process."""

import ctypes
import importlib
import itertools
import math
import os
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tenjit.errors import Error, InputError, UnsupportedError, input_error
from tenjit.runtime import inputs, signals
from tenjit.runtime.artifact import (
    CLOCK_WORDS,
    INTERRUPTED,
    PLAN_SYMBOL,
    RUN_SYMBOL,
    SHORT_OF_ROOM,
    Artifact,
    Frame,
)
from tenjit.runtime.executable import Executable
from tenjit.runtime.inputs import Array
from tenjit.runtime.loader import host_features, load_object
from tenjit.runtime.memory import address, allocate, take
from tenjit.runtime.outputs import OutputMemory
from tenjit.runtime.pages import WORTH_RELEASING, release_llvm
from tenjit.runtime.profile import KernelProfile, Profile
from tenjit.runtime.replay import Replay, new_replay, no_replay
from tenjit.runtime.threads import cpu_runtime, thread_count
from tenjit.runtime.usage import Usage

#: Through ctypes, a call releases the GIL.
ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
#: How many sets of input shapes a model remembers the plan for.
_PLANS = 256
_PROFILE_RUNS = 5
NO_STATE: Mapping[int, int] = {}
#: Takes the outputs of a call that has overwritten state. Python runs signal handlers in and after
#: calls, so it is a built-in function, and is the first that a `finally` calls.
Commit: TypeAlias = Callable[[list[Any]], object]
#: As a plain integer, which takes no call to read.
LOGGED = int(Frame.LOGGED)


@dataclass(frozen=True)
class Plan:
    """What follows from the shapes of the inputs. Until the call ends, late outputs are empty."""

    symbols: list[int]
    output_shapes: list[tuple[int, ...]]
    arena_bytes: int
    #: The operations and then the bytes of each launch.
    work: list[int]


def link(artifact: Artifact, threads: int | None = None) -> "LinkedExecutable":
    if artifact.device == "cpu":
        executable = CpuExecutable(artifact, threads)
        if artifact.weights.size >= WORTH_RELEASING:
            release_llvm()
        return executable
    from tenjit.runtime.cuda.executable import CudaExecutable

    return CudaExecutable(artifact)


def _unpickle(parts: dict[str, Any], threads: int | None) -> "LinkedExecutable":
    given = parts.pop("weights")
    weights = allocate(given.size)
    weights[:] = given
    return link(Artifact(**parts, weights=weights), threads)


class LinkedExecutable(Executable):
    """All that is the same on every device."""

    artifact: Artifact
    #: The address of the thread pool, on a CPU.
    _pool = 0

    def __init__(self, artifact: Artifact, entry: str, threads: int = 1) -> None:
        """`entry` is the function that the artifact has beside `plan`."""
        self.inputs, self.outputs = artifact.inputs, artifact.outputs
        self.kernels = artifact.kernels
        self.artifact, self._threads = artifact, threads
        self._plans: dict[tuple[tuple[int, ...], ...], Plan] = {}
        self._in_place = frozenset(artifact.in_place)
        self._wanted_threads: int | None = None
        #: The arena that calls have turned out to need, where their plan fell short.
        self._room = 0
        self._usage = Usage()
        # A model for another CPU can still show its IR.
        self._missing = sorted(artifact.features - host_features())
        if not self._missing:
            self._library = load_object(artifact.code, [PLAN_SYMBOL, entry])
            self._native_plan = ENTRY(self._library[PLAN_SYMBOL])
            self._entry = ENTRY(self._library[entry])

    def __reduce__(self) -> tuple[Any, ...]:
        parts = {field.name: getattr(self.artifact, field.name) for field in fields(Artifact)}
        return _unpickle, (parts | {"stages": {}}, self._wanted_threads)

    def ir(self, stage: str) -> str:
        stages = self.artifact.stages
        if not stages:
            raise UnsupportedError("an unpickled model has no IR: compile its source for that")
        if stage not in stages:
            raise Error(f"this model has no stage {stage!r}: there are {', '.join(stages)}")
        return stages[stage]()

    def profile(self, given: Sequence[Any]) -> Profile:
        clocks = np.zeros((_PROFILE_RUNS, len(self.kernels) + 1, CLOCK_WORDS), np.int64)
        for run in clocks:
            work = self._run(given, address(run))[1].work
        seconds = np.median(clocks[:, :-1, 1], axis=0) / 1e9
        totals = np.reshape(work, (-1, 2)) * clocks[-1, :-1, 2:]
        entries = zip(self.kernels, seconds.tolist(), *totals.T.tolist())
        return Profile(KernelProfile(kernel.name, kernel.ops, *rest) for kernel, *rest in entries)

    def export(self, path: str | os.PathLike[str]) -> None:
        # By name, since the runtime stands without the compiler.
        importlib.import_module("tenjit.compiler.export").export(self.artifact, path)

    def execute(self, given: Sequence[Any]) -> list[Array]:
        return self._run(given)[0]

    def advance(self, given: Sequence[Any], state: Mapping[int, int], done: list[Any]) -> list[Any]:
        return self._run(given, 0, state, done.append)[0]

    @abstractmethod
    def _run(
        self,
        given: Sequence[Any],
        clocks: int = 0,
        state: Mapping[int, int] = NO_STATE,
        commit: Commit = id,
    ) -> tuple[list[Any], Plan]:
        """The outputs, and the plan that was followed."""

    def plan(self, shapes: tuple[tuple[int, ...], ...]) -> Plan:
        if (plan := self._plans.get(shapes)) is None:
            if len(self._plans) >= _PLANS:
                self._plans.clear()
            plan = self._plans[shapes] = self._new_plan(shapes)
        return plan

    def _new_plan(self, shapes: Sequence[tuple[int, ...]]) -> Plan:
        if self._missing:
            missing = ", ".join(self._missing)
            raise UnsupportedError(
                f"this CPU cannot run the model's target: it lacks {missing}. Compile the model"
                " here, or with a `target` that this CPU has"
            )
        sizes = inputs.bind_sizes(self.inputs, shapes)
        symbols = [sizes[name] for name in self.artifact.symbols]
        plan = self._plan_for(symbols + [0] * len(self.artifact.late_symbols))
        for number in self.artifact.late_outputs:
            plan.output_shapes[number] = (0,)
        return plan

    def _plan_for(self, symbols: list[int]) -> Plan:
        ranks = [len(info.shape) for info in self.outputs]
        start = Frame.SYMBOLS + len(symbols)
        frame = (ctypes.c_int64 * (start + sum(ranks) + 2 * len(self.kernels)))()
        frame[Frame.THREADS], frame[Frame.SYMBOLS : start] = self._threads, list(symbols)
        if status := self._native_plan(frame):
            raise self._unmet(status, symbols)
        answers = iter(frame[start:])
        output_shapes = [tuple(itertools.islice(answers, rank)) for rank in ranks]
        return Plan(symbols, output_shapes, frame[Frame.ROOM], list(answers))

    def _unmet(self, status: int, symbols: Sequence[int]) -> InputError:
        artifact = self.artifact
        message, sizes = artifact.requirements[status - 1], iter(symbols)
        values = [f"{name} = {size}" for name, size in zip(artifact.symbols, sizes)]
        values += [f"{n} = {size}" for n, size in zip(artifact.late_symbols, sizes) if n in message]
        return InputError(f"{message}, with {', '.join(values)}" if values else message)

    def _header(self, arena: int, room: int, clocks: int) -> list[int]:
        """A frame up to its symbols."""
        head = self._pool, self._threads, address(self.artifact.weights)
        return [*head, arena, room, clocks, 0, 0, 0, signals.TABLE, 0, 0]

    def _symbols_in(self, frame: Any) -> list[int]:
        count = len(self.artifact.symbols) + len(self.artifact.late_symbols)
        return frame[Frame.SYMBOLS : Frame.SYMBOLS + count]

    def _must_retry(self, frame: Any) -> bool:
        """Whether `run` has to start again, for which `frame` is then ready. A failure raises."""
        status, frame[Frame.FAULT] = frame[Frame.FAULT], 0
        if status == SHORT_OF_ROOM:
            frame[Frame.ROOM] *= 2
        elif status == INTERRUPTED:
            signals.handle_interrupt()
        elif status < 0:
            raise self._unmet(-status, self._symbols_in(frame))
        elif status:
            raise input_error(
                IndexError,
                f"{self.artifact.index_checks[status - 1]}: index {frame[Frame.FAULT_INDEX]} is"
                f" out of range for an axis of size {frame[Frame.FAULT_EXTENT]}",
            )
        return bool(status)

    def _late_outputs(self, frame: Any, plan: Plan) -> Iterator[tuple[int, tuple[int, ...], int]]:
        """The number, shape and address of each. `plan` is that for the symbols in `frame`."""
        first = Frame.SYMBOLS + len(plan.symbols) + len(self.inputs)
        return ((n, plan.output_shapes[n], frame[first + n]) for n in self.artifact.late_outputs)


class CpuExecutable(LinkedExecutable):
    """One for the CPU."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        super().__init__(artifact, RUN_SYMBOL, thread_count(threads))
        self._wanted_threads = threads
        self._memories = list(map(OutputMemory, self.outputs))
        #: Arenas that no call is using, with their addresses.
        self._arenas: list[tuple[Array, int]] = []
        #: By the state and the shapes. One is made when they come a second time.
        self._replays: dict[Hashable, Replay] = {}
        #: The latest for a call, and that for a session's step.
        self._call: Replay = no_replay
        self._step: tuple[Mapping[int, int], Replay] = NO_STATE, no_replay
        if not self._missing:
            self._pool, self._replay_code = cpu_runtime(artifact.runtime_code)

    def execute(self, given: Sequence[Any]) -> list[Array]:
        result = self._call(given)
        return result if type(result) is list else self._otherwise(given, NO_STATE, [result])

    def advance(self, given: Sequence[Any], state: Mapping[int, int], done: list[Any]) -> list[Any]:
        latest, replay = self._step
        # Through `map`, so that no signal handler runs before the result is stored.
        done += map(replay if latest is state else no_replay, (given,))
        return done[-1] if type(done[-1]) is list else self._otherwise(given, state, done)

    def _otherwise(
        self, given: Sequence[Any], state: Mapping[int, int], done: list[Any]
    ) -> list[Any]:
        """The outputs of a call that the latest replay has answered with the last of `done`."""
        if done[-1] is None and not self.artifact.late_outputs:
            given = inputs.as_arrays(self.inputs, given)
            replay = self._replay_for(given, state)
            if state:
                self._step = state, replay
            else:
                self._call = replay
            done += map(replay, (given,))
        if type(result := done[-1]) is list:
            return result
        if result is not None:
            self._must_retry(memoryview(result).cast("q"))
        return self._run(given, 0, state, done.append)[0]

    def _replay_for(self, arrays: Sequence[Array], state: Mapping[int, int]) -> Replay:
        shapes = tuple([array.shape for array in arrays])
        key = (shapes, *state.items())
        if (replay := self._replays.get(key)) is None:
            if len(self._replays) >= _PLANS:
                self._replays.clear()
            self._replays[key] = replay = no_replay
        elif replay is no_replay:
            plan = self.plan(shapes)
            self._replays[key] = replay = new_replay(
                self._replay_code,
                self._library[RUN_SYMBOL],
                self._header(0, plan.arena_bytes, 0) + plan.symbols,
                arrays,
                self._makers(plan, state),
                self._new_bytes(plan, state),
                self._arenas,
                self._usage,
            )
        return replay

    def _run(
        self,
        given: Sequence[Any],
        clocks: int = 0,
        state: Mapping[int, int] = NO_STATE,
        commit: Commit = id,
    ) -> tuple[list[Array], Plan]:
        arrays = inputs.as_arrays(self.inputs, given)
        plan = self.plan(tuple([array.shape for array in arrays]))
        if state:
            outputs = [arrays[x] if isinstance(x, int) else x() for x in self._makers(plan, state)]
        else:
            outputs = self._new_outputs(plan)

        def late_output(number: int, shape: tuple[int, ...]) -> tuple[int, int]:
            outputs[number] = array = self._memories[number].new(shape)
            return address(array), array.nbytes

        addresses, made = map(address, arrays + outputs), self._new_bytes(plan, state)
        return outputs, self.launch(
            plan, addresses, late_output, clocks, made, partial(commit, outputs)
        )

    def launch(
        self,
        plan: Plan,
        addresses: Iterable[int],
        late_output: Callable[[int, tuple[int, ...]], tuple[int, int]],
        clocks: int = 0,
        output_bytes: int = 0,
        commit: Callable[[], object] = object,
    ) -> Plan:
        """Run on row-major inputs and outputs, which the caller has checked and made. For an output
        whose shape shows in mid-run, `late_output` makes memory, and gives its address and size.
        `output_bytes` have come from the memory that this keeps between calls."""
        room = max(plan.arena_bytes, self._room)
        arena = self._take_arena(room)
        words = [*self._header(arena[1], room, clocks), *plan.symbols, *addresses]
        frame = (ctypes.c_int64 * len(words))(*words)
        try:
            while self._entry(frame) and self._must_retry(frame):
                arena = self._take_arena(frame[Frame.ROOM])
                frame[Frame.ARENA] = arena[1]
                self._room = frame[Frame.ROOM]
            if self.artifact.late_symbols:
                plan = self._plan_for(self._symbols_in(frame))
                for number, shape, source in self._late_outputs(frame, plan):
                    destination, size = late_output(number, shape)
                    ctypes.memmove(destination, source, size)
        finally:
            if frame[LOGGED]:
                commit()
            self._arenas.append(arena)
            held, needed = arena[0].size + output_bytes, frame[Frame.ROOM] + output_bytes
            if self._usage.has_shrunk(held, needed):
                self._free_memory()
        return plan

    def _free_memory(self) -> None:
        self._room = 0
        self._arenas.clear()
        for memory in self._memories:
            memory.free()

    def _new_bytes(self, plan: Plan, state: Mapping[int, int]) -> int:
        return sum(
            math.prod(shape) * info.dtype.itemsize
            for n, (info, shape) in enumerate(zip(self.outputs, plan.output_shapes))
            if (n, state.get(n)) not in self._in_place
        )

    def _new_outputs(self, plan: Plan) -> list[Array]:
        return list(map(OutputMemory.new, self._memories, plan.output_shapes))

    def _makers(self, plan: Plan, state: Mapping[int, int]) -> list[Callable[[], Array] | int]:
        """For each output: what makes it, or the input that it overwrites."""
        return [
            state[n] if (n, state.get(n)) in self._in_place else memory.maker(shape)
            for n, (memory, shape) in enumerate(zip(self._memories, plan.output_shapes))
        ]

    def _take_arena(self, size: int) -> tuple[Array, int]:
        if (arena := take(self._arenas)) and arena[0].size >= size:
            return arena
        block = allocate(size)
        return block, address(block)
