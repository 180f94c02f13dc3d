"""Proves that a symbolic integer is not negative."""

from tenjit.dialect.dims.polynomials import (
    Atom,
    Call,
    Dim,
    Expr,
    Index,
    Symbol,
    Variable,
    divide,
    exact_quotient,
    memoized,
)


@memoized
def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved, by replacing one atom after another with its bound."""
    if isinstance(dim, int):
        return dim >= 0
    if not isinstance(dim, Call) and all(
        scale > 0 and all(isinstance(atom, Variable) or is_nonnegative(atom) for atom in monomial)
        for monomial, scale in dim.terms.items()
    ):
        return True
    bounded = [atom for atom in dim.atoms if not isinstance(atom, Symbol)]
    if not bounded or len(bounded) > 8:
        return False
    # A bound may mention the atoms nested in its atom, so the outermost goes first.
    indexed = [a for a in bounded if any(isinstance(v, Index) for v in a.variables)] or bounded
    free = [a for a in indexed if isinstance(a, Index) and not _nested_in_any(a, indexed)]
    atom = max(free or indexed, key=lambda atom: len(atom.key))
    factor, rest = divide(dim, atom)
    if isinstance(factor, Expr) and atom in factor.atoms:
        return False
    if is_nonnegative(factor):
        return _holds_at_bound(atom, factor, rest, upper=False)
    return is_nonnegative(-factor) and _holds_at_bound(atom, factor, rest, upper=True)


def _nested_in_any(index: Index, atoms: list[Atom]) -> bool:
    return any(atom != index and index in atom.variables for atom in atoms)


def _holds_at_bound(atom: Atom, factor: Dim, rest: Dim, upper: bool) -> bool:
    """Whether `factor*atom + rest >= 0` when `atom` is at its upper (or lower) bound."""

    def holds(bound: Dim) -> bool:
        return is_nonnegative(factor * bound + rest)

    match atom:
        case Index(extent=extent) | Call(function="mod", args=(_, extent)):
            return holds(extent - 1 if upper else 0)
        case Call(function="floordiv", args=(a, b)):
            if not upper:
                return (is_nonnegative(a) and holds(0)) or is_nonnegative(
                    factor * (a - b + 1) + rest * b
                )
            if (limit := exact_quotient(rest, -factor)) is not None:
                return is_nonnegative(limit * b + b - 1 - a)
            return is_nonnegative(factor * a + rest * b)
        case Call(function="min" | "max" as function, args=args):
            return (any if upper == (function == "min") else all)(map(holds, args))
        case Call(function="broadcast", args=args):
            return all(map(holds, args)) or (not upper and holds(0))
    return False
