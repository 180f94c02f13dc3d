"""The `sort` schedule: a merge sort in which each key has a thread that computes its rank.

The first launch sorts tiles in shared memory, by counting the keys that precede each key. Each
later launch merges `FAN` sorted runs into one, by a binary search in each of the other runs. For a
top k, a run keeps only its first k keys.
"""

from collections.abc import Callable, Iterator
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.cuda.loop import THREADS, each_thread
from tenjit.codegen.loops import Span
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.types import INT32, INT64, DType

TILE = THREADS
FAN = 8
#: The number of merge launches. The last merges all runs that are left, which are more than
#: `FAN` only from 2**26 keys on.
MERGES = 6


def sort(kernel: CudaKernel, anchor: Tensor) -> None:
    (keys,), length = anchor.operands, anchor.operands[0].shape[1]
    sorter = MergeSort(kernel, keys.shape, keys.dtype, anchor.shape[1])
    sorter.sort(lambda block, row, index: block.value(keys, (row, index)))

    def store(block: Block, row: Dim, rank: Dim) -> None:
        _, indices = sorter.result(block)
        block.epilogue(anchor, (row, rank), indices[row * length + rank])

    each_thread(kernel, anchor.shape, store)


class MergeSort:
    """Sorts each row of a matrix of keys in the kernel's scratch, keeping the `count` smallest."""

    def __init__(self, kernel: CudaKernel, shape: Shape, dtype: DType, count: Dim) -> None:
        self.kernel, (self.rows, self.length), self.dtype, self.count = kernel, shape, dtype, count
        #: For each merge, 1 if the rows are long enough to need it, and else 0.
        self._needed = [dims.is_negative(TILE * FAN**n - self.length) for n in range(MERGES)]

    def sort(self, key_at: Callable[[Block, Dim, Dim], Value]) -> None:
        """Add the launches. `key_at(block, row, index)` gives a key."""
        self._sort_tiles(key_at)
        for level, needed in enumerate(self._needed):
            run = TILE * FAN**level
            grid = needed * self.rows, dims.ceildiv(self.length, run), dims.minimum(run, self.count)
            each_thread(self.kernel, grid, partial(self._merge, level))

    def result(self, block: Block) -> tuple[Pointer, Pointer]:
        """For later launches: the sorted keys, and their original indices."""
        return self._buffers(block, dims.total(self._needed))

    def _buffers(self, block: Block, level: Dim) -> tuple[Pointer, Pointer]:
        """The keys and indices after `level` merges. Launches alternate between two such pairs."""
        size = self.rows * self.length
        indices = block.scratch(b.BYTE, 2 * size * (INT64.itemsize + self.dtype.itemsize)).to(INT64)
        start = b.number(level) % 2 * size
        return (indices + 2 * size).to(self.dtype) + start, indices + start

    def _sort_tiles(self, key_at: Callable[[Block, Dim, Dim], Value]) -> None:
        length, width = self.length, dims.maximum(dims.minimum(self.length, TILE), 1)
        together = TILE // width  # Short rows share a block.

        def body(block: Block, group: Dim, tile: Dim) -> None:
            shared, member = block.shared(self.dtype, TILE), block.thread % width

            def own_key() -> Iterator[tuple[Dim, Dim]]:
                with (
                    nvvm.below(block.thread // width, together) as neighbour,
                    nvvm.below(group * together + neighbour, self.rows) as row,
                    nvvm.below(tile * TILE + member, length) as index,
                ):
                    yield row, index

            for row, index in own_key():
                shared[block.thread] = key_at(block, row, index)
            nvvm.barrier()
            for row, index in own_key():
                key, rank = shared[block.thread], b.Alloca(b.constant(0, INT32))
                for other in Span.whole(dims.minimum(length - tile * TILE, TILE)).each():
                    other_key = shared[block.thread - member + other]
                    rank.value += _precedes(other_key, key, b.number(other) < member).astype(INT32)
                start = row * length + tile * TILE
                self._put(block, 0, start, rank.value.astype(INT64), key, b.number(index))

        grid = dims.ceildiv(self.rows, together), dims.ceildiv(length, TILE)
        self.kernel.launch(grid, TILE, body)

    def _merge(self, level: int, block: Block, row: Dim, run: Dim, member: Dim) -> None:
        size, (keys, indices) = TILE * FAN**level, self._buffers(block, level)
        runs, start = dims.ceildiv(self.length, size), row * self.length
        siblings = Span.whole(runs) if level == MERGES - 1 else Span.block(run // FAN, FAN, runs)
        with nvvm.below(run * size + member, self.length) as index:
            key, rank = keys[start + index], b.Alloca(b.number(member))
            for other in siblings.each():
                with b.when(b.number(other).ne(b.number(run))):
                    kept = dims.minimum(self.length - other * size, size, self.count)
                    earlier = b.number(other) < run
                    rank.value += _search(keys + (start + other * size), kept, key, earlier)
            merged = start + siblings.start * size
            self._put(block, level + 1, merged, rank.value, key, indices[start + index])

    def _put(
        self, block: Block, level: int, start: Dim, rank: Value, key: Value, index: Value
    ) -> None:
        keys, indices = self._buffers(block, level)
        with b.when(rank < self.count):
            keys[rank + start], indices[rank + start] = key, index


def _precedes(other: Value, key: Value, is_earlier: Value) -> Value:
    """Whether `other` sorts before `key`. Equal keys keep their order, so the sort is stable."""
    return (other < key) | (other.eq(key) & is_earlier)


def _search(run: Pointer, count: Dim, key: Value, earlier: Value) -> Value:
    """How many keys of a sorted run precede `key`."""
    with b.loop_while(lambda low, high: low < high, [b.number(0), b.number(count)]) as search:
        low, high = search.carry
        middle = (low + high) >> 1
        beyond = _precedes(run[middle], key, earlier)
        search.carry = [b.select(beyond, middle + 1, low), b.select(beyond, high, middle)]
    found: Value = search.carry[0]
    return found
