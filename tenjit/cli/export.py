"""`tenjit export`."""

from pathlib import Path
from typing import Annotated

import typer

import tenjit
from tenjit.cli import flags
from tenjit.errors import Error, UnsupportedError


def export(
    source: flags.Program,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR/NAME.so", help="The library to write.")
    ],
    device: flags.Device = "cpu",
    target: flags.Target = "host",
    cuda_arch: flags.CudaArch = None,
    weights: flags.Weights = None,
    dims: flags.Dims = None,
) -> None:
    """Write a model as a standalone library, with its header and an example program."""
    from tenjit.cli.output_files import spare_sources
    from tenjit.compiler.export import output_files
    from tenjit.compiler.export.toolchain import find_compiler
    from tenjit.target import find_target

    pinned = flags.parse_sizes("--dim", dims)
    options = flags.checked_options(
        device=device, target=target, cuda_arch=cuda_arch, dims=pinned, weights=weights
    )
    if device == "auto":
        raise typer.BadParameter("a library is for one device: cpu or cuda", param_hint="--device")
    try:
        files = output_files(output)
    except Error as error:
        raise typer.BadParameter(str(error), param_hint="--output") from None
    if flags.is_library(source, options):
        raise UnsupportedError(f"{source} is a library already: export the model that it came from")
    spare_sources(files, source)
    find_compiler(find_target(target).architecture)  # Better to fail before a long compile.
    tenjit.compile(source, **options).export(output)
    typer.echo("\n".join(map(typer.format_filename, files)))
    if files[-1].suffix != ".c":
        example = flags.lines([f"{output.stem}_main.c"])
        typer.echo(f"tenjit: {example} is your own or was edited, so it stays as it is", err=True)
