"""The cache's folder: private, written atomically, and bounded."""

import contextlib
import os
import re
import stat
import threading
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tenjit.compiler.cache import records

MAX_BYTES = 10 << 30
#: Every write lists the folder, so many small files would slow it down.
MAX_FILES = 4096
#: An unfinished file that has not grown for this long was left by a writer that was killed.
ABANDONED_SECONDS = 600

ENTRY, MANIFEST, _UNFINISHED = ".tenjit-entry", ".tenjit-manifest", ".tenjit-unfinished"
_OURS = re.compile(rf"[0-9a-f]{{64}}(\{ENTRY}|\{MANIFEST}|\{_UNFINISHED})")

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
        self._head: records.Bytes | None = None
        self._lock, self._closed = threading.Lock(), False

    def begin(self, head: records.Bytes) -> None:
        """Write the first array now, from any thread. After a failure, `finish` tries again."""
        with self._lock, contextlib.suppress(OSError):
            if not self._closed and self._head is None:
                self._write([head.data])
                self._head = head

    def finish(self, value: Any) -> None:
        """Write `value` and rename the file into place. Raises OSError if the disk is full.

        The file is not synced, since the checksum detects one that a crash has torn.
        """
        with self._lock:
            self._closed = True
            self._write(records.encode(self._path.name, value, self._head))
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
        with open(self._unfinished, mode, opener=partial(os.open, mode=0o600)) as file:
            file.writelines(parts)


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
                return records.decode(name, file)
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
