"""The figures that `tenjit bench` reports."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_TURNS = 5
#: Long enough for an idle engine's threads to stop spinning.
_SETTLE_SECONDS = 0.1


def latencies(engines: Sequence[Callable[[], object]], seconds: float) -> list[dict[str, float]]:
    """Time each engine for about `seconds`. They take turns, so that drift hits all alike."""
    samples: list[list[float]] = [[] for _ in engines]
    for _ in range(_TURNS):
        for engine, durations in zip(engines, samples):
            if len(engines) > 1:
                time.sleep(_SETTLE_SECONDS)
            durations += _turn(engine, seconds / _TURNS)
    return [
        {
            "median_seconds": float(np.median(durations)),
            "min_seconds": min(durations),
            "p90_seconds": float(np.quantile(durations, 0.9)),
            "calls": len(durations),
        }
        for durations in samples
    ]


def _turn(engine: Callable[[], object], seconds: float) -> list[float]:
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
    """The worst output's, or None if shapes, NaNs or infinities differ."""
    errors = [0.0]
    for ours, theirs in zip(got, want):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        finite = np.isfinite(theirs)
        if ours.shape != theirs.shape or not np.array_equal(ours[~finite], theirs[~finite], True):
            return None
        distance, size = map(np.linalg.norm, (ours[finite] - theirs[finite], theirs[finite]))
        errors.append(float(distance / (size or 1)))
    return max(errors) if np.isfinite(errors).all() else None
