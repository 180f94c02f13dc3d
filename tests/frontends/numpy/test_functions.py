"""Reductions, products, indexing, reshaping and making arrays."""

import numpy as np
import pytest

import tenjit
from tests.support.numpy_oracle import check, sample

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.crossed
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float16, np.float32])
def test_reductions(dtype):
    def f(x):
        reductions = (np.sum, np.prod, np.mean, np.var, np.std, np.max, np.min, np.any, np.all)
        return {r.__name__: r(x, axis=1) for r in (*reductions, np.argmax, np.argmin, np.cumsum)}

    check(f, sample(3, 4, 2, dtype=dtype))


@pytest.mark.parametrize("length", [3, 9], ids=["short", "longer than the signal"])
def test_an_infinite_weight_reaches_only_the_results_that_use_it(length):
    def f(x, k):
        modes = "full", "same", "valid"
        return [slide(x, k, mode) for slide in (np.convolve, np.correlate) for mode in modes]

    k = sample(length)
    k[0] = np.inf
    check(f, sample(6), k)
    check(lambda x: f(x, np.float32([1, 2, np.nan])), sample(6))


def test_python_numbers_promote_in_joins_and_sets_as_in_numpy():
    def f(x):
        return np.concatenate([x, 2], None), np.append(x, 2), np.union1d(x, 2), np.intersect1d(x, 2)

    check(f, np.int8([5, 2, 1]))


def test_arguments_that_numpy_converts():
    def f(x, flags):
        steps = np.trapezoid(x, dx=np.arange(4.0), axis=0)
        return steps, np.delete(x, (0, 2), 1), np.piecewise(x[0], [flags], [7, 9])

    check(f, sample(5, 4), np.array([0, 2, 0, 1]))


def test_reduction_arguments():
    def f(x):
        return (
            (x.sum(), x.sum((0, 2)), x.mean(-1, keepdims=True), x.max(()), x.min((2, 1))),
            (x.var((0, 1), ddof=1), x.std(), x.argmax(), x.argmin(0, keepdims=True), x.cumsum()),
            (x.sum(dtype=np.float32), x.max(0, initial=0.5), x.sum(1, where=x > 0), x.cumprod(0)),
            (np.add.reduce(x), np.maximum.reduce(x, 2), np.maximum.accumulate(x, 1), np.ptp(x, 0)),
            (np.linalg.norm(x), np.linalg.norm(x, 1, axis=1), np.count_nonzero(x > 0, axis=0)),
        )

    check(f, sample(3, 4, 5, dtype=np.float64))


def test_reductions_of_nan_ties_and_nothing():
    def f(x, empty):
        return x.max(1), x.argmax(1), x.argmin(1), empty.sum(0), empty.mean(0), empty.max(1)

    check(f, np.array([[1, np.nan, np.nan], [2, 5, 5]]), np.zeros((0, 3)))
    with pytest.raises(ValueError, match="empty axis"):
        tenjit.jit(lambda x: x.max())(np.zeros(0))


def test_variance_under_a_large_mean():
    check(lambda x: x.var(), np.arange(64, dtype=np.float32) + 30000)


def test_products():
    def f(a, b, v, n):
        return (
            (a @ b, a @ v, v @ b, v @ v, a[0].dot(b), np.dot(a, a.mT), np.dot(2, v), n @ b),
            (np.outer(v, v), np.inner(a, v), np.tensordot(a, b, 1), np.trace(b), n @ n.T),
            (
                np.einsum("bij,bkj->bki", a, a),
                np.einsum("...j,jk,j", a, b, v),
                np.einsum("ij->j", b),
            ),
        )

    floats = (sample(*shape, dtype=np.float64) for shape in [(2, 3, 4), (4, 5), (4,)])
    check(f, *floats, sample(2, 4, dtype=np.int32))


def test_basic_indexing():
    def f(x):
        return (
            (x[1], x[-1, 2], x[1, 2, 3], x[..., 1], x[None, :, None, 1:], x[:, ::-1], x[...]),
            (x[::2, 3:0:-2], x[5:], x[-9:9, :-1], x[np.int64(1), ..., None], [*x[:2, 0]], len(x)),
        )

    check(f, sample(3, 4, 5), exact=True)


