"""The importer of exported programs, against eager PyTorch: what OpInfo's samples do not reach."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim
from torch.utils import _pytree as pytree

import tenjit
from tenjit.dialect import composites
from tenjit.dialect.interpreter import interpret
from tenjit.frontends.torch import from_export
from tenjit.frontends.torch.from_export import import_program
from tenjit.frontends.torch.values import to_array

ANY = Dim.DYNAMIC


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def export(function, *args, dynamic=None):
    return torch.export.export(Function(function), args, dynamic_shapes=dynamic and (dynamic,))


def run(imported, *args):
    arrays = [to_array(torch.as_tensor(args[number])) for number in imported.inputs]
    results = interpret(imported.graph, arrays)
    return [o.constant if o.number is None else results[o.number] for o in imported.outputs]


def check(function, *calls, dynamic=None, tolerance=1e-5):
    """Export at the first call's arguments, and compare at all."""
    imported = import_program(export(function, *calls[0], dynamic=dynamic))
    for args in calls:
        expected = pytree.tree_leaves(function(*args))
        for actual, wanted in zip(run(imported, *args), expected, strict=True):
            if isinstance(wanted, torch.Tensor):
                wanted = to_array(wanted)
                assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            actual, wanted = np.asarray(actual, complex), np.asarray(wanted, complex)
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance)
    return imported


def ops_of(imported, kind):
    return [tensor.op for tensor in imported.graph.tensors() if isinstance(tensor.op, kind)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_arithmetic_on_sizes_holds_down_to_one():
    def function(x):
        n, m = x.shape
        return (
            x.reshape(n * m)[1:],
            x[:, -2:].sum(1),
            x / m**0.5 + n // 2 - (-n) % 3,
            torch.arange(n, 0, -2),
            torch.full((torch.sym_max(n, m), 2), n / m),
            x.repeat(2, n).roll(n, 1).flip(0),
            F.pad(x, (0, -m % 4), value=7),
            F.interpolate(x[None], size=2 * m + 1, mode="linear"),
            n * m,
            n > m + 3,
        )

    calls = [(torch.randn(shape),) for shape in [(5, 7), (9, 2), (1, 1), (3, 1)]]
    imported = check(function, *calls, dynamic=({0: ANY, 1: ANY},))
    assert [output.python_type for output in imported.outputs[-2:]] == [int, bool]


def test_derived_dimensions_and_ranges_are_required():
    n = Dim("n", min=3, max=9)
    calls = [(torch.randn(2 * k), torch.randn(k + 1)) for k in (4, 7)]
    imported = check(lambda a, b: a[::2] + b[1:], *calls, dynamic=({0: 2 * n}, {0: n + 1}))
    for a, b, message in (9, 5, "must have the shape"), (4, 3, "least 3"), (20, 11, "most 9"):
        with pytest.raises(tenjit.InputError, match=message):
            run(imported, torch.randn(a), torch.randn(b))


def test_labels_name_sizes_and_pin_them():
    program = export(lambda x: x.flatten(), torch.randn(3, 4), dynamic=({0: ANY, 1: ANY},))
    labels = {"args_0": {0: "batch", 1: "seq"}}
    assert str(import_program(program, labels, {"seq": 5}).graph.outputs[0].type) == (
        "float32[batch*5]"
    )
    with pytest.raises(tenjit.Error, match="no dimension 'time' to pin; the inputs have 'batch'"):
        import_program(program, labels, {"time": 5})


def test_an_int_may_be_an_input():
    x = torch.randn(8)
    check(lambda x, n: x.repeat(n) * n, (x, 3), (x, 5), dynamic=(None, ANY))


def test_sizes_that_depend_on_the_data():
    def function(x, counts):
        n = (x > 0).sum().item()
        torch._check(n >= 0)
        scale = x.max().item()
        return (
            x[x > 0] * 2,
            x.nonzero(),
            torch.ones(n) * scale,
            x.masked_select(x < 0).sum(),
            x[0].repeat_interleave(counts),
            counts.unique(return_counts=True),
            n - 20,
        )

    counts = torch.tensor([2, 0, 2, 1])
    check(function, (torch.randn(3, 4), counts), (torch.zeros(3, 4), counts * 0))


def test_unique_keeps_each_nan():
    x = torch.tensor([torch.nan, 1, torch.nan, 0, 1])
    rows = torch.tensor([[0, 1], [0, 1], [1, torch.nan], [2, 0]])
    check(lambda x: x.unique(return_counts=True), (x,))
    check(lambda x: x.unique(return_counts=True, dim=0), (rows[[0, 1, 2, 2, 3]],))


def test_a_run_time_assertion_fails_the_call():
    def function(x):
        n = x.item()
        torch._check(n < 5)
        return x + n

    imported = check(function, (torch.tensor(3),), (torch.tensor(-8),))
    with pytest.raises(tenjit.InputError, match="assertion failed"):
        run(imported, torch.tensor(5))


def test_control_flow():
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x.shape[0], (x,))
        start = torch.zeros((), dtype=torch.int64), y.abs() + 0.5
        doubled = while_loop(lambda i, y: y.sum() < 99, lambda i, y: (i + 1, y * 2), start)
        return doubled, scan(lambda c, row: (c + row, c * row), torch.ones(3), x)

    calls = (torch.rand(4, 3),), (-torch.rand(6, 3),)
    imported = import_program(export(function, *calls[0], dynamic=({0: ANY},)))
    for (x,) in calls:
        y, iterations = (x.sin() if x.sum() > 0 else x * len(x)).abs() + 0.5, 0
        while y.sum() < 99:
            y, iterations = y * 2, iterations + 1
        sums = 1 + x.cumsum(0)
        for actual, expected in zip(run(imported, x), (iterations, y, sums[-1], (sums - x) * x)):
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


