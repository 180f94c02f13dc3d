"""The representation of symbolic integers: polynomials in canonical form, and their division.

A polynomial is a sum of monomials with integer coefficients, and a monomial is a product of
*atoms*: symbols, indices, and calls such as `n // 2` that did not simplify. Other packages use all
this through `dims`.
"""

from __future__ import annotations

import math
import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache, reduce
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class lazy(cached_property[T]):
    """`cached_property` without the lock that makes it slow before Python 3.12."""

    if not TYPE_CHECKING:  # The base class gives the result's type.

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self.attrname] = self.func(instance)
            return value


Monomial: TypeAlias = "tuple[Atom, ...]"
Function = Literal["floordiv", "mod", "min", "max", "broadcast"]

memoized = lru_cache(maxsize=1 << 14)
_atom_key = operator.attrgetter("key")


class Expr:
    """A polynomial that is not a constant."""

    _hash = 0

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        #: The coefficient of each monomial, whose atoms are in the order of their keys.
        self.terms = terms

    @lazy
    def ordered(self) -> list[tuple[Monomial, int]]:
        """The terms, the leading one first."""
        return sorted(self.terms.items(), key=lambda term: _order(term[0]))

    @lazy
    def key(self) -> str:
        """A canonical spelling to sort by. Unlike `str`, it includes the extents of indices."""
        parts = ([str(scale), *map(_atom_key, monomial)] for monomial, scale in self.ordered)
        return "+".join(map("*".join, parts))

    @lazy
    def atoms(self) -> tuple[Atom, ...]:
        """The factors of the terms, without looking inside calls."""
        return tuple(sorted({atom for monomial in self.terms for atom in monomial}, key=_atom_key))

    @lazy
    def variables(self) -> frozenset[Variable]:
        return frozenset().union(*[atom.variables for atom in self.atoms])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __repr__(self) -> str:
        return self._text

    @lazy
    def _text(self) -> str:
        text = ""
        for monomial, coefficient in self.ordered:
            alone = len(monomial) == 1 and coefficient == 1
            factors = [str(atom) if alone else _operand(atom) for atom in monomial]
            if abs(coefficient) != 1 or not monomial:
                factors.append(str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and not other:
            return self
        return _add_multiple(self, other, 1) if isinstance(other, _DIM) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self if other == 1 else _add_multiple(0, self, other)
        if not isinstance(other, Expr):
            return NotImplemented
        summed: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=_atom_key))
                summed[monomial] = summed.get(monomial, 0) + a * b
        return _polynomial(summed)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        if type(other) is int and not other:
            return self
        return _add_multiple(self, other, -1) if isinstance(other, _DIM) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return _add_multiple(other, self, -1) if isinstance(other, _DIM) else NotImplemented

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return mod(other, self)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
_DIM = int, Expr


class _Interned(type):
    """Makes equal atoms one object, so that monomials hash and compare by identity, in C."""

    _instances: ClassVar[WeakValueDictionary[object, Any]] = WeakValueDictionary()
    _lock = threading.RLock()
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

    def __call__(cls, *args: object) -> Any:
        if (atom := cls._instances.get(key := (cls, *args))) is None:
            new = super().__call__(*args)
            with cls._lock:
                atom = cls._instances.setdefault(key, new)
        return atom


class Atom(Expr, metaclass=_Interned):
    """A factor that the polynomial algebra does not look into."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, key: str) -> None:
        self.key, self.terms, self.atoms = key, {(self,): 1}, (self,)


class Variable(Atom):
    def __init__(self, name: str, key: str) -> None:
        super().__init__(key)
        self.name, self.variables = name, frozenset([self])

    def __repr__(self) -> str:
        return self.name


class Symbol(Variable):
    """A size that is known only at run time."""

    def __init__(self, name: str) -> None:
        super().__init__(name, name)


class BoundedSymbol(Symbol):
    """A symbol that is in `range(extent)` wherever it has a value, such as a loop's counter."""

    def __init__(self, name: str, extent: Dim) -> None:
        Variable.__init__(self, name, f"{name}<{key_of(extent)}>")
        self.extent = extent


class Index(Variable):
    """A loop index, or a position along an axis, in `range(extent)`."""

    def __init__(self, name: str, extent: Dim) -> None:
        super().__init__(name, f"{name}<{key_of(extent)}>")
        self.extent = extent


class Call(Atom):
    """A call that did not simplify. Build one with `floordiv`, `mod`, `dims.minimum` and so on."""

    def __init__(self, function: Function, *args: Dim) -> None:
        super().__init__(f"~{function}({','.join(map(key_of, args))})")
        self.function, self.args, self.variables = function, args, variables(*args)

    def __repr__(self) -> str:
        if infix := {"floordiv": "//", "mod": "%"}.get(self.function):
            return infix.join(map(_operand, self.args))
        return f"{self.function}({', '.join(map(str, self.args))})"


