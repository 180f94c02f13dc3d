"""Runs a copy of a function on tracers, and collects its graph, its guards and its `Program`."""

import inspect
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import Context
from typing import Any, NoReturn

from tenjit.errors import UnsupportedError, input_error
from tenjit.frontends.numpy import operators  # noqa: F401  Tracers need their operators.
from tenjit.frontends.numpy.context import ACTIVE, Abort, traps_float_errors, value_of
from tenjit.jit.arguments import TreeDef
from tenjit.jit.numpy import sealing
from tenjit.jit.numpy.inputs import Assumptions, Inputs
from tenjit.jit.numpy.library import ERRSTATE
from tenjit.jit.numpy.program import Program
from tenjit.jit.numpy.proxies import shadow
from tenjit.jit.numpy.results import Results
from tenjit.jit.numpy.watcher import Watcher
from tenjit.jit.specialization import CapturedHistory, TraceRequest


def is_tracing() -> bool:
    return ACTIVE.get() is not None


class Impure(Exception):
    """The function does something that can be neither watched nor replayed. It has not yet."""


class NeedsReferences(Exception):
    """It matters which lists and dicts the arguments are, and not only what they hold."""


class Tracing(Inputs):
    """One trace of a function. It changes nothing outside: its program does, when it is run."""

    #: Whether the Python code of libraries is traced, in the hope that it is pure.
    tries_libraries = True

    def __init__(
        self,
        function: Callable[..., Any],
        request: TraceRequest,
        leaves: Sequence[Any],
        history: CapturedHistory,
        assumptions: Assumptions,
        is_flat: bool = False,
    ) -> None:
        """With `is_flat`, the graph has the outputs that a `Model` promises."""
        super().__init__(request, history, assumptions, is_flat)
        self._function, self._leaves, self.origin = function, leaves, _origin(function)
        self.watcher = Watcher(self, str(getattr(function, "__module__", None)).partition(".")[0])
        #: The lists and dicts among the arguments, each with what it first held.
        self._containers: list[tuple[Any, list[Any]]] = []
        self._stop: Exception | None = None

    def run(self) -> Any:
        """Trace. `close` has to follow."""
        #: The exception that the caller is handling, which is none of the trace's business.
        self.handled = sys.exception()
        token = ACTIVE.set(self)
        try:
            result = self._conclude(self._call())
        except (Exception, Abort):  # After a refusal, any error may come of a made-up value.
            if not (self._stop or self.refusals):
                raise
        finally:
            ACTIVE.reset(token)
        if self._stop or self.refusals:
            raise self._stop or UnsupportedError("\n".join(dict.fromkeys(self.refusals)))
        return result

    def close(self) -> None:
        self.watcher.close()
        self._leaves, self._containers, self._stop, self.handled = (), [], None, None

    def stop(self, reason: Exception) -> NoReturn:
        self._stop = self._stop or reason
        raise Abort

    def go_live(self) -> None:
        """Give up, unless this is the only trace that the call gets."""
        if self.tries_libraries:
            self.stop(Impure())

    def outside(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.stop(Impure())

    def once(self, key: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`outside`, for a step that later calls need not make."""
        return self.outside(function, args, kwargs)

    def cannot_rebuild(self, value: Any) -> NoReturn:
        self.stop(Impure())

    def note_escape(self, value: Any) -> None:
        if not self.is_flat and any(value is container for container, _ in self._containers):
            self.stop(NeedsReferences())

    def _call(self) -> Any:
        request, watcher = self.request, self.watcher
        guards, arguments = watcher.guards, request.arguments
        is_default = f"{guards.call(ERRSTATE.get)} is {guards.constant(_DEFAULT_ERRSTATE)}"
        watcher.require(f"{is_default} or not {guards.call(traps_float_errors)}")
        named = enumerate(zip(self._leaves, request.names))
        sources = [watcher.source(leaf, f"leaves[{n}]", name) for n, (leaf, name) in named]
        self.places = {source: place for place, source in enumerate(sources)}
        self._sizes = [
            tuple(map(self._size, wanted, aval.sizes))
            for wanted, aval in zip(request.sizes, arguments.avals)
        ]
        leaves = map(self._argument, sources, arguments.avals, self._sizes)
        given = self._unflatten((tuple, None, arguments.structures), iter([*leaves]))
        positional = len(given) - len(arguments.keywords)
        function = watcher.given(self._function, "self")
        return function(*given[:positional], **dict(zip(arguments.keywords, given[positional:])))

    def _unflatten(self, structure: TreeDef, leaves: Iterator[Any]) -> Any:
        if structure is None:
            return next(leaves)
        kind: Any
        kind, keys, children = structure
        items = [self._unflatten(child, leaves) for child in children]
        if issubclass(kind, tuple):
            return tuple.__new__(kind if kind is tuple else shadow(self.watcher, kind), items)
        container = kind(items if keys is None else zip(keys, items))
        self._containers.append((container, _content(container)))
        return container

    def _conclude(self, returned: Any) -> Any:
        changed = any(
            len(now := _content(container)) != len(before)
            or not all(map(operator.is_, now, before))
            for container, before in self._containers
        )
        if changed and self.is_flat:
            raise UnsupportedError(
                f"{self.origin} changes a list or dict among its arguments, which a Model cannot: "
                "return the new values, or update arrays in place with `a[...] = value`"
            )
        if self._containers and not self.is_flat and (changed or self.watcher.logs()):
            self.stop(NeedsReferences())
        if self.has_python_bools and "compares_bools" in self.watcher.habits:
            self.go_live()
            raise UnsupportedError(f"{self.origin} may ask if a traced bool `is True`: use `==`")
        results = Results(self)
        self.program = self.seal(results, results.value(returned, "output", is_result=True))
        self.watcher.finish_guards()
        hidden = "".join(f"{source.variable}, " for source in [*self.places][len(self._leaves) :])
        #: The values of a call with the given leaves, or None if a guard fails.
        self.load = self.watcher.guards.function(
            "leaves", f"[*leaves, {hidden}]" if hidden else "leaves", True
        )

    def _replay_writes(self, results: Results) -> None:
        results.replay_writes()

    def seal(self, results: Results, result: str) -> Program:
        """End the graph with the outputs that `result` and the writes need."""
        self._replay_writes(results)
        buffers = list(dict.fromkeys(traced.memory.buffer for _, traced in self._arrays))
        for buffer in buffers:
            if not self.is_live:
                buffer.check_fresh()
        updated = [buffer for buffer in buffers if buffer.writes]
        finish = results.finish(result, updated)
        sealing.add_checks(self, results)
        conditions = sealing.set_outputs(self, results.outputs)
        for zero, complaint in conditions:
            if value_of(zero, self.examples):
                raise input_error(ValueError, complaint)
        uses = Counter(traced.memory.buffer for _, traced in self._arrays)
        compares = "compares_identity" in self.watcher.habits and not (self.is_flat or self.is_live)

        def places(sources: Any) -> list[Any]:
            return [self.place(source) for source in sources]

        program = Program(
            updates=places(buffer.home for buffer in updated),
            reshaped=places(x.home for x in updated if x.reshaped or not x.contiguous),
            merged=places(x for x, traced in self._arrays if uses[traced.memory.buffer] > 1),
            compared=places(source for source, _ in self._arrays if compares),
            fits=sealing.size_guard(self, self._sizes, conditions),
            names=[source.name for source in self.places],
            inputs=self._inputs,
            finish=finish,
            consumed=results.consumed,
        )
        program.layout = program.layout_of(self.values)
        return program


_DEFAULT_ERRSTATE = Context().run(ERRSTATE.get)


def _content(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _origin(function: Any) -> str:
    """How errors that belong to no one line name the function."""
    if code := getattr(inspect.unwrap(function), "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}: {code.co_name}"
    return repr(function)
