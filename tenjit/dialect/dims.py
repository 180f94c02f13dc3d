"""`min`, `max` and `broadcast`.

Keeps nested `min`s and `max`es of one size from growing.

Slicing an axis and joining the parts mentions its size once for each part, so the formula would
multiply with each step. But it is piecewise linear in the first size, and any such function is a
short sum of hinges: `offset + sum(slope * max(size - knot, 0))`.

Symbolic integers: canonical polynomials over sizes, indices, floordiv, mod, min and max.

One algebra describes both shapes (`batch*seq`) and index maps (`i0*seq + i1`). An index knows
its extent, which lets `(i0*seq + i1) // seq` simplify to `i0`. A constant is a plain `int`.
Sizes are never negative, and divisors are positive.

Symbolic integers as text. They print as Python expressions, so Python's parser reads them.
"""

from __future__ import annotations

import ast
import keyword
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from tenjit.dialect.polynomials import (
    Atom,
    Call,
    Dim,
    Expr,
    Function,
    Index,
    Shape,
    Symbol,
    Variable,
    calls,
    ceildiv,
    divide,
    exact_quotient,
    floordiv,
    is_nonnegative,
    join_digits,
    key_of,
    memoized,
    mod,
    product,
    terms,
    total,
    variables,
)
from tenjit.errors import ModelError, UnsupportedError


def _arguments(function: Function, dims: Iterable[Dim]) -> list[Dim]:
    """The operands of an associative, commutative and idempotent function, in canonical form."""
    nested = (d.args if isinstance(d, Call) and d.function == function else (d,) for d in dims)
    return sorted({arg for args in nested for arg in args}, key=key_of, reverse=True)


@memoized
def _extreme(function: Function, sign: int, dims: tuple[Dim, ...]) -> Dim:
    kept = _arguments(function, dims)
    for dim in list(kept):
        if any(other != dim and is_nonnegative((other - dim) * sign) for other in kept):
            kept.remove(dim)
    return kept[0] if len(kept) == 1 else flattened(Call(function, *kept), maximum)


def minimum(*dims: Dim) -> Dim:
    return _extreme("min", -1, dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme("max", 1, dims)


def broadcast(*dims: Dim) -> Dim:
    """The size that sizes broadcast to, provided that they do: 1 only if all are."""
    kept = [dim for dim in _arguments("broadcast", dims) if dim != 1]
    if fixed := [dim for dim in kept if isinstance(dim, int)]:
        return max(fixed)
    return Call("broadcast", *kept) if len(kept) > 1 else kept[0] if kept else 1


def is_negative(dim: Dim) -> Dim:
    """1 where `dim < 0`, else 0."""
    return minimum(maximum(-dim, 0), 1)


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


__all__ = [
    "FUNCTIONS",
    "MAX_SIZE",
    "Atom",
    "Call",
    "Dim",
    "Expr",
    "Index",
    "Shape",
    "Symbol",
    "Variable",
    "broadcast",
    "calls",
    "ceildiv",
    "divide",
    "estimate",
    "exact_quotient",
    "floordiv",
    "is_negative",
    "is_nonnegative",
    "join_digits",
    "maximum",
    "minimum",
    "mod",
    "product",
    "substitute",
    "terms",
    "total",
    "variables",
]

#: No memory holds more elements, and below this a sum of many sizes in bytes cannot overflow.
MAX_SIZE = 1 << 48

FUNCTIONS = {
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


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
    return join_digits(
        total(
            product(replaced[atom] for atom in monomial) * scale
            for monomial, scale in dim.terms.items()
        )
    )


def estimate(dim: Dim, size: int = 64) -> int:
    """The value of `dim` with each symbol at `size`. It guides choices that only affect speed."""
    value = substitute(dim, dict.fromkeys(variables(dim), size))
    assert isinstance(value, int)
    return value


_OPERATORS = {
    ast.Mult: operator.mul,
    ast.FloorDiv: FUNCTIONS["floordiv"],
    ast.Mod: FUNCTIONS["mod"],
}


def parse_dim(text: str, indices: Mapping[str, Dim] | None = None) -> Dim:
    """Read what `str(dim)` wrote. A name that is not among `indices` is a symbol."""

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
    """An unused identifier that resembles `label` and cannot be read as anything else."""
    name = re.sub(r"\W+", "_", label, flags=re.ASCII)[:40]
    if not name.isidentifier() or keyword.iskeyword(name) or re.fullmatch(r"i\d+", name):
        name = "d_" + name
    while name in taken:
        name += "_"
    return name
