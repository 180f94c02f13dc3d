"""An angle of any size as `n` quarter turns and a remainder of at most `pi/4`."""

from collections.abc import Callable
from math import inf, nan, pi

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Value
from tenjit.codegen.math.coefficients import PI
from tenjit.codegen.math.floats import nearest_whole, split
from tenjit.codegen.math.pairs import Pair
from tenjit.dialect.types import FLOAT64, INT32, INT64

#: Up to here, `n` times 33 bits of `pi/2` is exact.
_MODERATE = 2.0**20

#: Long numbers are held in limbs whose products leave room in an int64.
_LIMB, _LIMBS = 28, 7
_MASK = (1 << _LIMB) - 1

#: Entry `i` holds 63 bits of `2/pi`, skipping `32*i - 64` places after the point.
_TWO_OVER_PI = [int(2 ** (32 * i) / PI) % (1 << 63) for i in range(38)]


def by_quadrant(angle: Value, finish: Callable[[Value, Value], Value]) -> Value:
    """`finish(n, remainder)` for an angle that is not negative. Only two bits of `n` count."""
    x = angle.astype(FLOAT64)
    moderate, huge = _reduce_moderate(x), x > _MODERATE

    def finished(n: Value, remainder: Value) -> Value:
        return finish(n.astype(INT32), remainder.astype(angle.dtype))

    def mixed() -> Value:
        return finished(*(b.select(huge, *both) for both in zip(_reduce_huge(x), moderate)))

    return b.if_else(b.any_lane(huge), mixed, lambda: finished(*moderate), angle)


def _reduce_moderate(x: Value) -> tuple[Value, Value]:
    """Cody and Waite's method: subtract `n * pi/2` a few bits at a time."""
    n, bits = nearest_whole(x, 2 / pi)
    for part in split(PI / 2, 33, 33, 33):
        x = b.fma(n, -part, x)
    return bits, x


def _reduce_huge(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method: multiply by only those bits of `2/pi` that matter modulo 4."""
    bits = b.larger(x, _MODERATE).bitcast(INT64)
    significand, exponent = (bits & ((1 << 52) - 1)) | (1 << 52), (bits >> 52) - 1075
    low, high = significand & _MASK, significand >> _LIMB

    # The product has two bits before the point, and is computed from its last limb up.
    point = _LIMB - 2
    product: list[Value] = []
    carry = b.number(0)
    for limb in reversed(_two_over_pi(skip=exponent - 2)):
        column = low * limb + carry
        product.insert(0, column & _MASK)
        carry = high * limb + (column >> _LIMB)

    n = (product[0] + (1 << (point - 1))) >> point
    product[0] -= n << point
    first, *rest = (
        Pair.of(limb.astype(INT32).astype(FLOAT64) * 2.0 ** (-point - i * _LIMB))
        for i, limb in enumerate(product[:-1])
    )
    return n, b.select(x < inf, (sum(rest, first) * Pair.of(PI / 2)).value, nan)


def _two_over_pi(skip: Value) -> list[Value]:
    """The limbs of `2/pi` that follow the first `skip` places."""
    table = b.stack_array(INT64, len(_TWO_OVER_PI))
    table.store(b.constant(_TWO_OVER_PI, INT64, len(_TWO_OVER_PI)))
    starts = (skip + (64 + i * _LIMB) for i in range(_LIMBS))
    return [(table[start >> 5] >> (63 - _LIMB - (start & 31))) & _MASK for start in starts]
