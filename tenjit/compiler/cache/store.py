"""The cache's folder, private, bounded and written atomically, and the format of its files.

A file holds blobs, the JSON that refers to them, and a trailer. Reading one runs no code, and
builds nothing but plain values and the artifact's dataclasses.
"""

import contextlib
import dataclasses
import json
import mmap
import os
import re
import stat
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from tenjit.runtime import artifact
from tenjit.runtime.memory import allocate

MAX_BYTES = 10 << 30
#: Every write lists the folder, so many small files would slow it down.
MAX_FILES = 4096
#: An unfinished file that has not grown for this long was left by a writer that was killed.
ABANDONED_SECONDS = 600

ENTRY, MANIFEST, _UNFINISHED = ".tenjit-entry", ".tenjit-manifest", ".tenjit-unfinished"
_OURS = re.compile(rf"[0-9a-f]{{64}}(\{ENTRY}|\{MANIFEST}|\{_UNFINISHED})")

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_warned: set[Path] = set()


def default_folder() -> Path:
    if chosen := os.environ.get("TENJIT_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    import platformdirs

    return platformdirs.user_cache_path("tenjit")


def _is_private(status: os.stat_result) -> bool:
    """Entries hold code that we run, so nobody but the user and root may be able to write them."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


class PendingFile:
    """A file being written. Its first array, the weights, can go ahead of the rest."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unfinished = path.with_name(os.urandom(32).hex() + _UNFINISHED)
        self._head: _Head | None = None
        self._lock, self._closed = threading.Lock(), False

    def begin(self, size: int, pieces: Iterable[Bytes]) -> Bytes | None:
        """Write the first array now, from any thread, and return it as mapped from the file.

        None if it is small, or cannot be written. It is then left to `finish`.
        """
        with self._lock, contextlib.suppress(OSError):
            if not self._closed and self._head is None and _MAP_FROM <= size <= MAX_BYTES:
                checksum = _checksum(self._path.name)
                with self._open("w+b") as file:
                    for piece in pieces:
                        file.write(piece.data)
                        checksum.update(piece.data)
                    file.flush()
                    self._head = _Head(_content(file), checksum)
                return self._head.array
        return None

    def finish(self, value: Any) -> None:
        """Write `value` and rename the file into place. Raises OSError if the disk is full.

        The file is not synced, since the checksum detects one that a crash has torn.
        """
        with self._lock:
            self._closed = True
            self._write(encode(self._path.name, value, self._head))
            with contextlib.suppress(FileNotFoundError):  # The cache was cleared meanwhile.
                os.utime(self._unfinished, ns=(time.time_ns(),) * 2)
                self._unfinished.replace(self._path)

    def discard(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._closed = True
            self._unfinished.unlink()

    def _write(self, parts: list[memoryview]) -> None:
        if sum(map(len, parts)) > MAX_BYTES:
            raise OSError(0, f"the model is over the cache's limit of {MAX_BYTES >> 30} GiB")
        if self._head is not None and self._unfinished.exists():
            mode, parts = "ab", parts[1:]
        else:
            mode = "wb"
        with self._open(mode) as file:
            file.writelines(parts)

    def _open(self, mode: str) -> IO[bytes]:
        return open(self._unfinished, mode, opener=partial(os.open, mode=0o600))


class Store:
    """A folder of values by name. Files are replaced, never changed, so readers need no lock."""

    def __init__(self) -> None:
        self.folder = default_folder()

    def open(self) -> bool:
        """Make the folder if need be. False, after a warning, if it cannot be used."""
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            if _is_private(self.folder.stat()):
                return True
            self.warn("other users can write to it")
        except OSError as error:
            self.warn(error.strerror)
        return False

    def warn(self, reason: str | None) -> None:
        if self.folder not in _warned:
            _warned.add(self.folder)
            warnings.warn(
                f"tenjit cannot cache in {self.folder}: {reason}. Set TENJIT_CACHE_DIR to a"
                " folder of your own, or pass cache=False",
                RuntimeWarning,
                stacklevel=2,
            )

    def get(self, name: str) -> Any:
        """None if the value is missing or damaged."""
        try:
            with open(self.folder / name, "rb") as file:
                if not _is_private(os.fstat(file.fileno())):
                    return None
                with contextlib.suppress(OSError):  # A read-only cache still serves.
                    os.utime(file.fileno(), ns=(time.time_ns(),) * 2)
                return decode(name, file)
        except OSError:
            return None

    def put(self, name: str, value: Any) -> None:
        with self.create(name) as file:
            file.finish(value)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[PendingFile]:
        file = PendingFile(self.folder / name)
        try:
            yield file
        finally:
            file.discard()
            with contextlib.suppress(OSError):  # A read-only cache still serves.
                self._evict()

    def files(self) -> dict[Path, os.stat_result]:
        """What the cache wrote, the most recently used first. The folder may hold more."""
        found = {}
        with contextlib.suppress(FileNotFoundError):
            for name in filter(_OURS.fullmatch, os.listdir(self.folder)):
                with contextlib.suppress(FileNotFoundError):  # Another process removed it.
                    found[self.folder / name] = (self.folder / name).lstat()
        ours = [item for item in found.items() if stat.S_ISREG(item[1].st_mode)]
        return dict(sorted(ours, key=lambda item: -item[1].st_mtime_ns))

    def clear(self) -> dict[Path, os.stat_result]:
        """Returns the files that were removed."""
        files = self.files()
        for path in files:
            path.unlink(missing_ok=True)
        return files

    def _evict(self) -> None:
        size = count = 0
        for path, status in self.files().items():
            if path.suffix != _UNFINISHED or time.time() - status.st_mtime < ABANDONED_SECONDS:
                size, count = size + status.st_size, count + 1
                if size <= MAX_BYTES and count <= MAX_FILES:
                    continue
            path.unlink(missing_ok=True)


# The format of a file

#: A file ends with where its JSON starts, then a checksum of its name and all that comes before.
_OFFSET_BYTES, _CHECKSUM_BYTES = 8, 16
#: Smaller files are read, because each mapping keeps a file descriptor.
_MAP_FROM = 1 << 20


class _Head(NamedTuple):
    """An array that has been written ahead, and the checksum of the file up to its end."""

    array: Bytes
    checksum: xxhash.xxh3_128


def encode(name: str, value: Any, head: _Head | None = None) -> list[memoryview]:
    """The parts of the file that holds `value`, starting with `head`. Arrays are not copied."""
    encoder = _Encoder(head.array if head else None)
    text = json.dumps(encoder.encode(value)).encode()
    start, _ = encoder.add(text)
    parts = [*encoder.parts, memoryview(start.to_bytes(_OFFSET_BYTES))]
    checksum = head.checksum.copy() if head else _checksum(name)
    for part in parts[bool(head) :]:
        checksum.update(part)
    return [*parts, memoryview(checksum.digest())]


def decode(name: str, file: IO[bytes]) -> Any:
    """The value that was encoded under `name`, or None if the file is damaged."""
    content = _content(file)
    body, checksum = content[:-_CHECKSUM_BYTES], _checksum(name)
    checksum.update(body.data)
    if checksum.digest() != content[-_CHECKSUM_BYTES:].tobytes():
        return None
    text = body[int.from_bytes(body[-_OFFSET_BYTES:].tobytes()) : -_OFFSET_BYTES].tobytes()
    return json.loads(text, object_hook=lambda node: _decode(node, body))


def _checksum(name: str) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(name.encode())


def _content(file: IO[bytes]) -> Bytes:
    size = os.fstat(file.fileno()).st_size
    if size < _MAP_FROM:
        content = allocate(size)
        return content[: file.readinto(content.data)]  # type: ignore[attr-defined]
    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(OSError):  # The kernel may have been built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class _Encoder:
    """What JSON has no type for becomes `{kind: content}`."""

    def __init__(self, head: Bytes | None) -> None:
        self.parts: list[memoryview] = [] if head is None else [head.data]
        self._head, self._size = head, sum(map(len, self.parts))

    def add(self, blob: bytes | Bytes) -> tuple[int, int]:
        if blob is self._head:
            return 0, len(blob)
        padding = bytes(-self._size % artifact.ALIGNMENT)
        start = self._size + len(padding)
        self.parts += [memoryview(padding), memoryview(blob)]  # type: ignore[arg-type]
        self._size = start + len(blob)
        return start, self._size

    def encode(self, value: Any) -> Any:
        match value:
            case None | str() | int() | float():
                return value
            case list():
                return [self.encode(item) for item in value]
            case tuple():
                return {"tuple": self.encode(list(value))}
            case frozenset():
                return {"frozenset": self.encode(list(value))}
            case Mapping():
                return {"dict": self.encode([list(item) for item in value.items()])}
            case bytes():
                return {"bytes": self.add(value)}
            case np.ndarray() if value.dtype == np.uint8 and value.ndim == 1:
                return {"array": self.add(value)}
            case np.dtype():
                return {"dtype": value.name}
            case _ if getattr(artifact, type(value).__name__, None) is type(value):
                fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
                return {type(value).__name__: self.encode(fields)}
        raise TypeError(f"a record cannot hold a {type(value).__name__}")


def _decode(node: dict[str, Any], body: Bytes) -> Any:
    ((kind, content),) = node.items()
    match kind:
        case "tuple":
            return tuple(content)
        case "frozenset":
            return frozenset(content)
        case "dict":
            return dict(content)
        case "bytes":
            return body[slice(*content)].tobytes()
        case "array":
            return body[slice(*content)]
        case "dtype":
            if content == "bfloat16":
                import ml_dtypes  # noqa: F401  (registers the name)
            return np.dtype(content)
    return getattr(artifact, kind)(*content)
