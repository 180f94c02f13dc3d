"""Element-wise functions: the ufuncs, and then the others, such as `where` and `clip`.

For a ufunc, NumPy's `resolve_dtypes` picks the types, and the table `_BODIES` gives the ops.
"""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import has_variables
from tenjit.dialect.types import (
    BFLOAT16,
    BOOL,
    COMPLEXES,
    FLOATS,
    INEXACT,
    INT64,
    UNSIGNED,
    DType,
    widened,
)
from tenjit.frontends.decompositions import arithmetic
from tenjit.frontends.decompositions.arithmetic import COMPARISONS, POWERS, Body, primitive
from tenjit.frontends.decompositions.movement import forbid_negative
from tenjit.frontends.numpy.conversion import (
    as_array,
    as_tensor,
    is_inexact,
    promoted,
    promotes_as,
    store,
)
from tenjit.frontends.numpy.operators import COMPARISON_UFUNCS
from tenjit.frontends.numpy.tracers import FUNCTIONS, Tracer, call, implements, is_python_number

_UINT64 = np.dtype(np.uint64)


def _by_type(floats: Body, others: Body) -> Body:
    """A body that is `floats` for real or complex floats, and `others` for the rest."""
    return lambda x, *rest: (floats if x.dtype in INEXACT else others)(x, *rest)


def _everywhere(value: bool) -> Body:
    return lambda x: x.graph.constant(value).broadcast_to(x.shape)


def _power_floats(x: Tensor, y: Tensor) -> Tensor:
    return POWERS[y.scalar](x) if not y.rank and y.scalar in POWERS else fn.power(x, y)


def _power_integers(x: Tensor, y: Tensor) -> Tensor:
    if (constant := y.constant) is not None:
        if (constant < 0).any():
            raise ValueError("Integers to negative integer powers are not allowed.")
    elif y.dtype not in UNSIGNED:
        # A negative power must fail the call, and a kernel can fail only by an index check.
        y = y + fn.check_index(fn.where(y < 0, 1, y.like(0)), 1).astype(y.dtype)
    return fn.power(x, y)


def _log_of_sum(exp: Body, base: float, x: Tensor, y: Tensor) -> Tensor:
    """At a tie `x` counts as the larger, as it does for `abs`, so that the two kinks cancel."""
    gap = fn.where(x.equal(y) & arithmetic.isinf(x), 0, abs(x - y))
    return fn.where(x < y, y, x) + fn.log1p(exp(-gap)) * (1 / math.log(base))


def _ignoring_nan(pick: Body) -> Body:
    return _by_type(
        lambda x, y: fn.where(fn.isnan(x), y, fn.where(fn.isnan(y), x, pick(x, y))), pick
    )


def _logical(combine: Body) -> Body:
    return lambda *operands: combine(*(x.astype(BOOL) for x in operands))


_COMPARISON_BODIES = {ufunc: COMPARISONS[name] for name, ufunc in COMPARISON_UFUNCS.items()}

_BODIES: dict[np.ufunc, Body] = {
    **_COMPARISON_BODIES,
    np.add: arithmetic.add,
    np.subtract: operator.sub,
    np.multiply: arithmetic.multiply,
    np.divide: operator.truediv,
    np.floor_divide: arithmetic.floor_divide,
    np.remainder: arithmetic.remainder,
    np.fmod: fn.rem,
    np.power: _by_type(_power_floats, _power_integers),
    np.float_power: fn.power,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.matmul: fn.matmul,
    np.negative: operator.neg,
    np.positive: lambda x: x,
    np.conjugate: fn.conj,
    np.absolute: arithmetic.absolute,
    np.fabs: abs,
    np.sign: fn.sign,
    np.signbit: fn.signbit,
    np.copysign: fn.copysign,
    np.heaviside: lambda x, y: fn.where(x.equal(0), y, fn.maximum(fn.sign(x), 0)),
    np.maximum: fn.maximum,
    np.minimum: fn.minimum,
    np.fmax: _ignoring_nan(fn.maximum),
    np.fmin: _ignoring_nan(fn.minimum),
    np.floor: arithmetic.floor,
    np.ceil: arithmetic.ceil,
    np.trunc: arithmetic.truncate,
    np.rint: arithmetic.rint,
    np.isnan: _by_type(fn.isnan, _everywhere(False)),
    np.isinf: arithmetic.isinf,
    np.isfinite: arithmetic.isfinite,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
    np.left_shift: primitive(ops.ShiftLeft()),
    np.right_shift: primitive(ops.ShiftRight()),
    np.logical_and: _logical(operator.and_),
    np.logical_or: _logical(operator.or_),
    np.logical_xor: _logical(operator.xor),
    np.logical_not: _logical(operator.invert),
    np.sqrt: fn.sqrt,
    np.cbrt: primitive(ops.Cbrt()),
    np.hypot: fn.hypot,
    np.exp: fn.exp,
    np.exp2: arithmetic.exp2,
    np.expm1: primitive(ops.Expm1()),
    np.log: fn.log,
    np.log2: arithmetic.logarithm(2),
    np.log10: arithmetic.logarithm(10),
    np.log1p: fn.log1p,
    np.logaddexp: partial(_log_of_sum, fn.exp, math.e),
    np.logaddexp2: partial(_log_of_sum, arithmetic.exp2, 2),
    np.sin: primitive(ops.Sin()),
    np.cos: primitive(ops.Cos()),
    np.tan: primitive(ops.Tan()),
    np.arcsin: primitive(ops.Asin()),
    np.arccos: primitive(ops.Acos()),
    np.arctan: arithmetic.atan,
    np.arctan2: primitive(ops.Atan2()),
    np.sinh: primitive(ops.Sinh()),
    np.cosh: primitive(ops.Cosh()),
    np.tanh: fn.tanh,
    np.arcsinh: primitive(ops.Asinh()),
    np.arccosh: primitive(ops.Acosh()),
    np.arctanh: primitive(ops.Atanh()),
    **dict.fromkeys([np.deg2rad, np.radians], lambda x: x * (math.pi / 180)),
    **dict.fromkeys([np.rad2deg, np.degrees], lambda x: x * (180 / math.pi)),
}


