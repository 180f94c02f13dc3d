"""What training saves and computes again, and that the gradients stay eager's."""

import copy
import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tenjit
from benchmarks import training
from tenjit.codegen.host.thread_pool import PoolState
from tenjit.jit.torch import saved_tensors, stages
from tests.support.torch_gradients import check_gradients
from tests.support.torch_tools import assert_same, compiled_graphs, seeded

pytestmark = pytest.mark.filterwarnings("error:tenjit leaves", "error:.*runs as plain Python")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    return compiled_graphs(monkeypatch)


@pytest.fixture
def all_is_large(monkeypatch):
    monkeypatch.setattr(saved_tensors, "LEAST_BYTES", 256)
    monkeypatch.setattr(stages, "LEAST_GAIN", 64)


def saved_by(function, *arguments):
    """The result, and the tensors that the call saves for its backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return function(*arguments), saved


def test_activations_norms_and_masks_are_not_saved():
    net = nn.Sequential(nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.25), nn.Linear(32, 32, False))
    nn.init.eye_(net[3].weight)
    x = seeded(1024, 32).requires_grad_()
    y, saved = saved_by(tenjit.jit(net), x)
    assert [each.data_ptr() for each in saved if each.numel() >= x.numel()] == [x.data_ptr()]
    kept = y != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    want, leaves = net[3](net[:2](x) * kept / 0.75), [x, *net.parameters()]
    assert_same(
        *(torch.autograd.grad(each, leaves, seeded(1024, 32, seed=1)) for each in (y, want))
    )


def test_an_argument_that_eager_mode_does_not_save_may_change(all_is_large):
    x, shift = seeded(64, 32).requires_grad_(), seeded(32)
    want = torch.autograd.grad((x * x + shift).sin().sum(), x)
    y = tenjit.jit(lambda x, shift: (x * x + shift).sin())(x, shift)
    shift.zero_()
    assert_same(torch.autograd.grad(y.sum(), x), want)


@pytest.mark.filterwarnings("ignore:tenjit leaves")
def test_pytorch_computes_the_same_mask_again(all_is_large):
    """tenjit has no `eigvalsh`, so PyTorch runs the forward graph, and tenjit the backward one."""
    compiled = torch.compile(
        lambda x, m: (F.dropout(x), torch.linalg.eigvalsh(m)), backend="tenjit"
    )
    y, _ = compiled(x := torch.ones(4096, requires_grad=True), torch.eye(2))
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach(), error=0)


def test_attention_with_dropout_saves_no_scores(all_is_large):
    q, k = seeded(1, 4, 48, 8).requires_grad_(), seeded(1, 2, 48, 8, seed=1).requires_grad_()

    def attend(q, k, v, p=0.5):
        return F.scaled_dot_product_attention(q, k, v, None, p, True, enable_gqa=True)

    compiled = tenjit.jit(attend)
    torch.manual_seed(1)
    y, saved = saved_by(compiled, q, k, k * 2)
    assert max(each.numel() for each in saved) == q.numel()
    # Values of a single feature for each key show which weights the same seed keeps.
    eye, shown = torch.eye(48).expand(1, 2, 48, 48).clone().requires_grad_(), []
    for part in eye.split(8, -1):
        torch.manual_seed(1)
        shown.append(compiled(q, k, part.contiguous()))
    want = attend(q, k, eye, 0.0) * (torch.cat(shown, -1) != 0) * 2 @ k.repeat_interleave(2, 1) * 2
    assert_same(y, want)
    assert_same(*(torch.autograd.grad(each, [q, k], seeded(*y.shape)) for each in (y, want)))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_backward_pass_in_stages(graphs, all_is_large, dynamic):
    layers = [nn.Conv2d(2, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    net = nn.Sequential(*layers, nn.Conv2d(4, 8, 1), nn.Tanh(), nn.Linear(4, 64))
    compiled = torch.compile(net, backend="tenjit", dynamic=dynamic)
    for batch in [3, 5] if dynamic else [3]:
        check_gradients(compiled, net, seeded(batch, 2, 8, 8).requires_grad_())
    assert len(graphs) > 2
    loss = compiled(seeded(3, 2, 8, 8).requires_grad_()).sum()
    twice = [torch.autograd.grad(loss, net[0].weight, retain_graph=True) for _ in range(2)]
    assert_same(*twice, error=0)


def test_training_runs_on_torchs_threads(graphs, monkeypatch):
    monkeypatch.delenv("TENJIT_NUM_THREADS", raising=False)
    net, before = nn.Linear(256, 256), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check_gradients(tenjit.jit(net), net, seeded(512, 256))
    finally:
        torch.set_num_threads(before)
    states = [(ctypes.c_int64 * 6).from_address(graph.executable._pool) for graph in graphs]
    assert [(x[PoolState.WORKERS], x[PoolState.JOINED]) for x in states] == [(0, 3)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
def test_a_step_needs_no_more_memory_than_in_eager_mode(name):
    module, batch = training.WORKLOADS[name]()
    ours, eager = (training.stepper(module, batch, compiler) for compiler in ("tenjit", None))
    assert ours() == pytest.approx(eager(), 0.1)
    assert training.peak_bytes(ours) <= training.peak_bytes(eager)


@pytest.mark.slow
def test_fine_tuning_minilm_follows_eager_mode():
    import transformers

    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    eager = transformers.AutoModelForSequenceClassification.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", **no_dropout
    ).train()
    ours, losses = copy.deepcopy(eager), []
    tokens, labels = torch.randint(1000, 3000, (4, 32)), torch.tensor([0, 1, 1, 0])
    mask = torch.arange(32) < torch.tensor([[32], [9], [20], [27]])
    for call, net in (torch.compile(ours, backend="tenjit"), ours), (eager, eager):
        optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True)
        for _ in range(8):
            optimizer.zero_grad()
            (
                loss := call(input_ids=tokens, attention_mask=mask.long(), labels=labels).loss
            ).backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[:8] == pytest.approx(losses[8:], 1e-3)
    assert losses[7] < 0.8 * losses[0]
