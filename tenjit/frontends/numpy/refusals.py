"""Carries a trace on past a function that it lacks, so that one error can name them all."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tenjit.frontends.numpy.context import current, name_of, unsupported, user_line
from tenjit.frontends.numpy.memory import constant
from tenjit.frontends.numpy.values import Size, Traced

_MESSAGE = "tenjit cannot trace this function: call it outside the jitted one"


def refuse(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Note the function, and give something shaped like its result."""
    try:
        with warnings.catch_warnings(action="ignore"):
            options = {name: _made_up(value) for name, value in kwargs.items()}
            result = _opaque(function(*_made_up(args), **options))
    except Exception:
        raise unsupported(_MESSAGE) from None
    current().refusals.append(f"{user_line()}: {name_of(function)}: {_MESSAGE}")
    return result


def _made_up(value: Any) -> Any:
    """Only numbers are let through, so that no file can be named, and written to."""
    if isinstance(value, Traced):
        array = np.ones([current().example(size) for size in value.memory.shape])
        if array.ndim > 1:  # Matrices can be inverted and factored.
            array += np.eye(*array.shape[-2:])
        return array.astype(value.dtype)[()]
    if isinstance(value, list | tuple):
        return type(value)(map(_made_up, value))
    if isinstance(value, Size):
        return current().example(value.dim)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, int | float | np.number | None):
        return value
    raise TypeError


def _opaque(result: Any) -> Any:
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_opaque, result))
    return Traced.result(constant(np.zeros_like(result)))
