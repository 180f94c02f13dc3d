"""ONNX Runtime's Python interface, so that its clients run on tenjit with another import:

import tenjit.onnxruntime as ort
"""

from tenjit.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_all_providers,
    get_available_providers,
    get_device,
)
from tenjit.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg

#: The release of ONNX Runtime whose interface this follows. Clients compare it with what they need.
__version__ = "1.24.2"


def _nothing_to_do(*args: object, **kwargs: object) -> None:
    """tenjit has no such log, no telemetry and no libraries to preload."""


set_default_logger_severity = set_default_logger_verbosity = _nothing_to_do
disable_telemetry_events = preload_dlls = _nothing_to_do

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
