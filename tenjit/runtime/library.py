"""Opens an exported library: the file that is at a path now, and only if it can run here."""

import ctypes
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tenjit.errors import ModelError, UnsupportedError
from tenjit.runtime import abi
from tenjit.runtime.locks import new_lock
from tenjit.runtime.manifest import Manifest


@dataclass(frozen=True)
class Library:
    manifest: Manifest
    create: Any
    run: Any
    error: Any
    destroy: Any


_DEVICES = ("cpu", "cuda")
#: By device and inode, with the time each was written. No library is ever unloaded, so its inode
#: is never reused.
_opened: dict[tuple[int, int], tuple[int, ctypes.CDLL]] = {}
_lock = new_lock()


def open_library(path: Path) -> Library:
    if sys.platform != "linux":
        raise UnsupportedError(f"tenjit needs Linux, not {platform.platform()}")
    try:
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            manifest = Manifest.read(file)
            if manifest.architecture != platform.machine() or manifest.device not in _DEVICES:
                raise UnsupportedError(
                    f"{path}: the library is for {manifest.architecture} ({manifest.device}), and"
                    f" this is {platform.machine()} ({' or '.join(_DEVICES)})"
                )
            handle = _dlopen(file)
        functions = {verb: handle[f"{manifest.prefix}_{verb}"] for verb in abi.FUNCTIONS}
    except (OSError, ValueError, AttributeError) as error:
        reason = getattr(error, "strerror", None) or re.sub(r"/proc/\S+: ", "", str(error))
        raise ModelError(f"{path}: cannot load the library: {reason}") from None
    for verb, function in functions.items():
        function.argtypes = abi.FUNCTIONS[verb]
    return Library(manifest, **functions)


def _dlopen(file: BinaryIO) -> ctypes.CDLL:
    """Load the very file that was checked, whatever has become of its path."""
    status = os.fstat(file.fileno())
    identity = status.st_dev, status.st_ino
    with _lock:
        if identity not in _opened:
            # For a name that it has seen, dlopen gives the old library. So each gets a spelling of
            # its own: its number in binary, in steps that lead nowhere.
            detour = f"{len(_opened):b}".replace("0", "/").replace("1", "./")
            folder = os.path.realpath("/proc/self/fd")
            _opened[identity] = status.st_mtime_ns, ctypes.CDLL(f"{folder}/{detour}{file.fileno()}")
        written, handle = _opened[identity]
    if written != status.st_mtime_ns:
        raise ModelError(
            f"{file.name}: the library was written to while this process had it loaded: replace a"
            " library by renaming a new file over it"
        )
    return handle
