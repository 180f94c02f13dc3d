"""`Checkpoint`, a model's contents in a form that is the same for every file format."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

import tenjit
from tenjit.llm.decoder import FUSED, Architecture, Decoder, Layer, Weights
from tenjit.llm.tokenizer import Vocabulary

_Shape = tuple[int, ...]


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


def check_layers(weights: Weights, count: int) -> None:
    """Before anything is made for each of `count` layers, see that the weights have so many."""
    for number in range(count):
        _shape(weights, f"blk.{number}.attn_norm.weight")


def _shape(weights: Weights, name: str) -> _Shape:
    if name not in weights:
        raise tenjit.Error(f"the tensor {name!r} is missing")
    return weights[name].shape


@dataclass(frozen=True)
class Checkpoint:
    """A model's architecture, weights and vocabulary, checked against one another."""

    architecture: Architecture
    weights: dict[str, Any]
    vocabulary: Vocabulary
    #: The context length that the model was trained for.
    context: int
    #: Whether LongRoPE goes by the size of the context, as in llama.cpp, and not by the text's.
    stretches_by_context: bool = False

    def __post_init__(self) -> None:
        """An extra tensor is refused too: it means that the model has another architecture."""
        self._check_sizes()
        expected, tokens = self._expected_shapes(), self.vocabulary.table.size
        if tokens > (rows := expected["token_embd.weight"][0]):
            raise tenjit.Error(f"the vocabulary has {tokens} tokens, but the model only {rows}")
        for name, weight in self.weights.items():
            if name not in expected:
                raise tenjit.UnsupportedError(f"the tensor {name!r} has no place in the decoder")
            if weight.shape != expected[name]:
                sizes = f"{list(weight.shape)}, expected {list(expected[name])}"
                raise tenjit.Error(f"the tensor {name!r} has the shape {sizes}")
            if weight.ndim == 1 or "ffn_gate_inp" in name:
                self.weights[name] = np.asarray(weight, np.float32)
        for name in expected:
            if name.endswith(".weight") and name != "output.weight":
                _shape(self.weights, name)

    def decoder(self, context: int, options: Mapping[str, Any]) -> Decoder:
        config, rope = self.architecture, self.architecture.rope
        if self.stretches_by_context and rope.short_length and context > rope.short_length:
            rope = replace(rope, frequencies=rope.long_frequencies, short_length=None)
        return Decoder(replace(config, rope=rope), self.weights, context, options)

    def _check_sizes(self) -> None:
        config = self.architecture
        layers, heads, key_heads = len(config.layers), config.heads, config.key_heads
        if min(layers, heads, key_heads) < 1 or heads % key_heads:
            counts = f"{layers} layers, {heads} heads and {key_heads} key heads"
            raise tenjit.Error(f"there cannot be {counts}")
        if self.context < 1:
            raise tenjit.Error(f"there cannot be a context of {self.context}")
        if not 0 < (rotated := 2 * len(config.rope.frequencies)) <= config.head_size:
            raise tenjit.Error(f"RoPE cannot rotate {rotated} of {config.head_size} features")
        for window in {layer.window for layer in config.layers} - {None}:
            if not isinstance(window, int) or window < 1:
                raise tenjit.Error(f"there cannot be a sliding window of {window}")

    def _expected_shapes(self) -> dict[str, _Shape]:
        """The shape of every tensor that the decoder can use, including the optional ones."""
        tokens, width = _shape(self.weights, "token_embd.weight")
        parts = {"token_embd": (tokens, width), "output_norm": (width,), "output": (tokens, width)}
        for number, layer in enumerate(self.architecture.layers):
            own = dict(self._shapes_in_layer(f"blk.{number}", layer, width))
            for name, names in FUSED.items():
                if f"blk.{number}.{name}.weight" in self.weights and names[0] in own:
                    shapes = list(map(own.pop, names))
                    own[name] = *shapes[0][:-2], sum(shape[-2] for shape in shapes), width
            parts |= {f"blk.{number}.{name}": shape for name, shape in own.items()}
        tables = "token_embd", "ffn_gate_inp"
        biased = (n for n, shape in parts.items() if len(shape) == 2 and not n.endswith(tables))
        biases = {f"{name}.bias": parts[name][:1] for name in biased}
        return {f"{name}.weight": shape for name, shape in parts.items()} | biases

    def _shapes_in_layer(
        self, block: str, layer: Layer, width: int
    ) -> Iterator[tuple[str, _Shape]]:
        config = self.architecture
        queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
        yield from [("attn_norm", (width,)), ("ffn_norm", (width,))]
        yield from [("attn_q", (queries, width)), ("attn_output", (width, queries))]
        yield from [("attn_k", (keys, width)), ("attn_v", (keys, width))]
        if config.head_norms:
            yield from [("attn_q_norm", (config.head_size,)), ("attn_k_norm", (config.head_size,))]
        if config.post_norms:
            yield from [("post_attention_norm", (width,)), ("post_ffw_norm", (width,))]
        stack: _Shape = ()
        if layer.routes:
            stack = _shape(self.weights, f"{block}.ffn_gate_inp.weight")[:1]
            if not 0 < config.used_experts <= stack[0]:
                raise tenjit.Error(
                    f"a token cannot use {config.used_experts} of {stack[0]} experts"
                )
            yield "ffn_gate_inp", (*stack, width)
        suffix = "_exps" if layer.routes else ""
        hidden = _shape(self.weights, f"{block}.ffn_down{suffix}.weight")[-1]
        yield f"ffn_down{suffix}", (*stack, width, hidden)
        yield from [(f"ffn_{name}{suffix}", (*stack, hidden, width)) for name in ("gate", "up")]
