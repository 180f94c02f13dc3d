"""Reads a GGUF file, or the parts of a split one."""

from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

import tenjit
from tenjit.llm.checkpoint import ARCHITECTURES, Checkpoint, check_keys, frequencies, supported
from tenjit.llm.decoder import Architecture, Array
from tenjit.llm.gguf_vocabulary import read_vocabulary

#: With `ARCH` for the architecture's name.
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


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        """The original reads past the end without a word, and takes several times as long."""
        dtype, size = np.dtype(dtype), len(self.data)
        if (end := offset + dtype.itemsize * int(count)) > size:
            raise tenjit.Error(f"the file is truncated: it has {size} bytes of at least {end}")
        return np.ndarray(int(count), dtype, self.data, offset)


def read_file(path: Path) -> tuple[dict[str, Any], list[gguf.ReaderTensor]]:
    """The metadata and the tensors."""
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
    supported("the byte order", reader.endianess.name, "LITTLE")
    metadata = {name: field.contents() for name, field in reader.fields.items()}
    return metadata, reader.tensors


def _weight(tensor: gguf.ReaderTensor) -> Any:
    kind = tensor.tensor_type.name
    if kind in ("F32", "F16", "BF16"):
        return tensor.data.view(ml_dtypes.bfloat16) if kind == "BF16" else tensor.data
    try:
        return tenjit.QuantizedArray(tensor.data, kind)
    except tenjit.Error as error:
        raise type(error)(f"the tensor {tensor.name!r} of type {kind}: {error}") from None


def _read_parts(paths: list[Path]) -> tuple[dict[str, Any], list[gguf.ReaderTensor]]:
    """The first part's metadata, and the tensors of all."""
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


def read(paths: list[Path]) -> Checkpoint:
    metadata, tensors = _read_parts(paths)
    kind = metadata["general.architecture"]
    supported("the architecture", kind, *ARCHITECTURES)
    weights = {tensor.name: _weight(tensor) for tensor in tensors}

    def setting(name: str, default: Any) -> Any:
        return metadata.get(f"{kind}.{name}", default)

    supported("the number of experts", setting("expert_count", 0), 0)
    heads = metadata[f"{kind}.attention.head_count"]
    size = setting("attention.key_length", 0) or metadata[f"{kind}.embedding_length"] // heads
    supported("the number of rotated features", setting("rope.dimension_count", size), size)
    scaling = setting("rope.scaling.type", "linear")
    supported("the RoPE scaling", scaling, "none", "linear")
    supported("RoPE's attention factor", setting("rope.scaling.attn_factor", 1), 1)
    turns = frequencies(size, setting("rope.freq_base", 10000))
    turns /= weights.pop("rope_freqs.weight", 1)
    if scaling == "linear":
        turns /= setting("rope.scaling.factor", setting("rope.scale_linear", 1)) or 1
    architecture = Architecture(
        layers=metadata[f"{kind}.block_count"],
        heads=heads,
        key_heads=setting("attention.head_count_kv", heads),
        head_size=size,
        epsilon=metadata[f"{kind}.attention.layer_norm_rms_epsilon"],
        frequencies=tuple(turns.tolist()),
        interleaved=kind == "llama",
    )
    vocabulary, context = read_vocabulary(metadata), metadata[f"{kind}.context_length"]
    fixed = {key.replace("ARCH", kind): value for key, value in _FIXED_KEYS.items()}
    check_keys(metadata, _KNOWN_KEYS.replace("ARCH", kind), fixed)
    return Checkpoint(architecture, weights, vocabulary, context)
