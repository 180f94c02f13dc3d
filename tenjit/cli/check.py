"""`tenjit check`."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import typer

from tenjit.cli import flags
from tenjit.errors import InputError, UnsupportedError

Figures = dict[str, Any]


def check(
    source: flags.Program,
    inputs: flags.Inputs = None,
    sizes: flags.Sizes = None,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    target: flags.Target = "host",
    cuda_arch: flags.CudaArch = None,
    weights: flags.Weights = None,
    dims: flags.Dims = None,
    as_json: flags.Json = False,
) -> None:
    """List all that is unsupported, or else compare each kernel with the interpreter."""
    from tenjit.cli import measure, subject
    from tenjit.cli.array_files import read_inputs
    from tenjit.compiler import progress
    from tenjit.tools.check import check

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
    try:
        model = subject.read(source, options, given, wanted, varied=True)
    except UnsupportedError as error:
        if as_json:
            found = str(error).split("\n  ")
            typer.echo(
                json.dumps({"model": source, "ok": False, "unsupported": found[1:] or found})
            )
        raise
    names = model.graph.output_names
    with progress.shown(Path(source).name):
        try:
            outcome = check(model.graph, model.inputs, options)
        except InputError:
            made_up = (x for n, x in zip(model.graph.input_names, model.inputs) if n not in given)
            if not any(x.dtype.kind in "iu" and x.any() for x in made_up):
                raise
            model = subject.read(source, options, given, wanted)  # A table may have just one row.
            outcome = check(model.graph, model.inputs, options)
    errors = map(measure.relative_error, zip(outcome.got), zip(outcome.want))
    figures = model.figures() | {
        "ok": outcome.fault is None,
        "unsupported": [],
        "launches": outcome.launches,
        "launches_checked": outcome.launches_checked,
        "lossy_passes": outcome.lossy_passes,
        "relative_errors": dict(zip(names, errors)),
        "fault": outcome.fault and dataclasses.asdict(outcome.fault),
    }
    typer.echo(json.dumps(figures) if as_json else flags.lines(_rows(model.heading(), figures)))
    if fault := outcome.fault:
        culprit = {
            "kernel": f"the kernel {fault.name} (launch #{fault.launch}) is the first that differs",
            "pass": f"each kernel agrees, but the pass {fault.name} changes the results",
            "host": "each kernel and each pass agrees, but the program as a whole differs",
        }
        flags.report("\n  ".join([f"{culprit[fault.kind]}: {fault.detail}", *fault.ops]))
        raise typer.Exit(1)


def _rows(heading: Mapping[str, str], figures: Figures) -> Iterator[str]:
    errors = {
        name: "shapes, NaNs or infinities differ" if error is None else f"{error:.1e}"
        for name, error in figures["relative_errors"].items()
    }
    rows = [
        *heading.items(),
        ("launches", f"{figures['launches_checked']} of {figures['launches']} ran and agree"),
        ("lossy passes", ", ".join(figures["lossy_passes"])),
        *(("relative error", f"{name}: {error}") for name, error in errors.items()),
        ("result", "agrees with the interpreter, up to rounding" if figures["ok"] else ""),
    ]
    return (f"{label:<16}{value}" for label, value in rows if value)
