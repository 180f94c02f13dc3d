"""Element-wise arithmetic, comparisons and logic."""

import operator
from functools import partial
from typing import Any

from tenjit.dialect import Tensor, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, COMPLEXES, FLOAT16, FLOATS, HALVES, INEXACT
from tenjit.frontends.decompositions import arithmetic, ensure
from tenjit.frontends.decompositions.arithmetic import COMPARISONS, Body, primitive
from tenjit.frontends.decompositions.special import log_gamma
from tenjit.frontends.torch.registry import Node, Scalar, aten, python


def _sign(x: Tensor) -> Tensor:
    if x.dtype in COMPLEXES:
        return fn.sign(x)
    return x if x.dtype == BOOL else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


_UNARY: dict[str, Body] = {
    "abs": arithmetic.absolute,
    "neg": operator.neg,
    "sign sgn": _sign,
    "floor": arithmetic.floor,
    "ceil": arithmetic.ceil,
    "round": arithmetic.rint,
    "trunc": arithmetic.truncate,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / fn.sqrt(x),
    "exp2": arithmetic.exp2,
    "log2": arithmetic.logarithm(2),
    "log10": arithmetic.logarithm(10),
    "atan": arithmetic.atan,
    "lgamma": log_gamma,
    "sigmoid": lambda x: 1 / (1 + fn.exp(-x)) if x.dtype in COMPLEXES else fn.sigmoid(x),
    "bitwise_not": operator.invert,
}
for _names, _function in _UNARY.items():
    aten(_names, promotes=1)(_function)
for _op in (
    *(ops.Sqrt(), ops.Exp(), ops.Expm1(), ops.Log(), ops.Log1p(), ops.Erf()),
    *(ops.Sin(), ops.Cos(), ops.Tan(), ops.Asin(), ops.Acos()),
    *(ops.Sinh(), ops.Cosh(), ops.Tanh(), ops.Asinh(), ops.Acosh(), ops.Atanh()),
):
    aten(_op.name, promotes=1)(primitive(_op))


def _divisor(x: Tensor, y: Tensor) -> Tensor:
    """`y`, with a run-time check that an integer divisor is not 0."""
    if y.dtype not in INEXACT and x.size != 0:
        ensure(~y.equal(0), "ZeroDivisionError")
    return y


_shift_left, _shift_right = primitive(ops.ShiftLeft()), primitive(ops.ShiftRight())
_BINARY: dict[str, Body] = {
    "maximum max.other clamp_min clamp_min.Tensor": fn.maximum,
    "minimum min.other clamp_max clamp_max.Tensor": fn.minimum,
    "atan2": primitive(ops.Atan2()),
    "div.Tensor div.Scalar true_divide.Tensor": operator.truediv,
    "hypot": fn.hypot,
    "copysign.Tensor copysign.Scalar": fn.copysign,
    "fmax": lambda x, y: fn.where(fn.isnan(y) | (x > y), x, y),
    "fmin": lambda x, y: fn.where(fn.isnan(y) | (x < y), x, y),
    "floor_divide floor_divide.Scalar": lambda x, y: arithmetic.floor_divide(x, _divisor(x, y)),
    "fmod.Tensor fmod.Scalar": lambda x, y: fn.rem(x, _divisor(x, y)),
    "remainder.Tensor remainder.Scalar": lambda x, y: fn.modulo(x, _divisor(x, y)),
    "remainder.Scalar_Tensor": lambda x, y: fn.modulo(x, _divisor(x, y)),
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": _shift_left,
    "bitwise_left_shift.Scalar_Tensor __lshift__.Tensor __lshift__.Scalar": _shift_left,
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": _shift_right,
    "bitwise_right_shift.Scalar_Tensor __rshift__.Tensor __rshift__.Scalar": _shift_right,
}
for _name in ("and", "or", "xor"):
    _names = f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar __{_name}__.Tensor __{_name}__.Scalar"
    _function = getattr(operator, f"__{_name}__")
    _BINARY[f"{_names} bitwise_{_name}.Scalar_Tensor"] = _function
    aten(f"logical_{_name}")(lambda x, y, *, op=_function: op(x.astype(BOOL), y.astype(BOOL)))
