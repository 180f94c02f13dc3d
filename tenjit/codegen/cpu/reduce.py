"""Reductions over any axes, and row kernels such as softmax and the norms.

Where there are many rows, a task takes whole ones. Otherwise the rows are cut into parts.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.accumulator import Accumulator, spilled
from tenjit.codegen.builder import Pointer
from tenjit.codegen.cpu.blocks import GRAIN, STRIP, Blocks, typical
from tenjit.codegen.cpu.kernel import Kernel, Task
from tenjit.codegen.cpu.row_loops import SUM_TERMS, Row, RowLoops, Spans, pieces
from tenjit.codegen.sizes import aligned
from tenjit.codegen.span import Span, Unrolled
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import DType, widened

#: A reduction with fewer tasks than this also splits its rows.
ENOUGH_TASKS = 64
#: One with several passes would lose its row from the cache between them, so it is less eager.
ENOUGH_FOR_PASSES = 8
#: The least number of strips in a part, and in a row that is worth cutting into them.
FEW_STRIPS = 8
#: With more ops than this, it is not the loads that take the time.
FEW_OPS = 6


def reduce(kernel: Kernel, anchor: Tensor) -> None:
    loops = RowLoops(kernel, anchor)
    unit = loops.outer_widths[0]
    wide = not loops.along and typical(loops.free[-1].extent) > 2 * unit
    if wide and not loops.short and typical(loops.length) > FEW_STRIPS * STRIP:
        # Where parts alone make enough tasks, wider strips read memory in longer runs.
        widening = 4 if typical(loops.length) >= 4 * FEW_STRIPS * STRIP else 1
        blocks = Blocks.of(loops.free, work=STRIP // widening, unit=unit)
        Parts(loops, blocks, strips=True).add_phases()
        return
    blocks = Blocks.of(loops.free, work=loops.length, unit=unit)
    tasks, work = dims.product(blocks.grid), loops.length * unit
    enough = ENOUGH_TASKS if len(loops.passes) == 1 else ENOUGH_FOR_PASSES
    # 1 for few tasks that are long, or else 0. Symbols may leave that to the call.
    split = dims.is_negative(dims.maximum(tasks - enough, 4 * GRAIN - work)) if loops.inner else 0
    if split != 0 and len(loops.passes) == 1:
        split = 1  # A single part costs less than a second schedule.
    if split != 1:
        kernel.phase((1 - split, *blocks.grid), partial(_whole_rows, loops, blocks))
    if split != 0:
        Parts(loops, blocks, chosen=split).add_phases()


def _whole_rows(loops: RowLoops, blocks: Blocks, task: Task, _: Dim, *cell: Dim) -> None:
    buffers = {t: task.scratch(widened(t.dtype), loops.length) for t in loops.saved}
    for rows in loops.bundles(blocks.spans(cell)):
        for number, reduction in enumerate(loops.reductions):
            for row, value in zip(
                rows, loops.fold(task, number, rows, loops.whole_rows(), buffers)
            ):
                row.results[reduction] = value
        if loops.wide_results:
            loops.store_wide(task, rows, loops.whole_rows(), buffers)
        loops.store_narrow(task, rows)


class Parts:
    """For each reduction, tasks reduce parts of rows, and then others combine the parts in order.

    With `strips`, rows lie side by side in memory, as columns do. A task then takes only a few
    steps along each before it turns to the next, and so reads memory in its order.
    """

    def __init__(
        self, loops: RowLoops, blocks: Blocks, strips: bool = False, chosen: Dim = 1
    ) -> None:
        """Nothing runs where `chosen` is 0."""
        self.loops, self.blocks, self.strips, self.chosen = loops, blocks, strips, chosen
        self.shape = tuple(loop.extent for loop in loops.outer)
        first, tasks = loops.inner[0], dims.maximum(dims.product(blocks.grid), 1)
        least = FEW_STRIPS * STRIP if strips else GRAIN // loops.outer_widths[0]
        wanted = dims.maximum(dims.minimum(loops.length // least, ENOUGH_TASKS // tasks), 1)
        if strips:  # They are added one after the other, and a long sum would lose precision.
            wanted = dims.maximum(wanted, loops.length // (SUM_TERMS * STRIP))
        unit = max(loops.inner_widths, default=1) if len(loops.inner) == 1 else 1
        self.size = dims.maximum(dims.ceildiv(first.extent, wanted * unit), 1) * unit
        self.count = dims.ceildiv(first.extent, self.size)

        # The shared scratch has each row's total and then its parts, and the values that are saved.
        rows = dims.product(self.shape)
        needs = {r: (spilled(r.dtype), rows * (self.count + 1)) for r in loops.reductions}
        needs |= {tensor: (widened(tensor.dtype), rows * loops.length) for tensor in loops.saved}
        self.places: dict[Tensor, tuple[DType, Dim]] = {}
        self.room: Dim = 0
        for tensor, (dtype, count) in needs.items():
            self.places[tensor] = dtype, self.room
            self.room += aligned(count * dtype.itemsize)

    def add_phases(self) -> None:
        loops, grid = self.loops, (self.chosen, *self.blocks.grid)
        for number in range(len(loops.reductions)):
            loops.kernel.phase((self.count, *grid), partial(self._reduce_part, number))
            loops.kernel.phase(grid, partial(self._combine, number))
        if loops.wide_results:
            loops.kernel.phase((self.count, *grid), self._store_part)

    def _buffer(self, task: Task, tensor: Tensor) -> Pointer:
        dtype, start = self.places[tensor]
        shared = task.shared_scratch(b.BYTE, self.room * self.chosen)
        with b.hoisted(0):
            return (shared + start).to(dtype)

    def _offset(self, row: Row, part: Dim = -1) -> Dim:
        """That of the row's total, or of a part."""
        position = tuple(row.point[loop] for loop in self.loops.outer)
        return indexing.ravel(position, self.shape) + (part + 1) * dims.product(self.shape)

    def _recall(self, task: Task, rows: Sequence[Row], number: int) -> None:
        """Read the results of the reductions before `number`."""
        for row in rows:
            for reduction in self.loops.reductions[:number]:
                total = self._buffer(task, reduction)[self._offset(row)]
                row.results[reduction] = total.astype(widened(reduction.dtype))

    def _saved(self, task: Task, row: Row) -> dict[Tensor, Pointer]:
        start = self._offset(row) * self.loops.length
        return {tensor: self._buffer(task, tensor) + start for tensor in self.loops.saved}

    def _spans(self, part: Dim) -> Spans:
        first = self.loops.inner[0]
        return {**self.loops.whole_rows(), first: Span.block(part, self.size, first.extent)}

    def _pieces(self, part: Dim, unrolled: bool = False) -> Iterator[Spans]:
        """Unrolled, each row of a strip has loads of its own, whose stride a prefetcher learns."""
        spans = self._spans(part)
        if not self.strips:
            yield spans
        elif not unrolled or len(spans) > 1:
            yield from pieces(spans, STRIP)
        else:
            ((loop, span),) = spans.items()
            for number in Span.whole(span.length // STRIP).each():
                start = b.named(span.start + number * STRIP, span.extent)
                yield {loop: Unrolled(start, start + STRIP, span.extent)}
            if (rest := span.length % STRIP) != 0:
                with b.when(b.number(rest) > 0):
                    yield {loop: Span(span.stop - rest, span.stop, span.extent)}

    def _reduce_part(self, number: int, task: Task, part: Dim, _: Dim, *cell: Dim) -> None:
        loops, reduction = self.loops, self.loops.reductions[number]
        buffer = self._buffer(task, reduction)
        for (row,) in loops.bundles(self.blocks.spans(cell)) if self.strips else ():
            buffer[self._offset(row, part)] = _op(reduction).neutral(reduction.dtype)
        for spans in self._pieces(part, len(loops.kernel.group.members) <= FEW_OPS):
            for rows in loops.bundles(self.blocks.spans(cell)):
                self._recall(task, rows, number)
                values = loops.fold(task, number, rows, spans, self._saved(task, rows[0]))
                for row, value in zip(rows, values):
                    offset = self._offset(row, part)
                    if self.strips:
                        total = self._accumulator(task, reduction, row)
                        value = total.combine(buffer[offset].astype(total.dtype), value)
                    buffer[offset] = value.astype(buffer.dtype)

    def _accumulator(self, task: Task, reduction: Tensor, row: Row) -> Accumulator:
        return Accumulator(_op(reduction), reduction.dtype, task.target, row.lanes)

    def _combine(self, number: int, task: Task, _: Dim, *cell: Dim) -> None:
        loops, reduction = self.loops, self.loops.reductions[number]
        buffer = self._buffer(task, reduction)
        for rows in loops.bundles(self.blocks.spans(cell)):
            for row in rows:
                total = self._accumulator(task, reduction, row)
                for part in Span.whole(self.count).each():
                    total.add(buffer[self._offset(row, part)].astype(total.dtype))
                buffer[self._offset(row)] = total.result(row.lanes).astype(buffer.dtype)
            if reduction == loops.reductions[-1]:
                self._recall(task, rows, number + 1)
                loops.store_narrow(task, rows)

    def _store_part(self, task: Task, part: Dim, _: Dim, *cell: Dim) -> None:
        for spans in self._pieces(part):
            for rows in self.loops.bundles(self.blocks.spans(cell)):
                self._recall(task, rows, len(self.loops.reductions))
                self.loops.store_wide(task, rows, spans, self._saved(task, rows[0]))


def _op(reduction: Tensor) -> ops.Reduce:
    assert isinstance(reduction.op, ops.Reduce)
    return reduction.op
