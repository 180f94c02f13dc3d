"""The methods of `np.random.Generator` and `RandomState`, with numbers from our own Philox.

A method here has NumPy's signature, and gives NumPy's distribution and result type.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, elementwise, ops, random, shapes, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import as_shape_parameter
from tenjit.dialect.dims import Shape
from tenjit.dialect.types import BOOL, FLOAT32, FLOAT64, INT64, DType
from tenjit.frontends.decompositions import linalg, nn, sampling
from tenjit.frontends.numpy.context import current, unsupported
from tenjit.frontends.numpy.conversion import as_array, as_axis, as_shape, as_tensor, store
from tenjit.frontends.numpy.tracers import Form, Tracer, as_dim, call

_UINT64 = np.dtype(np.uint64)
#: A mean or a count from here on would overflow an int64.
_HUGE = 2.0**62


def draw(sampler: "Sampler", name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Trace a call of the method `name`."""
    if name.startswith("_") or not callable(method := getattr(sampler, name, None)):
        raise unsupported("these random numbers cannot be traced: draw them outside")
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError as error:
        raise unsupported(f"cannot be traced with these arguments: {error}") from None
    return method(*args, **kwargs)


def _require(holds: Tensor, message: str) -> None:
    if holds.scalar is None:
        current().check(fn.reduce(holds, "min", range(holds.rank)), message)
    elif not holds.scalar:
        raise ValueError(message)


def _valid(x: Tensor, holds: Tensor, message: str) -> Tensor:
    """`x`, checked. The check comes last, so a loop that needs `x` gets 1 where it is bad."""
    _require(holds, message)
    return fn.where(holds, x, 1)


def _nonnegative(value: Any, name: str) -> Tensor:
    x = as_tensor(value, FLOAT64)
    return _valid(x, ~(x < 0), f"{name} < 0")


def _positive(value: Any, name: str) -> Tensor:
    x = as_tensor(value, FLOAT64)
    return _valid(x, ~(x <= 0), f"{name} <= 0")


def _lift(total: Tensor) -> Tensor:
    """A factor for gamma shapes with this `total`, lest all logarithms of their draws be infinite.
    Of such small shapes one draw dwarfs the others, and only their ratios tell which."""
    return fn.where(total < 1e-200, 1e150, total.like(1))


def _shape(size: Any, *parameters: Tensor) -> Shape:
    """The shape of the result. The parameters must broadcast to a given `size`."""
    if size is None:
        return shapes.broadcast(current().graph, (), *(x.shape for x in parameters))
    for x in parameters:
        x.broadcast_to(as_shape(size))
    return as_shape(size)


def _result(x: Tensor, size: Any) -> Tracer:
    """Without a size or an array among the parameters, NumPy gives a Python number."""
    if size is None and not x.rank:
        return Tracer.owning(x.astype(FLOAT64) if x.dtype == FLOAT32 else x, Form.PYTHON)
    return Tracer.owning(x, contiguous=True)


def _float_type(dtype: Any) -> DType:
    if np.dtype(dtype) not in (FLOAT32, FLOAT64):
        raise TypeError(f"random floats are float32 or float64, and not {np.dtype(dtype)}")
    return np.dtype(dtype)


def _bound(value: Any, dtype: DType) -> Any:
    """A Python integer, or an array of integers. Floats are truncated to `dtype`."""
    if isinstance(value, int | float | np.number):
        return int(value)
    return x if (x := as_array(value)).dtype.kind in "iu" else x.astype(dtype)


