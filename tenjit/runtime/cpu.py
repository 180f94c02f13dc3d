"""The executable for a CPU, and its fast path for repeated calls.

`CpuExecutable._run` makes any call, in Python. A call with the types and shapes of an earlier one
goes to `replay(recipe, inputs)` instead: generated code that Python calls as a built-in function.
It checks the inputs, makes the outputs, fills a frame and runs it, all without bytecode.
docs/runtime.md has what that gains.
"""

import ctypes
import math
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import IntEnum
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tenjit.runtime.artifact import (
    PARALLEL_SYMBOL,
    POOL_BYTES,
    POOL_OPENMP,
    RUN_SYMBOL,
    Artifact,
    Frame,
)
from tenjit.runtime.inputs import Array, as_arrays
from tenjit.runtime.linked import (
    CACHED_SHAPES,
    LOGGED,
    NO_STATE,
    Commit,
    LinkedExecutable,
    Plan,
    RunResult,
    Shape,
    State,
    load_object,
    release_llvm,
)
from tenjit.runtime.memory import (
    OutputMemory,
    Workspace,
    address,
    allocate,
    free_blocks,
    keep_forever,
    take,
)
from tenjit.runtime.threads import new_lock, thread_count

#: Takes the inputs. It returns the list of outputs; the frame, as a `bytearray`, if the run failed;
#: or None if it has done nothing, and Python has to make the call.
Replay: TypeAlias = Callable[[Sequence[Any]], list[Any] | bytearray | None]

#: In bytes of weights. `release_llvm` takes milliseconds, which a small model cannot spare.
_RELEASE_LLVM_FROM = 32 << 20


