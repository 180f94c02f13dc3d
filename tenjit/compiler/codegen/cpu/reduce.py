"""Reductions over any axes, and row kernels such as softmax and the norms.

Vectors run along the row where that is contiguous, and otherwise across several rows.
"""

from collections.abc import Iterator
from dataclasses import replace

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.accumulator import Accumulator, spilled
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.codegen.cpu.blocks import GRAIN, Blocks
from tenjit.compiler.codegen.cpu.kernel import Kernel, Task
from tenjit.compiler.codegen.elements import Point
from tenjit.compiler.codegen.nest import vector_lanes
from tenjit.compiler.codegen.rows import Rows
from tenjit.compiler.codegen.span import Span, sweep, widths_used
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import FLOATS, widened

#: Independent accumulators hide the latency of an addition.
UNROLL = 4
#: A long sum is a sum of sums of this many terms a lane, so that rounding errors stay small.
SUM_TERMS = 256
#: A reduction with fewer tasks than this also splits its rows.
ENOUGH_TASKS = 64


def reduce(kernel: Kernel, anchor: Tensor) -> None:
    rows = RowTasks(kernel, anchor)
    few_tasks = not dims.is_nonnegative(dims.product(rows.blocks.grid) - ENOUGH_TASKS)
    may_be_long = not dims.is_nonnegative(4 * GRAIN - rows.task_length)
    # Further passes would each need the whole row's result, so they stay with one thread a row.
    if len(rows.passes) == 1 and rows.inner and few_tasks and may_be_long:
        rows.in_parts()
    else:
        kernel.phase(rows.blocks.grid, rows.whole)


