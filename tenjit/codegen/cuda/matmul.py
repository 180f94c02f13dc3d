"""Matrix products, a tile of the result for each block.

Slices of both operands stream through a ring of stages in shared memory, so that several are on
their way while one is multiplied. The sums then pass through shared memory too, which lets the
epilogue be one short loop with coalesced stores. Where tiles are too few to fill the GPU, the
depth is split among blocks, and a second launch adds up their sums in a fixed order.
"""

from dataclasses import dataclass
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.cuda.tiles import Cores, Matrix, SharedTile, epilogue_lanes
from tenjit.codegen.products import MatrixProduct, Product
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import HALVES, DType, widened

STAGES = 4
#: A part of the depth has at least this many steps, to be worth its trip through memory.
LEAST_STEPS = 128
GATHERING_THREADS = 128


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    steps: int
    warps: tuple[int, int]

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * nvvm.WARP

    def grid(self, product: Product) -> dims.Shape:
        rows, columns = product.rows, product.columns
        return *product.batch, dims.ceildiv(rows, self.rows), dims.ceildiv(columns, self.columns)


def tilings(dtype: DType) -> tuple[Tiling, Tiling, Tiling]:
    """For small products, medium ones and large ones."""
    if dtype in HALVES:
        return Tiling(16, 64, 64, (1, 4)), Tiling(64, 64, 32, (2, 2)), Tiling(128, 128, 32, (2, 2))
    return Tiling(16, 64, 32, (2, 2)), Tiling(64, 64, 16, (2, 2)), Tiling(128, 64, 16, (4, 1))


def matmul(kernel: CudaKernel, anchor: Tensor) -> None:
    TiledProduct(kernel, MatrixProduct(anchor)).schedule()


def _exceeds(*pairs: tuple[Dim, Dim]) -> Dim:
    """1 where the first of each pair is the greater, and otherwise 0."""
    return dims.is_negative(dims.maximum(*(limit - value for value, limit in pairs)))


class TiledProduct:
    """Where sizes are symbolic, each tiling that may suit gets a launch, and all but one of the
    grids come out empty."""

    def __init__(self, kernel: CudaKernel, product: Product) -> None:
        self.kernel, self.product, self.dtype = kernel, product, product.anchor.dtype
        self.depth = product.taps * product.depth
        self.shape = (*product.batch, product.rows, product.columns)
        self.lanes = epilogue_lanes(self.dtype, product.columns)
        small, medium, large = tilings(self.dtype)
        tiles, places = dims.product(medium.grid(product)), kernel.target.multiprocessors

        wanted = dims.minimum(2 * places // dims.maximum(tiles, 1), self.depth // LEAST_STEPS)
        self.parts = dims.maximum(wanted, 1)
        self.is_split = _exceeds((self.parts, 1))

        is_small = 1 - _exceeds((product.rows, small.rows), (tiles * self.parts, places // 2))
        if dims.estimate(is_small, size=1) == 0:
            is_small = 0
        is_large: Dim = 0
        # Wider sums, or an address for each element that is copied, would not fit the registers.
        operands = self._operands(indexing.identity(product.batch))
        if widened(self.dtype).itemsize == 4 and all(matrix.has_vectors for matrix in operands):
            half_full = (product.rows, large.rows // 2), (product.columns, large.columns // 2)
            is_large = _exceeds((tiles, 3 * places), *half_full)
        self.choices = {small: is_small, medium: 1 - is_small - is_large, large: is_large}

    def schedule(self) -> None:
        *_, large = self.choices
        for tiling, chosen in self.choices.items():
            if chosen != 0:
                parts = 1 if tiling is large else self.parts
                grid = chosen, parts, *tiling.grid(self.product)
                body = partial(self._tile, tiling, parts)
                self.kernel.launch(grid, tiling.threads, body, all_registers=True)
        if self.is_split != 0:
            blocks = dims.ceildiv(dims.product(self.shape) // self.lanes, GATHERING_THREADS)
            self.kernel.launch((self.is_split * blocks,), GATHERING_THREADS, self._gather)

    def _tile(
        self, tiling: Tiling, parts: Dim, block: Block, _: Dim, part: Dim, *cell: Dim
    ) -> None:
        """One of `parts` of the depth, for the tile at `cell`."""
        batch, top, side = cell[:-2], cell[-2] * tiling.rows, cell[-1] * tiling.columns
        a, w = self._operands(batch)
        left = SharedTile.new(block, self.dtype, tiling.rows, tiling.steps, a.by_step, STAGES)
        right = SharedTile.new(block, w.dtype, tiling.columns, tiling.steps, w.by_step, STAGES)
        cores = Cores.of(block, self.dtype, left, right, tiling.warps)
        slices = dims.ceildiv(self.depth, tiling.steps)
        start, stop = (b.named(n * slices // parts, slices + 1) for n in (part, part + 1))

        def fetch(number: Dim) -> None:
            with b.when(b.number(number) < stop):
                slice = b.variable(b.number(number), slices)
                a.fetch(block, left.stage(slice % STAGES), top, slice * tiling.steps)
                w.fetch(block, right.stage(slice % STAGES), side, slice * tiling.steps)
            nvvm.commit_group()

        with b.loop(start, start + STAGES - 1) as early:
            fetch(early.index)
        with b.loop(start, stop, cores.zeros()) as turn:
            nvvm.wait_group(STAGES - 2)
            nvvm.barrier()  # This slice has arrived, and everyone is done with the last.
            fetch(turn.index + STAGES - 1)
            stage = turn.index % STAGES
            turn.carry = cores.multiply(left.stage(stage), right.stage(stage), turn.carry)

        edges = self.product.rows, self.product.columns
        for row, column, sums in cores.sweep(turn.carry, (top, side), edges):
            for is_split in b.specialize(0 if parts == 1 else self.is_split):
                if is_split:
                    offset = indexing.ravel((*batch, row, column), self.shape)
                    self._partial_sums(block, part)[offset] = sums
                else:
                    self._finish(block, batch, row, column, sums)

    def _operands(self, batch: Position) -> tuple[Matrix, Matrix]:
        product = self.product

        def in_right(column: Dim, step: Dim) -> Position:
            return product.in_right(batch, step, column)

        in_left = partial(product.in_left, batch)
        return (
            Matrix(product.left, (product.rows, self.depth), in_left, product.padded),
            Matrix(product.right, (product.columns, self.depth), in_right),
        )

    def _gather(self, block: Block, number: Dim) -> None:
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
        block.bind(self.product.anchor, sums)
        block.store_all(self.product.point(batch, row, column))
