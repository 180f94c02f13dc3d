"""The `matmul` schedule: a GEMM in which each block computes a BM x BN tile of the result.

Slices of BK of both operands stream through a ring of stages in shared memory, so that several
copies are in flight while one slice is multiplied. The sums then pass through shared memory too,
which lets the epilogue be one short loop with coalesced stores. Where tiles are too few to fill the
GPU, K is split among blocks, and a second launch adds their sums in a fixed order.
"""

from dataclasses import dataclass
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.cuda.tiles import (
    BlockMma,
    GlobalMatrix,
    SharedTile,
    epilogue_lanes,
    on_tensor_cores,
)
from tenjit.codegen.products import MatrixProduct, Product
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import HALVES, INT8, DType, widened

STAGES = 4
#: A part of a split K is at least this long, to be worth its trip through memory.
LEAST_SPLIT_K = 128
REDUCTION_THREADS = 128


def matmul(kernel: CudaKernel, anchor: Tensor) -> None:
    TiledProduct(kernel, MatrixProduct(anchor)).schedule()


@dataclass(frozen=True)
class Tiling:
    """The BM x BN x BK of a block, and the grid that its warps form over the tile."""

    bm: int
    bn: int
    bk: int
    warps: tuple[int, int]

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * nvvm.WARP

    def grid(self, product: Product) -> dims.Shape:
        rows, columns = product.rows, product.columns
        return *product.batch, dims.ceildiv(rows, self.bm), dims.ceildiv(columns, self.bn)


def tilings(left: DType, right: DType) -> tuple[Tiling, Tiling, Tiling]:
    """The tilings for small, medium and large products."""
    if on_tensor_cores(left, right):
        k = 64 // left.itemsize
        return Tiling(16, 64, 2 * k, (1, 4)), Tiling(64, 64, k, (2, 2)), Tiling(128, 128, k, (2, 2))
    return Tiling(16, 64, 32, (2, 2)), Tiling(64, 64, 16, (2, 2)), Tiling(128, 64, 16, (4, 1))


