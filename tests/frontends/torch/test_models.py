"""Whole models from `transformers`, with seeded weights, against eager PyTorch."""

import copy
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import tenjit
from tests.support.torch_gradients import assert_same_gradients, check_gradients
from tests.support.torch_tools import assert_same, check, seeded

#: A graph break, or a graph that is left to PyTorch, gives a warning.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TEXT = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
WIDE = {"intermediate_size": 48}
GROUPED = TEXT | WIDE | {"num_key_value_heads": 2}
PATCHES = {**TEXT, **WIDE, "image_size": 32, "patch_size": 8}
TWO_SIDED = {
    "vocab_size": 99,
    "d_model": 32,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
TOKENS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1)
WAVES = {"conv_dim": (16, 16), "conv_stride": (4, 3), "conv_kernel": (8, 5)}


def build(name, **config):
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**config)).eval()
    # Biases and statistics start at 0 or 1, where a compiler could forget them unnoticed.
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor += (torch.rand_like if "var" in key else torch.randn_like)(tensor) * 0.1
    return model


def ids(batch, length):
    return torch.randint(3, 99, (batch, length), generator=torch.Generator().manual_seed(length))


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return {"input_ids": ids(batch, length), "attention_mask": mask}


def translation(batch, length):
    return text(batch, length) | {"decoder_input_ids": ids(batch, 5)}


def image(batch, _):
    return {"pixel_values": seeded(batch, 3, 32, 32)}


def spectrum(batch, length):
    return {"input_features": seeded(batch, 10, 24), "decoder_input_ids": ids(batch, length)}


def wave(batch, length):
    return {"input_values": seeded(batch, 50 * length)}


#: The settings, the inputs, and whether the sizes are symbolic.
ARCHITECTURES = {
    "BertModel": (TEXT | WIDE, text, True),
    "RobertaForSequenceClassification": (TEXT | WIDE, text, True),
    "DebertaV2Model": (
        TEXT | WIDE | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        text,
        False,
    ),
    "GPT2LMHeadModel": (TEXT | TOKENS, text, True),
    "LlamaForCausalLM": (GROUPED, text, True),
    "Qwen2ForCausalLM": (GROUPED, text, False),
    "MixtralForCausalLM": (GROUPED | {"num_local_experts": 4}, text, True),
    "FNetModel": ({**TEXT, **WIDE}, lambda *sizes: {"input_ids": ids(*sizes)}, True),
    "T5ForConditionalGeneration": (
        {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
        translation,
        True,
    ),
    "BartModel": (TWO_SIDED, translation, False),
    "ViTForImageClassification": (PATCHES, image, True),
    "SwinModel": (
        {
            "image_size": 32,
            "patch_size": 2,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
        },
        image,
        False,
    ),
    "ConvNextModel": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2]}, image, True),
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]},
        image,
        True,
    ),
    "MobileNetV2Model": ({"image_size": 32, "depth_multiplier": 0.25}, image, False),
    "WhisperForConditionalGeneration": (
        {
            **TWO_SIDED,
            **TOKENS,
            "num_mel_bins": 10,
            "max_source_positions": 12,
            "decoder_start_token_id": 2,
        },
        spectrum,
        True,
    ),
    "Wav2Vec2ForCTC": (TEXT | WIDE | WAVES | {"num_conv_pos_embeddings": 16}, wave, True),
}
SIZES = [(2, 7), (3, 12), (1, 5)]


def architectures(quick=()):
    marked = [
        pytest.param(n, marks=[] if n in quick else [pytest.mark.slow]) for n in ARCHITECTURES
    ]
    return pytest.mark.parametrize("name", marked)


def compare(model, module, arguments):
    with torch.no_grad():
        got, want = model(**arguments), module(**arguments)
    assert type(got) is type(want)
    assert_same(without_objects(got), without_objects(want))


@architectures(quick=["Qwen2ForCausalLM"])
def test_a_snapshot(name):
    config, inputs, symbolic = ARCHITECTURES[name]
    module, example = build(name, **config), inputs(2, 7)
    dynamic = {
        key: {0: "batch"} | ({1: "length"} if x.shape != inputs(2, 8)[key].shape else {})
        for key, x in example.items()
    }
    model = tenjit.jit(module, dynamic=dynamic if symbolic else {}).compile(**example)
    for sizes in SIZES if symbolic else SIZES[:1]:
        compare(model, module, inputs(*sizes))


@architectures()
def test_jit(name):
    config, inputs, _ = ARCHITECTURES[name]
    jitted = tenjit.jit(module := build(name, **config))
    for sizes in SIZES:
        compare(jitted, module, inputs(*sizes))


