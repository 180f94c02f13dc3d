"""Einstein summation, as matrix products."""

import re
from collections.abc import Collection, Sequence
from typing import TypeAlias

from tenjit.dialect import Tensor, dims, indexing, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.frontends.decompositions.checks import expect

#: A letter for each axis. The axes under an ellipsis are numbered from the last.
Labels: TypeAlias = list[str]


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Operands have one element type, and are multiplied from left to right."""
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
    known = {label for labels in terms for label in labels}
    expect(len(known & set(output)) == len(output), f"distinct labels of inputs, got {right!r}")
    return terms, output


def _diagonal(x: Tensor, labels: Labels, sizes: dict[str, Dim]) -> tuple[Tensor, Labels]:
    """`x` at its labels' full sizes, with one axis for each distinct label."""
    distinct = list(dict.fromkeys(labels))
    shape = tuple(sizes[label] for label in distinct)
    position = dict(zip(distinct, indexing.identity(shape)))
    x = x.broadcast_to([sizes[label] for label in labels])
    return x.view(shape, [position[label] for label in labels]), distinct


def _sum_out(x: Tensor, labels: Labels, kept: Collection[str]) -> tuple[Tensor, Labels]:
    gone = [axis for axis, label in enumerate(labels) if label not in kept]
    return fn.reduce(x, "sum", gone), [label for label in labels if label in kept]


def _contract(
    a: Tensor, left: Labels, b: Tensor, right: Labels, kept: set[str], sizes: dict[str, Dim]
) -> tuple[Tensor, Labels]:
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
