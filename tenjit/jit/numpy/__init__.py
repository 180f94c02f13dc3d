"""`jit` and `compile` of NumPy functions: a copy of the function runs on tracers."""
