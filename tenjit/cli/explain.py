"""`tenjit explain`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from tenjit.cli import flags


def explain(
    source: flags.Program,
    inputs: flags.Inputs = None,
    sizes: flags.Sizes = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw it as one self-contained page.")
    ] = None,
    timed: Annotated[
        bool, typer.Option("--time/--no-time", help="Run the model, to time each kernel.")
    ] = True,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    target: flags.Target = "host",
    cuda_arch: flags.CudaArch = None,
    weights: flags.Weights = None,
    dims: flags.Dims = None,
    as_json: flags.Json = False,
) -> None:
    """Show which ops became which kernel, why the rest did not fuse, and where the time goes."""
    from tenjit.cli import subject
    from tenjit.cli.array_files import input_files, read_inputs
    from tenjit.cli.output_files import replaced, spare_sources
    from tenjit.compiler import progress
    from tenjit.tools.explain import explain
    from tenjit.tools.report import as_html, as_text

    options = flags.options_for_graph(
        source,
        device=device,
        threads=threads,
        target=target,
        cuda_arch=cuda_arch,
        dims=flags.parse_sizes("--dim", dims),
        weights=weights,
    )
    wanted, given = flags.parse_sizes("--size", sizes), read_inputs(inputs or ())
    spare_sources([html], source, input_files(inputs or ()))
    model = subject.read(source, options, given, wanted)
    with progress.shown(Path(source).name):
        found = explain(model.graph, model.inputs, options, timed)
    if html:
        with replaced(html, "the page") as path:
            path.write_text(as_html(found, model.heading()), encoding="utf-8")
    if as_json:
        typer.echo(json.dumps(model.figures() | dataclasses.asdict(found)))
    else:
        typer.echo(typer.format_filename(html) if html else as_text(found, model.heading()))
