"""Exchanges tensors on a GPU with other libraries, and finds the GPU and stream of a call.

Inputs come from torch, through DLPack, or through the CUDA array interface. Results are torch's
tensors if an input was one, and otherwise `DeviceArray`s.
"""

import contextlib
import ctypes
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tenjit.errors import Error, InputError
from tenjit.runtime import abi, cuda_driver
from tenjit.runtime.artifact import TensorInfo
from tenjit.runtime.cuda_driver import LEGACY_STREAM
from tenjit.runtime.inputs import Array, as_array, is_on_gpu
from tenjit.runtime.memory import OutputMemory, address


class TensorRef(NamedTuple):
    """A row-major tensor on the host or a GPU. Its `address` is valid while `owner` lives."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    nbytes: int
    on_gpu: bool

    @staticmethod
    def of(array: "Array | DeviceArray") -> "TensorRef":
        if isinstance(array, DeviceArray):
            return TensorRef(array, array._address, array.shape, array.nbytes, True)
        return TensorRef(array, address(array), array.shape, array.nbytes, False)


class Accessors(NamedTuple):
    """Quick ways to read one type of tensor."""

    #: All that a call checks of a tensor. Those with equal layouts differ only in their addresses.
    layout: Callable[[Any], object]
    address: Callable[[Any], int]


_NUMPY = Accessors(attrgetter("dtype", "shape", "flags.c_contiguous", "flags.aligned"), address)
_DEVICE_ARRAY = Accessors(attrgetter("dtype", "shape", "_gpu"), attrgetter("_address"))
_TORCH = Accessors(
    lambda x: (x.dtype, x.shape, x.device, x.is_contiguous(), x.is_conj(), x.is_neg()),
    methodcaller("data_ptr"),
)


def accessors_of(tensor: Any) -> Accessors | None:
    """None for a tensor that has to be asked through an exchange protocol."""
    if type(tensor) is np.ndarray:
        return _NUMPY
    return _DEVICE_ARRAY if type(tensor) is DeviceArray else _TORCH if _is_torch(tensor) else None


class Allocator(NamedTuple):
    """Makes results of one type and shape, in one place."""

    new: Callable[[], Any]
    address: Callable[[Any], int]
    shape: tuple[int, ...]
    nbytes: int
    on_gpu: bool

    def new_ref(self) -> TensorRef:
        tensor = self.new()
        return TensorRef(tensor, self.address(tensor), self.shape, self.nbytes, self.on_gpu)


class Placement:
    """The inputs of one call, and the GPU and stream that it runs on.

    If any input is on a GPU, the call runs on that GPU and leaves its results there.
    """

    def __init__(
        self, infos: Sequence[TensorInfo], given: Sequence[Any], kept: Iterable[int] = ()
    ) -> None:
        """`kept` numbers the inputs that are a session's state. They move to the call's GPU, and
        play no part in choosing it."""
        kept = set(kept)
        on_gpu = [n for n, x in enumerate(given) if n not in kept and is_on_gpu(x)]
        from_torch = [given[n] for n in on_gpu if _is_torch(given[n])]
        self._torch_input = from_torch[0] if from_torch else None
        self._gpu: int | None = None
        #: 0 if all inputs are on the host. The model then uses a stream of its own.
        self.stream = _choose_stream(self._torch_input, [given[n] for n in on_gpu]) if on_gpu else 0
        #: Whether the call must wait for the GPU. Only torch says on which stream it will use the
        #: results and free the inputs.
        self.must_wait = len(from_torch) < max(len(on_gpu), 1) or bool(kept)
        borrowed = {n: self._borrow(infos[n], given[n]) for n in on_gpu}
        borrowed.update((n, self._keep(given[n])) for n in kept)
        self.inputs = [
            borrowed.get(n) or TensorRef.of(as_array(info, x))
            for n, (info, x) in enumerate(zip(infos, given, strict=True))
        ]
        self.shapes = tuple([buffer.shape for buffer in self.inputs])

    @property
    def gpu(self) -> int:
        return self._gpu or 0

    def _keep(self, array: Any) -> TensorRef:
        if not isinstance(array, DeviceArray) or array._gpu != self.gpu:
            array = DeviceArray.copy_of(np.asarray(array), self.gpu)
        return TensorRef.of(array)

    def allocator(self, info: TensorInfo, shape: tuple[int, ...], kept: bool = False) -> Allocator:
        dtype, on_gpu = info.dtype, bool(self.stream or kept)
        new: Callable[[], Any]
        if not on_gpu:
            new, accessors = OutputMemory(info).maker(shape), _NUMPY
        elif self._torch_input is None or kept:
            new, accessors = partial(DeviceArray, shape, dtype, self.gpu), _DEVICE_ARRAY
        else:
            torch, device = sys.modules["torch"], self._torch_input.device
            new = partial(_new_torch, torch, shape, getattr(torch, _type_name(dtype)), device)
            accessors = _TORCH
        return Allocator(new, accessors.address, shape, math.prod(shape) * dtype.itemsize, on_gpu)

    def stream_finder(self) -> Callable[[], int]:
        """A function that gives the stream of a later call, whose inputs have these layouts."""
        if self._torch_input is None:
            return partial(int, self.stream)
        return partial(_torch_stream, self.gpu)

    def _borrow(self, info: TensorInfo, given: Any) -> TensorRef:
        """Check an input that is on a GPU, and refer to it without a copy."""
        label = f"the input {info.name!r}"
        tensor = _describe(given, self.stream, label)
        if tensor.type_name != _type_name(info.dtype):
            raise InputError(
                f"{label} must be {info.dtype}, got {tensor.type_name}: a tensor on a GPU is never"
                " converted, so cast it first"
            )
        nbytes = math.prod(tensor.shape) * info.dtype.itemsize
        if nbytes and not _is_row_major(tensor, info.dtype.itemsize):
            raise InputError(f"{label} is on a GPU, so it must be row-major without gaps: copy it")
        if self._gpu is None:
            self._gpu = tensor.gpu
        elif tensor.gpu not in (None, self._gpu):
            raise InputError(f"{label} is on GPU {tensor.gpu}, and an earlier one on {self._gpu}")
        return TensorRef(tensor.owner, tensor.address, tensor.shape, nbytes, True)


class DeviceArray:
    """A row-major array on a GPU. Other libraries take it without a copy, and NumPy with one.

    It is complete when a call returns it, so a consumer has no stream to wait for.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], gpu: int) -> None:
        self.shape, self.dtype, self._gpu = shape, dtype, gpu
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._context, allocation = cuda_driver.primary_context(gpu), ctypes.c_uint64()
        weakref.finalize(self, _free, self._context, allocation, os.getpid()).atexit = False
        self._context.call("cuMemAlloc_v2", ctypes.addressof(allocation), max(self.nbytes, 1))
        self._address = allocation.value

    @staticmethod
    def copy_of(array: Array, gpu: int) -> "DeviceArray":
        """Copy a row-major array from the host."""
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
        # A capsule's deleter must be C, because consumers call it from any thread, and while an
        # exception is pending. So NumPy makes the capsule, from an array that it never reads, and
        # its device and type are then patched.
        typestr, data = f"u{self.dtype.itemsize}", (self._address, False)
        interface = {"shape": self.shape, "typestr": typestr, "data": data, "version": 3}
        array = np.asarray(SimpleNamespace(owner=self, __array_interface__=interface))
        capsule = array.__dlpack__(max_version=max_version)
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code, tensor.bits, tensor.lanes = abi.dtype_of(self.dtype)
        return capsule

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("NumPy cannot use an array on a GPU without copying it")
        array = np.empty(self.shape, self.dtype)
        self._transfer("DtoH", address(array), self._address)
        return array if dtype is None else array.astype(dtype, copy=False)


