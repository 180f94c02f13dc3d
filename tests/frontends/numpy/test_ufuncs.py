"""Operators and ufuncs: values, promotion, and the corners of each type."""

import ml_dtypes
import numpy as np
import pytest

import tenjit
from tests.support.numpy_oracle import check, sample

pytestmark = pytest.mark.usefixtures("device")

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 0.1, 7.0, np.inf, -np.inf, np.nan]


def pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2)]


@pytest.mark.crossed
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_exact_float_operations(dtype):
    def f(x, y):
        binary = (np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder)
        binary += (np.fmod, np.heaviside, np.equal, np.not_equal, np.less, np.greater_equal)
        unary = (np.negative, np.abs, np.sign, np.floor, np.ceil, np.trunc, np.rint, np.square)
        unary += (np.isnan, np.isinf, np.isfinite, np.signbit, np.logical_not, np.nan_to_num)
        results = {u.__name__: u(x, y) for u in binary} | {u.__name__: u(x) for u in unary}
        return results, np.copysign(x, y), x**2, x**-1, np.sqrt(x), divmod(x, 2), 0 * x, 0 - x

    check(f, *pairs(SPECIAL, dtype), exact=True)


@pytest.mark.crossed
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_functions(dtype):
    def f(x, y):
        unary = (np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.cbrt, np.sin)
        unary += (np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.tanh)
        unary += (np.arcsinh, np.arccosh, np.arctanh, np.deg2rad, np.rad2deg, np.reciprocal)
        binary = (np.power, np.hypot, np.logaddexp, np.arctan2, np.maximum, np.minimum, np.fmax)
        results = {u.__name__: u(x, y) for u in binary} | {u.__name__: u(x) for u in unary}
        return results, x**0.5, x**3, 2**x, np.fmin(x, y), np.clip(x, -1, y), np.isclose(x, y)

    check(f, *pairs(SPECIAL, dtype))


def test_logarithms_are_exact_at_powers_of_their_base():
    twos, tens = 2.0 ** np.arange(-60, 60), np.array([float(10**n) for n in range(16)])
    check(lambda a, b: (np.log2(a), np.log10(b)), twos, tens, exact=True)


@pytest.mark.crossed
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_integer_operations(dtype):
    def f(x, y):
        return (
            (x + y, x - y, x * y, x / y, x // y, x % y, np.fmod(x, y), -x, abs(x), np.sign(x)),
            (x & y, x | y, x ^ y, ~x, x << y, x >> y, x**3, x ** (y & 7), np.floor(x)),
            (x < y, x == y, x < -1, x > 1000, x != 2**70, np.clip(x, -300, 5), np.isnan(x)),
        )

    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, limits.max, limits.min, *((-1, -7) if limits.min else ())]
    check(f, *pairs(values, dtype), exact=True)


def test_bools():
    def f(a, b):
        return a + b, a * b, a / b, a // b, ~a, a ^ b, a < b, a + 1, a * 0.5, a**2, abs(a), a @ b

    check(f, *pairs([False, True], bool))
    with pytest.raises(TypeError, match="boolean subtract"):
        tenjit.jit(lambda a: a - a)(np.ones(2, bool))


def test_promotion():
    def f(*arrays):
        scalars = (True, 3, 1.5, np.int16(2), np.float32(2), np.array(2.0), [1, 2, 3])
        return [[a + b for b in (*arrays, *scalars)] for a in arrays]

    dtypes = (bool, np.int8, np.uint8, np.uint64, np.float16, np.float32)
    check(f, *(sample(3, dtype=dtype) for dtype in dtypes))


def test_signed_and_unsigned_compare_exactly():
    signed, unsigned = np.array([-1, 2**62 + 1, 5]), np.array([2**64 - 1, 2**62, 5], np.uint64)
    check(lambda a, b: (a < b, a == b, b >= a, b != a), signed, unsigned)


