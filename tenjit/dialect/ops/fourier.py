"""The discrete Fourier transform."""

from typing import Literal

import numpy as np

from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.ops.elementwise import Complex
from tenjit.dialect.tj import Flag, Op
from tenjit.dialect.types import FLOAT32, FLOAT64, Array, TensorType, as_pairs

FftKind = Literal["fft", "ifft", "rfft", "irfft"]
#: The largest prime factor of a length that the CPU's kernel takes.
LARGEST_RADIX = 127


class Fft(Op):
    """The Fourier transform of `real + 1j * imag` along `axis`, divided by `length ** power`.

    The kinds are named as in NumPy. A complex result has a last axis for its two parts. The real
    signal of an "rfft" has a scalar for `imag`, which is ignored. `direct`, which only a pass
    sets, says that the device takes the length without Bluestein's method.
    """

    kind: FftKind
    axis: int
    #: That of the signal, of which "rfft" gives and "irfft" takes `length // 2 + 1` frequencies.
    length: Dim
    power: float
    direct: Flag = False
    operands = ("real", "imag")

    @property
    def inputs(self) -> Dim:
        return self.length // 2 + 1 if self.kind == "irfft" else self.length

    @property
    def outputs(self) -> Dim:
        return self.length // 2 + 1 if self.kind == "rfft" else self.length

    def infer(self, real: TensorType, imag: TensorType) -> TensorType:
        axis, shape = self.axis, real.shape
        self.check(real.dtype in (FLOAT32, FLOAT64), "float32 or float64", real)
        wanted = TensorType(() if self.kind == "rfft" else shape, real.dtype)
        self.check(imag == wanted, f"{wanted} as the imaginary part", imag)
        self.check(self.power in (0, 0.5, 1), "a power of 0, 0.5 or 1")
        fits = 0 <= axis < real.rank and shape[axis] == self.inputs
        self.check(fits, f"{self.inputs} elements along axis {axis}", real)
        self.check(not dims.is_nonnegative(-self.length), "a positive length")
        parts = () if self.kind == "irfft" else (2,)
        return TensorType((*shape[:axis], self.outputs, *shape[axis + 1 :], *parts), real.dtype)

    def evaluate(self, real: Array, imag: Array) -> Array:
        x, length = real.astype(FLOAT64), dims.estimate(self.length)
        x = x if self.kind == "rfft" else Complex.function(x, imag)
        unscaled = "forward" if self.kind.startswith("i") else "backward"
        y = getattr(np.fft, self.kind)(x, length, self.axis, unscaled)
        return (y if self.kind == "irfft" else as_pairs(y)) / length**self.power
