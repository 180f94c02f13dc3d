"""Functions that rearrange arrays: reshapes and other views, then joins, splits and repeats."""

import itertools
import operator
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.types import INT64
from tenjit.frontends.decompositions import movement
from tenjit.frontends.numpy.context import current, expect, unsupported
from tenjit.frontends.numpy.conversion import (
    along,
    as_array,
    as_axes,
    as_axis,
    as_axis_list,
    as_sequence,
    as_shape,
    as_tensor,
    flat_if_none,
    promotes_as,
)
from tenjit.frontends.numpy.tracers import FUNCTIONS, Form, SymInt, Tracer, as_dim, call, implements

FUNCTIONS[np.shape] = lambda a: as_array(a).shape
FUNCTIONS[np.ndim] = lambda a: as_array(a).ndim
FUNCTIONS[np.size] = lambda a, axis=None: as_array(a).size if axis is None else np.shape(a)[axis]
FUNCTIONS[np.isscalar] = lambda x: (
    isinstance(x, SymInt) or getattr(x, "form", Form.ARRAY) != Form.ARRAY
)
FUNCTIONS[np.iterable] = lambda y: isinstance(y, list | tuple) or np.ndim(y) > 0


def _reshaped(x: Tracer, shape: Shape, needs_contiguous: bool) -> Tracer:
    """A view where NumPy would certainly make one, or else a copy that `may_alias` its source."""
    if needs_contiguous and not x.memory.contiguous:
        result = Tracer.owning(x.tensor.reshape(shape))
        if x.form is Form.ARRAY:
            result.memory.storage.may_alias(x.memory.storage)
        return result
    x.memory.storage.reshaped |= needs_contiguous
    return x.viewed(lambda whole: whole.reshape(shape), _reshape_back, contiguous=True)


def _reshape_back(whole: Tensor, part: Tensor) -> Tensor:
    return part.reshape(whole.shape)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    expect("order", order, "C", "F")
    x, target = as_array(a), as_shape(shape)
    if order == "F":
        return reshape(x.T, tuple(map(SymInt.of, target[::-1]))).T
    old, new = ([size for size in sizes if size != 1] for sizes in (x.memory.shape, target))
    return _reshaped(x, target, needs_contiguous=len(old) > 1 and old != new)


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Tracer:
    expect("order", order, "C", "F")
    x = as_array(a) if order == "C" else as_array(a).T
    return _reshaped(x, (dims.product(x.memory.shape),), needs_contiguous=True)


@implements(np.ndarray.flatten)
def flatten(a: Any, order: str = "C") -> Tracer:
    return Tracer.owning(ravel(Tracer.owning(a.tensor), order).tensor)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Tracer:
    x = call(np.asarray, a, dtype)
    return _reshaped(x, x.memory.shape or (1,), needs_contiguous=True)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Tracer:
    x = as_array(a)
    order = as_axis_list(axes, x.ndim)[:: -1 if axes is None else 1]
    back = sorted(range(len(order)), key=order.__getitem__)
    return x.viewed(
        lambda whole: whole.transpose(order),
        lambda _, part: part.transpose(back),
        contiguous=order == sorted(order),
    )


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Tracer:
    x = as_array(a)
    first, second = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(n, n) for n in range(x.ndim)])


implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: swapaxes(x, -1, -2))


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    x = as_array(a)
    moved, targets = ([as_axis(n, x.ndim) for n in as_sequence(s)] for s in (source, destination))
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for target, axis in sorted(zip(targets, moved, strict=True)):
        order.insert(target, axis)
    return transpose(x, order)


