"""Rules on the operands of products that the passes and the schedules must agree on.

A pass lays an operand out by these rules, and a schedule then relies on that layout.
"""

from tenjit.dialect import dims, ops
from tenjit.dialect.indexing import Position
from tenjit.dialect.tensor import Tensor
from tenjit.dialect.types import FLOATS, INT8, DType

#: With fewer channels, one place in a window is too short a run for the matrix kernel.
NARROW_CHANNELS = 16
#: A CPU's tile of dot products takes a multiple of so many steps, which is whole vectors.
DOT_STEPS = 16
#: Weights that are multiples of this, such as whole numbers, give sums that must stay exact.
FIXED_POINT = 2.0**-8


def has_narrow_groups(conv: Tensor) -> bool:
    """Whether its groups leave no matrix worth multiplying: each has one channel, or as few
    filters as channels, in a number that divides a vector or that vectors divide."""
    if not isinstance(conv.op, ops.Conv) or conv.op.groups == 1:
        return False
    x, w = conv.operands
    square = x.shape[-1] == w.shape[-1] and x.dtype in FLOATS
    return w.shape[-2] == 1 or (square and NARROW_CHANNELS % w.shape[-2] == 0)


def uncast(operand: Tensor, position: Position) -> tuple[Tensor, dims.Dim]:
    """As `Tensor.locate`, but behind a cast too, which a product can make as it packs."""
    base, at = operand.unview(position)
    return (
        base.operands[0].locate(at) if isinstance(base.op, ops.Cast) else operand.locate(position)
    )


def steps_in_word(left: DType, right: DType) -> int:
    """How many steps of the depth one lane multiplies at once: two int16, or four bytes."""
    return 4 // left.itemsize if left != right == INT8 else 1
