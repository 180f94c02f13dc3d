"""AOTAutograd's graphs against eager PyTorch: what OpInfo's samples do not reach."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.utils.checkpoint import checkpoint

import tenjit
from tenjit.compiler import driver
from tenjit.dialect import composites
from tests.support.torch_gradients import check_gradients
from tests.support.torch_tools import assert_same, check, seeded

#: A graph break, or a graph that is left to PyTorch, gives a warning.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")
slow = pytest.mark.slow
NAN = float("nan")


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """A copy of each graph as it was imported."""
    found, compile_ = [], driver.compile_graph
    monkeypatch.setattr(
        driver, "compile_graph", lambda g, *rest: found.append(g.copy()) or compile_(g, *rest)
    )
    return found


def leaf(*shape, seed=0):
    return seeded(*shape, seed=seed).requires_grad_()


def check_both(compiled, eager, *args, **kwargs):
    with torch.no_grad():
        check(compiled, eager, *args, **kwargs)
    check_gradients(compiled, eager, *args, **kwargs)


def through_the_back_end(module):
    torch.compiler.reset()  # torch's own modules share one frame, and its limit of 8 compilations.
    return torch.compile(module, backend="tenjit", fullgraph=True)


@pytest.mark.parametrize("gradients", [False, True])
def test_composites_stay_whole(graphs, gradients):
    def f(x):
        x = F.gelu(F.layer_norm(x, [8])).softmax(-1)
        x = F.scaled_dot_product_attention(x, x, x[..., :4], is_causal=True)
        return F.interpolate(x, scale_factor=2)

    with torch.set_grad_enabled(gradients):
        check(tenjit.jit(f), f, leaf(2, 5, 8))
    kinds = {type(x.op) for x in graphs[0].tensors()}
    assert {composites.Gelu, composites.LayerNorm, composites.Softmax, composites.Attention} < kinds
    assert "gather" not in str(graphs[0])


def test_attention_with_shared_heads_a_learnt_bias_and_a_query_that_sees_nothing():
    keep = torch.rand(5, 7) > 0.3
    keep[2] = False

    def f(q, k, bias):
        masks = {"attn_mask": keep}, {"attn_mask": bias}, {"is_causal": True, "scale": 0.3}
        return [F.scaled_dot_product_attention(q, k, k, enable_gqa=True, **m) for m in masks]

    check_gradients(tenjit.jit(f), f, leaf(2, 4, 5, 8), leaf(2, 2, 7, 8), leaf(4, 1, 7))


def test_a_mask_does_not_hide_a_nan():
    q, k, keep = seeded(1, 1, 3, 4), seeded(1, 1, 5, 4), torch.ones(3, 5, dtype=torch.bool)
    q[..., 0, 0], keep[1] = NAN, False
    got = tenjit.jit(lambda *given: F.scaled_dot_product_attention(*given))(q, k, k, keep)
    torch.testing.assert_close(got, F.scaled_dot_product_attention(q, k, k, keep), equal_nan=True)


def test_the_flash_kernel_itself():
    def f(q, k):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, k, 0.0, True)

    check_gradients(tenjit.jit(f), f, leaf(2, 2, 5, 8), leaf(2, 2, 5, 8, seed=1))


def test_dropout_in_attention_drops_the_same_weights_in_both_passes():
    q, v = seeded(1, 2, 6, 6), torch.eye(6).repeat(1, 2, 1, 1).requires_grad_()
    weights = tenjit.jit(lambda q, v: F.scaled_dot_product_attention(q, q, v, dropout_p=0.5))(q, v)
    assert 0.2 < (weights == 0).float().mean() < 0.8
    assert_same(torch.autograd.grad(weights, v, q)[0], weights.detach().mT @ q)


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(
            lambda: nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True, proj_size=2), marks=slow
        ),
        lambda: nn.GRU(3, 4, bias=False),
        pytest.param(lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True), marks=slow),
    ],
)
def test_recurrent_layers_are_loops_in_both_passes(layer, graphs):
    layer = layer()
    check_gradients(tenjit.jit(layer), layer, leaf(4, 6, 3))
    assert ["scf.while" in str(graph) for graph in graphs] == [True, True]


@slow
@pytest.mark.parametrize("layer", [nn.GRU, nn.RNN, lambda *sizes: nn.LSTM(*sizes, proj_size=2)])
def test_recurrent_layers_under_autocast(layer):
    layer = layer(3, 4)
    with torch.autocast("cpu"):
        check_gradients(tenjit.jit(layer), layer, leaf(4, 2, 3), error=3e-2)


@slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_graph_with_our_own_ops_can_be_left_to_pytorch(kind):
    layer = kind(3, 4, bidirectional=True)

    def f(x):
        y = layer(x)[0]
        return F.scaled_dot_product_attention(y, y, y).digamma()

    with torch._dynamo.config.patch(allow_rnn=True), pytest.warns(RuntimeWarning, match="gamma"):
        check_gradients(through_the_back_end(f), f, leaf(4, 2, 3), error=1e-3)


def test_windows_with_symbolic_sizes():
    layers = nn.Sequential(
        nn.Conv2d(4, 6, 3, 2, 1, groups=2),
        nn.MaxPool2d(3, 2, 1),
        nn.ConvTranspose2d(6, 4, 3, 2, 1, 1),
        nn.AvgPool2d(2, 1, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )
    jitted = tenjit.jit(layers, dynamic={"input": {0: "batch", 2: "height"}})
    for batch, height in (2, 14), (3, 17):
        check_gradients(jitted, layers, leaf(batch, 4, height, 11))


@torch.no_grad()
def test_a_weight_of_a_transposed_convolution_that_becomes_infinite(device):
    layer, x = nn.ConvTranspose2d(4, 2, 4, 2, 1), seeded(2, 4, 5, 5)
    jitted = tenjit.jit(layer)
    for value in 1, torch.inf:
        layer.weight[1, 0, 0, 3] = value
        assert_same(jitted(x).nan_to_num(9, 9, 9), layer(x).nan_to_num(9, 9, 9))


@slow
def test_filters_steps_and_scaled_sizes_that_change():
    def f(x, w, step):
        y = F.conv1d(x, w, stride=step)[..., ::step]
        return [F.interpolate(y, scale_factor=factor) * 2 for factor in (0.5, 1.7)]

    jitted = tenjit.jit(f)
    for length, window, step in (20, 2, 2), (31, 3, 3), (40, 3, 3):
        check_both(jitted, f, leaf(1, 2, length), leaf(3, 2, window), step)


PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(5)
MASKS = {
    "padded": {"src_key_padding_mask": PADDING},
    "padded in front": {"src_key_padding_mask": PADDING.flip(1)},
    "causal and padded": {"mask": CAUSAL, "src_key_padding_mask": PADDING},
    "biased": {"mask": seeded(5, 5).triu(1)},
    "none": {},
}


@pytest.mark.crossed
@pytest.mark.parametrize("compile_", [tenjit.jit, through_the_back_end])
@pytest.mark.parametrize(
    "masks", [pytest.param(masks, marks=[slow] * (masks != "padded")) for masks in MASKS]
)
def test_an_encoder_in_inference(compile_, masks):
    """Eager's fast path gives zeros for padding at the end, and takes any bias as a mask."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval()
    with torch.no_grad():
        check(compile_(encoder), encoder, seeded(2, 5, 8), **MASKS[masks])


