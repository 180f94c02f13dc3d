"""A Python `float` whose value is known only at run time."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree


class ValueNeeded(Exception):
    """The function must be traced again, with its floats compiled in."""


class Float:
    """A `SymFloat` that passes for a float, and gives up where Python needs its value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it would for a number."""
        return float

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs or {}))
        if not any(type(leaf) is Float for leaf in leaves):
            raise ValueNeeded
        leaves = [leaf.value if type(leaf) is Float else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        return function(*args, **kwargs)

    def __neg__(self) -> "Float":
        return Float(-self.value)

    def __abs__(self) -> "Float":
        return Float(abs(self.value))


def _arithmetic(operation: Callable[..., Any], reflected: bool) -> Callable[[Float, Any], Any]:
    def method(self: Float, other: Any) -> Any:
        other = other.value if type(other) is Float else other
        result = operation(other, self.value) if reflected else operation(self.value, other)
        return result if isinstance(result, torch.Tensor) else Float(result)

    return method


def _need_value(*_: Any) -> NoReturn:
    raise ValueNeeded


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Float, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(Float, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("bool", "float", "int", "hash", "format", "str", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Float, f"__{_name}__", _need_value)
