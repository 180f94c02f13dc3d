"""What `run`, `bench`, `export`, `explain` and `check` do with a language model."""

import os
import re
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import typer

from tenjit.errors import InputError

if TYPE_CHECKING:
    from tenjit.cli.data import Arrays
    from tenjit.dialect import Graph
    from tenjit.options import Options

#: The context for `explain` and `check`, whose made-up caches are full.
_SHORT_CONTEXT = 256


def is_one(source: str, options: dict[str, Any], context: int | None) -> bool:
    """Whether `source` names a language model. A flag of the other kind is a usage error."""
    is_name = re.fullmatch(r"(hf://)?\w[\w.-]*/[\w.-]+(@(refs/pr/\d+|[^/]+))?", source)
    is_file = os.path.exists(source) or source.endswith((".onnx", ".pt2", ".so"))
    is_folder = os.path.isfile(os.path.join(source, "config.json"))
    found = source.endswith(".gguf") or is_folder or bool(is_name and not is_file)
    if found and options.pop("dims"):
        raise typer.BadParameter("--dim does not apply to a language model")
    if context and not found:
        raise typer.BadParameter("--context applies only to a language model")
    return found


def logits(source: str, feeds: "Arrays", context: int | None, options: dict[str, Any]) -> "Arrays":
    from tenjit import llm

    tokens = _tokens(feeds)
    return {"logits": llm.load(source, context=context, **options).logits(tokens)}


def figures(
    source: str, seconds: float, context: int | None, options: dict[str, Any]
) -> dict[str, Any]:
    """The JSON of `bench`."""
    from tenjit import llm
    from tenjit.cli import measure
    from tenjit.compiler.cache import is_cached

    llm.download(source)  # That is no part of the compile time.
    start = time.perf_counter()
    model = llm.load(source, context=context, **options)
    compile_seconds = time.perf_counter() - start
    prefill, decode = measure.token_rates(model, seconds)
    return {
        "model": source,
        "threads": options["threads"],
        "compile_seconds": compile_seconds,
        "cache_hit": is_cached(model.decoder),
        "launches": len(model.decoder.kernels),
        "prefill_tokens_per_s": prefill,
        "decode_tokens_per_s": decode,
        "peak_memory_bytes": measure.peak_memory(),
    }


def step(
    source: str, options: "Options", given: "Arrays", sizes: Mapping[str, int], context: int | None
) -> tuple["Graph", list[Any], dict[str, Any]]:
    """As `subject.read`, for the step of the decoder that fills the last places of its context."""
    from dataclasses import replace

    import numpy as np

    from tenjit import llm
    from tenjit.jit.function import trace_function

    if others := sizes.keys() - {"count"}:
        raise InputError(f"a language model has only the size 'count', got {min(others)!r}")
    tokens = np.array(_tokens(given) if given else np.arange(sizes.get("count", 1)) % 2, np.int64)
    count, context = len(tokens), context or max(len(tokens), _SHORT_CONTEXT)
    if not 0 < count <= context:
        raise InputError(f"a step takes 1 to {context} tokens, got {count}")
    decoder = llm.read_decoder(source, context, weights=options.weights, device=options.device)
    _, _, _, caches, *length = examples = decoder.examples()
    graph = trace_function(decoder.forward, examples, replace(options, dynamic=decoder.dynamic))
    generator = np.random.default_rng(0)
    for cache in caches:
        cache[...] = generator.standard_normal(cache.shape, np.float32)
    inputs = [tokens, np.arange(context - count, context), np.array([count - 1]), *caches]
    inputs += [np.array([context])] * len(length)
    made_up = ["caches"] if given else ["tokens", "caches"]
    sizes = {"count": count, "context": context}
    return graph, inputs, {"model": source, "sizes": sizes, "made_up_inputs": made_up}


def _tokens(feeds: "Arrays") -> list[int]:
    if list(feeds) != ["tokens"]:
        got = ", ".join(map(repr, feeds)) or "none"
        raise InputError(f"a language model has one input, --input tokens=FILE.npy, got {got}")
    if (tokens := feeds["tokens"]).ndim != 1 or tokens.dtype.kind not in "iu":
        got = f"{tokens.dtype}{list(tokens.shape)}"
        raise InputError(f"the input 'tokens' must be a vector of integers, got {got}")
    return tokens.tolist()
