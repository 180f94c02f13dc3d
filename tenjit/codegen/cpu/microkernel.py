"""The MR x NR microkernel, which multiplies MR rows of A by one panel of B in registers.

    acc = zeros(MR, NR)                       # vector registers
    for tap in range(taps):                   # a matmul has one tap
        a = table[tap]                        # MR pointers to rows of A
        for k in range(depth):                # unrolled, with prefetches
            acc += outer(a[:][k], panel[tap, k, :])
    c[:MR, :NR] = acc                         # or +=

A *panel* is NR columns of B, packed row after row. Unlike in BLIS, A is not packed. Its rows are
read in place through a table of pointers, as with XNNPACK's indirection buffer. A convolution has
an entry for each tap of its window, and so needs no im2col copy.

A microkernel is a function of its own, which a model's matmuls, convolutions and attentions share.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu import simd
from tenjit.codegen.cpu.kernel import CpuKernel
from tenjit.codegen.elementwise import converted, from_storage, storage_dtype
from tenjit.codegen.loops import Span
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import DOT_K_UNIT, FMA_CHAINS, MR, k_per_lane
from tenjit.dialect.types import BFLOAT16, INT32, INT64, DType
from tenjit.target import CACHE_LINE


def tiles_of(m: Dim) -> Dim:
    """How many tiles cover `m` rows. Callers share the rows evenly among them, so that no tile is
    so short that it waits on the FMAs' latency."""
    return dims.ceildiv(m, MR)


def new_table(taps: int = 1) -> Pointer:
    """An uninitialised table of pointers for the rows of A in `TileOperands`."""
    return b.stack_array(INT64, taps * MR)


@dataclass(frozen=True)
class ColumnMajorB:
    """`count` columns of a B that is not packed. Each is contiguous, and they lie `ldb` apart."""

    first: Pointer
    ldb: Dim
    count: Dim


@dataclass(frozen=True)
class TileOperands:
    """The operands of `c = a @ panel`, which is `c += a @ panel` unless `accumulate` is 0."""

    #: `table[tap * MR + row]` points at a row of A: `depth` elements that lie `a_stride` apart.
    table: Pointer
    depth: Dim
    panel: Pointer
    c: Pointer
    ldc: Dim
    accumulate: Dim
    taps: Dim = 1
    a_stride: Dim = 1


@dataclass(frozen=True)
class Prefetch:
    """What a microkernel prefetches as it runs: from `start` on, `1 / parts` of a panel's size."""

    start: Pointer
    parts: Dim

    def stride(self, read: int) -> Value:
        """The bytes between prefetches, if one is issued for each `read` elements of the panel."""
        stride = dims.ceildiv(read * self.start.dtype.itemsize, self.parts)
        return b.number(dims.minimum(stride, CACHE_LINE))


