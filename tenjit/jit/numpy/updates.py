"""Which elements of a real array a function has written, so that only those are written back."""

import operator
from collections.abc import Hashable
from typing import Any

import numpy as np

from tenjit.dialect.types import Array
from tenjit.frontends.numpy.memory import Buffer, Origin, Patch
from tenjit.frontends.numpy.values import Size, Traced
from tenjit.jit.numpy import library

#: A write of every element.
WHOLE = "whole"
#: Past this many separate writes to one array, the changed elements are found by comparing.
_MOST_PATCHES = 64


def write_changed(target: Array, new: Array, old: Array) -> None:
    bits = f"u{new.itemsize}"
    np.copyto(target, new, where=new.view(bits) != old.view(bits))


def write_masked(target: Array, mask: Array, new: Array) -> None:
    np.copyto(target, new, where=mask.reshape(mask.shape + (1,) * (new.ndim - mask.ndim)))


def distinct_patches(buffer: Buffer) -> list[Any]:
    """The last write to each region, in order. Empty if they cannot all be repeated."""
    regions = [patch and _region(patch, buffer) for patch in buffer.writes]
    if WHOLE in regions:
        return [WHOLE]
    patches: dict[Hashable, Any] = {}
    for region, patch in zip(regions, buffer.writes):
        patches.pop(region, None)
        patches[region] = patch
    return [*patches.values()] if all(regions) and len(patches) <= _MOST_PATCHES else []


def _region(patch: Patch, buffer: Buffer) -> Hashable:
    """Equal for writes to the same elements. None if the write cannot be repeated."""
    key = () if patch.is_masked else patch.key
    is_whole = all(
        entry is ... or (type(entry) is slice and _signature(entry) == _signature(slice(None)))
        for entry in key
    )
    if patch.target.memory is buffer and is_whole and not patch.is_masked:
        return WHOLE
    path, view = [], patch.target
    while view.memory is not buffer:
        origin = view.origin
        if not isinstance(origin, Origin):
            return None
        arguments = [*origin.args, *origin.kwargs.values()]
        parent = next(
            (x for x in arguments if isinstance(x, Traced) and x.memory.buffer is buffer), None
        )
        if parent is None:
            return None
        path.append(
            (
                origin.function,
                origin.item,
                *origin.kwargs,
                _signature([x for x in arguments if x is not parent]),
            )
        )
        view = parent
    if len(path) == 1 and is_whole and path[0][0] is operator.getitem and not patch.is_masked:
        key = patch.target.origin.args[1]
        return (), _signature(key if type(key) is tuple else (key,))
    return tuple(path), _signature(patch.key)


def _signature(value: Any) -> Any:
    if type(value) is slice:
        return slice, _signature((value.start, value.stop, value.step))
    if type(value) in (list, tuple):
        return tuple(map(_signature, value))
    if isinstance(value, Size):
        return Size, value.dim
    return (type(value), value) if library.is_constant(value) else id(value)
