"""`reduce` kernels: reductions over any axes, and with them softmax and the norms.

A *row* is the elements that one result is reduced from. Given many rows, a task takes whole ones:

    parallel for row in rows:
        for reduction in reductions:             # softmax has two: max, then sum
            for x in row: total = combine(total, operand(x, earlier totals))
        for x in row: store the results that have the row's size
        store the results that have one element a row

Otherwise `SplitRows` cuts each row into parts. Vectors run *along* a row where it is contiguous,
and otherwise *across* several rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from functools import reduce as fold

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import simd
from tenjit.codegen.cpu.arg_extreme import BlockSearch, first_true, marks_extreme
from tenjit.codegen.cpu.kernel import GRAIN, STRIP_ROWS, Blocks, CpuKernel, OneBlock, Task, typical
from tenjit.codegen.cpu.simd import fitting_lanes, is_latency_bound, is_short
from tenjit.codegen.elements import Point
from tenjit.codegen.loops import Span, UnrolledSpan, sweep, vector_lanes, widths_used
from tenjit.codegen.reductions import Accumulator, FloatExtreme, RowPasses, spill_dtype
from tenjit.codegen.sizes import aligned
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import BOOL, FLOATS, DType, widened

#: Independent accumulators hide the latency of an addition.
UNROLL = 4
#: A long sum is a sum of sums of this many terms a lane, so that rounding errors stay small.
SUM_TERMS = 256
#: In a row of up to so many vectors, the horizontal reduction costs as much as all the rest.
FEW_VECTORS = 8
#: Only a body of up to so many ops is repeated for several rows.
SMALL_BODY = 24
#: The prefetch distance, in elements.
AHEAD = 128
#: A reduction with fewer tasks than this also splits its rows.
ENOUGH_TASKS = 64
#: The same for several passes, between which a split row would leave the cache.
ENOUGH_FOR_PASSES = 8
#: The least number of strips in a part, and in a row that is worth cutting into them.
FEW_STRIPS = 8
#: A strip is unrolled for up to so many ops. With more, it is not the loads that take the time.
FEW_OPS = 6

Spans = dict[Index, Span]
#: The rows that go through each pass together.
Rows = Sequence["RowState"]


def reduce(kernel: CpuKernel, anchor: Tensor) -> None:
    loops = RowLoops(kernel, anchor)
    if kernel.is_inline:
        loops.saved = {}  # It has no scratch memory.
        kernel.phase((), partial(_whole_rows, loops, OneBlock(loops.free)))
        return
    unit = loops.outer_widths[0]
    wide = not loops.along and typical(loops.free[-1].extent) > 2 * unit
    if wide and not loops.short and typical(loops.length) > FEW_STRIPS * STRIP_ROWS:
        # Where parts alone make enough tasks, wider strips read memory in longer runs.
        widening = 4 if typical(loops.length) >= 4 * FEW_STRIPS * STRIP_ROWS else 1
        blocks = Blocks.of(loops.free, work=STRIP_ROWS // widening, unit=unit)
        SplitRows(loops, blocks, strips=True).add_phases()
        return
    blocks = Blocks.of(loops.free, work=loops.length, unit=unit)
    tasks, work = dims.product(blocks.grid), loops.length * unit
    enough = ENOUGH_TASKS if len(loops.passes) == 1 else ENOUGH_FOR_PASSES
    # 1 where tasks would be few and long, or else 0. With symbolic sizes, the call decides.
    split = dims.is_negative(dims.maximum(tasks - enough, 4 * GRAIN - work)) if loops.inner else 0
    if split != 0 and len(loops.passes) == 1:
        split = 1  # A single part costs less than a second schedule.
    kernel.phase(blocks.grid, partial(_whole_rows, loops, blocks), enabled=1 - split)
    if split != 0:
        SplitRows(loops, blocks, enabled=split).add_phases()


def _whole_rows(loops: "RowLoops", blocks: Blocks, task: Task, *task_id: Dim) -> None:
    saved = {t: task.scratch(widened(t.dtype), loops.length) for t in loops.saved}
    for rows in loops.row_groups(blocks.spans(task_id)):
        rows[0].saved = saved
        if (mask := loops.extreme_mask(rows)) is None:
            _all_passes(loops, task, rows)
        else:
            with b.when(~_in_one_pass(loops, task, rows[0], mask)):
                _all_passes(loops, task, rows)


def _all_passes(loops: "RowLoops", task: Task, rows: Rows) -> None:
    for number, reduction in enumerate(loops.reductions):
        for row, value in zip(rows, loops.reduce_rows(task, number, rows, loops.full_spans())):
            row.results[reduction] = value
    if loops.wide_results:
        loops.store_wide(task, rows, loops.full_spans())
    loops.store_narrow(task, rows)


def _in_one_pass(loops: "RowLoops", task: Task, row: "RowState", mask: Tensor) -> Value:
    """Find a row's extreme and its position. Returns false if the row is short or has a NaN."""
    extreme, position = loops.reductions
    search, is_done = BlockSearch(extreme, loops.kernel.target), b.Alloca(b.constant(False, BOOL))

    def at(tensor: Tensor, start: Dim, lanes: int = search.width) -> Value:
        indices = {**row.point, loops.inner[0]: start + b.lanes(lanes)}
        if tensor == extreme.operands[0]:
            loops.prefetch(task, 0, indices, lanes, 1)
        return task.value(tensor, loops.everywhere, loops.nest.point(indices)).splat(lanes)

    with b.when(b.number(loops.length) >= search.width):
        value, start, has_nan = search.scan(loops.length, partial(at, extreme.operands[0]))
        with b.when(~has_nan):
            task.bind(extreme, value)
            found = at(position.operands[0].operands[1], start + first_true(at(mask, start)), 1)
            loops.store_narrow(task, [RowState(row.point, {extreme: value, position: found})])
            is_done.value = b.constant(True, BOOL)
    return is_done.value