def _free(context: cuda_driver.Context, allocation: ctypes.c_uint64, process: int) -> None:
    if allocation.value and process == os.getpid():
        with contextlib.suppress(Error):  # A context that has failed takes its memory with it.
            context.call("cuMemFree_v2", allocation.value)


def type_of(given: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The dtype and the shape of a tensor on a GPU."""
    tensor = _describe(given, _choose_stream(None, [given]), "an argument")
    try:
        return np.dtype(tensor.type_name), tensor.shape
    except TypeError:
        raise InputError(f"an argument has the unknown type {tensor.type_name}") from None


def to_host(result: Any, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    if not _is_torch(result):
        return np.asarray(result)
    # As bytes, since torch gives NumPy no bfloat16.
    content = result.cpu().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return content.view(dtype).reshape(tuple(result.shape))


class ForeignTensor(NamedTuple):
    """Another library's description of its tensor on a GPU."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    type_name: str
    #: None if it is empty, and so nowhere.
    gpu: int | None
    #: In bytes, or None for row-major.
    strides: Sequence[int] | None = None


@cache
def _type_name(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, for which NumPy takes microseconds."""
    return dtype.name


def _is_torch(given: Any) -> bool:
    return isinstance(given, getattr(sys.modules.get("torch"), "Tensor", ()))


def _new_torch(torch: Any, shape: tuple[int, ...], dtype: Any, device: Any) -> Any:
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except torch.cuda.OutOfMemoryError as error:
        raise Error(f"the GPU is out of memory: {error}") from None


def _torch_stream(gpu: int) -> int:
    return sys.modules["torch"].cuda.current_stream(gpu).cuda_stream or LEGACY_STREAM


def _choose_stream(torch_tensor: Any, tensors: Sequence[Any]) -> int:
    """The stream that the caller works on, as far as that can be told."""
    if torch_tensor is not None:
        return _torch_stream(torch_tensor.device.index)
    interfaces = (x.__cuda_array_interface__ for x in tensors if not hasattr(x, "__dlpack__"))
    return next(filter(None, (each.get("stream") for each in interfaces)), LEGACY_STREAM)


def _describe(given: Any, stream: int, label: str) -> ForeignTensor:
    """Describe a tensor on a GPU, and order `stream` after the work that produces it."""
    try:
        if _is_torch(given):
            return _from_torch(given.resolve_conj().resolve_neg().contiguous())
        if type(given) is DeviceArray:
            name = _type_name(given.dtype)
            return ForeignTensor(given, given._address, given.shape, name, given._gpu)
        if hasattr(given, "__dlpack__"):
            return _from_dlpack(given, stream)
        return _from_array_interface(given, stream)
    except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
        raise InputError(f"{label} cannot be shared: {error}") from None


def _from_torch(given: Any) -> ForeignTensor:
    name = str(given.dtype).removeprefix("torch.")
    return ForeignTensor(given, given.data_ptr(), tuple(given.shape), name, given.device.index)


def _from_dlpack(given: Any, stream: int) -> ForeignTensor:
    """The capsule is never claimed, so it keeps the elements alive for as long as it lives."""
    try:
        capsule = given.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # From before DLPack 1.
        capsule = given.__dlpack__(stream=stream)
    tensor = _tensor_in(capsule)
    rank, start = tensor.ndim, (tensor.data or 0) + tensor.byte_offset
    strides = [n * tensor.bits // 8 for n in tensor.strides[:rank]] if tensor.strides else None
    shape = tuple(tensor.shape[:rank]) if rank else ()
    name = _dlpack_type_name(tensor)
    return ForeignTensor(capsule, start, shape, name, tensor.device_id, strides)


def _from_array_interface(given: Any, stream: int) -> ForeignTensor:
    interface = given.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("its mask would be lost")
    if (producer := interface.get("stream")) == 0:
        raise ValueError("its stream is 0, which could mean either default stream")
    start, shape, gpu = interface["data"][0] or 0, tuple(map(int, interface["shape"])), None
    if all(shape):
        if (gpu := cuda_driver.gpu_of(start)) is None:
            raise ValueError(f"the CUDA driver knows no memory at {start:#x}")
        if producer not in (None, stream):
            cuda_driver.synchronize(gpu, producer)
    # The protocol has no name for bfloat16, so libraries call it two raw bytes.
    typestr = interface["typestr"]
    name = "bfloat16" if typestr[1:] == "V2" else str(np.dtype(typestr))
    return ForeignTensor(given, start, shape, name, gpu, interface.get("strides"))


def _is_row_major(tensor: ForeignTensor, itemsize: int) -> bool:
    expected = itemsize
    for size, stride in reversed(list(zip(tensor.shape, tensor.strides or ()))):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


#: By a DLPack capsule's name, the offset of the `DLTensor` in the struct that it points to.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> abi.DLTensor:
    name = _name(capsule)
    return abi.DLTensor.from_address(_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def _dlpack_type_name(tensor: abi.DLTensor) -> str:
    """NumPy's name for the tensor's type."""
    if (tensor.code, tensor.bits, tensor.lanes) == abi.dtype_of(np.dtype(bool)):
        return "bool"
    if tensor.code in _KINDS and tensor.lanes == 1:
        return f"{_KINDS[tensor.code]}{tensor.bits}"
    return f"code {tensor.code} with {tensor.bits} bits and {tensor.lanes} lanes"
