"""The schedule for each kind of anchor. A kernel is named after the file that builds it."""

from collections.abc import Callable

from tenjit.compiler.codegen.cpu.attention import attention
from tenjit.compiler.codegen.cpu.concat import concat
from tenjit.compiler.codegen.cpu.conv import conv
from tenjit.compiler.codegen.cpu.loop import loop
from tenjit.compiler.codegen.cpu.matmul import matmul
from tenjit.compiler.codegen.cpu.reduce import reduce
from tenjit.compiler.codegen.cpu.scan import scan
from tenjit.compiler.codegen.cpu.scatter import scatter
from tenjit.compiler.codegen.cpu.sort import sort
from tenjit.compiler.codegen.cpu.window import window
from tenjit.dialect import ops
from tenjit.dialect.composites import Attention

SCHEDULES: dict[type | None, Callable[..., None]] = {
    None: loop,
    ops.Matmul: matmul,
    ops.Conv: conv,
    Attention: attention,
    ops.Pool: window,
    ops.Reduce: reduce,
    ops.Scan: scan,
    ops.Scatter: scatter,
    ops.Argsort: sort,
    ops.Concat: concat,
}
