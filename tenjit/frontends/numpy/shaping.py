"""Functions that rearrange an array, most of them as views."""

import operator
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, dims, shapes
from tenjit.dialect.dims import Shape
from tenjit.frontends.decompositions import movement
from tenjit.frontends.numpy.context import current
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_array,
    as_axes,
    as_axis,
    as_sequence,
    as_shape,
    expect,
    implements,
)
from tenjit.frontends.numpy.values import Kind, Size, Traced, call

FUNCTIONS[np.shape] = lambda a: as_array(a).shape
FUNCTIONS[np.ndim] = lambda a: as_array(a).ndim
FUNCTIONS[np.size] = lambda a, axis=None: as_array(a).size if axis is None else np.shape(a)[axis]
FUNCTIONS[np.isscalar] = lambda x: (
    isinstance(x, Size) or getattr(x, "kind", Kind.ARRAY) != Kind.ARRAY
)
implements(np.real, np.ndarray.conj, np.ndarray.conjugate)(lambda val: val)
FUNCTIONS[np.imag] = lambda val: Traced(call(np.zeros_like, val).memory, as_array(val).kind)
FUNCTIONS[np.iterable] = lambda y: isinstance(y, list | tuple) or np.ndim(y) > 0
FUNCTIONS[np.iscomplexobj] = lambda x: False
FUNCTIONS[np.isrealobj] = lambda x: True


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


implements(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x: swapaxes(x, -1, -2))


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    x = as_array(a)
    moved, places = ([as_axis(n, x.ndim) for n in as_sequence(s)] for s in (source, destination))
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


@implements(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Any:
    axis, start = as_axis(axis, np.ndim(a)), start + np.ndim(a) * (start < 0)
    return moveaxis(a, axis, start - (axis < start))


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


def atleast_1d(a: Any) -> Traced:
    return x if (x := as_array(a)).ndim else expand_dims(x, 0)


def atleast_2d(a: Any) -> Traced:
    return x if (x := atleast_1d(a)).ndim > 1 else expand_dims(x, 0)


def atleast_3d(a: Any) -> Traced:
    return x if (x := atleast_2d(a)).ndim > 2 else expand_dims(x, 2)


def _of_each(function: Any, *arys: Any) -> Any:
    return function(*arys) if len(arys) == 1 else tuple(map(function, arys))


FUNCTIONS[np.atleast_1d] = partial(_of_each, atleast_1d)
FUNCTIONS[np.atleast_2d] = partial(_of_each, atleast_2d)
FUNCTIONS[np.atleast_3d] = partial(_of_each, atleast_3d)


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


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    x, turns = as_array(m), operator.index(k) % 4
    as_axes(axes, x.ndim)
    x = flip(x, ((), axes[1], axes, axes[0])[turns])
    return swapaxes(x, *axes) if turns % 2 else x


@implements(np.diagonal)
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Traced:
    x, shift = moveaxis(a, (axis1, axis2), (-2, -1)), operator.index(offset)
    return x.viewed(partial(movement.diagonal, offset=shift), None)


FUNCTIONS[np.linalg.diagonal] = lambda x, *, offset=0: diagonal(x, offset, -2, -1)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Traced:
    array, window = as_array(x), as_shape(window_shape)
    axes = [
        as_axis(n, array.ndim) for n in (range(array.ndim) if axis is None else as_sequence(axis))
    ]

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
