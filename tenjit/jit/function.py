"""`Jitted`, which keeps a function's compilations and picks one for each call; and `tenjit.compile`
for functions.

A call looks up its cache key, and takes the first entry whose guards hold. On a miss the function
is traced and compiled. If it has a graph break, it is traced live instead.
"""

import contextlib
import functools
import operator
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import xxhash
from cachetools import LRUCache

from tenjit.compiler import driver
from tenjit.compiler.interrupts import orderly_interrupts
from tenjit.dialect import Graph, ops
from tenjit.dialect.types import Array
from tenjit.errors import InputError, memory_for
from tenjit.frontends.numpy.context import RAISES, traps_float_errors
from tenjit.jit.arguments import AbstractCall, fast_key, is_fast_key_exact
from tenjit.jit.numpy.inputs import Assumptions, NeedsLiveTrace, NeedsReferences
from tenjit.jit.numpy.live import LiveTrace
from tenjit.jit.numpy.program import NeedsPython, NumpyProgram, NumpySignature
from tenjit.jit.numpy.tracing import FunctionTrace, SnapshotTrace, is_tracing, stable_trace
from tenjit.jit.specialization import Compilation, Specializer, ValueHistory, log_changes
from tenjit.jit.torch import is_torch_call
from tenjit.options import Options
from tenjit.runtime.executable import Executable
from tenjit.runtime.memory import Workspace
from tenjit.runtime.model import Model
from tenjit.runtime.threads import new_lock

#: How many traces a function keeps for one kind of arguments, and how many cache keys.
_MAX_ENTRIES, _MAX_KEYS = 128, 1024
#: How many of those traces the fast path tries.
_RECENT = 8
#: After this many traces for a captured value that keeps changing, there is a warning.
_RETRACES = 20
_MAX_EXECUTABLES = 256


@dataclass(eq=False)
class _CacheEntry:
    """One trace, with its guards and its machine code."""

    #: Runs the guards on a call's leaves. Returns the call's values, or None if one fails.
    guard: Callable[[list[Any]], list[Any] | None]
    program: NumpyProgram
    executable: Executable
    #: Whether `admits` can differ between calls whose arguments have the same sizes.
    rechecks: bool
    #: Whether the function might handle a failure of the run.
    catches: bool
    model: Model | None

    def admits(self, sizes: Sequence[tuple[int, ...]], values: Sequence[Any]) -> bool:
        """Whether the trace holds for a call's sizes, and for how its arrays share memory."""
        program = self.program
        if not program.size_guard(sizes, values):
            return False
        minds_layout = program.updates or program.compared
        return not minds_layout or program.layout_of(values) == program.layout


def _lists_by_key(limit: int) -> Callable[..., list[Any]]:
    """A bounded `defaultdict(list)`. Unlike the caches of `cachetools`, it is fast enough for every
    call, and needs no lock."""
    return functools.lru_cache(limit)(lambda *key: [])


