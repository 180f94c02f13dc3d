"""Loads and stores in vectors whose lanes lie apart in memory.

A schedule unrolls the axis along which such a tensor is contiguous. The copies of the body then
cover a tile, which moves through memory by its rows and is turned in registers.

Vector loads through views that wrap, clamp or mirror, and so are plain but at the borders.

Moves elements that are not adjacent in memory to and from vectors, by wide accesses.

Dot products within the lanes of int32 vectors, each of which holds two int16 or four bytes.

Sums wrap, and never saturate. Any number of lanes will do: a long vector is split in registers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from math import inf

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.loops import Span
from tenjit.dialect import dims, indexing, ops
from tenjit.dialect.dims import Call, Dim, Index
from tenjit.dialect.groups import Group
from tenjit.dialect.types import FLOATS, INT8, INT16, INT32, UINT8, DType
from tenjit.target import Target

Store = tuple[Dim, Value]

#: How often a transposing loop is unrolled.
TILE_ROWS = 4


class Accesses:
    """The loads and stores of one task."""

    def __init__(self) -> None:
        #: Inside a tile: its number, and the row that is being built.
        self._tile: Index | None = None
        self._row = 0
        self._waiting: dict[Pointer, list[Store]] | None = None

    def tile(self, number: Dim, extent: Dim) -> Iterator[Dim]:
        """The places that a tile has on an axis of `extent`."""
        self._tile = tile = b.variable(b.number(number), extent // TILE_ROWS)
        for row in self.together(TILE_ROWS):
            self._row = row
            yield tile * TILE_ROWS + row
        self._tile = None

    def together(self, count: int) -> Iterator[int]:
        """Copies of a body, whose stores wait until after the last."""
        waiting: dict[Pointer, list[Store]] = {}
        self._waiting = waiting
        yield from range(count)
        self._waiting = None
        for buffer, stores in waiting.items():
            _store_all(buffer, stores)

    def load(self, buffer: Pointer, offset: Dim) -> Value:
        if b.as_strided(offset) is None:
            return load(buffer, offset)
        if (run := _spaced(offset)) is None:
            return buffer[offset]
        start, stride, lanes = run
        if isinstance(stride, int) and 1 < stride <= min(SHORT, lanes + 1):
            return load_spaced(buffer + start, stride, lanes)
        if self._tile is None or indexing.stride(offset, self._tile) != TILE_ROWS:
            return buffer[offset]
        side = square_side(buffer, TILE_ROWS, lanes)
        column = self._row % side
        key = buffer, offset - column
        if (columns := b.recall(key)) is None:
            columns = load_columns(buffer + (start - column), stride, side, lanes)
            b.remember(key, columns, b.depth())
        return columns[column]

    def store(self, buffer: Pointer, offset: Dim, value: Value) -> None:
        if self._waiting is None or _spaced(offset) is None:
            buffer[offset] = value
        else:
            self._waiting.setdefault(buffer, []).append((offset, value))


def _spaced(offset: Dim) -> tuple[Dim, Dim, int] | None:
    """The start, stride and count of evenly spaced offsets that no plain vector access covers."""
    run = b.as_strided(offset)
    return None if run is None or run[1] in (-1, 0, 1) else run


def _store_all(buffer: Pointer, stores: list[Store]) -> None:
    first, count = stores[0][0], len(stores)
    run = _spaced(first)
    assert run is not None
    start, stride, lanes = run
    columns = [value.splat(lanes) for _, value in stores]
    adjacent = count > 1 and all(offset == first + n for n, (offset, _) in enumerate(stores))
    if adjacent and stride == count:
        store_interleaved(buffer + start, columns)
    elif adjacent and count.bit_count() == 1:
        side = square_side(buffer, count, lanes)
        for column in range(0, count, side):
            store_columns(buffer + (start + column), stride, columns[column:][:side])
    else:
        for offset, value in stores:
            buffer[offset] = value


def in_tiles(span: Span) -> tuple[Span, Span]:
    """The numbers of the whole tiles in a span that starts with one, and the rest of it."""
    last = span.stop // TILE_ROWS
    rest = span.stop if span.extent % TILE_ROWS == 0 else last * TILE_ROWS
    tiles = Span(span.start // TILE_ROWS, last, span.extent // TILE_ROWS)
    return tiles, Span(rest, span.stop, span.extent)


def is_heavy(group: Group) -> bool:
    """Whether each turn is a long chain of steps. Two vectors then hide each other's latency."""
    size = dims.product(group.domain)
    return any(isinstance(member.op, ops.Math) and member.size == size for member in group.members)


def is_short(loop: Index, lanes: int) -> bool:
    """Whether to unroll all of a loop, and run vectors along another."""
    return loop.extent in range(2, min(SHORT + 1, lanes))


def fitting_lanes(loop: Index, lanes: int) -> int:
    """Fewer lanes for a loop that would not fill even one vector."""
    extent = loop.extent
    return min(lanes, 1 << max(extent.bit_length() - 1, 0)) if isinstance(extent, int) else lanes


