"""Ops that create tensors: constants, ranges, random numbers and dropout."""

import math
from typing import Any

import numpy as np
import torch

from tenjit.dialect import Tensor, dims, random, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim, Expr
from tenjit.dialect.types import FLOAT64, FLOATS, INT64, widened
from tenjit.frontends.decompositions import ensure
from tenjit.frontends.decompositions.movement import triangle
from tenjit.frontends.torch.registry import (
    Dims,
    Node,
    Scalar,
    aten,
    decomposition,
    override,
    python,
)


@aten("full")
def full(shape: Dims, value: Scalar, *, node: Node) -> Tensor:
    for size in shape:
        node.graph.require_at_most(0, size, f"the shape {list(shape)} has a negative size")
    return node.tensor(value).broadcast_to(shape)


aten("zeros _efficientzerotensor empty.memory_format empty_strided empty_permuted")(
    lambda shape, *, node: full(shape, 0, node=node)
)
aten("ones")(lambda shape, *, node: full(shape, 1, node=node))
aten("scalar_tensor")(lambda value, *, node: node.tensor(value))
aten("full_like fill.Scalar fill.Tensor")(lambda x, value, *, node: full(x.shape, value, node=node))
aten("zeros_like empty_like zero")(lambda x, *, node: full(x.shape, 0, node=node))
aten("ones_like")(lambda x, *, node: full(x.shape, 1, node=node))
aten("new_full")(lambda _, shape, value, *, node: full(shape, value, node=node))
aten("new_zeros new_empty new_empty_strided")(lambda _, shape, *, node: full(shape, 0, node=node))
aten("new_ones")(lambda _, shape, *, node: full(shape, 1, node=node))


