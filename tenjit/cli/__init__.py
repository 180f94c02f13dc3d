"""The `tenjit` command. Each command loads what it needs when it runs, so starting is quick."""

import sys
from collections.abc import Sequence

import typer

from tenjit.cli import cache
from tenjit.cli.bench import bench
from tenjit.cli.chat import chat
from tenjit.cli.check import check
from tenjit.cli.crash import crash_report, is_crash
from tenjit.cli.explain import explain
from tenjit.cli.export import export
from tenjit.cli.flags import report
from tenjit.cli.generate import generate
from tenjit.cli.opt import opt
from tenjit.cli.run import run

app = typer.Typer(
    help="Compile tensor programs to machine code, and run them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in run, export, bench, explain, check, opt, generate, chat:
    app.command()(command)
app.add_typer(cache.app, name="cache")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0, with 1 after a failure, or with 2 after a wrong call."""
    try:
        app(arguments, prog_name="tenjit")
    except Exception as error:
        given = sys.argv[1:] if arguments is None else arguments
        report(crash_report(error, given) if is_crash(error) else error)
        sys.exit(1)
