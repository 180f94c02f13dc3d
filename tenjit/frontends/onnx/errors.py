"""Errors that say where in a model they arose."""

from collections.abc import Iterator
from contextlib import contextmanager

from tenjit.errors import Error


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` in front of the message of any error raised meanwhile."""
    try:
        yield
    except Error as error:
        error.args = (f"{place}: {error}",)
        raise
