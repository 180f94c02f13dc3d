"""The states of lists, dicts and their like, and of the namespaces of objects and classes.

A container is read item by item, so that what a function never looks at needs no guard. A method
that needs all the items *materializes* the container, and then works on a copy.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterator
from types import CellType, MappingProxyType, ModuleType
from typing import Any

from tenjit.frontends.numpy.tracers import SymInt
from tenjit.jit.numpy.guards import MISSING, ValueSource
from tenjit.jit.numpy.library import is_built_in, is_constant, original, stand_in
from tenjit.jit.numpy.state import C_METHOD_TYPES, BaseWatcher, CellState, ObjectState, state_of

#: The methods that are replayed as they were called.
_REPLAYED = {
    *("append", "appendleft", "insert", "pop", "popleft", "popitem", "clear", "reverse", "rotate"),
    *("move_to_end", "add", "discard", "__delitem__"),
}
#: The methods that are replayed by writing the content that they leave.
_REWRITING = {
    *("sort", "remove", "extendleft", "update", "__setitem__", "__imul__", "__init__", "__ior__"),
    *("__iand__", "__isub__", "__ixor__", "difference_update", "intersection_update"),
    "symmetric_difference_update",
}
#: The numbers in a longer container never become inputs.
_MAX_INPUTS = 32


def _refill(container: Any, base: Any, items: list[Any]) -> None:
    base.clear(container)
    (base.update if base is set else base.extend)(container, items)


class ContainerState(ObjectState):
    def reset(self) -> None:
        super().reset()
        #: The copy, once the container is materialized.
        self.content: Any = None

    def _call(self, method: Any, *arguments: str) -> str:
        return self.watcher.guards.call(method, self.source.variable, *arguments)

    def apply(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the built-in class's method `name`. If there is an `_on_name` here, that is tried
        first, and avoids materializing unless it returns `NotImplemented`."""
        self.sync()
        shortcut = getattr(self, f"_on_{name.strip('_')}", None)
        if shortcut and (result := shortcut(*args, **kwargs)) is not NotImplemented:
            return result
        content = self.materialize()
        if name not in _REPLAYED and name not in ("__setitem__", "__contains__"):
            args = tuple(map(materialized, args))
        result = getattr(content, name)(*args, **kwargs)
        if name in _REPLAYED and not kwargs:
            self.record(getattr(self.base, name), *args)
        elif name in _REPLAYED or name in _REWRITING:
            self._rewrite()
        return self.proxy if result is content else result

    def materialize(self) -> Any:
        """A built-in container of what traced code sees for each item, after the pending writes."""
        self.sync()
        if self.content is None:
            self.watcher.touch(self)
            self.content = self._copy()
            for function, args in self.pending.values():
                function(self.content, *args)
        return self.content

    def _copy(self) -> Any:
        raise NotImplementedError

    def _rewrite(self) -> None:
        """Record a write that gives the real container all of the copy's content."""
        raise NotImplementedError

    def _measure(self, key: str, function: type | None = None, static: bool = False) -> Any:
        """Read the real length, or `function` of it, under a guard."""
        length, expression = self.base.__len__(self.source.value), self._call(self.base.__len__)
        if function:
            length, expression = function(length), self.watcher.guards.call(function, expression)
        return self.read((MISSING, key), expression, length, f"len({self.source.name})", static)

    def _members(self) -> tuple[Any, ...]:
        """The keys of a dict, or the members of a set."""
        members = tuple(self.base.__iter__(self.source.value))
        expression = f"tuple({self._call(self.base.__iter__)})"
        return self.read((MISSING, "keys"), expression, members, self.name_of("keys"), True)

    def _on_bool(self) -> bool:
        if self.content is None and not self.pending:
            return self._measure("any", bool)
        return bool(self.materialize())


def materialized(value: Any) -> Any:
    state = state_of(value)
    return state.materialize() if isinstance(state, ContainerState) else value


