"""Solvers and factorisations: compiled code against NumPy and against the defining identities, and
derivatives against central differences."""

from functools import partial

import numpy as np
import pytest

import tenjit
from tenjit.frontends.decompositions import linalg
from tests.support.harness import GPU, compile_graph, cpu, random, trace
from tests.support.numpy_oracle import Interpreted

L = np.linalg


def matrices(*shape, dtype=np.float64, seed=0):
    real, imag = (random(*shape, dtype=np.float64, seed=2 * seed + part) for part in (0, 1))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(x):
    return x.conj().mT


def assert_near(got, want, beside=1.0):
    """Within the error of a backward stable method, for a matrix like `beside`."""
    assert got.shape == np.shape(want)
    ulp = np.finfo(got.dtype).eps * np.abs(beside).max(initial=0)
    assert (
        np.abs(got - want).max(initial=0)
        <= 8 * max(*np.shape(beside)[-2:], *got.shape[-1:], 4) * ulp
    )


def assert_orthonormal(q):
    gram = adjoint(q) @ q
    assert_near(gram, np.broadcast_to(np.eye(q.shape[-1]), gram.shape))


def check_lu(model, a):
    b = matrices(*a.shape[:-1], 9, dtype=a.dtype, seed=1)
    x, sign, log = model(a, b)
    assert_near(a @ x, b, a * np.abs(x).max(initial=0))
    np.testing.assert_allclose((sign, log), L.slogdet(a), atol=np.finfo(a.dtype).eps * 1e4)


def check_cholesky(model, a):
    a = a @ adjoint(a) + np.eye(a.shape[-1], dtype=a.dtype)
    factor = model(np.where(np.tri(a.shape[-1], dtype=bool), a, np.nan))
    assert_near(factor, L.cholesky(a), a)


def check_qr(model, a):
    q, r = model(a)
    assert_orthonormal(q)
    assert_near(q @ r, a, a)
    assert q.shape[-1] == a.shape[-2] and not np.tril(r, -1).any()


def check_eigh(model, a):
    a = a + adjoint(a)
    values, vectors = model(np.where(np.tri(a.shape[-1], dtype=bool), a, np.nan))
    assert_orthonormal(vectors)
    assert_near(values, L.eigvalsh(a), values)
    assert_near(a @ vectors, vectors * values[..., None, :], values)


def check_svd(model, a):
    (u, s, vh), rank = model(a), min(a.shape[-2:])
    assert (u.shape[-1], vh.shape[-2]) == a.shape[-2:]
    assert_orthonormal(u)
    assert_orthonormal(vh)
    assert_near(s, L.svdvals(a), s)
    assert_near(u[..., :rank] * s[..., None, :] @ vh[..., :rank, :], a, s)


#: What is traced, how it is checked, and whether it takes only square matrices.
KINDS = {
    "lu": (lambda a, b: [linalg.solve(a, b), *linalg.log_determinant(a)], check_lu, True),
    "cholesky": (linalg.cholesky, check_cholesky, True),
    "qr": (partial(linalg.qr, complete=True), check_qr, False),
    "eigh": (partial(linalg.eigh, upper=False), check_eigh, True),
    "svd": (partial(linalg.svd, complete=True), check_svd, False),
}


def checker(kind, shape, dtype, target=None):
    function, check, _ = KINDS[kind]
    types = [(shape, dtype), ((*shape[:-1], 9), dtype)][: 2 if kind == "lu" else 1]
    return partial(check, compile_graph(trace(function, *types), target))


