"""Symbolic integers: canonical polynomials over sizes, indices, floordiv, mod, min and max.

One algebra describes both shapes (`batch*seq`) and index maps (`i0*seq + i1`). An index knows
its extent, which lets `(i0*seq + i1) // seq` simplify to `i0`. A constant is a plain `int`.
Sizes are never negative, and divisors are positive.
"""

from collections.abc import Mapping

from tenjit.dialect.dims.bounds import is_nonnegative
from tenjit.dialect.dims.division import ceildiv, floordiv, join_digits, mod
from tenjit.dialect.dims.extremes import broadcast, is_negative, maximum, minimum
from tenjit.dialect.dims.polynomials import (
    Atom,
    Call,
    Dim,
    Expr,
    Index,
    Shape,
    Symbol,
    Variable,
    calls,
    divide,
    exact_quotient,
    product,
    terms,
    total,
    variables,
)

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
