"""Complex numbers, against NumPy's."""

import itertools

import numpy as np
import pytest

import tenjit
from tests.support.numpy_oracle import Interpreted, assert_same, check, sample

TYPES = [np.complex64, np.complex128]
UNARY = [
    *(np.abs, np.sign, np.sqrt, np.exp, np.expm1, np.log, np.log10, np.log1p, np.reciprocal),
    *(np.sin, np.cos, np.tan, np.sinh, np.cosh, np.tanh),
    *(np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh),
]


def awkward(dtype):
    """Parts of every size, each sign of zero, and the places where `exp` overflows."""
    limits = np.finfo(dtype)
    edge = np.log(limits.max)
    sizes = [0, limits.smallest_subnormal * 5, limits.tiny, 1e-9, 0.3, 0.999, 1, 1.5, 25]
    sizes += [edge - 2, edge + 0.2, 1e10, np.sqrt(limits.max) * 2, limits.max * 0.9]
    parts = np.array(list(itertools.product([*sizes, *(-1.0 * n for n in sizes)], repeat=2)))
    return parts.astype(limits.dtype).view(dtype)[:, 0]


def assert_within(ulps, got, want, *operands):
    """Where the exact result fits, ours is close to it as a complex number."""
    limits = np.finfo(got.dtype)
    fits = np.maximum(abs(want.real), abs(want.imag)) < limits.max * 0.99
    wrong = fits & ~(abs(got - want) <= ulps * (limits.eps * abs(want) + limits.smallest_subnormal))
    assert fits.any()
    assert not wrong.any(), [x[wrong][:3] for x in (got, want, *operands)]


@pytest.mark.parametrize("dtype", [pytest.param(TYPES[0], marks=pytest.mark.slow), TYPES[1]])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_functions_are_accurate_and_overflow_only_where_their_results_do(dtype):
    z = np.concatenate([awkward(dtype), sample(500, dtype=dtype) * 2])
    results = tenjit.jit(lambda z: [function(z) for function in UNARY])(z)
    for function, got in zip(UNARY, results):
        exact = z.astype(np.clongdouble)
        want = function(exact)
        if function is np.log1p:  # NumPy's own is not accurate near 0.
            want = np.where(abs(exact) < 1e-8, exact - exact**2 / 2 + exact**3 / 3, want)
        if function in (np.sign, np.reciprocal):  # NumPy's overflow, too, at the very ends.
            size, limits = abs(exact), np.finfo(dtype)
            want = np.where((size < limits.tiny * 4) | (size > limits.max / 2), np.nan, want)
        assert got.dtype == function(z).dtype
        assert_within(8, got, want, z, np.full(z.shape, function.__name__))


@pytest.mark.parametrize("dtype", [pytest.param(TYPES[0], marks=pytest.mark.slow), TYPES[1]])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_division_and_powers_agree_with_numpy_at_the_extremes(dtype):
    z, w = (x.ravel() for x in np.meshgrid(awkward(dtype)[::5], awkward(dtype)[::3]))
    quotient, cube = tenjit.jit(lambda z, w: (z / w, z**3))(z, w)
    for got, want in (quotient, z / w), (cube, z**3):
        normal = abs(want.astype(np.clongdouble)) > np.sqrt(np.finfo(dtype).tiny)
        normal &= np.minimum(abs(z), abs(w)) > np.finfo(dtype).tiny * 4
        assert_within(4, got[normal], want[normal], z[normal], w[normal])
    z, w = sample(200, dtype=dtype), sample(200, dtype=dtype, seed=1)
    z[:6], w[:6] = [0, 0, 0, 0, 2, 1j], [0, 2, -1, 1j, 0, 0.5]
    check(lambda z, w: (z**w, z**-2, z**0, z**0.5, 2**w, z / (w * 0)), z / 2, w / 2)