class DictState(ContainerState):
    """A dict, or the namespace of an object, a class or a module."""

    def sync(self) -> None:
        if len(self.raw_writes) > 2:  # Beyond `__name__` and `__builtins__`.
            written = {name: self.raw_writes.pop(name) for name in [*self.raw_writes][2:]}
            self._on_update(written)

    def get(self, key: Any) -> Any:
        self.sync()
        key = int(key) if isinstance(key, SymInt) else key
        if self.content is None and key in self.writes:
            return self.writes[key]
        if self.content is None and (found := self._stored(key)) is not NotImplemented:
            return found
        return self.materialize().get(key, MISSING)

    def _stored(self, key: Any, static: bool = False) -> Any:
        """Read one key of the real dict. `NotImplemented` if the guards cannot name that key."""
        guards, state = self.watcher.guards, state_of(key)
        if key in self.reads:
            return self.reads[key]
        if state and not state.is_new:
            real, variable = state.source.value, state.source.variable
        elif not state and (is_constant(key) or stand_in(original(key)) is not MISSING):
            real = original(key)
            variable = guards.constant(real)
        else:
            return NotImplemented
        value, table = self.base.get(self.source.value, real, MISSING), self.source.variable
        expression = f"{table}[{variable}]"
        if self.kind is not self.base:
            expression = self._call(self.base.get, variable, guards.constant(MISSING))
        elif value is MISSING:
            if not self.is_new:
                self.watcher.guards.require(f"{variable} not in {table}")
            return value
        return self.read(key, expression, value, self.name_of(real), static)

    def set(self, key: Any, value: Any) -> None:
        """Write an item, or delete it if `value` is `MISSING`."""
        self.sync()
        key = int(key) if isinstance(key, SymInt) else key
        self.write(key, value)
        if value is MISSING:
            self.record(self.base.__delitem__, key)
            if self.content is not None:
                del self.content[key]
            return
        self.record(self.base.__setitem__, key, value, key=key)
        if self.content is not None:
            self.content[key] = value

    def _copy(self) -> Any:
        keys = self._members()
        copy: dict[Any, Any] = OrderedDict() if self.base is OrderedDict else {}
        for key, real in zip(keys, self.base.__iter__(self.source.value)):
            if (value := self._stored(key, len(keys) > _MAX_INPUTS)) is NotImplemented:
                expression = f"[*{self._call(self.base.values)}][{len(copy)}]"
                value = self.base.get(self.source.value, real)
                value = self.read(key, expression, value, self.name_of(len(copy)))
            copy[key] = value
        return copy

    def _rewrite(self) -> None:
        self.record(self.base.clear)
        for key, value in [*self.content.items()]:
            self.set(key, value)

    def _on_get(self, key: Any, default: Any = None) -> Any:
        return default if (value := self.get(key)) is MISSING else value

    def _on_contains(self, key: Any) -> bool:
        return self.get(key) is not MISSING

    def _on_getitem(self, key: Any) -> Any:
        if (value := self.get(key)) is not MISSING:
            return value
        if (missing := class_member(self.watcher, self.kind, "__missing__")) is MISSING:
            raise KeyError(key)
        return missing(self.proxy, key)

    _on_setitem = set

    def _on_setdefault(self, key: Any, default: Any = None) -> Any:
        if self.get(key) is MISSING:
            self.set(key, default)
        return self.get(key)

    def _on_pop(self, key: Any, default: Any = MISSING) -> Any:
        if (value := self.get(key)) is not MISSING:
            self.set(key, MISSING)
        elif default is MISSING:
            raise KeyError(key)
        return default if value is MISSING else value

    def _on_delitem(self, key: Any) -> None:
        self._on_pop(key)

    def _on_update(self, /, *others: Any, **more: Any) -> None:
        for key, value in dict(*others, **more).items():
            self.set(key, value)

    _on_init = _on_update

    def _on_ior(self, other: Any) -> Any:
        self._on_update(other)
        return self.proxy


