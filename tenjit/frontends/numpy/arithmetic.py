"""Element-wise functions that are not ufuncs."""

import operator
from typing import Any

import numpy as np

from tenjit.dialect import functions as fn
from tenjit.dialect.types import BFLOAT16, BOOL, FLOATS, INT64
from tenjit.frontends.decompositions.movement import forbid_negative
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_array,
    as_tensor,
    example,
    implements,
    promoted,
    store,
)
from tenjit.frontends.numpy.values import Traced, call, is_python_number


@implements(np.where)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return call(np.nonzero, condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    x, y = choices
    dtype = np.result_type(example(x), example(y))
    # Unlike a ufunc, `where` lets a Python integer wrap around.
    x, y = (np.array(v).astype(dtype) if isinstance(v, int) else v for v in (x, y))
    return Traced.owning(
        fn.where(as_tensor(condition, BOOL), as_tensor(x, dtype), as_tensor(y, dtype))
    )


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Traced:
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = fn.where(as_tensor(condition), choice, result)
    return Traced.owning(result)


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **options: Any) -> Any:
    x = as_array(x)
    conditions = [as_array(c) for c in (condlist if isinstance(condlist, list) else [condlist])]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~call(np.any, conditions, 0))
    result = np.zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        result[condition] = piece(x[condition], *args, **options) if callable(piece) else piece
    return result


@implements(np.choose)
def choose(a: Any, choices: Any) -> Traced:
    options = promoted(*choices)
    index, result = (
        fn.check_index(forbid_negative(as_tensor(a, INT64)), len(options)),
        options[0],
    )
    for number, option in enumerate(options):
        result = fn.where(index.equal(number), option, result)
    return Traced.result(result)


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    sample = example(src)
    np.copyto(
        np.zeros((), dst.dtype), sample if is_python_number(src) else np.zeros((), sample), casting
    )
    value = Traced.owning(as_tensor(src, dst.dtype))
    store(dst, value if where is True else call(np.where, where, value, dst))


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x = as_array(a)
    low, high = a_min if min is None else min, a_max if max is None else max
    if x.dtype.kind in "iu":  # A Python integer beyond the type's range is no bound at all.
        low = None if isinstance(low, int) and low <= np.iinfo(x.dtype).min else low
        high = None if isinstance(high, int) and high >= np.iinfo(x.dtype).max else high
    bounds = [(pick, b) for pick, b in ((fn.maximum, low), (fn.minimum, high)) if b is not None]
    floating = any(isinstance(example(bound), float) for _, bound in bounds)
    if x.dtype == BFLOAT16 and (len(bounds) == 2 or floating):  # NumPy then takes float32's loop.
        x = x.astype(np.float32)
    result, *limits = promoted(x, *(bound for _, bound in bounds))
    for (pick, _), limit in zip(bounds, limits):
        result = pick(result, limit)
    return Traced.result(result)


@implements(np.round, np.around)
def around(a: Any, decimals: Any = 0) -> Any:
    x, digits = as_array(a), operator.index(decimals)
    if digits >= 0 and x.dtype.kind in "iu":
        return +x
    if digits == 0:
        return np.rint(x)
    scale = 10.0 ** abs(digits)
    return (np.rint(x * scale) / scale if digits > 0 else np.rint(x / scale) * scale).astype(
        x.dtype
    )


@implements(np.nan_to_num)
def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Traced:
    tensor = result = as_tensor(x)
    if tensor.dtype in FLOATS:
        limits = np.finfo(tensor.dtype)
        for found, value in (
            (fn.isnan(tensor), nan),
            (tensor.equal(np.inf), limits.max if posinf is None else posinf),
            (tensor.equal(-np.inf), limits.min if neginf is None else neginf),
        ):
            result = fn.where(found, as_tensor(value, tensor.dtype), result)
    if not copy and tensor.rank:
        store(x, Traced.owning(result))
        return x
    return Traced.result(result)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = map(Traced.result, promoted(a, b, 1.0)[:2])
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
    return np.where(angle == 0, 1, np.sin(angle) / angle)[()]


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
