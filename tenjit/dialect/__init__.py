"""The `tj` dialect: its ops, symbolic sizes, tracer, verifier and interpreter.

Start with `ops` for what an op is, `dims` for sizes, and `graph` for how a program is built.
"""

from tenjit.dialect import composites, linalg, ops, quantized, scaled_rows, sorting
from tenjit.dialect.graph import Graph, Tensor, elementwise
from tenjit.dialect.types import TensorType

__all__ = [
    "Graph",
    "Tensor",
    "TensorType",
    "composites",
    "elementwise",
    "linalg",
    "ops",
    "quantized",
    "scaled_rows",
    "sorting",
]
