"""Errors that say where in a model they arose."""

from collections.abc import Iterator
from contextlib import contextmanager

from tenjit.errors import Error, InternalError


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` in front of the message of any error raised meanwhile.

    What is raised by accident becomes an `InternalError`.
    """
    try:
        yield
    except Error as error:
        error.args = (f"{place}: {error}",)
        raise
    except MemoryError:
        raise
    except Exception as error:
        summary = f"{type(error).__name__}: {error}".partition("\n")[0]
        advice = "This is a bug in tenjit, even if the model is malformed. Please report it."
        raise InternalError(
            f"{place}: internal error in the importer: {summary}\n{advice}"
        ) from error
