"""Plain loops: element-wise ops and gathers over any views."""

from collections.abc import Iterator, Sequence

from tenjit.compiler.codegen.cpu.blocks import GRAIN, TRANSPOSE_TILE, Blocks
from tenjit.compiler.codegen.cpu.kernel import Kernel, Task
from tenjit.compiler.codegen.elements import Point
from tenjit.compiler.codegen.nest import Nest, vector_lanes
from tenjit.compiler.codegen.span import sweep
from tenjit.dialect.dims import Dim, Shape


class Loops:
    """Vectorised loops over `domain`, in tasks."""

    def __init__(self, kernel: Kernel, domain: Shape, offsets: Sequence[Dim]) -> None:
        self.nest = Nest.plan(domain, offsets)
        self.lanes = vector_lanes(kernel.group, kernel.target)
        most = TRANSPOSE_TILE if self.nest.transposes else GRAIN
        self.blocks = Blocks.of(self.nest.loops, unit=self.lanes, most=most)

    def points(self, cell: Sequence[Dim]) -> Iterator[Point]:
        return map(self.nest.point, sweep(self.blocks.spans(cell), self.lanes))


def loop(kernel: Kernel) -> None:
    loops = Loops(kernel, kernel.group.domain, kernel.group.offsets())

    def body(task: Task, *cell: Dim) -> None:
        for point in loops.points(cell):
            task.store_all(point)

    kernel.phase(loops.blocks.grid, body)
