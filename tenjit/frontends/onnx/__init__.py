"""The ONNX front end, which turns a model into a `tj` graph.

`importer` walks the model's graph. For each node, `support` finds how to trace it, which is usually
one of the functions in `ops`. `registry` says how those functions are written. `files` reads models
and their weights, and `nodes` has helpers for ONNX's protobuf messages.
"""

from tenjit.frontends.onnx.files import load_model
from tenjit.frontends.onnx.importer import import_onnx

__all__ = ["import_onnx", "load_model"]
