"""Math functions of float32 and float64, built from arithmetic that every target has.

None depends on `fma` rounding only once. docs/numerics.md gives their errors.
"""

from tenjit.codegen.math.activations import erf, gelu, sigmoid, tanh
from tenjit.codegen.math.exponentials import cosh, exp, exp_nonpositive, expm1, sinh
from tenjit.codegen.math.logarithms import acosh, asinh, atanh, log, log1p
from tenjit.codegen.math.powers import cbrt, power
from tenjit.codegen.math.remainder import remainder
from tenjit.codegen.math.trigonometry import acos, asin, atan2, cos, sin, tan

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan2", "atanh", "cbrt", "cos", "cosh", "erf", "exp",
    "exp_nonpositive", "expm1", "gelu", "log", "log1p", "power", "remainder", "sigmoid", "sin",
    "sinh", "tan", "tanh",
]  # fmt: skip
