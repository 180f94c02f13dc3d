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
from tenjit.llm import rope
from tenjit.llm.architectures import FAMILIES, Config, Family
from tenjit.llm.checkpoint import Checkpoint, check_keys, check_layers, require
from tenjit.llm.decoder import Architecture
from tenjit.llm.rope import Array, Rope
from tenjit.llm.tokenizer import TokenTable, Vocabulary, decoding_steps

#: Finds one of a model's files by name, or returns None if the model lacks it.
_Find = Callable[[str], Path | None]
_Content = TypeVar("_Content")

#: NumPy's names for the kinds of types in safetensors, such as `F32`.
_KINDS = {"BF": "bfloat", "F": "float", "I": "int", "U": "uint"}
_GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "gate_up", "down")},
    "mlp.gate": "ffn_gate_inp",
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
    num_attention_heads num_key_value_heads max_position_embeddings rms_norm_eps
    rope_theta rope_scaling rope_parameters partial_rotary_factor tie_word_embeddings layer_types
    attention_bias mlp_bias sliding_window max_window_layers *_token_id
    *dropout *_pdrop initializer_range pretraining_tp gradient_checkpointing use_cache _* *dtype
    transformers_version transformers.js_config unsloth_* is_llama_config tokenizer_class
    attn_implementation output_attentions output_hidden_states return_dict torchscript use_bfloat16
    id2label label2id tf_legacy_loss chunk_size_feed_forward is_decoder max_sequence_length
    do_sample temperature top_k top_p typical_p m??_length *_penalty num_beam* early_stopping
    num_return_sequences *no_repeat_ngram_size output_scores return_dict_in_generate
    remove_invalid_values cache_implementation
"""
_FIXED_KEYS = {
    "hidden_act": "silu",
    "is_causal": True,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
    "tie_encoder_decoder": False,
    "pruned_heads": {},
}
#: For each kind of RoPE scaling, its own keys.
_ROPE_KEYS = {
    "default": "",
    "linear": "",
    "llama3": "low_freq_factor high_freq_factor",
    "yarn": "attention_factor mscale mscale_all_dim beta_fast beta_slow truncate finetuned",
    "longrope": "attention_factor short_factor long_factor",
}
_SHARED_ROPE_KEYS = """
    type rope_type rope_theta partial_rotary_factor factor original_max_position_embeddings
"""
#: Models that see images too: the `model_type` of their `text_config`, and their other keys.
_MULTIMODAL = {"gemma3": "gemma3_text"}
_MULTIMODAL_KEYS = "text_config vision_config mm_tokens_per_image *_token_index"
_VISION_TENSORS = "vision_tower.", "multi_modal_projector."
#: Keys of generation_config.json that force or forbid tokens in ways that are not implemented.
_CONSTRAINTS = """
    begin_suppress_tokens sequence_bias force_words_ids constraints forced_bos_token_id
    forced_eos_token_id forced_decoder_ids
"""
#: The steps of GPT-2's and SentencePiece's decoders, which `Tokenizer.piece` stands for.
_DECODERS = "ByteLevel Metaspace Replace ByteFallback Fuse Strip"
#: Special tokens that end an answer, although the files may name only one of them.
_ENDS = """
    </s> <|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <end_of_turn>
"""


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
    require("the architecture", _json(config).get("model_type"), *FAMILIES, *_MULTIMODAL)
    if find("adapter_config.json"):  # With peft, `transformers` applies it to the weights.
        problem = "merge it into the weights first, with peft's merge_and_unload"
        raise tenjit.UnsupportedError(f"the model has an adapter_config.json: {problem}")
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
    given = _text_config(_json(files["config.json"]))
    family = FAMILIES[given["model_type"]]
    _check_config(given, family)
    weights = _weights([p for p in paths if p.suffix == ".safetensors"], family)
    try:
        config = family.config(given)
        check_layers(weights, config.num_hidden_layers)
        architecture = family.architecture(config, *_ropes(config, family))
        context = config.max_position_embeddings
    except AttributeError as error:
        raise KeyError(error.name) from None
    _check_windows(config, family, architecture)
    if not config.tie_word_embeddings and "output.weight" not in weights:
        raise tenjit.Error("the tensor 'lm_head.weight' is missing")
    _check_biases(weights, config, family)
    vocabulary = _vocabulary(files, given, len(weights.get("token_embd.weight", ())))
    return Checkpoint(architecture, weights, vocabulary, context)


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the language model, which is only a part of a multimodal one."""
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method")
        raise tenjit.UnsupportedError(f"the quantization {method!r} is not supported: use GGUF")
    if (kind := _MULTIMODAL.get(config["model_type"])) is None:
        return config
    check_keys(config, f"{_KNOWN_KEYS} {_MULTIMODAL_KEYS}", _FIXED_KEYS)
    text = config["text_config"]
    require("in text_config, the architecture", text.get("model_type", kind), kind)
    require("final_logit_softcapping =", text.get("final_logit_softcapping"), None)
    outer = ("architectures", "eos_token_id", "tie_word_embeddings")
    return text | {"model_type": kind} | {key: config[key] for key in outer if key in config}


