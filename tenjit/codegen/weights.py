"""Collects the constants that kernels read into one aligned block."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

from tenjit.dialect import Graph, Tensor
from tenjit.dialect.types import Array
from tenjit.runtime.artifact import ALIGNMENT
from tenjit.runtime.memory import allocate

_receiver: ContextVar[Callable[[Array], None] | None] = ContextVar("receiver", default=None)


@contextmanager
def sent_to(receiver: Callable[[Array], None]) -> Iterator[None]:
    """`receiver` gets the block as soon as it is full, in the thread that filled it."""
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


class Weights:
    """The offsets are known at once. The copying goes on in a thread, beside code generation."""

    def __init__(self, graph: Graph) -> None:
        self.offsets: dict[Tensor, int] = {}
        arrays, size = [], 0
        for tensor in graph.tensors():
            if (array := tensor.constant) is not None:
                self.offsets[tensor] = size
                arrays.append((size, array))
                size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        self.size = size
        worker = ThreadPoolExecutor(1)
        self._block = worker.submit(_gather, arrays, size)
        if receiver := _receiver.get():
            worker.submit(lambda: receiver(self.data))
        worker.shutdown(wait=False)

    @property
    def data(self) -> Array:
        return self._block.result()


def _gather(arrays: list[tuple[int, Array]], size: int) -> Array:
    block = allocate(size)
    for offset, array in arrays:
        block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return block
