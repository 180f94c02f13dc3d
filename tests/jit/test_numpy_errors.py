"""A jitted function raises what the plain one would, and its tracers pass for the real values."""

import collections.abc
import contextlib
import numbers
import warnings

import numpy as np
import pytest

import tenjit
from tenjit import limits
from tests.support.numpy_oracle import agree, check

X = np.arange(3.0)


@pytest.mark.parametrize("handler", ["Exception", "BaseException", ""])
def test_a_refusal_cannot_be_caught(handler):
    scope = {}
    exec(f"def f(x):\n try: return x / float(x.sum())\n except {handler}: return x", scope)
    with pytest.raises(tenjit.UnsupportedError, match="cannot become a float"):
        tenjit.jit(scope["f"])(X)


def test_questions_about_types_get_true_answers():
    def kind(value):
        match value:
            case np.float32():
                return "single"
            case float() | int():
                return "number"
            case np.ndarray(ndim=1):
                return "vector"
            case collections.abc.Sized():
                return "sized"

    def describe(value):
        classes = float, int, np.generic, numbers.Real, collections.abc.Iterable, np.ndarray | str
        try:
            rank = value.ndim
        except AttributeError:
            rank = None
        return (
            (kind(value), type(value), value.__class__, np.isscalar(value), rank),
            [isinstance(value, each) for each in classes],
            [hasattr(value, name) for name in ("__len__", "shape", "is_integer", "kind", "sum")],
            getattr(value, "dtype", None),
        )

    def f(x, s, n):
        values = x, x[None], x[0], x.astype(np.float32)[0], x[0].item(), s, n, x.shape[0]
        return [describe(value) for value in values]

    jitted = tenjit.jit(f)
    for n in 1, 2, 3:
        check(jitted, np.ones(n), 1.5, n)


ONES, INDEX = np.ones((2, 2)), np.array([0, 5])
FAILURES = {
    "singular": (np.linalg.inv, ONES),
    "not square": (np.linalg.inv, np.ones((2, 3))),
    "indefinite": (np.linalg.cholesky, -ONES),
    "axis": (lambda x: x.sum(3), X),
    "index": (lambda x, i: x[i], X, INDEX),
    "unused index": (lambda x, i: (x[i], x)[1], X, INDEX),
    "partly used index": (lambda x, i: x[i][0], X, INDEX),
    "written index": (lambda x, i: x.__setitem__(i, 1), X, INDEX),
    "edges": (np.digitize, X, np.array([0.0, 2, 1])),
    "power": (lambda i: i**-i, INDEX),
    "choice": (lambda i: np.choose(i, [1, 2]), INDEX),
    "count": (lambda i: np.bincount(-i), INDEX),
    "all nan": (np.nanargmax, X * np.nan),
    "quantile": (np.quantile, X, 2.0),
    "weights": (lambda x: np.average(x, weights=x * 0), X),
    "inserted": (lambda x, i: np.insert(x, i[1], 1), X, INDEX),
    "lengths": (lambda x: x[x > 0] + x[x > -1], X),
    "empty": (lambda x: x[x > 9].max(), X),
    "read-only": (lambda x: x.fill(0), np.broadcast_to(0, 3)),
    "float division": (lambda x, s: x * (1 / s), X, 0.0),
    "float remainder": (lambda s: 1 % s, 0.0),
    "int division": (lambda i: 7 // i[0].item(), INDEX),
    "negative power of zero": (lambda s: s**-1, 0.0),
    "overflow": (lambda s: s**400, 10.0),
}


@pytest.mark.parametrize("case", FAILURES)
def test_the_class_is_numpys(case):
    function, *args = FAILURES[case]
    with pytest.raises(Exception) as plain:
        function(*args)
    with pytest.raises(plain.type) as ours:
        tenjit.jit(lambda *args: function(*args))(*args)
    assert isinstance(ours.value, tenjit.InputError)


def test_a_call_that_fails_changes_nothing():
    log = []

    @tenjit.jit
    def f(x, i):
        log.append(0)
        x[0] = 7
        x[i] = 8

    x = X.copy()
    with pytest.raises(IndexError):
        f(x, INDEX)
    assert (log, x.tolist()) == ([], X.tolist())


@pytest.mark.parametrize("suppresses", [False, True])
def test_the_function_may_handle_a_failure_of_the_run(suppresses):
    def story(jit):
        def with_try(a):
            try:
                return np.linalg.inv(a)
            except np.linalg.LinAlgError:
                return a * 0

        def with_suppress(a):
            with contextlib.suppress(ValueError):
                return np.linalg.inv(a)

        f = jit(with_suppress if suppresses else with_try)
        yield f(np.eye(2)), f(ONES), f(np.eye(2) * 2)

    agree(story, warns=1)


@pytest.mark.parametrize(
    "function",
    [lambda n: n**30, lambda n: 1 << n * 20, lambda n: n**-n, lambda n: (-n * 1.0) ** 0.5],
)
def test_python_numbers_have_no_limits(function):
    def story(jit):
        yield jit(lambda x: function(x.sum().item()))(INDEX)

    agree(story, warns=1)


@pytest.mark.filterwarnings("ignore:.*plain Python")
@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda small, x: small + x[0].astype(int).item(), OverflowError),
        (lambda small, x: small.__setitem__(0, x[0]), OverflowError),
        (lambda small, x: round(x[1]), ValueError),
    ],
)
def test_a_number_that_does_not_fit_an_integer_type(function, kind):
    for each in function, tenjit.jit(function):
        with pytest.raises(kind):
            each(np.zeros(2, np.int8), np.array([300, np.nan]))


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_floating_point_errors_are_raised_where_they_are_asked_for():
    def inside(x):
        with np.errstate(divide="raise"):
            return np.log(x)

    around, inside = tenjit.jit(lambda x: 1 / x), tenjit.jit(inside)
    check(around, X), check(inside, X + 1)
    with pytest.raises(FloatingPointError) as caught:
        inside(X)
    assert isinstance(caught.value, tenjit.InputError)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        around(X)
    with pytest.raises(tenjit.UnsupportedError, match="errstate"):
        tenjit.compile(inside, X)


def test_an_unrolled_loop_has_a_limit(monkeypatch):
    def f(x):
        while True:
            x = x + 1

    monkeypatch.setattr(limits, "TRACED_CALLS", 100)
    with pytest.raises(tenjit.UnsupportedError, match="more than 100 NumPy calls"):
        tenjit.jit(f)(X)


def test_the_other_byte_order_shows_in_dtypes():
    def f(x):
        x[0] += 1
        arrays = x, x[1:], x[[0, 1]], x.copy(), x + 1
        return [each.dtype.str for each in arrays], getattr(x, "dtype", None).isnative, x.tolist()

    with pytest.warns(RuntimeWarning, match="traced again"):
        assert tenjit.jit(f)(X.astype(">f8")) == f(X.astype(">f8"))


def test_a_function_sees_the_warnings_that_it_asks_for():
    def catches(x):
        try:
            return 1 / x
        except RuntimeWarning:
            return x - 7

    def counts(x):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            np.log(x)
        return sum("divide by zero" in str(each.message) for each in seen)

    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "divide by zero")
        np.testing.assert_array_equal(tenjit.jit(catches)(X), X - 7)
        assert tenjit.jit(counts)(X) == counts(X) == 1
