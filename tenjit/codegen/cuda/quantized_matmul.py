"""The `quantized_matmul` schedule: products with a block-quantized matrix, on `dp4a`.

A thread block takes one panel of columns, and a team of threads splits K for each column. Panels
are narrow, so that even a single row keeps many multiprocessors reading. Where each row picks
a matrix, a thread block takes one row.
"""

from collections.abc import Sequence
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value
from tenjit.codegen.cuda import Block, CudaKernel, nvvm
from tenjit.codegen.cuda.loop import THREADS
from tenjit.codegen.cuda.reduce import Team
from tenjit.codegen.loops import Span
from tenjit.codegen.products import CodeRun, QuantizedProduct
from tenjit.dialect import Tensor
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOAT32, INT32

#: One word from each of this many columns fills a 32-byte sector of memory.
PANEL_WIDTH = 8
#: How many rows a thread multiplies by each word that it loads.
HEIGHT = 8


def quantized_matmul(kernel: CudaKernel, anchor: Tensor) -> None:
    product, team = QuantizedProduct(anchor), Team(THREADS // PANEL_WIDTH, PANEL_WIDTH)
    panels = -(-product.columns // PANEL_WIDTH)
    tiles = 0 if product.matrices else product.rows // HEIGHT

    def body(start: Dim, height: int, block: Block, panel: Dim, tile: Dim) -> None:
        column = b.named(panel * PANEL_WIDTH + team.number(block), panels * PANEL_WIDTH)
        first = b.named(start + tile * height, product.rows)
        in_stack = product.matrix_of(block, first) * product.stride + column
        totals = [b.Alloca(b.constant(0, FLOAT32)) for _ in range(height)]
        for k_block in team.share(block, Span.whole(product.blocks)):
            for run in product.runs(block, in_stack, k_block):
                for n, running in enumerate(totals):
                    running.value = product.add(block, running.value, run, first + n, _dot)
        member, total = b.number(team.member(block)), b.constant(0, FLOAT32)
        for n, running in enumerate(totals):
            total = b.select(member.eq(n), team.fold(block, running.value, Value.__add__), total)
        with b.when((member < height) & (b.number(column) < product.columns)):
            row = b.variable(member, height)
            in_range = b.variable(b.number(column), product.columns)
            product.finish(block, first + row, in_range, total)

    kernel.launch((panels, tiles), THREADS, partial(body, 0, HEIGHT))
    rest = product.rows if product.matrices else product.rows % HEIGHT
    kernel.launch((panels, rest), THREADS, partial(body, tiles * HEIGHT, 1))


def _dot(run: CodeRun, activations: Sequence[Value]) -> Value:
    total = b.constant(0, INT32)
    for code, quad in zip(run.quads, activations):
        total = nvvm.dp4a(code, quad, total)
    return total
