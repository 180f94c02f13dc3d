"""Float32 matrix products through `tenjit.jit`, against NumPy's OpenBLAS."""

import timeit
from functools import partial
from typing import Annotated

import numpy as np
import typer

import tenjit
from benchmarks.report import check, header, row
from benchmarks.timing import on_cores, race

SIDES = [64, 96, 128, 200, 256, 512, 1000, 1024, 2048]
FORMS = {
    "a @ b": lambda a, b: a @ b,
    "a @ b.T": lambda a, b: a @ b.T,
    "a.T @ b": lambda a, b: a.T @ b,
}
#: So many operations make a trial that is long enough to time.
TRIAL_FLOPS = 1e8


def race_sides(sides: list[int], threads: int, rounds: int) -> None:
    print(f"\nOn {threads} thread(s), in GFLOP/s and as a multiple of NumPy's, calls included:")
    header("side", *FORMS)
    for side in sides:
        a, b = np.random.default_rng(0).standard_normal((2, side, side), np.float32)
        flops, cells = 2 * side**3, []
        calls = int(TRIAL_FLOPS // flops) + 1
        for name, form in FORMS.items():
            runs = {"tenjit": tenjit.jit(form, threads=threads), "NumPy": form}
            check(name, runs["tenjit"](a, b), form(a.astype(np.float64), b))
            timers = {rival: timeit.Timer(partial(run, a, b)) for rival, run in runs.items()}
            ours, peer = race(
                {n: partial(t.timeit, calls) for n, t in timers.items()}, rounds
            ).values()
            cells.append(f"{flops * calls / ours / 1e9:.0f} ({peer / ours:.2f})")
        print(row(side, *cells), flush=True)


def main(
    side: Annotated[list[int], typer.Option(min=1)] = SIDES,
    threads: Annotated[list[int], typer.Option(min=1)] = [1, 2],  # noqa: B006
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 3,
) -> None:
    for count in threads:
        on_cores(count, race_sides, side, count, rounds)


if __name__ == "__main__":
    typer.run(main)
