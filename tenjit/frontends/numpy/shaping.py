"""Functions that rearrange, join and split arrays."""

import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect import indexing as maps
from tenjit.dialect.dims import Shape
from tenjit.frontends.numpy.context import current, unsupported
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_array,
    as_axes,
    as_axis,
    as_sequence,
    as_shape,
    as_tensor,
    expect,
    implements,
)
from tenjit.frontends.numpy.values import Kind, Size, Traced, as_dim, call

FUNCTIONS[np.shape] = lambda a: as_array(a).shape
FUNCTIONS[np.ndim] = lambda a: as_array(a).ndim
FUNCTIONS[np.size] = lambda a, axis=None: as_array(a).size if axis is None else np.shape(a)[axis]
FUNCTIONS[np.isscalar] = lambda x: (
    isinstance(x, Size) or getattr(x, "kind", Kind.ARRAY) != Kind.ARRAY
)
FUNCTIONS[np.real] = lambda val: val


def _along(x: Traced, axis: int, entry: Any) -> Any:
    return x[(*[slice(None)] * axis, entry)]


def _reshaped(x: Traced, shape: Shape, needs_contiguous: bool) -> Traced:
    """A view where NumPy's certainly is one. Otherwise it may be either, and is marked so."""
    if needs_contiguous and not x.memory.contiguous:
        result = Traced.owning(x.tensor.reshape(shape))
        if x.kind is Kind.ARRAY:
            result.memory.buffer.may_alias(x.memory.buffer)
        return result
    x.memory.buffer.reshaped |= needs_contiguous
    return x.viewed(lambda whole: whole.reshape(shape), _reshape_back, contiguous=True)


def _reshape_back(whole: Tensor, part: Tensor) -> Tensor:
    return part.reshape(whole.shape)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    expect("order", order, "C", "F")
    x, target = as_array(a), as_shape(shape)
    if order == "F":
        return reshape(x.T, tuple(map(Size.of, target[::-1]))).T
    old, new = ([size for size in sizes if size != 1] for sizes in (x.memory.shape, target))
    return _reshaped(x, target, needs_contiguous=len(old) > 1 and old != new)


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Traced:
    expect("order", order, "C", "F")
    x = as_array(a) if order == "C" else as_array(a).T
    return _reshaped(x, (dims.product(x.memory.shape),), needs_contiguous=True)


@implements(np.ndarray.flatten)
def flatten(a: Any, order: str = "C") -> Traced:
    return Traced.owning(ravel(Traced.owning(a.tensor), order).tensor)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Traced:
    x = call(np.asarray, a, dtype)
    return _reshaped(x, x.memory.shape or (1,), needs_contiguous=True)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Traced:
    x = as_array(a)
    order = [
        as_axis(n, x.ndim) for n in (range(x.ndim)[::-1] if axes is None else as_sequence(axes))
    ]
    back = sorted(range(len(order)), key=order.__getitem__)
    return x.viewed(
        lambda whole: whole.transpose(order),
        lambda _, part: part.transpose(back),
        contiguous=order == sorted(order),
    )


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Traced:
    x = as_array(a)
    first, second = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(n, n) for n in range(x.ndim)])


FUNCTIONS[np.matrix_transpose] = lambda x: swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Traced:
    x = as_array(a)
    moved, places = ([as_axis(n, x.ndim) for n in as_sequence(s)] for s in (source, destination))
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Traced:
    x = as_array(a)
    ones = (n for n, size in enumerate(x.shape) if size == 1)
    axes = tuple(ones) if axis is None else as_axes(axis, x.ndim)
    return x.viewed(lambda whole: whole.squeeze(*axes), _reshape_back, contiguous=True)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Traced:
    axes = [operator.index(n) for n in as_sequence(axis)]
    return as_array(a).viewed(lambda whole: whole.unsqueeze(*axes), _reshape_back, contiguous=True)


@implements(np.atleast_1d)
def atleast_1d(a: Any) -> Traced:
    return x if (x := as_array(a)).ndim else expand_dims(x, 0)


@implements(np.atleast_2d)
def atleast_2d(a: Any) -> Traced:
    return x if (x := atleast_1d(a)).ndim > 1 else expand_dims(x, 0)


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Traced:
    target = as_shape(shape)
    return call(np.asarray, as_array(array)).viewed(lambda whole: whole.broadcast_to(target), None)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Traced, ...]:
    arrays = [as_array(value) for value in args]
    shape = shapes.broadcast(current().graph, *(x.memory.shape for x in arrays))
    return tuple(broadcast_to(x, tuple(map(Size.of, shape))) for x in arrays)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    x = as_array(m)
    axes = as_axes(axis, x.ndim)
    key = tuple(slice(None, None, -1 if n in axes else 1) for n in range(x.ndim))
    return FUNCTIONS[operator.getitem](x, key)


FUNCTIONS[np.flipud] = partial(flip, axis=0)
FUNCTIONS[np.fliplr] = partial(flip, axis=1)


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
def hstack(tup: Any) -> Traced:
    parts = [atleast_1d(part) for part in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1)


