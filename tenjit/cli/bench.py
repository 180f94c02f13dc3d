"""`tenjit bench`: its flags and its report. measure.py takes the measurements."""

import json
import math
import time
from enum import StrEnum
from typing import Annotated, Any

import typer

import tenjit
from tenjit.cli import flags, language_model

Figures = dict[str, Any]

_PROFILE_FIELDS = ("name", "ops", "seconds", "gflops", "gbps")


class Peer(StrEnum):
    ONNXRUNTIME = "onnxruntime"


def bench(
    source: flags.Source,
    inputs: flags.Inputs = None,
    sizes: flags.Sizes = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each engine.")] = 2,
    profile: Annotated[bool, typer.Option("--profile", help="Time each kernel too.")] = False,
    against: Annotated[Peer | None, typer.Option(help="Time another engine too.")] = None,
    context: flags.Context = None,
    *,
    options: dict[str, Any],
    cache: Annotated[bool, typer.Option(help="Use the cache of compiled models.")] = True,
    as_json: flags.Json = False,
) -> None:
    """Measure compile time, latency and memory. Inputs that are not given are made up."""
    from tenjit.runtime.threads import thread_count

    if not 0 <= seconds < math.inf:
        raise typer.BadParameter(f"expected a duration, got {seconds}", param_hint="--seconds")
    wanted, threads = flags.parse_sizes("--size", sizes), thread_count(options["threads"])
    options |= {"threads": threads, "cache": cache}
    if language_model.is_one(source, options, context):
        if inputs or wanted or profile or against:
            flagged = "--input, --size, --profile and --against"
            raise typer.BadParameter(f"{flagged} do not apply to a language model")
        figures = language_model.figures(source, seconds, context, options)
        typer.echo(json.dumps(figures) if as_json else _table(figures))
        return

    from tenjit.cli import data, measure
    from tenjit.compiler.cache import is_cached
    from tenjit.compiler.sources import download

    is_library = flags.is_library(source, options)
    if is_library and (against or profile):
        raise typer.BadParameter("--against and --profile need the model, not its library")
    given, path = data.read_inputs(inputs), download(source, tenjit.Options(**options))
    start = time.perf_counter()
    model = tenjit.load(path, threads) if is_library else tenjit.compile(path, **options)
    compile_seconds = time.perf_counter() - start

    feeds, made_up = data.complete_inputs(model.inputs, given, wanted)
    results = model.run(feeds)
    figures = {
        "model": source,
        "threads": threads,
        **made_up,
        "compile_seconds": compile_seconds,
        "cache_hit": is_cached(model),
        "launches": len(model.kernels),
        "peak_memory_bytes": measure.peak_memory(),  # Before the peer adds its own.
    }
    if against is None:
        (figures["latency"],) = measure.latencies([lambda: model.run(feeds)], seconds)
    else:
        peer = measure.onnxruntime_session(path, threads, options["dims"])
        typed = {info.name: feeds[info.name].astype(info.dtype) for info in model.inputs}
        error = measure.relative_error(list(results.values()), peer(typed))
        ours, theirs = measure.latencies([lambda: model.run(typed), lambda: peer(typed)], seconds)
        figures["latency"] = ours
        figures["against"] = {
            "name": against.value,
            "latency": theirs,
            "speedup": theirs["median_seconds"] / ours["median_seconds"],
            "relative_error": error,
        }
    kernels = model.profile(**feeds) if profile else None
    if as_json:
        if kernels is not None:
            figures["profile"] = [{f: getattr(k, f) for f in _PROFILE_FIELDS} for k in kernels]
        typer.echo(json.dumps(figures))
    else:
        typer.echo(_table(figures) + ("" if kernels is None else f"\n\n{kernels}"))


def _table(figures: Figures) -> str:
    cached = ", from the cache" if figures["cache_hit"] else ""
    rows = flags.heading(figures) | {
        "threads": figures["threads"],
        "compile time": f"{figures['compile_seconds']:.2f} s{cached}",
        "launches": figures["launches"],
        "peak memory": f"{figures['peak_memory_bytes'] / 2**20:.0f} MiB",
    }
    if "latency" in figures:
        rows["latency"] = _latency(figures["latency"])
    else:
        rows["prompt"] = f"{figures['prefill_tokens_per_s']:.1f} tokens/s"
        rows["decode"] = f"{figures['decode_tokens_per_s']:.1f} tokens/s"
    if peer := figures.get("against"):
        error = peer["relative_error"]
        rows[peer["name"]] = _latency(peer["latency"])
        rows["speed"] = f"{peer['speedup']:.2f} times that of {peer['name']}"
        rows["relative error"] = "the outputs do not compare" if error is None else f"{error:.1e}"
    return flags.table(rows.items())


def _latency(latency: Figures) -> str:
    median, best, slow = (latency[f"{key}_seconds"] * 1e3 for key in ("median", "min", "p90"))
    return f"{median:.3f} ms median, {best:.3f} best, {slow:.3f} p90, over {latency['calls']} calls"
