"""Snapshots of torch functions, modules and exported programs: `tenjit.compile`, `.compile`."""

import dataclasses
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import tenjit
from tenjit.compiler.cache import is_cached
from tenjit.jit.torch.tensors import to_array
from tests.support.torch_tools import assert_same, check, seeded

SCALE = 2.0


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.shift = nn.Linear(4, 3), nn.BatchNorm1d(3), 0.5

    def forward(self, x):
        return self.norm(self.linear(x)) * SCALE + self.shift


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("last", torch.ones(3))

    def forward(self, x):
        self.total += x
        previous, self.last = self.last, x * 2
        return self.total + 1, previous


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    size: int


def test_a_module_compiles_once_for_every_batch_size(device):
    net = Net().eval()
    model = tenjit.compile(net, seeded(1, 4), dynamic={"x": {0: "batch"}})
    assert [(i.name, i.shape) for i in model.inputs] == [("x", ("batch", 4))]
    for batch in 1, 2, 7:
        check(model, net, x=seeded(batch, 4))
    x = seeded(4, 5).T.requires_grad_()
    check(model, net, x)
    assert_same(model.run({"x": x}), {"output": net(x)})
    assert type(model(to_array(x))) is np.ndarray
    assert len(model.profile(x)) == len(model.kernels)
    with pytest.raises(tenjit.InputError, match="'x' must be float32"):
        model(x.double())

    want = net(x)
    net.load_state_dict(Net().state_dict())
    assert_same(model(x), want)


def test_nested_arguments_and_results_keep_their_form():
    def f(batch, flip, *, weights):
        x = batch["x"].flip(0) if flip else batch["x"]
        return {"sum": x + batch["rest"][0] * weights, "none": None}, Pair(x.amin(0), x.shape[0])

    jitted = tenjit.jit(f)
    for rows in 2, 3, 4:
        batch = {"x": seeded(rows, 5), "rest": [seeded(5)]}
        want, expected = f(batch, True, weights=seeded(1))
        for compiled in jitted, jitted.compile(batch, True, weights=seeded(1)):
            got, pair = compiled(batch, True, weights=seeded(1))
            assert_same([got, vars(pair)], [want, vars(expected)])
    names = [info.name for info in jitted.compile(batch, True, weights=seeded(1)).inputs]
    assert names == ["batch.x", "batch.rest.0", "weights"]


def test_tensors_pass_without_copies():
    for dtype in torch.float32, torch.bfloat16:
        x = seeded(3, 4).to(dtype)
        assert to_array(x).ctypes.data == x.data_ptr()
    assert_same(tenjit.compile(lambda x: x + x, x.T)(x.T), x.T * 2, error=0)


def test_a_second_size_becomes_symbolic_where_the_function_allows():
    def f(x):
        return x.sum(0) if len(x.shape) > 1 and x.shape[0] > 1 else -x

    jitted = tenjit.jit(f)
    for rows in 2, 3, 9, 1:
        check(jitted, f, seeded(rows, 4))
    assert jitted.compile(seeded(3, 4)) is jitted.compile(seeded(50, 4))

    model = tenjit.compile(f, seeded(3, 4), dynamic={"x": {0: "n"}})
    for rows in 5, 1:
        check(model, f, seeded(rows, 4))
    with pytest.raises(tenjit.InputError, match="n"):
        model.run({"x": seeded(1, 4)})
    with pytest.raises(tenjit.UnsupportedError, match="only for n = 3"):
        tenjit.compile(lambda x: sum(x), seeded(3, 4), dynamic={"x": {0: "n"}})


def test_a_float_is_a_value_at_run_time_unless_python_needs_it():
    def f(x, ids, rate):
        assert isinstance(rate, float)
        return x * (1 - rate) + rate, ids * rate, rate * x.sum(), rate / 2

    model = tenjit.compile(f, *(args := (seeded(5), torch.arange(3))), 1.0)
    for rate in 0.25, -3.0:
        check(model, f, *args, rate)

    def fills(ids, value):
        return ids.masked_fill(ids > 0, value), torch.full((2,), value, dtype=torch.float64)

    args = torch.arange(2), 123456789.0
    assert_same(tenjit.compile(fills, *args)(*args), fills(*args), error=0)

    def g(x, rate):
        return x / math.sqrt(rate) if rate > 0 else x

    model = tenjit.compile(g, seeded(5), 4.0)
    check(model, g, seeded(5), 4.0)
    with pytest.raises(tenjit.InputError, match=r"compiled for rate = 4\.0"):
        model(seeded(5), -1.0)


def test_each_snapshot_is_of_the_module_as_it_is_then(monkeypatch):
    net, x = Net().eval(), seeded(6, 4)
    jitted = tenjit.jit(net)
    first, want = jitted.compile(x), net(x)
    assert [info.name for info in first.inputs] == ["x"] and jitted.compile(x) is first
    for change in (
        lambda: net.linear.weight.data.mul_(2),
        lambda: monkeypatch.setitem(globals(), "SCALE", -1.0),
    ):
        change()
        check(jitted.compile(x), net, x)
    assert_same(first(x), want)


def test_a_size_of_one_is_refused_once_the_weights_have_changed():
    layer = nn.Linear(4, 4)

    def f(x):
        return layer(x) if len(x.shape) > 1 and x.shape[0] > 1 else -layer(x)

    model = tenjit.compile(f, seeded(3, 4), dynamic={"x": {0: "n"}})
    layer.weight.data.zero_()
    with pytest.raises(tenjit.InputError, match="n"):
        model(seeded(1, 4))


def test_a_snapshot_under_autocast_casts():
    net, x = (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.Linear(3, 2)),
        seeded(2, 4, 3, 3),
    )
    with torch.autocast("cpu"):
        model, want = tenjit.compile(net, x), net(x)
    assert_same(model(x), want, error=0.02)


