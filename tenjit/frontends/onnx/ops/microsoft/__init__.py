"""ONNX Runtime's own ops, which its optimiser and quantizer put into files.

They have no schema here, so each definition checks its own inputs.
"""

# ruff: noqa: F401
from tenjit.frontends.onnx.ops.microsoft import attention, fused, quantized
