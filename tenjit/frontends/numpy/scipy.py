"""Functions of `scipy.special` and `scipy.fft`. tenjit never imports SciPy itself."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import has_variables
from tenjit.dialect.types import FLOAT64, INEXACT, widened
from tenjit.frontends.decompositions import nn
from tenjit.frontends.decompositions.arithmetic import Body, isfinite
from tenjit.frontends.decompositions.special import log_gamma
from tenjit.frontends.numpy import fourier
from tenjit.frontends.numpy.conversion import as_axes, promoted
from tenjit.frontends.numpy.elementwise import register_ufunc
from tenjit.frontends.numpy.tracers import FUNCTIONS, Tracer


def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    log = fn.log(y)
    at_zero = fn.where(isfinite(log), x * log + 0, 0)  # A product, for the slope. It is never -0.
    return fn.where(x.equal(0) & ~fn.isnan(y), at_zero, x * log)


_UFUNCS: dict[str, Body] = {
    "erf": fn.erf,
    "expit": fn.sigmoid,
    "log_expit": lambda x: -nn.softplus(-x),
    "xlogy": _xlogy,
    "gammaln": lambda x: fn.where(x.equal(-math.inf), x, log_gamma(x)),
}


def _as_floats(*values: Any) -> list[Tensor]:
    return [x if x.dtype in INEXACT else x.astype(FLOAT64) for x in promoted(*values)]


def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """The largest terms are summed apart, so that a result near 0 keeps its digits."""
    given = _as_floats(a, 1 if b is None else b)
    x, weights = (each.astype(widened(each.dtype)) for each in given)
    x = x if b is None else fn.where(weights.equal(0) & ~isfinite(x), -math.inf, x)
    x = x if x.rank else x.unsqueeze(0)
    axes = as_axes(axis, x.rank)
    peak = fn.reduce(fn.where(weights.equal(0), -math.inf, x), "max", axes, keepdims=True)
    gap = x - peak
    if b is not None:  # A term of weight 0 has a slope, and may lie far above the peak.
        gap = fn.minimum(gap, math.floor(math.log(np.finfo(x.dtype).max)))
    terms = fn.exp(gap) * weights
    # What the largest terms leave for the rest is 0, but has their slope.
    left = fn.where(isfinite(terms), terms - weights, 0) if has_variables(x.graph) else 0
    parts = fn.where(x.equal(peak), weights, 0), fn.where(x.equal(peak), left, terms)
    largest, rest = (fn.reduce(part, "sum", axes, keepdims=True) for part in parts)
    total = largest + rest
    size = fn.log(abs(total) if return_sign else total)
    log = fn.where(abs(total - 1) < 0.5, fn.log1p(largest - 1 + rest), size) + peak
    sign = fn.where(peak.equal(-math.inf), 0, fn.sign(total))
    results = [(y if keepdims else y.squeeze(*axes)).astype(given[0].dtype) for y in (log, sign)]
    return tuple(map(Tracer.result, results)) if return_sign else Tracer.result(results[0])


def _normalized(function: Callable[..., Tensor], x: Any, axis: Any = None) -> Tracer:
    (tensor,) = _as_floats(x)
    return Tracer.result(function(tensor, as_axes(axis, tensor.rank)))


_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {
    "scipy.special": {
        **_UFUNCS,
        "logsumexp": logsumexp,
        "softmax": partial(_normalized, nn.softmax),
        "log_softmax": partial(_normalized, nn.log_softmax),
    },
    "scipy.fft": fourier.SCIPY,
}


def adopt() -> None:
    """Register the functions of those modules that the user has imported."""
    for module in _FUNCTIONS.keys() & sys.modules.keys():
        for name, ours in _FUNCTIONS[module].items():
            if isinstance(theirs := getattr(sys.modules[module], name, None), np.ufunc):
                register_ufunc(theirs, ours)
            elif theirs is not None and name not in _UFUNCS:
                FUNCTIONS[theirs] = ours
