"""A result that stays on the GPU."""

import contextlib
import ctypes
import math
import os
import weakref
from typing import Any

import numpy as np

from tenjit.errors import Error
from tenjit.runtime import abi
from tenjit.runtime.cuda import dlpack, driver
from tenjit.runtime.cuda.convention import LEGACY_STREAM
from tenjit.runtime.inputs import Array
from tenjit.runtime.memory import address


class DeviceArray:
    """Row-major memory on a GPU, which other libraries take without a copy, and NumPy with one.

    It is complete when a call returns it, so neither protocol has a stream to wait for.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], gpu: int) -> None:
        self.shape, self.dtype, self._gpu = shape, dtype, gpu
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._context, allocation = driver.Context(gpu), ctypes.c_uint64()
        weakref.finalize(self, _free, self._context, allocation, os.getpid()).atexit = False
        self._context.call("cuMemAlloc_v2", ctypes.addressof(allocation), max(self.nbytes, 1))
        self._address = allocation.value

    @staticmethod
    def copy_of(array: Array, gpu: int) -> "DeviceArray":
        """`array` is row-major."""
        copy = DeviceArray(array.shape, array.dtype, gpu)
        copy._transfer("HtoD", copy._address, address(array))
        return copy

    def _transfer(self, direction: str, destination: int, source: int) -> None:
        if self.nbytes:
            ends = destination, source
            self._context.call(f"cuMemcpy{direction}Async_v2", *ends, self.nbytes, LEGACY_STREAM)
            self._context.call("cuStreamSynchronize", LEGACY_STREAM)

    def __repr__(self) -> str:
        return f"<tenjit array {self.dtype}{list(self.shape)} on GPU {self._gpu}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self._address if self.nbytes else 0, False
        described = {"shape": self.shape, "typestr": self.dtype.str, "data": data}
        return {**described, "strides": None, "stream": None, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return abi.CUDA, self._gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a tenjit array is shared only where it is: np.asarray copies it")
        return dlpack.capsule(self, self._address, self.shape, self.dtype, self._gpu, max_version)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("NumPy cannot use an array on a GPU without copying it")
        array = np.empty(self.shape, self.dtype)
        self._transfer("DtoH", address(array), self._address)
        return array if dtype is None else array.astype(dtype, copy=False)


def _free(context: driver.Context, allocation: ctypes.c_uint64, process: int) -> None:
    if process == os.getpid():
        with contextlib.suppress(Error):  # A context that has failed takes its memory with it.
            if allocation.value:
                context.call("cuMemFree_v2", allocation.value)
            context.release()
