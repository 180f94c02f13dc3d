"""Products with a block-quantized matrix, a column in each lane.

A task takes a few panels, which it streams from memory once and uses for a block of rows from the
first-level cache. A lone row has a tile of its own, and runs as fast as the panels arrive.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Value
from tenjit.compiler.codegen.cpu.integer_dot import pair_dot, quad_dot, short_pairs
from tenjit.compiler.codegen.cpu.kernel import Kernel, Task
from tenjit.compiler.codegen.quantized import Place, QuantizedProduct, Step
from tenjit.compiler.codegen.span import Span
from tenjit.compiler.target import CACHE_LINE, Target
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.quantized import BLOCK
from tenjit.dialect.types import FLOAT32, INT32

#: A task reads at least this many bytes of codes, and fetches so many ahead of its place.
TASK_BYTES, AHEAD_BYTES = 16 << 10, 2 << 10
_INT16_MAX = (1 << 15) - 1


def _through_shorts(target: Target) -> bool:
    return target.has_small_quad_dot and not target.has_quad_dot


def _halves(target: Target, bits: int) -> bool:
    """Whether two products could overflow an int16, so that each half of a code takes a sum."""
    return _through_shorts(target) and bits == 8


def panel_width(target: Target, bits: int) -> int:
    return target.lanes(INT32) * (1 if _halves(target, bits) else 2)


def quantized_matmul(kernel: Kernel, anchor: Tensor) -> None:
    product, target = QuantizedProduct(anchor), kernel.target
    bits, lanes, depth = product.op.bits, target.lanes(INT32), product.blocks * BLOCK
    width, height = panel_width(target, bits), target.registers // 4
    panels = -(-product.columns // width)
    strip = -(-TASK_BYTES * 8 // (width * depth * bits))
    block_rows = max(target.l2_bytes // 2 // depth // height, 4) * height
    dots = partial(_dots, target, bits)

    def tile(task: Task, panel: Dim, first: Dim, count: int, results: b.Pointer) -> None:
        places = [(row, start) for row in range(count) for start in range(0, width, lanes)]
        cells = [b.Cell(b.constant(0, FLOAT32, lanes)) for _ in places]
        corner = panel * width + b.lanes(lanes)
        totals = {(first + r, corner + c): cell for (r, c), cell in zip(places, cells)}
        for block in Span.whole(product.blocks).each():
            _prefetch(task, product, panel * width, block, width)
            product.add_block(task, block, totals, dots)
        for (row, start), cell in zip(places, cells):
            (results + (row * width + start)).store(cell.value)

    def body(task: Task, row_block: Dim, number: Dim) -> None:
        rows = Span.block(row_block, block_rows, product.rows).named()
        results = task.scratch(FLOAT32, block_rows * width)
        for panel in Span.block(number, strip, panels).each():
            done = rows.start
            for count in height, 1:
                tiles = (rows.stop - done) // count
                for turn in Span.whole(tiles).each():
                    first = b.named(done + turn * count, product.rows)
                    tile(task, panel, first, count, results + (first - rows.start) * width)
                done += tiles * count
            columns = Span.block(panel, width, product.columns)
            for row in rows.each():
                for column in columns.vectors(lanes):
                    place = (row - rows.start) * width + column - columns.start
                    product.finish(task, row, column, results[place])

    kernel.phase((dims.ceildiv(product.rows, block_rows), -(-panels // strip)), body)


def _prefetch(task: Task, product: QuantizedProduct, column: Dim, block: Dim, width: int) -> None:
    """The hardware's own prefetcher stops at the end of each page."""
    size = product.op.bits * width * 4
    words = task.address(product.words, (column, block * product.op.bits)).to(b.BYTE)
    for line in range(0, size, CACHE_LINE):
        (words + (AHEAD_BYTES + line)).prefetch(1)
    for plane in product.planes:
        if plane.rank:
            entry = block * plane.shape[1] // product.blocks
            (task.address(plane, (column, entry)).to(b.BYTE) + AHEAD_BYTES // 4).prefetch(1)


def _dots(
    target: Target, bits: int, steps: Sequence[Step], rows: Sequence[Dim], columns: Sequence[Dim]
) -> Mapping[Place, Value]:
    lanes = target.lanes(INT32)
    sums = {(row, column): b.constant(0, INT32, lanes) for row in rows for column in columns}
    if not _through_shorts(target):
        for of_row, of_column in steps:
            codes = {column: of_column(column) for column in columns}
            for row in rows:
                quad = of_row(row).spread(lanes)
                for column, code in codes.items():
                    sums[row, column] = quad_dot(sums[row, column], code, quad, target)
        return sums

    # Pairs of products add up in int16 lanes for as many steps as cannot overflow them.
    shifts, bits = ((0, 4), 4) if _halves(target, bits) else ((0,), bits)
    most = _INT16_MAX // (2 * 127 * ((1 << bits) - 1))
    for start in range(0, len(steps), most):
        shorts: dict[tuple[Dim, Dim, int], Value] = {}
        for of_row, of_column in steps[start : start + most]:
            parts = {(column, n): of_column(column) for column in columns for n in shifts}
            if len(shifts) > 1:
                parts = {(c, n): (code >> n) & 0x0F0F_0F0F for (c, n), code in parts.items()}
            for row in rows:
                quad = of_row(row).spread(lanes)
                for (column, shift), code in parts.items():
                    key = row, column, shift
                    shorts[key] = short_pairs(shorts.get(key), code, quad, target)
        for (row, column, shift), pairs in shorts.items():
            weight = b.constant(0x1_0001 << shift, INT32, lanes)
            sums[row, column] = pair_dot(sums[row, column], pairs, weight, target)
    return sums
