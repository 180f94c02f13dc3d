"""Finds groups that differ only in the names of their symbols, so that they can share a kernel.

Equal layers have equal groups, except where a size depends on data: then each layer has a symbol of
its own for it.
"""

import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tenjit.dialect.dims import BoundedSymbol, Expr, Symbol
from tenjit.dialect.groups import Group

#: A variable in a formula, as opposed to a function.
_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")


class Form(NamedTuple):
    #: Equal for groups that become equal if each's `symbols` are replaced, in order, by the same.
    key: Hashable
    symbols: tuple[Symbol, ...]


def form_of(group: Group, renamable: Mapping[str, Symbol]) -> Form | None:
    """None if the group has none of the `renamable` symbols, which are given by their names."""
    # Code may rely on a bounded symbol's extent, whose symbols the key would not show.
    has_bounds = any(isinstance(symbol, BoundedSymbol) for symbol in group.symbols)
    if has_bounds or not any(symbol.name in renamable for symbol in group.symbols):
        return None
    numbers: dict[str, int] = {}

    def rename(name: re.Match[str]) -> str:
        return f"${numbers.setdefault(name[0], len(numbers))}" if name[0] in renamable else name[0]

    def spell(value: Any) -> Hashable:
        match value:
            case Expr():
                return _NAME.sub(rename, str(value))
            case tuple():
                return tuple(map(spell, value))
            case np.ndarray():
                return value.tobytes()
            case float():
                return np.float64(value).tobytes()  # 0.0 is not -0.0.
        return value

    tensors = [*group.inputs, *group.members]
    number = {tensor: n for n, tensor in enumerate(tensors)}
    types = tuple((tensor.dtype, tensor.shape) for tensor in tensors)
    body = tuple(
        (member.op.name, *vars(member.op).values(), *map(number.get, member.operands))
        for member in group.members
    )
    key = spell((types, body, group.domain, *((number[t], at) for t, at in group.stores)))
    return Form(key, tuple(renamable[name] for name in numbers))