for _names, _function in _BINARY.items():
    aten(_names, promotes=2)(_function)

aten("logical_not")(lambda x: ~x.astype(BOOL))
aten("signbit")(lambda x: fn.signbit(x) if x.dtype in FLOATS else x < 0)
aten("isnan")(fn.isnan)
aten("isinf")(arithmetic.isinf)
aten("isfinite")(arithmetic.isfinite)


@aten("round.decimals", promotes=1)
def round_to(x: Tensor, *, decimals: int) -> Tensor:
    power = 10.0 ** abs(decimals)
    if decimals < 0:
        return elementwise(ops.Round(), x / power) * power
    return elementwise(ops.Round(), x * power) / power


def _compare(compare: Body, x: Scalar, y: Scalar, *, node: Node) -> Tensor:
    dtype = node.promoted()
    return compare(node.tensor(x, dtype), node.tensor(y, dtype))


for _name, _function in COMPARISONS.items():
    aten(f"{_name}.Tensor {_name}.Scalar")(partial(_compare, _function))


def _operands(node: Node, *values: Scalar) -> list[Tensor]:
    """The operands in the result's type if they all have it, and otherwise widened. A single
    operation on halves rounds only once, so widening those would gain nothing."""
    alike = all(isinstance(value, Tensor) and value.dtype == node.dtype for value in values)
    return [node.tensor(value) if alike else node.wide(value) for value in values]


@aten("mul.Tensor mul.Scalar prims::mul")
def multiply(x: Scalar, y: Scalar, *, node: Node) -> Tensor:
    return arithmetic.multiply(*_operands(node, x, y))


def _add_scaled(combine: Body, x: Scalar, y: Scalar, alpha: Scalar = 1, *, node: Node) -> Tensor:
    """`x + alpha * y`, with `combine` in place of the sum."""
    if alpha == 1:
        return combine(*_operands(node, x, y))
    return combine(node.wide(x), multiply(y, alpha, node=node))


_subtract = partial(_add_scaled, operator.sub)
aten("add.Tensor add.Scalar prims::add")(partial(_add_scaled, arithmetic.add))
aten("sub.Tensor sub.Scalar prims::sub")(_subtract)
aten("rsub.Tensor rsub.Scalar")(lambda x, y, alpha, *, node: _subtract(y, x, alpha, node=node))


@aten("div.Tensor_mode div.Scalar_mode", promotes=2)
def divide(x: Tensor, y: Tensor, *, rounding_mode: str | None, node: Node) -> Tensor:
    y = _divisor(x, y)
    if rounding_mode == "floor":
        return arithmetic.floor_divide(x, y)
    # Eager rounds a quotient of halves first, unless the divisor is one number.
    quotient = (x / y).astype(node.dtype) if node.dtype in HALVES and y.size != 1 else x / y
    return arithmetic.truncate(quotient) if rounding_mode else quotient


_POWERS = {**arithmetic.POWERS, -0.5: lambda x: 1 / fn.sqrt(x), -2: lambda x: 1 / (x * x)}


@aten("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def power(x: Scalar, y: Any, *, node: Node) -> Tensor:
    if node.dtype == BOOL:
        return node.tensor(x) | ~node.tensor(y)
    # Eager takes no square root for float16, which shows at -0.0 and -inf.
    if node.dtype in FLOATS and y in _POWERS and not (node.dtype == FLOAT16 and abs(y) == 0.5):
        return _POWERS[y](node.wide(x))
    return fn.power(node.wide(x), node.wide(y))


# Registered by name, since the op does not exist until Dynamo has needed it.
python("prims.fma.default")(lambda a, b, c, *, node: node.wide(a) * node.wide(b) + node.wide(c))
aten("clamp clamp.Tensor hardtanh", promotes=3)(arithmetic.clip)


@aten("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(condition: Tensor, x: Scalar, y: Scalar, *, node: Node) -> Tensor:
    return fn.where(condition.astype(BOOL), node.tensor(x), node.tensor(y))


@aten("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Scalar, *, node: Node) -> Tensor:
    return where(mask, value, x, node=node)