def key_of(dim: Dim) -> str:
    return dim.key if isinstance(dim, Expr) else str(dim)


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    """Graded lexicographic order, which long division needs to terminate."""
    return -len(monomial), [atom.key for atom in monomial]


def _operand(dim: Dim) -> str:
    infix = isinstance(dim, Call) and dim.function in ("floordiv", "mod")
    return str(dim) if isinstance(dim, int | Atom) and not infix else f"({dim})"


def _polynomial(summed: dict[Monomial, int]) -> Dim:
    """The canonical form of a sum: an `int` if it is constant, an `Atom` if it is only that."""
    if 0 in summed.values():
        summed = {monomial: coefficient for monomial, coefficient in summed.items() if coefficient}
    if len(summed) != 1:
        return Expr(summed) if summed else 0
    ((monomial, coefficient),) = summed.items()
    if not monomial:
        return coefficient
    return monomial[0] if len(monomial) == coefficient == 1 else Expr(summed)


def _add_multiple(a: Dim, b: Dim, factor: int) -> Dim:
    summed = {**terms(a)}
    for monomial, coefficient in terms(b).items():
        summed[monomial] = summed.get(monomial, 0) + coefficient * factor
    return _polynomial(summed)


def terms(dim: Dim) -> Mapping[Monomial, int]:
    """The coefficient of each monomial. That of the constant term has the key `()`."""
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def variables(*dims: Dim) -> frozenset[Variable]:
    return frozenset().union(*[dim.variables for dim in dims if isinstance(dim, Expr)])


def calls(dim: Dim) -> Iterator[Call]:
    """Every call in `dim`, inner ones first."""
    for atom in dim.atoms if isinstance(dim, Expr) else ():
        if isinstance(atom, Call):
            for arg in atom.args:
                yield from calls(arg)
            yield atom


def total(dims: Iterable[Dim]) -> Dim:
    summed: dict[Monomial, int] = {}
    for dim in dims:
        for monomial, coefficient in terms(dim).items():
            summed[monomial] = summed.get(monomial, 0) + coefficient
    return _polynomial(summed)


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


@memoized
def divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Long division: `(q, r)` with `a == q*b + r`, where `b`'s leading term divides none of `r`."""
    if b == 0:
        return 0, a
    leader, leading_coefficient = b.ordered[0] if isinstance(b, Expr) else ((), b)
    quotient, rest = {}, {}
    for monomial, coefficient in terms(a).items():
        divisible = coefficient % leading_coefficient == 0
        if divisible and (others := _without(monomial, leader)) is not None:
            quotient[others] = coefficient // leading_coefficient
        else:
            rest[monomial] = coefficient
    partial = _polynomial(quotient)
    if partial == 0 or len(terms(b)) == 1:
        return partial, _polynomial(rest)
    further, remainder = divide(a - partial * b, b)
    return partial + further, remainder


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, or None if the division leaves a remainder."""
    quotient, rest = divide(a, b)
    return quotient if rest == 0 else None


# Bounds


@memoized
def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved, by replacing one atom after another with its bound."""
    if isinstance(dim, int):
        return dim >= 0
    if not isinstance(dim, Call) and all(
        coefficient > 0
        and all(isinstance(atom, Variable) or is_nonnegative(atom) for atom in monomial)
        for monomial, coefficient in dim.terms.items()
    ):
        return True
    bounded = [atom for atom in dim.atoms if type(atom) is not Symbol]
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
        case Index(extent=extent) | BoundedSymbol(extent=extent):
            return holds(extent - 1 if upper else 0)
        case Call(function="mod", args=(_, extent)):
            return holds(extent - 1 if upper else 0)
        case Call(function="floordiv", args=(a, b)):
            if not upper:
                at_zero = is_nonnegative(a) and holds(0)
                return at_zero or is_nonnegative(factor * (a - b + 1) + rest * b)
            if (limit := exact_quotient(rest, -factor)) is not None:
                return is_nonnegative(limit * b + b - 1 - a)
            return is_nonnegative(factor * a + rest * b)
        case Call(function="min" | "max" as function, args=args):
            return (any if upper == (function == "min") else all)(map(holds, args))
        case Call(function="broadcast", args=args):
            return all(map(holds, args)) or (not upper and holds(0))
    return False


# Floor division and remainders, simplified by the bounds of their operands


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
    for monomial, coefficient in a.ordered if isinstance(a, Expr) else terms(a).items():
        radix: Dim = math.gcd(coefficient, content)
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
    """For each `mod` among the atoms, `(mod, factor, rest)` with `dim == factor*mod + rest`."""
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
