"""Control flow, Python's arithmetic on symbolic numbers, and assertions.

A subgraph of a higher-order op arrives as a function that traces it. A symbolic int is a `Dim`, a
symbolic bool is a `Dim` that is 0 or 1, and a symbolic float is a float64 tensor of rank 0.
"""

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch._higher_order_ops.while_loop import while_loop_stack_output_op

from tenjit.dialect import Tensor, control, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Expr
from tenjit.dialect.types import BOOL, FLOAT64, INT64
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import ensure
from tenjit.frontends.decompositions.arithmetic import COMPARISONS, floor_divide, truncate
from tenjit.frontends.torch.registry import Node, Scalar, aten, python
from tenjit.frontends.torch.values import expression

Subgraph: TypeAlias = Callable[..., Any]

higher_order = torch.ops.higher_order

python(higher_order.wrap_with_set_grad_enabled)(lambda enabled, body, *operands: body(*operands))
# If autocast is enabled, decomposition has already made the casts explicit.
python(higher_order.wrap_with_autocast)(lambda device, dtype, on, cache, body, *xs: body(*xs))


def _tensors(values: Sequence[Scalar], node: Node) -> list[Tensor]:
    """`values` with each int as a tensor, since branches and loops carry only tensors."""
    return [value if isinstance(value, Tensor) else node.tensor(value, INT64) for value in values]


def _restored(tensors: Sequence[Tensor], examples: Sequence[Any], node: Node) -> list[Scalar]:
    """The inverse of `_tensors`: each of `tensors` whose example is an int becomes a `Dim`."""
    return [
        x if isinstance(example, Tensor | torch.Tensor) else node.sizes.bind(x, None, "an int")
        for x, example in zip(tensors, examples)
    ]


@python(higher_order.cond)
def cond(
    condition: Scalar, then: Subgraph, otherwise: Subgraph, operands: Any, *, node: Node
) -> Any:
    results = control.branch(
        node.tensor(condition, BOOL).reshape(()),
        lambda: _tensors(then(*operands), node),
        lambda: _tensors(otherwise(*operands), node),
    )
    return _restored(results, node.source.meta["val"], node)


@python(higher_order.while_loop, while_loop_stack_output_op)
def while_loop(
    test: Subgraph, body: Subgraph, first: Any, others: Any, *, node: Node
) -> Sequence[Scalar]:
    """A loop that returns its last values, or in autograd's variant a stack of them. The stack has
    the values after each iteration, or the initial ones if the loop never runs."""
    stacks = node.source.target is while_loop_stack_output_op

    def continues(values: Sequence[Scalar]) -> Tensor:
        return node.tensor(test(*values, *others), BOOL).reshape(())

    def iteration(_: Dim, carries: list[Tensor]) -> control.Iteration:
        values = body(*_restored(carries, first, node), *others)
        following = _tensors(values, node)
        return control.Iteration(following, following * stacks, continues(values))

    start = _tensors(first, node)
    last, stacked = control.loop(iteration, start, condition=continues(first))
    if not stacks:
        return _restored(last, first, node)
    joined = [fn.concat([x.unsqueeze(0), rows], 0) for x, rows in zip(start, stacked)]
    return [x.slice(0, dims.minimum(x.shape[0] - 1, 1), None) for x in joined]


@python(higher_order.scan)
def scan(body: Subgraph, first: Any, rows: Sequence[Tensor], others: Any) -> list[Tensor]:
    def iteration(number: Dim, carries: list[Tensor]) -> control.Iteration:
        results = body(*carries, *(x.narrow(0, number, 1).squeeze(0) for x in rows), *others)
        return control.Iteration(results[: len(first)], results[len(first) :])

    last, stacked = control.loop(iteration, first, rows[0].shape[0], graph=rows[0].graph)
    return [*last, *stacked]


python(higher_order.map_impl)(lambda body, rows, others: scan(body, [], rows, others))


# Symbolic numbers


@python(operator.getitem)
def getitem(results: Any, number: int, *, node: Node) -> Any:
    """One of an op's results. A definition may leave out the results that nothing reads."""
    result = results[number] if number < len(results) else None
    if result is None and node.source.users and node.source.meta.get("val") is not None:
        raise UnsupportedError(f"result {number} of {node.source.args[0]} is not computed")
    return result


aten("sym_size.int")(lambda x, dim: x.shape[dim])
aten("sym_numel")(lambda x: x.size)
aten("sym_stride.int sym_storage_offset")(lambda *, node: node.sizes.dim(node.example))


@aten("item _local_scalar_dense")
def item(x: Tensor, *, node: Node) -> Scalar:
    if isinstance(node.example, bool | int | float):
        return node.example
    if isinstance(node.example, torch.SymFloat):
        return x.reshape(()).astype(FLOAT64)
    if isinstance(node.example, torch.SymBool):
        return control.bind_sizes(x.astype(BOOL).astype(INT64).reshape((1,)), "")[0]
    return node.sizes.bind(x, expression(node.example), f"the value of {node.source.name!r}")


def _differs(a: Dim, b: Dim) -> Dim:
    return dims.minimum(dims.maximum(a - b, b - a, 0), 1)


