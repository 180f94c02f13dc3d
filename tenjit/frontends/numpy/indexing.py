"""`x[key]` and `x[key] = value`, and the functions that mean one of them.

A key is applied in two steps. Its slices, integers and None make a view (basic indexing), and its
arrays then gather from that view or scatter into it (advanced indexing).
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tenjit.dialect import Tensor, control, dims, ops, shapes
from tenjit.dialect import elementwise as apply
from tenjit.dialect import functions as fn
from tenjit.dialect import indexing as maps
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, INT64, INTEGERS, DType
from tenjit.errors import ModelError
from tenjit.frontends.decompositions.arithmetic import clip
from tenjit.frontends.decompositions.movement import AdvancedIndex, leading, reduction_kind
from tenjit.frontends.numpy import masks
from tenjit.frontends.numpy.context import NEEDS_PYTHON, current, expect, unsupported
from tenjit.frontends.numpy.conversion import (
    along,
    as_array,
    as_axis,
    as_tensor,
    check_fit,
    flat_if_none,
    record_write,
    store,
    symbolic_parts,
)
from tenjit.frontends.numpy.reductions import REDUCTION_KINDS
from tenjit.frontends.numpy.shaping import moveaxis, transpose
from tenjit.frontends.numpy.tracers import (
    FUNCTIONS,
    Form,
    SymInt,
    Tracer,
    as_dim,
    as_formula,
    call,
    implements,
)

_ALL = slice(None)
_SET = ops.Scatter("set")


def _is_index(entry: Any) -> bool:
    """Whether the entry of a key is an integer or an array."""
    return not (entry is None or entry is ... or isinstance(entry, slice))


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tracer) and entry.dtype == BOOL


def _entries(key: Any) -> list[Any]:
    """The parts of a key: None, Ellipsis, slices, integers, and `Tracer` for index arrays."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        is_integer = isinstance(entry, int | np.integer | SymInt) and not isinstance(entry, bool)
        if is_integer or not _is_index(entry) or isinstance(entry, Tracer):
            entries.append(entry)
        elif any(True for _ in symbolic_parts(entry)):
            entries.append(as_array(entry))
        else:
            empty = isinstance(entry, list | tuple | range) and not entry
            entries.append(Tracer.wrapping(np.array(entry, INT64 if empty else None)))
    if any(isinstance(e, Tracer) and e.dtype not in (BOOL, *INTEGERS) for e in entries):
        raise IndexError("only integers, slices, ..., None and integer or bool arrays are indices")
    return entries


def _following_counters(entry: Any) -> Any:
    """A computed integer as a formula, if it has one, so that its check can leave the loop."""
    if not isinstance(entry, Tracer) or entry.form is Form.ARRAY:
        return entry
    return entry if (formula := as_formula(entry.tensor)) is None else SymInt.of(formula)


def _bind_indices(entries: list[Any], x: Tracer) -> None:
    """Make symbols of a key's computed integers, so that it names a view, to update in place."""
    computed = [entry for entry in entries if isinstance(entry, Tracer)]
    used = [n for n, entry in enumerate(entries) if entry is not None and entry is not ...]
    if any(e.form is Form.ARRAY or _is_mask(e) for e in computed) or len(used) > x.ndim:
        return
    trace, shape = current(), x.memory.shape
    for axis, n in enumerate(used):
        if isinstance(entry := entries[n], Tracer):
            is_from_end = any(earlier is ... for earlier in entries[:n])
            key = trace.canonical(entry.tensor), shape[axis - len(used) * is_from_end]
            if key not in trace.region.sizes:
                trace.region.sizes[key] = control.bind_index(*key)
            entries[n] = SymInt.of(trace.region.sizes[key])


