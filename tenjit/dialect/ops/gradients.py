"""The ops that ask for a gradient. The pass `differentiate` replaces them."""

from tenjit.dialect.tj import Op
from tenjit.dialect.types import FLOATS, INEXACT, Array, TensorType


class Primal(Op):
    """`x`, as a variable to differentiate by. `number` keeps it apart from others of that value."""

    number: int
    derivatives = (lambda g, y, x: g,)

    def infer(self, x: TensorType) -> TensorType:
        self.check(x.dtype in INEXACT, "real or complex floats", x)
        return x

    def evaluate(self, x: Array) -> Array:
        return x


class Gradient(Op):
    """The gradient of the scalar `y` by `x`, which is a `primal` of the same block.

    For a complex `x` it is `dy/dre - 1j * dy/dim`, as in JAX.
    """

    operands = ("y", "x")
    #: It is replaced before any later gradient is taken, so it needs no derivative itself.
    derivatives = ()

    def infer(self, y: TensorType, x: TensorType) -> TensorType:
        self.check(y.dtype in FLOATS and not y.rank, "a real scalar", y)
        return x
