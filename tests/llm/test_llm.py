"""The logits of language models, against `transformers`."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import llm_reference
from benchmarks.llm_reference import decoded_logits
from tenjit import llm
from tenjit.llm import decoder
from tests.codegen.test_quantized import in_8_bits
from tests.support.llm_tools import CONTEXT, MODELS, TEXTS, Type, seeded, write_gguf

slow = pytest.mark.slow
TOKENS = np.random.default_rng(0).integers(0, 600, CONTEXT).tolist()


def expected(folder, tokens):
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    return llm_reference.logits(reference, tokens)


def examples():
    page = Path(__file__).parents[2] / "docs" / "llm.md"
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def errors(got, want):
    assert got.shape == want.shape
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def assert_rows_close(got, want, tolerance=2e-5):
    found = errors(got, want)
    assert found.max() < tolerance, f"{found.max():.1e} at position {found.argmax()}"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        pytest.param(*case, marks=[] if case in [("qwen2", ""), ("gemma3", "model.gguf")] else slow)
        for case in [(name, file) for name in MODELS for file in ("", "model.gguf")]
        if case != ("phi4-mini", "")  # Its logits depend on the text's length: see below.
    ],
)
def test_logits_at_every_step(name, file, tmp_path):
    folder = seeded(name, tmp_path)
    model, want = llm.load(folder / file), expected(folder, TOKENS)
    assert_rows_close(decoded_logits(model, TOKENS, 5), want)
    # Prompts of more than one batch, over a cache that is full of other tokens.
    assert_rows_close(model.logits(TOKENS[::-1], last=3), expected(folder, TOKENS[::-1])[-3:])
    assert_rows_close(model.logits(TOKENS), want)
    # The matrices are stored once, and no wider than they came.
    assert (
        model.decoder.executable.artifact.weights.nbytes
        < 1.5 * (folder / "model.gguf").stat().st_size
    )


WINDOW = {"sliding_window": 21, "use_sliding_window": True}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 3e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
OWN_YARN = {"type": "yarn", "factor": 3.0, "beta_fast": 8, "truncate": False}
HYBRID = {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
}


@slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"sliding_window": 21}),
        ("phi3", {"sliding_window": 21}),
        ("qwen2", WINDOW | {"max_window_layers": 1}),
        ("qwen3", {"rope_scaling": OWN_YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3-moe", WINDOW | {"mlp_only_layers": [0], "norm_topk_prob": False}),
        ("smollm3", WINDOW | {"num_hidden_layers": 2, "no_rope_layers": [0, 1]}),
        ("granite", HYBRID | {"position_embedding_type": "rope"}),
        (
            "gemma3",
            {
                "num_hidden_layers": 2,
                "layer_types": ["full_attention", "sliding_attention"],
                "query_pre_attn_scalar": 50,
                "final_logit_softcapping": 2.0,
                "rope_scaling": None,
                "rope_parameters": GEMMA_ROPES,
            },
        ),
    ],
)
def test_what_only_a_config_can_say(name, changes, tmp_path):
    folder = seeded(name, tmp_path, **changes)
    assert_rows_close(decoded_logits(llm.load(folder), TOKENS, 270), expected(folder, TOKENS))


@slow
def test_longrope_goes_by_a_folders_text_and_a_files_context(tmp_path):
    folder = seeded("phi4-mini", tmp_path)
    model, short, long = llm.load(folder), expected(folder, TOKENS[:100]), expected(folder, TOKENS)
    got = decoded_logits(model, TOKENS[:120], 90)
    assert_rows_close(got, np.concatenate([short, long[100:120]]))
    assert_rows_close(model.logits(TOKENS[:100], last=1), short[-1:])
    assert_rows_close(model.logits(TOKENS), long)
    assert_rows_close(llm.load(folder / "model.gguf", context=100).logits(TOKENS[:100]), short)


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    if not (bench := shutil.which("llama-bench")):
        pytest.skip("llama.cpp is not on the PATH")
    prefix, folder = Path(bench).parents[1], tmp_path_factory.mktemp("llama")
    flags = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama"
    subprocess.run(
        ["cc", Path(__file__).with_name("llama_logits.c"), *flags], cwd=folder, check=True
    )

    def run(path, text, context=CONTEXT):
        command = ["./a.out", path, str(context), text, "tokens", "logits"]
        subprocess.run(command, cwd=folder, check=True)
        tokens = np.fromfile(folder / "tokens", np.int32).tolist()
        return tokens, np.fromfile(folder / "logits", np.float32).reshape(len(tokens), -1)

    return run


# llama.cpp takes no Qwen2 whose heads are wider in all than the model.
@slow
@pytest.mark.parametrize("name", [name for name in MODELS if name != "qwen2"])
def test_against_llama_cpp(name, llama_cpp, tmp_path):
    path = write_gguf(seeded(name, tmp_path), tmp_path / "f32.gguf", Type.F32, MODELS[name][0])
    # It does not compose accents, as some of these vocabularies' own tokenizers do.
    text = " ".join([TEXTS[0].replace("\u0300", ""), *TEXTS[1:5], llm_reference.TEXT[:260]])
    model, (tokens, want) = llm.load(path), llama_cpp(path, text)
    assert model.tokenizer.encode(text) == tokens and len(tokens) > 120
    # Its GELU is a table of halves.
    tolerance = 3e-3 if name == "gemma3" else 1e-4
    assert_rows_close(decoded_logits(model, tokens, 90), want, tolerance)


@slow
def test_models_in_several_files(tmp_path):
    folder = seeded("qwen2", tmp_path)
    want, weights = expected(folder, TOKENS[:9]), load_file(folder / "model.safetensors")

    tensors = gguf.GGUFReader(folder / "model.gguf").tensors
    for number, others in enumerate([tensors[::2], tensors[1::2]], 1):
        path, dropped = folder / f"m-0000{number}-of-00002.gguf", {t.name: None for t in others}
        write_gguf(folder, path, Type.F32, "qwen2", tensors=dropped)
    assert_rows_close(llm.load(folder / "m-00001-of-00002.gguf").logits(TOKENS[:9]), want)

    (folder / "model.safetensors").unlink()
    homes = {name: f"part{n % 2}.safetensors" for n, name in enumerate(weights)}
    for home in set(homes.values()):
        save_file({name: x for name, x in weights.items() if homes[name] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_rows_close(llm.load(folder).logits(TOKENS[:9]), want)


@slow
def test_a_changed_file_is_compiled_again(tmp_path):
    first, second = (seeded(name, tmp_path / name) for name in ("smollm", "llama3"))
    llm.load(first)
    shutil.copytree(second, first, dirs_exist_ok=True)
    assert_rows_close(llm.load(first).logits(TOKENS[:9]), expected(second, TOKENS[:9]))


def quantized(name, format, folder, layers=2, **how):
    path = seeded(name, folder, layers) / "quantized.gguf"
    return write_gguf(folder, path, Type[format], MODELS[name][0], **how)


def assert_as_close_as_8_bits_allow(got, path, tokens):
    """One code that rounds the other way changes many after it, so only the errors' sizes agree."""
    import torch

    reference = llm_reference.dequantized(path)
    want = llm_reference.logits(reference, tokens)
    for module in reference.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda _, inputs: torch.tensor(in_8_bits(inputs[0].numpy())).float()
            )
    ours, theirs = errors(got, want), errors(llm_reference.logits(reference, tokens), want)
    assert ours.mean() < 1.15 * theirs.mean() and ours.max() < 1.5 * theirs.max()


