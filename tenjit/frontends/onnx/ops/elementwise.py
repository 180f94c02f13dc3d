"""Element-wise ops: arithmetic, logic, comparisons, casts and activation functions."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Literal

import ml_dtypes
import numpy as np

from tenjit.dialect import Tensor, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT64, FLOATS, INT64, widened
from tenjit.frontends.decompositions import arithmetic, nn
from tenjit.frontends.decompositions.arithmetic import primitive
from tenjit.frontends.decompositions.nn import affine
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.registry import onnx_op


def _variadic(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: reduce(combine, operands)


#: Primitives whose class has the same name as the ONNX op.
_SAME_NAME = (
    *(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Neg, ops.Abs, ops.Floor, ops.Round, ops.Sqrt),
    *(ops.Exp, ops.Expm1, ops.Log, ops.Log1p, ops.Sigmoid, ops.Sin, ops.Cos, ops.Tan, ops.Asin),
    *(ops.Acos, ops.Sinh, ops.Cosh, ops.Tanh, ops.Asinh, ops.Acosh, ops.Atanh),
    *(ops.And, ops.Or, ops.Xor, ops.Equal, ops.Less),
)

_WITHOUT_ATTRIBUTES: dict[str, Callable[..., Tensor]] = {
    **{op.__name__: primitive(op()) for op in _SAME_NAME},
    "Atan": arithmetic.atan,
    "BitwiseAnd": primitive(ops.And()),
    "BitwiseNot": lambda x: ~x,
    "BitwiseOr": primitive(ops.Or()),
    "BitwiseXor": primitive(ops.Xor()),
    "Ceil": fn.ceil,
    "Erf": lambda x: fn.erf(x if x.dtype in FLOATS else x.astype(FLOAT64)).astype(x.dtype),
    "Greater": lambda x, y: x > y,
    "GreaterOrEqual": lambda x, y: x >= y,
    "Identity": lambda x: x,
    "IsNaN": fn.isnan,
    "LessOrEqual": lambda x, y: x <= y,
    "Max": _variadic(fn.maximum),
    "Min": _variadic(fn.minimum),
    "Not": lambda x: ~x,
    "Reciprocal": lambda x: 1 / x,
    "Sign": fn.sign,
    "Sum": _variadic(operator.add),
    "Where": fn.where,
}

for _op_type, _function in _WITHOUT_ATTRIBUTES.items():
    onnx_op(_op_type)(_function)


@onnx_op("Mean")
def mean(*terms: Tensor) -> Tensor:
    total = reduce(operator.add, (term.astype(widened(term.dtype)) for term in terms))
    return (total / len(terms)).astype(terms[0].dtype)


@onnx_op("Mod")
def mod(x: Tensor, y: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    return fn.rem(x, y) if fmod else arithmetic.remainder(x, y)


@onnx_op("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == y.dtype:
        return fn.power(x, y)
    if x.dtype in FLOATS:
        # Float32 would round a large integer, and lose the parity that gives the sign.
        is_long = y.dtype.kind in "iu" and (y.scalar is None or abs(y.scalar) > 1 << 24)
        common = FLOAT64 if y.dtype == FLOAT64 or is_long else widened(x.dtype)
    else:
        common = FLOAT64 if y.dtype in FLOATS else INT64
    return fn.power(x.astype(common), y.astype(common)).astype(x.dtype)


@onnx_op("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return elementwise(ops.ShiftLeft() if direction == "LEFT" else ops.ShiftRight(), x, y)


@onnx_op("IsInf")
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    negative = x.equal(-np.inf) & detect_negative
    return negative | x.equal(np.inf) & detect_positive


@onnx_op("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    if x.dtype in FLOATS:  # The standard's default bounds are finite.
        largest = float(ml_dtypes.finfo(x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    return arithmetic.clip(x, min, max)


# `saturate` and `round_mode` concern only 8-bit floats, which `element_type` refuses.


@onnx_op("Cast")
def cast(x: Tensor, *, to: int, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return x.astype(element_type(to))


@onnx_op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return x.astype(like.dtype)


@onnx_op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return arithmetic.bitcast(x, element_type(to))


onnx_op("Relu")(nn.relu)
onnx_op("LeakyRelu")(nn.leaky_relu)
onnx_op("Elu")(nn.elu)
onnx_op("Celu")(nn.celu)
onnx_op("HardSwish")(nn.hard_swish)
onnx_op("Softplus")(nn.softplus)


@onnx_op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return nn.leaky_relu(x, slope.broadcast_to(x.shape))


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return fn.where(x > alpha, x, 0)


@onnx_op("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    """ONNX's function body would truncate the attributes for integers."""
    wide = x.astype(widened(x.dtype) if x.dtype in FLOATS else FLOAT64)
    above = fn.where(wide > lambd, wide - bias, 0)
    return fn.where(wide < -lambd, wide + bias, above).astype(x.dtype)


@onnx_op("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319217681, gamma: float = 1.05070102214813) -> Tensor:
    return nn.elu(x, alpha) * gamma


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return nn.hard_sigmoid(x, alpha, beta)


@onnx_op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return nn.gelu(x, approximate == "tanh")


@onnx_op("Gelu", "BiasGelu", domain="com.microsoft")
def bias_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(affine(x, None, bias))


@onnx_op("FastGelu", domain="com.microsoft")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nn.gelu(affine(x, None, bias), approximate=True)


@onnx_op("QuickGelu", domain="com.microsoft")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * fn.sigmoid(x * alpha)
