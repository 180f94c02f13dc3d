"""Draws from the distributions that are more than a formula of one uniform number.

Real parameters are float64 tensors of the result's shape, and must be valid. A method that may
reject a draw is a loop, which draws for all elements again until each has had one accepted.
"""

import math
from collections.abc import Callable

import numpy as np

from tenjit.dialect import Tensor, control, elementwise, ops, random
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, FLOAT64, INT64

_UINT64 = np.dtype(np.uint64)
#: From this mean on, a discrete distribution is drawn by rejection, and below it by inversion.
_LARGE_MEAN = 10


def up_to(last: Tensor, seed: random.Seed) -> Tensor:
    """Uniform uint64s from 0 to `last`: a random fraction of the count, biased by under 2**-32."""
    count, drawn = last + 1, random.bits(last.graph, last.shape, seed)
    whole = _high_product(drawn, count)
    if (fixed := last.scalar) is None or fixed >= 2**32:  # The fraction needs another 64 bits.
        carry = _high_product(random.bits(last.graph, last.shape, seed), count)
        whole = whole + (drawn * count + carry < carry).astype(_UINT64)
    return fn.where(count.equal(0), drawn, whole)


def _high_product(x: Tensor, y: Tensor) -> Tensor:
    """`x * y >> 64`, from products of 32 bits."""

    def high(z: Tensor) -> Tensor:
        return elementwise(ops.ShiftRight(), z, 32)

    def low(z: Tensor) -> Tensor:
        return z & 0xFFFF_FFFF

    middle = high(x) * low(y) + high(low(x) * low(y))
    return high(x) * high(y) + high(middle) + high(low(x) * high(y) + low(middle))


def log_gamma_draw(shape: Tensor, seed: random.Seed) -> Tensor:
    """The logarithm of a standard gamma variable, which itself may underflow.

    The method is Marsaglia and Tsang's. A shape below 1 is raised by 1, and the draw scaled back.
    """
    d = fn.where(shape < 1, shape + 1, shape) - 1 / 3

    def attempt() -> tuple[Tensor, Tensor]:
        x = random.normal(d.graph, d.shape, FLOAT64, seed)
        step = x / fn.sqrt(9 * d)
        log_v, excess = 3 * fn.log1p(step), step * (3 + step * (3 + step))  # Of `v` over 1.
        return log_v, fn.log(_unit(d, seed)) < x * x / 2 + d * (log_v - excess)

    drawn = fn.log(d) + _by_rejection(d < np.inf, attempt)
    return drawn + fn.where(shape < 1, fn.log(_unit(d, seed)) / shape, 0)


def poisson(mean: Tensor, seed: random.Seed) -> Tensor:
    """By inversion, or by Hörmann's PTRS. The result is a whole float64."""
    is_large = mean >= _LARGE_MEAN
    b = 0.931 + 2.53 * fn.sqrt(mean)
    hat = (
        -0.059 + 0.02483 * b,
        b,
        mean + 0.43,
        1.1239 + 1.1328 / (b - 3.4),
        0.9277 - 3.6224 / (b - 2),
    )

    def log_mass(k: Tensor) -> Tensor:
        return _log_poisson(k, k - mean, mean)

    small = _by_inversion(~is_large, fn.exp(-mean), lambda k: mean / k, seed)
    return small + _by_transformed_rejection(is_large, hat, log_mass, seed)


def binomial(trials: Tensor, chance: Tensor, seed: random.Seed) -> Tensor:
    """By inversion, or by Hörmann's BTRS. `trials` and the result are int64."""
    n, p = trials.astype(FLOAT64), fn.minimum(chance, 1 - chance)
    is_large, odds, spread = n * p >= _LARGE_MEAN, p / (1 - p), fn.sqrt(n * p * (1 - p))
    b, mode = 1.15 + 2.53 * spread, fn.floor((n + 1) * p)
    a = -0.0873 + 0.0248 * b + 0.01 * p
    hat = a, b, n * p + 0.5, (2.83 + 5.1 / b) * spread, 0.92 - 4.2 / b

    def log_weight(k: Tensor) -> Tensor:
        """Up to a factor, the successes and the failures are two Poisson counts."""
        return _log_poisson(k, k - n * p, n * p) + _log_poisson(n - k, n * p - k, n - n * p)

    at_mode = log_weight(mode)

    def log_mass(k: Tensor) -> Tensor:
        return fn.where(k <= n, log_weight(k) - at_mode, np.nan)

    first = fn.exp(n * fn.log1p(-p))
    small = _by_inversion(~is_large, first, lambda k: (n + 1 - k) / k * odds, seed)
    count = fn.minimum(small, n) + _by_transformed_rejection(is_large, hat, log_mass, seed)
    return fn.where(chance > 0.5, trials - count.astype(INT64), count.astype(INT64))


