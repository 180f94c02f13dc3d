"""`tenjit.jit` against NumPy, `jax.jit` and `torch.compile`: array programs, then a tiny call."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
import typer

import tenjit
from benchmarks.array_programs import PROGRAMS, Program
from benchmarks.report import check, header, row
from benchmarks.timing import on_cores, race, timed

Run = Callable[[], object]

PEERS = ("NumPy", "jax.jit", "torch.compile")
#: A call is too short to time alone.
CALLS = 200


def load_jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    # Handing each call to another thread only costs time when the caller waits for it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax


def peers(program: Program, arrays: list[np.ndarray]) -> dict[str, Run]:
    """Each is given arrays of its own kind, so that nothing is converted while it is timed."""
    import torch

    jax = load_jax()
    jitted = jax.jit(partial(program.function, jax.numpy))
    on_device = [jax.numpy.asarray(array) for array in arrays]
    compiled = torch.compile(program.function, dynamic=False, fullgraph=program.is_one_graph)
    runs = [
        partial(program.function, np, *arrays),
        lambda: jitted(*on_device).block_until_ready(),
        partial(compiled, torch, *map(torch.from_numpy, arrays)),
    ]
    return dict(zip(PEERS, runs))


def ours(program: Program, arrays: list[np.ndarray], threads: int, symbolic: bool) -> Run:
    jitted = tenjit.jit(partial(program.function, np), threads=threads)
    if symbolic:  # An axis that is seen at a second size becomes a symbol.
        jitted(*program.arguments(shrink=1))
    return partial(jitted, *arrays)


def race_program(name: str, threads: int, rounds: int) -> list[float]:
    """Print a row, and return our speed over the fastest peer, with fixed and symbolic sizes."""
    program = PROGRAMS[name]
    arrays, kinds = program.arguments(), ("tenjit", "symbolic")
    rivals = {kind: ours(program, arrays, threads, kind == "symbolic") for kind in kinds}
    rivals |= peers(program, arrays)
    want = program.function(np, *(array.astype(np.float64) for array in arrays))
    for rival, run in rivals.items():
        check(f"{name} in {rival}", np.asarray(run()), want)
    times = race({rival: timed(run) for rival, run in rivals.items()}, rounds)
    speeds = [min(times[peer] for peer in PEERS) / times[kind] for kind in kinds]
    cells = [f"{times[rival] * 1e3:.2f}" for rival in ("tenjit", *PEERS)]
    print(row(name, *cells, *(f"{speed:.2f}" for speed in speeds)), flush=True)
    return speeds


def race_programs(names: list[str], threads: int, rounds: int) -> None:
    print(f"\nOn {threads} thread(s):")
    header("program", *(f"{rival} ms" for rival in ("tenjit", *PEERS)), "speed", "symbolic")
    rows = [race_program(name, threads, rounds) for name in names]
    print()
    for sizes, speeds in zip(("fixed", "symbolic"), zip(*rows)):
        mean = statistics.geometric_mean(speeds)
        print(f"With {sizes} sizes: geometric mean {mean:.2f}, lowest {min(speeds):.2f}")


def race_calls(rounds: int) -> None:
    def total(*arrays):
        return sum(arrays) * 2

    jax = load_jax()
    header("inputs", "jit(fn) µs", "Model µs", "jax.jit µs")
    for count in 1, 60:
        arrays = [np.full(8, number + 1, np.float32) for number in range(count)]
        runs = {
            "jit": partial(tenjit.jit(total), *arrays),
            "model": partial(tenjit.compile(total, *arrays), *arrays),
            "jax": partial(jax.jit(total), *map(jax.numpy.asarray, arrays)),
        }
        for rival, run in runs.items():
            check(f"a call of {rival}", np.asarray(run()), total(*arrays))
        trials = {rival: partial(timeit.Timer(run).timeit, CALLS) for rival, run in runs.items()}
        cells = (f"{seconds / CALLS * 1e6:.1f}" for seconds in race(trials, rounds).values())
        print(row(count, *cells), flush=True)


def main(
    only: Annotated[str, typer.Option(help="Run the programs whose name contains this.")] = "",
    threads: Annotated[list[int], typer.Option(min=1)] = [1, 2],  # noqa: B006
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 5,
    programs: bool = True,
    calls: bool = True,
) -> None:
    names = [name for name in PROGRAMS if only in name]
    if not names:
        raise typer.BadParameter(f"there are {', '.join(PROGRAMS)}")
    for count in threads if programs else []:
        on_cores(count, race_programs, names, count, rounds)
    if calls:
        on_cores(max(threads), race_calls, rounds)


if __name__ == "__main__":
    typer.run(main)
