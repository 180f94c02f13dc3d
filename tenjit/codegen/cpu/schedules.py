"""The schedule for each kind of anchor. A kernel is named after the file that builds it."""

from collections.abc import Callable

from tenjit.codegen.cpu.attention import attention
from tenjit.codegen.cpu.concat import concat
from tenjit.codegen.cpu.conv import conv
from tenjit.codegen.cpu.loop import loop
from tenjit.codegen.cpu.matmul import matmul
from tenjit.codegen.cpu.quantized_matmul import quantized_matmul
from tenjit.codegen.cpu.reduce import reduce
from tenjit.codegen.cpu.scan import scan
from tenjit.codegen.cpu.scatter import scatter
from tenjit.codegen.cpu.sort import sort
from tenjit.codegen.cpu.window import window
from tenjit.dialect import ops
from tenjit.dialect.composites import Attention, LimitedAttention
from tenjit.dialect.quantized import QuantizedMatmul

SCHEDULES: dict[type | None, Callable[..., None]] = {
    None: loop,
    ops.Matmul: matmul,
    QuantizedMatmul: quantized_matmul,
    ops.Conv: conv,
    Attention: attention,
    LimitedAttention: attention,
    ops.Pool: window,
    ops.Reduce: reduce,
    ops.Scan: scan,
    ops.Scatter: scatter,
    ops.Argsort: sort,
    ops.Concat: concat,
}
