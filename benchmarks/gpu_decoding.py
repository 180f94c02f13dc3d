"""A decoder with seeded weights, and the steps of it that `python -m benchmarks.gpu` times."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import gguf
import numpy as np

import tenjit
from tenjit.dialect.quantized import BLOCK
from tenjit.llm.decoder import Architecture, Decoder, Layer, Weights
from tenjit.llm.rope import Array, Rope, plain_frequencies

HEAD_SIZE = 64
#: Matrices are drawn from so many quantized blocks. Rounding each weight would take far longer.
POOL_BLOCKS = 4096


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int
    prompt: int
    #: A multiple of `prompt`.
    depth: int

    def weights(self, format: str) -> Weights:
        rng, width = np.random.default_rng(0), self.heads * HEAD_SIZE

        @cache
        def pool(deviation: float) -> Array:
            values = rng.standard_normal((POOL_BLOCKS, BLOCK), np.float32) * deviation
            return gguf.quantize(values, gguf.GGMLQuantizationType[format.upper()])

        def matrix(rows: int, depth: int, gain: float = 1) -> tenjit.QuantizedArray:
            picks = rng.integers(POOL_BLOCKS, size=rows * depth // BLOCK)
            blocks = pool(gain * depth**-0.5).take(picks, 0)
            return tenjit.QuantizedArray(blocks, format, (rows, depth))

        def norm() -> Array:
            return rng.normal(1, 0.1, width).astype(np.float32)

        # As in a trained model, a layer adds little to its input, so rounding errors do not grow.
        gain, keys = 0.5 / self.layers, self.key_heads * HEAD_SIZE
        parts = {"token_embd": matrix(self.vocabulary, width, width**0.5), "output_norm": norm()}
        for n in range(self.layers):
            parts |= {
                f"blk.{n}.attn_norm": norm(),
                f"blk.{n}.attn_q": matrix(width, width, 2),
                f"blk.{n}.attn_k": matrix(keys, width),
                f"blk.{n}.attn_v": matrix(keys, width),
                f"blk.{n}.attn_output": matrix(width, width, 4 * gain**0.5),
                f"blk.{n}.ffn_norm": norm(),
                f"blk.{n}.ffn_gate": matrix(self.hidden, width),
                f"blk.{n}.ffn_up": matrix(self.hidden, width),
                f"blk.{n}.ffn_down": matrix(width, self.hidden, gain**0.5),
            }
        return {f"{name}.weight": weight for name, weight in parts.items()}

    def results_on_cpu(self, format: str) -> list[Array]:
        return [run() for _, _, run in self.steps(self.weights(format), "cpu")]

    def steps(
        self, weights: Weights, device: str
    ) -> Iterator[tuple[str, int, Callable[[], Array]]]:
        """Each step's name, its number of tokens, and the call. Make it before taking the next."""
        rope, layers = (
            Rope(tuple(plain_frequencies(HEAD_SIZE, 1e6).tolist())),
            (Layer(),) * self.layers,
        )
        shape = Architecture(layers, self.heads, self.key_heads, HEAD_SIZE, 1e-6, rope)
        model = Decoder(shape, weights, 2 * self.depth, {"device": device}).compile()
        session = model.session({x.name: f"{x.name}.updated" for x in model.inputs[3:]})

        def step(start: int, count: int) -> Callable[[], Array]:
            positions = np.arange(start, start + count)
            tokens = positions * 7 % self.vocabulary
            return partial(session, tokens, positions, np.array([count - 1]))

        yield f"prompt of {self.prompt}", self.prompt, step(0, self.prompt)
        yield f"token after {self.prompt}", 1, step(self.prompt, 1)
        for start in range(self.prompt, self.depth, self.prompt):
            step(start, self.prompt)()
        yield f"token after {self.depth}", 1, step(self.depth, 1)


QWEN2_5 = Size(
    layers=24, heads=14, key_heads=2, hidden=4864, vocabulary=151936, prompt=128, depth=2048
)
TINY = Size(layers=1, heads=2, key_heads=1, hidden=32, vocabulary=40, prompt=5, depth=20)
