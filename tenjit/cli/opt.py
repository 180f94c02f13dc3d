"""`tenjit opt`."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tenjit.cli import flags
from tenjit.errors import Error, ModelError

_SEPARATOR = "// -----"


def opt(
    file: Annotated[str, typer.Argument(metavar="FILE.mlir", help="tj IR; - is standard input.")],
    passes: Annotated[
        str, typer.Option(metavar="A,B", help="The passes to run. With none, only verify.")
    ] = "",
    target: flags.Target = "host",
    weights: flags.Weights = None,
    seed: Annotated[int | None, typer.Option(help="For the pass fix-seed.")] = None,
    locations: Annotated[bool, typer.Option("--locations", help="Print source ops too.")] = False,
) -> None:
    """Run passes on IR text, verifying after each, or replay an internal error's reproducer."""
    from tenjit.compiler.pipeline import PASSES, run_passes, run_pipeline
    from tenjit.compiler.reproducer import Settings, make_up_weights
    from tenjit.dialect import Graph
    from tenjit.dialect.verifier import verify
    from tenjit.options import Options

    names = [name.strip() for name in passes.split(",") if name.strip()]
    if unknown := [name for name in names if name not in PASSES]:
        message = f"there is no pass {unknown[0]!r}; there are {', '.join(PASSES)}"
        raise typer.BadParameter(message, param_hint="--passes")
    options = Options(**flags.checked_options(target=target, seed=seed, weights=weights))
    recorded = Settings.read(whole := _read(file))
    if recorded and options != Options():
        raise typer.BadParameter("a reproducer has its own target, weights and seed")
    settings, failed = recorded or Settings.chosen(options), False
    for line, text in _parts(whole):
        if line > 1:
            typer.echo(_SEPARATOR)
        try:
            graph = Graph("\n" * (line - 1) + text)  # So that MLIR reports the file's own lines.
            verify(graph)
            if recorded:
                make_up_weights(graph)
            if recorded and not names:
                run_pipeline(graph, settings, text)
            for name in names:
                run_passes(graph, [name], settings.processor, settings.options)
                verify(graph)
        except Error as error:
            flags.report(f"{file}:{line}: {error}")
            failed = True
        else:
            asm = graph.module.operation.get_asm(
                enable_debug_info=locations, use_local_scope=locations
            )
            typer.echo(asm.rstrip())
    raise typer.Exit(int(failed))


def _read(file: str) -> str:
    try:
        return (sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()).decode(
            "utf-8-sig"
        )
    except OSError as error:
        raise ModelError(f"{file}: expected a file of IR: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ModelError(f"{file}: expected IR as UTF-8 text") from None


def _parts(text: str) -> Iterator[tuple[int, str]]:
    """Each function's text, and the line that it starts on."""
    line = 1
    for part in re.split(rf"^{_SEPARATOR}\r?\n", text, flags=re.MULTILINE):
        yield line, part
        line += part.count("\n") + 1
