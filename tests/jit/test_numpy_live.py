"""What `jit` can neither watch nor replay happens once in each call, with one warning."""

import contextlib
import contextvars
import functools
import heapq
import io
import itertools
import json
import logging
import queue
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.integrate
import scipy.stats

import tenjit
from tests.support.numpy_oracle import agree

X = np.arange(3.0)


def printing(jit):
    @jit
    def f(x, scale):
        y = x * scale
        print(y, f"{y.sum():.2f} {y[y > 1]!r}", [y[0], len(y)], "%s" % scale)  # noqa: UP031
        return y + 1

    for size in 3, 4, 5:
        with contextlib.redirect_stdout(io.StringIO()) as out:
            yield f(np.arange(size), 1.5), out.getvalue()


def iterators_queues_and_files(jit):
    batches, jobs = (X * n for n in itertools.count()), queue.SimpleQueue()
    lines = io.StringIO("1\n2\n3\n")

    @jit
    def f(x):
        jobs.put(x * 2)
        return x + next(batches) * float(lines.readline())

    for _ in range(3):
        yield f(X), jobs.get(), jobs.empty()


def an_iterator_that_is_kept_for_later_calls(jit):
    class Loader:
        def __init__(self):
            self.data, self.left, self.ticks = [X, X * 2, X * 3], iter(()), None

        def count(self):
            yield from range(99)

        @jit
        def take(self):
            self.ticks = self.ticks or self.count()
            if (found := next(self.left, None)) is None:
                found = next(left := enumerate(self.data))
                self.left = left
            return found[1] * found[0] + next(self.ticks)

    loader = Loader()
    for _ in range(5):
        yield loader.take()


def state_of_a_thread_or_a_context(jit):
    local, variable = threading.local(), contextvars.ContextVar("gain")
    f = jit(lambda x: x * local.shift + variable.get())
    for n in range(3):
        local.shift = n
        variable.set(X * n)
        yield f(X)


def pandas_objects(jit):
    import pandas

    frame = pandas.DataFrame({"a": X, "b": X + 1})

    @jit
    def f(x):
        frame["b"] = frame["b"] + x * 2
        return x @ frame.to_numpy(), (x * frame["a"]).sum()

    for n in range(3):
        frame.loc[0, "a"] = n
        yield f(X), frame.to_numpy()


def a_library_that_draws(jit):
    rng = np.random.default_rng(0)
    f = jit(lambda x: x + scipy.stats.norm.rvs(size=3, random_state=rng))
    for _ in range(3):
        yield f(X)


def real_code_sees_the_writes_before_it_and_the_trace_those_after(jit):
    box, stream = types.SimpleNamespace(log=[], heap=[9]), io.BytesIO(bytes(range(24)))

    @jit
    def f(x, raw):
        box.log.append(len(box.log))
        text, row, head = json.dumps(box.log), [], raw[:2]
        box.row = row
        raw += 1
        before = raw.sum()
        heapq.heappush(box.heap, len(text))
        stream.readinto(raw)
        row.append(x * head.sum())
        head[0] = 0
        return text, before, box.heap[0]

    raw = np.zeros(4, np.uint8)
    for _ in range(3):
        yield f(X, raw), vars(box), raw


def callbacks_and_generators(jit):
    calls = []

    @jit
    def f(x):
        gain, count, out = x.sum() * 2, 0, io.StringIO()

        def density(t):
            nonlocal count
            count += 1
            calls.append(t)
            return np.exp(-t) * gain

        area = scipy.integrate.fixed_quad(density, 0, 1)[0]
        out.writelines(f"{value}," for value in x * count)
        return x * area, out.getvalue()

    for n in 1, 2:
        yield f(X * n), len(calls)


def a_lock_and_an_error_after_a_side_effect(jit):
    lock, box = threading.Lock(), types.SimpleNamespace(n=0)

    @jit
    def f(x, fails):
        with lock:
            box.n += 1
            x += 1
        box.n += 10
        if fails:
            raise KeyError(f"{x}")

    x = X.copy()
    f(x, False)
    with pytest.raises(KeyError) as caught:
        f(x, True)
    yield str(caught.value), x, box.n, lock.locked()


def a_closure_for_other_threads(jit):
    @jit
    def f(x):
        y = x + 1
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda k: (time.sleep(0.01), y * k)[1], [1, 2]))

    yield f(X), f(X + 1)


