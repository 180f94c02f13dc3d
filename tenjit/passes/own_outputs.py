"""Gives a buffer of its own to each value that is overwritten or handed on, by inserting copies.

The caller may write to a result, so it must not alias an input, a constant or another result. An
update overwrites its operand, and a loop its first carries, so nothing may read those afterwards.
Where a later op reads only a part of such a value, as in a swap of two rows, a *snapshot* of that
part is all that is copied.

A block *owns* the values that it computes, and a loop's body its arguments. The sides of a branch
also own what is dead after the branch.
"""

from collections.abc import Iterator

from mlir import ir

from tenjit.dialect import Graph, Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Variable
from tenjit.dialect.groups import buffer_of, forwarded_operands, is_free, reads
from tenjit.dialect.indexing import Position
from tenjit.dialect.module import blocks_of, defined_symbols, segments
from tenjit.dialect.slots import SMALL, loop_depth
from tenjit.passes import Pass
from tenjit.passes.matching import unbroadcast

#: An op and the number of one of its operands.
Use = tuple[ir.Operation, int]


class OwnOutputs(Pass):
    def run(self, graph: Graph) -> None:
        _Block(graph, graph.body, set(), set(graph.symbols)).own()


class _Block:
    """Inserts the copies of one block, from its first op to its last."""

    def __init__(
        self, graph: Graph, block: ir.Block, given: set[Tensor], symbols: set[Variable]
    ) -> None:
        """It owns the tensors that it is `given`. `symbols` have their values on entry."""
        self.graph, self.block, self.given, self.symbols = graph, block, given, set(symbols)

    def own(self) -> None:
        # A copy goes in front of the rebinds that precede a loop or a terminator, where it can
        # fuse. That point is kept for each rebind, as a loop's constants may follow the rebinds.
        insert_at, ahead_of = None, {}
        for segment in list(segments(self.block)):
            end = segment.end
            insert_at = end if insert_at is None or segment.operations else insert_at
            self._own_operands(segment.operations)
            if end.name == "tj.rebind":
                ahead_of[Tensor(self.graph, end.result)] = insert_at
                continue
            if end.name == "tj.holds":
                continue
            if end.name == "scf.if":
                wanted = dict.fromkeys(t for side in blocks_of(end) for t in self._wanted(side))
                given = {t for t in wanted if self._owns(t) and self._release(t, end, insert_at)}
                for side in blocks_of(end):
                    _Block(self.graph, side, given, self.symbols).own()
            elif end.name != "scf.condition":
                self._forward(end, insert_at, ahead_of)
            self.symbols.update(defined_symbols(self.graph, end))
            self.symbols |= dims.variables(*(n for t in self.graph.tensors([end]) for n in t.shape))
            if end.name == "scf.while":
                test, body = blocks_of(end)
                _Block(self.graph, test, set(), self.symbols).own()
                arguments = {Tensor(self.graph, argument) for argument in body.arguments}
                _Block(self.graph, body, arguments, self.symbols).own()
            insert_at = None

    def _owns(self, tensor: Tensor) -> bool:
        if tensor.operation is None or tensor.operation.block != self.block:
            return tensor in self.given
        return not is_free(tensor) and not isinstance(tensor.op, ops.Constant | ops.Weight)

    def _wanted(self, block: ir.Block) -> Iterator[Tensor]:
        """The buffers that a side of a branch would like to take over."""
        for operation in (op.operation for op in block.operations):
            if operation.name in ("tj.update", "tj.scatter"):
                yield Tensor(self.graph, operation.operands[0]).base
            elif operation.name in ("scf.while", "scf.yield"):
                yield from map(buffer_of, forwarded_operands(self.graph, operation))
            elif operation.name == "scf.if":
                yield from (t for side in blocks_of(operation) for t in self._wanted(side))

    # What control flow and the function hand on

    def _forward(
        self, end: ir.Operation, insert_at: ir.Operation, ahead_of: dict[Tensor, ir.Operation]
    ) -> None:
        graph, taken = self.graph, set()
        for number in range(len(end.operands)):
            given = Tensor(graph, end.operands[number])
            is_rebound = isinstance(given.op, ops.Rebind)
            tensor = given.operands[0] if is_rebound else given
            base = tensor.base if _keeps_its_buffer(tensor) else tensor
            if end.name == "tj.bind":
                fits = not is_free(base)
            else:
                fits = self._owns(base) and base not in taken
                # A small tensor's buffer cannot grow, and only a kernel writes to the caller's.
                fits &= not (is_rebound and base.size in range(SMALL + 1))
                fits &= end != graph.terminator or not _is_overwritten_buffer(base, graph)
                fits = fits and (end.name != "scf.while" or self._release(base, end, insert_at))
            if not fits:
                sources = tensor.sources
                if not sources and end == graph.terminator:
                    sources = (f"output {graph.output_names[number]!r}",)
                base = self._copy(tensor, ahead_of.get(given, insert_at))
                base.operation.location = graph.location(sources[:1])
                user, slot = (given.operation, 0) if is_rebound else (end, number)
                user.operands[slot] = base.value
            taken.add(base)

    def _copy(self, tensor: Tensor, before: ir.Operation) -> Tensor:
        with self.graph.before(before):
            return self.graph.emit(ops.Copy(), tensor)

    # Updates

    def _own_operands(self, operations: list[ir.Operation]) -> None:
        """Let each update of a segment overwrite its operand, and a scatter in a loop if it can."""
        run: set[Tensor] = set()  # What may be fused into the next update.
        for operation in operations:
            if operation.name == "tj.update":
                self._own_update(Tensor(self.graph, operation.result), run)
                run = set()
                continue
            run.update(self.graph.tensors([operation]))
            if operation.name == "tj.scatter" and loop_depth(operation):
                base = Tensor(self.graph, operation.operands[0]).base
                if self._owns(base):
                    self._release(base, operation, operation)

    def _own_update(self, update: Tensor, run: set[Tensor]) -> None:
        (x, values), operation = update.operands, update.operation
        in_place = x.is_reshape and self._owns(x.base)
        in_place = in_place and self._release(x.base, operation, operation)
        clashes = _clashes(update, run) if in_place else []
        views = [Tensor(self.graph, user.operands[number]) for user, number in clashes]
        if all(_is_much_smaller(_distinct(view), values.size) for view in views):
            for (user, number), view in zip(clashes, views):
                user.operands[number] = self._snapshot(view, user).value
            clashes = []
        if (clashes or not in_place) and self._replace_with_concat(update):
            return
        if clashes:
            operation.operands[1] = self._copy(values, operation).value
        elif not in_place:
            operation.operands[0] = self._copy(x, operation).value

    def _replace_with_concat(self, update: Tensor) -> bool:
        """Where a copy is needed and a box of most elements changes, copy only what is round it."""
        (x, values), op = update.operands, update.op
        assert isinstance(op, ops.Update)
        corner = [at - own for at, own in zip(op.index, indexing.identity(values.shape))]
        is_box = x.rank == values.rank and all(map(_is_fixed, corner))
        if not is_box or _is_much_smaller(values.size, x.size):
            return False
        spans = list(zip(corner, values.shape, x.shape))
        if not all(dims.is_nonnegative(n) for a, b, c in spans for n in (a, c - a - b)):
            return False

        def splice(whole: Tensor, axis: int) -> Tensor:
            if axis == x.rank:
                return values
            start, length, size = spans[axis]
            inner, stop = splice(whole.narrow(axis, start, length), axis + 1), start + length
            parts = whole.narrow(axis, 0, start), inner, whole.narrow(axis, stop, size - stop)
            return fn.concat(parts, axis)

        with self.graph.before(update.operation):
            update.value.replace_all_uses_with(splice(x, 0).value)
        self.graph.erase(update)
        return True

    # Snapshots

    def _release(self, tensor: Tensor, taker: ir.Operation, insert_at: ir.Operation) -> bool:
        """Whether `tensor` is dead once `taker` starts, if need be by taking snapshots."""
        later: dict[Tensor, list[Use]] = {}
        for view, (user, number) in _uses(tensor):
            if self._runs_after(user, taker):
                later.setdefault(view, []).append((user, number))
        parts = {view: self._part_to_keep(view, insert_at) for view in later}
        sizes = (
            _distinct(v) if part is None else dims.product(part[0]) for v, part in parts.items()
        )
        if later and not _is_much_smaller(dims.total(sizes), tensor.size):
            return False
        for view, uses in later.items():
            if (part := parts[view]) is None:
                snapshot = self._snapshot(view, insert_at)
            else:
                shape, index, position = part
                with self.graph.before(insert_at):
                    kept = self.graph.emit(ops.Copy(), tensor.view(shape, index))
                with self.graph.before(view.operation):
                    snapshot = kept.view(view.shape, position)
            for user, number in uses:
                user.operands[number] = snapshot.value
        return True

    def _runs_after(self, user: ir.Operation, taker: ir.Operation) -> bool:
        """Whether `user` may run once `taker` has overwritten something. A branch's sides see to
        their own order, and what lies outside this block is the business of those round it."""
        outer = _ancestor_in(self.block, user)
        if outer is None or outer == taker:
            return outer is not None and user != taker and taker.name == "scf.while"
        return bool(taker.is_before_in_block(outer))

    def _part_to_keep(
        self, view: Tensor, insert_at: ir.Operation
    ) -> tuple[dims.Shape, Position, Position] | None:
        """None if `view` itself can be copied at `insert_at`. Otherwise the shape and the index map
        of a part of its base that can, and the view's index map into that part."""
        outer = _ancestor_in(self.block, view.operation) if view != view.base else None
        if outer is None or outer.is_before_in_block(insert_at):
            return None
        base, index = view.unview()
        known = [dims.variables(entry) <= self.symbols for entry in index]
        # The view's own checks come later, so these positions are clamped.
        shape = tuple(dims.minimum(n, 1) if k else n for n, k in zip(base.shape, known))
        clamped = (dims.minimum(dims.maximum(at, 0), n - 1) for at, n in zip(index, base.shape))
        kept = tuple(at if k else i for at, i, k in zip(clamped, indexing.identity(shape), known))
        return shape, kept, tuple(0 if k else at for at, k in zip(index, known))

    def _snapshot(self, view: Tensor, before: ir.Operation) -> Tensor:
        shape, (read,) = unbroadcast([view], view.shape)
        with self.graph.before(before):
            return self.graph.emit(ops.Copy(), read.over(shape)).broadcast_to(view.shape)


