"""The C interface of exported libraries, for ctypes. docs/export.md describes it."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

import numpy as np

from tenjit.errors import Error, InputError, UnsupportedError

VERSION = 1
#: DLPack's kinds of device.
CPU, CUDA = 1, 2
OPTION_THREADS, OPTION_GPU, OPTION_STREAM = 1, 2, 3
#: For `tenjit.load` alone. Its value is `signals.TABLE`.
OPTION_SIGNALS = -1


class Status(IntEnum):
    OK = 0
    BAD_CALL = 1
    BAD_TENSOR = 2
    UNSUPPORTED = 3
    NO_MEMORY = 4
    DEVICE_FAILED = 5
    #: Only with `OPTION_SIGNALS`.
    INTERRUPTED = 6


def error(status: int, message: bytes) -> Error:
    kinds: dict[int, type[Error]] = {
        Status.BAD_TENSOR: InputError,
        Status.UNSUPPORTED: UnsupportedError,
    }
    return kinds.get(status, Error)(message.decode(errors="replace"))


class Mode(IntEnum):
    CONTEXT_BUFFERS = 0
    CALLER_BUFFERS = 1
    SHAPES_ONLY = 2


class Option(ctypes.Structure):
    _fields_ = (("key", c_int64), ("value", c_int64))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


#: The parameters of each `NAME_verb`. All return a status.
FUNCTIONS: dict[str, list[Any]] = {
    "create": [POINTER(c_void_p), c_int32, POINTER(Option), c_size_t],
    "run": [c_void_p, POINTER(Tensor), c_size_t, POINTER(Tensor), c_size_t, c_int32],
    "error": [c_void_p, POINTER(c_char_p)],
    "destroy": [c_void_p],
}


def dtype_of(dtype: np.dtype[Any]) -> tuple[int, int, int]:
    """DLPack's code, bits and lanes."""
    code = 4 if dtype.name == "bfloat16" else {"i": 0, "u": 1, "f": 2, "b": 6}[dtype.kind]
    return code, dtype.itemsize * 8, 1
