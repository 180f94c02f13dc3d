"""From a fresh process to its first result: tenjit, cold and cached, beside ONNX Runtime. Then the
time that two models with many layers take to compile."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from huggingface_hub import hf_hub_download, snapshot_download

from benchmarks.models import Workload
from benchmarks.report import check, header, row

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

#: `model` is compiled with an empty cache. The clock starts before `import tenjit`.
_COMPILE = """
import sys, time
path, threads = sys.argv[1], int(sys.argv[2])
started = time.monotonic()
{compile}
print(time.monotonic() - started, time.process_time())
{check}
"""
_LANGUAGE_MODEL = _COMPILE.format(
    compile="import tenjit.llm; model = tenjit.llm.load(path, threads=threads)",
    check="""
answer = model.generate("The capital of France is", max_tokens=4, temperature=0)
assert "Paris" in "".join(answer)
""",
)
_VOICE = _COMPILE.format(
    compile="import tenjit; model = tenjit.compile(path, threads=threads)",
    check="""
import numpy as np, onnxruntime
from benchmarks.report import check
quiet = np.float32([0, 1, 0])  # The scales of its noise are 0.
feeds = {"input": np.arange(20, 60)[None], "input_lengths": np.array([40]), "scales": quiet}
check("tenjit", model(**feeds), onnxruntime.InferenceSession(path).run(None, feeds)[0], 1e-3)
""",
)
#: For each model, how to download it, and the program that compiles it.
COMPILES: dict[str, tuple[Callable[[], str], str]] = {
    "smollm2-135m": (
        partial(
            snapshot_download,
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*.json", "model.safetensors"],
        ),
        _LANGUAGE_MODEL,
    ),
    "piper": (
        partial(
            hf_hub_download,
            "rhasspy/piper-voices",
            "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        ),
        _VOICE,
    ),
}

#: Seconds, and MiB of peak resident memory.
Cost = tuple[float, float]


def _environment(scratch: Path, cache: str) -> dict[str, str]:
    # Every package gets its bytecode, as after `pip install`.
    settings = {"PYTHONPYCACHEPREFIX": str(scratch), "PYTHONDONTWRITEBYTECODE": ""}
    return os.environ | settings | {"TENJIT_CACHE_DIR": cache}


def one_round(model: Path, threads: int, scratch: Path) -> dict[str, Cost]:
    result, costs, results = scratch / "result.npy", {}, {}
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        environment = _environment(scratch, cache)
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


def time_compile(name: str, threads: int, rounds: int, scratch: Path) -> None:
    download, program = COMPILES[name]
    command, times = [sys.executable, "-c", program, download(), str(threads)], []
    for _ in range(1 + rounds):
        with tempfile.TemporaryDirectory(dir=scratch) as cache:
            printed = subprocess.check_output(command, env=_environment(scratch, cache))
        times.append(list(map(float, printed.split())))
    print(row(name, *(f"{statistics.median(x):.1f}" for x in zip(*times[1:]))), flush=True)


def main(
    only: Annotated[str, typer.Option(help="Run the workloads whose name contains this.")] = "",
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="Starts of each kind.")] = 5,
) -> None:
    chosen = [workload for workload in WORKLOADS if only in str(workload)]
    compiled = [name for name in COMPILES if only in name]
    if not chosen and not compiled:
        raise typer.BadParameter(f"there are {', '.join(map(str, [*WORKLOADS, *COMPILES]))}")
    with tempfile.TemporaryDirectory() as scratch:
        if chosen:
            print(f"Medians of {rounds} starts with {threads} threads,", end=" ")
            print("with ONNX Runtime's over ours")
            header("model", *(f"{name} {unit}" for unit in ("s", "MiB") for name in STARTS))
        for workload in chosen:
            race(workload, threads, rounds, Path(scratch))
        if compiled:
            header("model", "cold compile s", "CPU s")
        for name in compiled:
            time_compile(name, threads, min(rounds, 3), Path(scratch))


if __name__ == "__main__":
    typer.run(main)
