"""Reads a GGUF file, or the parts of a split one."""

from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

import tenjit
from tenjit.llm.checkpoint import ARCHITECTURES, Checkpoint, frequencies, supported
from tenjit.llm.decoder import Architecture, Array
from tenjit.llm.gguf_vocabulary import read_vocabulary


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


def read(paths: list[Path]) -> Checkpoint:
    metadata, tensors = read_file(paths[0])
    kind = metadata["general.architecture"]
    supported("the architecture", kind, *ARCHITECTURES)
    tensors += (tensor for path in paths[1:] for tensor in read_file(path)[1])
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
    context = metadata[f"{kind}.context_length"]
    return Checkpoint(architecture, weights, read_vocabulary(metadata), context)
