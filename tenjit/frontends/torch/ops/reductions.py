"""Reductions, scans, norms and distances, sorting and histograms."""

import math
from functools import partial
from typing import Any, TypeAlias

from tenjit.dialect import Tensor, dims, ops, shapes, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import pull_back
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    COMPLEXES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    widened,
)
from tenjit.frontends.decompositions import ensure, movement, nn
from tenjit.frontends.decompositions.arithmetic import isfinite
from tenjit.frontends.torch.ops.views import with_an_axis
from tenjit.frontends.torch.registry import Ints, Node, aten, derivative

#: The axes of a reduction. None and the empty list both mean all axes.
Axes: TypeAlias = int | Ints | None


def _axes(x: Tensor, axes: Axes) -> tuple[int, ...]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return shapes.axes(listed, x.rank) if x.rank else ()


def _bools_as_ints(x: Tensor) -> Tensor:
    """`x` with bools as int64, since the primitives neither add nor multiply bools."""
    return x.astype(INT64) if x.dtype == BOOL else x


def _sum_or_product(
    kind: ops.Kind, x: Tensor, axes: Axes = None, keepdim: bool = False, *, node: Node
) -> Tensor:
    return fn.reduce(_bools_as_ints(node.tensor(x)), kind, _axes(x, axes), keepdim)


