"""Functions along an axis: reductions, running totals, statistics and finite differences."""

import operator
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, FLOAT64, FLOATS, INEXACT, INT64, DType, real_dtype, widened
from tenjit.frontends.decompositions.arithmetic import clip
from tenjit.frontends.decompositions.movement import reduction_kind
from tenjit.frontends.decompositions.nn import log_sum_exp
from tenjit.frontends.numpy.context import current, expect
from tenjit.frontends.numpy.conversion import (
    along,
    as_array,
    as_axes,
    as_axis,
    as_axis_list,
    as_floats,
    as_sequence,
    as_tensor,
    flat_if_none,
    is_inexact,
    promotes_as,
)
from tenjit.frontends.numpy.shaping import moveaxis
from tenjit.frontends.numpy.tracers import FUNCTIONS, SymInt, Tracer, call, implements

REDUCTION_KINDS: dict[np.ufunc, ops.Kind] = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_or: "max",
    np.logical_and: "min",
}


def _operand(ufunc: np.ufunc, a: Any, dtype: Any) -> tuple[Tensor, ops.Kind]:
    """`a` in the type that NumPy accumulates it in, and how to combine its elements."""
    x, kind = as_tensor(a), REDUCTION_KINDS[ufunc]
    x = x.astype(ufunc.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype)
    return x, reduction_kind(x.dtype, kind)


def _reduced_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """The axes to reduce. NumPy lets a scalar be reduced along axis 0 or -1."""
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
    if initial is None:
        return Tracer.result(fn.reduce(x, kind, axes, bool(keepdims)))
    total = Tracer.result(fn.reduce(x.astype(widened(x.dtype)), kind, axes, bool(keepdims)))
    return ufunc(total, Tracer.result(as_tensor(initial, x.dtype))).astype(x.dtype)


def _accumulate(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None) -> Tracer:
    x, kind = _operand(ufunc, a, dtype)
    x, axis = flat_if_none(Tracer.owning(x), axis)
    return Tracer.result(fn.scan(x, kind, axis))


def _register(ufunc: np.ufunc, *functions: Any) -> None:
    """Register the reduction by `ufunc` for `functions`, `ufunc.reduce` and `ufunc.accumulate`."""

    def method(array: Any, axis: Any = 0, dtype: Any = None, **options: Any) -> Any:
        return _reduce(ufunc, array, axis, dtype, **options)

    def without_dtype(a: Any, axis: Any = None, **options: Any) -> Any:
        return _reduce(ufunc, a, axis, **options)

    has_dtype = REDUCTION_KINDS[ufunc] in ("sum", "prod")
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


