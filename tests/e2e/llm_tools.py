"""Seeded language models, and a converter from Hugging Face's format to GGUF.

python -m tests.e2e.llm_tools FOLDER OUT.gguf    writes a model with float16 matrices
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file

Type = gguf.GGMLQuantizationType


def write_gguf(folder, path, matrices=Type.F16, pre="smollm", changes=None, tensors=None):
    """As llama.cpp's converter would. `changes` and `tensors` replace entries; None drops one."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    kind, heads = config["model_type"], config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    rope = config.get("rope_parameters") or config
    metadata = {
        f"{kind}.block_count": config["num_hidden_layers"],
        f"{kind}.context_length": config["max_position_embeddings"],
        f"{kind}.embedding_length": config["hidden_size"],
        f"{kind}.feed_forward_length": config["intermediate_size"],
        f"{kind}.attention.head_count": heads,
        f"{kind}.attention.head_count_kv": config["num_key_value_heads"],
        f"{kind}.attention.key_length": size,
        f"{kind}.attention.value_length": size,
        f"{kind}.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        f"{kind}.rope.freq_base": float(rope["rope_theta"]),
        **_vocabulary(folder, config["vocab_size"], pre),
    }
    if rope.get("rope_type") == "linear":
        metadata[f"{kind}.rope.scaling.type"] = "linear"
        metadata[f"{kind}.rope.scaling.factor"] = float(rope["factor"])

    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 256), {}
    for shard in sorted(folder.glob("*.safetensors")):
        for name, array in load_file(shard).items():
            if kind == "llama" and ("q_proj" in name or "k_proj" in name):
                # GGUF's Llama rotates neighbours, and Hugging Face's one feature from each half.
                array = array.reshape(-1, 2, size // 2, *array.shape[1:]).swapaxes(1, 2)
                array = array.reshape(-1, *array.shape[3:])
            weights[names.get_name(name, (".weight", ".bias"))] = array.astype(np.float32)

    metadata |= changes or {}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", kind))
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in (weights | (tensors or {})).items():
        if isinstance(array, tuple):
            writer.add_tensor(name, array[0], raw_dtype=array[1])
        elif array is not None:
            stored = matrices if array.ndim == 2 else Type.F32
            writer.add_tensor(name, gguf.quants.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _vocabulary(folder, size, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    entries = {n: (f"[PAD{n}]", gguf.TokenType.UNUSED) for n in range(size)}
    entries |= {n: (text, gguf.TokenType.NORMAL) for text, n in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        role = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], role
    tokens, merges = [text for text, _ in entries.values()], tokenizer["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(role) for _, role in entries.values()],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.bos_token_id": tokens.index(settings["bos_token"]),
        "tokenizer.ggml.eos_token_id": tokens.index(settings["eos_token"]),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": settings["chat_template"],
    }


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
