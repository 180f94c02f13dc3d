"""Linear systems and determinants, which NumPy computes in float64 whatever their type."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tenjit.dialect import Tensor
from tenjit.dialect.types import FLOAT32, FLOAT64
from tenjit.frontends.decompositions import linalg
from tenjit.frontends.numpy.conversion import FUNCTIONS, as_array, as_tensor, implements
from tenjit.frontends.numpy.values import Traced


def _matrices(a: Any) -> Tensor:
    x = as_array(a)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise np.linalg.LinAlgError(f"expected square matrices, got {x.tensor.type}")
    return x.tensor


def _in_doubles(function: Callable[..., Tensor], *operands: Any) -> Any:
    tensors = [_matrices(operands[0]), *map(as_tensor, operands[1:])]
    dtype = FLOAT32 if all(x.dtype == FLOAT32 for x in tensors) else FLOAT64
    return Traced.result(function(*(x.astype(FLOAT64) for x in tensors)).astype(dtype))


FUNCTIONS[np.linalg.det] = lambda a: _in_doubles(linalg.determinant, a)
FUNCTIONS[np.linalg.inv] = lambda a: _in_doubles(linalg.inverse, a)


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    b = as_array(b)
    return solve(a, b[:, None])[..., 0] if b.ndim == 1 else _in_doubles(linalg.solve, a, b)


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Any:
    return _in_doubles(lambda x: linalg.cholesky(x, upper), a)


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    x = _matrices(a)
    sample: Any = np.linalg.slogdet(np.ones((1, 1), x.dtype))  # Its class is not public.
    parts = linalg.log_determinant(x.astype(FLOAT64))
    return sample._make(Traced.result(part.astype(sample.sign.dtype)) for part in parts)
