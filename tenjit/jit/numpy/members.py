"""What a function can reach: how to look into each kind of value, and how to make another."""

import argparse
import copy
import dis
import functools
import operator
import site
import sys
import sysconfig
from abc import ABC, ABCMeta
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic, NamedTuple, TypeAlias

import numpy as np

Getters: TypeAlias = dict[Any, Callable[[], Any]]

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


class Inlined:
    """A wrapper that a trace looks through, to `function`."""

    function: Callable[..., Any]


class Global(NamedTuple):
    """The key of a function's member that is one of its module's variables."""

    name: str


#: The attributes that each kind of immutable wrapper is made from, and how.
_WRAPPERS: dict[type, tuple[tuple[str, ...], Callable[..., Any]]] = {
    Inlined: (("function",), lambda function: function),
    MethodType: (("__func__", "__self__"), MethodType),
    staticmethod: (("__func__",), staticmethod),
    classmethod: (("__func__",), classmethod),
    property: (("fget", "fset", "fdel"), property),
}


def wrapper_of(value: Any) -> tuple[tuple[str, ...], Callable[..., Any]] | None:
    return next((entry for kind, entry in _WRAPPERS.items() if isinstance(value, kind)), None)


@functools.lru_cache(maxsize=1 << 12)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [
        i.argval for i in dis.get_instructions(code) if i.opname.endswith(("_GLOBAL", "LOAD_NAME"))
    ]
    nested = (_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return tuple(dict.fromkeys([*names, *(name for inner in nested for name in inner)]))


def _attributes(value: Any, names: Iterable[str]) -> Getters:
    return {name: partial(getattr, value, name) for name in names}


def _entries(mapping: Mapping[Any, Any], keys: Iterable[Any]) -> Getters:
    return {key: partial(mapping.get, key) for key in keys}


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _ancestors(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base not in (object, ABC, Generic)]


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


def _is_ours(module: Any) -> bool:
    """Whether it is NumPy or the compiler. `tenjit.llm` is a user of both."""
    package, *inner = str(module).split(".")
    return package == "numpy" or (package == "tenjit" and inner[:1] != ["llm"])


class Members:
    """Looks into the user's code and data, and leaves libraries alone."""

    def __init__(self, function: Any) -> None:
        #: The function's own package is the user's, wherever it is installed.
        self._home = str(getattr(function, "__module__", None)).partition(".")[0]

    def _is_users(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        if _is_ours(module):
            return False
        file = getattr(sys.modules.get(module), "__file__", None)
        if package in sys.stdlib_module_names and (not file or file.startswith(_LIBRARIES)):
            return False
        return package == self._home or not (file or "").startswith(_LIBRARIES)

    def _is_plain(self, kind: type) -> bool:
        """Whether the class is the user's, and so is all that its instances hold."""
        ancestors = _ancestors(kind)
        return bool(ancestors) and all(self._is_users(base.__module__) for base in ancestors)

    def of(self, value: Any) -> Getters | None:
        """A getter for each member of `value`, or None if we do not look into it."""
        if wrapper := wrapper_of(value):
            foreign = isinstance(value, MethodType) and self.of(value.__func__) is None
            return None if foreign else _attributes(value, wrapper[0])
        match value:
            case tuple() if type(value) is not tuple and not hasattr(value, "_make"):
                return None
            case list() | tuple() | deque():
                return {n: partial(operator.getitem, value, n) for n in range(len(value))}
            case partial():
                return _attributes(value, ["func", "args", "keywords"])
            case dict():
                return _entries(value, value)
            case CellType():
                return _attributes(value, ["cell_contents"] if _is_filled(value) else [])
            case FunctionType():
                return self._of_function(value)
            case ModuleType() if self._is_users(value.__name__):
                return _entries(vars(value), (name for name in vars(value) if not _is_dunder(name)))
            case type():
                return self._of_class(value)
            case ModuleType() | Enum():
                return None
        return self._of_instance(value)

    def _of_function(self, function: FunctionType) -> Getters | None:
        scope, code = function.__globals__, function.__code__
        if not self._is_users(scope.get("__name__")) and not hasattr(function, "__wrapped__"):
            return None
        if _is_ours(function.__module__):
            return None
        members: Getters = {
            Global(name): partial(scope.get, name) for name in _global_names(code) if name in scope
        }
        for place, name in enumerate(code.co_freevars):
            if name != "__class__":  # `super()` has to count from the original class.
                members[name] = partial(operator.getitem, function.__closure__, place)
        defaults = (name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name))
        return members | _attributes(function, defaults)

    def _of_class(self, kind: type) -> Getters | None:
        hooked = any("__init_subclass__" in vars(base) for base in _ancestors(kind))
        if hooked or type(kind) not in (type, ABCMeta) or not self._is_plain(kind):
            return None  # Copying a class derives from it, which must not have side effects.
        names = (
            name
            for name, member in vars(kind).items()
            if (isinstance(member, FunctionType) or not _is_dunder(name))
            and name != "_abc_impl"
            and not isinstance(member, MemberDescriptorType)
        )
        return _entries(vars(kind), names) | _attributes(kind, ["__bases__"])

    def _of_instance(self, value: Any) -> Getters | None:
        kind, state = type(value), getattr(value, "__dict__", {})
        has_arrays = isinstance(state, dict) and any(type(x) is np.ndarray for x in state.values())
        is_record = kind in (SimpleNamespace, argparse.Namespace)
        if not (
            self._is_plain(kind) or is_record or (has_arrays and kind.__new__ is object.__new__)
        ):
            return None
        slots = (
            name
            for base in kind.__mro__
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
            and not _is_dunder(name)
            and hasattr(value, name)
        )
        return _attributes(value, ["__class__", *state, *slots])


def empty_like(value: Any, copy_of: Callable[[Any], Any]) -> Any:
    """A mutable value of the same kind, to `assign` members to. Functions need `copy_of` cells."""
    match value:
        case list() | deque() | dict():
            return copy.copy(value)
        case CellType():
            return CellType()
        case ModuleType():
            module = ModuleType(value.__name__)
            vars(module).update(vars(value))
            return module
        case type():
            # In this order, `super()` leads from each class to the copy of its base.
            copies = (new for base in value.__bases__ if (new := copy_of(base)) is not base)
            names = {"__slots__": (), "__original__": value, "__module__": value.__module__}
            return type(value)(value.__name__, (value, *copies), names)
    kind = copy_of(type(value))
    return (SimpleNamespace if kind is SimpleNamespace else object).__new__(kind)


def assign(owner: Any, key: Any, value: Any) -> None:
    match owner:
        case list() | deque() | dict():
            owner[key] = value
        case FunctionType() if isinstance(key, Global):
            owner.__globals__[key.name] = value
        case FunctionType() if key in owner.__code__.co_freevars:
            pass  # A function is made with its cells, an instance with its class, and so on.
        case _ if key in ("__class__", "__bases__"):
            pass
        case type():
            setattr(owner, key, value)
        case _:
            object.__setattr__(owner, key, value)
