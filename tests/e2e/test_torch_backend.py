"""`torch.compile(backend="tenjit")`. A warning here would mean that PyTorch did the work."""

import copy

import pytest
import torch
from tenjit.jit.torch.model import TorchSignature
from torch import nn

from tests.e2e.torch_tools import assert_same, check, seeded

pytestmark = pytest.mark.filterwarnings("error:tenjit leaves")


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """The model that served each call."""
    models, call = [], TorchSignature.apply
    monkeypatch.setattr(
        TorchSignature, "apply", lambda *given: models.append(given[1]) or call(*given)
    )
    torch.compiler.reset()
    with torch.no_grad():
        yield models


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 12), nn.BatchNorm1d(12)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.norm(self.linear(x)).relu_().view(x.shape[0], 3, 4)


def test_weights_are_constants_and_a_second_batch_size_is_symbolic(ran):
    block = Block().eval()
    eager, compiled = copy.deepcopy(block), torch.compile(block, backend="tenjit")
    for batch in 2, 3, 5, 9:
        assert_same(compiled(seeded(batch, 8)), eager(seeded(batch, 8)))
    assert block.calls == 4
    assert ran[1] is ran[2] is ran[3]
    assert [len(info.shape) for info in ran[-1].inputs] == [2, 0]  # The batch and the counter.


def test_one_graph_serves_other_instances_and_new_weights(ran):
    first, second, x = nn.Linear(8, 4), nn.Linear(8, 4), seeded(2, 8)
    compiled = torch.compile(lambda layer, x: layer(x), backend="tenjit", options={"threads": 1})
    for layer in first, second, first:
        assert_same(compiled(layer, x), layer(x))
    assert ran[0] is ran[2] is not ran[1]
    first.load_state_dict(nn.Linear(8, 4).state_dict())
    assert_same(compiled(first, x), first(x))


def test_changing_numbers_and_views_across_a_graph_break(ran):
    def f(x, scale, shift):
        row, y = x[1], x * scale + shift
        torch._dynamo.graph_break()
        row.add_(y[0])
        return y

    compiled = torch.compile(f, backend="tenjit")
    for turn in range(4):
        ours, theirs = seeded(3, 4), seeded(3, 4)
        got, want = compiled(ours, turn + 0.5, turn + 2), f(theirs, turn + 0.5, turn + 2)
        assert_same((got, ours), (want, theirs))
    assert len(ran) == 8 and ran[-2] is ran[-4]


def test_gradients_and_unknown_ops_go_back_to_pytorch_with_a_warning(ran):
    layer, x = nn.Linear(4, 4), seeded(4, 4)
    with torch.enable_grad(), pytest.warns(RuntimeWarning, match="needs gradients"):
        torch.compile(layer, backend="tenjit")(x).sum().backward()
    assert_same(layer.bias.grad, torch.full((4,), 4.0))

    def f(x):
        return torch.linalg.eigvalsh(x + x.T)

    with pytest.warns(RuntimeWarning, match=r"(?s)eig.*test_torch_backend\.py"):
        check(torch.compile(f, backend="tenjit"), f, x)
    assert not ran


def test_a_misspelt_option_is_an_error():
    with pytest.raises(Exception, match="did you mean 'threads'"):
        torch.compile(torch.sin, backend="tenjit", options={"thread": 1})(seeded(2))
