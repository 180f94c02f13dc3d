"""`tenjit.jit` on torch functions and modules does what the plain call does, or says why not."""

import copy
import functools
import gc
import math
import pickle
import random
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tenjit
from tests.frontends.torch.test_models import GROUPED, build, ids
from tests.fuzz import jit_torch
from tests.support.torch_tools import assert_same, check, compiled_graphs, seeded

pytestmark = pytest.mark.filterwarnings("error:.*runs as plain Python")

SCALE = 2.0


@pytest.fixture
def graphs(monkeypatch):
    return compiled_graphs(monkeypatch)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.shift = nn.Linear(4, 3), nn.BatchNorm1d(3), 0.5

    def forward(self, x, flip=False):
        return self.norm(self.linear(x.flip(0) if flip else x)) * SCALE + self.shift

    def twice(self, x):
        return self(x) + self.forward(x)


def test_changes_to_a_module_are_seen(monkeypatch):
    net, x = Net().eval(), seeded(6, 4)
    jitted = tenjit.jit(net)
    for change in (
        lambda: None,
        lambda: setattr(net.linear, "bias", nn.Parameter(seeded(3))),
        lambda: setattr(net, "shift", 3.0),
        lambda: setattr(net, "norm", nn.Tanh()),
        lambda: monkeypatch.setitem(globals(), "SCALE", -1.0),
        lambda: monkeypatch.setattr(Net, "forward", lambda self, x: self.linear(x) - 1),
        lambda: monkeypatch.setattr(Net.forward, "__code__", (lambda self, x: x * 5).__code__),
        lambda: setattr(net, "forward", lambda x: x + 4),
    ):
        change()
        check(jitted, net, x)


def test_a_method_that_is_replaced_is_seen():
    class Plain:
        def scale(self, x):
            return x * 2

    plain, x = Plain(), seeded(2)
    jitted = tenjit.jit(lambda x: plain.scale(x))
    assert_same(jitted(x), x * 2)
    Plain.scale = lambda self, x: x * 3
    assert_same(jitted(x), x * 3)


def test_a_function_that_only_captures_tensors_is_torchs():
    net = Net().eval()
    assert_same(tenjit.jit(lambda rows: net(torch.ones(rows, 4)))(2), net(torch.ones(2, 4)))


def test_a_cache_of_random_numbers_is_refused():
    @functools.cache
    def noise(size):
        return torch.rand(size)

    with pytest.raises(tenjit.UnsupportedError, match="noise draws random numbers"):
        tenjit.jit(lambda x: x + noise(2))(seeded(2))


def test_gradients_that_a_compiled_graph_cannot_give_are_refused():
    def f(x):
        return (y := x * 2), y.square().sum()

    jitted, x = tenjit.jit(f), seeded(3).requires_grad_()
    for ask in (
        lambda y, loss: (y.retain_grad(), loss.backward()),
        lambda y, loss: (y.register_hook(lambda gradient: gradient * 2), loss.backward()),
        lambda y, loss: torch.autograd.grad(loss + y.sum(), y),
        lambda y, loss: torch.autograd.grad(loss, [x, y], allow_unused=True),
    ):
        with pytest.raises(tenjit.UnsupportedError, match="also computes with"):
            ask(*jitted(x))
    assert_same(*(torch.autograd.grad(loss + y.sum(), x) for y, loss in (jitted(x), f(x))))
    jitted(seeded(3))
    with forward_ad.dual_level(), pytest.raises(tenjit.UnsupportedError, match="forward-mode"):
        jitted(forward_ad.make_dual(seeded(3), torch.ones(3)))


def test_a_checkpoint_keeps_its_draws():
    def f(x):
        return checkpoint(lambda x: nn.functional.dropout(x).square(), x, use_reentrant=False)

    x = torch.ones(64, requires_grad=True)
    (y := tenjit.jit(f)(x)).sum().backward()
    assert_same(x.grad, 2 * y.detach())
    assert set(y.tolist()) == {0, 4}


def test_a_dispatch_mode_sees_the_ops():
    jitted, x = tenjit.jit(lambda x: x @ x), seeded(4, 4)
    jitted(x)
    with FlopCounterMode(display=False) as counter, pytest.warns(RuntimeWarning, match="mode"):
        assert_same(jitted(x), x @ x)
    assert counter.get_total_flops() == 2 * 128


