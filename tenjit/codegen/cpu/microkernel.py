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
from tenjit.codegen.elementwise import converted, from_storage, storage_dtype
from tenjit.codegen.loops import Span
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import DOT_K_UNIT, FMA_CHAINS, MR, k_per_lane
from tenjit.dialect.types import INT64, DType, widened
from tenjit.target import CACHE_LINE, Target


def tile_count(m: Dim) -> Dim:
    """How many tiles cover `m` rows. Callers share the rows evenly among them, so that no tile is
    so short that it waits on the FMAs' latency."""
    return dims.ceildiv(m, MR)


def new_table(taps: int = 1) -> Pointer:
    """An uninitialised table of pointers for an `IndirectA`."""
    return b.stack_array(INT64, taps * MR)


@dataclass(frozen=True)
class IndirectA:
    """A tile's rows of A. `table[tap * MR + row]` points at `depth` elements, `stride` apart."""

    table: Pointer
    taps: Dim
    depth: Dim
    stride: Dim = 1


@dataclass(frozen=True)
class ColumnMajorB:
    """`count` columns of a B that is not packed. Each is contiguous, and they lie `ldb` apart."""

    first: Pointer
    ldb: Dim
    count: Dim


@dataclass(frozen=True)
class TileOperands:
    """The operands of `c = a @ panel`, which is `c += a @ panel` unless `accumulate` is 0."""

    a: IndirectA
    panel: Pointer
    c: Pointer
    ldc: Dim
    accumulate: Dim


@dataclass(frozen=True)
class Prefetch:
    """What a microkernel prefetches as it runs: from `start` on, `1 / parts` of a panel's size."""

    start: Pointer
    parts: Dim

    def stride(self, read: int) -> Value:
        """The bytes between prefetches, if one is issued for each `read` elements of the panel."""
        step = dims.ceildiv(read * self.start.dtype.itemsize, self.parts)
        return b.number(dims.minimum(step, CACHE_LINE))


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


@dataclass(frozen=True)
class MultiplyAdd:
    """The microkernel's loads and its multiply-add, for the types in which A and B are stored.

    It accumulates in `dtype`. Narrow floats are widened, and narrow integers share a lane.
    """

    target: Target
    dtype: DType
    a_dtype: DType
    b_dtype: DType

    def __str__(self) -> str:
        same = self.a_dtype == self.b_dtype
        return str(self.a_dtype) if same else f"{self.a_dtype}_by_{self.b_dtype}"

    @property
    def kr(self) -> int:
        """How many consecutive k share a lane: 1 for floats, and 2 or 4 for narrow integers."""
        return k_per_lane(self.a_dtype, self.b_dtype)

    def load_a(self, first: Pointer) -> Value:
        """`kr` elements of a row of A, splatted."""
        return first.to(self.dtype).load().splat(self.target.lanes(self.dtype))

    def load_b(self, first: Pointer) -> Value:
        """A vector of a panel, with `kr` elements of one column in each lane."""
        raw = first.load(self.target.lanes(self.dtype) * self.kr)
        if self.kr == 1:
            return from_storage(raw, self.b_dtype, self.target)
        return simd.reinterpret(raw if self.kr == 4 else raw.astype(self.a_dtype), self.dtype)

    def __call__(self, acc: Value, of_a: Value, of_b: Value) -> Value:
        if self.kr == 1:
            return b.fma(of_a, of_b, acc)
        # `narrow-integers` chooses quads only for weights with which they are exact.
        dot = simd.pair_dot if self.kr == 2 else simd.small_quad_dot
        return dot(acc, of_a, of_b, self.target)


