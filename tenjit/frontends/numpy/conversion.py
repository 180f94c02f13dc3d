"""Converts NumPy's arguments to tensors, shapes and axes, and writes tensors to arrays."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Shape
from tenjit.dialect.types import FLOAT64, INT64, DType
from tenjit.frontends.decompositions.movement import broadcast_for_assignment
from tenjit.frontends.numpy.context import NEEDS_PYTHON, current, unsupported
from tenjit.frontends.numpy.memory import IndexedWrite, as_constant
from tenjit.frontends.numpy.tracers import Form, Symbolic, SymInt, Tracer, as_dim, is_python_number


def symbolic_parts(value: Any) -> Iterator[Symbolic]:
    """The tracers and symbolic sizes in a nest of lists, tuples and slices."""
    if isinstance(value, Symbolic):
        yield value
    elif isinstance(value, slice):
        yield from symbolic_parts((value.start, value.stop, value.step))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from symbolic_parts(item)


def check_fit(number: Tensor, dtype: DType, bounds: tuple[int, int] | None = None) -> None:
    """Check that a single number fits `dtype`. NumPy lets only arrays wrap around."""
    if dtype.kind in "iu" and not np.can_cast(number.dtype, dtype):
        limits = np.iinfo(dtype)
        if bounds and limits.min <= bounds[0] and bounds[1] <= limits.max:
            return
        wide = number.astype(FLOAT64)
        fits = (wide >= float(limits.min)) & (wide < float(limits.max + 1))
        current().check(fits, f"the conversion to {dtype} {NEEDS_PYTHON}")


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """`np.asarray(value, dtype)`, as a tensor of the graph."""
    if isinstance(value, Tracer):
        tensor = value.tensor
        if value.form is Form.PYTHON and dtype is not None:
            check_fit(tensor, dtype, value.memory.storage.bounds)
    elif isinstance(value, SymInt):
        graph = current().graph
        if dtype is not None and dtype.kind in "iu" and dtype != INT64:
            limits, message = np.iinfo(dtype), f"Python integer out of bounds for {dtype}"
            graph.require_at_most(limits.min, value.dim, message)
            graph.require_at_most(value.dim, min(limits.max, 1 << 62), message)
        tensor = current().as_number(value.dim)
    elif any(True for _ in symbolic_parts(value)):
        items = [as_tensor(item, dtype) for item in value]
        common = np.result_type(*(item.dtype for item in items))
        tensor = fn.concat([item.astype(common).unsqueeze(0) for item in items], 0)
    elif isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        raise unsupported(f"cannot trace a {type(value).__name__}: use np.asarray() of it")
    else:
        with np.errstate(over="ignore"):
            tensor = as_constant(np.asarray(value, dtype))
    return tensor if dtype is None else tensor.astype(dtype)


def as_array(value: Any) -> Tracer:
    """`np.asanyarray(value)`, as a tracer. A NumPy scalar stays one."""
    if isinstance(value, Tracer) and value.form is not Form.PYTHON:
        return value
    return Tracer.owning(as_tensor(value), contiguous=True)


def is_inexact(dtype: DType) -> bool:
    """NumPy's test for a float or a complex number. It leaves out bfloat16."""
    return np.issubdtype(dtype, np.inexact)


def as_floats(value: Any) -> Any:
    """`as_array(value)`, in float64 unless it is inexact."""
    x = as_array(value)
    return x if is_inexact(x.dtype) else x.astype(FLOAT64)


def promotes_as(value: Any) -> Any:
    """What stands for `value` in NumPy's type promotion: a Python number, or a dtype."""
    if isinstance(value, SymInt):
        return 0
    if isinstance(value, Tracer):
        return value.dtype.type(0).item() if value.form is Form.PYTHON else value.dtype
    if isinstance(value, list | tuple):
        return as_tensor(value).dtype
    if is_python_number(value):
        return value
    return getattr(value, "dtype", None) or np.array(value).dtype


def promoted(*values: Any) -> list[Tensor]:
    dtype = np.result_type(*map(promotes_as, values))
    return [as_tensor(value, dtype) for value in values]


def as_sequence(value: Any) -> list[Any]:
    """`value` as a list, where a number counts as a list of one."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if isinstance(value, SymInt) or not np.ndim(value) else list(value)


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_dim, as_sequence(shape)))


def as_axis(axis: Any, rank: int) -> int:
    return shapes.axis(np.lib.array_utils.normalize_axis_index(operator.index(axis), rank), rank)


def as_axis_list(axis: Any, rank: int) -> list[int]:
    """The axes in the order given. None means all."""
    return [as_axis(n, rank) for n in (range(rank) if axis is None else as_sequence(axis))]


def as_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """The axes in ascending order. None means all."""
    return shapes.axes(as_axis_list(axis, rank), rank)


def flat_if_none(a: Any, axis: Any) -> tuple[Tensor, int]:
    """An operand and its axis, for the functions that read `axis=None` as "flattened"."""
    x = as_tensor(a)
    if axis is None or not x.rank:
        return x.reshape((x.size,)), as_axis(axis or 0, 1)
    return x, as_axis(axis, x.rank)


def along(x: Tracer, axis: int, entry: Any) -> Any:
    """`x` indexed on one axis."""
    return x[(*[slice(None)] * axis, entry)]


def store(target: Any, value: Any) -> None:
    """`target[...] = value`."""
    if not isinstance(target, Tracer):
        raise unsupported("cannot write into an array that was made by code that is not traced")
    if target.form is not Form.ARRAY:
        raise TypeError("a scalar does not support item assignment")
    tensor = broadcast_for_assignment(as_tensor(value, target.dtype), target.memory.shape)
    # `x[key] += y` ends by assigning the view to itself.
    if not (target.memory.storage.writes and tensor.unview() == target.tensor.unview()):
        target.memory.write(tensor)


def record_write(
    target: Tracer, count: int, key: Any, value: Callable[[], Tensor], **how: bool
) -> None:
    """Record that the storage's write number `count` was `target[key] = value()`, so that only
    those elements of the real array are written back."""
    storage = target.memory.storage
    if storage.source and len(storage.writes) == count + 1:
        storage.writes[-1] = IndexedWrite(target, key, value(), **how)
