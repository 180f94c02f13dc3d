"""Tells the C files that export wrote, and may replace, from those that a user wrote or edited."""

import contextlib
import hashlib
from pathlib import Path

from tenjit.compiler.export.sources import PublicSources
from tenjit.errors import Error
from tenjit.runtime.abi import LibraryManifest

_SEAL = b"\n/* tenjit export replaces this file only while it is unedited: %s */\n"


def sealed(content: bytes) -> bytes:
    """With a checksum in a last line."""
    return content + _SEAL % hashlib.sha256(content).hexdigest()[:16].encode()


def is_users(file: Path, library: Path) -> bool:
    """Whether `file`, which goes with `library`, holds anything but what an export wrote."""
    if not file.exists():
        return False
    content = file.read_bytes()
    if content == sealed(content[: -len(sealed(b""))]):
        return False
    # The first release wrote no checksum, but its files follow from their library's manifest.
    with contextlib.suppress(OSError, Error), library.open("rb") as opened:
        earlier = PublicSources(LibraryManifest.read(opened))
        return content not in (earlier.header().encode(), earlier.example().encode())
    return True