def _keeps_its_buffer(tensor: Tensor) -> bool:
    """Whether `tensor` is a reshape of a value that no copy could fuse with."""
    return isinstance(tensor.base.op, ops.Scatter | ops.Update | None) and tensor.is_reshape


def _is_overwritten_buffer(tensor: Tensor, graph: Graph) -> bool:
    """Whether the caller allocates this output, and it is in the buffer of an earlier value."""
    is_callers = dims.variables(*tensor.shape) <= set(graph.symbols)
    return is_callers and isinstance(tensor.op, ops.Update | None)


def _is_fixed(entry: Dim) -> bool:
    return not any(isinstance(variable, dims.Index) for variable in dims.variables(entry))


def _is_much_smaller(part: Dim, whole: Dim) -> bool:
    return 2 * dims.estimate(part) <= dims.estimate(whole)


def _distinct(view: Tensor) -> Dim:
    """How many elements a view has, less those that it repeats by broadcasting."""
    return dims.product(unbroadcast([view], view.shape)[0])


def _uses(tensor: Tensor) -> Iterator[tuple[Tensor, Use]]:
    """Each use of `tensor` or of a view of it by an op that is no view, with what it uses."""
    for use in tensor.value.uses:
        user = use.owner.operation
        if user.name == "tj.view":
            yield from _uses(Tensor(tensor.graph, user.result))
        else:
            yield tensor, (user, use.operand_number)


