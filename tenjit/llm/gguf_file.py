"""Reads a GGUF file, or the parts of a split one: the architecture, weights and vocabulary."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

import tenjit
from tenjit.llm import rope
from tenjit.llm.architectures import FAMILIES, Gguf
from tenjit.llm.checkpoint import Checkpoint, check_keys, check_layers, require
from tenjit.llm.rope import Array, Rope
from tenjit.llm.tokenizer import TokenTable, Vocabulary

_FAMILIES = {family.gguf.name: (family, family.gguf) for family in FAMILIES.values() if family.gguf}
#: See `check_keys` for these four. The first two are of keys that follow the architecture's name,
#: where those that are read are known too.
_HARMLESS_SETTINGS = """
    feed_forward_length vocab_size attention.value_length attention.layer_norm_epsilon
    rope.scaling.finetuned
"""
_FIXED_SETTINGS = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "pooling_type": 0,
    "tensor_data_layout": "Meta AI original pth",
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
}
_KNOWN_KEYS = """
    GGUF.* general.* quantize.* split.* mradermacher.*
    tokenizer.chat_template* tokenizer.huggingface.json tokenizer.ggml.model tokenizer.ggml.pre
    tokenizer.ggml.tokens tokenizer.ggml.token_type* tokenizer.ggml.scores tokenizer.ggml.merges
    tokenizer.ggml.*_token_id tokenizer.ggml.add_bos_token tokenizer.ggml.add_sep_token
    tokenizer.ggml.add_space_prefix tokenizer.ggml.clean_spaces tokenizer.ggml.normalizer.nfc
