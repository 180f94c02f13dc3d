"""Linear algebra over the last two axes."""

from tenjit.dialect import Tensor, control
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import widened
from tenjit.frontends.shared.checks import expect


def determinant(x: Tensor) -> Tensor:
    """By Gaussian elimination, with the largest pivot of each column."""
    expect(x.rank >= 2, f"matrices, got {x.type}")
    *batch, size, _ = x.shape
    x = x.with_shape([*batch, size, size], f"expected square matrices, got {x.type}")
    rows, wide = fn.positions(x, -2), widened(x.dtype)

    def eliminate(k: Dim, carries: list[Tensor]) -> control.Turn:
        a, product = carries
        candidates = fn.where(rows >= k, abs(a.narrow(-1, k, 1)), -1)
        best = fn.arg_extreme(candidates, "max", -2).unsqueeze(-1)
        row = fn.take_along_axis(a, best.broadcast_to([*batch, 1, size]), -2)
        pivot, swapped = row.narrow(-1, k, 1), fn.where(rows.equal(best), a.narrow(-2, k, 1), a)
        factors = fn.where(pivot.equal(0), 0, swapped.narrow(-1, k, 1) / pivot)
        signed = fn.where(best.equal(k), pivot, -pivot).squeeze(-2, -1)
        return control.Turn([swapped - factors * row, product * signed])

    start = [x.astype(wide), fn.full(x.graph, batch, 1, wide)]
    (_, product), _ = control.loop(eliminate, start, size) if size != 0 else (start, [])
    return product.astype(x.dtype)
