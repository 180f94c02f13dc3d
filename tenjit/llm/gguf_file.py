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
from tenjit.llm.checkpoint import ARCHITECTURES, Checkpoint, check_keys, require, rope_frequencies
from tenjit.llm.decoder import Architecture, Array
from tenjit.llm.tokenizer import TokenTable, Vocabulary

#: See `check_keys` for these two. `ARCH` stands for the architecture's name.
_KNOWN_KEYS = """
    GGUF.* general.* quantize.* split.* mradermacher.*
    ARCH.block_count ARCH.context_length ARCH.embedding_length ARCH.feed_forward_length
    ARCH.vocab_size ARCH.expert_count ARCH.attention.head_count ARCH.attention.head_count_kv
    ARCH.attention.key_length ARCH.attention.value_length ARCH.attention.layer_norm_rms_epsilon
    ARCH.attention.layer_norm_epsilon ARCH.rope.dimension_count ARCH.rope.freq_base
    ARCH.rope.scale_linear ARCH.rope.scaling.type ARCH.rope.scaling.factor
    ARCH.rope.scaling.attn_factor ARCH.rope.scaling.original_context_length
    ARCH.rope.scaling.finetuned
    tokenizer.chat_template* tokenizer.huggingface.json tokenizer.ggml.model tokenizer.ggml.pre
    tokenizer.ggml.tokens tokenizer.ggml.token_type* tokenizer.ggml.scores tokenizer.ggml.merges
    tokenizer.ggml.*_token_id tokenizer.ggml.add_bos_token tokenizer.ggml.add_sep_token
    tokenizer.ggml.add_space_prefix tokenizer.ggml.clean_spaces tokenizer.ggml.normalizer.nfc
"""
_FIXED_KEYS = {
    "general.type": "model",
    "ARCH.attention.causal": True,
    "ARCH.attention.sliding_window": 0,
    "ARCH.expert_used_count": 0,
    "ARCH.pooling_type": 0,
    "ARCH.tensor_data_layout": "Meta AI original pth",
    "tokenizer.ggml.add_eos_token": False,
    "tokenizer.ggml.remove_extra_whitespaces": False,
}

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: The patterns that each pre-tokenizer applies, in order, to split text into words.
_PRE_TOKENIZERS = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "gpt-2": [_GPT2],
    "llama-bpe": [_LLAMA3],
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
    "smollm": [r"\p{N}", _GPT2],
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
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
    kind = metadata["general.architecture"]
    require("the architecture", kind, *ARCHITECTURES)
    weights = {tensor.name: _weight(tensor) for tensor in tensors}

    def setting(name: str, default: Any) -> Any:
        return metadata.get(f"{kind}.{name}", default)

    require("the number of experts", setting("expert_count", 0), 0)
    heads = metadata[f"{kind}.attention.head_count"]
    size = setting("attention.key_length", 0) or metadata[f"{kind}.embedding_length"] // heads
    require("the number of rotated features", setting("rope.dimension_count", size), size)
    scaling = setting("rope.scaling.type", "linear")
    require("the RoPE scaling", scaling, "none", "linear")
    require("RoPE's attention factor", setting("rope.scaling.attn_factor", 1), 1)
    frequencies = rope_frequencies(size, setting("rope.freq_base", 10000))
    frequencies /= weights.pop("rope_freqs.weight", 1)
    if scaling == "linear":
        frequencies /= setting("rope.scaling.factor", setting("rope.scale_linear", 1)) or 1
    architecture = Architecture(
        layers=metadata[f"{kind}.block_count"],
        heads=heads,
        key_heads=setting("attention.head_count_kv", heads),
        head_size=size,
        epsilon=metadata[f"{kind}.attention.layer_norm_rms_epsilon"],
        frequencies=tuple(frequencies.tolist()),
        interleaved=kind == "llama",
    )
    vocabulary, context = _vocabulary(metadata), metadata[f"{kind}.context_length"]
    fixed = {key.replace("ARCH", kind): value for key, value in _FIXED_KEYS.items()}
    check_keys(metadata, _KNOWN_KEYS.replace("ARCH", kind), fixed)
    return Checkpoint(architecture, weights, vocabulary, context)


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
    metadata = {name: field.contents() for name, field in reader.fields.items()}
    return metadata, reader.tensors


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        """Unlike the base class's, this detects a truncated file. It is also much faster."""
        dtype, size = np.dtype(dtype), len(self.data)
        if (end := offset + dtype.itemsize * int(count)) > size:
            raise tenjit.Error(f"the file is truncated: it has {size} bytes of at least {end}")
        return np.ndarray(int(count), dtype, self.data, offset)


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
        bos, eos, wants_bos = setting("bos_token_id"), setting("eos_token_id"), pre == "llama-bpe"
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
    if bos is not None and setting("add_bos_token", wants_bos):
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
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=pre == "llama-bpe"))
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