def _check_config(config: dict[str, Any], family: Family) -> None:
    own = [*family.defaults, *family.harmless.split()]
    fixed = {key: value for key, value in _FIXED_KEYS.items() if key not in own} | {**family.fixed}
    if "hidden_act" in fixed:
        require("the activation", config.get("hidden_act", "silu"), "silu")
    check_keys(config, " ".join([_KNOWN_KEYS, *own]), fixed)
    endings = "ForCausalLM", "ForConditionalGeneration", "Model"
    classes = [start + end for start in family.classes.split() for end in endings]
    for name in config.get("architectures") or ():
        require("in architectures, the class", name, *classes)


def _check_windows(config: Config, family: Family, architecture: Architecture) -> None:
    """Refuse the windows of a config that its family has no use for."""
    for kind, layer in zip(config.layer_types or (), architecture.layers):
        kinds = ["sliding_attention"] if layer.window else ["full_attention", "attention"]
        require("in layer_types, the type", kind, *kinds)
    if "sliding_window" not in family.defaults and (size := getattr(config, "sliding_window", 0)):
        require("sliding_window =", size if size < config.max_position_embeddings else None, None)


def _check_biases(weights: dict[str, Array], config: Config, family: Family) -> None:
    """Refuse biases that the config lacks. `transformers` skips them, but the decoder would not."""
    flags = {"attn_": "attention_bias", "ffn_": "mlp_bias"}
    wanted = [f"{name}." for name in family.biased]
    wanted += [p for p, flag in flags.items() if flag in family.defaults and getattr(config, flag)]
    for name in weights:
        if name.endswith(".bias") and not any(part in name for part in wanted):
            raise tenjit.Error(f"config.json has no place for the tensor {name!r}")


def _ropes(config: Config, family: Family) -> tuple[Rope, Rope | None]:
    """The model's RoPE, and that of its layers with a window if they have their own."""
    scaling, given = (
        getattr(config, f"rope_{name}", None) or {} for name in ("scaling", "parameters")
    )
    if "rope_local_base_freq" not in family.defaults:
        return _rope(config, family, scaling or given), None
    check_keys(given, "full_attention sliding_attention", {})
    local = {"rope_theta": config.rope_local_base_freq} | (given.get("sliding_attention") or {})
    require("the sliding layers' RoPE scaling", local.get("rope_type", "default"), "default")
    full = (given.get("full_attention") or {"rope_type": "default"}) | scaling
    return _rope(config, family, full), _rope(config, family, local)


def _rope(config: Config, family: Family, own: dict[str, Any]) -> Rope:
    scaling = own.get("rope_type", own.get("type", "default"))
    if scaling in ("su", "yarn") and "long_factor" in own:  # Phi-3's earlier names for it.
        scaling = "longrope"
    require("the RoPE scaling", scaling, *_ROPE_KEYS)
    check_keys(own, f"{_SHARED_ROPE_KEYS} {_ROPE_KEYS[scaling]}", {})
    given, context = vars(config) | own, config.max_position_embeddings
    share, base = given.get("partial_rotary_factor") or 1, given["rope_theta"]
    if "partial_rotary_factor" not in family.defaults:
        require("partial_rotary_factor =", share, 1)
    width = int(config.head_dim * share)
    trained = (own | vars(config)).get("original_max_position_embeddings") or context
    frequencies, factor = (
        rope.plain_frequencies(width, base),
        own.get("factor") or context / trained,
    )
    magnitude, long = 1.0, None
    match scaling:
        case "linear":
            frequencies /= own["factor"]
        case "llama3":
            bounds = own["low_freq_factor"], own["high_freq_factor"]
            frequencies *= rope.llama3_stretch(frequencies, own["factor"], trained, *bounds)
        case "yarn":
            cycles, truncates = (
                (own.get("beta_fast") or 32, own.get("beta_slow") or 1),
                own.get("truncate", True),
            )
            frequencies *= rope.yarn_stretch(width, base, factor, trained, cycles, truncates)
            above, below = own.get("mscale"), own.get("mscale_all_dim")
            above, below = (above, below) if above and below else (1, 0)
            magnitude = rope.yarn_magnitude(factor, above) / rope.yarn_magnitude(factor, below)
        case "longrope":
            frequencies, long = (frequencies / own[f"{n}_factor"] for n in ("short", "long"))
            magnitude = rope.longrope_magnitude(factor, trained)
    stretch = () if long is None else (trained, tuple(long.tolist()))
    return Rope(
        tuple(frequencies.tolist()), False, own.get("attention_factor") or magnitude, *stretch
    )


