"""Replaces a loop with ops on arrays that have one more axis, along which its counter runs.

    for i in range(n):                            b[:n] = 2 * a[1 : n + 1]
        b[i] = 2 * a[i + 1]             ->        total += a[:n].sum()
        total += a[i]

The result is fused, vectorised and threaded like any other. Inner loops go first, so a whole nest
may become one kernel. Each op then runs for all iterations before the next op runs for any, so no
op may depend on what a later one did in an earlier iteration. The exception is an *accumulation*,
a sum, maximum or minimum whose partial results nothing else reads, which becomes a reduction.
"""

from collections.abc import Hashable, Sequence
from functools import reduce
from operator import add, mul

from tenjit.dialect import Graph, Tensor, control, dims, elementwise, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import ScaleBias
from tenjit.dialect.dims import Call, Dim, Index, Shape, Variable
from tenjit.dialect.groups import is_free
from tenjit.dialect.indexing import Position
from tenjit.dialect.types import FLOATS, widened
from tenjit.passes import Pass
from tenjit.passes.dce import Dce
from tenjit.passes.dependences import Access, Loop, is_always_valid, loops

#: A loop whose count no array bounds is cut into chunks of so many iterations. That bounds the
#: temporaries, and the time until Ctrl-C is seen.
CHUNK = 1 << 16
#: More ops are not vectorised, and more computed ops than the second may not fuse into one kernel.
MAX_OPS, MAX_FUSED = 256, 64

_BATCHABLE = ops.Elementwise | ops.View | ops.Update | ops.Reduce | ops.Sizes | ops.Iota
_KINDS: dict[type, ops.Kind] = {ops.Add: "sum", ops.Max: "max", ops.Min: "min"}


class VectorizeLoops(Pass):
    def run(self, graph: Graph) -> None:
        replaced = False
        for loop in loops(graph):
            if (
                _has_batchable_ops(loop)
                and (plan := _Plan(loop)).is_legal()
                and plan.is_worthwhile()
            ):
                with graph.before(loop.operation):
                    for old, new in zip(loop.results, plan.emit()):
                        old.value.replace_all_uses_with(new.value)
                loop.operation.erase()
                replaced = True
        if replaced:  # A carry that is overwritten whole no longer needs its first value.
            Dce().run(graph)


def _has_batchable_ops(loop: Loop) -> bool:
    operations = loop.operations
    tensors = loop.graph.tensors(operations)
    if loop.count is None or not len(tensors) == len(operations) <= MAX_OPS:
        return False
    for tensor in tensors:
        op = tensor.op
        if not isinstance(op, _BATCHABLE) or isinstance(op, ops.CheckIndex):
            return False
        if loop.counter in dims.variables(*tensor.shape, *getattr(op, "extents", ())):
            return False
        if isinstance(op, ops.Sizes) and loop.counter in op.variables and len(op.values) > 1:
            return False
    return True


