"""Gives each result of a group a slot in the arena, shared with results that live at other times.

Views are inside the groups that read them, so a buffer lives until its last view is read.
"""

from tenjit.dialect import Graph, Tensor, dims, indexing
from tenjit.dialect.groups import NO_SLOT, Group, groups


def plan_memory(graph: Graph) -> None:
    launches = groups(graph)
    last_reader = {tensor: group for group in launches for tensor in group.inputs}
    outputs = set(graph.outputs)
    capacity: list[int] = []
    vacant: list[int] = []  # The most recently used, and so the warmest, is last.
    slot_of: dict[Tensor, int] = {}

    def allocate(size: int) -> int:
        if not vacant:
            capacity.append(size)
            return len(capacity) - 1
        slot = min(reversed(vacant), key=lambda s: (capacity[s] < size, abs(capacity[s] - size)))
        vacant.remove(slot)
        capacity[slot] = max(capacity[slot], size)
        return slot

    for group in launches:
        dying = [t for t in group.inputs if t in slot_of and last_reader[t] is group]
        for result in group.results:
            if result in outputs:
                continue
            if reusable := [tensor for tensor in dying if _can_overwrite(group, tensor)]:
                dying.remove(reusable[0])
                slot_of[result] = slot_of[reusable[0]]
            else:
                slot_of[result] = allocate(dims.estimate(result.type.nbytes))
        group.slots = [slot_of.get(result, NO_SLOT) for result in group.results]
        vacant += (slot_of[tensor] for tensor in dying)


def _can_overwrite(group: Group, tensor: Tensor) -> bool:
    """Whether a plain loop reads each element of `tensor` only where it then writes its result."""
    if group.anchor is not None or len(group.results) > 1:
        return False
    ((result, position),) = group.stores
    if (result.size, result.dtype.itemsize) != (tensor.size, tensor.dtype.itemsize):
        return False
    written = indexing.ravel(position, result.shape)
    return all(read == written for t, read in group.load_offsets(group.stores) if t == tensor)
