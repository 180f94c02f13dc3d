"""Sends each NumPy call to NumPy itself, if its arguments are known, or else to our tables."""

import contextlib
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tenjit import limits
from tenjit.frontends.numpy import (  # noqa: F401  They fill in FUNCTIONS.
    arithmetic,
    counting,
    creation,
    differences,
    indexing,
    joining,
    masks,
    ordering,
    padding,
    products,
    reductions,
    shaping,
    solving,
    statistics,
    ufuncs,
)
from tenjit.frontends.numpy.context import (
    Abort,
    StandIn,
    current,
    name_of,
    traps_float_errors,
    unsupported,
)
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_tensor,
    note_write,
    store,
    symbolic_parts,
)
from tenjit.frontends.numpy.memory import Buffer, Origin, View
from tenjit.frontends.numpy.refusals import refuse
from tenjit.frontends.numpy.values import Size, Symbolic, Traced, call

_signature = cache(inspect.signature)


def dispatch(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    trace, opaque = current(), list[Any]()
    given = _unwrapped(tuple(args), opaque)
    options = {name: _unwrapped(value, opaque) for name, value in kwargs.items()}
    if opaque:
        return trace.outside(function, args, kwargs)
    parts = list(symbolic_parts([*given, *options.values()]))
    if trace.busy:
        return _dispatch(function, given, options, parts)
    if function is not operator.getitem and not _is_known(parts) and traps_float_errors():
        return trace.trap(function, args, kwargs)
    if trace.is_live and function in (np.ndarray.item, np.ndarray.tolist):
        return function(np.asarray(trace.peek(args[0])), *args[1:])  # Python's own numbers.
    trace.operations += not _is_known(parts)
    if trace.operations > limits.TRACED_CALLS:
        raise unsupported(
            f"the function makes more than {limits.TRACED_CALLS:,} NumPy calls, as its loops are "
            "unrolled: put the outer loop around the jitted function"
        )
    refusals = len(trace.refusals)
    with contextlib.suppress(*[Abort] * trace.is_live), trace.operation(name_of(function)):
        result = _dispatch(function, given, options, parts)
    if trace.is_live and len(trace.refusals) > refusals:  # It may work on what a library gave.
        del trace.refusals[refusals:]
        return trace.outside(function, args, kwargs)
    arrays = [part for part in parts if isinstance(part, Traced)]
    several = isinstance(result, list | tuple)
    for item, made in enumerate(result if several else [result]):
        if isinstance(made, Traced) and not any(made is array for array in arrays):
            if any(made.memory.buffer.twins is x.memory.buffer.twins for x in arrays):
                made.origin = Origin(function, given, options, item if several else None)
            elif isinstance(made.memory, View):  # Of a temporary, which nothing else can reach.
                known, contiguous = made.memory.known, made.memory.contiguous
                content = made.tensor if known is None else known
                made.memory = Buffer(made.memory.shape, made.dtype, content, contiguous)
    return result


def _is_known(parts: Sequence[Symbolic]) -> bool:
    return all(part.memory.known is not None for part in parts if isinstance(part, Traced))


def _dispatch(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    parts: Sequence[Symbolic],
) -> Any:
    if function not in FUNCTIONS:
        ufuncs.adopt_scipy()
    arrays = [part for part in parts if isinstance(part, Traced)]
    if _is_known(arrays) and (len(arrays) == len(parts) or function not in FUNCTIONS):
        return _evaluate(function, args, kwargs, arrays)
    return (_trace if function in FUNCTIONS else refuse)(function, args, kwargs)


def _unwrapped(value: Any, opaque: list[Any]) -> Any:
    """`value` without stand-ins. `opaque` gets those that NumPy could read only for real."""
    if issubclass(kind := type(value), StandIn):
        if (inner := kind._for_numpy(value)) is NotImplemented:
            opaque.append(value)
        return inner if inner is value else _unwrapped(inner, opaque)
    return kind([_unwrapped(item, opaque) for item in value]) if kind in (list, tuple) else value


@cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # NumPy gives no signature for some of its functions in C.
        return {}


def _normalized(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The call with `out` as a keyword, and without defaults of NumPy's that we do not spell."""
    if isinstance(function, np.ufunc):
        outs = {"out": tuple(args[function.nin :])} if len(args) > function.nin else {}
        return args[: function.nin], {**kwargs, **outs}
    theirs, ours = _parameters(function), _parameters(FUNCTIONS[function])
    names = [name for name, p in theirs.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if "out" in names:
        start = names.index("out")
        args, kwargs = args[:start], {**dict(zip(names[start:], args[start:])), **kwargs}

    def is_idle(name: str, value: Any) -> bool:
        plain = isinstance(value, str | bool | None)
        return plain and name not in ours and name in theirs and value == theirs[name].default

    return args, {name: value for name, value in kwargs.items() if not is_idle(name, value)}


def _trace(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    args, kwargs = _normalized(function, args, kwargs)
    out = kwargs.pop("out", None)
    # Without `out`, the elements that `where` leaves out may hold anything.
    where = kwargs.pop("where", True) if isinstance(function, np.ufunc) else True
    try:
        _signature(FUNCTIONS[function]).bind(*args, **kwargs)
    except TypeError as error:
        raise unsupported(f"cannot be traced with these arguments: {error}") from None
    if (result := masks.uncompressed(function, args, kwargs)) is None:
        result = FUNCTIONS[function](*args, **kwargs)
    if out is None:
        return result
    outs = out if isinstance(out, tuple) else (out,)
    results = result if isinstance(result, tuple) else (result,)
    casting = kwargs.get("casting", "same_kind")
    written = tuple(_write(*pair, where, casting) for pair in zip(outs, results, strict=True))
    return written if isinstance(result, tuple) else written[0]


def _write(out: Any, result: Any, where: Any, casting: Any) -> Any:
    if out is None:
        return result
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"cannot cast the output from {result.dtype} to {out.dtype} ({casting})")
    if result.ndim > out.ndim:
        raise ValueError(f"the output has {out.ndim} axes, and the result has {result.ndim}")
    if where is not True:
        result = call(np.where, where, result.astype(out.dtype), out)
    if not masks.update(out, result):
        count = len(out.memory.buffer.writes) if isinstance(out, Traced) else 0
        store(out, result)
        if where is True:
            note_write(out, count, (...,), lambda: as_tensor(result, out.dtype))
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
                    view = _trace(function, args, kwargs)
                    if isinstance(view.memory, View) and view is not array:
                        view.memory.array = result
                        return view
                wrapped.memory.buffer.may_alias(array.memory.buffer)
                break
        return wrapped

    keywords = {name: _plain(value) for name, value in kwargs.items()}
    return wrap(function(*map(_plain, args), **keywords), alone=True)