def test_grad_mode_and_autocast():
    def function(x):
        with torch.no_grad():
            y = x + 1
        with torch.autocast("cpu", torch.bfloat16):
            z = y @ y
            with torch.autocast("cpu", enabled=False):
                return z, y @ y

    check(function, (torch.randn(4, 4),), tolerance=1e-2)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True, proj_size=2),
        lambda: nn.GRU(3, 4, 2, bias=False),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
    ],
)
def test_recurrent_layers_are_loops(layer):
    imported = check(layer().eval(), (torch.randn(4, 4, 3),))
    assert "scf.while" in str(imported.graph)


def test_attention_stays_whole():
    def function(q, k, keep):
        bias = torch.zeros(keep.shape).masked_fill(~keep, -torch.inf)
        return [
            F.scaled_dot_product_attention(q, k, k, enable_gqa=True, **options)
            for options in ({"attn_mask": keep}, {"attn_mask": bias}, {"is_causal": True})
        ]

    keep = torch.rand(5, 7) > 0.3
    keep[2] = False
    imported = check(function, (torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), keep))
    assert len(ops_of(imported, composites.Attention)) == 3


def test_a_plain_network_is_not_traced_again_and_shares_its_weights():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.LayerNorm(32)).eval()
    program = export(model, x := torch.randn(2, 3, 6, 6))
    assert from_export.decompose(program) is program
    weights = check(model, (x,)).graph.weights.values()
    assert any(np.shares_memory(weight, to_array(model[0].weight)) for weight in weights)


def test_a_change_in_place_shows_through_every_alias():
    def function(x):
        y = x + 1
        same, row = F.dropout(y, training=False), y.t()[1]
        same.mul_(2)
        y.as_strided((2, 2), (1, 4), 1).neg_()
        y[::2, 1:] += 1
        y[y > 3] = 0
        return y, row, y.t()[1:].as_strided((2, 3), (2, 1))

    check(function, (torch.randn(3, 4),))


def test_buffers_and_inputs_that_change_become_updates():
    norm = nn.BatchNorm1d(3).train()
    x = torch.randn(5, 3)
    imported = import_program(export(nn.Sequential(nn.ReLU(inplace=True), norm), x.clone()))
    state = {0: x} | {f"function.1.{name}": buffer for name, buffer in norm.named_buffers()}
    results = interpret(imported.graph, [to_array(state[name]).copy() for name in imported.inputs])
    np.testing.assert_allclose(results[0], norm(x.relu_()).detach(), 1e-5, 1e-5)
    assert len(imported.updates) == 4
    for changed, result in imported.updates:
        np.testing.assert_allclose(results[result], state[imported.inputs[changed]], 1e-5)


