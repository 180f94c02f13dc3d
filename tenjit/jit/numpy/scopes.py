"""The globals and builtins that the copy of a function runs with."""

from __future__ import annotations

import builtins
import re
import sys
import traceback
from functools import partial
from typing import TYPE_CHECKING, Any

from tenjit.frontends.numpy.context import current, is_tenjit, is_traced
from tenjit.frontends.numpy.values import Symbolic, Traced
from tenjit.jit.numpy.attributes import bind, special
from tenjit.jit.numpy.containers import Items, Table
from tenjit.jit.numpy.library import Wrapper, narrowed
from tenjit.jit.numpy.proxies import is_instance
from tenjit.jit.numpy.script import MISSING
from tenjit.jit.numpy.state import real, real_type, state_of

if TYPE_CHECKING:
    from tenjit.jit.numpy.watcher import Watcher


class Scope(dict[str, Any]):
    """The builtins of a copy. Its globals are empty, so every name is looked up here."""

    def __init__(self, table: Table, is_users: bool) -> None:
        super().__init__(__import__=self._import, __build_class__=builtins.__build_class__)
        self.table, self.is_users = table, is_users
        table.inbox.update(__name__=table.source.value.get("__name__"), __builtins__=self)

    def __missing__(self, name: str) -> Any:
        watcher = _watcher()
        if _is_handling_our_fault():  # An `except` clause is looking up its class.
            watcher.tracing.go_live()
        if (value := self.table.get(name)) is MISSING:
            value = watcher.functions.scope(vars(builtins)).table.get(name)
        if value is MISSING:
            raise KeyError(name)
        return narrowed(value, sys._getframe(1))

    def _import(
        self, name: str, _: Any = None, __: Any = None, parts: Any = (), level: int = 0
    ) -> Any:
        package = {key: self.table.source.value.get(key) for key in ("__package__", "__name__")}
        return self.table.watcher.repeat(__import__, None, name, package, None, parts, level)


def _is_handling_our_fault() -> bool:
    """Whether real code has rejected a stand-in, where it might have taken the real value."""
    error = sys.exception()
    if type(error) is not TypeError or error is _watcher().tracing.handled:
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_library = not (is_traced(frame) or is_tenjit(frame))
    return is_library or bool(re.search(r"\b(Proxy|Traced|_Number|Size|_Function)\b", str(error)))


def _watcher() -> Watcher:
    return current().watcher  # type: ignore[attr-defined]


class _Type(Wrapper, type):
    def __call__(cls, value: Any, *rest: Any) -> Any:
        if rest:
            return type(value, *rest)
        kind = real_type(value)
        if kind is type(value):
            return cls if kind is type else kind
        return narrowed(_watcher().given(kind), sys._getframe(1))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Super:
    def __init__(self, *given: Any) -> None:
        if not given:
            frame = sys._getframe(1)
            given = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        self.given = given

    def __getattribute__(self, name: str) -> Any:
        after, instance = object.__getattribute__(self, "given")
        if name == "__class__" or not (state := state_of(instance)):
            return getattr(super(real(after), instance), name) if name != "__class__" else _Super
        is_class = issubclass(state.kind, type) and issubclass(state.source.value, real(after))
        owner = state.source.value if is_class else state.kind
        if (member := state.watcher.lookup(owner, name, real(after))) is MISSING:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        return bind(member, None if is_class else instance, owner)


def _len(value: Any) -> Any:
    """Unlike the builtin, it can give a symbol."""
    if isinstance(value, Traced) and value.ndim:
        return value.shape[0]
    state = state_of(value)
    return special(state, "__len__")() if isinstance(state, Items) else len(value)


def _hasattr(value: Any, name: str) -> bool:
    return name in dir(value.real_type) if isinstance(value, Symbolic) else hasattr(value, name)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    if isinstance(value, Symbolic) and not _hasattr(value, name):
        return getattr(object(), name, *default)
    if name == "__class__":
        return _TYPE(value)
    return getattr(value, name, *default)


def _vars(*value: Any) -> Any:
    return value[0].__dict__ if value else sys._getframe(1).f_locals


def _evaluate(function: Any, code: Any, /, *scopes: Any, **more: Any) -> Any:
    """`eval` or `exec`. Given other globals, the code would have the real builtins."""
    if (scopes and scopes[0] is not None) or more:
        return current().outside(function, (code, *scopes), more)
    frame = sys._getframe(1)
    return function(code, frame.f_globals, *(scopes[1:] or [frame.f_locals]))


def _issubclass(kind: Any, classes: Any) -> bool:
    entries = classes if type(classes) is tuple else (classes,)
    return issubclass(real(kind), tuple(map(real, entries)))


_TYPE: Any = type.__new__(_Type, "type", (), {"__original__": type})

#: By the `id` of the builtin.
BUILTINS: dict[int, Any] = {
    id(isinstance): is_instance,
    id(issubclass): _issubclass,
    id(type): _TYPE,
    id(super): _Super,
    id(len): _len,
    id(hasattr): _hasattr,
    id(getattr): _getattr,
    id(vars): _vars,
    id(eval): partial(_evaluate, eval),
    id(exec): partial(_evaluate, exec),
    id(globals): lambda: sys._getframe(1).f_builtins.table.proxy,  # type: ignore[attr-defined]
}
#: The builtin for the `id` of each.
ORIGINALS = {id(BUILTINS[id(x)]): x for x in vars(builtins).values() if id(x) in BUILTINS}
