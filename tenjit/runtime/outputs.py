"""Memory that a caller or a session comes to own."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from tenjit.errors import Error
from tenjit.runtime.artifact import ALIGNMENT, TensorInfo
from tenjit.runtime.inputs import Array
from tenjit.runtime.memory import address

#: In bytes. From here on, vector stores that straddle two cache lines cost more than aligning does.
_ALIGN_FROM = 1 << 16
#: And from here on `malloc` may return memory to the system, so that each call faults it in again.
_RECYCLE_FROM = 1 << 20
_FAILURES = MemoryError, OSError, OverflowError, ValueError


class OutputMemory:
    """Makes the arrays of one output. It keeps the last large block that a caller has dropped."""

    def __init__(self, info: TensorInfo) -> None:
        self._info = info
        self.free()

    def free(self) -> None:
        """The spare block, and those that callers still hold once they drop them."""
        self._spare: deque[Array] = deque(maxlen=1)

    def new(self, shape: tuple[int, ...]) -> Array:
        return self.maker(shape)()

    def maker(self, shape: tuple[int, ...]) -> Callable[[], Array]:
        size = math.prod(shape) * self._info.dtype.itemsize
        if 0 < size < _ALIGN_FROM:
            return partial(np.empty, shape, self._info.dtype)
        return partial(self._aligned, shape, size)

    def _aligned(self, shape: tuple[int, ...], size: int) -> Array:
        try:
            room = size + ALIGNMENT
            block = self._recycled(room) if size >= _RECYCLE_FROM else np.empty(room, np.uint8)
            return np.ndarray(shape, self._info.dtype, block, -address(block) % ALIGNMENT)
        except _FAILURES:
            raise _too_large(self._info, shape) from None

    def _recycled(self, size: int) -> Array:
        block = None
        with contextlib.suppress(IndexError):
            block = self._spare.pop()
        if block is None or not size <= block.size <= 2 * size:
            block = np.empty(size + size // 8, np.uint8)  # It may be growing.
        # Every view of the result holds on to this array, and to no other.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, self._spare.append, block).atexit = False
        return lent


def zeros(info: TensorInfo, shape: tuple[int, ...]) -> Array:
    """Resident only where written, as a cache fills slowly. `np.zeros` would take huge pages."""
    count = math.prod(shape)
    try:
        if (size := count * info.dtype.itemsize) < _RECYCLE_FROM:
            return np.zeros(shape, info.dtype)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # The kernel may have been built without them.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        return np.frombuffer(pages, info.dtype, count).reshape(shape)
    except _FAILURES:
        raise _too_large(info, shape) from None


def _too_large(info: TensorInfo, shape: tuple[int, ...]) -> Error:
    return Error(f"cannot allocate {info.name!r}, which is {info.dtype}{list(shape)}")
