"""The functions of `scipy.special` that are more than a formula, against SciPy's."""

import mpmath
import numpy as np
import pytest
from scipy import special

import tenjit
from tests.support.numpy_oracle import Interpreted, assert_same, check, sample


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gammaln(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    near_zeros = [at + side * 10.0**-n for at in (1, 2) for side in (-1, 1) for n in range(1, 7)]
    sizes = np.exp(rng.uniform(np.log(limits.tiny), np.log(limits.max) - 7, 100))
    x = np.array([*near_zeros, *sizes, *rng.uniform(0, 12, 600), *np.arange(1, 30) / 2], dtype)
    gammaln = tenjit.jit(lambda x: special.gammaln(x), dynamic={"x": {0: "n"}})
    exact = np.array([float(mpmath.loggamma(float(each))) for each in x])
    np.testing.assert_allclose(gammaln(x), exact, 8 * limits.eps)
    x = np.array([*-x[x < 1e4], 0, -0.0, np.inf, -np.inf, np.nan, limits.max, -1e30], dtype)
    np.testing.assert_allclose(gammaln(x), special.gammaln(x), *[32 * limits.eps] * 2, strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
def test_the_options_of_logsumexp_and_softmax(dtype):
    def f(x, b):
        whole = special.logsumexp(x), special.logsumexp(x[0, 0]), special.logsumexp(x[:0], 0)
        along = special.logsumexp(x, (0, 1), keepdims=True), special.logsumexp(x, -1, b=abs(b))
        signed = special.logsumexp(x, 1, b, return_sign=True), special.logsumexp(x, 0, 2.5)
        return whole, along, signed, special.logsumexp(x, 1, b)

    check(Interpreted(f), sample(6, 4, dtype=dtype), np.array([1, 0, -2, 3], dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logsumexp_and_softmax_at_the_extremes(device):
    def f(x):
        return special.logsumexp(x, 1), special.softmax(x[:4], 1), special.log_softmax(x[:2])

    inf = np.inf
    x = np.array(
        [[0, -40], [800, 799], [-inf, 1], [-900, -900], [-inf, -inf], [inf, 1], [np.nan, 0]]
    )
    got = tenjit.jit(f)(x)
    assert_same(got, f(x))
    np.testing.assert_allclose(got[0][0], np.exp(-40), 1e-14)
