"""Allocates weights, arenas, outputs and a session's state, and decides when to free them."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tenjit.errors import Error
from tenjit.runtime.artifact import ALIGNMENT, TensorInfo
from tenjit.runtime.inputs import Array
from tenjit.runtime.threads import new_lock

HUGE_PAGE = 2 << 20
_Item = TypeVar("_Item")


def allocate(size: int) -> np.ndarray[Any, Any]:
    """An aligned array of `size` bytes. A large one gets huge pages, to spare kernels TLB
    misses."""
    # A huge page is all resident at once, so one that would be mostly empty is not worth it.
    huge = (size + HUGE_PAGE // 2) // HUGE_PAGE * HUGE_PAGE
    try:
        if huge <= 0:
            block = np.empty(size + ALIGNMENT, np.uint8)
            return block[-address(block) % ALIGNMENT :][:size]
        pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, MemoryError, OverflowError, ValueError):
        raise Error(f"cannot allocate {size} bytes") from None
    block = np.frombuffer(pages, np.uint8)
    start = -address(block) % HUGE_PAGE
    with contextlib.suppress(OSError):  # The kernel may have been built without them.
        pages.madvise(mmap.MADV_HUGEPAGE, start, huge)
    return block[start:][:size]


_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


def free_blocks(last: int) -> None:
    """Free the overflow blocks of a call, each of which starts with the address of the next."""
    while block := last:
        last = ctypes.c_int64.from_address(block).value
        _free(block)


#: In bytes. From here on, vector stores that straddle two cache lines cost more than aligning does.
_ALIGN_FROM = 1 << 16
#: And from here on `malloc` may return memory to the system, so that each call faults it in again.
_RECYCLE_FROM = 1 << 20
_FAILURES = MemoryError, OSError, OverflowError, ValueError


class OutputMemory:
    """Allocates the arrays of one output, and reuses the last large block that a caller dropped."""

    def __init__(self, info: TensorInfo) -> None:
        self._info = info
        self.free()

    def free(self) -> None:
        """Free the spare block. Those that callers still hold will not be kept either."""
        self._spare: deque[Array] = deque(maxlen=1)

    def new(self, shape: tuple[int, ...]) -> Array:
        return self.maker(shape)()

    def maker(self, shape: tuple[int, ...]) -> Callable[[], Array]:
        """A function that allocates an array of `shape`."""
        size = math.prod(shape) * self._info.dtype.itemsize
        if 0 < size < _ALIGN_FROM:
            return partial(np.empty, shape, self._info.dtype)
        return partial(self._aligned, shape, size)

    def _aligned(self, shape: tuple[int, ...], size: int) -> Array:
        try:
            padded = size + ALIGNMENT
            block = self._recycled(padded) if size >= _RECYCLE_FROM else np.empty(padded, np.uint8)
            return np.ndarray(shape, self._info.dtype, block, -address(block) % ALIGNMENT)
        except _FAILURES:
            raise _too_large(self._info, shape) from None

    def _recycled(self, size: int) -> Array:
        block = None
        with contextlib.suppress(IndexError):
            block = self._spare.pop()
        if block is None or not size <= block.size <= 2 * size:
            block = np.empty(size + size // 8, np.uint8)  # The next may be larger.
        # Every view of the result refers to `lent`, so the block is free once that is gone.
        lent = np.frombuffer(block.data, np.uint8)
        weakref.finalize(lent, self._spare.append, block).atexit = False
        return lent


def zeros(info: TensorInfo, shape: tuple[int, ...]) -> Array:
    """Zeros whose pages become resident only when written, for a KV cache that fills slowly.

    `np.zeros` would take huge pages.
    """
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


#: A call is *small* if it needs under 1 / SLACK of what is kept, and WORTH_FREEING bytes are kept.
SLACK, WORTH_FREEING = 4, 4 << 20
#: Memory is freed after this many small calls in a row.
PATIENCE = 64
#: The words of a `Usage`.
PEAK, SMALL_CALLS = range(2)


class Usage:
    """Decides when a model frees the memory that it keeps between calls.

    Only a run of small calls frees it, so calls that alternate in size cause no page faults.
    `replay`, the CUDA runtime and library.c follow the same rule.
    """

    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * 2)()

    def has_shrunk(self, held: int, needed: int) -> bool:
        """Record the bytes that a call held and needed, and return whether to free what is kept."""
        words = self.words
        words[PEAK] = peak = max(words[PEAK], held)
        is_small = peak >= WORTH_FREEING and needed < peak // SLACK
        words[SMALL_CALLS] = count = words[SMALL_CALLS] + 1 if is_small else 0
        if count > PATIENCE:
            words[PEAK] = words[SMALL_CALLS] = 0
        return count > PATIENCE


class Workspace:
    """The memory that CPU executables keep between calls.

    The compilations of one function share a workspace. Otherwise one that was made for a single
    large call would never see the small calls that free its memory.
    """

    def __init__(self) -> None:
        #: Arenas that no call is using, with their addresses.
        self.arenas: list[tuple[Array, int]] = []
        self.usage = Usage()
        self._outputs: weakref.WeakSet[OutputMemory] = weakref.WeakSet()
        self._lock = new_lock()

    def add(self, outputs: Iterable[OutputMemory]) -> None:
        with self._lock:
            self._outputs.update(outputs)

    def new_arena(self, size: int) -> Array:
        return allocate(size)

    def keep(self, arena: tuple[Array, int]) -> None:
        self.arenas.append(arena)

    def free(self) -> None:
        self.arenas.clear()
        with self._lock:
            for output in self._outputs:
                output.free()


def keep_forever(value: object) -> None:
    """Leak a reference, so that not even the interpreter's exit frees what threads still use."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def take(idle: list[_Item], index: int = -1) -> _Item | None:
    """Pop an item from a list that threads share, or return None if it is empty.

    With an `index` of 0 the items are used in rotation. Items that free their own memory after
    small calls need that, or some would never see a call.
    """
    try:
        return idle.pop(index)
    except IndexError:
        return None


class ArrayField(IntEnum):
    """The offsets of the fields of NumPy's `PyArrayObject`, in bytes from an array's `id`."""

    DATA = object.__basicsize__
    TYPE = DATA - 8
    RANK = DATA + 8
    SHAPE = DATA + 16
    DTYPE = DATA + 40
    FLAGS = DATA + 48


_DATA, _word_at = int(ArrayField.DATA), ctypes.c_int64.from_address


def address(array: np.ndarray[Any, Any]) -> int:
    """`array.ctypes.data`, at a tenth of the cost."""
    assert isinstance(array, np.ndarray)
    return _word_at(id(array) + _DATA).value
