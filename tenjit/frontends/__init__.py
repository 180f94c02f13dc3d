"""The importers from ONNX, PyTorch and NumPy to the `tj` dialect."""