def _loop_operand(value: Any) -> Any:
    """`value` as `resolve_dtypes` wants it: a dtype, or a Python type if it is weakly typed."""
    sample = promotes_as(value)
    if isinstance(sample, bool):
        return BOOL
    if isinstance(sample, np.dtype):
        return sample
    return next(kind for kind in (int, float, complex) if isinstance(sample, kind))


def _is_integer(operand: Any) -> bool:
    return operand is int or (isinstance(operand, np.dtype) and operand.kind in "iu")


def _compare_integers(ufunc: np.ufunc, values: tuple[Any, ...]) -> Tensor:
    """Compare integers exactly, as NumPy does even when no type holds both."""
    for side, value in enumerate(values):
        other = _loop_operand(values[1 - side])
        if isinstance(value, int):
            dtype: DType = INT64 if other is int else other
            if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                return _BODIES[ufunc](*(as_tensor(v, dtype) for v in values))
            sign = 1 if value > 0 else -1
            outcome = ufunc(0, sign) if side else ufunc(sign, 0)
            return _everywhere(outcome)(as_tensor(values[1 - side]))
    x, y = map(as_tensor, values)
    if (common := np.result_type(x.dtype, y.dtype)) not in FLOATS:
        return _BODIES[ufunc](x.astype(common), y.astype(common))
    signed, outcome = (y, ufunc(0, -1)) if x.dtype == _UINT64 else (x, ufunc(-1, 0))
    return fn.where(signed < 0, outcome, _BODIES[ufunc](x.astype(_UINT64), y.astype(_UINT64)))


def _apply(ufunc: np.ufunc, *values: Any, dtype: Any = None, casting: Any = "same_kind") -> Tracer:
    operands = tuple(map(_loop_operand, values))
    if ufunc in _COMPARISON_BODIES and all(map(_is_integer, operands)):
        return Tracer.result(_compare_integers(ufunc, values))
    signature = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
    *loop, result = ufunc.resolve_dtypes((*operands, None), signature=signature, casting=casting)
    tensors = [as_tensor(value, type) for value, type in zip(values, loop)]
    if ufunc is not np.matmul:  # Like NumPy, compute 16-bit floats wider, and round once.
        tensors = [_widen(tensor) for tensor in tensors]
    return Tracer.result(_BODIES[ufunc](*tensors).astype(result))


def _widen(x: Tensor) -> Tensor:
    if x.dtype != widened(x.dtype) and not x.rank and x.scalar is not None:
        return x.graph.constant(x.scalar, widened(x.dtype))
    return x.astype(widened(x.dtype))


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Tracer:
    x, y = as_tensor(a), as_tensor(b)
    columns = x.unsqueeze(*range(x.rank, x.rank + y.rank))
    return _apply(ufunc, Tracer.owning(columns), Tracer.owning(y))


@implements(np.modf)
def modf(x: Any) -> tuple[Any, Any]:
    x = as_array(x)
    x = x.astype(np.modf.resolve_dtypes((x.dtype, None, None))[0])
    whole = np.trunc(x)
    fraction = as_tensor(np.where(np.isinf(x), 0, x - whole))
    return Tracer.result(arithmetic.sign_zeros(fraction, x.tensor)), whole


FUNCTIONS.update({ufunc: partial(_apply, ufunc) for ufunc in _BODIES})
FUNCTIONS.update({ufunc.outer: partial(_outer, ufunc) for ufunc in _BODIES if ufunc.nin == 2})
FUNCTIONS[np.divmod] = lambda x, y: (_apply(np.floor_divide, x, y), _apply(np.remainder, x, y))


def register_ufunc(ufunc: np.ufunc, body: Body) -> None:
    """Trace another library's ufunc as NumPy's own are."""
    _BODIES[ufunc], FUNCTIONS[ufunc] = body, partial(_apply, ufunc)


