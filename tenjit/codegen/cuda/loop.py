"""The `loop` schedule, for element-wise groups: a thread for each element or vector.

Neighbouring threads take neighbouring elements, so that their accesses coalesce.
"""

from collections.abc import Callable, Iterator, Sequence

from tenjit.codegen import builder as b
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.elements import Point
from tenjit.codegen.loops import LoopNest, Span
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim, Index, Shape, Variable

THREADS = 256
#: In a transpose, a block covers this many elements of the axis that is read: one 32-byte sector.
SECTOR = 8
#: More lanes than this would only lengthen the code.
MOST_LANES = 8


def loop(kernel: CudaKernel) -> None:
    each_point(kernel, kernel.group.domain, Block.store_all)


def vector_lanes(kernel: CudaKernel, extent: Dim) -> int:
    """As many lanes as one access to the widest buffer holds, if they divide `extent`."""
    tensors = [*kernel.group.inputs, *kernel.group.results]
    widest = max(tensor.dtype.itemsize for tensor in tensors)
    lanes = min(kernel.target.vector_bytes // widest, MOST_LANES)
    while extent % lanes != 0:
        lanes //= 2
    return lanes


def loop_indices(loops: Sequence[Index], number: Dim, lanes: int) -> dict[Variable, Dim]:
    """The index of each of nested `loops` at iteration `number`, the last running in `lanes`."""
    if not loops:
        return {}
    extents = (*(loop.extent for loop in loops[:-1]), loops[-1].extent // lanes)
    *outer, vector = map(b.named, indexing.unravel(number, extents), extents)
    return dict(zip(loops, [*outer, vector * lanes + b.lanes(lanes)]))


class ThreadMap:
    """Assigns the points of `domain` to the threads of as many blocks as that takes."""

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
        """Yield the points of a thread of block `number`, each inside the branch that guards it."""
        indices = self._tiled if self.nest.transposes else self._linear
        return map(self.nest.point, indices(block.thread, number))

    def _linear(self, thread: Dim, number: Dim) -> Iterator[Point]:
        """A vector for each thread, and the scalar remainder for the thread after the last."""
        loops, lanes = self.nest.loops, self.lanes
        index, whole = number * THREADS + thread, self.size // lanes
        if whole != 0:
            with nvvm.below(index, whole) as vector:
                yield loop_indices(loops, vector, lanes)
        if self.size % lanes != 0:
            with b.when(b.number(index).eq(b.number(whole))):
                start = b.variable(b.number(whole * lanes), self.size)
                for element in Span(start, self.size, self.size).each():
                    yield loop_indices(loops, element, 1)

    def _tiled(self, thread: Dim, number: Dim) -> Iterator[Point]:
        """For a transpose: each block takes a tile, so that reads and writes both fill sectors."""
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
        with nvvm.below(number * THREADS + block.thread, count) as index:
            body(block, *map(b.named, indexing.unravel(index, grid), grid))

    kernel.launch((dims.ceildiv(count, THREADS),), THREADS, run)


def each_point(kernel: CudaKernel, domain: Shape, body: Callable[[Block, Point], None]) -> None:
    """Add a launch that runs `body` at each point of `domain`, in vectors where it can."""
    threads = ThreadMap(kernel, domain, kernel.group.offsets())

    def run(block: Block, number: Dim) -> None:
        for point in threads.points(block, number):
            body(block, point)

    kernel.launch((threads.blocks,), THREADS, run)
