"""Aligned memory for weights and arenas, and the addresses of arrays."""

import contextlib
import ctypes
import mmap
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from tenjit.errors import Error
from tenjit.runtime.artifact import ALIGNMENT

_HUGE_PAGE = 2 << 20
_Item = TypeVar("_Item")


class ArrayField(IntEnum):
    """Where NumPy's C interface puts the parts of an array, in bytes from its `id`."""

    DATA = object.__basicsize__
    TYPE = DATA - 8
    RANK = DATA + 8
    SHAPE = DATA + 16
    DTYPE = DATA + 40
    FLAGS = DATA + 48


_DATA, _word_at = int(ArrayField.DATA), ctypes.c_int64.from_address


def allocate(size: int) -> np.ndarray[Any, Any]:
    """`size` bytes. Large blocks lie in huge pages, as kernels would otherwise wait on the TLB."""
    # A huge page is all resident at once, so one that would be mostly empty is not worth it.
    huge = (size + _HUGE_PAGE // 2) // _HUGE_PAGE * _HUGE_PAGE
    try:
        if huge <= 0:
            block = np.empty(size + ALIGNMENT, np.uint8)
            return block[-address(block) % ALIGNMENT :][:size]
        pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, MemoryError, OverflowError, ValueError):
        raise Error(f"cannot allocate {size} bytes") from None
    block = np.frombuffer(pages, np.uint8)
    start = -address(block) % _HUGE_PAGE
    with contextlib.suppress(OSError):  # The kernel may have been built without them.
        pages.madvise(mmap.MADV_HUGEPAGE, start, huge)
    return block[start:][:size]


def keep_forever(value: object) -> None:
    """Leak a reference, so that not even the interpreter's exit frees what threads still use."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def take(idle: list[_Item], place: int = -1) -> _Item | None:
    """Something that no other thread is using, if there is any. With a `place` of 0 all get a turn,
    as they must if each frees its own memory after small calls."""
    try:
        return idle.pop(place)
    except IndexError:
        return None


def address(array: np.ndarray[Any, Any]) -> int:
    """`array.ctypes.data`, at a tenth of the cost."""
    assert isinstance(array, np.ndarray)
    return _word_at(id(array) + _DATA).value
