"""Chooses what to specialize a trace on, and logs why a function is compiled again.

A size starts as a constant, and becomes symbolic once it has taken enough different values.
"""

import logging
import reprlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tenjit.dialect.types import Array
from tenjit.errors import Error, InputError
from tenjit.jit.arguments import AbstractCall, AbstractValue, Parameters, StaticValue, abstractify
from tenjit.options import Options
from tenjit.runtime.inputs import is_on_gpu

#: A leaf of the arguments, and one of its axes.
LeafAxis: TypeAlias = tuple[int, int]

#: How many values make a size symbolic. An int gets one more, as it often picks among a few modes.
_THRESHOLDS = {"array": 2, "int": 3}
#: Among the values that a name has had, this marks one that keeps changing.
_VARIES = object()


#: An array's axes from the innermost in memory, each with the gap between its slices. It decides
#: whether a reshape is a view. Unlike the strides, a transpose's is the same at all sizes.
StridePattern = tuple[tuple[int, int], ...]


class MemoryLayout(NamedTuple):
    """How a call's arrays lie in memory, which matters once the function writes to them or compares
    their identities. Each number is a position among the call's values."""

    #: Sets of values that are one piece of memory.
    aliases: frozenset[tuple[int, ...]] = frozenset()
    #: Values that are not row-major, so that a reshape may copy them.
    strided: frozenset[int] = frozenset()
    #: Pairs of values that are one object.
    identical: frozenset[tuple[int, int]] = frozenset()
    #: For torch, in place of `strided`: each tensor that is not row-major, with its pattern.
    patterns: frozenset[tuple[int, StridePattern]] = frozenset()


def int_as_shape(integer: int) -> Array:
    """An empty array of length `integer`: a graph binds its symbols from shapes alone."""
    return np.empty((integer, 0), np.bool_)


@dataclass(frozen=True)
class TraceRequest:
    """The arguments to trace a function for, and which of their sizes are symbolic."""

    arguments: AbstractCall
    #: The name of each leaf of the arguments.
    names: Sequence[str]
    #: The sizes of each leaf, with a label for each that is symbolic.
    sizes: Sequence[tuple[int | str, ...]]
    #: The labels that the user chose.
    declared: frozenset[str] = frozenset()
    layout: MemoryLayout = field(default_factory=MemoryLayout)


class ValueHistory:
    """The values that each number or size has had, to tell which of them keep changing."""

    def __init__(self) -> None:
        self._seen: Callable[[Hashable], set[Hashable]] = lru_cache(1 << 14)(lambda name: set())

    def note(self, name: Hashable, value: Hashable, threshold: int) -> bool:
        """Record a value, and tell whether `name` has now had `threshold` different ones."""
        if _VARIES not in (seen := self._seen(name)):
            seen.add(value)
            if len(seen) >= threshold:
                seen.add(_VARIES)
        return _VARIES in seen

    def has_varied(self, name: str) -> bool:
        return _VARIES in self._seen(name)

    def expect_change(self, name: str) -> bool:
        """Treat `name` as one that keeps changing, and tell whether it was not already."""
        if is_news := bool(self._seen(name)) and not self.has_varied(name):
            self._seen(name).add(_VARIES)
        return is_news

    def changing(self, arguments: AbstractCall) -> set[LeafAxis]:
        """Record the sizes of a call, and return the axes that keep changing."""
        return {
            (leaf, axis)
            for leaf, aval in enumerate(arguments.avals)
            for axis, size in enumerate(aval.sizes)
            if self.note((leaf, axis), size, _THRESHOLDS[aval.role])
        }


def _abstractify_on_any_device(value: Any, static: bool = False) -> AbstractValue:
    """A tensor on a GPU is traced as the NumPy array that it could be copied to."""
    if static or not is_on_gpu(value):
        return abstractify(value, static)
    from tenjit.runtime.cuda_tensors import type_of

    return AbstractValue("array", *type_of(value))


