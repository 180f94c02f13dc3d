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


# Parts of derivatives. They take tensors, whose class lies above this module. Kinks are as in JAX.


def _unchanged(g: Any, *_: Any) -> Any:
    return g


def _share(g: Any, larger: Any, smaller: Any) -> Any:
    """`g` where the two are in that order, and half of it where they tie."""
    return (larger > smaller).select(g, larger.equal(smaller).select(g * 0.5, 0))


def _is_complex(x: Any) -> bool:
    return x.dtype in COMPLEXES


def _conjugate_sign(x: Any, length: Any) -> Any:
    """At 0 it is 1 for a real `x`, and 0 for a complex one."""
    if not _is_complex(x):
        return (x < 0).select(-1, x.like(1))
    length = length.equal(0).select(1, length)
    return (x.apply(Real()) / length).apply(Complex(), -x.apply(Imag()) / length)


def _power_by_base(g: Any, z: Any, x: Any, y: Any) -> Any:
    """Where `y` is 0, `x ** (y - 1)` may be infinite. The slope is 0, but still varies with `y`."""
    flat = y * z / (abs(x) > 0).select(x, 1)
    return g * y.equal(0).select(flat, y * x.apply(Pow(), y - 1))


def _over_squares(x: Any, y: Any) -> Any:
    """`x / (x * x + y * y)` by Smith's method, as the squares may overflow or vanish."""
    is_larger = abs(x) >= abs(y)
    large, small = is_larger.select(x, y), is_larger.select(y, x)
    ratio = small / large
    return is_larger.select(1, ratio) / (large + small * ratio)


def _over_root(g: Any, x: Any, square: Any) -> Any:
    """`g / sqrt(square(x, 1))` for a quadratic form, which is scaled where it would overflow."""
    limit = 2.0**511 if real_dtype(x.dtype) == FLOAT64 else 2.0**63
    one = (abs(x) > limit).select(0.25 / limit, x.like(1))
    return g * one / square(x * one, one).apply(Sqrt())


def _asin_by_x(g: Any, y: Any, x: Any) -> Any:
    return _over_root(g, x, lambda x, one: (one - x) * (one + x))


class Binary(Elementwise, abstract=True):
    operands = ("x", "y")


class Add(Binary, function=np.add):
    """`x + y`. Integers wrap."""

    derivatives = (_unchanged, _unchanged)


class Sub(Binary, function=np.subtract):
    """`x - y`. Integers wrap."""

    derivatives = (_unchanged, lambda g, *_: -g)


class Mul(Binary, function=np.multiply):
    """`x * y`. Integers wrap."""

    derivatives = (lambda g, z, x, y: g * y, lambda g, z, x, y: g * x)


class Div(Binary):
    """`x / y`. Integers round toward zero, and give 0 where `y` is 0."""

    cheap = False
    derivatives = (lambda g, z, x, y: g / y, lambda g, z, x, y: -(g / y) * z)

    @staticmethod
    def function(x: Array, y: Array) -> Array:
        return x / y if x.dtype in INEXACT else (x - np.fmod(x, y)) // y


class Rem(Binary, function=np.fmod):
    """The remainder of `div`, with the sign of `x`. Integers give 0 where `y` is 0."""

    accepts = NUMBERS
    cheap = False
    derivatives = (_unchanged, lambda g, z, x, y: g * ((z - x) / y).apply(Round()))


class Max(Binary, function=np.maximum):
    """The larger operand, or NaN if either is."""

    accepts = DTYPES
    derivatives = (lambda g, z, x, y: _share(g, x, y), lambda g, z, x, y: _share(g, y, x))


class Min(Binary, function=np.minimum):
    """The smaller operand, or NaN if either is."""

    accepts = DTYPES
    derivatives = (lambda g, z, x, y: _share(g, y, x), lambda g, z, x, y: _share(g, x, y))


