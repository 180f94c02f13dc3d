"""`tenjit generate` and `tenjit chat`, which run a language model."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter
from typing import Annotated, Any, TextIO

import typer

from tenjit.cli import flags
from tenjit.errors import InputError

Source = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A .gguf file, hf://OWNER/REPO/FILE.gguf, a Hugging Face model's name, or a folder.",
    ),
]
MaxTokens = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="The most tokens in an answer.")
]
#: The type, metavar and help of each flag that is a field of `Sampling`, which has the defaults.
_SAMPLING_FLAGS = {
    "repetition_penalty": (float, "R", "Above 1, tokens that have occurred become less likely."),
    "temperature": (float, "T", "0 takes the likeliest token."),
    "top_k": (int, "K", "Draw from the K likeliest; 0 for all."),
    "top_p": (float, "P", "Draw from the likeliest that add up to P."),
    "min_p": (float, "P", "Draw from those at least P times as likely as the likeliest."),
    "seed": (int, "N", "Makes the sampling repeatable."),
    "stop": (list[str], "TEXT", "End the answer before this text. It may be repeated."),
}
#: The byte order mark, which an argument such as `"$(cat FILE)"` may start with.
_BOM = "\ufeff"


def generate(
    source: Source,
    prompt: Annotated[
        str | None,
        typer.Option("--prompt", "-p", metavar="TEXT", help="By default, the standard input."),
    ] = None,
    max_tokens: MaxTokens = None,
    context: flags.Context = None,
    *,
    sampling: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Continue a text with a language model."""
    from tenjit import llm

    if prompt is None:
        if _input().isatty():
            typer.echo("Type the text to continue, and end it with Ctrl-D.", err=True)
        prompt = _input().read()
    model = llm.load(source, context=context, **options)
    _stream(model.generate(prompt.removeprefix(_BOM), max_tokens, **sampling))


def chat(
    source: Source,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: MaxTokens = None,
    context: flags.Context = None,
    *,
    sampling: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Talk with a language model, a line a turn. Ctrl-C ends an answer, and Ctrl-D the chat."""
    from tenjit import llm

    model = llm.load(source, context=context, **options)
    system = system and system.removeprefix(_BOM)
    messages = opening = [] if system is None else [{"role": "system", "content": system}]
    # A model without a usable chat template fails here, before the user has typed.
    model.tokenizer.encode_chat([{"role": "user", "content": "Hi"}])
    for line in filter(str.strip, _user_lines()):
        if line.strip() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = _stream(model.chat(asked, max_tokens, **sampling))
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            flags.report(f"{error}; /clear starts a new conversation")
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def with_sampling_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the sampling flags in place of the parameter `sampling`."""
    added = []
    for name, (kind, metavar, help) in _SAMPLING_FLAGS.items():
        annotation: Any = Annotated[kind | None, typer.Option(metavar=metavar, help=help)]
        added.append(Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=None))
    return flags.with_flags(command, "sampling", added, _checked_sampling)


def _checked_sampling(**given: Any) -> dict[str, Any]:
    from tenjit.llm.sampling import Sampling

    sampling = {name: value for name, value in given.items() if value is not None}
    try:
        Sampling(**sampling)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
    return sampling


def _stream(answer: Iterable[str]) -> str:
    """Print an answer as it comes, until it is over or Ctrl-C ends it. Returns what was printed."""
    text = ""
    recorder = warnings.catch_warnings(record=True, action="always", category=RuntimeWarning)
    with recorder as remarks, contextlib.suppress(KeyboardInterrupt):
        for piece in answer:
            text += piece
            _write(piece)
    _write("\n")
    for remark in remarks:
        typer.echo(f"tenjit: {remark.message}", err=True)
    return text


def _write(text: str) -> None:
    """Print `text`, with a `?` for each character that the terminal's encoding lacks."""
    if sys.stdout is None:
        raise InputError("the standard output is closed")
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _input() -> TextIO:
    """The standard input, which is UTF-8 unless it is a terminal. Call this before reading it."""
    if sys.stdin is None:
        raise InputError("the standard input is closed")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    return sys.stdin


def _user_lines() -> Iterator[str]:
    if not _input().isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and a history)
    typer.echo("Ctrl-C ends an answer, /clear starts anew, and Ctrl-D leaves.", err=True)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if not sys.stdout.isatty():
                typer.echo("> ", nl=False, err=True)
            yield input("> " if sys.stdout.isatty() else "")
    typer.echo(err=True)