def _weights(shards: list[Path], family: Family) -> dict[str, Array]:
    """The tensors under their GGUF names. One that the decoder has no place for keeps its own."""
    names, weights = _GGUF_NAMES | {**family.tensors}, {}
    stacks: dict[str, dict[int, Array]] = {}
    for name, array in (tensor for shard in shards for tensor in _mapped_tensors(shard)):
        short = re.sub(r"^(model\.|language_model\.)*", "", name)
        if short.endswith("rotary_emb.inv_freq") or short.startswith(_VISION_TENSORS):
            continue
        expert = re.search(r"(?<=\.experts\.)(\d+)\.", short)
        short = re.sub(r"(?<=\.experts\.)\d+\.", "", short)
        parts = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*?)(?:\.(weight|bias))?", short)
        if parts and parts[2] in names:
            name = f"blk.{parts[1]}." * bool(parts[1]) + f"{names[parts[2]]}.{parts[3] or 'weight'}"
        if expert:
            stacks.setdefault(name, {})[int(expert[1])] = array
        elif family.norm_offset and name.endswith("norm.weight"):
            weights[name] = array.astype(np.float32) + family.norm_offset
        else:
            weights[name] = array
    for name, stack in stacks.items():
        if missing := set(range(len(stack))) - stack.keys():
            raise tenjit.Error(f"expert {min(missing)} of the tensor {name!r} is missing")
        weights[name] = np.stack([stack[number] for number in range(len(stack))])
    return weights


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
    tokenizer = _parsed(files["tokenizer.json"], lambda name: _tokenizer(_text(name), rows))
    for step in decoding_steps(tokenizer):
        require("the tokenizer's decoder", step, *_DECODERS.split())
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
    generation = _json(files.get("generation_config.json"))
    given = (config | generation).get("eos_token_id")
    ends = [*(given if isinstance(given, list) else [given])]
    ends.append(tokenizer.token_to_id(named.get("eos_token", "")))
    added = tokenizer.get_added_tokens_decoder().items()
    ends += [n for n, token in added if token.special and token.content in _ENDS.split()]
    ends = [n for n in ends if n is not None]
    rules = _generation_rules(generation, rows)
    return Vocabulary(TokenTable.of(tokenizer), template, named, ends, False, *rules)


def _generation_rules(generation: dict[str, Any], rows: int) -> tuple[list[int], list[str]]:
    """The tokens that generation_config.json suppresses, and the texts at which it stops."""
    given = {key: value for key, value in generation.items() if value != []}
    check_keys(given, "*", dict.fromkeys(_CONSTRAINTS.split()))
    words, stops = given.get("bad_words_ids") or [], given.get("stop_strings") or []
    require("in bad_words_ids, a word of so many tokens:", max(map(len, words), default=1), 1)
    tokens = [*(given.get("suppress_tokens") or ()), *(word[0] for word in words)]
    return [n for n in tokens if 0 <= n < rows], [stops] if isinstance(stops, str) else stops


def _tokenizer(text: str, rows: int) -> Tokenizer:
    """Without the added tokens that the model has no rows for, such as Gemma's for an image."""
    tokenizer = Tokenizer.from_str(text)
    if max(tokenizer.get_added_tokens_decoder(), default=0) < rows:
        return tokenizer
    definition = json.loads(text)
    definition["added_tokens"] = [t for t in definition["added_tokens"] if t["id"] < rows]
    return Tokenizer.from_str(json.dumps(definition))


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
    settings = settings | (settings.get("model_specific_special_tokens") or {})
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        settings, extra = settings | extra, None
    extra = extra or settings.get("additional_special_tokens") or []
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
