"""Matrix products, solvers and factorisations.

An op whose name ends in `_ex` does not raise. It reports a failure in its last result, `info`,
which another op checks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tenjit.dialect import Tensor, control, dims, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.linalg.matrices import hermitian as from_lower_triangle
from tenjit.dialect.types import INT64, real_dtype
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import ensure, linalg
from tenjit.frontends.decompositions.movement import diagonal, diagonal_offsets
from tenjit.frontends.torch.registry import Ints, Node, Scalar, aten, derivative, python

aten("matmul mm bmm mv dot")(fn.matmul)


@aten("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = fn.matmul(x, weight.astype(x.dtype).transpose(range(weight.rank)[::-1]))
    return y if bias is None else y + bias.astype(y.dtype)


@aten("addmm baddbmm addmv")
def addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar, node: Node) -> Tensor:
    y = fn.matmul(a, b) if alpha == 1 else linalg.product_to_scale(a, b) * node.wide(alpha)
    if beta == 0:  # Then `c` is ignored, even its NaNs.
        return y
    if beta != 1:
        y, c = node.wide(y), node.wide(c) * node.wide(beta)
    return y + c.astype(y.dtype).broadcast_to(y.shape)


@aten("addbmm")
def addbmm(c: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar, node: Node) -> Tensor:
    depth = a.shape[0] * a.shape[2]
    a, b = a.move_axis(0, 1).reshape([a.shape[1], depth]), b.reshape([depth, b.shape[2]])
    return addmm(c, a, b, beta=beta, alpha=alpha, node=node)


@aten("_grouped_mm")
@python("transformers.grouped_mm_fallback.default")
def grouped_product(x: Tensor, w: Tensor, ends: Tensor | None, bias: Any = None) -> Tensor:
    """The product of a mixture of experts: the rows of `x` up to each of `ends`, by one of `w`.

    If `w` is one matrix, `ends` splits the depth instead, and the result stacks a product for each
    part. That form computes the gradient of the experts' matrices.
    """
    if x.rank != 2 or ends is None or bias is not None:
        raise UnsupportedError("it takes only a matrix, a stack of matrices, and offsets")
    bounds = fn.pad(ends.astype(INT64), [1], [0])
    message = "the offsets must ascend, and lie within the rows"

    def iteration(expert: Dim, carries: list[Tensor]) -> control.Iteration:
        first, last = bounds.narrow(0, expert, 1), bounds.narrow(0, expert + 1, 1)
        start, count = control.bind_sizes(fn.concat([first, last - first], 0), message)
        x.graph.require_at_most(start + count, x.shape[3 - w.rank], message)
        if w.rank == 2:
            product = fn.matmul(x.narrow(1, start, count), w.narrow(0, start, count))
            return control.Iteration([], [product])
        rows = fn.matmul(x.narrow(0, start, count), w.narrow(0, expert, 1).squeeze(0))
        indices = fn.iota(x.graph, count) + start
        return control.Iteration([fn.put_nd(carries[0], [indices], rows, ops.Scatter("set"))])

    if w.rank == 2:
        return control.loop(iteration, [], ends.shape[0], graph=x.graph)[1][0]
    ends.with_shape(w.shape[:1], "expected an offset for each matrix")
    zeros = fn.full(x.graph, [x.shape[0], w.shape[2]], 0, x.dtype)
    return control.loop(iteration, [zeros], w.shape[0])[0][0]


@python("transformers.grouped_mm_fallback_backward.default")
def grouped_product_backward(x: Tensor, w: Tensor, ends: Tensor, g: Tensor) -> list[Tensor]:
    return [grouped_product(g, _transposed(w), ends), grouped_product(_transposed(x), g, ends)]


@aten("einsum")
def einsum_(equation: str, operands: Sequence[Tensor], *, path: Ints | None, node: Node) -> Tensor:
    return linalg.einsum(equation, [node.tensor(operand) for operand in operands])


# Solvers and factorisations


_FAILURE = "a matrix is singular, or not positive definite"

aten("linalg_det")(linalg.determinant)
aten("_linalg_det")(lambda x: [linalg.determinant(x)])
aten("linalg_slogdet slogdet _linalg_slogdet")(linalg.log_determinant)
aten("linalg_inv inverse")(linalg.inverse)
aten("linalg_cholesky")(lambda x, *, upper: linalg.cholesky(x, upper))
aten("_linalg_check_errors")(lambda info, *, is_matrix: ensure(info.equal(0), _FAILURE))
aten("prims::_make_token")(lambda *, node: fn.full(node.graph, node.shape, 0, node.dtype))
aten("prims::_sink_tokens")(lambda: None)


@python(torch.ops.higher_order.with_effects)
def with_effects(token: Tensor, op: Any, *operands: Any) -> list[Any]:
    """Run an op that has a side effect. Only the check of `info` is supported."""
    if op is not torch.ops.aten._linalg_check_errors.default:
        raise UnsupportedError(f"{op} has a side effect")
    ensure(operands[0].equal(0), f"{operands[1]}: {_FAILURE}")
    return [token, None]


def _transposed(x: Tensor) -> Tensor:
    return x.move_axis(-1, -2)


def _info(is_good: Tensor, check_errors: bool) -> Tensor:
    """LAPACK's `info`: the number of the first step that failed, counting from 1, or else 0."""
    if check_errors:
        ensure(is_good, _FAILURE)
    none = is_good.shape[-1] + 1
    first = fn.reduce(fn.where(is_good, none, fn.positions(is_good, -1) + 1), "min", [-1])
    return fn.where(first >= none, 0, first)


