"""`generate` of `transformers` on a jitted model, against the plain one."""

import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import torch
import transformers
import typer

import tenjit
from benchmarks.report import header, row
from benchmarks.timing import race, timed

PROMPT = "translate English to German: The house is wonderful, and the garden behind it is large."
#: The class and the repository of each model, and the options to try it with.
MODELS: dict[str, tuple[str, str, list[dict[str, str]]]] = {
    "t5-small": ("AutoModelForSeq2SeqLM", "google-t5/t5-small", [{}]),
    "whisper-tiny": ("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", [{}]),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", [{}, {"weights": "q8_0"}]),
}


def inputs_for(repository: str) -> dict[str, Any]:
    if "whisper" in repository:
        features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
        return {"input_features": features, "language": "en"}
    return dict(transformers.AutoTokenizer.from_pretrained(repository)(PROMPT, return_tensors="pt"))


def race_model(name: str, tokens: int, rounds: int) -> None:
    kind, repository, variants = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository).eval()
    given = inputs_for(repository) | {"min_new_tokens": tokens, "max_new_tokens": tokens}
    eager: Callable[[], Any] = partial(model.generate, **given, do_sample=False)
    for options in variants:
        ours = partial(tenjit.jit(model, **options).generate, **given, do_sample=False)
        start, got = time.perf_counter(), ours()
        first = time.perf_counter() - start
        if not options and got.tolist() != eager().tolist():
            raise SystemExit(f"{name} gives other tokens than in eager mode")
        times = race({"ours": timed(ours), "eager": timed(eager)}, rounds)
        cells = (f"{seconds / tokens * 1e3:.2f}" for seconds in times.values())
        speed = f"{times['eager'] / times['ours']:.2f}"
        print(row(" ".join([name, *options.values()]), *cells, speed, f"{first:.1f}"), flush=True)


def main(
    only: Annotated[str, typer.Option(help="Run the models whose name contains this.")] = "",
    tokens: Annotated[int, typer.Option(min=1)] = 48,
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 3,
) -> None:
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    header("model", "tenjit ms a token", "eager ms a token", "speed", "first call s")
    for name in (name for name in MODELS if only in name):
        race_model(name, tokens, rounds)


if __name__ == "__main__":
    typer.run(main)
