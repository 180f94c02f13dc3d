"""Plain loops: element-wise ops and gathers over any views, and concatenation."""

from collections.abc import Iterator, Sequence

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.cpu.kernel import Kernel, Task
from tenjit.compiler.codegen.cpu.nest import (
    GRAIN,
    TRANSPOSE_TILE,
    Blocks,
    Nest,
    store_offsets,
    sweep,
    vector_lanes,
)
from tenjit.compiler.codegen.elements import Point, point_at
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.indexing import Position


class Loops:
    """Vectorised loops over `domain`, in tasks."""

    def __init__(self, kernel: Kernel, domain: Shape, offsets: Sequence[Dim]) -> None:
        self.nest = Nest.plan(domain, offsets)
        self.lanes = vector_lanes(kernel.group, kernel.target)
        most = TRANSPOSE_TILE if self.nest.transposes else GRAIN
        self.blocks = Blocks.of(self.nest.loops, unit=self.lanes, most=most)

    def points(self, cell: Sequence[Dim]) -> Iterator[Point]:
        return map(self.nest.point, sweep(self.blocks.spans(cell), self.lanes))


def _offsets(kernel: Kernel) -> list[Dim]:
    group = kernel.group
    return store_offsets(group.stores) + [offset for _, offset in group.load_offsets(group.stores)]


def loop(kernel: Kernel) -> None:
    loops = Loops(kernel, kernel.group.domain, _offsets(kernel))

    def body(task: Task, *cell: Dim) -> None:
        for point in loops.points(cell):
            task.store_all(point)

    kernel.phase(loops.blocks.grid, body)


def concat(kernel: Kernel, anchor: Tensor) -> None:
    """Each part is computed straight into its place. The parts' tasks are numbered in a row."""
    group = kernel.group
    parts = []
    for part, corner in _parts(anchor, (0,) * anchor.rank, set(group.members)):
        own = indexing.identity(part.shape)
        shifted = point_at(anchor.shape, tuple(i + start for i, start in zip(own, corner)))
        offsets = [dims.substitute(offset, shifted) for offset in _offsets(kernel)]
        offsets += (offset for _, offset in group.load_offsets([(part, own)]))
        if part.size != 0:
            parts.append((part, shifted, Loops(kernel, part.shape, offsets)))

    def body(task: Task, number: Dim) -> None:
        for part, shifted, loops in parts:
            count = dims.product(grid := loops.blocks.grid)
            with b.when((b.number(number) >= 0) & (b.number(number) < count)):
                cell = indexing.unravel(b.variable(b.number(number), count), grid)
                for point in loops.points([b.named(*entry) for entry in zip(cell, grid)]):
                    task.give(anchor, task.value(part, indexing.identity(part.shape), point))
                    moved = {axis: dims.substitute(at, point) for axis, at in shifted.items()}
                    task.store_all({**point, **moved})
            number -= count

    kernel.phase((dims.total(dims.product(loops.blocks.grid) for *_, loops in parts),), body)


def _parts(
    tensor: Tensor, corner: Position, inside: set[Tensor]
) -> Iterator[tuple[Tensor, Position]]:
    """The leaves of a tree of concatenations, and where each starts."""
    if tensor not in inside or not isinstance(tensor.op, ops.Concat):
        yield tensor, corner
        return
    (first, second), axis = tensor.operands, tensor.op.axis
    yield from _parts(first, corner, inside)
    moved = (*corner[:axis], corner[axis] + first.shape[axis], *corner[axis + 1 :])
    yield from _parts(second, moved, inside)
