"""Loads and stores in vectors whose lanes lie apart in memory.

A schedule unrolls the axis along which such a tensor is contiguous. The copies of the body then
cover a tile, which moves through memory by its rows and is turned in registers.
"""

from collections.abc import Iterator

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import borders, shuffles
from tenjit.codegen.span import Span
from tenjit.dialect import dims, indexing, ops
from tenjit.dialect.dims import Dim, Index
from tenjit.dialect.groups import Group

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
            return borders.load(buffer, offset)
        if (run := _spaced(offset)) is None:
            return buffer[offset]
        start, stride, lanes = run
        if isinstance(stride, int) and 1 < stride <= min(shuffles.SHORT, lanes + 1):
            return shuffles.load_spaced(buffer + start, stride, lanes)
        if self._tile is None or indexing.stride(offset, self._tile) != TILE_ROWS:
            return buffer[offset]
        side = shuffles.square_side(buffer, TILE_ROWS, lanes)
        column = self._row % side
        key = buffer, offset - column
        if (columns := b.recall(key)) is None:
            columns = shuffles.load_columns(buffer + (start - column), stride, side, lanes)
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
        shuffles.store_interleaved(buffer + start, columns)
    elif adjacent and count.bit_count() == 1:
        side = shuffles.square_side(buffer, count, lanes)
        for column in range(0, count, side):
            shuffles.store_columns(buffer + (start + column), stride, columns[column:][:side])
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
    return loop.extent in range(2, min(shuffles.SHORT + 1, lanes))


def fitting_lanes(loop: Index, lanes: int) -> int:
    """Fewer lanes for a loop that would not fill even one vector."""
    extent = loop.extent
    return min(lanes, 1 << max(extent.bit_length() - 1, 0)) if isinstance(extent, int) else lanes
