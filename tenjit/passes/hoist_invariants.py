"""Loop-invariant code motion, for ops and for the checks of indices.

A check that only gets harder to pass as the counter grows, or only easier, is made once before the
loop, for the last or the first iteration. An op leaves a loop that may never run only if it cannot
fail or read out of bounds.
"""

import re

from mlir import ir

from tenjit.dialect import Graph, Tensor, dims, ops
from tenjit.dialect.dims import Call, Dim, Variable
from tenjit.dialect.groups import is_free
from tenjit.dialect.slots import SMALL
from tenjit.passes import Pass
from tenjit.passes.dependences import Loop, is_always_valid, loops
from tenjit.passes.matching import unbroadcast

#: The ops that no requirement guards, apart from a view's.
_TOTAL = (
    ops.Elementwise | ops.View | ops.Iota | ops.Sizes | ops.Gather | ops.Concat
    | ops.Reduce | ops.Scan | ops.Matmul
)  # fmt: skip


class HoistInvariants(Pass):
    def run(self, graph: Graph) -> None:
        for loop in loops(graph):
            # The program's own assertion is the error to report, if it fails before another.
            if not any("asserted" in op.attributes for op in graph.operations(loop.body)):
                for operation in loop.operations if loop.count is not None else ():
                    if operation.name == "tj.require":
                        _hoist_check(loop, operation)
            _hoist_ops(loop)


def _hoist_check(loop: Loop, operation: ir.Operation) -> None:
    graph, counter, op = loop.graph, loop.counter, loop.graph.codec.decode_op(operation)
    assert isinstance(op, ops.Require) and loop.count is not None
    if not op.variables.isdisjoint(loop.varying - {counter}):
        return
    iterations = dims.maximum(loop.count, 0)
    if counter not in op.variables:
        checks = [(op.zero * dims.minimum(iterations, 1), dims.total([]))]
    else:
        is_max = isinstance(op.zero, Call) and op.zero.function == "max"
        parts = op.zero.args if is_max else (op.zero,)  # type: ignore[union-attr]
        slopes = [_slope(part, counter) for part in parts]
        if None in slopes or not dims.is_nonnegative(op.zero):
            return
        ends = [loop.count - 1 if slope == 1 else 0 for slope in slopes]
        worst = (dims.substitute(part, {counter: end}) for part, end in zip(parts, ends))
        checks = list(zip((dims.minimum(dims.maximum(n, 0), iterations) for n in worst), ends))
    with graph.before(loop.operation):
        for zero, end in dict.fromkeys(checks):
            if zero != 0:
                text = str(end) if isinstance(end, int | Variable) else f"({end})"
                message = re.sub(rf"\b{counter}\b", text, op.message)
                graph.create(ops.Require(zero, message), ()).location = operation.location
    operation.erase()


def _slope(dim: Dim, counter: Variable) -> int | None:
    """1 if `dim` never falls as `counter` grows, -1 if it never rises, 0 if both, or else None."""
    slopes: set[int | None] = set()
    for monomial, scale in dims.terms(dim).items():
        moving = [atom for atom in monomial if counter in atom.variables]
        match moving:
            case []:
                continue
            case [Variable()]:
                inner: list[int | None] = [1]
            case [Call(function="min" | "max", args=args)]:
                inner = [_slope(arg, counter) for arg in args]
            case [Call(function="floordiv", args=(a, b))] if counter not in dims.variables(b):
                inner = [_slope(a, counter)]
            case _:
                return None
        if not all(dims.is_nonnegative(atom) for atom in monomial if atom not in moving):
            return None
        slopes.update(slope and slope * (1 if scale > 0 else -1) for slope in inner if slope != 0)
    return None if len(slopes) > 1 else next(iter(slopes), 0)


def _hoist_ops(loop: Loop) -> None:
    graph, operations = loop.graph, loop.operations
    is_checked = loop.always_runs and all(
        op.name != "tj.require" for op in graph.operations(loop.body)
    )
    varying, invariant = set(loop.arguments), []
    for tensor in graph.tensors(operations):
        op = tensor.op
        stays = (
            op is None or isinstance(op, ops.Rebind) or not op.variables.isdisjoint(loop.varying)
        )
        if stays or not varying.isdisjoint(tensor.operands) or not (is_checked or _is_safe(tensor)):
            varying.add(tensor)
        else:
            invariant.append(tensor)
    hoisted: set[Tensor] = set()
    for tensor in reversed(invariant):
        if _is_worth_storing(tensor) or not hoisted.isdisjoint(tensor.users):
            hoisted.add(tensor)
    for tensor in filter(hoisted.__contains__, invariant):
        tensor.operation.move_before(loop.operation)


def _is_safe(tensor: Tensor) -> bool:
    is_total = isinstance(tensor.op, _TOTAL) and not isinstance(tensor.op, ops.CheckIndex)
    return is_total and is_always_valid(tensor)


def _is_worth_storing(tensor: Tensor) -> bool:
    """Whether loading `tensor` beats computing it again in the kernel that reads it."""
    op = tensor.op
    if not isinstance(op, ops.Elementwise) or not op.cheap or isinstance(op, ops.Copy):
        return not is_free(tensor)
    shapes = (unbroadcast([x], x.shape)[0] for x in tensor.operands)
    return tensor.size in range(SMALL + 1) or sum(shape == tensor.shape for shape in shapes) > 1
