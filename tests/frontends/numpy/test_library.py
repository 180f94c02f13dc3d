"""The library's functions against NumPy's, with fixed and symbolic sizes, and on awkward arrays."""

import warnings

import numpy as np
import pytest
from scipy import special

import tenjit
from tests.support.numpy_oracle import Interpreted, check, sample

#: The fewest components that `np.cross` takes.
SHORTEST = 2 if np.lib.NumpyVersion(np.__version__) < "2.5.0" else 3


def _definite(x):
    rows = np.tanh(np.nan_to_num(x * 1.0))
    return rows @ np.swapaxes(rows, -1, -2) + 2 * np.eye(rows.shape[-2], dtype=rows.dtype)


TOPICS = {
    "ordering": [
        lambda x, y, i: (
            np.sort(x),
            np.sort(x, 0),
            np.sort(x, None),
            np.argsort(x, kind="stable"),
            x.argsort(0, stable=True),
        ),
        lambda x, y, i: (
            np.partition(x, 1)[..., 1],
            np.take_along_axis(x, np.argpartition(x, -1), -1)[..., -1],
        ),
        lambda x, y, i: (
            np.sort(np.partition(x.ravel(), [-2, 2])[:3]),
            np.sort(x.ravel()[np.argpartition(x, 2, None)[:3]]),
            np.sort(x.ravel()[np.argpartition(x, (1, 2), None)[1:]]),
            np.signbit(np.sort(np.copysign(y * 0, x), kind="stable")),
        ),
        lambda x, y, i: np.lexsort((y.ravel(), x.ravel() > 0)),
        lambda x, y, i: (
            np.searchsorted(np.sort(x, None), y),
            np.sort(x, None).searchsorted(0.5, side="right"),
            np.searchsorted([0, 1, 2], x),
            np.searchsorted(x.ravel(), 1, sorter=x.ravel().argsort()),
        ),
        lambda x, y, i: (np.digitize(x, [-1, 0, 1]), np.digitize(x, [1, 0, -1], right=True)),
        lambda x, y, i: (
            np.interp(x, [-1, 0, 1], [3, 1, 7]),
            np.interp(0.3, np.sort(x, None), y.ravel(), -1, 1),
            np.interp(x, [0, 1], [1, 2], period=3),
        ),
        lambda x, y, i: (np.median(x), np.median(x, 0), np.median(x, -1, keepdims=True)),
        lambda x, y, i: (np.nanmedian(x), np.nanmedian(x, 0)),
        lambda x, y, i: (
            np.percentile(x, 30),
            np.percentile(x, [25, 75], 0),
            np.quantile(x, 0.5, axis=-1, keepdims=True),
            np.quantile(x, [0, 1]),
        ),
        lambda x, y, i: (
            [np.quantile(x, 0.4, method=m) for m in ("lower", "higher", "nearest", "midpoint")]
        ),
        lambda x, y, i: (np.nanpercentile(x, 30), np.nanquantile(x, 0.9, 0)),
    ],
    "counting": [
        lambda x, y, i: (np.nonzero(x > 0), np.where(x > 0), x.nonzero(), np.flatnonzero(x > 0)),
        lambda x, y, i: (
            np.unravel_index(x.argmax(), x.shape),
            np.ravel_multi_index((i % 3, i % 2), (3, 2)),
        ),
        lambda x, y, i: (
            np.unique(x),
            np.unique(x > 0, return_counts=True),
            np.unique(x.round(), True, True, True),
        ),
        lambda x, y, i: (np.unique(x > 0, axis=0, return_inverse=True), np.unique(i)),
        lambda x, y, i: (
            np.union1d(x, y),
            np.intersect1d(x, y),
            np.setdiff1d(x, y),
            np.isin(x, y),
            np.isin(x, [1, 2], invert=True),
        ),
        lambda x, y, i: (
            np.bincount(i + 1),
            np.bincount(i + 1, minlength=9),
            np.bincount(abs(i), i * 0.5),
        ),
        lambda x, y, i: (np.histogram(x), np.histogram(x, 3, (-1, 1))),
        lambda x, y, i: (
            np.histogram(x, [-1, 0, 0.5, 2], weights=y),
            np.histogram(x, 4, density=True),
        ),
        lambda x, y, i: (
            np.histogram2d(x.ravel(), y.ravel(), (2, 3)),
            np.histogram2d(x.ravel(), y.ravel(), 2, [[-1, 1], [0, 1]]),
        ),
    ],
    "statistics": [
        lambda x, y, i: (
            x.mean(),
            x.var(),
            x.std(ddof=1),
            np.mean(x, where=y > 0),
            np.var(x, where=y > 0),
            x.mean(None, np.float32, None, True),
        ),
        lambda x, y, i: (
            np.nansum(x),
            np.nanprod(x),
            np.nanmean(x),
            np.nanvar(x),
            np.nanstd(x, ddof=1),
            np.nancumsum(x),
            np.nancumprod(x),
        ),
        lambda x, y, i: (
            np.nanmax(x),
            np.nanmin(x, 0),
            np.nanargmax(x),
            np.nanmean(x[None], 1),
            np.nansum(x, -1, keepdims=True),
        ),
        lambda x, y, i: (
            np.average(x),
            np.average(x, weights=abs(y) + 1),
            np.average(x, 0, np.arange(len(x)) + 1, True),
        ),
        lambda x, y, i: (np.cov(x), np.cov(x, rowvar=False), np.cov(x, y, bias=True)),
        lambda x, y, i: (np.corrcoef(x, y), np.corrcoef(x.T)),
        lambda x, y, i: (
            np.linalg.norm(x),
            [np.linalg.norm(x, o, -1) for o in (0, 1, 2, 3, np.inf, -np.inf)],
        ),
        lambda x, y, i: (
            [np.linalg.norm(x, o) for o in (1, -1, np.inf, -np.inf, "fro")],
            np.linalg.norm(x, 1, (1, 0), True),
            np.linalg.matrix_norm(x),
        ),
    ],
    "products": [
        lambda x, y, i: (
            np.einsum("ij,kj->ik", x, y),
            np.einsum("ii->i", x[:, :3]),
            np.einsum("ii", x[:, :3]),
            np.einsum(x, [0, 1], y, [0, 1], [0]),
            np.einsum("ij,ij,ij->", x, y, x),
        ),
        lambda x, y, i: (
            np.tensordot(x, y, x.ndim),
            np.tensordot(x, y, 0),
            np.outer(x, y),
            np.kron(x, y),
            np.kron(x, i),
            np.inner(x, y),
            np.vdot(x, y),
            np.dot(x, y.T),
        ),
        lambda x, y, i: (
            np.vecdot(x, y),
            np.linalg.multi_dot([x, y.T, x]),
            np.linalg.matrix_power(x @ y.T, 5),
            np.linalg.matrix_power(x @ y.T, 0),
        ),
        lambda x, y, i: (
            np.cross(x[..., :3], y[..., :3]),
            np.cross(x[..., :SHORTEST], y[..., :SHORTEST]),
            np.cross(x[..., :SHORTEST], y[..., :3]),
            np.cross(x[:3], y[:3], axis=0),
        ),
        lambda x, y, i: (
            [
                np.convolve(x.ravel(), k, m)
                for m in ("full", "same", "valid")
                for k in (i, [1, 2, 3], np.arange(14))
            ]
        ),
        lambda x, y, i: (
            [
                np.correlate(x.ravel(), k, m)
                for m in ("full", "same", "valid")
                for k in (i, [1, 2, 3], np.arange(14))
            ]
        ),
    ],
    "solving": [
        lambda x, y, i: (np.linalg.solve(_definite(x)[::-1], y), np.linalg.inv(_definite(x))),
        lambda x, y, i: (
            np.linalg.solve(np.stack([_definite(x), _definite(y)]), y[:, 0]),
            np.linalg.matrix_power(_definite(x), -2),
        ),
        lambda x, y, i: (
            np.linalg.cholesky(np.tril(_definite(x))),
            np.linalg.cholesky(np.triu(_definite(x)), upper=True),
            np.linalg.slogdet(_definite(x)[::-1]),
            np.linalg.slogdet(np.floor(_definite(x) * 0)),
        ),
    ],
    "special": [
        lambda x, y, i: (special.erf(x), special.expit(x), special.log_expit(x * 50)),
        lambda x, y, i: (special.xlogy(x * (y > 0), y), np.logaddexp.reduce(x * 20, -1)),
        lambda x, y, i: (np.matvec(x, y[0]), np.vecmat(y.T, x)),
    ],
    "aliases": [
        lambda x, y, i: (np.linalg.det(x @ y.T), np.linalg.trace(x), np.linalg.diagonal(x)),
        lambda x, y, i: (np.atleast_2d(x, y), np.rollaxis(x, -1), np.diagflat(x), np.ediff1d(x)),
        lambda x, y, i: (x[np.diag_indices_from(x[:3, :3])], round(x.sum()), x.item(1), x.tolist()),
        lambda x, y, i: (np.nan_to_num(x, copy=False), np.asarray(y.T, order="C"), x.flat[::2]),
        lambda x, y, i: np.cumulative_sum(x, axis=-1, include_initial=True),
    ],
    "differences": [
        lambda x, y, i: (
            np.diff(x),
            np.diff(x, 2, 0),
            np.diff(x, prepend=0),
            np.diff(x, axis=0, append=y[:1]),
        ),
        lambda x, y, i: (np.gradient(x), np.gradient(x, 0.5, axis=0)),
        lambda x, y, i: (
            np.gradient(x, edge_order=2),
            np.gradient(x, np.arange(len(x)) ** 2, axis=0),
            np.gradient(x, np.arange(len(x)) ** 2, axis=0, edge_order=2),
        ),
        lambda x, y, i: (np.trapezoid(x), np.trapezoid(x, y, axis=0), np.trapezoid(x, dx=0.1)),
        lambda x, y, i: (np.unwrap(x), np.cumulative_sum(x, axis=0)),
    ],
    "arranging": [
        lambda x, y, i: (
            [np.pad(x, (2, 5), m) for m in ("constant", "edge", "reflect", "symmetric", "wrap")]
        ),
        lambda x, y, i: (
            [np.pad(x, (2, 1), m) for m in ("maximum", "minimum", "mean", "median", "linear_ramp")]
        ),
        lambda x, y, i: (
            np.pad(x, 1, constant_values=(1, 2)),
            np.pad(x, [(1, 0)] * x.ndim, constant_values=x.sum()),
            np.pad(x, (0, x.size % 4)),
            np.pad(x, 2, "mean", stat_length=2),
            np.pad(x, 0, "edge"),
            np.pad(x, np.array([1, 2])),
        ),
        lambda x, y, i: (
            np.meshgrid(x, i),
            np.meshgrid(x, i, sparse=True, indexing="ij"),
            x[np.ix_(i, i)],
            np.indices(x.shape),
        ),
        lambda x, y, i: (
            np.rot90(x),
            np.rot90(x, 2),
            np.rot90(x, -1),
            np.dstack([x, y]),
            np.hsplit(x, 2),
            np.block([[x, y], [y, x]]),
            np.unstack(x),
        ),
        lambda x, y, i: (
            np.delete(x, 1),
            np.delete(x, i[0], 0),
            np.delete(x, [0, 2], -1),
            np.delete(x, i, 0),
            np.delete(x, slice(1, None), 0),
        ),
        lambda x, y, i: (
            np.insert(x, 0, 1),
            np.insert(x, 1, 1, axis=-1),
            np.insert(x, -1, y[0], 0),
            np.append(x, 1),
        ),
        lambda x, y, i: (
            np.c_[x, np.ones(len(x))],
            np.r_[0, x.ravel(), 1.5],
            np.r_[x, y],
            np.r_[0:3, i],
        ),
        lambda x, y, i: (
            np.apply_along_axis(np.sum, 0, x),
            np.apply_along_axis(lambda r: r[::-1] * 2, 0, x),
        ),
        lambda x, y, i: (
            np.linspace(x, y, 3),
            np.linspace(0, x.sum(), x.size, retstep=True),
            np.logspace(0, x.sum() / 9, 3),
            np.vander(x.ravel(), 3),
        ),
        lambda x, y, i: (
            x[np.newaxis].squeeze(0),
            np.resize(x, 5),
            np.atleast_3d(x),
            np.broadcast_shapes(x.shape, (1,)),
        ),
    ],
    "elementwise": [
        lambda x, y, i: (
            np.isclose(x, y, atol=1),
            np.allclose(x, y),
            np.array_equal(x, x),
            np.isposinf(x),
            x.real,
            x.imag,
            x.conj(),
        ),
        lambda x, y, i: (
            np.sinc(x),
            np.polyval([1, 2, 3], x),
            np.polyval(i, x),
            np.modf(x),
            np.logaddexp2(x, y),
            np.fix(x),
        ),
        lambda x, y, i: (
            np.choose(x > 0, [x, y]),
            np.choose(i % 2, [i, 7]),
            np.select([x > 0], [y], 1),
        ),
        lambda x, y, i: (
            np.piecewise(x, [x < 0], [0, 1]),
            np.piecewise(x, [x < 0], [np.exp, lambda v: v * 2]),
        ),
        lambda x, y, i: np.divmod(x, 2, out=(x, y)),
        lambda x, y, i: np.divide(x, y, out=np.zeros(x.shape), where=y > 0),
        lambda x, y, i: (np.clip(x, 0, 1, x), np.sum(y, 0, None, x[0, ...])),
    ],
}
CASES = [
    pytest.param(function, id=f"{topic}{number}")
    for topic, functions in TOPICS.items()
    for number, function in enumerate(functions)
]