class _Key:
    """A parsed key: the `view` that its basic part makes, and the `arrays` that index that."""

    def __init__(self, x: Tracer, key: Any, is_read: bool = False) -> None:
        self.entries = entries = _entries(key)
        self.is_element = len(entries) == x.ndim and all(map(_is_index, entries))
        if current().is_in_region:
            entries[:] = map(_following_counters, entries)
            if not (is_read and self.is_element):
                _bind_indices(entries, x)
        self.arrays = [entry for entry in entries if isinstance(entry, Tracer)]
        used = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
        ellipses = sum(entry is ... for entry in entries)
        if used > x.ndim or ellipses > 1:
            raise IndexError(f"too many indices for an array with {x.ndim} axes")
        expanded: list[Any] = []
        #: The axes of the view that each of the arrays indexes.
        self._axes: list[range] = []
        starts = []
        for entry in entries if ellipses else [*entries, ...]:
            start = sum(not _is_index(earlier) for earlier in expanded)
            starts += [start] * _is_index(entry)
            if entry is ...:
                expanded += [_ALL] * (x.ndim - used)
            elif isinstance(entry, Tracer):
                self._axes.append(range(start, start + (entry.ndim if _is_mask(entry) else 1)))
                expanded += [_ALL] * len(self._axes[-1])
            else:
                expanded.append(entry)
        self.view = _sliced(x, expanded)
        self.axes = [axis for axes in self._axes for axis in axes]
        indexed = [n for n, entry in enumerate(entries) if _is_index(entry)]
        #: Where the result has the axes of the indices: first, unless they stood side by side.
        self.result_axis = starts[0] if indexed and indexed[-1] - indexed[0] < len(indexed) else 0

    def leading(self) -> Any:
        """The view with the indexed axes first."""
        return transpose(self.view, leading(self.axes, self.view.ndim))

    def _mask(self, array: Tracer, axes: range) -> Tensor:
        message = f"a mask of shape {list(array.memory.shape)} does not match the array"
        try:
            return array.tensor.with_shape([self.view.memory.shape[n] for n in axes], message)
        except ModelError:
            raise IndexError(message) from None

    def lone_mask(self) -> Tensor | None:
        """The mask, if it is the key's only array."""
        alone = len(self.arrays) == 1 and _is_mask(self.arrays[0])
        return self._mask(self.arrays[0], self._axes[0]) if alone else None

    def advanced(self) -> AdvancedIndex:
        found = []
        for array, axes in zip(self.arrays, self._axes):
            if not _is_mask(array):
                found.append(array.tensor)
            elif not axes:
                raise unsupported("a single bool can be traced only as the one array of a key")
            else:
                self._mask(array, axes)
                found += map(as_tensor, call(np.nonzero, array))
        return AdvancedIndex(self.axes, found, self.result_axis)

    def scatter(self, value: Tensor, op: ops.Scatter) -> None:
        """Combine `value` with the elements that the key names, in the type of `value`."""
        old = self.view.tensor.astype(value.dtype)
        store(self.view, Tracer.owning(self.advanced().put(old, value, op)))


def _take(picks: AdvancedIndex, x: Tensor, depth: int = 4) -> Tensor:
    """Gather from `x`. After `x[i] = row`, each row is read from `row` or from the old `x`, so that
    the updated array need not be computed."""
    written = x.unview()[0]
    if written.op != _SET or list(picks.axes) != [0] or picks.place or not x.is_reshape:
        return picks.take(x)
    old, positions, rows = written.operands
    if not depth or positions.size != 1 or old.shape[0] != x.shape[0]:
        return picks.take(x)
    before = _take(picks, old.reshape(x.shape), depth - 1)
    hit = fn.check_index(picks.indices[0], x.shape[0]).equal(positions.reshape(()))
    return fn.where(hit.unsqueeze(*range(hit.rank, before.rank)), rows.reshape(x.shape[1:]), before)


@implements(operator.getitem)
def getitem(x: Any, key: Any) -> Tracer:
    parsed = _Key(x, key, is_read=True)
    result = parsed.view
    mask = parsed.lone_mask()
    if mask is not None and not (mask.rank and parsed.arrays[0].memory.constant is not None):
        selected = masks.select(parsed.leading().tensor, mask)
        return moveaxis(selected, 0, parsed.result_axis) if parsed.result_axis else selected
    if parsed.arrays:
        if any(array.form is Form.ARRAY for array in parsed.arrays):
            return Tracer.result(_take(parsed.advanced(), result.tensor))
        # A computed integer gives a view, like any other.
        result = result.viewed(
            lambda whole: _take(parsed.advanced(), whole),
            lambda whole, part: parsed.advanced().put(whole, part, _SET),
        )
    return Tracer.result(result.tensor) if parsed.is_element else result


