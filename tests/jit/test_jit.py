"""`jit` and `compile`: arguments, results, and when a function is compiled again."""

import inspect
import math
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import tenjit
from tenjit.jit.numpy.results import ResultBuilder
from tests.support.numpy_oracle import assert_same, check, sample

pytestmark = pytest.mark.usefixtures("device")

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Summary:
    total: np.ndarray
    label: str


def test_nested_arguments_and_results():
    def f(pair, params, *rest, scale=2.0, **more):
        y = pair.left @ params["layers"][0] * scale + rest[0] + more["bias"]
        return {"pair": Pair(y, [y, None]), "summary": Summary(y.sum(), "sum"), "same": pair.right}

    pair = Pair(sample(2, 3), sample(4))
    jitted = check(f, pair, {"layers": [sample(3, 4)]}, sample(4), bias=1.5)
    result = jitted(pair, {"layers": [sample(3, 4)]}, sample(4), bias=1.5)
    assert result["same"] is pair.right
    assert inspect.signature(jitted) == inspect.signature(f)


def test_strided_and_read_only_inputs():
    f = tenjit.jit(lambda a, b: a - b)
    x = sample(4, 4)
    x.flags.writeable = False
    for args in (x, x), (x.T, x[::-1]), (np.broadcast_to(x[0], (4, 4)), x):
        check(f, *args)


def test_what_selects_a_compilation():
    @tenjit.jit
    def f(x, scale, mode="sum", flag=True):
        return getattr(x * scale, mode)() if flag else x

    x = sample(4)
    model = f.compile(x, 1.0)
    assert f.compile(sample(4, seed=1), 2.0) is model
    calls = [(x, 3.0), (x.astype(float), 3.0), (x, 3), (x, 3.0, "max"), (x, 3.0, "max", False)]
    for args in calls:
        check(f, *args)
    assert len({f.compile(*args) for args in calls}) == len(calls)
    f.clear()
    assert f.compile(x, 1.0) is not model


def test_static_arguments():
    def f(x, power, mask):
        return x[mask] * math.gamma(power) if power > 0 else -x

    x, mask = sample(3), np.array([True, False, True])
    with pytest.raises(tenjit.UnsupportedError, match="static"):
        tenjit.jit(f)(x, 2.0, mask)
    jitted = tenjit.jit(static=["power", "mask"])(f)
    for args in (x, 2.0, mask), (x, -1.0, mask), (x, 2.0, ~mask):
        check(jitted, *args)


def test_a_second_size_makes_an_axis_symbolic():
    @tenjit.jit
    def f(x, w):
        n = len(x)
        out = np.zeros((n + 1, 4), x.dtype)
        out[1:] = x @ w / n
        places = np.arange(n) * n**0.5
        return out, places, x[::-1].reshape(n * 3)[1::2], np.tri(n), x.shape, isinstance(n, int)

    w = sample(3, 4)
    for n in (2, 5, 9, 1, 0):
        check(f, sample(n, 3), w)
    assert f.compile(sample(5, 3), w) is f.compile(sample(70, 3), w)


def test_questions_about_a_symbolic_size_get_true_answers():
    @tenjit.jit
    def f(x):
        n = x.shape[0]
        return (x if n > 4 else -x) + (n == 7) + min(n, 6) + (1 if n % 2 else 0), x.squeeze()

    for n in (2, 3, 5, 7, 9, 1, 8, 4):
        check(f, sample(n, 1))
    assert f.compile(sample(9, 1)) is f.compile(sample(11, 1))


def test_a_size_that_python_needs_stays_fixed():
    @tenjit.jit
    def f(x):
        return sum(x[:, n] for n in range(x.shape[1])) / math.sqrt(x.shape[1]), f"{x.shape[1]}"

    for shape in (2, 2), (5, 3), (4, 2):
        check(f, sample(*shape))
    assert f.compile(sample(5, 3)) is f.compile(sample(8, 3))


def test_later_sizes_broadcast_or_fail_as_in_numpy():
    f = tenjit.jit(lambda a, b: (a + b)[2])
    for sizes in (3, 3), (4, 4), (1, 5), (6, 1), (7, 7):
        check(f, *map(sample, sizes))
    with pytest.raises(
        ValueError, match=r"test_jit.py:\d+: add: cannot broadcast \[4\] with \[5\]"
    ):
        f(sample(4), sample(5))
    with pytest.raises(IndexError):
        f(sample(2), sample(2))


def test_an_int_that_keeps_changing():
    f = tenjit.jit(lambda x, n: (x[n] * n, x[:n], np.uint8(1) + n * 30, n * 2**61 % 7))
    x = sample(12)
    for n in range(6):
        check(f, x, n)
    with pytest.raises(OverflowError):
        f(x, 10)
    g = tenjit.jit(lambda x, step: x * 0.9**step + step)
    for step in (1, 2, 3, 4, -2):
        check(g, x, step)
    assert g.compile(x, 3) is g.compile(x, 1000)


def test_dynamic_and_dims():
    def f(x, y):
        return (x + y).mean(0) * x.shape[0]

    dynamic = {"x": {0: "batch"}, "y": {-2: "batch"}}
    model = tenjit.compile(f, sample(2, 3), sample(2, 3), dynamic=dynamic)
    assert [info.shape for info in model.inputs] == [("batch", 3)] * 2
    x = sample(7, 3)
    assert_same(model(y=x, x=x * 2), f(x * 2, x))
    pinned = tenjit.jit(f, dynamic=dynamic, dims={"batch": 7})
    assert pinned.compile(x, x).inputs[0].shape == (7, 3)
    with pytest.raises(tenjit.InputError, match="batch = 7"):
        pinned(x[:2], x[:2])
    with pytest.raises(tenjit.UnsupportedError, match="needs the value of 'batch'"):
        tenjit.compile(lambda x: list(x), x, dynamic={"x": {0: "batch"}})


