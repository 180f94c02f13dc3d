"""Ops that draw random numbers. A node's own seed fixes its whole sequence of draws."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
from onnx import TensorProto

from tenjit.dialect import Tensor, random, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.types import BOOL, FLOAT32, FLOAT64, FLOATS, widened
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.registry import Ints, OnnxNode, ParameterGroup, Sizes, expect, onnx_op


def _integer_seed(seed: float | None) -> int | None:
    """The bits of a seed, since ONNX gives most seeds as floats."""
    return None if seed is None else np.float64(seed).view(np.int64).item()


@dataclass(frozen=True)
class _RandomTensor(ParameterGroup):
    """A tensor to draw. That of a ...Like op has the type of `x`, unless `dtype` is given."""

    x: Tensor | None = None
    _: KW_ONLY
    shape: Ints = ()
    dtype: int | None = None
    seed: float | None = None

    def draw(self, distribution: Callable[..., Tensor], node: OnnxNode) -> Tensor:
        shape, dtype = (self.x.shape, self.x.dtype) if self.x else (self.shape, FLOAT32)
        dtype = dtype if self.dtype is None else element_type(self.dtype)
        expect(dtype in FLOATS, f"a float type to draw, got {dtype}")
        return distribution(node.graph, shape, dtype, _integer_seed(self.seed))


@onnx_op("RandomUniform", "RandomUniformLike")
def random_uniform(
    result: _RandomTensor, *, low: float = 0.0, high: float = 1.0, node: OnnxNode
) -> Tensor:
    return result.draw(random.uniform, node) * (high - low) + low


@onnx_op("RandomNormal", "RandomNormalLike")
def random_normal(
    result: _RandomTensor, *, mean: float = 0.0, scale: float = 1.0, node: OnnxNode
) -> Tensor:
    return result.draw(random.normal, node) * scale + mean


def _bernoulli(probability: Tensor, shape: Sizes, seed: int | None) -> Tensor:
    wide = widened(probability.dtype)
    return random.uniform(probability.graph, shape, wide, seed) < probability.astype(wide)


@onnx_op("Bernoulli")
def bernoulli(
    probability: Tensor, *, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    """The standard's function body is not used, since it contradicts the standard's text.

    It gives 0 rather than 1 with the given probability.
    """
    drawn = _bernoulli(probability, probability.shape, _integer_seed(seed))
    return drawn.astype(probability.dtype if dtype is None else element_type(dtype))


@onnx_op("Multinomial")
def multinomial(
    logits: Tensor,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    expect(logits.rank == 2, f"a row of log-probabilities for each sample, got {logits.type}")
    expect(dtype in (TensorProto.INT32, TensorProto.INT64), "int32 or int64 for the classes")
    (rows, classes), wide = logits.shape, logits.astype(FLOAT64)
    logits.graph.require_at_most(1, classes, "there is no class to draw")
    totals = fn.scan(fn.exp(wide - fn.reduce(wide, "max", [1], keepdims=True)), "sum", 1)
    draws = random.uniform(logits.graph, (rows, sample_size), FLOAT64, _integer_seed(seed))
    found = sorting.searchsorted(totals, draws * totals.narrow(1, classes - 1, 1), right=True)
    return fn.minimum(found, classes - 1).astype(element_type(dtype))


@onnx_op("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float = 0.5,
    training_mode: bool = False,
    *,
    seed: int | None = None,
    node: OnnxNode,
) -> list[Tensor]:
    if not training_mode:
        mask_type = BOOL if node.opset >= 10 else x.dtype
        return [x] if node.outputs == 1 else [x, fn.full(x.graph, x.shape, 1, mask_type)]
    wide = x.astype(widened(x.dtype))
    probability = wide.like(ratio).reshape(()).astype(wide.dtype)
    kept = ~_bernoulli(probability, x.shape, seed)
    return [(wide * kept.astype(wide.dtype) * (1 / (1 - probability))).astype(x.dtype), kept]
