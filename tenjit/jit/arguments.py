"""The arguments of a call, and what of them selects a compilation."""

import inspect
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np

from tenjit.errors import Error, InputError, UnsupportedError
from tenjit.frontends.numpy.quantized_array import QuantizedArray
from tenjit.jit import trees
from tenjit.jit.trees import Structure

ARRAYS = (np.ndarray, np.memmap)
#: An integer in this range can become a symbol.
SYMBOLIC_INTEGERS = range(1 << 31)

_VALUES = (
    *(type(None), type(...), str, bytes, int, float, complex, range, slice, set, frozenset),
    *(Enum, np.dtype, np.generic),
)


class Fixed:
    """A value that is compiled in. Unlike Python, this tells `0.0` from `-0.0`, and from `0`."""

    def __init__(self, value: Any) -> None:
        self.value = value.copy() if isinstance(value, np.ndarray | set) else value
        self._key = type(value), self._identity(value)

    @staticmethod
    def _identity(value: Any) -> Hashable:
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, float | complex | slice):
            return repr(value)
        if type(value) is tuple:
            return tuple(map(Fixed, value))
        if isinstance(value, set):
            return frozenset(value)
        return value if isinstance(value, _VALUES) else id(value)  # type: ignore[return-value]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Spec(NamedTuple):
    """What a compilation knows of one leaf of the arguments.

    An "object" is any other kind of value, such as `self` or a function. It counts as captured.
    """

    role: Literal["array", "scalar", "float", "int", "fixed", "object"]
    #: The dtype of an array or a NumPy scalar, or the `Fixed` value.
    type: Any = None
    #: The shape of an array, or the value of an int. These are what may become symbolic.
    sizes: tuple[int, ...] = ()


def spec_of(value: Any, static: bool = False) -> Spec:
    kind = type(value)
    if static and isinstance(value, (*_VALUES, *ARRAYS)):
        return Spec("fixed", Fixed(value))
    if kind in ARRAYS:
        return Spec("array", value.dtype, value.shape)
    if kind is float:
        return Spec("float")
    if kind is int and value in SYMBOLIC_INTEGERS:
        return Spec("int", None, (value,))
    if isinstance(value, np.generic) and not isinstance(value, np.flexible):
        return Spec("scalar", value.dtype)
    if isinstance(value, _VALUES):
        return Spec("fixed", Fixed(value))
    if hasattr(kind, "__array__") and not isinstance(value, type | QuantizedArray):
        raise UnsupportedError(f"cannot trace a {kind.__name__}: pass np.asarray() of it")
    return Spec("object")


class Arguments(NamedTuple):
    """A call without its run-time values."""

    #: The structure of each argument, those given by keyword last.
    structures: tuple[Structure, ...]
    keywords: tuple[str, ...]
    specs: tuple[Spec, ...]

    def objects(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaf for leaf, spec in zip(leaves, self.specs) if spec.role == "object"]

    def without_sizes(self) -> Hashable:
        specs = tuple((spec.role, spec.type, len(spec.sizes)) for spec in self.specs)
        return self.structures, self.keywords, specs


_NUMBERS = frozenset([float, *(np.dtype(code).type for code in "?bBhHiIlLefd")])
_LITERALS = frozenset([int, bool, str, type(None)])


def quick_key(values: Iterable[Any], key: list[Any], leaves: list[Any], by_reference: bool) -> None:
    """A quick `split`. If `has_quick_key`, calls with equal keys have equal `Arguments`."""
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            key += value.shape, value.dtype
        elif kind in _LITERALS:
            key += kind, value
        elif kind is tuple or (kind is list and not by_reference):
            key += kind, len(value)
            quick_key(value, key, leaves, by_reference)
            continue
        elif kind is dict and not by_reference:
            key += kind, tuple(value)
            quick_key(value.values(), key, leaves, by_reference)
            continue
        else:
            key.append(kind)
        leaves.append(value)


def has_quick_key(arguments: Arguments, leaves: Sequence[Any], quick: Sequence[Any]) -> bool:
    """Whether `quick_key` found a call's leaves, and all of them that is compiled in."""

    def is_keyed(leaf: Any, spec: Spec) -> bool:
        if type(leaf) is np.ndarray or type(leaf) in _NUMBERS:
            return spec.role != "fixed"
        return type(leaf) in _LITERALS or spec.role == "object"

    same = len(leaves) == len(quick) and all(map(operator.is_, leaves, quick))
    return same and all(map(is_keyed, leaves, arguments.specs))


class Parameters:
    """A function's parameters, as far as calls have to be matched to them."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: Collection[str],
        spec_of: Callable[..., Spec] = spec_of,
    ) -> None:
        self.spec_of = spec_of
        try:
            declared = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some builtins have no signature.
            declared = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        self._positional = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._rest = next((p.name for p in declared if p.kind is p.VAR_POSITIONAL), "args")
        self._static = frozenset(static)
        self._defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        open_ended = any(p.kind is p.VAR_KEYWORD for p in declared)
        if not open_ended and (unknown := self._static - {p.name for p in declared}):
            raise Error(f"the option static names {min(unknown)!r}, which is not a parameter")

    def names(self, positional: int, keywords: Collection[str]) -> list[str]:
        rest = (f"{self._rest}.{n}" for n in range(positional - len(self._positional)))
        return [*self._positional[:positional], *rest, *keywords]

    def argument_names(self, arguments: Arguments) -> list[str]:
        return self.names(len(arguments.structures) - len(arguments.keywords), arguments.keywords)

    def leaf_names(self, arguments: Arguments) -> list[str]:
        named = zip(arguments.structures, self.argument_names(arguments))
        return [path for structure, name in named for path in trees.paths(structure, name)]

    def match(
        self, arguments: Arguments, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        """The leaves of a call that must have the form `arguments`, by position or by name.

        The model checks arrays and floats itself. What is compiled in may be left out.
        """
        expected = self.argument_names(arguments)
        names = self.names(len(args), kwargs)
        given = dict(zip(names, (*args, *kwargs.values())))
        if len(given) < len(names) or given.keys() - expected:
            raise InputError(f"the model takes ({', '.join(expected)}), got ({', '.join(names)})")
        leaves: list[Any] = []
        for name, structure in zip(expected, arguments.structures):
            spec = arguments.specs[len(leaves)] if structure is None else None
            if name in given or name in self._defaults:
                value = given.get(name, self._defaults.get(name))
            elif spec and spec.role in ("fixed", "int"):
                value = spec.type.value if spec.role == "fixed" else spec.sizes[0]
            else:
                raise InputError(f"the argument {name!r} is missing")
            try:
                leaves += trees.leaves_like(structure, value)
            except ValueError:
                parts = ", ".join(trees.paths(structure, name))
                raise InputError(f"the argument {name!r} must hold exactly {parts}") from None
        return leaves

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], by_reference: bool = False
    ) -> tuple[Arguments, list[Any]]:
        """The form of a call, and its leaves."""
        leaves: list[Any] = []
        structures = tuple(
            [trees.flatten(value, leaves, by_reference) for value in (*args, *kwargs.values())]
        )
        if not self._static:
            return Arguments(structures, tuple(kwargs), tuple(map(self.spec_of, leaves))), leaves
        names = self.leaf_names(Arguments(structures, tuple(kwargs), ()))
        static = (name.partition(".")[0] in self._static for name in names)
        specs = tuple(map(self.spec_of, leaves, static))
        return Arguments(structures, tuple(kwargs), specs), leaves
