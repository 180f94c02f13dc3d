"""Calls CUDA artifacts, and exchanges tensors that are on a GPU with other libraries."""
