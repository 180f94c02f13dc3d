"""Collects the constants that kernels read into one aligned block."""

from concurrent.futures import ThreadPoolExecutor

from tenjit.dialect import Graph, Tensor
from tenjit.dialect.types import Array
from tenjit.runtime.artifact import ALIGNMENT
from tenjit.runtime.memory import allocate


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
        worker = ThreadPoolExecutor(1)
        self._block = worker.submit(_gather, arrays, size)
        worker.shutdown(wait=False)

    @property
    def data(self) -> Array:
        return self._block.result()


def _gather(arrays: list[tuple[int, Array]], size: int) -> Array:
    block = allocate(size)
    for offset, array in arrays:
        block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return block
