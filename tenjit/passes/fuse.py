"""Fusion: gathers ops into groups, each of which becomes one kernel.

Only the data flow counts. Views are looked through, and the order of the ops plays no part.

1. Each anchor *pushes* its result into the element-wise ops after it, its epilogue, for as long
   as each point of its domain yields exactly one of their elements.
2. Each other op, last first, is *pulled* into the group that reads it, or starts a plain loop.
3. A plain loop merges with one that feeds it over the same domain.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from graphlib import TopologicalSorter

from mlir import ir

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect.dims import Shape
from tenjit.dialect.groups import ANCHORS, is_free, outline, reads
from tenjit.dialect.indexing import Position
from tenjit.dialect.module import Segment, all_segments
from tenjit.dialect.types import FLOATS
from tenjit.passes import Pass

#: A cheap op is computed afresh for at most this many different readers' positions.
MAX_RECOMPUTATIONS = 4
#: A concatenation repeats its epilogue for each part.
MAX_PARTS_WITH_EPILOGUE = 4
#: A concatenation of more parts is not merged into an outer one, as each part has its own loops.
MAX_INNER_PARTS = 16
#: If both axes are longer, a separate tiled loop transposes a result faster than an epilogue.
MAX_TRANSPOSED = 64


class Fuse(Pass):
    #: Whether a product takes in a cast of its right operand. A CPU copies that operand into
    #: panels anyway, and converts it on the way.
    cast_while_packing: bool = True
    #: The most ops in a group. It bounds LLVM's time for a kernel, and the depth of recursion.
    max_ops: int = 96

    def __post_init__(self) -> None:
        self.check("max-ops", 1 <= self.max_ops <= 128, "from 1 to 128")

    def run(self, graph: Graph) -> None:
        free = [tensor for tensor in graph.tensors() if is_free(tensor)]
        for segment in list(all_segments(graph.body)):
            for run in _split_after_updates(segment):
                self._fuse_segment(graph, run)
        for tensor in reversed(free):
            if not tensor.is_used:
                graph.erase(tensor)
            elif tensor.operands and _stands_after(group := tensor.operands[0].operation, tensor):
                tensor.operation.move_after(group)  # The reshape of an output.

    def _fuse_segment(self, graph: Graph, segment: Segment) -> None:
        fusion = Fusion(graph.tensors(segment.operations), self.max_ops)
        for tensor in fusion.order:
            if isinstance(tensor.op, ANCHORS) and not fusion.is_inner_concat(tensor):
                fusion.push(tensor)
        for tensor in reversed(fusion.order):
            if self.cast_while_packing:
                fusion.cast_while_packing(tensor)
            fusion.pull(tensor)
        for tensor in fusion.order:
            fusion.merge_loops(tensor)
        for cluster, stores in fusion.schedule():
            members = sorted(cluster.members, key=fusion.order.__getitem__)
            outline(members, cluster.domain, stores, segment.end)


def _split_after_updates(segment: Segment) -> Iterator[Segment]:
    """An update overwrites its operand, so no op that reads that may move past it."""
    operations, start = [*segment.operations, segment.end], 0
    for stop, operation in enumerate(operations, 1):
        if operation.name == "tj.update":
            yield Segment(operations[start:stop], operations[stop])
            start = stop
    yield Segment(operations[start:-1], segment.end)


def _stands_after(operation: ir.Operation | None, tensor: Tensor) -> bool:
    own = tensor.operation
    return bool(operation and operation.block == own.block and own.is_before_in_block(operation))


class Unfused(StrEnum):
    """Why a value goes through memory to its reader. `tenjit explain` prints these."""

    TWO_ANCHORS = "the reader needs loops of its own"
    OTHER_ROWS = "the reader reduces over other rows"
    GATHER = "the reader is a gather, which is never part of an epilogue"
    TAKEN = "the reader is already the epilogue of another kernel"
    NOT_ONE_TO_ONE = "an element of the reader is not made from just one of this result"
    UNFINISHED = "no element of a scatter is final before its last update"
    MANY_PARTS = "a concatenation of so many parts would repeat its epilogue too often"
    REDONE = "it is stored anyway, and the reader is a cheap step of the next reduction"
    FROM_MEMORY = "the reader takes its operands from memory"
    TO_MEMORY = "a Fourier transform writes its results straight to memory"
    TABLE = "the reader gathers from it, at places that the data decides"
    COPY = "it is a copy, made so that it lies in memory as its reader needs it"
    TRANSPOSE = "the reader transposes it, which is faster in a loop of its own"
    TANGLED = "the views in between make an index map that is too costly to follow"
    SHARED = "it is needed elsewhere too, so it is computed once and stored"
    RECOMPUTED = "the reader's kernel would compute its elements too often"
    CYCLE = "the reader also needs a kernel that has to run in between"
    TOO_LARGE = "the kernel already has as many ops as one may"
    OTHER_SEGMENT = "a branch, a loop, an update or a size that depends on the data lies in between"


def _why_not_epilogue(anchor: Tensor, reader: Tensor) -> Unfused:
    """The reason to report when `reader` has no position in the epilogue of `anchor`."""
    match anchor.op, reader.op:
        case _, ops.Elementwise():
            return Unfused.NOT_ONE_TO_ONE
        case _, ops.Gather():
            return Unfused.GATHER
        case ops.Reduce(), ops.Reduce():
            return Unfused.OTHER_ROWS
    return Unfused.TWO_ANCHORS


@dataclass(eq=False)
class Cluster:
    """A group that is still being formed."""

    domain: Shape
    anchor: Tensor | None
    #: Where each member is evaluated, for a point of the domain.
    members: dict[Tensor, set[Position]] = field(default_factory=dict)
    #: The members whose every element the kernel computes exactly once, with their positions.
    storable: dict[Tensor, Position] = field(default_factory=dict)


def _is_computed(tensor: Tensor) -> bool:
    return not is_free(tensor) and not isinstance(tensor.op, ops.Constant | ops.Weight | None)


def _is_cheap(tensor: Tensor) -> bool:
    return isinstance(tensor.op, ops.Elementwise) and tensor.op.cheap


def _same_element(tensor: Tensor, a: Position, b: Position) -> bool:
    return indexing.ravel(a, tensor.shape) == indexing.ravel(b, tensor.shape)


class Fusion:
    """The clusters of one segment, and the data flow between its ops with views looked through."""

    def __init__(self, tensors: Iterable[Tensor], max_ops: int) -> None:
        self.max_ops = max_ops
        self.order = {t: n for n, t in enumerate(filter(_is_computed, tensors))}
        #: The ops whose results are needed after the segment.
        self.outputs = set(filter(self._escapes, self.order))
        self.producers: dict[Tensor, list[Tensor]] = {}
        self.consumers: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in self.order}
        #: How many parts each concatenation has, with those of the inner ones.
        self.parts: dict[Tensor, int] = {}
        for tensor in self.order:
            if isinstance(tensor.op, ops.Concat):
                counts = (self.parts[t] if self.is_inner_concat(t) else 1 for t in tensor.operands)
                self.parts[tensor] = sum(counts)
            bases = dict.fromkeys(operand.base for operand in tensor.operands)
            self.producers[tensor] = [base for base in bases if base in self.order]
            for producer in self.producers[tensor]:
                self.consumers[producer].append(tensor)
        self.cluster_of: dict[Tensor, Cluster] = {}
        #: The highest `order` of any op that is in a cluster.
        self.last_clustered = 0

    # Bookkeeping

    def _escapes(self, tensor: Tensor) -> bool:
        """Whether `tensor` is used outside the segment, perhaps through views."""
        outside = (user for user in tensor.users if user not in self.order)
        return tensor.is_output or any(not is_free(user) or self._escapes(user) for user in outside)

    def start(self, tensor: Tensor) -> Cluster:
        """A new cluster of just `tensor`, over its own domain."""
        anchor = tensor if isinstance(tensor.op, (*ANCHORS, ops.Update)) else None
        cluster, position = Cluster(tensor.shape, anchor), indexing.identity(tensor.shape)
        if isinstance(tensor.op, ops.Reduce):
            cluster.domain = tensor.operands[0].shape
            position = tensor.op.result_position(cluster.domain)
        elif isinstance(tensor.op, ops.Update):
            cluster.domain, position = tensor.op.extents, tensor.op.index
        self.add_storable(cluster, tensor, position)
        return cluster

    def add_storable(self, cluster: Cluster, tensor: Tensor, position: Position) -> None:
        cluster.storable[tensor] = position
        self.add(cluster, tensor, {position})

    def add(self, cluster: Cluster, tensor: Tensor, positions: set[Position]) -> None:
        cluster.members[tensor] = positions
        self.cluster_of[tensor] = cluster
        self.last_clustered = max(self.last_clustered, self.order[tensor])

    def readers_in(self, cluster: Cluster, tensor: Tensor) -> list[Tensor]:
        """The members of `cluster` that read `tensor`."""
        # Search the shorter list, as one value may have thousands of readers.
        if len(readers := self.consumers[tensor]) <= len(cluster.members):
            return [reader for reader in readers if reader in cluster.members]
        readers = [member for member in cluster.members if tensor in self.producers[member]]
        return sorted(readers, key=self.order.__getitem__)

    def refuse(self, tensor: Tensor, cluster: Cluster, reason: Unfused) -> None:
        """Note why `tensor` stays out of `cluster`, for `tenjit explain`."""
        pairs = [(p, tensor) for p in self.producers[tensor] if p in cluster.members]
        pairs += [(tensor, user) for user in self.readers_in(cluster, tensor)]
        tensor.graph.unfused.update({(a.value, b.value): reason for a, b in pairs})

    def refuse_readers(self, tensor: Tensor, reason: Unfused) -> None:
        for user in self.consumers[tensor]:
            tensor.graph.unfused[tensor.value, user.value] = reason

    def is_stored(self, tensor: Tensor) -> bool:
        home = self.cluster_of[tensor]
        outside = any(self.cluster_of.get(user) is not home for user in self.consumers[tensor])
        return outside or tensor in self.outputs

    def would_make_cycle(self, sources: Iterable[Tensor], targets: Iterable[Tensor]) -> bool:
        """Whether data flows from `sources` to `targets` by way of some other op or cluster."""
        sources, targets = set(sources), set(targets)
        last = max(self.last_clustered, *map(self.order.__getitem__, targets))
        pending = list({user for s in sources for user in self.consumers[s]} - sources - targets)
        seen: set[Tensor] = set()
        while pending:
            tensor = pending.pop()
            if tensor in targets:
                return True
            if tensor not in seen and self.order[tensor] <= last:
                cluster = self.cluster_of.get(tensor)
                together = cluster.members if cluster else [tensor]
                seen.update(together)
                pending += (user for member in together for user in self.consumers[member])
        return False

    # 1. Epilogues

    def is_inner_concat(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a concatenation that can be merged into the one that reads it."""
        if tensor not in self.parts or not tensor.has_one_user or tensor in self.outputs:
            return False
        joined = isinstance(tensor.users[0].op, ops.Concat)
        return joined and self.parts[tensor] <= MAX_INNER_PARTS

    def push(self, anchor: Tensor) -> None:
        """Start a cluster at `anchor`, and grow its epilogue."""
        if anchor in self.cluster_of:
            return
        cluster = self.start(anchor)
        if isinstance(anchor.op, ops.Scatter):
            self.refuse_readers(anchor, Unfused.UNFINISHED)
            return
        if isinstance(anchor.op, ops.Fft):
            self.refuse_readers(anchor, Unfused.TO_MEMORY)
            return
        if self.parts.get(anchor, 0) > MAX_PARTS_WITH_EPILOGUE:
            self.refuse_readers(anchor, Unfused.MANY_PARTS)
            return
        # In topological order, so that each op is judged after all that it could depend on.
        met = {*self.consumers[anchor], *self._weighted_sums(anchor)}
        waiting = sorted((self.order[user], user) for user in met)
        while waiting:
            tensor = heapq.heappop(waiting)[1]
            if len(cluster.members) >= self.max_ops:
                self.refuse(tensor, cluster, Unfused.TOO_LARGE)
            elif tensor in self.cluster_of:
                self.refuse(tensor, cluster, Unfused.TAKEN)
            elif (position := self._epilogue_position(cluster, tensor)) is None:
                self.refuse(tensor, cluster, _why_not_epilogue(anchor, tensor))
            elif self._would_transpose(cluster, tensor, position):
                self.refuse(tensor, cluster, Unfused.TRANSPOSE)
            elif self.would_make_cycle(cluster.members, [tensor]):
                self.refuse(tensor, cluster, Unfused.CYCLE)
            else:
                self.add_storable(cluster, tensor, position)
                if isinstance(tensor.op, ops.Copy):
                    self.refuse_readers(tensor, Unfused.COPY)
                else:
                    for user in set(self.consumers[tensor]) - met:
                        heapq.heappush(waiting, (self.order[user], user))
                        met.add(user)
        self._trim(cluster)

    def _weighted_sums(self, anchor: Tensor) -> Iterator[Tensor]:
        """For `sum(g)`, each later `sum(g * y)` that can join it. A norm's gradient needs both."""
        if not isinstance(anchor.op, ops.Reduce):
            return
        for product in self.consumers.get(anchor.operands[0], ()):
            for total in self.consumers[product] if isinstance(product.op, ops.Mul) else ():
                is_later = total.op == anchor.op and self.order[total] > self.order[anchor]
                if is_later and not any(user in self.cluster_of for user in self._after(total)):
                    yield total

    def _after(self, tensor: Tensor) -> Iterator[Tensor]:
        """The ops that depend on `tensor`, as far as any of them can be in a cluster yet."""
        pending, seen = [tensor], {tensor}
        while pending:
            users = {
                u for u in self.consumers[pending.pop()] if self.order[u] <= self.last_clustered
            }
            yield from users - seen
            pending += users - seen
            seen |= users

    def _epilogue_position(self, cluster: Cluster, tensor: Tensor) -> Position | None:
        """The element of `tensor` that needs only what one point of the domain computes."""
        assert cluster.anchor is not None
        first, whole = cluster.anchor.op, indexing.identity(cluster.domain)
        operands = [operand.unview() for operand in tensor.operands]
        inside = [(base, index) for base, index in operands if base in cluster.storable]
        candidates: list[tuple[Position, Position]] = []  # Of the operands, and of `tensor`.
        match tensor.op, first:
            case ops.Reduce(axes=axes) as later, ops.Reduce() if axes == first.axes:
                shape = tensor.operands[0].shape
                if shape == cluster.domain:
                    candidates.append((whole, later.result_position(shape)))
            case ops.Elementwise(), _:
                shape = tensor.shape
                for base, index in inside:
                    if (back := indexing.invert(index, shape, base.shape)) is not None:
                        position = indexing.apply(back, base.shape, cluster.storable[base])
                        candidates.append((position, position))
                # A row's sum may be broadcast back over the row.
                if isinstance(first, ops.Reduce) and shape == cluster.domain:
                    candidates.append((whole, whole))
        for read, position in candidates:
            if not indexing.is_too_complex(position) and all(
                _same_element(base, indexing.apply(index, shape, read), cluster.storable[base])
                for base, index in inside
            ):
                return position
        return None

    def _would_transpose(self, cluster: Cluster, copy: Tensor, position: Position) -> bool:
        """Whether `copy` is a `tj.copy` that would store the kernel's long rows as columns."""
        if cluster.anchor is None or not isinstance(copy.op, ops.Copy):
            return False
        source = copy.operands[0].base
        shared = source in self.outputs or len(self.consumers[source]) > 1
        first = cluster.anchor.op
        if not (isinstance(first, ops.Matmul) or (isinstance(first, ops.Reduce) and shared)):
            return False
        along = cluster.storable[source][-1] if source.rank else None
        if not isinstance(along, dims.Index):
            return False
        stride = indexing.stride(indexing.ravel(position, copy.shape), along) or 0
        return min(dims.estimate(along.extent), dims.estimate(stride)) > MAX_TRANSPOSED

    def _trim(self, cluster: Cluster) -> None:
        """Drop cheap last ops that a following reduction can recompute from stored values."""
        for tensor in reversed(list(cluster.members)):
            users = self.consumers[tensor]
            pullable = len(users) == 1 and isinstance(users[0].op, ops.Reduce | ops.Scan)
            if not pullable or users[0] in self.cluster_of or tensor in self.outputs:
                continue
            sources = [t for t in self.producers[tensor] if t in cluster.members]
            if _is_cheap(tensor) and all(map(self.is_stored, sources)):
                del cluster.members[tensor], cluster.storable[tensor], self.cluster_of[tensor]
                self.refuse(tensor, cluster, Unfused.REDONE)

    # 2. Prologues and plain loops

    def cast_while_packing(self, tensor: Tensor) -> None:
        """Put a cast of a product's right operand into the product's cluster."""
        if not isinstance(tensor.op, ops.Cast) or self.producers[tensor] or tensor in self.outputs:
            return
        source = tensor.operands[0].base
        match self.consumers[tensor]:
            case [user] if isinstance(user.op, ops.Matmul | ops.Conv):
                floats = source.dtype in FLOATS and tensor.dtype in FLOATS
                if floats and user.operands[0].base != tensor:
                    self.add(self.cluster_of[user], tensor, {user.operands[1].unview()[1]})

    def pull(self, tensor: Tensor) -> None:
        """Add `tensor` to a cluster that reads it, or else start a plain loop for it."""
        if tensor in self.cluster_of:
            return
        readers = list(dict.fromkeys(self.cluster_of[user] for user in self.consumers[tensor]))
        private = len(readers) == 1 and tensor not in self.outputs
        self.refuse_readers(tensor, Unfused.SHARED)  # Unless a reader has a reason of its own.
        for cluster in readers:
            positions = self._positions_in(cluster, tensor)
            if isinstance(positions, Unfused):
                self.refuse(tensor, cluster, positions)
            elif self._covers(cluster, tensor, positions):
                if private or not self.would_make_cycle([tensor], cluster.members):
                    self.add_storable(cluster, tensor, positions.pop())
                    return
                self.refuse(tensor, cluster, Unfused.CYCLE)
            elif private and self._worth_inlining(cluster, tensor, positions):
                self.add(cluster, tensor, positions)
                return
            elif private:
                self.refuse(tensor, cluster, Unfused.RECOMPUTED)
        self.start(tensor)

    def _positions_in(self, cluster: Cluster, tensor: Tensor) -> set[Position] | Unfused:
        """Where `cluster` reads `tensor`, or why it has to read it from memory."""
        inlinable = isinstance(tensor.op, ops.Elementwise | ops.Gather)
        if isinstance(tensor.op, ops.Copy) or not (inlinable or self.is_inner_concat(tensor)):
            return Unfused.COPY if inlinable else Unfused.TWO_ANCHORS
        if len(cluster.members) >= self.max_ops:
            return Unfused.TOO_LARGE
        found = set()
        for user in self.readers_in(cluster, tensor):
            has_table = ops.Gather | ops.Update
            takes_prologue = ops.Elementwise | ops.Reduce | ops.Scan | ops.Concat | has_table
            table = user.operands[0].base if isinstance(user.op, has_table) else None
            if not isinstance(user.op, takes_prologue) or table == tensor:
                return Unfused.TABLE if table == tensor else Unfused.FROM_MEMORY
            for position in cluster.members[user]:
                elements = (operand.unview(at) for operand, at in reads(user, position))
                found |= {position for base, position in elements if base == tensor}
        return Unfused.TANGLED if any(map(indexing.is_too_complex, found)) else found

    def _covers(self, cluster: Cluster, tensor: Tensor, positions: set[Position]) -> bool:
        """Whether the cluster's loops meet each element of `tensor` exactly once."""
        stores_a_part = cluster.anchor and isinstance(cluster.anchor.op, ops.Concat | ops.Update)
        if len(positions) > 1 or stores_a_part:
            return False
        (position,) = positions
        if tensor.shape == cluster.domain and position == indexing.identity(cluster.domain):
            return True
        return indexing.invert(position, cluster.domain, tensor.shape) is not None

    def _worth_inlining(self, cluster: Cluster, tensor: Tensor, positions: set[Position]) -> bool:
        """Whether computing `tensor` at `positions` in `cluster` beats storing it."""
        cheap, few = _is_cheap(tensor), len(positions) <= MAX_RECOMPUTATIONS
        if cluster.anchor and isinstance(cluster.anchor.op, ops.Matmul | ops.Conv):
            # In an epilogue, an op like BatchNorm's shift would reload its vectors for each row.
            loads = sum(operand.base.size != 1 for operand in tensor.operands)
            if loads > 1 and dims.estimate(cluster.anchor.size) > dims.estimate(tensor.size) * 16:
                return False
        if isinstance(tensor.op, ops.Concat) or (cheap and few):
            return few
        # An element is computed in the innermost loop that it depends on, once an iteration.
        evaluations = 0
        for position in positions:
            used = {v for v in dims.variables(*position) if isinstance(v, dims.Index)}
            loops = indexing.axes_of(indexing.identity(cluster.domain))
            while loops and loops[-1] not in used:
                loops.pop()
            enclosing = loops if used <= set(loops) else used  # A concat's part has its own loops.
            evaluations += dims.estimate(dims.product(axis.extent for axis in enclosing))
        if cheap:  # Many positions may be different elements, as an unrolled reduction's are.
            few = len(positions) <= MAX_RECOMPUTATIONS**2
            return few and evaluations <= 2 * dims.estimate(tensor.size)
        return evaluations <= dims.estimate(tensor.size)

    # 3. Loops that share a value

    def merge_loops(self, tensor: Tensor) -> None:
        for user in self.consumers[tensor]:
            first, second = self.cluster_of[tensor], self.cluster_of[user]
            if first is not second and self._can_merge(first, second):
                first.storable |= second.storable
                for member, positions in second.members.items():
                    self.add(first, member, positions)

    def _can_merge(self, first: Cluster, second: Cluster) -> bool:
        if first.anchor or second.anchor or first.domain != second.domain:
            return False
        if len(first.members) + len(second.members) > self.max_ops:
            return False
        for tensor, storable in first.storable.items():
            if self.readers_in(second, tensor):
                positions = self._positions_in(second, tensor)
                if isinstance(positions, Unfused):
                    return False
                if not all(_same_element(tensor, p, storable) for p in positions):
                    return False
        return not self.would_make_cycle(first.members, second.members)

    # The order of the launches

    def schedule(self) -> list[tuple[Cluster, dict[Tensor, Position]]]:
        """Each cluster and what it stores, in topological and otherwise in the source's order."""

        # A cluster is numbered by its last op. Not by a copy to an output, as those all come last,
        # and the cluster's operands would be kept until then.
        def last_op(cluster: Cluster) -> int:
            work = [m for m in cluster.members if not isinstance(m.op, ops.Copy)]
            return max(self.order[m] for m in work or cluster.members)

        number = {cluster: last_op(cluster) for cluster in set(self.cluster_of.values())}
        sorter: TopologicalSorter[Cluster] = TopologicalSorter()
        for cluster in number:
            needs = {self.cluster_of[p] for m in cluster.members for p in self.producers[m]}
            sorter.add(cluster, *needs - {cluster})
        sorter.prepare()  # It raises if fusion has made a cycle.
        ready: list[tuple[int, Cluster]] = []
        launches = []
        while sorter.is_active():
            for cluster in sorter.get_ready():
                heapq.heappush(ready, (number[cluster], cluster))
            _, cluster = heapq.heappop(ready)
            stored = sorted(filter(self.is_stored, cluster.members), key=self.order.__getitem__)
            launches.append((cluster, {tensor: cluster.storable[tensor] for tensor in stored}))
            sorter.done(cluster)
        return launches
