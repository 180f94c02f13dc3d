"""`tenjit run`, `export`, `explain`, `check` and `cache`."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tenjit
from tenjit.cli import flags, language_model
from tenjit.errors import Error, InputError, UnsupportedError


def run(
    source: flags.Source,
    inputs: flags.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    context: flags.Context = None,
    *,
    options: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """Compile or load a model, run it once, and list its outputs."""
    from tenjit.cli.data import descriptor_of, read_inputs, refuse_to_overwrite, write_npz

    feeds = read_inputs(inputs)
    is_language_model = language_model.is_one(source, options, context)
    is_library = flags.is_library(source, options)
    refuse_to_overwrite([output], source, inputs, is_language_model)
    if is_language_model:
        results = language_model.logits(source, feeds, context, options)
    elif is_library:
        results = tenjit.load(source, options["threads"]).run(feeds)
    else:
        results = tenjit.compile(source, **options).run(feeds)
    if output is not None:
        write_npz(output, results)
    if as_json:
        types = {n: {"dtype": str(a.dtype), "shape": a.shape} for n, a in results.items()}
        text = json.dumps({"outputs": types})
    else:
        text = flags.lines(f"{n}: {a.dtype}{list(a.shape)}" for n, a in results.items())
    typer.echo(text, err=descriptor_of(output) == 1)


def export(
    source: flags.Program,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR/NAME.so", help="The library to write.")
    ],
    context: flags.Context = None,
    *,
    options: dict[str, Any],
) -> None:
    """Write a model as a standalone library, with its header and an example program."""
    from tenjit.cli.data import refuse_to_overwrite
    from tenjit.compiler.export import output_files
    from tenjit.compiler.export.toolchain import find_compiler
    from tenjit.target import find_target

    if options["device"] == "auto":
        raise typer.BadParameter("a library is for one device: cpu or cuda", param_hint="--device")
    try:
        files = output_files(output)
    except Error as error:
        raise typer.BadParameter(str(error), param_hint="--output") from None
    if flags.is_library(source, options):
        raise UnsupportedError(f"{source} is a library already: export the model that it came from")
    is_language_model = language_model.is_one(source, options, context)
    refuse_to_overwrite(files, source, None, is_language_model)
    find_compiler(find_target(options["target"]).architecture)  # Fail before a long compile.
    if is_language_model:
        tenjit.llm.load(source, context=context, **options).export(output)
    else:
        tenjit.compile(source, **options).export(output)
    typer.echo("\n".join(map(typer.format_filename, files)))
    if files[-1].suffix != ".c":
        example = flags.lines([f"{output.stem}_main.c"])
        typer.echo(f"tenjit: {example} is your own or was edited, so it stays as it is", err=True)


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
    context: flags.Context = None,
    *,
    options: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """Show which ops became which kernel, why the rest did not fuse, and where the time goes."""
    from tenjit.cli import subject
    from tenjit.cli.data import descriptor_of, read_inputs, refuse_to_overwrite, replaced
    from tenjit.compiler import progress
    from tenjit.tools.explain import explain
    from tenjit.tools.report import as_html, as_text

    is_language_model = language_model.is_one(source, options, context)
    checked = flags.options_for_graph(source, options)
    wanted, given = flags.parse_sizes("--size", sizes), read_inputs(inputs)
    refuse_to_overwrite([html], source, inputs, is_language_model)
    read = partial(language_model.step, context=context) if is_language_model else subject.read
    graph, arrays, figures = read(source, checked, given, wanted)
    with progress.shown(Path(source).name):
        found = explain(graph, arrays, checked, timed, in_place=is_language_model)
    if html:
        with replaced(html, "the page") as file:
            file.write(as_html(found, flags.heading(figures)).encode())
    if as_json:
        text = json.dumps(figures | dataclasses.asdict(found))
    else:
        text = typer.format_filename(html) if html else as_text(found, flags.heading(figures))
    typer.echo(text, err=descriptor_of(html) == 1)


def check(
    source: flags.Program,
    inputs: flags.Inputs = None,
    sizes: flags.Sizes = None,
    context: flags.Context = None,
    *,
    options: dict[str, Any],
    as_json: flags.Json = False,
) -> None:
    """List all that is unsupported, or else compare each kernel with the interpreter."""
    from tenjit.cli import measure, subject
    from tenjit.cli.data import read_inputs
    from tenjit.compiler import progress
    from tenjit.tools.check import check

    is_language_model = language_model.is_one(source, options, context)
    checked = flags.options_for_graph(source, options)
    wanted, given = flags.parse_sizes("--size", sizes), read_inputs(inputs)
    try:
        if is_language_model:
            graph, arrays, figures = language_model.step(source, checked, given, wanted, context)
        else:
            graph, arrays, figures = subject.read(source, checked, given, wanted, varied=True)
    except UnsupportedError as error:
        if as_json:
            summary, *ops = str(error).split("\n  ")
            typer.echo(json.dumps({"model": source, "ok": False, "unsupported": ops or [summary]}))
        raise
    names = graph.output_names
    with progress.shown(Path(source).name):
        try:
            outcome = check(graph, arrays, checked)
        except InputError:
            made_up = (x for n, x in zip(graph.input_names, arrays) if n not in given)
            if is_language_model or not any(x.dtype.kind in "iu" and x.any() for x in made_up):
                raise
            # A made-up index of 1 is out of range for a table of one row, so try zeros.
            graph, arrays, figures = subject.read(source, checked, given, wanted)
            outcome = check(graph, arrays, checked)
    errors = map(measure.relative_error, zip(outcome.got), zip(outcome.want))
    figures |= {
        "ok": outcome.fault is None,
        "unsupported": [],
        "launches": outcome.launches,
        "launches_checked": outcome.launches_checked,
        "lossy_passes": outcome.lossy_passes,
        "relative_errors": dict(zip(names, errors)),
        "fault": outcome.fault and dataclasses.asdict(outcome.fault),
    }
    typer.echo(json.dumps(figures) if as_json else _check_table(figures))
    if fault := outcome.fault:
        culprit = {
            "kernel": f"the kernel {fault.name} (launch #{fault.launch}) is the first that differs",
            "pass": f"each kernel agrees, but the pass {fault.name} changes the results",
            "host": "each kernel and each pass agrees, but the program as a whole differs",
        }
        flags.report("\n  ".join([f"{culprit[fault.kind]}: {fault.detail}", *fault.ops]))
        raise typer.Exit(1)


def _check_table(figures: dict[str, Any]) -> str:
    errors = {
        name: "shapes, NaNs or infinities differ" if error is None else f"{error:.1e}"
        for name, error in figures["relative_errors"].items()
    }
    rows = [
        *flags.heading(figures).items(),
        ("launches", f"{figures['launches_checked']} of {figures['launches']} ran and agree"),
        ("lossy passes", ", ".join(figures["lossy_passes"])),
        *(("relative error", f"{name}: {error}") for name, error in errors.items()),
        ("result", "agrees with the interpreter, up to rounding" if figures["ok"] else ""),
    ]
    return flags.table(rows)


if TYPE_CHECKING:
    from tenjit.compiler.cache.store import Store

cache_app = typer.Typer(help="Show or empty the cache of compiled models.", no_args_is_help=True)


@cache_app.command()
def info(as_json: flags.Json = False) -> None:
    """Show where the cache is, and how much it holds."""
    from tenjit.compiler.cache.store import MAX_BYTES

    with _opened("read") as store:
        figures = _figures(store, store.files()) | {"limit_bytes": MAX_BYTES}
    text = (
        f"folder   {figures['folder']}\nentries  {figures['entries']}\n"
        f"size     {figures['bytes'] / 2**20:.1f} MiB of at most {MAX_BYTES >> 30} GiB"
    )
    typer.echo(json.dumps(figures) if as_json else text)


@cache_app.command()
def clear(as_json: flags.Json = False) -> None:
    """Remove all that the cache wrote. Running models keep working."""
    with _opened("clear") as store:
        figures = _figures(store, store.clear())
    entries = f"{figures['entries']} {'entry' if figures['entries'] == 1 else 'entries'}"
    text = f"Removed {entries}, {figures['bytes'] / 2**20:.1f} MiB, from {figures['folder']}"
    typer.echo(json.dumps(figures) if as_json else text)


@contextmanager
def _opened(action: str) -> Iterator["Store"]:
    from tenjit.compiler.cache.store import Store

    store = Store()
    try:
        yield store
    except OSError as error:
        raise Error(f"cannot {action} the cache in {store.folder}: {error.strerror}") from None


def _figures(store: "Store", files: Mapping[Path, os.stat_result]) -> dict[str, Any]:
    from tenjit.compiler.cache.store import ENTRY

    return {
        "folder": str(store.folder),
        "entries": sum(path.suffix == ENTRY for path in files),
        "bytes": sum(status.st_size for status in files.values()),
    }
