"""`tenjit chat`."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from tenjit.cli import flags, generate
from tenjit.errors import InputError


def chat(
    source: generate.Source,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: generate.MaxTokens = None,
    temperature: generate.Temperature = 0.7,
    top_k: generate.TopK = 40,
    top_p: generate.TopP = 0.95,
    seed: generate.Seed = None,
    context: generate.Context = None,
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    target: flags.Target = "host",
    cuda_arch: flags.CudaArch = None,
    weights: flags.Weights = None,
) -> None:
    """Talk with a language model, a line a turn. Ctrl-C ends an answer, and Ctrl-D the chat."""
    draws = generate.checked_sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    model = generate.load(source, context, device, threads, target, cuda_arch, weights)
    system = system and system.removeprefix(generate.BOM)
    messages = opening = [] if system is None else [{"role": "system", "content": system}]
    model.tokenizer.encode_chat([{"role": "user", "content": "Hi"}])  # Fails before a turn.
    for line in filter(str.strip, _lines()):
        if line.strip() == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = generate.show(model.chat(asked, max_tokens, **draws))
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            flags.report(f"{error}; /clear starts a new conversation")
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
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
