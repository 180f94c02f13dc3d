"""Differential fuzzing of random array programs. See docs/fuzzing.md."""
