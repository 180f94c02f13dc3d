"""Wakes the pages of weights that are about to be prefetched.

Linux marks pages as idle to learn which are in use, and only a real access undoes that. Until then
each prefetch there takes ten times as long, which can halve the speed of a product.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tenjit.compiler.codegen import builder as b
from tenjit.compiler.codegen.builder import Pointer, Value
from tenjit.compiler.codegen.cpu.kernel import Task
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT64
from tenjit.runtime.artifact import Frame

PAGE = 4096


@dataclass(frozen=True)
class Pages:
    """Those of `size` bytes from `first` on, as far as they lie among the model's weights."""

    task: Task
    first: Pointer
    size: Dim

    def announce(self) -> None:
        """Some time before `wake`, so that it need not wait for pages that are awake."""
        self._each("announce_pages", lambda byte: byte.prefetch(2))

    def wake(self) -> None:
        self._each("wake_pages", Pointer.touch)

    def _each(self, name: str, visit: Callable[[Pointer], None]) -> None:
        kernel = self.task.kernel

        def body(frame: Pointer, first: Pointer, count: Value) -> None:
            low = frame[Frame.WEIGHTS]
            high = low + (kernel.weight_bytes - 1)
            with b.loop(0, b.variable(count)) as page:
                address = (first + ((page.index + 1) * PAGE - 1)).address
                visit(Pointer.at(b.larger(b.smaller(address, high), low), b.BYTE))

        if kernel.weight_bytes:
            function = kernel.program.shared(name, [INT64, b.BYTE, None], body)
            function(self.task.frame, self.first.to(b.BYTE), dims.ceildiv(self.size, PAGE))
