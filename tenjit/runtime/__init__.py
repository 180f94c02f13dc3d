"""Loads and calls an artifact. Nothing here knows MLIR, ONNX or PyTorch."""
