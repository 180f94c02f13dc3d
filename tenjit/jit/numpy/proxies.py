"""Proxies, which traced code holds in place of real objects, classes, modules and functions.

A proxy has the special methods of the real class, and looks each up as Python would. Python code
that this leads to is traced. C code is a graph break, unless `calls.py` emulates it. The second
half of this file is Python's attribute protocol, on states in place of objects.
"""

import dis
import functools
import sys
import types
from abc import ABCMeta
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from tenjit.frontends.numpy.context import StandIn, current, is_tenjit_code, is_traced_code
from tenjit.jit.numpy import library
from tenjit.jit.numpy.containers import CONTAINERS, DictState, ListState, class_member, namespace
from tenjit.jit.numpy.guards import MISSING
from tenjit.jit.numpy.library import is_built_in
from tenjit.jit.numpy.state import ObjectState, real, real_type, state_of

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
            if is_traced_code(frame) and not _is_matching(frame):
                return state.watcher.wrap_constant(state.kind)
            return type(self) if is_tenjit_code(frame) else state.kind
        current()
        try:
            found = special_method(state, "__getattribute__")(name)
            return library.unwrap_scalar_type(found, frame)
        except AttributeError:
            if (hook := special_method(state, "__getattr__")) is MISSING:
                raise
        return hook(name)

    def _for_numpy(self) -> Any:
        state = type(self)._state_of(self)
        if isinstance(state, ListState) and state.base is not set:
            return [*state.materialize()]
        if issubclass(state.kind, type):
            return state.source.value
        return self if state.kind in (types.FunctionType, partial) else NotImplemented


def _is_matching(frame: Any) -> bool:
    """Whether a `match` statement is asking for the class of its subject."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "MATCH_CLASS"


def _forward(name: str) -> Callable[..., Any]:
    """The special method `name` of a proxy, which calls that of the real class."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        current()
        state = type(self)._state_of(self)
        if name == "__exit__":
            state.watcher.traits.add("catches")
        if (found := special_method(state, name)) is None:
            raise TypeError(f"{state.kind.__name__!r} object does not support {name}")
        if found is not MISSING:
            return found(*args, **kwargs)
        # The class has neither of these, but its proxy needs them.
        if name == "__radd__":
            return args[0] + state.materialize()
        if state.kind in CONTAINERS:
            return state.apply(name)
        return (length := special_method(state, "__len__")) is MISSING or length() > 0

    return method


@cache
def _proxy_type(names: tuple[str, ...], base: Any) -> Any:
    """The class of the proxies that have the special methods `names`. `base` is `type` for the
    proxy of a class, or else `Mapping` or `Sequence` if `match` should take it for one."""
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
    """Run a `class` statement that has a proxy among its bases, as a graph break."""

    def create(bases: tuple[type, ...], members: dict[str, Any]) -> type:
        return types.new_class(name, bases, options, lambda body: body.update(members))

    return current().graph_break(create, (bases, members), {})


def new_proxy(state: ObjectState) -> Any:
    kind = state.kind
    extra = {"__bool__", "__radd__"} if isinstance(state, ListState) else {"__bool__"}
    defined = extra.union(*map(vars, kind.__mro__))
    names = tuple(name for name in _SPECIAL if name in defined)
    if issubclass(kind, type):
        name = state.source.value.__name__
        return type.__new__(_proxy_type(names, type), name, (), {"_state": state})
    made = _proxy_type(names, next((x for x in (Mapping, Sequence) if issubclass(kind, x)), None))
    vars(made)["_state"].__set__(proxy := object.__new__(made), state)
    if not isinstance(state, DictState):
        state.raw_writes = object.__getattribute__(proxy, "__dict__")
    return proxy


def is_instance(value: Any, classes: Any) -> bool:
    """`isinstance`, as it would answer for the real values."""
    if type(classes) is types.UnionType:
        classes = classes.__args__
    if type(classes) is tuple:
        return any(is_instance(value, entry) for entry in classes)
    kind, wanted = real_type(value), real(classes)
    if kind is type(value):
        return isinstance(value, wanted)
    rule = getattr(type(wanted), "__instancecheck__", None)
    if isinstance(wanted, type) and rule not in (type.__instancecheck__, ABCMeta.__instancecheck__):
        return current().graph_break(isinstance, (value, classes), {})
    return issubclass(kind, wanted)


def named_tuple_proxy(watcher: Any, kind: Any) -> Any:
    """The class that stands in for a named tuple class. Its instances are real tuples, and not
    proxies, so only a subclass can have their methods traced."""

    def member(name: str) -> property:
        return property(lambda self: bind(class_member(watcher, kind, name), self, kind))

    if kind is tuple or not library.has_methods(kind):
        return kind
    members = {
        name: member(name)
        for base in kind.__mro__[:-2]
        for name, value in vars(base).items()
        if name != "__new__" and (library.is_own_code(value) or not name.startswith("_"))
        if name not in kind._fields
    }
    return type(kind.__name__, (kind,), members | {"__slots__": (), "real_type": kind})


