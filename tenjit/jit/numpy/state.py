"""What a trace knows of a real object: the parts that it has read, and its pending writes.

A trace never changes a real object. It records each write, answers later reads from that record,
and leaves the writes to be replayed after the graph has run.
"""

from __future__ import annotations

import types
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tenjit.dialect.types import COMPLEXES, NUMBERS
from tenjit.frontends.numpy.context import ACTIVE, StandIn
from tenjit.jit.numpy.guards import MISSING, ValueSource
from tenjit.jit.numpy.inputs import GuardedTrace
from tenjit.jit.numpy.library import is_constant, is_users, original

NUMBER_TYPES = {int, float, complex, *(dtype.type for dtype in (*NUMBERS, *COMPLEXES))}
C_METHOD_TYPES = types.MethodDescriptorType, types.WrapperDescriptorType
CELL_CONTENT = vars(types.CellType)["cell_contents"]


class BaseWatcher:
    """The states of all the objects that one trace has reached.

    `Watcher` adds `wrap` and `new_proxy`, which need the files that build on this one.
    """

    def __init__(self, trace: GuardedTrace, package: str) -> None:
        """`package` is that of the jitted function."""
        self.trace, self.guards, self._package = trace, trace.guards, package
        #: The state or the tracer of each real object, by the object's `id`.
        self.seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: The states and tracers that may hold reads or writes, and so have to stay alive.
        self.touched: dict[int, Any] = {}
        #: The state of each closure variable, by the `id` of its copy.
        self.cells: dict[int, CellState] = {}
        #: The state of each module's globals, by their `id`.
        self.globals: dict[int, Any] = {}
        #: The `library.traits` of all the code that has run.
        self.traits: set[str] = set()
        #: The names of the objects that belong to a library.
        self.library_names: set[str] = set()
        #: The guards' variables for the mutable objects of each class.
        self.variables_by_class: dict[type, list[str]] = defaultdict(list)
        self.call_depth = 0

    def wrap(self, source: ValueSource, static: bool = False) -> Any:
        raise NotImplementedError

    def new_proxy(self, state: ObjectState) -> Any:
        raise NotImplementedError

    def wrap_constant(self, value: Any, name: str = "") -> Any:
        """`wrap`, for a value that earlier guards have shown to be this very object."""
        return self.wrap(self.guards.constant_source(value, name))

    def guarded_call(
        self, function: Any, state: ObjectState | None, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Make a call that always returns the same, such as an import: now, and again in the
        guards. The real object of `state`, if there is one, is the first argument."""
        guards, token = self.guards, ACTIVE.set(None)
        owner = [state.source] if state else []
        rest = f"*{guards.constant(args)}", f"**{guards.constant(kwargs)}"
        again = guards.call(function, *(x.variable for x in owner), *rest)
        try:
            value = function(*(x.value for x in owner), *args, **kwargs)
        except Exception as error:
            kind = guards.constant(type(error))
            guards.lines += [f"try: {again}; return None", f"except {kind}: pass"]
            raise
        finally:
            ACTIVE.reset(token)
        name = getattr(value, "__name__", "") if type(value) is types.ModuleType else ""
        self.library_names.add(name := name or "cached")
        return self.wrap(guards.read(again, value, name))

    def touch(self, state: Any) -> None:
        self.touched[id(state)] = state

    def mutated(self) -> list[ObjectState]:
        """The states of the real objects that have pending writes."""
        for state in (*self.touched.values(), *self.cells.values(), *self.globals.values()):
            if isinstance(state, ObjectState):
                state.sync()
        states = (state for state in self.touched.values() if isinstance(state, ObjectState))
        return [state for state in states if state.pending and not state.is_new]

    def is_users(self, module: Any) -> bool:
        return is_users(module, self._package)


class ObjectState:
    """The reads and the pending writes of one object.

    An object that the trace itself made *is new*: its real counterpart is blank, and it needs no
    guards.
    """

    def __init__(self, watcher: BaseWatcher, source: ValueSource, base: Any = object) -> None:
        """`base` is the built-in class whose methods work on the object."""
        self.watcher, self.source, self.kind, self.base = watcher, source, type(source.value), base
        self.is_new = not source.variable
        #: For a function or a cell: the copy that traced code uses.
        self.copy: Any = None
        #: The state of its `__dict__`.
        self.namespace: Any = None
        #: Where Python stores the writes that bypass our hooks: `global`, `object.__setattr__`.
        self.raw_writes: dict[str, Any] = {}
        self.reset()

    def reset(self) -> None:
        #: By epoch and key: each write to replay, as a function and its further arguments.
        self.pending: dict[tuple[int, Any], tuple[Callable[..., Any], tuple[Any, ...]]] = {}
        self.reads: dict[Any, Any] = {}
        self.writes: dict[Any, Any] = {}
        self.epoch = 0

    @cached_property
    def proxy(self) -> Any:
        return self.watcher.new_proxy(self)

    def record(self, function: Any, *args: Any, key: Any = MISSING) -> None:
        """Add `function(object, *args)` to the pending writes.

        It replaces the last write with the same `key`, unless a write without a key, such as
        `clear`, came in between and so began a new epoch.
        """
        self.epoch += key is MISSING
        self.pending[self.epoch, key] = function, args
        self.watcher.touch(self)

    def read(self, key: Any, expression: str, value: Any, name: str, static: bool = False) -> Any:
        """What traced code sees for the part `key`. The guards read it by `expression`."""
        watcher = self.watcher
        if key not in self.reads:
            watcher.touch(self)
            if not self.is_new:
                value = watcher.wrap(watcher.guards.read(expression, value, name), static)
            self.reads[key] = value
        return self.reads[key]

    def write(self, key: Any, value: Any) -> None:
        """Have later reads of `key` see `value`. `record` makes the write real."""
        self.writes[key] = value
        self.watcher.touch(self)
        if type(old := self.reads.get(key)) in NUMBER_TYPES and old is not value:
            self.watcher.trace.rewritten.add(self.name_of(key))

    def name_of(self, key: Any) -> str:
        return label(self.source.name, key)

    def field(self, descriptor: Any) -> Any:
        """Read a part that a C descriptor holds, such as one of `__slots__`."""
        if descriptor in self.writes:
            return self.writes[descriptor]
        guards, value = self.watcher.guards, get_field(descriptor, self.source.value)
        expression = guards.call(get_field, guards.constant(descriptor), self.source.variable)
        return self.read(descriptor, expression, value, self.name_of(descriptor))

    def set_field(self, descriptor: Any, value: Any) -> None:
        self.write(descriptor, value)
        self.record(put_field, descriptor, value, key=descriptor)

    def sync(self) -> None:
        """Record the `raw_writes` as ordinary writes."""
        if written := [*self.raw_writes.items()]:
            self.raw_writes.clear()
            for name, value in written:
                self.watcher.wrap_constant(object.__setattr__)(self.proxy, name, value)


class CellState(ObjectState):
    """A closure variable. Python reads its copy with no hook, so `load` fills that beforehand."""

    def name_of(self, key: Any) -> str:
        return self.source.name

    def load(self) -> None:
        self.copy = types.CellType() if self.copy is None else self.copy
        put_field(self.copy, CELL_CONTENT, self.field(CELL_CONTENT))

    def sync(self) -> None:
        if (value := get_field(CELL_CONTENT, self.copy)) is not self.field(CELL_CONTENT):
            self.set_field(CELL_CONTENT, value)


def state_of(value: Any) -> Any:
    """The `ObjectState` behind a proxy, or else None."""
    reader = getattr(type(value), "_state_of", None) if issubclass(type(value), StandIn) else None
    return reader and reader(value)


def real(value: Any) -> Any:
    """The real object behind a proxy or a stand-in. Any other value is returned as it is."""
    return state.source.value if (state := state_of(value)) else original(value)


def real_type(value: Any) -> Any:
    """The class that `value` has outside the trace."""
    if state := state_of(value):
        return state.kind
    return value.real_type if hasattr(type(value), "real_type") else type(original(value))


def label(owner: str, key: Any) -> str:
    """The name of a part of `owner` in messages, such as `self.rate`."""
    is_plain = is_constant(key) and not hasattr(key, "__objclass__")
    part = key if is_plain else "item" if state_of(key) else getattr(key, "__name__", "item")
    return f"{owner}.{part}" if owner else str(part)


def get_field(descriptor: Any, owner: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):  # An empty slot, or an empty cell.
        return MISSING


def put_field(owner: Any, descriptor: Any, value: Any) -> None:
    if value is not MISSING:
        descriptor.__set__(owner, value)
    elif get_field(descriptor, owner) is not MISSING:
        descriptor.__delete__(owner)
