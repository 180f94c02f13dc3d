"""Stands between traced code and the real program.

Each real value reaches the trace through `Watcher.wrap`, which adds a guard and gives a constant,
a tracer or a proxy. So the trace depends on nothing that the guards do not check.
"""

from __future__ import annotations

import types
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from tenjit.dialect.types import DTYPES, NUMBERS
from tenjit.frontends.numpy.context import ACTIVE
from tenjit.frontends.numpy.quantized_array import QuantizedArray
from tenjit.jit.arguments import ARRAYS, StaticValue
from tenjit.jit.numpy import library
from tenjit.jit.numpy.calls import BUILTINS, CMethod, Functions
from tenjit.jit.numpy.containers import CONTAINERS, DictState
from tenjit.jit.numpy.guards import MISSING, Script, ValueSource
from tenjit.jit.numpy.proxies import named_tuple_proxy, new_proxy
from tenjit.jit.numpy.state import CellState, ObjectState

if TYPE_CHECKING:
    from tenjit.jit.numpy.tracing import FunctionTrace

_NUMBERS = {int, float, *(dtype.type for dtype in NUMBERS)}
_SLOTS = types.MethodDescriptorType, types.WrapperDescriptorType
#: The classes whose bound methods are followed to the instance.
_HAVE_METHODS = *CONTAINERS, np.ufunc, np.ndarray, str
#: Tuples are copied at once, and only so deep.
_MAX_TUPLE = 32


def _same(value: Any, static: StaticValue) -> bool:
    return type(value) is type(static.value) and StaticValue(value) == static