def _by_sign(divide: Callable[[Dim, Dim], Dim], flips: bool) -> Callable[[Dim, Dim], Dim | None]:
    """Extend `divide`, which needs a positive divisor, to divisors of either sign."""

    def rule(a: Dim, b: Dim) -> Dim | None:
        sign = 1 - 2 * dims.is_negative(b)
        return divide(a * sign, dims.maximum(b, -b)) * (sign if flips else 1)

    return rule


def _power(a: Dim, b: Dim) -> Dim | None:
    return dims.product([a] * b) if isinstance(b, int) and b >= 0 else None


def _on_bools(rule: Callable[[Dim, Dim], Dim], *operands: Dim) -> Dim | None:
    are_bits = all(dims.is_nonnegative(n) and dims.is_nonnegative(1 - n) for n in operands)
    return rule(*operands) if are_bits else None


#: For each function, its rule on `Dim`s and its rule on tensors. None means that there is no rule.
_RULES: dict[Any, tuple[Callable[..., Dim | None] | None, Callable[..., Tensor] | None]] = {
    operator.add: (operator.add, operator.add),
    operator.sub: (operator.sub, operator.sub),
    operator.mul: (operator.mul, operator.mul),
    operator.neg: (operator.neg, operator.neg),
    operator.pos: (lambda a: a, lambda x: x),
    operator.abs: (lambda a: dims.maximum(a, -a), abs),
    operator.floordiv: (_by_sign(dims.floordiv, flips=False), floor_divide),
    operator.mod: (_by_sign(dims.mod, flips=True), fn.modulo),
    operator.truediv: (None, operator.truediv),
    operator.pow: (_power, fn.power),
    operator.lshift: (None, partial(elementwise, ops.ShiftLeft())),
    operator.rshift: (None, partial(elementwise, ops.ShiftRight())),
    operator.eq: (lambda a, b: 1 - _differs(a, b), COMPARISONS["eq"]),
    operator.ne: (_differs, COMPARISONS["ne"]),
    operator.lt: (lambda a, b: dims.is_negative(a - b), operator.lt),
    operator.le: (lambda a, b: dims.is_negative(a - b - 1), operator.le),
    operator.gt: (lambda a, b: dims.is_negative(b - a), operator.gt),
    operator.ge: (lambda a, b: dims.is_negative(b - a - 1), operator.ge),
    operator.and_: (partial(_on_bools, dims.minimum), operator.and_),
    operator.or_: (partial(_on_bools, dims.maximum), operator.or_),
    operator.not_: (lambda a: 1 - _differs(a, 0), None),
    torch.sym_not: (lambda a: 1 - a, None),
    torch.sym_ite: (lambda c, a, b: b + c * (a - b), lambda c, x, y: fn.where(c > 0, x, y)),
    torch.sym_max: (dims.maximum, fn.maximum),
    torch.sym_min: (dims.minimum, fn.minimum),
    torch.sym_float: (None, lambda x: x),
    torch.sym_int: (lambda a: a, truncate),
    torch._sym_sqrt: (None, fn.sqrt),  # type: ignore[attr-defined]
    math.sqrt: (None, fn.sqrt),
    math.pow: (None, fn.power),
    math.trunc: (lambda a: a, truncate),
    math.floor: (lambda a: a, fn.floor),
    math.ceil: (lambda a: a, fn.ceil),
    builtins.round: (lambda a: a, partial(elementwise, ops.Round())),
}


@python(*_RULES)
def arithmetic(*operands: Any, node: Node) -> Scalar:
    """Apply a Python function to `Dim`s if it can be, and otherwise to tensors of rank 0."""
    on_dims, on_tensors = _RULES[node.source.target]
    is_float = isinstance(node.example, float | torch.SymFloat)
    all_ints = not is_float and all(isinstance(operand, int | Expr) for operand in operands)
    if all_ints and on_dims and (result := on_dims(*operands)) is not None:
        return result
    if on_tensors is None or (node.source.target is builtins.round and len(operands) > 1):
        raise UnsupportedError("it does not apply to these numbers")
    dtype = INT64 if all_ints else FLOAT64
    value = on_tensors(*(node.tensor(operand, dtype) for operand in operands))
    return value if is_float else item(value, node=node)


python(torch.sym_sum)(lambda *terms: dims.total(torch.utils._pytree.tree_leaves(terms)))


@aten("_assert_scalar")
def assert_scalar(condition: Dim, message: str, *, node: Node) -> None:
    node.graph.require(1 - condition, message)


@aten("_assert_async _assert_async.msg")
def assert_tensor(condition: Tensor, message: str = "an assertion failed") -> None:
    ensure(condition.astype(BOOL), message)


@aten("sym_constrain_range sym_constrain_range_for_size")
def constrain_range(size: Dim, *, min: int | None, max: int | None, node: Node) -> None:
    message = f"the program was exported for {size} from {min} to {max}"
    for small, large in (min, size), (size, max):
        if small is not None and large is not None:
            node.graph.require_at_most(small, large, message)


@aten("_assert_tensor_metadata")
def assert_metadata() -> None:
    """Nothing to check: the types of a graph's tensors never change."""
