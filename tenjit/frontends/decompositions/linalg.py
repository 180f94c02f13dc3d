"""Linear algebra: einsum, solvers and factorisations.

Einsum becomes matrix products. The solvers and factorisations are the ops of `dialect/linalg`, with
the broadcasts and the checks that NumPy and PyTorch share.
"""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from tenjit.dialect import Tensor, dims, indexing, linalg, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Operand
from tenjit.dialect.types import FLOAT16, FLOAT32, INT64, real_dtype, widened
from tenjit.frontends.decompositions import ensure, expect

#: An einsum label for each axis. The axes under an ellipsis are numbered from the last.
Labels: TypeAlias = list[str]


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Einstein summation. The operands share an element type, and are contracted left to right."""
    terms, output = _parse(equation, operands)
    sizes: dict[str, Dim] = {}
    for operand, labels in zip(operands, terms):
        for label, size in zip(labels, operand.shape):
            [sizes[label]] = shapes.broadcast(operand.graph, (sizes.get(label, 1),), (size,))
    (x, labels), *rest = (_diagonal(x, labels, sizes) for x, labels in zip(operands, terms))
    for n, (y, others) in enumerate(rest):
        needed = {*output, *(label for _, later in rest[n + 1 :] for label in later)}
        x, labels = _contract(x, labels, y, others, needed, sizes)
    x, labels = _sum_out(x, labels, output)
    return x.transpose([labels.index(label) for label in output])


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    """The labels of each operand, and those of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    well_formed = all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", t) for t in (*texts, right))
    expect(well_formed and len(texts) == len(operands), f"a term an input, got {equation!r}")

    def labels_of(text: str, unnamed: int) -> Labels:
        head, ellipsis, tail = text.partition("...")
        return [*head, *(str(n) for n in reversed(range(unnamed if ellipsis else 0))), *tail]

    unnamed = [x.rank - len(text.replace("...", "")) for x, text in zip(operands, texts)]
    terms = [labels_of(text, count) for text, count in zip(texts, unnamed)]
    for x, text, labels in zip(operands, texts, terms):
        expect(len(labels) == x.rank, f"a label for each axis of {x.type}, got {text!r}")
    once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)
    output = labels_of(right if arrow else "..." + "".join(once), max(unnamed))
    available = {label for labels in terms for label in labels}
    expect(len(available & set(output)) == len(output), f"distinct labels of inputs, got {right!r}")
    return terms, output


def _diagonal(x: Tensor, labels: Labels, sizes: dict[str, Dim]) -> tuple[Tensor, Labels]:
    """`x` broadcast to the sizes of its labels, with the axes of a repeated label made one."""
    distinct = list(dict.fromkeys(labels))
    shape = tuple(sizes[label] for label in distinct)
    position = dict(zip(distinct, indexing.identity(shape)))
    x = x.broadcast_to([sizes[label] for label in labels])
    return x.view(shape, [position[label] for label in labels]), distinct


def _contract(
    a: Tensor, left: Labels, b: Tensor, right: Labels, kept: set[str], sizes: dict[str, Dim]
) -> tuple[Tensor, Labels]:
    """The product of `a` and `b` as one batched matmul, summed over the labels not in `kept`."""
    a, left = _sum_out(a, left, {*kept, *right})
    b, right = _sum_out(b, right, {*kept, *left})
    batch = [label for label in left if label in right and label in kept]
    depth = [label for label in left if label in right and label not in kept]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def matrices(x: Tensor, labels: Labels, first: Labels, second: Labels) -> Tensor:
        x = x.transpose([labels.index(label) for label in (*batch, *first, *second)])
        merged = (dims.product(sizes[label] for label in group) for group in (first, second))
        return x.reshape([*x.shape[: len(batch)], *merged])

    product = fn.matmul(matrices(a, left, rows, depth), matrices(b, right, depth, columns))
    labels = [*batch, *rows, *columns]
    return product.reshape([sizes[label] for label in labels]), labels


