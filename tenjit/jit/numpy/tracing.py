"""Traces a function: runs its copy on tracers, and collects the graph, guards and program.

`stable_trace` is the entry point. `FunctionTrace` serves `jit`, and `SnapshotTrace` serves
`tenjit.compile`.
"""

from __future__ import annotations

import inspect
import operator
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import Context
from functools import cached_property, reduce
from typing import Any, NoReturn

import numpy as np

from tenjit import limits
from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Shape, Variable
from tenjit.dialect.types import BOOL
from tenjit.errors import Error, ModelError, UnsupportedError, input_error
from tenjit.frontends.decompositions import ensure
from tenjit.frontends.numpy.context import (
    ACTIVE,
    Abort,
    traps_float_errors,
    unsupported,
    user_line,
    value_of,
)
from tenjit.frontends.numpy.tracers import SymInt, Tracer
from tenjit.jit.arguments import AbstractCall, AbstractValue, TreeDef
from tenjit.jit.numpy.flow import unions
from tenjit.jit.numpy.flow.regions import Flow
from tenjit.jit.numpy.guards import ValueSource
from tenjit.jit.numpy.inputs import (
    Assumptions,
    GuardedTrace,
    NeedsLiveTrace,
    NeedsReferences,
    read_only,
)
from tenjit.jit.numpy.library import ERRSTATE, is_constant, original
from tenjit.jit.numpy.program import NumpyProgram, as_numpy_error
from tenjit.jit.numpy.proxies import named_tuple_proxy
from tenjit.jit.numpy.results import ResultBuilder
from tenjit.jit.numpy.state import state_of
from tenjit.jit.numpy.watcher import Watcher
from tenjit.jit.specialization import LeafAxis, Specializer, int_as_shape


class _Retrace(Exception):
    """The trace has learnt something that makes it useless, so it need not go on."""


def is_tracing() -> bool:
    return ACTIVE.get() is not None


@contextmanager
def stable_trace(
    make_trace: Callable[..., FunctionTrace],
    specializer: Specializer,
    arguments: AbstractCall,
    changing: set[LeafAxis],
) -> Iterator[FunctionTrace]:
    """Trace a call, and retrace it until the trace assumes nothing that is false of it.

    The `changing` axes and the captured values that keep changing are symbolic, as far as the
    function allows. The trace is closed when the block ends.
    """
    assumed, refusal = Assumptions(), None
    while True:
        request = specializer.request(arguments, changing)
        with closing(make_trace(request=request, assumptions=assumed)) as trace:
            try:
                trace.run()
            except (NeedsLiveTrace, NeedsReferences):
                raise
            except _Retrace:
                pass
            except Exception as error:  # Try with constants, which work or fail as NumPy would.
                if trace.lifted:
                    assumed.static = None
                elif changing:
                    changing = set()
                elif trace.flow.could_unroll and _is_about_a_value(
                    error, "|cannot tell|only Python"
                ):
                    assumed.rolls_static_loops, refusal = False, error
                elif trace.tries_libraries and _needs_real_values(trace, error):
                    raise NeedsLiveTrace from None
                elif refusal and isinstance(error, UnsupportedError):
                    raise refusal from None
                else:
                    raise
                continue
            if specialized := trace.specialized_names():
                changing = {(n, a) for n, a in changing if request.sizes[n][a] not in specialized}
                assumed.static = None if assumed.static is None else assumed.static | specialized
            elif counts := trace.counting_arguments():
                assumed.trip_counts |= counts
                changing = changing | {(leaf, 0) for leaf in counts}
            elif not (_will_vary(trace, assumed) or _shares_memory(trace, assumed)):
                yield trace
                return


def _needs_real_values(trace: FunctionTrace, error: Exception) -> bool:
    """Whether to call the function live, and not to raise `error`.

    The function's own error must leave the writes before it in place. And a refusal may concern an
    array that a library holds, which the user cannot pass in any other way.
    """
    if not isinstance(error, Error):
        return not trace.for_model
    return _is_about_a_value(error, "|cannot (be )?trace") and trace.watcher.has_library_arrays


