"""Reverse-mode differentiation, which derives a backward op from its forward definition.

It has rules only for the primitives that such definitions use. Torch's autograd does all the rest.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tenjit.dialect import Tensor, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import FLOATS, widened
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import windows
from tenjit.frontends.decompositions.movement import AdvancedIndex


def vjp(
    function: Callable[..., Sequence[Tensor]],
    primals: Sequence[Tensor],
    cotangents: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of `primals`, given the gradients `cotangents` of `function`'s results. They
    are computed and returned in float32 at least."""
    wide = [x.astype(widened(x.dtype)) for x in primals]
    # Views of views are composed, which would bypass an input that is a view. So each is a copy.
    inputs = [x.graph.emit(ops.Copy(), x) for x in wide]
    depends, order = dict.fromkeys(inputs, True), list[Tensor]()
    totals: dict[Tensor, Tensor] = {}

    def visit(y: Tensor) -> bool:
        if y not in depends:
            depends[y] = y.dtype in FLOATS and any([*map(visit, y.operands)])
            order.append(y)
        return depends[y]

    def add(x: Tensor, term: Tensor) -> None:
        term = term if x.rank else fn.reduce(term, "sum", range(term.rank))
        term = term.astype(x.dtype).with_shape(x.shape, f"{term.type} is no gradient of {x.type}")
        totals[x] = totals[x] + term if x in totals else term

    for y, g in zip(function(*inputs), cotangents, strict=True):
        if visit(y):
            add(y, g)
    for y in reversed(order):
        for number, x in enumerate(y.operands if y in totals else ()):
            if depends[x] and not isinstance(y.op, ops.Floor | ops.Round):
                add(x, _rule(y.op, number)(totals[y], y, *y.operands))
    gradients = [totals.get(x) or _zeros(x) for x in inputs]
    for copy, x in zip(inputs, wide):
        x.graph.replace(copy, x)
    return gradients


def pull_back(function: Callable[[Tensor], Tensor], x: Tensor, g: Tensor) -> Tensor:
    """`vjp` for a function of one tensor with one result."""
    return vjp(lambda x: [function(x)], [x], [g])[0]


def _rule(op: Any, operand: int) -> Callable[..., Tensor]:
    if type(op) not in _RULES or getattr(op, "kind", "sum") != "sum":
        raise UnsupportedError(f"{op.name} has no derivative")
    return _RULES[type(op)][operand]


def _zeros(x: Tensor) -> Tensor:
    return fn.full(x.graph, x.shape, 0, x.dtype)


def _view(g: Tensor, y: Any, x: Tensor) -> Tensor:
    """The transpose of a view: sum the axes that it broadcasts, scatter-add those it rearranges."""
    if y.size == x.size and y.is_reshape and not isinstance(x.op, ops.View):
        return g.reshape(x.shape)
    index, position = y.op.index, indexing.identity(y.shape)
    reads = Counter[Dim](i for entry in index for i in dims.variables(entry))
    g = fn.reduce(g, "sum", [a for a, i in enumerate(position) if not reads[i]], keepdims=True)
    #: For each axis of `x` that passes through as it is, the axis of `y`.
    kept = {
        axis: position.index(i)
        for axis, i in enumerate(index)
        if i in position and reads[i] == 1 and y.shape[position.index(i)] == x.shape[axis]
    }
    moved = [axis for axis in range(x.rank) if axis not in kept]
    grid = [1 if axis in kept.values() else size for axis, size in enumerate(g.shape)]
    others = [axis for axis in range(y.rank) if axis not in kept.values()]
    g = g.transpose([*others, *kept.values()])
    if dims.product([*grid, *(x.shape[axis] for axis in moved)]) == 1:
        return g.reshape(x.shape)
    indices = [fn.iota(x.graph, x.shape[a]).view(grid, [index[a]]) for a in moved]
    picks = AdvancedIndex(moved, [each.squeeze(*kept.values()) for each in indices], 0)
    return picks.put(_zeros(x), g, ops.Scatter("sum"))


def _gather(g: Tensor, y: Any, x: Tensor, indices: Tensor) -> Tensor:
    return AdvancedIndex([y.op.axis], [indices], y.op.axis).put(_zeros(x), g, ops.Scatter("sum"))


def _pool(g: Tensor, y: Any, x: Tensor) -> Tensor:
    """The gradient of a sum pool, which is a sum over unfolded windows."""
    op = y.op
    layout = zip(x.shape[1:], op.window, op.strides, op.dilations, op.pad_before, op.pad_after)
    axes, window = [windows.WindowAxis(*each) for each in layout], range(x.rank, 2 * x.rank - 2)

    def summed(x: Tensor) -> Tensor:
        return fn.reduce(windows.unfold(x.move_axis(-1, 1), axes), "sum", window).move_axis(1, -1)

    return pull_back(summed, x, g)


def _right_factor(g: Tensor, _: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The gradient of `b` in `a @ b`. If `b` has no batch axes, those of `a` join the depth."""
    if b.rank < a.rank:
        a, g = (x.reshape([dims.product(x.shape[:-1]), x.shape[-1]]) for x in (a, g))
    return fn.matmul(a.move_axis(-1, -2), g)


#: For each operand of an op, the function `(result's gradient, result, *operands) -> gradient`.
#: A tie of a maximum or a minimum goes to the second operand, which is the bound of a clamp.
_RULES: dict[type, list[Any]] = {
    ops.Copy: [lambda g, *_: g],
    ops.Cast: [lambda g, *_: g],
    ops.Add: [lambda g, *_: g, lambda g, *_: g],
    ops.Sub: [lambda g, *_: g, lambda g, *_: -g],
    ops.Neg: [lambda g, *_: -g],
    ops.Mul: [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    ops.Div: [lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b],
    ops.Rem: [lambda g, *_: g],
    ops.Abs: [lambda g, y, x: g * fn.sign(x)],
    ops.Max: [lambda g, y, a, b: fn.where(a <= b, 0, g), lambda g, y, a, b: fn.where(a <= b, g, 0)],
    ops.Min: [lambda g, y, a, b: fn.where(a >= b, 0, g), lambda g, y, a, b: fn.where(a >= b, g, 0)],
    ops.Select: [
        None,
        lambda g, y, c, *_: fn.where(c, g, 0),
        lambda g, y, c, *_: fn.where(c, 0, g),
    ],
    ops.Sqrt: [lambda g, y, x: g / (2 * y)],
    ops.Sigmoid: [lambda g, y, x: g * y * (1 - y)],
    ops.Tanh: [lambda g, y, x: g * (1 - y * y)],
    ops.View: [_view],
    ops.Gather: [_gather],
    ops.Concat: [
        lambda g, y, a, b: g.narrow(y.op.axis, 0, a.shape[y.op.axis]),
        lambda g, y, a, b: g.narrow(y.op.axis, a.shape[y.op.axis], b.shape[y.op.axis]),
    ],
    ops.Reduce: [lambda g, y, x: g.unsqueeze(*y.op.axes).broadcast_to(x.shape)],
    ops.Pool: [_pool],
    ops.Matmul: [lambda g, y, a, b: fn.matmul(g, b.move_axis(-1, -2)), _right_factor],
}
