"""Writes a whole file, or leaves what was there."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tenjit.errors import Error


@contextmanager
def replaced(path: Path, contents: str) -> Iterator[Path]:
    """Yields the file to write, which then takes the place of `path`."""
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            yield path
            return
        final = Path(os.path.realpath(path))
        partial = final.with_name(f".tenjit-{secrets.token_hex(8)}{final.suffix}")
        try:
            yield partial
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"{path}: cannot write {contents}: {error.strerror}") from None
