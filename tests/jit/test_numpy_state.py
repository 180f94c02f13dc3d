"""State that `jit` watches and whose writes it replays, with no warning.

Each story runs once with `jit` and once without.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import gc
import math
import os
import pickle
import sys
import tracemalloc
import types
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tenjit
from tests.support.numpy_oracle import agree, assert_same

X = np.arange(3.0)
STORIES = []


def story(function=None, **expectations):
    if function is None:
        return functools.partial(story, **expectations)
    STORIES.append(pytest.param(function, expectations, id=function.__name__))
    return function


def module(source, name="scratch"):
    made = types.ModuleType(name)
    exec("import numpy as np\n" + source, vars(made))
    return made


# Reads


@story
def objects_of_libraries(jit):
    import pydantic
    from sklearn.base import BaseEstimator

    class Config(pydantic.BaseModel):
        gain: float = 2.0
        calls: int = 0

    class Shift(BaseEstimator):
        def __init__(self, by=1.0):
            self.by = by

    config, shift, line = Config(), Shift(), np.poly1d([2.0, 1.0])

    @jit
    def f(x):
        return x * config.gain + shift.by + line(3.0)

    yield f(X)
    config.gain = 5.0
    yield f(X)
    shift.set_params(by=-1.0)
    yield f(X)
    line[1] = 7.0
    yield f(X)


@story
def mappings_of_every_class(jit):
    class Dotted(dict):
        __getattr__ = dict.__getitem__

    inner, user, dotted = {"a": 1}, collections.UserDict(b=2), Dotted(c=3)
    chain, view = collections.ChainMap({}, inner), types.MappingProxyType(inner)
    f = jit(lambda x: x * chain["a"] + view.get("z", 0) + user["b"] * dotted.c + len(view))
    changes = (inner, "a"), (chain, "a"), (inner, "z"), (user, "b"), (dotted, "c")
    for number, (mapping, key) in enumerate(changes):
        mapping[key] = number + 10
        yield f(X)


@story
def slots_properties_descriptors_and_classes(jit):
    class Doubled:
        def __get__(self, instance, owner):
            return instance.a * 2

    class Base:
        __slots__ = ("a", "b")
        offset, twice = 1, Doubled()

        @property
        def both(self):
            return self.a + getattr(self, "b", 100)

        @classmethod
        def shifted(cls, x):
            return x + cls.offset

    class Leaf(Base):
        @classmethod
        def shifted(cls, x):
            return super().shifted(x) * 2

    leaf = Leaf()
    leaf.a = 1
    f = jit(lambda x: leaf.shifted(x) * leaf.both + leaf.twice + leaf.__class__.offset)
    changes = (leaf, "a"), (leaf, "b"), (Base, "offset"), (Leaf, "offset"), (Leaf, "twice")
    for number, (owner, name) in enumerate(changes):
        setattr(owner, name, number + 2)
        yield f(X)
    Leaf.shifted = staticmethod(lambda x: -x)
    yield f(X)


@story
def names_that_do_not_exist_yet(jit):
    scratch = module(
        "def f(x, box):\n"
        "    try: gain = GAIN\n"
        "    except NameError: gain = 1\n"
        "    return abs(x) * gain + hasattr(box, 'extra')"
    )
    f, box = jit(scratch.f), types.SimpleNamespace()
    yield f(X, box)
    scratch.GAIN = 3
    yield f(X, box)
    scratch.abs = np.negative
    yield f(X, box)
    box.extra = None
    yield f(X, box)


@story
def code_defaults_and_attributes_of_a_helper(jit):
    def helper(x, a=1, *, b=2):
        return x * a + b

    helper.gain = 1
    f = jit(lambda x: helper(x) * helper.gain)
    yield f(X)
    helper.__defaults__ = (5,)
    yield f(X)
    helper.__kwdefaults__["b"] = 7
    yield f(X)
    helper.gain = 2
    yield f(X)
    helper.__code__ = (lambda x, a=1, *, b=2: x - a - b).__code__
    yield f(X)


@story
def modules_and_the_environment(jit):
    @jit
    def f(x):
        from scratch_settings import GAIN

        return x * GAIN + int(os.environ.get("SCRATCH_SHIFT", "0"))

    with pytest.MonkeyPatch.context() as patch:
        for gain in 1, 2:
            patch.setitem(sys.modules, "scratch_settings", module(f"GAIN = {gain}"))
            yield f(X)
        sys.modules["scratch_settings"].GAIN = 9
        patch.setenv("SCRATCH_SHIFT", "4")
        yield f(X)


@story
def methods_of_enumerations_and_named_tuples(jit):
    knobs = {"gain": 1}

    class Mode(enum.Enum):
        UP, DOWN = 1, -1

        def apply(self, x):
            return x * self.value * knobs["gain"]

    class Pair(typing.NamedTuple):
        a: np.ndarray
        b: float

        def total(self):
            return self.a + self.b * knobs["gain"]

    @jit
    def f(pair, mode):
        made = Pair(mode.apply(pair.total()), 1.0)._replace(b=2.0)
        return made.total() + (mode is Mode.UP) + isinstance(made, Pair), type(made) is Pair

    for knobs["gain"], mode in (1, Mode.UP), (2, Mode.UP), (2, Mode.DOWN):
        yield f(Pair(X, 1.0), mode)


@story
def decorators_and_caches(jit):
    @functools.cache
    def ramp(n):
        return np.arange(n) * slope

    @contextlib.contextmanager
    def doubled():
        box.gain *= 2
        yield
        box.gain //= 2

    class Box:
        gain = 1

        @functools.cached_property
        def ones(self):
            return np.ones(3)

    @jit
    @np.errstate(all="ignore")
    def f(x):
        x = x + ramp(3)
        with doubled():
            return x * box.gain + box.ones

    box, slope = Box(), 1
    yield f(X), f(X), box.gain
    slope, box.ones[0] = 5, 9
    yield f(X)
    ramp.cache_clear()
    yield f(X)


@story(compilations=1)
def jitted_methods_become_part_of_their_caller(jit):
    class Layer:
        w = X

        @jit
        def apply(self, x):
            return x * self.w

    layer = Layer()
    bound = layer.apply
    yield jit(lambda x: layer.apply(x) + bound(x) + Layer.apply(layer, x))(X)


@story(compilations=1)
def what_is_only_reachable_costs_nothing(jit):
    class Model:
        def __init__(self):
            self.gain, self.lines, self.data, self.log = 2, iter([]), np.zeros(1), []

        @jit
        def apply(self, x):
            return x * self.gain

    model = Model()
    for size in range(8):
        model.data = np.zeros(size)
        model.log.append(size)
        yield model.apply(X)


@story
def a_long_chain(jit):
    node = None
    for _ in range(3000):
        node = types.SimpleNamespace(parent=node, step=1)

    @jit
    def f(x):
        total, at = 0, node
        while at:
            total, at = total + at.step, at.parent
        return x * total

    yield f(X)
    node.parent.parent.step = 2
    yield f(X)


def chain(link, length=3000):
    node = None
    for _ in range(length):
        node = link(node)
    return node


@story
def a_long_cycle(jit):
    last = first = chain(lambda node: [node])
    while last[0]:
        last = last[0]
    last[:] = first, 1

    @jit
    def f(x):
        at = first
        for _ in range(2 * 3000 - 1):
            at = at[0]
        return x * at[1]

    yield f(X)
    last[1] = 2
    yield f(X)


@story(warns=1)
def deeply_nested_frozensets(jit):
    nested = chain(lambda node: frozenset([node]))
    yield jit(lambda x: x * len(nested))(X)


@story
def arguments_that_are_no_trees(jit):
    f = jit(lambda x, node: x * node[0] + node[1][0])
    cycle, deep = [1], chain(lambda node: [1, node])
    cycle.append(cycle)
    for node in cycle, deep, [3, [4]]:
        yield f(X, node)
        node[0] += 1
        yield f(X, node)


def test_a_result_that_nests_too_deeply_is_refused():
    def f(x):
        return chain(lambda node: [x, node])

    with pytest.raises(tenjit.UnsupportedError, match="nest too deeply"):
        tenjit.compile(f, X)
    with pytest.raises(tenjit.UnsupportedError, match="nest too deeply"), pytest.warns():
        tenjit.jit(f)(X)


# Writes


@story(compilations=3)
def an_optimizer_compiles_a_few_times(jit):
    class Adam:
        def __init__(self):
            self.t, self.rate, self.m, self.w, self.losses = 0, 0.1, np.zeros(3), np.ones(3), []

        @jit
        def step(self, g):
            self.t += 1
            self.rate *= 0.99
            self.m = 0.9 * self.m + 0.1 * g
            self.w = self.w - self.rate * self.m / (1 - 0.9**self.t)
            self.losses.append((self.w**2).sum())

    for adam in Adam(), Adam():
        first = adam.w
        for _ in range(30):
            adam.step(X)
        yield vars(adam), first


@story(compilations=3, warns=1)
def a_count_that_python_computes_with(jit):
    box = types.SimpleNamespace(t=0)

    @jit
    def f(x):
        box.t += 1
        return x * math.sqrt(box.t + 4)

    for _ in range(30):
        yield f(X)


@story(compilations=3)
def a_ring_buffer_and_a_rare_branch(jit):
    box = types.SimpleNamespace(n=0, ring=np.zeros((4, 3)))

    @jit
    def push(x):
        box.ring[box.n % 4] = x
        box.n += 1
        return box.ring.sum(0) if box.n % 5 == 0 else x

    for n in range(16):
        yield push(X + n), box.ring, box.n


@story(compilations=5)
def an_array_that_grows(jit):
    box = types.SimpleNamespace(rows=np.zeros((0, 3)))

    @jit
    def f(x):
        box.rows = np.concatenate([box.rows, x[None]])
        return box.rows.mean(0), len(box.rows)

    for n in range(12):
        yield f(X + n)


@story
def globals_cells_classes_and_deletion(jit):
    scratch = module("N = 0\ndef bump():\n    global N, LAST\n    N += 1\n    LAST = N")
    last = None

    class Counted:
        made = 0

        def __init__(self, x):
            type(self).made += 1
            self.x, self.spare = x, 0
            del self.spare

    @jit
    def f(x, box):
        nonlocal last
        scratch.bump()
        before, last = last, Counted(x * scratch.N)
        if hasattr(box, "once"):
            del box.once
        return None if before is None else before.x

    box = types.SimpleNamespace(once=1)
    for _ in range(4):
        yield f(X, box), vars(last), type(last) is Counted, Counted.made, scratch.LAST, vars(box)


@story
def containers_of_every_class(jit):
    queue, window, seen = [3, 1, 2, 5], collections.deque(maxlen=2), set()
    groups, counts = collections.defaultdict(list), collections.Counter()
    recent = collections.OrderedDict(a=1, b=2)

    @jit
    def f(x, key):
        queue.sort(reverse=True)
        window.append(x * queue.pop())
        seen.add(key)
        groups[key].append(len(seen))
        counts[key] += 1
        recent.move_to_end(key)
        return sum(window), [0] + queue, next(iter(recent))  # noqa: RUF005

    for key in "aba":
        yield f(X, key), queue, [*window], seen, dict(groups), dict(counts), [*recent]


@story(compilations=3)
def lists_dicts_and_sets_among_the_arguments(jit):
    @jit
    def f(params, losses, names):
        params["w"] = params["w"] * 0.5
        losses.append(params["w"].sum())
        names.add("w")
        return params

    params, losses, names = {"w": X}, [], set()
    for _ in range(10):
        yield f(params, losses, names) is params, params, losses, names


@story
def one_object_by_two_ways(jit):
    log = []

    @jit
    def f(x, a, b, items):
        a.v += 1
        log.append(0)
        return x * b.v + len(items)

    one, two = types.SimpleNamespace(v=1), types.SimpleNamespace(v=1)
    for args in (one, two, []), (two, two, []), (one, two, log), (one, one, log):
        yield f(X, *args)


@story
def frozen_dataclasses(jit):
    @dataclasses.dataclass(frozen=True)
    class State:
        x: np.ndarray
        n: int = 0

    step = jit(lambda state: dataclasses.replace(state, x=state.x * 2, n=state.n + 1))
    state = State(X)
    for _ in range(5):
        state = step(state)
        yield vars(state), type(state) is State


@story
def an_error_of_the_functions_own_keeps_the_writes_before_it(jit):
    @jit
    def f(x):
        f.calls += 1
        if f.calls == 2:
            raise KeyError
        return x * f.calls

    f.calls = 0
    for _ in range(4):
        with contextlib.suppress(KeyError):
            yield f(X)


@story
def a_dataclass_that_is_defined_inside(jit):
    @jit
    def f(x):
        @dataclasses.dataclass
        class Result:
            total: np.ndarray
            notes: list = dataclasses.field(default_factory=list)

        return Result(eval("x.sum() * 2"))

    first, second = f(X), f(X + 1)
    yield vars(first), vars(second), first.notes is second.notes


# Identity and views


@story
def results_are_the_objects_themselves(jit):
    class Box:
        table = np.ones(3)

        @jit
        def keep(self, x):
            self.x, self.y = x, x + 1
            return self, x, self.table, self.y, np.zeros(2)

    box, x = Box(), X.copy()
    for _ in range(2):
        *got, zeros = box.keep(x)
        yield [a is b for a, b in zip(got, (box, x, box.table, box.y))], box.x is x, zeros
        zeros += 1


@story
def results_are_views_where_they_would_be(jit):
    @jit
    def f(a, i):
        y = a * 2
        return a[1:, ::-1], a.T[i], a.reshape(-1), *np.split(a, 3), y, y[0], y.T[1:], a[[0]]

    for a in np.zeros((3, 4)), np.zeros((4, 3)).T:
        results = f(a, np.int64(1))
        for result in results:
            result += 1
        yield results, a


@story
def writes_through_views_masks_and_indices(jit):
    @jit
    def f(a, i, j):
        before = a[j]
        a[i] = a[j] + 1
        i += 1
        a[i] *= 2
        a.T[1:][0] = -1
        a[a > 9] = 0.5
        return before, a[j], a[i]

    @jit
    def g(a, i):
        np.add.at(a, i, 1)
        a[1].sort()

    a = np.arange(12.0).reshape(4, 3)
    for i, j in (0, 0), (1, 2), (-2, 3):
        yield f(a, np.array(i), np.array(j)), g(a, np.array([i, j, j])), a


@story
def the_other_byte_order(jit):
    table = np.arange(3, dtype=">i4")

    @jit
    def f(x):
        table[1:] += 1
        np.asarray(x, float)[0] = -1  # That is a copy.
        x[x > 1] = 7
        np.add.at(x, table % 3, 1)
        return x * table

    x = X.astype(">f8")
    yield f(x), f(x), x.tolist(), table.tolist()


@pytest.mark.parametrize(("function", "expectations"), STORIES)
def test_story(function, expectations):
    agree(function, **expectations)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_on_a_gpu(device):
    agree(results_are_views_where_they_would_be)
    agree(writes_through_views_masks_and_indices)


@pytest.mark.parametrize("way", ["jit", "compile"])
def test_threads_keep_each_others_rows(way):
    def put(out, row, x):
        out[row] = np.sqrt(x)

    out, x = np.zeros((64, 8192)), np.full(8192, 4.0)
    f = tenjit.jit(put) if way == "jit" else tenjit.compile(put, out, np.array(0), x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: f(out, np.array(row), x), range(64)))
    assert (out == 2).all()


def test_writing_a_row_and_reading_one_allocates_no_whole_array():
    @tenjit.jit
    def f(table, i, row):
        table[i] = row
        table[-1, :10] += 1
        return table[i - 1].sum()

    table = np.zeros((4000, 1000))
    tracemalloc.start()
    try:
        got = f(table, np.array(5), np.ones(1000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (got, table.sum()) == (0, 1010)
    assert peak < table.nbytes / 4


@pytest.mark.filterwarnings("ignore:.*traced again")
@pytest.mark.parametrize("reads", [len, id])
def test_no_argument_is_kept_alive(reads):
    class Batch:
        def __init__(self):
            self.x, self.sizes = np.ones(3), []

    @tenjit.jit
    def f(batch, y, then):
        batch.sizes.append(reads(y))
        return then(batch.x + y)

    def weak_arguments():
        batch, y, z = Batch(), np.ones(3), np.ones(3)
        f(batch, y, lambda x: x + z)
        return list(map(weakref.ref, (batch, batch.x, y, z)))

    alive = weak_arguments() + weak_arguments()
    gc.collect()
    assert [ref() for ref in alive] == [None] * 8


def test_a_pickle_has_only_what_the_function_reads():
    arrays = {"used": np.full(3, 2.0), "unused": np.zeros(1 << 18)}
    model = tenjit.jit(lambda x: x * dict(arrays)["used"]).compile(X)
    saved = pickle.dumps(model)
    assert len(saved) < arrays["unused"].nbytes / 2
    assert_same(pickle.loads(saved)(X), X * 2)


def test_the_model_of_a_jitted_function_replays_writes_and_a_snapshot_does_not():
    box = types.SimpleNamespace(calls=0)

    def f(x):
        box.calls += 1
        return x * box.calls

    model = tenjit.jit(f).compile(X)
    assert_same([model(X), model(X), box.calls], [X, X * 2, 2])
    with pytest.raises(tenjit.UnsupportedError, match=r"cannot pickle a model that changes .* box"):
        pickle.dumps(model)
    model = tenjit.compile(f, X)
    assert_same([model(X), model(X), box.calls], [X * 3, X * 3, 3])