"""
_FIXED_KEYS = {
    "general.type": "model",
    "tokenizer.ggml.add_eos_token": False,
    "tokenizer.ggml.remove_extra_whitespaces": False,
}

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
#: A word that ends where a small letter meets a capital.
_CASED_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_CAPITAL}*{_SMALL}+|{_CAPITAL}+{_SMALL}*)"
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
#: The patterns that each pre-tokenizer applies, in order, to split text into words.
_PRE_TOKENIZERS = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "gpt-2": [_GPT2],
    "gpt-4o": [rf"{_CASED_WORD}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{{N}}{{1,3}}|{_SIGNS_AND_SPACES}"],
    "dbrx": [_LLAMA3],
    "llama-bpe": [_LLAMA3],
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
    "smollm": [r"\p{N}", _GPT2],
    "tekken": [rf"{_CASED_WORD}|\p{{N}}|{_SIGNS_AND_SPACES}"],
}
_ALIASES = {
    **dict.fromkeys(["llama3", "llama-v3"], "llama-bpe"),
    **dict.fromkeys(["refact", "starcoder"], "smollm"),
    "deepseek-r1-qwen": "qwen2",
    "smaug-bpe": "dbrx",
    "pixtral": "tekken",
}
#: These take a word that is a token as it is, and by default start a text with BOS.
_WHOLE_WORDS = "llama-bpe", "tekken"
#: Tokens that end an answer. Converters often mislabel them, so llama.cpp goes by their spelling.
_END_SPELLINGS = """
    </s> <eos> [EOS] <EOT> _<EOT> [EOT] [e~[ <turn|> <end_of_turn> <end_of_utterance> <|end|>
    <|endoftext|> <|end_of_text|> <|im_end|> <|ifm|im_end|> <|eot|> <|eot_id|> <|eom_id|>
    <|return|> <|call|> <|calls|> <|flush|> <|tool_response> <\uff5cend▁of▁sentence\uff5c>
"""
#: Those of code models. Each group is looked for only if the file does not give its token's id.
_FILL_IN_MIDDLE_ENDS = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}


def read(paths: list[Path]) -> Checkpoint:
    metadata, tensors = _read_parts(paths)
    require("the architecture", metadata["general.architecture"], *_FAMILIES)
    family, own = _FAMILIES[metadata["general.architecture"]]
    weights = {_renamed(tensor.name, own): _weight(tensor) for tensor in tensors}
    get = _Settings(metadata, own)
    key_heads = get("attention.head_count_kv", None)
    if isinstance(key_heads, list):  # One for each layer.
        require("the numbers of key heads", key_heads, key_heads[:1] * len(key_heads))
        key_heads = key_heads[0]
    config = family.config(
        {
            "num_hidden_layers": get("block_count"),
            "hidden_size": get("embedding_length"),
            "num_attention_heads": get("attention.head_count"),
            "num_key_value_heads": key_heads,
            "head_dim": get("attention.key_length", None),
            "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
            **own.config(get),
        }
    )
    width = get("rope.dimension_count", config.head_dim)
    if "partial_rotary_factor" not in family.defaults:
        require("the number of rotated features", width, config.head_dim)
    window_rope = None
    if base := getattr(config, "rope_local_base_freq", None):
        frequencies = tuple(rope.plain_frequencies(width, base).tolist())
        window_rope = Rope(frequencies, own.interleaved, get("rope.scaling.attn_factor", 1))
    full_rope, context = _rope(get, weights, width, own.interleaved), get("context_length")
    get.check_others()
    check_layers(weights, config.num_hidden_layers)
    architecture = family.architecture(config, full_rope, window_rope)
    return Checkpoint(architecture, weights, _vocabulary(metadata), context, True)


class _Settings:
    """Reads the keys that follow the architecture's name, and notes which it has read."""

    def __init__(self, metadata: Mapping[str, Any], own: Gguf) -> None:
        self._metadata, self._own, self._read = metadata, own, set[str]()

    def __call__(self, name: str, *default: Any) -> Any:
        self._read.add(name)
        key = f"{self._own.name}.{name}"
        return self._metadata.get(key, *default) if default else self._metadata[key]

    def check_others(self) -> None:
        """Refuse the file's other keys, unless they are known to be harmless."""
        own = self._own
        known = [*self._read, *own.harmless.split()]
        fixed = {n: value for n, value in _FIXED_SETTINGS.items() if n not in known} | {**own.fixed}
        patterns = " ".join(f"{own.name}.{name}" for name in [*known, *_HARMLESS_SETTINGS.split()])
        fixed = {f"{own.name}.{name}": value for name, value in fixed.items()}
        check_keys(self._metadata, f"{_KNOWN_KEYS} {patterns}", fixed | _FIXED_KEYS)


def _renamed(name: str, own: Gguf) -> str:
    return ".".join(own.tensors.get(part, part) for part in name.split("."))


def _rope(get: _Settings, weights: dict[str, Any], width: int, interleaved: bool) -> Rope:
    """It takes its tensors, which divide the frequencies, out of `weights`."""
    scaling, base = get("rope.scaling.type", "linear"), get("rope.freq_base", 10_000)
    require("the RoPE scaling", scaling, "none", "linear", "yarn", "longrope")
    factor = get("rope.scaling.factor", get("rope.scale_linear", 1)) or 1
    trained = get("rope.scaling.original_context_length", 0) or get("context_length")
    frequencies, magnitude = rope.plain_frequencies(width, base), get("rope.scaling.attn_factor", 1)
    if scaling == "yarn":
        frequencies *= rope.yarn_stretch(width, base, factor, trained)
        magnitude *= rope.yarn_magnitude(factor)
    elif scaling != "none":
        frequencies /= factor

    def divided(name: str) -> tuple[float, ...]:
        return tuple((frequencies / weights.pop(f"{name}.weight", 1)).tolist())

    if "rope_factors_long.weight" not in weights:
        return Rope(divided("rope_freqs"), interleaved, magnitude)
    short, long = divided("rope_factors_short"), divided("rope_factors_long")
    return Rope(short, interleaved, magnitude, trained, long)


def _read_parts(paths: list[Path]) -> tuple[dict[str, Any], list[gguf.ReaderTensor]]:
    """The metadata of a split model's first part, and the tensors of all its parts."""
    parts = list(map(read_file, paths))
    for number, (path, (metadata, _)) in enumerate(zip(paths, parts)):
        own, count = metadata.get("split.no", number), metadata.get("split.count") or len(paths)
        if (own, count) != (number, len(paths)):
            raise tenjit.Error(
                f"{path.name} is part {own + 1} of {count} of a split model, whose parts must lie"
                f" together, named NAME-00001-of-{count:05}.gguf and so on"
            )
    metadata, tensors = parts[0][0], [tensor for _, own in parts for tensor in own]
    found = len({tensor.name for tensor in tensors})
    if found != (expected := metadata.get("split.tensors.count", len(tensors))):
        raise tenjit.Error(f"expected {expected} tensors in the model's parts, got {found}")
    return metadata, tensors


def read_file(path: Path) -> tuple[dict[str, Any], list[gguf.ReaderTensor]]:
    """The metadata and the tensors of one GGUF file."""
    with open(path, "rb") as file:
        magic = file.read(4)
    if not magic or not b"GGUF".startswith(magic):
        raise tenjit.Error("this is not a GGUF file" if magic else "the file is empty")
    try:
        reader = _Reader(path)
    except ValueError as error:
        if "GGMLQuantizationType" not in str(error):
            raise
        number = str(error).split()[0].removeprefix("np.uint32(").rstrip(")")
        raise tenjit.UnsupportedError(f"the tensor type {number} is unknown") from None
    require("the byte order", reader.endianess.name, "LITTLE")
    metadata = {
        name: field.parts[-1] if isinstance(field.parts[-1], list) else field.contents()
        for name, field in reader.fields.items()
    }
    return metadata, reader.tensors


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        """Unlike the base class's, this detects a truncated file. It is also much faster."""
        dtype, size = np.dtype(dtype), len(self.data)
        if (end := offset + dtype.itemsize * int(count)) > size:
            raise tenjit.Error(f"the file is truncated: it has {size} bytes of at least {end}")
        return np.ndarray(int(count), dtype, self.data, offset)

    def _get_field_parts(self, start: int, raw_type: int) -> tuple[int, list[Any], Any, Any]:
        """Read an array as one list. The base class makes several objects for each element."""
        array, string = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING
        is_plain = raw_type == array and self.endianess.name == "LITTLE"
        if not is_plain or (kind := self._get(start, "<u4")[0]) == array:
            return super()._get_field_parts(start, raw_type)
        count, offset = int(self._get(start + 4, "<u8")[0]), start + 12
        if kind != string:
            values = self._get(offset, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count)
            return offset + values.nbytes - start, [values.tolist()], [], [array]
        data, texts = self.data.data, []
        for _ in range(count):
            first = offset + 8
            if (offset := first + int.from_bytes(data[offset:first], "little")) > len(data):
                self._get(offset, np.uint8, 0)  # It raises.
            texts.append(str(data[first:offset], "utf-8"))
        return offset - start, [texts], [], [array]


def _weight(tensor: gguf.ReaderTensor) -> Any:
    kind = tensor.tensor_type.name
    if kind in ("F32", "F16", "BF16"):
        return tensor.data.view(ml_dtypes.bfloat16) if kind == "BF16" else tensor.data
    try:
        return tenjit.QuantizedArray(tensor.data, kind)
    except tenjit.Error as error:
        raise type(error)(f"the tensor {tensor.name!r} of type {kind}: {error}") from None


def _vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    def setting(name: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{name}", default)

    kind, tokens = metadata["tokenizer.ggml.model"], metadata["tokenizer.ggml.tokens"]
    require("the tokenizer", kind, "gpt2", "llama")
    types = list(setting("token_type", [TokenType.NORMAL] * len(tokens)))
    ends = _ends_by_spelling(tokens, metadata)
    for end in ends:
        types[end] = TokenType.CONTROL
    ids = {token: n for n, token in enumerate(tokens) if types[n] != TokenType.UNUSED}
    if kind == "llama":
        unknown, prefix = tokens[setting("unknown_token_id", 0)], setting("add_space_prefix", True)
        tokenizer = _sentencepiece(ids, metadata["tokenizer.ggml.scores"], unknown, prefix)
        bos, eos, wants_bos = setting("bos_token_id", 1), setting("eos_token_id", 2), True
    else:
        pre = _ALIASES.get(pre := setting("pre", "default"), pre)
        tokenizer = _byte_level_bpe(ids, metadata["tokenizer.ggml.merges"], pre)
        bos, eos, wants_bos = setting("bos_token_id"), setting("eos_token_id"), pre in _WHOLE_WORDS
        if setting("normalizer.nfc", pre == "qwen2"):
            tokenizer.normalizer = normalizers.NFC()

    # Phi-3's special tokens absorb the white space after them. llama.cpp also detects it by name.
    is_phi3 = re.search("phi-?3", metadata.get("general.name", ""), re.IGNORECASE)
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=token_type != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=bool(is_phi3) and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, token_type in zip(tokens, types)
            if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    if setting("add_bos_token", wants_bos):
        if bos is None:
            raise tenjit.Error("a text is to start with BOS, but there is no bos_token_id")
        start = {"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])
    given = [eos, *(setting(f"{name}_token_id") for name in ("eot", "eom", *_FILL_IN_MIDDLE_ENDS))]
    ends += [n for n in given if n is not None]
    named = {
        f"{name}_token": tokens[n] for name, n in [("bos", bos), ("eos", eos)] if n is not None
    }
    template = metadata.get("tokenizer.chat_template")
    return Vocabulary(TokenTable.of(tokenizer), template, named, ends, adds_bos_to_chats=True)


def _ends_by_spelling(tokens: list[str], metadata: Mapping[str, Any]) -> list[int]:
    spellings = set(_END_SPELLINGS.split())
    for name, usual in _FILL_IN_MIDDLE_ENDS.items():
        if f"tokenizer.ggml.{name}_token_id" not in metadata:
            spellings.update(usual.split())
    found = {token: n for n, token in enumerate(tokens) if token in spellings}
    if found.keys() & {"<|call|>", "<|calls|>"} and found.keys() & {"<|return|>", "<|flush|>"}:
        found.pop("<|end|>", None)  # In such a model it ends only a part of an answer.
    if "<|tool_response>" in found:
        found.pop("</s>", None)  # In such a model it is an HTML tag.
    return list(found.values())


def _byte_level_bpe(ids: dict[str, int], merges: list[str], pre: str) -> Tokenizer:
    require("the pre-tokenizer", pre, *_PRE_TOKENIZERS)
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=pre in _WHOLE_WORDS))
    cuts = [Split(Regex(pattern), "isolated") for pattern in _PRE_TOKENIZERS[pre]]
    tokenizer.pre_tokenizer = Sequence([*cuts, ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    ids: dict[str, int], scores: list[float], unknown: str, prefix: bool
) -> Tokenizer:
    """SentencePiece as BPE, with the merges ranked by the score of the token that each makes."""
    ranked = sorted(ids, key=lambda token: -scores[ids[token]])
    halves = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token), 0, -1))
    pairs = [(left, right) for left, right in halves if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, pairs, unk_token=unknown, byte_fallback=True))
    steps = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer
