"""`x[key]`, `x[key] = value`, and `take`."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tenjit.dialect import Tensor, ops, shapes
from tenjit.dialect import elementwise as apply
from tenjit.dialect import functions as fn
from tenjit.dialect import indexing as maps
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, INT64, INTEGERS
from tenjit.errors import ModelError
from tenjit.frontends.numpy.context import current, unsupported
from tenjit.frontends.numpy.conversion import (
    as_array,
    as_axis,
    as_tensor,
    expect,
    implements,
    store,
    symbolic_parts,
)
from tenjit.frontends.numpy.values import Size, Traced, as_dim, call

_ALL = slice(None)


class _Cut(NamedTuple):
    """The positions that a key picks along one axis."""

    start: Dim
    length: Dim
    step: int


def _picks(entry: Any) -> bool:
    return not (entry is None or entry is ... or isinstance(entry, slice))


def _entries(key: Any) -> list[Any]:
    """The parts of a key: None, Ellipsis, slices, integers, and `Traced` for index arrays."""
    entries: list[Any] = []
    for entry in key if isinstance(key, tuple) else (key,):
        if isinstance(entry, bool | np.bool_):
            raise unsupported("a single bool cannot be traced as an index")
        if not _picks(entry) or isinstance(entry, int | np.integer | Size | Traced):
            entries.append(entry)
        elif any(True for _ in symbolic_parts(entry)):
            entries.append(as_array(entry))
        else:
            empty = isinstance(entry, list | tuple) and not entry
            entries.append(Traced.wrapping(np.array(entry, INT64 if empty else None)))
    if any(isinstance(e, Traced) and e.dtype not in (BOOL, *INTEGERS) for e in entries):
        raise IndexError("only integers, slices, ..., None and integer or bool arrays are indices")
    return entries


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Traced) and entry.dtype == BOOL


def _spelt_out(entries: list[Any], x: Traced) -> list[Any]:
    """An entry for each axis of `x`, and None for each new one. Masks become integer arrays."""
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
    ellipses = sum(entry is ... for entry in entries)
    if used > x.ndim or ellipses > 1:
        raise IndexError(f"too many indices for an array with {x.ndim} axes")
    result: list[Any] = []
    for entry in entries if ellipses else [*entries, ...]:
        if entry is ...:
            result += [_ALL] * (x.ndim - used)
        elif _is_mask(entry):
            if (mask := entry.memory.known) is None:
                raise unsupported(
                    "the size of x[mask] depends on the data: write np.where(mask, x, other)"
                )
            axis = sum(earlier is not None for earlier in result)
            if x.shape[axis : axis + mask.ndim] != mask.shape:
                raise IndexError(f"a mask of shape {mask.shape} does not match the array")
            result += map(Traced.wrapping, mask.nonzero())
        else:
            result.append(entry)
    return result


def _cut(entry: Any, size: Dim) -> _Cut:
    if isinstance(entry, slice):
        start, stop = (None if end is None else as_dim(end) for end in (entry.start, entry.stop))
        step = 1 if entry.step is None else operator.index(entry.step)
        return _Cut(*shapes.slice_range(size, start, stop, step), step)
    position, graph = as_dim(entry), current().graph
    message = f"index {position} is out of range for an axis of size {size}"
    try:
        graph.require_at_most(position + 1, size, message)
        graph.require_at_most(-size, position, message)
    except ModelError:
        raise IndexError(message) from None
    return _Cut(shapes.wrap(position, size), 1, 1)


def _splice(whole: Tensor, part: Tensor, cuts: Sequence[_Cut], axis: int = 0) -> Tensor:
    """`whole` with `part` where the cuts, from `axis` on, point."""
    if axis == whole.rank:
        return part
    (start, length, step), size = cuts[axis], whole.shape[axis]
    if cuts[axis] == (0, size, 1):
        return _splice(whole, part, cuts, axis + 1)
    if current().equal(length, 0):
        return whole
    part = _splice(whole.narrow(axis, start, length, step), part, cuts, axis + 1)
    if step < 0:
        part, start, step = (
            part.narrow(axis, length - 1, length, -1),
            start + (length - 1) * step,
            -step,
        )
    if step > 1:
        length = (length - 1) * step + 1
        old = whole.narrow(axis, start, length)
        index = [i // step if n == axis else i for n, i in enumerate(maps.identity(old.shape))]
        chosen = apply(ops.Rem(), fn.positions(old, axis), step).equal(0)
        part = fn.where(chosen, part.view(old.shape, index), old)
    end = start + length
    return fn.concat(
        [whole.narrow(axis, 0, start), part, whole.narrow(axis, end, size - end)], axis
    )


def _basic(x: Traced, entries: Sequence[Any]) -> Traced:
    """The view that slices, integers and None select."""
    old = [entry for entry in entries if entry is not None]
    cuts = [_cut(entry, size) for entry, size in zip(old, x.memory.shape)]
    dropped = [axis for axis, entry in enumerate(old) if not isinstance(entry, slice)]
    kept = [entry for entry in entries if entry is None or isinstance(entry, slice)]
    added = [axis for axis, entry in enumerate(kept) if entry is None]

    def get(whole: Tensor) -> Tensor:
        for axis, cut in enumerate(cuts):
            whole = whole.narrow(axis, *cut)
        return whole.squeeze(*dropped).unsqueeze(*added)

    def put(whole: Tensor, part: Tensor) -> Tensor:
        return _splice(whole, part.squeeze(*added).unsqueeze(*dropped), cuts)

    first = next((axis for axis, cut in enumerate(cuts) if cut.length != 1), len(cuts))
    unbroken = all(
        cut.step == 1 and (axis == first or cut.length == x.memory.shape[axis])
        for axis, cut in list(enumerate(cuts))[first:]
    )
    return x.viewed(get, put, contiguous=unbroken)


def _advanced(x: Traced, key: Sequence[Any]) -> Traced:
    entries = _spelt_out(list(key), x)
    axes = [axis for axis, entry in enumerate(entries) if _picks(entry)]
    indices = [as_tensor(entries[axis]) for axis in axes]
    sliced = _basic(x, [_ALL if _picks(entry) else entry for entry in entries]).tensor
    if len(axes) == 1:
        return Traced.result(fn.take(sliced, indices[0], axes[0]))
    others = [axis for axis in range(sliced.rank) if axis not in axes]
    picked = fn.take_nd(sliced.transpose([*axes, *others]), indices)
    # The axes of the indices come first, unless the indices stood side by side.
    places = [place for place, entry in enumerate(key) if _picks(entry)]
    if places[-1] - places[0] < len(places):
        count, order = picked.rank - len(others), list(range(picked.rank))
        before = order[count : count + axes[0]]
        picked = picked.transpose([*before, *order[:count], *order[count + axes[0] :]])
    return Traced.result(picked)


@implements(operator.getitem)
def getitem(x: Any, key: Any) -> Traced:
    entries = _entries(key)
    if any(isinstance(entry, Traced) for entry in entries):
        return _advanced(x, entries)
    view = _basic(x, _spelt_out(entries, x))
    is_element = len(entries) == x.ndim and all(map(_picks, entries))
    return Traced.result(view.tensor) if is_element else view


@implements(operator.setitem)
def setitem(x: Traced, key: Any, value: Any) -> None:
    entries = _entries(key)
    if not any(isinstance(entry, Traced) for entry in entries):
        store(_basic(x, _spelt_out(entries, x)), value)
        return
    new, mask = as_tensor(value, x.dtype), entries[0]
    if (
        len(entries) > 1
        or not _is_mask(mask)
        or mask.ndim > x.ndim
        or new.rank > x.ndim - mask.ndim
    ):
        raise unsupported(
            "assignment can be traced to slices, and of one value under a mask: write np.where"
        )
    chosen = mask.tensor.with_shape(
        x.memory.shape[: mask.ndim], "the mask does not match the array"
    )
    chosen = chosen.unsqueeze(*range(mask.ndim, x.ndim))
    store(x, Traced.owning(fn.where(chosen, new, x.tensor)))


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Traced:
    expect("mode", mode, "raise", "clip", "wrap")
    x = as_tensor(a)
    if axis is None:
        x, axis = x.reshape((x.size,)), 0
    axis = as_axis(axis, x.rank)
    if mode != "raise":
        size, indices = Size.of(x.shape[axis]), as_array(indices).astype(INT64)
        indices = indices % size if mode == "wrap" else call(np.clip, indices, 0, size - 1)
    return Traced.result(fn.take(x, as_tensor(indices), axis))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Traced:
    x, picks = as_tensor(arr), as_tensor(indices)
    if axis is None:
        x, axis = x.reshape((x.size,)), 0
    if picks.rank != x.rank:
        raise ValueError(f"the indices {picks.type} must have the rank of {x.type}")
    axis = as_axis(axis, x.rank)
    return Traced.result(
        fn.take_nd(x, [picks if n == axis else fn.positions(x, n) for n in range(x.rank)])
    )
