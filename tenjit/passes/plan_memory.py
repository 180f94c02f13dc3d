"""Buffer assignment: gives each result of a group, a branch or a loop a slot in the arena.

Results whose live ranges do not overlap share a slot. Views are inside the groups that read them,
so a buffer lives until its last view is read. An update takes over the slot of its operand, and a
loop those of its first carries: `own-outputs` has made sure that these die there.
"""

from collections.abc import Hashable, Iterable, Mapping

from mlir import ir

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.dims import Dim
from tenjit.dialect.groups import NO_SLOT, Group, buffer_of, forwarded_operands, groups, is_group
from tenjit.dialect.module import blocks_of, segments, terminator_of
from tenjit.dialect.slots import has_loops, is_small, swaps
from tenjit.passes import Pass


class PlanMemory(Pass):
    def run(self, graph: Graph) -> None:
        planner = _Planner(graph)
        planner.plan(graph.body, {}, {})
        for copy in planner.needless_copies:
            copy.results[0].value.replace_all_uses_with(copy.inputs[0].value)
            graph.erase_operation(copy.operation)


class _Slots:
    """All the slots so far, and which of them are free."""

    def __init__(self, keep_small_apart: bool) -> None:
        self.keep_small_apart = keep_small_apart
        #: For each slot: its `kind`, its estimated bytes, and the bytes of all its tenants.
        self.kinds: list[Hashable] = []
        self.capacity: list[int] = []
        self.sizes: list[set[Dim]] = []
        self.busy: set[int] = set()
        #: By kind and capacity. The latest to be freed, which is likeliest to be in cache, is last.
        self._free: dict[Hashable, dict[int, list[int]]] = {}

    def kind(self, tensor: Tensor) -> Hashable:
        """Only tensors of one kind share a slot. That of small ones can then be a variable."""
        return (tensor.dtype, tensor.size) if self.keep_small_apart and is_small(tensor) else None

    def new(self, tensor: Tensor) -> int:
        self.kinds.append(self.kind(tensor))
        self.capacity.append(0)
        self.sizes.append(set())
        return self.occupy(len(self.kinds) - 1, tensor)

    def best(self, tensor: Tensor, wanted: int | None) -> int:
        """The slot `wanted` if it is free, or else the free one that fits best, or a new one."""
        free, size = self._free.get(self.kind(tensor)), dims.estimate(tensor.type.nbytes)
        if not free:
            return self.new(tensor)
        if wanted is None or wanted not in free.get(self.capacity[wanted], ()):
            wanted = free[min(free, key=lambda bytes: (bytes < size, abs(bytes - size)))][-1]
        (alike := free[self.capacity[wanted]]).remove(wanted)
        if not alike:
            del free[self.capacity[wanted]]
        return self.occupy(wanted, tensor)

    def occupy(self, slot: int, tensor: Tensor) -> int:
        self.busy.add(slot)
        self.capacity[slot] = max(self.capacity[slot], dims.estimate(tensor.type.nbytes))
        self.sizes[slot].add(tensor.type.nbytes)
        return slot

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.busy.discard(slot)
            free = self._free.setdefault(self.kinds[slot], {})
            free.setdefault(self.capacity[slot], []).append(slot)

    def keep_only(self, busy: set[int]) -> None:
        self._free, self.busy = {}, set(busy)
        self.release(slot for slot in range(len(self.kinds)) if slot not in busy)


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.slots, given = graph, _Slots(has_loops(graph)), set(graph.symbols)
        #: The outputs whose sizes follow from the inputs', so that the caller allocates them.
        self.outputs = {buffer_of(t) for t in graph.outputs if dims.variables(*t.shape) <= given}
        #: The group of each result. An op cannot be a key: its hash changes with its attributes.
        self.group_of = {result: group for group in groups(graph) for result in group.results}
        #: What the function's own updates and loops start from. Each gets a new slot, which may
        #: turn out to be usable as an output's buffer.
        self.origins = {t for op in graph.body.operations for t in self._taken_by(op.operation)}
        self.swapped: set[int] = set()
        self.needless_copies: list[Group] = []

    def plan(
        self, block: ir.Block, owned: dict[Tensor, int], wanted: Mapping[Tensor, int]
    ) -> list[int]:
        """Assign the slots of `block`, and return those of the values that it yields.

        `owned` has the slots of the tensors from outside that are dead after the block. `wanted`
        has the slot in which a yielded value would need no swap.
        """
        steps = [
            [(op, self._reads(op)) for op in (*segment.operations, segment.end)]
            for segment in segments(block)
        ]
        last_reader = {tensor: op for step in steps for op, reads in step for tensor in reads}
        self.slots.release(
            [owned.pop(tensor) for tensor in list(owned) if tensor not in last_reader]
        )
        for *operations, (end, end_reads) in steps:
            # Slots grow, and so move, at the start of a segment. Those that hold a value then
            # must not, so they *rest* until its end, unless a result of the same size takes them.
            held: dict[int, Dim] = {slot: tensor.type.nbytes for tensor, slot in owned.items()}
            resting: list[int] = []
            for op, reads in operations:
                if group := self._group(op):
                    dying = {t: owned.pop(t) for t in reads if t in owned and last_reader[t] is op}
                    slots = []
                    for result in group.results:
                        fits = [slot for slot in resting if held[slot] == result.type.nbytes]
                        slots.append(self._slot(group, result, dying, fits, wanted.get(result)))
                        resting = [slot for slot in resting if slot != slots[-1]]
                    group.slots = slots
                    owned |= {t: n for t, n in zip(group.results, slots) if n != NO_SLOT}
                    resting += [slot for slot in dying.values() if slot in held]
                    self.slots.release(slot for slot in dying.values() if slot not in held)
            self.slots.release(resting)
            if end == terminator_of(block):
                break
            dying = {t: owned.pop(t) for t in end_reads if t in owned and last_reader[t] is end}
            if not end.regions:
                self.slots.release(dying.values())
                continue
            slots = (self._loop if end.name == "scf.while" else self._branch)(end, dying)
            end.attributes["tj.slots"] = self.graph.codec.encode(tuple(slots))
            results = dict(zip(self.graph.tensors([end]), slots))
            self.slots.keep_only(self.slots.busy - set(dying.values()) | set(slots))
            self.slots.release(slot for t, slot in results.items() if t not in last_reader)
            owned |= {t: self.slots.occupy(n, t) for t, n in results.items() if t in last_reader}
        return [owned[tensor] for tensor in end_reads] if end.name == "scf.yield" else []

    def _loop(self, loop: ir.Operation, dying: dict[Tensor, int]) -> list[int]:
        (test, body), busy = blocks_of(loop), set(self.slots.busy)
        slots = [dying[tensor] for tensor in self._taken_by(loop)]
        self.plan(test, {}, {})
        arguments = [Tensor(self.graph, argument) for argument in body.arguments]
        self._plan_into(body, dict(zip(arguments, slots)), slots)
        self.slots.keep_only(busy)
        return slots

    def _branch(self, branch: ir.Operation, dying: dict[Tensor, int]) -> list[int]:
        (then, otherwise), busy = blocks_of(branch), set(self.slots.busy)
        # What one side passes on as it is had best stay in its slot on the other side too.
        pairs = zip(*(self._reads(terminator_of(side)) for side in (then, otherwise)))
        slots = self.plan(then, dict(dying), {a: dying[b] for a, b in pairs if b in dying})
        self.slots.keep_only(busy)
        self._plan_into(otherwise, dict(dying), slots)
        self.slots.keep_only(busy)
        return slots

    def _plan_into(self, block: ir.Block, owned: dict[Tensor, int], targets: list[int]) -> None:
        wanted = dict(zip(self._reads(terminator_of(block)), targets))
        for pair in swaps(self.plan(block, owned, wanted), targets):
            self.swapped.update(pair)

    def _group(self, op: ir.Operation) -> Group | None:
        return self.group_of[Tensor(self.graph, op.results[0])] if is_group(op) else None

    def _taken_by(self, op: ir.Operation) -> list[Tensor]:
        """The buffers that an update or a loop takes over."""
        if (group := self._group(op)) and group.update:
            return [group.update.operands[0].base]
        forwarded = forwarded_operands(self.graph, op) if op.name == "scf.while" else []
        return list(map(buffer_of, forwarded))

    def _reads(self, op: ir.Operation) -> list[Tensor]:
        """The buffers that `op` reads. For a branch or a loop, all that are read inside too."""
        if group := self._group(op):
            return group.inputs
        if op.name in ops.OPS and op.name != "tj.bind":
            return []
        inside = (inner.operation for block in blocks_of(op) for inner in block.operations)
        reads = [*map(buffer_of, forwarded_operands(self.graph, op))]
        return list(dict.fromkeys([*reads, *(t for inner in inside for t in self._reads(inner))]))

    def _slot(
        self,
        group: Group,
        result: Tensor,
        dying: dict[Tensor, int],
        resting: list[int],
        wanted: int | None,
    ) -> int:
        """The slot of a dying operand if `result` can overwrite it, or else the best free one."""
        slots = self.slots
        if group.update:
            return dying.pop(group.update.operands[0].base)
        if result in self.outputs:
            if self._is_needless_copy(group, dying):
                self.needless_copies.append(group)
                dying.clear()
            return NO_SLOT
        kind = slots.kind(result)
        reusable = [t for t in dying if slots.kinds[dying[t]] == kind and group.can_overwrite(t)]
        if reusable:
            return dying.pop(next((t for t in reusable if dying[t] == wanted), reusable[0]))
        if result in self.origins:
            return slots.new(result)
        if resting := [slot for slot in resting if slots.kinds[slot] == kind]:
            return wanted if wanted in resting else resting[-1]
        return slots.best(result, wanted)

    def _is_needless_copy(self, group: Group, dying: dict[Tensor, int]) -> bool:
        """Whether `group` only copies to an output from a slot that could be that output itself."""
        if [member.op for member in group.members] != [ops.Copy()] or not dying:
            return False
        ((source, slot),) = dying.items()
        is_plain = self.slots.kinds[slot] is None and slot not in self.swapped
        return is_plain and self.slots.sizes[slot] == {source.type.nbytes}
