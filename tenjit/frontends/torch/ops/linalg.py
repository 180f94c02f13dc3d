"""Linear algebra. An `ex` form reports a failure in a last result, which another op checks."""

from typing import Any

import torch

from tenjit.dialect import Tensor
from tenjit.dialect import functions as fn
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import ensure, linalg
from tenjit.frontends.decompositions.movement import diagonal, diagonal_offsets
from tenjit.frontends.torch.ops.views import flip
from tenjit.frontends.torch.registry import Node, aten, derivative, python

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
    if op is not torch.ops.aten._linalg_check_errors.default:
        raise UnsupportedError(f"{op} has a side effect")
    ensure(operands[0].equal(0), f"{operands[1]}: {_FAILURE}")
    return [token, None]


def _transposed(x: Tensor) -> Tensor:
    return x.move_axis(-1, -2)


def _info(is_good: Tensor, check_errors: bool) -> Tensor:
    """LAPACK's: the first step that fails, counting from 1, or else 0."""
    if check_errors:
        ensure(is_good, _FAILURE)
    none = is_good.shape[-1] + 1
    first = fn.reduce(fn.where(is_good, none, fn.positions(is_good, -1) + 1), "min", [-1])
    return fn.where(first >= none, 0, first)


@aten("linalg_inv_ex")
def inverse(x: Tensor, *, check_errors: bool) -> list[Tensor]:
    y, is_regular = linalg.try_solve(x, diagonal_offsets(x).equal(0))
    return [y, _info(is_regular, check_errors)]


@aten("linalg_cholesky_ex")
def cholesky(x: Tensor, *, upper: bool, check_errors: bool) -> list[Tensor]:
    factor = linalg.try_cholesky(x, upper)
    return [factor, _info(diagonal(factor, 0) > 0, check_errors)]


def _is_vector(a: Any, b: Any) -> bool:
    return bool(len(b.shape) == 1 or (len(b.shape) < len(a.shape) and b.shape == a.shape[:-1]))


@aten("_linalg_solve_ex")
def solve(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> list[Any]:
    sides = (a, b) if left else (_transposed(a), _transposed(b))
    y, is_regular = linalg.try_solve(sides[0], b.unsqueeze(-1) if _is_vector(a, b) else sides[1])
    y = y.squeeze(-1) if _is_vector(a, b) else y if left else _transposed(y)
    # Where `a` was broadcast, one copy will do.
    for axis, size in enumerate(a.unsqueeze(*range(is_regular.rank + 1 - a.rank)).shape[:-2]):
        is_regular = fn.reduce(is_regular, "min", [axis] if size == 1 else [], keepdims=True)
    return [y, None, None, _info(is_regular.reshape(a.shape[:-1]), check_errors)]


aten("linalg_solve")(lambda a, b, *, left: solve(a, b, left=left, check_errors=True)[0])


@aten("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool, node: Node
) -> Tensor:
    a, b = (a, b) if left else (_transposed(a), _transposed(b))
    if upper == left:
        y = flip(linalg.solve_lower(flip(a, [-2, -1]), flip(b, [-2]), unitriangular), [-2])
    else:
        y = linalg.solve_lower(a, b, unitriangular)
    return (y if left else _transposed(y)).broadcast_to(node.shape)


# Torch's formulas need an LU or a singular value decomposition. These fail on a singular matrix.


@derivative("_linalg_det")
def _(gradients: Any, results: Any, a: Any) -> list[Any]:
    return [(gradients[0] * results[0])[..., None, None] * _inverse(a).mT]


@derivative("_linalg_slogdet")
def _(gradients: Any, results: Any, a: Any) -> list[Any]:
    return [gradients[1][..., None, None] * _inverse(a).mT]


def _inverse(a: Any) -> Any:
    return torch.linalg.inv_ex(a, check_errors=True)[0]


@derivative("_linalg_solve_ex")
def _(gradients: Any, results: Any, a: Any, b: Any, left: bool = True, **_: Any) -> list[Any]:
    g, y = (x[..., None] if _is_vector(a, b) else x for x in (gradients[0], results[0]))
    of_b = torch.linalg.solve_ex(a.mT.expand(*g.shape[:-2], -1, -1), g, left=left)[0]
    of_a = -of_b @ y.mT if left else -y.mT @ of_b
    return [of_a, of_b[..., 0] if _is_vector(a, b) else of_b]
