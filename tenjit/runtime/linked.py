"""Links an artifact's object code into this process with LLVM's ORC, and plans its calls.

`LinkedExecutable` holds what is the same on every device. `cpu.py` and `cuda.py` add the call.
"""

import ctypes
import importlib
import itertools
import mmap
import os
import re
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numpy as np

from tenjit.errors import Error, InputError, UnsupportedError, input_error
from tenjit.runtime import signals
from tenjit.runtime.artifact import (
    ARENA_TOO_SMALL,
    CLOCK_WORDS,
    INTERRUPTED,
    PLAN_SYMBOL,
    Artifact,
    Frame,
)
from tenjit.runtime.executable import Executable, KernelProfile, Profile
from tenjit.runtime.inputs import Array, bind_sizes
from tenjit.runtime.memory import address, allocate

Shape: TypeAlias = tuple[int, ...]
#: A session's state: maps the number of each kept output to that of the input which it becomes.
State: TypeAlias = Mapping[int, int]
#: The outputs of a call, and the plan that it followed.
RunResult: TypeAlias = tuple[list[Any], "Plan"]
#: Records the outputs of a call that has overwritten a session's state. Python runs signal handlers
#: whenever it runs bytecode, so this must be a built-in function, and the first that a `finally`
#: calls.
Commit: TypeAlias = Callable[[list[Any]], object]

#: The type of an entry point. ctypes releases the GIL during the call.
ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
#: For how many sets of input shapes a model caches what follows from them.
CACHED_SHAPES = 256
NO_STATE: State = {}
#: A plain integer, because reading an enum's member could run a signal handler before `Commit`.
LOGGED = int(Frame.LOGGED)
_PROFILE_RUNS = 5


@dataclass(frozen=True)
class Plan:
    """All that follows from the values of the symbols."""

    symbols: list[int]
    #: Before the call, a data-dependent output has the shape (0,).
    output_shapes: list[Shape]
    arena_bytes: int
    #: The operations and then the bytes of each launch.
    work: list[int]


