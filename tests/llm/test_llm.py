"""The logits of language models, against `transformers`."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from benchmarks import llm_reference
from benchmarks.llm_reference import decoded_logits
from tenjit import llm
from tests.codegen.test_quantized import in_8_bits
from tests.support.llm_tools import CONTEXT, MODELS, Type, seeded, write_gguf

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
        pytest.param(*case, marks=[] if case == ("qwen2", "") else slow)
        for case in [(name, file) for name in MODELS for file in ("", "model.gguf")]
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
@pytest.mark.parametrize("name", ["llama3", "qwen2"])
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