def test_numbers_compare_and_divide_as_in_eager():
    def f(ids, x, limit, count):
        return ids > limit, x.sum() == limit, x * (1 / limit) + 10 // count

    jitted, args = tenjit.jit(f), (torch.tensor([0, 2**24 + 1]), torch.tensor([0.1]))
    for numbers in (2.0, 2), (0.1, 3), (2**24 + 0.5, 4):
        check(jitted, f, *args, *numbers)
    for numbers in (0.0, 2), (2.0, 0):
        with pytest.raises(ZeroDivisionError):
            jitted(*args, *numbers)


def test_python_state_is_written_at_every_call():
    class Cell(nn.Module):
        def __init__(self, first):
            super().__init__()
            self.h, self.steps, self.seen = first, 0, []

        def forward(self, x):
            self.steps += 1
            self.h = self.h + x * self.steps
            self.seen.append(self.h)
            return self.h

    first = torch.zeros(3)
    ours, theirs = Cell(first), Cell(first)
    jitted = tenjit.jit(ours)
    for seed in range(4):
        assert_same(y := jitted(seeded(3, seed=seed)), theirs(seeded(3, seed=seed)))
        assert y is ours.h is ours.seen[-1]
    assert_same((ours.seen, ours.steps, first), (theirs.seen, 4, torch.zeros(3)))


def test_pythons_and_numpys_generators_draw_as_in_eager():
    def f(x):
        return x + random.random() + np.random.rand()

    drawn = []
    with warnings.catch_warnings(action="ignore"):
        for function in tenjit.jit(f), f:
            random.seed(1), np.random.seed(2)
            drawn.append([function(torch.zeros(1)) for _ in range(3)])
    assert_same(*drawn)


def test_floats_and_sizes_compile_once(graphs):
    def f(x, ids, rate):
        assert isinstance(rate, float)
        return x * (1 - rate) + rate, ids * rate, rate * x.sum()

    jitted = tenjit.jit(f, dynamic={"x": {0: "n"}})
    for size, rate in (5, 0.25), (3, -3.0), (8, 1e-3):
        check(jitted, f, seeded(size), torch.arange(3), rate)
    assert len(graphs) == 1
    with pytest.raises(tenjit.InputError, match="n = 4"):
        tenjit.jit(f, dynamic={"x": {0: "n"}}, dims={"n": 4})(seeded(5), torch.arange(3), 1.0)


def test_python_may_need_a_float(graphs):
    def f(x, rate):
        return x / math.sqrt(rate) if rate > 0 else x + rate

    for jitted in tenjit.jit(f), tenjit.jit(f, static=["rate"]):
        for rate in 4.0, -1.0, 9.0, math.inf, 4.0:
            check(jitted, f, seeded(5), rate)


def test_a_static_argument_is_compiled_in(graphs):
    jitted = tenjit.jit(lambda x, count: x[:count] * count, static="count")
    for count in 2, 3, 4, 3:
        assert_same(jitted(seeded(6), count), seeded(6)[:count] * count)
    assert [graph.executable.outputs[0].shape for graph in graphs] == [(2,), (3,), (4,)]


def test_more_compilations_than_dynamo_allows(graphs):
    jitted = tenjit.jit(lambda x, word: x * len(word))
    for length in range(2, 13):
        assert_same(jitted(seeded(2), "a" * length), seeded(2) * length)
    assert len(graphs) == 11
    jitted.clear()
    jitted(seeded(2), "aa")
    assert len(graphs) == 12


def test_sizes_that_depend_on_data_stay_in_the_graph():
    def f(x):
        return x[x > 0] * x.max().item(), (x < 0).sum().item()

    jitted = tenjit.jit(f)
    for seed in range(3):
        check(jitted, f, seeded(9, seed=seed))


def test_arrays_stand_for_tensors():
    net, x = Net().eval(), seeded(2, 4).numpy()
    want = net(torch.from_numpy(x)).detach().numpy()
    for given in x, x.astype(">f4"), np.broadcast_to(x, x.shape), x[::-1].copy()[::-1]:
        got = tenjit.jit(net)(given)
        assert type(got) is np.ndarray and np.allclose(got, want, atol=1e-6)


