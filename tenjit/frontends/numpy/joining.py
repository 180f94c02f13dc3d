"""Functions that join, split and repeat arrays."""

import itertools
import operator
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT64
from tenjit.frontends.decompositions import movement
from tenjit.frontends.decompositions.movement import remap
from tenjit.frontends.numpy.context import current, unsupported
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    along,
    as_array,
    as_axis,
    as_sequence,
    as_shape,
    as_tensor,
    flat_if_none,
    implements,
)
from tenjit.frontends.numpy.shaping import atleast_1d, atleast_2d, atleast_3d, expand_dims, moveaxis
from tenjit.frontends.numpy.values import Size, Traced, as_dim, call


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Traced:
    parts = [as_tensor(part) for part in arrays]
    if axis is None:
        parts, axis = [part.reshape((part.size,)) for part in parts], 0
    common = np.concatenate([np.zeros(1, part.dtype) for part in parts], dtype=dtype).dtype
    return Traced.owning(fn.concat([part.astype(common) for part in parts], operator.index(axis)))


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Traced:
    return concatenate([expand_dims(part, axis) for part in arrays], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Traced:
    parts = [atleast_1d(part) for part in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


FUNCTIONS[np.vstack] = lambda tup, *, dtype=None: concatenate(map(atleast_2d, tup), dtype=dtype)
FUNCTIONS[np.dstack] = lambda tup: concatenate(map(atleast_3d, tup), 2)
FUNCTIONS[np.column_stack] = lambda tup: concatenate(
    [x if x.ndim > 1 else atleast_2d(x).T for x in map(as_array, tup)], 1
)
FUNCTIONS[np.append] = lambda arr, values, axis=None: concatenate([arr, values], axis)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    x = as_array(ary)
    axis = as_axis(axis, x.ndim)
    if np.ndim(indices_or_sections):
        bounds = [0, *indices_or_sections, None]
    else:
        count, size = operator.index(indices_or_sections), x.memory.shape[axis]
        if count <= 0:
            raise ValueError("the number of sections must be larger than 0")
        ends = (n * (size // count) + dims.minimum(n, size % count) for n in range(count + 1))
        bounds = list(map(Size.of, ends))
    return [along(x, axis, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    if np.ndim(indices_or_sections):
        return array_split(ary, indices_or_sections, axis)
    count = operator.index(indices_or_sections)
    length, rest = divmod(np.shape(ary)[axis], count)
    if rest:
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, [n * length for n in range(1, count)], axis)


FUNCTIONS[np.hsplit] = lambda ary, indices_or_sections: split(
    ary, indices_or_sections, min(np.ndim(ary) - 1, 1)
)
FUNCTIONS[np.vsplit] = partial(split, axis=0)
FUNCTIONS[np.dsplit] = partial(split, axis=2)
FUNCTIONS[np.unstack] = lambda x, *, axis=0: tuple(moveaxis(x, axis, 0))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x, axis = flat_if_none(a, axis)
    if not np.ndim(repeats):
        return Traced.owning(movement.repeat_each(x, axis, as_dim(repeats)))
    counts = as_tensor(repeats, INT64).broadcast_to((x.shape[axis],))
    if (known := counts.constant) is not None:
        return Traced.owning(fn.take(x, as_tensor(np.arange(known.size).repeat(known)), axis))
    return Traced.owning(fn.take(x, movement.repeated_positions(counts), axis))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Traced:
    return Traced.owning(movement.tile(as_tensor(A), as_shape(reps)))


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    if as_array(a).memory.shape.count(0):
        return call(np.zeros, new_shape, as_array(a).dtype)
    count = Size.of(dims.product(as_shape(new_shape)))
    return as_array(a).take(call(np.arange, count), mode="wrap").reshape(new_shape)


def _wrapped(shift: Dim, size: Dim, position: Dim) -> Dim:
    return dims.mod(position + shift, size)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = as_array(a)
    if axis is None:
        return roll(x.flatten(), shift, 0).reshape(x.shape)
    amounts, axes = as_sequence(shift), as_sequence(axis)
    count = max(len(amounts), len(axes))
    amounts, axes = (items * count if len(items) == 1 else items for items in (amounts, axes))
    tensor = x.tensor
    for amount, named in zip(amounts, axes, strict=True):
        n = as_axis(named, x.ndim)
        size = tensor.shape[n]
        is_computed = isinstance(amount, Traced) and amount.memory.known is None
        if is_computed or current().depends_on_data(size):
            places = fn.iota(tensor.graph, size) - as_tensor(amount, INT64)
            tensor = fn.take(tensor, fn.modulo(places, places.like(size)), n)
        elif not current().equal(size, 0):
            ahead = dims.mod(-as_dim(amount), size)
            tensor = remap(tensor, n, size, partial(_wrapped, ahead, size))
    return Traced.owning(tensor)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, axis = flat_if_none(arr, axis)
    size = x.shape[axis]
    if isinstance(obj, int | np.integer | Size | Traced) and not np.ndim(obj):
        gone = fn.check_index(as_tensor(obj), size)
        x.graph.require_at_most(1, size, "cannot delete from an empty axis")
        places = fn.iota(x.graph, size - 1)
        return Traced.owning(fn.take(x, places + (places >= gone).astype(INT64), axis))
    keep = call(np.ones, operator.index(Size.of(size)), bool)
    keep[obj] = False
    return along(Traced.owning(x), axis, keep)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    if isinstance(obj, slice) or np.ndim(obj):
        raise unsupported("only an insertion at one position can be traced: use np.concatenate")
    tensor, axis = flat_if_none(arr, axis)
    x, size, place = Traced.owning(tensor), tensor.shape[axis], as_dim(obj)
    tensor.graph.require_at_most(dims.maximum(place, -place), size, f"no position {place} exists")
    new = as_tensor(values, x.dtype)
    new = new.unsqueeze(*range(x.ndim - new.rank)).move_axis(0, axis)
    new = new.broadcast_to((*tensor.shape[:axis], new.shape[axis], *tensor.shape[axis + 1 :]))
    before, after = tensor.slice(axis, None, place), tensor.slice(axis, place, None)
    return Traced.owning(fn.concat([before, new, after], axis))


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def join(item: Any, levels: int) -> Any:
        if levels != depth(item):
            raise ValueError("the lists must be nested to one depth")
        if not levels:
            return call(np.array, item, ndmin=depth(arrays))
        parts = [join(part, levels - 1) for part in item]
        rank = max(part.ndim for part in parts)
        return concatenate([call(np.array, part, ndmin=rank) for part in parts], -levels)

    return join(arrays, depth(arrays))


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Any:
    """Unrolled, like any loop."""
    axis = as_axis(axis, np.ndim(arr))
    x = moveaxis(arr, axis, -1)
    outer = tuple(map(operator.index, x.shape[:-1]))
    results = stack([func1d(x[place], *args, **kwargs) for place in np.ndindex(outer)])
    new = range(len(outer), len(outer) + results.ndim - 1)
    results = results.reshape((*outer, *results.shape[1:]))
    return moveaxis(results, list(new), list(range(axis, axis + len(new)))).copy()
