"""The measurements of `python -m benchmarks.gpu`. Each section yields rows as it gets them."""

import importlib.util
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from functools import cache, partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import tenjit
from benchmarks import gpu_decoding
from benchmarks import gpu_networks as networks
from benchmarks.gpu_networks import Network
from tenjit.runtime.cuda_tensors import DeviceArray

Row = dict[str, Any]
Cases = dict[str, Callable[[], Network]]

#: Relative errors. The one for float32 is too tight for TF32 to pass.
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2, "int8": 5e-2}
TURNS = 5


def kernel_cases(tiny: bool) -> Cases:
    if tiny:
        return {"matmul bfloat16": partial(networks.matmul, 20, 32, 24, bfloat16)}
    products = [(4096, 4096, 4096), (1024, 1024, 1024), (128, 768, 3072), (1, 4096, 4096)]
    heads = [(8, 12, 512, 64), (1, 32, 2048, 128), (1, 12, 128, 32)]
    # These tensors are far larger than a GPU's second-level cache.
    chains = networks.gated_gelu, networks.softmax, networks.residual_norm
    calls = [
        (build, shape, [np.dtype(dtype)])
        for build, shapes in [(networks.matmul, products), (networks.attention, heads)]
        for dtype in (np.float32, bfloat16)
        for shape in shapes
    ] + [(build, (32768, 1024), []) for build in chains]
    return {
        " ".join([build.__name__, "x".join(map(str, shape)), *map(str, rest)]): partial(
            build, *shape, *rest
        )
        for build, shape, rest in calls
    }


def model_cases(tiny: bool) -> Cases:
    if tiny:
        return {"perceptron": partial(networks.perceptron, 2, 8)}
    return {
        "BERT-base 1x128": partial(networks.encoder, 128, 12, 12, 64),
        "ResNet-50 1x224x224": partial(networks.resnet, 1, 224, (3, 4, 6, 3), 64),
    }


@cache
def no_peers() -> str | None:
    """Why PyTorch cannot race on the GPU. If it can, this also sets it up."""
    if not importlib.util.find_spec("torch"):
        return "PyTorch is not installed"
    import torch

    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return None if torch.cuda.is_available() else f"PyTorch {torch.__version__} sees no GPU"


def on_gpu(array: np.ndarray) -> Any:
    """Without PyTorch, each of our calls also allocates its result and waits for it."""
    if not no_peers():
        return networks.as_tensor(array).cuda()
    return DeviceArray.copy_of(array, 0)


def on_host(result: Any) -> np.ndarray:
    return np.asarray(result.double().cpu() if hasattr(result, "cpu") else result).astype(float)


def reference(net: Network, arrays: list[np.ndarray]) -> np.ndarray:
    """PyTorch in float64, or else our own CPU back end."""
    if not importlib.util.find_spec("torch"):
        return on_host(tenjit.compile(net.model())(*arrays))
    device = "cpu" if no_peers() else "cuda"
    module = networks.to_torch(net).to(device).double()
    return on_host(module(*(networks.as_tensor(x).to(device).double() for x in arrays)))


