"""NumPy's functions on tracers, as `tj` ops."""