def arguments(*shape, dtype=np.float64):
    x, y = (np.array(sample(*shape, dtype=dtype, seed=seed)) for seed in (0, 1))
    return x, y, np.array([2, 0, -1, 0])


@pytest.mark.parametrize("symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", CASES)
def test_meaning(function, symbolic):
    check(Interpreted(function, symbolic), *arguments(3, 4))


@pytest.mark.slow
@pytest.mark.parametrize("function", CASES)
def test_compiled(function, device):
    check(function, *arguments(3, 4))


@pytest.mark.slow
@pytest.mark.parametrize("function", CASES)
def test_other_shapes_and_types(function):
    """Wherever NumPy has an answer."""
    holes = arguments(3, 4)
    holes[0].flat[::5] = np.nan
    shapes = [(), (1,), (3, 0), (3, 2, 4)]
    typed = [arguments(4, 4, dtype=dtype) for dtype in (np.uint8, np.int32, np.float32)]
    for args in holes, *typed, *(arguments(*shape) for shape in shapes):
        try:
            with warnings.catch_warnings(action="ignore"):
                function(*map(np.copy, args))
        except (ValueError, IndexError, TypeError, OverflowError, ZeroDivisionError):
            continue
        check(Interpreted(function), *args)


def test_one_error_lists_every_function_that_cannot_be_traced():
    def f(a, b):
        solution = np.linalg.tensorinv(a, 1) @ b
        values = np.linalg.eig(a).eigenvalues.real * solution
        return [value for value in values if value > 0]

    first = f.__code__.co_firstlineno
    parts = [
        rf".*library.py:{first + n}: {text}.*"
        for n, text in enumerate(["tensorinv", "eig", ".*comprehension"], 1)
    ]
    with pytest.raises(tenjit.UnsupportedError, match="\n".join(parts)):
        tenjit.jit(f)(sample(3, 3), sample(3))


