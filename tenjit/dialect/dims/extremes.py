"""`min`, `max` and `broadcast`."""

from collections.abc import Iterable

from tenjit.dialect.dims.bounds import is_nonnegative
from tenjit.dialect.dims.hinges import flattened
from tenjit.dialect.dims.polynomials import Call, Dim, Function, key_of, memoized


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
