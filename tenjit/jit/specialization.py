"""Decides which sizes of a call to make symbolic, and traces the function for them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from tenjit.compiler.options import Options
from tenjit.errors import Error, InputError, UnsupportedError
from tenjit.jit.arguments import Arguments, Parameters, Spec, spec_of
from tenjit.jit.numpy.captures import Captures
from tenjit.jit.numpy.tracing import Request, Tracing
from tenjit.runtime.inputs import is_on_gpu

#: A leaf of the arguments, and one of its axes.
Axis: TypeAlias = tuple[int, int]

#: How many values make a size symbolic. An int often picks one of a few modes, so it gets longer.
_PATIENCE = {"array": 2, "int": 3}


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


def _spec_on_any_device(value: Any, static: bool = False) -> Spec:
    """A tensor on a GPU is traced as the NumPy array that it could be copied to."""
    if static or not is_on_gpu(value):
        return spec_of(value, static)
    from tenjit.runtime.cuda.tensors import type_of

    return Spec("array", *type_of(value))


class Specializer:
    #: What traces a function for a request.
    tracing: Callable[[Request, Any], Any] = Tracing

    def __init__(self, function: Callable[..., Any], options: Options, snapshot: bool) -> None:
        specs = spec_of if options.device == "cpu" else _spec_on_any_device
        self.parameters = Parameters(function, options.static, specs)
        self._options, self._snapshot = options, snapshot
        labels = {label for axes in options.dynamic.values() for label in axes.values()}
        if unknown := options.dims.keys() - labels:
            raise Error(f"the option dims names {min(unknown)!r}, which dynamic gives to no axis")

    def trace(
        self, arguments: Arguments, values: Sequence[Any], captures: Captures, changing: set[Axis]
    ) -> tuple[Request, Tracing]:
        """Trace with as many of the `changing` axes symbolic as the function allows."""
        request = self.request(arguments, changing)
        try:
            tracing = self.tracing(request, captures)
        except Exception:
            if not changing:
                raise
            tracing = None  # Fixed sizes either work, or give the error that NumPy would.
        if tracing is None:
            return self.trace(arguments, values, captures, set())
        if tracing.pinned:
            free = {
                (n, axis) for n, axis in changing if request.sizes[n][axis] not in tracing.pinned
            }
            return self.trace(arguments, values, captures, free)
        # Once two arguments are known to be one, a trace can show that more about them matters.
        tried = set()
        while (layout := tracing.program.layout_of(values)) != request.layout:
            if layout in tried:
                raise UnsupportedError(
                    f"{tracing.origin} updates an argument only if it is not also another one: "
                    "pass a copy of one"
                )
            tried.add(layout)
            request = dataclasses.replace(request, layout=layout)
            tracing = self.tracing(request, captures)
        return request, tracing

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
        return Request(
            arguments, names, sizes, frozenset(declared.values()), snapshot=self._snapshot
        )

    def _declared(self, arguments: Arguments, names: list[str]) -> dict[Axis, str]:
        """The labels that the option `dynamic` gives."""
        arrays = {names[n]: n for n, spec in enumerate(arguments.specs) if spec.role == "array"}
        declared = {}
        for name, axes in self._options.dynamic.items():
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