def _log_poisson(k: Tensor, excess: Tensor, mean: Tensor) -> Tensor:
    """The logarithm of the mass at `k`, which is `mean + excess`. In this form of Stirling's series
    no terms of the size of `mean` cancel."""
    x, gap = k + 1, excess + 1
    square = 1 / (x * x)
    rest = (1 / 12 - (1 / 360 - square / 1260) * square) / x + math.log(math.tau) / 2
    for n in range(1, 10):  # There the series is not exact enough.
        rest = fn.where(x.equal(n), math.lgamma(n) - (n - 0.5) * math.log(n) + n, rest)
    return gap - k * fn.log1p(gap / mean) - fn.log(x) / 2 - rest


def _unit(like: Tensor, seed: random.Seed) -> Tensor:
    """Uniform in (0, 1]."""
    return 1 - random.uniform(like.graph, like.shape, FLOAT64, seed)


def _any(x: Tensor) -> Tensor:
    return fn.reduce(x.astype(BOOL), "max", range(x.rank))


def _by_rejection(wanted: Tensor, attempt: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
    """The first accepted value of `attempt()` for each `wanted` element, and 0 for the others."""

    def iteration(_: Dim, carries: list[Tensor]) -> control.Iteration:
        (values, waiting), (drawn, is_accepted) = carries, attempt()
        values, waiting = fn.where(waiting, drawn, values), waiting & ~is_accepted
        return control.Iteration([values, waiting], condition=_any(waiting))

    zeros = fn.full(wanted.graph, wanted.shape, 0, FLOAT64)
    return control.loop(iteration, [zeros, wanted], condition=_any(wanted))[0][0]


def _by_transformed_rejection(
    wanted: Tensor, hat: tuple[Tensor, ...], log_mass: Callable[[Tensor], Tensor], seed: random.Seed
) -> Tensor:
    """`hat` is the papers' `a`, `b` and `c`, the hat's height, and `v_r`, below which no test is
    needed."""
    a, b, centre, height, sure = hat

    def attempt() -> tuple[Tensor, Tensor]:
        u, v = _unit(wanted, seed) - 0.5, _unit(wanted, seed)
        rest = 0.5 - abs(u)
        k = fn.floor((2 * a / rest + b) * u + centre)
        is_under = fn.log(v * height / (a / (rest * rest) + b)) <= log_mass(k)
        return k, ((rest >= 0.07) & (v <= sure)) | ((k >= 0) & is_under)

    return _by_rejection(wanted, attempt)


def _by_inversion(
    wanted: Tensor, first: Tensor, ratio: Callable[[Tensor], Tensor], seed: random.Seed
) -> Tensor:
    """Count up until the mass exceeds a uniform number. The mass at 0 is `first`, and `ratio(k)` is
    that at `k` over that at `k - 1`."""

    def goes_on(left: Tensor, mass: Tensor) -> Tensor:
        return (left > mass) & (mass > 2.0**-60)

    def iteration(step: Dim, carries: list[Tensor]) -> control.Iteration:
        count, left, mass = carries
        counted = count + goes_on(left, mass).astype(FLOAT64)
        left, mass = left - mass, mass * ratio(mass.like(step + 1))
        return control.Iteration([counted, left, mass], condition=_any(goes_on(left, mass)))

    left = fn.where(wanted, _unit(wanted, seed), 0)
    carries = [fn.full(left.graph, left.shape, 0, FLOAT64), left, first]
    return control.loop(iteration, carries, condition=_any(goes_on(left, first)))[0][0]
