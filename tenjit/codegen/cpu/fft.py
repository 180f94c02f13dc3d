"""`fft` kernels: Fourier transforms whose lengths have only small prime factors.

`stockham.py` transforms a *tile*, which has a signal in each lane. In a batch of short signals,
those are the signals themselves:

    parallel for lanes of rows:
        store(transform(load(rows)))

Any other signal is read as a matrix that is nearly square, as in Bailey's four-step method. Each
step works on one tile at a time, which stays in the cache:

    parallel for row:                            # or, if they are few, for each step's tiles
        for lanes of columns:
            middle[:, columns] = transposed(twiddles * transform(load(columns)))
        for tile in middle:
            store(transform(tile))

For a real signal, only half of the tiles in the middle are computed. The rest are their mirror
images.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer
from tenjit.codegen.cpu import simd
from tenjit.codegen.cpu.kernel import GRAIN, CpuKernel, Task
from tenjit.codegen.cpu.stockham import Buffers, Stockham, Tile, load_pairs, store_pairs
from tenjit.codegen.loops import Span
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.ops.fourier import LARGEST_RADIX
from tenjit.dialect.types import FLOAT64, INT64
from tenjit.target import CACHE_LINE

#: A shorter signal is not worth two steps, even if it is alone in its tile.
SHORT = 32
#: Where the signals lie side by side, so that two steps would gather, tiles may be this long.
LONGEST_COLUMN = 1 << 16
#: Tasks share each row if there are fewer rows than this, and they have at least that length.
FEW_ROWS, LONG = 8, 2 * GRAIN
MOST_TASKS = 64


def fft(kernel: CpuKernel, anchor: Tensor) -> None:
    plan = _Plan(kernel, anchor)
    op, lanes, rows = plan.op, plan.lanes, plan.rows
    tasks = dims.minimum(dims.ceildiv(rows * op.length, GRAIN), MOST_TASKS)
    longest = kernel.target.l2_bytes // (4 * kernel.target.vector_bytes)
    longest = LONGEST_COLUMN if op.axis < anchor.operands[0].rank - 1 else longest
    in_batches = dims.maximum(
        dims.is_negative(op.length - SHORT),
        dims.is_negative(lanes - 1 - plan.extents[-1]) * dims.is_negative(op.length - 1 - longest),
    )
    is_shared = dims.is_negative(rows - FEW_ROWS) * dims.is_negative(LONG - 1 - op.length)
    by_rows, by_steps = (1 - in_batches) * (1 - is_shared), (1 - in_batches) * is_shared
    tiles = dims.product(plan.extents[:-1]) * dims.ceildiv(plan.extents[-1], lanes)
    batches, blocks, parts = (dims.minimum(n, tasks) for n in (tiles, rows, op.length // GRAIN))

    def batch(task: Task, number: Dim) -> None:
        grid = (*plan.extents[:-1], dims.ceildiv(plan.extents[-1], lanes))
        step = _Step(plan, task, op.kind, op.length, dims.minimum(op.length, longest))
        for tile in Span.share(number, batches, tiles).named().each():
            *outer, block = map(b.named, indexing.unravel(tile, grid), grid)
            source, target = plan.signals(task, (*outer, block * lanes))
            width = dims.minimum(plan.extents[-1] - block * lanes, lanes)
            source.load(step.buffers.first, Span.whole(op.inputs), width)
            target.store(plan.scaled(step.run(step.buffers.first), step), step.outputs, width)

    def whole_rows(task: Task, number: Dim) -> None:
        matrix = _FourStep(plan, task)
        first, second = matrix.first_step(), matrix.second_step()
        middle = task.scratch(plan.dtype, matrix.middle_size * by_rows)
        for row in Span.share(number, blocks, rows).named().each():
            matrix.columns(first, row, middle, 0, 1)
            matrix.rows(second, row, middle, 0, 1)

    def shared_middle(matrix: _FourStep, row: Dim) -> Pointer:
        size = matrix.middle_size
        return matrix.task.shared_scratch(plan.dtype, size * rows * by_steps) + row * size

    def first_step(task: Task, row: Dim, part: Dim) -> None:
        matrix = _FourStep(plan, task)
        matrix.columns(matrix.first_step(), row, shared_middle(matrix, row), part, parts)

    def second_step(task: Task, row: Dim, part: Dim) -> None:
        matrix = _FourStep(plan, task)
        matrix.rows(matrix.second_step(), row, shared_middle(matrix, row), part, parts)

    kernel.phase((batches,), batch, in_batches)
    kernel.phase((blocks,), whole_rows, by_rows)
    kernel.phase((rows, parts), first_step, by_steps)
    kernel.phase((rows, parts), second_step, by_steps)


class _Plan:
    """What the tasks of one kernel have in common: above all, where the signals lie."""

    def __init__(self, kernel: CpuKernel, anchor: Tensor) -> None:
        assert isinstance(anchor.op, ops.Fft)
        self.op = op = anchor.op
        # Two narrow vectors go together, or a tile's rows would use a part of each cache line.
        width = min(2 * kernel.target.vector_bytes, CACHE_LINE)
        self.dtype, self.lanes = anchor.dtype, width // anchor.dtype.itemsize
        self.stockham = Stockham(kernel.program, self.dtype, self.lanes, op.length)
        self.sign = 1 if op.kind.startswith("i") else -1
        shape, result = anchor.operands[0].shape, kernel.group.results[0]
        inputs = anchor.operands[: 1 if op.kind == "rfft" else 2]
        position = indexing.identity(anchor.shape)[: len(shape)]
        outputs = [position] if op.kind == "irfft" else [(*position, 0), (*position, 1)]
        #: The parts of the input and then of the result: a buffer, an offset and the strides.
        self._inputs = [_layout(x, indexing.identity(shape)) for x in inputs]
        self._outputs = [_layout(result, at, len(shape)) for at in outputs]
        #: The axes that number the signals. Lanes run along the last.
        self._axes = self._batch_axes(shape)
        self.extents = tuple(extent for _, extent in self._axes)
        self.rows = dims.product(self.extents)

    def _batch_axes(self, shape: dims.Shape) -> list[tuple[int, Dim]]:
        """An axis that has the strides and an extent, for each run of axes that can be merged."""
        strides, axes = [each for *_, each in self._inputs + self._outputs], list[tuple[int, Dim]]()
        for axis, size in enumerate(shape):
            if axis != self.op.axis and size != 1:
                merges = axes and all(each[axes[-1][0]] == each[axis] * size for each in strides)
                axes.append((axis, size * axes.pop()[1] if merges else size))
        axes.sort(key=lambda pair: min(dims.estimate(pair[1]), self.lanes))
        return axes or [(self.op.axis, 1)]

    def signals(self, task: Task, position: Sequence[Dim]) -> Iterator[_Matrix]:
        """The input and the result, from the signal at `position` in `extents` on."""
        for layouts in self._inputs, self._outputs:
            parts = []
            for buffer, offset, strides in layouts:
                offset += dims.total(at * strides[n] for at, (n, _) in zip(position, self._axes))
                steps = strides[self.op.axis], strides[self._axes[-1][0]]
                parts.append(_Part(task.buffers[buffer] + offset, *steps))
            (buffer, offset, strides), last = layouts[0], layouts[-1]
            yield _Matrix(task, parts, is_interleaved=last == (buffer, offset + 1, strides))

    def scaled(self, tile: Tile, step: _Step) -> Tile:
        """Divide the results of the last `step` by the op's power of the length, in place."""
        if self.op.power:
            length = b.number(self.op.length).astype(FLOAT64)
            factor = (1 / (length if self.op.power == 1 else b.sqrt(length))).astype(self.dtype)
            for number in Span.whole(step.outputs.stop * len(self._outputs)).each():
                tile.vector(number).store(tile.vector(number).load(self.lanes) * factor)
        return tile