def _sum_out(x: Tensor, labels: Labels, kept: Collection[str]) -> tuple[Tensor, Labels]:
    gone = [axis for axis, label in enumerate(labels) if label not in kept]
    return fn.reduce(x, "sum", gone), [label for label in labels if label in kept]


def product_to_scale(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in float32 at least. In float16 it could be out of range until it is scaled."""
    if a.dtype == b.dtype == FLOAT16:
        a, b = a.astype(FLOAT32), b.astype(FLOAT32)
    return fn.matmul(a, b).astype(widened(a.dtype))


# Solvers and factorisations. Halves are computed in float32.


def determinant(x: Tensor) -> Tensor:
    return linalg.Determinant("value")(_squares(x)).astype(x.dtype)


def log_determinant(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of the determinant, and the logarithm of its magnitude."""
    a = _squares(x)
    sign, log = linalg.Determinant("sign")(a), linalg.Determinant("log")(a)
    return sign.astype(x.dtype), log.astype(real_dtype(x.dtype))


def solve(x: Tensor, right: Tensor) -> Tensor:
    """`y` with `x @ y == right`. Leading axes broadcast, and a singular matrix fails the call."""
    y, is_regular = try_solve(x, right)
    ensure(is_regular, "a matrix is singular")
    return y


def try_solve(x: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """`solve` without the check. A second result marks the nonzero pivots, along a last axis."""
    a, b, restore = _system(_squares(x), right)
    pivots = linalg.diagonal(linalg.Lu("factors")(a))
    return restore(linalg.Solve()(a, b)).astype(x.dtype), ~pivots.equal(0)


def solve_triangular(x: Tensor, right: Tensor, lower: bool, unit: bool) -> Tensor:
    a, b, restore = _system(_squares(x), right)
    return restore(linalg.TriangularSolve(lower, unit)(a, b)).astype(x.dtype)


def _system(a: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """The two sides with the same leading axes, and a function that gives a solution its shape.

    If there is only one matrix, all right-hand sides become columns, and it is factorised once.
    """
    expect(right.rank >= 2, f"matrices, got {right.type}")
    message, width = f"cannot solve {a.type} for {right.type}", right.shape[-1]
    b = right.with_shape([*right.shape[:-2], a.shape[-2], width], message).astype(a.dtype)
    batch = shapes.broadcast(a.graph, a.shape[:-2], b.shape[:-2])
    if dims.product(a.shape[:-2]) != 1:
        a, b = (side.broadcast_to([*batch, *side.shape[-2:]]) for side in (a, b))
        return a, b, lambda y: y
    columns = b.move_axis(-2, 0).reshape((a.shape[-2], dims.product(batch) * width))
    shape = (a.shape[-1], *batch, width)
    return a.reshape(a.shape[-2:]), columns, lambda y: y.reshape(shape).move_axis(0, -2)


def inverse(x: Tensor) -> Tensor:
    return solve(x, linalg.identity_like(_squares(x)))


def cholesky(x: Tensor, upper: bool = False) -> Tensor:
    """The Cholesky factor of `x`, of which only the lower (or `upper`) triangle is read. A matrix
    that is not positive definite fails the call."""
    factor = try_cholesky(x, upper)
    ensure(fn.real(linalg.diagonal(factor)) > 0, "a matrix is not positive definite")
    return factor


def try_cholesky(x: Tensor, upper: bool) -> Tensor:
    """`cholesky` without the check. The diagonal is positive up to the step that fails, if any."""
    a = _squares(x)
    if upper:
        return linalg.Cholesky()(a.move_axis(-1, -2)).move_axis(-1, -2).astype(x.dtype)
    return linalg.Cholesky()(a).astype(x.dtype)


def qr(x: Tensor, complete: bool) -> tuple[Tensor, Tensor]:
    """Q and R. If they are `complete`, Q is square and R has the shape of `x`."""
    a = _matrices(x)
    (m, n), rank = a.shape[-2:], dims.minimum(*a.shape[-2:])
    q, r = (linalg.Qr(part)(a.narrow(-1, 0, rank)) for part in ("q", "r"))
    if rank != n:
        r = fn.concat([r, fn.matmul(linalg.adjoint(q), a.narrow(-1, rank, n - rank))], -1)
    if complete:
        q = fn.concat([q, linalg.Qr("complement")(a.narrow(-1, 0, rank))], -1)
        r = fn.concat([r, fn.full(a.graph, (*a.shape[:-2], m - rank, n), 0, a.dtype)], -2)
    return q, r


def eigh(x: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of Hermitian matrices, given one of their triangles."""
    a = linalg.adjoint(_squares(x)) if upper else _squares(x)
    vectors = linalg.Eigh("vectors")(a)
    return _converged(linalg.Eigh("values")(a), "eigenvalues"), vectors * _phases(vectors)


def singular_values(x: Tensor) -> Tensor:
    return _converged(linalg.Svd("s")(_matrices(x)), "singular values")


def svd(x: Tensor, complete: bool) -> tuple[Tensor, Tensor, Tensor]:
    """U, the singular values, and the adjoint of V. If they are `complete`, both are square."""
    a = _matrices(x)
    u, v = linalg.Svd("u")(a), linalg.Svd("v")(a)
    u, v = u * (phases := _phases(v)), v * phases
    if complete:
        u = fn.concat([u, linalg.Svd("u_complement")(a)], -1)
        v = fn.concat([v, linalg.Svd("v_complement")(a)], -1)
    return u, singular_values(a), linalg.adjoint(v)


def _converged(row: Tensor, name: str) -> Tensor:
    ensure(~fn.isnan(row), f"the {name} did not converge")
    return row.squeeze(-2)


def _phases(vectors: Tensor) -> Tensor:
    """For each column, the factor that makes a weighted sum of it positive.

    The signs that an iteration leaves depend on its rounding errors. These do not, and they vary
    smoothly with the matrix. The weights are irrational, so that no simple vector sums to zero.
    """
    weights = 1 / (fn.positions(vectors, -2).astype(real_dtype(vectors.dtype)) + math.pi)
    sums = fn.reduce(fn.each_part(lambda part: part * weights, vectors), "sum", [-2], keepdims=True)
    return fn.where(sums.equal(0), 1, fn.conj(fn.sign(sums)))


def cutoff(values: Tensor, relative: Operand, absolute: Operand = 0) -> Tensor:
    """The larger of two tolerances for each matrix, given its singular values."""
    peak = fn.maximum(fn.reduce(values, "max", [-1]), 0)
    return fn.maximum(peak * relative, absolute).broadcast_to(peak.shape)


def pseudo_inverse(x: Tensor, relative: Operand, absolute: Operand = 0) -> Tensor:
    a = _matrices(x)
    bound = cutoff(singular_values(a), relative, absolute)
    return linalg.PseudoInverse()(a, bound.unsqueeze(-2, -1))


def least_squares(x: Tensor, right: Tensor, relative: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """The shortest solution, the rank of `x`, and its singular values."""
    a, b, restore = _system(_matrices(x), right)
    bound = cutoff(values := singular_values(a), relative).unsqueeze(-1)
    rank = fn.reduce((values > bound).astype(INT64), "sum", [-1])
    return restore(linalg.LeastSquares()(a, b, bound.unsqueeze(-1))), rank, values


def _matrices(x: Tensor) -> Tensor:
    expect(x.rank >= 2, f"matrices, got {x.type}")
    return x.astype(widened(x.dtype))


def _squares(x: Tensor) -> Tensor:
    a = _matrices(x)
    return a.with_shape([*a.shape[:-1], a.shape[-2]], f"expected square matrices, got {x.type}")
