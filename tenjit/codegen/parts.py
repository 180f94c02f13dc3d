"""The parts of a concatenation, each of which is computed straight into its place."""

from collections.abc import Iterator

from tenjit.codegen.elements import Elements, Point, point_at
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.groups import Group
from tenjit.dialect.indexing import Position


class Part:
    """A leaf of the tree of concatenations. Its loops run over its own shape."""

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


def parts(group: Group, anchor: Tensor) -> list[Part]:
    leaves = _leaves(anchor, (0,) * anchor.rank, set(group.members))
    return [Part(group, anchor, tensor, corner) for tensor, corner in leaves if tensor.size != 0]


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
