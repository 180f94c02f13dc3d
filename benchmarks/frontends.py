"""One model through PyTorch and through ONNX: `python -m benchmarks.frontends`."""

import argparse
import statistics

import numpy as np
import torch

import tenjit
from benchmarks.engines import compile_pinned
from benchmarks.models import Feeds, Workload
from benchmarks.timing import take_turns, timed
from benchmarks.torch_jit import load

WORKLOADS = [Workload("minilm", 1, 128), Workload("minilm", 8, 128), Workload("resnet-50")]


def through_torch(workload: Workload, feeds: Feeds, threads: int) -> tenjit.Model:
    """Its first output is the ONNX file's only one."""
    module = load(workload)
    tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
    jitted = tenjit.jit(lambda **given: module(**given)[0], threads=threads, cache=False)
    return jitted.compile(**tensors)


def compare(workload: Workload, threads: int, rounds: int) -> str:
    feeds = workload.feeds()
    tensors = {name: torch.from_numpy(array) for name, array in feeds.items()}
    onnx = compile_pinned(workload.path, feeds, threads)
    ours = through_torch(workload, feeds, threads)
    want = onnx(**feeds)
    error = np.linalg.norm(ours(**tensors).numpy() - want) / np.linalg.norm(want)
    if not error < 1e-4:
        raise SystemExit(f"{workload}: the two results differ by {error:.1e}")
    rivals = {"onnx": timed(lambda: onnx(**feeds)), "torch": timed(lambda: ours(**tensors))}
    times = take_turns(rivals, rounds)
    ratio = statistics.median(a / b for a, b in zip(times["onnx"], times["torch"]))
    cells = (
        f"{statistics.median(times[name]) * 1e3:.2f} ms, {len(model.kernels)} kernels"
        for name, model in (("onnx", onnx), ("torch", ours))
    )
    return f"| {workload} | {' | '.join(cells)} | {ratio:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    print("| model | ONNX | PyTorch | speed of PyTorch |\n| --- | --- | --- | --- |")
    for workload in WORKLOADS:
        print(compare(workload, given.threads, given.rounds), flush=True)


if __name__ == "__main__":
    main()
