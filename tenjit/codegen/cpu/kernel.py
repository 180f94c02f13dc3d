"""What a schedule builds with: the group's elements, scratch memory, and tasks for the pool.

Cuts loops into the blocks that the pool's tasks take.

Wakes the pages of weights that are about to be prefetched.

Linux marks pages as idle to learn which are in use, and only a real access undoes that. Until then
each prefetch there takes ten times as long, which can halve the speed of a product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.simd import Accesses
from tenjit.codegen.elements import Elements, Point, resolve
from tenjit.codegen.elementwise import storage_dtype
from tenjit.codegen.loops import Span
from tenjit.codegen.sizes import aligned, bind_symbols_lazily
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim, Index, Shape, Symbol
from tenjit.dialect.groups import Group
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import INT64, DType
from tenjit.runtime.artifact import Frame
from tenjit.target import CACHE_LINE, Target

#: A kernel's arguments are words: these, then the address of each input and each result.
FRAME, SHARED_SCRATCH, OWN_SCRATCH, SCRATCH_STRIDE, FIRST_CHECK, TASK, BUFFERS = range(7)
#: In bytes. The hardware's own prefetcher follows a longer run.
MOST_PREFETCHED = 512


@dataclass(frozen=True)
class Phase:
    """A function that the pool calls once for each of `count` tasks."""

    function: b.Function
    count: Dim


class Task(Elements):
    """The inside of a phase's function."""

    def __init__(self, kernel: "CpuKernel", arguments: Pointer, thread: Value) -> None:
        self.kernel, self._arguments, self._thread = kernel, arguments, thread
        self.frame = Pointer.at(arguments[FRAME], INT64)
        self._scratch_used: Dim = 0
        self.accesses = Accesses()
        bind_symbols_lazily(self.frame, kernel.symbols)
        tensors = [*kernel.group.inputs, *kernel.group.results]
        buffers = {
            tensor: Pointer.at(arguments[BUFFERS + number], storage_dtype(tensor.dtype))
            for number, tensor in enumerate(tensors)
        }
        super().__init__(kernel.group, buffers, kernel.target, self._report)

    def scratch(self, dtype: DType, count: Dim) -> Pointer:
        """Room that is this thread's alone, and holds nothing from one task to the next."""
        start = self._scratch_used
        self._scratch_used += aligned(count * dtype.itemsize)
        self.kernel.own_scratch = dims.maximum(self.kernel.own_scratch, self._scratch_used)
        with b.hoisted(0):
            base = self._arguments[OWN_SCRATCH] + self._thread * self._arguments[SCRATCH_STRIDE]
            return Pointer.at(base + b.number(start), dtype)

    def shared_scratch(self, dtype: DType, count: Dim) -> Pointer:
        """The one buffer through which a phase hands values to the next."""
        self.kernel.shared_scratch = aligned(count * dtype.itemsize)
        with b.hoisted(0):
            return Pointer.at(self._arguments[SHARED_SCRATCH], dtype)

    def prefetch(self, tensor: Tensor, position: Position, count: int) -> None:
        """Ask the cache for `count` elements from `position` on, which need not exist."""
        self.prefetch_at(*tensor.locate(position), count)

    def prefetch_results(self, point: Point, count: int) -> None:
        """Likewise for what an epilogue writes from `point` on, and what it reads only once."""
        group = self.group
        writes = zip(group.results, group.store_offsets())
        self.prefetch_streams([*group.load_offsets(group.stores), *writes], point, count)

    def prefetch_streams(
        self, accesses: Sequence[tuple[Tensor, Dim]], point: Point, count: int
    ) -> None:
        """Likewise at these offsets, in those of the tensors that are as large as the domain."""
        size = dims.product(self.group.domain)
        for tensor, offset in accesses:
            if tensor.size == size and dims.variables(offset) <= {*point, *self.kernel.symbols}:
                self.prefetch_at(tensor, resolve(offset, point), count)

    def prefetch_at(self, base: Tensor, offset: Dim, count: int) -> None:
        if base in self.buffers:
            first = self.buffers[base] + offset
            for line in range(0, min(count * base.dtype.itemsize, MOST_PREFETCHED), CACHE_LINE):
                (first.to(b.BYTE) + line).prefetch(1)

    def _read(self, buffer: Pointer, offset: Dim) -> Value:
        return self.accesses.load(buffer, offset)

    def _write(self, buffer: Pointer, offset: Dim, raw: Value) -> None:
        self.accesses.store(buffer, offset, raw)

    def _report(self, check: int, index: Value, extent: Dim) -> None:
        fault = self._arguments[FIRST_CHECK] + (check + 1)
        with b.when((self.frame + Frame.FAULT).compare_and_swap(0, fault)):
            self.frame[Frame.FAULT_INDEX] = index
            self.frame[Frame.FAULT_EXTENT] = extent


