"""Fourier transforms of each kind of length, against NumPy's in extended precision."""

import numpy as np
import pytest

from tenjit.dialect import fourier
from tenjit.dialect import functions as fn
from tests.support.harness import GPU, compile_graph, trace
from tests.support.numpy_oracle import sample

KINDS = ["fft", "ifft", "rfft", "irfft"]


def signal(kind, shape, axis, dtype):
    shape = [n // 2 + 1 if kind == "irfft" and a == axis else n for a, n in enumerate(shape)]
    return sample(*shape, dtype=dtype if kind == "rfft" else np.result_type(dtype, 1j))


def error(got, want):
    return np.linalg.norm((got - want).ravel()) / np.linalg.norm(want.ravel())


def assert_accurate(got, x, kind, length, axis, times_numpy=1.5):
    function, norm = getattr(np.fft, kind), "ortho"
    want = function(x.astype(np.result_type(x.dtype, np.longdouble)), length, axis, norm)
    theirs = function(x, length, axis, norm)
    assert (got.dtype, got.shape) == (theirs.dtype, theirs.shape)
    if got.size:
        limit = times_numpy * error(theirs, want) + np.finfo(got.dtype).eps
        assert error(got, want) <= limit, (length, error(got, want), error(theirs, want))


def compiled(kind, x, shape, axis, target):
    """The transform for `x`, with the symbols in `shape`. An empty input gives the length."""

    def f(x, length):
        return fourier.transform(x, kind, axis, length.shape[0], 0.5)

    sizes = [n if isinstance(n, str) else given for n, given in zip(shape, x.shape)]
    if kind == "irfft" and isinstance(shape[axis], str):
        sizes[axis] = "bins"
    model = compile_graph(trace(f, (sizes, x.dtype), ((shape[axis], 0), bool)), target)
    return lambda x, length: model(x, np.empty((length, 0), bool))


@pytest.mark.crossed
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [12, 200, 521, "n"])
def test_on_a_gpu(kind, length):
    lengths = [1, 2, 16, 37] if length == "n" else [length]
    model = compiled(kind, signal(kind, (lengths[0], 2), 0, np.float32), (length, 2), 0, GPU)
    for n in lengths:
        x = signal(kind, (n, 2), 0, np.float32)
        assert_accurate(model(x, n), x, kind, n, 0, times_numpy=4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_row_does_not_reach_the_others(axis):
    def f(x):
        return fourier.transform(fourier.transform(x, "rfft", axis, 50), "irfft", axis, 50, 1)

    x = sample(50, 50, dtype=np.float64)
    model, spoilt = compile_graph(trace(f, (x.shape, x.dtype))), x.copy()
    spoilt[3, 3], spoilt[20, 20] = np.nan, 1e300
    clean, got = (np.delete(model(each), [3, 20], 1 - axis) for each in (x, spoilt))
    np.testing.assert_array_equal(got, clean)
    np.testing.assert_allclose(clean, np.delete(x, [3, 20], 1 - axis), atol=1e-14)


def test_element_wise_ops_before_and_after():
    def f(x, window):
        tapered = fn.exp(x) * window
        spectrum = fourier.transform(tapered, "rfft", 1, 70) * window.narrow(0, 0, 36).astype(z)
        return fourier.transform(spectrum, "irfft", 1, 70, 1).transpose([1, 0]) + 1, tapered

    x, window, z = sample(5, 70, dtype=np.float64), np.hanning(70), np.dtype(complex)
    got, tapered = compile_graph(trace(f, (("m", 70), x.dtype), ((70,), x.dtype)))(x, window)
    np.testing.assert_allclose(tapered, np.exp(x) * window, atol=1e-14)
    np.testing.assert_allclose(got, np.fft.irfft(np.fft.rfft(tapered) * window[:36]).T + 1)