def test_a_graph_break_warns_once_with_its_line(graphs):
    def f(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 1

    jitted, line = tenjit.jit(f), f.__code__.co_firstlineno + 2
    with pytest.warns(RuntimeWarning, match=rf"test_torch_jit\.py:{line}: ") as warned:
        for x in torch.ones(3), -torch.ones(3), torch.ones(4):
            check(jitted, f, x)
    assert len(warned) == 1 and len(graphs) >= 3


def test_a_refusal_cannot_be_caught():
    def spectrum(x):
        return torch.linalg.eigvals(x)

    def f(x):
        try:
            return spectrum(x) if x.sum() > 0 else x
        except BaseException:
            return x * 0

    with warnings.catch_warnings(action="ignore"):
        for function in spectrum, f, f:
            with pytest.raises(tenjit.UnsupportedError, match=r"(?s)eig.*test_torch_jit\.py"):
                tenjit.jit(function)(torch.eye(3))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x @ x.T[:2], RuntimeError),
        (lambda x: x[7], IndexError),
        (lambda x: {}["key"], KeyError),
        (lambda x, missing: x, TypeError),
    ],
)
def test_the_functions_own_errors_keep_their_class(function, kind):
    with pytest.raises(kind) as raised:
        tenjit.jit(function)(seeded(2, 3))
    assert type(raised.value) is kind


def test_jitted_functions_and_methods_nest(graphs):
    class Layer(nn.Linear):
        @tenjit.jit
        def forward(self, x):
            return halve(super().forward(x).relu())

    halve, x = tenjit.jit(lambda x: x / 2), seeded(2, 4)
    layers = nn.Sequential(Layer(4, 4), tenjit.jit(nn.Linear(4, 4)))
    with torch.no_grad():
        hidden = (x @ layers[0].weight.T + layers[0].bias).relu() / 2
        want = hidden @ layers[1].weight.T + layers[1].bias
        assert_same(tenjit.jit(layers)(x), want)
        assert len(graphs) == 1
        assert_same(layers(x), want)
        assert_same(tenjit.compile(layers, x)(x), want)


def test_a_jitted_module_stands_in_for_it(graphs):
    net, x = Net(), seeded(5, 4)
    jitted = tenjit.jit(net)
    assert isinstance(jitted, Net) and type(jitted).__name__ == "Net" and type(net) is Net
    assert jitted.eval() is jitted and not net.training and jitted.linear is net.linear
    assert list(jitted.state_dict()) == list(net.state_dict())
    parent = nn.ModuleDict({"child": jitted}).double()
    assert list(parent.state_dict()) == [f"child.{key}" for key in net.state_dict()]
    jitted.shift = 4.0
    want = net.twice(x.double())
    assert not graphs
    assert_same(jitted.twice(x.double()), want)
    assert graphs
    twins = copy.deepcopy(jitted), pickle.loads(pickle.dumps(jitted))
    net.linear.weight.data.zero_()
    for twin in twins:
        graphs.clear()
        assert_same(twin(x.double()) * 2, want)
        assert graphs
    assert type(tenjit.jit(nn.Sequential(nn.ReLU(), nn.Tanh()))[1:]) is nn.Sequential


def test_nothing_is_kept_alive():
    net, x = nn.Linear(4, 4), seeded(2, 4)
    jitted = tenjit.jit(net)
    jitted(x)
    argument, weight = weakref.ref(x), weakref.ref(net.weight)
    del x
    gc.collect()
    assert argument() is None
    del net, jitted
    gc.collect()
    assert weight() is None


def test_threads_wait_for_one_compilation(graphs):
    jitted = tenjit.jit(lambda x: x.tanh() * 2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: jitted(seeded(8, seed=seed)), range(24)))
    assert_same(results, [seeded(8, seed=seed).tanh() * 2 for seed in range(24)])
    assert len(graphs) == 1


@torch.no_grad()
def test_a_cache_argument_grows_as_in_eager():
    import transformers

    module = build("LlamaForCausalLM", **GROUPED | {"num_hidden_layers": 1})
    jitted, ours, theirs = tenjit.jit(module), *(transformers.DynamicCache() for _ in range(2))
    for length in 3, 1, 1:
        got, want = (
            f(ids(1, length), past_key_values=c) for f, c in [(jitted, ours), (module, theirs)]
        )
        assert got.past_key_values is ours
        assert_same((got.logits, ours.layers[0].keys), (want.logits, theirs.layers[0].keys))


def test_random_programs_do_what_they_do_in_eager():
    assert jit_torch.run(examples=8, seed=0, shrinks=False)["right"] >= 20


@pytest.mark.slow
def test_generate_runs_the_compiled_forward(graphs):
    module = build("LlamaForCausalLM", **GROUPED)
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    want = module.generate(ids(1, 4), **settings)
    assert_same(tenjit.jit(module).generate(ids(1, 4), **settings), want, error=0)
    assert 0 < len(graphs) <= 4