# Functions that are not ufuncs


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return call(np.nonzero, condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    x, y = choices
    dtype = np.result_type(promotes_as(x), promotes_as(y))
    # Unlike a ufunc, `where` lets a Python integer wrap around.
    x, y = (np.array(v).astype(dtype) if isinstance(v, int) else v for v in (x, y))
    chosen = fn.where(as_tensor(condition, BOOL), as_tensor(x, dtype), as_tensor(y, dtype))
    return Tracer.owning(chosen)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tracer:
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = fn.where(as_tensor(condition), choice, result)
    return Tracer.owning(result)


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **options: Any) -> Any:
    x = as_array(x)
    given = condlist if isinstance(condlist, list) else [condlist]
    conditions = [as_array(condition).astype(bool) for condition in given]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~call(np.any, conditions, 0))
    result = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        result[condition] = piece(x[condition], *args, **options) if callable(piece) else piece
    return result


@implements(np.choose)
def choose(a: Any, choices: Any) -> Tracer:
    options = promoted(*choices)
    index = fn.check_index(forbid_negative(as_tensor(a, INT64)), len(options))
    result = options[0]
    for number, option in enumerate(options):
        result = fn.where(index.equal(number), option, result)
    return Tracer.result(result)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    sample = promotes_as(src)
    sample = sample if is_python_number(src) else np.zeros((), sample)
    np.copyto(np.zeros((), dst.dtype), sample, casting)  # NumPy checks the cast.
    value = Tracer.owning(as_tensor(src, dst.dtype))
    store(dst, value if where is True else call(np.where, where, value, dst))


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x = as_array(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if x.dtype.kind in "iu":  # A Python integer beyond the type's range is no bound at all.
        low = None if isinstance(low, int) and low <= np.iinfo(x.dtype).min else low
        high = None if isinstance(high, int) and high >= np.iinfo(x.dtype).max else high
    bounds = {side: b for side, b in (("low", low), ("high", high)) if b is not None}
    floating = any(isinstance(promotes_as(bound), float) for bound in bounds.values())
    if x.dtype == BFLOAT16 and (len(bounds) == 2 or floating):  # NumPy then takes float32's loop.
        x = x.astype(np.float32)
    tensor, *limits = promoted(x, *bounds.values())
    return Tracer.result(arithmetic.clip(tensor, **dict(zip(bounds, limits))))


@implements(np.round, np.around)
def around(a: Any, decimals: Any = 0) -> Any:
    x, digits = as_array(a), operator.index(decimals)
    if digits >= 0 and x.dtype.kind in "iu":
        return +x
    if digits == 0:
        return np.rint(x)
    if x.dtype in COMPLEXES:
        return Tracer.result(
            fn.each_part(lambda p: around(Tracer.result(p), digits).tensor, x.tensor)
        )
    scale = 10.0 ** abs(digits)
    rounded = np.rint(x * scale) / scale if digits > 0 else np.rint(x / scale) * scale
    return rounded.astype(x.dtype)


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tracer:
    def replaced(part: Tensor) -> Tensor:
        result, limits = part, np.finfo(part.dtype)
        for found, value in (
            (fn.isnan(part), nan),
            (part.equal(np.inf), limits.max if posinf is None else posinf),
            (part.equal(-np.inf), limits.min if neginf is None else neginf),
        ):
            result = fn.where(found, as_tensor(value, part.dtype), result)
        return result

    tensor = as_tensor(x)
    result = fn.each_part(replaced, tensor) if is_inexact(tensor.dtype) else tensor
    if not copy and tensor.rank:
        store(x, Tracer.owning(result))
        return x
    return Tracer.result(result)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = map(Tracer.result, promoted(a, b, 1.0)[:2])
    close = (np.abs(x - y) <= atol + rtol * np.abs(y)) & np.isfinite(y) | (x == y)
    return close | np.isnan(x) & np.isnan(y) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, *tolerances: Any, **options: Any) -> Any:
    return isclose(a, b, *tolerances, **options).all().item()


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    x, y = as_array(a1), as_array(a2)
    if x.shape != y.shape:
        return False
    return np.all((x == y) | np.isnan(x) & np.isnan(y) if equal_nan else x == y).item()


@implements(np.sinc)
def sinc(x: Any) -> Any:
    angle = as_array(x) * np.pi
    if not has_variables(angle.tensor.graph):
        return np.where(angle == 0, 1, np.sin(angle) / angle)[()]
    # Near 0 the slope of the quotient cancels, so Taylor's series takes over.
    square, series = angle * angle, 0
    for n in reversed(range(8 if angle.real.dtype == np.float64 else 5)):
        series = series * square + (-1) ** n / math.factorial(2 * n + 1)
    return np.where(abs(angle) < 0.5, series, np.sin(angle) / angle)[()]


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    x = as_array(x)
    result = np.zeros_like(x)
    for coefficient in as_array(p):
        result = result * x + coefficient
    return result


FUNCTIONS[np.isposinf] = lambda x: as_array(x) == np.inf
FUNCTIONS[np.isneginf] = lambda x: as_array(x) == -np.inf
FUNCTIONS[np.fix] = lambda x: np.trunc(x)  # Older ufuncs have no signature.
