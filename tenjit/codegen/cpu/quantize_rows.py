"""`quantize_rows` kernels: rounds rows of float32 to bytes, with a scale for each row.

    parallel for row in rows:
        for run in row:
            rotated[run] = hadamard(x[row, run] * factors[run])      # in registers, then L1
        peak = max(abs(rotated))
        result[row] = round(rotated * 127 / peak) + 128, peak / 127

A task takes several rows through each step, which hides the latency of finding a row's scale.
"""

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import GRAIN, CpuKernel, Task
from tenjit.codegen.loops import Span
from tenjit.dialect import Tensor, dims, indexing
from tenjit.dialect.dims import Dim
from tenjit.dialect.scaled_rows import LEAST_PEAK, LEVELS, ZERO_POINT, QuantizeRows
from tenjit.dialect.types import FLOAT32, INT32, UINT8

#: The rotated elements of the rows that go through a step together stay in L1.
BATCH_BYTES = 8 << 10
#: Adding this to a float leaves the nearest whole number in its low bits.
_ROUNDER = 1.5 * 2**23


def quantize_rows(kernel: CpuKernel, anchor: Tensor) -> None:
    assert isinstance(anchor.op, QuantizeRows)
    (x, factors), run, width = anchor.operands, anchor.op.rotation, anchor.op.width
    count, depth = dims.product(x.shape[:-1]), dims.estimate(x.shape[-1])
    lanes, runs = kernel.target.lanes(FLOAT32), Span.whole(depth // run)
    batch = max(BATCH_BYTES // FLOAT32.itemsize // depth, 1)
    batches = -(-GRAIN // (batch * depth))

    def rotate(task: Task, row: Dim, out: Pointer) -> Value:
        """Write a rotated row to `out`, and return the bits of its largest magnitude."""
        at, peak = indexing.unravel(row, x.shape[:-1]), b.Alloca(b.constant(0, INT32, lanes))
        for number in runs.each():
            k = number * run + b.lanes(run)
            task.prefetch_at(x.base, x.locate((*at, number * run))[1] + batch * depth, run)
            out[k] = rotated = _hadamard(task.value(x, (*at, k)) * task.value(factors, (k,)))
            # As integers, magnitudes keep their order, and NaN is the largest.
            peak.value = b.larger(_largest(abs(rotated).bitcast(INT32), lanes), peak.value)
        return _largest(peak.value, 1)

    def body(task: Task, block: Dim) -> None:
        rotated, peaks = task.scratch(FLOAT32, batch * depth), task.scratch(INT32, batch)
        for number in Span.block(block, batches, dims.ceildiv(count, batch)).each():
            rows = Span.block(number, batch, count).named()
            for row in rows.each():
                peaks[row - rows.start] = rotate(task, row, rotated + (row - rows.start) * depth)
            for row in rows.each():
                peak = b.larger(LEAST_PEAK, peaks[row - rows.start].bitcast(FLOAT32))
                finite, multiplier = peak < np.inf, LEVELS / peak
                out = task.buffers[kernel.group.results[0]] + row * width
                for k in (number * run + b.lanes(run) for number in runs.each()):
                    levels = rotated[(row - rows.start) * depth + k] * multiplier
                    codes = (levels + (_ROUNDER + ZERO_POINT)).bitcast(INT32).astype(UINT8)
                    out[k] = b.select(finite, codes, 0)
                (out + depth).store(b.constant(0, UINT8, width - depth))
                (out + depth).to(FLOAT32).store(b.select(finite, peak * (1 / LEVELS), np.nan))

    kernel.phase((dims.ceildiv(count, batch * batches),), body)


def _hadamard(x: Value) -> Value:
    """The Walsh-Hadamard transform across the lanes. Where a lane's partner is in another
    register, its shuffle costs nothing."""
    lanes = range(x.lanes)
    for bit in (1 << stage for stage in range(x.lanes.bit_length() - 1)):
        signs = b.constant([-1.0 if lane & bit else 1.0 for lane in lanes], FLOAT32, x.lanes)
        x = b.fma(x, signs, b.shuffle(x, x, [lane ^ bit for lane in lanes]))
    return x


def _largest(x: Value, lanes: int) -> Value:
    """Fold a vector in halves by its maximum, until it has so many `lanes`."""
    while (half := x.lanes // 2) >= lanes:
        x = b.larger(b.shuffle(x, x, range(half)), b.shuffle(x, x, range(half, 2 * half)))
    return x
