"""The definitions of ONNX's ops, in a file for each family. Importing this package registers them.

ONNX Runtime's `com.microsoft` ops are filed with the standard ops that they resemble. The `onnx`
package has no schemas for them, so their definitions check their own inputs.
"""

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
