"""The state that a function reads apart from its arguments, and the copy of it that is traced."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tenjit.errors import UnsupportedError
from tenjit.frontends.numpy.quantized_array import QuantizedArray
from tenjit.frontends.numpy.values import Size, Traced
from tenjit.jit import trees
from tenjit.jit.arguments import ARRAYS, Fixed
from tenjit.jit.numpy.members import Global, Members, assign, empty_like, wrapper_of
from tenjit.jit.numpy.stand_ins import original, stand_in, stand_in_builtins


class Captures:
    """All that a function and its object arguments reach, as it is now."""

    def __init__(self, function: Callable[..., Any], objects: Sequence[Any]) -> None:
        self.roots = (function, *objects)
        self.members = Members(function)
        self.arrays: list[Any] = []
        self.names: list[str] = []
        #: What `key` holds of each name, with members before their owners.
        self.parts: dict[str, Hashable] = {}
        self._seen: dict[int, tuple[int, Any]] = {}
        self._getters: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._measures: list[Callable[[], Any]] = []
        #: Equal for two states that differ only in the elements of their arrays.
        self.key = tuple(self._describe(root, "self") for root in self.roots)
        self._measured = [measure() for measure in self._measures]

    def is_current(self) -> bool:
        if not self._getters and not self._measures:
            return True
        try:
            return all(map(operator.is_, map(operator.call, self._getters), self._values)) and (
                not self._measures or [*map(operator.call, self._measures)] == self._measured
            )
        except (AttributeError, LookupError, ValueError):  # Something was deleted.
            return False

    def _describe(self, value: Any, name: str) -> Hashable:
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if type(value) in ARRAYS:
            self._seen[id(value)] = len(self._seen), value
            self.arrays.append(value)
            self.names.append(name)
            self._measures.append(partial(getattr, value, "shape"))
            return value.dtype, value.shape
        if isinstance(value, list | deque | dict | set):
            self._measures.append(partial(len if isinstance(value, list | deque) else list, value))
        if (getters := self.members.of(value)) is None:
            return Fixed(value)
        if not isinstance(value, tuple):  # Equal tuples are one object or two by chance.
            self._seen[id(value)] = len(self._seen), value
        if "__class__" in getters and hasattr(value, "__dict__"):
            self._measures.append(partial(len, vars(value)))
        parts = []
        for key, getter in getters.items():
            member = getter()
            if not isinstance(value, tuple) and not isinstance(member, CellType):
                self._getters.append(getter)
                self._values.append(member)
            parts.append((key, self._describe(member, inner := _name(value, key, name))))
            self.parts.setdefault(inner, parts[-1][1])
        if isinstance(value, FunctionType):
            return value.__code__, tuple(parts)
        return value if isinstance(value, type | ModuleType) else type(value), tuple(parts)


def _name(owner: Any, key: Any, name: str) -> str:
    if isinstance(owner, FunctionType):
        return key.name if isinstance(key, Global) else key.strip("_")
    return name if isinstance(owner, CellType) or key == "__self__" else f"{name}.{key}"


class Copies:
    """A copy of captured state in which arrays are tracers and `numpy` is its stand-in."""

    def __init__(self, captures: Captures, tracers: Sequence[Traced]) -> None:
        self._members = captures.members
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._scopes: dict[int, dict[str, Any]] = {}
        self._mutable: list[Any] = []
        for array, tracer in zip(captures.arrays, tracers):
            self._remember(array, tracer)
        self.roots = [self._copy(root) for root in captures.roots]
        for value in self._mutable:  # It grows meanwhile. Filling late lets cycles close.
            for key, getter in (self._members.of(value) or {}).items():
                assign(self._copies[id(value)], key, self._copy(getter()))
        self._before = [self._content(value) for value in self._mutable]

    def _remember(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)], self._originals[id(copy)] = copy, value
        return copy

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, QuantizedArray):
            return self._remember(value, value._traced())
        if (getters := self._members.of(value)) is None:
            return stand_in(value)
        if isinstance(value, tuple):
            items = [self._copy(item) for item in value]
            return self._remember(value, getattr(value, "_make", tuple)(items))
        if isinstance(value, partial):
            keywords = {name: self._copy(item) for name, item in value.keywords.items()}
            function, args = self._copy(value.func), self._copy(value.args)
            return self._remember(value, partial(function, *args, **keywords))
        if wrapper := wrapper_of(value):
            parts = (self._copy(getter()) for getter in getters.values())
            return self._remember(value, wrapper[1](*parts))
        is_function = isinstance(value, FunctionType)
        copy = self._function(value) if is_function else empty_like(value, self._copy)
        self._mutable.append(value)
        return self._remember(value, copy)

    def _function(self, function: FunctionType) -> FunctionType:
        scope = function.__globals__
        if id(scope) not in self._scopes:
            self._scopes[id(scope)] = {**scope, "__builtins__": stand_in_builtins()}
        cells = tuple(
            cell if name == "__class__" else self._copy(cell)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ())
        )
        copy = FunctionType(function.__code__, self._scopes[id(scope)], closure=cells)
        functools.update_wrapper(copy, function, updated=())
        copy.__dict__ = function.__dict__
        return copy

    def _content(self, value: Any) -> dict[Any, Any]:
        getters = self._members.of(self._copies[id(value)]) or {}
        return {key: getter() for key, getter in getters.items()}

    def _is_copy(self, value: Any) -> bool:
        return id(value) in self._originals

    def changes(self, origin: str) -> list[Callable[[], None]]:
        """What the function did to Python state, as steps that do it to the originals."""
        steps: list[Callable[[], None]] = []
        for value, before in zip(self._mutable, self._before):
            after = self._content(value)
            changed = {k: v for k, v in after.items() if k not in before or before[k] is not v}
            if isinstance(value, list | deque | dict) and (changed or len(after) != len(before)):
                content = {key: self._real(item, origin) for key, item in after.items()}
                steps.append(partial(_refill, value, content))
            else:
                steps += (
                    partial(assign, value, k, self._real(v, origin)) for k, v in changed.items()
                )
        return steps

    def _real(self, value: Any, origin: str) -> Any:
        """What `value` is outside the trace."""
        if self._is_copy(value):
            return self._originals[id(value)]
        if isinstance(value, Size):
            return int(value)
        if isinstance(value, Traced):
            if value.memory.known is None:
                raise UnsupportedError(
                    f"{origin} keeps a traced value in a variable or an attribute that outlives "
                    "the call: return it, or update an array in place with `a[...] = value`"
                )
            return np.array(value)
        leaves: list[Any] = []
        if (structure := trees.flatten(value, leaves, records=True)) is None:
            return original(value)
        return trees.unflatten(structure, (self._real(leaf, origin) for leaf in leaves))


def _refill(container: Any, content: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(content)
    else:
        container.extend(content.values())