class Neg(Elementwise, function=np.negative):
    """`-x`."""

    derivatives = (lambda g, y, x: -g,)


class Abs(Elementwise, function=np.abs):
    """`|x|`, which is real."""

    derivatives = (lambda g, y, x: g.astype(x.dtype) * _conjugate_sign(x, y),)

    def result_dtype(self, dtype: DType) -> DType:
        return real_dtype(dtype)


class Complex(Elementwise):
    """The complex number with these parts."""

    operands = ("real", "imag")
    accepts = (FLOAT32, FLOAT64)
    derivatives = (lambda g, *_: g.apply(Real()), lambda g, *_: -g.apply(Imag()))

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

    derivatives = (lambda g, y, x: g.apply(Complex(), 0),)


class Imag(Part, function=np.imag):
    """The imaginary part of a complex number."""

    derivatives = (lambda g, y, x: g.like(0).apply(Complex(), -g),)


class Bitwise(Binary, abstract=True):
    accepts = (BOOL, *INTEGERS)
    derivatives = ()


class And(Bitwise, function=np.bitwise_and):
    """`x & y`."""


class Or(Bitwise, function=np.bitwise_or):
    """`x | y`."""


class Xor(Bitwise, function=np.bitwise_xor):
    """`x ^ y`."""


class ShiftLeft(Binary, function=np.left_shift):
    """`x << y`. A count outside the type's width shifts everything out."""

    accepts = INTEGERS
    derivatives = ()


class ShiftRight(Binary, function=np.right_shift):
    """`x >> y`, keeping the sign. A count outside the type's width shifts everything out."""

    accepts = INTEGERS
    derivatives = ()


class Comparison(Binary, abstract=True):
    accepts = DTYPES
    derivatives = ()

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
    derivatives = (None, lambda g, z, c, *_: c.select(g, 0), lambda g, z, c, *_: c.select(0, g))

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
    derivatives = (
        lambda g, y, x: (g.apply(Real()) if _is_complex(g) > _is_complex(x) else g).astype(x.dtype),
    )

    def result_dtype(self, dtype: DType) -> DType:
        if dtype in COMPLEXES and self.dtype in NUMBERS:  # It would drop the imaginary part.
            raise UnsupportedError(f"this takes real numbers, and not {dtype}")
        return self.dtype


class Bitcast(Elementwise):
    """The bits of `x`, read as another type of the same width."""

    dtype: DType
    accepts = NUMBERS
    derivatives = ()

    def result_dtype(self, dtype: DType) -> DType:
        self.check(self.dtype in NUMBERS and self.dtype.itemsize == dtype.itemsize, "equal widths")
        return self.dtype

    def evaluate(self, *arrays: Array) -> Array:
        return arrays[0].view(self.dtype)


class Copy(Elementwise, function=np.array):
    """`x`, stored in a row-major buffer of its own."""

    accepts = ELEMENT_TYPES
    derivatives = (_unchanged,)


class CheckIndex(Elementwise):
    """`x` as a position in `range(extent)`. Negatives wrap, and one out of range fails the call."""

    extent: Dim
    accepts = (INT64,)
    derivatives = ()

    def evaluate(self, *arrays: Array) -> Array:
        x, extent = arrays[0], np.int64(self.extent)  # type: ignore[arg-type]
        if (bad := x[(x < -extent) | (x >= extent)]).size:
            raise InputError(f"index {bad[0]} is out of range for an axis of size {extent}")
        return np.where(x < 0, x + extent, x)


class Floor(Elementwise, function=np.floor):
    """The largest whole number not above `x`."""

    accepts = FLOATS
    derivatives = ()


class Round(Elementwise, function=np.rint):
    """The nearest whole number, ties to even."""

    accepts = INEXACT
    derivatives = ()


class Math(Elementwise, abstract=True):
    """A function of floats that takes many instructions."""

    accepts: ClassVar[tuple[DType, ...]] = FLOATS
    cheap = False