@dataclass
class RowState:
    """A row, or one for each lane of `point`, with the reductions of it that are finished."""

    point: Point
    results: dict[Tensor, Value] = field(default_factory=dict)
    #: The scratch for each value that one pass saves for the next. Only a row that goes through
    #: the passes alone has any.
    saved: dict[Tensor, Pointer] = field(default_factory=dict)

    @property
    def lanes(self) -> int:
        return b.lane_count(*self.point.values())

    def lane(self, number: int) -> "RowState":
        point = {loop: b.at_lane(index, number) for loop, index in self.point.items()}
        results = {tensor: value.lane(number) for tensor, value in self.results.items()}
        return RowState(point, results)


class RowLoops(RowPasses):
    """Chooses the direction and widths of the vectors, and emits the passes over rows."""

    def __init__(self, kernel: CpuKernel, anchor: Tensor) -> None:
        super().__init__(kernel.group, anchor)
        self.kernel, group = kernel, kernel.group
        lanes, last = vector_lanes(group, kernel.target), self.nest.loops[-1:]
        #: A loop over rows that is innermost in memory and too short for a vector. It is unrolled.
        self.short = next((x for x in last if x in self.outer and is_short(x, lanes)), None)
        #: The other loops over rows.
        self.free = [loop for loop in self.outer if loop != self.short]
        #: Whether vectors run along a row, and not across rows.
        self.along = self._runs_along(lanes)
        heavy = is_latency_bound(group)
        unroll = 1 if self.short else 2 if heavy else UNROLL
        self.inner_widths: tuple[int, ...] = ()
        if not self.along:
            self.outer_widths = lanes * unroll, fitting_lanes(self.free[-1], lanes)
        else:
            count = 1 if heavy else self._rows_together(lanes)
            self.outer_widths = count, 1
            self.inner_widths = lanes * (unroll if count == 1 else 8 // count), lanes
        self.saved = self._worth_saving() if self.along and self.outer_widths[0] == 1 else {}

    def _runs_along(self, lanes: int) -> bool:
        if not self.free or not self.inner:
            return not self.free
        if dims.is_nonnegative(lanes - 1 - self.inner[-1].extent):
            return False
        busy = [offset for offset in self.offsets if dims.variables(offset) & self.nest.reduced]

        def cost(loop: Index) -> float:
            """The cost of an element's loads and stores, with vectors along `loop`."""
            steps = [indexing.stride(offset, loop) for offset in busy]
            shuffled = range(2, simd.SHORT_STRIDE + 1)
            total = sum(1 if s in (-1, 0, 1) else 3 if s in shuffled else lanes for s in steps)
            return total / fitting_lanes(loop, lanes)

        innermost = [loop for loop in self.nest.loops if loop != self.short][-1]
        along, across = cost(self.inner[-1]), cost(self.free[-1])
        return innermost in self.inner if along == across else along < across

    def _rows_together(self, lanes: int) -> int:
        """How many rows to reduce at once. They share loads, keep more of them in flight, and
        share one horizontal reduction."""
        heavy = self.wide_results or len(self.kernel.group.members) > SMALL_BODY
        if self.short or heavy or not self.free:
            return 1
        if typical(self.length) <= FEW_VECTORS * lanes:
            count = 8
        elif len(self.passes) > 1:  # Several rows would not stay in the cache between passes.
            count = 1
        else:
            used = map(dims.variables, self.offsets)
            share_loads = any(x & self.nest.reduced and self.free[-1] not in x for x in used)
            count = UNROLL if share_loads else 2
        return fitting_lanes(self.free[-1], min(count, lanes))

    def _worth_saving(self) -> dict[Tensor, tuple[int, Position]]:
        """Costly values that several passes need, each with its first pass and its position."""
        group = self.kernel.group
        needs = [group.positions(roots) for roots in self.passes]
        saved = {}
        for member in group.members:
            passes = [n for n, found in enumerate(needs) if member in found]
            positions = {position for n in passes for position in needs[n][member]}
            costly = isinstance(member.op, ops.Elementwise) and not member.op.cheap
            repeated = len(passes) > 1 and len(positions) == 1 and self.varies(*positions)
            if costly and repeated and member.dtype in FLOATS and not self.short:
                saved[member] = passes[0], positions.pop()
        return saved

    def full_spans(self) -> Spans:
        return {loop: Span.whole(loop.extent) for loop in self.inner}

    def row_groups(self, spans: Spans) -> Iterator[Rows]:
        """Emit the loops over rows."""
        for indices in sweep(spans, *self.outer_widths):
            if self.short is None:
                yield [RowState(indices)]
            else:
                copies = range(dims.estimate(self.short.extent))
                yield [RowState({**indices, self.short: n}) for n in copies]

    def store_wide(self, task: Task, rows: Rows, spans: Spans) -> None:
        """The last pass, which stores the results that have the row's size."""
        for _, point, _ in self._pass(task, len(self.reductions), rows, spans):
            for result in self.wide_results:
                task.store(result, point)

    def store_narrow(self, task: Task, rows: Rows) -> None:
        """Store the results that have one element a row."""
        for number in task.accesses.unrolled(len(rows)):
            for reduction, value in rows[number].results.items():
                task.bind(reduction, value)
            self.store_row_results(task, rows[number].point)

    def _pass(
        self, task: Task, number: int, rows: Rows, spans: Spans
    ) -> Iterator[tuple[int, Point, int]]:
        """Emit the loops of pass `number`. Each copy of their body yields which of `rows` it is
        for, its point, and how many lanes that has."""
        widths = self.inner_widths if number < len(self.reductions) else self.inner_widths[-1:]
        outside = b.depth()
        for indices in sweep(spans, *widths):
            offset = indexing.ravel(tuple(indices.values()), tuple(i.extent for i in self.inner))
            for copy in task.accesses.unrolled(len(rows)):
                row = rows[copy]
                with b.hoisted(outside):
                    for reduction, value in row.results.items():
                        task.bind(reduction, value)
                point = self.nest.point({**row.point, **indices})
                for tensor, (first, position) in self.saved.items():
                    if first == number:
                        row.saved[tensor][offset] = task.value(tensor, position, point)
                    elif first < number:
                        task.bind(tensor, row.saved[tensor][offset])
                lanes = b.lane_count(*row.point.values(), *indices.values())
                if number < 2 and lanes > 1:
                    self.prefetch(task, number, {**row.point, **indices}, lanes, len(rows))
                yield copy, point, lanes
                for tensor in self.saved:
                    task.unbind(tensor)

    def prefetch(self, task: Task, number: int, indices: Point, lanes: int, rows: int) -> None:
        """The first pass prefetches along a long run, as the hardware stops at each page. The
        second finds its row in the cache, and so prefetches the next row."""
        run = self.inner[-1] if self.along else self.free[-1]
        if number == 0 and typical(run.extent) > 4 * AHEAD:
            loop, distance = run, AHEAD
        elif number == 1 and self.along and self.free and rows == 1:
            loop, distance = self.free[-1], 1
        else:
            return
        point = {axis: b.first_lane(at) for axis, at in indices.items()}
        point[loop] += distance
        loads = task.group.load_offsets(self.passes[0])
        task.prefetch_streams(loads, self.nest.point(point), lanes)

    def reduce_rows(self, task: Task, number: int, rows: Rows, spans: Spans) -> list[Value]:
        """The value of reduction `number` for each of `rows`, over the part of it in `spans`."""
        if not self.along or rows[0].lanes == 1:
            totals = self._accumulate(task, number, rows, spans)
            return [total.result(rows[0].lanes) for total in totals]
        apart = [rows[0].lane(lane) for lane in range(rows[0].lanes)]
        totals = self._accumulate(task, number, apart, spans)
        combine, partials = totals[0].combine, zip(*(total.partials() for total in totals))
        return [fold(combine, (simd.reduce_each(each, combine) for each in partials))]

    def _accumulate(self, task: Task, number: int, rows: Rows, spans: Spans) -> list[Accumulator]:
        reduction = self.reductions[number]
        op, (operand,) = _op(reduction), reduction.operands
        widths = [rows[0].lanes]
        if self.inner and self.inner_widths:
            widths = widths_used(self.inner[-1].extent, self.inner_widths)
        if len(rows) == 1 and self.along and (mask := self._searched_mask(op, operand)) is not None:
            return [self._search(task, number, rows, spans, mask)]
        extreme = op.kind in ("min", "max") and reduction.dtype in FLOATS and self.along
        kind = FloatExtreme if extreme and len(rows) == 1 else Accumulator

        def accumulate(spans: Spans) -> list[Accumulator]:
            partials = [kind(op, reduction.dtype, task.target, *widths) for _ in rows]
            for copy, point, lanes in self._pass(task, number, rows, spans):
                partials[copy].add(task.value(operand, self.everywhere, point).splat(lanes))
            return partials

        terms = SUM_TERMS * max(self.inner_widths, default=1)
        rounds = op.kind == "sum" and reduction.dtype in FLOATS
        length = dims.product(span.length for span in spans.values())
        if not rounds or any(dims.is_nonnegative(terms - n) for n in (length, self.length)):
            return accumulate(spans)
        totals = [Accumulator(op, reduction.dtype, task.target, *widths) for _ in rows]
        for piece in _cut(spans, terms):
            for total, part in zip(totals, accumulate(piece)):
                total.add_all(part)
        return totals

    def _searched_mask(self, op: ops.Reduce, operand: Tensor) -> Tensor | None:
        """The mask, if `op` finds the first index in a row where one is true, as argmax does."""
        if op.kind != "min" or not isinstance(operand.op, ops.Select) or len(self.inner) != 1:
            return None
        mask, found, otherwise = operand.operands
        if operand not in self.kernel.group.members or otherwise.scalar != op.neutral(found.dtype):
            return None
        base, offset = found.locate(indexing.identity(found.shape))
        step = indexing.stride(dims.substitute(offset, self.nest.axes), self.inner[0])
        return mask if isinstance(base.op, ops.Iota) and step == 1 and mask.rank else None

    def extreme_mask(self, rows: Rows) -> Tensor | None:
        """The mask, if the passes only find a row's extreme and then its position."""
        is_alone = self.along and len(rows) == rows[0].lanes == 1 and not self.kernel.is_inline
        if not is_alone or not len(self.passes) == len(self.reductions) == 2:
            return None
        extreme, position = self.reductions
        mask = self._searched_mask(_op(position), position.operands[0])
        if mask is None or not marks_extreme(mask, extreme):
            return None
        width = BlockSearch(extreme, self.kernel.target).width
        return None if self.length in range(width) else mask

    def _search(
        self, task: Task, number: int, rows: Rows, spans: Spans, mask: Tensor
    ) -> Accumulator:
        """Reduce only the first vector in which `mask` has a true lane."""
        reduction = self.reductions[number]
        first = Accumulator(_op(reduction), reduction.dtype, task.target, 1)
        for _, point, _ in self._pass(task, number, rows, spans):
            looking = first.result(1).eq(_op(reduction).neutral(reduction.dtype))
            with b.when(looking), b.when(b.any_lane(task.value(mask, self.everywhere, point))):
                first.add_seldom(task.value(reduction.operands[0], self.everywhere, point))
        return first


class SplitRows:
    """Two phases for each reduction: one reduces parts of rows, and one combines them in order.

    `strips` is for rows that are adjacent in memory, such as a matrix's columns. A task then
    takes a *strip* at a time, which is `STRIP_ROWS` elements of each row, and reads in order.
    """

    def __init__(
        self, loops: RowLoops, blocks: Blocks, strips: bool = False, enabled: Dim = 1
    ) -> None:
        """The phases have no tasks in a call where `enabled` is 0."""
        self.loops, self.blocks, self.strips, self.enabled = loops, blocks, strips, enabled
        self.shape = tuple(loop.extent for loop in loops.outer)
        first, tasks = loops.inner[0], dims.maximum(dims.product(blocks.grid), 1)
        least = FEW_STRIPS * STRIP_ROWS if strips else GRAIN // loops.outer_widths[0]
        wanted = dims.maximum(dims.minimum(loops.length // least, ENOUGH_TASKS // tasks), 1)
        if strips:  # Strips are added one by one, so a long part would lose precision.
            wanted = dims.maximum(wanted, loops.length // (SUM_TERMS * STRIP_ROWS))
        unit = max(loops.inner_widths, default=1) if len(loops.inner) == 1 else 1
        self.size = dims.maximum(dims.ceildiv(first.extent, wanted * unit), 1) * unit
        self.count = dims.ceildiv(first.extent, self.size)

        # The shared scratch has each row's total and then its parts, and the values that are saved.
        rows = dims.product(self.shape)
        needs = {r: (spill_dtype(r.dtype), rows * (self.count + 1)) for r in loops.reductions}
        needs |= {tensor: (widened(tensor.dtype), rows * loops.length) for tensor in loops.saved}
        self.regions: dict[Tensor, tuple[DType, Dim]] = {}
        self.scratch_bytes: Dim = 0
        for tensor, (dtype, count) in needs.items():
            self.regions[tensor] = dtype, self.scratch_bytes
            self.scratch_bytes += aligned(count * dtype.itemsize)

    def add_phases(self) -> None:
        loops, grid = self.loops, (self.enabled, *self.blocks.grid)
        for number in range(len(loops.reductions)):
            loops.kernel.phase((self.count, *grid), partial(self._reduce_part, number))
            loops.kernel.phase(grid, partial(self._combine, number))
        if loops.wide_results:
            loops.kernel.phase((self.count, *grid), self._store_part)

    def _buffer(self, task: Task, tensor: Tensor) -> Pointer:
        dtype, start = self.regions[tensor]
        shared = task.shared_scratch(b.BYTE, self.scratch_bytes * self.enabled)
        with b.hoisted(0):
            return (shared + start).to(dtype)

    def _offset(self, row: RowState, part: Dim = -1) -> Dim:
        """Where a reduction's buffer has the total of a row, or of one part of it."""
        position = tuple(row.point[loop] for loop in self.loops.outer)
        return indexing.ravel(position, self.shape) + (part + 1) * dims.product(self.shape)

    def _load_totals(self, task: Task, rows: Rows, number: int) -> None:
        """Read the results of the reductions before `number`."""
        for row in rows:
            for reduction in self.loops.reductions[:number]:
                total = self._buffer(task, reduction)[self._offset(row)]
                row.results[reduction] = total.astype(widened(reduction.dtype))

    def _resumed(self, task: Task, task_id: Sequence[Dim], number: int) -> Iterator[Rows]:
        """Emit the loops over a task's rows, each as the passes before `number` have left it."""
        for rows in self.loops.row_groups(self.blocks.spans(task_id)):
            self._load_totals(task, rows, number)
            start = self._offset(rows[0]) * self.loops.length
            rows[0].saved = {t: self._buffer(task, t) + start for t in self.loops.saved}
            yield rows

    def _pieces(self, part: Dim, unrolled: bool = False) -> Iterator[Spans]:
        """A part, whole or by strips. Unrolled, each iteration of a strip has loads of its own,
        whose stride the hardware's prefetcher learns."""
        first = self.loops.inner[0]
        spans = {**self.loops.full_spans(), first: Span.block(part, self.size, first.extent)}
        if not self.strips:
            yield spans
        elif not unrolled or len(spans) > 1:
            yield from _cut(spans, STRIP_ROWS)
        else:
            ((loop, span),) = spans.items()
            for number in Span.whole(span.length // STRIP_ROWS).each():
                start = b.named(span.start + number * STRIP_ROWS, span.extent)
                yield {loop: UnrolledSpan(start, start + STRIP_ROWS, span.extent)}
            if (rest := span.length % STRIP_ROWS) != 0:
                with b.when(b.number(rest) > 0):
                    yield {loop: Span(span.stop - rest, span.stop, span.extent)}

    def _reduce_part(self, number: int, task: Task, part: Dim, _: Dim, *task_id: Dim) -> None:
        loops, reduction = self.loops, self.loops.reductions[number]
        buffer = self._buffer(task, reduction)
        for (row,) in loops.row_groups(self.blocks.spans(task_id)) if self.strips else ():
            buffer[self._offset(row, part)] = _op(reduction).neutral(reduction.dtype)
        for spans in self._pieces(part, len(loops.kernel.group.members) <= FEW_OPS):
            for rows in self._resumed(task, task_id, number):
                for row, value in zip(rows, loops.reduce_rows(task, number, rows, spans)):
                    offset = self._offset(row, part)
                    if self.strips:
                        total = self._accumulator(task, reduction, row)
                        value = total.combine(buffer[offset].astype(total.dtype), value)
                    buffer[offset] = value.astype(buffer.dtype)

    def _accumulator(self, task: Task, reduction: Tensor, row: RowState) -> Accumulator:
        return Accumulator(_op(reduction), reduction.dtype, task.target, row.lanes)

    def _combine(self, number: int, task: Task, _: Dim, *task_id: Dim) -> None:
        loops, reduction = self.loops, self.loops.reductions[number]
        buffer = self._buffer(task, reduction)
        for rows in loops.row_groups(self.blocks.spans(task_id)):
            for row in rows:
                total = self._accumulator(task, reduction, row)
                for part in Span.whole(self.count).each():
                    total.add(buffer[self._offset(row, part)].astype(total.dtype))
                buffer[self._offset(row)] = total.result(row.lanes).astype(buffer.dtype)
            if reduction == loops.reductions[-1]:
                self._load_totals(task, rows, number + 1)
                loops.store_narrow(task, rows)

    def _store_part(self, task: Task, part: Dim, _: Dim, *task_id: Dim) -> None:
        for spans in self._pieces(part):
            for rows in self._resumed(task, task_id, len(self.loops.reductions)):
                self.loops.store_wide(task, rows, spans)


def _cut(spans: Spans, terms: int) -> Iterator[Spans]:
    """Emit loops that cut `spans` into pieces of about `terms` elements."""
    *outer, (loop, span) = spans.items()
    if outer and dims.is_nonnegative(terms - span.extent):
        # A short last axis stays whole, and the cut moves outward.
        for piece in _cut(dict(outer), max(terms // dims.estimate(span.extent), 1)):
            yield {**piece, loop: span}
        return
    for indices in sweep(dict(outer)):
        fixed = {i: Span(indices[i], indices[i] + 1, i.extent) for i, _ in outer}
        for number in Span.whole(dims.ceildiv(span.length, terms)).each():
            start = span.start + number * terms
            stop = dims.minimum(start + terms, span.stop)
            yield {**fixed, loop: replace(span, start=start, stop=stop)}


def _op(reduction: Tensor) -> ops.Reduce:
    assert isinstance(reduction.op, ops.Reduce)
    return reduction.op
