"""Fourier transforms of each kind of length, against NumPy's in extended precision."""

import itertools

import numpy as np
import pytest

from tenjit.dialect import fourier
from tenjit.dialect import functions as fn
from tests.support.harness import CPUS, GPU, compile_graph, cpu, trace
from tests.support.numpy_oracle import sample

KINDS = ["fft", "ifft", "rfft", "irfft"]
#: Powers of two, each radix, small and large primes, and twice those for the real transforms.
LENGTHS = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 30, 49, 64, 97, 101, 128, 194, 202, 255, 256, 1000, 1009]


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


def few_of(*axes, default):
    """Every combination, of which only those in `default` are not slow."""
    combinations = itertools.product(*axes)
    return [x if x in default else pytest.param(*x, marks=pytest.mark.slow) for x in combinations]


@pytest.mark.parametrize(
    ("kind", "dtype", "axis", "target"),
    few_of(KINDS, ["f4", "f8"], [0, 1], CPUS, default=[("irfft", "f8", 1, "x86-64-v4")]),
)
def test_any_length(kind, dtype, axis, target):
    dtype = np.dtype(dtype)
    model = compiled(kind, signal(kind, (2, 2), axis, dtype), ("m", "n"), axis, cpu(target))
    long = [
        (1, 4096),
        (1, 127**2),
        (1, 3**9),
        (2, 2**15 + 2**13),
        (1, 32771),
        (2, 2 * 32771),
        (17, 2**15),
    ] * axis
    for rows, length in [*((19, n) for n in LENGTHS), *((2, n) for n in LENGTHS), (0, 8), *long]:
        x = signal(kind, (rows, length) if axis else (length, rows), axis, dtype)
        assert_accurate(model(x, length), x, kind, length, axis)


@pytest.mark.crossed
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1,), 0), ((3, 2), 1), ((37, 15), 1), ((2, 3, 224), 2), ((2, 131), 1), ((2, 66, 21), 1),
     ((90, 2), 0), ((206, 9), 0), ((65536,), 0)],
    ids=str,
)  # fmt: skip
def test_fixed_lengths(kind, shape, axis):
    x = signal(kind, shape, axis, np.float64)
    got = compiled(kind, x, shape, axis, None)(x, shape[axis])
    assert_accurate(got, x, kind, shape[axis], axis)


@pytest.mark.parametrize(
    ("kind", "length"),
    few_of(KINDS, [12, 200, 521, "n"], default=[("ifft", 12), ("rfft", 200), ("irfft", 521)]),
)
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
