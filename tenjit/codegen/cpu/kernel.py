"""What a schedule builds with: the group's elements, scratch memory, and tasks for the pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.unrolled import Accesses
from tenjit.codegen.elements import Elements, Point, resolve
from tenjit.codegen.sizes import aligned, bind_symbols_lazily
from tenjit.codegen.storage import storage_dtype
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim, Shape, Symbol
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

    def __init__(self, kernel: "Kernel", arguments: Pointer, thread: Value) -> None:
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


class Kernel:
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
