"""The few calls of the CUDA driver that Python makes. Generated host code makes the rest."""

import ctypes
from enum import IntEnum
from functools import cache

from tenjit.errors import Error, UnsupportedError
from tenjit.runtime import abi
from tenjit.runtime.abi import Status

_POINTER_DEVICE_ORDINAL = 9
DRIVER_LIBRARY = "libcuda.so.1"
#: As `cuDriverGetVersion` spells 11.8.
OLDEST_DRIVER = 11080
#: The attributes of a device that make up its compute capability.
MAJOR, MINOR = 75, 76
#: The default stream's handle, for the driver, DLPack and the CUDA array interface alike.
LEGACY_STREAM = 1


class Code(IntEnum):
    """The values of `CUresult` that get a message of their own."""

    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    STUB_LIBRARY = 34
    NO_DEVICE = 100
    UNSUPPORTED_PTX_VERSION = 222


FORKED = (
    "CUDA cannot be used in a process that was forked after it had started: start such processes"
    " with 'spawn'"
)
EXPLAINED: dict[int, tuple[Status, str]] = {
    Code.OUT_OF_MEMORY: (Status.NO_MEMORY, "the GPU is out of memory"),
    Code.NOT_INITIALIZED: (Status.UNSUPPORTED, FORKED),
    Code.STUB_LIBRARY: (Status.UNSUPPORTED, "there is no CUDA driver, only the toolkit's stub"),
    Code.NO_DEVICE: (Status.UNSUPPORTED, "the CUDA driver finds no GPU"),
    Code.UNSUPPORTED_PTX_VERSION: (
        Status.UNSUPPORTED,
        "the CUDA driver is too old for the model's version of PTX",
    ),
}


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(DRIVER_LIBRARY)
    except OSError as error:
        raise UnsupportedError(f"there is no CUDA driver: {error}") from None


def call(name: str, *arguments: int) -> None:
    _check(name, getattr(_library(), name)(*map(ctypes.c_uint64, arguments)))


def _check(name: str, code: int) -> None:
    if code in EXPLAINED:
        status, problem = EXPLAINED[code]
        raise abi.error(status, f"{problem} (in {name})".encode())
    if code:
        raise Error(f"the CUDA driver failed in {name} with error {code}")


def ask(name: str, *arguments: int) -> int:
    """Call a function that writes a handle, an address or an `int` through its first parameter, and
    return that."""
    answer = ctypes.c_uint64()
    call(name, ctypes.addressof(answer), *arguments)
    return answer.value


def capability() -> int:
    """The first GPU's compute capability, such as 80 for sm_80, or 0 without a usable GPU."""
    try:
        if ask("cuDriverGetVersion") < OLDEST_DRIVER:
            return 0
        call("cuInit", 0)
        gpu = ask("cuDeviceGet", 0)
        major, minor = (ask("cuDeviceGetAttribute", part, gpu) for part in (MAJOR, MINOR))
        return major * 10 + minor
    except Error:
        return 0


def gpu_of(address: int) -> int | None:
    """The GPU that holds `address`, if any does."""
    try:
        return ask("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, address)
    except Error:
        return None


class Context:
    """A reference to a GPU's primary context, which is never released."""

    def __init__(self, gpu: int) -> None:
        call("cuInit", 0)
        self._handle = ask("cuDevicePrimaryCtxRetain", ask("cuDeviceGet", gpu))

    def call(self, name: str, *arguments: int) -> None:
        """Call the driver in this context. The caller's is restored, even after Ctrl-C."""
        push, pop = _library().cuCtxPushCurrent_v2, _library().cuCtxPopCurrent_v2
        popped, codes = ctypes.byref(ctypes.c_uint64()), list[int]()
        try:
            # Through `map`, so that no signal handler runs before the result is stored.
            codes += map(push, [ctypes.c_uint64(self._handle)])
            _check("cuCtxPushCurrent_v2", codes[0])
            call(name, *arguments)
        finally:
            if codes == [0]:
                pop(popped)


@cache
def primary_context(gpu: int) -> Context:
    """The process's own reference. Without it, the driver would destroy the context with the last
    model, and build it again for the next."""
    return Context(gpu)


def synchronize(gpu: int, stream: int) -> None:
    primary_context(gpu).call("cuStreamSynchronize", stream)