@slow
@pytest.mark.parametrize("compile_", [tenjit.jit, through_the_back_end])
@pytest.mark.parametrize("training", [False, True])
def test_torchs_transformer_modules(compile_, training):
    x, settings = leaf(2, 5, 8), {"dropout": 0.0, "batch_first": True}
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", norm_first=True, **settings)
    plain = nn.TransformerEncoderLayer(8, 2, 16, **settings)
    both = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING, "tgt_mask": CAUSAL}
    for module, args, kwargs in [
        (layer, (x, CAUSAL, PADDING), {}),
        (nn.TransformerEncoder(plain, 1, mask_check=False), (x, None, PADDING.roll(-1, 1)), {}),
        (nn.MultiheadAttention(8, 2, **settings), (x, x, x, PADDING), {}),
        (nn.MultiheadAttention(8, 2), (x, leaf(2, 5, 8, seed=2), x, None, False), {}),
        (nn.Transformer(8, 2, 1, 1, 16, **settings), (x, leaf(2, 5, 8, seed=1)), both),
    ]:
        check_both(compile_(module.train(training)), module, *args, **kwargs)


def test_the_fused_attention_layer_itself():
    layer = nn.MultiheadAttention(8, 2)
    parameters = [seeded(*p.shape) / 3 for p in layer.parameters()]

    def f(x):
        attend = torch._native_multi_head_attention
        return attend(x, x, x, 8, 2, *parameters, PADDING, True, False, 1)

    check(tenjit.jit(f), f, seeded(2, 5, 8))


def test_autocast_with_norms_of_mixed_types():
    layers = nn.Sequential(
        nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), nn.Linear(6, 8), nn.LayerNorm(8), nn.GroupNorm(2, 6)
    )
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.autocast("cpu"), torch.no_grad():
        for module, x in (layers, seeded(3, 4, 8)), (encoder, seeded(2, 5, 8)):
            assert_same(tenjit.jit(module)(x), module(x), 2e-2)


def _loop(x):
    start = torch.zeros((), dtype=torch.int64), x.clone()
    return while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin()), start)[1]


@slow
@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x, (x,)),
        lambda x: scan(lambda c, row: (c + row.sin(), c * row), torch.ones(3), x),
        lambda x: map_rows(lambda row: row.sin() * row, x),
        _loop,
        lambda x: checkpoint(lambda x: (x @ x.T).tanh(), x, use_reentrant=False) * 2,
        lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.flip(0)), 3),
    ],
)
def test_control_flow_checkpoints_and_transforms(f):
    check_both(tenjit.jit(f), f, leaf(4, 3))


def test_a_checkpoint_does_not_draw_again():
    x = torch.ones(50, requires_grad=True)
    y = tenjit.jit(lambda x: checkpoint(F.dropout, x, use_reentrant=False))(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y.detach())


