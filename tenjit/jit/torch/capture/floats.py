"""A Python `float` whose value is known only at run time."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils import _pytree as pytree


class ValueNeeded(Exception):
    """The function must be traced again, with its floats compiled in."""


class Float:
    """It holds a float64 scalar, but promotes types as weakly as a number does."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes the branch that it would for a number."""
        return float

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs or {}))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]
        if not any(type(leaf) is Float for leaf in leaves):
            raise ValueNeeded
        if ranked := [tensor.dtype for tensor in tensors if tensor.dim()]:
            dtype = functools.reduce(torch.promote_types, ranked, torch.float32)
        else:
            dtype = tensors[0].dtype if tensors else torch.get_default_dtype()
        leaves = [leaf.tensor.to(dtype) if type(leaf) is Float else leaf for leaf in leaves]
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        return function(*args, **kwargs)

    def __neg__(self) -> "Float":
        return Float(-self.tensor)

    def __abs__(self) -> "Float":
        return Float(abs(self.tensor))


def _arithmetic(operation: Callable[..., Any], reflected: bool) -> Callable[[Float, Any], Any]:
    def method(self: Float, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            pair = (other, self) if reflected else (self, other)
            return Float.__torch_function__(operation, (), pair)
        other = other.tensor if type(other) is Float else other
        return Float(operation(other, self.tensor) if reflected else operation(self.tensor, other))

    return method


def _need_value(*_: Any) -> NoReturn:
    raise ValueNeeded


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Float, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(Float, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in ("bool", "float", "int", "hash", "format", "str", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Float, f"__{_name}__", _need_value)