@slow
@pytest.mark.parametrize(
    ("name", "format"),
    [("llama3", "Q8_0"), ("qwen2", "Q4_0"), ("llama2", "Q5_1"), ("qwen2-untied", "Q4_1")],
)
def test_quantized_files(name, format, tmp_path):
    path = quantized(name, format, tmp_path)
    assert_as_close_as_8_bits_allow(decoded_logits(llm.load(path), TOKENS, 77), path, TOKENS)


@slow
def test_the_option_weights_quantizes_a_float_model(tmp_path):
    weights = load_file(seeded("qwen2-untied", tmp_path) / "model.safetensors")
    table = {"token_embd.weight": (weights["model.embed_tokens.weight"], Type.F16)}
    path = quantized("qwen2-untied", "Q8_0", tmp_path, tensors=table)
    model = llm.load(tmp_path, weights="q8_0")
    assert any(kernel.name.startswith("quantized_matmul") for kernel in model.decoder.kernels)
    assert_as_close_as_8_bits_allow(decoded_logits(model, TOKENS, 77), path, TOKENS)


@slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe", "phi3"])
def test_matrices_of_several_formats(name, tmp_path, monkeypatch):
    path = quantized(name, "Q8_0", tmp_path)
    # As in llama.cpp's mixed formats, V and the second half of the gated unit differ from the rest.
    others = {
        t.name: (gguf.quantize(gguf.dequantize(t.data, Type.Q8_0), Type.Q5_1), Type.Q5_1)
        for t in gguf.GGUFReader(path).tensors
        if re.search(r"0\.(attn_v|ffn_up)", t.name)
    }
    path = write_gguf(tmp_path, tmp_path / "mixed.gguf", Type.Q8_0, MODELS[name][0], tensors=others)
    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    floats = write_gguf(tmp_path, tmp_path / "f32.gguf", Type.F32, MODELS[name][0], tensors=stored)
    model, plain = llm.load(path), llm.read_decoder(str(floats), CONTEXT)
    got, every = decoded_logits(model, TOKENS, 290), np.arange(CONTEXT)

    def in_numpy():
        return plain.forward(np.array(TOKENS), every, every, plain.examples()[3])

    want, project = in_numpy(), decoder.project
    monkeypatch.setattr(decoder, "project", lambda x, *rest: project(in_8_bits(x), *rest))
    # Not the means: rounding makes a few tokens choose other experts.
    ours, theirs = (np.quantile(errors(x, want), [0.5, 0.8]) for x in (got, in_numpy()))
    assert (ours < 1.15 * theirs).all()
    assert model.decoder.executable.artifact.weights.nbytes < 1.1 * path.stat().st_size


