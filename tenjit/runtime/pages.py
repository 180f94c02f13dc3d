"""Lets go of the pages of LLVM's library, which a model does not need once it is linked."""

import ctypes
import mmap
import re
from pathlib import Path

#: It takes some milliseconds, which only a model with so many bytes of weights can spare.
WORTH_RELEASING = 32 << 20
#: A read-only mapping that the dynamic loader has not written to either.
_CLEAN = re.compile(
    rb"^(\w+)-(\w+) r-.p .*/libllvmlite\.so\n(?:(?!Anonymous).*\n)*Anonymous: +0 kB", re.MULTILINE
)


def release_llvm() -> None:
    """The kernel maps many pages around each that is touched, so a few calls make 35 MiB resident.

    They stay in the page cache, and come back if they are touched again.
    """
    try:
        mappings = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for bounds in _CLEAN.findall(mappings):
        start, end = (int(bound, 16) for bound in bounds)
        madvise(start, end - start, mmap.MADV_DONTNEED)
