"""Times rivals in turns, so that the machine's slow spells fall on all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

#: An engine's idle threads spin for a while. The next engine starts once they have gone to sleep.
SETTLE_SECONDS = 0.05
TURN_SECONDS = 0.15


def race(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of a call of each. A turn is one call to warm up, then timed calls."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            time.sleep(SETTLE_SECONDS)
            run()
            turn: list[float] = []
            while sum(turn) < TURN_SECONDS:
                start = time.perf_counter()
                run()
                turn.append(time.perf_counter() - start)
            times[name].append(statistics.median(turn))
    return {name: statistics.median(turns) for name, turns in times.items()}
