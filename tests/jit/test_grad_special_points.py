"""Gradients where a formula treats a value apart, or where its terms leave the range."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import tenjit
from tests.support.numpy_oracle import Interpreted, check

inf, nan = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def slope(function):
    """The derivative of an element-wise function, or the gradient of a scalar one."""
    return tenjit.grad(lambda x: np.sum(function(x)))


def interpreted(gradient, *args):
    return Interpreted(gradient.function)(*args)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("log", "base"), [(np.log2, 2), (np.log10, 10)])
def test_logarithms_at_powers_of_their_base(log, base, dtype):
    x, eps = np.array([1, base, base**2, 3, 0.5], dtype), np.finfo(dtype).eps
    value, first, second = tenjit.jit(lambda x: (log(x), slope(log)(x), slope(slope(log))(x)))(x)
    assert value[:3].tolist() == [0, 1, 2]
    assert_allclose(first, 1 / (x.astype(float) * np.log(base)), 4 * eps)
    assert_allclose(second, -1 / (x.astype(float) ** 2 * np.log(base)), 4 * eps)


@pytest.mark.parametrize(
    ("a", "b"),
    [([0, 0], [0.9, 0.1]), ([1, 2], [1, 0]), ([2, 2, 1], [0, 3, -1]), ([0, -inf], [1, 1])],
)
def test_logsumexp_with_ties_and_weights_of_zero(a, b):
    a, b = np.array([a, b], float)
    got = interpreted(tenjit.grad(lambda a, b: special.logsumexp(a, b=b), (0, 1)), a, b)
    shares = np.exp(a) / (b @ np.exp(a))
    assert_allclose(got, (b * shares, shares), atol=1e-15)


def test_logsumexp_leaves_out_whatever_has_no_weight():
    a, b = np.array([0, 0, 1e4, inf, nan]), np.array([1.0, 3, 0, 0, 0])
    value, by_a = tenjit.value_and_grad(lambda a: special.logsumexp(a, b=b))(a)
    assert_allclose([value, *by_a], [np.log(4), 0.25, 0.75, 0, 0, 0], atol=1e-15)


@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (lambda x: special.logsumexp(x), 1),
        (lambda x: np.logaddexp(x[0], x[1]), 1),
        (lambda x: np.logaddexp2(x[0], x[1]), np.log(2)),
    ],
)
@pytest.mark.parametrize("at", [0.0, -np.log(2), 5.0])
def test_the_curvature_of_a_sum_of_exponentials_at_a_tie(function, scale, at):
    x = np.full(2, at)
    assert_allclose(interpreted(slope(function), x), 0.5)
    assert_allclose(interpreted(slope(lambda x: slope(function)(x)[0]), x), [scale / 4, -scale / 4])


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (lambda x: special.xlogy(x, np.array([2, 0.5, 0])), [0, 0, 0], [np.log(2), -np.log(2), 0]),
        (lambda y: special.xlogy(0, y), [0, 2], [0, 0]),
        (lambda x: np.logaddexp(x, x), [-inf, 0, inf], [1, 1, 1]),
        (lambda x: special.logsumexp(x), [-inf, 0, inf], [0, 0, 1]),
        (lambda x: x % -2, [-4, 0, 1], [1, 1, 1]),
        (lambda x: np.modf(x)[0], [-2, 0, 2], [1, 1, 1]),
        (lambda y: slope(lambda x: x**y)(np.array([2.0, 4])), [0, 0], [0.5, 0.25]),
        (slope(lambda x: x ** np.arange(3.0)), [1e-200, 0, 0], [0, 0, 2]),
        (slope(lambda y: np.arctan2(y, np.array([0.0, 1]))), [1, 1], [0, -0.5]),
        (np.arctan, [-inf, 0, inf], [0, 1, 0]),
        (np.arcsinh, [-inf, 0, 1e300], [0, 1, 1e-300]),
    ],
)
def test_slopes_at_special_values(function, x, want):
    assert_allclose(interpreted(slope(function), np.array(x, float)), want, 1e-14)


def test_the_special_values_themselves():
    def f(x, y):
        return special.xlogy(x, y), np.logaddexp(x, y), x % y, np.modf(x), np.float_power(x, 0.5)

    x, y = np.meshgrid(*[[-inf, -2, -0.0, 0, 0.5, 1, 2, inf, nan]] * 2)
    got, want = check(f, x, y)(x, y), f(x, y)
    for ours, theirs in zip((got[0], got[2], got[3][0]), (want[0], want[2], want[3][0])):
        assert (np.signbit(ours) == np.signbit(theirs))[theirs == 0].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sinc_near_zero(dtype):
    x = np.array([0, 1e-20, -1e-4, 0.01, 0.159, 0.16, 0.3], dtype)
    got = tenjit.jit(lambda x: (np.sinc(x), slope(np.sinc)(x), slope(slope(np.sinc))(x)))(x)
    with mpmath.workdps(80):
        for order, ours in enumerate(got):
            want = [float(mpmath.diff(mpmath.sincpi, float(each), order)) for each in x]
            assert_allclose(ours, want, [2, 32, 128][order] * np.finfo(dtype).eps, 1e-60)


@pytest.mark.parametrize("size", [1e-25, 1e20, 1e37])
def test_float32_slopes_whose_squares_leave_the_range(size):
    x = np.float32([size, 2 * size])
    angle = interpreted(slope(lambda x: np.arctan2(x[0], x[1])), x)
    assert_allclose(angle, [0.4 / size, -0.2 / size], 1e-6)
    assert_allclose(interpreted(slope(np.arcsinh), -x), 1 / np.hypot(x.astype(float), 1), 1e-6)
    z = (x * (1 - 0.5j)).astype(complex)
    for function, square in (np.arcsinh, 1 + z * z), (np.arcsin, 1 - z * z):
        got = interpreted(slope(lambda z, f=function: f(z).real), z.astype(np.complex64))
        assert_allclose(got, 1 / np.sqrt(square), 1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        lambda rows, w: ((rows * w).sum(1) ** 2).sum(),
        lambda rows, w: np.log(rows * w).std(1).sum(),
        lambda rows, w: np.log(rows * w).var(0).sum(),
        lambda rows, w: np.log(rows * w).max(),
        lambda rows, w: (np.sqrt(rows * w) @ w).sum(),
        lambda rows, w: (rows / np.sqrt(rows.sum(1, keepdims=True) * w[0]) * w).sum(),
    ],
)
def test_rows_that_a_mask_removed_add_nothing(loss):
    x, w = np.array([[1, 2], [nan, 1], [0, 0], [5, 3]]), np.array([0.5, 2])
    kept = (x > 0).all(1)
    masked = tenjit.grad(lambda x, w: loss(x[(x > 0).all(1)], w), (0, 1))
    by_x, by_w = interpreted(masked, x, w)
    steps = np.eye(2) * 1e-6
    want = [(loss(x[kept], w + h) - loss(x[kept], w - h)) / 2e-6 for h in steps]
    assert_allclose(by_w, want, 1e-6, 1e-8)
    assert (by_x[~kept] == 0).all()
    assert_allclose(by_x[kept], interpreted(tenjit.grad(loss), x[kept], w), atol=1e-14)


@pytest.mark.parametrize(
    "draw",
    [
        lambda g, a: g.gamma(a),
        lambda g, a: g.standard_gamma(a, 3),
        lambda g, a: g.beta(1, a),
        lambda g, a: g.dirichlet(a * np.ones(2))[0],
        lambda g, a: g.chisquare(a),
        lambda g, a: g.standard_t(a),
    ],
)
def test_a_gradient_by_the_shape_of_a_draw_is_refused(draw):
    with pytest.raises(tenjit.UnsupportedError, match=r"points\.py:\d+.*by its shape parameter"):
        slope(lambda a: draw(np.random.default_rng(0), a))(2.0)


def test_a_gamma_draw_has_a_gradient_by_its_scale():
    def total(scale, shape):
        return np.random.default_rng(0).gamma(shape, scale, 5).sum()

    value, by_scale = tenjit.value_and_grad(total)(3.0, np.array(2.0))
    assert_allclose(by_scale, value / 3)
