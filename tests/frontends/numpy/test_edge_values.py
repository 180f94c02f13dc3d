"""Values and types at which the order of casts, roundings and special cases shows."""

import warnings
from functools import partial

import numpy as np
import pytest

import tenjit
from tests.support.numpy_oracle import Interpreted, assert_same, check, sample

f16, f32, inf, nan = np.float16, np.float32, np.inf, np.nan


def interpreted(function, *args, **options):
    """`check` with constant sizes and with symbolic ones, at the cost of no compilation."""
    for symbolic in (False, True):
        check(Interpreted(function, symbolic), *args, **options)


def check_as_python(function, *args):
    """`check` a call that the compiled code hands back to Python."""
    with warnings.catch_warnings(record=True, action="always") as warned:
        check(function, *args)
    assert any("Python" in str(warning.message) for warning in warned)


# The type of `out`

TOTALS = [np.sum, np.nansum, np.prod, np.nanprod, np.add.reduce, np.multiply.reduce]
RUNNING = [np.cumsum, np.nancumsum, np.cumulative_sum, np.add.accumulate]
RUNNING += [np.cumprod, np.nancumprod, np.cumulative_prod, np.multiply.accumulate]


@pytest.mark.parametrize("function", TOTALS + RUNNING, ids=lambda f: f.__qualname__)
@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (f16([[6e4], [6e4], [-3e4]]), f32),
        (np.full((3, 1), 2**62), float),
        (np.int8([[100], [-100], [100]]), np.int16),
        (np.uint64([[3], [5]]), np.int64),
    ],
)
def test_totals_are_taken_in_the_type_of_out(function, x, dtype):
    out = np.zeros(x.shape if function in RUNNING else 1, dtype)
    interpreted(lambda x, out: function(x, axis=0, out=out), x, out)


@pytest.mark.parametrize(
    ("function", "x", "dtype"),
    [
        (np.mean, f32([1e8, 1, -1e8]), float),
        (np.nanmean, f32([1e8, 1, nan, -1e8]), float),
        (np.mean, np.int16([2047, 2049, -4096, 1]), f16),
        (np.ptp, np.int8([100, -100]), np.int16),
        (np.median, f32([1, 2**-30]), float),
        (np.var, f16([0, 0, 3, 3, 3, 9]), f32),
        (np.nanstd, f16([0, 0, 3, 3, 3, 9]), f32),
        (np.var, np.complex64([1j, -1j]), f32),
        (np.logaddexp.reduce, f16([1, 2]), f32),
    ],
)
def test_statistics_are_taken_in_the_type_of_out(function, x, dtype):
    interpreted(lambda x, out: function(x[:, None], 0, out=out), x, np.zeros(1, dtype))


def test_products_follow_out_and_dtype_overrules_it():
    def f(x, outs):
        np.einsum("ij,jk->ik", x, x, out=outs[:2])
        np.einsum(x, [0, 1], [0], out=outs[2])
        np.trace(x[:, :, None].astype(f16) * 300, out=outs[3, :1])
        np.nansum(x, 0, np.uint8, outs[4])
        np.sum(a=x, axis=0, out=outs[5])
        x[x > 0].prod(keepdims=True, out=outs[6, :1])

    check(f, np.full((2, 2), 200, np.uint8), np.zeros((7, 2)))


# Ranges


@pytest.mark.parametrize(
    ("start", "stop", "step"),
    [
        (0, np.uint32(10), np.uint32(3)),
        (0, np.uint8(10), np.int64(3)),
        (np.uint8(2), np.uint8(250), np.uint8(100)),
        (np.int8(9), np.int8(0), np.int8(-4)),
        (0, np.uint64(5), 2),
        (np.int64(1), np.uint64(5), 2),
        (0, f32(0.3), 0.1),
        (0, f32(1), f32(0.01)),
        (f32(0.1), 1, 0.1),
        (f16(1), 3.0, 0.01),
        (0, 1, inf),
        (0, 1, -inf),
        (0, 0, inf),
        (0, -1, -inf),
        (0, 1e-300, 1e300),
    ],
)
def test_arange_counts_in_the_types_of_its_bounds(start, stop, step):
    interpreted(lambda *bounds: np.arange(*bounds), start, stop, step, exact=True)


def test_arange_fills_in_its_dtype():
    def f(stop, n):
        ranges = [np.arange(0, stop, 0.01, f16), np.arange(2049, n, dtype=f16)]
        return *ranges, np.arange(0.5, stop, 1.7, int), np.arange(0, 1, stop * inf)

    check(f, 1000.0, np.int32(2060), exact=True)