FUNCTIONS[np.vstack] = lambda tup: concatenate([atleast_2d(part) for part in tup])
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
    return [_along(x, axis, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    if np.ndim(indices_or_sections):
        return array_split(ary, indices_or_sections, axis)
    count = operator.index(indices_or_sections)
    length, rest = divmod(np.shape(ary)[axis], count)
    if rest:
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, [n * length for n in range(1, count)], axis)


def _repeated(x: Tensor, axis: int, count: Any, each: bool) -> Tensor:
    """`x` with each element along `axis`, or else the whole axis, `count` times."""
    times, shape = as_dim(count), list(x.shape)
    x.graph.require_at_most(0, times, "cannot repeat a negative number of times")
    wide = x.unsqueeze(axis + each).broadcast_to(
        (*shape[: axis + each], times, *shape[axis + each :])
    )
    shape[axis] *= times
    return wide.reshape(shape)


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x = as_array(a) if axis is not None else ravel(a)
    axis = as_axis(axis or 0, x.ndim)
    if np.ndim(repeats):
        return x.take(np.repeat(np.arange(operator.index(x.shape[axis])), np.array(repeats)), axis)
    return Traced.owning(_repeated(x.tensor, axis, repeats, each=True))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Traced:
    x, counts = as_tensor(A), as_sequence(reps)
    x = x.unsqueeze(*range(len(counts) - x.rank))
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = _repeated(x, axis, count, each=False)
    return Traced.owning(x)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = as_array(a)
    if axis is None:
        return roll(x.flatten(), shift, 0).reshape(x.shape)
    amounts, axes = as_sequence(shift), as_sequence(axis)
    count = max(len(amounts), len(axes))
    amounts, axes = (items * count if len(items) == 1 else items for items in (amounts, axes))
    tensor = x.tensor
    for amount, along in zip(amounts, axes, strict=True):
        n = as_axis(along, x.ndim)
        size = tensor.shape[n]
        if not current().equal(size, 0):
            moved = dims.mod(as_dim(amount), size)
            parts = tensor.narrow(n, size - moved, moved), tensor.narrow(n, 0, size - moved)
            tensor = fn.concat(parts, n)
    return Traced.owning(tensor)


def _pairs(widths: Any, rank: int) -> Sequence[Sequence[int]]:
    return np.broadcast_to(np.array(widths), (rank, 2)).tolist()


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    expect("mode", mode, "constant", "edge", "reflect", "symmetric", "wrap")
    x = as_array(array)
    widths = _pairs(pad_width, x.ndim)
    if any(width < 0 for pair in widths for width in pair):
        raise ValueError("a width cannot be negative")
    if mode != "constant":
        for axis, pair in enumerate(widths):
            places = np.arange(operator.index(x.shape[axis]))
            x = x.take(np.pad(places, pair, mode), axis)  # type: ignore[call-overload]
        return x
    if np.ndim(constant_values):
        raise unsupported("constant_values can be traced only as one number")
    before, after = zip(*widths)
    return Traced.owning(fn.pad(x.tensor, before, after, as_tensor(constant_values, x.dtype)))


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1) -> Any:
    x = as_array(a)
    axis = as_axis(axis, x.ndim)
    if n < 0:
        raise ValueError("the order cannot be negative")
    for _ in range(n):
        later, earlier = _along(x, axis, slice(1, None)), _along(x, axis, slice(None, -1))
        x = later != earlier if x.dtype == bool else later - earlier
    return x


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Traced:
    x, shift = moveaxis(a, (axis1, axis2), (-2, -1)), operator.index(offset)
    row, column = max(-shift, 0), max(shift, 0)

    def get(whole: Tensor) -> Tensor:
        *batch, rows, columns = whole.shape
        shape = (*batch, dims.maximum(dims.minimum(rows - row, columns - column), 0))
        *outer, place = maps.identity(shape)
        return whole.view(shape, (*outer, place + row, place + column))

    return x.viewed(get, None)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Traced:
    array, window = as_array(x), as_shape(window_shape)
    axes = [
        as_axis(n, array.ndim) for n in (range(array.ndim) if axis is None else as_sequence(axis))
    ]

    def get(whole: Tensor) -> Tensor:
        shape = [*whole.shape, *window]
        for n, length in zip(axes, window, strict=True):
            whole.graph.require_at_most(0, length, "a window's size cannot be negative")
            whole.graph.require_at_most(length, shape[n], "the window is larger than the array")
            shape[n] -= length - 1
        index = list(maps.identity(tuple(shape)))
        for n, offset in zip(axes, index[whole.rank :]):
            index[n] += offset
        return whole.view(shape, index[: whole.rank])

    return array.viewed(get, None)


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Any, ...]:
    expect("indexing", indexing, "xy", "ij")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = (expand_dims(ravel(x), [n for n in axes if n != axis]) for x, axis in zip(xi, axes))
    return tuple(grid.copy() for grid in broadcast_arrays(*lines))
