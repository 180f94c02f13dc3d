"""An executable whose artifact is linked into this process.

Loads object code into this process, through LLVM's ORC.

Lets go of the pages of LLVM's library, which a model does not need once it is linked.
"""

import ctypes
import importlib
import itertools
import mmap
import os
import re
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numpy as np

from tenjit.errors import Error, InputError, UnsupportedError, input_error
from tenjit.runtime import inputs, signals
from tenjit.runtime.artifact import (
    ARENA_TOO_SMALL,
    CLOCK_WORDS,
    INTERRUPTED,
    PLAN_SYMBOL,
    Artifact,
    Frame,
)
from tenjit.runtime.executable import Executable, KernelProfile, Profile
from tenjit.runtime.inputs import Array
from tenjit.runtime.memory import Usage, address, allocate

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


def _unpickle(kind: type[Any], parts: dict[str, Any], threads: int | None) -> "LinkedExecutable":
    given = parts.pop("weights")
    weights = allocate(given.size)
    weights[:] = given
    return kind(Artifact(**parts, weights=weights), threads)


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
        return _unpickle, (type(self), parts | {"stages": {}}, self._wanted_threads)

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
        plan = self._plan_for(symbols + [0] * len(self.artifact.data_dependent_symbols))
        for number in self.artifact.data_dependent_outputs:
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
        return Plan(symbols, output_shapes, frame[Frame.ARENA_BYTES], list(answers))

    def _unmet(self, status: int, symbols: Sequence[int]) -> InputError:
        artifact = self.artifact
        message, sizes = artifact.requirements[status - 1], iter(symbols)
        values = [f"{name} = {size}" for name, size in zip(artifact.symbols, sizes)]
        values += [
            f"{n} = {size}"
            for n, size in zip(artifact.data_dependent_symbols, sizes)
            if n in message
        ]
        return InputError(f"{message}, with {', '.join(values)}" if values else message)

    def _header(self, arena: int, room: int, clocks: int) -> list[int]:
        """A frame up to its symbols."""
        head = self._pool, self._threads, address(self.artifact.weights)
        return [*head, arena, room, clocks, 0, 0, 0, signals.TABLE, 0, 0]

    def _symbols_in(self, frame: Any) -> list[int]:
        count = len(self.artifact.symbols) + len(self.artifact.data_dependent_symbols)
        return frame[Frame.SYMBOLS : Frame.SYMBOLS + count]

    def _must_retry(self, frame: Any) -> bool:
        """Whether `run` has to start again, for which `frame` is then ready. A failure raises."""
        status, frame[Frame.FAULT] = frame[Frame.FAULT], 0
        if status == ARENA_TOO_SMALL:
            frame[Frame.ARENA_BYTES] *= 2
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
        return (
            (n, plan.output_shapes[n], frame[first + n])
            for n in self.artifact.data_dependent_outputs
        )


# A fork waits until no thread is inside LLVM, whose own locks would stay closed in the child.
_in_llvm = llvm.ffi.lib._lock._lock
os.register_at_fork(
    before=_in_llvm.acquire, after_in_parent=_in_llvm.release, after_in_child=_in_llvm.release
)


class LoadedObject:
    """`loaded[symbol]` is an address, for as long as this lives."""

    def __init__(self, library: llvm.ResourceTracker, engine: llvm.LLJIT) -> None:
        self._library = library
        # Not at exit, when a daemon thread may still be inside a call.
        weakref.finalize(self, _unload, library, engine).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return self._library[symbol]


def _unload(library: llvm.ResourceTracker, engine: llvm.LLJIT) -> None:
    library.close()
    engine.close()


def load_object(code: bytes, symbols: Iterable[str]) -> LoadedObject:
    """Link `code` against this process."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    # An engine of its own, because one never forgets a library that it has held.
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    try:
        return LoadedObject(builder.link(engine, "tenjit"), engine)
    except RuntimeError as error:
        raise Error(f"cannot load the model's code: {error}") from None


@cache
def host_features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


#: It takes some milliseconds, which only a model with so many bytes of weights can spare.
WORTH_RELEASING = 32 << 20
#: A read-only mapping that the dynamic loader has not written to either.
_CLEAN = re.compile(
    rb"^(\w+)-(\w+) r-.p .*/libllvmlite\.so\n(?:(?!Anonymous).*\n)*Anonymous: +0 kB", re.MULTILINE
)


def release_llvm() -> None:
    """The kernel maps many pages around each that is touched, so a few calls make 35 MiB resident.

    They stay in the page cache, and come back if they are touched again.
    """
    try:
        mappings = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for bounds in _CLEAN.findall(mappings):
        start, end = (int(bound, 16) for bound in bounds)
        madvise(start, end - start, mmap.MADV_DONTNEED)
