"""Gives each reader of a cheap function of the graph's inputs its own copy of that op.

Fusion stores a value that several kernels need. But `x - mean` costs no more to compute from `x`
than to load, and so the backward pass of a norm need not write it to memory.
"""

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.passes import Pass

#: A smaller value stays in the cache.
LEAST_BYTES = 1 << 18
MAX_READERS = 4


class Rematerialize(Pass):
    def run(self, graph: Graph) -> None:
        inputs = set(graph.inputs)
        for tensor in graph.tensors():
            if _is_worth_copying(tensor, inputs):
                for reader in tensor.users[1:]:
                    with graph.before(tensor.operation):
                        copy = graph.emit(tensor.op, *tensor.operands)
                    for number, operand in enumerate(reader.operands):
                        if operand == tensor:
                            reader.operation.operands[number] = copy.value


def _is_worth_copying(tensor: Tensor, inputs: set[Tensor]) -> bool:
    op = tensor.op
    if not isinstance(op, ops.Elementwise) or not op.cheap or isinstance(op, ops.Copy):
        return False
    if (size := dims.estimate(tensor.type.nbytes)) < LEAST_BYTES or tensor.is_output:
        return False
    readers, bases = tensor.users, {x.base for x in tensor.operands}
    large = [x for x in bases if dims.estimate(x.type.nbytes) * 16 > size]
    is_loaded = len(large) == 1 and large[0] in inputs and large[0].size == tensor.size
    fuses = all(isinstance(x.op, ops.Elementwise | ops.Reduce) for x in readers)
    return is_loaded and fuses and 1 < len(readers) <= MAX_READERS
