"""Moves elements that are not adjacent in memory to and from vectors, by wide accesses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOATS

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
