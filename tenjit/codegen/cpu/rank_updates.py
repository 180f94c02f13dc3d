"""A few rows by a row-major matrix that nobody packed, as when GPT-2 decodes a batch.

Packing would cost more than the product. Instead the matrix is read once, along its rows, and each
few of those add their outer products to sums that stay in the first-level cache.
"""

from tenjit.codegen import builder as b
from tenjit.codegen.cpu.kernel import Kernel, Task
from tenjit.codegen.cpu.panel import round_up
from tenjit.codegen.products import Product
from tenjit.codegen.span import Span
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.layouts import uncast
from tenjit.dialect.types import FLOATS

MOST_ROWS = 24
#: About how many columns make a task. In shorter runs, memory is slow to read.
STRIP = 256
#: How many rows of the matrix an update takes, and how many ahead they are fetched.
RANK, AHEAD = 4, 12


def suits(product: Product) -> Dim:
    """1 or 0. Symbolic rows leave it to the call."""
    depth, columns = product.depth, product.columns
    if product.batch or not isinstance(depth, int) or not isinstance(columns, int):
        return 0
    position = indexing.identity((depth, columns))
    by_row = indexing.stride(uncast(product.right, position)[1], position[1]) == 1
    if not by_row or depth % RANK or columns < STRIP or product.anchor.dtype not in FLOATS:
        return 0
    return dims.is_negative(product.rows - 1 - MOST_ROWS)


def rank_updates(kernel: Kernel, product: Product, chosen: Dim) -> None:
    """Nothing runs where `chosen` is 0."""
    dtype, rows = product.anchor.dtype, Span.whole(product.rows)
    width = kernel.target.lanes(dtype) * kernel.target.registers // 8
    strips = round_up(dims.ceildiv(product.columns, STRIP), 2)
    size = round_up(dims.ceildiv(product.columns, strips), width)
    pitch = size + width  # Rows that are a power of two apart would evict each other.

    def body(task: Task, _: Dim, strip: Dim) -> None:
        columns = Span.block(strip, size, product.columns)
        left, sums = (task.scratch(dtype, MOST_ROWS * count) for count in (RANK, pitch))
        for place in Span.whole(product.rows * pitch).vectors(width):
            sums[place] = 0
        for number in Span.whole(product.depth // RANK).each():
            steps = [number * RANK + n for n in range(RANK)]
            for row in rows.each():
                position = product.in_left((), row, steps[0] + b.lanes(RANK))
                left[row * RANK + b.lanes(RANK)] = task.value(product.left, position)
            for column in columns.vectors(width):
                right = [task.value(product.right, (step, column)) for step in steps]
                for step in steps:
                    later = step + AHEAD, b.first_lane(column)
                    task.prefetch_at(*uncast(product.right, later), width)
                for row in rows.each():
                    total = sums[place := row * pitch + column - columns.start]
                    for n, vector in enumerate(right):
                        total = b.fma(left[row * RANK + n], vector, total)
                    sums[place] = total
        for row in rows.each():
            for column in columns.vectors(width):
                task.bind(product.anchor, sums[row * pitch + column - columns.start])
                task.store_all(product.point((), row, column))

    kernel.phase((chosen, dims.ceildiv(product.columns, size)), body)
