"""The definitions of ONNX's ops, a family a file. Importing this package registers them."""

# ruff: noqa: F401
from tenjit.frontends.onnx.ops import (
    attention,
    control_flow,
    convolution,
    creation,
    elementwise,
    indexing,
    linalg,
    normalization,
    pooling,
    quantization,
    random,
    recurrent,
    reductions,
    reshaping,
    resize,
    selection,
    sequences,
    signals,
)
