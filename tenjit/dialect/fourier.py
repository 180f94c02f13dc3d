"""Builds Fourier transforms along one axis or several, as `np.fft` defines them."""

from collections.abc import Sequence

from tenjit.dialect import dims, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Tensor
from tenjit.dialect.types import real_dtype, widened


def transform(
    x: Tensor, kind: ops.FftKind, axis: int, length: Dim, power: float = 0, direct: bool = False
) -> Tensor:
    """The transform of `x`, once cut or padded with zeros to fit `length`, over `length ** power`.

    `x` holds floats or complex numbers. Halves give single precision.
    """
    graph, axis = x.graph, shapes.axis(axis, x.rank)
    graph.require_at_most(1, length, f"a Fourier transform needs at least 1 point, got {length}")
    op, dtype = ops.Fft(kind, axis, length, power, direct), widened(real_dtype(x.dtype))
    x = _resized(x, axis, op.inputs)
    imag = graph.constant(0, dtype) if kind == "rfft" else fn.imag(x).astype(dtype)
    y = graph.emit(op, (x if kind == "rfft" else fn.real(x)).astype(dtype), imag)
    return y if kind == "irfft" else fn.from_pairs(y)


def transform_axes(
    x: Tensor, kind: ops.FftKind, axes: Sequence[int], lengths: Sequence[Dim], power: float = 0
) -> Tensor:
    """The transform along each of `axes`. That of a real signal halves only the last of them."""
    steps = list(zip(axes, lengths, strict=True))
    others: ops.FftKind = "ifft" if kind.startswith("i") else "fft"
    for number in range(len(steps)) if kind == "irfft" else reversed(range(len(steps))):
        x = transform(x, kind if number == len(steps) - 1 else others, *steps[number], power)
    return x


def _resized(x: Tensor, axis: int, size: Dim) -> Tensor:
    missing = [dims.maximum(size - n, 0) if a == axis else 0 for a, n in enumerate(x.shape)]
    return fn.pad(x, [0] * x.rank, missing).narrow(axis, 0, size)
