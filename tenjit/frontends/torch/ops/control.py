"""Higher-order ops. Each of their subgraphs arrives as a function that traces it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch._higher_order_ops.while_loop import while_loop_stack_output_op

from tenjit.dialect import Tensor, control, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import BOOL, INT64
from tenjit.frontends.torch.registry import Node, Scalar, python

Body: TypeAlias = Callable[..., Any]

higher_order = torch.ops.higher_order

python(higher_order.wrap_with_set_grad_enabled)(lambda enabled, body, *operands: body(*operands))


@python(higher_order.wrap_with_autocast)
def autocast(device: str, dtype: Any, enabled: bool, cache: Any, body: Body, *operands: Any) -> Any:
    """Where it is enabled, the program is decomposed, which spells out the casts."""
    return body(*operands)


def _tensors(values: Sequence[Scalar], node: Node) -> list[Tensor]:
    """Control flow hands on only tensors, so an int goes as one."""
    return [value if isinstance(value, Tensor) else node.tensor(value, INT64) for value in values]


def _restored(tensors: Sequence[Tensor], examples: Sequence[Any], node: Node) -> list[Scalar]:
    return [
        x if isinstance(example, Tensor | torch.Tensor) else node.sizes.bind(x, None, "an int")
        for x, example in zip(tensors, examples)
    ]


@python(higher_order.cond)
def cond(condition: Scalar, then: Body, otherwise: Body, operands: Any, *, node: Node) -> Any:
    results = control.branch(
        node.tensor(condition, BOOL).reshape(()),
        lambda: _tensors(then(*operands), node),
        lambda: _tensors(otherwise(*operands), node),
    )
    return _restored(results, node.source.meta["val"], node)


@python(higher_order.while_loop, while_loop_stack_output_op)
def while_loop(test: Body, body: Body, first: Any, others: Any, *, node: Node) -> Sequence[Scalar]:
    """For autograd it stacks the values after each iteration, or the first if there is none."""
    stacks = node.source.target is while_loop_stack_output_op

    def goes_on(values: Sequence[Scalar]) -> Tensor:
        return node.tensor(test(*values, *others), BOOL).reshape(())

    def turn(_: Dim, carries: list[Tensor]) -> control.Turn:
        values = body(*_restored(carries, first, node), *others)
        following = _tensors(values, node)
        return control.Turn(following, following * stacks, goes_on(values))

    last, stacked = control.loop(turn, start := _tensors(first, node), condition=goes_on(first))
    if not stacks:
        return _restored(last, first, node)
    joined = [fn.concat([x.unsqueeze(0), rows], 0) for x, rows in zip(start, stacked)]
    return [x.slice(0, dims.minimum(x.shape[0] - 1, 1), None) for x in joined]


@python(higher_order.scan)
def scan(body: Body, first: Any, rows: Sequence[Tensor], others: Any) -> list[Tensor]:
    def turn(number: Dim, carries: list[Tensor]) -> control.Turn:
        results = body(*carries, *(x.narrow(0, number, 1).squeeze(0) for x in rows), *others)
        return control.Turn(results[: len(first)], results[len(first) :])

    last, stacked = control.loop(turn, first, rows[0].shape[0], graph=rows[0].graph)
    return [*last, *stacked]


python(higher_order.map_impl)(lambda body, rows, others: scan(body, [], rows, others))
