"""The errors that tenjit raises on purpose."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


class Error(Exception):
    """Base of every error that tenjit raises on purpose."""


class UnsupportedError(Error):
    """The model or function is valid, but tenjit cannot compile it."""


class InputError(Error):
    """The arguments of a call do not fit the model."""


@cache
def _input_error_class(kind: type) -> type[InputError]:
    def reduce(error: InputError) -> tuple[object, ...]:
        return input_error, (kind, *error.args)

    return type(kind.__name__, (InputError, kind), {"__reduce__": reduce, "__module__": __name__})


def input_error(kind: type, message: str) -> InputError:
    """An `InputError` that is also the `kind` that the source framework raises."""
    return _input_error_class(kind)(message)


class ModelError(Error):
    """The model is unreadable or contradicts itself."""


class InternalError(Error):
    """A bug in the compiler. Its `__cause__` is what went wrong."""

    #: Whether its message already tells of a reproducer.
    is_reported = False


class ValuesNeeded(UnsupportedError):
    """The model compiles only for given values of some of its inputs."""

    def __init__(self, message: str, names: list[str] | None = None) -> None:
        super().__init__(message)
        self.names = names or []


@contextmanager
def memory_for(purpose: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise Error(f"cannot allocate memory for {purpose}: {error}".removesuffix(": ")) from error


def require_linux() -> None:
    if sys.platform != "linux":
        raise UnsupportedError(f"tenjit needs Linux, not {sys.platform}")


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that no name can act on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
