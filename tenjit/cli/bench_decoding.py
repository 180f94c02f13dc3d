"""`tenjit bench` for a language model."""

import itertools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

from tenjit import hub, llm
from tenjit.cli import flags, measure
from tenjit.compiler import cache

PROMPT_TOKENS, DECODE_TOKENS = 128, 64


def prefill_rate(model: llm.LanguageModel, turn: int) -> float:
    """Tokens a second. A prompt starts with its `turn`, so the cache has nothing of it."""
    prompt = _made_up(model, min(PROMPT_TOKENS, model.context), turn)
    start = time.perf_counter()
    model.logits(prompt, last=1)
    return len(prompt) / (time.perf_counter() - start)


def decode_rate(model: llm.LanguageModel, turn: int, depth: int = 0) -> float:
    """Tokens a second, each the likeliest after those before it, which start as `depth` + 1."""
    tokens, count = _made_up(model, depth + 1, turn), min(DECODE_TOKENS, model.context - depth)
    model.logits(tokens, last=1)
    start = time.perf_counter()
    for _ in range(count):
        tokens.append(int(model.logits(tokens, last=1).argmax()))
    return count / (time.perf_counter() - start)


def _made_up(model: llm.LanguageModel, count: int, first: int) -> list[int]:
    return [(first + 7 * n) % int(model.decoder.outputs[0].shape[-1]) for n in range(count)]


def report(source: str, seconds: float, as_json: bool, options: dict[str, Any]) -> str:
    hub.fetch(source)  # A download is no part of the compile time.
    start = time.perf_counter()
    model = llm.load(source, **options)
    compile_seconds, turns = time.perf_counter() - start, itertools.count()

    def median(rate: Callable[[llm.LanguageModel, int], float]) -> float:
        rate(model, next(turns))  # Wakes the threads, and brings in the pages.
        end, rates = time.perf_counter() + seconds / 2, [rate(model, next(turns))]
        while time.perf_counter() < end:
            rates.append(rate(model, next(turns)))
        return statistics.median(rates)

    figures: dict[str, Any] = {
        "model": source,
        "threads": options["threads"],
        "compile_seconds": compile_seconds,
        "cache_hit": cache.is_cached(model.decoder),
        "launches": len(model.decoder.kernels),
        "prefill_tokens_per_s": median(prefill_rate),
        "decode_tokens_per_s": median(decode_rate),
        "peak_memory_bytes": measure.peak_memory(),
    }
    if as_json:
        return json.dumps(figures)
    rows = {
        "model": source,
        "threads": figures["threads"],
        "compile time": f"{compile_seconds:.2f} s" + ", from the cache" * figures["cache_hit"],
        "launches": figures["launches"],
        "peak memory": f"{figures['peak_memory_bytes'] / 2**20:.0f} MiB",
        "prompt": f"{figures['prefill_tokens_per_s']:.1f} tokens/s",
        "decode": f"{figures['decode_tokens_per_s']:.1f} tokens/s",
    }
    return flags.lines(f"{label:<16}{value}" for label, value in rows.items())
