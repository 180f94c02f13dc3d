"""Keeps artifacts between processes. Finding one imports neither MLIR nor ONNX."""
