"""The tools behind `tenjit check`, `tenjit explain` and `tenjit opt --passes lower`.

check.py compares a compiled model with the interpreter, with tolerances from rounding.py.
explain.py describes its kernels, roofline.py measures the machine, and report.py prints the result.
lower.py prints the kernels' own IR.
"""
