"""What both devices share for the two ops that move data: concatenation and scatter.

Each part of a concatenation is computed straight into its place in the result.

A scatter takes two steps: it copies the operand, then applies the updates in order. Each element is
updated by one task or thread only, so nothing races and repeated indices give the same bits on
every run.

Before a scatter updates an input in place, it saves the affected rows to an *undo log*, so that a
failed call can restore them. The log holds the row numbers, then the rows. All are saved before any
is updated, so they can be restored in any order.
"""

from collections.abc import Iterator

from tenjit.codegen import builder as b
from tenjit.codegen import elementwise
from tenjit.codegen.builder import Pointer
from tenjit.codegen.elements import Elements, Point, point_at
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import Group
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import INT64


class ConcatPart:
    """An operand of a concatenation, placed at `corner`. Its loops run over its own shape."""

    def __init__(self, group: Group, anchor: Tensor, tensor: Tensor, corner: Position) -> None:
        self.anchor, self.tensor, self.shape = anchor, tensor, tensor.shape
        self._own = indexing.identity(tensor.shape)
        self._shifted = point_at(anchor.shape, tuple(i + at for i, at in zip(self._own, corner)))
        self.offsets = [dims.substitute(offset, self._shifted) for offset in group.offsets()]
        self.offsets += (offset for _, offset in group.load_offsets([(tensor, self._own)]))

    def store(self, elements: Elements, point: Point) -> None:
        elements.bind(self.anchor, elements.value(self.tensor, self._own, point))
        moved = {axis: dims.substitute(at, point) for axis, at in self._shifted.items()}
        elements.store_all({**point, **moved})


def concat_parts(group: Group, anchor: Tensor) -> list[ConcatPart]:
    leaves = _leaves(anchor, (0,) * anchor.rank, set(group.members))
    return [ConcatPart(group, anchor, leaf, corner) for leaf, corner in leaves if leaf.size != 0]


def _leaves(
    tensor: Tensor, corner: Position, inside: set[Tensor]
) -> Iterator[tuple[Tensor, Position]]:
    if tensor not in inside or not isinstance(tensor.op, ops.Concat):
        yield tensor, corner
        return
    (first, second), axis = tensor.operands, tensor.op.axis
    yield from _leaves(first, corner, inside)
    moved = (*corner[:axis], corner[axis] + first.shape[axis], *corner[axis + 1 :])
    yield from _leaves(second, moved, inside)


def copy_operand(elements: Elements, anchor: Tensor, point: Point) -> None:
    everywhere = indexing.identity(anchor.shape)
    elements.bind(anchor, elements.value(anchor.operands[0], everywhere, point))
    elements.store_all(point)


def apply_update(elements: Elements, anchor: Tensor, number: Dim, row: Dim, column: Dim) -> None:
    """Apply `column` of the update `number`, whose index is `row`."""
    op, dtype, target = anchor.op, anchor.dtype, elements.target
    assert isinstance(op, ops.Scatter)
    value = elements.value(anchor.operands[2], (number, column))
    if op.combiner:
        result = elements.buffers[elements.group.results[0]]
        raw = result[indexing.ravel((row, column), anchor.shape)]
        pair = elementwise.from_storage(raw, dtype, target), value
        value = elementwise.lower(op.combiner, pair, (dtype, dtype), dtype, target)
    elements.epilogue(anchor, (row, column), value)


def log_shape(anchor: Tensor) -> tuple[Dim, Dim]:
    """The undo log's entries and their width. It never has more entries than there are rows."""
    return dims.minimum(anchor.operands[1].size, anchor.shape[0]), anchor.shape[1]


def log_bytes(anchor: Tensor) -> Dim:
    entries, width = log_shape(anchor)
    return entries * (INT64.itemsize + width * anchor.dtype.itemsize)


def move_logged(
    elements: Elements, anchor: Tensor, log: Pointer, restore: bool, entry: Dim, column: Dim
) -> None:
    """Save or restore one element: `column` of the row that is number `entry` in the undo log."""
    (entries, width), rows, indices = log_shape(anchor), anchor.shape[0], anchor.operands[1]
    numbers, state = log.to(INT64), elements.buffers[elements.group.results[0]]
    if restore:
        row = numbers[entry]
    else:
        row = b.select(b.number(entries) < rows, elements.value(indices, (entry,)), entry)
        numbers[entry] = row
    saved, offset = (numbers + entries).to(state.dtype), b.variable(row, rows) * width + column
    if restore:
        state[offset] = saved[entry * width + column]
    else:
        saved[entry * width + column] = state[offset]
