"""Keeps nested `min`s and `max`es of one size from growing.

Slicing an axis and joining the parts mentions its size once for each part, so the formula would
multiply with each step. But it is piecewise linear in the first size, and any such function is a
short sum of hinges: `offset + sum(slope * max(size - knot, 0))`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

from tenjit.dialect.dims.bounds import is_nonnegative
from tenjit.dialect.dims.polynomials import Call, Dim, Symbol, divide, terms, total

#: Up to this depth, a formula stays as it was written, which is easier to read and to reason on.
_DEPTH = 2


@dataclass(frozen=True)
class _Hinges:
    """A function of a whole number."""

    offset: int
    #: By how much the slope changes at each knot.
    bends: dict[int, int]

    def __call__(self, x: int) -> int:
        return self.offset + sum(bend * max(x - knot, 0) for knot, bend in self.bends.items())

    def plus(self, other: _Hinges, factor: int) -> _Hinges:
        bends = Counter(self.bends)
        bends.update({knot: bend * factor for knot, bend in other.bends.items()})
        return _Hinges(self.offset + other.offset * factor, bends)

    def positive_part(self) -> _Hinges:
        knots = {0, *self.bends}
        for knot in list(knots):
            if slope := self(knot + 1) - self(knot):
                before_zero = max(knot + -self(knot) // slope, 0)
                knots |= {before_zero, before_zero + 1}

        def at(x: int) -> int:
            return max(self(x), 0)

        bends = {knot: at(knot + 1) - 2 * at(knot) + at(knot - 1) for knot in knots}
        return _Hinges(at(0), {knot: bend for knot, bend in bends.items() if bend})


def flattened(call: Call, maximum: Callable[[Dim, Dim], Dim]) -> Dim:
    """A deep nest as a sum of hinges, if all of it is linear in one size. Otherwise `call`."""
    if _depth(call) <= _DEPTH or not all(isinstance(v, Symbol) for v in call.variables):
        return call
    size = _unit(next(filter(None, _leaves(call))))
    if not is_nonnegative(size) or not all(_is_multiple(leaf, size) for leaf in _leaves(call)):
        return call
    hinges = _hinges(call, size)
    parts = (bend * maximum(size - knot, 0) for knot, bend in hinges.bends.items())
    return hinges.offset + total(parts)


def _extremes(dim: Dim) -> dict[Call, int]:
    """The terms that are a multiple of a `min` or a `max`."""
    return {
        atom: scale
        for monomial, scale in terms(dim).items()
        if len(monomial) == 1 and isinstance(atom := monomial[0], Call)
        if atom.function in ("min", "max")
    }


def _depth(dim: Dim) -> int:
    return max((1 + _depth(arg) for call in _extremes(dim) for arg in call.args), default=0)


def _rest(dim: Dim) -> Dim:
    """All but the extremes and the constant."""
    extremes = total(call * scale for call, scale in _extremes(dim).items())
    return dim - extremes - terms(dim).get((), 0)


def _leaves(dim: Dim) -> Iterator[Dim]:
    yield _rest(dim)
    for call in _extremes(dim):
        for arg in call.args:
            yield from _leaves(arg)


def _unit(dim: Dim) -> Dim:
    scales = terms(dim).values()
    return divide(dim, math.gcd(*scales) * (1 if max(scales) > 0 else -1))[0]


def _is_multiple(dim: Dim, size: Dim) -> bool:
    factor, rest = divide(dim, size)
    return isinstance(factor, int) and rest == 0


def _hinges(dim: Dim, size: Dim) -> _Hinges:
    slope = divide(_rest(dim), size)[0]
    assert isinstance(slope, int)
    whole = _Hinges(terms(dim).get((), 0), {0: slope})
    for call, scale in _extremes(dim).items():
        extreme = _larger if call.function == "max" else _smaller
        whole = whole.plus(reduce(extreme, (_hinges(arg, size) for arg in call.args)), scale)
    return whole


def _larger(a: _Hinges, b: _Hinges) -> _Hinges:
    return b.plus(a.plus(b, -1).positive_part(), 1)


def _smaller(a: _Hinges, b: _Hinges) -> _Hinges:
    return a.plus(a.plus(b, -1).positive_part(), -1)
