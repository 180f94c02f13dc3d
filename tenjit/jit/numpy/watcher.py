"""The watcher, which stands between traced code and the real program.

Each real value reaches the trace through `Watcher.wrap`, which adds a guard and returns a constant,
a tracer or a proxy. So the trace depends on nothing that the guards do not check.
"""

import types
import weakref
from collections import Counter
from typing import Any

import numpy as np

from tenjit.dialect.types import ELEMENT_TYPES
from tenjit.frontends.numpy.quantized_array import QuantizedArray
from tenjit.jit.arguments import ARRAYS, is_named_tuple
from tenjit.jit.numpy import generators, library
from tenjit.jit.numpy.calls import BUILTINS, CMethod
from tenjit.jit.numpy.containers import CONTAINERS, state_for
from tenjit.jit.numpy.flow.frame import Frame
from tenjit.jit.numpy.guards import MISSING, ValueSource
from tenjit.jit.numpy.inputs import GuardedTrace
from tenjit.jit.numpy.proxies import named_tuple_proxy, new_proxy
from tenjit.jit.numpy.state import C_METHOD_TYPES, NUMBER_TYPES, BaseWatcher, ObjectState

#: The classes whose bound methods are followed to the instance.
_HAVE_METHODS = *CONTAINERS, np.ufunc, np.ndarray, str
#: Tuples are wrapped item by item up to this depth, and tuples of constants up to this length.
_MAX_TUPLE = 32


class Watcher(BaseWatcher):
    new_proxy = staticmethod(new_proxy)

    def __init__(self, trace: GuardedTrace, package: str) -> None:
        super().__init__(trace, package)
        #: Whether an array has been reached through a library's object, an import or a cache.
        self.has_library_arrays = False
        #: The containers that a live trace made, and that real code has been given too, by `id`.
        self.shared: dict[int, Any] = {}
        self._names: Counter[str] = Counter()

    def wrap(self, source: ValueSource, static: bool = False, depth: int = 0) -> Any:
        """Guard a real value, and return what traced code sees in its place. If `static`, a number
        stays a constant however often it changes."""
        value, variable, guards = source.value, source.variable, self.guards
        kind = type(value)
        if self.trace.is_in_region:  # What is read once serves the whole trace.
            with self.trace.outermost():
                return self.wrap(source, static, depth)
        if kind is Frame:  # Of a function that an earlier trace made.
            return guards.require_equal(source)
        if kind in NUMBER_TYPES:
            return self.trace.number(self._renamed(source), static)
        if value is MISSING:
            guards.require_same(variable, value)
            return value
        is_short = kind is tuple and len(value) <= _MAX_TUPLE and not static
        if not is_short and library.is_constant(value):
            return guards.require_equal(source)
        if id(value) in self.shared:
            return value
        if (seen := self.seen.get(id(value))) is not None:
            self.touch(seen)
            first = seen.source if isinstance(seen, ObjectState) else seen.origin
            guards.require_alias(source, first)
            return seen.proxy if isinstance(seen, ObjectState) else seen
        if (generator := generators.stand_in(self, source)) is not MISSING:
            return generator
        if (pure := BUILTINS.get(id(value)) or library.stand_in(value)) is not MISSING:
            guards.require_same(variable, value)
            if library.has_hidden_state(value):
                self.trace.go_live()
            return pure
        if kind in C_METHOD_TYPES or issubclass(kind, type | types.ModuleType):
            guards.require_same(variable, value)
            return CMethod(value) if kind in C_METHOD_TYPES else state_for(self, source).proxy
        guards.require(f"type({variable}) is {guards.constant(kind)}")

        def part(expression: str, value: Any, suffix: str = "") -> Any:
            inner = guards.read(f"{variable}{expression}", value, source.name + suffix)
            return self.wrap(inner, static, depth + 1)

        if kind in ARRAYS and value.dtype.newbyteorder("=") in ELEMENT_TYPES:
            owners = tuple(f"{name}." for name in self.library_names)
            self.has_library_arrays |= f"{source.name}.".startswith(owners)
            return self.register(self.trace.array(self._renamed(source)))
        if kind is QuantizedArray:
            guards.require(f"{variable} is {guards.constant(weakref.ref(value))}()")
            traced = value._traced()
            traced.origin = source
            return self.register(traced)
        if kind is types.MethodType:
            owner = self.wrap(guards.read(f"{variable}.__self__", value.__self__, source.name))
            return types.MethodType(part(".__func__", value.__func__), owner)
        if kind is types.BuiltinMethodType and type(value.__self__) in _HAVE_METHODS:
            return getattr(part(".__self__", value.__self__), part(".__name__", value.__name__))
        if depth < _MAX_TUPLE and (kind is tuple or is_named_tuple(kind)):
            guards.require(f"len({variable}) == {len(value)}")
            names = getattr(kind, "_fields", range(len(value)))
            items = [part(f"[{n}]", item, f".{names[n]}") for n, item in enumerate(value)]
            return tuple.__new__(named_tuple_proxy(self, kind), items)
        return state_for(self, source).proxy

    def _renamed(self, source: ValueSource) -> ValueSource:
        """Make the source's name unique: two closures may each have a variable of one name."""
        self._names[source.name] += 1
        source.name += f"_{count}" if (count := self._names[source.name]) > 1 else ""
        return source

    def register(self, traced: Any) -> Any:
        """Make `traced` the one tracer of its real array."""
        self.seen[id(traced.origin.value)] = self.touched[id(traced)] = traced
        return traced

    def finish_guards(self) -> None:
        """Guard that distinct objects stay distinct, if the function could tell the difference."""
        if self.mutated() or "compares_identity" in self.traits:
            for variables in self.variables_by_class.values():
                if len(variables) > 1:
                    ids = ", ".join(f"id({variable})" for variable in variables)
                    self.guards.require(f"len({{{ids}}}) == {len(variables)}")
