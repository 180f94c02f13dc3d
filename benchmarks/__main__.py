"""Whole models against ONNX Runtime and OpenVINO, then their matmuls against the FMA peak."""

import statistics
from typing import Annotated

import numpy as np
import typer

import tenjit
from benchmarks import engines
from benchmarks.models import WORKLOADS, Workload
from benchmarks.peak import fma_loop
from benchmarks.timing import race, take_turns, timed
from tenjit.compiler.target import host

TOLERANCE = 1e-4

#: Rows, depth and columns of the products that the workloads spend their time in.
MATMULS = {
    "minilm": [
        (m, k, n) for m in (16, 128, 1024) for k, n in [(384, 384), (384, 1536), (1536, 384)]
    ],
    "resnet-50": [
        (3136, 64, 256),
        (3136, 256, 64),
        (784, 512, 128),
        (196, 256, 1024),
        (49, 2048, 512),
    ],
    "vit-b16": [(197, 768, 768), (197, 768, 3072), (197, 3072, 768)],
    "distilgpt2": [(128, 768, 2304), (128, 3072, 768), (128, 768, 50257)],
}


def check(name: str, got: np.ndarray, want: np.ndarray) -> float:
    error = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    if not error <= TOLERANCE:
        raise SystemExit(f"{name} is off by a relative error of {error:.1e}")
    return error


def race_model(workload: Workload, threads: int, rounds: int) -> float:
    """Print a row, and return our speed as a multiple of the faster peer's."""
    path, feeds = workload.path, workload.feeds()
    model = engines.compile_pinned(path, feeds, threads)
    peers = {
        "onnxruntime": engines.onnx_runtime(path, feeds, threads),
        "openvino": engines.open_vino(path, feeds, threads),
    }
    want = peers["onnxruntime"]()
    check("OpenVINO", peers["openvino"](), want)
    error = check("tenjit", model(**feeds), want)
    fmas, fma_flops = fma_loop()
    rivals = {"tenjit": lambda: model(**feeds), **peers, "peak": fmas}
    times = race({name: timed(run) for name, run in rivals.items()}, rounds)
    flops = sum(kernel.flops for kernel in model.profile(**feeds))
    share = flops / times["tenjit"] / (threads * fma_flops / times["peak"])
    ratio = min(times[peer] for peer in peers) / times["tenjit"]
    cells = " | ".join(f"{times[name] * 1e3:.1f}" for name in ["tenjit", *peers])
    print(
        f"| {workload} | {threads} | {cells} | {ratio:.2f} | {share:.0%} | {error:.0e} |",
        flush=True,
    )
    return ratio


def race_matmul(rows: int, depth: int, columns: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(rows, depth), (depth, columns)])
    model = tenjit.compile(lambda x: x @ w, x, threads=1, cache=False)
    check("a matmul", model(x), x @ w)
    fmas, fma_flops = fma_loop()
    # By the kernel's own clock, as inside a model: a call from Python would dwarf the smallest.
    times = take_turns({"tenjit": lambda: model.profile(x).seconds, "peak": timed(fmas)}, rounds)
    cells = [f"{rows}x{depth}x{columns}"]
    for summary in statistics.median, min:
        speed = 2 * rows * depth * columns / summary(times["tenjit"])
        cells += f"{speed / 1e9:.1f}", f"{speed * summary(times['peak']) / fma_flops:.0%}"
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")


def main(
    only: Annotated[str, typer.Option(help="Run the workloads whose name contains this.")] = "",
    threads: Annotated[list[int], typer.Option(min=1)] = [1, 2],  # noqa: B006
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 7,
    matmuls: bool = True,
    models: bool = True,
) -> None:
    chosen = [workload for workload in WORKLOADS if only in str(workload)]
    if not chosen:
        raise typer.BadParameter(f"there are {', '.join(map(str, WORKLOADS))}")
    print(f"{host().cpu}, {host().vector_bytes * 8}-bit vectors")
    for count in threads if models else []:
        header(
            "model",
            "threads",
            "tenjit ms",
            "ONNX Runtime ms",
            "OpenVINO ms",
            "speed",
            "of peak",
            "error",
        )
        ratios = [race_model(workload, count, rounds) for workload in chosen]
        mean = statistics.geometric_mean(ratios)
        print(f"\nSpeed over the faster peer: geometric mean {mean:.2f}, lowest {min(ratios):.2f}")
    if matmuls:
        header("rows x depth x columns", "median GFLOP/s", "of peak", "best GFLOP/s", "of peak")
        for name in dict.fromkeys(workload.model for workload in chosen):
            for shape in MATMULS[name]:
                race_matmul(*shape, rounds)


if __name__ == "__main__":
    typer.run(main)
