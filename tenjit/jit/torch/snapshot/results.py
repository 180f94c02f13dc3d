"""What a function returns, as a list of tensors and a way to make the same from others."""

from collections.abc import Callable, Container, Sequence
from enum import Enum
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree as pytree

from tenjit.jit.torch.snapshot.floats import Float
from tenjit.jit.torch.tensors import from_array

#: Makes a value from those that stand for the tensors.
Build: TypeAlias = Callable[[Sequence[Any]], Any]

_SYMBOLIC = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


def is_traced(value: Any, depth: int = 4) -> bool:
    """Whether `value` is, or holds, something that has a meaning only in the trace."""
    return any(
        isinstance(leaf, (torch._subclasses.FakeTensor, Float, *_SYMBOLIC))
        or (depth and _is_record(leaf) and is_traced(vars(leaf), depth - 1))
        for leaf in pytree.tree_leaves(value)
    )


def _is_record(value: Any) -> bool:
    plain = hasattr(value, "__dict__") and not isinstance(value, type | Enum | torch.Tensor)
    return plain and not isinstance(value, type(torch))


def path_name(root: str, path: Sequence[Any]) -> str:
    """Such as `output.hidden_states.0`."""
    return ".".join([root, *(str(getattr(key, key.__match_args__[0])) for key in path)])


class Results:
    def __init__(self, returned: Any, devices: Container[torch.device]) -> None:
        """A result is moved if it is on none of the arguments' `devices`."""
        self._devices = devices
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []
        #: All that is returned and is no tensor.
        self.form: list[str] = []
        self.build = self._tree(returned, "output")

    def _tree(self, value: Any, name: str) -> Build:
        leaves, structure = pytree.tree_flatten_with_path(value)
        parts = [self._leaf(leaf, path_name(name, path)) for path, leaf in leaves]
        self.form.append(str(structure))
        if structure.is_leaf():
            return parts[0]
        return lambda given: structure.unflatten([part(given) for part in parts])

    def _leaf(self, leaf: Any, name: str) -> Build:
        if type(leaf) is Float:
            return self._leaf(leaf.value, name)
        if dtype := _SYMBOLIC.get(type(leaf)):
            tensor = self._leaf(torch.full((), leaf, dtype=dtype), name)
            return lambda given: tensor(given).item()
        if isinstance(leaf, torch.Tensor):
            place = next((n for n, x in enumerate(self.tensors) if x is leaf), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(leaf)
                self.names.append(name)
            if (device := leaf.device) not in self._devices:
                return lambda given: from_array(given[place]).to(device)
            return lambda given: given[place]
        if is_traced(leaf):  # A dataclass, say, or a cache of keys and values.
            state, kind = self._tree(vars(leaf), name), type(leaf)
            return lambda given: _record(kind, state(given))
        self.form.append(repr(leaf))
        return lambda _: leaf


def _record(kind: type, state: dict[str, Any]) -> Any:
    record: Any = object.__new__(kind)
    vars(record).update(state)
    return record
