"""Linear algebra: einsum, solvers and factorisations.

Einsum becomes matrix products. The solvers and factorisations work on the last two axes, and each
is one loop over the columns.
"""

import re
from collections.abc import Collection, Sequence
from typing import TypeAlias

from tenjit.dialect import Tensor, control, dims, indexing, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import real_dtype, widened
from tenjit.frontends.decompositions import ensure, expect
from tenjit.frontends.decompositions.movement import diagonal, diagonal_offsets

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


# Solvers and factorisations


def determinant(x: Tensor) -> Tensor:
    return fn.reduce(_eliminate(_squares(x))[1], "prod", [0]).astype(x.dtype)


def log_determinant(x: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of the determinant, and the logarithm of its magnitude."""
    _, pivots = _eliminate(_squares(x))
    parts = fn.reduce(fn.sign(pivots), "prod", [0]), fn.reduce(fn.log(abs(pivots)), "sum", [0])
    return parts[0].astype(x.dtype), parts[1].astype(real_dtype(x.dtype))


def solve(x: Tensor, right: Tensor) -> Tensor:
    """`y` with `x @ y == right`. Leading axes broadcast, and a singular matrix fails the call."""
    y, is_regular = try_solve(x, right)
    ensure(is_regular, "a matrix is singular")
    return y


def try_solve(x: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """`solve` without the check. A second result marks the nonzero pivots, along a last axis."""
    a, message = _squares(x), f"cannot solve {x.type} for {right.type}"
    expect(right.rank >= 2, f"matrices, got {right.type}")
    batch, size = shapes.broadcast(x.graph, a.shape[:-2], right.shape[:-2]), a.shape[-1]
    b = right.with_shape([*right.shape[:-2], size, right.shape[-1]], message).astype(a.dtype)
    sides = [side.broadcast_to([*batch, *side.shape[-2:]]) for side in (a, b)]
    reduced, pivots = _eliminate(fn.concat(sides, -1))
    return reduced.narrow(-1, size, b.shape[-1]).astype(x.dtype), ~pivots.move_axis(0, -1).equal(0)


def solve_lower(x: Tensor, right: Tensor, unit: bool = False) -> Tensor:
    """Solve by forward substitution, reading only the lower triangle of `x`. With `unit`, the
    diagonal is taken to be 1 and is not read either."""
    a = _squares(x)
    batch = shapes.broadcast(x.graph, a.shape[:-2], right.shape[:-2])
    b = right.astype(a.dtype).broadcast_to([*batch, a.shape[-1], right.shape[-1]])
    rows = fn.positions(b, -2)

    def iteration(k: Dim, carries: list[Tensor]) -> control.Iteration:
        (y,), column = carries, a.narrow(-1, k, 1)
        row = y.narrow(-2, k, 1) if unit else y.narrow(-2, k, 1) / column.narrow(-2, k, 1)
        return control.Iteration([fn.where(rows > k, y - column * row, fn.where(rows < k, y, row))])

    return right if b.size == 0 else control.loop(iteration, [b], a.shape[-1])[0][0].astype(x.dtype)


def inverse(x: Tensor) -> Tensor:
    identity = diagonal_offsets(_squares(x)).equal(0)
    return solve(x, identity)


def cholesky(x: Tensor, upper: bool = False) -> Tensor:
    """The Cholesky factor of `x`, of which only the lower (or `upper`) triangle is read. A matrix
    that is not positive definite fails the call."""
    factor = try_cholesky(x, upper)
    ensure(fn.real(diagonal(factor, 0)) > 0, "a matrix is not positive definite")
    return factor


def try_cholesky(x: Tensor, upper: bool) -> Tensor:
    """`cholesky` without the check. The diagonal is positive up to the step that fails, if any."""
    if upper:
        return try_cholesky(x.move_axis(-1, -2), False).move_axis(-1, -2)
    start = _squares(x)
    if start.shape[-1] == 0:
        return x
    rows = fn.positions(start, -2)

    def iteration(k: Dim, carries: list[Tensor]) -> control.Iteration:
        (a,) = carries
        column = a.narrow(-1, k, 1)
        root = fn.sqrt(fn.real(column.narrow(-2, k, 1)))
        column = fn.where(rows >= k, column / root.astype(a.dtype), 0)
        rest = a - column * fn.conj(column).move_axis(-1, -2)
        return control.Iteration([rest], [column.squeeze(-1)])

    _, (columns,) = control.loop(iteration, [start], start.shape[-1])
    return columns.move_axis(0, -1).astype(x.dtype)


def _eliminate(x: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan elimination with partial pivoting, until the left square is the identity.

    Returns the reduced matrices and the pivots. The pivots lie along a new first axis, and are
    negated where rows were swapped, so their product is the determinant.
    """
    *batch, size, width = x.shape
    if size == 0:
        return x, fn.full(x.graph, [0, *batch], 1, x.dtype)
    rows = fn.positions(x, -2)

    def iteration(k: Dim, carries: list[Tensor]) -> control.Iteration:
        (a,) = carries
        candidates = fn.where(rows >= k, abs(a.narrow(-1, k, 1)), -1)
        best = fn.arg_extreme(candidates, "max", -2).unsqueeze(-1)
        row = fn.take_along_axis(a, best.broadcast_to([*batch, 1, width]), -2)
        pivot, swapped = row.narrow(-1, k, 1), fn.where(rows.equal(best), a.narrow(-2, k, 1), a)
        factors = fn.where(pivot.equal(0), 0, swapped.narrow(-1, k, 1) / pivot)
        signed = fn.where(best.equal(k), pivot, -pivot).squeeze(-2, -1)
        following = fn.where(rows.equal(k), row / pivot, swapped - factors * row)
        return control.Iteration([following], [signed])

    (reduced,), (pivots,) = control.loop(iteration, [x], size)
    return reduced, pivots


def _squares(x: Tensor) -> Tensor:
    """`x`, checked to hold square matrices, in float32 at least."""
    expect(x.rank >= 2, f"matrices, got {x.type}")
    message = f"expected square matrices, got {x.type}"
    return x.with_shape([*x.shape[:-1], x.shape[-2]], message).astype(widened(x.dtype))