def test_python_floats_are_weak_and_numpy_scalars_are_not():
    def f(x, n, weak, strong):
        scale = 1 - weak / 4
        flag = weak > 0
        return x * scale, n * weak, x * strong, x * np.sqrt(weak), scale, flag, flag + flag, -strong

    check(f, sample(3), sample(3, dtype=np.int8), 0.5, np.float64(3))


def test_results_without_axes():
    def f(x, zero):
        return x.sum(), x[0], x[0, ...], zero + 1, zero[()], np.where(zero > 0, 1, 2), zero.item()

    check(f, sample(3), np.array(2.0))


def test_dtype_out_and_casts():
    def f(x, n):
        out = np.empty_like(x)
        np.multiply(x, n, out=out)
        return (
            (out, np.add(n, n, dtype=np.float32), np.sqrt(n * n), np.subtract.outer(x, n)),
            (x.astype(np.int32), x.astype(bool), n.astype("f2"), np.float64(x), x.view(np.int32)),
            (np.round(x, 2), x.round(), np.where(x > 0, x, 0), np.where(n, 1.5, n), x.clip(max=0)),
            np.select([x > 0.5, x < 0], [x, n], 7),
        )

    check(f, sample(5), sample(5, dtype=np.int16))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda n: n + 300, OverflowError),
        (lambda n: n**-1, ValueError),
        (lambda n: np.add(n, 0.5, out=n), TypeError),
        (lambda n: n + np.ones(4, np.int8), ValueError),
        (lambda n: n[3], IndexError),
    ],
)
def test_numpy_errors_keep_their_class_and_name_the_line(function, error):
    with pytest.raises(error):
        function(np.ones(3, np.int8))
    line = rf"test_ufuncs.py:{function.__code__.co_firstlineno}\b"
    with pytest.raises(error, match=line) as caught:
        tenjit.jit(function)(np.ones(3, np.int8))
    assert isinstance(caught.value, tenjit.Error)


def test_a_negative_integer_power_fails_at_run_time():
    with pytest.raises(tenjit.Error, match="power"):
        tenjit.jit(lambda a, b: a**b)(np.array([2, 2]), np.array([1, -1]))


def test_products_of_bfloat16_have_numpys_types_and_keep_subnormals():
    def f(a, w):
        contracted = np.tensordot(a, w, 1), np.inner(a, w)
        return a @ w, np.dot(a, w), np.dot(a[0], w[0]), np.vdot(a, w), *contracted

    check(f, *(np.full((64, 64), 2.0**n, ml_dtypes.bfloat16) for n in (-130, 100)), exact=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (np.median(x, 0), np.nanmedian(x), np.gradient(x, axis=0), np.unwrap(x)),
        lambda x: (np.linalg.norm(x, 1), np.linalg.det(x), np.histogram2d(x[0], x[1], 2)),
    ],
)
def test_bfloat16_gets_numpys_result_types(function):
    check(function, np.diag([1, 2, -0.5]).astype(ml_dtypes.bfloat16), exact=True)


def test_only_the_extremes_skip_a_nan_of_bfloat16_as_in_numpy():
    def f(x):
        x = x.astype(ml_dtypes.bfloat16)
        kept = np.nansum(x), np.nanmean(x), np.nanvar(x), np.nancumsum(x), np.nan_to_num(x)
        return np.nanmax(x), np.nanmin(x), np.nanargmax(x), [np.isnan(y) for y in kept]

    check(f, np.float32([1, np.nan, 3]), exact=True)


def test_a_fourier_transform_of_bfloat16_is_refused():
    with pytest.raises(tenjit.UnsupportedError, match="convert it to float32"):
        tenjit.compile(lambda x: np.fft.irfft(x), np.ones(4, ml_dtypes.bfloat16))


def test_clip_widens_bfloat16_where_numpy_does():
    def f(x):
        bounds = (0.1, 1), (0, 1), (x[0], x[1]), (0, None), (None, 0.1)
        return [np.clip(x, low, high) for low, high in bounds]

    check(f, sample(9).astype(ml_dtypes.bfloat16), exact=True)
