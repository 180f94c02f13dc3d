"""Python's rules for attributes, over watched state: descriptors, instances and classes."""

import functools
import types
from collections import deque
from typing import Any

from tenjit.frontends.numpy.context import current
from tenjit.jit.numpy.library import is_built_in
from tenjit.jit.numpy.script import MISSING
from tenjit.jit.numpy.state import State, real_type, state_of

_SLOT, _GETSET = types.MemberDescriptorType, types.GetSetDescriptorType
#: The built-in classes whose computed attributes only read the instance.
_READ_PLAINLY = type, types.FunctionType, deque


def special(state: State, name: str) -> Any:
    """A method as Python finds it for an operator: in the class alone."""
    found = state.watcher.lookup(state.kind, name)
    return found if found is MISSING else bind(found, state.proxy, state.kind)


def bind(member: Any, instance: Any, owner: type) -> Any:
    """What a class's `member` is as an attribute of `instance`, or with None of the class."""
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
        return types.MethodType(member.__func__, watcher.given(owner))
    if kind is property:
        return member if instance is None else _accessor(member.fget)(instance)
    if kind is functools.cached_property and instance is not None:  # Without its lock.
        return instance.__dict__.setdefault(member.attrname, member.func(instance))
    getter = special(state, "__get__")
    return member if getter is MISSING else getter(instance, watcher.given(owner))


def _accessor(function: Any) -> Any:
    if function is None:
        raise AttributeError("the property does not allow this")
    return function


def _field(descriptor: Any, instance: Any) -> Any:
    if not (state := state_of(instance)):
        return descriptor.__get__(instance)
    name, holder = descriptor.__name__, descriptor.__objclass__
    if name == "__dict__" and holder is not type:
        return state.watcher.attributes(state).proxy
    if name == "__dict__" or not (type(descriptor) is _SLOT or holder in _READ_PLAINLY):
        return current().outside(getattr, (instance, name), {})
    if (value := state.field(descriptor)) is MISSING:
        raise _no_attribute(state, name)
    return value


def _no_attribute(state: State, name: str) -> AttributeError:
    return AttributeError(f"{state.kind.__name__!r} object has no attribute {name!r}")


def _is_data_descriptor(member: Any) -> bool:
    if state := state_of(member):
        return state.watcher.lookup(state.kind, "__set__") is not MISSING
    return hasattr(type(member), "__set__")


def _own(state: State, name: str) -> Any:
    if issubclass(state.kind, type):
        found = state.watcher.lookup(state.source.value, name)
        return found if found is MISSING else bind(found, None, state.source.value)
    return state.watcher.attributes(state).get(name) if state.kind.__dictoffset__ else MISSING


def load(state: State, name: str) -> Any:
    """`object.__getattribute__`."""
    state.settle()
    watcher, value = state.watcher, state.source.value
    member = watcher.lookup(state.kind, name)
    if not _is_data_descriptor(member) and (own := _own(state, name)) is not MISSING:
        return own
    if member is not MISSING:
        return bind(member, state.proxy, state.kind)
    if issubclass(state.kind, types.ModuleType) and "__getattr__" in vars(value):
        if watcher.is_users(value.__name__):
            return _own(state, "__getattr__")(name)
        return watcher.repeat(getattr, state, name)  # A library imports its parts when asked.
    raise _no_attribute(state, name)


def store(state: State, name: str, value: Any = MISSING) -> None:
    """`object.__setattr__`, or without a value `object.__delattr__`."""
    state.settle()
    watcher, proxy, deletes = state.watcher, state.proxy, value is MISSING
    member, given = watcher.lookup(state.kind, name), () if deletes else (value,)
    is_class = issubclass(state.kind, type)
    real_store = getattr(type if is_class else object, "__delattr__" if deletes else "__setattr__")
    if type(member) is _SLOT and not is_built_in(member.__objclass__):
        if deletes:
            _field(member, proxy)  # It has to be there.
        state.set_field(member, value)
    elif type(member) in (_SLOT, _GETSET) or is_built_in(state.source.value):
        current().outside(real_store, (proxy, name, *given), {})
    elif real_type(member) is property:
        _accessor(member.fdel if deletes else member.fset)(proxy, *given)
    elif _is_data_descriptor(member):
        (member.__delete__ if deletes else member.__set__)(proxy, *given)
    elif not state.kind.__dictoffset__ or (
        deletes and watcher.attributes(state).get(name) is MISSING
    ):
        raise _no_attribute(state, name)
    elif is_class:
        watcher.attributes(state).write(name, value)
        state.record(real_store, name, *given)
    else:
        watcher.attributes(state).set(name, value)
