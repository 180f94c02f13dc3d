"""The ways in from PyTorch. This file tells which sources are torch's, without importing it."""

import importlib.util
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from tenjit.errors import Error


def is_exported(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).endswith(".pt2")
    return isinstance(source, getattr(sys.modules.get("torch.export"), "ExportedProgram", ()))


def require_torch(source: Any) -> None:
    if importlib.util.find_spec("torch") is None:
        raise Error(f"{source}: a .pt2 file needs PyTorch: pip install 'tenjit[torch]'")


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
        return False
    # A NumPy function takes the tensors on a GPU of any library, as the arrays that they could be.
    return not getattr(found, "is_cuda", False) or _libraries(function) != {"numpy"}


def _first(kinds: tuple[type, ...], values: Any) -> Any:
    for value in values:
        if isinstance(value, kinds):
            return value
        if isinstance(value, tuple | list | dict):
            found = _first(kinds, value.values() if isinstance(value, dict) else value)
            if found is not None:
                return found
    return None


def _libraries(function: Any) -> set[str]:
    """Which of NumPy and torch the function's own text names."""
    scope = getattr(function, "__globals__", {})
    values = [scope.get(name) for name in function.__code__.co_names] if scope else [function]
    homes = (
        x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", "") for x in values
    )
    return {str(home).partition(".")[0] for home in homes} & {"numpy", "torch"}