def _sizes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class _Plan:
    """Decides whether a loop of batchable ops is vectorised, and how."""

    def __init__(self, loop: Loop) -> None:
        assert loop.count is not None
        self.loop, self.count, self.tensors = loop, loop.count, loop.graph.tensors(loop.operations)
        #: The old value and the kind of each accumulation, by the tensor that is its new value.
        self.accumulations: dict[Tensor, tuple[Tensor, ops.Kind]] = {}
        #: The shape and the index map of each view and update that moves with the counter.
        self.moving = [
            (op.shape if isinstance(op, ops.View) else op.extents, op.index)
            for op in (tensor.op for tensor in self.tensors)
            if isinstance(op, ops.View | ops.Update) and loop.counter in op.variables
        ]
        #: The shapes that, with the counter's axis, are no larger than an array that exists.
        self.dense = {_sizes(shape) for shape, index in self.moving if self._is_dense(shape, index)}

    # Legality

    def is_legal(self) -> bool:
        loop = self.loop
        updates = (tensor for tensor in self.tensors if isinstance(tensor.op, ops.Update))
        if any(loop.carry_of(update) is None for update in updates):
            return False
        return all(
            self._can_distribute(carry)
            if loop.is_in_place(carry)
            else loop.is_dead(carry) or self._accumulates(old, new)
            for carry, (old, new) in enumerate(zip(loop.arguments, loop.yields))
        )

    def _can_distribute(self, carry: int) -> bool:
        loop, accesses = self.loop, self.loop.accesses(carry)
        writes = [access for access in accesses if access.writes]
        chain = [loop.arguments[carry], *(write.version for write in writes)]
        if [t.operands[0] for t in chain[1:]] != chain[:-1] or chain[-1] != loop.yields[carry]:
            return False
        age = {version: number for number, version in enumerate(chain)}

        def is_reordered(write: Access, other: Access) -> bool:
            sees_write = age[other.version] >= age[write.version]
            return loop.may_follow(*((other, write) if sees_write else (write, other)))

        return all(
            not any(is_reordered(write, other) for other in accesses)
            if loop.counter in dims.variables(*write.position)
            else self._accumulates_in_place(write, accesses)
            for write in writes
        )

    def _accumulates_in_place(self, write: Access, accesses: Sequence[Access]) -> bool:
        met = {each for each in accesses if each != write and self.loop.may_meet(write, each)}
        if len(met) != 1 or (old := met.pop()).writes or old.position != write.position:
            return False
        return self._accumulates(old.tensor, write.tensor.operands[1])

    def _accumulates(self, old: Tensor, new: Tensor) -> bool:
        """Whether `new` is an accumulation into `old`, which is then recorded."""
        partial, kinds = {old}, set[ops.Kind]()
        for tensor in self.tensors:
            match tensor.op, [operand in partial for operand in tensor.operands]:
                case ops.Add() | ops.Max() | ops.Min() as op, [True, False] | [False, True]:
                    kinds.add(_KINDS[type(op)])
                case (ops.Sub(), [True, False]) | (ScaleBias(scale=1), [True]):
                    kinds.add("sum")
                case ops.Select(), [False, True, True]:
                    pass
                case _:
                    continue
            partial.add(tensor)
        inside = [tensor.operation for tensor in partial - {old}]
        escapes = [t for t in partial for use in t.value.uses if use.owner.operation not in inside]
        if escapes != [new] or len(kinds) != 1 or old.type != new.type:
            return False
        self.accumulations[new] = old, kinds.pop()
        return widened(new.dtype) == new.dtype  # A half is rounded after each step.

    # Cost

    def _is_dense(self, shape: Shape, index: Position) -> bool:
        """Whether the counter and each axis walk along an axis of the array of their own."""
        axes = {self.loop.counter, *indexing.axes_of(indexing.identity(shape))}
        for entry in index:
            if len(used := dims.variables(entry) & axes) == 1:
                step, rest = dims.divide(entry, *used)
                if isinstance(step, int) and used.isdisjoint(dims.variables(rest)):
                    axes -= used
        return not axes

    def is_worthwhile(self) -> bool:
        """Whether no temporary would be larger than the arrays, and vectors can be loaded whole."""
        computed = [t for t in self.tensors if not is_free(t) and not isinstance(t.op, ops.Update)]
        kernels: dict[Tensor, set[Hashable]] = {t: set() for t in self.tensors}
        for tensor in reversed(self.tensors):
            if isinstance(tensor.op, ops.Update | ops.Reduce) or tensor in self.accumulations:
                kernels[tensor] = {tensor}
            for operand in filter(kernels.__contains__, tensor.operands):
                kernels[operand] |= kernels[tensor]

        def is_stored(tensor: Tensor) -> bool:
            viewed = any(isinstance(user.op, ops.View) for user in tensor.users)
            shared = len(kernels[tensor]) > 1 or len(computed) > MAX_FUSED
            return viewed or shared or isinstance(tensor.op, ops.Reduce)

        fits = all(_sizes(t.shape) in {(), *self.dense} for t in computed if is_stored(t))
        return fits and bool(self.dense or not self.moving)

    def _needs_guard(self) -> bool:
        """Whether, if there is no iteration, something might be read that only one may read.

        A kernel without results does not run. But a reduction does, and so does a snapshot.
        """
        loop = self.loop
        moves = {t for t in self.tensors if t.op and loop.counter in t.op.variables}
        fixed = (t for t in self.tensors if is_free(t) and t not in moves)
        read = (t for t in fixed if self.accumulations or loop.carry_of(t.base) is not None)
        return not loop.always_runs and not all(map(is_always_valid, read))

    def emit(self) -> list[Tensor]:
        """Build the ops that take the place of the loop, and return its results."""
        graph, firsts, count = self.loop.graph, self.loop.firsts, self.count

        def batch(start: Dim, length: Dim, carries: Sequence[Tensor]) -> list[Tensor]:
            return _Batch(self, start, length, carries).results()

        def chunk(start: Dim, carries: list[Tensor]) -> list[Tensor]:
            return batch(start, dims.minimum(dims.maximum(count - start, 0), CHUNK), carries)

        def whole() -> list[Tensor]:
            return batch(0, dims.maximum(count, 0), firsts)

        if not self.dense and not dims.is_nonnegative(CHUNK - count):
            return control.for_range(graph, (0, count, CHUNK), chunk, firsts)
        if self._needs_guard():
            return control.branch(fn.sizes(graph, [count]) > 0, whole, lambda: firsts)
        return whole()


