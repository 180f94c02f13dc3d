"""The schedule for each kind of anchor. A kernel is named after the file that builds it."""

from collections.abc import Callable

from tenjit.codegen.cuda.attention import attention
from tenjit.codegen.cuda.concat import concat
from tenjit.codegen.cuda.conv import conv
from tenjit.codegen.cuda.loop import loop
from tenjit.codegen.cuda.matmul import matmul
from tenjit.codegen.cuda.quantized_matmul import quantized_matmul
from tenjit.codegen.cuda.reduce import reduce
from tenjit.codegen.cuda.scan import scan
from tenjit.codegen.cuda.scatter import scatter
from tenjit.codegen.cuda.sort import sort
from tenjit.codegen.cuda.window import window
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