def test_a_span_that_wraps_around_is_numpys():
    check_as_python(lambda a, b: np.arange(a, b), np.int8(-100), np.int8(100))


# ufunc.at


def at(ufunc, key, a, b):
    ufunc.at(a, key, b)


@pytest.mark.parametrize("key", [[0], slice(1)], ids=["array", "slice"])
@pytest.mark.parametrize(
    ("ufunc", "a", "b"),
    [
        (np.minimum, np.int32(5), 2**63 - 1),
        (np.maximum, np.uint8(5), -1),
        (np.maximum, f16(5), 1e5),
        (np.multiply, f16(1e-3), 1e5),
        (np.multiply, f32(1e30), 1e-50),
        (np.add, f32(1e8), -1e8 + 1),
        (np.add, f32(1e8), -(10**8) + 1),
        (np.add, f16(-6e4), 1e5),
        (np.add, f32(1), -inf),
        (np.add, f32(1), nan),
        (np.add, np.uint8(5), 300),
        (np.add, np.complex64(1e8j), 1j - 1e8j),
        (np.subtract, f32(1e8), 1e8 - 1),
    ],
)
def test_at_combines_before_it_narrows(ufunc, a, b, key):
    interpreted(lambda a, b: at(ufunc, key, a, b), np.full(2, a), np.array([b]), exact=True)
    interpreted(lambda a: at(ufunc, key, a, b), np.full(2, a), exact=True)


def test_at_adds_wider_values_at_indices_that_repeat():
    a, key, b = f32([1e8, 0, 0]), np.array([1, 0, 1, 1]), np.array([0.1, 1 - 1e8, 0.2, 0.3])
    check(lambda *args: at(np.add, *args), key, a, b)


def test_an_extreme_that_wraps_around_is_numpys():
    check_as_python(lambda a, b: at(np.maximum, [0, 0], a, b), np.uint8([5]), np.array([300, 50]))


# Arguments that are arrays


@pytest.mark.parametrize("bins", [[2, 3], [[0, 1, 2], [0, 0.5, 1]], [0, 1, 2]])
def test_histogram2d_reads_an_array_of_two_as_a_pair(bins):
    x, y = np.arange(3.0), np.array([0.1, 0.5, 0.9])
    interpreted(lambda x, y, bins: np.histogram2d(x, y, bins), x, y, np.array(bins))
    interpreted(lambda x, y: np.histogram2d(x, y, np.array(bins)), x, y)


def test_histogram2d_takes_edges_of_a_computed_length():
    def f(x):
        return np.histogram2d(x, x, np.unique(x))

    check(f, np.array([1, 2, 4]))
    check_as_python(f, np.array([1, 2, 2]))


@pytest.mark.parametrize("base", [np.array([2.0, 3, 4]), f32([[2], [3]]), f32(2)])
@pytest.mark.parametrize("stop", [2, np.array([1.0, 2, 3])])
def test_logspace_broadcasts_bases_with_its_ends(base, stop):
    interpreted(lambda stop, base: np.logspace(0, stop, 3, base=base), stop, base)


def test_no_values_put_nothing():
    def f(a, values):
        np.put(a, [0], values)
        np.putmask(a, a > 5, values)

    jitted = tenjit.jit(f)
    for size in (2, 3, 0):
        check(jitted, np.array([5.0, 6]), sample(size))


# Partial results in float16


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (np.correlate, ([300, -300], [300, 300])),
        (partial(np.convolve, mode="valid"), ([1e-4] * 1000, [1e-4] * 1000)),
        (np.linalg.norm, ([1e-4] * 10000,)),
        (np.linalg.norm, ([[3 * 2**-13] * 100] * 100,)),
        (partial(np.einsum, "i,i,i->"), ([300, 300], [300, 300], [2**-10, 2**-10])),
        (partial(np.einsum, "i,j->"), ([2**15, 2**15], [2**-10])),
        (partial(np.einsum, "ii,j"), (np.eye(2) * 2**15, [2**-10])),
        (partial(np.average, returned=True), ([100] * 1000,)),
        (partial(np.average, axis=1, returned=True), ([[100] * 1000] * 2,)),
        (partial(np.sum, initial=6e4), ([-6e4, -6e4],)),
        (partial(np.prod, initial=2**-10), ([300, 300],)),
    ],
)
def test_halves_stay_in_range_inside_an_operation(function, args):
    check(lambda *args: function(*args), *map(f16, args), exact=True)


