"""Error bounds: how far each element may be from NumPy's, by the rules of docs/numerics.md.

An element's *bound* is 0 where only NumPy's bits will do, `EITHER_ZERO` where a zero may have
either sign, and infinite where any result is allowed. Most functions here are *rules*, which a step
names. A rule takes the step as a NumPy function `f` and its operands with their bounds, and returns
the result with its bound. So a program that rounds nothing is compared exactly, and cancellation or
a near tie loosens the comparison only for the elements that it touches.
"""

import itertools
from functools import reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tenjit.dialect.types import FLOATS, HALVES, widened

EITHER_ZERO = np.finfo(np.float64).smallest_subnormal
#: A math function of ours is within 4 ulp, and so is NumPy's.
MATH_ULPS = 8


class Approx(NamedTuple):
    """NumPy's value, and an absolute error bound for each of its elements."""

    value: Any
    bound: Any

    @staticmethod
    def exactly(value):
        return Approx(value, np.zeros(np.shape(value)))

    @property
    def is_exact(self):
        return not self.bound.any()

    def unknown_where(self, condition):
        return Approx(self.value, np.where(condition, np.inf, self.bound))


class Undecided(ValueError):
    """A value with an error would decide an order, a shape or a branch."""


def distance(x, y):
    """How far `x` is from `y`, to compare with a bound. Unequal integers are infinitely far."""
    if y.dtype not in FLOATS:
        return np.where(x == y, 0, np.inf)
    x, y = _wide(x), _wide(y)
    gap = np.where(x == y, (np.signbit(x) != np.signbit(y)) * EITHER_ZERO, np.abs(x - y))
    return np.where(np.isnan(gap), np.where(np.isnan(x) & np.isnan(y), 0, np.inf), gap)


def _wide(x):
    return np.asarray(x, np.float64)


def _values(operands):
    return [x.value for x in operands]


def _anywhere(conditions):
    return reduce(np.logical_or, conditions)


def _ends(x):
    """The least and the greatest that `x` may be. NaN is the greatest float."""
    if x.is_exact:
        return [x.value]
    dtype, unknown = x.value.dtype, np.isinf(x.bound)
    if dtype not in FLOATS:
        limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return [np.where(unknown, dtype.type(limit), x.value) for limit in limits]
    value = _wide(x.value)
    ends = (value - x.bound, -np.inf), (-(-value - x.bound), np.nan)
    nearby = ((np.where(x.bound > 0, end, value), limit) for end, limit in ends)
    return [np.where(unknown, limit, end).astype(dtype) for end, limit in nearby]


def _widen(x, error):
    """`x` with `error` added to its bound. An element that may then overflow becomes unbounded."""
    size = np.abs(_wide(x.value))
    bound = np.where(np.isfinite(size), x.bound + error, x.bound)
    safe = (size + bound < float(ml_dtypes.finfo(x.value.dtype).max)) | ~np.isfinite(size)
    return Approx(x.value, bound).unknown_where(~safe & (bound != 0))


def _ulp(x, dtype):
    info = ml_dtypes.finfo(dtype)
    return (np.abs(_wide(x.value)) + x.bound) * float(info.eps) + float(info.smallest_subnormal)


def _overflowed(x, operands):
    return np.isinf(x.value) & ~_anywhere(~np.isfinite(_wide(y.value)) for y in operands)


# What rounds nothing


def sized(f, *operands):
    """For a step that reads only its operands' shapes, so that their errors do not matter."""
    return Approx.exactly(f(*_values(operands)))


def viewed(f, *operands):
    """For a view. Its bound is the same view of the operand's, so that an update reaches both."""
    return Approx(f(*_values(operands)), f(*(x.bound for x in operands)))


def decided(f, *operands):
    """For a result that any error could change altogether, such as an argmax."""
    if not all(x.is_exact for x in operands):
        raise Undecided
    return sized(f, *operands)


def monotone(f, *operands):
    """For a step that is monotone in each operand: the ends of their intervals bound it."""
    value = f(*_values(operands))
    if all(x.is_exact for x in operands):
        return Approx.exactly(value)
    corners = itertools.product(*map(_ends, operands))
    return Approx(value, reduce(np.maximum, (distance(f(*corner), value) for corner in corners)))


def indexed(f, x, index, *rest):
    """For a gather or an indexed update, whose indices must be exact."""
    if not index.is_exact:
        raise Undecided
    return monotone(f, x, index, *rest)


def selected(f, x, mask):
    """For indexing by a mask. It has its own name since the result's shape depends on data."""
    return indexed(f, x, mask)


