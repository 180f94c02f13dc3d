"""Matrix products and attention."""

from collections.abc import Sequence

from tenjit.dialect import Tensor, control, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT64
from tenjit.errors import UnsupportedError
from tenjit.frontends.shared import attention, einsum, linalg
from tenjit.frontends.torch.ops.creation import dropout
from tenjit.frontends.torch.registry import Ints, Node, Scalar, aten, python

aten("matmul mm bmm mv dot")(fn.matmul)
aten("linalg_det")(linalg.determinant)
aten("linalg_slogdet slogdet")(linalg.log_determinant)
aten("linalg_inv inverse")(linalg.inverse)
aten("linalg_cholesky")(lambda x, *, upper: linalg.cholesky(x, upper))


@aten("linalg_solve")
def solve(a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    if not left:
        return solve(a.move_axis(-1, -2), b.move_axis(-1, -2), left=True).move_axis(-1, -2)
    if b.rank == 1 or b.shape == a.shape[:-1]:
        return linalg.solve(a, b.unsqueeze(-1)).squeeze(-1)
    return linalg.solve(a, b)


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


@aten("_grouped_mm")
@python("transformers.grouped_mm_fallback.default")
def grouped_product(
    x: Tensor, w: Tensor, ends: Tensor | None, bias: Tensor | None = None
) -> Tensor:
    """A mixture of experts: the rows up to each of `ends`, by that expert's matrix."""
    if (x.rank, w.rank) != (2, 3) or ends is None or bias is not None:
        raise UnsupportedError("it takes only a matrix, a stack of matrices, and offsets")
    bounds = fn.pad(ends.astype(INT64), [1], [0])
    message = "the offsets must ascend, and lie within the rows"

    def turn(expert: Dim, carries: list[Tensor]) -> control.Turn:
        first, last = bounds.narrow(0, expert, 1), bounds.narrow(0, expert + 1, 1)
        start, count = control.bind_sizes(fn.concat([first, last - first], 0), message)
        x.graph.require_at_most(start + count, x.shape[0], message)
        rows = fn.matmul(x.narrow(0, start, count), w.narrow(0, expert, 1).squeeze(0))
        places = fn.iota(x.graph, count) + start
        return control.Turn([fn.put_nd(carries[0], [places], rows, ops.Scatter("set"))])

    ends.with_shape(w.shape[:1], "expected an offset for each matrix")
    zeros = fn.full(x.graph, [x.shape[0], w.shape[2]], 0, x.dtype)
    return control.loop(turn, [zeros], w.shape[0])[0][0]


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


@aten("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | None,
    node: Node,
) -> list[Tensor]:
    y = scaled_dot_product_attention(
        q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True, node=node
    )
    return [y]