@dataclass(frozen=True)
class BlockPrefetch:
    """The next block of B, whose panels have `size` elements and lie `stride` apart.

    Each panel is cut into `shares`, one for each call that reads the current block's panel.
    """

    first: Pointer
    size: Dim
    stride: Dim
    shares: Dim

    def share(self, panel: Dim, number: Dim) -> Prefetch:
        start = panel * self.stride + number * (self.size // self.shares)
        return Prefetch(self.first + start, self.shares)


class Microkernel:
    """The microkernels of one NR and one set of types: a function for each height up to MR.

    They accumulate in `dtype`. Narrow floats are widened, unless both operands are bfloat16. Those
    share a lane, as narrow integers do. With `scaled`, each tap has sums of its own in int32, which
    start at the panel's offsets, and are added to C times the scales of A's rows.
    """

    def __init__(
        self,
        kernel: CpuKernel,
        dtype: DType,
        nr: int,
        stored: tuple[DType, DType] | None = None,
        interleaved: int = 1,
        scaled: bool = False,
    ) -> None:
        self.program, self.target, self.nr, self.scaled = kernel.program, kernel.target, nr, scaled
        self.dtype = INT32 if scaled else dtype
        self.lanes = self.target.lanes(dtype)
        #: The types in which A and B are stored.
        self.a_dtype, self.b_dtype = stored or (dtype, dtype)
        #: How many taps are interleaved in the panel, whose rows are then `[k, tap]`.
        self.interleaved = interleaved
        #: How many consecutive k share a lane: 1, 2 or 4.
        self.kr = k_per_lane(self.a_dtype, self.b_dtype)
        #: Whether B is bfloat16 that is widened two vectors at a time, with one instruction for
        #: each. They hold the even and the odd columns, and so do the accumulators.
        self.widens_pairs = self.b_dtype == BFLOAT16 and self.kr == 1 and nr % (2 * self.lanes) == 0
        #: The unroll factor of the k loop: enough that the loop's own instructions do not show.
        self.unroll = 2 if nr > 2 * self.lanes else 4
        #: How many elements of the panel one iteration of the unrolled loop reads.
        self.read = self.unroll * nr * self.kr
        #: The prefetches in one such iteration: enough to fetch a panel during two tiles.
        self.prefetches = max(self.read * self.b_dtype.itemsize // CACHE_LINE // 2, 1)

    def call(self, height: Dim, m: Dim, tile: TileOperands, ahead: Prefetch | None = None) -> None:
        """Compute a tile of `height` rows, which is one of those that share `m` rows evenly."""
        prefetch = tile.panel.to(b.BYTE), b.number(0)
        if ahead:
            prefetch = ahead.start.to(b.BYTE), ahead.stride(self.read // self.prefetches)
        stride = tile.a_stride if isinstance(tile.a_stride, int) else None
        same = self.a_dtype == self.b_dtype
        types = self.a_dtype if same else f"{self.a_dtype}_by_{self.b_dtype}"
        name = f"microkernel_{self.nr}_{types}_stride_{stride}_{self.interleaved}"
        name += "_scaled" * self.scaled
        inputs = tile.table, tile.a_stride, tile.taps, tile.depth, tile.panel
        arguments = *inputs, tile.c, tile.ldc, tile.accumulate, *prefetch
        _call_for_height(self.program, name, partial(self._body, stride), height, m, arguments)

    def _body(
        self,
        constant_stride: int | None,
        mr: int,
        table: Pointer,
        a_stride: Value,
        taps: Value,
        depth: Value,
        panel: Pointer,
        c: Pointer,
        ldc: Value,
        accumulate: Value,
        ahead: Pointer,
        ahead_stride: Value,
    ) -> None:
        nr, kr, lanes, unroll = self.nr, self.kr, self.lanes, self.unroll
        ldb = nr * self.interleaved
        registers = [(i, j) for i in range(mr) for j in range(0, nr, lanes)]
        # A tile of one or two rows has too few accumulators to hide the FMAs' latency, so
        # successive k alternate among several banks of them.
        bank_count = 1 if mr > 2 else min(-(-FMA_CHAINS // len(registers)), unroll)
        zero = b.constant(0, self.dtype, lanes)
        banks = [{ij: b.Alloca(zero) for ij in registers} for _ in range(bank_count)]
        words = b.variable(depth) // kr
        length = words - self.scaled
        stride = b.variable(a_stride) if constant_stride is None else constant_stride
        # Unrolled over a stride that is not a constant, the addresses outnumber the registers.
        iterations = 0 if constant_stride is None else length // unroll

        def outer_product(a: list[Pointer], b_rows: Pointer, k: Dim, bank: int = 0) -> None:
            acc = banks[bank]
            b_row = dict(zip(range(0, nr, lanes), self._load_b(b_rows + k * ldb * kr)))
            for i, a_row in enumerate(a):
                a_element = (a_row + k * stride * kr).to(self.dtype).load().splat(lanes)
                for j, b_vector in b_row.items():
                    acc[i, j].value = self._multiply_add(acc[i, j].value, a_element, b_vector)

        def store(accumulates: Value, scales: Sequence[Value] = ()) -> None:
            sums = {ij: reduce(Value.__add__, (x[ij].value for x in banks)) for ij in registers}
            for i, j in registers[::2] if self.widens_pairs else ():
                even, odd = sums[i, j], sums[i, j + lanes]
                order = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]
                sums[i, j] = b.shuffle(even, odd, order[:lanes])
                sums[i, j + lanes] = b.shuffle(even, odd, order[lanes:])
            for adds in b.specialize(b.variable(accumulates.ne(0).astype(INT64), 2)):
                for (i, j), total in sums.items():
                    address = c + ldc * i + j
                    if scales:
                        earlier = address.load(lanes) if adds else -0.0
                        address.store(b.fma(total.astype(c.dtype), scales[i], earlier))
                    else:
                        address.store(total + address.load(lanes) if adds else total)

        with b.loop(0, b.variable(taps), carry=[ahead]) as tap:
            a_dtype = storage_dtype(self.a_dtype)
            a = [Pointer.at(table[tap.index * MR + i], a_dtype) for i in range(mr)]
            b_rows = panel + tap.index * (words if ldb == nr else 1) * nr * kr
            if self.scaled:
                offsets = b_rows.to(INT32) + length * nr
                for (i, j), total in (item for bank in banks for item in bank.items()):
                    total.value = (offsets + j).load(lanes) if total is banks[0][i, j] else zero
            with b.loop(0, iterations, carry=tap.carry) as unrolled:
                for k in range(unroll):
                    outer_product(a, b_rows, unrolled.index * unroll + k, k % bank_count)
                for _ in range(self.prefetches):
                    unrolled.carry[0].prefetch(2)
                    unrolled.carry = [unrolled.carry[0] + ahead_stride]
            with b.loop(iterations * unroll, length) as remainder:
                outer_product(a, b_rows, remainder.index)
            tap.carry = unrolled.carry
            if self.scaled:
                store(accumulate | tap.index, [row.to(c.dtype)[length] for row in a])
        if not self.scaled:
            store(accumulate)

    def _load_b(self, row: Pointer) -> list[Value]:
        """The vectors of a panel's row, with `kr` elements of one column in each lane."""
        lanes, kr = self.lanes, self.kr
        if self.widens_pairs:
            words = ((row + j).to(INT32).load(lanes) for j in range(0, self.nr, 2 * lanes))
            return [
                x.bitcast(self.dtype) for pair in words for x in (pair << 16, pair & -(1 << 16))
            ]
        raw = [(row + j * kr).load(lanes * kr) for j in range(0, self.nr, lanes)]
        if kr == 1:
            return [from_storage(x, self.b_dtype, self.target) for x in raw]
        is_full = kr * self.b_dtype.itemsize == self.dtype.itemsize
        return [simd.reinterpret(x if is_full else x.astype(self.a_dtype), self.dtype) for x in raw]

    def _multiply_add(self, acc: Value, of_a: Value, of_b: Value) -> Value:
        if self.kr == 1:
            return b.fma(of_a, of_b, acc)
        if self.a_dtype == BFLOAT16:
            return simd.bfloat16_dot(acc, of_a, of_b)
        # `narrow-integers` chooses quads only for weights with which they are exact.
        dot = simd.pair_dot if self.kr == 2 else simd.small_quad_dot
        return dot(acc, of_a, of_b, self.target)


@dataclass(frozen=True)
class DotMicrokernel:
    """A microkernel of dot products, for a small M and a column-major B.

    Its vectors run along K, so B needs no packing. That saves transposing each element of B, and
    costs a horizontal sum for each element of C.
    """

    kernel: CpuKernel
    #: The type in which B is stored, and the one that it is rounded to.
    types: tuple[DType, DType]

    def call(
        self, height: Dim, m: Dim, tile: TileOperands, columns: ColumnMajorB, ahead: Prefetch
    ) -> None:
        """As `Microkernel.call`, with `columns` in place of the panel."""
        stored, rounded = self.types
        name = f"microkernel_dot_{stored}_as_{rounded}"
        prefetch = ahead.start.to(b.BYTE), ahead.stride(CACHE_LINE // stored.itemsize)
        inputs = tile.table, tile.depth, columns.first, columns.ldb, columns.count
        arguments = *inputs, tile.c, tile.ldc, tile.accumulate, *prefetch
        _call_for_height(self.kernel.program, name, self._body, height, m, arguments)

    def _body(
        self,
        mr: int,
        table: Pointer,
        depth: Value,
        matrix: Pointer,
        ldb: Value,
        columns: Value,
        c: Pointer,
        ldc: Value,
        accumulate: Value,
        ahead: Pointer,
        ahead_stride: Value,
    ) -> None:
        target, dtype, lanes = self.kernel.target, c.dtype, self.kernel.target.lanes(c.dtype)
        # The accumulators, one operand's vectors and one of the other's have to fit the registers.
        nr = min(next(n for n in (4, 2) if mr * n + min(mr, n) < target.registers), lanes)
        count, pitch, fetched = b.variable(columns), b.variable(ldb), b.Alloca(ahead.address)
        a_rows = [Pointer.at(table[i], dtype) for i in range(mr)]
        for jr in Span.whole(dims.ceildiv(count, nr)).each():
            b_columns = [matrix + dims.minimum(jr * nr + j, count - 1) * pitch for j in range(nr)]
            acc = [[b.Alloca(b.constant(0, dtype, lanes)) for _ in b_columns] for _ in a_rows]
            for chunk in Span.whole(b.variable(depth) // DOT_K_UNIT).each():
                for k in (chunk * DOT_K_UNIT + n for n in range(0, DOT_K_UNIT, lanes)):
                    raw = ((column + k).load(lanes) for column in b_columns)
                    b_vectors = [converted(vector, *self.types, target) for vector in raw]
                    for a_row, sums in zip(a_rows, acc):
                        a_vector = (a_row + k).load(lanes)
                        for total, b_vector in zip(sums, b_vectors):
                            total.value = b.fma(a_vector, b_vector, total.value)
                for _ in range(max(nr * DOT_K_UNIT * matrix.dtype.itemsize // CACHE_LINE, 1)):
                    Pointer.at(fetched.value, b.BYTE).prefetch(2)
                    fetched.value += ahead_stride
            for i, sums in enumerate(acc):
                address = c + ldc * i + jr * nr
                dots = simd.reduce_each([total.value for total in sums], Value.__add__)
                address.store(b.select(accumulate.ne(0), dots + address.load(nr), dots))


def _call_for_height(
    program: b.Program, name: str, body: Callable, height: Dim, m: Dim, arguments: Sequence[Any]
) -> None:
    """Call the function `body(mr, *arguments)` whose `mr` equals `height` at run time.

    Functions are built only for the heights that tiles of `m` rows can have.
    """
    heights: Sequence[int] = range(1, MR + 1)
    if isinstance(m, int):
        tiles = max(-(-m // MR), 1)
        heights = sorted({m // tiles, -(-m // tiles)} - {0})

    def dispatch(*arguments: Any) -> None:
        for mr in heights:
            with b.when(arguments[-1].eq(mr)):
                program.call(f"{name}_rows_{mr}", partial(body, mr), *arguments[:-1])

    if len(heights) > 2:  # Inlined in each kernel, the dispatch would be a fifth of its code.
        program.call(name, dispatch, *arguments, height)
    else:
        dispatch(*arguments, b.number(height))
