"""The views that slices, integers and None select, and how to write through them."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tenjit.dialect import Tensor, dims, ops, shapes
from tenjit.dialect import elementwise as apply
from tenjit.dialect import functions as fn
from tenjit.dialect import indexing as maps
from tenjit.dialect.dims import Dim
from tenjit.errors import ModelError
from tenjit.frontends.decompositions.movement import AdvancedIndex
from tenjit.frontends.numpy.context import current
from tenjit.frontends.numpy.values import Traced, as_dim


class _Cut(NamedTuple):
    """The positions that a key picks along one axis."""

    start: Dim
    length: Dim
    step: int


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


def _shifted(cut: _Cut, size: Dim) -> _Cut:
    may_move = isinstance(cut.start, int) and cut.length not in (0, size)
    return cut._replace(start=current().offset(cut.start)) if may_move else cut  # type: ignore[arg-type]


def _splice(whole: Tensor, part: Tensor, cuts: Sequence[_Cut], axis: int = 0) -> Tensor:
    """`whole` with `part` where the cuts, from `axis` on, point."""
    if axis == whole.rank:
        return part
    (start, length, step), size = cuts[axis], whole.shape[axis]
    if cuts[axis] == (0, size, 1):
        return _splice(whole, part, cuts, axis + 1)
    if current().depends_on_data(length):
        return _splice_by_position(whole, part, cuts, axis)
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
    before, after = _kept(whole, axis, 0, start), _kept(whole, axis, start + length, size)
    return fn.concat([before, part, after], axis)


def _kept(x: Tensor, axis: int, start: Dim, stop: Dim, depth: int = 3) -> Tensor:
    """A range of `x`, made of the pieces that the last writes joined.

    So a loop that fills in `out[t]` ends in one concatenation, and not in a copy for each turn.
    """
    if depth and x.op == ops.Concat(axis) and stop - start != x.shape[axis]:
        first, second = x.operands
        seam = first.shape[axis]
        if dims.is_nonnegative(seam - stop):
            return _kept(first, axis, start, stop, depth - 1)
        if dims.is_nonnegative(start - seam):
            return _kept(second, axis, start - seam, stop - seam, depth - 1)
        if dims.is_nonnegative(seam - start) and dims.is_nonnegative(stop - seam):
            head = _kept(first, axis, start, seam, depth - 1)
            return fn.concat([head, _kept(second, axis, 0, stop - seam, depth - 1)], axis)
    return x.narrow(axis, start, stop - start)


def _splice_by_position(whole: Tensor, part: Tensor, cuts: Sequence[_Cut], axis: int) -> Tensor:
    """The same for a cut that may turn out empty, and may then start anywhere."""
    start, length, step = cuts[axis]
    part = _splice(whole.narrow(axis, start, length, step), part, cuts, axis + 1)
    places = fn.iota(whole.graph, length) * step + start
    return AdvancedIndex([axis], [places], axis).put(whole, part, ops.Scatter("set"))


def sliced(x: Traced, entries: Sequence[Any]) -> Traced:
    """`entries` has one for each axis of `x`, and None for each new one."""
    old = [entry for entry in entries if entry is not None]
    cuts = [_shifted(_cut(entry, size), size) for entry, size in zip(old, x.memory.shape)]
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