#: Fewer lanes are loaded one by one as fast.
_FEWEST_LANES = 4


def load(buffer: Pointer, offset: Dim) -> Value:
    """If no step from lane to lane exceeds 1, the two ends show whether every step is 1."""
    lanes = b.lane_count(offset)
    if lanes < _FEWEST_LANES or _steps(offset, b.lanes(lanes))[1] != 1:
        return buffer[offset]

    def at(lane: Dim) -> Dim:
        return dims.substitute(offset, dict.fromkeys(dims.variables(b.lanes(lanes)), lane))

    def one_by_one() -> Value:
        gathered = b.stack_array(buffer.dtype, lanes)
        for lane in Span.whole(lanes).each():
            gathered[lane] = buffer[at(lane)]
        return gathered.load(lanes)

    plain = b.number(at(lanes - 1) - at(0)).eq(lanes - 1)
    like = b.constant(0, buffer.dtype, lanes)
    return b.if_else(plain, lambda: (buffer + at(0)).load(lanes), one_by_one, like)


def _steps(dim: Dim, lane: Dim) -> tuple[float, float]:
    """Bounds on how much `dim` grows from one lane to the next."""
    low = high = 0.0
    for monomial, factor in dims.terms(dim).items():
        if b.lane_count(*monomial) == 1:
            continue
        steps = -inf, inf
        match monomial:
            case (atom,) if atom == lane:
                steps = 1, 1
            case (Call(function="min" | "max", args=args),):
                lows, highs = zip(*(_steps(arg, lane) for arg in args))
                steps = min(lows), max(highs)
            case (Call(function="mod", args=(dividend, divisor)),) if b.lane_count(divisor) == 1:
                least, most = _steps(dividend, lane)
                steps = (-inf, most) if least >= 0 else steps
        least, most = sorted(step * factor for step in steps)
        low, high = low + least, high + most
    return low, high


#: Up to this stride, loading all that lies between the elements is cheaper than picking them.
SHORT = 4
#: Shuffles within parts of a register of this many bytes are the cheap ones.
_SEGMENT = 16


def joined(vectors: Sequence[Value]) -> Value:
    """One after the other. The last is repeated until their number is a power of two."""
    parts = [*vectors, *[vectors[-1]] * (-len(vectors) % (1 << (len(vectors) - 1).bit_length()))]
    while len(parts) > 1:
        parts = [b.shuffle(x, y, range(2 * x.lanes)) for x, y in zip(parts[::2], parts[1::2])]
    return parts[0]


def _fenced(value: Value) -> Value:
    """Otherwise LLVM would do the arithmetic ahead of a shuffle, on all the lanes that it drops."""
    if value.dtype not in FLOATS:
        return value
    fence = b.call_intrinsic("llvm.arithmetic.fence", [value.type], [value.ssa])
    return replace(value, ssa=fence.result)


def load_spaced(first: Pointer, stride: int, lanes: int) -> Value:
    """Every `stride`th element. Nothing beyond the last is touched."""
    overlap = stride - 1
    starts = [*range(0, overlap * lanes, lanes), overlap * lanes - overlap]
    whole = joined([(first + start).load(lanes) for start in starts])
    places = range(0, stride * lanes, stride)
    chosen = [n if n < overlap * lanes else n + overlap for n in places]
    return _fenced(b.shuffle(whole, whole, chosen))


