"""PyTorch's element types and tensors, as NumPy has them."""

from dataclasses import dataclass

import numpy as np
import torch

from tenjit.dialect import Graph, Tensor
from tenjit.dialect.types import BFLOAT16, DTYPES, Array, DType
from tenjit.errors import UnsupportedError

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


@dataclass(frozen=True)
class Complex:
    """The dialect has no complex numbers, so the importer keeps their parts."""

    real: Tensor
    imag: Tensor


def element_type(dtype: torch.dtype) -> DType:
    if dtype.is_complex:
        advice = "pass and return `torch.view_as_real` of them"
        raise UnsupportedError(f"complex tensors can be used only inside a function: {advice}")
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the element type {dtype} is not supported")
    return _DTYPES[dtype]


def to_array(tensor: torch.Tensor) -> Array:
    """The elements of `tensor`, which are not copied if they are in the host's memory."""
    if tensor.layout != torch.strided or tensor.is_meta:
        raise UnsupportedError("only dense tensors that hold data are supported")
    dtype, tensor = element_type(tensor.dtype), tensor.detach().cpu().resolve_neg()
    return np.asarray(tensor.view(torch.int16) if dtype == BFLOAT16 else tensor).view(dtype)


def constant(graph: Graph, tensor: torch.Tensor) -> Tensor | Complex:
    if tensor.is_complex():
        return Complex(*(graph.constant(to_array(part)) for part in (tensor.real, tensor.imag)))
    return graph.constant(to_array(tensor))
