"""`np.vectorize` and `np.ndarray(shape)`, whose classes need stand-ins of their own."""

import math

import numpy as np
import pytest
from numpy import ndarray

import tenjit
from tests.support.numpy_oracle import assert_same, check, sample


@np.vectorize
def blend(x, y, weight=0.25):
    return x * weight + y * (1 - weight)


@pytest.mark.filterwarnings("error")
def test_vectorized_functions_are_traced():
    def f(x, y):
        both = np.vectorize(lambda a, table: (a * table[1], a > 0), "f?", excluded=[1])
        return blend(x, y), blend(1, y, weight=x), blend(y[0], 2), both(y, x[:, 0])

    x, y = sample(2, 1), sample(3, dtype=float)
    check(f, x, y)
    assert_same(tenjit.compile(f, x, y)(x, y), f(x, y))


@pytest.mark.parametrize(
    "function",
    [lambda x: np.vectorize(math.nextafter)(x, 0), np.vectorize(np.sum, signature="(n)->()")],
)
def test_numpy_runs_one_that_cannot_be_traced(function):
    x = sample(2, 3, dtype=float)
    with pytest.warns(RuntimeWarning, match="traced again"):
        assert_same(tenjit.jit(lambda x: function(x + 1) * 2)(x), function(x + 1) * 2)


@pytest.mark.filterwarnings("error")
def test_ndarray_makes_an_array_and_is_still_the_class():
    def f(x):
        a, b = np.ndarray(x.shape, dtype=x.dtype), ndarray((2, len(x)))
        a[:], b[:] = x, x + 1
        return a, b, isinstance(a, np.ndarray), type(b) is ndarray

    jitted = tenjit.jit(f)
    for size in 3, 4, 5:
        check(jitted, sample(size))
