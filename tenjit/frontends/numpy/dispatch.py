"""Dispatches each NumPy call of traced code.

NumPy itself evaluates a call whose arguments are all constant. Any other goes to its entry in
`FUNCTIONS`, and is refused if it has none.
"""

import contextlib
import inspect
import operator
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tenjit import limits
from tenjit.dialect.types import INEXACT
from tenjit.frontends.numpy import (  # noqa: F401  They register with the tracers.
    complex_numbers,
    creation,
    elementwise,
    factorizations,
    fourier,
    indexing,
    linalg,
    masks,
    operators,
    ordering,
    random,
    reductions,
    scipy,
    shaping,
)
from tenjit.frontends.numpy.context import (
    Abort,
    StandIn,
    Trace,
    current,
    name_of,
    unsupported,
    user_line,
)
from tenjit.frontends.numpy.conversion import (
    as_array,
    as_tensor,
    record_write,
    store,
    symbolic_parts,
)
from tenjit.frontends.numpy.memory import Storage, StorageView, ViewCall, as_constant
from tenjit.frontends.numpy.tracers import FUNCTIONS, Symbolic, SymInt, Tracer, call
from tenjit.frontends.numpy.union import Union

_signature = cache(inspect.signature)


class NumpyTrace(Trace):
    """A trace that knows NumPy's functions."""

    def dispatch(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        opaque: list[Any] = []
        given = _unwrapped(tuple(args), opaque)
        options = {name: _unwrapped(value, opaque) for name, value in kwargs.items()}
        if opaque:
            return self.graph_break(function, args, kwargs)
        parts = list(symbolic_parts([*given, *options.values()]))
        if self.has_unions and any(type(part) is Union for part in parts):
            return self.resolve(call, (function, *args), kwargs)
        if self.current_op:  # One of our implementations is calling, and not the user.
            return _dispatch(function, given, options, parts)
        is_plain_read = function is operator.getitem and not self.has_swapped_bytes
        if not (is_plain_read or _are_constant(parts)) and self.defers_to_numpy():
            return self.call_numpy(function, args, kwargs)
        if self.knows_values and function in (np.ndarray.item, np.ndarray.tolist):
            return function(np.asarray(self.concretize(args[0])), *args[1:])  # Python's numbers.
        self.operations += not _are_constant(parts)
        if self.operations > limits.TRACED_CALLS:
            raise unsupported(
                f"the function makes more than {limits.TRACED_CALLS:,} NumPy calls, as its loops "
                "are unrolled: write a long one as a `for` over a range or an array, in a file"
            )
        refusals = len(self.refusals)
        with contextlib.suppress(*[Abort] * self.knows_values), self.operation(name_of(function)):
            result = _dispatch(function, given, options, parts)
        if self.knows_values and len(self.refusals) > refusals:  # NumPy makes what we cannot trace.
            del self.refusals[refusals:]
            return self.graph_break(function, args, kwargs)
        _record_views(result, ViewCall(function, given, options, None), parts)
        return result


def _record_views(result: Any, made_by: ViewCall, parts: Sequence[Symbolic]) -> None:
    """Tell each result that is a view of an argument which call made it."""
    arrays = [part for part in parts if isinstance(part, Tracer)]
    several = isinstance(result, list | tuple)
    for item, made in enumerate(result if several else [result]):
        if not isinstance(made, Tracer) or any(made is array for array in arrays):
            continue
        memory = made.memory
        if any(memory.storage.aliases is x.memory.storage.aliases for x in arrays):
            made.origin = made_by._replace(item=item) if several else made_by
        elif isinstance(memory, StorageView):  # It views a temporary, which nothing else reaches.
            content = made.tensor if memory.constant is None else memory.constant
            made.memory = Storage(memory.shape, made.dtype, content, memory.contiguous)


def _are_constant(parts: Sequence[Symbolic]) -> bool:
    return all(part.memory.constant is not None for part in parts if isinstance(part, Tracer))


def _dispatch(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], parts: Sequence[Symbolic]
) -> Any:
    if args and isinstance(args[0], random.Sampler):  # A draw is never a constant.
        return random.draw(args[0], name_of(function), args[1:], kwargs)
    if function not in FUNCTIONS:
        scipy.adopt()
    arrays = [part for part in parts if isinstance(part, Tracer)]
    if _are_constant(arrays) and (len(arrays) == len(parts) or function not in FUNCTIONS):
        return _evaluate(function, args, kwargs, arrays)
    return (_trace if function in FUNCTIONS else _refuse)(function, args, kwargs)


def _unwrapped(value: Any, opaque: list[Any]) -> Any:
    """`value` with its stand-ins replaced. Those that need a graph break are added to `opaque`."""
    if issubclass(kind := type(value), StandIn):
        if (inner := kind._for_numpy(value)) is NotImplemented:
            opaque.append(value)
        return inner if inner is value else _unwrapped(inner, opaque)
    return kind([_unwrapped(item, opaque) for item in value]) if kind in (list, tuple) else value


@cache
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # NumPy gives no signature for some of its functions in C.
        return {}


