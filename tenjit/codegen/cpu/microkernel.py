"""The register tile: a few rows times one panel, at the peak of the FMA units.

A *panel* is a strip of a few columns of the right-hand matrix, stored row after row. The rows of
the left-hand matrix are read in place, through a table of pointers. A convolution has one entry
in the table for each tap of its window, and so needs no copy of its input.

Every matmul, convolution and attention of a model calls the same few functions from here.

The arithmetic of the register tile, for each way in which its operands can be stored.

A register tile of dot products, for a few rows by a matrix whose columns are contiguous.

Vectors run along the depth, so both operands are read where they lie. Instead of a transposition
for each weight, it costs a sum across the lanes for each result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.simd import fold_each, pair_dot, reinterpret, small_quad_dot
from tenjit.codegen.elementwise import converted, from_storage, storage_dtype
from tenjit.codegen.loops import Span
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import DOT_K_UNIT, k_per_lane
from tenjit.dialect.types import INT64, DType, widened
from tenjit.target import CACHE_LINE, Target

#: Each row takes a general register for its pointer, and x86 has few more to give.
ROWS = 6
#: So many independent sums keep two FMA units busy.
CHAINS = 8


def panel_width(target: Target, dtype: DType, columns: Dim) -> int:
    """As many vectors as the registers hold beside their operands, unless padding outweighs it."""
    lanes, most = target.lanes(dtype), (target.registers - 2) // (ROWS + 1)
    if not isinstance(columns, int):
        return most * lanes
    # A step costs its FMAs, but no less than the latency of one, plus a little for its loads.
    cost = {
        n * lanes: -(-columns // (n * lanes)) * (max(ROWS * n, CHAINS) + 1)
        for n in range(most, 0, -1)
    }
    # Each width has its own functions to compile, so a narrower one has to gain something.
    return next(width for width in cost if cost[width] <= 1.03 * min(cost.values()))


@dataclass(frozen=True)
class Rows:
    """For each tap, a row has a run of `depth` elements at `table[tap * ROWS + row]`."""

    table: Pointer
    taps: Dim
    depth: Dim
    step: Dim = 1


@dataclass(frozen=True)
class Columns:
    """`count` contiguous columns from `first` on, `pitch` apart."""

    first: Pointer
    pitch: Dim
    count: Dim


@dataclass(frozen=True)
class Operands:
    """`out = rows @ panel`, or `out +=` unless `accumulate` is 0."""

    rows: Rows
    panel: Pointer
    out: Pointer
    out_stride: Dim
    accumulate: Dim


@dataclass(frozen=True)
class Prefetch:
    """Memory to bring into the cache meanwhile: a `parts`-th as much as the panel holds."""

    start: Pointer
    parts: Dim

    def pace(self, read: int) -> Value:
        """The bytes from one prefetch to the next, with one for each `read` elements of panel."""
        step = dims.ceildiv(read * self.start.dtype.itemsize, self.parts)
        return b.number(dims.minimum(step, CACHE_LINE))


@dataclass(frozen=True)
class Stream:
    """What the next panels need from memory: `size` elements for each, `stride` apart."""

    first: Pointer
    size: Dim
    stride: Dim
    shares: Dim

    def share(self, panel: Dim, number: Dim) -> Prefetch:
        start = panel * self.stride + number * (self.size // self.shares)
        return Prefetch(self.first + start, self.shares)


@dataclass(frozen=True)
class Microkernels:
    """A function for each height of tile, built when it is first needed."""

    program: b.Program
    name: str
    parameters: Sequence[DType | None]
    body: Callable[[int], Callable[..., None]]

    def call(self, height: Dim, of: Dim, *arguments: Any) -> None:
        """Compute one of the tiles that share `of` rows."""
        heights: Sequence[int] = range(1, ROWS + 1)
        if isinstance(of, int):
            tiles = max(-(-of // ROWS), 1)
            heights = sorted({of // tiles, -(-of // tiles)} - {0})

        def choose(*arguments: Any) -> None:
            for rows in heights:
                with b.when(arguments[-1].eq(rows)):
                    name = f"{self.name}_rows_{rows}"
                    self.program.shared(name, self.parameters, self.body(rows))(*arguments[:-1])

        if len(heights) > 2:  # Spelt out in each kernel, the choice is a fifth of its code.
            self.program.shared(self.name, [*self.parameters, None], choose)(*arguments, height)
        else:
            choose(*arguments, b.number(height))


@dataclass(frozen=True)
class Tile:
    program: b.Program
    target: Target
    dtype: DType
    width: int
    #: The types of the rows and of the panel, where they are not `dtype`.
    stored: tuple[DType, DType] | None = None
    #: With more than 1, the panel has a row for each of so many taps before those of the next step.
    interleaved: int = 1

    @property
    def multiplier(self) -> "Multiplier":
        return Multiplier(self.target, self.dtype, *self.stored or (self.dtype, self.dtype))

    @staticmethod
    def count(rows: Dim) -> Dim:
        """How many tiles share `rows`. Shared evenly, none is so short that it waits on latency."""
        return dims.ceildiv(rows, ROWS)

    def new_table(self, taps: int = 1) -> Pointer:
        return b.stack_array(INT64, taps * ROWS)

    def multiply(
        self, height: Dim, of: Dim, operands: Operands, ahead: Prefetch | None = None
    ) -> None:
        """Compute one of the tiles that share `of` rows."""
        a, right, start, pace = operands.rows, self.multiplier.right, operands.panel, b.number(0)
        if ahead:
            read = self._turn_bytes // right.itemsize // self._prefetches
            start, pace = ahead.start, ahead.pace(read)
        left, step = (a.table, a.step, a.taps, a.depth), a.step if isinstance(a.step, int) else None
        rest = operands.panel, operands.out, operands.out_stride, operands.accumulate, start, pace
        name = f"tile_{self.width}_{self.multiplier}_step_{step}_{self.interleaved}"
        parameters = [
            INT64,
            None,
            None,
            None,
            storage_dtype(right),
            self.dtype,
            None,
            None,
            b.BYTE,
            None,
        ]
        family = Microkernels(self.program, name, parameters, lambda rows: self._body(rows, step))
        family.call(height, of, *left, *rest)

    @property
    def _unroll(self) -> int:
        """Enough steps that the loop's own instructions do not show."""
        return 2 if self.width > 2 * self.target.lanes(self.dtype) else 4

    @property
    def _turn_bytes(self) -> int:
        """How much of the panel a turn of the unrolled loop reads."""
        return self._unroll * self.width * self.multiplier.steps * self.multiplier.right.itemsize

    @property
    def _prefetches(self) -> int:
        """In a turn of the unrolled loop: enough to fetch a panel in the time of two tiles."""
        return max(self._turn_bytes // CACHE_LINE // 2, 1)

    def _body(self, rows: int, fixed_step: int | None) -> Callable[..., None]:
        dtype, width, lanes = self.dtype, self.width, self.target.lanes(self.dtype)
        multiplier, unroll = self.multiplier, self._unroll
        word, pitch = multiplier.steps, width * self.interleaved
        places = [(row, column) for row in range(rows) for column in range(0, width, lanes)]
        # With a row or two, steps take turns among several sets of sums, lest FMAs wait in line.
        bank_count = 1 if rows > 2 else min(-(-CHAINS // len(places)), unroll)

        def body(
            table: Pointer,
            step: Value,
            taps: Value,
            depth: Value,
            panel: Pointer,
            out: Pointer,
            out_stride: Value,
            accumulate: Value,
            ahead: Pointer,
            pace: Value,
        ) -> None:
            zero = b.constant(0, dtype, lanes)
            banks = [{place: b.Alloca(zero) for place in places} for _ in range(bank_count)]
            length = b.variable(depth) // word
            stride = b.variable(step) if fixed_step is None else fixed_step
            # Unrolled over a step that is not a constant, the addresses outnumber the registers.
            turns = 0 if fixed_step is None else length // unroll

            def outer_product(a: list[Pointer], strip: Pointer, k: Dim, bank: int = 0) -> None:
                sums = banks[bank]
                starts = {c: strip + (k * pitch + c) * word for c in range(0, width, lanes)}
                right = {c: multiplier.columns(start) for c, start in starts.items()}
                for row, pointer in enumerate(a):
                    left = multiplier.row(pointer + k * stride * word)
                    for column, vector in right.items():
                        sums[row, column].value = multiplier.add(
                            sums[row, column].value, left, vector
                        )

            with b.loop(0, b.variable(taps), carry=[ahead]) as tap:
                a = [
                    Pointer.at(table[tap.index * ROWS + row], multiplier.left)
                    for row in range(rows)
                ]
                strip = panel + tap.index * (length if pitch == width else 1) * width * word
                with b.loop(0, turns, carry=tap.carry) as turn:
                    for k in range(unroll):
                        outer_product(a, strip, turn.index * unroll + k, k % bank_count)
                    for _ in range(self._prefetches):
                        turn.carry[0].prefetch(2)
                        turn.carry = [turn.carry[0] + pace]
                with b.loop(turns * unroll, length) as rest:
                    outer_product(a, strip, rest.index)
                tap.carry = turn.carry
            sums = banks[0]
            for place in places:
                sums[place].value = reduce(Value.__add__, (bank[place].value for bank in banks))
            homes = {(row, column): out + out_stride * row + column for row, column in places}
            with b.when(accumulate.ne(0)):
                for place, home in homes.items():
                    sums[place].value += home.load(lanes)
            for place, home in homes.items():
                home.store(sums[place].value)

        return body


@dataclass(frozen=True)
class Multiplier:
    """Sums in `dtype`. Narrow floats are widened, and narrow integers share a lane."""

    target: Target
    dtype: DType
    left: DType
    right: DType

    def __str__(self) -> str:
        return str(self.left) if self.left == self.right else f"{self.left}_by_{self.right}"

    @property
    def steps(self) -> int:
        return k_per_lane(self.left, self.right)

    def row(self, first: Pointer) -> Value:
        """The steps from `first` on, in every lane."""
        return first.to(self.dtype).load().splat(self.target.lanes(self.dtype))

    def columns(self, first: Pointer) -> Value:
        """The same steps of a column in each lane."""
        raw = first.load(self.target.lanes(self.dtype) * self.steps)
        if self.steps == 1:
            return from_storage(raw, self.right, self.target)
        return reinterpret(raw if self.steps == 4 else raw.astype(self.left), self.dtype)

    def add(self, sums: Value, row: Value, columns: Value) -> Value:
        if self.steps == 1:
            return b.fma(row, columns, sums)
        # `narrow-integers` chooses quads only for weights with which they are exact.
        return (pair_dot if self.steps == 2 else small_quad_dot)(sums, row, columns, self.target)


@dataclass(frozen=True)
class DotTile:
    program: b.Program
    target: Target
    #: The type in which the columns are stored, and the one that they are rounded to.
    types: tuple[DType, DType]

    def multiply(
        self, height: Dim, of: Dim, operands: Operands, columns: Columns, ahead: Prefetch
    ) -> None:
        """As `Tile.multiply`, with `columns` in place of the panel."""
        (stored, exact), rows = self.types, operands.rows
        parameters = [INT64, None, storage_dtype(stored), None, None, widened(exact), None, None]
        name, pace = f"dot_tile_{stored}_as_{exact}", ahead.pace(CACHE_LINE // stored.itemsize)
        family = Microkernels(
            self.program, name, [*parameters, b.BYTE, None], lambda rows: partial(self._body, rows)
        )
        right = columns.first, columns.pitch, columns.count
        results = operands.out, operands.out_stride, operands.accumulate
        family.call(height, of, rows.table, rows.depth, *right, *results, ahead.start, pace)

    def _body(
        self,
        height: int,
        table: Pointer,
        depth: Value,
        matrix: Pointer,
        pitch: Value,
        columns: Value,
        out: Pointer,
        out_stride: Value,
        accumulate: Value,
        ahead: Pointer,
        pace: Value,
    ) -> None:
        target, dtype, lanes = self.target, out.dtype, self.target.lanes(out.dtype)
        # The sums, one side's vectors and one of the other's have to fit the registers.
        fitting = (n for n in (4, 2) if height * n + min(height, n) < target.registers)
        width = min(next(fitting), lanes)
        count, apart, fetched = b.variable(columns), b.variable(pitch), b.Alloca(ahead.address)
        rows = [Pointer.at(table[row], dtype) for row in range(height)]
        for group in Span.whole(dims.ceildiv(count, width)).each():
            numbers = (dims.minimum(group * width + n, count - 1) for n in range(width))
            starts = [matrix + number * apart for number in numbers]
            sums = [[b.Alloca(b.constant(0, dtype, lanes)) for _ in starts] for _ in rows]
            for step in Span.whole(b.variable(depth) // DOT_K_UNIT).each():
                for at in (step * DOT_K_UNIT + n for n in range(0, DOT_K_UNIT, lanes)):
                    raw = ((start + at).load(lanes) for start in starts)
                    right = [converted(vector, *self.types, target) for vector in raw]
                    for first, cells in zip(rows, sums):
                        left = (first + at).load(lanes)
                        for cell, vector in zip(cells, right):
                            cell.value = b.fma(left, vector, cell.value)
                for _ in range(max(width * DOT_K_UNIT * matrix.dtype.itemsize // CACHE_LINE, 1)):
                    Pointer.at(fetched.value, b.BYTE).prefetch(2)
                    fetched.value += pace
            for row, cells in enumerate(sums):
                home = out + out_stride * row + group * width
                total = fold_each([cell.value for cell in cells], Value.__add__)
                home.store(b.select(accumulate.ne(0), total + home.load(width), total))
