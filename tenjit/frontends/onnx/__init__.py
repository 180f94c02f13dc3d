"""The ONNX front end."""

from tenjit.frontends.onnx.files import load_model
from tenjit.frontends.onnx.importer import import_onnx

__all__ = ["import_onnx", "load_model"]
