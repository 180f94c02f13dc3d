"""Linear algebra."""

from tenjit.dialect import Tensor
from tenjit.frontends.shared import linalg
from tenjit.frontends.torch.registry import aten

aten("linalg_det")(linalg.determinant)
aten("linalg_slogdet slogdet")(linalg.log_determinant)
aten("linalg_inv inverse")(linalg.inverse)
aten("linalg_cholesky")(lambda x, *, upper: linalg.cholesky(x, upper))


@aten("linalg_solve")
def solve(a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    if not left:
        return solve(a.move_axis(-1, -2), b.move_axis(-1, -2), left=True).move_axis(-1, -2)
    if b.rank == 1 or b.shape == a.shape[:-1]:
        return linalg.solve(a, b.unsqueeze(-1)).squeeze(-1)
    return linalg.solve(a, b)
