"""Reductions and running totals, and their variants that skip NaN."""

from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, FLOATS, widened
from tenjit.frontends.decompositions.movement import reduction_kind
from tenjit.frontends.decompositions.nn import log_sum_exp
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_array,
    as_axes,
    as_axis,
    as_tensor,
    flat_if_none,
    implements,
)
from tenjit.frontends.numpy.values import Traced, call

_KINDS: dict[np.ufunc, ops.Kind] = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}


def _operand(ufunc: np.ufunc, a: Any, dtype: Any) -> tuple[Tensor, ops.Kind]:
    """`a` in the type that NumPy accumulates it in, and how to combine its elements."""
    x, kind = as_tensor(a), _KINDS[ufunc]
    x = x.astype(ufunc.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype)
    return x, reduction_kind(x.dtype, kind)


def _reduced_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """A ufunc lets a scalar pass for having one axis."""
    return () if not rank and axis in (0, -1) else tuple(as_axes(axis, rank))


def _reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x, kind = _operand(ufunc, a, dtype)
    axes = _reduced_axes(axis, x.rank)
    if ufunc.identity is None and initial is None:
        if where is not True:
            raise ValueError(f"a {kind} with where= needs initial=")
        count = dims.product(x.shape[n] for n in axes)
        x.graph.require_at_most(1, count, f"cannot find the {kind} along an empty axis of {x.type}")
    if where is not True:
        neutral = ops.Reduce(kind, axes).neutral(x.dtype)
        x = fn.where(as_tensor(where, BOOL).broadcast_to(x.shape), x, neutral)
    result = Traced.result(fn.reduce(x, kind, axes, bool(keepdims)))
    return result if initial is None else ufunc(result, Traced.result(as_tensor(initial, x.dtype)))


def _accumulate(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None) -> Traced:
    x, kind = _operand(ufunc, a, dtype)
    x, axis = flat_if_none(Traced.owning(x), axis)
    return Traced.result(fn.scan(x, kind, axis))


def _register(ufunc: np.ufunc, *functions: Any) -> None:
    def method(array: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
        return _reduce(ufunc, array, axis, dtype, **options)

    def without_dtype(a: Any, axis: Any = None, **options: Any) -> Any:
        return _reduce(ufunc, a, axis, **options)

    has_dtype = _KINDS[ufunc] in ("sum", "prod")
    implements(*functions)(partial(_reduce, ufunc) if has_dtype else without_dtype)
    FUNCTIONS[ufunc.reduce] = method
    FUNCTIONS[ufunc.accumulate] = lambda a, axis=0, dtype=None: _accumulate(ufunc, a, axis, dtype)


_register(np.add, np.sum)
_register(np.multiply, np.prod)
_register(np.maximum, np.max, np.amax)
_register(np.minimum, np.min, np.amin)
_register(np.logical_or, np.any)
_register(np.logical_and, np.all)
FUNCTIONS[np.cumsum] = partial(_accumulate, np.add)
FUNCTIONS[np.cumprod] = partial(_accumulate, np.multiply)


def _arg_extreme(kind: ops.Kind, a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    x, along = flat_if_none(a, axis)
    place, rank = fn.arg_extreme(x, kind, along), np.ndim(a)
    return Traced.result(place.unsqueeze(*as_axes(axis, rank)) if keepdims and rank else place)


FUNCTIONS[np.argmax] = partial(_arg_extreme, "max")
FUNCTIONS[np.argmin] = partial(_arg_extreme, "min")


@implements(np.logaddexp.reduce)
def log_total(array: Any, axis: Any = 0, *, keepdims: bool = False) -> Traced:
    x = as_tensor(array)
    dtype = np.logaddexp.resolve_dtypes((x.dtype, x.dtype, None))[-1]
    total = log_sum_exp(x.astype(widened(dtype)), _reduced_axes(axis, x.rank), keepdims)
    return Traced.result(total.astype(dtype))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return call(np.max, a, axis, keepdims=keepdims) - call(np.min, a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return as_array(a).astype(bool).sum(axis, keepdims=keepdims)


def _cumulative(
    ufunc: np.ufunc, x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    if axis is None and np.ndim(x) > 1:
        raise ValueError("an array with more than one axis needs axis=")
    totals = _accumulate(ufunc, x, axis, dtype)
    widths = [
        (int(include_initial and n == as_axis(axis or 0, totals.ndim)), 0)
        for n in range(totals.ndim)
    ]
    return call(np.pad, totals, widths, constant_values=ufunc.identity)


FUNCTIONS[np.cumulative_sum] = partial(_cumulative, np.add)
FUNCTIONS[np.cumulative_prod] = partial(_cumulative, np.multiply)


def _without_nan(a: Any, replacement: float) -> Any:
    x = as_array(a)
    return np.where(np.isnan(x), replacement, x) if x.dtype in FLOATS else x


def _skipping_nan(function: Any, neutral: int, a: Any, *args: Any, **options: Any) -> Any:
    return call(function, _without_nan(a, neutral), *args, **options)


FUNCTIONS[np.nansum] = partial(_skipping_nan, np.sum, 0)
FUNCTIONS[np.nanprod] = partial(_skipping_nan, np.prod, 1)
FUNCTIONS[np.nancumsum] = partial(_skipping_nan, np.cumsum, 0)
FUNCTIONS[np.nancumprod] = partial(_skipping_nan, np.cumprod, 1)


def _nan_extreme(
    function: Any, neutral: float, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    x = as_array(a)
    result = function(_without_nan(x, neutral), axis, keepdims=keepdims)
    if x.dtype not in FLOATS:
        return result
    nothing = as_tensor(np.isnan(x).all(axis, keepdims=keepdims))
    if result.dtype in FLOATS:
        return Traced.result(fn.where(nothing, np.nan, result.tensor))
    # NumPy raises for a slice of nothing but NaN, and an index check is what a kernel can fail.
    count = dims.product(x.memory.shape[n] for n in as_axes(axis, x.ndim))
    return Traced.result(fn.check_index(fn.where(nothing, count, result.tensor), count))


FUNCTIONS[np.nanmax] = partial(_nan_extreme, np.max, -np.inf)
FUNCTIONS[np.nanmin] = partial(_nan_extreme, np.min, np.inf)
FUNCTIONS[np.nanargmax] = partial(_nan_extreme, np.argmax, -np.inf)
FUNCTIONS[np.nanargmin] = partial(_nan_extreme, np.argmin, np.inf)
