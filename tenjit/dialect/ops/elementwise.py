"""Element-wise primitives. Operands have one shape, except that any of them may be a scalar."""

import math
from typing import Any, ClassVar

import numpy as np

from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.tj import Flag, Op
from tenjit.dialect.types import (
    BOOL,
    COMPLEXES,
    DTYPES,
    ELEMENT_TYPES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INEXACT,
    INT64,
    INTEGERS,
    NUMBERS,
    Array,
    DType,
    TensorType,
    complex_dtype,
    real_dtype,
    widen,
)
from tenjit.errors import InputError, UnsupportedError


class Elementwise(Op, abstract=True):
    """An op that applies `function` to each element, for operands of a type that it `accepts`.

    A subclass names a NumPy function beside its base class, or defines a static method.
    """

    accepts: ClassVar[tuple[DType, ...]] = (*NUMBERS, *COMPLEXES)
    function: ClassVar[Any]
    #: Whether computing it again costs less than storing and loading it.
    cheap: ClassVar[bool] = True

    def __init_subclass__(cls, function: Any = None, abstract: bool = False) -> None:
        super().__init_subclass__(abstract)
        if function is not None:
            cls.function = staticmethod(function)

    def infer(self, *types: TensorType) -> TensorType:
        self.check(len({t.dtype for t in types}) == 1, "one element type", *types)
        if types[0].dtype not in self.accepts:
            self.check_real(*types)
            self.check(False, "another element type", *types)
        return TensorType(self.common_shape(*types), self.result_dtype(types[0].dtype))

    def common_shape(self, *types: TensorType) -> Shape:
        shapes = {t.shape for t in types if t.rank}
        self.check(len(shapes) <= 1, "one shape", *types)
        return shapes.pop() if shapes else ()

    def result_dtype(self, dtype: DType) -> DType:
        return dtype

    def evaluate(self, *arrays: Array) -> Array:
        return self.function(*map(widen, arrays))


class Binary(Elementwise, abstract=True):
    operands = ("x", "y")


class Add(Binary, function=np.add):
    """`x + y`. Integers wrap."""


class Sub(Binary, function=np.subtract):
    """`x - y`. Integers wrap."""


class Mul(Binary, function=np.multiply):
    """`x * y`. Integers wrap."""


class Div(Binary):
    """`x / y`. Integers round toward zero, and give 0 where `y` is 0."""

    cheap = False

    @staticmethod
    def function(x: Array, y: Array) -> Array:
        return x / y if x.dtype in INEXACT else (x - np.fmod(x, y)) // y


class Rem(Binary, function=np.fmod):
    """The remainder of `div`, with the sign of `x`. Integers give 0 where `y` is 0."""

    accepts = NUMBERS
    cheap = False


class Max(Binary, function=np.maximum):
    """The larger operand, or NaN if either is."""

    accepts = DTYPES


class Min(Binary, function=np.minimum):
    """The smaller operand, or NaN if either is."""

    accepts = DTYPES


class Neg(Elementwise, function=np.negative):
    """`-x`."""


class Abs(Elementwise, function=np.abs):
    """`|x|`, which is real."""

    def result_dtype(self, dtype: DType) -> DType:
        return real_dtype(dtype)


class Complex(Elementwise):
    """The complex number with these parts."""

    operands = ("real", "imag")
    accepts = (FLOAT32, FLOAT64)

    def result_dtype(self, dtype: DType) -> DType:
        return complex_dtype(dtype)

    @staticmethod
    def function(real: Array, imag: Array) -> Array:
        z = np.empty(np.broadcast_shapes(real.shape, imag.shape), complex_dtype(real.dtype))
        z.real, z.imag = real, imag
        return z


class Part(Elementwise, abstract=True):
    accepts = COMPLEXES

    def result_dtype(self, dtype: DType) -> DType:
        return real_dtype(dtype)


class Real(Part, function=np.real):
    """The real part of a complex number."""


class Imag(Part, function=np.imag):
    """The imaginary part of a complex number."""


class Bitwise(Binary, abstract=True):
    accepts = (BOOL, *INTEGERS)


class And(Bitwise, function=np.bitwise_and):
    """`x & y`."""


class Or(Bitwise, function=np.bitwise_or):
    """`x | y`."""


class Xor(Bitwise, function=np.bitwise_xor):
    """`x ^ y`."""


class ShiftLeft(Binary, function=np.left_shift):
    """`x << y`. A count outside the type's width shifts everything out."""

    accepts = INTEGERS


class ShiftRight(Binary, function=np.right_shift):
    """`x >> y`, keeping the sign. A count outside the type's width shifts everything out."""

    accepts = INTEGERS


class Comparison(Binary, abstract=True):
    accepts = DTYPES

    def result_dtype(self, dtype: DType) -> DType:
        return BOOL


