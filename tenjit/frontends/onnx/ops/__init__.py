"""The definitions of ONNX's ops, a family a file. Importing this package registers them."""

# ruff: noqa: F401
from tenjit.frontends.onnx.ops import (
    activations,
    attention,
    control_flow,
    creation,
    elementwise,
    indexing,
    microsoft,
    normalization,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    reshaping,
    resize,
    sampling,
    selection,
    sequences,
    signals,
    windows,
)
