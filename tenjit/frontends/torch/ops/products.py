"""Matrix products and attention."""

from collections.abc import Sequence

from tenjit.dialect import Tensor
from tenjit.dialect import functions as fn
from tenjit.frontends.shared import attention, einsum, linalg
from tenjit.frontends.torch.ops.creation import dropout
from tenjit.frontends.torch.registry import Ints, Node, Scalar, aten

aten("matmul mm bmm mv dot")(fn.matmul)
aten("linalg_det")(linalg.determinant)


@aten("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = fn.matmul(x, weight.transpose(range(weight.rank)[::-1]))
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


@aten("einsum")
def einsum_(equation: str, operands: Sequence[Tensor], *, path: Ints | None, node: Node) -> Tensor:
    return einsum.einsum(equation, [node.tensor(operand) for operand in operands])


@aten("scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    node: Node,
) -> Tensor:
    """A query that may see no key gives zeros."""
    mask = attention.Mask() & given & (attention.lag(q, k) >= 0 if is_causal else None)
    if dropout_p:
        _, weights = attention.weigh(attention.scores(q, k, scale), v, mask)
        weights = dropout(weights, dropout_p, True, node=node)
        return fn.matmul(weights, attention.for_each_head(v, q).astype(weights.dtype))
    return attention.attention(q, k, v, mask, scale, zero_nans=given is not None)
