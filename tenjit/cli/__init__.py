"""The `tenjit` command. Each subcommand imports what it needs when it runs, so start-up is
quick."""

import errno
import os
import shlex
import sys
import tempfile
import traceback
from collections.abc import Sequence

import typer

from tenjit.cli.bench import bench
from tenjit.cli.commands import cache_app, check, explain, export, run
from tenjit.cli.flags import report, with_compile_flags
from tenjit.cli.generate import chat, generate, with_sampling_flags
from tenjit.cli.opt import opt
from tenjit.errors import Error, InternalError

app = typer.Typer(
    help="Compile tensor programs to machine code, and run them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(with_compile_flags(run))
app.command()(with_compile_flags(export, without="threads"))
for command in bench, explain, check:
    app.command()(with_compile_flags(command))
app.command()(opt)
for talk in generate, chat:
    app.command()(with_compile_flags(with_sampling_flags(talk), without="dims"))
app.add_typer(cache_app, name="cache")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0, with 1 after a failure, or with 2 after a wrong call."""
    try:
        app(arguments, prog_name="tenjit")
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            error = Error(f"cannot write {error.filename or 'the output'}: {error.strerror}")
        given = sys.argv[1:] if arguments is None else arguments
        report(_crash_report(error, given) if _is_crash(error) else error)
        sys.exit(1)


def _is_crash(error: Exception) -> bool:
    """Whether `error` is a bug in tenjit for which no reproducer has been written."""
    if isinstance(error, InternalError):
        return not error.is_reported
    return not isinstance(error, Error | MemoryError)


def _crash_report(error: Exception, arguments: Sequence[str]) -> str:
    """Write the command and the traceback to a file, and return a message that names it."""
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