def _is_about_a_value(error: Exception, others: str) -> bool:
    pattern = f"known only when|depends on the{others}"
    return isinstance(error, Error) and bool(re.search(pattern, str(error)))


def _will_vary(trace: FunctionTrace, assumed: Assumptions) -> bool:
    """Whether the trace compiled in a number that it also writes, such as a counter."""
    names = [name for name in trace.rewritten if trace.history.expect_change(name)]
    return bool(names) and assumed.static is not None


def _shares_memory(trace: FunctionTrace, assumed: Assumptions) -> bool:
    """Whether the trace found aliased or strided arrays that it had not assumed. It adds them to
    the assumptions, and the next trace may find more."""
    layout, values = trace.program.layout, trace.values
    merged = {id(values[n]) for group in (*layout.aliases, *layout.identical) for n in group}
    strided = {id(values[n]) for n in layout.strided}
    is_new = not (merged <= assumed.merged and strided <= assumed.strided)
    assumed.merged |= merged
    assumed.strided |= strided
    return is_new


class FunctionTrace(GuardedTrace):
    """One trace of a function. It changes nothing real: its `program` does, when it is run."""

    @cached_property
    def watcher(self) -> Watcher:
        return Watcher(self, str(getattr(self._function, "__module__", None)).partition(".")[0])

    @cached_property
    def flow(self) -> Flow:
        return Flow(self._assumptions.rolls_static_loops)

    def resolve(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return unions.resolve(function, args, kwargs)

    def retrace(self) -> NoReturn:
        self.stop(_Retrace())

    def note_counts(self, bounds: set[int]) -> None:
        """Record the bounds of a loop that is about to be rolled."""
        self.flow.bounds |= bounds
        if self.counting_arguments():
            self.retrace()

    def counting_arguments(self) -> set[int]:
        """The int arguments that seem to count a rolled loop, and not to be the size of an array,
        and that are still constants. As symbols, they let one compilation serve every count."""
        avals, tried = self.request.arguments.avals, self._assumptions.trip_counts
        sizes = [size for aval in avals if aval.role == "array" for size in aval.sizes]

        def counts(value: Any) -> bool:
            if self.for_model or self.is_live or type(value) is str or value < 3 or value in sizes:
                return False
            return any(
                abs(n - value) < 3 or n in range(value, 9 * value, value) for n in self.flow.bounds
            )

        integers = (leaf for leaf, aval in enumerate(avals) if aval.role == "int")
        return {
            leaf for leaf in integers if leaf not in tried and counts(self.request.sizes[leaf][0])
        }

    @cached_property
    def origin(self) -> str:
        """The function's file, line and name, for the errors that belong to no one line."""
        if code := getattr(inspect.unwrap(self._function), "__code__", None):
            return f"{code.co_filename}:{code.co_firstlineno}: {code.co_name}"
        return repr(self._function)

    def run(self) -> Any:
        """Trace the function. The caller must `close` the trace afterwards, even on an error."""
        self.handled = sys.exception()
        token = ACTIVE.set(self)
        try:
            result = self._finish(self._call())
        except (Exception, Abort):  # After a refusal, any error may come from a placeholder.
            if not (self._stop or self.refusals):
                raise
        finally:
            ACTIVE.reset(token)
        if self._stop or self.refusals:
            raise self._stop or UnsupportedError("\n".join(dict.fromkeys(self.refusals)))
        return result

    def close(self) -> None:
        self.guards.close()
        self.watcher.shared = {}
        self._leaves, self._containers, self._stop, self.handled = (), [], None, None

    def _call(self) -> Any:
        request, guards, arguments = self.request, self.guards, self.request.arguments
        is_default = f"{guards.call(ERRSTATE.get)} is {guards.constant(_DEFAULT_ERRSTATE)}"
        guards.require(f"{is_default} or not {guards.call(traps_float_errors)}")
        named = enumerate(zip(self._leaves, request.names))
        sources = [guards.source(leaf, f"leaves[{n}]", name) for n, (leaf, name) in named]
        self.indices = {source: index for index, source in enumerate(sources)}
        self._sizes = [
            tuple(map(self._size, wanted, aval.sizes))
            for wanted, aval in zip(request.sizes, arguments.avals)
        ]
        leaves = map(self._argument, sources, arguments.avals, self._sizes)
        given = self._unflatten((tuple, None, arguments.structures), iter([*leaves]))
        positional = len(given) - len(arguments.keywords)
        function = self.watcher.wrap_constant(self._function, "self")
        return function(*given[:positional], **dict(zip(arguments.keywords, given[positional:])))

    def _argument(self, source: ValueSource, aval: AbstractValue, sizes: Shape) -> Any:
        """What traced code sees for one leaf of the arguments."""
        if aval.role == "array":
            return self._array(source, sizes, aval.type, is_needed=True)
        if aval.role in ("scalar", "float"):
            return self._scalar(source, is_needed=True)
        if aval.role == "int" and isinstance(symbol := sizes[0], Variable):
            self.input(source, (symbol, 0), BOOL, int_as_shape)
            self.integers[symbol] = source
            if self.indices[source] in self._assumptions.trip_counts:
                self.trip_counts.add(symbol)
        if aval.role == "int":
            return SymInt.of(sizes[0])
        if aval.role == "static" and isinstance(aval.type.value, np.ndarray):
            return read_only(aval.type.value)
        if aval.role == "static" and is_constant(aval.type.value):
            return aval.type.value
        return self.watcher.wrap(source)

    def _unflatten(self, structure: TreeDef, leaves: Iterator[Any]) -> Any:
        if structure is None:
            return next(leaves)
        kind: Any
        kind, keys, children = structure
        items = [self._unflatten(child, leaves) for child in children]
        if issubclass(kind, tuple):
            return tuple.__new__(named_tuple_proxy(self.watcher, kind), items)
        container = kind(items if keys is None else zip(keys, items))
        self._containers.append((container, _content(container)))
        return container

    def _finish(self, returned: Any) -> Any:
        """Make `program` and `guard`, once the function has returned."""
        changed = any(
            len(now := _content(container)) != len(before)
            or not all(map(operator.is_, now, before))
            for container, before in self._containers
        )
        if changed and self.for_model:
            raise UnsupportedError(
                f"{self.origin} changes a list or dict among its arguments, which a Model cannot: "
                "return the new values, or update arrays in place with `a[...] = value`"
            )
        if self._containers and not self.for_model and (changed or self.watcher.mutated()):
            self.stop(NeedsReferences())
        self.flow.check_copies()
        if self.operations > 5 * limits.UNROLLED_CALLS:
            self.flow.warnings.append(
                f"{self.origin} makes {self.operations:,} NumPy calls, which is slow to compile: "
                "comprehensions, and loops without source text, are unrolled"
            )
        if "handles_warnings" in self.watcher.traits:
            self.go_live()
        if self.has_python_bools and "compares_bools" in self.watcher.traits:
            self.go_live()
            raise UnsupportedError(f"{self.origin} may ask if a traced bool `is True`: use `==`")
        results = ResultBuilder(self.watcher)
        self.program = self.finish_graph(results, results.value(returned, "output", is_result=True))
        self.watcher.finish_guards()
        hidden = "".join(f"{source.variable}, " for source in [*self.indices][len(self._leaves) :])
        values = f"[*leaves, {hidden}]" if hidden else "leaves"
        #: Takes a call's leaves, and returns its values, or None if a guard fails.
        self.guard = self.guards.function("leaves", values, guarded=True)

    def _add_checks(self, results: ResultBuilder) -> None:
        """Add the run-time checks to the graph, and keep alive those that no output needs."""
        for message, conditions in self.region.checks.items():
            try:
                ensure(reduce(operator.and_, conditions), message)
            except ModelError as error:  # It fails whatever the inputs.
                raise as_numpy_error(error) from None
        if not self.for_model:
            for check in _skippable_checks(self.graph, [*results.outputs.values()]):
                results.output("checked", fn.reduce(check, "sum", range(check.rank)), False)

    def _replay_writes(self, results: ResultBuilder) -> None:
        results.replay_writes()

    def finish_graph(self, results: ResultBuilder, result: str) -> NumpyProgram:
        """End the graph with the outputs that the writes and the expression `result` need."""
        self._replay_writes(results)
        storages = Counter(traced.memory.storage for _, traced in self._arrays)
        for storage in () if self.is_live else storages:
            storage.check_fresh()
            if storage.leaders:
                storage.replace(storage.read())
        updated = [storage for storage in storages if storage.writes]
        finish = results.finish(result, updated)
        self._add_checks(results)
        conditions = self._set_outputs(results.outputs)
        for zero, complaint in conditions:
            if value_of(zero, self.hints):
                raise input_error(ValueError, complaint)
        is_reused = not (self.for_model or self.is_live)
        compares = is_reused and "compares_identity" in self.watcher.traits

        def indices(sources: Any) -> list[Any]:
            return [self.index_of(source) for source in sources]

        program = NumpyProgram(
            updates=indices(storage.source for storage in updated),
            reshaped=indices(x.source for x in updated if x.reshaped or not x.contiguous),
            merged=indices(x for x, traced in self._arrays if storages[traced.memory.storage] > 1),
            compared=indices(source for source, _ in self._arrays if compares),
            size_guard=self._size_guard(self._sizes, conditions),
            names=[source.name for source in self.indices],
            inputs=self._inputs,
            finish=finish,
            consumed=results.consumed,
        )
        program.layout = program.layout_of(self.values)
        return program


_DEFAULT_ERRSTATE = Context().run(ERRSTATE.get)


def _content(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


class SnapshotTrace(FunctionTrace):
    """The trace for `tenjit.compile`, in which all that the function captures is a constant."""

    tries_libraries = False

    def run(self) -> Any:
        with np.errstate(all="warn" if traps_float_errors() else None):
            return super().run()

    def number(self, source: ValueSource, static: bool) -> Any:
        return source.value

    def array(self, source: ValueSource) -> Tracer:
        traced = read_only(source.value)
        traced.origin = source
        return traced

    def index_of(self, source: ValueSource) -> int | None:
        return self.indices.get(source)

    def graph_break(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run library code now, once, and leave it to cope with the tracers that it is given."""
        self.leave_regions()
        current_op, self.current_op = self.current_op, self.current_op or user_line()
        try:
            options = {name: _real(value) for name, value in kwargs.items()}
            return _real(function)(*map(_real, args), **options)
        finally:
            self.current_op = current_op

    def call_numpy(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise unsupported("a Model cannot raise floating-point errors, as np.errstate asks here")

    def cannot_rebuild(self, value: Any) -> NoReturn:
        raise UnsupportedError(
            f"{self.origin} returns or keeps a {type(value).__name__}: return arrays and plain "
            "values, in tuples, lists, dicts or dataclasses"
        )

    def _replay_writes(self, _: ResultBuilder) -> None:
        """Keep the writes out of the program: `make_writes` makes them once."""
        writes = ResultBuilder(self.watcher)
        writes.replay_writes()
        self.make_writes = writes.finish("None", [])
        if writes.outputs or writes.uses_values:
            raise UnsupportedError(
                f"{self.origin} keeps a traced value in a variable or an attribute, which a Model "
                "cannot: return it, or use tenjit.jit"
            )


def _real(value: Any) -> Any:
    if (state := state_of(value)) and not state.is_new:
        return state.source.value
    if isinstance(value, Tracer) and value.memory.constant is not None:
        return value.memory.constant
    return type(value)(map(_real, value)) if type(value) in (list, tuple) else original(value)


def _skippable_checks(graph: Graph, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The index checks that the outputs need only partly or not at all. NumPy makes them all."""
    tensors = graph.tensors(op.operation for op in graph.body.operations)
    if not any(isinstance(tensor.op, ops.CheckIndex) for tensor in tensors):
        return []
    needed, found = set(outputs), []
    for tensor in reversed(tensors):
        if isinstance(tensor.op, ops.CheckIndex) and tensor not in needed:
            found.append(tensor)
        elif tensor not in needed:
            continue
        operands = tensor.operands[isinstance(tensor.op, ops.Gather) :]
        is_view = isinstance(tensor.op, ops.View)
        if not is_view or dims.is_nonnegative(tensor.size - operands[0].size):
            needed.update(operands)
    return found[::-1]
