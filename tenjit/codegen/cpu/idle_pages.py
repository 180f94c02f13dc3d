"""Wakes the pages of weights that are about to be prefetched.

Linux marks pages as idle to learn which are in use, and only a real access undoes that. Until then
each prefetch there takes ten times as long, which can halve the speed of a product.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cpu.kernel import Task
from tenjit.dialect import Tensor, dims
from tenjit.dialect.dims import Dim
from tenjit.runtime.artifact import Frame

PAGE = 4096


@dataclass(frozen=True)
class Pages:
    """Those of `size` bytes from `first` on, as far as they lie in `tensor`, or else among the
    model's weights."""

    task: Task
    first: Pointer
    size: Dim
    tensor: Tensor | None = None

    def announce(self) -> None:
        """Some time before `wake`, so that it need not wait for pages that are awake."""
        self._each("announce_pages", lambda byte: byte.prefetch(2))

    def wake(self) -> None:
        self._each("wake_pages", Pointer.touch)

    def _each(self, name: str, visit: Callable[[Pointer], None]) -> None:
        task, tensor = self.task, self.tensor
        length = tensor.type.nbytes if tensor else task.kernel.weight_bytes

        def body(low: Value, length: Value, first: Pointer, count: Value) -> None:
            high = low + length - 1
            with b.when(length > 0), b.loop(0, b.variable(count)) as page:
                address = (first + ((page.index + 1) * PAGE - 1)).address
                visit(Pointer.at(b.larger(b.smaller(address, high), low), b.BYTE))

        if length != 0:
            low = task.buffers[tensor].address if tensor else task.frame[Frame.WEIGHTS]
            function = task.kernel.program.shared(name, [None, None, b.BYTE, None], body)
            function(low, length, self.first.to(b.BYTE), dims.ceildiv(self.size, PAGE))
