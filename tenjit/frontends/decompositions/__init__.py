"""Decompositions that several front ends share: plain functions over `Tensor`, a topic a file."""