def test_resampling_rounds_as_pytorch_does():
    def function(x):
        modes = "nearest", "nearest-exact", "bilinear", "bicubic"
        ways = {"size": (46, 82)}, {"scale_factor": 1.05}, {"scale_factor": (2.1, 2)}
        return [F.interpolate(x, mode=mode, **way) for mode in modes for way in ways]

    check(function, (torch.randn(1, 2, 14, 2),), tolerance=1e-4)


@pytest.mark.parametrize("size", [(3, 3), (4, 7), (7, 29)])
def test_a_nan_stays_under_the_filter_of_an_antialiased_resize(size):
    def function(x):
        return F.interpolate(x, size, mode="bilinear", antialias=True).nan_to_num(9)

    x = torch.randn(1, 200, 10, 20)
    x.view(200, 200).fill_diagonal_(torch.nan)
    check(function, (x,), tolerance=1e-4)


@pytest.mark.parametrize(
    "way", [{}, {"stride": 2, "padding": 1}, {"stride": 3}, {"stride": 5, "dilation": 2}]
)
def test_an_infinite_weight_of_a_transposed_convolution_reaches_only_its_results(way):
    w, finite = torch.randn(2, 4, 2, 3, 3)
    w[1, 0, 0, 2] = torch.inf

    def function(x, *inputs):
        results = (F.conv_transpose2d(x, each, **way) for each in (w, w * 2, *inputs))
        return [y.nan_to_num(9, 9, 9) for y in results]

    check(function, (torch.randn(2, 4, 5, 5), w.clone(), finite.clone()), tolerance=1e-4)


def test_an_infinite_weight_reaches_only_its_elements_of_a_convolutions_gradient():
    w = torch.randn(4, 2, 3, 3)
    w[1, 0, 0, 2] = torch.inf

    def function(g):
        with torch.backends.mkldnn.flags(enabled=False):  # That multiplies by the padding too.
            return torch.nn.grad.conv2d_input((2, 2, 7, 7), w, g).nan_to_num(9, 9, 9)

    check(function, (torch.randn(2, 4, 5, 5),), tolerance=1e-4)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_a_nan_in_a_grid_stands_for_the_start_of_its_axis(mode, padding):
    grid = torch.tensor([[[[torch.nan, 0.3], [0.3, torch.nan], [torch.inf, -torch.inf]]]])

    def function(x, grid):
        return F.grid_sample(x, grid, mode, padding, align_corners=False)

    check(function, (torch.randn(1, 2, 4, 4), grid))


@pytest.mark.parametrize("factor", [0.7, 2**0.5])
def test_a_resize_by_a_factor_that_is_no_simple_float(factor):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode="linear") + 1

    calls = [(torch.linspace(0, 1, n)[None, None],) for n in (20, 90, 170, 3000)]
    check(function, *calls, dynamic=({2: Dim.AUTO},))


def test_a_transposed_convolution_by_computed_constants_has_no_branch():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.ConvTranspose1d(256, 128, 16, 8))
    program = torch.export.export(layer, (torch.randn(1, 256, 4),))
    assert "scf.if" not in str(import_program(program).graph)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_powers_that_have_short_cuts_at_special_values(dtype):
    def function(x):
        return [(x.to(dtype) ** y).float().nan_to_num(7, 8, 9) for y in (-2, -1, -0.5, 0.5, 2, 3)]

    check(function, (torch.tensor([-0.0, 0.0, -torch.inf, torch.inf, -1, 4]),))


def test_weight_norm():
    def function(v, g):
        return torch._weight_norm(v, g, 2), torch._weight_norm(v, g.sum(), -1)

    check(function, (torch.randn(2, 3, 4), torch.randn(1, 1, 4)))


def test_type_promotion():
    def function(small, half, double):
        return (
            small + 200,
            small / 2,
            small * half,
            half * 1e5 / 1e5,
            half * double.sum(),
            half + double,
            small < 2.5,
            small.sum(),
            half.bfloat16().softmax(0),
            torch.where(half > 0, small, 0.5),
        )

    small = torch.tensor([1, 2, 100], dtype=torch.uint8)
    check(function, (small, torch.randn(3).half() / 9, torch.randn(3).double()), tolerance=4e-3)


def test_a_negative_index_is_refused_where_pytorch_refuses_it():
    table, good = torch.randn(5, 3), torch.tensor([4, 0])
    imported = check(lambda table, ids: F.embedding(ids, table), (table, good))
    with pytest.raises(tenjit.InputError, match="out of range"):
        run(imported, table, torch.tensor([1, -1]))