class CpuExecutable(LinkedExecutable):
    """Runs an artifact on the process's thread pool, and keeps its arenas between calls."""

    def __init__(self, artifact: Artifact, threads: int | None = None) -> None:
        super().__init__(artifact, RUN_SYMBOL, thread_count(threads))
        self._wanted_threads = threads
        self._memories = list(map(OutputMemory, self.outputs))
        self.use_workspace(Workspace())
        #: For a tuple of input shapes, the replay for each `state` that has come with them.
        self._replays = lru_cache(CACHED_SHAPES)(lambda shapes: dict[Hashable, Replay]())
        #: The replays to try first: that of the latest call, and that of a session's latest step.
        self._call_replay: Replay = _no_replay
        self._step_replay: tuple[State, Replay] = NO_STATE, _no_replay
        if self._library:
            self._pool, self._replay_code = cpu_runtime(artifact.runtime_code)
        if artifact.weights.size >= _RELEASE_LLVM_FROM:
            release_llvm()

    def use_workspace(self, workspace: Workspace) -> None:
        self._workspace = workspace
        workspace.add(self._memories)

    def use_openmp(self, parallel: int) -> None:
        """Before the first call: run on the threads of the runtime with this `GOMP_parallel`."""
        if self._library:
            self._pool = _openmp_pool(ctypes.c_int64.from_address(self._pool).value, parallel)

    def execute(self, given: Sequence[Any]) -> list[Array]:
        result = self._call_replay(given)
        return result if type(result) is list else self._slow_path(given, NO_STATE, [result])

    def advance(self, given: Sequence[Any], state: State, done: list[Any]) -> list[Any]:
        latest, replay = self._step_replay
        # Through `map`, so that no signal handler runs before the result is stored.
        done += map(replay if latest is state else _no_replay, (given,))
        return done[-1] if type(done[-1]) is list else self._slow_path(given, state, done)

    def _slow_path(self, given: Sequence[Any], state: State, done: list[Any]) -> list[Any]:
        """Finish a call for which the latest replay has returned `done[-1]`, and no outputs."""
        if done[-1] is None and not self.artifact.data_dependent_outputs:
            given = as_arrays(self.inputs, given)
            replay = self._replay_for(given, state)
            if state:
                self._step_replay = state, replay
            else:
                self._call_replay = replay
            done += map(replay, (given,))
        if type(result := done[-1]) is list:
            return result
        if result is not None:
            self._must_retry(memoryview(result).cast("q"))
        return self._run(given, 0, state, done.append)[0]

    def _run(self, given: Sequence[Any], clocks: int, state: State, commit: Commit) -> RunResult:
        arrays = as_arrays(self.inputs, given)
        plan = self.plan(tuple([array.shape for array in arrays]))
        if state:
            outputs = [arrays[x] if isinstance(x, int) else x() for x in self._makers(plan, state)]
        else:
            outputs = list(map(OutputMemory.new, self._memories, plan.output_shapes))

        def new_output(number: int, shape: Shape) -> tuple[int, int]:
            outputs[number] = array = self._memories[number].new(shape)
            return address(array), array.nbytes

        addresses, output_bytes = map(address, arrays + outputs), self._output_bytes(plan, state)
        record = partial(commit, outputs)
        return outputs, self.launch(plan, addresses, new_output, clocks, output_bytes, record)

    def launch(
        self,
        plan: Plan,
        addresses: Iterable[int],
        new_output: Callable[[int, Shape], tuple[int, int]],
        clocks: int = 0,
        output_bytes: int = 0,
        commit: Callable[[], object] = object,
    ) -> Plan:
        """Run on the addresses of row-major inputs and outputs, which the caller has checked.

        `new_output(number, shape)` allocates a data-dependent output, and returns its address and
        size. `output_bytes` is how much of the outputs came from this model's `OutputMemory`.
        """

        def copy_out(number: int, shape: Shape, source: int) -> None:
            destination, size = new_output(number, shape)
            ctypes.memmove(destination, source, size)

        words = [*self._frame_header(plan, clocks), *addresses]
        frame = (ctypes.c_int64 * len(words))(*words)
        arena = self._take_arena(frame)
        try:
            while self._entry(frame) and self._must_retry(frame):
                arena = self._take_arena(frame)
            if frame[Frame.ARENA_BYTES] > max(plan.arena_bytes, self.grown_arena_bytes):
                self.grown_arena_bytes = frame[Frame.ARENA_BYTES]
            return self._finish(frame, plan, copy_out)
        finally:
            if frame[LOGGED]:
                commit()
            free_blocks(frame[Frame.OVERFLOW])
            if frame[Frame.ARENA_BYTES] <= arena[0].size:
                self._workspace.keep(arena)
            held, needed = arena[0].size + output_bytes, frame[Frame.ARENA_BYTES] + output_bytes
            if self._workspace.usage.has_shrunk(held, needed):
                self.grown_arena_bytes = 0
                self._workspace.free()

    def _take_arena(self, frame: Any) -> tuple[Array, int]:
        """Give `frame` an arena of the size that it asks for."""
        size, arena = frame[Frame.ARENA_BYTES], take(self._workspace.arenas)
        if arena is None or arena[0].size < size:
            block = self._workspace.new_arena(size)
            arena = block, address(block)
        frame[Frame.ARENA] = arena[1]
        return arena

    def _makers(self, plan: Plan, state: State) -> list[Callable[[], Array] | int]:
        """For each output, a function that allocates it or the number of the input it replaces."""
        return [
            state[n] if (n, state.get(n)) in self._in_place else memory.maker(shape)
            for n, (memory, shape) in enumerate(zip(self._memories, plan.output_shapes))
        ]

    def _output_bytes(self, plan: Plan, state: State) -> int:
        """The size of the outputs that a call allocates."""
        return sum(
            math.prod(shape) * info.dtype.itemsize
            for n, (info, shape) in enumerate(zip(self.outputs, plan.output_shapes))
            if (n, state.get(n)) not in self._in_place
        )

    def _replay_for(self, arrays: Sequence[Array], state: State) -> Replay:
        """A replay is made when shapes come a second time, as many never do."""
        shapes, key = tuple([array.shape for array in arrays]), tuple(state.items())
        replays = self._replays(shapes)
        if key not in replays:
            replays[key] = _no_replay
        elif replays[key] is _no_replay:
            replays[key] = self._new_replay(self.plan(shapes), arrays, state)
        return replays[key]

    def _new_replay(self, plan: Plan, arrays: Sequence[Array], state: State) -> Replay:
        """Write a `Recipe`, and bind it to the generated `replay` as a built-in function."""
        assert self._library
        dtypes, makers = [array.dtype for array in arrays], self._makers(plan, state)
        arenas, usage = self._workspace.arenas, self._workspace.usage
        objects = [None, np.ndarray, arenas, arenas.pop]
        inputs = [word for t, x in zip(dtypes, arrays) for word in (id(t), x.ndim, *x.shape)]
        outputs = [~maker if isinstance(maker, int) else id(maker) for maker in makers]
        frame = self._frame_header(plan) + [0] * (len(arrays) + len(outputs))
        frame[Frame.ARENA_BYTES] = plan.arena_bytes  # A grown arena may be freed later.
        outputs_at = Recipe.INPUTS + len(inputs)
        words = [ctypes.addressof(_api_table()), self._library[RUN_SYMBOL], *map(id, objects)]
        words += len(arrays), len(outputs), len(frame), outputs_at, outputs_at + len(outputs)
        words += ctypes.addressof(usage.words), self._output_bytes(plan, state)
        recipe = np.array(words + inputs + outputs + frame, np.int64).view(_RecipeArray)
        recipe.referents = objects, dtypes, makers, usage
        return _new_builtin(_method_definition(self._replay_code), recipe, None)