def awkward(m, n, dtype):
    """Matrices with zero, repeated, clustered and graded values, and at both ends of the range."""
    a, (i, j), info = matrices(m, n, dtype=dtype), np.ogrid[:m, :n], np.finfo(dtype)
    q, steps = L.qr(matrices(m, m, dtype=dtype))[0], info.eps ** np.linspace(0, 3, n)
    yield from (a * 0, a * 0 + 1, a[:, :2] @ a[:2], q[:, : min(m, n)] @ np.eye(min(m, n), n))
    yield from (a * steps, a * steps[::-1], a / 1e4 * info.max, a * info.tiny * 1e9)
    yield from (1 / (i + j + 1), i == j, j == i + 1, (j == i + 1) + (i == j) * (i % 3), i + j == n)
    yield (j == i + 1) + (i == j) * abs(i - n // 2) / 2  # Wilkinson's has close pairs.
    yield (j == i + 1) * np.where(i % 4 == 3, 1e-9, 1) + (i == j) * info.eps ** (i % 3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("kind", [n if n in ("lu", "cholesky", "svd") else slow(n) for n in KINDS])
@pytest.mark.parametrize(
    "dtype, target",
    [
        (np.float64, "x86-64-v3"),
        *(slow(np.float32, "x86-64-v4"), slow(np.complex128, "x86-64"), slow(np.complex64, None)),
    ],
)
def test_any_size(kind, dtype, target):
    is_square = KINDS[kind][2]
    check = checker(kind, ("m", "m" if is_square else "n"), dtype, target and cpu(target))
    shapes = [(n, n) for n in (0, 1, 2, 7, 32, 33, 75)]
    for shape in shapes + ([] if is_square else [(0, 3), (3, 0), (1, 5), (40, 9), (9, 40)]):
        check(matrices(*shape, dtype=dtype))
    for shape in [(21, 21), (60, 60)] + ([] if is_square else [(30, 11), (11, 30)]):
        for a in awkward(*shape, dtype) if kind in ("qr", "eigh", "svd") else ():
            check(a.astype(dtype))


@pytest.mark.parametrize(
    "kind, dtype, target",
    [
        (kind, dtype, target)
        if (kind, dtype, target) in [("eigh", np.float32, None), ("lu", np.float32, GPU)]
        else slow(kind, dtype, target)
        for kind in KINDS
        for dtype in (np.float32, np.complex128)
        for target in (None, GPU)
    ],
)
def test_a_batch_of_small_matrices(kind, dtype, target):
    shape = 5, 5 if KINDS[kind][2] else 4
    check = checker(kind, ("batch", *shape), dtype, target)
    for count in 0, 1, 19:
        check(matrices(count, *shape, dtype=dtype))
    if kind in ("qr", "eigh", "svd"):  # Each lane takes its own path.
        batch = np.stack(list(awkward(*shape, dtype))).astype(dtype)
        check(batch / np.maximum(abs(batch).max((1, 2), keepdims=True), 1))


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, GPU], ids=["cpu", "cuda"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("batch", [(), (2, 1)])
def test_large_matrices_of_a_fixed_size(kind, batch, target):
    side = 8 if target and kind in ("eigh", "svd") else 70  # The emulator is slow at launches.
    checker(kind, (*batch, side, side), np.float64, target)(matrices(*batch, side, side))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_any_size(kind):
    is_square = KINDS[kind][2]
    check = checker(kind, ("batch", "m", "m" if is_square else "n"), np.float64)
    for m, n in (0, 2), (1, 1), (3, 5), (32, 4), (33, 4):
        check(matrices(17, m, m if is_square else n))


# Derivatives


def definite(x):
    return x[:, :3] @ adjoint(x[:, :3]) + np.eye(len(x)) + np.tril(x[:, : len(x)], -1) * 0.1


def rank_two(x):
    return x[:, :2] @ x[:2]


FUNCTIONS = {
    "solve": lambda x: [L.solve(x[:, :4], x[:, 3:]), L.inv(x[:, 1:])],
    "det": lambda x: [L.det(x[:, :4]), *L.slogdet(x[:, 1:])],
    "cholesky": lambda x: [L.cholesky(definite(x)), L.cholesky(definite(x).T, upper=True)],
    "qr": lambda x: [*L.qr(x), *L.qr(x.T)],
    "eigh": lambda x: [*L.eigh(x[:, :4]), L.eigvalsh(x[:, 1:], "U")],
    "svd": lambda x: [*L.svd(x, False)],
    "tall svd": lambda x: [L.svd(x.T).U[:, :4], L.norm(x.T, "nuc")],
    "pinv": lambda x: [L.pinv(x), L.pinv(rank_two(x).T, 1e-9)],
    "truncated pinv": lambda x: [L.pinv(x.T, 0.5)],
    "lstsq": lambda x: [L.lstsq(x.T[:, :3], x[3])[n] for n in (0, 1, 3)],
    "repeated values": lambda x: [L.pinv(L.qr(x.T).Q), L.eigvalsh(np.eye(2) * x[0, 0].real).sum()],
}


def weighted_sum(parts):
    flat = np.concatenate([np.ravel(part) for part in parts])
    weights = np.arange(1, 1 + flat.size)
    return flat.real @ np.sin(weights) + flat.imag @ np.cos(weights)


def gradient(function):
    return tenjit.grad(function).function


def assert_matches_differences(loss, values, slopes, dtype):
    x, direction = (matrices(4, 5, dtype=dtype, seed=seed) for seed in (0, 1))
    above, below = (values(loss)(x + step * direction) for step in (1e-6, -1e-6))
    got = (slopes(gradient(loss))(x) * direction).sum().real
    assert got == pytest.approx((above - below) / 2e-6, 1e-6, 1e-6)


def values_of(name):
    """NumPy's own, unless the signs of the vectors matter."""
    return Interpreted if name in ("eigh", "svd", "tall svd") else lambda function: function


@pytest.mark.parametrize("dtype", [slow(np.float64), np.complex128])
@pytest.mark.parametrize(
    "name", [n if n in ("solve", "det", "cholesky", "qr") else slow(n) for n in FUNCTIONS]
)
def test_first_derivatives(name, dtype):
    def loss(x):
        return weighted_sum(FUNCTIONS[name](x))

    assert_matches_differences(loss, values_of(name), Interpreted, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["solve", "det", "cholesky", "qr", "eigh", "svd", "lstsq"])
def test_second_derivatives_compiled(name):
    def loss(x):
        return weighted_sum([tenjit.grad(lambda x: weighted_sum(FUNCTIONS[name](x)))(x)])

    assert_matches_differences(loss, Interpreted, tenjit.jit, np.float64)


@pytest.mark.parametrize("dtype", [slow(np.float64), np.complex128])
def test_the_gradient_of_a_singular_determinant_is_its_cofactors(dtype):
    a = matrices(4, 4, dtype=dtype, seed=0)
    a = np.stack([a, a[[0, 1, 2, 2]] * [1, 1, 1, 0], a * [0, 1, 1, 0], a * 0, np.eye(4, k=1)])
    minors = [[np.delete(np.delete(a, i, 1), j, 2) for j in range(4)] for i in range(4)]
    cofactors = np.moveaxis(L.det(minors), 2, 0) * (-1) ** np.indices((4, 4)).sum(0)
    got = tenjit.grad(lambda a: L.det(a).real.sum())(a)
    np.testing.assert_allclose(got, cofactors, atol=1e-13)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, slow(np.complex128)])
