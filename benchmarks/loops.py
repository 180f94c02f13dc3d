"""`tenjit.jit` against Numba and plain NumPy, on programs with loops."""

import statistics
import types
import warnings
from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
import typer

import tenjit
from benchmarks.loop_programs import PROGRAMS
from benchmarks.report import check, header, row
from benchmarks.timing import on_cores, race, timed


def numba_variants(function: Callable, threads: int) -> dict[str, Callable]:
    """Numba's default and its fastest options, and with several threads its parallel form."""
    import numba

    fast = {"fastmath": True, "error_model": "numpy"}
    scope = function.__globals__ | {"prange": numba.prange}
    copy = types.FunctionType(function.__code__, scope)
    variants = {"default": numba.njit(copy), "fast": numba.njit(**fast)(copy)}
    if threads > 1:
        variants["parallel"] = numba.njit(parallel=True, **fast)(copy)
    return variants


def race_program(name: str, threads: int, rounds: int) -> float:
    """Print a row, and return our speed over that of Numba's best variant."""
    function, make_arguments = PROGRAMS[name]
    args, variants = make_arguments(), numba_variants(function, threads)
    rivals = {"tenjit": tenjit.jit(function, threads=threads, cache=False), **variants}
    runs = {rival: partial(compiled, *args) for rival, compiled in rivals.items()}
    first = {rival: timed(run)() for rival, run in runs.items()}
    results = []
    plain = timed(lambda: results.append(function(*args)))()
    for rival, run in runs.items():
        check(f"{name} in {rival}", np.asarray(run()), np.asarray(results[0]))
    times = race({rival: timed(run) for rival, run in runs.items()}, rounds)
    best = min(times[variant] for variant in variants)
    cells = [f"{seconds * 1e3:.3f}" for seconds in (times["tenjit"], best, plain)]
    starts = f"{first['tenjit']:.2f}", f"{min(first[variant] for variant in variants):.2f}"
    print(row(name, *cells, f"{best / times['tenjit']:.2f}", *starts), flush=True)
    return best / times["tenjit"]


def race_programs(names: list[str], threads: int, rounds: int) -> None:
    warnings.filterwarnings("ignore", module="numba|benchmarks")  # Its advice on performance.
    for compiler in tenjit.jit, lambda f: numba_variants(f, 1)["default"]:
        compiler(lambda x: x @ x)(np.ones(3))  # No program pays for the imports.
    print(f"\nOn {threads} thread(s):")
    times = (f"{rival} ms" for rival in ("tenjit", "Numba", "NumPy"))
    header("program", *times, "speed", "first call s", "Numba's s")
    speeds = [race_program(name, threads, rounds) for name in names]
    print(f"\nGeometric mean {statistics.geometric_mean(speeds):.2f}, lowest {min(speeds):.2f}")


def main(
    only: Annotated[str, typer.Option(help="Run the programs whose name contains this.")] = "",
    threads: Annotated[list[int], typer.Option(min=1)] = [1, 2],  # noqa: B006
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 3,
) -> None:
    names = [name for name in PROGRAMS if only in name]
    if not names:
        raise typer.BadParameter(f"there are {', '.join(PROGRAMS)}")
    for count in threads:
        on_cores(count, race_programs, names, count, rounds)


if __name__ == "__main__":
    typer.run(main)
