"""What the copy of a traced function sees in place of `numpy` and of a few builtins.

NumPy hands a call to a tracer only if it already holds one, which misses `np.zeros(n)` and
`np.array([a, b])`. Through these stand-ins every call reaches us, and NumPy stays unpatched.
"""

import builtins
import importlib
import random
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType, UnionType
from typing import Any, NoReturn

import numpy as np

from tenjit.dialect.types import DTYPES
from tenjit.frontends.numpy.context import ACTIVE, unsupported
from tenjit.frontends.numpy.conversion import example
from tenjit.frontends.numpy.values import Kind, Size, Traced, call

_SCALAR_TYPES = {dtype.type for dtype in DTYPES}


class _Function:
    """A function, ufunc or scalar type of NumPy."""

    def __init__(self, function: Any) -> None:
        self.__original__ = function
        if function in _SCALAR_TYPES:
            self.dtype = np.dtype(function)  # NumPy takes anything that has one for a dtype.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keywords = {name: original(value) for name, value in kwargs.items()}
        if ACTIVE.get() is None:
            return self.__original__(*map(original, args), **keywords)
        return call(self.__original__, *map(original, args), **keywords)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__original__, name)
        return _Function(member) if callable(member) and not name.startswith("_") else member

    def __eq__(self, other: object) -> bool:
        return self.__original__ == original(other)

    def __hash__(self) -> int:
        return hash(self.__original__)

    def __or__(self, other: Any) -> Any:
        return self.__original__ | original(other)

    __ror__ = __or__

    def __repr__(self) -> str:
        return repr(self.__original__)


_function: Callable[[Any], _Function] = cache(_Function)


class _Module(ModuleType):
    def __init__(self, module: ModuleType) -> None:
        super().__init__(module.__name__)
        self.__original__ = module

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__original__, name)
        # No stand-in could make `x.dtype.type is np.float32` hold.
        if isinstance(member, type) and "type" in sys._getframe(1).f_code.co_names:
            return member
        return stand_in(member)


class _Concatenator:
    """`np.r_` or `np.c_`, which would ask traced items for their elements."""

    def __init__(self, concatenator: Any) -> None:
        self._concatenator = concatenator

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if isinstance(items[0], str):  # A directive, which only NumPy reads.
            return self._concatenator[key]
        parts = [np.r_[item] if isinstance(item, slice) else item for item in items]
        dtype = np.result_type(*map(example, parts))
        parts = [call(np.asarray, part, dtype) for part in parts]
        if self._concatenator is np.c_:
            return call(np.concatenate, [x if x.ndim > 1 else x.reshape(-1, 1) for x in parts], -1)
        return call(np.concatenate, [np.atleast_1d(x) for x in parts])


class _Random:
    """A source of random numbers, which a compiled function would draw from only once."""

    def __getattr__(self, name: str) -> "_Random":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported("random numbers cannot be traced: draw them outside, and pass them in")


def _is_random(value: Any) -> bool:
    sources = np.random.Generator | np.random.RandomState | random.Random
    owner = getattr(value, "__self__", value) if callable(value) else value
    return value is np.random or value is random or isinstance(owner, sources)


def stand_in(value: Any) -> Any:
    """`value` itself, unless it is a part of NumPy or a source of random numbers."""
    if _is_random(value) or value is np.random.default_rng:
        return _Random()
    if value is np.r_ or value is np.c_:
        return _Concatenator(value)
    if isinstance(value, ModuleType):
        return _Module(value) if value.__name__.partition(".")[0] == "numpy" else value
    if isinstance(value, type):
        return _function(value) if value in _SCALAR_TYPES else value
    of_numpy = str(getattr(value, "__module__", "")).partition(".")[0] == "numpy"
    if isinstance(value, np.ufunc) or (of_numpy and callable(value) and hasattr(value, "__name__")):
        return _function(value)
    return value


def original(value: Any) -> Any:
    """What `value` stands in for, if it is one of these stand-ins or the copy of a class."""
    if isinstance(value, _Function | _Module | type):
        return vars(value).get("__original__", value)
    return value


def _untraced(value: Any) -> Any:
    """Something of the type that `value` would have outside a trace."""
    if isinstance(value, Traced):
        array = np.zeros((), value.dtype)
        return {Kind.ARRAY: array, Kind.SCALAR: array[()], Kind.PYTHON: array.item()}[value.kind]
    return 0 if isinstance(value, Size) else value


def _isinstance(value: Any, classes: Any) -> bool:
    if isinstance(classes, UnionType):
        classes = classes.__args__
    if isinstance(classes, tuple):
        return any(_isinstance(value, entry) for entry in classes)
    return isinstance(_untraced(value), original(classes))


class _Type(type):
    __original__ = type

    def __new__(cls, value: Any, *rest: Any) -> Any:
        return type(value, *rest) if rest else type(_untraced(value))


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Traced) and value.ndim else len(value)


def _import(*args: Any, **kwargs: Any) -> Any:
    return stand_in(importlib.__import__(*args, **kwargs))


def stand_in_builtins() -> dict[str, Any]:
    ours = {"isinstance": _isinstance, "type": _Type, "len": _len, "__import__": _import}
    return vars(builtins) | ours
