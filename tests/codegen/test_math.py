"""The error of each math function, against a wider type. `pytest -s` prints the worst found."""

import math
from functools import cache, partial

import mpmath
import numpy as np
import pytest

import tenjit
from tenjit.codegen.elementwise import BODIES
from tenjit.codegen.math import exp_nonpositive
from tenjit.dialect import composites, ops
from tenjit.dialect.types import FLOAT32, FLOAT64
from tests.codegen.test_elementwise import CPUS, TARGETS, assert_same, run_body, run_each
from tests.support.harness import math_ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GELU, TANH_GELU = composites.Gelu(approximate=False), composites.Gelu(approximate=True)
FUNCTIONS = math_ops()
WIDER = {FLOAT32: FLOAT64, FLOAT64: np.dtype(np.longdouble)}
#: Where it exceeds 4 ulp, GELU may be off by this share of `|x|`.
GELU_TOLERANCE = {FLOAT32: 1e-7, FLOAT64: 2e-16}


def erf(x):
    if x.dtype == FLOAT64:
        return np.vectorize(math.erf)(x)
    with mpmath.workprec(70):
        exact = (mpmath.erf(mpmath.mpf(str(item))) if item else item for item in x.clip(-9, 9))
        return np.array([str(item) for item in exact], np.longdouble)


def reference(op, *arguments):
    x, *others = (argument.astype(WIDER[argument.dtype]) for argument in arguments)
    number = x.dtype.type
    if op == TANH_GELU:
        scale = np.sqrt(2 / np.arccos(number(-1)))
        return x / 2 * (1 + np.tanh(scale * (x + number("0.044715") * x**3)))
    if op == GELU:
        return x / 2 * (1 + erf(x * np.sqrt(number(0.5))))
    return erf(x) if op == ops.Erf() else type(op).function(x, *others)


def special_values(dtype):
    info = np.finfo(dtype)
    limits = [info.smallest_subnormal, info.smallest_normal, info.max]
    whole = 1 / info.eps
    sizes = [0, 0.5, 1, 2, 3, 2.5, whole + 1, 2 * whole - 1, 2 * whole, np.inf, np.nan, *limits]
    sizes = np.array([*sizes, 1 + info.eps, 1 - info.epsneg, *np.abs(np.log(limits))], dtype)
    return np.concatenate([sizes, -sizes])


def samples(dtype, count, random):
    """`count` from each of: all bit patterns, some intervals, and the surroundings of 0 and 1."""
    small = random.normal(size=count) * 2 ** random.uniform(-30, 0, count)
    bounds = (1, 3, 10, 110, 750, 2e6)
    parts = [
        np.frombuffer(random.bytes(count * dtype.itemsize), dtype),
        *(random.uniform(-bound, bound, count) for bound in bounds),
        *(small + centre for centre in (-1, 0, 1)),
    ]
    return np.concatenate(parts).astype(dtype)


def near_quarter_turns(dtype):
    # The last two are the float32 and the float64 that lie closest to a multiple of pi/2.
    hardest = [642615.9188844458, 16367173 * 2.0**72, 6381956970095103 * 2.0**797]
    return np.array([*(np.arange(1, 2000) * np.pi / 2), *hardest]).astype(dtype)