def test_a_result_goes_to_the_device_that_the_function_names():
    assert tenjit.compile(lambda x: (x + 1).to("meta"), seeded(3))(seeded(3)).is_meta


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_treats_its_masks_as_eager_inference_does():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, forward = nn.TransformerEncoder(layer, 1).eval(), nn.TransformerEncoder.forward
    x, padding = seeded(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    model = tenjit.compile(encoder, x, None, padding)
    for each in padding, padding.flip(1):  # Eager gives zeros only for padding at the end.
        assert_same(model(x, None, each), encoder(x, None, each))
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    model = tenjit.compile(encoder, x, causal)
    for each in causal, causal.T:
        assert_same(model(x, each), encoder(x, each))
    assert nn.TransformerEncoder.forward is forward


@pytest.mark.parametrize("way", ["jit", "compile", "export"])
def test_buffers_are_written_back(way):
    module, eager, x = Counter(), Counter(), seeded(3)
    if way == "export":
        module, eager = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        x = seeded(5, 3)
        module = torch.export.export(module, (x,))
    model = tenjit.jit(module) if way == "jit" else tenjit.compile(module, *[x][: way != "export"])
    for scale in 1, 2, 3:
        assert_same(model(x * scale), eager(x * scale))
    state = module.state_dict if way == "export" else module.state_dict()
    assert_same({k: x.detach() for k, x in state.items()}, dict(eager.state_dict()))


def test_arguments_are_written_back():
    def f(x, y):
        x[1:] += y[:-1] * 2
        return x, y + 0

    x, y = seeded(4), seeded(4, seed=1)
    for pick in lambda a, b: (a, b), lambda a, b: (a, a), lambda a, b: (a[::2], b[:2]):
        ours, theirs = pick(x.clone(), y.clone()), pick(x.clone(), y.clone())
        got = tenjit.compile(f, *ours)(*ours)
        assert got[0] is ours[0]
        assert_same((got, ours), (f(*theirs), theirs))
    with pytest.raises(tenjit.UnsupportedError, match="overlaps"):
        tenjit.compile(f, x[:3], x[1:])


def test_what_cannot_be_traced_names_the_line(capfd):
    def branches(x):
        return x if x.sum() > 0 else -x

    def leaves_torch(x):
        return np.sin(x.numpy())

    def lacks_an_op(x):
        return torch.linalg.eigvals(x)

    for function, advice in (
        (branches, "torch.where"),
        (leaves_torch, "not NumPy's"),
        (lacks_an_op, "eig"),
    ):
        with pytest.raises(tenjit.UnsupportedError, match=advice) as raised:
            tenjit.compile(function, seeded(3, 3))
        assert f"{__file__}:{function.__code__.co_firstlineno + 1}" in str(raised.value)

    kept = {}
    with pytest.raises(tenjit.UnsupportedError, match="keeps a traced value"):
        tenjit.compile(lambda x: kept.update(x=x + 1), seeded(3))
    assert not kept and not capfd.readouterr().err


def test_a_snapshot_leaves_no_fake_tensor_behind():
    import transformers

    class Cell(nn.Module):
        table = None

        def forward(self, x, keeps):
            self.table = torch.arange(3.0) if self.table is None else self.table
            if keeps:
                self.last = self.last + x
            return x + self.table

    cell, cache = Cell(), transformers.DynamicCache()
    cell.last = last = torch.zeros(3)
    model = tenjit.compile(cell, seeded(3), False)
    with pytest.raises(tenjit.UnsupportedError, match="keeps a traced value"):
        tenjit.compile(cell, seeded(3), True)
    assert cell.table is None and cell.last is last
    check(model, cell, seeded(3), False)
    with pytest.raises(tenjit.UnsupportedError, match="keeps a traced value"):
        tenjit.compile(lambda x, cache: cache.update(x, x, 0), seeded(1, 1, 1, 2), cache)
    assert not cache.layers


def test_an_exported_program_and_its_file(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x, *, extra):
            return {"y": super().forward(x) * extra["scale"], "n": x.shape[0]}

    net, extra = Scaled(4, 3), {"scale": seeded(3)}
    shapes = {"x": {0: Dim("batch", max=8)}, "extra": {"scale": None}}
    program = torch.export.export(net, (seeded(2, 4),), {"extra": extra}, dynamic_shapes=shapes)
    torch.export.save(program, path := tmp_path / "net.pt2")
    assert tenjit.compile(program, dims={"batch": 5}).inputs[0].shape == (5, 4)
    model = tenjit.compile(path)
    for batch in 1, 8:
        check(model, net, seeded(batch, 4), extra=extra)
    with pytest.raises(tenjit.InputError, match="at most 8"):
        model(seeded(9, 4), extra)
    assert is_cached(tenjit.compile(path))

    path.write_bytes(b"no archive")
    with pytest.raises(tenjit.Error, match=r"net\.pt2: torch cannot load"):
        tenjit.compile(path)


@pytest.mark.slow
def test_the_command_line_runs_a_pt2_file(tmp_path):
    net, x = Net().eval(), seeded(2, 4)
    torch.export.save(torch.export.export(net, (x,)), tmp_path / "net.pt2")
    np.save(tmp_path / "x.npy", x.numpy())
    command = [sys.executable, "-m", "tenjit.cli", "run", "net.pt2", "-i", "x=x.npy", "-o", "y.npz"]
    printed = subprocess.check_output([*command, "--json"], cwd=tmp_path)
    assert json.loads(printed)["outputs"]["output"]["shape"] == [2, 3]
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npz")["output"]), net(x))