class RowTasks(Rows):
    def __init__(self, kernel: Kernel, anchor: Tensor) -> None:
        super().__init__(kernel.group, anchor)
        self.kernel, group, nest = kernel, kernel.group, self.nest
        lanes = vector_lanes(group, kernel.target)
        along_row = not self.outer or (nest.loops[-1] in nest.reduced and not self._short(lanes))
        heavy = any(
            isinstance(m.op, ops.Math) and m.size == dims.product(group.domain)
            for m in group.members
        )
        widths = (lanes * (2 if heavy else UNROLL), lanes)
        self.inner_widths: tuple[int, ...] = widths if along_row else ()
        self.outer_widths: tuple[int, ...] = () if along_row else widths
        unit = 1 if along_row else widths[0]
        self.blocks = Blocks.of(self.outer, work=self.length, unit=unit)
        self.task_length = self.length * unit
        self.saved = self._worth_saving() if along_row else {}

    def _short(self, lanes: int) -> bool:
        """Whether the rows are too short to fill a vector."""
        return dims.is_nonnegative(lanes - 1 - self.length)

    def _worth_saving(self) -> dict[Tensor, tuple[int, Position]]:
        """Costly values that several passes need, with the pass that first does, and where."""
        group = self.kernel.group
        needs = [group.positions(roots) for roots in self.passes]
        saved = {}
        for member in group.members:
            passes = [n for n, found in enumerate(needs) if member in found]
            places = {position for n in passes for position in needs[n][member]}
            costly = isinstance(member.op, ops.Elementwise) and not member.op.cheap
            repeated = len(passes) > 1 and len(places) == 1 and self.varies(*places)
            if costly and repeated and member.dtype in FLOATS:
                saved[member] = passes[0], places.pop()
        return saved

    def _row_spans(self) -> dict[Index, Span]:
        return {loop: Span.whole(loop.extent) for loop in self.inner}

    def whole(self, task: Task, *cell: Dim) -> None:
        """A task that takes whole rows."""
        buffers = {t: task.scratch(widened(t.dtype), self.length) for t in self.saved}
        for row in sweep(self.blocks.spans(cell), *self.outer_widths):
            for number, reduction in enumerate(self.reductions):
                task.give(reduction, self._fold(task, number, row, self._row_spans(), buffers))
            if self.wide_results:
                last = len(self.reductions)
                for point, _ in self._pass(task, last, row, self._row_spans(), buffers):
                    for result in self.wide_results:
                        task.store(result, point)
            self.store_row_results(task, row)

    def _pass(
        self,
        task: Task,
        number: int,
        row: Point,
        spans: dict[Index, Span],
        buffers: dict[Tensor, Pointer],
    ) -> Iterator[tuple[Point, int]]:
        """Loops over a row. Yields the point and how many lanes it has."""
        widths = self.inner_widths if number < len(self.reductions) else self.inner_widths[-1:]
        for turns in sweep(spans, *widths):
            point = self.nest.point({**row, **turns})
            place = indexing.ravel(tuple(turns.values()), tuple(i.extent for i in self.inner))
            for tensor, (first, position) in self.saved.items():
                if first == number:
                    buffers[tensor][place] = task.value(tensor, position, point)
                elif first < number:
                    task.give(tensor, buffers[tensor][place])
            yield point, b.lane_count(*row.values(), *turns.values())
            for tensor in self.saved:
                task.withdraw(tensor)

    def _fold(
        self,
        task: Task,
        number: int,
        row: Point,
        spans: dict[Index, Span],
        buffers: dict[Tensor, Pointer],
    ) -> Value:
        reduction = self.reductions[number]
        op = reduction.op
        assert isinstance(op, ops.Reduce)
        row_lanes = b.lane_count(*row.values())
        widths = [row_lanes]
        if self.inner and self.inner_widths:
            widths = widths_used(self.inner[-1].extent, self.inner_widths)

        def accumulate(spans: dict[Index, Span]) -> Accumulator:
            partial = Accumulator(op, reduction.dtype, task.target, *widths)
            for point, lanes in self._pass(task, number, row, spans, buffers):
                partial.add(task.value(reduction.operands[0], self.everywhere, point).spread(lanes))
            return partial

        terms = SUM_TERMS * max(self.inner_widths, default=1)
        rounds = op.kind == "sum" and reduction.dtype in FLOATS
        if not rounds or dims.is_nonnegative(terms - self.length):
            return accumulate(spans).result(row_lanes)
        total = Accumulator(op, reduction.dtype, task.target, *widths)
        for piece in self._pieces(spans, terms):
            total.add_all(accumulate(piece))
        return total.result(row_lanes)

    def _pieces(self, spans: dict[Index, Span], terms: int) -> Iterator[dict[Index, Span]]:
        """Loops that cut `spans` into pieces of about `terms` elements."""
        *outer, (loop, span) = spans.items()
        if outer and dims.is_nonnegative(terms - span.extent):
            # A short last axis stays whole, and the cut moves outward.
            for piece in self._pieces(dict(outer), max(terms // dims.estimate(span.extent), 1)):
                yield {**piece, loop: span}
            return
        for turns in sweep(dict(outer)):
            fixed = {i: Span(turns[i], turns[i] + 1, i.extent) for i, _ in outer}
            for number in Span.whole(dims.ceildiv(span.length, terms)).each():
                start = span.start + number * terms
                stop = dims.minimum(start + terms, span.stop)
                yield {**fixed, loop: replace(span, start=start, stop=stop)}

    def in_parts(self) -> None:
        """Two phases: tasks reduce parts of rows, and then others combine the parts in order."""
        (reduction,), first = self.reductions, self.inner[0]
        op = reduction.op
        assert isinstance(op, ops.Reduce)
        grid, shape = self.blocks.grid, tuple(loop.extent for loop in self.outer)
        wanted = dims.minimum(
            self.task_length // GRAIN, ENOUGH_TASKS // dims.maximum(dims.product(grid), 1)
        )
        unit = max(self.inner_widths, default=1) if len(self.inner) == 1 else 1
        size = dims.maximum(dims.ceildiv(first.extent, dims.maximum(wanted, 1) * unit), 1) * unit
        parts = dims.ceildiv(first.extent, size)
        wide = spilled(reduction.dtype)

        def partials(task: Task, part: Dim, row: Point) -> tuple[Pointer, Dim]:
            buffer = task.shared_scratch(wide, parts * dims.product(shape))
            return buffer, indexing.ravel((part, *row.values()), (parts, *shape))

        def reduce_part(task: Task, part: Dim, *cell: Dim) -> None:
            spans = {**self._row_spans(), first: Span.block(part, size, first.extent)}
            for row in sweep(self.blocks.spans(cell), *self.outer_widths):
                buffer, offset = partials(task, part, row)
                buffer[offset] = self._fold(task, 0, row, spans, {}).astype(wide)

        def combine(task: Task, *cell: Dim) -> None:
            for row in sweep(self.blocks.spans(cell), *self.outer_widths):
                lanes = b.lane_count(*row.values())
                total = Accumulator(op, reduction.dtype, task.target, lanes)
                for part in Span.whole(parts).each():
                    buffer, offset = partials(task, part, row)
                    total.add(buffer[offset].astype(total.dtype))
                task.give(reduction, total.result(lanes))
                self.store_row_results(task, row)

        self.kernel.phase((parts, *grid), reduce_part)
        self.kernel.phase(grid, combine)
