"""Symbolic integers: polynomials over sizes and indices, with floordiv, mod, min and max.

One algebra describes both shapes (`batch*seq`) and index maps (`i0*seq + i1`). An index knows its
extent, which lets `(i0*seq + i1) // seq` simplify to `i0`. A constant is a plain `int`. Sizes are
never negative, and divisors are positive. The representation is in `polynomials`, whose names this
module exports too.
"""

# ruff: noqa: F403, F405
from __future__ import annotations

import ast
import keyword
import math
import operator
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from tenjit.dialect.polynomials import *
from tenjit.errors import ModelError, UnsupportedError

#: No memory holds more elements, and below this a sum of many sizes in bytes cannot overflow.
MAX_SIZE = 1 << 48


def substitute(dim: Dim, values: Mapping[Variable, Dim]) -> Dim:
    """Replace variables, all at once, and simplify."""
    if isinstance(dim, int) or dim.variables.isdisjoint(values):
        return dim
    if isinstance(dim, Variable):
        return values[dim]
    if isinstance(dim, Call):
        args = [substitute(arg, values) for arg in dim.args]
        return FUNCTIONS[dim.function](*args)  # type: ignore[operator]
    replaced = {atom: substitute(atom, values) for atom in dim.atoms}
    parts = (product(replaced[a] for a in atoms) * scale for atoms, scale in dim.terms.items())
    return join_digits(total(parts))


def estimate(dim: Dim, size: int = 64) -> int:
    """The value of `dim` with each symbol at `size`. It guides choices that only affect speed."""
    value = substitute(dim, {each: _typical(each, size) for each in variables(dim)})
    assert isinstance(value, int)
    return value


def _typical(variable: Variable, size: int) -> int:
    if isinstance(variable, BoundedSymbol):
        return min(max(estimate(variable.extent, size), 0) // 2, size)
    return size


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", -1, dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", 1, dims)


def broadcast(*dims: Dim) -> Dim:
    """The size that `dims` broadcast to, assuming that they can. It is 1 only if all are."""
    kept = [dim for dim in _arguments("broadcast", dims) if dim != 1]
    if fixed := [dim for dim in kept if isinstance(dim, int)]:
        return max(fixed)
    return Call("broadcast", *kept) if len(kept) > 1 else kept[0] if kept else 1


def is_negative(dim: Dim) -> Dim:
    """1 where `dim < 0`, else 0."""
    return minimum(maximum(-dim, 0), 1)


FUNCTIONS = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


def _arguments(function: Function, dims: Iterable[Dim]) -> list[Dim]:
    """The operands of an associative, commutative and idempotent function, in canonical form."""
    nested = (d.args if isinstance(d, Call) and d.function == function else (d,) for d in dims)
    return sorted({arg for args in nested for arg in args}, key=key_of, reverse=True)


@memoized
def _extreme(function: Function, sign: int, dims: tuple[Dim, ...]) -> Dim:
    """`min` or `max`, without the operands that another provably beats."""
    kept = _arguments(function, dims)
    for dim in list(kept):
        if any(other != dim and is_nonnegative((other - dim) * sign) for other in kept):
            kept.remove(dim)
    return kept[0] if len(kept) == 1 else _flattened(Call(function, *kept))


# Sizes as text. They print as Python expressions, so Python's parser reads them.

_OPERATORS = {ast.Mult: operator.mul, ast.FloorDiv: floordiv, ast.Mod: mod}


