"""The arguments of a call: their flat list of leaves, and the cache key that they make.

As in JAX, nested tuples, lists and dicts are flattened to a `TreeDef` and leaves, and each leaf is
reduced to an `AbstractValue`, which is all that a compilation may depend on.
"""

import dataclasses
import inspect
import itertools
import operator
from collections import OrderedDict, UserDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tenjit.errors import Error, InputError, UnsupportedError
from tenjit.frontends.numpy.quantized_array import QuantizedArray

#: None for a leaf, or a container's type, its keys if it has any, and its items' structures.
TreeDef: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[TreeDef, ...]] | None"


def tree_flatten(value: Any, leaves: list[Any], by_reference: bool = False) -> TreeDef:
    """Append the leaves of `value` to `leaves`, and return its structure. With `by_reference`,
    lists and dicts are leaves too."""
    kind = type(value)
    if kind is np.ndarray or (by_reference and not issubclass(kind, tuple)):
        leaves.append(value)
        return None
    if kind is tuple or kind is list or is_named_tuple(kind):
        keys, items = None, value
    elif kind is dict or kind is OrderedDict or _is_transformers_dict(value):
        keys, items = tuple(value), value.values()
    else:
        leaves.append(value)
        return None
    return kind, keys, tuple([tree_flatten(item, leaves, by_reference) for item in items])


def _flatten_argument(value: Any, leaves: list[Any], by_reference: bool) -> TreeDef:
    """An argument that contains itself, or nests too deeply, is one leaf, as an object is."""
    count = len(leaves)
    try:
        return tree_flatten(value, leaves, by_reference)
    except RecursionError:
        leaves[count:] = [value]
        return None


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_make")


def _is_transformers_dict(value: Any) -> bool:
    """Whether it is a `ModelOutput`, or a tokenizer's tensors. Both are built as a dict is."""
    if issubclass(kind := type(value), UserDict) and kind.__module__.startswith("transformers."):
        return all(type(item).__module__.startswith("torch") for item in value.values())
    return issubclass(kind, OrderedDict) and dataclasses.is_dataclass(value)


