"""Converts between tensors and NumPy arrays without a copy, and makes abstract values of both."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from tenjit.dialect.types import BFLOAT16
from tenjit.errors import InputError
from tenjit.jit import arguments
from tenjit.jit.arguments import AbstractValue, StaticValue
from tenjit.jit.specialization import StridePattern

_CPU = torch.device("cpu")
#: Values that are compiled in, besides Python's own.
_VALUES = (torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format)


def to_array(value: Any) -> Any:
    """A tensor in the host's memory as an array. The runtime takes all else as it is."""
    if not isinstance(value, torch.Tensor) or value.is_cuda:
        return value
    try:
        if value.dtype is torch.bfloat16:  # torch gives NumPy none of these.
            return value.detach().view(torch.uint16).numpy(force=True).view(BFLOAT16)
        return value.numpy(force=True)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"cannot read a tensor's elements: {error}") from None


def from_array(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype == BFLOAT16:
        return torch.from_numpy(value.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(value)


def as_tensor(array: np.ndarray[Any, Any]) -> Any:
    """`array` as a tensor. It is copied only if torch cannot share its memory."""
    fits = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
    return from_array(array if fits else array.astype(array.dtype.newbyteorder("="), "C"))


def stride_pattern(tensor: torch.Tensor) -> StridePattern:
    pattern, extent = [], 1
    for stride, size, axis in sorted(zip(tensor.stride(), tensor.shape, range(tensor.ndim))):
        pattern.append((axis, stride - extent))
        extent = stride * size
    return tuple(pattern)


def is_permuted(tensor: torch.Tensor) -> bool:
    """Whether the axes lie in memory in another order than their own."""
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape) if stride and size > 1]
    return strides != sorted(strides, reverse=True)


def empty_with(pattern: StridePattern, shape: Sequence[int], dtype: Any, device: Any) -> Any:
    """An uninitialised tensor that has this `stride_pattern`."""
    strides, extent = [0] * len(shape), 1
    for axis, gap in pattern:
        strides[axis] = extent + gap
        extent = strides[axis] * shape[axis]
    return torch.empty_strided(tuple(shape), strides, dtype=dtype, device=device)


def is_numpy(values: Sequence[Any]) -> bool:
    """Whether the first array is NumPy's, as the results then are."""
    arrays = (value for value in values if isinstance(value, torch.Tensor | np.ndarray))
    return isinstance(next(arrays, None), np.ndarray)


class TorchStaticValue(StaticValue):
    """A `StaticValue` that can also be a tensor, or one of torch's own values, such as a dtype."""

    @staticmethod
    def _identity(value: Any) -> Hashable:
        if isinstance(value, torch.Tensor):
            return StaticValue._identity(to_array(value.cpu()))
        return value if isinstance(value, _VALUES) else StaticValue._identity(value)


def abstractify(value: Any, static: bool = False) -> AbstractValue:
    """`arguments.abstractify` for a torch call, in which an array's type includes its device."""
    if isinstance(value, torch.Tensor):
        if static:
            return AbstractValue("static", TorchStaticValue(value.detach().clone()))
        return AbstractValue("array", (value.dtype, value.device), tuple(value.shape))
    if isinstance(value, _VALUES):
        return AbstractValue("static", TorchStaticValue(value))
    if isinstance(value, np.ndarray) and not static:
        dtype = from_array(np.empty(0, value.dtype)).dtype
        return AbstractValue("array", (dtype, _CPU), value.shape)
    if isinstance(value, np.generic):  # torch takes NumPy's scalars for Python's.
        return arguments.abstractify(value.item(), static or not isinstance(value, np.floating))
    return arguments.abstractify(value, static or isinstance(value, complex))
