"""The tools behind `tenjit check` and `tenjit explain`.

check.py compares a compiled model with the interpreter, with tolerances from rounding.py.
explain.py describes its kernels, roofline.py measures the machine, and report.py prints the result.
"""
