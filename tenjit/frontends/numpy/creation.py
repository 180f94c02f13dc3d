"""Functions that make new arrays: casts, fills, ranges, triangles and diagonals, and `np.pad`."""

import operator
from functools import partial
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, control, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import (
    COMPLEXES,
    ELEMENT_TYPES,
    INEXACT,
    INT64,
    NUMBERS,
    DType,
    real_dtype,
    widened,
)
from tenjit.frontends.decompositions import movement
from tenjit.frontends.decompositions.arithmetic import cast_dropping_imag
from tenjit.frontends.numpy import intervals
from tenjit.frontends.numpy.context import current, expect, unsupported
from tenjit.frontends.numpy.conversion import (
    as_array,
    as_sequence,
    as_shape,
    as_tensor,
    check_fit,
    promotes_as,
)
from tenjit.frontends.numpy.tracers import FUNCTIONS, Form, SymInt, Tracer, as_dim, call, implements


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Any:
    dtype = None if dtype is None else np.dtype(dtype)
    same = isinstance(object, Tracer) and (dtype is None or dtype == object.dtype)
    same = same and (dtype is None or not object.memory.storage.is_swapped)
    may_share = same and object.form is Form.ARRAY and not copy
    if may_share and order not in ("C", "F"):
        x = object
    else:
        is_row_major = order == "C" or (order != "F" and isinstance(object, list | tuple))
        x = Tracer.owning(as_tensor(object, dtype), contiguous=is_row_major)
        if may_share:  # NumPy copies unless the strides already are in that order.
            x.memory.storage.may_alias(object.memory.storage)
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


@implements(np.copy)
def copy(a: Any, order: str = "K") -> Tracer:
    return Tracer.owning(as_tensor(a), contiguous=order == "C")


FUNCTIONS[np.ndarray.copy] = lambda a, order="C": Tracer(copy(a, order).memory, a.form)


