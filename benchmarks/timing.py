"""Times rivals in turns, so that the machine's slow spells fall on all alike."""

import multiprocessing
import os
import statistics
import time
import timeit
from collections.abc import Callable, Mapping

import typer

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


def on_cores(count: int, work: Callable[..., None], *arguments: object) -> None:
    """Run `work` in a process that sees only so many cores. Every peer then takes just those."""
    allowed = os.sched_getaffinity(0)
    if count > len(allowed):
        raise typer.BadParameter(f"there are only {len(allowed)} cores")
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    process.start()
    os.sched_setaffinity(0, allowed)
    process.join()
    if process.exitcode:
        raise typer.Exit(1)
