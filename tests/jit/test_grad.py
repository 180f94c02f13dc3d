"""`tenjit.grad` and `tenjit.value_and_grad`, against finite differences and closed forms."""

import math
import pickle
import warnings
from collections import namedtuple

import numpy as np
import pytest
from scipy import optimize

import tenjit
from tests.frontends.numpy.test_library import CASES, arguments
from tests.support.numpy_oracle import Interpreted, assert_same, sample

Layer = namedtuple("Layer", "w b")


def interpreted(function, *args, **how):
    return Interpreted(tenjit.grad(function, **how).function)(*args)


def weighted_sum(result):
    if isinstance(result, list | tuple):
        return sum(weighted_sum(part) * (number + 1) for number, part in enumerate(result))
    if np.asarray(result).dtype == np.float32:  # Its rounding would swamp the differences.
        return 0
    flat = np.nan_to_num(np.ravel(np.real(result)) * 1.0, posinf=0, neginf=0)
    return flat @ np.sin(np.arange(1, 1 + flat.size))


@pytest.mark.parametrize("function", CASES)
def test_numpys_functions(function):
    def loss(x, y, i):
        return weighted_sum(function(x, y, i)) + x[0, 0]

    (x, y, i), step = arguments(3, 4), 1e-6
    dx, dy = (sample(3, 4, dtype=np.float64, seed=seed) for seed in (2, 3))
    with warnings.catch_warnings(action="ignore"):
        above, below = (loss(x + h * dx, y + h * dy, i) for h in (step, -step))
    by_x, by_y = interpreted(loss, x, y, i, argnums=(0, 1))
    want = (above - below) / (2 * step)
    assert np.vdot(by_x, dx) + np.vdot(by_y, dy) == pytest.approx(want, 1e-5, 1e-6)


@pytest.mark.parametrize(
    "function, want",
    [
        (np.abs, [-1, 1, 1, 1]),
        (np.sign, [0, 0, 0, 0]),
        (lambda x: np.maximum(x, 0), [0, 0.5, 1, 1]),
        (lambda x: np.clip(x, 0, 2), [0, 0.5, 0.5, 0.5]),
        (np.max, [0, 0, 0.5, 0.5]),
        (lambda x: np.logaddexp(x, x), [1, 1, 1, 1]),
        (lambda x: x**0.0, [0, 0, 0, 0]),
        (np.prod, [0, -4, 0, 0]),
        (lambda x: np.where(x > 0, np.sqrt(x * 2), x), [1, 1, 0.5, 0.5]),
    ],
)
def test_kinks(function, want):
    assert interpreted(lambda x: np.sum(function(x)), np.array([-1.0, 0, 2, 2])).tolist() == want


def test_what_a_mask_leaves_out_gives_no_nan():
    def entropy(p):
        terms = np.zeros_like(p)
        terms[p > 0] = p[p > 0] * np.log(p[p > 0])
        return terms.sum()

    assert_same(interpreted(entropy, np.array([0, 1, -1.0])), np.array([0, 1, 0.0]))


def cross_entropy(layers, x, labels):
    for layer in layers["hidden"]:
        x = np.tanh(x @ layer.w + layer.b)
    logits = x * layers["scale"]
    logits = logits - logits.max(1, keepdims=True)
    log_chances = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    return -log_chances[np.arange(len(labels)), labels].mean()


def test_a_gradient_has_the_structure_of_its_argument(device):
    import torch

    layers = {"hidden": [Layer(sample(5, 7), sample(7))], "scale": 1.5, "unused": None}
    both = tenjit.value_and_grad(cross_entropy)
    for rows in 4, 9, 1:
        x, labels = sample(rows, 5), np.arange(rows) % 7
        w, b, scale = (torch.tensor(a, requires_grad=True) for a in (*layers["hidden"][0], 1.5))
        logits = torch.tanh(torch.tensor(x) @ w + b) * scale
        (loss := torch.nn.functional.cross_entropy(logits, torch.tensor(labels))).backward()
        value, got = both(layers, x, labels)
        assert_same(value, np.float32(loss.item()))
        assert_same(got["hidden"], [Layer(w.grad.numpy(), b.grad.numpy())])
        assert got["scale"] == pytest.approx(scale.grad.item(), 1e-5) and got["unused"] is None


def test_argnums_and_aux():
    def function(x, n, y, *, shift):
        x += shift
        return (x * y).sum() * n, {"twice": x * 2}

    x, y = sample(3), sample(3, seed=1)
    want = (x + 1) * 3, y * 3
    got = tenjit.grad(function, (-1, 0), has_aux=True)(x, 3, y, shift=1.0)
    assert_same(got, (want, {"twice": (x + 1) * 2}))
    assert_same(x, sample(3))
    assert_same(
        interpreted(lambda a, b: (a * b * b).sum(), x, x, argnums=(0, 1)), (x * x, 2 * x * x)
    )


