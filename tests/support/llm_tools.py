"""Seeded language models, and a converter from Hugging Face's format to GGUF.

python -m tests.support.llm_tools FOLDER OUT.gguf    writes a model with float16 matrices
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

from benchmarks.llm_reference import TEXT

Type = gguf.GGMLQuantizationType

#: More than a batch, and no whole number of vectors.
CONTEXT = 328
TEXTS = [
    "Crème brûlée, naïve façade; cre\u0300me STRAßE, I'LL say it's fine",
    "日本語のテキストと中文，한국어도。",  # noqa: RUF001
    "🙂🙂 👩\u200d👩\u200d👧 🇳🇴✅!",
    "1 22 333 4444 55555 3.14159 1,000,000 x86  64 ½٣",
    "  a   b\t\tc \n\n\n    d     ",
    " ",
    "\uffff a\uffff\uffff \x00\r\n",
    TEXT,
]

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
#: For each seeded model: its tokenizer, its weights' type, its head size, and its own settings.
MODELS = {
    "llama3": ("llama-bpe", "BF16", 64, {"rope_scaling": _LLAMA3_ROPE}),
    "llama2": ("spm", "F16", 128, {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "smollm": ("smollm", "F32", 64, {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", "F32", 128, {"model_type": "qwen2", "tie_word_embeddings": True}),
    "qwen2-untied": ("qwen2", "F16", 64, {"model_type": "qwen2", "num_key_value_heads": 1}),
}


def seeded(name, folder, layers=2):
    """Writes one of `MODELS` in Hugging Face's format, and as `model.gguf` beside that."""
    pre, stored, size, settings = MODELS[name]
    folder.mkdir(exist_ok=True)
    tokenizer = _trained_tokenizer(pre)
    tokenizer.save(str(folder / "tokenizer.json"))
    bos = pre in ("spm", "llama-bpe")
    text_settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "<|im_end|>",
        "chat_template": "{{ bos_token }}" * bos + _CHATML,
    }
    config = {
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size() + 5,  # As in Qwen2, some rows are no token's.
        "hidden_size": 256,
        "intermediate_size": 96,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": size,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e4,
        "tie_word_embeddings": False,
        "eos_token_id": tokenizer.token_to_id("<|im_end|>"),
    } | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(text_settings))
    (folder / "config.json").write_text(json.dumps(config))
    dtype = {"BF16": bfloat16, "F16": np.float16, "F32": np.float32}[stored]
    weights = {name: array.astype(dtype) for name, array in _seeded_weights(config)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    write_gguf(folder, folder / "model.gguf", Type[stored], pre)
    return folder


def _seeded_weights(config):
    rng, width = np.random.default_rng(0), config["hidden_size"]
    queries, keys = (
        config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value")
    )
    hidden, table = config["intermediate_size"], (config["vocab_size"], width)
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {"model.embed_tokens": table, "model.norm": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": table}
    for n in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    for name, shape in shapes.items():
        mean, spread = (1, 0.2) if len(shape) == 1 else (0, shape[1] ** -0.5)
        yield f"{name}.weight", rng.normal(mean, spread, shape)
        if config["model_type"] == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
            yield f"{name}.bias", rng.normal(0, 0.5, shape[0])


def _trained_tokenizer(pre):
    """With the steps that the family's own `tokenizer.json` has."""
    model = tokenizers.models.BPE(byte_fallback=pre == "spm", ignore_merges=pre == "llama-bpe")
    tokenizer = tokenizers.Tokenizer(model)
    if pre == "spm":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
        alphabet, texts = [], [*TEXT.split(), *TEXTS[3:5]]
    else:
        words = _WORDS % ("" if pre == "qwen2" else "{1,3}")
        first = pre_tokenizers.Split(Regex(words), "isolated")
        first = pre_tokenizers.Digits(individual_digits=True) if pre == "smollm" else first
        second = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre == "smollm")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, second])
        tokenizer.normalizer = normalizers.NFC() if pre == "qwen2" else None
        tokenizer.decoder = decoders.ByteLevel()
        alphabet, texts = pre_tokenizers.ByteLevel.alphabet(), [TEXT, *TEXTS[:5] * 3]
    special = ["<unk>", "<s>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    if pre == "spm":
        definition = json.loads(tokenizer.to_str())
        known = definition["model"]["vocab"]
        known |= {f"<0x{byte:02X}>": len(known) + byte for byte in range(256)}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    if pre in ("spm", "llama-bpe"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    return tokenizer


def write_gguf(folder, path, matrices=Type.F16, pre="smollm", changes=None, tensors=None):
    """As llama.cpp's converter would. `changes` and `tensors` replace entries; None drops one."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    kind, heads = config["model_type"], config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    rope = config | (config.get("rope_scaling") or {})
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
    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 256), {}
    if rope.get("type") == "linear":
        metadata[f"{kind}.rope.scaling.type"] = "linear"
        metadata[f"{kind}.rope.scaling.factor"] = float(rope["factor"])
    if rope.get("rope_type") == "llama3":
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        smooth = (rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)
        smooth = smooth.clip(0, 1)
        weights["rope_freqs.weight"] = np.float32(1 / ((1 - smooth) / rope["factor"] + smooth))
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
    own = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
    }
    if pre == "spm":
        own = {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.scores": [-1.0 * n for n in entries],
        }
    return own | {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(role) for _, role in entries.values()],
        "tokenizer.ggml.bos_token_id": tokens.index(settings["bos_token"]),
        "tokenizer.ggml.eos_token_id": tokens.index(settings["eos_token"]),
        "tokenizer.chat_template": settings["chat_template"],
    }


if __name__ == "__main__":
    write_gguf(*sys.argv[1:])