class Analytic(Math, abstract=True):
    """A function that takes complex numbers too, with the branch cuts of C's library."""

    accepts = INEXACT


class Sqrt(Analytic, function=np.sqrt):
    """The square root."""

    derivatives = (lambda g, y, x: g * (0.5 / y),)


class Cbrt(Math, function=np.cbrt):
    """The cube root."""

    derivatives = (lambda g, y, x: g / (3 * y * y),)


class Pow(Analytic, function=np.float_power):  # `np.power` may take a square root instead.
    """`x ** y`, with the special cases of C's `pow`."""

    operands = ("x", "y")
    derivatives = (
        _power_by_base,
        lambda g, z, x, y: g * z * x.equal(0).select(1, x).apply(Log()),
    )


class Exp(Analytic, function=np.exp):
    """`e ** x`."""

    derivatives = (lambda g, y, x: g * y,)


class Expm1(Analytic, function=np.expm1):
    """`e ** x - 1`, accurate near 0."""

    derivatives = (lambda g, y, x: g * (y + 1),)


class Log(Analytic, function=np.log):
    """The natural logarithm."""

    derivatives = (lambda g, y, x: g / x,)


class Log1p(Analytic, function=np.log1p):
    """`log(1 + x)`, accurate near 0."""

    derivatives = (lambda g, y, x: g / (x + 1),)


class Sigmoid(Math):
    """`1 / (1 + e ** -x)`."""

    derivatives = (lambda g, y, x: g * y * (1 - y),)

    @staticmethod
    def function(x: Array) -> Array:
        small = np.exp(-np.abs(x))
        return np.where(x < 0, small, 1) / (1 + small)


class Erf(Math, function=np.vectorize(math.erf, otypes=[np.float64])):
    """The error function."""

    derivatives = (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * (-x * x).apply(Exp()),)


class Sin(Analytic, function=np.sin):
    """The sine."""

    derivatives = (lambda g, y, x: g * x.apply(Cos()),)


class Cos(Analytic, function=np.cos):
    """The cosine."""

    derivatives = (lambda g, y, x: -g * x.apply(Sin()),)


class Tan(Analytic, function=np.tan):
    """The tangent."""

    derivatives = (lambda g, y, x: g * (1 + y * y),)


class Asin(Analytic, function=np.arcsin):
    """The inverse sine."""

    derivatives = (_asin_by_x,)


class Acos(Analytic, function=np.arccos):
    """The inverse cosine."""

    derivatives = (lambda g, y, x: _asin_by_x(-g, y, x),)


class Atan2(Math, function=np.arctan2):
    """The angle of the point `(x, y)`."""

    operands = ("y", "x")
    derivatives = (
        lambda g, z, y, x: g * _over_squares(x, y),
        lambda g, z, y, x: -g * _over_squares(y, x),
    )


class Sinh(Analytic, function=np.sinh):
    """The hyperbolic sine."""

    derivatives = (lambda g, y, x: g * x.apply(Cosh()),)


class Cosh(Analytic, function=np.cosh):
    """The hyperbolic cosine."""

    derivatives = (lambda g, y, x: g * x.apply(Sinh()),)


class Tanh(Analytic, function=np.tanh):
    """The hyperbolic tangent."""

    derivatives = (lambda g, y, x: g * (1 - y) * (1 + y),)


class Asinh(Analytic, function=np.arcsinh):
    """The inverse hyperbolic sine."""

    derivatives = (lambda g, y, x: _over_root(g, x, lambda x, one: x * x + one * one),)


class Acosh(Analytic, function=np.arccosh):
    """The inverse hyperbolic cosine."""

    derivatives = (lambda g, y, x: g / ((x - 1).apply(Sqrt()) * (x + 1).apply(Sqrt())),)


class Atanh(Analytic, function=np.arctanh):
    """The inverse hyperbolic tangent."""

    derivatives = (lambda g, y, x: g / ((1 - x) * (1 + x)),)