@implements(operator.setitem)
def setitem(x: Any, key: Any, value: Any) -> None:
    if not isinstance(x, Tracer):
        store(x, value)  # This raises, and says why.
    parsed, count = _Key(x, key), len(x.memory.storage.writes)
    if (mask := parsed.lone_mask()) is not None:
        masks.assign(parsed.leading(), mask, value, parsed.result_axis)
        if not isinstance(key, tuple):
            record_write(x, count, Tracer.owning(mask), lambda: x.tensor, is_masked=True)
        return
    # The index arrays may be written to later, and the value even by this very assignment.
    saved = tuple(
        Tracer.owning(entry.tensor, entry.form) if isinstance(entry, Tracer) else entry
        for entry in parsed.entries
    )
    tensor = as_tensor(value, x.dtype)
    if isinstance(value, Tracer) and value.form is Form.SCALAR and x.dtype.kind == "i":
        check_fit(value.tensor, x.dtype)
    if parsed.arrays:
        parsed.scatter(tensor, _SET)
    else:
        store(parsed.view, Tracer.owning(tensor))
    record_write(x, count, saved, lambda: tensor)


def _updates(value: Tensor, dtype: DType, kind: ops.Kind) -> list[Tensor]:
    """What to scatter into an array of `dtype`, for the effect of a `value` that may not fit it."""
    known = value.constant
    with np.errstate(all="ignore"):
        if value.dtype == dtype or (known is not None and (known.astype(dtype) == known).all()):
            return [value.astype(dtype)]
    if dtype in INTEGERS and kind in ("max", "min"):
        least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        wraps = Tracer.owning(value > most if kind == "max" else value < least)
        current().check(as_tensor(~wraps.any()), f"the conversion to {dtype} {NEEDS_PYTHON}")
        return [clip(value, least, most).astype(dtype)]
    if dtype in INTEGERS or kind in ("max", "min"):  # These commute with wrapping and rounding.
        return [value.astype(dtype)]
    if kind == "prod":
        return [value]
    # Add what rounding drops as a second term. To widen the array would take a pass over all of it.
    largest = float(np.finfo(dtype).max)
    rounded = fn.each_part(lambda part: clip(part, -largest, largest), value).astype(dtype)
    return [rounded, (value - rounded.astype(value.dtype)).astype(dtype)]


def _at(ufunc: np.ufunc, kind: ops.Kind, a: Any, indices: Any, b: Any) -> None:
    """`ufunc.at`, where an index that repeats counts each time."""
    if not isinstance(a, Tracer):
        store(a, b)
    computed = call(ufunc, call(np.zeros, (), a.dtype), as_array(b)).dtype
    rounds_each_time = computed.kind != a.dtype.kind and (a.dtype == BOOL or computed.kind == "f")
    if rounds_each_time or (ufunc in (np.logical_or, np.logical_and) and a.dtype != BOOL):
        raise unsupported(f"cannot accumulate {computed} into {a.dtype}: cast one of them")
    parsed, value = _Key(a, indices), as_tensor(as_array(b), computed)
    if parsed.arrays:
        op = ops.Scatter(reduction_kind(a.dtype, kind))
        for update in _updates(value, a.dtype, kind):
            parsed.scatter(-update if ufunc is np.subtract else update, op)
    else:
        store(parsed.view, call(ufunc, parsed.view, Tracer.owning(value)))


_AT: dict[np.ufunc, ops.Kind] = {**REDUCTION_KINDS, np.subtract: "sum"}
FUNCTIONS.update({ufunc.at: partial(_at, ufunc, kind) for ufunc, kind in _AT.items()})