class LinkedExecutable(Executable):
    """An executable whose code is linked into this process."""

    artifact: Artifact
    #: The address of the thread pool, on a CPU.
    _pool = 0

    def __init__(self, artifact: Artifact, entry: str, threads: int = 1) -> None:
        """`entry` names the artifact's other entry point, beside `plan`."""
        self.inputs, self.outputs = artifact.inputs, artifact.outputs
        self.kernels = artifact.kernels
        self.artifact, self._threads = artifact, threads
        #: The `threads` option, which is what a pickle carries.
        self._wanted_threads: int | None = None
        self._in_place = frozenset(artifact.in_place)
        #: The arena's size after data-dependent sizes have outgrown a plan, or else 0.
        self.grown_arena_bytes = 0
        # A model for another CPU is not linked, but can still show its IR and be exported.
        self._library = None
        if artifact.features <= host_features():
            if artifact.features >= AMX:
                _ask_for_tiles()
            self._library = load_object(artifact.code, [PLAN_SYMBOL, entry])
            self._entry = ENTRY(self._library[entry])
        self._planner = _Planner(artifact, self._library, threads)
        #: Returns the plan for a tuple of input shapes.
        self.plan = lru_cache(CACHED_SHAPES)(self._planner.for_shapes)

    def execute(self, given: Sequence[Any]) -> list[Array]:
        return self._run(given, 0, NO_STATE, id)[0]

    def advance(self, given: Sequence[Any], state: State, done: list[Any]) -> list[Any]:
        return self._run(given, 0, state, done.append)[0]

    def profile(self, given: Sequence[Any], state: State = NO_STATE) -> Profile:
        """With `state`, outputs may overwrite their inputs, as in `advance`."""
        clocks = np.zeros((_PROFILE_RUNS, len(self.kernels) + 1, CLOCK_WORDS), np.int64)
        for run in clocks:
            work = self._run(given, address(run), state, id)[1].work
        seconds = np.median(clocks[:, :-1, 1], axis=0) / 1e9
        totals = np.reshape(work, (-1, 2)) * clocks[-1, :-1, 2:]
        entries = zip(self.kernels, seconds.tolist(), *totals.T.tolist())
        return Profile(KernelProfile(kernel.name, kernel.ops, *rest) for kernel, *rest in entries)

    def ir(self, stage: str) -> str:
        stages = self.artifact.stages
        if not stages:
            raise UnsupportedError("an unpickled model has no IR: compile its source for that")
        if stage not in stages:
            raise Error(f"this model has no stage {stage!r}: there are {', '.join(stages)}")
        return stages[stage]()

    def export(self, path: str | os.PathLike[str]) -> None:
        # Imported by name, since the runtime does not depend on the compiler.
        importlib.import_module("tenjit.compiler.export").export(self.artifact, path)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = {field.name: getattr(self.artifact, field.name) for field in fields(Artifact)}
        return _unpickle, (type(self), parts | {"stages": {}}, self._wanted_threads)

    @abstractmethod
    def _run(self, given: Sequence[Any], clocks: int, state: State, commit: Commit) -> RunResult:
        """Make one call. `clocks` is the frame's `CLOCKS`."""

    def _frame_header(self, plan: Plan, clocks: int = 0) -> list[int]:
        """The words of a `Frame` up to the tensors' addresses. The arena's address is left 0."""
        arena_bytes = max(plan.arena_bytes, self.grown_arena_bytes)
        start = self._pool, self._threads, address(self.artifact.weights), 0, arena_bytes, clocks
        return [*start, 0, 0, 0, signals.TABLE, 0, 0, 0, *plan.symbols]

    def _must_retry(self, frame: Any) -> bool:
        """Whether `run` has to start again, for which `frame` is then ready. A failure raises."""
        status, frame[Frame.FAULT] = frame[Frame.FAULT], 0
        if status == ARENA_TOO_SMALL:
            frame[Frame.ARENA_BYTES] *= 2
        elif status == INTERRUPTED:
            signals.handle_interrupt()
        elif status < 0:
            raise self._planner.unmet(-status, self._symbols_in(frame))
        elif status:
            raise input_error(
                IndexError,
                f"{self.artifact.index_checks[status - 1]}: index {frame[Frame.FAULT_INDEX]} is"
                f" out of range for an axis of size {frame[Frame.FAULT_EXTENT]}",
            )
        return bool(status)

    def _finish(self, frame: Any, plan: Plan, copy_out: Callable[[int, Shape, int], None]) -> Plan:
        """After a run, return the plan with the data-dependent sizes filled in.

        `copy_out` gets the number and shape of each data-dependent output, and its address in the
        arena.
        """
        if self.artifact.data_dependent_symbols:
            plan = self._planner.for_symbols(self._symbols_in(frame))
            first_output = Frame.SYMBOLS + len(plan.symbols) + len(self.inputs)
            for number in self.artifact.data_dependent_outputs:
                copy_out(number, plan.output_shapes[number], frame[first_output + number])
        return plan

    def _symbols_in(self, frame: Any) -> list[int]:
        count = len(self.artifact.symbols) + len(self.artifact.data_dependent_symbols)
        return list(frame[Frame.SYMBOLS : Frame.SYMBOLS + count])


def _unpickle(kind: type[Any], parts: dict[str, Any], threads: int | None) -> LinkedExecutable:
    given = parts.pop("weights")
    weights = allocate(given.size)
    weights[:] = given
    return kind(Artifact(**parts, weights=weights), threads)


@dataclass(frozen=True)
class _Planner:
    """Calls an artifact's `plan`. It is apart from the executable so that the cache of plans forms
    no reference cycle, which would keep a dropped model's weights until the next collection."""

    artifact: Artifact
    library: "LoadedObject | None"
    threads: int

    def for_shapes(self, shapes: tuple[Shape, ...]) -> Plan:
        artifact = self.artifact
        if missing := ", ".join(sorted(artifact.features - host_features())):
            raise UnsupportedError(
                f"this CPU cannot run the model's target: it lacks {missing}. Compile the model"
                " here, or with a `target` that this CPU has"
            )
        sizes = bind_sizes(artifact.inputs, shapes)
        symbols = [sizes[name] for name in artifact.symbols]
        plan = self.for_symbols(symbols + [0] * len(artifact.data_dependent_symbols))
        for number in artifact.data_dependent_outputs:
            plan.output_shapes[number] = (0,)
        return plan

    def for_symbols(self, symbols: list[int]) -> Plan:
        assert self.library
        ranks = [len(info.shape) for info in self.artifact.outputs]
        start = Frame.SYMBOLS + len(symbols)
        frame = (ctypes.c_int64 * (start + sum(ranks) + 2 * len(self.artifact.kernels)))()
        frame[Frame.THREADS], frame[Frame.SYMBOLS : start] = self.threads, list(symbols)
        if status := ENTRY(self.library[PLAN_SYMBOL])(frame):
            raise self.unmet(status, symbols)
        answers = iter(frame[start:])
        output_shapes = [tuple(itertools.islice(answers, rank)) for rank in ranks]
        return Plan(symbols, output_shapes, frame[Frame.ARENA_BYTES], list(answers))

    def unmet(self, status: int, symbols: Sequence[int]) -> InputError:
        """The error for a requirement that has failed, with the sizes that it failed for."""
        artifact = self.artifact
        message, sizes = artifact.requirements[status - 1], iter(symbols)
        values = [f"{name} = {size}" for name, size in zip(artifact.symbols, sizes)]
        dependent = zip(artifact.data_dependent_symbols, sizes)
        values += [f"{name} = {size}" for name, size in dependent if name in message]
        return InputError(f"{message}, with {', '.join(values)}" if values else message)


