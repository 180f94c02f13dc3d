"""Builds a tokenizer from the vocabulary in a GGUF file."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from tenjit.llm.checkpoint import supported
from tenjit.llm.lexicon import Lexicon
from tenjit.llm.text import Vocabulary

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: The patterns by which each pre-tokenizer cuts text into words, one after another.
_WORDS = {
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "gpt-2": [_GPT2],
    "llama-bpe": [_LLAMA3],
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
    "smollm": [r"\p{N}", _GPT2],
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    def setting(name: str, default: Any = None) -> Any:
        return metadata.get(f"tokenizer.ggml.{name}", default)

    kind, tokens = metadata["tokenizer.ggml.model"], metadata["tokenizer.ggml.tokens"]
    supported("the tokenizer", kind, "gpt2", "llama")
    roles = setting("token_type", [TokenType.NORMAL] * len(tokens))
    ids = {token: n for n, token in enumerate(tokens) if roles[n] != TokenType.UNUSED}
    if kind == "llama":
        unknown, prefix = tokens[setting("unknown_token_id", 0)], setting("add_space_prefix", True)
        tokenizer = _sentencepiece(ids, metadata["tokenizer.ggml.scores"], unknown, prefix)
        bos, eos, wants_bos = setting("bos_token_id", 1), setting("eos_token_id", 2), True
    else:
        pre = _ALIASES.get(pre := setting("pre", "default"), pre)
        tokenizer = _byte_pairs(ids, metadata["tokenizer.ggml.merges"], pre)
        bos, eos, wants_bos = setting("bos_token_id"), setting("eos_token_id"), pre == "llama-bpe"

    tokenizer.add_tokens(
        [
            AddedToken(token, special=role != TokenType.USER_DEFINED, normalized=False)
            for token, role in zip(tokens, roles)
            if role in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    if bos is not None and setting("add_bos_token", wants_bos):
        start = {"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])
    ends = [n for n in (eos, setting("eot_token_id"), setting("eom_token_id")) if n is not None]
    bos, eos = ("" if n is None else tokens[n] for n in (bos, eos))
    template = metadata.get("tokenizer.chat_template")
    return Vocabulary(Lexicon.of(tokenizer), template, bos, eos, ends)


def _byte_pairs(ids: dict[str, int], merges: list[str], pre: str) -> Tokenizer:
    supported("the pre-tokenizer", pre, *_WORDS)
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=pre == "llama-bpe"))
    cuts = [Split(Regex(pattern), "isolated") for pattern in _WORDS[pre]]
    tokenizer.pre_tokenizer = Sequence([*cuts, ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    if pre == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(
    ids: dict[str, int], scores: list[float], unknown: str, prefix: bool
) -> Tokenizer:
    """It merges the two neighbours that give the token of the highest score."""
    ranked = sorted(ids, key=lambda token: -scores[ids[token]])
    halves = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token), 0, -1))
    pairs = [(left, right) for left, right in halves if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, pairs, unk_token=unknown, byte_fallback=True))
    steps = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer
