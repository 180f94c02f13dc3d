"""Stamps a pickle with the build of tenjit that made it, and refuses that of any other build.

A pickled model holds machine code, which depends on private layouts such as `Frame`.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from tenjit.errors import UnsupportedError

_PACKAGE = Path(__file__).parents[1]


def stamped(restore: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """A result for `__reduce__` that checks the build, and then calls `restore(*arguments)`."""
    return _restore, (_Stamp(), restore, *arguments)


def _restore(_: object, restore: Callable[..., Any], *arguments: Any) -> Any:
    return restore(*arguments)


class _Stamp:
    """Comes first in a pickle, so the build is checked before any other name is looked up."""

    def __reduce__(self) -> tuple[Any, ...]:
        return check, (_version(),)


def check(version: str) -> None:
    """Refuse another build's pickle. Those of every release name this function: keep it here."""
    if version != _version():
        raise UnsupportedError(
            f"the model was pickled by {version}, and this is {_version()}: install the same on"
            " both sides, or export the model, which gives a file that later releases load"
        )


@cache
def _version() -> str:
    return f"tenjit build {source_digest(_PACKAGE)[:12]} on {sys.implementation.cache_tag}"


def source_digest(package: Path) -> str:
    """A hash of the package's Python files, as they are on disk now.

    Its other files are read only to export a library or to print a report, so no artifact depends
    on them.
    """
    digest = hashlib.sha256()
    for folder, folders, names in os.walk(package):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for path in sorted(f"{folder}/{name}" for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                digest.update(os.fsencode(path.removeprefix(str(package))) + file.readall())
    return digest.hexdigest()
