"""Opens an exported library: the file that is at a path now, and only if it can run here."""

import ctypes
import hashlib
import mmap
import os
import platform
import re
from pathlib import Path
from typing import BinaryIO

from tenjit.errors import Error, ModelError, UnsupportedError, require_linux
from tenjit.lfs import reject_pointer
from tenjit.runtime import abi
from tenjit.runtime.locks import new_lock
from tenjit.runtime.manifest import Manifest

_DEVICES = ("cpu", "cuda")
#: By device and inode, with the time each was written. No library is ever unloaded, so its inode
#: is never reused.
_opened: dict[tuple[int, int], tuple[int, ctypes.CDLL, memoryview]] = {}
#: Those that came as bytes, by their digest.
_received: dict[bytes, "Library"] = {}
_lock = new_lock()


class Library:
    def __init__(self, file: BinaryIO) -> None:
        self.manifest = manifest = Manifest.read(file)
        if manifest.architecture != platform.machine() or manifest.device not in _DEVICES:
            raise UnsupportedError(
                f"{file.name}: the library is for {manifest.architecture} ({manifest.device}), and"
                f" this is {platform.machine()} ({' or '.join(_DEVICES)})"
            )
        #: The file's bytes, whatever becomes of its path.
        handle, self.content = _dlopen(file)
        functions = {verb: handle[f"{manifest.prefix}_{verb}"] for verb in abi.FUNCTIONS}
        for verb, function in functions.items():
            function.argtypes = abi.FUNCTIONS[verb]
        self.create, self.run = functions["create"], functions["run"]
        self.error, self.destroy = functions["error"], functions["destroy"]


def open_library(path: Path) -> Library:
    require_linux()
    reject_pointer(path)
    try:
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            return Library(file)
    except (OSError, ValueError, AttributeError) as error:
        raise ModelError(f"{path}: cannot load the library: {_reason(error)}") from None


def library_from_bytes(content: bytes) -> Library:
    """The same bytes give the same library, since none is ever unloaded."""
    require_linux()
    digest, name = hashlib.sha256(content).digest(), "a pickled model"
    with _lock:
        if digest not in _received:
            try:
                with open(name, "r+b", opener=lambda *_: os.memfd_create("tenjit")) as file:
                    file.write(content)
                    file.flush()
                    _received[digest] = Library(file)
            except OSError as error:
                raise Error(f"{name}: cannot load the library: {_reason(error)}") from None
        return _received[digest]


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or re.sub(r"/proc/\S+: ", "", str(error))


def _dlopen(file: BinaryIO) -> tuple[ctypes.CDLL, memoryview]:
    """Load the very file that was checked, whatever has become of its path."""
    status = os.fstat(file.fileno())
    identity = status.st_dev, status.st_ino
    with _lock:
        if identity not in _opened:
            # For a name that it has seen, dlopen gives the old library. So each gets a spelling of
            # its own: its number in binary, in steps that lead nowhere.
            detour = f"{len(_opened):b}".replace("0", "/").replace("1", "./")
            folder = os.path.realpath("/proc/self/fd")
            handle = ctypes.CDLL(f"{folder}/{detour}{file.fileno()}")
            _opened[identity] = status.st_mtime_ns, handle, _map(file, status.st_size)
        written, handle, content = _opened[identity]
    if written != status.st_mtime_ns:
        raise ModelError(
            f"{file.name}: the library was written to while this process had it loaded: replace a"
            " library by renaming a new file over it"
        )
    return handle, content


def _map(file: BinaryIO, size: int) -> memoryview:
    """For good. Python's own `mmap` would keep a file descriptor too."""
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.restype = ctypes.c_ssize_t
    arguments = 0, size, mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), 0
    if (start := function(*map(ctypes.c_ssize_t, arguments))) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memoryview((ctypes.c_char * size).from_address(start))
