"""Each engine, set up alike: float32, the shapes of the feeds pinned, and a number of threads."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

import tenjit
from benchmarks.models import Feeds

Run = Callable[[], np.ndarray]


def _sizes(path: Path, feeds: Feeds) -> dict[str, int]:
    declared = onnx.load(path, load_external_data=False).graph.input
    return {
        dim.dim_param: size
        for value in declared
        for dim, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape)
        if dim.dim_param
    }


def compile_pinned(path: Path, feeds: Feeds, threads: int, **options: str | None) -> tenjit.Model:
    return tenjit.compile(path, dims=_sizes(path, feeds), threads=threads, cache=False, **options)


def compile_symbolic(path: Path, threads: int) -> tenjit.Model:
    return tenjit.compile(path, threads=threads, cache=False)


def onnx_runtime(path: Path, feeds: Feeds, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, size in _sizes(path, feeds).items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)[0]


def open_vino(path: Path, feeds: Feeds, threads: int, precision: str | None = "f32") -> Run:
    """With no `precision` it takes its default, which is bfloat16 on a CPU that has it."""
    os.environ.setdefault("CI", "true")  # With this set, importing it sends no telemetry.
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]