def test_cumprod_has_a_gradient_of_one_size_whatever_the_length(graphs):
    def f(x):
        return x.cumprod(1)

    x = 1 + seeded(3, 200) / 10
    x[1, 50], x[2, 20:22] = 0, 0
    check_gradients(tenjit.jit(f), f, x.requires_grad_())
    assert len(graphs[1].tensors()) < 100


def test_the_gradient_of_a_complex_cumprod():
    def f(x):
        return torch.view_as_real(torch.view_as_complex(x * 1).cumprod(1))

    x = seeded(2, 5, 2)
    x[1, 2] = 0
    check_gradients(tenjit.jit(f), f, x.requires_grad_())


def test_the_inverse_of_a_batch_of_one():
    x = seeded(1, 1, 3, 3)
    assert_same(tenjit.jit(lambda x: torch.linalg.inv(x))(x), torch.linalg.inv(x))


def test_an_idle_dropout_hands_back_its_argument():
    def f(x):
        y = x + 1
        F.dropout(y, training=False).mul_(2)
        return y

    check(tenjit.jit(f), f, seeded(3))


def test_a_tensor_made_in_the_function():
    def f(x):
        return x[[0, 0, 2]] * torch.tensor([1.0, 2.0])

    check_both(tenjit.jit(f), f, leaf(3, 2))


#: A function, an argument that it takes, and some for which it raises.
CHECKED = {
    "floor_divide": (lambda y: 7 // y, [2, -3], [2, 0]),
    "remainder": (lambda y: torch.tensor([4, 5]) % y, [2, -3], [0, 1]),
    "fmod": (lambda y: y.fmod(y), [2, -3], [0, 1]),
    "div": (lambda y: torch.div(y + 9, y, rounding_mode="trunc"), [2, -3], [0, 1]),
    "multinomial": (
        lambda p: torch.multinomial(p, 1),
        *([0.0, 1.0], [NAN, 1.0], [-1.0, 2.0], [0.0, 0.0], [torch.inf, 1.0]),
    ),
    "bernoulli": (torch.bernoulli, [0.0, 1.0], [1.5, 0.0], [NAN, 0.0]),
    "normal": (lambda s: torch.normal(s + 1, s), [0.0, 0.0], [1.0, -1.0]),
    "one_hot": (lambda i: F.one_hot(i, 3), [0, 2], [0, 3], [-1, 0]),
    "cross_entropy": (lambda i: F.cross_entropy(torch.eye(3)[:2], i), [2, -100], [3, 0], [-1, 0]),
    "binary_cross_entropy": (lambda p: F.binary_cross_entropy(p, p * 0), [0.2, 0.5], [0.2, 1.5]),
    "embedding": (lambda i: F.embedding(i, torch.eye(3)), [2, 0], [-1, 0], [3, 0]),
    "embedding_bag": (
        lambda i: F.embedding_bag(torch.arange(3), torch.eye(3), i),
        *([0, 2], [1, 2], [0, 4]),
    ),
    "index_add": (lambda i: torch.ones(3).index_add(0, i, torch.ones(2)), [2, 2], [-1, 0]),
    "index_copy": (lambda i: torch.zeros(3).index_copy(0, i, torch.ones(2)), [2, 0], [-1, 0]),
    "repeat_interleave": (lambda n: n.repeat_interleave(n, output_size=3), [1, 2], [2, 2]),
    "histc": (lambda x: x.histc(2), [1.0, 2.0], [1.0, torch.inf]),
    "inv": (lambda d: torch.linalg.inv(d.diag()), [1.0, 2.0], [1.0, 0.0]),
    "solve": (lambda d: torch.linalg.solve(d.diag(), d), [1.0, 2.0], [1.0, 0.0]),
    "cholesky": (lambda d: torch.linalg.cholesky(d.diag()), [1.0, 2.0], [1.0, -1.0]),
}


@pytest.mark.parametrize("name", CHECKED)
def test_what_raises_in_eager_raises(name):
    f, good, *bad = CHECKED[name]
    jitted = tenjit.jit(lambda x: f(x))
    check(jitted, f, torch.tensor(good))
    for values in bad:
        with pytest.raises((RuntimeError, IndexError)):
            f(torch.tensor(values))
        with pytest.raises(tenjit.InputError):
            jitted(torch.tensor(values))


def test_constants_and_sizes_are_not_checked_by_a_kernel(graphs):
    def f(x):
        return x // 3 + x % x.shape[0], F.dropout(x * 0.0, 0.3), torch.normal(x * 1.0, 0.0)

    check(tenjit.jit(f, dynamic={"x": {0: "n"}}), f, torch.arange(-4, 5))
    assert "tj.bind" not in str(graphs[0])


@pytest.mark.slow
def test_eigenvectors_and_singular_vectors_with_their_gradients():
    def f(x):
        values, vectors = torch.linalg.eigh(x @ x.mT, "U")
        u, s, vh = torch.linalg.svd(x, full_matrices=False)
        return (vectors * values[..., None, :].sqrt()) @ vectors.mT, u @ vh, s

    check_gradients(tenjit.jit(f), f, leaf(2, 3, 5))
