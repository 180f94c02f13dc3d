"""Nested tuples, lists and dicts, as a hashable structure and a flat list of leaves."""

import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

#: None for a leaf, or a container's type, its keys if it has any, and its items' structures.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...]] | None"


def flatten(value: Any, leaves: list[Any], by_reference: bool = False) -> Structure:
    """Append the leaves of `value`. With `by_reference`, lists and dicts are leaves too."""
    kind = type(value)
    if kind is np.ndarray or (by_reference and not issubclass(kind, tuple)):
        leaves.append(value)
        return None
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        keys, items = None, value
    elif kind is dict or kind is OrderedDict or _is_model_output(value):
        keys, items = tuple(value), value.values()
    else:
        leaves.append(value)
        return None
    return kind, keys, tuple([flatten(item, leaves, by_reference) for item in items])


def _is_model_output(value: Any) -> bool:
    """The records of `transformers` are dicts too, and are made from pairs as those are."""
    return issubclass(type(value), OrderedDict) and dataclasses.is_dataclass(value)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if keys is None:
        return getattr(kind, "_make", kind)(items)
    return kind(zip(keys, items))


def paths(structure: Structure, root: str) -> Iterator[str]:
    """A name for each leaf, such as `params.layers.0`."""
    if structure is None:
        yield root
        return
    kind, keys, children = structure
    for key, child in zip(keys or getattr(kind, "_fields", ()) or itertools.count(), children):
        yield from paths(child, f"{root}.{key}" if root else str(key))


def leaves_like(structure: Structure, value: Any) -> Iterator[Any]:
    """The parts of `value` that stand where the leaves do. `ValueError` if it has another form."""
    if structure is None:
        yield value
        return
    _, keys, children = structure
    if keys is not None and isinstance(value, dict) and value.keys() == set(keys):
        value = [value[key] for key in keys]
    elif keys is not None or not isinstance(value, list | tuple):
        raise ValueError
    for child, item in zip(children, value, strict=True):
        yield from leaves_like(child, item)