# Attributes

_SLOT, _GETSET = types.MemberDescriptorType, types.GetSetDescriptorType
#: The built-in classes whose computed attributes only read the instance.
_READ_PLAINLY = type, types.FunctionType, deque


def special_method(state: ObjectState, name: str) -> Any:
    """The bound method `name` as an operator finds it: in the class, never in the instance."""
    found = class_member(state.watcher, state.kind, name)
    return found if found is MISSING else bind(found, state.proxy, state.kind)


def bind(member: Any, instance: Any, owner: type) -> Any:
    """The descriptor protocol: `member` as an attribute of `instance`, or with None of `owner`."""
    if type(member) in (_SLOT, _GETSET):
        return member if instance is None else _field(member, instance)
    if not (state := state_of(member)):
        getter = getattr(type(member), "__get__", None)
        return getter(member, instance, owner) if getter else member
    kind, watcher = state.kind, state.watcher
    if kind is types.FunctionType:
        return member if instance is None else types.MethodType(member, instance)
    if kind is staticmethod:
        return member.__func__
    if kind is classmethod:
        return types.MethodType(member.__func__, watcher.wrap_constant(owner))
    if kind is property:
        return member if instance is None else _accessor(member.fget)(instance)
    if kind is functools.cached_property and instance is not None:  # Without its lock.
        return instance.__dict__.setdefault(member.attrname, member.func(instance))
    getter = special_method(state, "__get__")
    return member if getter is MISSING else getter(instance, watcher.wrap_constant(owner))


def _accessor(function: Any) -> Any:
    if function is None:
        raise AttributeError("the property does not allow this")
    return function


def _field(descriptor: Any, instance: Any) -> Any:
    """Read an attribute that a C descriptor holds."""
    if not (state := state_of(instance)):
        return descriptor.__get__(instance)
    name, holder = descriptor.__name__, descriptor.__objclass__
    if name == "__dict__" and holder is not type:
        return namespace(state).proxy
    if name == "__dict__" or not (type(descriptor) is _SLOT or holder in _READ_PLAINLY):
        return current().graph_break(getattr, (instance, name), {})
    if (value := state.field(descriptor)) is MISSING:
        raise _no_attribute(state, name)
    return value


def _no_attribute(state: ObjectState, name: str) -> AttributeError:
    return AttributeError(f"{state.kind.__name__!r} object has no attribute {name!r}")


def _is_data_descriptor(member: Any) -> bool:
    if state := state_of(member):
        return class_member(state.watcher, state.kind, "__set__") is not MISSING
    return hasattr(type(member), "__set__")


def _own(state: ObjectState, name: str) -> Any:
    """The attribute `name` in the object's own `__dict__`, or `MISSING`."""
    if issubclass(state.kind, type):
        found = class_member(state.watcher, state.source.value, name)
        return found if found is MISSING else bind(found, None, state.source.value)
    return namespace(state).get(name) if state.kind.__dictoffset__ else MISSING


def get_attribute(state: ObjectState, name: str) -> Any:
    """`object.__getattribute__`."""
    state.sync()
    watcher, value = state.watcher, state.source.value
    member = class_member(watcher, state.kind, name)
    if not _is_data_descriptor(member) and (own := _own(state, name)) is not MISSING:
        return own
    if member is not MISSING:
        return bind(member, state.proxy, state.kind)
    if issubclass(state.kind, types.ModuleType) and "__getattr__" in vars(value):
        if watcher.is_users(value.__name__):
            return _own(state, "__getattr__")(name)
        return watcher.guarded_call(getattr, state, name)  # A library imports its parts when asked.
    raise _no_attribute(state, name)


def set_attribute(state: ObjectState, name: str, value: Any = MISSING) -> None:
    """`object.__setattr__`, or without a value `object.__delattr__`."""
    state.sync()
    watcher, proxy, deletes = state.watcher, state.proxy, value is MISSING
    member, given = class_member(watcher, state.kind, name), () if deletes else (value,)
    is_class = issubclass(state.kind, type)
    real_store = getattr(type if is_class else object, "__delattr__" if deletes else "__setattr__")
    if type(member) is _SLOT and not is_built_in(member.__objclass__):
        if deletes:
            _field(member, proxy)  # It has to be there.
        state.set_field(member, value)
    elif type(member) in (_SLOT, _GETSET) or is_built_in(state.source.value):
        current().graph_break(real_store, (proxy, name, *given), {})
    elif real_type(member) is property:
        _accessor(member.fdel if deletes else member.fset)(proxy, *given)
    elif _is_data_descriptor(member):
        (member.__delete__ if deletes else member.__set__)(proxy, *given)
    elif not state.kind.__dictoffset__ or (deletes and namespace(state).get(name) is MISSING):
        raise _no_attribute(state, name)
    elif is_class:
        namespace(state).write(name, value)
        state.record(real_store, name, *given)
    else:
        namespace(state).set(name, value)