def test_complex_numbers_inside_a_function():
    phases, window = torch.polar(torch.ones(3, 5), torch.randn(3, 5)), torch.hann_window(8)

    def function(x):
        z = torch.view_as_complex(x.unflatten(1, (5, 2)))
        spectrum, filtered = torch.fft.rfft2(x, norm="ortho"), torch.zeros(3, 6, dtype=z.dtype)
        filtered[:, :3] = torch.einsum("ij,ik->jk", spectrum[:, :3], phases[:, :3].conj())
        return (
            torch.view_as_real(z * phases).flatten(1),
            torch.fft.irfft2(filtered, (3, 11)),
            torch.fft.fftn(x).real,
            torch.fft.ifft(torch.cat([z, x], 1), norm="forward").imag,
            torch.stft(x, 8, 2, window=window, return_complex=True).abs(),
            ((1j * x[:, :5] - 2).exp() / (z + 1 - 2j)).angle(),
        )

    check(function, (torch.randn(3, 10),))


def test_complex_arguments_and_results():
    def function(z, x):
        products = z @ z.mH, torch.vdot(z[0], z[1]), z.var(0), torch.linalg.vector_norm(z)
        return z.tanh() * x, z.sgn(), z**2.5, z.to(torch.complex128), *products

    check(function, (torch.randn(3, 4, dtype=torch.complex64), torch.randn(4)))


def test_logarithms_are_exact_at_powers_of_their_base():
    powers = 2.0 ** torch.arange(-30, 31), 10.0 ** torch.arange(11)
    check(lambda x, y: (x.log2(), y.log10()), powers, tolerance=0)


def test_random_ops_have_their_moments():
    def function(x):
        chances = torch.tensor([0.1, 0.0, 0.9])
        return (
            torch.rand_like(x),
            torch.randn(x.shape),
            torch.randint(3, 7, x.shape),
            F.dropout(x, 0.2),
            torch.bernoulli(x * 0.3),
            torch.empty_like(x).normal_(2, 3),
            torch.empty_like(x).uniform_(-1, 3),
            torch.empty_like(x).exponential_(2),
            torch.multinomial(chances, len(x), replacement=True),
            torch.multinomial(chances.expand(len(x), 3), 1),
            torch.randperm(50),
        )

    x = torch.ones(20000)
    *samples, order = run(import_program(export(function, x)), x)
    for actual, expected in zip(samples, function(x)):
        spread = expected.double().std().item()
        assert abs(actual.mean() - expected.double().mean().item()) < 0.06 * spread
        assert abs(actual.std() - spread) < 0.1 * spread
    assert sorted(order) == list(range(50)) != list(order)


def test_one_error_lists_all_that_is_unsupported():
    def forward(x):  # torch notes lines only in functions of this name.
        y = torch.linalg.matrix_exp(x)
        z = torch.special.airy_ai(y) + torch.special.airy_ai(x)
        return z.flatten().view(torch.int8)

    with pytest.raises(tenjit.UnsupportedError) as caught:
        import_program(export(forward, torch.eye(3)))
    first = forward.__code__.co_firstlineno
    _, exp, airy, view = str(caught.value).splitlines()
    assert "aten.linalg_matrix_exp in node" in exp
    assert exp.endswith(f"{__file__}:{first + 1}")
    assert "aten.special_airy_ai" in airy
    assert airy.endswith(f"{__file__}:{first + 2} and 1 more")
    assert "aten.view.dtype (float32 and int8 differ in width)" in view


def test_nanmedian_passes_over_nans():
    x = torch.randn(4, 7)
    x[0], x[1, ::2], x[2, 3] = torch.nan, torch.nan, torch.nan
    check(lambda x: (x.nanmedian(1).values, x[1:].nanmedian(1).indices, x.nanmedian()), (x,))


def test_an_embedding_with_max_norm_updates_its_table(device):
    def embed(table, ids):
        return F.embedding(ids, table, max_norm=2.0)

    table, ids = torch.randn(6, 5) * torch.arange(6)[:, None] / 2, torch.tensor([[5, 1], [5, 0]])
    expected = table.clone()
    torch.testing.assert_close(tenjit.jit(Function(embed))(table, ids), embed(expected, ids))
    torch.testing.assert_close(table, expected)
