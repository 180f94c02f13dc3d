"""The arguments of `np.fft` and `scipy.fft`. tests/codegen/test_fft.py has the kernels."""

import numpy as np
import pytest
import scipy.fft

import tenjit
from tests.support.numpy_oracle import Interpreted, check, sample


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("fft", [np.fft, scipy.fft], ids=["numpy", "scipy"])
def test_every_transform_with_its_options(fft, symbolic):
    def f(x, z):
        one = fft.fft(z), fft.fft(x, 9, 0), fft.ifft(z, 3, norm="ortho"), fft.ifft(x, axis=1)
        real = fft.rfft(x), fft.rfft(x, 8, 0, "forward"), fft.irfft(z), fft.irfft(z, 5, 1)
        hermitian = fft.hfft(z), fft.hfft(z, 7, norm="ortho"), fft.ihfft(x), fft.ihfft(x, 4, 0)
        two = fft.fft2(z), fft.ifft2(x, (3, -1), (0, 2)), fft.rfft2(x), fft.irfft2(z, (4, 7))
        many = fft.fftn(z), fft.ifftn(z, axes=(2, 0)), fft.rfftn(x, (2, 6), (2, 1)), fft.irfftn(z)
        shifts = fft.fftshift(z), fft.ifftshift(x, -1), fft.ifftshift(x, (0, 1))
        bins = [g(n, x[0, 0, 0]) for g in (fft.fftfreq, fft.rfftfreq) for n in x.shape[1:]]
        return one, real, hermitian, two, many, shifts, bins

    check(Interpreted(f, symbolic), sample(3, 4, 5, dtype=float), sample(3, 4, 5, dtype=complex))


@pytest.mark.parametrize("dtype", [bool, np.int16, np.float16, np.float32, np.complex64])
@pytest.mark.parametrize("fft", [np.fft, scipy.fft], ids=["numpy", "scipy"])
def test_result_types(fft, dtype):
    def f(x):
        return fft.fft(x), fft.rfft(x.real), fft.irfft(x, 4), fft.irfft2(x, (2, 4)), fft.hfft(x)

    check(Interpreted(f), sample(2, 4, dtype=dtype))


def test_a_prime_length_does_not_overflow_before_its_result():
    x = np.float32([1e36, *[0] * 1008])
    np.testing.assert_allclose(tenjit.jit(lambda x: np.fft.fft(x))(x), 1e36, 1e-5)


def test_strided_signals_on_several_threads_and_in_an_export(tmp_path):
    def f(z):
        return np.fft.ifft(z[:, ::-2]), np.fft.fft(z.real[0, ::-1]), np.fft.rfft(z.imag.T[:40])

    z = sample(3, 2**15, dtype=complex)
    tenjit.compile(f, z).export(tmp_path / "f.so")
    for got, want in zip(tenjit.load(tmp_path / "f.so", threads=3)(z), f(z), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-11, strict=True)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.fft.fft(x, 0), ValueError, "at least 1 point"),
        (lambda x: np.fft.irfft(x[:1]), ValueError, "at least 1 point"),
        (lambda x: np.fft.fft(x, norm="unit"), ValueError, "norm must be"),
        (lambda x: np.fft.fft(x, axis=1), IndexError, "axis 1"),
        (lambda x: np.fft.rfft(x * 1j), TypeError, "takes real numbers"),
        (lambda x: np.fft.fftn(x, (2, 2), (0,)), ValueError, "different lengths"),
    ],
)
def test_bad_arguments(function, error, message):
    with pytest.raises(error, match=message):
        tenjit.jit(function)(sample(4))
