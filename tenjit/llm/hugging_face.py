"""Reads a model in Hugging Face's format: JSON and safetensors, in a folder or on the Hub."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tokenizers

import tenjit
from tenjit.llm.checkpoint import ARCHITECTURES, Checkpoint, frequencies, supported
from tenjit.llm.decoder import Architecture, Array
from tenjit.llm.lexicon import Lexicon
from tenjit.llm.text import Vocabulary

#: From a file's name to the file, if the model has it.
Find = Callable[[str], Path | None]
_Content = TypeVar("_Content")

_OPTIONAL = ("tokenizer_config.json", "generation_config.json", "chat_template.jinja")


def in_folder(folder: Path) -> list[Path]:
    return _files(lambda name: folder / name if (folder / name).is_file() else None)


def on_hub(repository: str) -> list[Path]:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def download(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name, revision=commit))
        except EntryNotFoundError:
            return None

    try:
        # Files of a known commit are found in the client's cache without asking again.
        commit = Path(hf_hub_download(repository, "config.json")).parent.name
        return _files(download)
    except tenjit.Error:
        raise
    except Exception as error:  # The client's errors, and its HTTP library's, share no base.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise tenjit.Error(f"there is no such folder, and the Hub gives: {reason}") from None


def _files(find: Find) -> list[Path]:
    def need(name: str) -> Path:
        if (path := find(name)) is None:
            raise tenjit.Error(f"the model has no {name}")
        return path

    config = need("config.json")
    supported("the architecture", _json(config).get("model_type"), *ARCHITECTURES)
    files = [config, need("tokenizer.json"), *filter(None, map(find, _OPTIONAL))]
    if find("model.safetensors") or not (index := find("model.safetensors.index.json")):
        return [*files, need("model.safetensors")]
    return [*files, *(need(Path(n).name) for n in sorted({*_json(index)["weight_map"].values()}))]


def _parsed(path: Path, parse: Callable[[str], _Content]) -> _Content:
    try:
        return parse(str(path))
    except MemoryError:
        raise
    except Exception as error:  # `tokenizers` raises nothing more particular.
        raise tenjit.Error(f"{path.name} is damaged: {error}") from None


def _json(path: Path | None) -> dict[str, Any]:
    return _parsed(path, lambda name: dict(json.loads(Path(name).read_bytes()))) if path else {}


def read(paths: list[Path]) -> Checkpoint:
    files = {path.name: path for path in paths}
    config = _json(files["config.json"])
    supported("the activation", config.get("hidden_act", "silu"), "silu")
    supported("use_sliding_window =", config.get("use_sliding_window", False), False)
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method")
        raise tenjit.UnsupportedError(f"the quantization {method!r} is not supported: use GGUF")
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
    weights = _weights([p for p in paths if p.suffix == ".safetensors"], architecture.layers)
    if not config.get("tie_word_embeddings") and "output.weight" not in weights:
        raise tenjit.Error("the tensor 'lm_head.weight' is missing")
    vocabulary = _vocabulary(files, config)
    return Checkpoint(architecture, weights, vocabulary, config["max_position_embeddings"])


def _frequencies(config: dict[str, Any], size: int) -> Array:
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    scaling = rope.get("rope_type", rope.get("type", "default"))
    supported("the RoPE scaling", scaling, "default", "linear", "llama3")
    supported("partial_rotary_factor =", rope.get("partial_rotary_factor") or 1, 1)
    turns = frequencies(size, rope.get("rope_theta", 10000))
    if scaling == "default":
        return turns
    kept = 0.0
    if scaling == "llama3":  # Pairs that turned many times in the original context keep their pace.
        cycles = turns * rope["original_max_position_embeddings"] / math.tau
        kept = np.interp(cycles, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return turns * (kept + (1 - kept) / rope["factor"])


def _weights(shards: list[Path], layers: int) -> dict[str, Array]:
    import gguf
    import ml_dtypes  # noqa: F401  (registers bfloat16)
    from safetensors.numpy import load_file

    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), {}
    for shard in shards:
        for name, array in _parsed(shard, load_file).items():
            supported(f"for {name!r}, the type", array.dtype.name, "float32", "float16", "bfloat16")
            if not name.endswith("rotary_emb.inv_freq"):
                weights[names.get_name(name, (".weight", ".bias")) or name] = array
    return weights


def _vocabulary(files: dict[str, Path], config: dict[str, Any]) -> Vocabulary:
    tokenizer = _parsed(files["tokenizer.json"], tokenizers.Tokenizer.from_file)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    settings = _json(files.get("tokenizer_config.json"))
    template = settings.get("chat_template")
    if own_file := files.get("chat_template.jinja"):
        template = own_file.read_text("utf-8")
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    marks = (settings.get(name) or "" for name in ("bos_token", "eos_token"))
    bos, eos = (mark["content"] if isinstance(mark, dict) else mark for mark in marks)
    named = (config | _json(files.get("generation_config.json"))).get("eos_token_id")
    ends = [*(named if isinstance(named, list) else [named]), tokenizer.token_to_id(eos)]
    return Vocabulary(Lexicon.of(tokenizer), template, bos, eos, [n for n in ends if n is not None])