def tree_unflatten(structure: TreeDef, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [tree_unflatten(child, leaves) for child in children]
    if keys is None:
        return getattr(kind, "_make", kind)(items)
    return kind(zip(keys, items))


def tree_paths(structure: TreeDef, root: str) -> Iterator[str]:
    """A name for each leaf, such as `params.layers.0`."""
    if structure is None:
        yield root
        return
    kind, keys, children = structure
    for key, child in zip(keys or getattr(kind, "_fields", ()) or itertools.count(), children):
        yield from tree_paths(child, f"{root}.{key}" if root else str(key))


def leaves_like(structure: TreeDef, value: Any) -> Iterator[Any]:
    """The parts of `value` at the leaves of `structure`. A mismatch is a `ValueError`."""
    if structure is None:
        yield value
        return
    _, keys, children = structure
    if keys is not None and isinstance(value, dict | UserDict) and value.keys() == set(keys):
        value = [value[key] for key in keys]
    elif keys is not None or not isinstance(value, list | tuple):
        raise ValueError
    for child, item in zip(children, value, strict=True):
        yield from leaves_like(child, item)


ARRAYS = (np.ndarray, np.memmap)
#: An integer in this range can become a symbol.
SYMBOLIC_INTEGERS = range(1 << 31)

_VALUES = (
    *(type(None), type(...), str, bytes, int, float, complex, range, slice, set, frozenset),
    *(Enum, np.dtype, np.generic),
)


class StaticValue:
    """A hashable value that is compiled in. Unlike `==`, it tells `0.0` from `-0.0` and `0`."""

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
            return tuple(map(StaticValue, value))
        if isinstance(value, set):
            return frozenset(value)
        return value if isinstance(value, _VALUES) else id(value)  # type: ignore[return-value]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticValue) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class AbstractValue(NamedTuple):
    """What a compilation knows of one leaf of the arguments.

    A "scalar" is NumPy's or a `complex`, and a "float" and an "int" are Python's. An "object" is
    any other value, such as `self` or a function. It is guarded as captured state is.
    """

    role: Literal["array", "scalar", "float", "int", "static", "object"]
    #: The dtype of an array or a NumPy scalar, or a `StaticValue`.
    type: Any = None
    #: The shape of an array, or the value of an int. These are what may become symbolic.
    sizes: tuple[int, ...] = ()


def abstractify(value: Any, static: bool = False) -> AbstractValue:
    kind = type(value)
    if static and isinstance(value, (*_VALUES, *ARRAYS)):
        return AbstractValue("static", StaticValue(value))
    if kind in ARRAYS:
        return AbstractValue("array", value.dtype, value.shape)
    if kind is float:
        return AbstractValue("float")
    if kind is complex:
        return AbstractValue("scalar", complex)
    if kind is int and value in SYMBOLIC_INTEGERS:
        return AbstractValue("int", None, (value,))
    if isinstance(value, np.generic) and not isinstance(value, np.flexible):
        return AbstractValue("scalar", value.dtype)
    if isinstance(value, _VALUES):
        return AbstractValue("static", StaticValue(value))
    if hasattr(kind, "__array__") and not isinstance(value, type | QuantizedArray):
        raise UnsupportedError(f"cannot trace a {kind.__name__}: pass np.asarray() of it")
    return AbstractValue("object")


class AbstractCall(NamedTuple):
    """The arguments of a call without their run-time values."""

    #: The structure of each argument, those given by keyword last.
    structures: tuple[TreeDef, ...]
    keywords: tuple[str, ...]
    avals: tuple[AbstractValue, ...]

    def objects(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaf for leaf, aval in zip(leaves, self.avals) if aval.role == "object"]

    def without_sizes(self) -> Hashable:
        """The cache key: calls that share it differ at most in what may become symbolic."""
        avals = tuple((aval.role, aval.type, len(aval.sizes)) for aval in self.avals)
        return self.structures, self.keywords, avals


_NUMBERS = frozenset([float, complex, *(np.dtype(code).type for code in "?bBhHiIlLefdFD")])
_LITERALS = frozenset([int, bool, str, type(None)])


def fast_key(values: Iterable[Any], key: list[Any], leaves: list[Any], by_reference: bool) -> None:
    """Append a call's cache key to `key` and its leaves to `leaves`, faster than `split` would.

    This is the hot path. The key can be trusted only for calls where `is_fast_key_exact` holds.
    """
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            key += value.shape, value.dtype
        elif kind in _LITERALS:
            key += kind, value
        elif kind is tuple or (kind is list and not by_reference):
            key += kind, len(value)
            fast_key(value, key, leaves, by_reference)
            continue
        elif kind is dict and not by_reference:
            key += kind, tuple(value)
            fast_key(value.values(), key, leaves, by_reference)
            continue
        else:
            key.append(kind)
        leaves.append(value)


def is_fast_key_exact(
    arguments: AbstractCall, leaves: Sequence[Any], fast_leaves: Sequence[Any]
) -> bool:
    """Whether `fast_key` found the same leaves as `split`, and its key holds all that is compiled
    in. Calls with an equal key then have an equal `AbstractCall`."""

    def is_keyed(leaf: Any, aval: AbstractValue) -> bool:
        if type(leaf) is np.ndarray or type(leaf) in _NUMBERS:
            return aval.role != "static"
        return type(leaf) in _LITERALS or aval.role == "object"

    same = len(leaves) == len(fast_leaves) and all(map(operator.is_, leaves, fast_leaves))
    return same and all(map(is_keyed, leaves, arguments.avals))


class Parameters:
    """A function's parameters, which name the arguments of a call and say which are static."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: Collection[str],
        abstractify: Callable[..., AbstractValue] = abstractify,
    ) -> None:
        self.abstractify = abstractify
        try:
            declared = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some builtins have no signature.
            declared = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        self._positional = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.keywords = [
            p.name for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        ]
        self._rest = next((p.name for p in declared if p.kind is p.VAR_POSITIONAL), "args")
        self._static = frozenset(static)
        self._defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        open_ended = any(p.kind is p.VAR_KEYWORD for p in declared)
        if not open_ended and (unknown := self._static - {p.name for p in declared}):
            raise Error(f"the option static names {min(unknown)!r}, which is not a parameter")

    def names(self, positional: int, keywords: Collection[str]) -> list[str]:
        rest = (f"{self._rest}.{n}" for n in range(positional - len(self._positional)))
        return [*self._positional[:positional], *rest, *keywords]

    def argument_names(self, arguments: AbstractCall) -> list[str]:
        return self.names(len(arguments.structures) - len(arguments.keywords), arguments.keywords)

    def leaf_names(self, arguments: AbstractCall) -> list[str]:
        named = zip(arguments.structures, self.argument_names(arguments))
        return [path for structure, name in named for path in tree_paths(structure, name)]

    def match(
        self, arguments: AbstractCall, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Any]:
        """The leaves of a call to a `Model` that was compiled for `arguments`.

        Arguments may come by position or by name, and those that are compiled in may be left out.
        The model checks arrays and floats itself.
        """
        expected = self.argument_names(arguments)
        names = self.names(len(args), kwargs)
        given = dict(zip(names, (*args, *kwargs.values())))
        if len(given) < len(names) or given.keys() - expected:
            raise InputError(f"the model takes ({', '.join(expected)}), got ({', '.join(names)})")
        leaves: list[Any] = []
        for name, structure in zip(expected, arguments.structures):
            aval = arguments.avals[len(leaves)] if structure is None else None
            if name in given or name in self._defaults:
                value = given.get(name, self._defaults.get(name))
            elif aval and aval.role in ("static", "int"):
                value = aval.type.value if aval.role == "static" else aval.sizes[0]
            else:
                raise InputError(f"the argument {name!r} is missing")
            try:
                leaves += leaves_like(structure, value)
            except ValueError:
                parts = ", ".join(tree_paths(structure, name))
                raise InputError(f"the argument {name!r} must hold exactly {parts}") from None
        return leaves

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], by_reference: bool = False
    ) -> tuple[AbstractCall, list[Any]]:
        """Split a call into its abstract form and its leaves."""
        leaves: list[Any] = []
        given = (*args, *kwargs.values())
        structures = tuple([_flatten_argument(value, leaves, by_reference) for value in given])
        if self._static:
            names = self.leaf_names(AbstractCall(structures, tuple(kwargs), ()))
            static = (name.partition(".")[0] in self._static for name in names)
            avals = tuple(map(self.abstractify, leaves, static))
        else:
            avals = tuple(map(self.abstractify, leaves))
        return AbstractCall(structures, tuple(kwargs), avals), leaves