def test_a_linear_system_is_solved_or_fails_the_call(device):
    def f(a, b):
        return np.linalg.solve(a, b), np.linalg.cholesky(a)

    a, b, _ = arguments(9, 9)
    jitted = check(f, _definite(a), b)
    for bad, message in (np.ones_like(a), "singular"), (-_definite(a), "not positive definite"):
        with pytest.raises(tenjit.InputError, match=message):
            jitted(bad, b)


def test_what_a_library_cannot_trace_is_reported_at_the_line_that_calls_it():
    with pytest.raises(tenjit.UnsupportedError, match=r"library.py:\d+: zeta: .* cannot trace"):
        tenjit.jit(lambda x: special.zeta(x))(sample(3))


def test_a_cross_product_with_a_short_vector_invents_no_nan():
    check(lambda x, y: np.cross(x, y), np.float32([1, np.nan, 2]), sample(SHORTEST))


@pytest.mark.parametrize("equal_nan", [True, False])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_unique_merges_nans_only_among_elements(axis, equal_nan):
    def function(x):
        return np.unique(x, True, True, True, axis, equal_nan=equal_nan)

    x = np.float32([[1, np.nan, np.nan], [0, 1, 1], [1, np.nan, np.nan], [0, 1, 1]])
    for got, want in zip(tenjit.jit(function)(x), function(x), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
