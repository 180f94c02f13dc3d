"""Functions that make arrays, and casts."""

import operator
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import control, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.types import DTYPES, NUMBERS, DType
from tenjit.frontends.numpy.context import current, unsupported
from tenjit.frontends.numpy.conversion import (
    FUNCTIONS,
    as_array,
    as_shape,
    as_tensor,
    example,
    expect,
    implements,
)
from tenjit.frontends.numpy.values import Kind, Size, Traced, as_dim, call


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Any:
    dtype = None if dtype is None else np.dtype(dtype)
    same = isinstance(object, Traced) and (dtype is None or dtype == object.dtype)
    same = same and (dtype is None or not object.memory.buffer.is_swapped)
    may_share = same and object.kind is Kind.ARRAY and not copy
    if may_share and order not in ("C", "F"):
        x = object
    else:
        is_row_major = order == "C" or (order != "F" and isinstance(object, list | tuple))
        x = Traced.owning(as_tensor(object, dtype), contiguous=is_row_major)
        if may_share:  # NumPy copies unless the strides already are in that order.
            x.memory.buffer.may_alias(object.memory.buffer)
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@implements(np.copy)
def copy(a: Any, order: str = "K") -> Traced:
    return Traced.owning(as_tensor(a), contiguous=order == "C")


FUNCTIONS[np.ndarray.copy] = lambda a, order="C": Traced(copy(a, order).memory, a.kind)


