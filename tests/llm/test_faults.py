"""A model that cannot be run gets an error that names the cause, before anything is compiled."""

import json
import shutil
import struct

import numpy as np
import pytest

import tenjit
from tenjit import llm
from tests.support.llm_tools import Type, seeded, write_gguf


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded("smollm", tmp_path_factory.mktemp("model"), layers=1)


def refusal(source, **options):
    with pytest.raises(tenjit.Error) as caught:
        llm.load(source, **options)
    return caught.value


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "the architecture 'mamba'"),
        ({"tokenizer.ggml.pre": "bloom"}, {}, "the pre-tokenizer 'bloom'"),
        ({"tokenizer.ggml.model": "bert"}, {}, "the tokenizer 'bert'"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "the RoPE scaling 'dynamic'"),
        ({"llama.rope.scaling.yarn_beta_fast": 8.0}, {}, "yarn_beta_fast = 8"),
        ({"llama.rope.scaling.yarn_log_multiplier": 0.1}, {}, "yarn_log_multiplier"),
        ({"llama.attention.sliding_window": 8}, {}, "sliding_window = 8"),
        ({"llama.rope.dimension_count": 32}, {}, "rotated features 32"),
        ({"llama.expert_count": 8}, {}, "expert_count = 8"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal = False"),
        ({"llama.attention.scale": 0.5}, {}, "the key 'llama.attention.scale'"),
        ({"acme.rotation": 1}, {}, "the key 'acme.rotation'"),
        ({"tokenizer.ggml.add_eos_token": True}, {}, "add_eos_token = True"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "normalizer.lowercase"),
        ({}, {"blk.0.attn_q.weight": (np.zeros((256, 50), np.uint8), Type.IQ1_S)}, "IQ1_S"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(64, np.float32)}, "'blk.0.attn_q_norm.weight'"),
    ],
)
def test_what_is_unsupported_is_named(changes, tensors, message, folder, tmp_path):
    error = refusal(write_gguf(folder, tmp_path / "m.gguf", changes=changes, tensors=tensors))
    assert isinstance(error, tenjit.UnsupportedError)
    assert message in str(error) and "m.gguf" in str(error)


@pytest.mark.parametrize(
    ("changes", "tensors", "message"),
    [
        ({"llama.block_count": None}, {}, "does not give 'llama.block_count'"),
        ({"llama.block_count": 2**31}, {}, "'blk.1.attn_norm.weight' is missing"),
        ({"llama.attention.head_count_kv": 3}, {}, "4 heads and 3 key heads"),
        ({"llama.context_length": 0}, {}, "a context of 0"),
        ({"split.no": 0, "split.count": 3}, {}, "m.gguf is part 1 of 3"),
        ({"split.count": 1, "split.tensors.count": 12}, {}, "expected 12 tensors"),
        ({}, {"blk.0.attn_v.weight": None}, "'blk.0.attn_v.weight' is missing"),
        ({}, {"output_norm.weight": np.ones(7, np.float32)}, "[7], expected [256]"),
        ({}, {"token_embd.weight": np.ones((9, 256), np.float32)}, "601 tokens, but"),
    ],
)
def test_a_model_that_contradicts_itself(changes, tensors, message, folder, tmp_path):
    path = write_gguf(folder, tmp_path / "m.gguf", changes=changes, tensors=tensors)
    assert message in str(refusal(path))


def test_damaged_files(folder, tmp_path):
    whole, path = (folder / "model.gguf").read_bytes(), tmp_path / "m.gguf"
    # After a tensor's name come its rank, its sizes and its type.
    kind = whole.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    cases = {
        b"": "the file is empty",
        b"<!DOCTYPE html>": "not a GGUF file",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS",
        whole[:4] + struct.pack("<I", 9) + whole[8:]: "version 9",
        whole[:kind] + struct.pack("<I", 777) + whole[kind + 4 :]: "tensor type 777 is unknown",
    }
    cases |= {whole[:cut]: "truncated" for cut in (2, 20, 900, kind, len(whole) // 2, -1)}
    for content, message in cases.items():
        path.write_bytes(content)
        assert message in str(refusal(path))
    assert "No such file" in str(refusal(tmp_path / "absent.gguf"))
    assert "m-00002-of-00002.gguf" in str(refusal(path.rename(tmp_path / "m-00001-of-00002.gguf")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "the architecture 'gemma'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "the RoPE scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "linear", "beta_fast": 2}}, "the key 'beta_fast'"),
        ({"model_type": "qwen3"}, "'blk.0.attn_q_norm.weight' is missing"),
        ({"model_type": "mistral", "sliding_window": 0}, "a sliding window of 0"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba"]}, "the type 'mamba'"),
        ({"model_type": "granite", "partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"hidden_act": "gelu"}, "the activation 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"is_causal": False}, "is_causal = False"),
        ({"sliding_window": 16}, "sliding_window = 16"),
        ({"layer_types": ["sliding_attention"]}, "'sliding_attention'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "the key 'auto_map'"),
        ({"logits_scaling": 8}, "the key 'logits_scaling'"),
        ({"rope_scaling": {"type": "default", "mrope_section": [8]}}, "the key 'mrope_section'"),
        ({"quantization_config": {"quant_method": "awq"}}, "the quantization 'awq'"),
        ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
    ],
)
def test_configurations(changes, message, folder, tmp_path):
    config = shutil.copytree(folder, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert message in str(refusal(config.parent))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_folder_with_a_file_cut_short_or_missing(name, folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:-100])
    assert name in str(refusal(path.parent))
    path.unlink()
    assert f"has no {name}" in str(refusal(path.parent))


def test_a_bias_that_the_config_does_not_ask_for(tmp_path):
    config = seeded("qwen2", tmp_path, layers=1) / "config.json"
    config.write_text(config.read_text().replace('"qwen2"', '"llama"'))
    assert "has no place for the tensor 'blk.0.attn_" in str(refusal(tmp_path))


def test_options_are_checked(folder):
    for context in 0, 1.5, 10**12:
        assert "context must be 1 to" in str(refusal(folder, context=context))
    assert "did you mean 'threads'" in str(refusal(folder, thread=2))
    assert "dims does not apply" in str(refusal(folder, dims={"count": 1}))


@pytest.mark.parametrize("name", ["tokenizer.json", "model.safetensors"])
def test_a_folder_cloned_without_git_lfs(name, folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / name
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert f"{name}: this is a Git LFS pointer" in str(refusal(path.parent))
