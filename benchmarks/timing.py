"""Times rivals in turns, so that the machine's slow spells fall on all alike."""

import statistics
import time
import timeit
from collections.abc import Callable, Mapping

#: Runs something once, and says how many seconds it took.
Trial = Callable[[], float]

#: An engine's idle threads spin for a while. The next engine starts once they have gone to sleep.
SETTLE_SECONDS = 0.05
TURN_SECONDS = 0.15


def timed(run: Callable[[], object]) -> Trial:
    timer = timeit.Timer(run)
    return lambda: timer.timeit(1)


def race(rivals: Mapping[str, Trial], rounds: int) -> dict[str, float]:
    """The median of each rival's turns."""
    return {name: statistics.median(times) for name, times in take_turns(rivals, rounds).items()}


def take_turns(rivals: Mapping[str, Trial], rounds: int) -> dict[str, list[float]]:
    """A turn is one trial to warm up, and then the median of more."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, trial in rivals.items():
            time.sleep(SETTLE_SECONDS)
            trial()
            end, turn = time.perf_counter() + TURN_SECONDS, []
            while time.perf_counter() < end:
                turn.append(trial())
            times[name].append(statistics.median(turn))
    return times
