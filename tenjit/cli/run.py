"""`tenjit run`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import tenjit
from tenjit.cli import flags


def run(
    source: flags.Source,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    target: flags.Target = "host",
    cuda_arch: flags.CudaArch = None,
    weights: flags.Weights = None,
    dims: flags.Dims = None,
    as_json: flags.Json = False,
) -> None:
    """Compile or load a model, run it once, and list its outputs."""
    from tenjit.cli.array_files import input_files, read_inputs, write_npz
    from tenjit.cli.output_files import spare_sources

    pinned = flags.parse_sizes("--dim", dims)
    options = flags.checked_options(
        device=device,
        threads=threads,
        target=target,
        cuda_arch=cuda_arch,
        dims=pinned,
        weights=weights,
    )
    feeds = read_inputs(inputs or ())
    is_library = flags.is_library(source, options)
    spare_sources([output], source, input_files(inputs or ()))
    model = tenjit.load(source, threads) if is_library else tenjit.compile(source, **options)
    results = model.run(feeds)
    if output is not None:
        write_npz(output, results)
    if as_json:
        types = {n: {"dtype": str(a.dtype), "shape": a.shape} for n, a in results.items()}
        typer.echo(json.dumps({"outputs": types}))
    else:
        typer.echo(flags.lines(f"{n}: {a.dtype}{list(a.shape)}" for n, a in results.items()))
