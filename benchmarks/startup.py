"""From a fresh process to its first result: tenjit, cold and cached, beside ONNX Runtime."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.models import Workload
from benchmarks.report import check, header

WORKLOADS = [Workload("minilm", 1, 128), Workload("resnet-50"), Workload("vit-b16")]

#: The clock is the system's, so the parent can tell when the result was there.
_PROGRAM = """
import sys, time
import numpy as np
path, feeds, result, threads = *sys.argv[1:4], int(sys.argv[4])
feeds = dict(np.load(feeds))
{engine}
print(time.monotonic(), open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
np.save(result, output)
{afterwards}
"""
_TENJIT = """
import tenjit
output = tenjit.compile(path, threads=threads)(**feeds)
"""
_ONNX_RUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = threads, 3
output = onnxruntime.InferenceSession(path, options).run(None, feeds)[0]
"""
#: In the order of a round: the cold start fills the cache that the next one finds.
STARTS = {
    "ONNX Runtime": _PROGRAM.format(engine=_ONNX_RUNTIME, afterwards=""),
    "cold": _PROGRAM.format(engine=_TENJIT, afterwards="assert 'mlir' in sys.modules"),
    "cached": _PROGRAM.format(engine=_TENJIT, afterwards="assert 'mlir' not in sys.modules"),
}

#: Seconds, and MiB of peak resident memory.
Cost = tuple[float, float]


def one_round(model: Path, threads: int, scratch: Path) -> dict[str, Cost]:
    result, costs, results = scratch / "result.npy", {}, {}
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        # Every package gets its bytecode, as after `pip install`.
        settings = {"PYTHONPYCACHEPREFIX": str(scratch), "PYTHONDONTWRITEBYTECODE": ""}
        environment = os.environ | settings | {"TENJIT_CACHE_DIR": cache}
        for name, program in STARTS.items():
            command = [sys.executable, "-c", program, model, scratch / "feeds.npz", result]
            started = time.monotonic()
            done, kib = subprocess.check_output([*command, str(threads)], env=environment).split()
            costs[name], results[name] = (float(done) - started, int(kib) / 1024), np.load(result)
    check("tenjit", results["cold"], results["ONNX Runtime"])
    if results["cached"].tobytes() != results["cold"].tobytes():
        raise SystemExit("the cached model's result is not the fresh one's")
    return costs


def race(workload: Workload, threads: int, rounds: int, scratch: Path) -> None:
    path = workload.path
    np.savez(scratch / "feeds.npz", **workload.feeds())
    # The first round only brings the files into memory, and writes the bytecode.
    _, *costs = [one_round(path, threads, scratch) for _ in range(1 + rounds)]
    cells = [str(workload)]
    for figure, digits in enumerate([2, 0]):
        peer, *ours = (statistics.median(cost[name][figure] for cost in costs) for name in STARTS)
        cells += [f"{peer:.{digits}f}", *(f"{x:.{digits}f} ({peer / x:.2f})" for x in ours)]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(
    only: Annotated[str, typer.Option(help="Run the workloads whose name contains this.")] = "",
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="Starts of each kind.")] = 5,
) -> None:
    chosen = [workload for workload in WORKLOADS if only in str(workload)]
    if not chosen:
        raise typer.BadParameter(f"there are {', '.join(map(str, WORKLOADS))}")
    print(f"Medians of {rounds} starts with {threads} threads, with ONNX Runtime's over ours")
    header("model", *(f"{name} {unit}" for unit in ("s", "MiB") for name in STARTS))
    with tempfile.TemporaryDirectory() as scratch:
        for workload in chosen:
            race(workload, threads, rounds, Path(scratch))


if __name__ == "__main__":
    typer.run(main)