def seconds_per_call(run: Callable[[], Any], tiny: bool) -> float:
    """The median of turns of about 20 ms. A turn ends when the GPU has finished its calls."""

    def turn(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if not no_peers():
            sys.modules["torch"].cuda.synchronize()
        return (time.perf_counter() - start) / calls

    turn(3)  # Both sides capture their CUDA graphs on a later call.
    calls = 1 if tiny else max(1, round(0.02 / turn(3)))
    return statistics.median(turn(calls) for _ in range(TURNS))


def measure(run: Callable[[], Any], want: np.ndarray, dtype: np.dtype, tiny: bool) -> Row:
    """A wrong result gets no time. It is checked again afterwards, as a replayed graph gives it."""

    def error() -> float:
        found = float(np.linalg.norm(on_host(run()) - want) / np.linalg.norm(want))
        if not found <= TOLERANCES[dtype.name]:
            raise ArithmeticError(f"the result is off by a relative error of {found:.1e}")
        return found

    error()
    return {"seconds": seconds_per_call(run, tiny), "error": error()}


def attempt(row: Row, measurement: Callable[[], Row]) -> Row:
    """One engine's failure must not cost the rest of a short stay on a GPU."""
    try:
        return row | measurement()
    except Exception as error:
        return row | {"failed": f"{type(error).__name__}: {error}"[:500]}


def race(net: Network, tiny: bool, compile_mode: str | None) -> Iterator[Row]:
    arrays = list(net.feeds().values())
    want, inputs = reference(net, arrays), [on_gpu(array) for array in arrays]

    def ours() -> Row:
        compiled = tenjit.compile(net.model(), device="cuda")
        row = measure(lambda: compiled(*inputs), want, net.dtype, tiny)
        profile = compiled.profile(*inputs)
        work = {name: sum(getattr(k, name) for k in profile) for name in ("flops", "bytes")}
        return row | work | {"kernel_seconds": profile.seconds, "launches": len(compiled.kernels)}

    def theirs(mode: str | None) -> Row:
        if reason := no_peers():
            return {"unavailable": reason}
        module, torch = networks.to_torch(net).cuda(), sys.modules["torch"]
        if mode:
            torch.compiler.reset()
            module = torch.compile(module, mode=mode, fullgraph=True, dynamic=False)
        return measure(lambda: module(*inputs), want, net.dtype, tiny)

    yield attempt({"engine": "tenjit"}, ours)
    yield attempt({"engine": "eager"}, partial(theirs, None))
    if compile_mode:
        yield attempt({"engine": "torch.compile"}, partial(theirs, compile_mode))


def copy_bandwidth(tiny: bool) -> Row:
    if reason := no_peers():
        return {"unavailable": reason}
    source = sys.modules["torch"].rand(1 << (10 if tiny else 27), device="cuda")
    seconds = seconds_per_call(partial(source.clone().copy_, source), tiny)
    return {"seconds": seconds, "bytes": 2 * source.nbytes}


def kernels(tiny: bool) -> Iterator[Row]:
    """Eager PyTorch is cuBLAS for a matmul, and its own fused kernels for attention."""
    yield attempt({"case": "copy", "engine": "eager"}, partial(copy_bandwidth, tiny))
    for case, build in kernel_cases(tiny).items():
        # Not CUDA graphs, for which torch.compile would first copy these large inputs.
        mode = None if case.startswith(("matmul", "attention")) else "default"
        yield from ({"case": case} | row for row in race(build(), tiny, mode))


def models(tiny: bool) -> Iterator[Row]:
    for case, build in model_cases(tiny).items():
        yield from ({"case": case} | row for row in race(build(), tiny, "reduce-overhead"))


def decoding(tiny: bool) -> Iterator[Row]:
    """The reference is the CPU back end, which rounds the activations to 8 bits too."""
    size = gpu_decoding.TINY if tiny else gpu_decoding.QWEN2_5
    formats = ["q4_0"] if tiny else ["q8_0", "q4_0"]
    # The references are computed while the first model compiles, and end before anything is timed.
    with ProcessPoolExecutor(len(formats), multiprocessing.get_context("spawn")) as pool:
        references = {format: pool.submit(size.results_on_cpu, format) for format in formats}
        for format in formats:
            weights = size.weights(format)
            for number, (case, count, run) in enumerate(size.steps(weights, "cuda")):
                wait(references.values())
                want = references[format].result()[number]
                row = {"case": f"{format} {case}", "engine": "tenjit", "tokens": count}
                row |= {"bytes": sum(w.nbytes for w in weights.values())} if count == 1 else {}
                yield attempt(row, partial(measure, run, want, np.dtype(np.int8), tiny))


def crossover(tiny: bool) -> Iterator[Row]:
    """NumPy in and out, at growing sizes. `auto` should be as fast as the faster of the two."""
    sizes = [1, 4] if tiny else [4**power for power in range(8)]
    for build in [networks.gated_gelu] if tiny else [networks.gated_gelu, networks.perceptron]:
        net, rows = build("rows", 8 if tiny else 512), []
        engines = {d: tenjit.compile(net.model(), device=d) for d in ("cpu", "cuda", "auto")}
        for size in sizes:
            arrays = list(net.feeds(rows=size).values())
            want = reference(net, arrays)
            for device, model in engines.items():
                row = {"case": f"{build.__name__} {size} rows", "engine": device, "rows": size}
                run = partial(model, *arrays)
                rows.append(attempt(row, partial(measure, run, want, net.dtype, tiny)))
                yield rows[-1]
        yield {"case": build.__name__, "gpu_wins_from_rows": gpu_wins_from(rows)}


def gpu_wins_from(rows: Iterable[Row]) -> int | None:
    """The size from which the GPU is faster at every larger one too."""
    times = {(row["rows"], row["engine"]): row.get("seconds", np.nan) for row in rows}
    first = None
    for size in sorted({size for size, _ in times}, reverse=True):
        if not times[size, "cuda"] < times[size, "cpu"]:
            break
        first = size
    return first


SECTIONS = {section.__name__: section for section in (kernels, crossover, models, decoding)}

if __name__ == "__main__":
    for row in SECTIONS[sys.argv[1]]("--tiny" in sys.argv):
        print(json.dumps(row), flush=True)