@architectures()
def test_gradients(name):
    """ResNet is in training mode. The others would draw numbers there, for dropout."""
    config, inputs, symbolic = ARCHITECTURES[name]
    module = build(name, **config).train(name.startswith("ResNet"))
    jitted = tenjit.jit(twin := copy.deepcopy(module))
    for sizes in SIZES[: 1 + symbolic]:
        got, want = (without_objects(model(**inputs(*sizes))) for model in (jitted, module))
        assert_same((got, twin.state_dict()), (want, module.state_dict()))
        first = next(iter(want))  # So some parameters get no gradient.
        assert_same_gradients(got[first], twin.parameters(), want[first], module.parameters())


def without_objects(output):
    """With the cache of keys and values as its tensors."""

    def opened(value):
        layers = getattr(getattr(value, "self_attention_cache", value), "layers", None)
        return value if layers is None else [(layer.keys, layer.values) for layer in layers]

    return {key: opened(value) for key, value in output.items()}


@pytest.mark.parametrize(
    "way",
    [
        "jit",
        *(pytest.param(way, marks=pytest.mark.slow) for way in ("sizes", "snapshot", "gradients")),
    ],
)
def test_an_lstm(way):
    torch.manual_seed(0)
    lstm = nn.LSTM(6, 10, num_layers=2, batch_first=True, bidirectional=True).eval()
    jitted = tenjit.jit(lstm)
    for batch, length in SIZES if way == "sizes" else SIZES[:1]:
        given = seeded(batch, length, 6), (seeded(4, batch, 10), seeded(4, batch, 10, seed=1))
        if way == "gradients":
            check_gradients(jitted, lstm, *given)
        with torch.no_grad():
            check(jitted.compile(*given) if way == "snapshot" else jitted, lstm, *given)


def test_torchs_own_transformer_with_a_causal_mask():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval()
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    compiled = tenjit.jit(encoder)
    for each in mask, mask.T:
        check(compiled, encoder, seeded(2, 5, 8), each)


@pytest.mark.slow
def test_a_language_model_through_torch_compile():
    module = build("LlamaForCausalLM", **GROUPED)
    compiled = torch.compile(module, backend="tenjit")
    with torch.no_grad():
        for sizes in (2, 7), (3, 12), (4, 5):
            assert_same(compiled(**text(*sizes)).logits, module(**text(*sizes)).logits)


@pytest.mark.parametrize(
    "config", [PATCHES, pytest.param({}, marks=pytest.mark.slow)], ids=["small", "ViT-B/32"]
)
def test_the_vision_tower_of_clip(config, tmp_path):
    tower = build("CLIPVisionModel", **config)
    pixels = seeded(2, 3, *[tower.config.image_size] * 2)
    model = tenjit.jit(tower).compile(pixels)
    check(model, tower, pixels)

    model.export(tmp_path / "clip.so")
    np.save(tmp_path / "pixels.npy", pixels.numpy())
    outputs = [f"{info.name}.npy" for info in model.outputs]
    for command in (
        ["cc", "clip_main.c", "./clip.so", "-Wl,-rpath,$ORIGIN"],
        ["./a.out", "pixels.npy", *outputs],
    ):
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with torch.no_grad():
        want = list(tower(pixels).values())
    assert_same([torch.from_numpy(np.load(tmp_path / name)) for name in outputs], want)


# The five spots of CLIP at which compilers are known to go wrong


def test_the_bias_of_a_linear_layer(device):
    layer = nn.Linear(5, 5)
    layer.bias.data = torch.arange(5.0) * 10
    check(tenjit.jit(layer), layer, seeded(2, 5, 5))


def test_expand(device):
    token = seeded(6, seed=1)

    def f(patches):
        return torch.cat([token.expand(patches.shape[0], 1, -1), patches], dim=1)

    check(tenjit.jit(f), f, seeded(3, 4, 6))


def test_a_reshape_of_a_tensor_that_is_not_contiguous(device):
    def f(heads):
        return heads.transpose(1, 2).reshape(2, 5, 12) + 1

    check(tenjit.jit(f), f, seeded(2, 3, 5, 4))


def test_a_slice_with_an_offset(device):
    def f(x):
        return x[:, 1:, 2:5] * 2, x[:, 3, :]

    check(tenjit.jit(f), f, seeded(3, 5, 7)[1:])


def test_permute(device):
    def f(x):
        return x.permute(2, 0, 3, 1), x.permute(1, 2, 3, 0) * 2

    check(tenjit.jit(f), f, seeded(3, 3, 3, 3))
