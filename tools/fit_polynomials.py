"""Derives the coefficients of the math functions: `python tools/fit_polynomials.py`.

Each fit minimises the largest weighted error by Lawson's method: least squares, repeated with
more weight where the error was large. Coefficients are then rounded one at a time, and those
that remain make up for it.
"""

import decimal
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parents[1] / "tenjit/codegen/math/coefficients.py"
POINTS, ROUNDS = 120, 30
mp.mp.dps = decimal.getcontext().prec = 120
NEAR_ZERO = mp.mpf(10) ** -30  # Stands for 0, where most of the functions are 0/0.


@dataclass
class Problem:
    name: str
    formula: str
    function: Callable
    #: What an error of the fit at `x` is multiplied by in the error of the final result.
    weight: Callable
    #: The limit, and the degrees of the numerator and the denominator.
    float32: tuple[float, int, int]
    float64: tuple[float, int, int]
    symmetric: bool = False


def odd_series(name, function, limit, degrees32, degrees64):
    return Problem(
        name.upper(),
        f"({name}(x) - x) / x**3, as a function of x**2",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (limit, *degrees32),
        (limit, *degrees64),
    )


def gelu(name, formula, sign, float32, float64):
    """`sign` is the odd function in `x * (1 + sign(x)) / 2`."""

    def t(z):
        return mp.tanh(mp.atanh(sign(mp.sqrt(z))) / 2)

    def weight(z):
        slope = (1 - t(z) ** 2) / (1 + t(z) ** 2) ** 2
        # Near 0, leave more room for the errors of rounding.
        return mp.sqrt(z) / 2 * slope * (1 + 8 * mp.exp(-z / 2))

    formula = f"2*t / x, as a function of x**2, where 2*t / (1 + t**2) is\n#: {formula}"
    return Problem(name, formula, lambda z: 2 * t(z) / mp.sqrt(z), weight, float32, float64)


PROBLEMS = [
    Problem("EXP", "exp(x)", mp.exp, lambda x: mp.exp(-x), (0.3467, 5, 0), (0.3467, 11, 0), True),
    Problem(
        "EXPM1",
        "(expm1(x) - x) / x**2",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / abs(mp.expm1(x)),
        (0.3467, 4, 0),
        (0.3467, 10, 0),
        symmetric=True,
    ),
    Problem(
        "LOG",
        "2 * (atanh(x) - x) / x**3, as a function of x**2",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z / 2,
        (0.0295, 2, 0),
        (0.0295, 6, 0),
    ),
    Problem(
        "COS",
        "(cos(x) - 1) / x**2, as a function of x**2",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        (0.617, 3, 0),
        (0.617, 6, 0),
    ),
    odd_series("sin", mp.sin, 0.617, (2, 0), (6, 0)),
    odd_series("tan", mp.tan, 0.617, (2, 2), (3, 3)),
    odd_series("atan", mp.atan, 1.0, (2, 3), (5, 6)),
    odd_series("sinh", mp.sinh, 1.0, (3, 0), (6, 0)),
    Problem(
        "ERF",
        "1 + log(erfc(x)) / x",
        lambda x: 1 + mp.log(mp.erfc(x)) / x,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        (3.95, 7, 0),
        (6.0, 8, 7),
    ),
    gelu("GELU", "erf(x / sqrt(2))", lambda x: mp.erf(x / mp.sqrt(2)), (30, 3, 4), (69, 11, 11)),
    gelu(
        "TANH_GELU",
        "tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))",
        lambda x: mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)),
        (27, 3, 4),
        (52, 9, 9),
    ),
]


def decimals(numbers):
    """Arrays of Decimal are many times faster than mpmath's matrices."""
    return np.array([Decimal(str(number)) for number in numbers])


def solve(matrix, vector):
    """Gaussian elimination. The matrix is positive definite, so it needs no pivoting."""
    rows = np.column_stack([matrix, vector])
    for i in range(len(rows)):
        pivot = rows[i] / rows[i, i]
        rows -= np.outer(rows[:, i], pivot)
        rows[i] = pivot
    return rows[:, -1]


def fit(problem, dtype, limit, top, bottom):
    """The numerator, the denominator and the largest error. The value at 0 is not traded away."""
    start = -limit if problem.symmetric else 0
    angles = (mp.pi * (i + 0.5) / POINTS for i in range(POINTS))
    points = [start + (limit - start) * (1 - mp.cos(angle)) / 2 for angle in angles]
    x, y, weight = (decimals(map(f, points)) for f in (mp.mpf, problem.function, problem.weight))

    def nearest(number):
        return Decimal(float(dtype(float(number))))

    # With p(0) fixed and q(0) = 1, the residual p - y*q is linear in the other coefficients.
    first = nearest(problem.function(NEAR_ZERO))
    powers = np.column_stack([x**k for k in range(1, max(top, bottom) + 1)])
    columns = np.column_stack([powers[:, :top], -y[:, None] * powers[:, :bottom]])
    wanted = y - first

    emphasis = q = decimals([1] * POINTS)
    for iteration in range(ROUNDS):
        weighted = columns.T * (emphasis * (weight / q) ** 2)
        matrix, vector = weighted @ columns, weighted @ wanted
        found = solve(matrix, vector)
        q = 1 + powers[:, :bottom] @ found[top:]
        if iteration >= 5:  # The denominator has settled.
            emphasis = emphasis * abs(weight * (columns @ found - wanted) / q)
            emphasis /= emphasis.max()

    for i in range(len(found)):
        found[i:] = solve(matrix[i:, i:], vector[i:] - matrix[i:, :i] @ found[:i])
        found[i] = nearest(found[i])
    assert q.min() > 0, f"the fit of {problem.name} has a pole"
    error = abs(weight * (columns @ found - wanted) / q).max()
    return [first, *found[:top]], [1, *found[top:]] if bottom else [], error


def listing(dtype, numbers):
    """The shortest digits that identify each number, a few to a line."""
    words = [f"{dtype(float(number))!s}," for number in numbers]
    per_line = 5 if dtype is np.float32 else 3
    lines = [" ".join(words[i : i + per_line]) for i in range(0, len(words), per_line)]
    return "        (" + "\n         ".join(lines).rstrip(",") + "),"


def constant(name, number, bits):
    digits = f"{int(number * 2**bits):X}"
    lines = [f'    "{digits[i : i + 80]}"' for i in range(0, len(digits), 80)]
    return "\n".join([f"{name} = Fraction(int(", *lines, f", 16), 1 << {bits})"])


def main():
    lines = [
        '"""Written by tools/fit_polynomials.py: change that, and run it again."""',
        "",
        "from fractions import Fraction",
        "",
        "from tenjit.codegen.math.floats import Fit",
        "from tenjit.dialect.types import FLOAT32, FLOAT64",
        "",
        "# fmt: off",
    ]
    with mp.workprec(1400):
        lines += [constant("LN2", mp.log(2), 128), constant("PI", +mp.pi, 1276)]
    for problem in PROBLEMS:
        lines += ["", f"#: {problem.formula}", f"{problem.name} = {{"]
        for dtype in (np.float32, np.float64):
            limit, *degrees = getattr(problem, dtype.__name__)
            *polynomials, error = fit(problem, dtype, limit, *degrees)
            lines += [
                f"    {dtype.__name__.upper()}: Fit(  # Error {error:.1e}",
                f"        {limit},",
            ]
            lines += [*(listing(dtype, p) for p in polynomials if p), "    ),"]
        lines.append("}")
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