def _normalize_call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Make `out` a keyword, and drop options that we lack where they have NumPy's default."""
    if isinstance(function, np.ufunc):
        outs = {"out": tuple(args[function.nin :])} if len(args) > function.nin else {}
        return args[: function.nin], {**kwargs, **outs}
    theirs, ours = _parameters(function), _parameters(FUNCTIONS[function])
    names = [name for name, p in theirs.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if "out" in names:
        start = names.index("out")
        args, kwargs = args[:start], {**dict(zip(names[start:], args[start:])), **kwargs}

    def is_default(name: str, value: Any) -> bool:
        plain = isinstance(value, str | bool | None)
        return plain and name not in ours and name in theirs and value == theirs[name].default

    return args, {name: value for name, value in kwargs.items() if not is_default(name, value)}


_STATISTICS = {np.mean, np.var, np.std, np.median, np.nanmean, np.nanvar, np.nanstd, np.nanmedian}
#: The functions that accumulate in `out`, so that its type takes part in the promotion.
_TOTALS = {
    *(np.sum, np.nansum, np.cumsum, np.nancumsum, np.cumulative_sum),
    *(np.prod, np.nanprod, np.cumprod, np.nancumprod, np.cumulative_prod),
    *(np.add.reduce, np.add.accumulate, np.multiply.reduce, np.multiply.accumulate),
    *(np.logaddexp.reduce, np.einsum, np.trace, np.ptp, *_STATISTICS),
}


def _promoted_with(out: Any, function: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments, with the first array in the common type of itself and `out`."""
    first = int(isinstance(args[0], str))  # The subscripts of `einsum`.
    x = as_array(args[first])
    common = np.result_type(x.dtype, out.dtype)
    is_in_float64 = function in _STATISTICS and x.dtype not in INEXACT
    if is_in_float64 or not np.can_cast(common, out.dtype, "same_kind"):
        return args
    return *args[:first], x.astype(common, copy=False), *args[first + 1 :]


def _trace(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call the function's entry in `FUNCTIONS`, and handle `out=` and `where=` for it."""
    args, kwargs = _normalize_call(function, args, kwargs)
    out = kwargs.pop("out", None)
    # Without `out`, the elements that `where` leaves out may hold anything.
    where = kwargs.pop("where", True) if isinstance(function, np.ufunc) else True
    try:
        bound = _signature(FUNCTIONS[function]).bind(*args, **kwargs)
    except TypeError as error:
        raise unsupported(f"cannot be traced with these arguments: {error}") from None
    outs = out if isinstance(out, tuple) else (out,)
    if outs[0] is not None and function in _TOTALS and bound.arguments.get("dtype") is None:
        args, kwargs = _promoted_with(outs[0], function, bound.args), bound.kwargs
    if (result := masks.call_on_selections(function, args, kwargs)) is None:
        result = FUNCTIONS[function](*args, **kwargs)
    if out is None:
        return result
    results = result if isinstance(result, tuple) else (result,)
    casting = kwargs.get("casting", "same_kind")
    written = tuple(_write(*pair, where, casting) for pair in zip(outs, results, strict=True))
    return written if isinstance(result, tuple) else written[0]


def _write(out: Any, result: Any, where: Any, casting: Any) -> Any:
    """Write a result to its `out=` array, if it has one."""
    if out is None:
        return result
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(f"cannot cast the output from {result.dtype} to {out.dtype} ({casting})")
    if result.ndim > out.ndim:
        raise ValueError(f"the output has {out.ndim} axes, and the result has {result.ndim}")
    if where is not True:
        result = call(np.where, where, result.astype(out.dtype), out)
    if not masks.update(out, result):
        count = len(out.memory.storage.writes) if isinstance(out, Tracer) else 0
        store(out, result)
        if where is True:
            record_write(out, count, (...,), lambda: as_tensor(result, out.dtype))
    return out


def _plain(value: Any) -> Any:
    """`value` with constant tracers replaced by their arrays, and sizes specialized."""
    if isinstance(value, Tracer):
        return value.memory.constant
    if isinstance(value, SymInt):
        return int(value)
    if isinstance(value, slice):
        return slice(*_plain((value.start, value.stop, value.step)))
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _evaluate(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], arrays: Sequence[Tracer]
) -> Any:
    """Let NumPy compute. Its arrays are wrapped, so that run-time values can be written to them."""

    def wrap(result: Any, alone: bool) -> Any:
        if type(result) in (list, tuple):
            return type(result)(wrap(item, alone=False) for item in result)
        if type(result) is not np.ndarray:
            return result
        wrapped = Tracer.wrapping(result)
        for array in arrays:
            if result is array.memory.constant:
                return array
            if np.may_share_memory(result, _plain(array)):
                if alone and function in FUNCTIONS:
                    view = _trace(function, args, kwargs)
                    if isinstance(view.memory, StorageView) and view is not array:
                        view.memory.array = result
                        return view
                wrapped.memory.storage.may_alias(array.memory.storage)
                break
        return wrapped

    keywords = {name: _plain(value) for name, value in kwargs.items()}
    return wrap(function(*map(_plain, args), **keywords), alone=True)


_REFUSAL = "tenjit cannot trace this function: call it outside the jitted one"


def _refuse(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Record that the function cannot be traced, and return something shaped like its result. So
    the trace goes on, and one error can name all such functions."""
    try:
        with warnings.catch_warnings(action="ignore"):
            options = {name: _placeholder(value) for name, value in kwargs.items()}
            result = _zeros_like(function(*_placeholder(args), **options))
    except Exception:
        raise unsupported(_REFUSAL) from None
    current().refusals.append(f"{user_line()}: {name_of(function)}: {_REFUSAL}")
    return result


def _placeholder(value: Any) -> Any:
    """A harmless argument like `value`. No string passes, so that no file can be written to."""
    if isinstance(value, Tracer):
        array = np.ones([current().hint(size) for size in value.memory.shape])
        if array.ndim > 1:  # Matrices can be inverted and factored.
            array += np.eye(*array.shape[-2:])
        return array.astype(value.dtype)[()]
    if isinstance(value, list | tuple):
        return type(value)(map(_placeholder, value))
    if isinstance(value, SymInt):
        return current().hint(value.dim)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, int | float | complex | np.number | None):
        return value
    raise TypeError


def _zeros_like(result: Any) -> Any:
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_zeros_like, result))
    return Tracer.result(as_constant(np.zeros_like(result)))
