"""`tenjit generate`, and what `tenjit chat` shares with it."""

import contextlib
import sys
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tenjit.cli import flags
from tenjit.errors import InputError

if TYPE_CHECKING:
    from tenjit.llm import LanguageModel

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
Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes the draws repeatable.")]
Context = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="In tokens. By default the model's own, up to 8192."),
]
#: An argument such as `"$(cat FILE)"` may bring one along.
BOM = "\ufeff"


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
    device: flags.Device = "cpu",
    threads: flags.Threads = None,
    target: flags.Target = "host",
    cuda_arch: flags.CudaArch = None,
    weights: flags.Weights = None,
) -> None:
    """Continue a text with a language model."""
    sampling = checked_sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    model = load(source, context, device, threads, target, cuda_arch, weights)
    show(model.generate(prompt.removeprefix(BOM), max_tokens, **sampling))


def checked_sampling(**sampling: Any) -> dict[str, Any]:
    from tenjit.llm.model import Sampler

    try:
        Sampler(**sampling)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
    return sampling


def load(
    source: str,
    context: int | None,
    device: str,
    threads: int | None,
    target: str,
    cuda_arch: str | None,
    weights: str | None,
) -> "LanguageModel":
    from tenjit import llm

    options = flags.checked_options(
        device=device, threads=threads, target=target, cuda_arch=cuda_arch, weights=weights
    )
    return llm.load(source, context=context, **options)


def show(answer: Iterable[str]) -> str:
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
    """With a `?` for what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
