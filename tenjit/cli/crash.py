"""What the command line says of a bug outside the passes and code generation."""

import os
import shlex
import tempfile
import traceback
from collections.abc import Sequence

from tenjit.errors import Error, InternalError


def is_crash(error: Exception) -> bool:
    if isinstance(error, InternalError):
        return not error.is_reported
    return not isinstance(error, Error | MemoryError)


def crash_report(error: Exception, arguments: Sequence[str]) -> str:
    """There is no IR to make a reproducer of, so the command and the traceback go to a file."""
    summary = f"internal error: {type(error).__name__}: {error}"
    summary = (str(error) if isinstance(error, InternalError) else summary).partition("\n")[0]
    command = shlex.join(["tenjit", *map(str, arguments)])
    try:
        handle, path = tempfile.mkstemp(".txt", "tenjit-crash-")
        with os.fdopen(handle, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines([command, "\n\n", *traceback.format_exception(error)])
        advice = f"Please report it with {path}, and with the model if you can"
    except OSError as problem:
        advice = f"No report could be written: {problem.strerror}"
    return f"{summary}\nThis is a bug in tenjit. {advice}."