def test_a_determinant_whose_partial_products_leave_the_range(dtype):
    limits = np.finfo(dtype)
    huge, small = 2.0 ** (limits.maxexp * 3 // 4), 1.1 * 2.0 ** (limits.minexp // 2 - 10)
    rows = [huge, huge, 0, 1], [huge, -huge, 1 / huge, 1 / huge], [small, small, huge, 1]
    rows = np.array([*rows, [huge, huge, 1, -1], [2, 3, 5, 7]], dtype)
    det = tenjit.jit(lambda a: L.det(a), dynamic={"a": {0: "m", 1: "n", 2: "n"}})
    got = det(rows[:, None] * np.eye(4, dtype=dtype))
    want = 0, -1, float(rows[2, 0].real) * huge * float(rows[2, 0].real), -np.inf, 210
    np.testing.assert_allclose(got, want, max(2 * limits.eps, 1e-12))
    assert got[-1] == 210
    alternating = np.diag(np.array([2.0**20, 2.0**-20] * 150, dtype))
    np.testing.assert_allclose(det(alternating[None]), 1, 1e-10)


def test_cofactors_that_are_in_range_where_a_product_is_not():
    sizes = np.array([[1e-200, 1e-200, 1e200], [1e120, 1e120, 1e120], [1e-160, 1e-160, 1]])
    got = Interpreted(gradient(lambda a: L.det(a).sum()))(sizes[:, None] * np.eye(3))
    cofactors = np.roll(sizes, 1, 1) * np.roll(sizes, 2, 1)
    np.testing.assert_allclose(got, cofactors[:, None] * np.eye(3), 1e-12, 1e-300)


def test_repeated_eigenvalues_give_no_plausible_gradient_of_the_vectors():
    def loss(a):
        values, vectors = L.eigh(a)
        return (vectors * np.log(values) @ vectors.T)[1, 0]

    assert np.isnan(Interpreted(gradient(loss))(np.eye(2))[1, 0])


def test_the_extra_columns_of_a_complete_factorisation_have_no_gradient():
    with pytest.raises(tenjit.InputError, match="no derivative"):
        Interpreted(gradient(lambda a: L.qr(a, "complete").Q.sum()))(matrices(3, 2))