def _in_range(indices: Any, size: Any, mode: str) -> Tracer:
    """The indices after NumPy's `mode`: clipped, wrapped, or left for the gather to check."""
    expect("mode", mode, "raise", "clip", "wrap")
    positions = Tracer.owning(as_tensor(indices, None if isinstance(indices, Tracer) else INT64))
    if mode == "raise":
        return positions.astype(INT64) if positions.dtype == BOOL else positions
    positions = positions.astype(INT64)
    return call(np.remainder, positions, size) if mode == "wrap" else positions.clip(0, size - 1)


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Tracer:
    x, axis = flat_if_none(a, axis)
    positions = _in_range(indices, SymInt.of(x.shape[axis]), mode)
    return Tracer.result(fn.take(x, positions.tensor, axis))


def _is_empty(values: Any) -> bool:
    size = as_tensor(values).size
    return not current().depends_on_data(size) and current().equal(size, 0)


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    if _is_empty(v):
        return
    flat, positions = as_array(a).flatten(), _in_range(ind, a.size, mode).ravel()
    flat[positions] = call(np.resize, v, positions.size)
    store(a, flat.reshape(a.shape))


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    if np.ndim(values):
        if _is_empty(values):
            return
        values = call(np.resize, values, a.shape)
    call(np.copyto, a, values, "unsafe", as_array(mask).reshape(a.shape))


def _along_axis(x: Tracer, indices: Any, axis: Any) -> tuple[Tracer, ...]:
    """The key that takes `indices` along one axis, and each position along the others."""
    picks, tensor = as_array(indices), x.tensor
    if picks.ndim != x.ndim:
        raise ValueError(f"the indices must have the rank of {tensor.type}")
    if picks.dtype not in INTEGERS:
        raise IndexError("the indices must be integers")
    axis = as_axis(axis, x.ndim)
    return tuple(
        picks if n == axis else Tracer.owning(fn.positions(tensor, n)) for n in range(x.ndim)
    )


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tracer:
    x = as_array(arr) if axis is not None else as_array(arr).flatten()
    return getitem(x, _along_axis(x, indices, axis or 0))


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is None:
        put(arr, indices, call(np.broadcast_to, values, np.shape(indices)))
    else:
        setitem(arr, _along_axis(as_array(arr), indices, axis), values)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None) -> Any:
    x, axis = flat_if_none(a, axis)
    if np.ndim(condition) != 1:
        raise ValueError("the condition must have one axis")
    return along(Tracer.owning(x), axis, call(np.flatnonzero, condition))


FUNCTIONS[np.ndarray.compress] = lambda a, condition, axis=None: compress(condition, a, axis)
FUNCTIONS[np.extract] = lambda condition, arr: compress(as_array(condition).ravel(), arr)


# Basic indexing


class _AxisRange(NamedTuple):
    """The positions that a slice or an integer selects along one axis."""

    start: Dim
    length: Dim
    #: In a region, which stores in place, it may be symbolic.
    step: Any


def _is_positive_symbol(value: Any) -> bool:
    return isinstance(value, SymInt) and dims.is_nonnegative(value.dim - 1)


def _axis_range(entry: Any, size: Dim) -> _AxisRange:
    if isinstance(entry, slice):
        start, stop = (None if end is None else as_dim(end) for end in (entry.start, entry.stop))
        if current().is_in_region and _is_positive_symbol(step := entry.step):
            first, span = shapes.slice_range(size, start, stop, 1)
            return _AxisRange(first, dims.ceildiv(span, step.dim), step.dim)
        step = 1 if entry.step is None else operator.index(entry.step)
        return _AxisRange(*shapes.slice_range(size, start, stop, step), step)
    position, graph = as_dim(entry), current().graph
    is_computed = current().depends_on_data(*dims.variables(position) - {*graph.iterations})
    index = "an index" if is_computed else f"index {position}"
    message = f"{index} is out of range for an axis of size {size}"
    try:
        graph.require_at_most(position + 1, size, message)
        graph.require_at_most(-size, position, message)
    except ModelError:
        raise IndexError(message) from None
    return _AxisRange(shapes.wrap(position, size), 1, 1)


