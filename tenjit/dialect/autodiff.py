"""Reverse-mode differentiation of `tj`, through branches and loops.

A sweep first finds the *active* tensors, which depend on the variables. It then visits their ops
last first, and has each op's derivative turn the *cotangent* of its result into terms of its
operands' cotangents. The new ops are built at the insertion point, so they can be differentiated in
their turn.

A branch's side or a loop's body is computed again in the backward pass. For that a loop keeps a
*tape*, with each iteration's values of those carries that the derivatives need.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from mlir import ir

from tenjit.dialect import adjoints, control, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.cloning import Cloner
from tenjit.dialect.composites import Composite
from tenjit.dialect.dims import BoundedSymbol, Dim
from tenjit.dialect.graph import Graph, Tensor
from tenjit.dialect.module import (
    CONTROL_FLOW,
    blocks_of,
    condition_of,
    iteration_of,
    sources_of,
    terminator_of,
    trip_count,
)
from tenjit.dialect.types import BOOL, INEXACT, INT64, INTEGERS, widened
from tenjit.dialect.view_adjoint import Sparse
from tenjit.errors import UnsupportedError

#: Derivatives to use in place of some ops' own, each as `Op.derivatives` has them.
Rules: TypeAlias = Mapping[type[ops.Op], Sequence[Callable[..., Tensor | Sparse] | None]]
#: A mark that no variable has. Like any primal, it is gone once the gradients are taken.
_SHAPE_PARAMETER = ops.Primal(-1)


def has_variables(graph: Graph) -> bool:
    """Whether a gradient may pass through what is traced next."""
    return "tj.primal" in graph.op_names


def as_shape_parameter(x: Tensor) -> Tensor:
    """`x`, for a random draw by rejection. A gradient that reaches it is refused: the slope of the
    accepted draw is biased, since `x` also decides which one that is."""
    return x.graph.emit(_SHAPE_PARAMETER, x) if has_variables(x.graph) else x


def vjp(
    function: Callable[..., Sequence[Tensor]],
    primals: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    rules: Rules | None = None,
) -> list[Tensor]:
    """The cotangents of `primals`, given those of the results of `function`. They are computed and
    returned in float32 at least."""
    graph = primals[0].graph
    variables = [graph.emit(ops.Primal(0), x.astype(widened(x.dtype))) for x in primals]
    with captured(graph) as operations:
        results = function(*variables)
    seeds = [
        (y, g.astype(y.dtype).with_shape(y.shape, f"{g.type} is no gradient of {y.type}"))
        for y, g in zip(results, cotangents, strict=True)
    ]
    found = backward(operations, seeds, variables, rules)
    for variable in variables:
        variable.value.replace_all_uses_with(variable.first_operand.value)
        graph.erase(variable)
    return found


def pull_back(function: Callable[[Tensor], Tensor], x: Tensor, g: Tensor) -> Tensor:
    """`vjp` for a function of one tensor with one result."""
    return vjp(lambda x: [function(x)], [x], [g])[0]


def backward(
    operations: Sequence[ir.Operation],
    cotangents: Iterable[tuple[Tensor, Tensor]],
    variables: Sequence[Tensor],
    rules: Rules | None = None,
) -> list[Tensor]:
    """The cotangents of `variables`, given those of some results of `operations`."""
    sweep = _Sweep(variables, rules or {})
    sweep.activate(operations)
    for tensor, g in cotangents:
        sweep.add(tensor, g)
    sweep.run(operations)
    return list(map(sweep.take, variables))


@contextmanager
def captured(graph: Graph) -> Iterator[list[ir.Operation]]:
    """Yield a list, which afterwards holds the ops that were built meanwhile."""
    block, operations = graph.new_block(), list[ir.Operation]()
    with graph.inside(block):
        yield operations
    operations += [op.operation for op in block.operations][:-1]
    holder = block.owner.operation
    for operation in operations:
        operation.move_before(holder)
    holder.erase()


@dataclass
class _Cotangent:
    """A sum of terms. The sparse ones are added last, in place."""

    dense: Tensor | None = None
    sparse: list[Sparse] = field(default_factory=list)
    #: Where this is false, a `select` has dropped the element. Its cotangent is then 0 even where
    #: a derivative is not finite, so `where(x > 0, sqrt(x), 0)` gives no NaN.
    mask: Tensor | None = None

    def added_to(self, total: Tensor) -> Tensor:
        for add in self.sparse:
            total = add(total)
        return total


class _Sweep:
    def __init__(self, variables: Sequence[Tensor], rules: Rules) -> None:
        self.rules = {**adjoints.DERIVATIVES, **rules}
        self.graph, self.active = variables[0].graph, set(variables)
        self.cotangents: dict[Tensor, _Cotangent] = {}

    # Activity

    def activate(self, operations: Iterable[ir.Operation]) -> None:
        for operation in operations:
            if operation.name in CONTROL_FLOW:
                self._activate_regions(operation)
            elif ops.OPS[operation.name].result == "tensor":
                tensor = Tensor(self.graph, operation.result)
                sources = [x for x in tensor.operands if x in self.active]
                if sources and _passes_on(tensor, sources):
                    self.active.add(tensor)

    def _activate_regions(self, operation: ir.Operation) -> None:
        is_loop, results = operation.name == "scf.while", self._tensors(operation.results)
        for block in blocks_of(operation)[is_loop:]:
            *body, terminator = (op.operation for op in block.operations)
            arguments = self._tensors(block.arguments)
            self._forward(self._tensors(operation.operands), arguments)
            self.activate(body)
            while self._forward(self._tensors(terminator.operands), arguments):
                self.activate(body)
            self._forward(arguments if is_loop else self._tensors(terminator.operands), results)

    def _forward(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> bool:
        """Activate each target whose source is active. Returns whether that changed any."""
        new = {b for a, b in zip(sources, targets) if a in self.active and b not in self.active}
        self.active |= new
        return bool(new)

    def _tensors(self, values: Iterable[ir.Value]) -> list[Tensor]:
        return [Tensor(self.graph, value) for value in values]

    def _is_wanted(self, x: Tensor) -> bool:
        return x in self.active and x.dtype in INEXACT

    # Cotangents

    def add(self, x: Tensor, term: Tensor | Sparse, mask: Tensor | None = None) -> None:
        if not self._is_wanted(x):
            return
        is_first, total = x not in self.cotangents, self.cotangents.setdefault(x, _Cotangent())
        if not isinstance(term, Tensor):
            total.sparse.append(term)
        else:
            if term.rank > x.rank:  # A scalar operand of an element-wise op.
                term, mask = fn.reduce(term, "sum", range(term.rank)), None
            total.dense = term if total.dense is None else total.dense + term
        total.mask = mask if is_first else mask and total.mask and mask | total.mask

    def take(self, x: Tensor) -> Tensor:
        """The sum of the terms so far, which are then forgotten."""
        total = self.cotangents.pop(x, _Cotangent())
        return total.added_to(total.dense or fn.full(self.graph, x.shape, 0, x.dtype))

    # The backward pass

    def run(self, operations: Sequence[ir.Operation]) -> None:
        replaced: list[tuple[Tensor, Tensor]] = []
        for operation in reversed(operations):
            results = self._tensors(operation.results)
            if self.cotangents.keys().isdisjoint(results):
                continue
            with self.graph.source(f"gradient of {_source(operation)}"):
                if operation.name == "scf.while":
                    replaced += self._loop(operation)
                elif operation.name == "scf.if":
                    self._branch(operation)
                elif any(x in self.active for x in results[0].operands):
                    self._op(results[0])
        for old, new in replaced:
            old.value.replace_all_uses_with(new.value)

    def _op(self, y: Tensor) -> None:
        op, operands, total = y.op, y.operands, self.cotangents[y]
        if total.dense is None and _is_reshape(y):  # It stays sparse.
            shape = operands[0].shape
            return self.add(
                operands[0], lambda x: total.added_to(x.reshape(y.shape)).reshape(shape)
            )
        g, mask = self.take(y), total.mask if isinstance(op, ops.Elementwise) else None
        rules = self.rules.get(type(op), op.derivatives)
        if op == _SHAPE_PARAMETER:
            raise UnsupportedError(
                f"{_source(y.operation)}: a random draw has no derivative by its shape parameter"
            )
        if expand := adjoints.expansion(op):
            return self._through(partial(expand, y), operands, g, mask)
        if isinstance(op, Composite) and rules is None:
            return self._through(op.expand, operands, g, mask)
        if isinstance(op, Composite) and y.dtype != widened(y.dtype):
            return self._through(partial(_in_float32, op), operands, g, mask)
        if not rules:
            raise UnsupportedError(f"{_source(y.operation)}: {op.name} has no derivative")
        for number, (x, rule) in enumerate(zip(operands, rules)):
            if rule is not None and self._is_wanted(x) and y.size != 0:
                term, kept = rule(g, y, *operands), mask
                if isinstance(op, ops.Select):
                    chosen = operands[0] if number == 1 else ~operands[0]
                    kept = chosen & mask if mask else chosen
                elif mask and isinstance(term, Tensor) and term is not g:
                    term = fn.where(mask, term, 0)
                self.add(x, term, kept)
        return None

    def _through(
        self, expand: Callable[..., Tensor], operands: list[Tensor], g: Tensor, mask: Tensor | None
    ) -> None:
        """Differentiate an op by way of the ops that `expand` traces for it."""
        with captured(self.graph) as operations:
            # A view of an operand could otherwise be composed with one behind it, and bypass it.
            mark = partial(self.graph.emit, ops.Primal(0))
            result = expand(*(mark(x) if self._is_wanted(x) else x for x in operands))
        self.activate(operations)
        self.add(result, g, mask)
        self.run(operations)

    # Control flow

    def _free_variables(self, operation: ir.Operation) -> list[Tensor]:
        """The tensors from outside that the blocks of `operation` use, if they need cotangents."""
        inner = [op for block in blocks_of(operation) for op in self.graph.operations(block)]
        blocks = [block for op in (operation, *inner) for block in blocks_of(op)]
        defined = {x for block in blocks for x in block.arguments}
        defined.update(x for op in inner for x in op.results)
        used = (x for op in (*inner, *map(terminator_of, blocks)) for x in op.operands)
        outside = self._tensors(dict.fromkeys(x for x in used if x not in defined))
        return [x for x in outside if self._is_wanted(x)]

    def _branch(self, branch: ir.Operation) -> None:
        graph, results = self.graph, self._tensors(branch.results)
        given = {n: self.take(y) for n, y in enumerate(results) if y in self.cotangents}
        free = self._free_variables(branch)
        so_far = [(x, self.take(x)) for x in free]

        def side(block: ir.Block) -> list[Tensor]:
            with captured(graph) as operations:
                yielded = Cloner(graph).inline(block)
            own = (y.operands[0] if isinstance(y.op, ops.Rebind) else y for y in yielded)
            seeds = [
                (y, given[n].view(y.shape, indexing.identity(y.shape)))
                for n, y in enumerate(own)
                if n in given
            ]
            return backward(operations, so_far + seeds, free, self.rules)

        holds = fn.sizes(graph, [condition_of(graph, branch)]).astype(BOOL)
        sides = (partial(side, block) for block in blocks_of(branch))
        for x, total in zip(free, control.branch(holds, *sides)):
            self.add(x, total)

    def _loop(self, loop: ir.Operation) -> list[tuple[Tensor, Tensor]]:
        """Returns each result of `loop` with its replacement, if a loop with a tape has that."""
        graph, body, counter = self.graph, blocks_of(loop)[1], iteration_of(self.graph, loop)
        first, results = self._tensors(loop.operands), self._tensors(loop.results)
        if any(isinstance(x.op, ops.Rebind) for x in first):
            raise UnsupportedError(
                f"{_source(loop)}: a loop whose arrays change their shapes has no derivative"
            )
        carried = [n for n, y in enumerate(results) if self._is_wanted(y)]
        free = self._free_variables(loop)
        with graph.before(loop):
            count = _count_iterations(graph, loop)
            blanks = [fn.full(graph, (count, *x.shape), 0, x.dtype) for x in first]
        # Placeholders, until it is known which tapes are needed.
        tapes = [graph.emit(ops.Copy(), blank) for blank in blanks]
        needed: set[ir.Value] = set()

        def undo(number: Dim, totals: list[Tensor]) -> control.Iteration:
            at = (number.extent if isinstance(number, BoundedSymbol) else count) - 1 - number
            state = [tape.view(x.shape, _row(at, x)) for tape, x in zip(tapes, first)]
            with captured(graph) as operations:
                yielded = Cloner(graph, {counter: at}).inline(body, state)
            seeds = zip([*free, *(yielded[n] for n in carried)], totals)
            totals = backward(operations, seeds, [*free, *(state[n] for n in carried)], self.rules)
            needed.update(x.value for x in totals)
            _mark_needed(state[0].operation.block, needed)
            return control.Iteration(totals)

        totals = [*map(self.take, [*free, *(results[n] for n in carried)])]
        totals, _ = control.loop(undo, totals, count)
        for x, total in zip([*free, *(first[n] for n in carried)], totals):
            self.add(x, total)
        if not (taped := [n for n, tape in enumerate(tapes) if tape.value in needed]):
            return []

        def record(at: Dim, carries: list[Tensor]) -> control.Iteration:
            state, earlier = carries[: len(first)], zip(taped, carries[len(first) :])
            written = [fn.update_at(tape, _row(at, state[n]), state[n]) for n, tape in earlier]
            return control.Iteration([*Cloner(graph, {counter: at}).inline(body, state), *written])

        with graph.before(loop):
            last, _ = control.loop(record, [*first, *(blanks[n] for n in taped)], count)
        for n, tape in zip(taped, last[len(first) :]):
            tapes[n].value.replace_all_uses_with(tape.value)
        return list(zip(results, last))


def _passes_on(tensor: Tensor, active: list[Tensor]) -> bool:
    """Whether `tensor` varies with its `active` operands, other than in steps.

    The bits of a float stay active as an integer, so that reading them as a float again is refused,
    and is not taken for a constant.
    """
    op, has_floats = tensor.op, any(x.dtype in INEXACT for x in active)
    if isinstance(op, ops.Bitcast):
        return True
    if tensor.dtype in INTEGERS:
        return not has_floats and not isinstance(op, ops.Argsort | ops.CheckIndex)
    return tensor.dtype in INEXACT and has_floats and op.derivatives != ()


def _is_reshape(y: Tensor) -> bool:
    if not isinstance(y.op, ops.View) or y.size != (x := y.first_operand).size:
        return False
    return indexing.ravel(y.op.index, x.shape) == indexing.ravel(
        indexing.identity(y.shape), y.shape
    )


def _in_float32(op: ops.Op, *operands: Tensor) -> Tensor:
    """A composite of halves rounds only its result, and so does its derivative."""
    wide = (x.astype(widened(x.dtype)) for x in operands)
    return operands[0].graph.emit(op, *wide).astype(operands[0].dtype)


def _source(operation: ir.Operation) -> str:
    return (sources_of(operation.location) or [operation.name])[-1]


def _row(at: Dim, x: Tensor) -> indexing.Position:
    """The index map from `x` to its place on a tape."""
    return at, *indexing.identity(x.shape)


def _count_iterations(graph: Graph, loop: ir.Operation) -> Dim:
    """How often the body of `loop` runs. If the data decides that, a copy of the loop counts."""
    (test, body), most = blocks_of(loop), trip_count(graph, loop)
    condition = condition_of(graph, loop)
    if all(op.name != "tj.bind" for op in graph.operations(test)):
        return dims.maximum(most or 0, 0) * dims.minimum(condition, 1)

    def goes_on(state: Sequence[Tensor]) -> Tensor:
        (cloner := Cloner(graph)).inline(test, state)
        return fn.sizes(graph, [dims.substitute(condition, cloner.sizes)]).astype(BOOL)

    def step(at: Dim, carries: list[Tensor]) -> control.Iteration:
        state = Cloner(graph, {iteration_of(graph, loop): at}).inline(body, carries[1:])
        return control.Iteration([carries[0] + 1, *state], condition=goes_on(state))

    first = [Tensor(graph, value) for value in loop.operands]
    (count, *_), _ = control.loop(step, [graph.constant([0], INT64), *first], most, goes_on(first))
    return control.bind_sizes(count, "a loop has too many iterations")[0]


def _mark_needed(block: ir.Block, needed: set[ir.Value]) -> None:
    """Add to `needed` what its members, and the sizes that `block` binds, are computed from."""
    for operation in reversed([op.operation for op in block.operations]):
        if _has_effect(operation) or not needed.isdisjoint(operation.results):
            needed.update(operation.operands)
            for inner in blocks_of(operation):
                needed.update(terminator_of(inner).operands)
                _mark_needed(inner, needed)


def _has_effect(operation: ir.Operation) -> bool:
    inner = (op.operation for block in blocks_of(operation) for op in block.operations)
    return (
        operation.name == "tj.bind"
        or "asserted" in operation.attributes
        or any(map(_has_effect, inner))
    )