class Jitted:
    """A function that is compiled when it is called."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        function = _unwrapped(function)
        self.function, self._options = function, options
        self._specializer = Specializer(function, options, snapshot=False)
        self._lock = new_lock()
        self.clear()

    def clear(self) -> None:
        """Drop what was compiled."""
        with self._lock:
            #: The entries for a cache key, newest first.
            self._entries = _lists_by_key(_MAX_ENTRIES)
            #: By `fast_key`: the latest entries for such calls, each with the arguments' sizes.
            self._recent = _lists_by_key(_MAX_KEYS)
            self._executables = _ExecutableCache(self._options)
            self._histories: LRUCache[Hashable, ValueHistory] = LRUCache(_MAX_KEYS)
            self._captured = ValueHistory()
            self._compilations: deque[Compilation] = deque(maxlen=32)
            #: Whether lists and dicts among the arguments are watched, as objects are.
            self._by_reference = False
            self._retraces, self._has_warned = 0, False
            self._torch_jitted: Any = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self.function(*args, **kwargs)
        parts: list[Any] = [*kwargs]
        leaves: list[Any] = []
        given = (*args, *kwargs.values()) if kwargs else args
        try:
            fast_key(given, parts, leaves, self._by_reference)
        except RecursionError:  # An argument is no tree. No entry is ever kept under this key.
            parts, leaves = [None], []
        for entry, sizes in self._recent(*parts):
            values = entry.guard(leaves)
            if values is not None and (not entry.rechecks or entry.admits(sizes, values)):
                break
        else:
            if jitted := self._for_torch(args, kwargs):
                return jitted(*args, **kwargs)
            if not (found := self._select(args, kwargs, parts, leaves)):
                return self._call_live(args, kwargs)
            entry, values = found
        try:
            return entry.program.run(entry.executable, values)
        except (InputError, NeedsPython) as error:
            warning = f"{error}: such a call runs as plain Python, not compiled"
            if RAISES not in warning:
                if isinstance(error, InputError) and not entry.catches:
                    raise
                self._warn(warning)
        # Nothing has changed yet, and only the function itself knows how it goes on.
        result = self.function(*args, **kwargs)
        self._warn(warning)
        return result

    def compile(self, /, *args: Any, **kwargs: Any) -> Model:
        """The model for calls with arguments like these."""
        if jitted := self._for_torch(args, kwargs):
            return jitted.compile(*args, **kwargs)
        arguments, leaves = self._specializer.parameters.split(args, kwargs)
        with contextlib.suppress(NeedsLiveTrace):
            return self._find(arguments, leaves, for_model=True)[0].model  # type: ignore[return-value]
        return _snapshot(self.function, args, kwargs, self._options)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle as a function does: by name if possible, and without what was compiled."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return Jitted, (self.function, self._options)

    def _for_torch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The `TorchJitted` that takes this call, or None if the call is for NumPy."""
        if not is_torch_call(self.function, args, kwargs):
            return None
        if self._torch_jitted is None:
            from tenjit.jit.torch.function import TorchJitted

            self._torch_jitted = TorchJitted(self.function, self._options)
        return self._torch_jitted

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _select(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], key: list[Any] | None, fast: list[Any]
    ) -> tuple[_CacheEntry, list[Any]] | None:
        """The slow path: find or make a call's entry, and keep it under the fast `key`. Returns the
        entry and the call's values, or None if the function has to be traced live."""
        arguments, leaves = self._specializer.parameters.split(args, kwargs, self._by_reference)
        try:
            entry, values = self._find(arguments, leaves)
        except NeedsLiveTrace:
            return None
        except NeedsReferences:
            self._by_reference = True
            return self._select(args, kwargs, None, [])
        if key is not None and is_fast_key_exact(arguments, leaves, fast):
            recent = self._recent(*key)
            others = [pair for pair in recent if pair[0] is not entry]
            recent[:] = (entry, [aval.sizes for aval in arguments.avals]), *others[: _RECENT - 1]
        return entry, values

    def _find(
        self, arguments: AbstractCall, leaves: list[Any], for_model: bool = False
    ) -> tuple[_CacheEntry, list[Any]]:
        if traps_float_errors():
            raise NeedsLiveTrace
        key, sizes = arguments.without_sizes(), [aval.sizes for aval in arguments.avals]

        def fitting() -> Iterator[tuple[_CacheEntry, list[Any]]]:
            for entry in self._entries(key, for_model):
                if (values := entry.guard(leaves)) is not None and entry.admits(sizes, values):
                    yield entry, values

        if found := next(fitting(), None):
            return found
        with self._lock:
            if not (found := next(fitting(), None)):
                found = self._add_entry(arguments, leaves, for_model)
                entries = self._entries(key, for_model)
                entries[:] = found[0], *entries[: _MAX_ENTRIES - 1]
            return found

    @memory_for("compiling")
    @orderly_interrupts()
    def _add_entry(
        self, arguments: AbstractCall, leaves: list[Any], for_model: bool
    ) -> tuple[_CacheEntry, list[Any]]:
        key, parameters = arguments.without_sizes(), self._specializer.parameters
        changing = self._histories.setdefault(key, ValueHistory()).changing(arguments)
        make_trace = functools.partial(
            FunctionTrace, self.function, leaves=leaves, history=self._captured, for_model=for_model
        )
        with stable_trace(make_trace, self._specializer, arguments, changing) as trace:
            program, values, origin = trace.program, trace.values, trace.origin
            for warning in trace.flow.warnings:
                self._warn(warning)
            hoists = bool(trace.changing_constants) and not for_model
            self._retraces += hoists
            if hoists and self._retraces > _RETRACES:
                self._warn(
                    f"{origin} needs the value of {min(trace.changing_constants)!r}, which keeps "
                    "changing, so it is traced again for each: compute with it in NumPy, and not "
                    "in Python"
                )
            executable, program.constants, is_new = self._executables.get(
                trace.graph, origin, values, hoists
            )
            compilation = Compilation(arguments, trace.guards.compiled_in)
            if is_new:
                log_changes(origin, parameters, self._compilations, compilation)
            self._compilations.append(compilation)
            model = None
            if for_model:
                parts = parameters, trace.request, program, trace.guard
                model = Model(executable, NumpySignature(executable.inputs, *parts))
            rechecks = bool(program.updates or program.compared or trace.bindings)
            catches = "catches" in trace.watcher.traits
            return _CacheEntry(trace.guard, program, executable, rechecks, catches, model), values

    def _call_live(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments, leaves = self._specializer.parameters.split(args, kwargs, by_reference=True)
        request = self._specializer.static_request(arguments)
        trace = LiveTrace(self.function, request, leaves, self._captured, Assumptions())
        trace.execute, trace.warn = self._execute_live, self._warn_of_live
        with contextlib.closing(trace):
            return trace.run()

    def _warn_of_live(self, line: str) -> None:
        self._warn(
            f"{line}: this can be neither watched nor replayed, so the function is traced again at "
            "every call: for speed, move it out of the jitted function"
        )

    def _execute_live(self, trace: LiveTrace, program: NumpyProgram) -> Any:
        """Compile and run the graph that a live trace has gathered since its last break."""
        graph, values = trace.graph, trace.values
        if not graph.outputs and not graph.data_dependent_symbols:
            return program.finish((), values, ())
        with self._lock, memory_for("compiling"), orderly_interrupts():
            executable, program.constants, _ = self._executables.get(
                graph, trace.origin, values, hoists=True, renames=True
            )
        return program.run(executable, values)


class _Method:
    """A jitted function, bound to an instance."""

    def __init__(self, jitted: Jitted, instance: Any) -> None:
        self._jitted, self._instance = jitted, instance

    @property
    def function(self) -> Callable[..., Any]:
        return MethodType(self._jitted.function, self._instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(self._instance, *args, **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> Model:
        return self._jitted.compile(self._instance, *args, **kwargs)

    def clear(self) -> None:
        self._jitted.clear()


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.function if isinstance(function, Jitted | _Method) else function


def compile_function(
    fn: Callable[..., Any], example_inputs: Sequence[Any], options: Options
) -> Model:
    """Compile `fn` for arguments like the examples, with a snapshot of all that it captures."""
    fn = _unwrapped(fn)
    if is_torch_call(fn, example_inputs, {}):
        from tenjit.jit.torch.snapshot import compile_call

        return compile_call(fn, example_inputs, {}, options)
    return _snapshot(fn, example_inputs, {}, options)


def _snapshot(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], options: Options
) -> Model:
    """Compile a NumPy function with all that it captures as constants."""
    specializer = Specializer(fn, options, snapshot=True)
    arguments, leaves = specializer.parameters.split(args, kwargs)
    objects = arguments.objects(leaves)

    def guard(given: list[Any]) -> list[Any]:
        if objects and not all(map(operator.is_, arguments.objects(given), objects)):
            raise InputError("an argument that is not an array or a number must be the example")
        return given

    with _snapshot_trace(fn, specializer, arguments, leaves) as trace:
        executable = driver.compile_graph(trace.graph, trace.origin, options, leaves)
        parts = specializer.parameters, trace.request, trace.program, guard
        return Model(executable, NumpySignature(executable.inputs, *parts))


def trace_function(fn: Callable[..., Any], args: Sequence[Any], options: Options) -> Graph:
    """The graph that `compile_function` would compile for a NumPy function."""
    specializer = Specializer(fn, options, snapshot=True)
    with _snapshot_trace(fn, specializer, *specializer.parameters.split(args, {})) as trace:
        return trace.graph


@contextlib.contextmanager
def _snapshot_trace(
    fn: Callable[..., Any], specializer: Specializer, arguments: AbstractCall, leaves: list[Any]
) -> Iterator[FunctionTrace]:
    make_trace = functools.partial(
        SnapshotTrace, fn, leaves=leaves, history=ValueHistory(), for_model=True
    )
    with stable_trace(make_trace, specializer, arguments, set()) as trace:
        trace.make_writes((), leaves, ())  # type: ignore[attr-defined]
        yield trace


class _ExecutableCache:
    """The machine code of one function, which traces with equal graphs share."""

    def __init__(self, options: Options) -> None:
        self._options, self._workspace = options, Workspace()
        self._compiled: LRUCache[Hashable, Executable] = LRUCache(_MAX_EXECUTABLES)
        #: For each graph structure: a digest of each constant, or None once that has varied.
        self._digests: LRUCache[bytes, list[bytes | None]] = LRUCache(_MAX_EXECUTABLES)

    def get(
        self, graph: Graph, origin: str, values: Sequence[Any], hoists: bool, renames: bool = False
    ) -> tuple[Executable, list[Array], bool]:
        """Return the executable for `graph`, its extra inputs, and whether it was just compiled.

        With `hoists`, the constants that differ from an earlier graph's become the extra inputs.
        With `renames`, symbols need not have the same names. `graph` is used up.
        """
        structure = _structure_digest(graph, renames)
        tensors = [x for x in graph.tensors() if isinstance(x.op, ops.Constant | ops.Weight)]
        arrays: list[Any] = [tensor.constant for tensor in tensors]
        digests: list[bytes | None] = [xxhash.xxh3_128_digest(x.tobytes()) for x in arrays]
        earlier = self._digests.setdefault(structure, digests)
        if hoists:
            digests = [now if now == then else None for now, then in zip(digests, earlier)]
            self._digests[structure] = digests
        hoisted = [n for n, digest in enumerate(digests) if digest is None]
        key = structure, *digests
        if is_new := key not in self._compiled:
            if hoisted:
                inputs = graph.add_inputs({f"constant.{n}": tensors[n].type for n in hoisted})
                for n, tensor in zip(hoisted, inputs.values()):
                    graph.replace(tensors[n], tensor)
            executable = driver.compile_graph(graph, origin, self._options, values)
            executable.use_workspace(self._workspace)
            self._compiled[key] = executable
        return self._compiled[key], [arrays[n] for n in hoisted], is_new


def _structure_digest(graph: Graph, renames: bool) -> bytes:
    """A digest of the graph without its constants' elements, and maybe its symbols' names."""
    text = re.sub(r"dense<[^>]*>", "", graph.module.operation.get_asm(enable_debug_info=True))
    if renames and (symbols := [x.name for x in (*graph.symbols, *graph.data_dependent_symbols)]):
        numbers: dict[str, str] = {}
        pattern = rf"\b({'|'.join(symbols)})\b"
        text = re.sub(pattern, lambda found: numbers.setdefault(found[0], f"${len(numbers)}"), text)
    return xxhash.xxh3_128_digest(text.encode())