def test_advanced_indexing():
    def f(x, i, j):
        return (
            (x[i], x[:, j], x[i[:, None], j], x[i, :, i], x[1, :, j], x[:, i, i], x[[2, 0]]),
            (x[..., j, None], x[i[0]], x[i, ..., 0, :], x[np.array([True, False, True])], x[[]]),
            (x.take(j), np.take(x, j, 2), np.take(x, j * 9, 1, mode="wrap")),
            np.take_along_axis(x, x.argmax(1, keepdims=True), 1),
        )

    check(f, sample(3, 4, 5), np.array([2, -1]), np.array([3, 0, 1], np.uint8), exact=True)


def test_an_index_out_of_range_names_the_line_and_does_no_harm():
    f = tenjit.jit(lambda x, i: x[i])
    with pytest.raises(tenjit.InputError, match=r"test_functions.py:\d+.*index 3 is out"):
        f(sample(3), np.array([0, 3]))
    check(f, sample(3), np.array([0, 2]))


def test_reshaping():
    def f(x):
        return (
            (x.reshape(6, -1), x.reshape((-1,), order="F"), x.T.ravel(), x.flatten(), x.mT),
            (x.transpose(1, 0, 2), x.swapaxes(0, 2), np.moveaxis(x, (0, 1), (2, 0)), np.flip(x)),
            (x[:1].squeeze(), np.expand_dims(x, (0, -1)), np.broadcast_to(x[:, :1], (2, 2, 3, 4))),
            (np.flip(x, 1), np.atleast_2d(x[0, 0]), x.diagonal(1, 2, 1), x.shape, x.size, x.ndim),
            np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2)),
        )

    check(f, sample(2, 3, 4), exact=True)


def test_joining_and_splitting():
    def f(x, n):
        return (
            (np.concatenate([x, n, x[:1]]), np.concatenate((x, x), None), np.stack([x, n], -1)),
            (np.hstack([x, x]), np.vstack([x[0], x]), np.column_stack([x[:, 0], x])),
            (np.split(x, 2, 1), np.array_split(x, 3, axis=1), np.split(x, [1]), np.diff(x, 2)),
            (np.tile(x, (2, 1, 2)), x.repeat(2, 0), np.repeat(x[0], [1, 0, 2, 1]), np.roll(x, -1)),
            (np.roll(x, (1, 6), (0, 1)), np.pad(x, ((1, 0), (2, 1))), np.pad(x, 2, "reflect")),
            (np.tril(x), np.triu(x, 1), np.diag(x[0], -1), np.meshgrid(x[0], n[:, 0])),
        )

    check(f, sample(3, 4), sample(3, 4, dtype=np.int16), exact=True)


def test_making_arrays():
    def f(x, value):
        order = np.argsort(np.hanning(5) + np.arange(5) / 100)  # Constants take any function.
        return (
            (np.zeros(3), np.ones_like(x, int), np.full((2, 3), value), np.full_like(x, value)),
            (np.array([x[0], value, 1]), np.array([[x, x]]), np.asarray(x, float), np.array(value)),
            (np.linspace(0, value, 4), x + np.arange(5), x[order], np.eye(5, dtype=np.float32) @ x),
            (isinstance(x, np.ndarray), isinstance(value, float), x.dtype == np.float32),
            (np.isscalar(value), np.issubdtype(x.dtype, np.floating), np.finfo(np.float32).eps),
            (type(x), type(value), x.dtype.type is np.float32, np.allclose(x, x + 1e-9)),
        )

    check(f, sample(5), 2.5)


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: 0.25 - (x * 3).T.reshape(4, -1), [(6, 10)]),
        (lambda a, e: ((a + e[:, 0]) + e[:, 2]) + e[::-1, 1], [(37,), (37, 3)]),
        (softmax, [(5, 33)]),
        (lambda x, w: np.maximum(x @ w * 0.5 + 1, 0), [(7, 9), (9, 20)]),
    ],
)
def test_is_one_kernel(function, shapes):
    args = [sample(*shape) for shape in shapes]
    (kernel,) = check(function, *args).compile(*args).kernels
    assert all("(test_functions.py:" in op for op in kernel.ops)
