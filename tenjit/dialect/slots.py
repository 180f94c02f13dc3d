"""Slots: the buffers that `plan-memory` assigns to tensors, as the host program reads them.

A group names a slot for each result, and so does a branch or a loop. A block that ends with its
values in other slots than those *swaps* the buffers of the slots, and copies nothing.
"""

from collections.abc import Sequence

from mlir import ir

from tenjit.dialect import dims
from tenjit.dialect.graph import Graph, Tensor
from tenjit.dialect.module import blocks_of

#: In a program with loops, a CPU keeps a tensor of up to so many elements in local variables.
SMALL = 16


def has_loops(graph: Graph) -> bool:
    return any(operation.name == "scf.while" for operation in graph.operations())


def loop_depth(operation: ir.Operation) -> int:
    """How many loops there are round `operation`."""
    depth = 0
    while (operation := operation.parent).name != "func.func":
        depth += operation.name == "scf.while"
    return depth


def is_small(tensor: Tensor) -> bool:
    """Whether `tensor` has a few elements, and its buffer is never taken for a larger one's."""
    if dims.variables(*tensor.shape) or dims.estimate(tensor.size) > SMALL:
        return False
    return all(use.owner.operation.name != "tj.rebind" for use in tensor.value.uses)


def assigned_slots(graph: Graph) -> dict[Tensor, int]:
    """The slot of each result of a group, a branch or a loop, and of each argument of a loop."""
    found: dict[Tensor, int] = {}
    for operation in graph.operations():
        if operation.regions:
            slots = list(operation.attributes["tj.slots"])
            for values in operation.results, *(block.arguments for block in blocks_of(operation)):
                found.update(zip((Tensor(graph, value) for value in values), slots))
    return found


def swaps(sources: Sequence[int], targets: Sequence[int]) -> list[tuple[int, int]]:
    """The swaps that bring the buffer of each of `sources` to its slot in `targets`."""
    found, places = [], list(sources)
    for number, target in enumerate(targets):
        if (place := places[number]) != target:
            found.append((place, target))
            places = [{place: target, target: place}.get(each, each) for each in places]
    return found