class _Batch:
    """Builds a loop's body for `length` iterations from `start` on, along a new first axis."""

    def __init__(self, plan: _Plan, start: Dim, length: Dim, carries: Sequence[Tensor]) -> None:
        self.plan, self.loop, self.graph = plan, plan.loop, plan.loop.graph
        self.start, self.length = start, length
        #: The new form of each tensor of the body: without the new axis, or else with it.
        self.plain: dict[Tensor, Tensor] = dict(zip(self.loop.arguments, carries))
        self.batched: dict[Tensor, Tensor] = {}
        self.own = set(plan.tensors)
        # An iteration's share of an accumulation is what it would make of the neutral element.
        for old, kind in plan.accumulations.values():
            is_float_sum = kind == "sum" and old.dtype in FLOATS
            neutral = old.like(-0.0 if is_float_sum else ops.Reduce(kind, ()).neutral(old.dtype))
            self.batched[old] = neutral.broadcast_to((length, *old.shape))

    def results(self) -> list[Tensor]:
        loop, results = self.loop, []
        for tensor in self.plan.tensors:
            if isinstance(tensor.op, ops.Update):
                self.plain[tensor] = self._update(tensor, tensor.op)
            elif not is_free(tensor):
                self._operand(tensor, tensor.shape)
        for carry, (old, new) in enumerate(zip(loop.arguments, loop.yields)):
            if loop.is_in_place(carry) or loop.is_dead(carry):
                results.append(self.plain[new if loop.is_in_place(carry) else old])
            else:
                results.append(self._accumulated(self.plain[old], new))
        return results

    def _accumulated(self, old: Tensor, new: Tensor) -> Tensor:
        kind = self.plan.accumulations[new][1]
        total = fn.reduce(self.batched[new], kind, [0])
        return elementwise(ops.Reduce(kind, ()).combiner, old, total)

    def _update(self, update: Tensor, op: ops.Update) -> Tensor:
        x, values = self.plain[update.operands[0]], update.operands[1]
        if values in self.plan.accumulations:
            return fn.update_at(
                x, op.index, self._accumulated(x.view(op.extents, op.index), values)
            )
        return fn.update_at(x, self._index(op.extents, op.index), self._operand(values, op.extents))

    def _index(self, shape: Shape, index: Position) -> Position:
        """An index map over `shape`, as one over the new axis and `shape`."""
        lane, *rest = indexing.identity((self.length, *shape))
        pairs = zip(indexing.identity(shape), rest)
        values: dict[Variable, Dim] = {old: new for old, new in pairs if isinstance(old, Index)}
        values[self.loop.counter] = self.start + lane
        return tuple(dims.substitute(entry, values) for entry in index)

    def _operand(self, tensor: Tensor, shape: Shape) -> Tensor:
        """`tensor`, which has `shape` or is a scalar, with the new axis and then `shape`."""
        whole = (self.length, *shape)
        base, index = (tensor, indexing.identity(tensor.shape))
        if tensor not in self.batched:
            base, index = tensor.unview()
        index = self._index(tensor.shape, index)
        if base not in self.batched and (base in self.plain or base not in self.own):
            return self.plain.get(base, base).view(whole, index)
        if base not in self.batched:
            self.batched[base] = self._compute(base)
        return self.batched[base].view(whole, (indexing.identity(whole)[0], *index))

    def _compute(self, tensor: Tensor) -> Tensor:
        graph, whole = self.graph, (self.length, *tensor.shape)
        match tensor.op:
            case ops.Sizes(values=[value]) if self.loop.counter in dims.variables(value):
                return self._number(value).unsqueeze(1)
            case ops.Sizes() | ops.Iota() as op:
                return graph.emit(op).broadcast_to(whole)
            case ops.Reduce(kind=kind, axes=axes):
                (x,) = tensor.operands
                return fn.reduce(self._operand(x, x.shape), kind, [axis + 1 for axis in axes])
        assert tensor.op is not None
        return graph.emit(tensor.op, *(self._operand(x, tensor.shape) for x in tensor.operands))

    def _number(self, dim: Dim) -> Tensor:
        """The value of a symbolic integer in each iteration."""
        if self.loop.counter not in dims.variables(dim):
            return fn.sizes(self.graph, [dim]).view((self.length,), (0,))
        if dim == self.loop.counter:
            return fn.iota(self.graph, self.length) + self._number(self.start)
        if not isinstance(dim, Call):
            factors: list[Shape] = [(*atoms, scale) for atoms, scale in dims.terms(dim).items()]
            return reduce(add, (reduce(mul, map(self._number, each)) for each in factors))
        args = list(map(self._number, dim.args))
        match dim.function:
            case "min" | "max":
                return reduce(fn.minimum if dim.function == "min" else fn.maximum, args)
            case "broadcast":
                return reduce(lambda x, y: fn.where(x.equal(1), y, x), args)
        rest = fn.modulo(*args)
        return rest if dim.function == "mod" else (args[0] - rest) / args[1]