@implements(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Any:
    axis, start = as_axis(axis, np.ndim(a)), start + np.ndim(a) * (start < 0)
    return moveaxis(a, axis, start - (axis < start))


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Tracer:
    x = as_array(a)
    ones = (n for n, size in enumerate(x.shape) if size == 1)
    axes = tuple(ones) if axis is None else as_axes(axis, x.ndim)
    return x.viewed(lambda whole: whole.squeeze(*axes), _reshape_back, contiguous=True)


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tracer:
    axes = [operator.index(n) for n in as_sequence(axis)]
    return as_array(a).viewed(lambda whole: whole.unsqueeze(*axes), _reshape_back, contiguous=True)


def atleast_1d(a: Any) -> Tracer:
    return x if (x := as_array(a)).ndim else expand_dims(x, 0)


def atleast_2d(a: Any) -> Tracer:
    return x if (x := atleast_1d(a)).ndim > 1 else expand_dims(x, 0)


def atleast_3d(a: Any) -> Tracer:
    return x if (x := atleast_2d(a)).ndim > 2 else expand_dims(x, 2)


def _of_each(function: Any, *arys: Any) -> Any:
    return function(*arys) if len(arys) == 1 else tuple(map(function, arys))


FUNCTIONS[np.atleast_1d] = partial(_of_each, atleast_1d)
FUNCTIONS[np.atleast_2d] = partial(_of_each, atleast_2d)
FUNCTIONS[np.atleast_3d] = partial(_of_each, atleast_3d)


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Tracer:
    target = as_shape(shape)
    return call(np.asarray, as_array(array)).viewed(lambda whole: whole.broadcast_to(target), None)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Tracer, ...]:
    arrays = [as_array(value) for value in args]
    shape = shapes.broadcast(current().graph, *(x.memory.shape for x in arrays))
    return tuple(broadcast_to(x, tuple(map(SymInt.of, shape))) for x in arrays)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    x = as_array(m)
    axes = as_axes(axis, x.ndim)
    key = tuple(slice(None, None, -1 if n in axes else 1) for n in range(x.ndim))
    return FUNCTIONS[operator.getitem](x, key)


FUNCTIONS[np.flipud] = partial(flip, axis=0)
FUNCTIONS[np.fliplr] = partial(flip, axis=1)


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    x, rotations = as_array(m), operator.index(k) % 4
    as_axes(axes, x.ndim)
    x = flip(x, ((), axes[1], axes, axes[0])[rotations])
    return swapaxes(x, *axes) if rotations % 2 else x


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tracer:
    x, shift = moveaxis(a, (axis1, axis2), (-2, -1)), operator.index(offset)
    return x.viewed(partial(movement.diagonal, offset=shift), None)


FUNCTIONS[np.linalg.diagonal] = lambda x, *, offset=0: diagonal(x, offset, -2, -1)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Tracer:
    array, window = as_array(x), as_shape(window_shape)
    axes = as_axis_list(axis, array.ndim)

    def get(whole: Tensor) -> Tensor:
        for n, length in zip(axes, window, strict=True):
            whole = movement.sliding_windows(whole, n, length)
        return whole

    return array.viewed(get, None)


@implements(np.meshgrid)
def meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    expect("indexing", indexing, "xy", "ij")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = (expand_dims(ravel(x), [n for n in axes if n != axis]) for x, axis in zip(xi, axes))
    return tuple(grid.copy() for grid in (lines if sparse else broadcast_arrays(*lines)))


FUNCTIONS[np.ix_] = lambda *args: meshgrid(
    *(x.nonzero()[0] if x.dtype == bool else x for x in map(as_array, args)),
    indexing="ij",
    sparse=True,
)


