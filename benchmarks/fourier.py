"""`tenjit.jit` of `np.fft` against `np.fft` itself, with fixed and with symbolic sizes."""

import statistics
import time
import timeit
from functools import partial
from typing import Annotated

import numpy as np
import typer

import tenjit
from benchmarks.report import check, header, row
from benchmarks.timing import on_cores, take_turns

SINGLE = [(256,), (1000,), (4096,), (10_007,), (65_536,), (1_000_000,), (2**20,)]
BATCHES = [(4096, 16), (1024, 256), (500, 400), (100, 1009), (64, 4096), (16, 65_536)]
#: The function, the type of its argument, and the shapes.
CASES = [
    ("fft", np.complex128, SINGLE + BATCHES),
    ("rfft", np.float64, SINGLE + BATCHES),
    ("irfft", np.complex128, [(129,), (2**19 + 1,), (1024, 129)]),
    ("fft", np.complex64, [(256,), (2**20,), (1024, 256)]),
    ("rfft", np.float32, [(256,), (2**20,), (1024, 256)]),
    ("fft2", np.complex128, [(512, 512)]),
]
#: A trial has about so many points, since a short transform is too quick to time alone.
POINTS = 100_000


def signal(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    pairs = np.random.default_rng(0).standard_normal((*shape, 2))
    return (pairs @ [1, 1j] if np.dtype(dtype).kind == "c" else pairs[..., 0]).astype(dtype)


def race_transforms(only: str, threads: int, rounds: int, target: str) -> None:
    print(f"\nOn {threads} thread(s):")
    header("transform", "tenjit µs", "NumPy µs", "speed", "symbolic", "first call s")
    speeds = []
    for name, dtype, shapes in CASES:
        plain = getattr(np.fft, name)
        jit = partial(tenjit.jit, lambda x, plain=plain: plain(x), threads=threads, target=target)
        symbolic = {1: jit(dynamic={"x": {0: "n"}}), 2: jit(dynamic={"x": {0: "m", 1: "n"}})}
        for shape in shapes:
            if only not in (label := f"{name} {np.dtype(dtype)} {' x '.join(map(str, shape))}"):
                continue
            x, start = signal(shape, dtype), time.perf_counter()
            rivals = {"tenjit": jit(), "symbolic": symbolic[len(shape)], "NumPy": plain}
            rivals["tenjit"](x)
            first, calls = time.perf_counter() - start, max(POINTS // x.size, 1)
            for rival, run in rivals.items():
                got, want = (y.view(y.real.dtype) for y in (run(x), plain(x).copy()))
                check(f"{label} in {rival}", got, want)
            trials = {
                k: partial(timeit.timeit, partial(f, x), number=calls) for k, f in rivals.items()
            }
            times = {k: statistics.median(t) / calls for k, t in take_turns(trials, rounds).items()}
            speeds.append([times["NumPy"] / times[kind] for kind in ("tenjit", "symbolic")])
            cells = [f"{times[rival] * 1e6:.1f}" for rival in ("tenjit", "NumPy")]
            print(row(label, *cells, *(f"{n:.2f}" for n in (*speeds[-1], first))), flush=True)
    print()
    for sizes, found in zip(("fixed", "symbolic"), zip(*speeds)):
        mean = statistics.geometric_mean(found)
        print(f"With {sizes} sizes: geometric mean {mean:.2f}, lowest {min(found):.2f}")


def main(
    only: Annotated[str, typer.Option(help="Run the transforms whose label contains this.")] = "",
    threads: Annotated[list[int], typer.Option(min=1)] = [1],  # noqa: B006
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 3,
    target: str = "host",
) -> None:
    for count in threads:
        on_cores(count, race_transforms, only, count, rounds, target)


if __name__ == "__main__":
    typer.run(main)
