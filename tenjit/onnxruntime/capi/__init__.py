"""The place from which clients import ONNX Runtime's exceptions."""
