"""The Llama and Qwen2 architectures, as one NumPy function for the prompt and for each token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import tenjit

Array = np.ndarray[Any, Any]
#: Tensors by their GGUF names. A matrix is `[outputs, inputs]`, in floats or a `QuantizedArray`.
Weights = Mapping[str, Any]


@dataclass(frozen=True)
class Architecture:
    layers: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    #: For RoPE, the angle by which each pair of a head's features rotates per position.
    frequencies: tuple[float, ...]
    #: Whether RoPE pairs adjacent features, rather than one from each half of the head.
    interleaved: bool


def compile_decoder(
    config: Architecture, weights: Weights, context: int, /, **options: Any
) -> tenjit.Model:
    """Compile the forward pass, with a KV cache of `context` positions for each layer.

    The inputs are `tokens`, their `positions`, the indices of the tokens whose logits are `wanted`,
    and the caches. The first output holds those logits. Positions are data rather than sizes, so
    every decoding step launches exactly the same kernels.
    """
    heads, key_heads, size = config.heads, config.key_heads, config.head_size
    group = heads // key_heads

    def linear(x: Array, name: str) -> Array:
        y = x @ weights[f"{name}.weight"].T
        return y + weights[f"{name}.bias"] if f"{name}.bias" in weights else y

    def rms_norm(x: Array, name: str) -> Array:
        scale = 1 / np.sqrt(np.mean(x * x, -1, keepdims=True) + config.epsilon)
        return x * scale * weights[f"{name}.weight"]

    def rotate(x: Array, cos: Array, sin: Array) -> Array:
        axis, split = (-1, (size // 2, 2)) if config.interleaved else (-2, (2, size // 2))
        pairs = x.reshape(*x.shape[:-1], *split)
        return x * cos[:, None] + np.flip(pairs, axis).reshape(x.shape) * sin[:, None]

    def angles(positions: Array) -> tuple[Array, Array]:
        """RoPE's cos and sin for each feature. The first of each pair has a negated angle."""
        frequencies = np.array(config.frequencies, np.float32)
        signed = np.stack([-frequencies, frequencies], -1 if config.interleaved else 0).ravel()
        angle = positions.astype(np.float32)[:, None] * signed
        return np.cos(angle), np.sin(angle)

    def step(tokens: Array, positions: Array, wanted: Array, caches: list[Array]) -> Array:
        count, rope = tokens.shape[0], angles(positions)
        # Queries that share a KV head are rows of one matmul, so its cache is read once for all.
        visible = np.arange(context) <= np.repeat(positions, group)[:, None]
        x = weights["token_embd.weight"][tokens].astype(np.float32)
        for layer, cache in enumerate(caches):
            name = f"blk.{layer}"
            h = rms_norm(x, f"{name}.attn_norm")
            q = rotate(linear(h, f"{name}.attn_q").reshape(count, heads, size), *rope)
            k = rotate(linear(h, f"{name}.attn_k").reshape(count, key_heads, size), *rope)
            v = linear(h, f"{name}.attn_v").reshape(count, key_heads, size)
            cache[np.arange(2 * key_heads), positions[:, None]] = np.concatenate([k, v], 1)
            q = q.reshape(count, key_heads, group, size).swapaxes(0, 1)
            keys, values = np.split(cache.astype(np.float32, copy=False), 2)
            scores = q.reshape(key_heads, count * group, size) @ keys.mT * size**-0.5
            scores = np.where(visible, scores, -np.inf)
            attention = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = attention / attention.sum(-1, keepdims=True) @ values
            mixed = mixed.reshape(key_heads, count, group * size).swapaxes(0, 1)
            x = x + linear(mixed.reshape(count, heads * size), f"{name}.attn_output")
            if layer == config.layers - 1:
                x = x[wanted]
            h = rms_norm(x, f"{name}.ffn_norm")
            gate = linear(h, f"{name}.ffn_gate")
            swiglu = gate / (1 + np.exp(-gate)) * linear(h, f"{name}.ffn_up")
            x = x + linear(swiglu, f"{name}.ffn_down")
        head = "output" if "output.weight" in weights else "token_embd"
        return linear(rms_norm(x, "output_norm"), head)

    row = np.zeros(1, np.int64)
    # With quantized weights, a float16 cache costs no visible accuracy and is read twice as fast.
    quantized = any(isinstance(w, tenjit.QuantizedArray) for w in weights.values())
    dtype = np.float16 if quantized or str(options.get("weights")).startswith("q") else np.float32
    caches = [np.zeros((2 * key_heads, context, size), dtype) for _ in range(config.layers)]
    sizes = {"tokens": {0: "count"}, "positions": {0: "count"}, "wanted": {0: "rows"}}
    return tenjit.compile(step, row, row.copy(), row.copy(), caches, dynamic=sizes, **options)