def parse_dim(text: str, indices: Mapping[str, Dim] | None = None) -> Dim:
    """The inverse of `str(dim)`. A name that is not among `indices` is a symbol."""

    def build(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name):
                return (indices or {}).get(name, Symbol(name))
            case ast.UnaryOp(op=ast.USub()):
                return -build(node.operand)
            case ast.BinOp(op=ast.Add() | ast.Sub()):  # In a loop, as a sum may be long.
                terms = []
                while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
                    terms.append(build(node.right) * (1 if isinstance(node.op, ast.Add) else -1))
                    node = node.left
                return total([build(node), *reversed(terms)])
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](build(node.left), build(node.right))  # type: ignore[operator]
            case ast.Call(func=ast.Name(id="min" | "max" | "broadcast" as name), args=[_, *_]):
                return FUNCTIONS[name](*map(build, node.args))  # type: ignore[operator]
        raise SyntaxError

    try:
        return build(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError:
        raise ModelError(f"{text!r} is not a dimension") from None
    except RecursionError:
        raise UnsupportedError(f"the formula of a size has too many terms: {text[:60]}…") from None


def symbol_name(label: str, taken: Container[str]) -> str:
    """An identifier like `label` that is not `taken`, and is no keyword or index such as `i0`."""
    name = re.sub(r"\W+", "_", label, flags=re.ASCII)[:40]
    if not name.isidentifier() or keyword.iskeyword(name) or re.fullmatch(r"i\d+", name):
        name = "d_" + name
    while name in taken:
        name += "_"
    return name


# Keeping nested `min`s and `max`es from growing
#
# Slicing an axis and joining the parts mentions its size once for each part, so the formula would
# multiply with each such step. But it is piecewise linear in the first size, and any such function
# is a short sum of hinges: `offset + sum(slope * max(size - knot, 0))`.

#: Up to this depth, a formula stays as it was written, which is easier to read and to reason on.
_MAX_NESTING = 2


@dataclass(frozen=True)
class _Hinges:
    """A piecewise linear function of a non-negative integer."""

    offset: int
    #: What the slope gains at each knot.
    slopes: dict[int, int]

    def __call__(self, x: int) -> int:
        return self.offset + sum(slope * max(x - knot, 0) for knot, slope in self.slopes.items())

    def plus(self, other: _Hinges, factor: int) -> _Hinges:
        slopes = Counter(self.slopes)
        slopes.update({knot: slope * factor for knot, slope in other.slopes.items()})
        return _Hinges(self.offset + other.offset * factor, slopes)

    def maximum(self, other: _Hinges) -> _Hinges:
        return other.plus(self.plus(other, -1).positive_part(), 1)

    def minimum(self, other: _Hinges) -> _Hinges:
        return self.plus(self.plus(other, -1).positive_part(), -1)

    def positive_part(self) -> _Hinges:
        """`max(self, 0)`."""
        knots = {0, *self.slopes}
        for knot in list(knots):
            if slope := self(knot + 1) - self(knot):
                before_zero = max(knot + -self(knot) // slope, 0)
                knots |= {before_zero, before_zero + 1}

        def at(x: int) -> int:
            return max(self(x), 0)

        slopes = {knot: at(knot + 1) - 2 * at(knot) + at(knot - 1) for knot in knots}
        return _Hinges(at(0), {knot: slope for knot, slope in slopes.items() if slope})


def _flattened(call: Call) -> Dim:
    """`call` as a sum of hinges, if it is deeply nested and piecewise linear in one size."""
    if _depth(call) <= _MAX_NESTING or not all(isinstance(v, Symbol) for v in call.variables):
        return call
    size = _unit(next(filter(None, _leaves(call))))
    if not is_nonnegative(size) or not all(_is_multiple(leaf, size) for leaf in _leaves(call)):
        return call
    hinges = _hinges(call, size)
    parts = (slope * maximum(size - knot, 0) for knot, slope in hinges.slopes.items())
    return hinges.offset + total(parts)


def _extremes(dim: Dim) -> dict[Call, int]:
    """The coefficient of each term that is a multiple of a `min` or a `max`."""
    return {
        atom: scale
        for monomial, scale in terms(dim).items()
        if len(monomial) == 1 and isinstance(atom := monomial[0], Call)
        if atom.function in ("min", "max")
    }


def _depth(dim: Dim) -> int:
    return max((1 + _depth(arg) for call in _extremes(dim) for arg in call.args), default=0)


def _linear_part(dim: Dim) -> Dim:
    """`dim` without its constant term, its `min`s and its `max`es."""
    extremes = total(call * scale for call, scale in _extremes(dim).items())
    return dim - extremes - terms(dim).get((), 0)


def _leaves(dim: Dim) -> Iterator[Dim]:
    yield _linear_part(dim)
    for call in _extremes(dim):
        for arg in call.args:
            yield from _leaves(arg)


def _unit(dim: Dim) -> Dim:
    """`dim` divided by the greatest common divisor of its coefficients."""
    scales = terms(dim).values()
    return divide(dim, math.gcd(*scales) * (1 if max(scales) > 0 else -1))[0]


def _is_multiple(dim: Dim, size: Dim) -> bool:
    factor, rest = divide(dim, size)
    return isinstance(factor, int) and rest == 0


def _hinges(dim: Dim, size: Dim) -> _Hinges:
    slope = divide(_linear_part(dim), size)[0]
    assert isinstance(slope, int)
    whole = _Hinges(terms(dim).get((), 0), {0: slope})
    for call, scale in _extremes(dim).items():
        extreme = _Hinges.maximum if call.function == "max" else _Hinges.minimum
        whole = whole.plus(reduce(extreme, (_hinges(arg, size) for arg in call.args)), scale)
    return whole