def absent_gradient(shape: list[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The zeros that replace a missing gradient in a backward graph. `shape` has None for a
    symbolic size, so the definition reads the node's metadata instead."""
    return torch.zeros(shape, dtype=dtype, device=device)


python(absent_gradient)(lambda *, node: full(node.shape, 0, node=node))


@aten("arange.start arange.start_step")
def arange(start: Any, stop: Any, step: Any = 1, *, node: Node) -> Tensor:
    whole = all(isinstance(value, int | Expr) for value in (start, stop, step))
    if whole and isinstance(step, int):
        length = dims.ceildiv((stop - start) * (1 if step > 0 else -1), abs(step))
        node.graph.require_at_most(0, length, f"cannot count from {start} to {stop} by {step}")
    else:
        (length,) = node.shape
    dtype = FLOAT64 if node.dtype in FLOATS and not whole else INT64
    values = fn.iota(node.graph, length).astype(dtype)
    values = values if step == 1 else values * node.tensor(step, dtype)
    return values if start == 0 else values + node.tensor(start, dtype)


aten("arange")(lambda stop, *, node: arange(0, stop, node=node))


@aten("prims::iota")
def iota(length: Dim, *, start: Dim, step: Dim, node: Node) -> Tensor:
    return fn.iota(node.graph, length) * step + start


aten("tril")(lambda x, edge: triangle(x, edge, upper=False))
aten("triu")(lambda x, edge: triangle(x, edge, upper=True))

aten("rand")(lambda shape, *, node: random.uniform(node.graph, shape, node.dtype))
aten("randn")(lambda shape, *, node: random.normal(node.graph, shape, node.dtype))
aten("rand_like")(lambda x, *, node: random.uniform(node.graph, x.shape, node.dtype))
aten("randn_like")(lambda x, *, node: random.normal(node.graph, x.shape, node.dtype))
aten("randperm")(lambda n, *, node: sorting.argsort(random.bits(node.graph, [n]), 0))


@aten("uniform")
def uniform(x: Tensor, low: float, high: float) -> Tensor:
    drawn = random.uniform(x.graph, x.shape, widened(x.dtype)) * (high - low) + low
    return fn.where((drawn := drawn.astype(x.dtype)) < high, drawn, low)  # It may round up.


@aten("normal_functional")
def normal(x: Tensor, mean: Scalar, deviation: Scalar, *, node: Node) -> Tensor:
    ensure(node.wide(deviation) >= 0, "normal expects a standard deviation of at least 0")
    noise = random.normal(node.graph, x.shape, widened(node.dtype))
    return noise * node.wide(deviation) + node.wide(mean)


@aten("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor normal.float_float")
def normal_around(mean: Scalar, deviation: Scalar, *, node: Node) -> Tensor:
    return normal(full(node.shape, 0, node=node), mean, deviation, node=node)


@aten("randint.low")
def randint(low: Dim, high: Dim, shape: Dims, *, node: Node) -> Tensor:
    node.graph.require_at_most(low + 1, high, f"there is no integer from {low} below {high}")
    return fn.rem(random.bits(node.graph, shape), high - low).astype(INT64) + low


aten("randint")(lambda high, shape, *, node: randint(0, high, shape, node=node))
aten("randint_like")(lambda x, high, *, node: randint(0, high, x.shape, node=node))
aten("randint_like.low_dtype")(lambda x, low, high, *, node: randint(low, high, x.shape, node=node))


@aten("bernoulli bernoulli.p bernoulli.Tensor")
def bernoulli(x: Tensor, chance: Scalar | None = None, *, node: Node) -> Tensor:
    chance = node.tensor(x if chance is None else chance, FLOAT64)
    ensure((chance >= 0) & (chance <= 1), "a probability is not between 0 and 1")
    return random.uniform(x.graph, x.shape, FLOAT64) < chance


@aten("exponential")
def exponential(x: Tensor, rate: float) -> Tensor:
    """It is never 0, whose logarithm would make NaN of a `gumbel_softmax`."""
    drawn = random.uniform(x.graph, x.shape, widened(x.dtype))
    return fn.log1p(-fn.maximum(drawn, float(np.finfo(drawn.dtype).eps) / 4)) / -rate


@aten("multinomial")
def multinomial(weights: Tensor, count: Dim, replacement: bool, *, node: Node) -> Tensor:
    weights = weights.astype(FLOAT64)
    message = "probability tensor contains either inf, nan or element < 0, or sums to 0"
    is_valid = fn.reduce((weights >= 0) & (weights < math.inf), "min", [-1])
    ensure(is_valid & fn.reduce(weights > 0, "max", [-1]), message)
    if not replacement:  # An exponential race: the earliest of clocks with those rates win.
        return sorting.top_k(weights / exponential(weights, 1), count, -1)[1]
    totals = fn.scan(weights, "sum", -1)
    draws = random.uniform(node.graph, [*weights.shape[:-1], count], FLOAT64)
    return sorting.searchsorted(totals, draws * totals.slice(-1, -1, None), right=True)


@aten("native_dropout")
def native_dropout(x: Tensor, p: float, train: bool | None, *, node: Node) -> list[Tensor]:
    if train is False or p == 0:
        return [x, x.like(1).broadcast_to(x.shape)]
    kept = bernoulli(x, 1 - p, node=node)
    return [node.wide(x) * node.wide(kept) * (1 / (1 - p) if p < 1 else 0), kept]


def dropout_mask(shape: Any, p: float, device: torch.device) -> tuple[torch.Tensor, float]:
    """Which elements dropout keeps, and by what it scales them.

    Only a seed is drawn, and the mask is SplitMix64 of each element's number. So a backward pass
    can compute it again, and gets the same whether tenjit or PyTorch runs it.
    """
    seed = torch.randint(1 << 62, (), device=device)
    x = (torch.arange(math.prod(shape), device=device).view(shape) + seed) * (random.GOLDEN - 2**64)
    for shift, factor in random.SPLIT_MIX:
        x = (x ^ (torch.bitwise_right_shift(x, shift) & 2 ** (64 - shift) - 1)) * (factor - 2**64)
    return x > min(int(p * 2**64) - 2**63, 2**63 - 1), 1 / (1 - p) if p < 1 else 0


@decomposition("native_dropout")
def _dropout_from_a_seed(x: Any, p: float, train: bool | None) -> Any:
    if train is False or not 0 < p <= 1 or not x.is_floating_point():
        return NotImplemented
    kept, factor = dropout_mask(x.shape, p, x.device)
    return x * kept * factor, kept


@aten("rrelu_with_noise_functional")
def rrelu(x: Tensor, noise: Tensor, low: float, high: float, training: bool) -> list[Tensor]:
    slopes = fn.where(x <= 0, uniform(x, low, high) if training else (low + high) / 2, x.like(1))
    return [x * slopes, slopes if training else noise]


@aten("dropout")
def dropout(x: Tensor, p: float, train: bool, *, node: Node) -> Tensor:
    return native_dropout(x, p, train, node=node)[0]


@override("dropout")
def _(x: Any, p: float, train: bool) -> Any:
    """Return `x` itself as eager does. Torch's rule copies it, which hides later writes."""
    return torch.native_dropout(x, p, train)[0] if train and p else x
