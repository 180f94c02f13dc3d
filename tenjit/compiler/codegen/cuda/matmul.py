"""Matrix products, a tile of the result for each block.

Slices of both operands stream through a ring of stages in shared memory, so that several are on
their way while one is multiplied. The sums then pass through shared memory too, which lets the
epilogue be one short loop with coalesced stores. Where tiles are too few to fill the GPU, the
depth is split among blocks, and a second launch adds up their sums in a fixed order.
"""

from dataclasses import dataclass
from functools import partial

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.codegen.cuda import device, instructions
from tenjit.compiler.codegen.cuda.cores import Cores, epilogue_lanes
from tenjit.compiler.codegen.cuda.kernel import Block, Kernel
from tenjit.compiler.codegen.cuda.tile import Matrix, Tile
from tenjit.compiler.codegen.products import MatrixProduct, Product
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import HALVES, DType, widened

STAGES = 4
#: The depth is split until there are about this many blocks: two for each multiprocessor.
WANTED_BLOCKS = 256
#: A part of the depth has at least this many steps, to be worth its trip through memory.
LEAST_STEPS = 128
#: With this many medium tiles, large ones still fill the GPU.
TILES_FOR_LARGE = 400
GATHERING_THREADS = 128


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    steps: int
    warps: tuple[int, int]

    @property
    def threads(self) -> int:
        return self.warps[0] * self.warps[1] * device.WARP

    def grid(self, product: Product) -> dims.Shape:
        rows, columns = product.rows, product.columns
        return *product.batch, dims.ceildiv(rows, self.rows), dims.ceildiv(columns, self.columns)


def tilings(dtype: DType) -> tuple[Tiling, Tiling, Tiling]:
    """For few rows, for medium products and for large ones."""
    if dtype in HALVES:
        return Tiling(16, 64, 64, (1, 4)), Tiling(64, 64, 32, (2, 2)), Tiling(128, 128, 32, (2, 2))
    return Tiling(16, 64, 32, (2, 2)), Tiling(64, 64, 16, (2, 2)), Tiling(128, 128, 16, (4, 2))


def matmul(kernel: Kernel, anchor: Tensor) -> None:
    Blocking(kernel, MatrixProduct(anchor)).schedule()


class Blocking:
    """Where sizes are symbolic, each tiling that may suit gets a launch, and all but one of the
    grids come out empty."""

    def __init__(self, kernel: Kernel, product: Product) -> None:
        self.kernel, self.product, self.dtype = kernel, product, product.anchor.dtype
        self.depth = product.taps * product.depth
        few, medium, large = tilings(self.dtype)
        tiles = dims.product(medium.grid(product))

        is_few = dims.is_negative(product.rows - few.rows - 1)
        if dims.estimate(is_few, size=1) == 0:
            is_few = 0
        is_large: Dim = 0
        # Wider sums would not fit the registers, and narrower ones are rare.
        if self.dtype.kind not in "iu" and self.dtype.itemsize <= 4:
            spare = tiles - TILES_FOR_LARGE + 1, product.rows - 64, product.columns - 64
            is_large = dims.is_negative(-dims.minimum(*spare))
        self.choices = {few: is_few, medium: 1 - is_few - is_large, large: is_large}

        wanted = dims.minimum(WANTED_BLOCKS // dims.maximum(tiles, 1), self.depth // LEAST_STEPS)
        self.parts = dims.maximum(wanted, 1)
        self.is_split = dims.minimum(self.parts - 1, 1)
        self.shape = (*product.batch, product.rows, product.columns)
        self.lanes = epilogue_lanes(self.dtype, product.columns)

    def schedule(self) -> None:
        *_, large = self.choices
        for tiling, chosen in self.choices.items():
            if chosen != 0:
                parts = 1 if tiling is large else self.parts
                grid = chosen, parts, *tiling.grid(self.product)
                self.kernel.launch(grid, tiling.threads, partial(self._tile, tiling, parts))
        if self.is_split != 0:
            blocks = dims.ceildiv(dims.product(self.shape) // self.lanes, GATHERING_THREADS)
            self.kernel.launch((self.is_split * blocks,), GATHERING_THREADS, self._gather)

    def _tile(
        self, tiling: Tiling, parts: Dim, block: Block, _: Dim, part: Dim, *cell: Dim
    ) -> None:
        """One of `parts` of the depth, for the tile at `cell`."""
        batch, top, side = cell[:-2], cell[-2] * tiling.rows, cell[-1] * tiling.columns
        a, w = self._operands(block, batch)
        left = Tile.new(block, self.dtype, tiling.rows, tiling.steps, a.by_step, STAGES)
        right = Tile.new(block, self.dtype, tiling.columns, tiling.steps, w.by_step, STAGES)
        cores = Cores.of(block, self.dtype, left, right, tiling.warps)
        slices = dims.ceildiv(self.depth, tiling.steps)
        start, stop = (b.named(n * slices // parts, slices + 1) for n in (part, part + 1))

        def fetch(number: Dim) -> None:
            with b.when(b.number(number) < stop):
                slice = b.variable(b.number(number), slices)
                a.fetch(left.stage(slice % STAGES), top, slice * tiling.steps)
                w.fetch(right.stage(slice % STAGES), side, slice * tiling.steps)
            instructions.commit_group()

        with b.loop(start, start + STAGES - 1) as early:
            fetch(early.index)
        with b.loop(start, stop, cores.zeros()) as turn:
            instructions.wait_group(STAGES - 2)
            device.barrier()  # This slice has arrived, and everyone is done with the last.
            fetch(turn.index + STAGES - 1)
            stage = turn.index % STAGES
            turn.carry = cores.multiply(left.stage(stage), right.stage(stage), turn.carry)

        for row, column, sums in cores.sweep(
            turn.carry, (top, side), (self.shape[-2], self.shape[-1])
        ):
            for is_split in b.both_ways(0 if parts == 1 else self.is_split):
                if is_split:
                    offset = indexing.ravel((*batch, row, column), self.shape)
                    self._partial_sums(block, part)[offset] = sums
                else:
                    self._finish(block, batch, row, column, sums)

    def _operands(self, block: Block, batch: Position) -> tuple[Matrix, Matrix]:
        product = self.product

        def in_right(column: Dim, step: Dim) -> Position:
            return product.in_right(batch, step, column)

        in_left = partial(product.in_left, batch)
        return (
            Matrix(block, product.left, (product.rows, self.depth), in_left, product.padded),
            Matrix(block, product.right, (product.columns, self.depth), in_right),
        )

    def _gather(self, block: Block, number: Dim) -> None:
        shape = (*self.shape[:-1], self.product.columns // self.lanes)
        with device.below(number * block.threads + block.thread, dims.product(shape)) as index:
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
        block.give(self.product.anchor, sums)
        block.store_all(self.product.point(batch, row, column))
