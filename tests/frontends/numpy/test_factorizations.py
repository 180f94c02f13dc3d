"""`np.linalg`'s orthogonal factorisations: options, types and errors, against NumPy. The algorithms
are tested in `tests/dialect/test_linalg.py`."""

import numpy as np
import pytest

import tenjit
from tests.support.numpy_oracle import Interpreted, assert_same, check, sample

L = np.linalg
TALL = sample(3, 2, dtype=np.float64)
SQUARE, FLAT = TALL[1:], np.array([[1.0, 2], [2, 4], [0, 0]])

CASES = {
    "qr": (lambda a: (L.qr(a), L.qr(a, "complete"), L.qr(a.T, "r")), TALL.astype(np.float32)),
    "complex qr": (L.qr, sample(2, 2, 3, dtype=np.complex128)),
    "eigh": (
        lambda a: (L.eigvalsh(a, "u"), abs(L.eigh(a).eigenvectors)),
        np.int32([[2, 1], [3, 5]]),
    ),
    "svd": (lambda a: [abs(part) for part in L.svd(a)], TALL),
    "hermitian": (lambda a: (L.pinv(a, hermitian=True), L.svd(a, True, False, True)), SQUARE),
    "pinv": (lambda a: (L.pinv(a, rtol=None), L.pinv(a.T, 0.9)), FLAT),
    "lstsq": (lambda a: L.lstsq(a, a[:, 0] ** 2), TALL),
    "lstsq of low rank": (lambda a: L.lstsq(a, a + 1, rcond=1e-9), FLAT),
    "wide lstsq": (lambda a: L.lstsq(a.T, a[0], rcond=-1), TALL.astype(np.float32)),
    "rank": (lambda a: (L.matrix_rank(a), L.matrix_rank(a, 9), L.matrix_rank(a[0])), FLAT),
    "norms": (lambda a: [L.norm(a, n, (1, 0), n == 2) for n in (2, -2, "nuc")], TALL),
    "cond": (lambda a: (L.cond(a), L.cond(a, 1), L.cond(a * 0, "fro")), SQUARE),
    "empty": (lambda a: (L.pinv(a), L.svd(a), L.qr(a), L.eigh(a[:0])), np.zeros((2, 0))),
}
QUICK = ["qr", "eigh", "lstsq", "rank"]


@pytest.mark.parametrize("symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in CASES]
)
def test_options_and_types(name, symbolic):
    function, a = CASES[name]
    check(Interpreted(lambda a: function(a), symbolic), a)


def test_the_signs_of_vectors_depend_only_on_the_matrix():
    vectors = Interpreted(lambda a: L.eigh(a)[1])(np.array([[2.0, 1], [1, 2]]))
    assert_same(vectors, np.array([[1, 1], [-1, 1]]) / np.sqrt(2))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_fails_the_call(bad):
    with pytest.raises(L.LinAlgError, match="did not converge"):
        tenjit.jit(lambda a: L.eigvalsh(a))(np.array([[1, 0], [bad, 1]]))


@pytest.mark.slow
def test_principal_component_regression(device, tmp_path):
    def fit(x, y):
        vectors = L.eigh(np.cov(x.T)).eigenvectors[:, -3:]
        return vectors @ L.lstsq(x @ vectors, y)[0]

    x, y = sample(30, 5, dtype=np.float64), sample(30, dtype=np.float64)
    (model := tenjit.compile(fit, x, y)).export(tmp_path / "fit.so")
    for compiled in model, tenjit.load(tmp_path / "fit.so"):
        np.testing.assert_allclose(compiled(x, y), fit(x, y), atol=1e-13)
