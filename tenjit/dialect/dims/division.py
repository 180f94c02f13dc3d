"""Floor division and remainders, simplified by what is known of their operands' ranges."""

import math
from collections.abc import Iterator

from tenjit.dialect.dims.bounds import is_nonnegative
from tenjit.dialect.dims.polynomials import (
    Call,
    Dim,
    Expr,
    calls,
    divide,
    exact_quotient,
    memoized,
    terms,
)


def _reduce(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Like `divide`, but also moves the constant term into `range(b)`, unless `a` already fits."""
    if _within(a, b):
        return 0, a
    quotient, rest = divide(a, b)
    if isinstance(b, int) and not _within(rest, b):
        carry = terms(rest).get((), 0) // b
        return quotient + carry, rest - carry * b
    return quotient, rest


def _within(a: Dim, extent: Dim) -> bool:
    return is_nonnegative(a) and is_nonnegative(extent - 1 - a)


def _digits(a: Dim, b: Dim) -> tuple[Dim, Dim, Dim, Dim] | None:
    """`(high, low, radix, b / radix)` with `a == high*radix + low` and `low` in range(radix)."""
    content = math.gcd(*terms(b).values())
    for monomial, scale in a.ordered if isinstance(a, Expr) else terms(a).items():
        radix: Dim = math.gcd(scale, content)
        for atom in monomial:
            if exact_quotient(b, radix * atom) is not None:
                radix = radix * atom
        if radix != 1 and radix != b:
            high, low = _reduce(a, radix)
            if _within(low, radix):
                return high, low, radix, divide(b, radix)[0]
    return None


@memoized
def floordiv(a: Dim, b: Dim) -> Dim:
    if b == 0 or (isinstance(a, int) and isinstance(b, int)):
        return a // b if b else 0  # Only the index maps of empty tensors divide by zero.
    quotient, rest = _reduce(a, b)
    if _within(rest, b) or rest == 0:
        return quotient
    if digits := _digits(rest, b):
        return quotient + floordiv(digits[0], digits[3])
    offset = terms(rest).get((), 0)
    match rest - offset:
        case Call(function="floordiv", args=(x, c)):
            return quotient + floordiv(x + offset * c, c * b)
        case Call(function="mod", args=(x, c)) if not offset and (count := exact_quotient(c, b)):
            return quotient + mod(floordiv(x, b), count)
    return quotient + Call("floordiv", rest, b)


@memoized
def mod(a: Dim, b: Dim) -> Dim:
    if b == 0 or (isinstance(a, int) and isinstance(b, int)):
        return a % b if b else 0
    rest = _reduce(a, b)[1]
    if _within(rest, b) or rest == 0:
        return rest
    for call, factor, others in _linear_in_mods(rest):
        if exact_quotient(factor * call.args[1], b) is not None:
            return mod(factor * call.args[0] + others, b)
    if digits := _digits(rest, b):
        high, low, radix, count = digits
        return mod(high, count) * radix + low
    return Call("mod", rest, b)


def _linear_in_mods(dim: Dim) -> Iterator[tuple[Call, Dim, Dim]]:
    for atom in dim.atoms if isinstance(dim, Expr) else ():
        if isinstance(atom, Call) and atom.function == "mod":
            yield atom, *divide(dim, atom)


@memoized
def join_digits(dim: Dim) -> Dim:
    """Undo the splitting of a number into digits: `x//c*c + x%c` becomes `x`."""
    mods = list(_linear_in_mods(dim))
    for low, factor, rest in mods:
        x, c = low.args
        high = floordiv(x, c)
        options = [(high, x)] + [
            (mod(high, other.args[1]), mod(x, c * other.args[1]))
            for other, *_ in mods
            if other != low
        ]
        for digit, whole in options:
            joined = rest + factor * (whole - c * digit)
            if len(set(calls(joined))) < len(set(calls(dim))):
                return join_digits(joined)
    return dim


def ceildiv(a: Dim, b: Dim) -> Dim:
    return floordiv(a + b - 1, b)
