"""The NumPy front end: runs NumPy code on tracers, and records it as `tj` ops.

A `Tracer` (`tracers.py`) stands for an array. It hands each NumPy call to the active `Trace`
(`context.py`), which looks the function up in the table `FUNCTIONS` (`dispatch.py`). `memory.py`
gives the functional graph NumPy's views and in-place updates, and `operators.py` adds Python's
operators.

The table's entries are in `elementwise`, `reductions`, `linalg`, `indexing`, `shaping`, `creation`
and `ordering`. They register themselves with `tracers.implements`.
"""
