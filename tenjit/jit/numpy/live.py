"""The live trace, for a function that has graph breaks.

A live trace is the call itself. At each break it runs the graph so far and makes the pending
writes, so that real code meets the real state. Then a new graph begins, whose inputs are the arrays
that the last one left.
"""

import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.errors import Error, InputError, UnsupportedError
from tenjit.frontends.numpy.context import (
    ACTIVE,
    Abort,
    StandIn,
    unsupported,
    user_frame,
    user_line,
)
from tenjit.frontends.numpy.memory import Storage
from tenjit.frontends.numpy.tracers import Form, SymInt, Tracer
from tenjit.jit.arguments import AbstractValue
from tenjit.jit.numpy import library
from tenjit.jit.numpy.containers import new_object
from tenjit.jit.numpy.generators import Untraceable
from tenjit.jit.numpy.guards import ValueSource
from tenjit.jit.numpy.program import NumpyProgram, memory_of
from tenjit.jit.numpy.results import ResultBuilder
from tenjit.jit.numpy.state import ObjectState
from tenjit.jit.numpy.state import real as real_of
from tenjit.jit.numpy.tracing import FunctionTrace

_LAZY = (types.GeneratorType, map, filter, zip, enumerate)
#: Methods that give a resource back, and so have to run even when the graph before it fails.
_CLEANUP = "__exit__", "release", "close"
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