# Joining, splitting and repeating


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tracer:
    arrays = list(arrays)
    parts = list(map(as_tensor, arrays))
    if axis is None:
        parts, axis = [part.reshape((part.size,)) for part in parts], 0
    kinds = map(promotes_as, arrays)
    samples = [np.zeros(1, kind) if isinstance(kind, np.dtype) else kind for kind in kinds]
    common = np.concatenate(samples, None, dtype=dtype).dtype
    return Tracer.owning(fn.concat([part.astype(common) for part in parts], operator.index(axis)))


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, *, dtype: Any = None) -> Tracer:
    return concatenate([expand_dims(part, axis) for part in arrays], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Tracer:
    parts = [atleast_1d(part) for part in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


FUNCTIONS[np.vstack] = lambda tup, *, dtype=None: concatenate(map(atleast_2d, tup), dtype=dtype)
FUNCTIONS[np.dstack] = lambda tup: concatenate(map(atleast_3d, tup), 2)
FUNCTIONS[np.column_stack] = lambda tup: concatenate(
    [x if x.ndim > 1 else atleast_2d(x).T for x in map(as_array, tup)], 1
)
FUNCTIONS[np.append] = lambda arr, values, axis=None: concatenate(
    map(as_array, (arr, values)), axis
)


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
        bounds = list(map(SymInt.of, ends))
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
        return Tracer.owning(movement.repeat_each(x, axis, as_dim(repeats)))
    counts = as_tensor(repeats, INT64).broadcast_to((x.shape[axis],))
    if (constant := counts.constant) is not None:
        return Tracer.owning(fn.take(x, as_tensor(np.arange(constant.size).repeat(constant)), axis))
    return Tracer.owning(fn.take(x, movement.repeated_positions(counts), axis))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tracer:
    return Tracer.owning(movement.tile(as_tensor(A), as_shape(reps)))


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    if as_array(a).memory.shape.count(0):
        return call(np.zeros, new_shape, as_array(a).dtype)
    count = SymInt.of(dims.product(as_shape(new_shape)))
    return as_array(a).take(call(np.arange, count), mode="wrap").reshape(new_shape)


def _rotated(x: Tensor, axis: int, start: Dim) -> Tensor:
    size = x.shape[axis]
    return movement.remap(x, axis, size, lambda position: dims.mod(position + start, size))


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
        is_computed = isinstance(amount, Tracer) and amount.memory.constant is None
        if is_computed or current().depends_on_data(size):
            positions = fn.iota(tensor.graph, size) - as_tensor(amount, INT64)
            tensor = fn.take(tensor, fn.modulo(positions, positions.like(size)), n)
        elif not current().equal(size, 0):
            tensor = _rotated(tensor, n, dims.mod(-as_dim(amount), size))
    return Tracer.owning(tensor)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, axis = flat_if_none(arr, axis)
    size = x.shape[axis]
    if isinstance(obj, int | np.integer | SymInt | Tracer) and not np.ndim(obj):
        gone = fn.check_index(as_tensor(obj), size)
        x.graph.require_at_most(1, size, "cannot delete from an empty axis")
        positions = fn.iota(x.graph, size - 1)
        return Tracer.owning(fn.take(x, positions + (positions >= gone).astype(INT64), axis))
    keep = call(np.ones, operator.index(SymInt.of(size)), bool)
    keep[list(obj) if isinstance(obj, tuple) else obj] = False
    return along(Tracer.owning(x), axis, keep)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    if isinstance(obj, slice) or np.ndim(obj):
        raise unsupported("only an insertion at one position can be traced: use np.concatenate")
    tensor, axis = flat_if_none(arr, axis)
    x, size, index = Tracer.owning(tensor), tensor.shape[axis], as_dim(obj)
    tensor.graph.require_at_most(dims.maximum(index, -index), size, f"no position {index} exists")
    new = as_tensor(values, x.dtype)
    new = new.unsqueeze(*range(x.ndim - new.rank)).move_axis(0, axis)
    new = new.broadcast_to((*tensor.shape[:axis], new.shape[axis], *tensor.shape[axis + 1 :]))
    before, after = tensor.slice(axis, None, index), tensor.slice(axis, index, None)
    return Tracer.owning(fn.concat([before, new, after], axis))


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
    """The loop over the other axes is unrolled."""
    axis = as_axis(axis, np.ndim(arr))
    x = moveaxis(arr, axis, -1)
    outer = tuple(map(operator.index, x.shape[:-1]))
    results = stack([func1d(x[position], *args, **kwargs) for position in np.ndindex(outer)])
    new = range(len(outer), len(outer) + results.ndim - 1)
    results = results.reshape((*outer, *results.shape[1:]))
    return moveaxis(results, list(new), list(range(axis, axis + len(new)))).copy()
