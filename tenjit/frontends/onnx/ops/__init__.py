"""The definitions of ONNX's ops, a family a file. Importing this package registers them."""

# ruff: noqa: F401
from tenjit.frontends.onnx.ops import (
    activations,
    creation,
    elementwise,
    indexing,
    normalization,
    products,
    reductions,
    reshaping,
    resize,
    windows,
)