class LiveTrace(FunctionTrace):
    is_live, tries_libraries = True, False
    _is_closed = _is_explained = False
    #: Runs the graph so far.
    execute: Callable[["LiveTrace", NumpyProgram], Any]
    #: Warns of a graph break at the given line.
    warn: Callable[[str], None]

    def start_graph(self) -> None:
        super().start_graph()
        self._offsets = itertools.count()

    def _call(self) -> Any:
        #: What the shared containers held when they last were real.
        self._real_content: list[tuple[Any, Any, Any]] = []
        self._serials = itertools.count()
        try:
            return super()._call()
        except BaseException:
            self._flush(())  # As in the plain call, what was done before the error stays done.
            raise

    def _finish(self, returned: Any) -> Any:
        if type(returned) in _LAZY:
            self._leave(())
            raise UnsupportedError(f"{self.origin} returns an iterator: return a list")
        if not self._is_explained:  # No break has named its line.
            self.warn(self.origin)
        return self._leave((returned,))[0]

    def _name(self, source: ValueSource) -> str:
        return f"input{len(self._inputs)}"

    def _merges(self, array: Any) -> bool:
        return isinstance(array, np.ndarray)

    def _is_strided(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and not array.flags.c_contiguous

    def _argument(self, source: ValueSource, aval: AbstractValue, sizes: Any) -> Any:
        if aval.role == "array":
            return self.watcher.register(self._array(source, sizes, aval.type))
        is_number = aval.role in ("float", "scalar")
        return source.value if is_number else super()._argument(source, aval, sizes)

    def number(self, source: ValueSource, static: bool) -> Any:
        return source.value  # If it turns out to vary, it is hoisted to an input afterwards.

    def array(self, source: ValueSource) -> Tracer:
        return self._array(source, source.value.shape, source.value.dtype)

    def offset(self, start: int) -> Dim:
        """Make a slice's start symbolic once it keeps changing, so that graphs stay equal."""
        if not self.history.note(f"{user_line()}:{next(self._offsets)}", start, 3):
            return start
        source = self.guards.source(start, "offset", "offset")
        symbol: Any = self._bind(f"offset{next(self._serials)}.value", source, None)
        return symbol

    def defers_to_numpy(self) -> bool:
        could_tell = self.has_swapped_bytes or "handles_warnings" in self.watcher.traits
        return could_tell or super().defers_to_numpy()

    # Leaving the trace

    def graph_break(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._refuse_inside_gradient()
        self.leave_regions()
        try:
            self.warn(user_line())
        except Warning as error:  # A warnings filter raised it, and the function must not catch it.
            self.stop(error)
        return self._break_graph(function, args, kwargs)

    def _break_graph(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Leave the trace, call the real function on real values, and enter the trace again."""
        self.leave_regions()
        if self.current_op:  # `dispatch` then breaks the graph for the whole operation.
            raise unsupported("this cannot be traced")
        frame, is_ours = user_frame(), not issubclass(type(function), StandIn)
        values = None if is_ours else function, *args, *kwargs.values()
        try:
            real, *given = self._leave(values)
        except Abort:
            if getattr(real_of(function), "__name__", "") in _CLEANUP:
                real, *given = self._flush(values)
                real(*given)
            raise
        # Call from a frame that looks like the user's: loggers and warnings name their caller.
        caller = {"co_filename": frame.f_code.co_filename, "co_name": frame.f_code.co_name}
        code = _CALL.replace(co_firstlineno=frame.f_lineno, **caller)  # type: ignore[arg-type]
        scope = getattr(frame.f_builtins, "table", None)
        call = types.FunctionType(code, scope.source.value if scope else {})
        token = ACTIVE.set(None)
        try:
            keywords = dict(zip(kwargs, given[len(args) :]))
            result = call(function if is_ours else real, given[: len(args)], keywords)
        finally:
            ACTIVE.reset(token)
            self._enter()
        return self._wrap_result(result)

    def break_once(
        self, key: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        self.history.note(key, None, 1)
        self._is_explained = True
        return self._break_graph(function, args, kwargs)

    def _wrap_result(self, value: Any) -> Any:
        return self.watcher.wrap(self.guards.source(value, "given", "a result"))

    def concretize(self, value: Any) -> Any:
        if self.current_op or self.is_in_region:
            return None
        (real,) = self._leave((value,))
        self._enter()
        return real

    def hint(self, dim: Dim) -> int:
        if self.depends_on_data(dim) and not self.current_op:
            self.concretize(SymInt.of(dim))
        return super().hint(dim)

    def resumed(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """An iterator for real code, each step of which resumes `iterator` inside the trace."""
        while not self._is_closed:
            token = ACTIVE.set(self)
            try:
                self._enter()
                try:
                    items = tuple(itertools.islice(iterator, 1))
                except Exception:
                    self._leave(())
                    raise
                items = self._leave(items)
            finally:
                ACTIVE.reset(token)
            if not items:
                return
            yield items[0]
        yield from iterator  # Whatever in it is still traced will say so.

    def _leave(self, values: tuple[Any, ...]) -> Any:
        """Bring the real program up to date, and return the real counterparts of `values`."""
        # While an `Abort` unwinds the function, its `with` and `finally` blocks still run.
        if (self._stop or self.refusals) and not isinstance(sys.exception(), Abort):
            raise Abort
        self._refuse_inside_gradient()
        return self._flush(values)

    def _refuse_inside_gradient(self) -> None:
        if self.gradient_depth:
            raise unsupported(
                "this cannot be traced, so no gradient could pass it: move it out of the function"
                " that is differentiated, which can return more values with has_aux"
            )

    def _flush(self, values: tuple[Any, ...]) -> Any:
        """Run the graph so far, which also outputs every tracer still held, and start the next."""
        results, alive = _LiveResultBuilder(self.watcher), [*self.alive.values()]
        tracers = [x for x in alive if isinstance(x, Tracer) and not x.memory.storage.stale_since]
        temporaries = [x for x in tracers if isinstance(x.memory, Storage) and not x.memory.load]
        try:
            sizes: list[Dim] = [x.dim for x in alive if isinstance(x, SymInt) and not self._stop]
            sizes += (
                *self.region.sizes.values(),
                *(size for x in temporaries for size in x.memory.shape),
            )
            computed = sorted(dims.variables(*sizes) - self.hints.keys(), key=str)
            shared = tuple(self.watcher.shared.values())
            wanted = values, tuple(temporaries), tuple(map(SymInt, computed)), shared
            program, graph = self.finish_graph(results, results.value(wanted, "output")), self.graph
            is_blank = not (program.inputs or len(graph.body.operations) > 1)
            given, arrays, numbers, _ = self.execute(self, program)
        except BaseException as error:
            self._abandon(tracers, temporaries, error)
        for symbol, number in zip(computed, numbers):
            self.hints[symbol] = number
            self.integers[symbol] = source = self.guards.source(number, "size", "size")
            self.bindings.append((symbol, source, None))
        for traced, real in zip(temporaries, arrays):
            self._attach(traced, real)
        self._restart(tracers)
        if is_blank:
            self.graph = graph  # Reuse it, as making a graph takes milliseconds.
        for symbol in self.integers:
            self.graph.symbol(symbol.name)
        return given

    def _restart(self, tracers: Sequence[Tracer]) -> None:
        watcher = self.watcher
        self.start_graph()
        for traced in tracers:
            traced.memory.storage.restart()
        for state in (*watcher.touched.values(), *watcher.cells.values()):
            if isinstance(state, ObjectState):
                state.reset()
        watcher.touched, self.guards.lines = {}, []

    def _abandon(self, tracers: list[Tracer], lost: list[Tracer], error: BaseException) -> NoReturn:
        """Undo all since the last graph break, because the graph has failed, and raise."""
        for container, key, item in self._real_content:
            container[key] = item
        for traced in lost:
            traced.memory.storage.stale_since = self.origin
        self._restart(tracers)
        self.watcher.shared, self._real_content = {}, []
        for cell in self.watcher.cells.values():
            cell.load()
        if isinstance(error, InputError) and "catches" in self.watcher.traits:
            self.stop(UnsupportedError(f"{error}: the function is past where it could catch this"))
        if isinstance(error, Error):
            self.stop(error)
        raise error

    def _attach(self, traced: Tracer, real: Any) -> None:
        """Make the array that the graph computed for a temporary its real counterpart."""
        storage, is_array = traced.memory.storage, traced.form is Form.ARRAY
        traced.origin = source = self.guards.source(real, "held", "a local")
        convert = None if is_array else np.asarray
        storage.load = partial(self.input, source, np.shape(real), storage.dtype, convert)
        if is_array:
            storage.source = source
            self.watcher.seen[id(real)] = self._by_memory[memory_of(real)] = traced

    def _enter(self) -> None:
        """Read the real program's state again, as real code may have changed it."""
        watcher = self.watcher
        tracers = (x for x in [*self.alive.values()] if isinstance(x, Tracer))
        held = (x for x in tracers if isinstance(x.origin, ValueSource) and x.memory.storage.source)
        self._arrays = [(traced.origin, traced) for traced in held]
        shared = watcher.shared.values()
        self._real_content = [(x, *pair) for x in shared for pair in _traced_items(x)]
        for container, key, item in self._real_content:
            container[key] = self._wrap_result(item)
        for cell in [*watcher.cells.values()]:
            cell.load()

    def close(self) -> None:
        super().close()
        self._real_content, self._is_closed = [], True


class _LiveResultBuilder(ResultBuilder):
    _trace: LiveTrace

    def rebuild(self, value: Any, name: str, is_result: bool) -> str:
        """Hand over the object itself, with real values put in it until `_enter` wraps them."""
        script, kind = self.script, type(value)
        if kind is types.FunctionType and hasattr(value.__builtins__, "table"):
            return self._function(value)
        if kind is types.CellType:
            return script.constant(self._real_cell(value))
        if kind in _LAZY or kind.__module__ == "itertools":
            return script.constant(self._trace.resumed(value))
        if kind is set and not all(map(library.is_constant, value)):
            return script.let(f"set({self.value(tuple(value), name)})")
        if isinstance(value, Untraceable):
            return script.constant(value.__original__)
        self._variables[id(value)] = (variable := script.constant(value)), value
        if issubclass(kind, list | deque | dict):
            self._trace.watcher.shared[id(value)] = value
            for key, item in _traced_items(value):
                real = self.value(item, name)
                script.lines.append(f"{variable}[{script.constant(key)}] = {real}")
        elif type(getattr(value, "__dict__", None)) is dict and kind is not types.ModuleType:
            self.value(vars(value), name)
        return variable

    def _real_cell(self, copy: types.CellType) -> types.CellType:
        """The real closure variable that goes with one of traced code."""
        cells = self._watcher.cells
        if id(copy) not in cells:
            cells[id(copy)] = new_object(self._watcher, types.CellType())
            cells[id(copy)].copy = copy
        return cells[id(copy)].source.value

    def _function(self, function: Any) -> str:
        """Rebuild a function that traced code defined, with real globals and real cells."""
        script = self.script
        cells = tuple(map(self._real_cell, function.__closure__ or ()))
        variables = function.__builtins__.table.source.value
        real = types.FunctionType(function.__code__, variables, function.__name__, None, cells)
        self._variables[id(function)] = (variable := script.constant(real)), function
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            script.lines.append(f"{variable}.{name} = {self.value(getattr(function, name), name)}")
        return variable


def _traced_items(container: Any) -> list[tuple[Any, Any]]:
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, item) for key, item in pairs if not library.is_constant(item)]