class CpuKernel:
    """The code for one group, which serves every group that is like it."""

    def __init__(
        self,
        name: str,
        group: Group,
        program: b.Program,
        target: Target,
        symbols: Sequence[Symbol],
        weight_bytes: int,
    ) -> None:
        self.name, self.group, self.program = name, group, program
        self.target, self.symbols, self.weight_bytes = target, symbols, weight_bytes
        self.phases: list[Phase] = []
        self.own_scratch: Dim = 0
        self.shared_scratch: Dim = 0

    def phase(self, grid: Shape, body: Callable[..., None]) -> None:
        """Add a task for each cell of `grid`, which runs `body(task, *cell)`.

        The split must not depend on the number of threads, or the result's bits would.
        """
        count = dims.product(grid)

        def run(arguments: Pointer, number: Value, thread: Value) -> None:
            task = Task(self, arguments, thread)
            cell = indexing.unravel(b.variable(number, count), grid)
            body(task, *(b.named(entry, extent) for entry, extent in zip(cell, grid)))

        name = self.name + "_next" * len(self.phases)
        self.phases.append(Phase(self.program.define(name, [INT64, None, None], run), count))


#: About how many elements make a task: a few microseconds of work.
GRAIN = 8192
#: How many rows of a matrix the hardware's prefetcher can follow at once.
STRIP = 8


def typical(size: Dim) -> int:
    """What to choose a schedule for. Where a symbol is small, the choice matters little."""
    return dims.estimate(size, 1024)


@dataclass(frozen=True)
class Blocks:
    """A split of some loops into the blocks that tasks take."""

    loops: Sequence[Index]
    sizes: Sequence[Dim]

    @staticmethod
    def of(loops: Sequence[Index], work: Dim = 1, unit: int = 1, most: int = GRAIN) -> "Blocks":
        """Blocks of about `GRAIN` elements, when a turn of the innermost loop takes `work`.

        The innermost block is a multiple of `unit`, and at most `most`.
        """
        sizes: list[Dim] = []
        for loop in reversed(loops):
            size = (
                dims.maximum(dims.minimum(GRAIN // dims.maximum(work, 1), most) // unit, 1) * unit
            )
            sizes.insert(0, size)
            # Not from `size`, whose formula would then double with each loop.
            work, unit, most = work * dims.minimum(most, loop.extent), 1, GRAIN
        return Blocks(loops, sizes)

    @property
    def grid(self) -> dims.Shape:
        return tuple(dims.ceildiv(loop.extent, size) for loop, size in zip(self.loops, self.sizes))

    def spans(self, cell: Sequence[Dim]) -> dict[Index, Span]:
        blocks = zip(self.loops, cell, self.sizes)
        return {loop: Span.block(number, size, loop.extent) for loop, number, size in blocks}


PAGE = 4096


@dataclass(frozen=True)
class Pages:
    """Those of `size` bytes from `first` on, as far as they lie in `tensor`, or else among the
    model's weights."""

    task: Task
    first: Pointer
    size: Dim
    tensor: Tensor | None = None

    def announce(self) -> None:
        """Some time before `wake`, so that it need not wait for pages that are awake."""
        self._each("announce_pages", lambda byte: byte.prefetch(2))

    def wake(self) -> None:
        self._each("wake_pages", Pointer.touch)

    def _each(self, name: str, visit: Callable[[Pointer], None]) -> None:
        task, tensor = self.task, self.tensor
        length = tensor.type.nbytes if tensor else task.kernel.weight_bytes

        def body(low: Value, length: Value, first: Pointer, count: Value) -> None:
            high = low + length - 1
            with b.when(length > 0), b.loop(0, b.variable(count)) as page:
                address = (first + ((page.index + 1) * PAGE - 1)).address
                visit(Pointer.at(b.larger(b.smaller(address, high), low), b.BYTE))

        if length != 0:
            low = task.buffers[tensor].address if tensor else task.frame[Frame.WEIGHTS]
            function = task.kernel.program.shared(name, [None, None, b.BYTE, None], body)
            function(low, length, self.first.to(b.BYTE), dims.ceildiv(self.size, PAGE))
