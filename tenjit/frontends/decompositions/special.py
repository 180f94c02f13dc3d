"""The logarithm of the gamma function."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from tenjit.dialect import Tensor, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT64

#: From here on, Stirling's series with the terms below is as exact as a double.
_LARGE = 8.5
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
_STIRLING = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]


def log_gamma(x: Tensor) -> Tensor:
    """`log(abs(gamma(x)))`. The error is relative for positive `x`, also at the zeros 1 and 2."""
    size = abs(x)
    positive = log_gamma_of_positive(size)
    sine = elementwise(ops.Sin(), (size - elementwise(ops.Round(), size)) * math.pi)
    reflected = fn.log(math.pi / abs(sine * size)) - positive
    return fn.where((x < -(2.0**-60)) & (x > -math.inf), reflected, positive)


def log_gamma_of_positive(x: Tensor) -> Tensor:
    """Stirling's series for a large `x`. A small one is moved by whole steps to near 2."""
    is_large, nearest = x >= _LARGE, elementwise(ops.Round(), x)
    offset, terms = x - nearest, 26 if x.dtype == FLOAT64 else 11
    steps = fn.where(nearest.equal(0), x * (x + 1), fn.where(nearest.equal(1), x, 1))
    for step in range(2, int(_LARGE)):
        steps = fn.where(nearest > step, steps * (offset + step), steps)
    log = fn.log(fn.where(is_large, x, steps))
    small = offset * _polynomial(offset, _series_at_two()[:terms]) + fn.where(
        nearest < 2, -log, log
    )
    series = _polynomial(1 / (x * x), _STIRLING[: terms // 3]) / x
    return fn.where(
        is_large, (x - 0.5) * (log - 1) + (series + math.log(math.tau / math.e) / 2), small
    )


@cache
def _series_at_two() -> list[float]:
    """The Taylor coefficients of `log(gamma(2 + t)) / t`, which are values of Riemann's zeta."""

    def zeta_minus_one(k: int, n: int = 1000) -> float:
        tail = n ** (1 - k) / (k - 1) + n**-k / 2 + k * n ** (-k - 1) / 12  # Euler and Maclaurin
        return math.fsum([tail, *np.arange(2.0, n) ** -k])

    return [1 - np.euler_gamma, *((-1) ** k * zeta_minus_one(k) / k for k in range(2, 27))]


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result
