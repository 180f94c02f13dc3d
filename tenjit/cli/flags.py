"""The arguments that several subcommands take, and how all of them print."""

import functools
from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tenjit.errors import Error, UnsupportedError, printable

if TYPE_CHECKING:
    from tenjit.options import Options

_MODELS = "a language model, or hf://OWNER/REPO/PATH."
Source = Annotated[
    str, typer.Argument(metavar="MODEL", help=f"An .onnx, .pt2 or .so file, {_MODELS}")
]
Program = Annotated[str, typer.Argument(metavar="MODEL", help=f"An .onnx or .pt2 file, {_MODELS}")]
Context = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="How many tokens a language model can hold.")
]
Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", metavar="NAME=SIZE", help="A symbol's size in made-up inputs."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="NAME=FILE.npy", help="An input, or an .npz of several."),
]
Device = Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or auto.")]
CudaArch = Annotated[
    str | None, typer.Option(metavar="NAME", help="Such as sm_90. By default, the GPU present.")
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="By default, as many as the process may use.")
]
Target = Annotated[
    str, typer.Option(metavar="NAME", help="host, x86-64, x86-64-v3, x86-64-v4 or aarch64.")
]
Weights = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="Store matmul weights as f16, bf16, q8_0 or q4_0."),
]
Precision = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="Let products round their operands to bf16 or int8."),
]
Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="Compile for one size of a symbol."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
#: The flags that are keywords of `tenjit.compile`.
_COMPILE_FLAGS = [
    Parameter("device", Parameter.KEYWORD_ONLY, annotation=Device, default="cpu"),
    Parameter("threads", Parameter.KEYWORD_ONLY, annotation=Threads, default=None),
    Parameter("target", Parameter.KEYWORD_ONLY, annotation=Target, default="host"),
    Parameter("cuda_arch", Parameter.KEYWORD_ONLY, annotation=CudaArch, default=None),
    Parameter("weights", Parameter.KEYWORD_ONLY, annotation=Weights, default=None),
    Parameter("precision", Parameter.KEYWORD_ONLY, annotation=Precision, default=None),
    Parameter("dims", Parameter.KEYWORD_ONLY, annotation=Dims, default=None),
]


def with_compile_flags(command: Callable[..., None], without: str = "") -> Callable[..., None]:
    """Show typer the compile flags in place of the parameter `options`, which gets them checked."""

    def check(**given: Any) -> dict[str, Any]:
        if "dims" in given:
            given["dims"] = parse_sizes("--dim", given["dims"])
        return checked_options(**given)

    added = [flag for flag in _COMPILE_FLAGS if flag.name != without]
    return with_flags(command, "options", added, check)


def with_flags(
    command: Callable[..., None], name: str, added: list[Parameter], collect: Callable[..., Any]
) -> Callable[..., None]:
    """Show typer the `added` flags in place of the parameter `name`, which gets what `collect`
    makes of them."""

    @functools.wraps(command)
    def call(**given: Any) -> None:
        collected = collect(**{flag.name: given.pop(flag.name) for flag in added})
        command(**given, **{name: collected})

    own = signature(command).parameters.values()
    shown = [new for old in own for new in (added if old.name == name else [old])]
    call.__signature__ = Signature(shown)  # type: ignore[attr-defined]
    return call


def parse_sizes(flag: str, given: list[str] | None) -> dict[str, int]:
    """Parse the values of a repeated `flag NAME=SIZE`."""
    sizes: dict[str, int] = {}
    for text in given or ():
        name, _, size = text.rpartition("=")
        if not name or not size.isdecimal():
            raise typer.BadParameter(f"expected NAME=SIZE, got {text!r}", param_hint=flag)
        if name in sizes:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint=flag)
        sizes[name] = int(size)
    return sizes


def checked_options(**options: Any) -> dict[str, Any]:
    """Return `options` for `tenjit.compile`. An invalid value is a usage error."""
    from tenjit.options import Options

    try:
        Options(**options)
    except UnsupportedError:
        raise
    except Error as error:
        raise typer.BadParameter(str(error)) from None
    return options


def is_library(source: str, options: dict[str, Any]) -> bool:
    """Whether `source` is an exported library. If so, compiler options are a usage error."""
    if not source.endswith(".so"):
        return False
    if source.startswith("hf://"):
        raise Error(f"{source}: a library is a program, so download it yourself if you trust it")
    if options["device"] != "cpu" or options["cuda_arch"]:
        raise typer.BadParameter("a library's device was chosen when it was exported")
    if options["dims"] or options["target"] != "host":
        raise typer.BadParameter("a library's target and sizes were chosen when it was exported")
    if options["weights"]:
        raise typer.BadParameter("a library's weights were stored when it was exported")
    if options["precision"]:
        raise typer.BadParameter("a library's precision was chosen when it was exported")
    return True


def options_for_graph(source: str, options: dict[str, Any]) -> "Options":
    """The options of a subcommand that needs the model's graph, and compiles it for one device."""
    from tenjit.options import Options

    chosen = Options(**options)
    if chosen.device == "auto":
        raise typer.BadParameter("choose one device: cpu or cuda", param_hint="--device")
    if source.endswith(".so"):
        raise UnsupportedError(f"{source} is a library: give the model that it came from")
    return chosen


def lines(texts: Iterable[str]) -> str:
    """Join lines for a terminal, with control characters escaped."""
    return "\n".join(map(printable, texts))


def table(rows: Iterable[tuple[str, object]]) -> str:
    """Two columns, of labels and values. Rows with an empty value are left out."""
    return lines(f"{label:<16}{value}" for label, value in rows if value != "")


def heading(figures: dict[str, Any]) -> dict[str, str]:
    """The first rows of a report, from the first keys of its JSON."""
    return {
        "model": figures["model"],
        "made-up inputs": ", ".join(figures.get("made_up_inputs", ())),
        "sizes": ", ".join(f"{name}={size}" for name, size in figures.get("sizes", {}).items()),
    }


def report(error: Exception | str) -> None:
    message = lines((str(error) or "out of memory").split("\n"))
    typer.echo(f"tenjit: error: {message}", err=True)
