"""Matrix products."""

from collections.abc import Sequence

from tenjit.dialect import Tensor, control, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT64
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import linalg
from tenjit.frontends.torch.registry import Ints, Node, Scalar, aten, python

aten("matmul mm bmm mv dot")(fn.matmul)


@aten("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = fn.matmul(x, weight.astype(x.dtype).transpose(range(weight.rank)[::-1]))
    return y if bias is None else y + bias.astype(y.dtype)


@aten("addmm baddbmm addmv")
def addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar, node: Node) -> Tensor:
    y = fn.matmul(a, b)
    y = y if alpha == 1 else y * node.tensor(alpha)
    if beta == 0:  # Not even its NaNs count.
        return y
    return y + (c if beta == 1 else c * node.tensor(beta)).broadcast_to(y.shape)


@aten("addbmm")
def addbmm(c: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar, node: Node) -> Tensor:
    depth = a.shape[0] * a.shape[2]
    a, b = a.move_axis(0, 1).reshape([a.shape[1], depth]), b.reshape([depth, b.shape[2]])
    return addmm(c, a, b, beta=beta, alpha=alpha, node=node)


@aten("_grouped_mm")
@python("transformers.grouped_mm_fallback.default")
def grouped_product(
    x: Tensor, w: Tensor, ends: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """A mixture of experts: the rows up to each of `ends`, by that expert's matrix. Of two matrices
    it gives a product for each part of the depth, which is the gradient of such a stack."""
    if x.rank != 2 or ends is None or bias is not None:
        raise UnsupportedError("it takes only a matrix, a stack of matrices, and offsets")
    bounds = fn.pad(ends.astype(INT64), [1], [0])
    message = "the offsets must ascend, and lie within the rows"

    def turn(expert: Dim, carries: list[Tensor]) -> control.Turn:
        first, last = bounds.narrow(0, expert, 1), bounds.narrow(0, expert + 1, 1)
        start, count = control.bind_sizes(fn.concat([first, last - first], 0), message)
        x.graph.require_at_most(start + count, x.shape[3 - w.rank], message)
        if w.rank == 2:
            return control.Turn(
                [], [fn.matmul(x.narrow(1, start, count), w.narrow(0, start, count))]
            )
        rows = fn.matmul(x.narrow(0, start, count), w.narrow(0, expert, 1).squeeze(0))
        places = fn.iota(x.graph, count) + start
        return control.Turn([fn.put_nd(carries[0], [places], rows, ops.Scatter("set"))])

    if w.rank == 2:
        return control.loop(turn, [], ends.shape[0], graph=x.graph)[1][0]
    ends.with_shape(w.shape[:1], "expected an offset for each matrix")
    zeros = fn.full(x.graph, [x.shape[0], w.shape[2]], 0, x.dtype)
    return control.loop(turn, [zeros], w.shape[0])[0][0]


@python("transformers.grouped_mm_fallback_backward.default")
def grouped_product_backward(x: Tensor, w: Tensor, ends: Tensor, g: Tensor) -> list[Tensor]:
    return [
        grouped_product(g, w.move_axis(1, 2), ends),
        grouped_product(x.move_axis(0, 1), g, ends),
    ]


@aten("einsum")
def einsum_(equation: str, operands: Sequence[Tensor], *, path: Ints | None, node: Node) -> Tensor:
    return linalg.einsum(equation, [node.tensor(operand) for operand in operands])
