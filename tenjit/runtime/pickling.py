"""Keeps a pickle from any tenjit but the one that made it: its code depends on private layouts."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from tenjit.errors import UnsupportedError

_PACKAGE = Path(__file__).parents[1]


def stamped(restore: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns for `restore(*arguments)`."""
    return _restore, (_Stamp(), restore, *arguments)


def _restore(_: object, restore: Callable[..., Any], *arguments: Any) -> Any:
    return restore(*arguments)


class _Stamp:
    """It comes first in the pickle, so it is checked before any other name is looked up."""

    def __reduce__(self) -> tuple[Any, ...]:
        return check, (_version(),)


def check(version: str) -> None:
    """Pickles of every release name this function."""
    if version != _version():
        raise UnsupportedError(
            f"the model was pickled by {version}, and this is {_version()}: install the same on"
            " both sides, or export the model, which gives a file that later releases load"
        )


@cache
def _version() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"tenjit build {digest.hexdigest()[:12]} on {sys.implementation.cache_tag}"