def _with_offset(span: _AxisRange, size: Dim) -> _AxisRange:
    may_move = isinstance(span.start, int) and span.length not in (0, size)
    return span._replace(start=current().offset(span.start)) if may_move else span  # type: ignore[arg-type]


def _splice(whole: Tensor, part: Tensor, spans: Sequence[_AxisRange], axis: int = 0) -> Tensor:
    """`whole` with `part` written at the `spans` of the axes from `axis` on."""
    if axis == whole.rank:
        return part
    (start, length, step), size = spans[axis], whole.shape[axis]
    step = operator.index(SymInt.of(step))
    if spans[axis] == (0, size, 1):
        return _splice(whole, part, spans, axis + 1)
    is_data_dependent = current().depends_on_data(length)
    if not is_data_dependent and current().equal(length, 0):
        return whole
    part = _splice(whole.narrow(axis, start, length, step), part, spans, axis + 1)
    if is_data_dependent:  # The span may be empty, and may then start anywhere.
        positions = fn.iota(whole.graph, length) * step + start
        return AdvancedIndex([axis], [positions], axis).put(whole, part, _SET)
    if step < 0:
        part = part.narrow(axis, length - 1, length, -1)
        start, step = start + (length - 1) * step, -step
    if step > 1:
        length = (length - 1) * step + 1
        old = whole.narrow(axis, start, length)
        index = [i // step if n == axis else i for n, i in enumerate(maps.identity(old.shape))]
        chosen = apply(ops.Rem(), fn.positions(old, axis), step).equal(0)
        part = fn.where(chosen, part.view(old.shape, index), old)
    before, after = _unwritten(whole, axis, 0, start), _unwritten(whole, axis, start + length, size)
    return fn.concat([before, part, after], axis)


def _unwritten(x: Tensor, axis: int, start: Dim, stop: Dim, depth: int = 3) -> Tensor:
    """A range of `x`, taken from the pieces that earlier writes concatenated.

    So a loop that fills in `out[t]` ends in one concatenation, and not in a copy per iteration.
    """
    if depth and x.op == ops.Concat(axis) and stop - start != x.shape[axis]:
        first, second = x.operands
        seam = first.shape[axis]
        if dims.is_nonnegative(seam - stop):
            return _unwritten(first, axis, start, stop, depth - 1)
        if dims.is_nonnegative(start - seam):
            return _unwritten(second, axis, start - seam, stop - seam, depth - 1)
        if dims.is_nonnegative(seam - start) and dims.is_nonnegative(stop - seam):
            head = _unwritten(first, axis, start, seam, depth - 1)
            return fn.concat([head, _unwritten(second, axis, 0, stop - seam, depth - 1)], axis)
    return x.narrow(axis, start, stop - start)


def _sliced(x: Tracer, entries: Sequence[Any]) -> Tracer:
    """The view for a basic key, whose `entries` are one for each axis, and None for a new one."""
    old = [entry for entry in entries if entry is not None]
    spans = [_with_offset(_axis_range(entry, n), n) for entry, n in zip(old, x.memory.shape)]
    dropped = [axis for axis, entry in enumerate(old) if not isinstance(entry, slice)]
    kept = [entry for entry in entries if entry is None or isinstance(entry, slice)]
    added = [axis for axis, entry in enumerate(kept) if entry is None]

    def get(whole: Tensor) -> Tensor:
        for axis, span in enumerate(spans):
            whole = whole.narrow(axis, *span)
        return whole.squeeze(*dropped).unsqueeze(*added)

    def put(whole: Tensor, part: Tensor) -> Tensor:
        return _splice(whole, part.squeeze(*added).unsqueeze(*dropped), spans)

    first = next((axis for axis, span in enumerate(spans) if span.length != 1), len(spans))
    unbroken = all(
        span.step == 1 and (axis == first or span.length == x.memory.shape[axis])
        for axis, span in list(enumerate(spans))[first:]
    )
    return x.viewed(get, put, contiguous=unbroken)
