"""Element types and tensor types."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tenjit.dialect import dims
from tenjit.dialect.dims import Dim, Shape
from tenjit.errors import UnsupportedError
from tenjit.limits import check_rank

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

SIGNED = tuple(np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UNSIGNED = tuple(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
INTEGERS = (*SIGNED, *UNSIGNED)
BYTES = (INT8, UINT8)
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
NUMBERS = (*INTEGERS, *FLOATS)
#: The types that kernels compute with.
DTYPES = (BOOL, *NUMBERS)
#: These exist only until the pass `expand-complex`.
COMPLEXES = (COMPLEX64, COMPLEX128)
INEXACT = (*FLOATS, *COMPLEXES)
ELEMENT_TYPES = (*DTYPES, *COMPLEXES)


def real_dtype(dtype: DType) -> DType:
    """The type of a complex number's parts. Any other type is its own."""
    return FLOAT32 if dtype == COMPLEX64 else FLOAT64 if dtype == COMPLEX128 else dtype


def complex_dtype(dtype: DType) -> DType:
    """The narrowest complex type that holds the float or complex type `dtype`."""
    return COMPLEX128 if real_dtype(dtype) == FLOAT64 else COMPLEX64


def as_pairs(array: Array) -> Array:
    """A view of a complex array with a last axis for its two parts."""
    return array[..., None].view(real_dtype(array.dtype))


def from_pairs(pairs: Array) -> Array:
    return np.ascontiguousarray(pairs).view(complex_dtype(pairs.dtype))[..., 0]


def bits_of(array: Array) -> Array:
    """A view of `array` in which elements are equal only if their bits are."""
    return array.view("V16" if array.itemsize == 16 else f"u{array.itemsize}")


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: float32 for halves, and otherwise itself."""
    return FLOAT32 if dtype in HALVES else dtype


def widen(array: Array) -> Array:
    return array.astype(widened(array.dtype), copy=False)


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType

    def __post_init__(self) -> None:
        if self.dtype not in ELEMENT_TYPES:
            raise UnsupportedError(f"the element type {self.dtype} is not supported")
        check_rank(len(self.shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @dims.lazy
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return self._text

    @dims.lazy
    def _text(self) -> str:  # Most checks write their message before they know if they fail.
        return f"{self.dtype}{list(self.shape)}"
