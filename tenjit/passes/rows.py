"""What softmax and the norms share: dividing by a reduction of one's own row."""

from collections.abc import Iterator
from dataclasses import dataclass

from tenjit.dialect import indexing, ops
from tenjit.dialect.dims import Shape
from tenjit.passes.matching import Read


@dataclass(frozen=True)
class Row:
    """The elements `x` that differ from the one being matched only along `axes`."""

    x: Read
    axes: tuple[int, ...]


def reduced_row(read: Read, kind: ops.Kind, shape: Shape) -> Row | None:
    """The row that `read` is the `kind` of, if it is the own row of the op being matched."""
    if not isinstance(read.op, ops.Reduce) or read.op.kind != kind:
        return None
    (x,), axes = read.tensor.operands, read.op.axes
    others = tuple(i for axis, i in enumerate(indexing.identity(shape)) if axis not in axes)
    return Row(Read.of(x), axes) if (x.shape, read.position) == (shape, others) else None


def quotients(read: Read) -> Iterator[tuple[Read, Read]]:
    """The ways to see `read` as `x / y`, which may be spelt `x * (1 / y)`."""
    if isinstance(read.op, ops.Div):
        yield read.operands[0], read.operands[1]
    for x, factor in read.orders(ops.Mul):
        if isinstance(factor.op, ops.Div) and factor.operands[0].scalar == 1:
            yield x, factor.operands[1]