def store_interleaved(first: Pointer, columns: Sequence[Value]) -> None:
    """Lane 0 of each column, then lane 1 of each, and so on."""
    whole, count, lanes = joined(columns), len(columns), columns[0].lanes
    for start in range(0, count * lanes, lanes):
        places = range(start, start + lanes)
        (first + start).store(
            b.shuffle(whole, whole, [n % count * lanes + n // count for n in places])
        )


def square_side(pointer: Pointer, count: int, lanes: int) -> int:
    """How many of `count` columns to transpose at once."""
    return min(_SEGMENT // pointer.dtype.itemsize, count, lanes)


def load_columns(first: Pointer, stride: Dim, count: int, lanes: int) -> list[Value]:
    """The first `count` columns of a matrix that has a row for each lane."""
    rows = [(first + stride * lane).load(count) for lane in range(lanes)]
    return transposed([joined(rows[number::count]) for number in range(count)])


def store_columns(first: Pointer, stride: Dim, columns: Sequence[Value]) -> None:
    count = len(columns)
    for number, rows in enumerate(transposed(columns)):
        for start in range(0, rows.lanes, count):
            row = b.shuffle(rows, rows, range(start, start + count))
            (first + stride * (start + number)).store(row)


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """The vectors, one under the other, make a line of squares. Transposes each."""
    side, lanes = len(vectors), vectors[0].lanes
    half = side // 2
    zips = [
        [n - n % side + start + n % side // 2 + n % 2 * lanes for n in range(lanes)]
        for start in (0, half)
    ]

    def step(rows: list[Value], _: int) -> list[Value]:
        return [b.shuffle(x, y, order) for x, y in zip(rows, rows[half:]) for order in zips]

    return reduce(step, range(half.bit_length()), list(vectors))


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A lane for each vector, with its lanes combined. They are halved together, in the order in
    which each would be alone."""
    count, width, vectors = len(vectors), vectors[0].lanes, list(vectors)
    while width > 1:
        pairs = zip(vectors[::2], vectors[1::2]) if len(vectors) > 1 else [(*vectors, *vectors)]
        total, width = vectors[0].lanes * min(len(vectors), 2), width // 2
        halves = [[n for n in range(total) if n // width % 2 == half] for half in (0, 1)]
        vectors = [combine(*(b.shuffle(x, y, half) for half in halves)) for x, y in pairs]
    if vectors[0].lanes == 1:
        return b.from_lanes(vectors)
    assert len(vectors) * vectors[0].lanes == count
    return joined(vectors)


#: By the number of int32 lanes.
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def pair_dot(acc: Value, x: Value, y: Value, target: Target) -> Value:
    """`acc + x0*y0 + x1*y1`. With VNNI, LLVM joins the multiply and the add where that pays."""
    if target.architecture != "x86_64" or acc.lanes < 4:
        return _spelt_out(acc, reinterpret(x, INT16), reinterpret(y, INT16))

    def pmaddwd(x: Value, y: Value) -> Value:
        return _x86(_PMADDWD[x.lanes], INT32, reinterpret(x, INT16), reinterpret(y, INT16))

    return acc + _in_registers(pmaddwd, _widest(target, "avx512bw"), x, y)


def quad_dot(acc: Value, unsigned: Value, signed: Value, target: Target) -> Value:
    """`acc` plus four products of bytes. It is fast only if `target.has_quad_dot`."""
    if target.features.isdisjoint(["avxvnni", "avx512vnni"]) or acc.lanes < 4:
        return _spelt_out(acc, reinterpret(unsigned, UINT8), reinterpret(signed, INT8))

    def vpdpbusd(acc: Value, x: Value, y: Value) -> Value:
        name = f"avx512.vpdpbusd.{acc.lanes * 32}"
        return _x86(name, INT32, acc, reinterpret(x, UINT8), reinterpret(y, INT8))

    return _in_registers(vpdpbusd, _widest(target, "avx512vnni"), acc, unsigned, signed)


def small_quad_dot(acc: Value, unsigned: Value, signed: Value, target: Target) -> Value:
    """Likewise, where each sum of two neighbouring products is known to fit an int16.

    It is fast if `target.has_small_quad_dot`.
    """
    if target.has_quad_dot or not target.has_small_quad_dot or acc.lanes < 4:
        return quad_dot(acc, unsigned, signed, target)
    pairs = short_pairs(None, unsigned, signed, target)
    return pair_dot(acc, pairs, b.constant(0x1_0001, INT32, acc.lanes), target)


def short_pairs(acc: Value | None, unsigned: Value, signed: Value, target: Target) -> Value:
    """The first step of `small_quad_dot`: each int16 of `acc`, plus two products of bytes."""

    def pmaddubsw(x: Value, y: Value) -> Value:
        pairs = _x86(_PMADDUBSW[x.lanes], INT16, reinterpret(x, UINT8), reinterpret(y, INT8))
        return reinterpret(pairs, INT32)

    pairs = _in_registers(pmaddubsw, _widest(target, "avx512bw"), unsigned, signed)
    if acc is None:
        return pairs
    return reinterpret(reinterpret(acc, INT16) + reinterpret(pairs, INT16), INT32)


def reinterpret(value: Value, dtype: DType) -> Value:
    """The same bits, as lanes of another size."""
    lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
    cast = b.create("llvm.bitcast", [b.mlir_type(dtype, lanes)], [value.ssa])
    return Value(cast.result, dtype, lanes)


def _spelt_out(acc: Value, x: Value, y: Value) -> Value:
    sums = x.astype(INT32) * y.astype(INT32)
    while sums.lanes > acc.lanes:
        even, odd = (b.shuffle(sums, sums, range(n, sums.lanes, 2)) for n in (0, 1))
        sums = even + odd
    return acc + sums


def _widest(target: Target, feature_for_512_bits: str) -> int:
    return 16 if feature_for_512_bits in target.features else 8 if "avx2" in target.features else 4


def _in_registers(instruction: Callable[..., Value], lanes: int, *operands: Value) -> Value:
    if operands[0].lanes <= lanes:
        return instruction(*operands)
    half = operands[0].lanes // 2
    low, high = (
        _in_registers(instruction, lanes, *(b.shuffle(x, x, part) for x in operands))
        for part in (range(half), range(half, 2 * half))
    )
    return b.shuffle(low, high, range(2 * half))


def _x86(name: str, dtype: DType, *operands: Value) -> Value:
    lanes = operands[0].lanes * operands[0].dtype.itemsize // dtype.itemsize
    types, values = [b.mlir_type(dtype, lanes)], [operand.ssa for operand in operands]
    return Value(b.call_intrinsic(f"llvm.x86.{name}", types, values).result, dtype, lanes)
