"""The state that a torch function reads apart from its arguments, and a quick guard on it."""

import contextlib
import dataclasses
import operator
import os
import threading
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C._dynamo.guards import dict_version
from torch.utils.hooks import RemovableHandle

from tenjit.jit.numpy.members import Getters, Global, Members, assign
from tenjit.jit.torch.capture.tensors import Equal

#: A trace puts fake tensors in the places of real ones, so nobody else may look meanwhile.
TRACING = threading.RLock()
os.register_at_fork(after_in_child=TRACING._at_fork_reinit)  # type: ignore[attr-defined]

_version = operator.attrgetter("_version")
#: What every module holds. Hooks other than those of `forward` do not bear on a result.
_MEMBERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_IGNORED = vars(torch.nn.Module()).keys() - {"training", *_MEMBERS, *_HOOKS}


class _Members(Members):
    """Looks into every module, and into the settings that it holds."""

    def __init__(self, function: Any) -> None:
        super().__init__(function if isinstance(function, FunctionType) else None)

    def _is_users(self, module: Any) -> bool:
        return str(module).partition(".")[0] != "torch" and super()._is_users(module)

    def of(self, value: Any) -> Getters | None:
        if isinstance(value, MethodType) and not _is_ours(value.__self__):
            return {name: partial(getattr, value, name) for name in ("__func__", "__self__")}
        if isinstance(value, type) and issubclass(value, torch.nn.Module):
            bases = (base for base in reversed(value.__mro__) if self._is_users(base.__module__))
            names = (name for base in bases for name in vars(base) if not name.startswith("__"))
            return {name: partial(getattr, value, name) for name in names}
        if _holds_state(value) and not _is_ours(value):
            return {name: partial(getattr, value, name) for name in ("__class__", "__dict__")}
        return super().of(value)


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("tenjit.")


def _holds_state(value: Any) -> bool:
    if isinstance(value, torch.nn.Module):
        return True
    state = getattr(value, "__dict__", None)
    if not isinstance(state, dict) or isinstance(value, dict | ModuleType | FunctionType):
        return False
    held = (isinstance(item, torch.Tensor | torch.nn.Module) for item in state.values())
    return dataclasses.is_dataclass(value) or any(held)


def _modes() -> Hashable:
    casts = [torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)]
    return torch.get_default_dtype(), *casts


class Change(NamedTuple):
    """A member that a trace has set. What is new was None, and what is gone is None."""

    owner: Any
    key: Any
    name: str
    old: Any
    new: Any