def _no_replay(given: Sequence[Any]) -> None:
    return None


REPLAY_SYMBOL = "tenjit_replay"
#: The functions of CPython that `replay` calls. It gets them as a table of addresses, because
#: exported libraries hold its code too, and must not link against Python.
REPLAY_API = (
    *("Py_IncRef", "Py_DecRef", "PyErr_Occurred", "PyEval_SaveThread", "PyEval_RestoreThread"),
    *("PySequence_Tuple", "PyTuple_Size", "PyTuple_GetItem", "PyList_New", "PyList_SetItem"),
    *("PyByteArray_FromStringAndSize", "PyByteArray_AsString", "PyList_Size"),
    *("PyList_Append", "PyObject_CallObject", "PyObject_RichCompareBool"),
)
_METH_O = 8


class Recipe(IntEnum):
    """The layout of a recipe, the array of int64 that tells `replay` how to make one kind of call.

    After these words come the dtype, rank and sizes of each input; for each output the function
    that allocates it, or `~n` if it overwrites input n; and a frame to copy.
    """

    API = 0
    RUN = 1
    # The addresses of Python objects.
    NONE = 2
    NDARRAY = 3
    ARENAS = 4
    TAKE_ARENA = 5
    # Counts, and offsets in the recipe.
    INPUT_COUNT = 6
    OUTPUT_COUNT = 7
    FRAME_WORDS = 8
    OUTPUTS_AT = 9
    FRAME_AT = 10
    # The words of the model's `Usage`, and the bytes of the outputs that a call allocates.
    USAGE = 11
    OUTPUT_BYTES = 12
    INPUTS = 13


class _RecipeArray(np.ndarray[Any, Any]):
    #: Keeps alive the objects whose addresses the recipe holds.
    referents: Any


class _PyMethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@cache
def _method_definition(function: int) -> int:
    keep_forever(definition := _PyMethodDef(b"replay", function, _METH_O, None))
    return ctypes.addressof(definition)


@cache
def _api_table() -> "ctypes.Array[ctypes.c_void_p]":
    addresses = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in REPLAY_API]
    keep_forever(table := (ctypes.c_void_p * len(addresses))(*addresses))
    return table


class CpuRuntime(NamedTuple):
    """The addresses of the thread pool's state and of `replay`."""

    pool: int
    replay: int


_lock = new_lock()
_runtime: CpuRuntime | None = None


def cpu_runtime(code: bytes) -> CpuRuntime:
    """The process's one thread pool and `replay`, which the first call links from `code`.

    Idle workers sleep inside that code and state, so neither is ever freed.
    """
    global _runtime
    with _lock:
        if _runtime is None:
            library = load_object(code, [PARALLEL_SYMBOL, REPLAY_SYMBOL])
            keep_forever(library)
            _runtime = CpuRuntime(_new_pool(library[PARALLEL_SYMBOL]), library[REPLAY_SYMBOL])
        return _runtime


def _new_pool(entry: int, openmp: int = 0) -> int:
    """The address of a pool's state. In the child of a fork it starts threads of its own."""
    keep_forever(state := allocate(POOL_BYTES).view(np.int64))
    state[0], state[1:], state[POOL_OPENMP] = entry, 0, openmp
    os.register_at_fork(after_in_child=lambda: state[1:].fill(0))
    return address(state)


_openmp_pool = cache(_new_pool)