def _ancestor_in(block: ir.Block, operation: ir.Operation) -> ir.Operation | None:
    """The op of `block` that is or holds `operation`."""
    while operation.name != "func.func":
        if operation.block == block:
            return operation
        operation = operation.parent
    return None


def _clashes(update: Tensor, run: set[Tensor]) -> list[Use]:
    """The operands through which the update's kernel might read an element that it has already
    overwritten. Fusion may pull any op of `run` into that kernel."""
    (x, values), op = update.operands, update.op
    assert isinstance(op, ops.Update)
    if values.size == 1:
        return []
    base, written = x.unview(op.index)
    own = indexing.identity(values.shape)
    other = {axis: dims.Index(axis.name + "w", axis.extent) for axis in indexing.axes_of(own)}
    anywhere = [dims.substitute(entry, other) for entry in written]  # type: ignore[arg-type]
    found: list[Use] = []
    pending, seen = [((update.operation, 1), values, own)], set()
    while pending:
        use, operand, position = pending.pop()
        tensor, at = operand.unview(position)
        if tensor == base:
            if at != written and not indexing.are_apart(at, anywhere) and use not in found:
                found.append(use)
        elif tensor in run and _may_fuse(tensor) and (tensor, at) not in seen:
            seen.add((tensor, at))
            needs = enumerate(reads(tensor, at))
            pending += [((tensor.operation, number), *need) for number, need in needs]
    return found


def _may_fuse(tensor: Tensor) -> bool:
    return isinstance(tensor.op, ops.Elementwise | ops.Gather) and tensor.op != ops.Copy()