# A fork waits until no thread is inside LLVM, whose own locks would stay held in the child.
_in_llvm = llvm.ffi.lib._lock._lock
os.register_at_fork(
    before=_in_llvm.acquire, after_in_parent=_in_llvm.release, after_in_child=_in_llvm.release
)


def load_object(code: bytes | Sequence[bytes], symbols: Iterable[str]) -> "LoadedObject":
    """Link one object file or several against this process, and make `symbols` visible."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    builder = llvm.JITLibraryBuilder().add_current_process()
    for file in [code] if isinstance(code, bytes) else code:
        builder.add_object_img(file)
    for symbol in symbols:
        builder.export_symbol(symbol)
    # Each object gets its own engine, because an engine never forgets a library that it has held.
    engine = llvm.create_lljit_compiler(use_jit_link=True)
    try:
        return LoadedObject(builder.link(engine, "tenjit"), engine)
    except RuntimeError as error:
        raise Error(f"cannot load the model's code: {error}") from None


class LoadedObject:
    """Linked code. `loaded[symbol]` is an address, which is valid while this object lives."""

    def __init__(self, library: llvm.ResourceTracker, engine: llvm.LLJIT) -> None:
        self._library = library
        # Not at exit, when a daemon thread may still be inside a call.
        weakref.finalize(self, _unload, library, engine).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return self._library[symbol]


def _unload(library: llvm.ResourceTracker, engine: llvm.LLJIT) -> None:
    library.close()
    engine.close()


#: The features of Intel's matrix unit. An artifact lists them only if its kernels use it.
AMX = frozenset(["amx-tile", "amx-bf16", "amx-int8"])
_SYS_ARCH_PRCTL, _XFEATURE_XTILEDATA = 158, 18
_ARCH_GET_XCOMP_SUPP, _ARCH_REQ_XCOMP_PERM = 0x1021, 0x1023


@cache
def host_features() -> frozenset[str]:
    found = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    return found if found >= AMX and _linux_saves_tiles() else found - AMX


def _linux_saves_tiles() -> bool:
    states = ctypes.c_uint64()
    _arch_prctl(_ARCH_GET_XCOMP_SUPP, ctypes.byref(states))
    return bool(states.value >> _XFEATURE_XTILEDATA & 1)


def _ask_for_tiles() -> None:
    """Linux lets a process use AMX only on request, as that makes its signal frames larger."""
    if _arch_prctl(_ARCH_REQ_XCOMP_PERM, ctypes.c_long(_XFEATURE_XTILEDATA)):
        raise UnsupportedError(
            f"Linux does not let this process use AMX ({os.strerror(ctypes.get_errno())}), perhaps"
            " for a signal stack that is too small. Compile with target='x86-64-v4'"
        )


def _arch_prctl(request: int, argument: Any) -> int:
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    return syscall(ctypes.c_long(_SYS_ARCH_PRCTL), ctypes.c_long(request), argument)


#: In /proc/self/smaps, a read-only mapping of LLVM with no page that the dynamic loader wrote to.
_CLEAN_LLVM_MAPPING = re.compile(
    rb"^(\w+)-(\w+) r-.p .*/libllvmlite\.so\n(?:(?!Anonymous).*\n)*Anonymous: +0 kB", re.MULTILINE
)


def release_llvm() -> None:
    """Take LLVM's code out of the resident set, as a model does not need it once it is linked.

    Linux maps many pages around each one that is touched, so even linking makes much of LLVM
    resident. The pages stay in the page cache, and come back if they are touched again.
    docs/runtime.md has the gain and the cost.
    """
    try:
        mappings = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for bounds in _CLEAN_LLVM_MAPPING.findall(mappings):
        start, end = (int(bound, 16) for bound in bounds)
        madvise(start, end - start, mmap.MADV_DONTNEED)
