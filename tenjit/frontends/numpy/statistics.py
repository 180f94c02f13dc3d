"""Means, spreads and norms."""

from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, FLOAT64, FLOATS, INT64, DType, widened
from tenjit.frontends.numpy.context import current, unsupported
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_array,
    as_axes,
    as_axis,
    as_sequence,
    as_tensor,
    expect,
    implements,
)
from tenjit.frontends.numpy.values import Traced, call


class _Sample:
    """The elements that a statistic is taken of, in the type that it is computed in."""

    def __init__(self, a: Any, axis: Any, dtype: Any, where: Any, skip_nan: bool) -> None:
        x = as_tensor(a)
        self.dtype: DType = x.dtype if x.dtype in FLOATS else FLOAT64
        if dtype is not None:
            self.dtype = np.dtype(dtype)
            expect("dtype", self.dtype, *FLOATS)
        self.x, self.axes = x.astype(widened(self.dtype)), as_axes(axis, x.rank)
        self._counted = None if where is True else as_tensor(where, BOOL).broadcast_to(x.shape)
        if skip_nan and x.dtype in FLOATS:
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
) -> Traced:
    sample = _Sample(a, axis, dtype, where, skip_nan)
    return Traced.result(sample.mean(keepdims).astype(sample.dtype))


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
) -> Traced:
    sample = _Sample(a, axis, dtype, where, skip_nan)
    x, count = sample.x, sample.count(keepdims)
    deviation = x - (sample.mean(keepdims=True) if mean is None else as_tensor(mean, x.dtype))
    ddof = ddof if correction is None else correction
    if not isinstance(ddof, int) or ddof:
        count = fn.maximum(count - as_tensor(ddof, x.dtype), 0)
    result = sample.sum(deviation * deviation, keepdims) / count
    if skip_nan and as_array(a).dtype in FLOATS:
        result = fn.where(count > 0, result, np.nan)
    return Traced.result(result.astype(sample.dtype))


def _deviation(skip_nan: bool, *args: Any, **options: Any) -> Any:
    return call(np.sqrt, _variance(skip_nan, *args, **options))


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
    if weights is None and not returned:
        return x.mean(axis, keepdims=keepdims)
    w = np.ones_like(x) if weights is None else as_array(weights)
    if w.ndim != x.ndim:
        if axis is None:
            raise TypeError("an axis must be given when the shapes of a and weights differ")
        named = [as_axis(n, x.ndim) for n in as_sequence(axis)]
        w = np.moveaxis(w[(..., *[None] * (x.ndim - w.ndim))], range(w.ndim), named)
    dtype = np.result_type(x.dtype, w.dtype, *([] if x.dtype in FLOATS else [FLOAT64]))
    x, w = x.astype(dtype), np.broadcast_to(w, x.shape).astype(dtype)
    total = w.sum(axis, keepdims=keepdims)
    if weights is not None:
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
    dtype: Any = FLOAT64,
) -> Any:
    given = [as_array(part) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in given):
        raise ValueError("the observations have more than two axes")
    x = np.vstack([part if rowvar else part.T for part in given]).astype(dtype or FLOAT64)
    x = x - x.mean(1, keepdims=True)
    count = call(np.maximum, x.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return (x @ x.T / count).astype(x.dtype).squeeze()


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = FLOAT64) -> Any:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviation = np.sqrt(covariance.diagonal())
    return (covariance / deviation[:, None] / deviation).clip(-1, 1)


def _vector_norm(x: Any, ord: Any, axis: Any, keepdims: bool) -> Any:
    if isinstance(ord, str):
        raise ValueError(f"vectors have no norm {ord!r}")
    if ord == np.inf:
        return abs(x).max(axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return abs(x).min(axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).astype(x.dtype).sum(axis, keepdims=keepdims)
    return (abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = x if (x := as_array(x)).dtype in FLOATS else x.astype(FLOAT64)
    axes = [as_axis(n, x.ndim) for n in (range(x.ndim) if axis is None else as_sequence(axis))]
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError("a norm is taken along one or two axes")
    if ord is None or ord in ((2,) if len(axes) == 1 else ("fro", "f")):
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if len(axes) == 1:
        return _vector_norm(x, ord, axes[0], keepdims)
    if ord not in (1, -1, np.inf, -np.inf):
        raise unsupported(f"the matrix norm {ord!r} needs singular values, which cannot be traced")
    sums = abs(x).sum(axes[abs(ord) == np.inf], keepdims=True)
    return _vector_norm(sums, np.inf if ord > 0 else -np.inf, tuple(axes), keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    x = x if (x := as_array(x)).dtype in FLOATS else x.astype(FLOAT64)
    return _vector_norm(x, ord, axis, keepdims)


FUNCTIONS[np.linalg.matrix_norm] = lambda x, *, keepdims=False, ord="fro": norm(
    x, ord, (-2, -1), keepdims
)
