"""Finds the patches that Winograd's method got wrong, and convolves them directly.

The method rounds each result by the *scale* of its whole patch, where a plain sum rounds by its
own terms. So a result stands only if it, or the sum of its terms' magnitudes, is not far below
that scale. The transform tests the first. The few *suspects* that fail, mostly by cancellation, are
cleared here by their first few terms. The rest lie beside an outlier, or have only zeros to sum.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import Task
from tenjit.codegen.cpu.panel import Panel
from tenjit.codegen.cpu.tile import Operands, Rows, Tile
from tenjit.codegen.cpu.winograd_patches import cut
from tenjit.codegen.cpu.winograd_transforms import RESULTS, Patch
from tenjit.codegen.products import Convolution
from tenjit.codegen.span import Span, nested
from tenjit.dialect import dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.indexing import Position
from tenjit.dialect.layouts import FIXED_POINT
from tenjit.dialect.types import BOOL, FLOAT32, INT64

#: The share of the scale that a suspect's terms must reach.
LEAST_TERMS = 1 / 2


class Fallback:
    """For one strip of filters. It packs weights as it needs them, `steps` channels at a time."""

    def __init__(
        self, task: Task, product: Convolution, tile: Tile, steps: int, strip: Dim, panels: int
    ) -> None:
        self.task, self.product, self.tile, self.steps = task, product, tile, steps
        self.axes, self.first, self.panels = cut(product), strip * panels, panels
        self.sizes = tuple(axis.results for axis in self.axes)
        #: For each panel, 1 if it has a fixed-point filter, and so is always convolved directly.
        self.exact = b.stack_array(INT64, panels)
        #: The magnitude of one weight of each filter.
        self.weights = task.scratch(FLOAT32, panels * tile.width)
        for at in Span.whole(panels * tile.width).vectors(task.target.lanes(FLOAT32)):
            self.weights[at] = 0
        for panel, filters in self._panels():
            self.exact[panel] = 0
            for filter in filters.each():
                exact, self.weights[filter - self.first * tile.width] = self._scan(filter)
                self.exact[panel] |= exact.astype(INT64)

    def repair(self, cell: Position, patch: Patch) -> None:
        """`cell` is the patch's image, and its place along each axis."""
        for panel, filters in self._panels():
            wrong = b.Alloca(self.exact[panel].ne(0))
            for filter in filters.each():
                at = filter - self.first * self.tile.width
                suspects = patch.suspects[at].astype(INT64)
                with b.loop_while(lambda bits: bits.ne(0), [suspects]) as left:
                    (bits,) = left.carry
                    number = b.variable(b.apply("math.cttz", bits), math.prod(self.sizes))
                    pixel = self._pixel(cell, number)
                    with b.when(~wrong.value & _inside(pixel, self.product.anchor.shape)):
                        wrong.value = ~self._reaches(pixel, filter, patch.scales[at] * LEAST_TERMS)
                    left.carry = [bits & (bits - 1)]
            with b.when(wrong.value):
                self._convolve(cell, filters, patch.results + panel * self.tile.width)

    def _panels(self) -> Iterator[tuple[Dim, Span]]:
        for panel in Span.whole(self.panels).each():
            yield panel, Span.block(self.first + panel, self.tile.width, self.product.columns)

    def _pixel(self, cell: Position, number: Dim) -> Position:
        places = zip(self.axes, cell[1:], indexing.unravel(number, self.sizes))
        return cell[0], *(axis.first(n) + at * axis.dilation for axis, n, at in places)

    def _weight(self, tap: Dim, channel: Dim, filter: Dim) -> Value:
        product = self.product
        position = *indexing.unravel(tap, product.window), channel, filter
        return self.task.value(product.right, position)

    def _scan(self, filter: Dim) -> tuple[Value, Value]:
        """Whether it is fixed-point, and the largest magnitude up to the first weight that is not.

        A filter of zeros does not count, as it is exact either way.
        """
        whole, most = b.Alloca(b.constant(True, BOOL)), b.Alloca(b.constant(0, FLOAT32))
        for tap in _while(lambda: whole.value, self.product.taps):
            for channel in _while(lambda: whole.value, self.product.depth):
                size = abs(self._weight(tap, channel, filter))
                units = b.smaller(size / FIXED_POINT, 2.0**23)
                whole.value = (units + 2.0**23 - 2.0**23).eq(units)
                most.value = b.larger(size, most.value)
        return whole.value & (most.value > 0), most.value

    def _reaches(self, pixel: Position, filter: Dim, bound: Value) -> Value:
        """Whether the magnitudes of a result's terms add up to `bound`. Never to a NaN."""
        product, total = self.product, b.Alloca(b.constant(0, FLOAT32))
        for tap in _while(lambda: total.value < bound, product.taps):
            under = product.under(pixel, tap)
            with b.when(_inside(under, product.left.shape)):
                run = self.task.address(product.left, (*under, 0))
                for channel in _while(lambda: total.value < bound, product.depth):
                    total.value += abs(run[channel] * self._weight(tap, channel, filter))
        return total.value >= bound

    def _convolve(self, cell: Position, filters: Span, out: Pointer) -> None:
        task, product, tile = self.task, self.product, self.tile
        panel, table = Panel(task, FLOAT32, self.steps, tile.width), tile.new_table()
        zeros = task.kernel.program.data(bytes(self.steps * FLOAT32.itemsize)).address
        blocks, pitch = dims.ceildiv(product.depth, self.steps), self.panels * tile.width
        for block, tap in nested(map(Span.whole, (blocks, product.taps))):
            channels = Span.block(block, self.steps, product.depth)
            panel.fill(channels, filters, partial(self._weight, tap), by_column=False)
            for line in Span.whole(math.prod(self.sizes) // RESULTS).each():
                for row in Span.whole(RESULTS).each():
                    under = product.under(self._pixel(cell, line * RESULTS + row), tap)
                    run = task.address(product.left, (*under, 0)) + channels.start
                    table[row] = b.select(_inside(under, product.left.shape), run.address, zeros)
                rows, sums = Rows(table, 1, channels.length), out + line * RESULTS * pitch
                tile.multiply(
                    RESULTS, RESULTS, Operands(rows, panel.data, sums, pitch, block + tap)
                )


def _inside(pixel: Position, shape: dims.Shape) -> Value:
    edges = zip(map(b.number, pixel[1:]), shape[1:])
    return reduce(Value.__and__, ((at >= 0) & (at < size) for at, size in edges))


def _while(condition: Callable[[], Value], extent: Dim) -> Iterator[Dim]:
    """A loop over `range(extent)` that ends early once `condition` fails."""
    with b.loop_while(lambda n: (n < extent) & condition(), [b.number(0)]) as step:
        yield b.variable(step.carry[0], extent)
        step.carry = [step.carry[0] + 1]