def _layout(
    tensor: Tensor, position: indexing.Position, rank: int | None = None
) -> tuple[Tensor, Dim, list[Dim]]:
    buffer, offset = tensor.locate(position)
    strides = [indexing.stride(offset, axis) for axis in position[:rank]]
    assert None not in strides, "`materialize` copies what has no strides"
    start = dims.substitute(offset, dict.fromkeys(indexing.axes_of(position), 0))
    return buffer, start, [stride or 0 for stride in strides]


class _Step:
    """The transform of tiles of one kind and `length`, which is at most `most`."""

    def __init__(self, plan: _Plan, task: Task, kind: ops.FftKind, length: Dim, most: Dim) -> None:
        stockham, lanes, op = plan.stockham, plan.lanes, replace(plan.op, kind=kind, length=length)
        self.length, self.inputs, self.outputs = length, *map(Span.whole, (op.inputs, op.outputs))
        kinds = {"rfft": stockham.real, "irfft": stockham.inverse_real}
        self._transform = kinds.get(kind, stockham.complex)
        size = 2 * (dims.maximum(most, SHORT) + lanes + 1)
        self.buffers = Buffers(*(Tile(task.scratch(plan.dtype, size * lanes), lanes) for _ in "ab"))
        self._roots = task.scratch(plan.dtype, size)
        stockham.fill_roots(self._roots, length, plan.sign)

    def run(self, tile: Tile) -> Tile:
        return self._transform(tile, self.buffers, self.length, self._roots)


