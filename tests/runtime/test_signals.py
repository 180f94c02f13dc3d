"""Signals during a call. Each call here would never end, or take hours, if none stopped it."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import tenjit

ROOTS = """<ir_version: 10, opset_import: ["" : 20]>
roots (float[1] x, float floor) => (float[1] y) {
  go = Constant<value = bool {1}>()
  y = Loop(, go, x) <body = step (int64 i, bool c, float[1] v) => (bool more, float[1] w) {
    w = Sqrt(v)
    sum = ReduceSum<keepdims = 0>(w)
    more = Greater(sum, floor)
  }>
}"""
#: The roots of a number never fall below 1.
ENDLESS = 0.5


def roots(**options):
    return tenjit.compile(onnx.parser.parse_model(ROOTS), **options)


@contextlib.contextmanager
def signalled(number, handler):
    """Again and again, as a signal may come before the call has started."""
    over, main = threading.Event(), threading.get_ident()

    def handle(number, frame):
        if frame.f_globals["__name__"].startswith("tenjit") and not over.is_set():
            try:
                handler(number, frame)
            except BaseException:
                over.set()
                raise

    def send():
        while not over.wait(0.05):
            signal.pthread_kill(main, number)

    earlier = signal.signal(number, handle)
    (sender := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        over.set()
        sender.join()
        signal.signal(number, earlier)


@contextlib.contextmanager
def stopped_by_ctrl_c():
    with signalled(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        yield


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_ctrl_c_stops_an_endless_loop(device, loaded, tmp_path):
    model = roots(device=device)
    if loaded:
        model.export(tmp_path / "roots.so")
        model = tenjit.load(tmp_path / "roots.so")
    for _ in range(3):  # Repeated calls take other paths.
        with stopped_by_ctrl_c():
            model([256.0], ENDLESS)
        assert model([256.0], 3.0) == [2]


def pairs(x):
    return np.tanh(x[:, None] * x).sum(axis=1)


FEW, MANY = np.arange(3, dtype=np.float32), np.ones(1 << 22, np.float32)


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_one_long_kernel(threads):
    model = tenjit.compile(pairs, FEW, dynamic={"x": {0: "n"}}, threads=threads)
    with stopped_by_ctrl_c():
        model(MANY)
    np.testing.assert_allclose(model(MANY[:999]), pairs(MANY[:999]), rtol=1e-5)


def test_a_handler_may_return_call_the_model_or_raise_its_own():
    model, seen = roots(), []

    def handler(*_):
        seen.append(model([81.0], 4.0).item())
        if len(seen) == 3:
            raise TimeoutError("enough")

    with signalled(signal.SIGUSR1, handler), pytest.raises(TimeoutError, match="enough"):
        model([256.0], ENDLESS)
    assert seen == [3, 3, 3]


def test_calls_on_other_threads_go_on():
    endless, over = roots(), threading.Event()
    model = tenjit.compile(pairs, x := MANY[:3000])

    def work():
        while not over.is_set():
            np.testing.assert_allclose(model(x), np.tanh(1) * len(x), rtol=1e-5)

    with ThreadPoolExecutor() as threads:
        other = threads.submit(work)
        try:
            with stopped_by_ctrl_c():
                endless([256.0], ENDLESS)
        finally:
            over.set()
        other.result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_thread_that_forked_is_the_childs_main_one():
    model = roots()

    def fork():
        if (child := os.fork()) == 0:
            try:
                with stopped_by_ctrl_c():
                    model([256.0], ENDLESS)
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1]

    with ThreadPoolExecutor() as threads:
        assert threads.submit(fork).result() == 0


def test_a_session_is_undone_before_a_handler_sees_it():
    def step(cache, count, place, x):
        cache[place] = 7
        count += 1
        return pairs(x * cache[0, 0])

    state = {"cache": np.ones((4, 2), np.float32), "count": np.zeros(())}
    model = tenjit.compile(step, *state.values(), np.array(0), FEW, dynamic={"x": {0: "n"}})
    session, seen = model.session({name: f"{name}.updated" for name in state}), []
    session(1, FEW, **state)
    want = {"cache": [[1, 1], [7, 7], [1, 1], [1, 1]], "count": 1}

    def handler(*_):
        seen.append({name: value.tolist() for name, value in session.state.items()})
        with pytest.raises(tenjit.Error, match="inside its own call"):
            session(3, FEW)
        if len(seen) % 2 == 0:
            raise KeyboardInterrupt

    for _ in range(3):
        with signalled(signal.SIGINT, handler), pytest.raises(KeyboardInterrupt):
            session(2, MANY)
    assert seen == [want] * 6
    np.testing.assert_allclose(session(0, FEW), pairs(FEW * 7), rtol=1e-5)
