"""Element-wise primitives. Operands have one shape, except that any of them may be a scalar."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.tj import Op
from tenjit.dialect.types import (
    BOOL,
    DTYPES,
    FLOATS,
    INT64,
    INTEGERS,
    NUMBERS,
    Array,
    DType,
    TensorType,
    widened,
)
from tenjit.errors import InputError


class Elementwise(Op, abstract=True):
    """An op that applies `function` to each element, for operands of a type that it `accepts`."""

    accepts: ClassVar[tuple[DType, ...]] = NUMBERS
    function: ClassVar[Callable[..., Any]]
    #: Whether computing it again costs less than storing and loading it.
    cheap: ClassVar[bool] = True

    def infer(self, *types: TensorType) -> TensorType:
        self.check(len({t.dtype for t in types}) == 1, "one element type", *types)
        self.check(types[0].dtype in self.accepts, "another element type", *types)
        return TensorType(self.common_shape(*types), self.result_dtype(types[0].dtype))

    def common_shape(self, *types: TensorType) -> Shape:
        shapes = {t.shape for t in types if t.rank}
        self.check(len(shapes) <= 1, "one shape", *types)
        return shapes.pop() if shapes else ()

    def result_dtype(self, dtype: DType) -> DType:
        return dtype

    def evaluate(self, *arrays: Array) -> Array:
        return type(self).function(*(x.astype(widened(x.dtype), copy=False) for x in arrays))


class Binary(Elementwise, abstract=True):
    operands = ("x", "y")


class Add(Binary):
    """`x + y`. Integers wrap."""

    function = np.add


class Sub(Binary):
    """`x - y`. Integers wrap."""

    function = np.subtract


class Mul(Binary):
    """`x * y`. Integers wrap."""

    function = np.multiply


class Div(Binary):
    """`x / y`. Integers round toward zero, and give 0 where `y` is 0."""

    cheap = False

    @staticmethod
    def function(x: Array, y: Array) -> Array:
        return x / y if x.dtype in FLOATS else (x - np.fmod(x, y)) // y


class Rem(Binary):
    """The remainder of `div`, with the sign of `x`. Integers give 0 where `y` is 0."""

    cheap = False
    function = np.fmod


class Max(Binary):
    """The larger operand, or NaN if either is."""

    accepts = DTYPES
    function = np.maximum


class Min(Binary):
    """The smaller operand, or NaN if either is."""

    accepts = DTYPES
    function = np.minimum


class Neg(Elementwise):
    """`-x`."""

    function = np.negative


class Abs(Elementwise):
    """`|x|`."""

    function = np.abs


class Bitwise(Binary, abstract=True):
    accepts = (BOOL, *INTEGERS)


class And(Bitwise):
    """`x & y`."""

    function = np.bitwise_and


class Or(Bitwise):
    """`x | y`."""

    function = np.bitwise_or


class Xor(Bitwise):
    """`x ^ y`."""

    function = np.bitwise_xor


class ShiftLeft(Binary):
    """`x << y`. A count outside the type's width shifts everything out."""

    accepts = INTEGERS
    function = np.left_shift


class ShiftRight(Binary):
    """`x >> y`, keeping the sign. A count outside the type's width shifts everything out."""

    accepts = INTEGERS
    function = np.right_shift


class Comparison(Binary, abstract=True):
    accepts = DTYPES

    def result_dtype(self, dtype: DType) -> DType:
        return BOOL


class Equal(Comparison):
    """`x == y`."""

    function = np.equal


class Less(Comparison):
    """`x < y`."""

    function = np.less


class LessEqual(Comparison):
    """`x <= y`."""

    function = np.less_equal


class Select(Elementwise):
    """`x` where `condition` holds, else `y`."""

    operands = ("condition", "x", "y")
    function = staticmethod(np.where)

    def infer(self, *types: TensorType) -> TensorType:
        condition, x, y = types
        self.check(condition.dtype == BOOL and x.dtype == y.dtype, "bool and one type", *types)
        return TensorType(self.common_shape(*types), x.dtype)


class Cast(Elementwise):
    """`x` in another type. Floats truncate to integers; out of range, the result is unspecified."""

    dtype: DType
    accepts = DTYPES
    function = staticmethod(np.asarray)

    def result_dtype(self, dtype: DType) -> DType:
        return self.dtype


class Bitcast(Elementwise):
    """The bits of `x`, read as another type of the same width."""

    dtype: DType

    def result_dtype(self, dtype: DType) -> DType:
        self.check(self.dtype in NUMBERS and self.dtype.itemsize == dtype.itemsize, "equal widths")
        return self.dtype

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].view(self.dtype)


class Copy(Elementwise):
    """`x`, stored in a row-major buffer of its own."""

    accepts = DTYPES
    function = staticmethod(np.array)


class CheckIndex(Elementwise):
    """`x` as a position in `range(extent)`. Negatives wrap, and one out of range fails the call."""

    extent: Dim
    accepts = (INT64,)

    def evaluate(self, *arrays: Array) -> Array:
        x, extent = arrays[0], np.int64(self.extent)  # type: ignore[arg-type]
        if (bad := x[(x < -extent) | (x >= extent)]).size:
            raise InputError(f"index {bad[0]} is out of range for an axis of size {extent}")
        return np.where(x < 0, x + extent, x)


class Floor(Elementwise):
    """The largest whole number not above `x`."""

    accepts = FLOATS
    function = np.floor


class Round(Elementwise):
    """The nearest whole number, ties to even."""

    accepts = FLOATS
    function = np.rint


class Math(Elementwise, abstract=True):
    """A function of floats that takes many instructions."""

    accepts = FLOATS
    cheap = False


class Sqrt(Math):
    """The square root."""

    function = np.sqrt


class Cbrt(Math):
    """The cube root."""

    function = np.cbrt


class Pow(Math):
    """`x ** y`, with the special cases of C's `pow`."""

    operands = ("x", "y")
    function = np.power


class Exp(Math):
    """`e ** x`."""

    function = np.exp


class Expm1(Math):
    """`e ** x - 1`, accurate near 0."""

    function = np.expm1


class Log(Math):
    """The natural logarithm."""

    function = np.log


class Log1p(Math):
    """`log(1 + x)`, accurate near 0."""

    function = np.log1p


class Sigmoid(Math):
    """`1 / (1 + e ** -x)`."""

    @staticmethod
    def function(x: Array) -> Array:
        small = np.exp(-np.abs(x))
        return np.where(x < 0, small, 1) / (1 + small)


class Erf(Math):
    """The error function."""

    function = staticmethod(np.vectorize(math.erf, otypes=[np.float64]))


class Sin(Math):
    """The sine."""

    function = np.sin


class Cos(Math):
    """The cosine."""

    function = np.cos


class Tan(Math):
    """The tangent."""

    function = np.tan


class Asin(Math):
    """The inverse sine."""

    function = np.arcsin


class Acos(Math):
    """The inverse cosine."""

    function = np.arccos


class Atan2(Math):
    """The angle of the point `(x, y)`."""

    operands = ("y", "x")
    function = np.arctan2


class Sinh(Math):
    """The hyperbolic sine."""

    function = np.sinh


class Cosh(Math):
    """The hyperbolic cosine."""

    function = np.cosh


class Tanh(Math):
    """The hyperbolic tangent."""

    function = np.tanh


class Asinh(Math):
    """The inverse hyperbolic sine."""

    function = np.arcsinh


class Acosh(Math):
    """The inverse hyperbolic cosine."""

    function = np.arccosh


class Atanh(Math):
    """The inverse hyperbolic tangent."""

    function = np.arctanh
