"""Pooling and depthwise convolution: each channel on its own, with vectors across channels."""

from collections.abc import Iterator

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.cpu.accumulator import Accumulator
from tenjit.compiler.codegen.cpu.kernel import Kernel, Span, Task
from tenjit.compiler.codegen.cpu.nest import Blocks, sweep, vector_lanes
from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.indexing import Position

#: Independent accumulators hide the latency of an FMA, and share the work of finding a tap.
UNROLL = 4


def window(kernel: Kernel, anchor: Tensor) -> None:
    op = anchor.op
    assert isinstance(op, ops.Sliding)
    x, *weights = anchor.operands
    extents = op.window if isinstance(op, ops.Pool) else weights[0].shape[:-2]
    everywhere = indexing.identity(anchor.shape)
    lanes = vector_lanes(kernel.group, kernel.target) if anchor.shape[-1] != 1 else 1
    widths = lanes * UNROLL, lanes
    blocks = Blocks.of(indexing.axes_of(everywhere), dims.product(extents) // 4, unit=widths[0])

    def body(task: Task, *cell: Dim) -> None:
        for point in sweep(blocks.spans(cell), *widths if lanes > 1 else ()):
            image, *pixel, channel = (dims.substitute(axis, point) for axis in everywhere)
            count = b.lane_count(channel)
            taps = _taps(op, x.shape[1:-1], extents, tuple(pixel))
            if isinstance(op, ops.Pool):
                total = Accumulator(op, x.dtype, task.target, count)
                for _, under in taps:
                    total.add(task.value(x, (image, *under, channel)).spread(count))
                task.give(anchor, total.result(count))
            else:
                source = channel // (anchor.shape[-1] // x.shape[-1])
                cell_sum = b.Cell(b.constant(0, x.dtype, count))
                for tap, under in taps:
                    weight = task.value(weights[0], (*tap, 0, channel))
                    cell_sum.value = b.fma(
                        task.value(x, (image, *under, source)), weight, cell_sum.value
                    )
                task.give(anchor, cell_sum.value)
            task.store_all(point)

    kernel.phase(blocks.grid, body)


def _taps(
    op: ops.Sliding, space: Shape, extents: Shape, pixel: Position
) -> Iterator[tuple[Position, Position]]:
    """Loops over the part of the window that is not padding: each tap, and the pixel under it."""
    corner = [at * stride - pad for at, stride, pad in zip(pixel, op.strides, op.pad_before)]
    spans = {}
    for axis, (start, size, extent, step) in enumerate(zip(corner, space, extents, op.dilations)):
        first = dims.maximum(dims.ceildiv(-start, step), 0)
        last = dims.minimum(dims.ceildiv(size - start, step), extent)
        spans[dims.Index(f"tap{axis}", extent)] = Span(first, last, extent)
    for turns in sweep(spans):
        tap = tuple(turns.values())
        yield tap, tuple(start + t * step for start, t, step in zip(corner, tap, op.dilations))
