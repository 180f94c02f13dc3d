"""How arguments, and captured arrays and numbers, become the inputs and symbols of a graph.

A captured array is a hidden input. A captured number starts as a constant under a guard. Once it
keeps changing it is *lifted*: a float to an input, and an int to a symbol.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from tenjit.dialect import Tensor, TensorType, dims, ops
from tenjit.dialect.dims import Dim, Shape, Variable
from tenjit.dialect.module import sources_of, used_symbols
from tenjit.dialect.types import BOOL, INT64, Array, DType
from tenjit.errors import InputError, UnsupportedError
from tenjit.frontends.numpy.context import Abort, unsupported
from tenjit.frontends.numpy.dispatch import NumpyTrace
from tenjit.frontends.numpy.memory import Storage
from tenjit.frontends.numpy.tracers import Form, SymInt, Tracer
from tenjit.jit.arguments import SYMBOLIC_INTEGERS, StaticValue
from tenjit.jit.numpy.guards import Guards, Script, ValueSource
from tenjit.jit.numpy.program import memory_of, private_copy
from tenjit.jit.specialization import TraceRequest, ValueHistory, int_as_shape
from tenjit.passes.dce import Dce

#: An expression in the symbols that must be 0, and what to say otherwise.
Condition = tuple[Dim, str]


class NeedsLiveTrace(Exception):
    """The function needs a graph break, and so a live trace. It has had no effect yet."""


class NeedsReferences(Exception):
    """The identity of a list or a dict among the arguments matters, and not only its items."""


@dataclass
class Assumptions:
    """What earlier traces of the same call have shown, for the next one to assume."""

    #: The captured names that must be constants, though they keep changing. None means all.
    static: set[str] | None = field(default_factory=set)
    #: By `id`: the arrays that may share their memory, and those that are not row-major.
    merged: set[int] = field(default_factory=set)
    strided: set[int] = field(default_factory=set)
    #: Whether a loop that Python could run may be rolled, and the leaves that count such loops.
    rolls_static_loops: bool = True
    trip_counts: set[int] = field(default_factory=set)


class GuardedTrace(NumpyTrace):
    """The part of a trace that owns its inputs and its guards. `FunctionTrace` runs it.

    With `for_model`, the graph has the inputs and outputs that a `Model` promises.
    """

    #: Whether the Python code of libraries is traced, in the hope that it is pure.
    tries_libraries = True
    #: The exception that the caller is handling, which is none of the trace's business.
    handled: BaseException | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        request: TraceRequest,
        leaves: Sequence[Any],
        history: ValueHistory,
        assumptions: Assumptions,
        for_model: bool = False,
    ) -> None:
        self._function, self._leaves = function, leaves
        self.request, self.history = request, history
        self._assumptions, self.for_model = assumptions, for_model
        self.guards = Guards()
        self._stop: Exception | None = None
        #: The lists and dicts among the arguments, each with what it first held.
        self._containers: list[tuple[Any, list[Any]]] = []
        #: The captured numbers that the function has written to.
        self.rewritten: set[str] = set()
        #: The captured values that keep changing: those lifted, and those that cannot be.
        self.lifted: set[str] = set()
        self.changing_constants: set[str] = set()
        #: Where each symbol that no argument binds gets its value: an int, or an axis of an array.
        self.bindings: list[tuple[Variable, ValueSource, int | None]] = []
        #: The source of each symbol that stands for an int, and not for an axis.
        self.integers: dict[Variable, ValueSource] = {}
        self._counts: dict[Variable, Tensor] = {}
        self._by_size: dict[int, Dim] = {}
        self._by_memory: WeakValueDictionary[Any, Tracer] = WeakValueDictionary()
        super().__init__()

    def start_graph(self) -> None:
        super().start_graph()
        #: The position of each of the call's values: the leaves first, then captured ones.
        self.indices: dict[ValueSource, int] = {}
        self._inputs: list[tuple[int, Any]] = []
        self._arrays: list[tuple[ValueSource, Tracer]] = []

    # Giving up

    def stop(self, reason: Exception) -> NoReturn:
        """End the trace past any `except` of the function's. `run` then raises `reason`."""
        self._stop = self._stop or reason
        raise Abort

    @property
    def has_stopped(self) -> bool:
        return self._stop is not None

    def retract(self, kept: int) -> Callable[[], NoReturn]:
        """Take back any `stop`, and all refusals but the first `kept`, so as to try another way.
        Returns the function that gives up with them after all."""
        reason, refusals = self._stop, self.refusals[kept:]
        self._stop, self.refusals[kept:] = None, []

        def give_up() -> NoReturn:
            self._stop = self._stop or reason
            self.refusals += refusals
            raise Abort

        return give_up

    def leave_regions(self) -> None:
        """Refuse real code in a region, which runs any number of times but is traced once."""
        if self.is_in_region:
            raise unsupported("this is not traced, so it cannot be in a loop or a branch on data")

    def go_live(self) -> None:
        """Give up in favour of a live trace. A live trace or a snapshot just carries on."""
        if self.tries_libraries:
            self.stop(NeedsLiveTrace())

    def graph_break(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.stop(NeedsLiveTrace())

    def break_once(
        self, key: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """A graph break that later calls with the same `key` do not need."""
        return self.graph_break(function, args, kwargs)

    def cannot_rebuild(self, value: Any) -> NoReturn:
        """Give up, as the trace made an object that later calls cannot make a copy of."""
        self.stop(NeedsLiveTrace())

    def note_escape(self, value: Any) -> None:
        """Give up if `value`, which outlives the call, is a list or dict among the arguments."""
        if not self.for_model and any(value is container for container, _ in self._containers):
            self.stop(NeedsReferences())

    # Inputs

    @property
    def values(self) -> list[Any]:
        return [source.value for source in self.indices]

    def index_of(self, source: ValueSource) -> int | None:
        """The position of `source` among the call's values, to which it is added if need be."""
        return self.indices.setdefault(source, len(self.indices))

    def _size(self, label: int | str, hint: int) -> Dim:
        if isinstance(label, int):
            return label
        symbol = self.graph.symbol(label)
        if (earlier := self.hints.setdefault(symbol, hint)) != hint:
            raise InputError(f"the axes called {label!r} have the sizes {earlier} and {hint}")
        if label in self.request.declared:
            self.declared.add(symbol)
        elif not (self.for_model or label.endswith(".value")):
            self._by_size[hint] = symbol
        return symbol

    def input(self, source: ValueSource, shape: Shape, dtype: DType, convert: Any = None) -> Tensor:
        """Add an input to the graph. `convert` makes the array for it from the real value."""
        name, taken = self._name(source), self.graph.input_names
        while name in taken:
            name += "_"
        try:
            type = TensorType(shape, dtype)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name!r}: {error}") from None
        self._inputs.append((self.indices.setdefault(source, len(self.indices)), convert))
        return self.graph.add_input(name, type)

    def _name(self, source: ValueSource) -> str:
        return source.name

    def copy_input(self, source: ValueSource) -> int:
        """Have the graph read a private copy of an array, and return that input's number."""
        number = self._inputs.index((self.indices[source], None))
        self._inputs[number] = self.indices[source], private_copy
        return number

    def _scalar(self, source: ValueSource, is_needed: bool = False) -> Tracer:
        dtype = np.asarray(source.value).dtype
        storage = Storage((), dtype, partial(self.input, source, (), dtype, np.asarray), True)
        form = Form.PYTHON if type(source.value) in (float, complex) else Form.SCALAR
        traced = Tracer(storage, form)
        traced.origin = source
        if is_needed:
            traced.memory.read()
        return traced

    def _array(
        self, source: ValueSource, shape: Shape, dtype: DType, is_needed: bool = False
    ) -> Tracer:
        """The tracer for a real array. Unless `is_needed`, it becomes an input when first read."""
        value, native = source.value, dtype.newbyteorder("=")
        self.has_swapped_bytes |= native != dtype
        key = memory_of(value) if self._merges(value) else None
        if (first := self._by_memory.get(key)) is None:
            load = partial(self.input, source, shape, native)
            traced = Tracer(Storage(shape, native, load, not self._is_strided(value)))
            traced.origin = traced.memory.storage.source = source
            traced.memory.storage.is_swapped = native != dtype
            if is_needed:
                traced.memory.read()
            if key:
                self._by_memory[key] = traced
        elif (traced := first).origin.value is not value:
            traced = Tracer(first.memory)
            traced.origin = source
        self._arrays.append((source, traced))
        return traced

    def _merges(self, array: Any) -> bool:
        return id(array) in self._assumptions.merged and isinstance(array, np.ndarray)

    def _is_strided(self, array: Any) -> bool:
        return id(array) in self._assumptions.strided

    def is_on_host(self, source: ValueSource) -> bool:
        answer = isinstance(source.value, np.ndarray)
        kind = self.guards.constant(np.ndarray)
        self.guards.require(f"isinstance({source.variable}, {kind}) is {answer}")
        return answer

    # Captured state

    def _varies(self, name: str, value: Any, threshold: int, may_lift: bool = True) -> bool:
        """Record a captured value, and tell whether to lift it."""
        if not self.history.note(name, value, threshold):
            return False
        static = self._assumptions.static
        may_lift = may_lift and static is not None and name not in static
        (self.lifted if may_lift else self.changing_constants).add(name)
        return may_lift

    def _bind(self, label: str, source: ValueSource, axis: int | None) -> Dim:
        """The symbol for a captured int, or for an axis of a captured array."""
        hint = source.value if axis is None else source.value.shape[axis]
        shared = None if axis is None else self._by_size.get(hint)
        symbol: Any = shared or self._size(label, hint)
        self.bindings.append((symbol, source, axis))
        return symbol

    def number(self, source: ValueSource, static: bool) -> Any:
        """What traced code sees for a captured number."""
        value, guards = source.value, self.guards
        may_lift = not static and (type(value) is not int or value in SYMBOLIC_INTEGERS)
        threshold = 3 if type(value) is int else 2
        if not self._varies(source.name, StaticValue(value), threshold, may_lift):
            return guards.require_equal(source)
        guards.require(f"type({source.variable}) is {guards.constant(type(value))}")
        if type(value) is not int:
            return self._scalar(source)
        guards.require(f"0 <= {source.variable} < {SYMBOLIC_INTEGERS.stop}")
        symbol: Any = self._bind(f"captured {source.name}.value", source, None)
        self.integers[symbol] = source
        return SymInt(symbol)

    def as_number(self, dim: Dim) -> Tensor:
        """A lifted int is better read from an input: the runtime plans anew for each new size."""
        for symbol, source, axis in self.bindings:
            if axis is None and isinstance(rest := dim - symbol, int) and not self.is_live:
                if symbol not in self._counts:
                    self._counts[symbol] = self.input(source, (), INT64, np.asarray)
                return self._counts[symbol] + rest
        return super().as_number(dim)

    def array(self, source: ValueSource) -> Tracer:
        """What traced code sees for a captured array."""
        value, variable, guards = source.value, source.variable, self.guards
        dtype = guards.constant(value.dtype)
        guards.compiled_in.setdefault(source.name, (value.dtype, value.shape))
        labels = (f"{source.name}.shape{axis}" for axis in range(value.ndim))
        shape = tuple(
            self._bind(label, source, axis) if self._varies(label, size, 4) else size
            for axis, (label, size) in enumerate(zip(labels, value.shape))
        )
        same = f"{variable}.shape == {shape}"
        if not all(isinstance(size, int) for size in shape):
            static = ((axis, size) for axis, size in enumerate(shape) if isinstance(size, int))
            same = f"{variable}.ndim == {value.ndim}"
            same += "".join(f" and {variable}.shape[{axis}] == {size}" for axis, size in static)
        guards.require(f"({variable}.dtype is {dtype} or {variable}.dtype == {dtype}) and {same}")
        return self._array(source, shape, value.dtype)

    def specialized_names(self) -> set[str]:
        """The labels of the arguments' axes, and the captured names, that had to be constants."""
        bound = (
            (x.name if axis is None else f"{x.name}.shape{axis}")
            for symbol, x, axis in self.bindings
            if symbol in self.specialized
        )
        return {*(self.graph.labels[symbol] for symbol in self.specialized), *bound}  # type: ignore[index]

    # Once the function has returned

    def _set_outputs(self, outputs: Mapping[str, Tensor]) -> list[Condition]:
        """Set the graph's outputs, and return its conditions on the sizes.

        Each captured symbol that the graph computes with gets an input that binds it. One that only
        Python branches on, such as a counter, is left to the guards.
        """
        graph = self.graph
        graph.set_outputs(outputs)
        required = [
            (operation, op)
            for operation in (x.operation for x in graph.body.operations)
            if operation.name == "tj.require"
            and isinstance(op := graph.codec.decode_op(operation), ops.Require)
            and not self.depends_on_data(op.zero)
        ]
        conditions = [
            (op.zero, ": ".join([*sources_of(x.location), op.message])) for x, op in required
        ]
        if not (unbound := {symbol for symbol, *_ in self.bindings} - set(graph.symbols)):
            return conditions
        if not self.for_model:
            Dce().run(graph)
        conditional = set() if self.for_model else {operation for operation, _ in required}
        computing = (operation for operation in graph.operations() if operation not in conditional)
        used = unbound & {symbol for op in computing for symbol in used_symbols(graph, op)}
        for operation, op in required:
            if op.variables & (unbound - used):
                graph.erase_operation(operation)
        for symbol, source, axis in self.bindings:
            if symbol in used:
                used.remove(symbol)
                convert = int_as_shape if axis is None else partial(_axis_as_shape, axis)
                self.input(source, (symbol, 0), BOOL, convert)
        return conditions

    def _size_guard(
        self, shapes: Sequence[Shape], conditions: Sequence[Condition]
    ) -> Callable[..., Any]:
        """Generate `NumpyProgram.size_guard`, for arguments that were traced with `shapes`."""
        script, names = Script(), dict[Variable, Dim]()
        given: list[tuple[Dim, str]] = [
            (size, f"sizes[{leaf}][{axis}]")
            for leaf, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
        ]
        for symbol, source, axis in [] if self.is_live else self.bindings:
            value = f"v[{self.index_of(source)}]"
            given.append((symbol, value if axis is None else f"{value}.shape[{axis}]"))
        tests = []
        for size, code in given:
            if isinstance(size, Variable) and size not in names:
                names[size] = dims.Symbol(script.let(code))
            else:
                tests.append(f"{code} == {dims.substitute(size, names)}")
        tests += (f"{dims.substitute(zero, names)} == 0" for zero, _ in conditions)
        script.lines.append(f"broadcast = {script.constant(_broadcast)}")
        return script.function("sizes, v", " and ".join(tests) or "True", guarded=True)


def _axis_as_shape(axis: int, array: Array) -> Array:
    return int_as_shape(array.shape[axis])


def _broadcast(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)


def read_only(array: Array) -> Tracer:
    """A tracer for a constant array, which cannot be written to."""
    view = np.asarray(array, array.dtype.newbyteorder("=")).view()
    view.flags.writeable = False
    return Tracer.wrapping(view)
