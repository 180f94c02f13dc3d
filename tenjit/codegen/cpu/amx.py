"""The microkernel for Intel's matrix unit, AMX, which multiplies bfloat16 or bytes.

    c[2, 2] = zeros                           # four tiles of 16 x 16 sums
    for k in steps of 64 bytes:
        a[2], b[2] = load tiles               # 32 rows of A, and 32 columns of a panel
        c[i, j] += a[i] @ b[j]

The unit has eight *tile* registers, each 16 rows of 64 bytes. It reads A at any stride, and B from
a panel of 32 columns, in which the values of k that share a lane lie side by side.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import CpuKernel
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import TILE_BYTES, TILE_PANEL
from tenjit.dialect.types import BFLOAT16, INT8, DType
from tenjit.target import AMX, CACHE_LINE

TILE_ROWS = 16
#: The rows of A that one call multiplies.
MR = 2 * TILE_ROWS
#: The bytes in a row of a panel or of C, and in the rows of a panel that one step reads.
ROW_BYTES = TILE_PANEL * 4
STEP_BYTES = TILE_ROWS * ROW_BYTES
_A, _B = 4, 6  # The first of each operand's registers. C has those before.
#: Palette 1, then the bytes in a row of each of the eight registers, then their rows.
_CONFIGURATION = b"".join(
    part.ljust(size, b"\0")
    for part, size in [(b"\1", 16), (bytes([TILE_BYTES, 0] * 8), 32), (bytes([TILE_ROWS] * 8), 16)]
)


@contextmanager
def configured(kernel: CpuKernel) -> Iterator[None]:
    """Set up the thread's tiles, and free them afterward, so that Linux need not save them."""
    kernel.extensions |= AMX
    _instruction("ldtilecfg", kernel.program.data(_CONFIGURATION))
    yield
    _instruction("tilerelease")


@dataclass(frozen=True)
class TileMicrokernel:
    kernel: CpuKernel
    #: The type of A. It is bfloat16 for sums of float32, or uint8 for sums of int32.
    dtype: DType

    def call(
        self,
        rows: Dim,
        a: Pointer,
        lda: Dim | Value,
        panel: Pointer,
        steps: Dim,
        c: Pointer,
        accumulate: Dim = 0,
        ahead: tuple[Pointer, Dim] | None = None,
    ) -> None:
        """`c = a @ panel`, or `+=`, for up to `MR` rows, which are rounded up to whole tiles.

        `lda` is in bytes. `ahead` says from where on to prefetch, and how many lines at each step.
        """
        start, lines = ahead or (panel, 0)
        a, panel, c, start = (pointer.to(b.BYTE) for pointer in (a, panel, c, start))
        arguments = a, lda, panel, steps, c, accumulate, start, lines
        is_tall = b.number(rows) > TILE_ROWS
        for height, suits in (2, is_tall), (1, ~is_tall):
            with b.when(suits):
                name = f"microkernel_amx_{self.dtype}_rows_{height * TILE_ROWS}"
                self.kernel.program.call(name, partial(self._body, height), *arguments)

    def _body(
        self,
        height: int,
        a: Pointer,
        lda: Value,
        panel: Pointer,
        steps: Value,
        c: Pointer,
        accumulate: Value,
        ahead: Pointer,
        lines: Value,
    ) -> None:
        multiply = "tdpbf16ps" if self.dtype == BFLOAT16 else "tdpbusd"
        grid, stride = [(i, j) for i in range(height) for j in range(2)], b.number(ROW_BYTES)
        sums = {2 * i + j: c + (i * STEP_BYTES + j * TILE_BYTES) for i, j in grid}
        with b.when(accumulate.eq(0)):
            for tile in sums:
                _instruction("tilezero", tile)
        with b.when(accumulate.ne(0)):
            for tile, address in sums.items():
                _instruction("tileloadd64", tile, address, stride)
        with b.loop(0, b.variable(steps), carry=[ahead]) as step:
            for i, j in grid:
                if j == 0:  # A passes through L1 without displacing the panel.
                    rows = a + step.index * TILE_BYTES + lda * (i * TILE_ROWS)
                    _instruction("tileloaddt164", _A + i, rows, lda)
                if i == 0:
                    columns = panel + (step.index * STEP_BYTES + j * TILE_BYTES)
                    _instruction("tileloadd64", _B + j, columns, stride)
                _instruction(multiply, 2 * i + j, _A + i, _B + j)
            with b.loop(0, b.variable(lines), carry=step.carry) as line:
                line.carry[0].prefetch(2)
                line.carry = [line.carry[0] + CACHE_LINE]
            step.carry = line.carry
        for tile, address in sums.items():
            _instruction("tilestored64", tile, address, stride)


def _instruction(name: str, *operands: int | Value | Pointer) -> None:
    """An int among the operands names a tile register."""
    values = (b.constant(x, INT8) if isinstance(x, int) else x for x in operands)
    b.call_intrinsic(f"llvm.x86.{name}", [], [value.ssa for value in values])
