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
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 82}
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+%(end)s"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*%(end)s"
    r"|\p{N}%(digits)s| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITS = {
    "llama-bpe": _WORDS % "{1,3}",
    "smaug-bpe": _WORDS % "{1,3}",
    "dbrx": _WORDS % "{1,3}",
    "qwen2": _WORDS % "",
    "tekken": _CASED % {"end": "", "digits": ""},
    "gpt-4o": _CASED % {"end": "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "digits": "{1,3}"},
}
_WITH_BOS = "spm", "gemma", "llama-bpe", "tekken"
_EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
_GEMMA = {
    "model_type": "gemma3_text",
    "tie_word_embeddings": True,
    "sliding_window": 37,
    "query_pre_attn_scalar": 128,
    "rope_local_base_freq": 1e3,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_LONGROPE = {
    "model_type": "phi3",
    "pad_token_id": None,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 100,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": np.linspace(1, 2, 24).tolist(),
        "long_factor": np.linspace(1, 9, 24).tolist(),
    },
}
_GRANITE = {
    "model_type": "granite",
    "tie_word_embeddings": True,
    "attention_multiplier": 0.07,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 8.0,
}
#: For each seeded model: its tokenizer, its weights' type, its head size, and its own settings.
MODELS = {
    "llama3": ("llama-bpe", "BF16", 64, {"rope_scaling": _LLAMA3_ROPE}),
    "llama2": ("spm", "F16", 128, {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    "smollm": ("smollm", "F32", 64, {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", "F32", 128, {"model_type": "qwen2", "tie_word_embeddings": True}),
    "qwen2-untied": ("qwen2", "F16", 64, {"model_type": "qwen2", "num_key_value_heads": 1}),
    "mistral": ("tekken", "F32", 32, {"model_type": "mistral", "sliding_window": None}),
    "qwen3": ("qwen2", "F32", 128, {"model_type": "qwen3", "rope_scaling": _YARN}),
    "qwen3-moe": ("qwen2", "F32", 64, _EXPERTS),
    "gemma3": ("gemma", "F32", 128, _GEMMA | {"num_hidden_layers": 6}),
    "phi3": ("spm", "F32", 64, {"model_type": "phi3", "pad_token_id": None}),
    "phi4-mini": ("gpt-4o", "F32", 64, _LONGROPE),
    "smollm3": (
        "smaug-bpe",
        "F32",
        64,
        {"model_type": "smollm3", "pad_token_id": None, "num_hidden_layers": 4},
    ),
    "granite": ("refact", "F32", 64, _GRANITE),
}


def seeded(name, folder, layers=2, **changes):
    """Writes one of `MODELS` in Hugging Face's format, and as `model.gguf` beside that.

    With `changes` to its config, which a GGUF file may have no keys for, there is no such file.
    """
    pre, stored, size, settings = MODELS[name]
    folder.mkdir(exist_ok=True)
    tokenizer = _trained_tokenizer(pre)
    tokenizer.save(str(folder / "tokenizer.json"))
    bos = pre in _WITH_BOS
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
    }
    config |= settings | changes
    (folder / "tokenizer_config.json").write_text(json.dumps(text_settings))
    (folder / "config.json").write_text(json.dumps(config))
    dtype = {"BF16": bfloat16, "F16": np.float16, "F32": np.float32}[stored]
    weights = {name: array.astype(dtype) for name, array in _seeded_weights(config)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if not changes:
        write_gguf(folder, folder / "model.gguf", Type[stored], pre)
    return folder


def _seeded_weights(config):
    rng, width, kind = np.random.default_rng(0), config["hidden_size"], config["model_type"]
    table = config["vocab_size"], width
    shapes = {"model.embed_tokens": table, "model.norm": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head": table}
    for n in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in _layer(config, n).items()}
    for name, shape in shapes.items():
        mean, spread = (kind != "gemma3_text", 0.2) if len(shape) == 1 else (0, shape[1] ** -0.5)
        yield f"{name}.weight", rng.normal(mean, spread, shape)
        if kind == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
            yield f"{name}.bias", rng.normal(0, 0.5, shape[0])


def _layer(config, number):
    kind, width, size = config["model_type"], config["hidden_size"], config["head_dim"]
    queries, keys = (config[f"num_{n}_heads"] * size for n in ("attention", "key_value"))
    hidden = config["intermediate_size"]

    def mlp(name, hidden):
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        return {f"{name}.{part}_proj": shape for part, shape in shapes.items()}

    rows = {"qkv": queries + 2 * keys} if kind == "phi3" else {"q": queries, "k": keys, "v": keys}
    layer = {"input_layernorm": (width,)}
    layer |= {f"self_attn.{name}_proj": (count, width) for name, count in rows.items()}
    layer |= {"self_attn.o_proj": (width, queries), "post_attention_layernorm": (width,)}
    if kind in ("qwen3", "qwen3_moe", "gemma3_text"):
        layer |= {"self_attn.q_norm": (size,), "self_attn.k_norm": (size,)}
    if kind == "gemma3_text":
        layer |= {f"{when}_feedforward_layernorm": (width,) for when in ("pre", "post")}
    if kind == "qwen3_moe" and number not in config.get("mlp_only_layers", ()):
        for expert in range(config["num_experts"]):
            layer |= mlp(f"mlp.experts.{expert}", config["moe_intermediate_size"])
        return layer | {"mlp.gate": (config["num_experts"], width)}
    fused = {
        "phi3": ("mlp.gate_up_proj", "mlp.down_proj"),
        "granitemoehybrid": ("shared_mlp.input_linear", "shared_mlp.output_linear"),
    }
    if kind in fused:
        return layer | dict(zip(fused[kind], [(2 * hidden, width), (width, hidden)]))
    return layer | mlp("mlp", hidden)


def _trained_tokenizer(pre):
    """With the steps that the family's own `tokenizer.json` has."""
    is_spm = pre in ("spm", "gemma")
    model = tokenizers.models.BPE(
        byte_fallback=is_spm, ignore_merges=pre in ("llama-bpe", "tekken")
    )
    tokenizer = tokenizers.Tokenizer(model)
    if is_spm:
        steps = [normalizers.Prepend("▁")] * (pre == "spm") + [normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps)
        alphabet, texts = [], [*TEXT.split(), *TEXTS[3:5]]
    else:
        if pre in _SPLITS:
            first = pre_tokenizers.Split(Regex(_SPLITS[pre]), "isolated")
        else:
            first = pre_tokenizers.Digits(individual_digits=True)
        second = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre not in _SPLITS)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, second])
        tokenizer.normalizer = normalizers.NFC() if pre == "qwen2" else None
        tokenizer.decoder = decoders.ByteLevel()
        alphabet, texts = pre_tokenizers.ByteLevel.alphabet(), [TEXT, *TEXTS[:5] * 3]
    special = ["<unk>", "<s>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    if is_spm:
        definition = json.loads(tokenizer.to_str())
        known = definition["model"]["vocab"]
        known |= {f"<0x{byte:02X}>": len(known) + byte for byte in range(256)}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    if pre in _WITH_BOS:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    return tokenizer


_GGUF_KINDS = {"mistral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
#: The keys that only some files have, by those of config.json.
_GGUF_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "sliding_window": "attention.sliding_window",
    "rope_local_base_freq": "rope.freq_base_swa",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}


def write_gguf(folder, path, matrices=Type.F16, pre="smollm", changes=None, tensors=None):
    """As llama.cpp's converter would. `changes` and `tensors` replace entries; None drops one."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    kind = _GGUF_KINDS.get(config["model_type"], config["model_type"])
    heads = config["num_attention_heads"]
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
    metadata |= {f"{kind}.{key}": rope.get(name) for name, key in _GGUF_KEYS.items()}
    (arch,) = (arch for arch, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names, weights = gguf.get_tensor_name_map(arch, 256), {}
    if (scaling := rope.get("type", rope.get("rope_type"))) in ("linear", "yarn"):
        metadata[f"{kind}.rope.scaling.type"] = scaling
        metadata[f"{kind}.rope.scaling.factor"] = float(rope["factor"])
    if scaling == "longrope":
        trained = rope["original_max_position_embeddings"]
        gain = np.log(config["max_position_embeddings"] / trained) / np.log(trained)
        metadata[f"{kind}.rope.scaling.attn_factor"] = float(np.sqrt(1 + gain))
        metadata[f"{kind}.rope.dimension_count"] = 2 * len(rope["long_factor"])
        for length in "long", "short":
            weights[f"rope_factors_{length}.weight"] = np.float32(rope[f"{length}_factor"])
    if rope.get("rope_type") == "llama3":
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        smooth = (rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)
        smooth = smooth.clip(0, 1)
        weights["rope_freqs.weight"] = np.float32(1 / ((1 - smooth) / rope["factor"] + smooth))
    shards = map(load_file, sorted(folder.glob("*.safetensors")))
    stored = {name: x.astype(np.float32) for shard in shards for name, x in shard.items()}
    for name, array in stored.items():
        if kind in ("llama", "smollm3", "granite") and ("q_proj" in name or "k_proj" in name):
            # These rotate neighbours in GGUF, and in Hugging Face one feature from each half.
            array = array.reshape(-1, 2, size // 2, *array.shape[1:]).swapaxes(1, 2)
            array = array.reshape(-1, *array.shape[3:])
        if ".experts.0." in name:
            each = (name.replace("experts.0", f"experts.{n}") for n in range(config["num_experts"]))
            name, array = name.replace("experts.0", "experts"), np.stack([stored[n] for n in each])
        elif ".experts." in name:
            continue
        array = array + 1 if kind == "gemma3" and array.ndim == 1 else array
        weights[names.get_name(name, (".weight", ".bias"))] = array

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
            to = matrices if array.ndim > 1 and "gate_inp" not in name else Type.F32
            writer.add_tensor(name, gguf.quants.quantize(array, to), raw_dtype=to)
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
    if pre in ("spm", "gemma"):
        own = {
            "tokenizer.ggml.add_space_prefix": None if pre == "spm" else False,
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