@implements(np.astype, np.ndarray.astype)
def astype(
    x: Tracer, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> Tracer:
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot cast {x.dtype} to {np.dtype(dtype)} ({casting})")
    if x.dtype in COMPLEXES and np.dtype(dtype) not in COMPLEXES:
        return Tracer.owning(cast_dropping_imag(x.tensor, np.dtype(dtype)), x.form)
    if x.form is Form.ARRAY:
        return array(x, np.dtype(dtype), copy=copy, order=order)
    return Tracer.owning(x.tensor.astype(np.dtype(dtype)), x.form)


@implements(np.ndarray.view)
def view(x: Tracer, dtype: Any = None) -> Any:
    new = x.dtype if dtype is None else np.dtype(dtype)
    if dtype is not None and current().has_swapped_bytes:
        raise unsupported("cannot view bytes that may be in the other order: use astype() outside")
    if new == x.dtype:
        return x[...]
    old = x.tensor
    if old.rank and real_dtype(old.dtype) == new:
        tensor = fn.as_pairs(old).reshape((*old.shape[:-1], 2 * old.shape[-1]))
    elif old.rank and real_dtype(new) == old.dtype:
        tensor = fn.from_pairs(old.reshape((*old.shape[:-1], old.shape[-1] // 2, 2)))
    elif new.itemsize == x.itemsize and new in NUMBERS and x.dtype in NUMBERS:
        tensor = elementwise(ops.Bitcast(new), old)
    else:
        raise unsupported(f"cannot view {x.dtype} as {new}")
    bits = Tracer.owning(tensor, x.form)
    bits.memory.storage.may_alias(x.memory.storage)
    return bits


@implements(np.ndarray.item)
def item(x: Tracer, *index: Any) -> Tracer:
    if index:
        key = index if index[1:] else index[0]
        x = x[key] if isinstance(key, tuple) else x.flatten()[key]
    wide = np.array(x.dtype.type(0).item()).dtype
    check_fit(number := x.tensor.reshape(()), wide)
    result = Tracer.owning(number.astype(wide), Form.PYTHON)
    result.memory.storage.bounds = intervals.of(x) if wide.kind == "i" else None
    return result


for _dtype in ELEMENT_TYPES:
    FUNCTIONS[_dtype.type] = partial(lambda dtype, x: Tracer.result(as_tensor(x, dtype)), _dtype)

FUNCTIONS[np.ndarray.fill] = lambda a, value: a.__setitem__(..., value)
FUNCTIONS[np.ndarray.tolist] = lambda x: [row.tolist() for row in x] if x.ndim else item(x)
FUNCTIONS[np.result_type] = lambda *values: np.result_type(
    *(promotes_as(v) if isinstance(v, Tracer | SymInt) else v for v in values)
)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tracer:
    value = as_tensor(fill_value, None if dtype is None else np.dtype(dtype))
    sizes = as_shape(shape)
    for size in sizes:
        value.graph.require_at_most(0, size, "negative dimensions are not allowed")
    return Tracer.owning(value.broadcast_to(sizes), contiguous=order == "C")


@implements(np.full_like)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Tracer:
    x = as_array(a)
    dtype = x.dtype if dtype is None else dtype
    filled = full(x.shape if shape is None else shape, fill_value, dtype)
    return Tracer.owning(filled.tensor, contiguous=order == "C")  # Or else it follows `a`.


def _filled(value: int, shape: Any, dtype: Any = None, order: str = "C") -> Tracer:
    return full(shape, value, np.dtype(dtype), order)


def _filled_like(
    value: int, a: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Tracer:
    return full_like(a, value, dtype, order, shape=shape)


implements(np.zeros, np.empty)(partial(_filled, 0))
FUNCTIONS[np.ndarray] = lambda shape, dtype=None, *, order="C": _filled(0, shape, dtype, order)
implements(np.ones)(partial(_filled, 1))
implements(np.zeros_like, np.empty_like)(partial(_filled_like, 0))
implements(np.ones_like)(partial(_filled_like, 1))


def _progression(count: Dim, start: Any, step: Any, dtype: DType) -> Tracer:
    """As in NumPy, the step is the distance between the first two elements, once rounded."""
    first, second = (as_array(x).tensor.astype(dtype) for x in (start, start + step))
    first, second = first.astype(widened(dtype)), second.astype(widened(dtype))
    positions = fn.iota(current().graph, count)
    values = positions.astype(first.dtype) * (second - first) + first
    return Tracer.owning(fn.where(positions > 0, values, first).astype(dtype))


def _range_length(span: Any, step: Any) -> Dim:
    """The length of a range, which NumPy computes in the types of the bounds."""
    ratio = as_array(span / step).astype(np.float64)
    # A step that is infinite, or nearly so, still leaves the first element.
    steps = np.maximum(np.ceil(ratio), (as_array(span) != 0) & ~np.signbit(ratio))
    steps = np.where(steps < 2.0**48, steps, -1).astype(INT64)
    return control.bind_sizes(as_tensor(steps), "the length of the range is not finite")[0]


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    if stop is None:
        start, stop = 0, start
    types = [promotes_as(bound) for bound in (start, stop, step)]
    dtype = np.result_type(INT64, *types) if dtype is None else np.dtype(dtype)
    if is_computed := isinstance(step, Tracer) and step.memory.constant is None:
        current().check(as_tensor(call(np.not_equal, step, 0)), "the step cannot be zero")
    elif step == 0:
        raise ValueError("the step cannot be zero")
    if is_computed or any(np.result_type(each).kind == "f" for each in types):
        return _progression(_range_length(stop - start, step), start, step, dtype)
    first, stride = as_dim(start), operator.index(step)
    span = as_dim(stop) - first
    if first != 0:  # NumPy subtracts in the type of the bounds, where the span may wrap around.
        check_fit(as_tensor(SymInt.of(span)), np.result_type(*types[:2]))
    count = dims.maximum(dims.ceildiv(span * (1 if stride > 0 else -1), abs(stride)), 0)
    if dtype in INEXACT and (first, stride) != (0, 1):
        return _progression(count, SymInt.of(first), stride, dtype)
    return Tracer.owning((fn.iota(current().graph, count) * stride + first).astype(dtype))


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
    wide = np.result_type(promotes_as(start), promotes_as(stop), 1.0)
    start, stop = (Tracer.result(as_tensor(end, wide)) for end in (start, stop))
    steps = SymInt.of(dims.maximum(count - bool(endpoint), 1))
    step = (stop - start) / steps
    positions = arange(SymInt.of(count))[(..., *[None] * step.ndim)]
    values = positions.astype(wide) * step + start
    if endpoint:
        values = call(np.where, positions == steps, stop, values)
    if dtype is not None:
        values = (np.floor(values) if np.issubdtype(dtype, np.integer) else values).astype(dtype)
    values = np.moveaxis(values, 0, axis)
    return (values, step if SymInt.of(count) > bool(endpoint) else np.nan) if retstep else values


@implements(np.logspace)
def logspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0) -> Any:
    if rank := np.ndim(base):  # The bases broadcast with the ends, and not with the samples.
        start, stop = (array(end, ndmin=rank) for end in (start, stop))
    return call(np.power, base, linspace(start, stop, num, endpoint))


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


def _triangle(keeps: Any, m: Any, k: Any = 0) -> Any:
    x = as_array(m)
    return np.where(keeps(_offsets(x.shape[-2:][0], x.shape[-1]), k), x, x.dtype.type(0))


FUNCTIONS[np.tril] = partial(_triangle, operator.le)
FUNCTIONS[np.triu] = partial(_triangle, operator.ge)


FUNCTIONS[np.diag_indices] = lambda n, ndim=2: (arange(n),) * ndim
FUNCTIONS[np.diag_indices_from] = lambda arr: (arange(arr.shape[0]),) * arr.ndim
FUNCTIONS[np.tril_indices_from] = lambda arr, k=0: call(np.tril_indices, len(arr), k, arr.shape[1])
FUNCTIONS[np.triu_indices_from] = lambda arr, k=0: call(np.triu_indices, len(arr), k, arr.shape[1])


@implements(np.fill_diagonal)
def fill_diagonal(a: Tracer, val: Any) -> None:
    if a.ndim != 2:
        raise unsupported("only the diagonal of a matrix can be traced")
    if not np.ndim(val):
        a[_offsets(*a.shape) == 0] = val
        return
    positions, values = arange(SymInt.of(dims.minimum(*a.memory.shape))), as_array(val).ravel()
    a[positions, positions] = values[positions % values.size]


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


# Padding


_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
_BORDERS = ("edge", "reflect", "symmetric", "wrap")


def _pairs(given: Any, rank: int) -> list[list[Any]]:
    """An option of `np.pad`, as a pair of values before and after each axis."""
    rows = as_sequence(given)
    if not all(isinstance(row, list | tuple) or np.ndim(row) for row in rows):
        rows = [rows]
    rows = [list(row) * (2 if len(row) == 1 else 1) for row in rows]
    if len(rows) not in (1, rank) or any(len(row) != 2 for row in rows):
        raise ValueError(f"expected one value, one pair, or a pair for each of {rank} axes")
    return rows * rank if len(rows) == 1 else rows


def _filling(x: Tensor, axis: int, side: int, width: Dim, mode: str, option: Any) -> Tensor:
    """The padding before (side 0) or after (side 1) an axis, in a shape that broadcasts."""
    if mode in ("constant", "empty"):
        return as_tensor(call(np.asarray, option), x.dtype)
    size = x.shape[axis]
    x.graph.require_at_most(dims.minimum(width, 1), size, f"cannot extend the empty axis {axis}")
    length = 1 if mode == "linear_ramp" else size if option is None else as_dim(option)
    length = dims.minimum(length, size)
    border = Tracer.owning(x.narrow(axis, side * (size - length), length))
    if mode == "linear_ramp":
        edge = border.squeeze(axis)
        ramp = call(np.linspace, option, edge, SymInt.of(width), False, dtype=x.dtype, axis=axis)
        return as_tensor(np.flip(ramp, axis) if side else ramp)
    value = _STATISTICS[mode](border, axis, keepdims=True)
    rounds = value.dtype != x.dtype and x.dtype.kind in "iu"
    return as_tensor(np.rint(value) if rounds else value, x.dtype)


@implements(np.pad)
def pad(
    array: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = 0,
    end_values: Any = 0,
    stat_length: Any = None,
    reflect_type: str = "even",
) -> Tracer:
    expect("mode", mode, "constant", "empty", "linear_ramp", *_BORDERS, *_STATISTICS)
    expect("reflect_type", reflect_type, "even")
    x = as_tensor(array)
    if isinstance(pad_width, dict):
        pad_width = [
            as_sequence(pad_width.get(n, pad_width.get(n - x.rank, 0))) for n in range(x.rank)
        ]
    given = {"constant": constant_values, "empty": 0, "linear_ramp": end_values}
    options = _pairs(given.get(mode, stat_length), x.rank)
    for axis, pair in enumerate(_pairs(pad_width, x.rank)):
        widths = before, after = [as_dim(width) for width in pair]
        x.graph.require_at_most(0, dims.minimum(before, after), "a width cannot be negative")
        if widths == [0, 0]:
            continue
        if mode in _BORDERS:
            x = movement.pad(x, [axis], [before], [after], mode)
            continue
        first, last = (
            _filling(x, axis, side, width, mode, option).broadcast_to(
                (*x.shape[:axis], width, *x.shape[axis + 1 :])
            )
            for side, (width, option) in enumerate(zip(widths, options[axis]))
        )
        x = fn.concat([first, x, last], axis)
    return Tracer.owning(x)
