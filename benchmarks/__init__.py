"""Races tenjit against ONNX Runtime and OpenVINO. Run `python -m benchmarks --help`."""
