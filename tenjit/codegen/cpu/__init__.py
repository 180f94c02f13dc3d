"""The CPU's schedules, by the op that anchors a group.

A kernel is named after the file that builds it: `reduce_5` comes from `reduce.py`. The schedules
share `kernel.py` (tasks and scratch), `simd.py`, and the GEMM's `microkernel.py` and `packing.py`.
"""

from collections.abc import Callable

from tenjit.codegen.cpu import (
    attention,
    attention_gradients,
    concat,
    conv,
    fft,
    loop,
    matmul,
    quantize_rows,
    quantized_matmul,
    reduce,
    scan,
    scatter,
    sort,
    window,
)
from tenjit.dialect import ops
from tenjit.dialect.composites import Attention, AttentionGradients, LimitedAttention
from tenjit.dialect.quantized import IndexedQuantizedMatmul, QuantizedMatmul
from tenjit.dialect.scaled_rows import QuantizeRows
from tenjit.dialect.sorting import Partition, Sort

SCHEDULES: dict[type | None, Callable[..., None]] = {
    None: loop.loop,
    ops.Matmul: matmul.matmul,
    QuantizedMatmul: quantized_matmul.quantized_matmul,
    IndexedQuantizedMatmul: quantized_matmul.quantized_matmul,
    QuantizeRows: quantize_rows.quantize_rows,
    ops.Conv: conv.conv,
    Attention: attention.attention,
    LimitedAttention: attention.attention,
    AttentionGradients: attention_gradients.attention_gradients,
    ops.Pool: window.window,
    ops.Reduce: reduce.reduce,
    ops.Scan: scan.scan,
    ops.Scatter: scatter.scatter,
    ops.Argsort: sort.sort,
    Sort: sort.sort,
    Partition: sort.sort,
    ops.Fft: fft.fft,
    ops.Concat: concat.concat,
}