@cache
def arguments(op, dtype):
    random, special = np.random.default_rng(0), special_values(dtype)
    needs_mpmath = dtype == FLOAT64 and op in (ops.Erf(), GELU)
    count = 1_000 if needs_mpmath else 10_000 if dtype == FLOAT64 else 40_000
    x = samples(dtype, count, random)
    if len(op.operands) == 1:
        return [np.concatenate([special, x, near_quarter_turns(dtype)])]
    y = random.permutation(samples(dtype, count, random))
    if op == ops.Pow():
        # Exponents that spread the results over the whole range, and whole ones.
        y[::2] = random.uniform(-1.2, 1.2, len(x) // 2) * np.log(np.finfo(dtype).max)
        y[::2] /= np.log(np.abs(x[::2]))
        y[::6] = np.rint(y[::6])
    return [np.concatenate([g.ravel(), a]) for g, a in zip(np.meshgrid(special, special), (x, y))]


@cache
def results(dtype, target):
    return dict(zip(FUNCTIONS, run_each([(op, arguments(op, dtype)) for op in FUNCTIONS], target)))


@pytest.mark.parametrize("dtype", WIDER, ids=str)
@pytest.mark.parametrize("op", FUNCTIONS, ids=str)
def test_error_is_within_4_ulp(op, dtype):
    given = arguments(op, dtype)
    exact = reference(op, *given)
    nearest = exact.astype(dtype)
    ulp = np.spacing(np.minimum(np.abs(nearest), np.finfo(dtype).max / 1.5)).astype(exact.dtype)
    special = ~np.isfinite(nearest) | (exact == 0)
    if op in (GELU, TANH_GELU):
        ulp = np.maximum(ulp, np.abs(given[0]) * GELU_TOLERANCE[dtype] / 4)
        special = ~np.isfinite(nearest) | (given[0] == 0)
    for target in TARGETS:
        got = results(dtype, target)[op]
        assert_same(got[special], nearest[special], target)
        error = np.where(special, 0, np.abs(got - exact) / ulp)
        worst = error.argmax()
        print(f"{op} {dtype} {target}: {error[worst]:.2f} ulp")
        assert error[worst] <= 4, (target, [argument[worst] for argument in given])


#: What the NumPy front end builds from the functions above.
DERIVED = [np.arctan, np.exp2, np.log2, np.log10, np.hypot, np.logaddexp, np.logaddexp2]


@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("dtype", WIDER, ids=str)
def test_derived_functions_are_within_4_ulp(dtype, target):
    given = arguments(ops.Atan2(), dtype)
    derived = tenjit.jit(lambda *xs: [f(*xs[: f.nin]) for f in DERIVED], target=target)
    for function, got in zip(DERIVED, derived(*given)):
        exact = function(*(x.astype(WIDER[dtype]) for x in given[: function.nin]))
        nearest = exact.astype(dtype)
        special = ~np.isfinite(nearest)
        assert_same(got[special], nearest[special], function)
        # These two cancel where the result is near 0, as NumPy's own do.
        least = 1 if function in (np.logaddexp, np.logaddexp2) else 0
        ulp = np.spacing(np.abs(nearest).clip(least, np.finfo(dtype).max / 1.5))
        error = np.where(special, 0, np.abs(got - exact) / ulp)
        print(f"{function.__name__} {dtype} {target}: {error.max():.2f} ulp")
        assert error.max() <= 4, (function, [x[error.argmax()] for x in given])


@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("dtype", WIDER, ids=str)
def test_remainders_and_floors_are_exact(dtype, target):
    x, y = (each[::3].copy() for each in arguments(ops.Atan2(), dtype))

    def rounded(x, y):
        return np.fmod(x, y), x % y, x // y, np.floor(x), np.ceil(x), np.rint(x), np.trunc(x)

    for number, pair in enumerate(zip(tenjit.jit(rounded, target=target)(x, y), rounded(x, y))):
        assert_same(*pair, number)


@pytest.mark.parametrize("dtype", WIDER, ids=str)
def test_scalars_give_the_bits_of_vector_lanes(dtype):
    """Even where a neighbouring lane sends the whole vector down a rare branch."""
    for op in FUNCTIONS:
        body = partial(BODIES[type(op)], **vars(op))
        scalars = run_body(body, arguments(op, dtype), dtype, 1, "host")
        assert_same(scalars, results(dtype, "host")[op], op)


@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("dtype", WIDER, ids=str)
def test_exp_nonpositive(dtype, target):
    special = np.array([0, -0.0, -np.inf, np.finfo(dtype).min, np.nan], dtype)
    got = run_body(exp_nonpositive, [special], dtype, 8, target)
    assert_same(got, np.exp(special), "special values")

    (x,) = arguments(ops.Exp(), dtype)
    x = x[(x < 0) & (x > -1000)]
    got, exact = run_body(exp_nonpositive, [x], dtype, 8, target), reference(ops.Exp(), x)
    ulps = np.abs(got - exact) / np.spacing(exact.astype(dtype))
    assert (ulps <= 3 + 1.5 * np.abs(x)).all()


@pytest.mark.parametrize("dtype", WIDER, ids=str)
def test_saturation_is_exact(dtype):
    for target in TARGETS:
        for op in (ops.Tanh(), ops.Erf(), ops.Sigmoid(), GELU, TANH_GELU):
            (x,), got = arguments(op, dtype), results(dtype, target)[op]
            far = np.abs(x) > 800
            assert_same(got[far], reference(op, x[far]).astype(dtype), op)
            assert not (np.abs(got) > (np.abs(x) if op in (GELU, TANH_GELU) else 1)).any(), op


@pytest.mark.parametrize("dtype", WIDER, ids=str)
def test_whole_powers_and_roots_are_exact(dtype):
    pairs = [(x, y) for x in range(-40, 41) for y in range(24) if abs(x**y) < 2**24]
    (x, y), roots = np.array(pairs, dtype).T.copy(), np.arange(-200, 200, dtype=dtype)
    cases = [(ops.Pow(), [x, y]), (ops.Cbrt(), [roots * roots * roots])]
    for target in TARGETS:
        powers, found = run_each(cases, target)
        assert powers.tolist() == [x**y for x, y in pairs]
        assert_same(found, roots, target)
