"""Buffer assignment: gives each result of a group a slot in the arena.

Results whose live ranges do not overlap share a slot. Views are inside the groups that read them,
so a buffer lives until its last view is read. A value that control flow forwards has a slot to
itself, and a loop's carry is double-buffered with a spare slot.
"""

from mlir import ir

from tenjit.dialect import Graph, Tensor, dims
from tenjit.dialect.groups import NO_SLOT, Group, buffer_of, forwarded_operands, groups, is_group
from tenjit.dialect.module import CONTROL_FLOW, blocks_of, terminator_of
from tenjit.passes import Pass


class PlanMemory(Pass):
    def run(self, graph: Graph) -> None:
        _SlotPlanner(graph).plan(graph.body)


class _SlotPlanner:
    def __init__(self, graph: Graph) -> None:
        self.graph, given = graph, set(graph.symbols)
        #: The outputs whose sizes follow from the inputs', so that the caller allocates them.
        self.outputs = {buffer_of(t) for t in graph.outputs if dims.variables(*t.shape) <= given}
        #: The estimated size of each slot, in bytes.
        self.capacity: list[int] = []
        #: By capacity. The most recently freed slot, which is likeliest to be in cache, is last.
        self.free_slots: dict[int, list[int]] = {}
        #: The group of each result. An op cannot be a key: its hash changes with its attributes.
        self.group_of = {result: group for group in groups(graph) for result in group.results}
        #: Outputs, and what control flow forwards. These share their slots with nothing.
        self.pinned = {
            buffer_of(tensor)
            for operation in graph.operations()
            if operation.name in CONTROL_FLOW
            for user in [operation, *map(terminator_of, blocks_of(operation))]
            for tensor in forwarded_operands(graph, user)
        }
        self.pinned.update(map(buffer_of, graph.outputs))

    def plan(self, block: ir.Block) -> None:
        operations = [(op.operation, self._reads(op.operation)) for op in block.operations]
        last_reader = {tensor: op for op, reads in operations for tensor in reads}
        slot_of: dict[Tensor, int] = {}
        for op, reads in operations:
            dying = [t for t in reads if t in slot_of and last_reader[t] is op]
            for inner in blocks_of(op):
                self.plan(inner)
            if op.name == "scf.while":
                op.attributes["tj.spares"] = self.graph.codec.encode(self._spares(op))
            if group := self._group(op):
                slots = [self._slot(group, result, dying, slot_of) for result in group.results]
                group.slots = slots
                slot_of |= {t: n for t, n in zip(group.results, slots) if t not in self.pinned}
            for slot in map(slot_of.__getitem__, dying):
                self.free_slots.setdefault(self.capacity[slot], []).append(slot)

    def _group(self, op: ir.Operation) -> Group | None:
        return self.group_of[Tensor(self.graph, op.results[0])] if is_group(op) else None

    def _reads(self, op: ir.Operation) -> list[Tensor]:
        """The buffers that `op` reads. For a branch or a loop, all that are read inside."""
        if group := self._group(op):
            return group.inputs
        if op.name == "tj.bind":
            return list(map(buffer_of, forwarded_operands(self.graph, op)))
        inside = (inner.operation for block in blocks_of(op) for inner in block.operations)
        return list(dict.fromkeys(tensor for inner in inside for tensor in self._reads(inner)))

    def _slot(
        self, group: Group, result: Tensor, dying: list[Tensor], slot_of: dict[Tensor, int]
    ) -> int:
        """The slot of a dying operand if `result` can overwrite it, or else the best free one."""
        if result in self.outputs:
            return NO_SLOT
        if result in self.pinned:
            return self._new_slot(0)
        if reusable := [tensor for tensor in dying if group.can_overwrite(tensor)]:
            dying.remove(reusable[0])
            return slot_of[reusable[0]]
        size = dims.estimate(result.type.nbytes)
        if not self.free_slots:
            return self._new_slot(size)
        best = min(self.free_slots, key=lambda capacity: (capacity < size, abs(capacity - size)))
        slot = self.free_slots[best].pop()
        if not self.free_slots[best]:
            del self.free_slots[best]
        self.capacity[slot] = max(best, size)
        return slot

    def _new_slot(self, size: int) -> int:
        self.capacity.append(size)
        return len(self.capacity) - 1

    def _spares(self, loop: ir.Operation) -> tuple[int, ...]:
        """The spare slot of each carry. One that its last reader updates in place needs none."""
        body = blocks_of(loop)[1]
        operations = (op.operation for op in body.operations)
        last_reader = {tensor: self._group(op) for op in operations for tensor in self._reads(op)}
        next_carries, spares = forwarded_operands(self.graph, terminator_of(body)), []
        for argument, yielded in zip(body.arguments, next_carries):
            carry, writer = Tensor(self.graph, argument), self.group_of[buffer_of(yielded)]
            in_place = last_reader.get(carry) is writer and writer.can_overwrite(carry)
            spares.append(NO_SLOT if in_place else self._new_slot(0))
        return tuple(spares)
