"""`float`, `int`, `complex` and the functions of `math`, on traced numbers."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tenjit.dialect import dims
from tenjit.dialect import functions as fn
from tenjit.dialect.types import COMPLEX128, FLOAT64, INT64
from tenjit.frontends.decompositions.special import log_gamma
from tenjit.frontends.numpy import intervals
from tenjit.frontends.numpy.context import ACTIVE, current
from tenjit.frontends.numpy.conversion import as_tensor, check_fit
from tenjit.frontends.numpy.tracers import Form, SymInt, Tracer, call
from tenjit.frontends.numpy.union import Union


def is_run_time(value: Any) -> bool:
    """Whether it is a value that Python cannot have here, or only by compiling it in."""
    kind, trace = type(value), ACTIVE.get()
    if trace is None or trace.knows_values:
        return False
    if kind is SymInt:
        stays = not dims.variables(value.dim).isdisjoint(trace.trip_counts | trace.declared)
        return stays or trace.depends_on_data(value.dim)
    return kind is Union or (issubclass(kind, Tracer) and value.memory.constant is None)


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of `CONVERSIONS` or `MATH`."""
    if not any(map(is_run_time, (*args, *kwargs.values()))):
        return function(*args, **kwargs)
    if any(type(x) is Union for x in (*args, *kwargs.values())):
        return current().resolve(apply, (function, *args), kwargs)
    with current().operation(function.__name__):
        return (CONVERSIONS | MATH)[function](*args, **kwargs)


def _number(x: Any, is_real: bool = True) -> Any:
    if isinstance(x, Tracer) and x.ndim:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    if is_real and np.iscomplexobj(x):
        raise TypeError("a real number is needed, and not a complex one")
    return x


def _python(x: Any) -> Tracer:
    return Tracer.owning(as_tensor(x), Form.PYTHON)


def _double(x: Any) -> Tracer:
    return Tracer.result(as_tensor(_number(x), FLOAT64))


def _int(x: Any, rounded: Any = None) -> Any:
    if isinstance(_number(x), SymInt):
        return x
    bounds = intervals.of(x)
    tensor = as_tensor(x if bounds or not rounded else rounded(_double(x)))
    check_fit(tensor, INT64)
    result = Tracer.owning(tensor.astype(INT64), Form.PYTHON)
    result.memory.storage.bounds = bounds
    return result


def _complex(real: Any = 0.0, imag: Any = 0.0) -> Tracer:
    x, y = (as_tensor(_number(part, is_real=False), COMPLEX128) for part in (real, imag))
    a = fn.real(x) - fn.imag(y) if np.iscomplexobj(imag) else fn.real(x)
    b = fn.real(y) + fn.imag(x) if np.iscomplexobj(real) else fn.real(y)
    return Tracer.owning(fn.from_parts(a, b), Form.PYTHON)


CONVERSIONS: dict[Any, Callable[..., Any]] = {
    float: lambda x: _python(_double(x)),
    int: _int,
    complex: _complex,
}


def _function(
    compute: Callable[..., Any], is_outside: Any = None, overflows: bool = False
) -> Callable[..., Tracer]:
    """A function on floats. As in `math`, it fails where its arguments are outside its domain, and
    where it `overflows` on finite ones."""

    def function(*args: Any) -> Tracer:
        given = [*map(_double, args)]
        result = compute(*given)
        if is_outside:
            current().check(as_tensor(~is_outside(*given)), "math domain error")
        if overflows:
            are_finite = reduce(operator.and_, map(np.isfinite, given))
            current().check(as_tensor(~(np.isinf(result) & are_finite)), "math range error")
        return _python(result)

    return function


def _log(x: Any, *base: Any) -> Any:
    if base:
        current().check(as_tensor(base[0] != 1), "division by zero")
    return np.log(x) / np.log(*base) if base else np.log(x)


def _is_outside_power(x: Any, y: Any) -> Any:
    is_bad = (x < 0) & np.isfinite(x) & (np.floor(y) != y) | (x == 0) & (y < 0)
    return is_bad & np.isfinite(y)


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Tracer:
    x, y = _double(a), _double(b)
    allowed = np.maximum(rel_tol * np.maximum(abs(x), abs(y)), abs_tol)
    return _python((x == y) | (abs(x - y) <= allowed) & np.isfinite(x) & np.isfinite(y))


def _integer_root(n: Any) -> Tracer:
    if not intervals.of(n):
        raise TypeError("an integer is needed")
    x = call(np.int64, n)
    current().check(as_tensor(x >= 0), "isqrt() argument must be nonnegative")
    root = np.sqrt(x.astype(FLOAT64)).astype(INT64)  # It is right, or one too large.
    result = _python(root - (root * root > x))
    result.memory.storage.bounds = 0, 1 << 32
    return result


def _on_tensors(function: Any) -> Callable[[Any], Tracer]:
    return lambda x: Tracer.result(function(x.tensor))


_TOTAL = "fabs", "copysign", "cbrt", "atan", "atan2", "asinh", "tanh", "degrees", "radians"
_TESTS = "isnan", "isinf", "isfinite"

MATH: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): _function(getattr(np, name)) for name in (*_TOTAL, *_TESTS)},
    **{
        getattr(math, name): _function(getattr(np, name), overflows=True)
        for name in ("exp", "exp2", "expm1", "sinh", "cosh")
    },
    **{getattr(math, n): _function(getattr(np, n), np.isinf) for n in ("sin", "cos", "tan")},
    **{getattr(math, n): partial(_int, rounded=getattr(np, n)) for n in ("floor", "ceil", "trunc")},
    math.sqrt: _function(np.sqrt, lambda x: x < 0),
    math.log: _function(_log, lambda x, *base: reduce(operator.or_, (n <= 0 for n in (x, *base)))),
    math.log2: _function(np.log2, lambda x: x <= 0),
    math.log10: _function(np.log10, lambda x: x <= 0),
    math.log1p: _function(np.log1p, lambda x: x <= -1),
    math.asin: _function(np.arcsin, lambda x: abs(x) > 1),
    math.acos: _function(np.arccos, lambda x: abs(x) > 1),
    math.acosh: _function(np.arccosh, lambda x: x < 1),
    math.atanh: _function(np.arctanh, lambda x: abs(x) >= 1),
    math.pow: _function(np.power, _is_outside_power, overflows=True),
    math.fmod: _function(np.fmod, lambda x, y: np.isnan(np.fmod(x, y)) & (x == x) & (y == y)),
    math.hypot: _function(lambda x, *rest: reduce(np.hypot, rest, abs(x))),
    math.erf: _function(_on_tensors(fn.erf)),
    math.lgamma: _function(_on_tensors(log_gamma), lambda x: (x <= 0) & (x % 1 == 0), True),
    math.isclose: _is_close,
    math.isqrt: _integer_root,
}
