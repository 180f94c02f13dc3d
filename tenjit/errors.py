"""The errors that tenjit raises on purpose."""


class Error(Exception):
    """Base of every error that tenjit raises on purpose."""


class UnsupportedError(Error):
    """The model or function is valid, but tenjit cannot compile it."""


class InputError(Error):
    """The arguments of a call do not fit the model."""


class ModelError(Error):
    """The model is unreadable or contradicts itself."""


class InternalError(Error):
    """A bug in the compiler. Its `__cause__` is what went wrong."""


class ValuesNeeded(UnsupportedError):
    """The model compiles only for given values of some of its inputs."""

    def __init__(self, message: str, names: list[str] | None = None) -> None:
        super().__init__(message)
        self.names = names or []