@slow
@pytest.mark.parametrize(
    ("format", "device", "most"), [("F16", "cpu", 10), ("Q4_0", "cpu", 14), ("Q4_0", "cuda", 13)]
)
def test_launches_of_a_layer(format, device, most, tmp_path):
    paths = (quantized("llama3", format, tmp_path / str(layers), layers) for layers in (1, 2))
    one, two = (len(llm.load(path, device=device).decoder.kernels) for path in paths)
    assert two - one <= most


@slow
@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3-moe", "gemma3"])
def test_floats_on_cuda(name, tmp_path):
    model, tokens = llm.load(seeded(name, tmp_path), device="cuda"), TOKENS[:40]
    assert_rows_close(decoded_logits(model, tokens, 29), expected(tmp_path, tokens))


def test_a_token_on_cuda_is_one_graph_launch(emulator, tmp_path):
    path, tokens = quantized("qwen2", "Q4_0", tmp_path, layers=1), TOKENS[:15]
    model = llm.load(path, device="cuda", context=64)
    rows = [decoded_logits(model, tokens[:12], 9)]

    def counts():
        names = "graph_launches launches captures allocations uploaded_bytes downloads"
        return np.array([getattr(emulator, name) for name in names.split()])

    for length in 13, 14, 15:
        before = counts()
        rows.append(model.logits(tokens[:length], last=1))
        # The token, its position and its row go up. The logits and the index check come down.
        assert (counts() - before).tolist() == [1, 0, 0, 0, 3 * 8, 2]
    assert_as_close_as_8_bits_allow(np.concatenate(rows), path, tokens)


def test_the_manuals_example_of_quantized_weights():
    exec(examples()[1], {})
