"""Collects the constants that kernels read into one aligned block."""

from tenjit.dialect import Graph, Tensor
from tenjit.runtime.artifact import ALIGNMENT
from tenjit.runtime.memory import allocate


class Weights:
    def __init__(self, graph: Graph) -> None:
        arrays = {t: array for t in graph.tensors() if (array := t.constant) is not None}
        self.offsets: dict[Tensor, int] = {}
        size = 0
        for tensor, array in arrays.items():
            self.offsets[tensor] = size
            size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        self.data = allocate(size)
        for tensor, array in arrays.items():
            home = self.data[self.offsets[tensor] :][: array.nbytes]
            home.view(array.dtype).reshape(array.shape)[...] = array
