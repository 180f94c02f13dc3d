"""`jit`, `compile` and the `torch.compile` back end for PyTorch code.

This file only tells whether a source or a call is PyTorch's, and does so without importing torch.
"""

import importlib.util
import os
import sys
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tenjit.errors import Error


def is_exported(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).endswith(".pt2")
    return isinstance(source, getattr(sys.modules.get("torch.export"), "ExportedProgram", ()))


def require_torch(source: Any) -> None:
    if importlib.util.find_spec("torch") is None:
        raise Error(f"{source}: a .pt2 file needs PyTorch: pip install torch")


def is_torch_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Whether `function` is to be traced with torch's meaning, and not with NumPy's."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if isinstance(getattr(function, "__self__", function), torch.nn.Module):
        return True
    found = _first((torch.Tensor, torch.nn.Module), (*args, *kwargs.values()))
    if found is None:
        is_on_arrays = _first((np.ndarray,), (*args, *kwargs.values())) is not None
        return not is_on_arrays and _reaches_torch(torch, function, (*args, *kwargs.values()))
    # A function written for NumPy may be given any library's GPU tensors, torch's too.
    return not getattr(found, "is_cuda", False) or _libraries(function) != {"numpy"}


def _first(kinds: tuple[type, ...], values: Any, depth: int = 8) -> Any:
    """The first instance of `kinds` among `values` and their nested containers, or None."""
    for value in values:
        if isinstance(value, kinds):
            return value
        if depth and isinstance(value, tuple | list | dict | UserDict):
            items = value if isinstance(value, tuple | list) else value.values()
            if (found := _first(kinds, items, depth - 1)) is not None:
                return found
    return None


def _named(function: Any) -> list[Any]:
    """The globals and the variables of its closure that a function's own text names."""
    if not isinstance(function := getattr(function, "__func__", function), FunctionType):
        return [function]
    cells = (cell.cell_contents for cell in function.__closure__ or () if cell != CellType())
    return [*map(function.__globals__.get, function.__code__.co_names), *cells]


def _reaches_torch(torch: Any, function: Any, arguments: Sequence[Any]) -> bool:
    """Whether a function names torch or a tensor, or an object among its arguments holds one."""
    objects = getattr(function, "__self__", None), *arguments
    held = [getattr(x, "__dict__", None) for x in objects if not isinstance(x, ModuleType | type)]
    named = _named(function)
    is_found = _first((torch.Tensor, torch.nn.Module), (*named, *held)) is not None
    return (is_found or any(x is torch for x in named)) and "numpy" not in _libraries(function)


def _libraries(function: Any) -> set[str]:
    """Which of NumPy and torch the function's own text names."""
    homes = (
        x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", "")
        for x in _named(function)
    )
    return {str(home).partition(".")[0] for home in homes} & {"numpy", "torch"}
