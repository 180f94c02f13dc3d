"""Aligned memory for weights and arenas, and memory for outputs."""

import contextlib
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenjit.errors import Error
from tenjit.runtime.artifact import ALIGNMENT, TensorInfo

_HUGE_PAGE = 2 << 20


def allocate(size: int) -> np.ndarray[Any, Any]:
    """`size` bytes. Large blocks lie in huge pages, as kernels would otherwise wait on the TLB."""
    huge = size >= _HUGE_PAGE // 2
    alignment = _HUGE_PAGE if huge else ALIGNMENT
    try:
        if huge:
            pages = mmap.mmap(-1, size + 2 * alignment, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # The kernel may have been built without them.
                pages.madvise(mmap.MADV_HUGEPAGE)
            block = np.frombuffer(pages, np.uint8)
        else:
            block = np.empty(size + alignment, np.uint8)
    except (OSError, MemoryError, OverflowError, ValueError):
        raise Error(f"cannot allocate {size} bytes") from None
    return block[-address(block) % alignment :][:size]


def new_arrays(
    outputs: Sequence[TensorInfo], shapes: Sequence[tuple[int, ...]]
) -> list[np.ndarray[Any, Any]]:
    try:
        return [np.empty(shape, info.dtype) for info, shape in zip(outputs, shapes)]
    except (MemoryError, ValueError) as error:
        raise Error(f"cannot allocate the outputs: {error}") from None


def address(array: np.ndarray[Any, Any]) -> int:
    return array.ctypes.data
