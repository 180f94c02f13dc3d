"""Plain loops: a thread for each element or vector, with neighbouring threads side by side."""

from collections.abc import Callable, Iterator, Sequence

from tenjit.codegen import builder as b
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.elements import Point
from tenjit.codegen.loops import LoopNest, Span
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim, Index, Shape, Variable

THREADS = 256
#: In a transpose, a block covers this many steps along the axis that is read: one 32-byte sector.
SECTOR = 8
#: More lanes than this would only lengthen the code.
MOST_LANES = 8


def vector_lanes(kernel: CudaKernel, extent: Dim) -> int:
    """As many lanes as one access to the widest buffer holds, if they divide `extent`."""
    tensors = [*kernel.group.inputs, *kernel.group.results]
    widest = max(tensor.dtype.itemsize for tensor in tensors)
    lanes = min(kernel.target.vector_bytes // widest, MOST_LANES)
    while extent % lanes != 0:
        lanes //= 2
    return lanes


def loop_indices(loops: Sequence[Index], number: Dim, lanes: int) -> dict[Variable, Dim]:
    """Where nested loops are at their turn `number`, if the last runs in vectors of `lanes`."""
    if not loops:
        return {}
    extents = (*(loop.extent for loop in loops[:-1]), loops[-1].extent // lanes)
    *outer, vector = map(b.named, indexing.unravel(number, extents), extents)
    return dict(zip(loops, [*outer, vector * lanes + b.lanes(lanes)]))


class ThreadMap:
    """Deals the points of `domain` out to the threads of `blocks` blocks."""

    def __init__(self, kernel: CudaKernel, domain: Shape, offsets: Sequence[Dim]) -> None:
        self.nest = nest = LoopNest.plan(domain, offsets)
        self.size = dims.product(loop.extent for loop in nest.loops)
        # A single loop has one remainder, and its vectors are aligned whatever its length.
        row = 0 if len(nest.loops) == 1 else nest.loops[-1].extent if nest.loops else 1
        self.lanes = vector_lanes(kernel, row)
        self.grid: Shape = (dims.ceildiv(self.size, THREADS * self.lanes),)
        if nest.transposes:
            *outer, across, along = (loop.extent for loop in nest.loops)
            self.grid = *outer, dims.ceildiv(across, SECTOR), dims.ceildiv(along, THREADS // SECTOR)
        self.blocks = dims.product(self.grid)

    def points(self, block: Block, number: Dim) -> Iterator[Point]:
        """For the threads of the block `number`."""
        turns = self._tile if self.nest.transposes else self._run
        return map(self.nest.point, turns(block.thread, number))

    def _run(self, thread: Dim, number: Dim) -> Iterator[Point]:
        loops, lanes = self.nest.loops, self.lanes
        mine, whole = number * THREADS + thread, self.size // lanes
        if whole != 0:
            with nvvm.below(mine, whole) as vector:
                yield loop_indices(loops, vector, lanes)
        if self.size % lanes != 0:
            with b.when(b.number(mine).eq(b.number(whole))):
                start = b.variable(b.number(whole * lanes), self.size)
                for turn in Span(start, self.size, self.size).each():
                    yield loop_indices(loops, turn, 1)

    def _tile(self, thread: Dim, number: Dim) -> Iterator[Point]:
        *outer, across, along = map(b.named, indexing.unravel(number, self.grid), self.grid)
        (*_, rows, columns), width = self.nest.loops, THREADS // SECTOR
        with (
            nvvm.below(across * SECTOR + thread // width, rows.extent) as row,
            nvvm.below(along * width + thread % width, columns.extent) as column,
        ):
            yield dict(zip(self.nest.loops, [*outer, row, column]))


def each_thread(kernel: CudaKernel, grid: Shape, body: Callable[..., None]) -> None:
    """Add a launch with a thread for each cell of `grid`, which runs `body(block, *cell)`."""
    count = dims.product(grid)

    def run(block: Block, number: Dim) -> None:
        with nvvm.below(number * THREADS + block.thread, count) as mine:
            body(block, *map(b.named, indexing.unravel(mine, grid), grid))

    kernel.launch((dims.ceildiv(count, THREADS),), THREADS, run)


def loop(kernel: CudaKernel) -> None:
    threads = ThreadMap(kernel, kernel.group.domain, kernel.group.offsets())

    def body(block: Block, number: Dim) -> None:
        for point in threads.points(block, number):
            block.store_all(point)

    kernel.launch((threads.blocks,), THREADS, body)
