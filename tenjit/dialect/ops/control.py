"""Primitives through which data decides sizes, branches and loops. The host program runs them."""

from tenjit.dialect.dims import Dim, Shape, Symbol
from tenjit.dialect.ops.base import Op
from tenjit.dialect.types import INT64, TensorType


class Bind(Op):
    """Gives `symbols` the elements of `x`. A negative one fails the call with `message`."""

    symbols: tuple[Dim, ...]
    message: str
    result = None

    def infer(self, x: TensorType) -> None:
        self.check(x == TensorType((len(self.symbols),), INT64), "an int64 for each symbol", x)
        self.check(all(isinstance(symbol, Symbol) for symbol in self.symbols), "symbols")


class Holds(Op):
    """Whether `nonzero` is, as the `i1` that `scf.if` and `scf.condition` take."""

    nonzero: Dim
    operands = ()
    result = "flag"

    def infer(self) -> None:
        return None


class Rebind(Op):
    """`x` with symbols in place of some sizes, which they take once `scf` passes it on."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        fits = (new == old or isinstance(new, Symbol) for new, old in zip(self.shape, x.shape))
        self.check(len(self.shape) == x.rank and all(fits), "a symbol for each new size", x)
        return TensorType(self.shape, x.dtype)


class Seed(Op):
    """The int64 that a call's random numbers follow from. The host draws it into `symbol`, or
    if it is `counted` puts there the call's number, from 1."""

    symbol: Dim
    counted: bool = False
    operands = ()

    def infer(self) -> TensorType:
        self.check(isinstance(self.symbol, Symbol), "a symbol")
        return TensorType((), INT64)