class TiledProduct:
    """Chooses the tiling and the split of K for a product, and adds its launches."""

    def __init__(self, kernel: CudaKernel, product: Product) -> None:
        self.kernel, self.product, self.dtype = kernel, product, product.anchor.dtype
        self.depth = product.taps * product.depth
        self.shape = (*product.batch, product.rows, product.columns)
        self.lanes = epilogue_lanes(self.dtype, product.columns)
        self.tilings = tilings(product.left.dtype, product.right.dtype)
        self.tiles = dims.product(self.tilings[1].grid(product))
        wanted = 2 * kernel.target.multiprocessors // dims.maximum(self.tiles, 1)
        self.parts = dims.maximum(dims.minimum(wanted, self.depth // LEAST_SPLIT_K), 1)
        self.is_split = _exceeds((self.parts, 1))

    def schedule(self) -> None:
        # No asynchronous copy is as small as a half, so sizes that allow vectors get a variant.
        operands = self._operands(indexing.identity(self.product.batch), aligned=False)
        misalignment = dims.total(x.misalignment for x in operands if self.dtype in HALVES)
        is_misaligned = dims.minimum(misalignment, 1)
        for aligned, applies in (True, 1 - is_misaligned), (False, is_misaligned):
            for tiling, chosen, parts in self._choices(aligned):
                grid = applies * chosen, parts, *tiling.grid(self.product)
                body = partial(self._tile, tiling, parts, aligned)
                self.kernel.launch(grid, tiling.threads, body, all_registers=True)
        blocks = dims.ceildiv(dims.product(self.shape) // self.lanes, REDUCTION_THREADS)
        self.kernel.launch((self.is_split * blocks,), REDUCTION_THREADS, self._add_parts)

    def _choices(self, aligned: bool) -> list[tuple[Tiling, Dim, Dim]]:
        """Each tiling, whether it is chosen, and into how many parts it splits K."""
        product, multiprocessors = self.product, self.kernel.target.multiprocessors
        (small, medium, large), blocks = self.tilings, self.tiles * self.parts
        is_small = 1 - _exceeds((product.rows, small.bm), (blocks, multiprocessors // 2))
        if dims.estimate(is_small, size=1) == 0:
            is_small = 0
        is_large: Dim = 0
        # Wider sums, or an address for each element that is copied, would not fit the registers.
        operands = self._operands(indexing.identity(product.batch), aligned)
        if widened(self.dtype).itemsize == 4 and all(matrix.has_vectors for matrix in operands):
            half_full = (product.rows, large.bm // 2), (product.columns, large.bn // 2)
            is_large = _exceeds((self.tiles, 3 * multiprocessors), *half_full)
        is_medium, parts = 1 - is_small - is_large, self.parts
        return [(small, is_small, parts), (medium, is_medium, parts), (large, is_large, 1)]

    def _tile(
        self, tiling: Tiling, parts: Dim, aligned: bool, block: Block, _: Dim, part: Dim, *cell: Dim
    ) -> None:
        """The body of a block: one of the `parts` of K, for the tile at `cell`."""
        batch, first_row, first_column = cell[:-2], cell[-2] * tiling.bm, cell[-1] * tiling.bn
        a, w = self._operands(batch, aligned)
        of_bytes = a.dtype != w.dtype == INT8
        left, right = (
            SharedTile.new(block, x.dtype, size, tiling.bk, x.k_major or of_bytes, STAGES)
            for x, size in [(a, tiling.bm), (w, tiling.bn)]
        )
        mma = BlockMma.of(block, left, right, tiling.warps)
        slices = dims.ceildiv(self.depth, tiling.bk)
        start, stop = (b.named(n * slices // parts, slices + 1) for n in (part, part + 1))

        def fetch(number: Dim, slice: Value, bound: Dim) -> None:
            with b.when(b.number(number) < stop):
                first_k = b.variable(slice, bound) * tiling.bk
                a.fetch(block, left.stage(number % STAGES), first_row, first_k)
                w.fetch(block, right.stage(number % STAGES), first_column, first_k)
            nvvm.commit_group()

        # The last slice, which may be short, goes first. So the main loop never tests for K's end.
        with b.loop(start, start + STAGES - 1) as prologue:
            number = b.number(prologue.index)
            fetch(prologue.index, b.select(number.eq(start), stop, number) - 1, slices)
        with b.loop(start, stop, mma.zeros()) as iteration:
            nvvm.wait_group(STAGES - 2)
            nvvm.barrier()  # This slice has arrived, and everyone is done with the last.
            ahead = iteration.index + STAGES - 1
            fetch(ahead, b.number(ahead - 1), self.depth // tiling.bk)
            stage = iteration.index % STAGES
            iteration.carry = mma.multiply(left.stage(stage), right.stage(stage), iteration.carry)

        edges = self.product.rows, self.product.columns
        for row, column, sums in mma.sweep(iteration.carry, (first_row, first_column), edges):
            for is_split in b.specialize(0 if parts == 1 else self.is_split):
                if is_split:
                    offset = indexing.ravel((*batch, row, column), self.shape)
                    self._partial_sums(block, part)[offset] = sums
                else:
                    self._finish(block, batch, row, column, sums)

    def _operands(self, batch: Position, aligned: bool) -> tuple[GlobalMatrix, GlobalMatrix]:
        product = self.product

        def in_right(column: Dim, k: Dim) -> Position:
            return product.in_right(batch, k, column)

        in_left = partial(product.in_left, batch)
        matrix = partial(GlobalMatrix, aligned=aligned and self.dtype in HALVES)
        return (
            matrix(product.left, (product.rows, self.depth), in_left, product.padded),
            matrix(product.right, (product.columns, self.depth), in_right),
        )

    def _add_parts(self, block: Block, number: Dim) -> None:
        """The second launch of a split K: add up the partial sums, and run the epilogue."""
        shape = (*self.shape[:-1], self.product.columns // self.lanes)
        with nvvm.below(number * block.threads + block.thread, dims.product(shape)) as index:
            *batch, row, vector = indexing.unravel(index, shape)
            zero = b.constant(0, widened(self.dtype), self.lanes)
            with b.loop(0, self.parts, [zero]) as part:
                sums = self._partial_sums(block, part.index)[self._columns(index)]
                part.carry = [part.carry[0] + sums]
            self._finish(block, tuple(batch), row, self._columns(vector), *part.carry)

    def _columns(self, vector: Dim) -> Dim:
        return vector * self.lanes + b.lanes(self.lanes)

    def _partial_sums(self, block: Block, part: Dim) -> Pointer:
        size = dims.product(self.shape)
        return block.scratch(widened(self.dtype), self.is_split * self.parts * size) + part * size

    def _finish(self, block: Block, batch: Position, row: Dim, column: Dim, sums: Value) -> None:
        block.epilogue(self.product.anchor, self.product.in_result(batch, row, column), sums)


def _exceeds(*pairs: tuple[Dim, Dim]) -> Dim:
    """1 if the first of every pair is greater than the second, else 0."""
    return dims.is_negative(dims.maximum(*(limit - value for value, limit in pairs)))
