"""How a call of a function becomes a run of its graph, and back.

A call's *values* are the leaves of its arguments, followed by the arrays that it captures.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tenjit.dialect.dims import Dim, Symbol, Variable
from tenjit.dialect.types import Array
from tenjit.errors import InputError, UnsupportedError
from tenjit.frontends.numpy.context import value_of
from tenjit.jit import trees
from tenjit.jit.trees import Structure

#: Makes a leaf of the function's result from the graph's outputs and the call's values.
Result: TypeAlias = Callable[[Sequence[Array], Sequence[Any]], Any]


class Layout(NamedTuple):
    """What matters about the memory of arrays once a function writes to them."""

    #: Sets of values that are one array.
    aliases: frozenset[tuple[int, ...]] = frozenset()
    #: Values that are not row-major, so that a reshape may copy them.
    strided: frozenset[int] = frozenset()


def carrier(integer: int) -> Array:
    """Symbols are bound by shapes, so a symbolic `int` travels as the length of an empty array."""
    return np.empty((integer, 0), np.bool_)


@dataclass(frozen=True)
class Program:
    names: Sequence[str]
    #: The sizes of each leaf of the arguments.
    sizes: Sequence[tuple[Dim, ...]]
    #: Expressions in the symbols that must be 0, and what to say otherwise.
    conditions: Sequence[tuple[Dim, str]]
    #: For each input of the graph: a value, and what makes it an array if it is none.
    inputs: Sequence[tuple[int, Callable[[Any], Array] | None]]
    #: The values that the function writes to. Their new contents are the last outputs.
    updates: Sequence[int]
    #: Those of them that it writes to through a reshape.
    reshaped: Sequence[int]
    layout: Layout
    structure: Structure
    results: Sequence[Result]
    #: The outputs that `finish` reads, to make a number or to write an update back.
    consumed: Sequence[int]

    def fits(self, sizes: Sequence[tuple[int, ...]]) -> bool:
        bound: dict[Variable, int] = {}
        for expected, given in zip(self.sizes, sizes):
            for dim, size in zip(expected, given):
                if size != (bound.setdefault(dim, size) if isinstance(dim, Symbol) else dim):
                    return False
        return self.complaint(bound) is None

    def complaint(self, symbols: Mapping[Variable, int]) -> str | None:
        return next((text for zero, text in self.conditions if value_of(zero, symbols)), None)

    def layout_of(self, values: Sequence[Any]) -> Layout:
        """Raises if the function's writes to `values` could not have NumPy's meaning."""
        aliases = set()
        for target in self.updates:
            array, same = values[target], []
            if not isinstance(array, np.ndarray) or not array.flags.writeable:
                raise InputError(f"{self.names[target]!r} must be a writable array: it is updated")
            for place, other in enumerate(values):
                if place == target or not isinstance(other, np.ndarray):
                    continue
                if not np.may_share_memory(array, other):
                    continue
                if _is_same_memory(array, other):
                    same.append(place)
                elif place in self._used and np.shares_memory(array, other):
                    raise UnsupportedError(
                        f"{self.names[target]!r} is updated and partly overlaps "
                        f"{self.names[place]!r}: pass a copy of one"
                    )
            if same:
                aliases.add(tuple(sorted([target, *same])))
        strided = (place for place in self.reshaped if not values[place].flags.c_contiguous)
        return Layout(frozenset(aliases), frozenset(strided))

    @cached_property
    def _used(self) -> set[int]:
        return {*self.updates, *(place for place, _ in self.inputs)}

    @cached_property
    def _takes_values(self) -> bool:
        return list(self.inputs) == [(place, None) for place in range(len(self.names))]

    def arrays(self, values: Sequence[Any]) -> Sequence[Any]:
        """The graph's inputs."""
        if self._takes_values:
            return values
        return [convert(values[n]) if convert else values[n] for n, convert in self.inputs]

    def finish(self, outputs: Sequence[Array], values: Sequence[Any]) -> Any:
        """Write the updates back, and give what the function would return."""
        if self.updates:
            for target, content in zip(self.updates, outputs[-len(self.updates) :]):
                values[target][...] = content
        if self.structure is None:
            return self.results[0](outputs, values)
        leaves = [make(outputs, values) for make in self.results]
        if self.structure[0] is tuple and not any(self.structure[2]):
            return tuple(leaves)
        return trees.unflatten(self.structure, iter(leaves))


def _is_same_memory(a: Array, b: Array) -> bool:
    def place(x: Array) -> Any:
        return x.ctypes.data, x.dtype, x.shape, x.strides

    return a is b or place(a) == place(b)
