"""Decides which sizes of a call to make symbolic."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from tenjit.errors import Error, InputError
from tenjit.jit.arguments import Arguments, Parameters, Spec, spec_of
from tenjit.jit.numpy.program import Layout
from tenjit.options import Options
from tenjit.runtime.inputs import is_on_gpu

#: A leaf of the arguments, and one of its axes.
Axis: TypeAlias = tuple[int, int]

#: How many values make a size symbolic. An int often picks one of a few modes, so it gets longer.
_PATIENCE = {"array": 2, "int": 3}


_Value = TypeVar("_Value")


def remember(cache: dict[Any, _Value], key: Hashable, value: _Value, limit: int) -> _Value:
    if key not in cache and len(cache) >= limit:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value


@dataclass(frozen=True)
class Request:
    """What to trace a function for."""

    arguments: Arguments
    #: The name of each leaf of the arguments.
    names: Sequence[str]
    #: The sizes of each leaf, with a label for each that is symbolic.
    sizes: Sequence[tuple[int | str, ...]]
    #: The labels that the user chose.
    declared: frozenset[str] = frozenset()
    layout: Layout = field(default_factory=Layout)


class History:
    """The sizes seen so far in calls that differ in nothing else."""

    def __init__(self) -> None:
        self._seen: dict[Axis, set[int]] = defaultdict(set)

    def changing(self, arguments: Arguments) -> set[Axis]:
        """Note the sizes of a call, and tell which axes keep changing."""
        found = set()
        for leaf, spec in enumerate(arguments.specs):
            for axis, size in enumerate(spec.sizes):
                seen = self._seen[leaf, axis]
                if len(seen) < _PATIENCE[spec.role]:
                    seen.add(size)
                if len(seen) == _PATIENCE[spec.role]:
                    found.add((leaf, axis))
        return found


class CapturedHistory:
    """The values that each captured number or size has had, by its name."""

    def __init__(self) -> None:
        #: None once it has had enough.
        self._seen: dict[str, set[Hashable] | None] = {}

    def note(self, name: str, value: Hashable, patience: int) -> bool:
        """Whether it keeps changing."""
        if (seen := self._seen.get(name, set())) is not None:
            seen = seen | {value}
            remember(self._seen, name, seen if len(seen) < patience else None, 1 << 14)
        return self.has_varied(name)

    def has_varied(self, name: str) -> bool:
        return self._seen.get(name, ()) is None

    def expect_change(self, name: str) -> bool:
        """Whether that is news."""
        if is_news := bool(self._seen.get(name)):
            self._seen[name] = None
        return is_news


def _spec_on_any_device(value: Any, static: bool = False) -> Spec:
    """A tensor on a GPU is traced as the NumPy array that it could be copied to."""
    if static or not is_on_gpu(value):
        return spec_of(value, static)
    from tenjit.runtime.cuda.tensors import type_of

    return Spec("array", *type_of(value))


class Specializer:
    def __init__(self, function: Callable[..., Any], options: Options, snapshot: bool) -> None:
        specs = spec_of if options.device == "cpu" else _spec_on_any_device
        self.parameters = Parameters(function, options.static, specs)
        self._options, self._snapshot = options, snapshot
        labels = {label for axes in options.dynamic.values() for label in axes.values()}
        if unknown := options.dims.keys() - labels:
            raise Error(f"the option dims names {min(unknown)!r}, which dynamic gives to no axis")

    def fixed_request(self, arguments: Arguments) -> Request:
        names = self.parameters.leaf_names(arguments)
        return Request(arguments, names, [spec.sizes for spec in arguments.specs])

    def request(self, arguments: Arguments, changing: set[Axis]) -> Request:
        names = self.parameters.leaf_names(arguments)
        declared = self._declared(arguments, names)
        # Axes of one size share a symbol: they usually have to, and the code is better for it.
        labels: dict[Hashable, str] = {
            arguments.specs[leaf].sizes[axis]: label for (leaf, axis), label in declared.items()
        }

        def choose(leaf: int, axis: int, size: int) -> int | str:
            if label := declared.get((leaf, axis)):
                pinned = self._options.dims.get(label)
                if pinned not in (None, size) and not self._snapshot:
                    raise InputError(f"{names[leaf]!r} must have {label} = {pinned}, got {size}")
                return label if pinned is None else int(pinned)
            if (leaf, axis) not in changing:
                return size
            if arguments.specs[leaf].role == "int":
                return f"{names[leaf]}.value"
            return labels.setdefault(size, f"{names[leaf]}.shape{axis}")

        sizes = [
            tuple(choose(leaf, axis, size) for axis, size in enumerate(spec.sizes))
            for leaf, spec in enumerate(arguments.specs)
        ]
        return Request(arguments, names, sizes, frozenset(declared.values()))

    def _declared(self, arguments: Arguments, names: list[str]) -> dict[Axis, str]:
        """The labels that the option `dynamic` gives."""
        arrays = {names[n]: n for n, spec in enumerate(arguments.specs) if spec.role == "array"}
        objects = tuple(f"{n}." for n, spec in zip(names, arguments.specs) if spec.role == "object")
        declared = {}
        for name, axes in self._options.dynamic.items():
            if name not in arrays and name.startswith(objects):
                continue  # It is watched, and becomes symbolic when it keeps changing.
            if name not in arrays:
                raise Error(
                    f"the option dynamic names {name!r}: the arrays are {', '.join(arrays)}"
                )
            rank = len(arguments.specs[arrays[name]].sizes)
            for axis, label in axes.items():
                if not -rank <= axis < rank:
                    raise Error(
                        f"the option dynamic names axis {axis} of {name!r}, which has {rank}"
                    )
                declared[arrays[name], axis % rank] = label
        return declared