def ordered(f, *operands):
    """For a maximum, a minimum or a sort, which may pick either of 0.0 and -0.0."""
    value, bound = monotone(f, *operands)
    signed = (np.signbit(x) & (x == 0) for x in _values(operands))
    unsure = ((x.value == 0) & (x.bound > 0) for x in operands if isinstance(x, Approx))
    if value.dtype in FLOATS and any(zeros.any() for zeros in (*signed, *unsure)):
        bound = np.maximum(bound, (value == 0) * EITHER_ZERO)
    return Approx(value, bound)


# Element-wise ops


def exact(f, *operands):
    """For an op with one right result: IEEE arithmetic, a comparison or an integer op."""
    result = monotone(f, *operands)
    if all(x.is_exact for x in operands):
        return result
    return result.unknown_where(_anywhere(np.isinf(x.bound) for x in operands))


def jumpy(f, *operands):
    """For an exact op that is not monotone, such as `%`. Any error makes it unbounded."""
    return sized(f, *operands).unknown_where(_anywhere(x.bound > 0 for x in operands))


def bitcast(f, x):
    """A NaN's sign and payload are not kept."""
    return jumpy(f, x).unknown_where(np.isnan(x.value))


def cast(f, x):
    """A float that is out of an integer type's range may become any integer."""
    result = exact(f, x)
    dtype = result.value.dtype
    if (x.value.dtype, dtype) == (np.float64, ml_dtypes.bfloat16):
        # ml_dtypes rounds to float32 first, which can make a tie of a number that is none.
        is_tie = np.asarray(x.value, np.float32).view(np.uint32) & 0xFFFF == 0x8000
        is_moved = is_tie & (np.asarray(x.value, np.float32) != x.value)
        return _widen(result, np.where(is_moved, _ulp(result, dtype), 0))
    if x.value.dtype not in FLOATS or dtype in FLOATS:
        return result
    size = _wide(x.value)
    if dtype.kind == "b":
        return result.unknown_where((x.bound > 0) & (np.abs(size) <= x.bound))
    low, high = np.iinfo(dtype).min - 1.0, np.iinfo(dtype).max + 1.0
    return result.unknown_where(~((size - x.bound > low) & (size + x.bound < high)))


def contracted(f, *operands):
    """For an op whose rounding may be left out, as in an FMA, or moved to a constant."""
    result = exact(f, *operands)
    if result.value.dtype not in FLOATS:
        return result
    wide = [_wide(x.value) for x in operands]
    # Products of float32s are exact in float64, and so are sums that absorb neither.
    long = (x.astype(np.float32) != x for x in wide)
    absorbed = ((x != 0) & (np.abs(x) < np.abs(_wide(result.value)) * 2.0**-28) for x in wide)
    inexact = [f(*wide) != _wide(result.value), *long, *absorbed, *(x.bound > 0 for x in operands)]
    error = np.where(_anywhere(inexact), 2 * _ulp(result, result.value.dtype), 0)
    return _widen(result, error).unknown_where(_overflowed(result, operands))


def _near_pole(x):
    return (x.bound > 0) & ~(np.abs(_wide(x.value)) > 2 * x.bound)


def divided(f, *operands):
    """For a true division, which is unbounded where the divisor may be 0."""
    return exact(f, *operands).unknown_where(_near_pole(operands[-1]))


def rescaled(f, *operands):
    """For a division that may become a product with the reciprocal."""
    result = contracted(f, *operands)
    return _widen(result, _ulp(result, result.value.dtype)).unknown_where(_near_pole(operands[-1]))


def _approximated(result, ulps=MATH_ULPS):
    dtype = result.value.dtype
    if dtype not in FLOATS:
        return result
    return _widen(result, ulps * _ulp(result, widened(dtype)) + _ulp(result, dtype))


def math(f, *operands):
    """For a math function that is monotone, or is symmetric about its one minimum."""
    result = exact(f, *operands)
    # Both ends of an interval may lie outside the function's domain, with all of it between them.
    may_span = _anywhere(x.bound >= 1 for x in operands) & np.isnan(result.value)
    # Likewise both may overflow, with the minimum between them.
    holds_zero = _anywhere(x.bound > np.abs(_wide(x.value)) for x in operands)
    return _approximated(result).unknown_where(may_span | (holds_zero & np.isinf(result.value)))


def wavy(f, x):
    """For sine and cosine, which are nearly monotone over a small interval."""
    return math(f, x).unknown_where(x.bound > 0.5)


