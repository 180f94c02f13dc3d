"""Runs a copy of a function on tracers, and collects its graph, its guards and its `Program`."""

import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tenjit.dialect import Tensor, TensorType
from tenjit.dialect.dims import Dim, Shape, Variable
from tenjit.dialect.types import BOOL, INT64, Array, DType
from tenjit.errors import InputError, UnsupportedError, input_error
from tenjit.frontends.numpy import operators  # noqa: F401  Tracers need their operators.
from tenjit.frontends.numpy.context import ACTIVE, Abort, Trace, traps_float_errors, value_of
from tenjit.frontends.numpy.memory import Buffer
from tenjit.frontends.numpy.values import Kind, Size, Traced
from tenjit.jit import trees
from tenjit.jit.arguments import SYMBOLIC_INTEGERS, Fixed, Spec
from tenjit.jit.numpy import sealing
from tenjit.jit.numpy.library import ERRSTATE, is_constant
from tenjit.jit.numpy.program import Program, carrier, copied, memory_of
from tenjit.jit.numpy.proxies import shadow
from tenjit.jit.numpy.results import Results
from tenjit.jit.numpy.script import Source
from tenjit.jit.numpy.watcher import Watcher
from tenjit.jit.specialization import CapturedHistory, Request


def is_tracing() -> bool:
    return ACTIVE.get() is not None


class Impure(Exception):
    """The function does something that can be neither watched nor replayed. It has not yet."""


class NeedsReferences(Exception):
    """It matters which lists and dicts the arguments are, and not only what they hold."""


@dataclass
class Assumptions:
    """What earlier traces of this very call have shown."""

    #: The captured names that must be constants, though they keep changing. None is all.
    fixed: set[str] | None = field(default_factory=set)
    #: By `id`: the arrays to trace as one if they are one, and those that are not row-major.
    merged: set[int] = field(default_factory=set)
    strided: set[int] = field(default_factory=set)


