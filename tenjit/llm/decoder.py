"""A transformer's decoder in NumPy: a function for each kind of layer, and `Decoder` over them.

One traced function serves the prompt and each token. `Architecture` holds all that differs from
one model to the next, and architectures.py says how each family of models fills it in.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tenjit
from tenjit.llm.rope import Array, Rope

#: Tensors by their GGUF names. A matrix is `[outputs, inputs]`, in floats or a `QuantizedArray`.
Weights = Mapping[str, Any]

#: Matrices that multiply the same input. A file may hold them apart, or as the rows of one.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def silu(x: Array) -> Array:
    return x / (1 + np.exp(-x))


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


class Layer(NamedTuple):
    #: How many keys a query sees, its own included. With None, it sees all that came before.
    window: int | None = None
    #: Whether it applies RoPE.
    rotates: bool = True
    #: Whether its feed-forward network is a mixture of experts.
    routes: bool = False


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    rope: Rope
    #: For the layers with a window, if they have their own.
    window_rope: Rope | None = None
    activation: Callable[[Array], Array] = silu
    #: Whether each head of the queries and the keys is normalized.
    head_norms: bool = False
    #: Whether the results of attention and of the feed-forward network are normalized.
    post_norms: bool = False
    #: By default, one over the root of `head_size`.
    attention_scale: float | None = None
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    #: The bound that `tanh` puts on the logits.
    logit_cap: float | None = None
    #: How many experts a token goes through, and whether their shares add up to 1.
    used_experts: int = 0
    normalizes_shares: bool = True


# Layers. `block` holds one layer's weights, under the names that `_block` gives them.


def project(x: Array, block: Weights, name: str, experts: Array | None = None) -> list[Array]:
    """`x` times each matrix of `name`. Of a stack of matrices, each row takes its `experts`."""
    results = []
    for matrix, bias in block[name]:
        y = x @ (matrix.T if experts is None else matrix[experts].astype(np.float32).mT)
        results.append(y if bias is None else y + bias)
    return results


def rms_norm(x: Array, gain: Array, epsilon: float) -> Array:
    return x * (1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon)) * gain


def softmax(x: Array) -> Array:
    odds = np.exp(x - x.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def attention(
    config: Architecture,
    block: Weights,
    x: Array,
    cache: Array,
    positions: Array,
    rotate: Callable[[Array], Array] | None,
    visible: Array,
) -> Array:
    """Grouped-query attention. `cache` gets the new keys and values, as its first axis's halves."""
    heads, key_heads, size, count = config.heads, config.key_heads, config.head_size, x.shape[0]
    # The heads of Q, K and V stay in one array, so that one kernel prepares them all.
    parts = project(x, block, "attn_qkv")
    plain = rows = np.concatenate(parts, -1).reshape(count, heads + 2 * key_heads, size)
    if config.head_norms:
        rows = rms_norm(rows, block["head_norms"], config.epsilon)
    if rotate:
        rows = rotate(rows)
    if rows is not plain:
        is_value = np.arange(heads + 2 * key_heads) >= heads + key_heads
        rows = np.where(is_value[:, None], plain, rows)
    cache[np.arange(2 * key_heads), positions[:, None]] = rows.astype(cache.dtype)[:, heads:]
    keys, values = np.split(cache.astype(np.float32, copy=False), 2)

    # Queries that share a KV head are rows of one matmul, so its cache is read once for all.
    group = heads // key_heads
    queries = rows[:, :heads].reshape(count, key_heads, group, size).swapaxes(0, 1)
    scores = queries.reshape(key_heads, count * group, size) @ keys.mT
    scale = size**-0.5 if config.attention_scale is None else config.attention_scale
    mixed = softmax(np.where(visible, scores * scale, -np.inf)) @ values
    mixed = mixed.reshape(key_heads, count, group * size).swapaxes(0, 1)
    return project(mixed.reshape(count, heads * size), block, "attn_output")[0]


def visible_keys(positions: Array, context: int, window: int | None) -> Array:
    keys, queries = np.arange(context), positions[:, None]
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


def feed_forward(
    config: Architecture, block: Weights, x: Array, experts: Array | None = None
) -> Array:
    """A gated linear unit."""
    parts = project(x, block, "ffn_gate_up", experts)
    gate, up = parts if len(parts) == 2 else np.split(parts[0], 2, -1)
    return project(config.activation(gate) * up, block, "ffn_down", experts)[0]


def mixture_of_experts(config: Architecture, block: Weights, x: Array) -> Array:
    # As a sum and not a matmul, which the option `weights` would round: near ties choose experts.
    scores = (x[:, None] * block["ffn_gate_inp"]).sum(-1)
    experts = np.argsort(-scores, -1, kind="stable")[:, : config.used_experts]
    if config.normalizes_shares:
        shares = softmax(np.take_along_axis(scores, experts, -1))
    else:
        shares = np.take_along_axis(softmax(scores), experts, -1)
    results = feed_forward(config, block, x[:, None, None], experts)[:, :, 0]
    return (results * shares[..., None]).sum(1)


