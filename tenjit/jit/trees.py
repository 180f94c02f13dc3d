"""Nested tuples, lists and dicts, as a hashable structure and a flat list of leaves."""

import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from tenjit.jit.numpy.stand_ins import original

#: None for a leaf, or a container's type, its keys if it has any, and its items' structures.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...]] | None"


def flatten(value: Any, leaves: list[Any], records: bool = False) -> Structure:
    """Append the leaves of `value`. With `records`, dataclasses count as containers too."""
    kind = type(value)
    if kind is np.ndarray:
        leaves.append(value)
        return None
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(kind, "_make")):
        keys, items = None, value
    elif kind is dict or kind is OrderedDict or _is_model_output(value):
        keys, items = tuple(value), value.values()
    elif records and (kind is SimpleNamespace or dataclasses.is_dataclass(kind)):
        keys = tuple(vars(value) if hasattr(value, "__dict__") else kind.__dataclass_fields__)
        kind, items = original(kind), [getattr(value, key) for key in keys]
    else:
        leaves.append(value)
        return None
    return kind, keys, tuple([flatten(item, leaves, records) for item in items])


def _is_model_output(value: Any) -> bool:
    """The records of `transformers` are dicts too, and are made from pairs as those are."""
    return isinstance(value, OrderedDict) and dataclasses.is_dataclass(value)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [unflatten(child, leaves) for child in children]
    if keys is None:
        return getattr(kind, "_make", kind)(items)
    if issubclass(kind, dict):
        return kind(zip(keys, items))
    record: Any = kind.__new__(kind)
    for key, item in zip(keys, items):
        object.__setattr__(record, key, item)
    return record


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
