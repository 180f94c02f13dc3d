"""Whole models against ONNX Runtime and OpenVINO, then their matmuls against the FMA peak."""

import json
import statistics
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tenjit
from benchmarks import engines
from benchmarks.models import QUANTIZED, WORKLOADS, Workload
from benchmarks.report import TOLERANCE, check, header, row
from benchmarks.timing import race, take_turns, timed
from tenjit.target import host
from tenjit.tools.roofline import Loops

PEERS = {"ONNX Runtime": engines.onnx_runtime, "OpenVINO": engines.open_vino}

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


@dataclass(frozen=True)
class Result:
    workload: str
    threads: int
    #: By engine. "symbolic" is tenjit with no size pinned.
    seconds: dict[str, float]
    #: Ours, as a multiple of the faster peer's.
    speed: float
    #: Operations count as in the model's own ops, so Winograd's method can take this past 1.
    of_peak: float
    error: float

    def __str__(self) -> str:
        times = (f"{self.seconds[name] * 1e3:.1f}" for name in ["tenjit", *PEERS])
        cells = [self.workload, str(self.threads), *times]
        cells += f"{self.speed:.2f}", f"{self.of_peak:.0%}", f"{self.error:.0e}"
        if "symbolic" in self.seconds:
            cells.append(f"{min(self.seconds[p] for p in PEERS) / self.seconds['symbolic']:.2f}")
        return row(*cells)


def race_model(workload: Workload, threads: int, rounds: int, symbolic: bool) -> Result:
    path, feeds = workload.path, workload.feeds()
    model = engines.compile_pinned(path, feeds, threads)
    rivals: dict[str, engines.Run] = {"tenjit": partial(model, **feeds)}
    if symbolic:
        rivals["symbolic"] = partial(engines.compile_symbolic(path, threads), **feeds)
    rivals |= {name: start(path, feeds, threads) for name, start in PEERS.items()}
    want, tolerance = rivals["ONNX Runtime"](), TOLERANCE
    if workload in QUANTIZED:
        # One activation that rounds the other way can move a tenth of the result. So all are held
        # to the float model, and may be a quarter further from it than ONNX Runtime is.
        exact = engines.onnx_runtime(Workload("minilm").path, feeds, threads)()
        want, tolerance = exact, 1.25 * check("ONNX Runtime", want, exact, tolerance=1)
    errors = {name: check(name, run(), want, tolerance) for name, run in rivals.items()}
    peak = Loops(host())
    times = race(
        {name: timed(run) for name, run in {**rivals, "peak": peak.multiply}.items()}, rounds
    )
    flops = sum(kernel.flops for kernel in model.profile(**feeds))
    of_peak = flops / times["tenjit"] / (threads * peak.flops / times.pop("peak"))
    speed = min(times[peer] for peer in PEERS) / times["tenjit"]
    result = Result(str(workload), threads, times, speed, of_peak, errors["tenjit"])
    print(result, flush=True)
    return result


def race_matmul(rows: int, depth: int, columns: int, rounds: int) -> None:
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(rows, depth), (depth, columns)])
    model = tenjit.compile(lambda x: x @ w, x, threads=1, cache=False)
    check("a matmul", model(x), x @ w)
    peak = Loops(host())
    # By the kernel's own clock, as inside a model: a call from Python would dwarf the smallest.
    times = take_turns(
        {"tenjit": lambda: model.profile(x).seconds, "peak": timed(peak.multiply)}, rounds
    )
    cells = [f"{rows}x{depth}x{columns}"]
    for summary in statistics.median, min:
        speed = 2 * rows * depth * columns / summary(times["tenjit"])
        cells += f"{speed / 1e9:.1f}", f"{speed * summary(times['peak']) / peak.flops:.0%}"
    print(row(*cells), flush=True)


def main(
    only: Annotated[str, typer.Option(help="Run the workloads whose name contains this.")] = "",
    threads: Annotated[list[int], typer.Option(min=1)] = [1, 2],  # noqa: B006
    rounds: Annotated[int, typer.Option(min=1, help="Turns for each engine.")] = 7,
    matmuls: bool = True,
    models: bool = True,
    symbolic: Annotated[bool, typer.Option(help="Add the speed with no size pinned.")] = False,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the models' results here.")
    ] = None,
) -> None:
    chosen = [workload for workload in WORKLOADS if only in str(workload)]
    quantized = [workload for workload in QUANTIZED if only in str(workload)]
    if not chosen + quantized:
        raise typer.BadParameter(f"there are {', '.join(map(str, WORKLOADS + QUANTIZED))}")
    print(f"{host().cpu}, {host().vector_bytes * 8}-bit vectors")
    results = []
    for count in threads if models else []:
        times = (f"{name} ms" for name in ["tenjit", *PEERS])
        header("model", "threads", *times, "speed", "of peak", "error", *["symbolic"] * symbolic)
        found = [race_model(workload, count, rounds, symbolic) for workload in chosen + quantized]
        if speeds := [result.speed for result in found[: len(chosen)]]:
            mean = statistics.geometric_mean(speeds)
            print(f"\nSpeed in float32: geometric mean {mean:.2f}, lowest {min(speeds):.2f}")
        results += found
    if json_file:
        report = {"cpu": host().cpu, "results": list(map(asdict, results))}
        json_file.write_text(json.dumps(report, indent=1) + "\n")
    if matmuls:
        header("rows x depth x columns", "median GFLOP/s", "of peak", "best GFLOP/s", "of peak")
        for name in dict.fromkeys(workload.model for workload in chosen):
            for shape in MATMULS.get(name, []):
                race_matmul(*shape, rounds)


if __name__ == "__main__":
    typer.run(main)
