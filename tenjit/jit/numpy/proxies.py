"""What traced code holds in place of a real object, class, module or function.

A proxy has the special methods of the real class, and looks each up as Python would. Python code
that this leads to is traced. C code is run for real, unless `slots.py` knows what it does.
"""

import dis
import sys
import types
from abc import ABCMeta
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from tenjit.frontends.numpy.context import StandIn, current, is_tenjit, is_traced
from tenjit.jit.numpy import library
from tenjit.jit.numpy.attributes import bind, special
from tenjit.jit.numpy.containers import CONTAINERS, Items, Table
from tenjit.jit.numpy.script import MISSING
from tenjit.jit.numpy.state import State, real, real_type

_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul lshift rshift and or xor"
_OTHERS = """setattr delattr call len iter next reversed contains getitem setitem delitem enter exit
eq ne lt le gt ge hash repr str format bytes dir fspath get set delete bool int float complex index
round trunc floor ceil neg pos abs invert"""
_SPECIAL = [
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in _OTHERS.split()),
]


class Proxy(StandIn):
    __slots__ = ()
    _state_of: Callable[[Any], Any]

    def __getattribute__(self, name: str) -> Any:
        state, frame = type(self)._state_of(self), sys._getframe(1)
        if name == "__class__":
            if is_traced(frame) and not _is_matching(frame):
                return state.watcher.given(state.kind)
            return type(self) if is_tenjit(frame) else state.kind
        current()
        try:
            return library.narrowed(special(state, "__getattribute__")(name), frame)
        except AttributeError:
            if (hook := special(state, "__getattr__")) is MISSING:
                raise
        return hook(name)

    def _for_numpy(self) -> Any:
        state = type(self)._state_of(self)
        if isinstance(state, Items) and state.base is not set:
            return [*state.open()]
        if issubclass(state.kind, type):
            return state.source.value
        return self if state.kind in (types.FunctionType, partial) else NotImplemented


def _is_matching(frame: Any) -> bool:
    """Whether a `match` statement is asking for the class of its subject."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "MATCH_CLASS"


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        current()
        state = type(self)._state_of(self)
        if name == "__exit__":
            state.watcher.habits.add("catches")
        if (found := special(state, name)) is None:
            raise TypeError(f"{state.kind.__name__!r} object does not support {name}")
        if found is not MISSING:
            return found(*args, **kwargs)
        # The class has neither of these, but its proxy needs them.
        if name == "__radd__":
            return args[0] + state.open()
        if state.kind in CONTAINERS:
            return state.apply(name)
        return (length := special(state, "__len__")) is MISSING or length() > 0

    return method


@cache
def _proxy_type(names: tuple[str, ...], base: Any) -> Any:
    """One with the special methods `names`. `base` is `type`, or what `match` takes it for."""
    members: dict[str, Any] = {name: _forward(name) for name in names}
    if base is type:
        members |= {
            "_state_of": staticmethod(lambda proxy: type.__getattribute__(proxy, "_state")),
            "__new__": _derive,
            "__instancecheck__": lambda cls, value: is_instance(value, cls),
            "__subclasscheck__": lambda cls, other: issubclass(real(other), real(cls)),
        }
        return type("Proxy", (Proxy, type), members)
    kind: Any = type("Proxy", (Proxy,), members | {"__slots__": ("_state", "__dict__")})
    kind._state_of = staticmethod(vars(kind)["_state"].__get__)
    return base.register(kind) if base else kind


def _derive(_: type, name: str, bases: Any, members: dict[str, Any], **options: Any) -> Any:
    """A `class` statement with a proxy among its bases."""

    def create(bases: tuple[type, ...], members: dict[str, Any]) -> type:
        return types.new_class(name, bases, options, lambda namespace: namespace.update(members))

    return current().outside(create, (bases, members), {})


def new_proxy(state: State) -> Any:
    kind = state.kind
    extra = {"__bool__", "__radd__"} if isinstance(state, Items) else {"__bool__"}
    known = extra.union(*map(vars, kind.__mro__))
    names = tuple(name for name in _SPECIAL if name in known)
    if issubclass(kind, type):
        name = state.source.value.__name__
        return type.__new__(_proxy_type(names, type), name, (), {"_state": state})
    made = _proxy_type(names, next((x for x in (Mapping, Sequence) if issubclass(kind, x)), None))
    vars(made)["_state"].__set__(proxy := object.__new__(made), state)
    if not isinstance(state, Table):
        state.inbox = object.__getattribute__(proxy, "__dict__")
    return proxy


def is_instance(value: Any, classes: Any) -> bool:
    if type(classes) is types.UnionType:
        classes = classes.__args__
    if type(classes) is tuple:
        return any(is_instance(value, entry) for entry in classes)
    kind, wanted = real_type(value), real(classes)
    if kind is type(value):
        return isinstance(value, wanted)
    rule = getattr(type(wanted), "__instancecheck__", None)
    if isinstance(wanted, type) and rule not in (type.__instancecheck__, ABCMeta.__instancecheck__):
        return current().outside(isinstance, (value, classes), {})
    return issubclass(kind, wanted)


def shadow(watcher: Any, kind: Any) -> Any:
    """A named tuple is no proxy, so this subclass leads its own methods to traced code."""

    def member(name: str) -> property:
        return property(lambda self: bind(watcher.lookup(kind, name), self, kind))

    if not library.has_methods(kind):
        return kind
    members = {
        name: member(name)
        for base in kind.__mro__[:-2]
        for name, value in vars(base).items()
        if name != "__new__" and (library.is_own_code(value) or not name.startswith("_"))
        if name not in kind._fields
    }
    return type(kind.__name__, (kind,), members | {"__slots__": (), "real_type": kind})