def test_a_branch_cut_follows_the_sign_of_zero():
    z = np.array([complex(-4, 0.0), complex(-4, -0.0), complex(0.0, 3), complex(-0.0, 3)])
    check(lambda z: (np.sqrt(z), np.log(z), np.arcsin(z), np.arctan(z), np.arccosh(z)), z)


@pytest.mark.parametrize("dtype", TYPES)
def test_arithmetic_and_data_movement(dtype, device):
    def f(z, x, i):
        w = z.copy()
        w[1:, ::2] = 1j * x[1:, ::2]
        w.imag[0] = x[0]
        w[x > 1] = 2 - 1j
        np.add.at(w, i, z[0])
        parts = z.real, z.imag, z.conj(), np.angle(z), z.view(x.dtype), z.astype(np.complex128)
        moved = z.T, z[i], np.concatenate([z, x]), np.where(z == w, z, -x), np.roll(z, 1)
        return w, parts, moved, np.isnan(z), np.round(z, 1), x.view(z.dtype)

    x = sample(3, 4, dtype=np.finfo(dtype).dtype)
    check(f, sample(3, 4, dtype=dtype), x, np.array([2, 0, 2]))


def test_products_reductions_and_systems(device):
    def f(a, v, x):
        products = a @ a, a @ v, v @ a, x @ a, np.vdot(v, v), np.einsum("ij,kj->ki", a, a.conj())
        totals = a.sum(0), a.mean(), a.var(1), a.prod(1), a.cumprod(0), np.linalg.norm(a)
        return products, totals, np.linalg.solve(a + 4 * np.eye(5), v)

    check(f, sample(5, 5, dtype=complex), sample(5, dtype=complex), sample(2, 5, dtype=np.float64))


@pytest.mark.parametrize("symbolic", [False, True])
def test_what_needs_a_conjugate_has_one(symbolic):
    def f(a, v):
        definite = a @ a.conj().T + 4 * np.eye(4)
        products = np.vecdot(a, v), np.vecmat(v, a), np.correlate(v, v, "full"), np.cov(a)
        factors = np.linalg.cholesky(definite), np.linalg.inv(definite), np.linalg.slogdet(a)
        return products, factors, np.corrcoef(a), np.nanstd(a), np.linalg.det(a)

    check(Interpreted(f, symbolic), sample(4, 4, dtype=complex), sample(4, dtype=complex))


def test_a_python_complex_is_an_input_and_takes_the_type_of_its_array():
    def f(z, c):
        return z * z + c, c.conjugate() / (c.real + 2), abs(c) + c.imag, c**2

    jitted, z = tenjit.jit(f), sample(7, dtype=np.complex64)
    for c in 1j, 0.5 - 2j:
        check(jitted, z, c)
    assert [str(x.dtype) for x in jitted.compile(z, 1j).inputs] == ["complex64", "complex128"]
    with pytest.raises(ZeroDivisionError):
        jitted(z, -2 + 0j)


def test_an_argument_is_updated_and_sizes_may_be_symbolic(device):
    def f(z):
        z[::2] *= 1j
        return z[abs(z) > 1]

    jitted = tenjit.jit(f)
    for size in 5, 300, 0:
        check(jitted, sample(size, dtype=complex))


def test_a_model_is_cached_and_exported(tmp_path):
    def f(z):
        return z * np.exp(1j * np.arange(100))

    z = sample(2, 100, dtype=complex)
    tenjit.compile(f, z)
    model = tenjit.compile(f, z)
    assert str(model.inputs[0]) == str(model.outputs[0]) == "complex128[2, 100]"
    assert_same(model(z), f(z))
    assert_same(model(z.real), f(z.real))
    model.export(tmp_path / "rotate.so")
    assert_same(tenjit.load(tmp_path / "rotate.so")(z), f(z))


@pytest.mark.parametrize("function", [np.max, np.sort, lambda z: z < 0, np.float64])
def test_what_has_no_complex_meaning_here_is_refused(function):
    with pytest.raises(tenjit.UnsupportedError, match="complex"):
        tenjit.jit(lambda z: function(z))(sample(3, dtype=complex))
