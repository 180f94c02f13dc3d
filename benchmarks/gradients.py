"""`tenjit.grad` against `jax.jit(jax.grad(f))`. A program takes `numpy` or `jax.numpy` first."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

import tenjit
from benchmarks.arrays import load_jax
from benchmarks.report import check, header, row
from benchmarks.timing import on_cores, race, timed


def normal(*shape: int) -> np.ndarray:
    """Scaled so that a product with it keeps its other operand's size."""
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    return values / np.float32(shape[0] ** 0.5)


def _cross_entropy(np: Any, logits: Any, labels: Any) -> Any:
    logits = logits - logits.max(-1, keepdims=True)
    log_chances = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    return -log_chances[np.arange(len(labels)), labels].mean()


def _norm(np: Any, x: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def mlp(np: Any, weights: list[Any], x: Any, labels: Any) -> Any:
    for w in weights[:-1]:
        x = np.maximum(x @ w, 0)
    return _cross_entropy(np, x @ weights[-1], labels)


def transformer_layer(np: Any, weights: list[Any], x: Any) -> Any:
    heads = (_norm(np, x) @ weights[0]).reshape(*x.shape[:2], 3, 4, -1).transpose(2, 0, 3, 1, 4)
    scores = heads[0] @ heads[1].swapaxes(-1, -2) / 8
    chances = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = chances / chances.sum(-1, keepdims=True) @ heads[2]
    x = x + mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ weights[1]
    return ((x + np.tanh(_norm(np, x) @ weights[2]) @ weights[3]) ** 2).mean()


def matrix_factorisation(np: Any, tables: list[Any], rows: Any, columns: Any, ratings: Any) -> Any:
    return (((tables[0][rows] * tables[1][columns]).sum(1) - ratings) ** 2).mean()


def total_variation(np: Any, images: list[Any], noisy: Any) -> Any:
    (x,) = images
    down, across = x[1:, :-1] - x[:-1, :-1], x[:-1, 1:] - x[:-1, :-1]
    return ((x - noisy) ** 2).sum() + np.sqrt(down**2 + across**2 + 1e-3).sum()


def gaussian_mixture(np: Any, parameters: list[Any], x: Any) -> Any:
    means, log_scales = parameters
    logs = -(0.5 * ((x[:, None] - means) * np.exp(-log_scales)) ** 2 + log_scales).sum(-1)
    peak = logs.max(1)
    return -(peak + np.log(np.exp(logs - peak[:, None]).sum(1))).mean()


def _integers(count: int, bound: int) -> np.ndarray:
    return np.random.default_rng(bound).integers(0, bound, count)


#: The arguments of each program. It is differentiated by the first.
PROGRAMS: dict[Callable[..., Any], Callable[[], list[Any]]] = {
    mlp: lambda: [
        [normal(784, 512), normal(512, 512), normal(512, 10)],
        *(normal(128, 784), _integers(128, 10)),
    ],
    transformer_layer: lambda: [
        [normal(256, 768), normal(256, 256), normal(256, 1024), normal(1024, 256)],
        normal(4, 128, 256),
    ],
    matrix_factorisation: lambda: [
        [normal(5000, 32), normal(2000, 32)],
        *(_integers(50_000, 5000), _integers(50_000, 2000), normal(50_000)),
    ],
    total_variation: lambda: [[normal(1024, 1024)], normal(1024, 1024) * 2],
    gaussian_mixture: lambda: [[normal(32, 16), normal(32, 16) / 2], normal(5000, 16) * 70],
}


def race_programs(only: str, threads: int, rounds: int) -> None:
    jax, speeds = load_jax(), []
    header("program", "threads", "tenjit ms", "jax ms", "speed")
    for program, arguments in ((p, make()) for p, make in PROGRAMS.items() if only in p.__name__):
        ours = partial(tenjit.grad(partial(program, np), threads=threads), *arguments)
        jitted, on_device = (
            jax.jit(jax.grad(partial(program, jax.numpy))),
            jax.device_put(arguments),
        )
        theirs = partial(lambda f, given: jax.block_until_ready(f(*given)), jitted, on_device)
        for got, want in zip(ours(), theirs(), strict=True):
            check(program.__name__, got, np.asarray(want))
        times = race({"ours": timed(ours), "theirs": timed(theirs)}, rounds)
        speeds.append(times["theirs"] / times["ours"])
        cells = (f"{seconds * 1e3:.2f}" for seconds in times.values())
        print(row(program.__name__, threads, *cells, f"{speeds[-1]:.2f}"), flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(speeds):.2f}, lowest {min(speeds):.2f}")


def main(
    only: Annotated[str, typer.Option(help="Run the programs whose name contains this.")] = "",
    threads: Annotated[list[int], typer.Option(min=1)] = [1, 2],  # noqa: B006
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 5,
) -> None:
    for count in threads:
        on_cores(count, race_programs, only, count, rounds)


if __name__ == "__main__":
    typer.run(main)
