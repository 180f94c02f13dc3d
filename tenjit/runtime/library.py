"""Opens an exported library: the file that is at a path now, and only if it can run here."""

import contextlib
import ctypes
import hashlib
import itertools
import mmap
import os
import platform
import re
import weakref
from pathlib import Path
from typing import BinaryIO

from tenjit.errors import Error, ModelError, UnsupportedError, require_linux
from tenjit.files import reject_lfs_pointer
from tenjit.runtime import abi
from tenjit.runtime.locks import new_lock
from tenjit.runtime.manifest import Manifest

_DEVICES = ("cpu", "cuda")
#: By device and inode: when the file that was last loaded from there had been written.
_written: dict[tuple[int, int], int] = {}
#: Those that came as bytes, by their digest.
_received: "weakref.WeakValueDictionary[bytes, Library]" = weakref.WeakValueDictionary()
_loads = itertools.count()
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_lock = new_lock()


class Library:
    """Its functions and its content are valid for as long as it lives."""

    def __init__(self, file: BinaryIO) -> None:
        self.manifest = manifest = Manifest.read(file)
        if manifest.architecture != platform.machine() or manifest.device not in _DEVICES:
            raise UnsupportedError(
                f"{file.name}: the library is for {manifest.architecture} ({manifest.device}), and"
                f" this is {platform.machine()} ({' or '.join(_DEVICES)})"
            )
        handle, size = _dlopen(file), os.fstat(file.fileno()).st_size
        # Not at exit, when a daemon thread may still be inside a call.
        weakref.finalize(self, _dlclose, handle).atexit = False
        start = _map(file, size)
        weakref.finalize(self, _libc.munmap, *_words(start, size)).atexit = False
        #: The file's bytes, whatever becomes of its path.
        self.content = memoryview((ctypes.c_char * size).from_address(start))
        functions = {verb: handle[f"{manifest.prefix}_{verb}"] for verb in abi.FUNCTIONS}
        for verb, function in functions.items():
            function.argtypes = abi.FUNCTIONS[verb]
        self.create, self.run = functions["create"], functions["run"]
        self.error, self.destroy = functions["error"], functions["destroy"]


def open_library(path: Path) -> Library:
    require_linux()
    reject_lfs_pointer(path)
    try:
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            return Library(file)
    except (OSError, ValueError, AttributeError) as error:
        raise ModelError(f"{path}: cannot load the library: {_reason(error)}") from None


def library_from_bytes(content: bytes) -> Library:
    """The same bytes give the same library, while it is in use."""
    require_linux()
    digest, name = hashlib.sha256(content).digest(), "a pickled model"
    with _lock:
        if (library := _received.get(digest)) is None:
            try:
                with open(name, "r+b", opener=lambda *_: os.memfd_create("tenjit")) as file:
                    file.write(content)
                    file.flush()
                    library = _received[digest] = Library(file)
            except OSError as error:
                raise Error(f"{name}: cannot load the library: {_reason(error)}") from None
        return library


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or re.sub(r"/proc/\S+: ", "", str(error))


def _dlopen(file: BinaryIO) -> ctypes.CDLL:
    """Load the very file that was checked, whatever has become of its path."""
    status = os.fstat(file.fileno())
    identity = status.st_dev, status.st_ino
    # For a name that it has seen, dlopen gives the old library. So each gets a spelling of its
    # own: its number in binary, in steps that lead nowhere.
    detour = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
    name = f"{os.path.realpath('/proc/self/fd')}/{detour}{file.fileno()}"
    with _lock:
        if _written.get(identity, status.st_mtime_ns) != status.st_mtime_ns and _is_loaded(name):
            raise ModelError(
                f"{file.name}: the library was written to while this process had it loaded:"
                " replace a library by renaming a new file over it"
            )
        _written[identity] = status.st_mtime_ns
        return ctypes.CDLL(name)


def _is_loaded(name: str) -> bool:
    with contextlib.suppress(OSError):
        _dlclose(ctypes.CDLL(name, os.RTLD_NOLOAD))
        return True
    return False


def _dlclose(handle: ctypes.CDLL) -> None:
    """A library that cannot end its workers is linked so that this leaves it loaded."""
    _libc.dlclose(*_words(handle._handle))


def _map(file: BinaryIO, size: int) -> int:
    """Python's own `mmap` would keep a file descriptor too."""
    start = _libc.mmap(*_words(0, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0))
    if start == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return start


def _words(*values: int) -> list[ctypes.c_ssize_t]:
    return list(map(ctypes.c_ssize_t, values))
