"""If-conversion: in a loop, computes both sides of a small branch and selects the results.

The loop may then be vectorised. An update on one side becomes an update on both, which otherwise
stores what was there. In a recurrence through an array, a predicted branch is faster, and stays.
"""

from collections.abc import Callable

from mlir import ir

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.groups import forwarded_operands, is_free
from tenjit.dialect.module import blocks_of, condition_of, defined_symbols, terminator_of
from tenjit.dialect.types import BOOL, INT64
from tenjit.passes import Pass
from tenjit.passes.cse import Cse
from tenjit.passes.dce import Dce
from tenjit.passes.dependences import is_always_valid, loops

#: The most ops that are computed on both sides together.
MAX_OPS = 16

#: Builds a result of the branch, given the condition.
Merge = Callable[[Tensor], Tensor]


class SpeculateBranches(Pass):
    def run(self, graph: Graph) -> None:
        # A branch round another has its turn once what the inner one left behind has been erased.
        while sum(_convert(graph, branch) for branch in _candidates(graph)):
            Cse().run(graph)
            Dce().run(graph)


def _candidates(graph: Graph) -> list[ir.Operation]:
    """The innermost branches of the innermost loops that have no recurrence through an array."""
    found: list[ir.Operation] = []
    for loop in loops(graph):
        nested = [operation for operation in graph.operations(loop.body) if operation.regions]
        if loop.count is None or {operation.name for operation in nested} != {"scf.if"}:
            continue
        carries = filter(loop.is_in_place, range(len(loop.arguments)))
        writes = (access for carry in carries for access in loop.accesses(carry) if access.writes)
        moving = [write for write in writes if loop.counter in dims.variables(*write.position)]
        if loop.are_independent(moving):
            found += (op for op in nested if not any(map(_has_branch, blocks_of(op))))
    return found


def _has_branch(block: ir.Block) -> bool:
    return any(op.operation.regions for op in block.operations)


def _convert(graph: Graph, branch: ir.Operation) -> bool:
    sides = blocks_of(branch)
    operations = [operation for side in sides for operation in graph.operations(side)]
    tensors = graph.tensors(operations)
    if len(tensors) != len(operations) or not all(map(_is_cheap_and_safe, tensors)):
        return False
    pairs = zip(*(forwarded_operands(graph, terminator_of(side)) for side in sides))
    merges = [_merge(branch, *pair) for pair in pairs]
    if not all(merges) or sum(not is_free(tensor) for tensor in tensors) > MAX_OPS:
        return False
    for operation in operations:
        operation.move_before(branch)
    with graph.before(branch):
        condition = _condition(graph, branch)
        for result, merge in zip(graph.tensors([branch]), filter(None, merges), strict=True):
            result.value.replace_all_uses_with(merge(condition).value)
    branch.erase()
    return True


def _is_cheap_and_safe(tensor: Tensor) -> bool:
    match tensor.op:
        case ops.Update(extents=extents):
            return dims.product(extents) == 1 and is_always_valid(tensor)
        case ops.CheckIndex():
            return False
        case ops.Elementwise() as op:
            return tensor.size == 1 and (op.cheap or isinstance(op, ops.Div))
    return is_free(tensor) and is_always_valid(tensor)


def _merge(branch: ir.Operation, then: Tensor, otherwise: Tensor) -> Merge | None:
    """None if selecting between the two would cost more than an element or a few."""
    if then == otherwise:
        return lambda _: then
    if then.size == 1 == otherwise.size:
        return lambda condition: fn.where(condition, then, otherwise)
    for update in then, otherwise:
        if not isinstance(op := update.op, ops.Update) or update.operation.parent != branch:
            continue
        before = [x.operands[0] if x.op == op else x for x in (then, otherwise)]
        if (earlier := _merge(branch, *before)) is None:
            return None

        def merged(condition: Tensor, op: ops.Update = op, earlier: Merge = earlier) -> Tensor:
            sides = then, otherwise
            values = (x.operands[1] if x.op == op else x.view(op.extents, op.index) for x in sides)
            return fn.update_at(earlier(condition), op.index, fn.where(condition, *values))

        return merged
    return None


def _condition(graph: Graph, branch: ir.Operation) -> Tensor:
    """The branch's condition as a bool: the one that was bound, if it comes from data."""
    nonzero = condition_of(graph, branch)
    for bind in (op.operation for op in branch.block.operations if op.operation.name == "tj.bind"):
        if defined_symbols(graph, bind) == [nonzero]:
            flag = Tensor(graph, bind.operands[0])
            flag = flag.operands[0] if flag.op == ops.Cast(INT64) else flag
            return flag.reshape(()).astype(BOOL)
    return fn.sizes(graph, [nonzero]).reshape(()).astype(BOOL)
