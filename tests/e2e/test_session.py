"""`Model.session` keeps state between calls."""

import numpy as np
import onnx
import pytest

import tenjit
from tests.e2e.harness import assert_close, random


def remember(rows, places, cache, count):
    cache[places] = rows * 2
    count += 1
    return cache.sum(0) * count


def test_a_cache_is_updated_in_place(device, monkeypatch):
    cache, count = np.zeros((50, 8), np.float32), np.zeros((), np.float32)
    sizes = {"rows": {0: "n"}, "places": {0: "n"}}
    model = tenjit.compile(remember, random(2, 8), np.arange(2), cache, count, dynamic=sizes)
    state = {"cache": "cache.updated", "count": "count.updated"}
    session, other, homes = model.session(state), model.session(state), set()
    for places in [0, 1, 2], [49], [1, 7]:
        rows = random(len(places), 8)
        got = session(rows, places=places)
        assert type(got) is np.ndarray
        assert_close(got, remember(rows, places, cache, count))
        homes.add(id(session._kept[0]))
    assert len(homes) == 1 or device == "auto"
    np.testing.assert_array_equal(session.state["cache"], cache)
    assert_close(other(rows, [3, 4]), rows.sum(0) * 2)

    start = random(50, 8)
    untouched = start.copy()
    assert_close(session(rows, [0, 1], cache=start), remember(rows, [0, 1], start.copy(), count))
    np.testing.assert_array_equal(start, untouched)
    session.reset()
    assert_close(session(rows, [3, 4]), rows.sum(0) * 2)


GROWING = """<ir_version: 10, opset_import: ["" : 20]>
grow (float[batch, n] x, float[batch, past] seen) => (float[batch, all] now, float[batch, 1] most) {
  now = Concat<axis = 1>(seen, x)
  axes = Constant<value_ints = [1]>()
  most = ReduceMax(now, axes)
}"""


def test_state_that_grows_starts_empty(device):
    session = tenjit.compile(onnx.parser.parse_model(GROWING)).session({"seen": "now"})
    steps = [random(2, n) for n in (3, 1, 5)]
    for count, x in enumerate(steps, 1):
        np.testing.assert_array_equal(session(x), np.hstack(steps[:count]).max(1, keepdims=True))
    with pytest.raises(tenjit.InputError, match="batch"):
        session(random(3, 1))
    np.testing.assert_array_equal(session.state["seen"], np.hstack(steps))


def test_a_loaded_library_has_sessions_and_names_are_checked(tmp_path):
    tenjit.compile(onnx.parser.parse_model(GROWING)).export(tmp_path / "grow.so")
    model = tenjit.load(tmp_path / "grow.so")
    session = model.session({"seen": "now"})
    assert [session([[x]]).item() for x in (2.0, 5.0, 3.0)] == [2, 5, 5]
    with pytest.raises(tenjit.Error, match="no output 'next': the model has 'now', 'most'"):
        model.session({"seen": "next"})
    with pytest.raises(tenjit.Error, match="an output of its own"):
        model.session({"seen": "now", "x": "now"})