def _arg_extreme(kind: ops.Kind, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    x, along = flat_if_none(a, axis)
    index, rank = fn.arg_extreme(x, kind, along), np.ndim(a)
    return Tracer.result(index.unsqueeze(*as_axes(axis, rank)) if keepdims and rank else index)


FUNCTIONS[np.argmax] = partial(_arg_extreme, "max")
FUNCTIONS[np.argmin] = partial(_arg_extreme, "min")


@implements(np.logaddexp.reduce)
def log_total(array: Any, axis: Any = 0, *, keepdims: bool = False) -> Tracer:
    x = as_tensor(array)
    dtype = np.logaddexp.resolve_dtypes((x.dtype, x.dtype, None))[-1]
    total = log_sum_exp(x.astype(widened(dtype)), _reduced_axes(axis, x.rank), keepdims)
    return Tracer.result(total.astype(dtype))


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
    padded = as_axis(axis or 0, totals.ndim) if include_initial else None
    widths = [(int(n == padded), 0) for n in range(totals.ndim)]
    return call(np.pad, totals, widths, constant_values=ufunc.identity)


FUNCTIONS[np.cumulative_sum] = partial(_cumulative, np.add)
FUNCTIONS[np.cumulative_prod] = partial(_cumulative, np.multiply)


# Reductions that skip NaN


def _without_nan(x: Any, replacement: float) -> Any:
    return np.where(np.isnan(x), x.dtype.type(replacement), x)


def _skipping_nan(
    function: Any, neutral: int, a: Any, axis: Any = None, dtype: Any = None, **options: Any
) -> Any:
    x = as_array(a)
    x = _without_nan(x, neutral) if is_inexact(x.dtype) else x
    return call(function, x, axis, dtype, **options)


FUNCTIONS[np.nansum] = partial(_skipping_nan, np.sum, 0)
FUNCTIONS[np.nanprod] = partial(_skipping_nan, np.prod, 1)
FUNCTIONS[np.nancumsum] = partial(_skipping_nan, np.cumsum, 0)
FUNCTIONS[np.nancumprod] = partial(_skipping_nan, np.cumprod, 1)


def _nan_extreme(
    function: Any, neutral: float, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    x = as_array(a)
    # For values NumPy takes `fmax` and `fmin`, which know bfloat16's NaN too.
    if not (x.dtype in INEXACT if function in (np.max, np.min) else is_inexact(x.dtype)):
        return function(x, axis, keepdims=keepdims)
    result = function(_without_nan(x, neutral), axis, keepdims=keepdims)
    nothing = as_tensor(np.isnan(x).all(axis, keepdims=keepdims))
    if result.dtype in INEXACT:
        return Tracer.result(fn.where(nothing, np.nan, result.tensor))
    # NumPy raises for a slice of nothing but NaN, and a kernel can fail only by an index check.
    count = dims.product(x.memory.shape[n] for n in as_axes(axis, x.ndim))
    return Tracer.result(fn.check_index(fn.where(nothing, count, result.tensor), count))


FUNCTIONS[np.nanmax] = partial(_nan_extreme, np.max, -np.inf)
FUNCTIONS[np.nanmin] = partial(_nan_extreme, np.min, np.inf)
FUNCTIONS[np.nanargmax] = partial(_nan_extreme, np.argmax, -np.inf)
FUNCTIONS[np.nanargmin] = partial(_nan_extreme, np.argmin, np.inf)


# Means, variances and norms


class _Observations:
    """The elements that a statistic counts, in the type that it is computed in."""

    def __init__(self, a: Any, axis: Any, dtype: Any, where: Any, skip_nan: bool) -> None:
        x = as_tensor(a)
        self.dtype: DType = x.dtype if x.dtype in INEXACT else FLOAT64
        if dtype is not None:
            self.dtype = np.dtype(dtype)
            expect("dtype", self.dtype, *INEXACT)
        self.x, self.axes = x.astype(widened(self.dtype)), as_axes(axis, x.rank)
        self._counted = None if where is True else as_tensor(where, BOOL).broadcast_to(x.shape)
        if skip_nan and is_inexact(x.dtype):
            numbers = ~fn.isnan(x)
            self._counted = numbers if self._counted is None else numbers & self._counted

    def count(self, keepdims: bool) -> Tensor:
        if self._counted is None:
            return self.x.like(dims.product(self.x.shape[n] for n in self.axes))
        count = fn.reduce(self._counted.astype(INT64), "sum", self.axes, keepdims)
        return count.astype(self.x.dtype)

    def sum(self, terms: Tensor, keepdims: bool) -> Tensor:
        terms = terms if self._counted is None else fn.where(self._counted, terms, 0)
        return fn.reduce(terms, "sum", self.axes, keepdims)

    def mean(self, keepdims: bool) -> Tensor:
        return self.sum(self.x, keepdims) / self.count(keepdims)


def _mean(
    skip_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Any = True,
) -> Tracer:
    data = _Observations(a, axis, dtype, where, skip_nan)
    return Tracer.result(data.mean(keepdims).astype(data.dtype))


def _variance(
    skip_nan: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: Any = 0,
    keepdims: bool = False,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
) -> Tracer:
    x = as_tensor(a)
    if mean is not None and x.dtype in INEXACT and not skip_nan:
        x = x.astype(np.result_type(x.dtype, promotes_as(mean)))
    data = _Observations(Tracer.owning(x), axis, dtype, where, skip_nan)
    count = fn.real(data.count(keepdims))
    centre = Tracer.owning(data.mean(keepdims=True)) if mean is None else mean
    # `dtype` is that of the sums, and does not narrow the deviations.
    wide = np.result_type(x.dtype, data.x.dtype, promotes_as(centre))
    squares = fn.abs_squared(x.astype(wide) - as_tensor(centre, wide)).astype(count.dtype)
    ddof = ddof if correction is None else correction
    if not isinstance(ddof, int) or ddof:
        count = fn.maximum(count - as_tensor(ddof, count.dtype), 0)
    result = data.sum(squares, keepdims) / count
    if skip_nan and is_inexact(x.dtype):
        result = fn.where(count > 0, result, np.nan)
    return Tracer.result(result.astype(real_dtype(data.dtype) if dtype is None else data.dtype))


def _deviation(skip_nan: bool, a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return call(np.sqrt, _variance(skip_nan, a, axis, dtype, **options))


for _plain, _skipping, _statistic in (
    (np.mean, np.nanmean, _mean),
    (np.var, np.nanvar, _variance),
    (np.std, np.nanstd, _deviation),
):
    FUNCTIONS[_plain], FUNCTIONS[_skipping] = partial(_statistic, False), partial(_statistic, True)


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    x = as_array(a)
    if weights is None:
        mean = x.mean(axis, keepdims=keepdims)
        count = as_tensor(SymInt.of(dims.product(x.memory.shape[n] for n in as_axes(axis, x.ndim))))
        counts = Tracer.result(count.astype(mean.dtype).broadcast_to(mean.memory.shape))
        return (mean, counts) if returned else mean
    w: Any = as_array(weights)
    if w.ndim != x.ndim:
        if axis is None:
            raise TypeError("an axis must be given when the shapes of a and weights differ")
        named = as_axis_list(axis, x.ndim)
        w = np.moveaxis(w[(..., *[None] * (x.ndim - w.ndim))], range(w.ndim), named)
    dtype = np.result_type(x.dtype, w.dtype, *([] if x.dtype in INEXACT else [FLOAT64]))
    x, w = x.astype(dtype), np.broadcast_to(w, x.shape).astype(dtype)
    total = w.sum(axis, keepdims=keepdims)
    current().check(as_tensor(np.all(total != 0)), "division by zero: the weights sum to 0")
    result = (x * w).sum(axis, keepdims=keepdims) / total
    return (result, total) if returned else result


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [as_array(part) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in given):
        raise ValueError("the observations have more than two axes")
    x = np.vstack([part if rowvar else part.T for part in given])
    x = x.astype(dtype or np.result_type(x.dtype, FLOAT64))
    x = x - x.mean(1, keepdims=True)
    count = call(np.maximum, x.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return (x @ x.T.conj() / count).astype(x.dtype).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviation = np.sqrt(covariance.diagonal().real)
    scaled = as_tensor(covariance / deviation[:, None] / deviation)
    return Tracer.result(fn.each_part(lambda part: clip(part, -1, 1), scaled))


def _vector_norm(x: Any, ord: Any, axis: Any, keepdims: bool) -> Any:
    if isinstance(ord, str):
        raise ValueError(f"vectors have no norm {ord!r}")
    if ord == np.inf:
        return abs(x).max(axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return abs(x).min(axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).astype(real_dtype(x.dtype)).sum(axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_floats(x)
    axes = as_axis_list(axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError("a norm is taken along one or two axes")
    if ord is None or ord in ((2,) if len(axes) == 1 else ("fro", "f")):
        # Without an axis NumPy takes a dot product, which does not round the squares of halves.
        squares = fn.abs_squared(x.tensor.astype(widened(x.dtype) if axis is None else x.dtype))
        total = fn.reduce(squares, "sum", axes, keepdims)
        return np.sqrt(Tracer.result(total.astype(real_dtype(x.dtype))))
    if len(axes) == 1:
        return _vector_norm(x, ord, axes[0], keepdims)
    if ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(moveaxis(x, axes, (-2, -1)))
        result = _vector_norm(values, 1 if ord == "nuc" else ord * np.inf, -1, False)
        return np.expand_dims(result, tuple(axes)) if keepdims else result
    if ord not in (1, -1, np.inf, -np.inf):
        raise ValueError(f"matrices have no norm {ord!r}")
    sums = abs(x).sum(axes[abs(ord) == np.inf], keepdims=True)
    return _vector_norm(sums, np.inf if ord > 0 else -np.inf, tuple(axes), keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return _vector_norm(as_floats(x), ord, axis, keepdims)


FUNCTIONS[np.linalg.matrix_norm] = lambda x, *, keepdims=False, ord="fro": norm(
    x, ord, (-2, -1), keepdims
)


# Finite differences, and their inverse


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x, order = as_array(a), operator.index(n)
    if order < 0:
        raise ValueError("the order cannot be negative")
    if not order:
        return x
    axis = as_axis(axis, x.ndim)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [as_array(part) for part in (prepend, x, append) if part is not None]
    x = call(np.concatenate, [p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(order):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(None, -1))
        x = later != earlier if x.dtype == bool else later - earlier
    return x


FUNCTIONS[np.ediff1d] = lambda ary: diff(as_array(ary).ravel())


def _parabola_slope(f: Any, before: Any, after: Any, offset: Any) -> Any:
    """The slope of the parabola through each three neighbours, at `offset` from the middle one.
    The others lie `before` and `after` that."""
    span = before + after
    return (
        (2 * offset - after) / span / before * f[..., :-2]
        + (after - before - 2 * offset) / after / before * f[..., 1:-1]
        + (2 * offset + before) / span / after * f[..., 2:]
    )


def _inner_slopes(f: Any, steps: Any) -> Any:
    """The derivative at all but the ends. If all steps are equal, an element has no part in its
    own, even if it is not finite."""
    before, after = steps[:-1], steps[1:]
    # This is 0 for equal steps, but its gradient by them is not.
    bend = (1 - after / before) * diff(f, 2)
    central = (f[..., 2:] - f[..., :-2] + np.where(np.isfinite(bend), bend, 0)) / (before + after)
    return np.where((before == after).all(), central, _parabola_slope(f, before, after, 0))


def _derivative(f: Any, spacing: Any, edge_order: int) -> Any:
    """The derivative along the last axis, from the parabola through each three neighbours."""
    size, message = f.memory.shape[-1], f"a gradient needs more than {edge_order} element(s)"
    f.tensor.graph.require_at_most(edge_order + 1, size, message)
    if np.ndim(spacing):
        message = "a spacing is a scalar, or one coordinate for each element"
        steps = diff(Tracer.owning(as_floats(spacing).tensor.with_shape([size], message)))
        inner, head, tail = _inner_slopes(f, steps), steps[:2], steps[-2:]
    else:
        inner = (f[..., 2:] - f[..., :-2]) / (2.0 * spacing)
        head = tail = [1.0 * spacing] * 2
    if edge_order == 1:
        first, last = diff(f[..., :2]) / head[0], diff(f[..., -2:]) / tail[-1]
    else:
        first = _parabola_slope(f[..., :3], head[0], head[1], -head[0])
        last = _parabola_slope(f[..., -3:], tail[0], tail[1], tail[1])
    return np.concatenate([first, inner, last], -1).astype(f.dtype)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x = as_floats(f)
    axes = range(x.ndim) if axis is None else as_sequence(axis)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("give one spacing, or one for each axis")
    if edge_order not in (1, 2):
        raise ValueError("edge_order must be 1 or 2")
    results = tuple(
        moveaxis(_derivative(moveaxis(x, n, -1), spacing, edge_order), -1, n)
        for n, spacing in zip(axes, spacings)
    )
    return results[0] if len(results) == 1 else results


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    heights, number = as_array(y), as_axis(axis, np.ndim(y))
    if np.ndim(x) == 1:
        dx = diff(x)[(..., *[None] * (heights.ndim - 1 - number))]
    elif x is not None:
        dx = diff(x, axis=axis)
    sides = along(heights, number, slice(1, None)) + along(heights, number, slice(None, -1))
    return (dx * sides / 2.0).sum(axis)


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Any:
    x, half = moveaxis(p, axis, -1), period / 2
    steps = diff(x)
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = np.where(abs(steps) < (half if discont is None else discont), 0, wrapped - steps)
    expect("dtype", dtype := np.result_type(x.dtype, promotes_as(period)), *FLOATS)
    unwrapped = np.concatenate([x[..., :1], x[..., 1:] + jumps.cumsum(-1)], -1)
    return moveaxis(unwrapped.astype(dtype), -1, axis)