class Sampler:
    """The methods that the two classes share."""

    def __init__(self, seed: random.Seed) -> None:
        self._seed = seed

    def _uniform(self, shape: Shape, dtype: DType = FLOAT64) -> Tensor:
        return random.uniform(current().graph, shape, dtype, self._seed)

    def _normal(self, shape: Shape, dtype: DType = FLOAT64) -> Tensor:
        return random.normal(current().graph, shape, dtype, self._seed)

    def _exponential(self, shape: Shape, dtype: DType = FLOAT64) -> Tensor:
        return 0 - fn.log(1 - self._uniform(shape, dtype))

    def _inside(self, shape: Shape) -> Tensor:
        """Uniform, and never 0."""
        return fn.maximum(self._uniform(shape), 2.0**-54)

    def _log_gamma(self, alpha: Tensor, shape: Shape) -> Tensor:
        return sampling.log_gamma_draw(as_shape_parameter(alpha).broadcast_to(shape), self._seed)

    def _chi_square(self, df: Tensor, shape: Shape) -> Tensor:
        return 2 * fn.exp(self._log_gamma(df / 2, shape))

    def _located(self, standard: Callable[[Shape], Tensor], loc: Any, scale: Any, size: Any) -> Any:
        loc, scale = as_tensor(loc, FLOAT64), _nonnegative(scale, "scale")
        return _result(standard(_shape(size, loc, scale)) * scale + loc, size)

    # Formulas of one or two uniform numbers

    def random(self, size: Any = None, dtype: Any = FLOAT64) -> Tracer:
        return _result(self._uniform(_shape(size), _float_type(dtype)), size)

    def standard_normal(self, size: Any = None, dtype: Any = FLOAT64) -> Tracer:
        return _result(self._normal(_shape(size), _float_type(dtype)), size)

    def standard_exponential(self, size: Any = None, dtype: Any = FLOAT64, method: str = "") -> Any:
        return _result(self._exponential(_shape(size), _float_type(dtype)), size)

    def standard_cauchy(self, size: Any = None) -> Tracer:
        return _result(elementwise(ops.Tan(), (self._inside(_shape(size)) - 0.5) * math.pi), size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Tracer:
        low, high = as_tensor(low, FLOAT64), as_tensor(high, FLOAT64)
        return _result(self._uniform(_shape(size, low, high)) * self._width(low, high) + low, size)

    def _width(self, low: Tensor, high: Tensor) -> Tensor:
        _require(abs(high - low) < np.inf, "high - low is not finite")
        return high - low

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tracer:
        return self._located(self._normal, loc, scale, size)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Tracer:
        return _result(fn.exp(self.normal(mean, sigma, size).tensor), size)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Tracer:
        return self._located(self._exponential, 0, scale, size)

    def rayleigh(self, scale: Any = 1.0, size: Any = None) -> Tracer:
        return self._located(lambda shape: fn.sqrt(2 * self._exponential(shape)), 0, scale, size)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tracer:
        def standard(shape: Shape) -> Tensor:
            u = self._inside(shape)
            return fn.copysign(fn.log(2 * fn.minimum(u, 1 - u)), u - 0.5)

        return self._located(standard, loc, scale, size)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tracer:
        def standard(shape: Shape) -> Tensor:
            u = self._inside(shape)
            return fn.log(u / (1 - u))

        return self._located(standard, loc, scale, size)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tracer:
        return self._located(lambda shape: -fn.log(-fn.log(self._inside(shape))), loc, scale, size)

    def weibull(self, a: Any, size: Any = None) -> Tracer:
        a = _nonnegative(a, "a")
        drawn = fn.power(self._exponential(_shape(size, a)), 1 / a)
        return _result(fn.where(a.equal(0), 0, drawn), size)

    def pareto(self, a: Any, size: Any = None) -> Tracer:
        a = _positive(a, "a")
        return _result(elementwise(ops.Expm1(), self._exponential(_shape(size, a)) / a), size)

    def geometric(self, p: Any, size: Any = None) -> Tracer:
        p = as_tensor(p, FLOAT64)
        _require((p > 0) & (p <= 1), "p <= 0, p > 1 or p is NaN")
        failures = fn.floor(self._exponential(_shape(size, p)) / -fn.log1p(-p))
        return _result(fn.minimum(failures, _HUGE).astype(INT64) + 1, size)

    def multivariate_normal(
        self, mean: Any, cov: Any, size: Any = None, *, method: str = "svd"
    ) -> Tracer:
        """Any `method` gives the same distribution."""
        mean, cov = as_tensor(mean, FLOAT64), as_tensor(cov, FLOAT64)
        if (mean.rank, cov.rank) != (1, 2):
            raise ValueError("mean must have one axis, and cov two")
        cov = cov.with_shape(mean.shape * 2, "cov must be square, with the length of mean")
        # A semidefinite matrix has a factor too, once its diagonal is raised by a rounding error.
        k = fn.iota(cov.graph, mean.size)
        raised = fn.where(k.unsqueeze(1).equal(k), cov * (1 + 2.0**-40) + 1e-300, cov)
        factor = linalg.try_cholesky(raised, upper=False)
        _require(~fn.isnan(factor), "cov is not positive semidefinite")
        noise = self._normal((*_shape(size), 1, *mean.shape))
        return _result(fn.matmul(noise, factor.move_axis(0, 1)).squeeze(-2) + mean, ())

    # By rejection

    def standard_gamma(self, shape: Any, size: Any = None, dtype: Any = FLOAT64) -> Tracer:
        alpha = _nonnegative(shape, "shape")
        drawn = fn.exp(self._log_gamma(alpha, _shape(size, alpha)))
        return _result(drawn.astype(_float_type(dtype)), size)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Tracer:
        alpha, scale = _nonnegative(shape, "shape"), _nonnegative(scale, "scale")
        return _result(fn.exp(self._log_gamma(alpha, _shape(size, alpha, scale))) * scale, size)

    def chisquare(self, df: Any, size: Any = None) -> Tracer:
        df = _positive(df, "df")
        return _result(self._chi_square(df, _shape(size, df)), size)

    def standard_t(self, df: Any, size: Any = None) -> Tracer:
        shape = _shape(size, df := _positive(df, "df"))
        return _result(self._normal(shape) * fn.sqrt(df / self._chi_square(df, shape)), size)

    def beta(self, a: Any, b: Any, size: Any = None) -> Tracer:
        shape = _shape(size, a := _positive(a, "a"), b := _positive(b, "b"))
        log_a, log_b = (self._log_gamma(x * _lift(a + b), shape) for x in (a, b))
        return _result(fn.sigmoid(log_a - log_b), size)

    def dirichlet(self, alpha: Any, size: Any = None) -> Tracer:
        if (alpha := _nonnegative(alpha, "alpha")).rank != 1:
            raise ValueError("alpha must have one axis")
        total = fn.reduce(alpha, "sum", [0])
        logs = self._log_gamma(alpha * _lift(total), (*_shape(size), *alpha.shape))
        return _result(fn.where(total.equal(0), 0, nn.softmax(logs, (logs.rank - 1,))), ())

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Tracer:
        lam = as_tensor(lam, FLOAT64)
        lam = _valid(lam, (lam >= 0) & (lam < _HUGE), "lam < 0, lam is NaN or lam is too large")
        drawn = sampling.poisson(lam.broadcast_to(_shape(size, lam)), self._seed)
        return _result(drawn.astype(INT64), size)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Tracer:
        n, p = as_array(n).astype(INT64).tensor, as_tensor(p, FLOAT64)
        n = _valid(n, n >= 0, "n < 0")
        shape = _shape(size, n, p := _valid(p, (p >= 0) & (p <= 1), "p < 0, p > 1 or p is NaN"))
        drawn = sampling.binomial(n.broadcast_to(shape), p.broadcast_to(shape), self._seed)
        return _result(drawn, size)

    # Integers, samples and orders

    def _integers(self, low: Any, high: Any, size: Any, dtype: Any, endpoint: bool) -> Tensor:
        dtype, (low, high) = np.dtype(dtype), (0, low) if high is None else (low, high)
        if dtype.kind not in "biu":
            raise TypeError(f"random integers cannot be {dtype}")
        least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        wide, beyond = _UINT64 if dtype == _UINT64 else INT64, int(not endpoint)
        low, high = _bound(low, wide), _bound(high, wide)
        # These comparisons are exact, and come before anything that may wrap.
        fits = (low <= high if endpoint else low < high) & (low >= least) & (high <= most + beyond)
        _require(as_tensor(fits), f"low >= high, or they are out of bounds for {dtype}")
        last = high - beyond if isinstance(high, int) else high.astype(wide) - beyond
        first, last = as_tensor(low, wide), as_tensor(last, wide)
        width = (last - first).astype(_UINT64).broadcast_to(_shape(size, first, last))
        return (sampling.up_to(width, self._seed).astype(first.dtype) + first).astype(dtype)

    def _indices(self, count: dims.Dim, shape: Shape, replace: bool, p: Any) -> Tensor:
        """Positions in `range(count)`, with the probabilities `p`."""
        graph, wanted = current().graph, dims.product(shape)
        graph.require_at_most(dims.minimum(wanted, 1), count, "there is nothing to choose from")
        if not replace:
            graph.require_at_most(wanted, count, "the sample is larger than the population")
        if p is None and replace:
            last = graph.constant(0, _UINT64).like(count - 1).broadcast_to(shape)
            return sampling.up_to(last, self._seed).astype(INT64)
        if p is None:
            return sorting.argsort(
                random.bits(graph, [count], self._seed), 0, count=wanted
            ).reshape(shape)
        tolerance = math.sqrt(np.finfo(FLOAT32 if as_array(p).dtype == FLOAT32 else FLOAT64).eps)
        p = as_tensor(p, FLOAT64).with_shape([count], "a and p must have the same size")
        _require(p >= 0, "probabilities are not non-negative")
        _require(abs(fn.reduce(p, "sum", [0]) - 1) <= tolerance, "probabilities do not sum to 1")
        if replace:
            totals = fn.scan(p, "sum", 0)
            targets = self._uniform((wanted,)) * totals.slice(0, -1, None)
            found = sorting.searchsorted(totals, targets, right=True)
            return fn.minimum(found, count - 1).reshape(shape)
        enough = fn.reduce((p > 0).astype(INT64), "sum", [0]) >= wanted
        _require(enough, "fewer non-zero entries in p than size")
        # An exponential race: the earliest of clocks with these rates win.
        return sorting.argsort(self._exponential((count,)) / p, 0, count=wanted).reshape(shape)

    def choice(
        self,
        a: Any,
        size: Any = None,
        replace: bool = True,
        p: Any = None,
        axis: Any = 0,
        shuffle: bool = True,
    ) -> Any:
        if not (x := as_array(a)).ndim:
            return _result(self._indices(as_dim(a), _shape(size), replace, p), size)
        count = x.memory.shape[axis := as_axis(axis, x.ndim)]
        chosen = self._indices(count, _shape(size), replace, p)
        taken = x.tensor.graph.emit(ops.Gather(axis), x.tensor, chosen)
        return Tracer.result(taken) if size is None else Tracer.owning(taken)

    def permutation(self, x: Any, axis: Any = 0) -> Any:
        x = array if (array := as_array(x)).ndim else as_array(call(np.arange, x))
        return self.choice(x, x.shape[as_axis(axis, x.ndim)], replace=False, axis=axis)

    def shuffle(self, x: Any, axis: Any = 0) -> None:
        if not isinstance(x, Tracer) or not x.ndim:
            raise unsupported("only an array can be shuffled: use permutation")
        store(x, self.permutation(x, axis))


class Generator(Sampler):
    def _width(self, low: Tensor, high: Tensor) -> Tensor:
        _require(~(high < low), "high - low < 0")
        return super()._width(low, high)

    def integers(
        self,
        low: Any,
        high: Any = None,
        size: Any = None,
        dtype: Any = INT64,
        endpoint: bool = False,
    ) -> Tracer:
        drawn = self._integers(low, high, size, dtype, endpoint)
        is_python = dtype is int or dtype is bool
        return _result(drawn, size) if is_python or size is not None else Tracer.result(drawn)

    def permuted(self, x: Any, *, axis: Any = None) -> Any:
        array = as_array(x)
        if axis is None:
            return self.permutation(array.ravel()).reshape(array.shape)
        keys = random.bits(current().graph, array.memory.shape, self._seed)
        order = sorting.argsort(keys, as_axis(axis, array.ndim))
        return call(np.take_along_axis, array, Tracer.owning(order), axis)


class RandomState(Sampler):
    random_sample = Sampler.random

    def rand(self, *shape: Any) -> Tracer:
        return self.random(shape or None)

    def randn(self, *shape: Any) -> Tracer:
        return self.standard_normal(shape or None)

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Tracer:
        return Generator(self._seed).integers(low, high, size, dtype)