@aten("linalg_inv_ex")
def inverse(x: Tensor, *, check_errors: bool) -> list[Tensor]:
    y, is_regular = linalg.try_solve(x, diagonal_offsets(x).equal(0))
    return [y, _info(is_regular.reshape(x.shape[:-1]), check_errors)]


@aten("linalg_cholesky_ex")
def cholesky(x: Tensor, *, upper: bool, check_errors: bool) -> list[Tensor]:
    factor = linalg.try_cholesky(x, upper)
    return [factor, _info(fn.real(diagonal(factor, 0)) > 0, check_errors)]


def _is_vector(a: Any, b: Any) -> bool:
    """Whether `torch.linalg.solve` takes the right-hand side `b` for a batch of vectors."""
    return bool(len(b.shape) == 1 or (len(b.shape) < len(a.shape) and b.shape == a.shape[:-1]))


@aten("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> list[Any]:
    sides = (a, b) if left else (_transposed(a), _transposed(b))
    y, is_regular = linalg.try_solve(sides[0], b.unsqueeze(-1) if _is_vector(a, b) else sides[1])
    y = y.squeeze(-1) if _is_vector(a, b) else y if left else _transposed(y)
    is_regular = is_regular.unsqueeze(*range(a.rank - 1 - is_regular.rank))
    # `info` has the batch shape of `a`, so reduce the axes along which `a` was broadcast.
    for axis, size in enumerate(a.unsqueeze(*range(is_regular.rank + 1 - a.rank)).shape[:-2]):
        is_regular = fn.reduce(is_regular, "min", [axis] if size == 1 else [], keepdims=True)
    return [y, None, None, _info(is_regular.reshape(a.shape[:-1]), check_errors)]


aten("linalg_solve")(lambda a, b, *, left: solve(a, b, left=left, check_errors=True)[0])


@aten("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool, node: Node
) -> Tensor:
    a, b = (a, b) if left else (_transposed(a), _transposed(b))
    y = linalg.solve_triangular(a, b, upper != left, unitriangular)
    return (y if left else _transposed(y)).broadcast_to(node.shape)


@aten("linalg_qr")
def qr(a: Tensor, mode: str) -> list[Tensor]:
    q, r = linalg.qr(a, complete=mode == "complete")
    return [fn.full(a.graph, [0], 0, q.dtype) if mode == "r" else q, r]


@aten("linalg_eigh _linalg_eigh")
def eigh(a: Tensor, triangle: str, with_vectors: bool = True) -> list[Tensor]:
    values, vectors = linalg.eigh(a, upper=triangle.upper() == "U")
    return [values, vectors if with_vectors else fn.full(a.graph, [0], 0, a.dtype)]


@aten("linalg_svd _linalg_svd")
def svd(a: Tensor, complete: bool, with_vectors: bool = True, *, driver: Any) -> Sequence[Tensor]:
    nothing = fn.full(a.graph, [0], 0, a.dtype)
    return (
        linalg.svd(a, complete) if with_vectors else (nothing, linalg.singular_values(a), nothing)
    )


@aten("linalg_pinv.atol_rtol_tensor")
def pseudo_inverse(
    a: Tensor, *, atol: Tensor | None, rtol: Tensor | None, hermitian: bool, node: Node
) -> Tensor:
    dtype = real_dtype(a.dtype)
    absolute = node.tensor(0 if atol is None else atol, dtype)
    usual = node.tensor(dims.maximum(*a.shape[-2:]), dtype) * float(np.finfo(dtype).eps)
    relative = fn.where(absolute > 0, 0, usual) if rtol is None else rtol.astype(dtype)
    a = from_lower_triangle(a, a.rank - 2) if hermitian else a
    return linalg.pseudo_inverse(a, relative, absolute)


# Gradients. Torch's formulas need LAPACK's form of the LU decomposition, which tenjit lacks. These
# use the inverse instead, and so fail on a singular matrix.


@derivative("_linalg_det")
def _(gradients: Any, results: Any, a: Any) -> list[Any]:
    return [(gradients[0] * results[0].conj())[..., None, None] * _inverse(a).mH]


@derivative("_linalg_slogdet")
def _(gradients: Any, results: Any, a: Any) -> list[Any]:
    turn = 1j * (gradients[0] * results[0].conj()).imag if a.is_complex() else 0
    return [(gradients[1] + turn)[..., None, None] * _inverse(a).mH]


def _inverse(a: Any) -> Any:
    return torch.linalg.inv_ex(a, check_errors=True)[0]


@derivative("_linalg_solve_ex")
def _(gradients: Any, results: Any, a: Any, b: Any, left: bool = True, **_: Any) -> list[Any]:
    g, y = (x[..., None] if _is_vector(a, b) else x for x in (gradients[0], results[0]))
    of_b = torch.linalg.solve_ex(a.mH.expand(*g.shape[:-2], -1, -1), g, left=left)[0]
    of_a = -of_b @ y.mH if left else -y.mH @ of_b
    return [of_a, of_b[..., 0] if _is_vector(a, b) else of_b]