class Specializer:
    """Makes a function's `TraceRequest`s, under the options `static`, `dynamic` and `dims`."""

    def __init__(self, function: Callable[..., Any], options: Options, snapshot: bool) -> None:
        abstract = abstractify if options.device == "cpu" else _abstractify_on_any_device
        self.parameters = Parameters(function, options.static, abstract)
        self._options, self._snapshot = options, snapshot
        labels = {label for axes in options.dynamic.values() for label in axes.values()}
        if unknown := options.dims.keys() - labels:
            raise Error(f"the option dims names {min(unknown)!r}, which dynamic gives to no axis")

    def static_request(self, arguments: AbstractCall) -> TraceRequest:
        names = self.parameters.leaf_names(arguments)
        return TraceRequest(arguments, names, [aval.sizes for aval in arguments.avals])

    def request(self, arguments: AbstractCall, changing: set[LeafAxis]) -> TraceRequest:
        """A request in which the `changing` axes and those in `dynamic` are symbolic."""
        names = self.parameters.leaf_names(arguments)
        declared = self._declared(arguments, names)
        # Axes of one size share a symbol: they usually have to, and the code is better for it.
        labels: dict[Hashable, str] = {
            arguments.avals[leaf].sizes[axis]: label for (leaf, axis), label in declared.items()
        }

        def choose(leaf: int, axis: int, size: int) -> int | str:
            if label := declared.get((leaf, axis)):
                pinned = self._options.dims.get(label)
                if pinned not in (None, size) and not self._snapshot:
                    raise InputError(f"{names[leaf]!r} must have {label} = {pinned}, got {size}")
                return label if pinned is None else int(pinned)
            if (leaf, axis) not in changing:
                return size
            if arguments.avals[leaf].role == "int":
                return f"{names[leaf]}.value"
            return labels.setdefault(size, f"{names[leaf]}.shape{axis}")

        sizes = [
            tuple(choose(leaf, axis, size) for axis, size in enumerate(aval.sizes))
            for leaf, aval in enumerate(arguments.avals)
        ]
        return TraceRequest(arguments, names, sizes, frozenset(declared.values()))

    def _declared(self, arguments: AbstractCall, names: list[str]) -> dict[LeafAxis, str]:
        """The label of each axis that the option `dynamic` names."""
        arrays = {names[n]: n for n, aval in enumerate(arguments.avals) if aval.role == "array"}
        objects = tuple(f"{n}." for n, aval in zip(names, arguments.avals) if aval.role == "object")
        declared = {}
        for name, axes in self._options.dynamic.items():
            if name not in arrays and name.startswith(objects):
                continue  # It is watched, and becomes symbolic when it keeps changing.
            if name not in arrays:
                raise Error(
                    f"the option dynamic names {name!r}: the arrays are {', '.join(arrays)}"
                )
            rank = len(arguments.avals[arrays[name]].sizes)
            for axis, label in axes.items():
                if not -rank <= axis < rank:
                    raise Error(
                        f"the option dynamic names axis {axis} of {name!r}, which has {rank}"
                    )
                declared[arrays[name], axis % rank] = label
        return declared


_log = logging.getLogger("tenjit")
_ROLES = {
    "array": "an array",
    "float": "a float",
    "scalar": "a NumPy scalar",
    "object": "an object",
}


class Compilation(NamedTuple):
    """What a function was compiled for."""

    arguments: AbstractCall
    #: What is compiled in of each captured name.
    captured: Mapping[str, Hashable]


def log_changes(
    origin: str, parameters: Parameters, earlier: Sequence[Compilation], now: Compilation
) -> None:
    """Log how `now` differs from the earlier compilation that is most like it."""
    if earlier and _log.isEnabledFor(logging.INFO):
        changes = min(([*_changes(parameters, x, now)] for x in reversed(earlier)), key=len)
        other = "the memory layout of its arguments, or other state that it depends on, changed"
        _log.info("compiling %s again: %s", origin, "; ".join(changes) or other)


def _changes(parameters: Parameters, old: Compilation, new: Compilation) -> Iterator[str]:
    names, before = (parameters.leaf_names(x.arguments) for x in (new, old))
    if names != before:
        yield f"the arguments were ({', '.join(before)}) and are ({', '.join(names)})"
    elif new.arguments[:2] != old.arguments[:2]:
        yield "the arguments come in other containers, or others of them by keyword"
    else:
        for name, was, now in zip(names, old.arguments.avals, new.arguments.avals):
            for aspect, *values in _aspects(was, now):
                yield f"the {aspect} of {name!r} changed from {values[0]} to {values[1]}"
    for name, content in new.captured.items():
        if (then := old.captured.get(name, content)) != content:
            shown = _show(then), _show(content)
            how = f" from {shown[0]} to {shown[1]}" if all(shown) and len({*shown}) > 1 else ""
            yield f"the captured {name or 'self'!r} changed{how}"
            break


def _aspects(was: AbstractValue, now: AbstractValue) -> Iterator[tuple[str, object, object]]:
    if was.role != now.role or was.role in ("int", "static"):
        yield from [("value", _value(was), _value(now))] if was != now else []
        return
    if was.type != now.type:  # A torch tensor's type is a dtype and a device.
        types = (x if isinstance(x, tuple) else (x,) for x in (was.type, now.type))
        yield from (x for x in zip(("dtype", "device"), *types) if x[1] != x[2])
    if was.sizes != now.sizes:
        yield "shape", was.sizes, now.sizes


def _value(aval: AbstractValue) -> str:
    return _ROLES.get(aval.role) or (str(aval.sizes[0]) if aval.sizes else _show(aval.type))


def _show(content: Any) -> str:
    match content:
        case StaticValue():
            return " ".join(reprlib.repr(content.value).split())
        case (np.dtype() as dtype, shape):
            return f"{dtype}{list(shape)}"
    return ""