def a_deep_recursion(jit):
    def total(x, depth):
        return total(x, depth - 1) + 1 if depth else x

    yield jit(lambda x: total(x, 400))(X)


def what_no_tracer_can_pass_for(jit):
    text = "lambda x, rate: x * 2 if (rate > 0) is True else x"  # As text, it is not rewritten.
    f = jit(eval(compile(text, __file__, "eval")))
    yield f(X, 1.0), f(X, -1.0)


def an_array_from_a_cache_is_still_a_constant(jit):
    window = functools.cache(np.hanning)
    yield jit(lambda x: x * np.i0(window(3)))(X)


def sizes_that_depend_on_the_data(jit):
    @jit
    def f(x, i):
        chosen, row = x[x > 4], x[i]
        count = len(chosen)
        time.sleep(0)
        row += 1
        return chosen * 2 + np.arange(count), count, x

    for shift in 0, 2:
        yield f(np.arange(9.0).reshape(3, 3) + shift, np.int64(shift))


def classes_and_closures_that_are_made_inside(jit):
    class Base:
        def twice(self, x):
            return x * 2

    @jit
    def f(x):
        class Local(Base):
            def twice(self, x):
                return super().twice(x) + 1

        y = Local().twice(x)
        return lambda: y + np.ones(3)

    yield f(X)(), f(X + 1)()


def a_bare_except_hides_nothing(jit):
    ticks = itertools.count()

    @jit
    def f(x):
        try:
            return x + next(ticks)
        except:  # noqa: E722
            return x

    yield f(X), f(X), f(X)


@pytest.mark.parametrize(
    "story",
    [
        *(printing, iterators_queues_and_files, state_of_a_thread_or_a_context, pandas_objects),
        *(a_library_that_draws, real_code_sees_the_writes_before_it_and_the_trace_those_after),
        *(callbacks_and_generators, a_lock_and_an_error_after_a_side_effect),
        *(sizes_that_depend_on_the_data, classes_and_closures_that_are_made_inside),
        *(a_closure_for_other_threads, a_deep_recursion, what_no_tracer_can_pass_for),
        an_array_from_a_cache_is_still_a_constant,
        *(a_bare_except_hides_nothing, an_iterator_that_is_kept_for_later_calls),
    ],
)
def test_story(story):
    (warning,) = agree(story, warns=1)
    assert warning.startswith(f"{__file__}:")


def test_equal_graphs_share_their_code():
    def story(jit):
        numbers, data = itertools.count(), np.arange(100.0)

        @jit
        def f(x):
            start = next(numbers)
            return x * (start + 0.25) + data[start : start + 3] + np.arange(start, start + 3)

        for _ in range(20):
            yield f(X)

    agree(story, warns=1, compilations=4)


def test_only_the_calls_that_need_it_are_traced_again(caplog):
    log, box = logging.getLogger("story"), types.SimpleNamespace(n=0)

    @tenjit.jit
    def f(x):
        box.n += 1
        if box.n % 4 == 0:
            log.warning("%s", x * box.n)
        return x * 2

    line = f.__wrapped__.__code__.co_firstlineno + 4
    with pytest.warns(RuntimeWarning, match=rf"test_numpy_live.py:{line}: .* traced again"):
        for _ in range(9):
            f(X)
    said = [(record.getMessage(), record.filename, record.lineno) for record in caplog.records]
    assert said == [(str(X * n), "test_numpy_live.py", line) for n in (4, 8)]
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    try:
        f(X)
    finally:
        sys.setprofile(None)
    assert len(calls) < 20


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_files_are_read_and_written_at_each_call(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, X)
    f = tenjit.jit(lambda x: np.save(path, np.load(path) + x))
    f(X), f(X)
    np.testing.assert_array_equal(np.load(path), X * 3)


@pytest.mark.filterwarnings("ignore:.*traced again")
@pytest.mark.parametrize("step", [lambda x, i: x[i], lambda x, i: np.random.Generator(None)])
def test_a_lock_is_released_when_the_call_fails(step):
    lock, rows = threading.Lock(), []

    @tenjit.jit
    def f(x, i):
        with lock:
            rows.append(step(x, i))

    with pytest.raises(tenjit.Error):
        f(X, np.array(7))
    assert not lock.locked() and not rows


def test_compile_runs_such_code_once():
    ticks = itertools.count(5)
    model = tenjit.compile(lambda x: x + next(ticks), X)
    np.testing.assert_array_equal([model(X), model(X)], [X + 5, X + 5])
