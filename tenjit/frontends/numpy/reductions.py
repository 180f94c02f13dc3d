"""Reductions and running totals."""

from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, FLOAT64, FLOATS, DType, widened
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_array,
    as_axes,
    as_axis,
    as_tensor,
    expect,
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
_ON_BOOLS: dict[ops.Kind, ops.Kind] = {"sum": "max", "prod": "min"}


def _operand(ufunc: np.ufunc, a: Any, dtype: Any) -> tuple[Tensor, ops.Kind]:
    """`a` in the type that NumPy accumulates it in, and how to combine its elements."""
    x, kind = as_tensor(a), _KINDS[ufunc]
    x = x.astype(ufunc.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype)
    return x, _ON_BOOLS.get(kind, kind) if x.dtype == BOOL else kind


def _reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    expect("a positional out", out, None)
    x, kind = _operand(ufunc, a, dtype)
    axes = () if not x.rank and axis in (0, -1) else as_axes(axis, x.rank)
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
    if axis is None:
        x, axis = x.reshape((x.size,)), 0
    return Traced.result(fn.scan(x, kind, as_axis(axis, x.rank)))


def _register(ufunc: np.ufunc, *functions: Any) -> None:
    def method(array: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
        return _reduce(ufunc, array, axis, dtype, **options)

    def without_dtype(a: Any, axis: Any = None, *rest: Any, **options: Any) -> Any:
        return _reduce(ufunc, a, axis, None, *rest, **options)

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


def _averaged(x: Tensor, dtype: Any) -> DType:
    if dtype is None:
        return x.dtype if x.dtype in FLOATS else FLOAT64
    expect("dtype", np.dtype(dtype), *FLOATS)
    return np.dtype(dtype)


@implements(np.mean)
def mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    x = as_tensor(a)
    x = x.astype(_averaged(x, dtype))
    return Traced.result(fn.mean(x, as_axes(axis, x.rank), bool(keepdims)))


@implements(np.var)
def var(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Traced:
    x = as_tensor(a)
    result, axes = _averaged(x, dtype), as_axes(axis, x.rank)
    x = x.astype(widened(result))
    deviation = x - fn.mean(x, axes, keepdims=True)
    count = x.like(dims.product(x.shape[n] for n in axes))
    if not isinstance(ddof, int) or ddof:
        count = fn.maximum(count - as_tensor(ddof, x.dtype), 0)
    squares = fn.reduce(deviation * deviation, "sum", axes, bool(keepdims))
    return Traced.result((squares / count).astype(result))


@implements(np.std)
def std(
    a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Any:
    return call(np.sqrt, var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def _arg_extreme(kind: ops.Kind, a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    x = as_tensor(a)
    if axis is None:
        place = fn.arg_extreme(x.reshape((x.size,)), kind, 0)
    else:
        place = fn.arg_extreme(x, kind, as_axis(axis, x.rank))
    return Traced.result(place.unsqueeze(*as_axes(axis, x.rank)) if keepdims else place)


FUNCTIONS[np.argmax] = partial(_arg_extreme, "max")
FUNCTIONS[np.argmin] = partial(_arg_extreme, "min")


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return call(np.max, a, axis, keepdims=keepdims) - call(np.min, a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return as_array(a).astype(bool).sum(axis, keepdims=keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_array(x)
    x = x if x.dtype in FLOATS else x.astype(FLOAT64)
    of_vectors = len(as_axes(axis, x.ndim)) == 1
    expect("ord", ord, None, *((1, 2, np.inf, -np.inf) if of_vectors else ("fro",)))
    if ufunc := {1: np.add, np.inf: np.maximum, -np.inf: np.minimum}.get(ord):
        return _reduce(ufunc, abs(x), axis, keepdims=keepdims)
    return np.sqrt((x * x).sum(axis, keepdims=keepdims))
