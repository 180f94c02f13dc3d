"""Sends each NumPy call to NumPy itself, if its arguments are known, or else to our tables."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tenjit.frontends.numpy import (  # noqa: F401  They fill in FUNCTIONS.
    arithmetic,
    creation,
    indexing,
    reductions,
    shaping,
    ufuncs,
)
from tenjit.frontends.numpy.context import current, unsupported
from tenjit.frontends.numpy.conversion import FUNCTIONS, store, symbolic_parts
from tenjit.frontends.numpy.memory import View
from tenjit.frontends.numpy.values import Size, Traced

_signature = cache(inspect.signature)


def dispatch(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with current().operation(getattr(function, "__name__", "call")):
        parts = list(symbolic_parts([*args, *kwargs.values()]))
        arrays = [part for part in parts if isinstance(part, Traced)]
        known = all(array.memory.known is not None for array in arrays)
        if known and (len(arrays) == len(parts) or function not in FUNCTIONS):
            return _evaluate(function, args, kwargs, arrays)
        if function not in FUNCTIONS:
            raise unsupported("tenjit cannot trace this function")
        if isinstance(function, np.ufunc) and len(args) > function.nin:
            args, kwargs = args[: function.nin], {**kwargs, "out": tuple(args[function.nin :])}
        return _trace(FUNCTIONS[function], args, dict(kwargs))


def _trace(implementation: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    out = kwargs.pop("out", None)
    try:
        _signature(implementation).bind(*args, **kwargs)
    except TypeError as error:
        raise unsupported(f"cannot be traced with these arguments: {error}") from None
    result = implementation(*args, **kwargs)
    if out is None:
        return result
    (out,) = out if isinstance(out, tuple) else (out,)
    if not np.can_cast(result.dtype, out.dtype, casting := kwargs.get("casting", "same_kind")):
        raise TypeError(f"cannot cast the output from {result.dtype} to {out.dtype} ({casting})")
    if result.ndim > out.ndim:
        raise ValueError(f"the output has {out.ndim} axes, and the result has {result.ndim}")
    store(out, result)
    return out


def _plain(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.memory.known
    if isinstance(value, Size):
        return int(value)
    if isinstance(value, slice):
        return slice(*_plain((value.start, value.stop, value.step)))
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _evaluate(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    arrays: Sequence[Traced],
) -> Any:
    """Let NumPy compute, and wrap its arrays, so that run-time values can be written to them."""

    def wrap(result: Any, alone: bool) -> Any:
        if type(result) in (list, tuple):
            return type(result)(wrap(item, alone=False) for item in result)
        if type(result) is not np.ndarray:
            return result
        wrapped = Traced.wrapping(result)
        for array in arrays:
            if result is array.memory.known:
                return array
            if np.may_share_memory(result, _plain(array)):
                if alone and function in FUNCTIONS:
                    view = _trace(FUNCTIONS[function], args, dict(kwargs))
                    if isinstance(view.memory, View) and view is not array:
                        view.memory.array = result
                        return view
                wrapped.memory.buffer.may_alias(array.memory.buffer)
                break
        return wrapped

    keywords = {name: _plain(value) for name, value in kwargs.items()}
    return wrap(function(*map(_plain, args), **keywords), alone=True)
