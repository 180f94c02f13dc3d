"""`tenjit generate` and `tenjit chat`, which run a language model."""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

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
Temperature = Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest token.")]
TopK = Annotated[int, typer.Option(metavar="K", help="Draw from the K likeliest; 0 for all.")]
TopP = Annotated[float, typer.Option(metavar="P", help="Draw from the likeliest that add up to P.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes the sampling repeatable.")]
Context = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="In tokens. By default the model's own, up to 8192."),
]
#: The byte order mark, which an argument such as `"$(cat FILE)"` may start with.
_BOM = "\ufeff"


def generate(
    source: Source,
    prompt: Annotated[
        str, typer.Option("--prompt", "-p", metavar="TEXT", help="What to continue.")
    ],
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.7,
    top_k: TopK = 40,
    top_p: TopP = 0.95,
    seed: Seed = None,
    context: Context = None,
    *,
    options: dict[str, Any],
) -> None:
    """Continue a text with a language model."""
    from tenjit import llm

    sampling = _checked_sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    model = llm.load(source, context=context, **options)
    _stream(model.generate(prompt.removeprefix(_BOM), max_tokens, **sampling))


def chat(
    source: Source,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.7,
    top_k: TopK = 40,
    top_p: TopP = 0.95,
    seed: Seed = None,
    context: Context = None,
    *,
    options: dict[str, Any],
) -> None:
    """Talk with a language model, a line a turn. Ctrl-C ends an answer, and Ctrl-D the chat."""
    from tenjit import llm

    sampling = _checked_sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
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


def _checked_sampling(**sampling: Any) -> dict[str, Any]:
    from tenjit.llm.model import Sampler

    try:
        Sampler(**sampling)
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
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _user_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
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
