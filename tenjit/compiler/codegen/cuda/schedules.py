"""Picks the schedule for a group. A kernel is named after the file that builds it."""

from collections.abc import Callable

from tenjit.compiler.codegen.cuda.attention import attention
from tenjit.compiler.codegen.cuda.concat import concat
from tenjit.compiler.codegen.cuda.conv import conv
from tenjit.compiler.codegen.cuda.kernel import Kernel
from tenjit.compiler.codegen.cuda.loop import loop
from tenjit.compiler.codegen.cuda.matmul import matmul
from tenjit.compiler.codegen.cuda.reduce import reduce
from tenjit.compiler.codegen.cuda.scan import scan
from tenjit.compiler.codegen.cuda.window import window
from tenjit.dialect import Tensor, ops
from tenjit.dialect.composites import Attention
from tenjit.dialect.groups import Group

SCHEDULES: dict[type, Callable[[Kernel, Tensor], None]] = {
    ops.Matmul: matmul,
    ops.Conv: conv,
    Attention: attention,
    ops.Pool: window,
    ops.Reduce: reduce,
    ops.Scan: scan,
    ops.Concat: concat,
}


def schedule_name(group: Group) -> str:
    return (SCHEDULES[type(group.anchor.op)] if group.anchor else loop).__name__


def schedule(kernel: Kernel) -> None:
    if all(result.size == 0 for result in kernel.group.results):
        return
    if anchor := kernel.group.anchor:
        SCHEDULES[type(anchor.op)](kernel, anchor)
    else:
        loop(kernel)