class Decoder:
    """The forward pass, with a KV cache of `context` positions for each layer.

    The inputs are `tokens`, their `positions`, the indices of the tokens whose logits are `wanted`,
    and the caches. With a `short_length`, the `length` of the whole text follows. The first output
    holds the logits. Positions are data rather than sizes, so every decoding step launches exactly
    the same kernels.
    """

    def __init__(
        self, config: Architecture, weights: Weights, context: int, options: Mapping[str, Any]
    ) -> None:
        """`options` are those of `tenjit.compile`."""
        self.config, self.context, self._options = config, context, options
        quantized = any(isinstance(w, tenjit.QuantizedArray) for w in weights.values())
        self._is_quantized = quantized or str(options.get("weights")).startswith("q")
        self._blocks = [self._block(weights, number) for number in range(len(config.layers))]
        self._table, self._last_norm = weights["token_embd.weight"], weights["output_norm.weight"]
        head = weights.get("output.weight", self._table), weights.get("output.bias")
        self._head = {"output": [head]}
        limit = config.rope.short_length
        #: Beyond this length, RoPE's frequencies change, and so do all the keys.
        self.short_length = limit if limit and limit < context else None

    def examples(self) -> list[Any]:
        """Arguments for `forward`."""
        config, row = self.config, np.zeros(1, np.int64)
        # With quantized weights, a float16 cache costs no visible accuracy and halves the reads.
        dtype = np.float16 if self._is_quantized else np.float32
        shape = 2 * config.key_heads, self.context, config.head_size
        caches = [np.zeros(shape, dtype) for _ in config.layers]
        return [row, row.copy(), row.copy(), caches, *([row.copy()] if self.short_length else [])]

    @property
    def dynamic(self) -> dict[str, dict[int, str]]:
        """The option of that name, for `forward`."""
        return {"tokens": {0: "count"}, "positions": {0: "count"}, "wanted": {0: "rows"}}

    def compile(self) -> tenjit.Model:
        return tenjit.compile(self.forward, *self.examples(), dynamic=self.dynamic, **self._options)

    def forward(
        self,
        tokens: Array,
        positions: Array,
        wanted: Array,
        caches: list[Array],
        length: Array | None = None,
    ) -> Array:
        config, epsilon = self.config, self.config.epsilon
        rotate = config.rope.at(positions, length)
        rotate_in_window = config.window_rope.at(positions) if config.window_rope else rotate
        queries = np.repeat(positions, config.heads // config.key_heads)
        windows = dict.fromkeys(layer.window for layer in config.layers)
        masks = {window: visible_keys(queries, self.context, window) for window in windows}

        def add(x: Array, y: Array, block: Weights, norm: str) -> Array:
            y = rms_norm(y, block[norm], epsilon) if config.post_norms else y
            return x + _scaled(y, config.residual_scale)

        x = _scaled(self._table[tokens].astype(np.float32), config.embedding_scale)
        for layer, block, cache in zip(config.layers, self._blocks, caches):
            rope = (rotate_in_window if layer.window else rotate) if layer.rotates else None
            y = rms_norm(x, block["attn_norm"], epsilon)
            y = attention(config, block, y, cache, positions, rope, masks[layer.window])
            x = add(x, y, block, "post_attention_norm")
            if cache is caches[-1]:
                x = x[wanted]
            y = rms_norm(x, block["ffn_norm"], epsilon)
            y = (mixture_of_experts if layer.routes else feed_forward)(config, block, y)
            x = add(x, y, block, "post_ffw_norm")
        (logits,) = project(rms_norm(x, self._last_norm, epsilon), self._head, "output")
        logits, cap = _scaled(logits, config.logit_scale), config.logit_cap
        return np.tanh(logits / cap) * cap if cap else logits

    def _block(self, weights: Weights, number: int) -> Weights:
        """A layer's weights. A projection is a list of matrices with their biases."""
        config, prefix = self.config, f"blk.{number}."
        own = {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}

        def projection(name: str, joins: bool = True) -> list[tuple[Any, Array | None]]:
            names = [name] if f"{name}.weight" in own else FUSED[name]
            parts = [(own[f"{name}.weight"], own.get(f"{name}.bias")) for name in names]
            runs = itertools.groupby(parts, lambda part: getattr(part[0], "format", part[0].dtype))
            return [_joined(list(run)) for _, run in runs] if joins else parts

        block = {name.removesuffix(".weight"): weight for name, weight in own.items()}
        experts = "_exps" if config.layers[number].routes else ""
        # After one product, the activation is part of the kernel that rounds its result. A CPU is
        # faster with it as the epilogue of a second product.
        saves_a_launch = self._is_quantized and self._options.get("device") == "cuda"
        block |= {
            "attn_qkv": projection("attn_qkv"),
            "attn_output": projection("attn_output"),
            "ffn_gate_up": projection(f"ffn_gate_up{experts}", joins=saves_a_launch),
            "ffn_down": projection(f"ffn_down{experts}"),
        }
        if config.head_norms:
            gains = [block["attn_q_norm"], block["attn_k_norm"]]
            block["head_norms"] = np.repeat(gains, [config.heads, 2 * config.key_heads], 0)
        return block


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


def _joined(parts: Sequence[tuple[Any, Array | None]]) -> tuple[Any, Array | None]:
    """Matrices of one type and their biases, as the rows of one matrix and its bias."""
    if len(parts) == 1:
        return parts[0]
    matrices = [matrix for matrix, _ in parts]
    is_quantized = isinstance(matrices[0], tenjit.QuantizedArray)
    whole = tenjit.QuantizedArray.join(matrices) if is_quantized else np.concatenate(matrices, -2)
    if all(bias is None for _, bias in parts):
        return whole, None
    biases = [np.zeros(w.shape[-2], np.float32) if bias is None else bias for w, bias in parts]
    return whole, np.concatenate(biases)
