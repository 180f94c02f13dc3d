"""`tenjit opt`, which runs passes on IR text as `mlir-opt` does."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tenjit.cli import flags
from tenjit.errors import Error, ModelError

if TYPE_CHECKING:
    from tenjit.compiler.reproducer import Settings
    from tenjit.passes import Pass

_SEPARATOR = "// -----"
#: One entry of `--passes`, with the comma after it: `name` or `name{options}`.
_ENTRY = re.compile(r"\s*([^,{}\s]+)\s*(?:\{([^{}]*)\})?\s*(?:,[\s,]*|$)")
_FINAL_LOWER = re.compile(r"(^|,)\s*lower[\s,]*$")


def opt(
    file: Annotated[str, typer.Argument(metavar="FILE.mlir", help="tj IR; - is standard input.")],
    passes: Annotated[
        str,
        typer.Option(
            metavar="A,B{OPTION=VALUE}",
            help="The passes to run; with none, only verify. End with lower to print the kernels."
            " An option that is not set is what the pipeline would give it for the flags below.",
        ),
    ] = "",
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu or cuda.")] = "cpu",
    target: flags.Target = "host",
    cuda_arch: flags.CudaArch = None,
    weights: flags.Weights = None,
    precision: flags.Precision = None,
    seed: Annotated[int | None, typer.Option(help="For the pass fix-seed.")] = None,
    locations: Annotated[bool, typer.Option("--locations", help="Print source ops too.")] = False,
) -> None:
    """Run passes on IR text, verifying after each, or replay an internal error's reproducer."""
    from tenjit.compiler.pipeline import run_passes, run_pipeline
    from tenjit.compiler.reproducer import Settings, make_up_weights
    from tenjit.dialect import Graph
    from tenjit.dialect.verifier import verify
    from tenjit.options import Options
    from tenjit.tools.lower import lower

    given = flags.checked_options(
        device=device,
        target=target,
        cuda_arch=cuda_arch,
        weights=weights,
        precision=precision,
        seed=seed,
    )
    if (options := Options(**given)).device == "auto":
        raise typer.BadParameter("choose one device: cpu or cuda", param_hint="--device")
    passes, lowers = _FINAL_LOWER.subn("", passes)
    settings, failed = Settings.chosen(options), False
    try:
        selected = _parse_passes(passes, settings)
    except Error as error:
        raise typer.BadParameter(str(error), param_hint="--passes") from None
    if recorded := Settings.read(whole := _read(file)):
        if options != Options():
            raise typer.BadParameter("a reproducer has its own device, target, weights and seed")
        settings, selected = recorded, _parse_passes(passes, recorded)
    for line, text in _parts(whole):
        if line > 1:
            typer.echo(_SEPARATOR)
        try:
            graph = Graph("\n" * (line - 1) + text)  # So that MLIR reports the file's own lines.
            verify(graph)
            if recorded or lowers:
                make_up_weights(graph)
            if recorded and not selected and not lowers:
                run_pipeline(graph, settings, text)
            for pass_ in selected:
                run_passes(graph, [pass_])
                verify(graph)
            if lowers:
                asm = lower(graph, settings)
            else:
                module = graph.module.operation
                asm = module.get_asm(enable_debug_info=locations, use_local_scope=locations)
        except Error as error:
            flags.report(f"{file}:{line}: {error}")
            failed = True
        else:
            typer.echo(asm.rstrip())
    raise typer.Exit(int(failed))


def _parse_passes(text: str, settings: "Settings") -> list["Pass"]:
    """The passes in `a,b{option=value other=value}`. The pipeline supplies the other options."""
    from tenjit.compiler.pipeline import pipeline_for

    # The CPU's come first, so that a pass which the GPU does without can still be named.
    by_name = {
        pass_.name: pass_
        for processor in (settings.cpu, settings.processor)
        for pass_ in pipeline_for(processor, settings.options)
    }
    selected, rest = [], text.strip(" ,")
    while rest:
        if not (entry := _ENTRY.match(rest)):
            raise Error(f"expected NAME or NAME{{OPTION=VALUE}}, got {rest!r}")
        name, options, rest = entry[1], entry[2] or "", rest[entry.end() :]
        if name == "lower":
            raise Error("lower must come last, since its result is not tj, and has no options")
        if name not in by_name:
            raise Error(f"there is no pass {name!r}; there are {', '.join(by_name)}, lower")
        selected.append(by_name[name].with_options(_parse_options(options)))
    return selected


def _parse_options(text: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for setting in text.replace(",", " ").split():
        name, equals, value = setting.partition("=")
        if not equals:
            raise Error(f"expected OPTION=VALUE, got {setting!r}")
        if (name := name.replace("_", "-")) in options:
            raise Error(f"the option {name!r} is given twice")
        options[name] = value
    return options


def _read(file: str) -> str:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        return data.decode("utf-8-sig")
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