class Tracing(Trace):
    """One trace of a function. It changes nothing outside: its program does, when it is run."""

    #: Whether the Python code of libraries is traced, in the hope that it is pure.
    tries_libraries = True

    def __init__(
        self,
        function: Callable[..., Any],
        request: Request,
        leaves: Sequence[Any],
        history: CapturedHistory,
        assumptions: Assumptions,
        is_flat: bool = False,
    ) -> None:
        """With `is_flat`, the graph has the outputs that a `Model` promises."""
        self._function, self.request, self._leaves = function, request, leaves
        self.history, self._assumptions, self.is_flat = history, assumptions, is_flat
        self.origin = _origin(function)
        self.watcher = Watcher(self, str(getattr(function, "__module__", None)).partition(".")[0])
        #: The captured numbers that the function has written to, and those that keep changing.
        self.rewritten: set[str] = set()
        self.varying: set[str] = set()
        #: Those of the latter that are constants all the same.
        self.frozen: set[str] = set()
        #: Where each symbol that no argument binds gets its value: an int, or an axis of an array.
        self.bindings: list[tuple[Variable, Source, int | None]] = []
        #: The symbols that are ints.
        self.integers: dict[Variable, Source] = {}
        self._counts: dict[Variable, Tensor] = {}
        self._by_size: dict[int, Dim] = {}
        self._by_memory: dict[Any, Traced] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self._stop: Exception | None = None
        super().__init__()

    def start_graph(self) -> None:
        super().start_graph()
        #: The place of each of the call's values.
        self.places: dict[Source, int] = {}
        self._inputs: list[tuple[int, Any]] = []
        self._arrays: list[tuple[Source, Traced]] = []

    @property
    def values(self) -> list[Any]:
        return [source.value for source in self.places]

    def run(self) -> Any:
        """Trace. `close` has to follow."""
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
        self._leaves, self._containers, self._stop = (), [], None

    def stop(self, reason: Exception) -> NoReturn:
        self._stop = self._stop or reason
        raise Abort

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
            tuple(map(self._size, wanted, spec.sizes))
            for wanted, spec in zip(request.sizes, arguments.specs)
        ]
        leaves = map(self._argument, sources, arguments.specs, self._sizes)
        given = self._unflatten((tuple, None, arguments.structures), iter([*leaves]))
        positional = len(given) - len(arguments.keywords)
        function = watcher.given(self._function, "self")
        return function(*given[:positional], **dict(zip(arguments.keywords, given[positional:])))

    def _unflatten(self, structure: trees.Structure, leaves: Iterator[Any]) -> Any:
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

    # Inputs

    def place(self, source: Source) -> int | None:
        return self.places.setdefault(source, len(self.places))

    def _size(self, label: int | str, example: int) -> Dim:
        if isinstance(label, int):
            return label
        symbol = self.graph.symbol(label)
        if (earlier := self.examples.setdefault(symbol, example)) != example:
            raise InputError(f"the axes called {label!r} have the sizes {earlier} and {example}")
        if label in self.request.declared:
            self.declared.add(symbol)
        elif not (self.is_flat or label.endswith(".value")):
            self._by_size[example] = symbol
        return symbol

    def input(self, source: Source, shape: Shape, dtype: DType, convert: Any = None) -> Tensor:
        name, taken = self._name(source), self.graph.input_names
        while name in taken:
            name += "_"
        try:
            type = TensorType(shape, dtype)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name!r}: {error}") from None
        self._inputs.append((self.places.setdefault(source, len(self.places)), convert))
        return self.graph.add_input(name, type)

    def _name(self, source: Source) -> str:
        return source.name

    def copy_input(self, source: Source) -> int:
        """Have the graph read a copy of an array, and tell which input that is."""
        number = self._inputs.index((self.places[source], None))
        self._inputs[number] = self.places[source], copied
        return number

    def _argument(self, source: Source, spec: Spec, sizes: Shape) -> Any:
        if spec.role == "array":
            return self._array(source, sizes, spec.type, is_needed=True)
        if spec.role in ("scalar", "float"):
            return self._scalar(source, is_needed=True)
        if spec.role == "int" and isinstance(symbol := sizes[0], Variable):
            self.input(source, (symbol, 0), BOOL, carrier)
            self.integers[symbol] = source
        if spec.role == "int":
            return Size.of(sizes[0])
        if spec.role == "fixed" and isinstance(spec.type.value, np.ndarray):
            return frozen(spec.type.value)
        if spec.role == "fixed" and is_constant(spec.type.value):
            return spec.type.value
        return self.watcher.wrap(source)

    def _scalar(self, source: Source, is_needed: bool = False) -> Traced:
        dtype, kind = (
            np.asarray(source.value).dtype,
            Kind.PYTHON if type(source.value) is float else Kind.SCALAR,
        )
        traced = Traced(
            Buffer((), dtype, partial(self.input, source, (), dtype, np.asarray), True), kind
        )
        traced.origin = source
        if is_needed:
            traced.memory.read()
        return traced

    def _array(self, source: Source, shape: Shape, dtype: DType, is_needed: bool = False) -> Traced:
        value, native = source.value, dtype.newbyteorder("=")
        self.has_swapped_bytes |= native != dtype
        key = memory_of(value) if self._merges(value) else None
        if (first := self._by_memory.get(key)) is None:
            load = partial(self.input, source, shape, native)
            traced = Traced(Buffer(shape, native, load, not self._is_strided(value)))
            traced.origin = traced.memory.buffer.home = source
            if is_needed:
                traced.memory.read()
            if key:
                self._by_memory[key] = traced
        elif (traced := first).origin.value is not value:
            traced = Traced(first.memory)
            traced.origin = source
        self._arrays.append((source, traced))
        return traced

    def _merges(self, array: Any) -> bool:
        return id(array) in self._assumptions.merged and isinstance(array, np.ndarray)

    def _is_strided(self, array: Any) -> bool:
        return id(array) in self._assumptions.strided

    def is_on_host(self, source: Source) -> bool:
        answer, kind = (
            isinstance(source.value, np.ndarray),
            self.watcher.guards.constant(np.ndarray),
        )
        self.watcher.require(f"isinstance({source.variable}, {kind}) is {answer}")
        return answer

    # Captured state

    def _varies(self, name: str, value: Any, patience: int, may: bool = True) -> bool:
        """Whether it keeps changing, and is to be a run-time value for that."""
        if not self.history.note(name, value, patience):
            return False
        fixed = self._assumptions.fixed
        may = may and fixed is not None and name not in fixed
        (self.varying if may else self.frozen).add(name)
        return may

    def _bind(self, label: str, source: Source, axis: int | None) -> Dim:
        example = source.value if axis is None else source.value.shape[axis]
        shared = None if axis is None else self._by_size.get(example)
        symbol: Any = shared or self._size(label, example)
        self.bindings.append((symbol, source, axis))
        return symbol

    def number(self, source: Source, fixed: bool) -> Any:
        value, watcher = source.value, self.watcher
        may = not fixed and (type(value) is not int or value in SYMBOLIC_INTEGERS)
        if not self._varies(source.name, Fixed(value), 3 if type(value) is int else 2, may):
            return watcher.require_equal(source)
        watcher.require(f"type({source.variable}) is {watcher.guards.constant(type(value))}")
        if type(value) is not int:
            return self._scalar(source)
        watcher.require(f"0 <= {source.variable} < {SYMBOLIC_INTEGERS.stop}")
        symbol: Any = self._bind(f"captured {source.name}.value", source, None)
        self.integers[symbol] = source
        return Size(symbol)

    def as_number(self, dim: Dim) -> Tensor:
        """A count is better an input than a size, for each new one of which a run is planned."""
        for symbol, source, axis in self.bindings:
            if axis is None and isinstance(rest := dim - symbol, int) and not self.is_live:
                if symbol not in self._counts:
                    self._counts[symbol] = self.input(source, (), INT64, np.asarray)
                return self._counts[symbol] + rest
        return super().as_number(dim)

    def array(self, source: Source) -> Traced:
        value, variable, watcher = source.value, source.variable, self.watcher
        dtype = watcher.guards.constant(value.dtype)
        watcher.facts.setdefault(source.name, (value.dtype, value.shape))
        labels = (f"{source.name}.shape{axis}" for axis in range(value.ndim))
        shape = tuple(
            self._bind(label, source, axis) if self._varies(label, size, 4) else size
            for axis, (label, size) in enumerate(zip(labels, value.shape))
        )
        sizes = [
            f"{variable}.shape[{n}] == {size}"
            for n, size in enumerate(shape)
            if isinstance(size, int)
        ]
        same = (
            f"{variable}.shape == {shape}"
            if len(sizes) == value.ndim
            else " and ".join([f"{variable}.ndim == {value.ndim}", *sizes])
        )
        watcher.require(f"({variable}.dtype is {dtype} or {variable}.dtype == {dtype}) and {same}")
        return self._array(source, shape, value.dtype)

    def pinned_names(self) -> set[str]:
        """The labels of the arguments' axes, and the captured names, that had to be constants."""
        bound = (
            (x.name if axis is None else f"{x.name}.shape{axis}")
            for symbol, x, axis in self.bindings
            if symbol in self.pinned
        )
        return {*(self.graph.labels[symbol] for symbol in self.pinned), *bound}  # type: ignore[index]

    # Outputs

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
        if complaint := next(
            (text for zero, text in conditions if value_of(zero, self.examples)), None
        ):
            raise input_error(ValueError, complaint)
        uses = [traced.memory.buffer for _, traced in self._arrays]
        compares = "compares_identity" in self.watcher.habits and not (self.is_flat or self.is_live)
        counts = (
            {id(buffer): uses.count(buffer) for buffer in buffers}
            if len(buffers) < len(uses)
            else {}
        )

        def places(sources: Any) -> list[Any]:
            return [self.place(source) for source in sources]

        program = Program(
            updates=places(buffer.home for buffer in updated),
            reshaped=places(x.home for x in updated if x.reshaped or not x.contiguous),
            merged=places(
                x for (x, _), buffer in zip(self._arrays, uses) if counts.get(id(buffer), 1) > 1
            ),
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


def frozen(array: Array) -> Traced:
    view = np.asarray(array, array.dtype.newbyteorder("=")).view()
    view.flags.writeable = False
    return Traced.wrapping(view)