def box_muller(f, like):
    """For a normal draw: the errors of a logarithm under a root, a cosine and three roundings."""
    return _approximated(sized(f, like), MATH_ULPS // 2 + MATH_ULPS + 3)


def singular(f, *operands):
    """For a math function with poles or jumps."""
    return _approximated(jumpy(f, *operands))


# Sums and products


def _accumulated(f, operands):
    """Halves are accumulated in float32."""
    values = _values(operands)
    if (dtype := np.result_type(*values)) in HALVES:
        return f(*(x.astype(np.float32) for x in values)).astype(dtype)
    return f(*values)


def summed(f, *operands, constants=0):
    """For a sum in any order: `f` must be linear in each operand, with positive coefficients.
    `constants` counts the roundings that folding constants into an operand may add."""
    result = Approx.exactly(_accumulated(f, operands))
    dtype = result.value.dtype
    inexact = not all(x.is_exact for x in operands)
    if dtype not in FLOATS:
        return result.unknown_where(inexact)
    sizes = [np.nan_to_num(np.abs(_wide(x.value)), nan=1, posinf=1) for x in operands]
    mass = f(*sizes)
    most = f(*(size + x.bound for size, x in zip(sizes, operands))) if inexact else mass
    wide, narrow = ml_dtypes.finfo(widened(dtype)), ml_dtypes.finfo(dtype)
    terms = np.maximum(f(*map(np.ones_like, sizes)), sizes[0].size // max(result.value.size, 1))
    error = most - mass + most * ((terms + 1) * float(wide.eps) + constants * float(narrow.eps))
    error = error + (terms + 1) * float(wide.smallest_subnormal) + _ulp(result, dtype)
    if not inexact and not constants and all((size * 4 % 1 == 0).all() for size in sizes):
        # Whole numbers of quarters add up exactly, as long as the type holds every partial sum.
        fits = mass * 4 ** len(operands) * float(wide.eps) < 1
        if dtype in HALVES:
            fits &= f(*(_wide(x.value) for x in operands)) == _wide(result.value)
        error = np.where(fits, (mass == 0) * EITHER_ZERO, error)
    unsure = ~np.isfinite(result.value) & (inexact and len(operands) > 1)
    return _widen(result, error).unknown_where(unsure | ~(most < float(narrow.max)))


def accumulated(f, x, y):
    """For one addition or subtraction among several whose order may change."""
    result = contracted(f, x, y)
    if result.value.dtype not in FLOATS:
        return result
    mass = np.abs(_wide(x.value)) + np.abs(_wide(y.value))
    error = _ulp(Approx.exactly(np.nan_to_num(mass, posinf=0)), result.value.dtype)
    is_whole = (_wide(x.value) % 1 == 0) & (_wide(y.value) % 1 == 0) & (error < 1 / 4)
    return _widen(result, np.where(is_whole, (result.value == 0) * EITHER_ZERO, 2 * error))


def folded(f, *operands):
    """For a product with constants, into which scales and biases may be folded."""
    return summed(f, *operands, constants=4)


def averaged(f, x):
    """For a mean, whose sum may overflow before it is divided."""
    result = folded(f, x)
    sizes = np.nan_to_num(np.abs(_wide(x.value)), posinf=0) + x.bound
    total = f(sizes) * (sizes.size // max(result.value.size, 1))
    return result.unknown_where(~(total < ml_dtypes.finfo(widened(result.value.dtype)).max))


def scattered(f, x, index, updates):
    """For a scatter that adds."""
    if not index.is_exact:
        raise Undecided
    return summed(lambda x, updates: f(x, index.value, updates), x, updates)


def by_blocks(f, x, w):
    """For a product with block-quantized weights. It rounds each block of 32 elements of `x` to
    multiples of 1/127 of their largest magnitude."""
    sizes = np.abs(_wide(x.value)) + x.bound
    steps = sizes.reshape(*sizes.shape[:-1], sizes.shape[-1] // 32, 32).max(-1) / 127
    error = 0.5001 * steps.repeat(32, -1) + np.finfo(np.float32).smallest_normal
    # The format's zero is taken off after the sum, so even a weight of 0 has terms that round.
    terms = Approx.exactly(np.full_like(w.value, np.abs(w.value).max()))
    rounding = folded(f, Approx.exactly(np.abs(x.value)), terms).bound
    result = _widen(folded(f, Approx(x.value, x.bound + error), w), rounding)
    # The sum is of codes, which may be far larger than the weights that they stand for.
    unscaled = sizes.sum(-1, keepdims=True) * 256
    return result.unknown_where(~(unscaled < np.finfo(np.float32).max))


def _in_fewer_bits(w, format):
    """The matrix `w`, whose rows are a product's depth, as the option `weights` rounds it."""
    if format in ("f16", "bf16"):
        halves = w.astype(np.float16 if format == "f16" else ml_dtypes.bfloat16)
        if (np.isinf(halves) & np.isfinite(w)).any():
            raise ValueError("the compiler refuses a weight that overflows")
        return Approx.exactly(halves.astype(w.dtype))
    blocks = w.reshape(*w.shape[:-1], -1, 32)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    step, most = (np.abs(peak) / 127, 127) if format == "q8_0" else (peak / -8, 7)
    if not np.isfinite(scale := step.astype(np.float16).astype(w.dtype)).all():
        raise ValueError("the compiler refuses a scale that overflows")
    multiples = np.nan_to_num(_wide(blocks) / step, posinf=0, neginf=0)
    # GGUF's tools round in float32, in which a code near 128 has 16 bits after the point.
    ties = np.abs(multiples % 1 - 0.5) < 2.0**-14
    rounded = np.minimum(np.rint(multiples), most).astype(w.dtype) * scale
    return Approx(rounded.reshape(w.shape), (ties * np.abs(_wide(scale))).reshape(w.shape))


def narrowed(format, scale, depth_axis):
    """The rule for `scale` times a product whose weights the option `weights` rounds.

    The result is that of rounded weights. The bound also reaches the result of the exact ones,
    which the graph has until the pass that rounds them, and of weights that are scaled first.
    """

    sign = -1 if scale < 0 else 1

    def rule(signed, x, w):
        def f(x, w):
            """The rules for sums need a function that only adds."""
            return signed(x, w) * sign

        def product(factor):
            rows = np.moveaxis(w.value, depth_axis, -1) * np.float32(factor)
            value, bound = (np.moveaxis(a, -1, depth_axis) for a in _in_fewer_bits(rows, format))
            weights = Approx(value / np.float32(factor), bound / abs(factor))
            if format in ("f16", "bf16"):
                return folded(f, x, weights)
            return by_blocks(f, x, weights)

        result, others = product(scale), [product(1), folded(f, x, w)]
        reaches = (distance(other.value, result.value) + other.bound for other in others)
        result = Approx(result.value * sign, reduce(np.maximum, reaches, result.bound))
        unscaled = folded(lambda x, w: f(x, w) / abs(scale), x, w)
        return result.unknown_where(np.isinf(unscaled.bound))  # The sum may overflow first.

    return rule


def convolved(f, x, w, rule=summed):
    """For a convolution. Padding may be skipped, or multiplied by a weight that is not finite."""
    return rule(f, x, w).unknown_where(not np.isfinite(w.value).all())


def filtered(f, x, w):
    """For a convolution by constant filters, into which scales may be folded."""
    return convolved(f, x, w, folded)


def by_patches(f, x, w):
    """For Winograd's method, which rounds more than a short sum, by a result's own terms."""
    result = filtered(f, x, w)
    sizes = (np.nan_to_num(np.abs(_wide(y.value)), posinf=0) + y.bound for y in (x, w))
    return _widen(result, np.maximum(2e-5 * f(*sizes), 1e-3 * np.abs(_wide(result.value))))


def multiplied(f, x):
    """For a product of elements in any order, of which a part may overflow or underflow."""
    result = Approx.exactly(_accumulated(f, [x]))
    if (dtype := result.value.dtype) not in FLOATS:
        return result.unknown_where(not x.is_exact)
    size, info = np.abs(_wide(x.value)), ml_dtypes.finfo(widened(dtype))
    most, terms = f(size + x.bound), np.log2(f(np.full_like(size, 2)))
    error = most - f(size) + most * terms * float(info.eps) + _ulp(result, dtype)
    plain = np.where(np.isfinite(size) & (size != 0), size, 1)
    largest, least = f(np.maximum(plain + x.bound, 1)), f(np.minimum(plain, 1))
    safe = (largest < float(ml_dtypes.finfo(dtype).max)) & (least > float(info.smallest_normal))
    unsure = ~np.isfinite(result.value) & (not x.is_exact)
    return _widen(result, error).unknown_where(~safe | unsure)


# Attention


def hidden(f, scores, bias):
    """For adding a bias to scores. A key that it hides may be skipped, whatever its score."""
    skipped = (_wide(bias.value) <= -1e37) & ~np.isfinite(scores.value)
    return contracted(f, scores, bias).unknown_where(skipped)


def weighed(f, x):
    """For attention's exponential, which is less precise, most so where it is subnormal."""
    result = exact(f, x)
    ulps = MATH_ULPS + 3 * np.minimum(np.abs(_wide(x.value)), 750)
    least = ml_dtypes.finfo(widened(result.value.dtype)).smallest_subnormal
    return _widen(_approximated(result, ulps), float(least) * 4 * x.value.shape[-1])


def attended(f, weights, values):
    """For attention's weighted sum. It may skip a value that is not finite, if it is hidden."""
    return folded(f, weights, values).unknown_where(not np.isfinite(values.value).all())
