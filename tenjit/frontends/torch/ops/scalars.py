"""Python's arithmetic on symbolic numbers, and the program's assertions about them.

An int is a `Dim`, a bool is a `Dim` that is 0 or 1, and a float is a float64 tensor of rank 0.
"""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from tenjit.dialect import Tensor, control, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Expr
from tenjit.dialect.types import BOOL, FLOAT64, INT64
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import ensure
from tenjit.frontends.decompositions.arithmetic import COMPARISONS, floor_divide, truncate
from tenjit.frontends.torch.registry import Node, Scalar, aten, python
from tenjit.frontends.torch.sizes import expression


@python(operator.getitem)
def getitem(results: Any, number: int, *, node: Node) -> Any:
    """An op may leave out those of its results that nothing reads."""
    result = results[number] if number < len(results) else None
    if result is None and node.source.users and node.source.meta.get("val") is not None:
        raise UnsupportedError(f"result {number} of {node.source.args[0]} is not computed")
    return result


aten("sym_size.int")(lambda x, dim: x.shape[dim])
aten("sym_numel")(lambda x: x.size)


@aten("sym_stride.int sym_storage_offset")
def layout(*, node: Node) -> Dim:
    return node.sizes.dim(node.example)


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
    """The algebra's divisors are positive."""

    def rule(a: Dim, b: Dim) -> Dim | None:
        sign = 1 - 2 * dims.is_negative(b)
        return divide(a * sign, dims.maximum(b, -b)) * (sign if flips else 1)

    return rule


def _power(a: Dim, b: Dim) -> Dim | None:
    return dims.product([a] * b) if isinstance(b, int) and b >= 0 else None


def _on_bools(rule: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim | None]:
    return lambda a, b: rule(a, b) if all(map(_is_bit, (a, b))) else None


def _is_bit(n: Dim) -> bool:
    return dims.is_nonnegative(n) and dims.is_nonnegative(1 - n)


#: What each function does to `Dim`s, if they can express it, and what it does to tensors.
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
    operator.lshift: (None, lambda x, y: elementwise(ops.ShiftLeft(), x, y)),
    operator.rshift: (None, lambda x, y: elementwise(ops.ShiftRight(), x, y)),
    operator.eq: (lambda a, b: 1 - _differs(a, b), COMPARISONS["eq"]),
    operator.ne: (_differs, COMPARISONS["ne"]),
    operator.lt: (lambda a, b: dims.is_negative(a - b), operator.lt),
    operator.le: (lambda a, b: dims.is_negative(a - b - 1), operator.le),
    operator.gt: (lambda a, b: dims.is_negative(b - a), operator.gt),
    operator.ge: (lambda a, b: dims.is_negative(b - a - 1), operator.ge),
    operator.and_: (_on_bools(dims.minimum), operator.and_),
    operator.or_: (_on_bools(dims.maximum), operator.or_),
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
    builtins.round: (lambda a: a, lambda x: elementwise(ops.Round(), x)),
}


@python(*_RULES)
def arithmetic(*operands: Any, node: Node) -> Scalar:
    on_dims, on_tensors = _RULES[node.source.target]
    is_float = isinstance(node.example, float | torch.SymFloat)
    whole = not is_float and all(isinstance(operand, int | Expr) for operand in operands)
    if whole and on_dims and (result := on_dims(*operands)) is not None:
        return result
    if on_tensors is None or (node.source.target is builtins.round and len(operands) > 1):
        raise UnsupportedError("it does not apply to these numbers")
    value = on_tensors(*(node.tensor(operand, INT64 if whole else FLOAT64) for operand in operands))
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
    """The types of a graph's tensors never change."""