def test_a_model_refuses_a_size_that_would_branch_otherwise():
    model = tenjit.compile(lambda x: x if len(x) > 2 else -x, sample(3), dynamic={"x": {0: "n"}})
    assert_same(model(sample(5)), sample(5))
    with pytest.raises(tenjit.InputError, match="traced for 3 <= n"):
        model(sample(2))


def test_a_model_takes_the_functions_arguments():
    def f(params, count, scale):
        return {"y": params["x"][:count] * scale}

    x = sample(4)
    model = tenjit.compile(f, {"x": x}, 2, 1.0)
    assert_same(model({"x": x}, 2, scale=3.0), f({"x": x}, 2, 3.0))
    assert len(model.profile({"x": x}, 2, 3.0)) == len(model.kernels)
    for args, message in [
        (({"x": x}, 3, 1.0), "compiled for count = 2"),
        (({"z": x}, 2, 1.0), "must hold exactly params.x"),
        (({"x": x}, 2), "'scale' is missing"),
        (({"x": x[:3]}, 2, 1.0), "params.x"),
    ]:
        with pytest.raises(tenjit.InputError, match=message):
            model(*args)


@pytest.mark.parametrize(
    "options", [{"statik": "x"}, {"static": "y"}, {"dynamic": {"y": {0: "n"}}}, {"dims": {"n": 1}}]
)
def test_wrong_options(options):
    with pytest.raises(tenjit.Error, match="option"):
        tenjit.jit(lambda x: x, **options)(sample(2))


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: [v for v in x if v > 0], "in a comprehension"),
        (lambda x: list(x[x > 0]), "depends on the data"),
        (lambda x: x.tobytes(), "tobytes"),
        (lambda x: math.gamma(x[0]), "cannot become a float"),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), "reflect_type"),
        (lambda x: np.sort(x * 1j), "complex"),
        (lambda x: x + np.random.zipf(3), "random"),
        (lambda x: x + np.random.Generator(np.random.PCG64()).normal(), "random"),
    ],
)
def test_what_cannot_be_traced_is_reported_at_its_line(function, advice):
    line = rf"test_jit.py:{function.__code__.co_firstlineno}: .*{advice}"
    with pytest.raises(tenjit.UnsupportedError, match=line):
        tenjit.jit(function)(sample(3))


def test_threads_share_one_function():
    f = tenjit.jit(lambda x: np.tanh(x) + np.arange(len(x), dtype=x.dtype))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check(f, sample(n % 7 + 2, seed=n)), range(60)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T.reshape(-1),
        lambda x: np.reshape(x[::2], (2, -1, 2)),
        lambda x: x.T.ravel(),
        lambda x: np.ascontiguousarray(x.T),
    ],
)
def test_a_reshape_of_a_view_is_copied_by_a_kernel_where_numpy_would_copy(function, monkeypatch):
    outputs = []
    monkeypatch.setattr(
        ResultBuilder, "output", lambda *a, f=ResultBuilder.output: outputs.append(a) or f(*a)
    )
    jitted, rows = tenjit.jit(function), np.arange(24.0).reshape(4, 6)
    for x in rows, np.asfortranarray(rows), rows[::-1]:
        got, want = jitted(x), function(x)
        assert_same(got, want)
        assert np.shares_memory(got, x) == np.shares_memory(want, x)
    assert outputs


def test_the_item_of_an_unsigned_sum():
    jitted = tenjit.jit(lambda x: x.sum().item())
    assert jitted(np.array([200, 100], np.uint64)) == 300
    with pytest.warns(RuntimeWarning, match="plain Python"):
        assert jitted(np.array([2**63, 5], np.uint64)) == 2**63 + 5


def halve(a):
    a *= 0.5


VALUES = np.array([1.0, 2, 3])


@pytest.mark.parametrize(
    ("function", "examples", "call", "cause"),
    [
        (lambda a, i: a[i], [VALUES, np.arange(3)], [VALUES, VALUES > 1], "a mask"),
        (lambda a, i: a[i], [VALUES, VALUES > 1], [VALUES, [1, 0, 1]], "a mask"),
        (halve, [VALUES.copy()], [VALUES.astype(np.int32)], "it is updated"),
        (lambda a: a * a, [np.eye(2)], [np.eye(2).view(np.matrix)], "a matrix"),
    ],
)
def test_a_model_refuses_what_would_mean_something_else(function, examples, call, cause):
    model = tenjit.compile(function, *examples)
    with pytest.raises(tenjit.InputError, match=cause):
        model(*call)
    if function is not halve:  # `run` updates nothing.
        with pytest.raises(tenjit.InputError, match=cause):
            model.run({info.name: x for info, x in zip(model.inputs, call)})


def test_a_logarithm_counts_digits_as_pythons_does():
    digits = tenjit.jit(lambda x, base: math.log(x, base))
    for base in 2.0, 3.0, 5.0, 10.0:
        for x in base ** np.arange(23):
            assert digits(float(x), base) == math.log(x, base)
    with pytest.raises(ZeroDivisionError):
        digits(2.0, 1.0)