class TorchCaptures:
    """All that a function and its object arguments reach, as it is now."""

    def __init__(
        self, function: Callable[..., Any], objects: Sequence[Any], live: Container[str] = ()
    ) -> None:
        """The tensors that `live` names are hidden inputs, and the others are constants."""
        self.roots = (function, *objects)
        self.arrays: list[torch.Tensor] = []
        self.names: list[str] = []
        self.constants: dict[str, torch.Tensor] = {}
        #: What `key` holds of each name, with members before their owners.
        self.parts: dict[str, Hashable] = {}
        self._members, self._live = _Members(function), live
        self._seen: dict[int, tuple[int, Any]] = {}
        #: Each value that was looked into, with its name and its members.
        self._owners: list[tuple[Any, str, dict[Any, Any]]] = []
        self._getters: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._measures: list[Callable[[], Any]] = [_modes, lambda: RemovableHandle.next_id]
        self._dicts: list[dict[Any, Any]] = []
        self._empty: list[dict[Any, Any]] = []
        self._module_states: set[int] = set()
        with TRACING:
            self.key = _modes(), *(self._describe(root, "") for root in self.roots)
            self._tensors = list(self.constants.values())
            self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
            self._measured = self._measure()

    def is_current(self) -> bool:
        try:
            return (
                self._measure() == self._measured
                and not any(self._empty)
                and all(map(operator.is_, map(operator.call, self._getters), self._values))
            )
        except (AttributeError, LookupError, ValueError):  # Something was deleted.
            return False

    def _measure(self) -> list[Any]:
        """`Module.to` moves a parameter's elements, and leaves its version as it is."""
        return [
            *map(dict_version, self._dicts),
            *map(_version, self._versioned),
            *map(torch.Tensor.data_ptr, self._tensors),
            *map(operator.call, self._measures),
        ]

    def _describe(self, value: Any, name: str) -> Hashable:
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if isinstance(value, torch.Tensor):
            self._seen[id(value)] = len(self._seen), value
            return self._describe_tensor(value, name)
        if isinstance(value, np.ndarray):
            self._measures.append(value.tobytes)
        elif isinstance(value, list | deque | set):
            self._measures.append(partial(frozenset if isinstance(value, set) else len, value))
        if (getters := self._members.of(value)) is None:
            return Equal(value)
        if not isinstance(value, tuple):  # Equal tuples are one object or two by chance.
            self._seen[id(value)] = len(self._seen), value
        members = {key: getter() for key, getter in getters.items()}
        self._watch(value, name, getters, members)
        ignored = _IGNORED if id(value) in self._module_states else ()
        parts = tuple(
            (key, self._describe_part(member, _name(value, key, name)))
            for key, member in members.items()
            if key not in ignored and not (ignored and key in _HOOKS and not member)
        )
        kind: Any = value.__code__ if isinstance(value, FunctionType) else type(value)
        return kind, parts

    def _describe_part(self, value: Any, name: str) -> Hashable:
        self.parts.setdefault(name, part := self._describe(value, name))
        return part

    def _watch(self, value: Any, name: str, getters: Getters, members: dict[Any, Any]) -> None:
        if isinstance(value, torch.nn.Module):
            self._module_states.add(id(vars(value)))
            return
        self._owners.append((value, name, members))
        if isinstance(value, dict):
            (self._dicts if value else self._empty).append(value)
        elif not isinstance(value, tuple | MethodType):
            # Some members, such as a class's methods, are made anew for each look.
            stable = [key for key, getter in getters.items() if getter() is members[key]]
            self._getters += [getters[key] for key in stable]
            self._values += [members[key] for key in stable]

    def _describe_tensor(self, tensor: torch.Tensor, name: str) -> Hashable:
        if tensor.layout is not torch.strided or torch.nn.parameter.is_lazy(tensor):
            return Equal(id(tensor))
        while name in self.constants or name in self.names:
            name += "_"
        if name in self._live:
            self.arrays.append(tensor)
            self.names.append(name)
            self._measures.append(lambda: (tensor.dtype, tensor.device, tensor.shape))
            return tensor.dtype, tensor.device, tensor.shape
        self.constants[name] = tensor
        # The tensor is in the key by its number, and `constants` keeps that from being reused.
        return stamp(tensor)

    @contextlib.contextmanager
    def replaced(self, substitutes: Mapping[int, Any]) -> Iterator[list[Change]]:
        """Put `substitutes` wherever the values with those ids are, and afterwards undo that and
        every other change. Yields the list that will hold those others."""
        before = []
        for owner, name, members in self._owners:
            if not isinstance(owner, tuple | MethodType | type):
                swapped = {
                    k: substitutes[id(v)] for k, v in members.items() if id(v) in substitutes
                }
                for key, substitute in swapped.items():
                    assign(owner, key, substitute)
                before.append((owner, name, members, members | swapped))
        changes: list[Change] = []
        try:
            yield changes
        finally:
            for owner, name, members, given in before:
                now = {key: get() for key, get in (self._members.of(owner) or {}).items()}
                changes += [
                    Change(owner, key, _name(owner, key, name), given.get(key), now.get(key))
                    for key in {**given, **now}
                    if now.get(key) is not given.get(key) or (key in now) != (key in given)
                ]
                fill(owner, members, now)


def stamp(tensor: torch.Tensor) -> Hashable:
    """Differs once a tensor is another or has changed, as far as torch keeps count."""
    version = None if tensor.is_inference() else tensor._version
    return id(tensor), version, tensor.data_ptr(), tensor.dtype, tensor.shape


def fill(owner: Any, members: Mapping[Any, Any], now: Mapping[Any, Any]) -> None:
    """Give `owner` these members in place of those that it has `now`."""
    if isinstance(owner, list | deque) and len(now) != len(members):
        owner.clear()
        owner.extend(members.values())
        return
    for key in now.keys() - members.keys():
        if isinstance(owner, dict):
            del owner[key]
        elif isinstance(key, str) and not isinstance(owner, FunctionType):
            delattr(owner, key)
    for key, member in members.items():
        if key not in now or now[key] is not member:
            assign(owner, key, member)


def _name(owner: Any, key: Any, name: str) -> str:
    if isinstance(owner, FunctionType):
        return key.name if isinstance(key, Global) else key.strip("_")
    if isinstance(owner, CellType) or key in ("__self__", "__dict__", *_MEMBERS):
        return name
    return f"{name or 'self'}.{key}"
