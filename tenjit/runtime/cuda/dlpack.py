"""DLPack's capsules."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from tenjit.runtime import abi

#: By a capsule's name, where its `DLTensor` lies in what it points to.
_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def request(producer: Any, stream: int) -> Any:
    """A capsule whose elements are ready for work on `stream`. Left unclaimed, it keeps them for as
    long as it lives."""
    try:
        return producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # From before DLPack 1.
        return producer.__dlpack__(stream=stream)


def tensor_in(capsule: Any) -> abi.Tensor:
    name = _name(capsule)
    return abi.Tensor.from_address(_pointer(capsule, name) + _OFFSETS[name])


def type_name(tensor: abi.Tensor) -> str:
    """As NumPy would call the type."""
    if (tensor.code, tensor.bits, tensor.lanes) == abi.dtype_of(np.dtype(bool)):
        return "bool"
    if tensor.code in _KINDS and tensor.lanes == 1:
        return f"{_KINDS[tensor.code]}{tensor.bits}"
    return f"code {tensor.code} with {tensor.bits} bits and {tensor.lanes} lanes"


def capsule(
    owner: object,
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    gpu: int,
    max_version: tuple[int, int] | None,
) -> Any:
    """NumPy makes it, from an array that it never reads, because a deleter must be C: consumers
    call it from any thread, and while exceptions are on their way."""
    interface = {"shape": shape, "typestr": f"u{dtype.itemsize}", "data": (address, False)}
    array = np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface | {"version": 3}))
    made = array.__dlpack__(max_version=max_version)
    tensor = tensor_in(made)
    tensor.device_type, tensor.device_id = abi.CUDA, gpu
    tensor.code, tensor.bits, tensor.lanes = abi.dtype_of(dtype)
    return made
