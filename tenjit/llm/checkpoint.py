"""`Checkpoint`, a model's contents in a form that is the same for every file format."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

import tenjit
from tenjit.llm.decoder import Architecture, Array
from tenjit.llm.tokenizer import Vocabulary

ARCHITECTURES = ("llama", "qwen2")


def require(what: str, found: Any, *known: Any) -> None:
    """Raise an `UnsupportedError` about `what` unless its value `found` is one of `known`."""
    if found not in known:
        choices = ", ".join(map(repr, known))
        raise tenjit.UnsupportedError(f"{what} {found!r} is not supported, only {choices}")


def check_keys(settings: Mapping[str, Any], known: str, fixed: Mapping[str, Any]) -> None:
    """Refuse any key of `settings` that might change what the model computes.

    `known` has glob patterns, separated by white space, for the keys that are read or are harmless.
    `fixed` has keys that are accepted only with the given value.
    """
    for key, value in settings.items():
        if key in fixed:
            require(f"{key} =", value, fixed[key])
        elif value is not None and not any(fnmatchcase(key, pattern) for pattern in known.split()):
            problem = "it may change what the model computes"
            raise tenjit.UnsupportedError(f"the key {key!r} is not supported: {problem}")


def rope_frequencies(head_size: int, base: float) -> Array:
    """RoPE's angle per position for each pair of features, before any scaling."""
    return float(base) ** (-np.arange(0, head_size, 2) / head_size)


@dataclass(frozen=True)
class Checkpoint:
    """A model's architecture, weights and vocabulary, checked against one another."""

    architecture: Architecture
    weights: dict[str, Any]
    vocabulary: Vocabulary
    #: The context length that the model was trained for.
    context: int

    def __post_init__(self) -> None:
        """An extra tensor is refused too: it means that the model has another architecture."""
        config = self.architecture
        layers, heads, key_heads = config.layers, config.heads, config.key_heads
        if min(layers, heads, key_heads) < 1 or heads % key_heads:
            counts = f"{layers} layers, {heads} heads and {key_heads} key heads"
            raise tenjit.Error(f"there cannot be {counts}")
        if self.context < 1:
            raise tenjit.Error(f"there cannot be a context of {self.context}")
        expected, tokens = self._expected_shapes(), self.vocabulary.table.size
        if tokens > (rows := expected["token_embd.weight"][0]):
            raise tenjit.Error(f"the vocabulary has {tokens} tokens, but the model only {rows}")
        for name, weight in self.weights.items():
            if name not in expected:
                raise tenjit.UnsupportedError(f"the tensor {name!r} has no place in the decoder")
            if weight.shape != expected[name]:
                sizes = f"{list(weight.shape)}, expected {list(expected[name])}"
                raise tenjit.Error(f"the tensor {name!r} has the shape {sizes}")
            if weight.ndim == 1:
                self.weights[name] = np.asarray(weight, np.float32)
        for name in expected:
            if name.endswith(".weight") and name != "output.weight":
                self._shape(name)

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.weights:
            raise tenjit.Error(f"the tensor {name!r} is missing")
        return self.weights[name].shape

    def _expected_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that the decoder can use, including the optional ones."""
        config = self.architecture
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        tokens, width = self._shape("token_embd.weight")
        shapes = {"token_embd.weight": (tokens, width), "output_norm.weight": (width,)}
        matrices = {"output": (tokens, width)}
        for layer in range(config.layers):
            block = f"blk.{layer}"
            hidden = self._shape(f"{block}.ffn_up.weight")[0]
            shapes[f"{block}.attn_norm.weight"] = shapes[f"{block}.ffn_norm.weight"] = (width,)
            matrices |= {
                f"{block}.attn_q": (queries, width),
                f"{block}.attn_k": (keys, width),
                f"{block}.attn_v": (keys, width),
                f"{block}.attn_output": (width, queries),
                f"{block}.ffn_gate": (hidden, width),
                f"{block}.ffn_up": (hidden, width),
                f"{block}.ffn_down": (width, hidden),
            }
        for name, sizes in matrices.items():
            shapes[f"{name}.weight"], shapes[f"{name}.bias"] = sizes, sizes[:1]
        return shapes