@implements(np.astype, np.ndarray.astype)
def astype(
    x: Traced, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> Traced:
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot cast {x.dtype} to {np.dtype(dtype)} ({casting})")
    if x.kind is Kind.ARRAY:
        return array(x, np.dtype(dtype), copy=copy, order=order)
    return Traced.owning(x.tensor.astype(np.dtype(dtype)), x.kind)


@implements(np.ndarray.view)
def view(x: Traced, dtype: Any = None) -> Any:
    new = x.dtype if dtype is None else np.dtype(dtype)
    if dtype is not None and current().has_swapped_bytes:
        raise unsupported("cannot view bytes that may be in the other order: use astype() outside")
    if new == x.dtype:
        return x[...]
    if new.itemsize != x.itemsize or new not in NUMBERS or x.dtype not in NUMBERS:
        raise unsupported(f"cannot view {x.dtype} as {new}")
    bits = Traced.owning(elementwise(ops.Bitcast(new), x.tensor), x.kind)
    bits.memory.buffer.may_alias(x.memory.buffer)
    return bits


@implements(np.ndarray.item)
def item(x: Traced, *place: Any) -> Traced:
    if place:
        key = place if place[1:] else place[0]
        x = x[key] if isinstance(key, tuple) else x.flatten()[key]
    wide = np.array(x.dtype.type(0).item()).dtype
    expect("dtype", x.dtype, *(dtype for dtype in DTYPES if dtype != np.uint64))
    return Traced.owning(x.tensor.reshape(()).astype(wide), Kind.PYTHON)


for _dtype in DTYPES:
    FUNCTIONS[_dtype.type] = partial(lambda dtype, x: Traced.result(as_tensor(x, dtype)), _dtype)

FUNCTIONS[np.ndarray.fill] = lambda a, value: a.__setitem__(..., value)
FUNCTIONS[np.ndarray.tolist] = lambda x: [row.tolist() for row in x] if x.ndim else item(x)
FUNCTIONS[np.result_type] = lambda *values: np.result_type(
    *(example(v) if isinstance(v, Traced | Size) else v for v in values)
)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Traced:
    value, sizes = (
        as_tensor(fill_value, None if dtype is None else np.dtype(dtype)),
        as_shape(shape),
    )
    for size in sizes:
        value.graph.require_at_most(0, size, "negative dimensions are not allowed")
    return Traced.owning(value.broadcast_to(sizes), contiguous=order == "C")


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Traced:
    x = as_array(a)
    filled = full(
        x.shape if shape is None else shape, fill_value, x.dtype if dtype is None else dtype
    )
    return Traced.owning(filled.tensor, contiguous=order == "C")  # Or else it follows `a`.


def _filled(value: int, shape: Any, dtype: Any = None, order: str = "C") -> Traced:
    return full(shape, value, np.dtype(dtype), order)


def _filled_like(
    value: int, a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Traced:
    return full_like(a, value, dtype, order, shape=shape)


implements(np.zeros, np.empty)(partial(_filled, 0))
implements(np.ones)(partial(_filled, 1))
implements(np.zeros_like, np.empty_like)(partial(_filled_like, 0))
implements(np.ones_like)(partial(_filled_like, 1))


def _arange_of_floats(start: Any, stop: Any, step: Any, dtype: DType) -> Any:
    """NumPy steps by the distance between its first two elements, as rounded to `dtype`."""
    start, stop, step = (call(np.float64, as_array(bound)) for bound in (start, stop, step))
    steps = np.maximum(np.ceil((stop - start) / step), 0)
    steps = np.where(steps < 2.0**48, steps, -1).astype(np.int64)
    (count,) = control.bind_sizes(as_tensor(steps), "the length of the range is not finite")
    first, second = start.astype(dtype), (start + step).astype(dtype)
    return call(np.arange, Size.of(count)).astype(dtype) * (second - first) + first


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if stop is None:
        start, stop = 0, start
    if np.result_type(*map(example, (start, stop, step))).kind == "f":
        return _arange_of_floats(start, stop, step, np.dtype(dtype))
    if isinstance(step, Traced) and step.memory.known is None:
        current().check(as_tensor(call(np.not_equal, step, 0)), "the step cannot be zero")
        count = np.maximum(-((start - stop) // step.astype(np.int64)), 0)
        return (arange(count) * step + start).astype(dtype or np.int64)
    if step == 0:
        raise ValueError("the step cannot be zero")
    first, stride = as_dim(start), operator.index(step)
    span = (as_dim(stop) - first) * (1 if stride > 0 else -1)
    places = fn.iota(current().graph, dims.maximum(dims.ceildiv(span, abs(stride)), 0))
    values = places * stride + first
    return Traced.owning(values if dtype is None else values.astype(np.dtype(dtype)))


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: Any = 0,
) -> Any:
    count = as_dim(num)
    current().graph.require_at_most(0, count, "the number of samples cannot be negative")
    wide = np.result_type(example(start), example(stop), 1.0)
    start, stop = (Traced.result(as_tensor(end, wide)) for end in (start, stop))
    steps = Size.of(dims.maximum(count - bool(endpoint), 1))
    step = (stop - start) / steps
    places = arange(Size.of(count))[(..., *[None] * step.ndim)]
    values = places.astype(wide) * step + start
    if endpoint:
        values = call(np.where, places == steps, stop, values)
    if dtype is not None:
        values = (np.floor(values) if np.issubdtype(dtype, np.integer) else values).astype(dtype)
    values = np.moveaxis(values, 0, axis)
    return (values, step if Size.of(count) > bool(endpoint) else np.nan) if retstep else values


@implements(np.logspace)
def logspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0) -> Any:
    return base ** linspace(start, stop, num, endpoint)


@implements(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = (arange(size, dtype=dtype) for size in dimensions)
    grids = call(np.meshgrid, *lines, indexing="ij", sparse=sparse)
    return grids if sparse else call(np.stack, grids)


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    x = as_array(x)
    powers = arange(x.size if N is None else N)
    return x[:, None] ** (powers if increasing else powers[::-1])


def _offsets(rows: Any, columns: Any) -> Any:
    """How far each element of a matrix is to the right of the diagonal."""
    return arange(columns) - arange(rows)[:, None]


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return (_offsets(N, N if M is None else M) == k).astype(dtype)


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return (_offsets(N, N if M is None else M) <= k).astype(dtype)


FUNCTIONS[np.identity] = lambda n, dtype=float: eye(n, dtype=dtype)


@implements(np.tril)
def tril(m: Any, k: Any = 0) -> Any:
    x = as_array(m)
    return np.where(_offsets(x.shape[-2:][0], x.shape[-1]) <= k, x, x.dtype.type(0))


@implements(np.triu)
def triu(m: Any, k: Any = 0) -> Any:
    x = as_array(m)
    return np.where(_offsets(x.shape[-2:][0], x.shape[-1]) >= k, x, x.dtype.type(0))


FUNCTIONS[np.diag_indices] = lambda n, ndim=2: (arange(n),) * ndim
FUNCTIONS[np.diag_indices_from] = lambda arr: (arange(arr.shape[0]),) * arr.ndim
FUNCTIONS[np.tril_indices_from] = lambda arr, k=0: call(np.tril_indices, len(arr), k, arr.shape[1])
FUNCTIONS[np.triu_indices_from] = lambda arr, k=0: call(np.triu_indices, len(arr), k, arr.shape[1])


@implements(np.fill_diagonal)
def fill_diagonal(a: Traced, val: Any) -> None:
    if a.ndim != 2:
        raise unsupported("only the diagonal of a matrix can be traced")
    if not np.ndim(val):
        a[_offsets(*a.shape) == 0] = val
        return
    places, values = arange(Size.of(dims.minimum(*a.memory.shape))), as_array(val).ravel()
    a[places, places] = values[places % values.size]


@implements(np.diag)
def diag(v: Any, k: Any = 0) -> Any:
    x, shift = as_array(v), operator.index(k)
    if x.ndim == 2:
        return FUNCTIONS[np.diagonal](x, shift)
    if x.ndim != 1:
        raise ValueError("the input must have one or two axes")
    columns = np.pad(x, (max(shift, 0), max(-shift, 0)))
    return np.where(eye(columns.size, k=shift, dtype=bool), columns, x.dtype.type(0))


FUNCTIONS[np.diagflat] = lambda v, k=0: diag(as_array(v).ravel(), k)
