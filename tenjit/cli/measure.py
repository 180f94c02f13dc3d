"""The measurements behind `tenjit bench`: latency, memory, error and tokens per second."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tenjit.errors import Error

if TYPE_CHECKING:
    from tenjit.llm import LanguageModel

_ROUNDS = 5
#: Long enough for an idle engine's threads to stop spinning.
_SETTLE_SECONDS = 0.1


def latencies(engines: Sequence[Callable[[], object]], seconds: float) -> list[dict[str, float]]:
    """Time each engine for about `seconds`. They alternate, so that drift affects all alike."""
    samples: list[list[float]] = [[] for _ in engines]
    for _ in range(_ROUNDS):
        for engine, durations in zip(engines, samples):
            if len(engines) > 1:
                time.sleep(_SETTLE_SECONDS)
            durations += _time_calls(engine, seconds / _ROUNDS)
    return [
        {
            "median_seconds": float(np.median(durations)),
            "min_seconds": min(durations),
            "p90_seconds": float(np.quantile(durations, 0.9)),
            "calls": len(durations),
        }
        for durations in samples
    ]


def _time_calls(engine: Callable[[], object], seconds: float) -> list[float]:
    engine()  # Wakes its threads and warms the caches.
    stamps = [time.perf_counter()]
    while len(stamps) == 1 or stamps[-1] - stamps[0] < seconds:
        engine()
        stamps.append(time.perf_counter())
    return np.diff(stamps).tolist()


def peak_memory() -> int:
    """The most bytes that this process has had resident. `getrusage` would count its parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def relative_error(got: Sequence[Any], want: Sequence[Any]) -> float | None:
    """The worst output's error in the 2-norm, or None if shapes, NaNs or infinities differ."""
    errors = [0.0]
    for ours, theirs in zip(got, want):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        finite = np.isfinite(theirs)
        if ours.shape != theirs.shape or not np.array_equal(ours[~finite], theirs[~finite], True):
            return None
        distance, size = map(np.linalg.norm, (ours[finite] - theirs[finite], theirs[finite]))
        errors.append(float(distance / (size or 1)))
    return max(errors) if np.isfinite(errors).all() else None


PROMPT_TOKENS, DECODE_TOKENS = 128, 64


def token_rates(model: "LanguageModel", seconds: float) -> list[float]:
    """The median rates of prefill and of decoding, each measured for half of `seconds`."""
    runs = itertools.count()

    def median(rate: Callable[["LanguageModel", int], float]) -> float:
        rate(model, next(runs))  # Wakes the threads, and brings in the pages.
        end, rates = time.perf_counter() + seconds / 2, [rate(model, next(runs))]
        while time.perf_counter() < end:
            rates.append(rate(model, next(runs)))
        return statistics.median(rates)

    return [median(prefill_rate), median(decode_rate)]


def prefill_rate(model: "LanguageModel", run: int) -> float:
    """Tokens per second for a prompt. Each `run` starts it with another token, so that the KV cache
    cannot be reused."""
    prompt = _made_up_tokens(model, min(PROMPT_TOKENS, model.context), run)
    start = time.perf_counter()
    model.logits(prompt, last=1)
    return len(prompt) / (time.perf_counter() - start)


def decode_rate(model: "LanguageModel", run: int, depth: int = 0) -> float:
    """Tokens per second of greedy decoding, after a prompt of `depth` + 1 tokens."""
    tokens = _made_up_tokens(model, depth + 1, run)
    count = min(DECODE_TOKENS, model.context - depth)
    model.logits(tokens, last=1)
    start = time.perf_counter()
    for _ in range(count):
        tokens.append(int(model.logits(tokens, last=1).argmax()))
    return count / (time.perf_counter() - start)


def _made_up_tokens(model: "LanguageModel", count: int, first: int) -> list[int]:
    return [(first + 7 * n) % int(model.decoder.outputs[0].shape[-1]) for n in range(count)]


def onnxruntime_session(
    path: Path, threads: int, pinned: Mapping[str, int]
) -> Callable[[Mapping[str, Any]], list[Any]]:
    """The engine of `--against`: runs feeds on the CPU, with tenjit's threads and pinned sizes."""
    try:
        import onnxruntime  # type: ignore[import-untyped]
    except ImportError:
        raise Error("--against onnxruntime needs `pip install onnxruntime`") from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors come as exceptions.
    for name, size in pinned.items():
        options.add_free_dimension_override_by_name(name, size)
    with _as_tenjit_errors():
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return _as_tenjit_errors()(lambda feeds: session.run(None, feeds))


@contextmanager
def _as_tenjit_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its exceptions share no other base.
        raise Error(f"onnxruntime failed: {error}") from None
