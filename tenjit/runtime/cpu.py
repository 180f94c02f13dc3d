"""Repeats a call on other arrays of the same types and shapes, without running any Python.

`replay(recipe, inputs)` is generated code that Python calls as a built-in function. It checks the
inputs, makes the outputs, fills a frame and runs it. It returns the list of outputs; the frame, as
a `bytearray`, if the run failed; or None if it has done nothing, and Python has to make the call.

Calls a CPU artifact.
"""

import ctypes
import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tenjit.runtime import inputs
from tenjit.runtime.artifact import (
    PARALLEL_SYMBOL,
    POOL_BYTES,
    RUN_SYMBOL,
    Artifact,
    Frame,
)
from tenjit.runtime.inputs import Array
from tenjit.runtime.linked import (
    _PLANS,
    LOGGED,
    NO_STATE,
    WORTH_RELEASING,
    Commit,
    LinkedExecutable,
    Plan,
    load_object,
    release_llvm,
)
from tenjit.runtime.memory import OutputMemory, Usage, address, allocate, keep_forever, take
from tenjit.runtime.threads import new_lock, thread_count

Replay: TypeAlias = Callable[[Sequence[Any]], list[Any] | bytearray | None]

REPLAY_SYMBOL = "tenjit_replay"
#: What it needs of the interpreter. It gets their addresses, as exported libraries hold it too.
REPLAY_API = (
    *("Py_IncRef", "Py_DecRef", "PyErr_Occurred", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PySequence_Tuple", "PyTuple_Size", "PyTuple_GetItem", "PyList_New", "PyList_SetItem"),
    *("PyByteArray_FromStringAndSize", "PyByteArray_AsString", "PyList_Size"),
    *("PyList_Append", "PyObject_CallObject", "PyObject_RichCompareBool"),
)
_METH_O = 8


class Recipe(IntEnum):
    """The first words of a recipe. Then come the dtype, rank and sizes of each input; for each
    output the function that makes it, or `~n` if it overwrites input n; and the frame."""

    API = 0
    RUN = 1
    # Python's objects.
    NONE = 2
    NDARRAY = 3
    ARENAS = 4
    TAKE_ARENA = 5
    # Counts, and places in the recipe.
    INPUT_COUNT = 6
    OUTPUT_COUNT = 7
    FRAME_WORDS = 8
    OUTPUTS_AT = 9
    FRAME_AT = 10
    # The words of the model's `Usage`, and the bytes of the outputs that a call makes.
    USAGE = 11
    OUTPUT_BYTES = 12
    INPUTS = 13


class _Words(np.ndarray[Any, Any]):
    #: All that the words point to.
    referents: Any


def no_replay(given: Sequence[Any]) -> None:
    return None


def new_replay(
    function: int,
    run: int,
    header: Sequence[int],
    inputs: Sequence[np.ndarray[Any, Any]],
    outputs: Sequence[Callable[[], Any] | int],
    output_bytes: int,
    arenas: list[Any],
    usage: Usage,
) -> Replay:
    """`function` is the address of `replay`. `header` is the frame up to its addresses. An output
    is a function that makes it, or the number of an input."""
    dtypes = [array.dtype for array in inputs]
    objects = [None, np.ndarray, arenas, arenas.pop]
    checks = [word for t, x in zip(dtypes, inputs) for word in (id(t), x.ndim, *x.shape)]
    makers = [~output if isinstance(output, int) else id(output) for output in outputs]
    frame = [*header, *[0] * (len(inputs) + len(outputs))]
    start = Recipe.INPUTS + len(checks)
    counts = len(inputs), len(outputs), len(frame), start, start + len(makers)
    words = [ctypes.addressof(_api()), run, *map(id, objects), *counts]
    words += ctypes.addressof(usage.words), output_bytes, *checks, *makers, *frame
    recipe = np.array(words, np.int64).view(_Words)
    recipe.referents = objects, dtypes, tuple(outputs), usage
    return _new_builtin(_definition(function), recipe, None)


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _definition(function: int) -> int:
    keep_forever(definition := _PyMethodDef(b"replay", function, _METH_O, None))
    return ctypes.addressof(definition)


@cache
def _api() -> "ctypes.Array[ctypes.c_void_p]":
    addresses = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in REPLAY_API]
    keep_forever(table := (ctypes.c_void_p * len(addresses))(*addresses))
    return table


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
        if artifact.weights.size >= WORTH_RELEASING:
            release_llvm()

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
        if done[-1] is None and not self.artifact.data_dependent_outputs:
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
                arena = self._take_arena(frame[Frame.ARENA_BYTES])
                frame[Frame.ARENA] = arena[1]
                self._room = frame[Frame.ARENA_BYTES]
            if self.artifact.data_dependent_symbols:
                plan = self._plan_for(self._symbols_in(frame))
                for number, shape, source in self._late_outputs(frame, plan):
                    destination, size = late_output(number, shape)
                    ctypes.memmove(destination, source, size)
        finally:
            if frame[LOGGED]:
                commit()
            self._arenas.append(arena)
            held, needed = arena[0].size + output_bytes, frame[Frame.ARENA_BYTES] + output_bytes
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


class CpuRuntime(NamedTuple):
    """The addresses of the pool's state and of `replay`."""

    pool: int
    replay: int


_lock = new_lock()
_runtime: CpuRuntime | None = None


def cpu_runtime(code: bytes) -> CpuRuntime:
    """A process has one. Workers sleep inside its code and memory, so neither is ever freed."""
    global _runtime
    with _lock:
        if _runtime is None:
            library = load_object(code, [PARALLEL_SYMBOL, REPLAY_SYMBOL])
            state = allocate(POOL_BYTES).view(np.int64)
            keep_forever((library, state))
            state[0], state[1:] = library[PARALLEL_SYMBOL], 0
            os.register_at_fork(after_in_child=lambda: state[1:].fill(0))
            _runtime = CpuRuntime(address(state), library[REPLAY_SYMBOL])
        return _runtime
