"""The circular functions and their inverses."""

from math import pi

from tenjit.codegen.builder import Value, copysign, fma, select, sqrt, unify
from tenjit.codegen.math import coefficients
from tenjit.codegen.math.floats import FORMATS, approximate, odd_series
from tenjit.codegen.math.quadrants import by_quadrant


def _sine(n: Value, r: Value) -> Value:
    cosine = fma(r * r, approximate(coefficients.COS, r * r), 1)
    size = select((n & 1).eq(0), odd_series(coefficients.SIN, r), cosine)
    return select((n & 2).eq(0), size, -size)


def _tangent(n: Value, r: Value) -> Value:
    tangent = odd_series(coefficients.TAN, r)
    return select((n & 1).eq(0), tangent, -1 / tangent)


def sin(x: Value) -> Value:
    return by_quadrant(abs(x), _sine) * copysign(1, x)


def cos(x: Value) -> Value:
    return by_quadrant(abs(x), lambda n, r: _sine(n + 1, r))


def tan(x: Value) -> Value:
    return by_quadrant(abs(x), _tangent) * copysign(1, x)


def atan2(y: Value, x: Value) -> Value:
    """Reflections bring the point into the first octant."""
    y, x = unify(y, x)
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    slope = select(rise.eq(run), (run > 0).astype(x.dtype), slope)  # For 0/0 and inf/inf.
    angle = odd_series(coefficients.ATAN, slope)
    angle = select(steep, pi / 2 - angle, angle)
    return copysign(select(x.bitcast(FORMATS[x.dtype].integer) < 0, pi - angle, angle), y)


def _other_leg(x: Value) -> Value:
    """`sqrt(1 - x**2)`, without cancellation."""
    size = abs(x)
    gap = 1 - size
    return sqrt(select(size < 0.5, fma(-x, x, 1), fma(gap, size, gap)))


def asin(x: Value) -> Value:
    return atan2(x, _other_leg(x))


def acos(x: Value) -> Value:
    return atan2(_other_leg(x), x)
