"""Linear algebra: MatMul, Gemm, Einsum and Det. For integer matmuls, see `quantization`."""

from tenjit.dialect import Tensor
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT64, FLOATS
from tenjit.frontends.decompositions.linalg import determinant, einsum, product_to_scale
from tenjit.frontends.onnx.registry import expect, onnx_op

onnx_op("MatMul")(fn.matmul)
onnx_op("Det")(determinant)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * factor if x.dtype in FLOATS else (x.astype(FLOAT64) * factor).astype(x.dtype)


def _scaled_product(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    return fn.matmul(a, b) if alpha == 1 else _scaled(product_to_scale(a, b), alpha).astype(a.dtype)


@onnx_op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    expect(a.rank > 0 and b.rank == 2, f"rows and a matrix, got {a.type} and {b.type}")
    a = a.move_axis(-1, -2) if transA and a.rank > 1 else a
    y = _scaled_product(a, b.transpose([1, 0]) if transB else b, alpha)
    return y if c is None or beta == 0 else y + _scaled(c, beta).broadcast_to(y.shape)


@onnx_op("Einsum")
def einsum_(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, operands)


@onnx_op("FusedMatMul", domain="com.microsoft")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Tensor:
    def arranged(x: Tensor, rows_first: bool, transposed: bool) -> Tensor:
        x = x.move_axis(0, -2) if rows_first else x
        return x.move_axis(-1, -2) if transposed and x.rank > 1 else x

    a, b = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    return _scaled_product(a, b, alpha)
