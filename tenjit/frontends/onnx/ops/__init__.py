"""The definitions of ONNX's ops, a family a file. Importing this package registers them."""

# ruff: noqa: F401
from tenjit.frontends.onnx.ops import (
    activations,
    attention,
    creation,
    elementwise,
    indexing,
    microsoft,
    normalization,
    products,
    quantization,
    reductions,
    reshaping,
    resize,
    sampling,
    signals,
    windows,
)
