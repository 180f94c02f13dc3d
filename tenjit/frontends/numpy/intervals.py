"""Interval arithmetic on traced Python ints, which spares most of them a check for overflow."""

import operator
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.frontends.numpy.context import current
from tenjit.frontends.numpy.tracers import SymInt, Tracer

Interval: TypeAlias = tuple[int, int]

#: What the result of checked arithmetic is in, and what an int64 holds.
MODERATE, WIDEST = (-(1 << 62), 1 << 62), (-(1 << 63), (1 << 63) - 1)
#: In steps of this size, a moderate int would take months to overflow.
_STEP = 1 << 8


def of(value: Any) -> Interval | None:
    """The least and the greatest that an integer can be. None for any other value."""
    if isinstance(value, int):
        return value, value
    if isinstance(value, SymInt):
        most = _magnitude(value.dim)
        is_positive = dims.is_nonnegative(value.dim - 1)
        return int(is_positive) if is_positive or dims.is_nonnegative(value.dim) else -most, most
    if not isinstance(value, Tracer) or value.dtype.kind not in "biu":
        return None
    if value.dtype == bool:
        return 0, 1
    limits = np.iinfo(value.dtype)
    return value.memory.storage.bounds or (limits.min, min(limits.max, WIDEST[1]))


def _magnitude(dim: Dim) -> int:
    if isinstance(dim, int):
        return abs(dim)
    if isinstance(dim, dims.BoundedSymbol):
        return min(_magnitude(dim.extent), dims.MAX_SIZE)
    if isinstance(dim, dims.Variable):
        return dims.MAX_SIZE if current().depends_on_data(dim) else 1 << 31
    if isinstance(dim, dims.Call):
        args = [*map(_magnitude, dim.args)]
        return {"floordiv": args[0], "mod": args[-1]}.get(dim.function, max(args))
    return sum(abs(n) * dims.product(map(_magnitude, atoms)) for atoms, n in dim.terms.items())  # type: ignore[misc]


def is_within(interval: Interval | None, outer: Interval) -> bool:
    return interval is not None and outer[0] <= interval[0] and interval[1] <= outer[1]


def is_moderate(interval: Interval | None) -> bool:
    return is_within(interval, MODERATE)


def may_be_zero(value: Any) -> bool:
    return (interval := of(value)) is None or interval[0] <= 0 <= interval[1]


def after(name: str, *operands: Any) -> Interval | None:
    """The interval of an operator's result, if that is an int that cannot overflow."""
    given: list[Any] = [*map(of, operands)]
    if None in given:
        return None
    is_step = any(is_within(each, (-_STEP, _STEP)) for each in given)
    result = _after(name, given[0], given[-1])
    if name in ("add", "sub") and is_step and all(map(is_moderate, given)):
        return result if is_moderate(result) else MODERATE
    return result if is_within(result, WIDEST) else None


def _after(name: str, a: Interval, b: Interval) -> Interval | None:
    most, is_shift = max(map(abs, a)), name in ("lshift", "rshift")
    if name in ("add", "sub", "mul") or (is_shift and is_within(b, (0, 62))):
        ends = [getattr(operator, name)(x, y) for x, y in product(a, b)]
        return min(ends), max(ends)
    match name:
        case "neg" | "abs" | "pos" | "floordiv":
            return 0 if name == "abs" or (name == "floordiv" and min(*a, *b) >= 0) else -most, most
        case "invert":
            return ~a[1], ~a[0]
        case "mod" if b[0] >= 0:
            return 0, b[1]
        case "and" if max(a[0], b[0]) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "and" | "or" | "xor":
            bits = max((~n if n < 0 else n).bit_length() for n in (*a, *b))
            return 0 if min(a[0], b[0]) >= 0 else -(1 << bits), (1 << bits) - 1
    return None