class Equal(Comparison, function=np.equal):
    """`x == y`."""

    accepts = ELEMENT_TYPES


class Less(Comparison, function=np.less):
    """`x < y`."""


class LessEqual(Comparison, function=np.less_equal):
    """`x <= y`."""


class Select(Elementwise, function=np.where):
    """`x` where `condition` holds, else `y`."""

    operands = ("condition", "x", "y")

    def infer(self, *types: TensorType) -> TensorType:
        condition, x, y = types
        self.check(condition.dtype == BOOL and x.dtype == y.dtype, "bool and one type", *types)
        return TensorType(self.common_shape(*types), x.dtype)


class Cast(Elementwise, function=np.asarray):
    """`x` in another type. Floats truncate to integers; out of range, the result is unspecified.

    With `flush`, which only a pass sets, a subnormal may become 0.
    """

    dtype: DType
    flush: Flag = False
    accepts = ELEMENT_TYPES

    def result_dtype(self, dtype: DType) -> DType:
        if dtype in COMPLEXES and self.dtype in NUMBERS:  # It would drop the imaginary part.
            raise UnsupportedError(f"this takes real numbers, and not {dtype}")
        return self.dtype


class Bitcast(Elementwise):
    """The bits of `x`, read as another type of the same width."""

    dtype: DType
    accepts = NUMBERS

    def result_dtype(self, dtype: DType) -> DType:
        self.check(self.dtype in NUMBERS and self.dtype.itemsize == dtype.itemsize, "equal widths")
        return self.dtype

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].view(self.dtype)


class Copy(Elementwise, function=np.array):
    """`x`, stored in a row-major buffer of its own."""

    accepts = ELEMENT_TYPES


class CheckIndex(Elementwise):
    """`x` as a position in `range(extent)`. Negatives wrap, and one out of range fails the call."""

    extent: Dim
    accepts = (INT64,)

    def evaluate(self, *arrays: Array) -> Array:
        x, extent = arrays[0], np.int64(self.extent)  # type: ignore[arg-type]
        if (bad := x[(x < -extent) | (x >= extent)]).size:
            raise InputError(f"index {bad[0]} is out of range for an axis of size {extent}")
        return np.where(x < 0, x + extent, x)


class Floor(Elementwise, function=np.floor):
    """The largest whole number not above `x`."""

    accepts = FLOATS


class Round(Elementwise, function=np.rint):
    """The nearest whole number, ties to even."""

    accepts = INEXACT


class Math(Elementwise, abstract=True):
    """A function of floats that takes many instructions."""

    accepts: ClassVar[tuple[DType, ...]] = FLOATS
    cheap = False


class Analytic(Math, abstract=True):
    """A function that takes complex numbers too, with the branch cuts of C's library."""

    accepts = INEXACT


class Sqrt(Analytic, function=np.sqrt):
    """The square root."""


class Cbrt(Math, function=np.cbrt):
    """The cube root."""


class Pow(Analytic, function=np.power):
    """`x ** y`, with the special cases of C's `pow`."""

    operands = ("x", "y")


class Exp(Analytic, function=np.exp):
    """`e ** x`."""


class Expm1(Analytic, function=np.expm1):
    """`e ** x - 1`, accurate near 0."""


class Log(Analytic, function=np.log):
    """The natural logarithm."""


class Log1p(Analytic, function=np.log1p):
    """`log(1 + x)`, accurate near 0."""


class Sigmoid(Math):
    """`1 / (1 + e ** -x)`."""

    @staticmethod
    def function(x: Array) -> Array:
        small = np.exp(-np.abs(x))
        return np.where(x < 0, small, 1) / (1 + small)


class Erf(Math, function=np.vectorize(math.erf, otypes=[np.float64])):
    """The error function."""


class Sin(Analytic, function=np.sin):
    """The sine."""


class Cos(Analytic, function=np.cos):
    """The cosine."""


class Tan(Analytic, function=np.tan):
    """The tangent."""


class Asin(Analytic, function=np.arcsin):
    """The inverse sine."""


class Acos(Analytic, function=np.arccos):
    """The inverse cosine."""


class Atan2(Math, function=np.arctan2):
    """The angle of the point `(x, y)`."""

    operands = ("y", "x")


class Sinh(Analytic, function=np.sinh):
    """The hyperbolic sine."""


class Cosh(Analytic, function=np.cosh):
    """The hyperbolic cosine."""


class Tanh(Analytic, function=np.tanh):
    """The hyperbolic tangent."""


class Asinh(Analytic, function=np.arcsinh):
    """The inverse hyperbolic sine."""


class Acosh(Analytic, function=np.arccosh):
    """The inverse hyperbolic cosine."""


class Atanh(Analytic, function=np.arctanh):
    """The inverse hyperbolic tangent."""