class ListState(ContainerState):
    """A list, a deque or a set. Until it is materialized, its only pending writes are appends."""

    def _item(self, index: int, static: bool = False) -> Any:
        value = self.base.__getitem__(self.source.value, index)
        expression = self._call(self.base.__getitem__, str(index))
        return self.read(index, expression, value, self.name_of(index), static)

    def _copy(self) -> Any:
        if self.base is set:
            return set(self._members())
        length = self._measure("length", static=True)
        has_varied = self.watcher.trace.history.has_varied(f"len({self.source.name})")
        static = length > _MAX_INPUTS or has_varied
        items = [self._item(index, static) for index in range(length)]
        return items if self.base is list else deque(items, self.field(vars(deque)["maxlen"]))

    def _rewrite(self) -> None:
        self.record(_refill, self.base, [*self.content])

    def _on_append(self, value: Any) -> None:
        if self.content is not None:
            self.content.append(value)
        self.record(self.base.append, value)

    def _on_add(self, value: Any) -> Any:
        if self.content is not None or self.base is not set:
            return NotImplemented
        hash(value)
        return self.record(set.add, value)

    def _on_extend(self, values: Any) -> None:
        for value in [*values]:
            self._on_append(value)

    def _on_iadd(self, values: Any) -> Any:
        self._on_extend(values)
        return self.proxy

    def _is_lazy(self) -> bool:
        has_stable_indices = self.base is list or (self.base is deque and not self.pending)
        return self.content is None and has_stable_indices

    def _on_len(self) -> Any:
        return self._measure("size") + len(self.pending) if self._is_lazy() else NotImplemented

    def _on_bool(self) -> bool:
        return (self._is_lazy() and bool(self.pending)) or super()._on_bool()

    def _on_getitem(self, index: Any) -> Any:
        if not (self._is_lazy() and isinstance(index, int | SymInt)):
            return NotImplemented
        index, appended = int(index), [args[0] for _, args in self.pending.values()]
        if -len(appended) <= index < 0:
            return appended[index]
        index += len(appended) * (index < 0)
        length = self.base.__len__(self.source.value)
        return self._item(index) if -length <= index < length else NotImplemented

    def _on_setitem(self, index: Any, value: Any) -> Any:
        if isinstance(index, slice):
            return NotImplemented
        self.materialize()[index] = value
        self.write(int(index), value)
        return self.record(self.base.__setitem__, int(index), value)

    def _on_iter(self) -> Any:
        def items(real: list[Any]) -> Iterator[Any]:
            """Go by position, as the list may change meanwhile, and may outlast the trace."""
            for index in itertools.count():
                try:
                    is_over = self.source.value is None
                    item = real[index] if is_over else self.apply("__getitem__", index)
                except IndexError:
                    return
                yield item

        self.materialize()
        return items(self.source.value) if self.base is list else NotImplemented


#: The state for each built-in container, subclasses first.
CONTAINERS: dict[type, type[ContainerState]] = {
    **dict.fromkeys([OrderedDict, dict, MappingProxyType], DictState),
    **dict.fromkeys([list, deque, set], ListState),
}


def state_for(watcher: BaseWatcher, source: ValueSource) -> Any:
    """The one state of a real object, which is made when the trace first reaches it."""
    value, kind = source.value, type(source.value)
    if (state := watcher.seen.get(id(value))) is not None:
        watcher.guards.require_alias(source, state.source)
        return state
    base = next((base for base in CONTAINERS if issubclass(kind, base)), object)
    make = CellState if kind is CellType else CONTAINERS.get(base, ObjectState)
    watcher.seen[id(value)] = state = make(watcher, source, base)
    watcher.touch(state)
    module = value.__name__ if issubclass(kind, ModuleType) else kind.__module__
    is_plain = base is not object or module in ("builtins", "types", "numpy")
    if source.name and not (is_plain or watcher.is_users(module)):
        watcher.library_names.add(source.name)
    if source.variable and not issubclass(kind, type | ModuleType):
        watcher.variables_by_class[kind].append(source.variable)
    return state


def new_object(watcher: BaseWatcher, blank: Any) -> Any:
    """The state of an object that traced code is making. A live trace treats it as any other."""
    variable = "made" if watcher.trace.is_live else ""
    return state_for(watcher, watcher.guards.source(blank, variable, type(blank).__name__))


def namespace(state: ObjectState) -> DictState:
    """The state of an object's `__dict__`."""
    if state.namespace is not None:
        return state.namespace
    guards, kind = state.watcher.guards, state.kind
    value, variable, name = state.source.value, state.source.variable, state.source.name
    if issubclass(kind, type):
        source = guards.constant_source(vars(value), value.__name__)
        state.namespace = DictState(state.watcher, source, MappingProxyType)
        return state.namespace
    members = object.__getattribute__(value, "__dict__")
    if issubclass(kind, ModuleType):
        source = guards.constant_source(members, name)
    elif state.is_new:
        source = guards.source(members, "", name)
    elif type(kind.__getattribute__) in C_METHOD_TYPES:
        source = guards.read(f"{variable}.__dict__", members, name)
    else:
        source = guards.read(f"object.__getattribute__({variable}, '__dict__')", members, name)
    state.namespace = state_for(state.watcher, source)
    return state.namespace


def class_member(watcher: BaseWatcher, kind: type, name: str, after: type | None = None) -> Any:
    """The unbound member `name` of a class or its bases. With `after`, as `super` finds it."""
    guards, order = watcher.guards, kind.__mro__
    if not is_built_in(kind):
        guards.require_same(f"{guards.constant(kind)}.__mro__", order)
    for base in order[order.index(after) + 1 :] if after else order:
        if is_built_in(base):
            found = watcher.wrap_constant(vars(base)[name]) if name in vars(base) else MISSING
        else:
            found = namespace(state_for(watcher, guards.constant_source(base))).get(name)
        if found is not MISSING:
            return found
    return MISSING
