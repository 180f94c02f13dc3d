"""Inline kernels: small groups in a loop, whose code is part of the host program's loop itself.

    for i in range(n):                           # the program's own loop
        for j in range(i), by vectors:           # a `reduce` kernel, as one task
            total += a[i, j] * x[j]
        x[i] = (b[i] - total) / a[i, i]          # a `loop` kernel that updates one element

The schedules are the usual ones. The loop's counter and its small tensors are in registers, there
is no call, and no other thread hears of the work.
"""

from collections.abc import Callable, Mapping
from functools import partial

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import CpuKernel, Task
from tenjit.codegen.cpu.simd import Accesses
from tenjit.codegen.elements import Elements
from tenjit.codegen.loops import Span, nested
from tenjit.dialect import Tensor, ops
from tenjit.dialect.dims import Dim, Shape
from tenjit.dialect.groups import Group

#: The anchors whose schedules can be inline, since they need no scratch memory.
INLINE_ANCHORS = (ops.Reduce, ops.Concat, ops.Scatter)
#: Emits the report of a failed index check, given its number, the index and the axis's size.
Report = Callable[[int, Value, Dim], None]


class InlineKernel(CpuKernel):
    """A kernel whose phases are emitted on the spot, into the function that is being built."""

    is_inline = True

    def __init__(
        self, like: CpuKernel, group: Group, buffers: Mapping[Tensor, Pointer], report: Report
    ) -> None:
        super().__init__(like.name, group, like.program, like.target, like.symbols, 0)
        self.buffers, self.report = buffers, report
        self.is_in_place = buffers.get(group.updated) is buffers[group.results[0]]  # type: ignore[arg-type]

    def phase(self, grid: Shape, body: Callable[..., None], enabled: Dim = 1) -> None:
        task = _InlineTask(self)
        for _, *task_id in nested(map(Span.whole, (enabled, *grid))):
            body(task, *task_id)


class _InlineTask(Task):
    def __init__(self, kernel: InlineKernel) -> None:
        Elements.__init__(self, kernel.group, kernel.buffers, kernel.target)
        self.kernel, self.accesses, self._on_bad_index = kernel, Accesses(), kernel.report
        self.outermost = b.depth()  # The loops outside may write to the buffers.

    def _check_index(self, tensor: Tensor, index: Value, extent: Dim) -> Value:
        """One index is tested by a branch, so that a load need not wait for it to be wrapped."""
        in_full = partial(super()._check_index, tensor, index, extent)
        if index.lanes > 1:
            return in_full()

        def out_of_line() -> Value:
            self.kernel.program.call("unlikely", b.mark_cold)  # An empty function, as a hint.
            return in_full()

        return b.if_else((index >= 0) & (index < extent), lambda: index, out_of_line, index)

    def _report(self, check: int, index: Value, extent: Dim) -> None:
        self._on_bad_index(check, index, extent)
