"""A call like an earlier one takes a short cut, which must notice all that the long way does."""

import collections
import gc
import sys
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest

import tenjit
from tests.runtime.test_runtime import GOOD, TABLE, WANT, compiled, misaligned
from tests.support.harness import random

#: Enough calls to be on the short cut.
WARM = 4


def python_calls(function, *args, **kwargs):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return names


def warm(function, *args, **kwargs):
    for _ in range(WARM):
        result = function(*args, **kwargs)
    assert "_otherwise" not in python_calls(function, *args, **kwargs)
    return result


def test_the_python_in_a_call_does_not_grow_with_the_inputs():
    def step(x, *totals):
        for total in totals:
            total += x
        return x * 2

    counts = []
    for arrays in [random(3)] * 3, [random(3)] * 12:
        model = tenjit.compile(step, *map(np.copy, arrays))
        session = model.session({x.name: f"{x.name}.updated" for x in model.inputs[1:]})
        calls = (tenjit.jit(lambda *xs: sum(xs)), *arrays), (session, arrays[0])
        assert [warm(*call).shape for call in calls] == [(3,), (3,)]
        counts.append([len(python_calls(*call)) for call in calls])
        for total in session.state.values():
            np.testing.assert_allclose(total, arrays[0] * (WARM + 2), rtol=1e-6)
    assert counts[0] == counts[1]
    assert max(counts[0]) <= 10


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize(
    "table",
    [
        TABLE.astype(np.float16),
        TABLE.astype(">f4"),
        TABLE.astype(np.dtype(np.float32, copy=True)),
        TABLE.view(Subclass),
        TABLE.tolist(),
        np.asfortranarray(TABLE),
        np.repeat(TABLE, 2, axis=1)[:, ::2],
        np.vstack([TABLE, TABLE]),
        misaligned(TABLE),
    ],
)
def test_an_input_of_another_form(table):
    model = compiled("cpu")
    warm(model, **GOOD)
    for _ in range(WARM):
        np.testing.assert_array_equal(model(**GOOD | {"table": table}), WANT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": TABLE.view(np.int32)}, "must be float32"),
        ({"table": TABLE.astype(ml_dtypes.bfloat16).astype(object)}, "must be float32"),
        ({"table": np.ma.masked_equal(TABLE, 3)}, "masked"),
        ({"table": TABLE[..., None]}, "rank 3"),
        ({"table": TABLE.reshape(4, 5)}, "got shape"),
        ({"table": None}, "must be float32"),
        ({"ids": np.array([0, 5, 0])}, "index 5 is out of range for an axis of size 5"),
    ],
)
def test_a_bad_input(change, message):
    model = compiled("cpu")
    warm(model, **GOOD)
    for _ in range(WARM):
        with pytest.raises(tenjit.InputError, match=message):
            model(**GOOD | change)
    np.testing.assert_array_equal(model(**GOOD), WANT)


def test_no_reference_is_kept_or_lost():
    model, wrong = compiled("cpu"), np.array([0, 5, 0])
    watched = [*GOOD.values(), wrong, TABLE.dtype]
    result = weakref.ref(warm(model, **GOOD))
    assert result() is None
    gc.collect()
    before = [*map(sys.getrefcount, watched)]
    for _ in range(100):
        model(**GOOD)
        model(**GOOD | {"scale": GOOD["scale"].tolist()})
        with pytest.raises(tenjit.InputError):
            model(**GOOD | {"ids": wrong})
    gc.collect()
    assert [*map(sys.getrefcount, watched)] == before


def test_an_arena_that_turns_out_too_small():
    model = tenjit.compile(lambda x: np.cumsum(x[x > 0]).sum(), np.zeros(100_000))
    for count in 10, 100_000, 10:
        x = (np.arange(100_000) < count) * 1.0
        assert warm(model, x) == count * (count + 1) / 2


def test_each_call_draws_a_fresh_seed():
    text = """<ir_version: 10, opset_import: ["" : 20]>
    noise (float[8] x) => (float[8] y) { y = RandomUniformLike(x) }"""
    model = tenjit.compile(onnx.parser.parse_model(text))
    assert len({model(random(8)).tobytes() for _ in range(2 * WARM)}) == 2 * WARM


Pair = collections.namedtuple("Pair", "a b")


def test_jit_tells_calls_apart():
    def describe(x, y=None, z=None):
        first = y["a"] if isinstance(y, dict) else y[0] if isinstance(y, tuple | list) else y
        return x + 1, x * (0 if first is None else first), isinstance(y, list), z is None

    x, jitted = np.arange(3, dtype=np.int8), tenjit.jit(describe)
    seconds = [1, True, 1.5, np.float32(2), (x, 1), [x, 1], Pair(x, 1), {"a": 2, "b": 3}]
    calls = [((x, y), {}) for y in [*seconds, {"b": 2, "a": 3}]]
    calls += [((x,), {"y": x}), ((x,), {"z": x}), ((x.view(np.uint8), 1), {})]
    for args, kwargs in calls * 3:
        for got, want in zip(jitted(*args, **kwargs), describe(*args, **kwargs), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_jit_reads_static_floats_and_arrays_at_every_call():
    jitted = tenjit.jit(lambda x, s, t: x + 1 if s > t[0] else x - 1, static=["s", "t"])
    for s, t in [(1.0, 0), (-1.0, 0), (-1.0, -2)]:
        for _ in range(WARM):
            assert jitted(np.zeros(1), s, np.array([t])) == (1 if s > t else -1)


OFFSET = 1


def test_jit_sees_what_is_captured_change(monkeypatch):
    class Layer:
        def __init__(self, power):
            self.power, self.weights = power, np.full(2, 2.0)

    def apply(layer, x):
        return x * layer.weights**layer.power * scale + OFFSET

    def check():
        np.testing.assert_array_equal(jitted(layer, x), apply(layer, x))
        np.testing.assert_array_equal(warm(jitted, layer, x), apply(layer, x))

    jitted, x, layer, scale = tenjit.jit(apply), np.ones(2), Layer(1), 1.0
    check()
    layer.weights[0] = 5
    check()
    layer.weights = np.full(2, 3.0)
    check()
    scale = 2.0
    check()
    monkeypatch.setitem(globals(), "OFFSET", 7)
    check()
    layer = Layer(2)
    check()