def _extreme(kind: ops.Kind, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    for axis in _axes(x, axes):
        x.graph.require_at_most(1, x.shape[axis], f"cannot find the {kind} of no elements")
    return fn.reduce(x, kind, _axes(x, axes), keepdim)


def _any_or_all(kind: ops.Kind, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return fn.reduce(x.astype(BOOL), kind, () if axes == [] else _axes(x, axes), keepdim)


def _arg_extreme(kind: ops.Kind, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    rows = x.reshape([x.size]) if dim is None or not x.rank else x
    found = fn.arg_extreme(rows, kind, dim or 0)
    return found.unsqueeze(*_axes(x, dim)) if keepdim else found


def _extreme_with_index(kind: ops.Kind, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return [_extreme(kind, x, dim, keepdim), _arg_extreme(kind, x, dim, keepdim)]


def _scan(kind: ops.Kind, x: Tensor, dim: int, *, node: Node) -> Tensor:
    return fn.scan(with_an_axis(_bools_as_ints(_doubled(node.tensor(x)))), kind, dim)


def _doubled(x: Tensor) -> Tensor:
    """`x` in the type that eager's running sums and variances have on a CPU."""
    return x.astype({FLOAT32: FLOAT64, COMPLEX64: COMPLEX128}.get(x.dtype, x.dtype))


def _scan_extreme(kind: ops.Kind, x: Tensor, dim: int) -> list[Tensor]:
    x = with_an_axis(x)
    best = fn.scan(x, kind, dim)
    indices = fn.where(x.equal(best) | fn.isnan(x), fn.positions(x, dim), 0)
    return [best, fn.scan(indices, "max", dim)]


aten("sum sum.dim_IntList")(partial(_sum_or_product, "sum"))
aten("prod prod.dim_int")(partial(_sum_or_product, "prod"))
aten("any any.dim any.dims _is_any_true")(partial(_any_or_all, "max"))
aten("all all.dim all.dims _is_all_true")(partial(_any_or_all, "min"))
aten("cumsum")(partial(_scan, "sum"))
aten("cumprod")(partial(_scan, "prod"))
_kind: ops.Kind
for _kind in ("max", "min"):
    aten(f"{_kind} a{_kind}")(partial(_extreme, _kind))
    aten(f"arg{_kind}")(partial(_arg_extreme, _kind))
    aten(f"{_kind}.dim")(partial(_extreme_with_index, _kind))
    aten(f"cum{_kind}")(partial(_scan_extreme, _kind))


@derivative("cumprod")
def _(gradients: Any, results: Any, x: Any, dim: int, dtype: Any = None) -> list[Any]:
    """A gradient in linear time. Torch's traced formula has a term for each pair of elements."""

    def from_here_on(products: Any) -> Any:
        return (gradients[0] * products.conj()).flip(dim).cumsum(dim).flip(dim)

    is_complex, x = x.is_complex(), x.to(results[0].dtype)
    zeros = (x == 0).cumsum(dim)
    is_first = (zeros == 1) & (x == 0)
    at_zero = from_here_on(x.masked_fill(is_first, 1).cumprod(dim)).where(is_first, 0)
    found = (from_here_on(results[0]) / x.conj()).where(zeros == 0, at_zero)
    return [found if is_complex else found.real]


@aten("diff")
def diff(x: Tensor, order: int, dim: int, before: Any, after: Any, *, node: Node) -> Tensor:
    x = fn.concat([node.tensor(part) for part in (before, x, after) if part], dim) if order else x
    for _ in range(order):
        later, earlier = x.slice(dim, 1, None), x.slice(dim, None, -1)
        x = later ^ earlier if x.dtype == BOOL else later - earlier
    return x


@aten("mean mean.dim", promotes=1)
def mean(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return fn.mean(x, _axes(x, axes), keepdim)


@aten("var_mean.correction", promotes=1)
def var_mean(x: Tensor, axes: Axes, *, correction: Any, keepdim: bool) -> list[Tensor]:
    """Norms decompose into this, so unlike `var` it does not take the time to go by float64."""
    axes = _axes(x, axes)
    centre, variance = nn.moments(fn.real(x), axes)
    if x.dtype in COMPLEXES:
        imag, more = nn.moments(fn.imag(x), axes)
        centre, variance = fn.from_parts(centre, imag), variance + more
    if correction != 0:
        count = variance.like(dims.product(x.shape[axis] for axis in axes))
        freedom = fn.maximum(count - (1 if correction is None else correction), 0)
        variance = variance * (count / freedom)
    return [value if keepdim else value.squeeze(*axes) for value in (variance, centre)]


@aten("var.correction", promotes=1)
def var(x: Tensor, axes: Axes, *, correction: Any, keepdim: bool) -> Tensor:
    return var_mean(_doubled(x), axes, correction=correction, keepdim=keepdim)[0]


@aten("std.correction", promotes=1)
def std(x: Tensor, axes: Axes, *, correction: Any, keepdim: bool) -> Tensor:
    return fn.sqrt(var(x, axes, correction=correction, keepdim=keepdim))


@aten("linalg_vector_norm", promotes=1)
def vector_norm(x: Tensor, order: float, axes: Axes, keepdim: bool = False) -> Tensor:
    axes = _axes(x, axes)
    if order == 2:
        return fn.sqrt(fn.reduce(fn.abs_squared(x), "sum", axes, keepdim))
    x = abs(x) if x.dtype in COMPLEXES else x
    if abs(order) == math.inf:
        return fn.reduce(abs(x), "max" if order > 0 else "min", axes, keepdim)
    if order in (0, 1):
        terms = abs(x) if order else x.astype(BOOL).astype(x.dtype)
        return fn.reduce(terms, "sum", axes, keepdim)
    total = fn.reduce(fn.power(abs(x), x.like(order)), "sum", axes, keepdim)
    return fn.power(total, x.like(1 / order))


@aten("_cdist_forward", promotes=2)
def cdist(a: Tensor, b: Tensor, order: float) -> Tensor:
    return vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)


@aten("_cdist_backward")
def cdist_backward(g: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor) -> Tensor:
    terms = _norm_backward(g, a.unsqueeze(-2) - b.unsqueeze(-3), order, distances)
    return fn.reduce(terms, "sum", [-2])


def _norm_backward(g: Tensor, x: Tensor, order: float, norm: Tensor) -> Tensor:
    """The gradient of `x`, given the gradient `g` of its `norm` along the last axis."""
    g, norm = g.unsqueeze(-1), norm.unsqueeze(-1)
    if order == math.inf:
        return fn.where(abs(x).equal(norm), g * fn.sign(x), 0)
    slope = x / norm if order == 2 else fn.sign(x) * fn.power(abs(x) / norm, x.like(order - 1))
    return fn.where(x.equal(0), 0, g * slope if order else x.like(0))


def _differences(x: Tensor) -> Tensor:
    """The difference of each pair of rows, in the row-major order of the upper triangle."""
    count = x.shape[0]
    rows, pairs = fn.iota(x.graph, count), fn.iota(x.graph, count * (count - 1) // 2)
    starts = rows * (2 * count - 1 - rows) / 2
    first = sorting.searchsorted(starts, pairs, right=True) - 1
    second = pairs - fn.take(starts, first, 0) + first + 1
    return fn.take(x, first, 0) - fn.take(x, second, 0)


aten("_pdist_forward", promotes=1)(lambda x, order: vector_norm(_differences(x), order, -1))


@aten("_pdist_backward")
def pdist_backward(g: Tensor, x: Tensor, order: float, distances: Tensor) -> Tensor:
    return pull_back(_differences, x, _norm_backward(g, _differences(x), order, distances))


@aten("topk")
def topk(x: Tensor, k: Dim, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    return sorting.top_k(with_an_axis(x), k if x.rank else 1, dim, largest)


@aten("sort sort.stable")
def sort(x: Tensor, dim: int, descending: bool, *, stable: Any = True) -> tuple[Tensor, Tensor]:
    return topk(x, with_an_axis(x).shape[dim], dim, descending)


@aten("logsumexp", promotes=1)
def logsumexp(x: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    return nn.log_sum_exp(x, _axes(x, axes), keepdim)


def _median(skips_nans: bool, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The lower median and its index. Unless it `skips_nans`, the first NaN wins."""
    x = with_an_axis(x)
    x.graph.require_at_most(1, x.shape[dim], "cannot find the median of no elements")
    order = sorting.argsort(x, dim)  # NaNs sort last.
    if skips_nans and x.dtype in FLOATS:
        count = fn.reduce((~fn.isnan(x)).astype(INT64), "sum", [dim], keepdims=True)
        index = fn.take_along_axis(order, fn.maximum(count - 1, 0) / 2, dim)
    else:
        index = order.narrow(dim, (x.shape[dim] - 1) // 2, 1)
        if x.dtype in FLOATS:
            has_nan = fn.reduce(fn.isnan(x), "max", [dim], keepdims=True)
            index = fn.where(has_nan, fn.arg_extreme(x, "max", dim).unsqueeze(dim), index)
    found = fn.take_along_axis(x, index, dim), index
    return [each if keepdim else each.squeeze(dim) for each in found]


def _median_of_all(skips_nans: bool, x: Tensor) -> Tensor:
    """As `_median`, but without the index it needs no sort."""
    x.graph.require_at_most(1, x.size, "cannot find the median of no elements")
    flat = x.reshape([x.size])
    count = fn.reduce((~fn.isnan(flat)).astype(INT64), "sum", [0], keepdims=True)
    rank = fn.maximum(count - 1, 0) / 2
    rank = rank if skips_nans else fn.where(count < x.size, count, rank)
    return fn.take(sorting.partition(flat, rank, 0), rank, 0).squeeze(0)


aten("median.dim")(partial(_median, False))
aten("median")(partial(_median_of_all, False))
aten("nanmedian.dim")(partial(_median, True))
aten("nanmedian")(partial(_median_of_all, True))


@aten("bincount")
def bincount(x: Tensor, weights: Tensor | None, least: Dim) -> Tensor:
    indices = x.astype(INT64)
    terms = indices.like(1) if weights is None else weights.astype(FLOAT64)
    return movement.bincount(indices, terms, least)


@aten("histc")
def histc(x: Tensor, bins: int, least: float, most: float) -> Tensor:
    """A histogram. Elements outside the range go to an extra bin, which is dropped."""
    x = x.reshape([x.size]).astype(widened(x.dtype) if x.dtype in FLOATS else FLOAT64)
    low, high = x.like(least), x.like(most)
    if least == most and x.size != 0:
        low, high = fn.reduce(x, "min", [0]), fn.reduce(x, "max", [0])
    ensure(isfinite(low) & isfinite(high), "the range of a histogram is not finite")
    margin = low.equal(high).astype(x.dtype)
    low, high = low - margin, high + margin
    indices = fn.minimum((x - low) * bins / (high - low), bins - 1)
    indices = fn.where((x >= low) & (x <= high), indices, bins).astype(INT64)
    return movement.count_into(indices, indices.like(1), bins + 1).narrow(0, 0, bins)


@aten("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    bounds: Tensor, values: Any, *, right: bool, side: Any = None, sorter: Any = None, node: Node
) -> Tensor:
    bounds = bounds if sorter is None else fn.take_along_axis(bounds, sorter, -1)
    bounds, values = (node.tensor(value, node.promoted()) for value in (bounds, values))
    return sorting.searchsorted(bounds, values, right or side == "right")


@aten("bucketize.Tensor bucketize.Scalar")
def bucketize(values: Any, bounds: Tensor, *, right: bool, node: Node) -> Tensor:
    return searchsorted(bounds, values, right=right, node=node)
