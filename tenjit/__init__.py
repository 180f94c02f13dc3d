"""tenjit: a tensor compiler on MLIR and LLVM."""

import importlib
from typing import TYPE_CHECKING, Any

from tenjit.errors import Error, InputError, UnsupportedError

# Now, or the first import of the package `jit` would put that in the function's place.
from tenjit.jit import grad, jit, value_and_grad

if TYPE_CHECKING:
    from tenjit.api import compile
    from tenjit.frontends.numpy.quantized_array import QuantizedArray
    from tenjit.options import Options
    from tenjit.runtime.loaded import load
    from tenjit.runtime.model import Model

__all__ = [
    "Error",
    "InputError",
    "Model",
    "Options",
    "QuantizedArray",
    "UnsupportedError",
    "compile",
    "grad",
    "jit",
    "load",
    "value_and_grad",
]

# Loaded on first use, so that importing tenjit costs nothing.
_HOMES = {
    "compile": "tenjit.api",
    "load": "tenjit.runtime.loaded",
    "Options": "tenjit.options",
    "QuantizedArray": "tenjit.frontends.numpy.quantized_array",
    "Model": "tenjit.runtime.model",
}


def __getattr__(name: str) -> Any:
    if name in ("llm", "onnx_backend", "onnxruntime"):
        return importlib.import_module(f"tenjit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tenjit' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value