def test_gradients_nest():
    assert tenjit.grad(tenjit.grad(tenjit.jit(np.sin)))(0.5) == pytest.approx(-np.sin(0.5))
    # The inner gradient must not take the outer variable for its own.
    assert interpreted(lambda x: x * tenjit.grad(lambda y: x + y)(x), 2.0) == 1


def test_a_step_updates_in_place_and_sees_what_the_loss_captures():
    state = {"w": np.zeros(3), "target": np.ones(3)}

    def loss(w):
        return ((w - state["target"]) ** 2).sum()

    @tenjit.jit
    def step(state):
        value, gradient = tenjit.value_and_grad(loss)(state["w"])
        state["w"] -= 0.25 * gradient
        return value

    assert [step(state), step(state)] == [3, 0.75]
    state["target"] = np.zeros(3)
    assert step(state) == 3 * 0.75**2


def until_small(x):
    while np.abs(x).sum() > 0.1:
        x = x * 0.9 * np.cos(x)
    return x.sum()


def sweeps(x):
    x = x.copy()
    for _ in range(50):
        for i in range(1, len(x) - 1):
            x[i] = 0.3 * (x[i - 1] + 0.1 * x[i] ** 2 + x[i + 1])
    return x.sum()


def with_exits(x):
    total = 0  # An int, a float or an np.float64, as the data decide.
    for i in range(50):
        if (v := x[i % len(x)]) > 0:
            total += math.sqrt(v) * i
        elif v < -1:
            continue
        else:
            total -= v * total * 0.01
        if total > 300:
            break
    return total


@pytest.mark.parametrize("function", [until_small, sweeps, with_exits])
def test_pythons_loops_and_branches(function):
    x = sample(12, dtype=np.float64)
    want = [(function(x + h) - function(x - h)) / 2e-6 for h in np.eye(12) * 1e-6]
    np.testing.assert_allclose(tenjit.grad(function)(x), want, rtol=1e-6, atol=1e-7)


def test_a_descent_is_one_loop():
    @tenjit.jit
    def descend(steps):
        x = 3.0
        for _ in range(steps):
            x -= 0.001 * tenjit.grad(lambda x: (x - 1) ** 2)(x)
        return x

    assert descend(1000) == pytest.approx(1 + 2 * 0.998**1000)


def test_scipy_minimizes_with_it():
    def rosenbrock(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    found = optimize.minimize(tenjit.value_and_grad(rosenbrock), np.zeros(8), jac=True)
    assert found.x == pytest.approx(np.ones(8), abs=1e-5)


def norm(x):
    return np.sqrt((x * x).sum())


def test_a_gradient_pickles_and_exports(tmp_path):
    x = sample(5)
    model = tenjit.compile(pickle.loads(pickle.dumps(tenjit.grad(norm))), x)
    model.export(tmp_path / "slope.so")
    assert_same(tenjit.load(tmp_path / "slope.so")(x), x / norm(x))


def printing(x):
    print(x.sum())
    return x.sum()


@pytest.mark.parametrize(
    "function, args, how, message",
    [
        (lambda x: x * 2, [sample(3)], {}, r"one real float, and this is an array of float32\[3\]"),
        (lambda x: x.argmax(), [sample(3)], {}, "one real float, and this is of type int64"),
        (lambda n: n * 2.0, [3], {}, "by floats, and argument 0 is of type int"),
        (lambda p: 1.0, [{"i": np.arange(2)}], {}, r"argument 0\['i'\] is an array of int64"),
        (norm, [sample(3)], {"argnums": 1}, "by argument 1, as the call has 1"),
        (norm, [sample(3)], {"has_aux": True}, "must return a pair"),
        (printing, [sample(3)], {}, "no gradient could pass it"),
        (lambda x: (x.view("i4") ^ 1).view("f4").sum(), [sample(3)], {}, "has no derivative"),
    ],
)
def test_errors_name_the_line(function, args, how, message):
    with pytest.raises(tenjit.Error, match=rf"test_grad.py:\d+.*{message}"):
        tenjit.grad(function, **how)(*args)


def test_the_gradient_of_a_gather_of_halves_is_summed_in_float32():
    gradient = tenjit.grad(lambda table, rows: table[rows].sum())
    assert gradient(np.zeros(2, np.float16), np.zeros(4096, np.int64)).tolist() == [4096, 0]


def test_log_expit_has_a_slope_at_zero():
    import scipy.special

    x = np.array([-1e3, -1, 0, 1, 1e3])
    got = tenjit.grad(lambda x: scipy.special.log_expit(x).sum())(x)
    np.testing.assert_allclose(got, scipy.special.expit(-x))
