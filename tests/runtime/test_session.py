"""`Model.session` keeps state between calls."""

import contextlib
import copy
import itertools
import sys

import numpy as np
import onnx
import pytest

import tenjit
from tests.emulate import client
from tests.support.harness import assert_close, random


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


# A call changes all of the state or none


def ledger(table, counts, total, places, rows, probe):
    table[places] = rows
    np.add.at(counts, places, 1)
    total += rows.sum()
    return table[probe] + total


class Ledger:
    """A session of `ledger`, and the same state in NumPy."""

    def __init__(self, width=19, dtype=np.float32):
        self.state = {
            "table": random(6, width, dtype=dtype),
            "counts": np.arange(6),
            "total": np.ones((), dtype),
        }
        self.rows = random(9, width, dtype=dtype)
        examples = *map(np.copy, self.state.values()), np.arange(9), self.rows, np.array(0)
        model = tenjit.compile(ledger, *examples, dynamic={"places": {0: "n"}, "rows": {0: "n"}})
        self.session = model.session({name: f"{name}.updated" for name in self.state})
        self.session(np.arange(0), self.rows[:0], 0, **self.state)

    def arguments(self, places, probe):
        self.rows = np.round(np.roll(self.rows, 1, 0) * 4) % 5
        return np.array(places), self.rows[: len(places)], np.array(probe)

    def has(self, state):
        got = self.session.state
        return all(np.array_equal(got[name], state[name]) for name in state)


@pytest.mark.parametrize(("width", "dtype"), [(1, np.int8), (19, np.float16), (300, np.float32)])
def test_a_bad_index_changes_nothing(device, width, dtype):
    book = Ledger(width, dtype)
    for places in [3], [5, 0, 5], [1, 2, 1, 2, 4, 4, 4, 0]:
        for _ in range(4):  # Repeated calls take other paths.
            for bad in ([*places[1:], 6], 0), ([-7, *places[1:]], 0), (places, 6):
                with pytest.raises(IndexError, match="out of range"):
                    book.session(*book.arguments(*bad))
                assert book.has(book.state)
            arguments = book.arguments(places, 1)
            assert_close(book.session(*arguments), ledger(*book.state.values(), *arguments))
            assert book.has(book.state)


def test_a_failed_call_sets_nothing_either():
    book = Ledger()
    with pytest.raises(IndexError):
        book.session(*book.arguments([2], 6), counts=np.zeros(6, int))
    assert book.has(book.state)


def interrupt_at(stop, function, *arguments):
    """Raise wherever Python could run a signal handler for the `stop`th time. Tells if it did."""
    events = 0

    def hook(frame, event, _):
        nonlocal events
        if event in ("call", "return", "c_return") and (events := events + 1) > stop:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(hook)
        function(*arguments)
        sys.setprofile(None)
    return events > stop


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("device", "places"), [("cpu", [2, 0]), ("cpu", [2]), ("cuda", [2])], indirect=["device"]
)
def test_an_interrupt_anywhere_leaves_the_state_from_before_or_after(device, places):
    """With one place, the call is like none that a CPU's short cuts know."""
    book, outcomes = Ledger(), []
    for stop in itertools.count():
        for earlier in [3], [4, 1], [4, 1]:
            ledger(*book.state.values(), *(arguments := book.arguments(earlier, 0)))
            book.session(*arguments)
        if device == "cpu" and len(places) == 1:
            book.session._executable._replays.cache_clear()
        arguments, after = book.arguments(places, 0), copy.deepcopy(book.state)
        ledger(*after.values(), *arguments)
        if not interrupt_at(stop, book.session, *arguments):
            break
        outcomes.append(book.has(after))
        book.state = after if outcomes[-1] else book.state
        assert book.has(book.state), stop
    assert set(outcomes) == {False, True}
    assert device == "cpu" or client.get("cuCtxGetCurrent") == 0
