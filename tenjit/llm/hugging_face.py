"""Reads a model in Hugging Face's format: JSON and safetensors, in a folder or on the Hub."""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tokenizers import AddedToken, Tokenizer

import tenjit
from tenjit.files import MappedWeights
from tenjit.llm.checkpoint import ARCHITECTURES, Checkpoint, check_keys, require, rope_frequencies
from tenjit.llm.decoder import Architecture, Array
from tenjit.llm.tokenizer import TokenTable, Vocabulary

#: Finds one of a model's files by name, or returns None if the model lacks it.
_Find = Callable[[str], Path | None]
_Content = TypeVar("_Content")

#: NumPy's names for the kinds of types in safetensors, such as `F32`.
_KINDS = {"BF": "bfloat", "F": "float", "I": "int", "U": "uint"}
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "norm": "output_norm",
    "lm_head": "output",
}
_OPTIONAL = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
)
#: Keys of config.json: those that are read, then harmless ones for training, tools and sampling.
_KNOWN_KEYS = """
    model_type architectures vocab_size hidden_size intermediate_size num_hidden_layers head_dim
    num_attention_heads num_key_value_heads max_position_embeddings rms_norm_eps hidden_act
    rope_theta rope_scaling rope_parameters partial_rotary_factor tie_word_embeddings layer_types
    attention_bias mlp_bias sliding_window max_window_layers *_token_id
    *dropout *_pdrop initializer_range pretraining_tp gradient_checkpointing use_cache _* *dtype
    transformers_version transformers.js_config unsloth_* is_llama_config tokenizer_class
    attn_implementation output_attentions output_hidden_states return_dict torchscript use_bfloat16
    id2label label2id tf_legacy_loss chunk_size_feed_forward is_decoder max_sequence_length
    do_sample temperature top_k top_p typical_p m??_length *_penalty num_beam* early_stopping
    num_return_sequences *no_repeat_ngram_size output_scores return_dict_in_generate
    remove_invalid_values
"""
_FIXED_KEYS = {
    "is_causal": True,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "pruned_heads": {},
}
_ROPE_KEYS = """
    type rope_type rope_theta partial_rotary_factor factor low_freq_factor high_freq_factor
    original_max_position_embeddings
"""
_CLASSES = ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel", "Qwen2ForCausalLM", "Qwen2Model")
#: Special tokens that end an answer, although the files may name only one of them.
_ENDS = {"</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}


def in_folder(folder: Path) -> list[Path]:
    """The paths of the model's files in `folder`, with config.json first."""
    return _files(lambda name: folder / name if (folder / name).is_file() else None)


def on_hub(repository: str, revision: str | None = None) -> list[Path]:
    """Download the model's files, all from one commit, and return their paths like `in_folder`."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    def download(name: str) -> Path | None:
        # The client's cache also remembers which files a commit lacks.
        if (cached := try_to_load_from_cache(repository, name, revision=commit)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(repository, name, revision=commit))
        except LocalEntryNotFoundError as error:  # An outage, or a mirror's plain 404.
            cause = error.__cause__ or error
            is_absent = isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404
            if is_absent or constants.HF_HUB_OFFLINE:
                return None
            raise tenjit.Error(
                f"cannot ask the Hub for {name}: {' '.join(str(cause).split())}."
                " If all the model's files are downloaded, set HF_HUB_OFFLINE=1"
            ) from None
        except EntryNotFoundError:
            return None

    try:
        commit = Path(hf_hub_download(repository, "config.json", revision=revision)).parent.name
        return _files(download)
    except tenjit.Error:
        raise
    except Exception as error:  # The client's errors, and its HTTP library's, share no base.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise tenjit.Error(f"there is no such folder, and the Hub gives: {reason}") from None


def _files(find: _Find) -> list[Path]:
    def need(name: str) -> Path:
        if (path := find(name)) is None:
            raise tenjit.Error(f"the model has no {name}")
        return path

    config = need("config.json")
    require("the architecture", _json(config).get("model_type"), *ARCHITECTURES)
    files = [config, need("tokenizer.json"), *filter(None, map(find, _OPTIONAL))]
    if find("model.safetensors") or not (index := find("model.safetensors.index.json")):
        return [*files, need("model.safetensors")]
    return [*files, *(need(Path(n).name) for n in sorted({*_json(index)["weight_map"].values()}))]


def _parsed(path: Path, parse: Callable[[str], _Content]) -> _Content:
    try:
        return parse(str(path))
    except MemoryError:
        raise
    except Exception as error:  # `tokenizers` raises plain `Exception`s.
        raise tenjit.Error(f"{path.name} is damaged: {error}") from None


def _json(path: Path | None) -> dict[str, Any]:
    return _parsed(path, lambda name: dict(json.loads(_text(name)))) if path else {}


def _text(path: str) -> str:
    return Path(path).read_text("utf-8-sig")


def read(paths: list[Path]) -> Checkpoint:
    files = {path.name: path for path in paths}
    config = _json(files["config.json"])
    _check_config(config)
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    architecture = Architecture(
        layers=config["num_hidden_layers"],
        heads=heads,
        key_heads=config.get("num_key_value_heads") or heads,
        head_size=size,
        epsilon=config.get("rms_norm_eps", 1e-6),
        frequencies=tuple(_frequencies(config, size).tolist()),
        interleaved=False,
    )
    weights = _weights([p for p in paths if p.suffix == ".safetensors"])
    if not config.get("tie_word_embeddings") and "output.weight" not in weights:
        raise tenjit.Error("the tensor 'lm_head.weight' is missing")
    _check_biases(weights, config)
    vocabulary = _vocabulary(files, config, len(weights.get("token_embd.weight", ())))
    return Checkpoint(architecture, weights, vocabulary, config["max_position_embeddings"])


def _check_config(config: dict[str, Any]) -> None:
    require("the activation", config.get("hidden_act", "silu"), "silu")
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method")
        raise tenjit.UnsupportedError(f"the quantization {method!r} is not supported: use GGUF")
    check_keys(config, _KNOWN_KEYS, _FIXED_KEYS)
    for name in config.get("architectures") or ():
        require("in architectures, the class", name, *_CLASSES)
    for kind in config.get("layer_types") or ():
        require("in layer_types, the type", kind, "full_attention")
    if config["model_type"] != "qwen2":  # Qwen2 ignores it without `use_sliding_window`.
        window, context = config.get("sliding_window"), config["max_position_embeddings"]
        require("sliding_window =", None if window and window >= context else window, None)


def _check_biases(weights: dict[str, Array], config: dict[str, Any]) -> None:
    """Refuse biases that the config lacks. `transformers` skips them, but the decoder would not."""
    if config["model_type"] == "qwen2":
        wanted = ["attn_q.", "attn_k.", "attn_v."]
    else:
        flags = {"attn_": "attention_bias", "ffn_": "mlp_bias"}
        wanted = [part for part, flag in flags.items() if config.get(flag)]
    for name in weights:
        if name.endswith(".bias") and not any(part in name for part in wanted):
            raise tenjit.Error(f"config.json has no place for the tensor {name!r}")


def _frequencies(config: dict[str, Any], size: int) -> Array:
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = config | own
    scaling = rope.get("rope_type", rope.get("type", "default"))
    require("the RoPE scaling", scaling, "default", "linear", "llama3")
    check_keys(own, _ROPE_KEYS, {})
    require("partial_rotary_factor =", rope.get("partial_rotary_factor") or 1, 1)
    frequencies = rope_frequencies(size, rope.get("rope_theta", 10000))
    if scaling == "default":
        return frequencies
    unscaled = 0.0
    if scaling == "llama3":  # Pairs with many cycles in the original context are not scaled.
        cycles = frequencies * rope["original_max_position_embeddings"] / math.tau
        unscaled = np.interp(cycles, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return frequencies * (unscaled + (1 - unscaled) / rope["factor"])


def _weights(shards: list[Path]) -> dict[str, Array]:
    tensors = (tensor for shard in shards for tensor in _mapped_tensors(shard))
    return {_gguf_name(n): array for n, array in tensors if not n.endswith("rotary_emb.inv_freq")}


def _gguf_name(name: str) -> str:
    """A name that the decoder has no place for stays as it is."""
    parts = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*)\.(weight|bias)", name)
    if not parts or parts[2] not in _GGUF_NAMES:
        return name
    block = f"blk.{parts[1]}." if parts[1] else ""
    return f"{block}{_GGUF_NAMES[parts[2]]}.{parts[3]}"


def _mapped_tensors(shard: Path) -> Iterator[tuple[str, Array]]:
    """The library checks the file, but would copy each tensor out of it."""
    import ml_dtypes  # noqa: F401  (registers bfloat16)
    from safetensors import safe_open

    file, content = _parsed(shard, lambda name: (safe_open(name, "numpy"), MappedWeights(name)))
    offset = 8 + int.from_bytes(content[:8], "little")  # The tensors follow without gaps.
    for name in file.offset_keys():
        kind, shape = (tensor := file.get_slice(name)).get_dtype(), tensor.get_shape()
        dtype = re.sub(r"^(BF|F|I|U)(?=\d+$)", lambda prefix: _KINDS[prefix[0]], kind)
        require(f"for {name!r}, the type", dtype, "float32", "float16", "bfloat16")
        array = np.frombuffer(content, dtype, math.prod(shape), offset)
        offset += array.nbytes
        yield name, array.reshape(shape)


def _vocabulary(files: dict[str, Path], config: dict[str, Any], rows: int) -> Vocabulary:
    tokenizer = _parsed(files["tokenizer.json"], lambda name: Tokenizer.from_str(_text(name)))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings = _json(files.get("tokenizer_config.json"))
    check_keys(settings, "*", {"split_special_tokens": False, "auto_map": None})
    template = settings.get("chat_template")
    if own_file := files.get("chat_template.jinja"):
        template = _parsed(own_file, _text)
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    named = _add_tokens(tokenizer, settings, files, rows)
    given = (config | _json(files.get("generation_config.json"))).get("eos_token_id")
    ends = [*(given if isinstance(given, list) else [given])]
    ends.append(tokenizer.token_to_id(named.get("eos_token", "")))
    added = tokenizer.get_added_tokens_decoder().items()
    ends += [n for n, token in added if token.special and token.content in _ENDS]
    ends = [n for n in ends if n is not None]
    return Vocabulary(TokenTable.of(tokenizer), template, named, ends, adds_bos_to_chats=False)


def _add_tokens(
    tokenizer: Tokenizer, settings: dict[str, Any], files: dict[str, Path], rows: int
) -> dict[str, str]:
    """Add the tokens that files other than tokenizer.json list, as `transformers` does.

    Returns the spellings of the named tokens, such as `bos_token`.
    """
    if "added_tokens_decoder" in settings:
        added = {int(n): _token(entry) for n, entry in settings["added_tokens_decoder"].items()}
    else:  # The older layout.
        settings = settings | _json(files.get("special_tokens_map.json"))
        added = {n: AddedToken(text) for text, n in _json(files.get("added_tokens.json")).items()}
        added |= tokenizer.get_added_tokens_decoder()
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        settings, extra = settings | extra, []
    # The standard names come first, which decides the ids of new tokens.
    names = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    names += [name for name in settings if name.endswith("_token")]
    named = {n: _token(settings[n]) for n in names if isinstance(settings.get(n), str | dict)}
    special = {token.content: token for token in [*named.values(), *map(_token, extra)]}
    tokens = [added[n] for n in sorted(added)]
    listed = {t.content for t in [*tokens, *tokenizer.get_added_tokens_decoder().values()]}
    tokens += [token for spelling, token in special.items() if spelling not in listed]
    size = tokenizer.get_vocab_size()
    for token in tokens:
        if token.content in special:
            token.special = True
        size += (is_new := tokenizer.token_to_id(token.content) is None)
        if size <= rows or not is_new:  # A token for padding often has no row in the model.
            tokenizer.add_tokens([token])
    return {name: token.content for name, token in named.items()}


def _token(entry: str | dict[str, Any]) -> AddedToken:
    if isinstance(entry, str):
        return AddedToken(entry, special=True)
    return AddedToken(**{key: value for key, value in entry.items() if key != "__type"})
