"""Python's loops and branches under `jit`: a call does what the plain one would."""

import dataclasses
import itertools
import math
import types

import numpy as np
import pytest

import tenjit
from tenjit import limits
from tests.support.numpy_oracle import Interpreted, agree, assert_same, check, sample

X, Y = sample(40, dtype=np.float64), sample(40, dtype=np.float64, seed=1)
M, K = sample(40, 40, dtype=np.float64), np.random.default_rng(0).integers(0, 40, 40)
PROGRAMS = {}


def program(*calls):
    """Register a function, with the arguments of each call that it is tested on."""

    def register(function):
        PROGRAMS[function.__name__] = function, [x if type(x) is tuple else (x,) for x in calls]
        return function

    return register


# Loops


@program((X, 0.1))
def recurrence(x, alpha):
    out = np.empty_like(x)
    out[0] = x[0]
    for i in range(1, len(x)):
        out[i] = alpha * x[i] + (1 - alpha) * out[i - 1]
    return out


@program((M + 40 * np.eye(40), X))
def substitution(a, b):
    x = np.zeros(40)
    for i in reversed(range(len(b))):
        x[i] = (b[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]
    return x


@program((X, Y))
def iterators(x, y):
    total, best = 0, (-1, -np.inf)
    for n, (a, b) in enumerate(zip(x, y[::-1]), start=3):
        total += a * b
        if a > best[1]:
            best = n, a
    return total, best, n


@program(M[:6, :7])
def grids(a):
    for i, j in np.ndindex(a.shape):
        a[i, j] += i * j
    for i, j in itertools.product(range(1, 6), range(7), repeat=1):
        a[i, j] -= a[i - 1, j]


@program(M)
def rows_are_views(a):
    for row in a:
        row /= abs(row).max()


@program((X, np.int64(0)), (X, np.int64(7)), (X.astype(np.float32), np.int32(40)))
def count_from_data(x, n):
    total = 0.0
    for i in range(n):
        total += x[i]
    return total, total * 2, -total


@program(K)
def computed_indices(k):
    counts, table = np.zeros(40, int), np.zeros((40, 3))
    for n in k:
        counts[n] += 1
        table[k[n], 1:] += table[n, :2] + 1
    return counts, table


@program(K.astype(np.uint8))
def checksum(data):
    state = 0xFFFF
    for byte in data:
        for _ in range(8):
            state = (state >> 1) ^ 0xA001 if (state & 1) ^ (byte & 1) else state >> 1
            byte >>= 1
    return ~state & 0xFFFF


@program(np.int64(27), np.int64(1))
def collatz(start):
    n, steps = int(start), 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@program(2.0, 1.0)
def newton(a):
    x = a
    while (error := abs(x * x - a)) > 1e-9:
        x = (x + a / x) / 2
    return x, error < 1


@program(X)
def counted_while(x):
    k = 0
    while k < 100:
        x = np.cos(x)
        k += 1
    return x, k


@program(X)
def shrinking(x):
    places = np.arange(40)
    for _ in range(50):
        if not len(x):
            break
        x = x * 1.1
        places, x = places[x < 5], x[x < 5]
    return x, places


@program(M)
def scalar_becomes_array(a):
    total, previous = 0, None
    for row in a:
        total = total + (row if previous is None else row - previous)
        previous = row * 0.5
    return total


@dataclasses.dataclass
class Particle:
    x: np.ndarray
    time: float


@program(X)
def records(x):
    state, params = Particle(x, 0.0), {"w": [x, 1.0]}
    for _ in range(50):
        state = Particle(state.x * 0.9, state.time + 0.25)
        params = {"w": [params["w"][0] + state.x, params["w"][1] * 0.5]}
    return state, params


@program(X)
def items_and_closures(x):
    sums, count = [0.0, 0.0], 0

    def tally(value):
        nonlocal count
        count += 1
        sums[1] += value

    for value in x:
        if value > 0:
            tally(value)
    return sums, count


@program(np.ones(300, bool))
def sieve(is_prime):
    for i in range(2, 40):
        if is_prime[i]:
            is_prime[i * i :: i] = False


@program((M, X), (M, X - 9))
def generator_expressions(a, x):
    y = np.zeros(40)
    for i in range(40):
        y[i] = sum(a[i, j] * x[j] for j in range(i) if j != 3)
    found = any(value > 1 for value in x), all(x[n] < 1 for n in (0, 1, 2))
    return y, found, max(n * value for n, value in enumerate(x)), sum((v for v in x), 0.5)


# Jumps


@program((X, 1.0), (X, 9.0))
def search(x, limit):
    for i, value in enumerate(x):
        if value < 0:
            continue
        if value > limit:
            return i, "found"
    return None, "missing"


@program((X, 1.0), (X, 9.0))
def loop_else(x, limit):
    found = None
    for i in range(len(x)):
        if x[i] > limit:
            found = i
            break
    else:
        x[0] = 7
    return -1 if found is None else found + 1


@program((M, 2.5), (M, 9.0))
def return_from_a_nest(a, limit):
    for i in range(40):
        for j in range(i):
            if a[i, j] < -2.5:
                break
            if a[i, j] > limit:
                return a[i] * j
    return np.zeros(40)


@program(X)
def endless(x):
    while True:
        x = x / 2
        if abs(x).max() < 0.01:
            return x


@program((X, 0.5), (X, 99.0))
def break_over_a_list(x, limit):
    for scale in [1, 2, 3]:
        x = x * scale
        if x.max() > limit:
            break
    return x, scale


@program(X)
def jump_through_finally(x):
    total = 0.0
    for value in x:
        try:
            if value > 1:
                break
        finally:
            total += 1
    return total


@program(X, X - 9)
def flag_by_identity(x):
    found = False
    for value in x:
        if value > 1:
            found = True
    return found is True, (x[0] > 0) is True


# Branches


@program((X, 1.0), (X, -1.0), (X, 0.0))
def sides(x, s):
    if s > 0:
        y = x * 2
    elif s < 0:
        x[::2] = 0
        y = x[:3] + 1
    else:
        return None
    return y


@program(*itertools.product([np.float32(-1), np.float32(np.nan), np.float32(2)], [0.0, 0.1]))
def expressions(a, b):
    both = (a and b, a or b, not a, 0 < b < a, a in (2, 3), bool(b), a if a > b else b)
    return both, max(a, b), min(a, b, 1), max(0, a) * 2, max([a, b], key=abs), any([a > 0, b])


@program(X, K)
def builtins_on_arrays(x):
    return max(x), min(x), sum(x), any(x), all(x > 0)


@program(0.3, np.float32(0.7))
def numbers(x):
    names = "sqrt exp log log2 log1p sin tan asin atan tanh floor ceil isnan erf lgamma"
    results = [getattr(math, name)(x) for name in names.split()]
    pairs = math.hypot(x, 2), math.atan2(x, -1), math.pow(x, 3), math.log(x, 3), math.fmod(5, x)
    whole = int(x * -10), round(x * 10), math.isqrt(int(x * 100)), math.isclose(x, 0.3)
    return results, pairs, whole, float(x), complex(x, 2)


@program(X[:8])
def helper_with_returns(x):
    def limited(value):
        if value > 0.5:
            return 0.5
        return 0 if value < 0 else value

    return [limited(value) for value in x]


# Aliasing


@program((X, Y, np.int64(0)), (X, Y, np.int64(3)), (X, Y, np.int64(4)))
def swapped_arguments(a, b, steps):
    first = a
    for _ in range(steps):
        b[1:-1] = (a[2:] + a[:-2]) / 2
        a, b = b, a
    a[0] = 5
    return a, a is first


@program((X, Y, 0.3), (X, Y, 0.2), (X, Y, 0.0))
def swaps_until_close(a, b, tolerance):
    for _ in range(41):
        for i in range(1, 39):
            b[i] = (a[i - 1] + a[i] + a[i + 1]) / 3
        if abs(a - b)[1:-1].max() < tolerance:
            break
        a, b = b, a
    return b[1:]


@program((X, Y, 1.0), (X, Y, -1.0))
def chosen_array(a, b, s):
    c = a if s > 0 else b
    c += 1
    a[0] = 9
    return c.sum(), b.sum(), c


@program((X, 0.1), (X, 99.0))
def maybe_the_argument(x, limit):
    while x.max() > limit:
        x = x / 2
    x += 1
    return x


@program(X)
def updated_then_rebound(x):
    for _ in range(50):
        x += 1
        x = x * 0.5
    return x


@program(X)
def starts_as_a_view(x):
    path = np.zeros((50, 40))
    path[0], y = x, path[0]
    for i in range(1, 50):
        path[i] = y = y * 0.9
    return path


@program(X)
def starts_as_an_alias(b):
    r = p = b.copy()
    for _ in range(40):
        r -= 0.1 * p
        p = r + 0.5 * p
    return r, p


@pytest.mark.crossed
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_does_what_python_does(name, symbolic):
    function, calls = PROGRAMS[name]
    for args in calls:
        traced = Interpreted(function, symbolic)
        check(traced, *(x.copy() if type(x) is np.ndarray else x for x in args))
        assert len(traced.graph.operations()) < 1500


@pytest.mark.crossed
@pytest.mark.parametrize("name", ["substitution", "swaps_until_close", "search", "shrinking"])
def test_a_program_compiles(name, device):
    function, calls = PROGRAMS[name]
    jitted = tenjit.jit(function)
    for args in calls:
        check(jitted, *(x.copy() if type(x) is np.ndarray else x for x in args))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_program_compiles(name, device):
    test_a_program_compiles(name, device)


def test_a_chosen_argument_comes_back_as_itself():
    a, b, jitted = X.copy(), Y.copy(), Interpreted(swapped_arguments)
    assert jitted(a, b, np.int64(2))[0] is a and jitted(a, b, np.int64(3))[0] is b
    assert Interpreted(swaps_until_close)(a, b, 0.0).base is a


@pytest.mark.parametrize("order", "CF")
def test_a_chosen_view_comes_back_as_a_view(order):
    def lowest(a):
        best = a[0, ::-2]
        for row in a:
            if row[-1] < best[0]:
                best = row[::-2]
        return best

    a = np.array(M, order=order)
    got, want = Interpreted(lowest)(a), lowest(a)
    assert (got.ctypes.data, got.strides, got.shape) == (want.ctypes.data, want.strides, want.shape)


def test_another_count_needs_no_compilation():
    def story(jit):
        @jit
        def decay(x, steps):
            history = np.empty(steps)
            for i in range(steps):
                x = x * 0.99
                history[i] = x[0]
            return x, history

        yield [decay(X, steps) for steps in (100, 300, 0, 1)]

    agree(story, compilations=1)


def test_a_short_loop_is_unrolled_and_a_long_one_is_not():
    def iterate(x, steps):
        for _ in range(steps):
            x = np.sin(x)
        return x

    for steps, loops in (8, 0), (1000, 1):
        assert str(check(Interpreted(iterate), X, steps).graph).count("scf.while") == loops


def test_a_loop_on_constants_leaves_constants():
    def f(x):
        size, axis = 1, 0
        while size < len(x):
            size *= 2
        for i in range(100):
            axis += i % 2
        return np.zeros(size), x.sum(axis - 50)

    assert "scf" not in str(check(Interpreted(f), X).graph)


def test_writes_to_objects_are_replayed():
    def story(jit):
        state = types.SimpleNamespace(u=X.copy(), time=0.0, steps=0)

        @jit
        def advance(until):
            while state.time < until:
                state.u = state.u * 0.9
                state.u[0] += 1
                state.time += 0.25
                state.steps += 1

        for until in 1.0, 1.0, 5.0:
            advance(until)
            yield vars(state)

    agree(story, compilations=2)


# What cannot be rolled


def growing(x):
    parts = []
    for i in range(40):
        parts.append(x[i] * 2)
    return np.array(parts)


def by_name(x):
    scales = {f"s{i}": i for i in range(40)}
    for i in range(40):
        x = x + scales[f"s{i}"]
    return x


def consuming(x):
    numbers = iter(range(100))
    for _ in range(40):
        x = x + next(numbers)
    return x


def needed_afterwards(x):
    count = 0
    for _ in range(40):
        x, count = x + 1, count + 1
    return [x] * count


def catching(x):
    total = 0.0
    for i in range(50):
        with_default = 1
        try:
            with_default = x[i]
        except IndexError:
            total -= 1
        total += with_default
    return total


@pytest.mark.parametrize("function", [catching, growing, by_name, consuming, needed_afterwards])
def test_a_loop_that_cannot_be_rolled_is_unrolled(function):
    assert "scf" not in str(check(Interpreted(function), X).graph)


def filtered(x):
    kept = []
    for value in x:
        if value > 0:
            kept.append(value)
    return kept


def too_long(x):
    history = []
    for _ in range(10**6):
        history.append(x := x + 1)


def recursive(x):
    return x if x.max() < 1 else recursive(x / 2)


def in_a_generator(x):
    def positive():
        yield from (value for value in x if value > 0)

    return sum(positive())


def through_a_view(x):
    part = x[1:] if x[0] > 0 else x[:-1]
    part[0] = 1


@pytest.mark.parametrize(
    ("function", "line", "reason"),
    [
        (filtered, 3, "'kept' gains or loses items"),
        (too_long, 2, "more than 50,000 NumPy calls.*'history' gains or loses"),
        (recursive, 1, "nest more than 5 deep"),
        (in_a_generator, 2, "in a comprehension"),
        (through_a_view, None, "cannot tell whether the update"),
    ],
)
def test_a_refusal_gives_its_line_and_reason(monkeypatch, function, line, reason):
    monkeypatch.setattr(limits, "REGIONS", 5)
    where = "" if line is None else f":{function.__code__.co_firstlineno + line}: .*"
    with pytest.raises(tenjit.UnsupportedError, match=where + reason):
        tenjit.jit(function)(X.copy())


def test_an_error_about_untraced_code_names_the_function():
    scope = {}
    exec("def hidden(x):\n return x if x[0] > 0 else -x", scope)
    with pytest.raises(tenjit.UnsupportedError, match=r"hidden\(\), which has no source text"):
        tenjit.jit(scope["hidden"])(X)
    with pytest.raises(tenjit.UnsupportedError, match=r"math.gamma\(\), which is not traced"):
        tenjit.jit(lambda x: math.gamma(x[0]))(X)


def test_a_graph_break_in_a_loop_makes_the_call_live(capsys):
    def story(jit):
        @jit
        def f(x):
            while x.max() > 1:
                for _ in range(50):
                    x = x * 0.99
                print(f"{x[0]:.3f}")
            return x

        yield f(X), capsys.readouterr().out

    agree(story, warns=1)


# Errors


class Diverged(ArithmeticError):
    pass


def guarded(x, limit):
    assert limit > 0, f"bad limit {limit}"
    for i in range(len(x)):
        x[i] += 1
        if x[i] > limit:
            raise Diverged(f"{x[i]:.2f} at {i}")
    return x


def test_the_functions_own_exceptions_are_as_in_python():
    def story(jit):
        f = jit(guarded)
        for limit in 99.0, 2.0, -1.0:
            x = X.copy()
            try:
                f(x, limit)
            except (Diverged, AssertionError) as error:
                yield type(error), str(error).partition("\n")[0]
            yield x

    agree(story, compilations=1)


def test_a_model_has_loops_and_raises():
    model = tenjit.compile(guarded, X, 9.0)
    assert_same(model(X.copy(), 9.0), X + 1)
    with pytest.raises(ArithmeticError, match=r"test_numpy_flow.py:\d+: the function raises"):
        model(X.copy(), 2.0)


def test_a_failure_in_a_loop_has_pythons_class():
    @tenjit.jit
    def f(x, places, s):
        for i in places:
            x[i] = math.sqrt(s) / s
        return x

    x = X.copy()
    for places, s, kind in (
        (K + 9, 1.0, IndexError),
        (K, -1.0, ValueError),
        (K, 0.0, ZeroDivisionError),
    ):
        with pytest.raises(kind):
            f(x, places, s)
    assert_same(x, X)


def test_what_only_python_can_do_is_left_to_it():
    def story(jit):
        @jit
        def f(n, s):
            product = 1
            for i in range(1, n):
                product *= i
            if s > 0:
                sign = 1
            return product * sign

        yield f(np.int64(10), 1.0), f(np.int64(30), 1.0)
        with pytest.raises(UnboundLocalError):
            f(np.int64(3), -1.0)

    agree(story, warns=1)
