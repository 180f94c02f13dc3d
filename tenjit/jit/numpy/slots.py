"""What the methods that are written in C do to a proxy. Any that is not here runs for real."""

import functools
import operator
import types
from collections import defaultdict
from functools import partial
from typing import Any

from tenjit.frontends.numpy.context import current
from tenjit.jit.numpy import attributes, library
from tenjit.jit.numpy.attributes import bind, special
from tenjit.jit.numpy.containers import CONTAINERS, Container
from tenjit.jit.numpy.proxies import shadow
from tenjit.jit.numpy.state import State, real, state_of

#: The built-in classes whose instances keep their attributes as an `object` does.
_ORDINARY = (
    *(object, type, types.ModuleType, types.SimpleNamespace, partial, property, defaultdict),
    *(int, str, float, tuple, *CONTAINERS),
)
#: The methods of a container that a plain copy of it would answer otherwise.
_UNLIKE_A_COPY = {"__repr__", "__reduce__", "__sizeof__"}
_CACHED = type(functools.cache(int))


class Slot(library.Wrapper):
    """A method that is written in C, apart from its instance."""

    def __init__(self, descriptor: Any) -> None:
        self.__original__ = descriptor

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else partial(self, instance)

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = self.__original__
        name, holder, state = method.__name__, method.__objclass__, state_of(instance)
        if not state and holder.__module__ in ("builtins", "collections"):
            return method(instance, *args, **kwargs)
        if state and (handler := _HANDLERS.get((holder, name))):
            return handler(state, *args, **kwargs)
        if isinstance(state, Container) and holder in CONTAINERS and name not in _UNLIKE_A_COPY:
            return state.apply(name, *args, **kwargs)
        return current().outside(self, (instance, *args), kwargs)


def _construct(state: State, /, *args: Any, **kwargs: Any) -> Any:
    watcher, kind = state.watcher, state.source.value
    if library.is_named_tuple(kind) and not library.is_own_code(kind.__new__):
        return shadow(watcher, kind)(*args, **kwargs)
    is_blank = any(kind.__new__ is base.__new__ for base in (object, dict, list, set))
    if not (is_blank and watcher.functions.traces(kind.__module__)) or hasattr(kind, "__del__"):
        return current().outside(type.__call__, (state.proxy, *args), kwargs)
    if kind.__init__ is object.__init__ and (args or kwargs):
        raise TypeError(f"{kind.__name__}() takes no arguments")
    fresh = watcher.fresh(kind.__new__(kind))
    special(fresh, "__init__")(*args, **kwargs)
    return fresh.proxy


def _call_function(state: State, /, *args: Any, **kwargs: Any) -> Any:
    return state.watcher.functions.call(state, args, kwargs)


def _call_partial(state: State, /, *args: Any, **kwargs: Any) -> Any:
    own = state.proxy
    return own.func(*own.args, *args, **{**own.keywords, **kwargs})


def _call_cached(state: State, /, *args: Any, **kwargs: Any) -> Any:
    """`functools.cache` promises to answer alike, so asking it is a read. But the first answer
    may depend on writes that are still put off."""
    watcher, tracing = state.watcher, state.watcher.tracing
    if not all(map(library.is_constant, (*args, *kwargs.values()))):
        return tracing.outside(state.proxy, args, kwargs)
    question = f"{id(state.source.value)}{args}{kwargs}"
    if (tracing.history.has_varied(question) and not tracing.is_live) or not watcher.logs():
        return watcher.repeat(operator.call, state, *args, **kwargs)
    return tracing.once(question, state.proxy, args, kwargs)


def _bind_cached(state: State, instance: Any, owner: Any = None) -> Any:
    return state.proxy if instance is None else partial(state.proxy, instance)


def _default(state: Any, key: Any) -> Any:
    if (factory := state.proxy.default_factory) is None:
        raise KeyError(key)
    state.set(key, value := factory())
    return value


def _equal(state: State, other: Any) -> Any:
    state.watcher.habits.add("compares_identity")
    return real(other) is state.source.value or NotImplemented


def _unequal(state: State, other: Any) -> Any:
    equal = special(state, "__eq__")(other)
    return equal if equal is NotImplemented else not equal


def _hash(state: State) -> int:
    state.watcher.habits.add("compares_identity")
    return object.__hash__(state.source.value)


_HANDLERS: dict[tuple[type, str], Any] = {
    **{(kind, "__getattribute__"): attributes.load for kind in _ORDINARY},
    **{
        (kind, f"__{verb}attr__"): attributes.store for kind in _ORDINARY for verb in ("set", "del")
    },
    (types.FunctionType, "__call__"): _call_function,
    (types.FunctionType, "__get__"): lambda state, it, owner=None: bind(state.proxy, it, owner),
    (partial, "__call__"): _call_partial,
    (_CACHED, "__call__"): _call_cached,
    (_CACHED, "__get__"): _bind_cached,
    (defaultdict, "__missing__"): _default,
    (type, "__call__"): _construct,
    (type, "__or__"): lambda state, other: type.__or__(state.proxy, other),
    (type, "__ror__"): lambda state, other: type.__ror__(state.proxy, other),
    (object, "__init__"): lambda state: None,
    (object, "__eq__"): _equal,
    (object, "__ne__"): _unequal,
    (object, "__hash__"): _hash,
    (object, "__str__"): lambda state: repr(state.proxy),
    **{(object, f"__{name}__"): lambda *_: NotImplemented for name in ("lt", "le", "gt", "ge")},
}