@dataclass(frozen=True)
class Microkernel:
    """The microkernels of one NR and one set of types: a function for each height up to MR."""

    program: b.Program
    target: Target
    dtype: DType
    nr: int
    #: The types in which A and B are stored, where they are not `dtype`.
    stored: tuple[DType, DType] | None = None
    #: How many taps are interleaved in the panel, which then has rows `[k, tap]`, not `[tap, k]`.
    interleaved: int = 1

    def call(
        self, height: Dim, m: Dim, operands: TileOperands, ahead: Prefetch | None = None
    ) -> None:
        """Compute a tile of `height` rows, which is one of those that share `m` rows evenly."""
        a, b_dtype = operands.a, self._multiply_add.b_dtype
        prefetch = operands.panel, b.number(0)
        if ahead:
            read = self._iteration_bytes // b_dtype.itemsize // self._prefetches
            prefetch = ahead.start, ahead.stride(read)
        stride = a.stride if isinstance(a.stride, int) else None
        name = f"microkernel_{self.nr}_{self._multiply_add}_stride_{stride}_{self.interleaved}"
        parameters = [INT64, None, None, None, storage_dtype(b_dtype)]
        parameters += self.dtype, None, None, b.BYTE, None
        inputs = a.table, a.stride, a.taps, a.depth, operands.panel
        arguments = *inputs, operands.c, operands.ldc, operands.accumulate, *prefetch
        body = partial(self._body, stride)
        _call_for_height(self.program, name, parameters, body, height, m, arguments)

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
        nr, lanes, unroll = self.nr, self.target.lanes(self.dtype), self._unroll
        multiply_add, kr, ldb = self._multiply_add, self._multiply_add.kr, nr * self.interleaved
        registers = [(i, j) for i in range(mr) for j in range(0, nr, lanes)]
        # A tile of one or two rows has too few accumulators to hide the FMAs' latency, so
        # successive k alternate among several banks of them.
        bank_count = 1 if mr > 2 else min(-(-FMA_CHAINS // len(registers)), unroll)
        zero = b.constant(0, self.dtype, lanes)
        banks = [{ij: b.Alloca(zero) for ij in registers} for _ in range(bank_count)]
        length = b.variable(depth) // kr
        stride = b.variable(a_stride) if constant_stride is None else constant_stride
        # Unrolled over a stride that is not a constant, the addresses outnumber the registers.
        iterations = 0 if constant_stride is None else length // unroll

        def outer_product(a: list[Pointer], b_rows: Pointer, k: Dim, bank: int = 0) -> None:
            acc = banks[bank]
            starts = {j: b_rows + (k * ldb + j) * kr for j in range(0, nr, lanes)}
            b_row = {j: multiply_add.load_b(start) for j, start in starts.items()}
            for i, a_row in enumerate(a):
                a_element = multiply_add.load_a(a_row + k * stride * kr)
                for j, b_vector in b_row.items():
                    acc[i, j].value = multiply_add(acc[i, j].value, a_element, b_vector)

        with b.loop(0, b.variable(taps), carry=[ahead]) as tap:
            a = [Pointer.at(table[tap.index * MR + i], multiply_add.a_dtype) for i in range(mr)]
            b_rows = panel + tap.index * (length if ldb == nr else 1) * nr * kr
            with b.loop(0, iterations, carry=tap.carry) as unrolled:
                for k in range(unroll):
                    outer_product(a, b_rows, unrolled.index * unroll + k, k % bank_count)
                for _ in range(self._prefetches):
                    unrolled.carry[0].prefetch(2)
                    unrolled.carry = [unrolled.carry[0] + ahead_stride]
            with b.loop(iterations * unroll, length) as remainder:
                outer_product(a, b_rows, remainder.index)
            tap.carry = unrolled.carry

        acc = banks[0]
        for ij in registers:
            acc[ij].value = reduce(Value.__add__, (bank[ij].value for bank in banks))
        addresses = {(i, j): c + ldc * i + j for i, j in registers}
        with b.when(accumulate.ne(0)):
            for ij, address in addresses.items():
                acc[ij].value += address.load(lanes)
        for ij, address in addresses.items():
            address.store(acc[ij].value)

    @property
    def _multiply_add(self) -> MultiplyAdd:
        return MultiplyAdd(self.target, self.dtype, *self.stored or (self.dtype, self.dtype))

    @property
    def _unroll(self) -> int:
        """The unroll factor of the k loop: enough that the loop's own instructions do not show."""
        return 2 if self.nr > 2 * self.target.lanes(self.dtype) else 4

    @property
    def _iteration_bytes(self) -> int:
        """How much of the panel one iteration of the unrolled loop reads."""
        return self._unroll * self.nr * self._multiply_add.kr * self._multiply_add.b_dtype.itemsize

    @property
    def _prefetches(self) -> int:
        """The prefetches in one such iteration: enough to fetch a panel during two tiles."""
        return max(self._iteration_bytes // CACHE_LINE // 2, 1)


@dataclass(frozen=True)
class DotMicrokernel:
    """A microkernel of dot products, for a small M and a column-major B.

    Its vectors run along K, so B needs no packing. That saves transposing each element of B, and
    costs a horizontal sum for each element of C.
    """

    program: b.Program
    target: Target
    #: The type in which B is stored, and the one that it is rounded to.
    types: tuple[DType, DType]

    def call(
        self, height: Dim, m: Dim, operands: TileOperands, columns: ColumnMajorB, ahead: Prefetch
    ) -> None:
        """As `Microkernel.call`, with `columns` in place of the panel."""
        stored, rounded = self.types
        name = f"microkernel_dot_{stored}_as_{rounded}"
        parameters = [INT64, None, storage_dtype(stored), None, None]
        parameters += widened(rounded), None, None, b.BYTE, None
        prefetch = ahead.start, ahead.stride(CACHE_LINE // stored.itemsize)
        inputs = operands.a.table, operands.a.depth, columns.first, columns.ldb, columns.count
        arguments = *inputs, operands.c, operands.ldc, operands.accumulate, *prefetch
        _call_for_height(self.program, name, parameters, self._body, height, m, arguments)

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
        target, dtype, lanes = self.target, c.dtype, self.target.lanes(c.dtype)
        # The accumulators, one operand's vectors and one of the other's have to fit the registers.
        nr = min(next(n for n in (4, 2) if mr * n + min(mr, n) < target.registers), lanes)
        count, pitch, fetched = b.variable(columns), b.variable(ldb), b.Alloca(ahead.address)
        a_rows = [Pointer.at(table[i], dtype) for i in range(mr)]
        for jr in Span.whole(dims.ceildiv(count, nr)).each():
            b_columns = [matrix + dims.minimum(jr * nr + j, count - 1) * pitch for j in range(nr)]
            acc = [[b.Alloca(b.constant(0, dtype, lanes)) for _ in b_columns] for _ in a_rows]
            for step in Span.whole(b.variable(depth) // DOT_K_UNIT).each():
                for k in (step * DOT_K_UNIT + n for n in range(0, DOT_K_UNIT, lanes)):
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
    program: b.Program,
    name: str,
    parameters: Sequence[DType | None],
    body: Callable[..., None],
    height: Dim,
    m: Dim,
    arguments: Sequence[b.Argument],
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
                program.shared(f"{name}_rows_{mr}", parameters, partial(body, mr))(*arguments[:-1])

    if len(heights) > 2:  # Inlined in each kernel, the dispatch would be a fifth of its code.
        program.shared(name, [*parameters, None], dispatch)(*arguments, height)
    else:
        dispatch(*arguments, b.number(height))