class Watcher:
    def __init__(self, trace: FunctionTrace, package: str) -> None:
        self.trace, self._package = trace, package
        self.guards = Script()
        self._conditions: set[str] = set()
        #: What is compiled in of each name, for the log.
        self.compiled_in: dict[str, Hashable] = {}
        #: The `library.traits` of the code that has run.
        self.traits: set[str] = set()
        #: Whether an array has been reached through a library's object, an import or a cache.
        self.has_library_arrays = False
        self._library_names: set[str] = set()
        #: The state or the tracer of each real object, by its `id`.
        self.seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: The states and tracers that may hold reads or writes.
        self.touched: dict[int, Any] = {}
        self.functions, self.new_proxy = Functions(self), new_proxy
        #: The containers that the trace made, and that real code has been given too.
        self.shared: dict[int, Any] = {}
        self._sources: weakref.WeakSet[ValueSource] = weakref.WeakSet()
        self._names: dict[str, int] = defaultdict(int)
        self._mutable: dict[type, list[str]] = defaultdict(list)

    # Guards

    def source(self, value: Any, variable: str, name: str) -> ValueSource:
        self._sources.add(source := ValueSource(value, variable, name))
        return source

    def read(self, expression: str, value: Any, name: str) -> ValueSource:
        return self.source(value, self.guards.let(expression), name)

    def constant(self, value: Any, name: str = "") -> ValueSource:
        """For a value that earlier guards have settled."""
        return self.source(value, self.guards.constant(value), name)

    def wrap_constant(self, value: Any, name: str = "") -> Any:
        return self.wrap(self.constant(value, name))

    def require(self, condition: str) -> None:
        if condition not in self._conditions:
            self._conditions.add(condition)
            self.guards.lines.append(f"if not ({condition}): return None")

    def require_same(self, expression: str, value: Any) -> None:
        if expression != (constant := self.guards.constant(value)):
            self.require(f"{expression} is {constant}")

    def _require_alias(self, source: ValueSource, first: ValueSource) -> None:
        if source.variable != first.variable:
            self.require(f"{source.variable} is {first.variable}")

    def require_equal(self, source: ValueSource) -> Any:
        guards, variable = self.guards, source.variable
        self.compiled_in.setdefault(source.name, static := StaticValue(source.value))
        if variable != (constant := guards.constant(source.value)):
            is_equal = guards.call(_same, variable, guards.constant(static))
            self.require(f"{variable} is {constant} or {is_equal}")
        return source.value

    def guarded_call(
        self, function: Any, state: ObjectState | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Make a call that answers alike each time, now and in the guards."""
        guards, token = self.guards, ACTIVE.set(None)
        owner = [state.source] if state else []
        arguments = (
            *(x.variable for x in owner),
            f"*{guards.constant(args)}",
            f"**{guards.constant(kwargs)}",
        )
        try:
            value = function(*(x.value for x in owner), *args, **kwargs)
        except Exception as error:
            kind = guards.constant(type(error))
            guards.lines += [
                f"try: {guards.call(function, *arguments)}; return None",
                f"except {kind}: pass",
            ]
            raise
        finally:
            ACTIVE.reset(token)
        name = getattr(value, "__name__", "") if type(value) is types.ModuleType else ""
        self._library_names.add(name := name or "cached")
        return self.wrap(self.read(guards.call(function, *arguments), value, name))

    def finish_guards(self) -> None:
        """Objects that were distinct must stay so, if that can be told."""
        if self.mutated() or "compares_identity" in self.traits:
            for variables in self._mutable.values():
                if len(variables) > 1:
                    ids = ", ".join(f"id({variable})" for variable in variables)
                    self.require(f"len({{{ids}}}) == {len(variables)}")

    def close(self) -> None:
        """Proxies lie in cycles, which must not keep real objects alive."""
        for source in self._sources:
            source.value = None
        self.guards, self.shared = Script(), {}

    # Reads

    def wrap(self, source: ValueSource, static: bool = False, depth: int = 0) -> Any:
        """What traced code sees in place of a real value. If `static`, a number is a constant."""
        value, variable, guards = source.value, source.variable, self.guards
        kind = type(value)
        if kind in _NUMBERS:
            return self.trace.number(self._renamed(source), static)
        if value is MISSING:
            self.require_same(variable, value)
            return value
        is_short = kind is tuple and len(value) <= _MAX_TUPLE and not static
        if not is_short and library.is_constant(value):
            return self.require_equal(source)
        if id(value) in self.shared:
            return value
        if (constant := self.seen.get(id(value))) is not None:
            self.touch(constant)
            first = constant.source if isinstance(constant, ObjectState) else constant.origin
            self._require_alias(source, first)
            return constant.proxy if isinstance(constant, ObjectState) else constant
        if (pure := BUILTINS.get(id(value)) or library.stand_in(value)) is not MISSING:
            self.require_same(variable, value)
            if library.has_hidden_state(value):
                self.trace.go_live()
            return pure
        if kind in _SLOTS or issubclass(kind, type | types.ModuleType):
            self.require_same(variable, value)
            if library.is_random(value):
                return library.RandomStandIn(value)
            return CMethod(value) if kind in _SLOTS else self.state(source).proxy
        self.require(f"type({variable}) is {guards.constant(kind)}")

        def part(expression: str, value: Any, suffix: str = "") -> Any:
            inner = self.read(f"{variable}{expression}", value, source.name + suffix)
            return self.wrap(inner, static, depth + 1)

        if library.is_random(value):
            return library.RandomStandIn(value)
        if kind in ARRAYS and value.dtype.newbyteorder("=") in DTYPES:
            owners = tuple(f"{name}." for name in self._library_names)
            self.has_library_arrays |= f"{source.name}.".startswith(owners)
            return self.remember(self.trace.array(self._renamed(source)))
        if kind is QuantizedArray:
            self.require(f"{variable} is {guards.constant(weakref.ref(value))}()")
            traced = value._traced()
            traced.origin = source
            return self.remember(traced)
        if kind is types.MethodType:
            owner = self.wrap(self.read(f"{variable}.__self__", value.__self__, source.name))
            return types.MethodType(part(".__func__", value.__func__), owner)
        if kind is types.BuiltinMethodType and type(value.__self__) in _HAVE_METHODS:
            return getattr(part(".__self__", value.__self__), part(".__name__", value.__name__))
        if depth < _MAX_TUPLE and (kind is tuple or library.is_named_tuple(kind)):
            self.require(f"len({variable}) == {len(value)}")
            names = getattr(kind, "_fields", range(len(value)))
            items = [part(f"[{n}]", item, f".{names[n]}") for n, item in enumerate(value)]
            return tuple.__new__(kind if kind is tuple else named_tuple_proxy(self, kind), items)
        return self.state(source).proxy

    def _renamed(self, source: ValueSource) -> ValueSource:
        """Two closures may each have a variable of one name."""
        self._names[source.name] += 1
        source.name += f"_{count}" if (count := self._names[source.name]) > 1 else ""
        return source

    def remember(self, traced: Any) -> Any:
        self.seen[id(traced.origin.value)] = self.touched[id(traced)] = traced
        return traced

    def touch(self, state: Any) -> None:
        self.touched[id(state)] = state

    def state(self, source: ValueSource) -> Any:
        if (state := self.seen.get(id(source.value))) is not None:
            self._require_alias(source, state.source)
            return state
        kind = type(source.value)
        base = next((base for base in CONTAINERS if issubclass(kind, base)), object)
        state = (CellState if kind is types.CellType else CONTAINERS.get(base, ObjectState))(
            self, source, base
        )
        self.seen[id(source.value)] = self.touched[id(state)] = state
        package = source.value.__name__ if issubclass(kind, types.ModuleType) else kind.__module__
        is_plain = base is not object or package in ("builtins", "types", "numpy")
        if source.name and not (is_plain or self.is_users(package)):
            self._library_names.add(source.name)
        if source.variable and not issubclass(kind, type | types.ModuleType):
            self._mutable[kind].append(source.variable)
        return state

    def new_object(self, blank: Any) -> ObjectState:
        """The state of an object that traced code is making."""
        variable = "made" if self.trace.is_live else ""
        return self.state(self.source(blank, variable, type(blank).__name__))

    def attributes(self, state: ObjectState) -> DictState:
        """The state of an object's `__dict__`."""
        if state.attributes is None:
            value, variable, name = state.source.value, state.source.variable, state.source.name
            if issubclass(state.kind, type):
                source = self.constant(vars(value), value.__name__)
                state.attributes = DictState(self, source, types.MappingProxyType)
                return state.attributes
            members = object.__getattribute__(value, "__dict__")
            if issubclass(state.kind, types.ModuleType):
                source = self.constant(members, name)
            elif state.is_new:
                source = self.source(members, "", name)
            elif type(state.kind.__getattribute__) in _SLOTS:
                source = self.read(f"{variable}.__dict__", members, name)
            else:
                source = self.read(
                    f"object.__getattribute__({variable}, '__dict__')", members, name
                )
            state.attributes = self.state(source)
        assert state.attributes is not None
        return state.attributes

    def lookup(self, kind: type, name: str, after: type | None = None) -> Any:
        """A member of a class or of its bases, as it lies there."""
        order = kind.__mro__
        if not library.is_built_in(kind):
            self.require_same(f"{self.guards.constant(kind)}.__mro__", order)
        for base in order[order.index(after) + 1 :] if after else order:
            if library.is_built_in(base):
                found = self.wrap_constant(vars(base)[name]) if name in vars(base) else MISSING
            else:
                found = self.attributes(self.state(self.constant(base))).get(name)
            if found is not MISSING:
                return found
        return MISSING

    def note_change(self, old: Any, new: Any, name: str) -> None:
        """A number that the function both reads and writes will keep changing."""
        if type(old) in _NUMBERS and old is not new:
            self.trace.rewritten.add(name)

    def mutated(self) -> list[ObjectState]:
        """The real objects that have writes waiting."""
        scopes = (scope.table for scope in self.functions.scopes.values())
        for state in (*self.touched.values(), *self.functions.cells.values(), *scopes):
            if isinstance(state, ObjectState):
                state.sync()
        states = (state for state in self.touched.values() if isinstance(state, ObjectState))
        return [state for state in states if state.pending and not state.is_new]

    def is_users(self, module: Any) -> bool:
        return library.is_users(module, self._package)
