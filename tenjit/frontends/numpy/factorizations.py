"""Solvers and factorisations from `np.linalg`. Like NumPy, they compute in float64."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenjit.dialect import Tensor, control, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.linalg import identity_like
from tenjit.dialect.linalg.matrices import hermitian as from_lower_triangle
from tenjit.dialect.types import FLOAT32, FLOAT64, INEXACT, INT32, INT64, DType, real_dtype
from tenjit.frontends.decompositions import linalg
from tenjit.frontends.numpy.context import expect
from tenjit.frontends.numpy.conversion import as_array, as_tensor, is_inexact
from tenjit.frontends.numpy.tracers import FUNCTIONS, Tracer, call, implements

_NOT_GIVEN: Any = object()


def _matrices(a: Any) -> Any:
    if (x := as_array(a)).ndim < 2:
        raise np.linalg.LinAlgError(f"expected matrices, got {x.tensor.type}")
    return x


def _square(a: Any) -> Any:
    x = as_array(a)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise np.linalg.LinAlgError(f"expected square matrices, got {x.tensor.type}")
    return x


def _result_dtype(*operands: Any) -> DType:
    dtypes = (as_tensor(operand).dtype for operand in operands)
    return np.result_type(*(dtype if is_inexact(dtype) else FLOAT64 for dtype in dtypes), FLOAT32)


def _in_doubles(function: Callable[..., Tensor | Sequence[Tensor]], *operands: Any) -> Any:
    """The result or the results of `function`, with the precision of the operands again."""
    dtype = _result_dtype(*operands)
    wide = np.result_type(dtype, FLOAT64)

    def narrowed(y: Tensor) -> Tracer:
        if y.dtype in INEXACT:
            y = y.astype(dtype if y.dtype == wide else real_dtype(dtype))
        return Tracer.result(y)

    results = function(*(as_tensor(operand).astype(wide) for operand in operands))
    return narrowed(results) if isinstance(results, Tensor) else tuple(map(narrowed, results))


def _named(function: Callable[..., Any], results: Sequence[Any]) -> Any:
    """`results` in the named tuple that `function` returns, whose class is not public."""
    return function(np.ones((1, 1)))._make(results)


# Linear systems and determinants

FUNCTIONS[np.linalg.det] = lambda a: _in_doubles(linalg.determinant, _square(a))
FUNCTIONS[np.linalg.inv] = lambda a: _in_doubles(linalg.inverse, _square(a))


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    if (b := as_array(b)).ndim == 1:
        return solve(a, b[:, None])[..., 0]
    return _in_doubles(linalg.solve, _square(a), b)


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Any:
    return _in_doubles(lambda x: linalg.cholesky(x, upper), _square(a))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    return _named(np.linalg.slogdet, _in_doubles(linalg.log_determinant, _square(a)))


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    x, power = _square(a), operator.index(n)
    if power < 0:
        return matrix_power(np.linalg.inv(x), -power)
    if power < 2:
        return x if power else np.zeros_like(x) + call(np.eye, x.shape[-1], dtype=x.dtype)
    root = matrix_power(x, power // 2)
    return root @ root @ x if power % 2 else root @ root


# Orthogonal factorisations


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    expect("mode", mode, "reduced", "complete", "r")
    parts = _in_doubles(lambda x: linalg.qr(x, mode == "complete"), _matrices(a))
    return parts[1] if mode == "r" else _named(np.linalg.qr, parts)


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO must be 'L' or 'U'")
    parts = _in_doubles(lambda x: linalg.eigh(x, upper=UPLO.upper() == "U"), _square(a))
    return _named(np.linalg.eigh, parts)


FUNCTIONS[np.linalg.eigvalsh] = lambda a, UPLO="L": eigh(a, UPLO).eigenvalues


def _read(a: Any, hermitian: bool) -> Any:
    """Of a matrix that it is told is `hermitian`, NumPy reads only the lower triangle."""
    if not hermitian:
        return _matrices(a)
    x = _square(a).tensor
    x = x.with_shape((*x.shape[:-1], x.shape[-2]), "expected square matrices")
    return Tracer.result(from_lower_triangle(x, x.rank - 2))


@implements(np.linalg.svd)
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    if not compute_uv:
        return _in_doubles(linalg.singular_values, _read(a, hermitian))
    parts = _in_doubles(lambda x: linalg.svd(x, bool(full_matrices)), _read(a, hermitian))
    return _named(np.linalg.svd, parts)


FUNCTIONS[np.linalg.svdvals] = lambda x: svd(x, compute_uv=False)


def _rounding_error(x: Tensor, dtype: DType) -> Tensor:
    """NumPy's usual tolerance for a singular value of `x`, relative to the largest."""
    side = fn.sizes(x.graph, [dims.maximum(*x.shape[-2:])]).squeeze(0)
    return side.astype(FLOAT64) * float(np.finfo(dtype).eps)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Any:
    if rcond is not None and rtol is not _NOT_GIVEN:
        raise ValueError("rtol and rcond cannot both be set")
    x = _read(a, hermitian)
    if rtol is _NOT_GIVEN:
        rtol = 1e-15 if rcond is None else rcond
    relative = _rounding_error(x.tensor, x.dtype) if rtol is None else as_tensor(rtol, FLOAT64)
    return _in_doubles(lambda x: linalg.pseudo_inverse(x, relative), x)


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ValueError("tol and rtol cannot both be set")
    if (x := as_array(A)).ndim < 2:
        return x.any().astype(INT64).item()
    values = svd(x, compute_uv=False, hermitian=hermitian)
    if tol is None:
        rtol = Tracer.result(_rounding_error(x.tensor, values.dtype)) if rtol is None else rtol
        tol = values.max(-1, initial=0) * rtol
    return np.count_nonzero(values > as_array(tol)[..., None], axis=-1)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    """A singular matrix gives infinity."""
    if p is None or p in (2, -2):
        values = svd(x, compute_uv=False)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        inverse = _in_doubles(lambda a: linalg.try_solve(a, identity_like(a))[0], x := _square(x))
        ratio = np.linalg.norm(x, p, (-2, -1)) * np.linalg.norm(inverse, p, (-2, -1))
    return np.where(np.isnan(ratio) & ~np.isnan(as_array(x)).any((-2, -1)), np.inf, ratio)[()]


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    x, y = as_array(a), as_array(b)
    if x.ndim != 2 or y.ndim not in (1, 2) or x.shape[0] != y.shape[0]:
        raise np.linalg.LinAlgError(f"cannot solve {x.tensor.type} for {y.tensor.type}")
    relative = _rounding_error(x.tensor, FLOAT64) if rcond is None else as_tensor(rcond, FLOAT64)
    relative = fn.where((relative > 0) & (relative < 1), relative, 2.0**-53)  # As in LAPACK.

    def fit(a: Tensor, b: Tensor) -> list[Tensor]:
        solution, rank, values = linalg.least_squares(a, b, relative)
        b = b.with_shape((a.shape[0], b.shape[1]), "the two sides differ in their rows")
        residuals = fn.reduce(fn.abs_squared(fn.matmul(a, solution) - b), "sum", [0])
        if dims.is_nonnegative(a.shape[1] - a.shape[0]):
            count: Dim = 0
        else:  # Only a full rank, and more equations than unknowns, leave residuals.
            has_any = rank.equal(a.shape[1]) & (rank < a.shape[0])
            (count,) = control.bind_sizes(has_any.astype(INT64) * b.shape[1], "")
        return [solution, residuals.narrow(0, 0, count), rank.astype(INT32), values]

    solution, *others = _in_doubles(fit, x, y[:, None] if y.ndim == 1 else y)
    return solution[:, 0] if y.ndim == 1 else solution, *others