@pytest.mark.parametrize(("dtype", "large"), [(f16, 2.0**7), (f32, 2.0**70)])
@pytest.mark.parametrize("end", [(8,), (8, 1)])
def test_multi_dot_takes_the_cheapest_order(dtype, large, end):
    def f(x, y):
        chains = [x, x, y], [y.T, x, x], [y.T, x, x, y], [x, y]
        return [np.linalg.multi_dot(chain) for chain in chains]

    interpreted(f, np.full((8, 8), large, dtype), np.full(end, 1 / 8 / large, dtype))


# Large integers


def test_sets_tell_signed_from_unsigned_integers():
    def f(x, y):
        return np.isin(x, y), np.isin(y, x, invert=True), np.setdiff1d(x, y), np.isin(x, [2**60])

    check(f, np.uint64([2**60 + 1, 2**64 - 1, 7]), np.array([2**60, -1, 7]))


@pytest.mark.parametrize("weights", [np.array([2**60 + 1, 1, 1]), np.int8([1, 100, 100])])
def test_a_histogram_adds_integer_weights_exactly(weights):
    interpreted(lambda x, w: np.histogram(x, [0, 1, 2], weights=w), np.arange(3), weights)


# Quantiles


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "nearest", "midpoint"])
@pytest.mark.parametrize("dtype", [f16, f32])
def test_a_quantile_is_placed_in_the_type_of_q(method, dtype):
    def f(x, q):
        return np.quantile(x, q, method=method), np.nanpercentile(x, q * 100, method=method)

    interpreted(f, np.arange(101.0), np.linspace(0, 1, 201).astype(dtype))


@pytest.mark.parametrize("q", [0, 1, np.array([0, 1]), 1.0])
def test_an_integer_quantile_ignores_the_neighbours(q):
    interpreted(lambda x, q: (np.quantile(x, q), np.nanquantile(x, q)), np.array([1, inf]), q)


# Outliers and values that are not finite


@pytest.mark.parametrize("edge_order", [1, 2])
@pytest.mark.parametrize("spacing", [0.5, np.arange(5), np.array([0.0, 1, 2, 4, 5])])
def test_an_outlier_reaches_the_same_differences(spacing, edge_order):
    rows = [np.where(np.eye(5), outlier, np.arange(5.0)) for outlier in (nan, inf, 1e20)]
    check(lambda f, at: np.gradient(f, at, axis=-1, edge_order=edge_order), np.stack(rows), spacing)


def test_a_difference_has_a_gradient_by_equal_steps():
    def f(at):
        return np.gradient(np.array([0.0, 1, 5, 2]), at)[1]

    at, nudges = np.arange(4.0), np.eye(4) * 1e-6
    want = [(f(at + nudge) - f(at - nudge)) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(tenjit.grad(f)(at), want, atol=1e-8)


def test_interp_with_infinite_points():
    jitted = tenjit.jit(lambda x, xp, fp: np.interp(x, xp, fp))
    x = np.array([-inf, -1, 0, 0.5, 1, 1.5, 2, 3, inf, nan])
    for xp in ([0, 1, 2], [-inf, 1, inf], [0, 0, 2], [-inf, inf, inf]):
        for fp in ([1, 2, 3], [-inf, 0, inf], [inf, inf, 0], [1, 1, nan], [inf, -inf, 1]):
            check(jitted, x, np.array(xp, float), np.array(fp, float))
    check(jitted, x, np.ones(1), np.ones(1))


def test_interp_has_gradients_on_knots_and_on_flat_parts():
    knots, x = np.arange(3.0), np.array([-inf, 0, 0.25, 1, 1.5, 2, inf])
    by_fp = tenjit.grad(lambda fp: np.interp(x, knots, fp).sum())(np.zeros(3))
    assert_same(by_fp, np.array([np.interp(x, knots, unit).sum() for unit in np.eye(3)]))
    by_x = tenjit.grad(lambda x: np.interp(x, knots, [0, 2, 5]).sum())(x)
    assert_same(by_x, np.array([0.0, 2, 2, 3, 3, 0, 0]))


def test_a_variance_subtracts_before_it_narrows():
    def f(x, mean):
        spreads = [spread(x, dtype=f32) for spread in (np.var, np.std, np.nanvar)]
        return spreads, np.var(x.astype(f32), mean=mean), np.nanvar(x.astype(f32), mean=mean)

    interpreted(f, 2.0**30 + np.arange(4), np.array([2.0**30 + 1]))