class _FourStep:
    """A signal as a matrix of `first` rows and `second` columns, and its result as the transpose.

    The middle buffer holds the tiles of the second step, one after another.
    """

    def __init__(self, plan: _Plan, task: Task) -> None:
        self.plan, self.task, self.op, length = plan, task, plan.op, plan.op.length
        factor = b.Alloca(b.sqrt(b.number(length).astype(FLOAT64)).astype(INT64))
        with b.loop_while(lambda: (b.number(length) % factor.value).ne(0)):
            factor.value -= 1
        small, large = factor.value, b.number(length) / factor.value
        # A real transform costs half as much at an even length.
        swaps = (small & 1).eq(int(self.op.kind != "irfft"))
        sides = b.select(swaps, large, small), b.select(swaps, small, large)
        self.first, self.second = map(b.variable, sides)
        #: A bound on both sides: `sqrt(LARGEST_RADIX * length)`, or a tangent to that.
        self._most = dims.minimum(length, length // 512 + 128 * LARGEST_RADIX + 1)
        if isinstance(length, int):
            self._most = min(length, math.isqrt(LARGEST_RADIX * length))
        padding = plan.lanes * (2 * self._most + plan.lanes)
        self.middle_size = dims.ceildiv(2 * (length + padding), plan.lanes) * plan.lanes
        #: How many columns each step transforms.
        self._columns = self.second // 2 + 1 if self.op.kind == "irfft" else self.second
        self._rows = self.first // 2 + 1 if self.op.kind == "rfft" else self.first
        self._tile_size = 2 * dims.ceildiv(self._columns, plan.lanes) * plan.lanes**2

    def first_step(self) -> _Step:
        kind = "ifft" if self.op.kind == "irfft" else self.op.kind
        return _Step(self.plan, self.task, kind, self.first, self._most)

    def second_step(self) -> _Step:
        kind = "fft" if self.op.kind == "rfft" else self.op.kind
        return _Step(self.plan, self.task, kind, self.second, self._most)

    def columns(self, step: _Step, row: Dim, middle: Pointer, part: Dim, parts: Dim) -> None:
        """The first step, for one of the `parts` of the columns of a signal."""
        plan, lanes, tile = self.plan, self.plan.lanes, step.buffers.first
        signal, _ = self._signals(row)
        for column, width in self._tiles(self._columns, part, parts):
            if self.op.kind == "irfft":
                self._load_mirrored(tile, signal, column, width)
            else:
                signal.folded(column, self.second).load(tile, step.inputs, width)
            result, blocks = step.run(tile), dims.ceildiv(self._rows, lanes)
            plan.stockham.twiddle(result, self._rows, column, self.op.length, plan.sign)
            result.clear(Span(2 * self._rows, 2 * blocks * lanes, 1 << 62))
            for block in Span.whole(blocks).each():
                target = Tile(middle + block * self._tile_size, lanes)
                for side in 0, 1:
                    ends = target.vector(2 * column + side), result.vector(2 * block * lanes + side)
                    _transpose(self.task, lanes, ends[0], 2 * lanes, ends[1], 2 * lanes)

    def rows(self, step: _Step, row: Dim, middle: Pointer, part: Dim, parts: Dim) -> None:
        """The second step."""
        _, signal = self._signals(row)
        for column, width in self._tiles(self._rows, part, parts):
            tile = Tile(middle + column // self.plan.lanes * self._tile_size, self.plan.lanes)
            result = self.plan.scaled(step.run(tile), step)
            if self.op.kind == "rfft":
                near, far = _halves(self.second)
                _conjugate(result, far)
                signal.folded(self.op.length - column, self.first, -1).store(result, far, width)
                signal.folded(column, self.first).store(result, near, width)
            else:
                signal.folded(column, self.first).store(result, step.outputs, width)

    def _load_mirrored(self, tile: Tile, signal: _Matrix, column: Dim, width: Dim) -> None:
        """Load columns of a whole spectrum, from the half of it that `signal` holds."""
        (near, far), length = _halves(self.first), self.op.length
        signal.folded(column, self.second).load(tile, near, width)
        signal.folded(length - column, self.second, -1).load(tile, far, width)
        _conjugate(tile, far)
        # The first frequency is real, and so is the last of an even length.
        for index in 0, b.named(length // 2 * (1 - length % 2), length):
            lane = b.number(index % self.second - column)
            with b.when((lane >= 0) & (lane < width)):
                tile.vector(2 * (index // self.second) + 1)[lane] = 0

    def _signals(self, row: Dim) -> Iterator[_Matrix]:
        extents = self.plan.extents
        return self.plan.signals(
            self.task, [*map(b.named, indexing.unravel(row, extents), extents)]
        )

    def _tiles(self, count: Dim, part: Dim, parts: Dim) -> Iterator[tuple[Dim, Dim]]:
        """The first column and the width of each tile in one part of `count` columns."""
        lanes = self.plan.lanes
        for tile in Span.share(part, parts, dims.ceildiv(count, lanes)).named().each():
            yield tile * lanes, b.variable(b.smaller(count - tile * lanes, lanes), lanes + 1)


def _halves(count: Dim) -> tuple[Span, Span]:
    return Span(0, (count + 1) // 2, count), Span((count + 1) // 2, count, count)


def _conjugate(tile: Tile, elements: Span) -> None:
    for k in elements.each():
        tile.vector(2 * k + 1).store(-tile[k].imag)


@dataclass(frozen=True)
class _Part:
    """Real numbers in memory: element `k` of a lane is at `k * step + lane * lane_step`."""

    start: Pointer
    step: Dim
    lane_step: Dim


@dataclass(frozen=True)
class _Matrix:
    """Signals in memory, with one part if they are real. It moves them to and from a tile."""

    task: Task
    parts: Sequence[_Part]
    is_interleaved: bool

    def folded(self, first: Dim, stride: Dim, direction: int = 1) -> _Matrix:
        """The first signal as a matrix with rows of `stride` elements, from element `first` on."""
        steps = ((part.start + first * part.step, part.step * direction) for part in self.parts)
        return replace(self, parts=[_Part(start, step * stride, step) for start, step in steps])

    def load(self, tile: Tile, elements: Span, width: Dim) -> None:
        """Lanes from `width` on become 0, since arithmetic on leftovers might be slow."""
        count = len(self.parts)
        with b.when(b.number(width) < tile.lanes):
            tile.clear(Span(elements.start * count, elements.stop * count, 1 << 62))
        self._move(tile, elements, width, is_load=True)

    def store(self, tile: Tile, elements: Span, width: Dim) -> None:
        self._move(tile, elements, width, is_load=False)

    def _move(self, tile: Tile, elements: Span, width: Dim, is_load: bool) -> None:
        """Move whole vectors where the strides and `width` allow, and the rest one by one."""
        first, lanes, count = self.parts[0], tile.lanes, len(self.parts)
        if self.is_interleaved and first.step == 2 and first.lane_step not in (2, -2):
            flat = _Matrix(self.task, [replace(first, step=1)], is_interleaved=False)
            return flat._move(
                tile, Span(2 * elements.start, 2 * elements.stop, 1 << 62), width, is_load
            )
        is_whole = b.number(width).eq(lanes)
        as_pairs = self.is_interleaved and first.lane_step in (2, -2)
        if as_pairs:
            with b.when(is_whole):
                self._move_pairs(tile, elements, is_load)
        for side, part in enumerate(self.parts):
            done = b.Alloca(b.number(elements.start))
            with b.when(is_whole):
                moved = elements.stop if as_pairs else self._vectors(tile, side, elements, is_load)
                done.value = b.number(moved)
            for k in Span(b.variable(done.value), elements.stop, 1 << 62).each():
                for lane in Span.whole(width).each():
                    there = part.start + (k * part.step + lane * part.lane_step)
                    here = tile.vector(k * count + side) + lane
                    (here if is_load else there).store((there if is_load else here).load())
        return None

    def _move_pairs(self, tile: Tile, elements: Span, is_load: bool) -> None:
        part = self.parts[0]
        backward = part.lane_step == -2
        for k in elements.each():
            first = part.start + (k * part.step - 2 * (tile.lanes - 1) * backward)
            if is_load:
                tile[k] = load_pairs(first, tile.lanes, backward)
            else:
                store_pairs(first, tile[k], backward)
            _prefetch_next(first, part.lane_step * tile.lanes)

    def _vectors(self, tile: Tile, side: int, elements: Span, is_load: bool) -> Dim:
        """Move one part by vectors, and return the first element that is left."""
        part, lanes, count = self.parts[side], tile.lanes, len(self.parts)
        if part.lane_step in (-1, 0, 1):
            for k in elements.each():
                here, there = tile.vector(k * count + side), part.start + k * part.step
                if is_load:
                    here.store(there[b.lanes(lanes) * part.lane_step].splat(lanes))
                else:
                    there[b.lanes(lanes) * part.lane_step] = here.load(lanes)
                _prefetch_next(there, part.lane_step * lanes)
            return elements.stop
        squares = elements.length // lanes if part.step == 1 else 0
        for square in Span.whole(squares).each():
            k = elements.start + square * lanes
            inside = tile.vector(k * count + side), count * lanes
            outside = part.start + k, part.lane_step
            target, source = (inside, outside) if is_load else (outside, inside)
            _transpose(self.task, lanes, *target, *source)
        return elements.start + squares * lanes


def _prefetch_next(first: Pointer, width: Dim) -> None:
    """Prefetch a row of the tile after this one. Its rows lie too far apart for the hardware."""
    size = dims.estimate(width) * first.dtype.itemsize
    for offset in range(0, abs(size), CACHE_LINE):
        (first.to(b.BYTE) + (size + abs(size) - 1 - offset)).prefetch(2)


def _transpose(
    task: Task, lanes: int, target: Pointer, target_step: Dim, source: Pointer, step: Dim
) -> None:
    """Copy a square whose rows are vectors, transposed."""

    def body(target: Pointer, target_step: b.Value, source: Pointer, step: b.Value) -> None:
        rows = [(source + step * n).load(lanes) for n in range(lanes)]
        for n, column in enumerate(simd.transpose(rows)):
            (target + target_step * n).store(column)

    name = f"fft_transpose_{source.dtype}"
    task.kernel.program.call(name, body, target, target_step, source, step)
