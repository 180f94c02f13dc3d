"""Concatenation: a plain loop for each part, which computes it straight into its place."""

from collections.abc import Iterator

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.cpu.kernel import Kernel, Task
from tenjit.compiler.codegen.cpu.loop import Loops, accessed_offsets
from tenjit.compiler.codegen.elements import point_at
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position


def concat(kernel: Kernel, anchor: Tensor) -> None:
    group = kernel.group
    parts = []
    for part, corner in _parts(anchor, (0,) * anchor.rank, set(group.members)):
        own = indexing.identity(part.shape)
        shifted = point_at(anchor.shape, tuple(i + start for i, start in zip(own, corner)))
        offsets = [dims.substitute(offset, shifted) for offset in accessed_offsets(kernel)]
        offsets += (offset for _, offset in group.load_offsets([(part, own)]))
        if part.size != 0:
            parts.append((part, shifted, Loops(kernel, part.shape, offsets)))

    def body(task: Task, number: Dim) -> None:
        # The parts' tasks are numbered in a row.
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
