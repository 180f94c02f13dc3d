"""The remainder of floats. LLVM's own is a library call on a CPU, and inexact on a GPU."""

import numpy as np

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value


def remainder(x: Value, y: Value) -> Value:
    """C's `fmod`, by binary long division. Every step is exact."""
    x, y = b.unify(x, y)
    defined = (abs(x) < np.inf) & (abs(y) > 0)
    rest, divisor = b.select(defined, abs(x), 0), b.select(defined, abs(y), 1)
    with b.loop_while(lambda step: b.any_lane(step + step <= rest), [divisor]) as up:
        (step,) = up.carry
        up.carry = [b.select(step + step <= rest, step + step, step)]
    # A step below the divisor takes nothing away, so lanes that are done can idle.
    with b.loop_while(lambda rest, _: b.any_lane(rest >= divisor), [rest, *up.carry]) as down:
        rest, step = down.carry
        down.carry = [b.select(rest >= b.larger(step, divisor), rest - step, rest), step * 0.5]
    return b.select(defined, b.copysign(down.carry[0], x), np.nan)
