"""Attention, in the standard's form and in ONNX Runtime's several forms, and RotaryEmbedding.

The standard gives Attention a function body, but that would not fuse into one attention kernel.
"""

import math
from dataclasses import dataclass
from typing import Literal

import ml_dtypes

from tenjit.dialect import Tensor, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Operand
from tenjit.dialect.types import BOOL, FLOAT64, FLOATS, INT64
from tenjit.errors import ModelError, UnsupportedError
from tenjit.frontends.decompositions import attention
from tenjit.frontends.decompositions.attention import Mask, merge_heads, split_heads
from tenjit.frontends.decompositions.movement import pad
from tenjit.frontends.decompositions.nn import affine
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.ops.quantization import matmul_to_float
from tenjit.frontends.onnx.registry import Ints, OnnxNode, ParameterGroup, Sizes, expect, onnx_op


@onnx_op("Attention")
def attention_(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,  # Softmax is always in float32 or wider.
    node: OnnxNode,
) -> list[Tensor]:
    expect(q.rank == k.rank == v.rank in (3, 4), f"3 or 4 axes: {q.type}, {k.type}, {v.type}")
    expect((past_key is None) == (past_value is None), "both past_key and past_value, or neither")
    expect(not (past_key and nonpad_kv_seqlen), "either a past or nonpad_kv_seqlen, not both")
    expect(min(left_window_size, right_window_size) >= -1, "window sizes of -1 or more")
    if merged := q.rank == 3:
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    k, v = _with_past(past_key, k), _with_past(past_value, v)

    mask = Mask() & (attn_mask and _mask_for_all_keys(attn_mask, q, k, node.opset))
    offset: Operand = past_key.shape[2] if past_key else 0
    if nonpad_kv_seqlen is not None:
        lengths = nonpad_kv_seqlen.reshape([q.shape[0], 1, 1, 1])
        mask, offset = mask & (fn.positions(k, 2).squeeze(3) < lengths), lengths - q.shape[2]
    lag = attention.lag(q, k, offset)
    if is_causal or right_window_size >= 0:
        mask &= lag >= (0 if is_causal else -right_window_size)
    if left_window_size >= 0:
        mask &= lag <= left_window_size

    working = FLOAT64 if element_type(softmax_precision) == FLOAT64 else q.dtype
    if node.outputs < 4 and softcap <= 0 and q.dtype == v.dtype == working:
        y, stages = attention.attention(q, k, v, mask, scale), []
        if attn_mask or nonpad_kv_seqlen or left_window_size >= 0:
            y = mask.zero_empty_rows(y)
    else:
        raw = attention.scores(q.astype(working), k.astype(working), scale)
        scores = _soft_capped(raw, softcap)
        y, weights = attention.attend_with_scores(scores, v, mask)
        stages = [[raw, scores, mask.apply(scores), weights][qk_matmul_output_mode]]
    y = y.astype(q.dtype)
    return [merge_heads(y) if merged else y, k, v, *(stage.astype(q.dtype) for stage in stages)]


def _with_past(past: Tensor | None, new: Tensor) -> Tensor:
    """Append this step's keys or values to those of the KV cache, if there is one."""
    return new if past is None else fn.concat([past, new], 2)


def _soft_capped(scores: Tensor, softcap: float) -> Tensor:
    return fn.tanh(scores / softcap) * softcap if softcap > 0 else scores


def _mask_for_all_keys(mask: Tensor, q: Tensor, k: Tensor, opset: int) -> Tensor:
    """From opset 24 on, a mask may be shorter than the keys. Pad it to hide the remaining ones."""
    mask = mask if mask.dtype == BOOL or mask.dtype in FLOATS else mask.astype(q.dtype)
    if not mask.rank or opset < 24:
        return mask
    missing = k.shape[2] - mask.shape[-1]
    mask.graph.require_at_most(0, missing, f"the mask {mask.type} is longer than {k.type}")
    hidden = False if mask.dtype == BOOL else float("-inf")
    whole = pad(mask, [-1], [0], [missing], value=hidden)
    return whole.narrow(-1, 0, k.shape[2])


@dataclass(frozen=True, kw_only=True)
class _MultiHead(ParameterGroup):
    """ONNX Runtime's attention, which masks padding by adding `mask_filter_value` to scores."""

    num_heads: int
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: bool = False

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        past: Dim,
        padding: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        mask = Mask(_causal_mask(q, k, past) if self.unidirectional else None, bias)
        if padding is not None:
            fill, lowest = self.mask_filter_value, float(ml_dtypes.finfo(q.dtype).min)
            fill = lowest if -math.inf < fill < lowest else fill
            mask &= fn.where(_padding_mask(padding, k), q.like(0), fill)
        return merge_heads(attention.attention(q, k, v, mask, self.scale or None))


@dataclass(frozen=True, kw_only=True)
class _SelfAttention(_MultiHead):
    do_rotary: Literal[0] = 0
    past_present_share_buffer: Literal[0] = 0

    def outputs(
        self, qkv: list[Tensor], past: Tensor | None, padding: Tensor | None, bias: Tensor | None
    ) -> list[Tensor]:
        """The result and, if they have one shape, the keys stacked on the values as in `past`."""
        q, k, v = (split_heads(x, self.num_heads) for x in qkv)
        if past is not None:
            expect(past.shape[:1] == (2,), "a past that stacks keys on values")
            k, v = (_with_past(past.narrow(0, n, 1).squeeze(0), x) for n, x in enumerate((k, v)))
        y = self.attend(q, k, v, k.shape[2] - q.shape[2], padding, bias)
        return [y, fn.concat([k.unsqueeze(0), v.unsqueeze(0)], 0)] if k.shape == v.shape else [y]


@onnx_op("Attention", domain="com.microsoft")
def self_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,  # Only `do_rotary` reads it.
    heads: _SelfAttention,
) -> list[Tensor]:
    expect(len(qkv_hidden_sizes) in (0, 3), f"three qkv_hidden_sizes, got {qkv_hidden_sizes}")
    packed = affine(fn.matmul(x, weights), None, bias)
    qkv = _split_last_axis(packed, qkv_hidden_sizes or [packed.shape[-1] // 3] * 3)
    return heads.outputs(qkv, past, mask_index, attention_bias)


@onnx_op("QAttention", domain="com.microsoft")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    heads: _SelfAttention,
) -> list[Tensor]:
    packed = matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    qkv = _split_last_axis(packed, [packed.shape[-1] // 3] * 3)
    return heads.outputs(qkv, past, mask_index, None)


@onnx_op("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    heads: _MultiHead,
) -> list[Tensor]:
    """Keys and values with four axes are already split into heads, and include their bias."""
    given = (x for x in (query, key, value) if x)
    qkv = [part for x in given for part in (_unpacked(x) if x.rank == 5 else [x])]
    expect(len(qkv) == 3, "queries, keys and values")
    expect((past_key is None) == (past_value is None), "both past_key and past_value, or neither")
    if bias is not None:
        widths = [dims.product(x.shape[1::2] if x.rank == 4 else x.shape[2:]) for x in qkv]
        biases = _split_last_axis(bias, widths)
        qkv = [x if x.rank == 4 else x + part for x, part in zip(qkv, biases)]
    q, k, v = (x if x.rank == 4 else split_heads(x, heads.num_heads) for x in qkv)
    k, v = _with_past(past_key, k), _with_past(past_value, v)
    past = past_key.shape[2] if past_key else 0
    return [heads.attend(q, k, v, past, key_padding_mask, attention_bias), k, v]


def _padding_mask(given: Tensor, k: Tensor) -> Tensor:
    """Convert ONNX Runtime's padding mask to bools that broadcast against the scores.

    With 2 axes it masks keys, and with 3 it masks scores. With 1 axis it holds the end of each
    row's keys, optionally followed by the start of each row's keys.
    """
    batch, keys = k.shape[0], fn.iota(k.graph, k.shape[2])
    if given.rank in (2, 3):
        return (given > 0).unsqueeze(*range(1, 5 - given.rank))
    if given.rank != 1:
        raise UnsupportedError(f"a padding mask must have 1 to 3 axes, got {given.type}")
    count = given.size
    k.graph.require((count - batch) * (count - 2 * batch), f"{given.type} does not fit {k.type}")
    bounds = pad(given.astype(INT64), [0], [0], [batch]).unsqueeze(1, 2, 3)
    return (keys < bounds.narrow(0, 0, batch)) & (keys >= bounds.narrow(0, batch, batch))


def _causal_mask(q: Tensor, k: Tensor, past: Dim) -> Tensor:
    """A causal mask for queries after `past` keys. As in ONNX Runtime, the last sees every key."""
    lag, queries = attention.lag(q, k, past), q.shape[2]
    if past + queries == k.shape[2]:
        return lag >= 0
    return (lag >= 0) | fn.iota(q.graph, queries).equal(queries - 1).unsqueeze(1)


def _split_last_axis(x: Tensor, widths: Sizes) -> list[Tensor]:
    x.graph.require(x.shape[-1] - dims.total(widths), f"cannot split {x.type} into {widths}")
    return [x.narrow(-1, dims.total(widths[:n]), width) for n, width in enumerate(widths)]


def _unpacked(x: Tensor) -> list[Tensor]:
    """Split `[batch, positions, heads, parts, depth]` into `[batch, positions, heads * depth]`s."""
    batch, positions, heads, parts, depth = x.shape
    shape = [batch, positions, heads * depth]
    return [x.narrow(3, n, 1).reshape(shape) for n in range(dims.estimate(parts))]


@onnx_op("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    total_sequence_length: Sizes = (),
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: bool = False,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,  # The epsilons apply only to unsupported inputs.
    q_norm_epsilon: float = 1e-6,
    k_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[0, -1] = 0,
    softcap: float = 0.0,
) -> list[Tensor]:
    """Each row's keys end at its entry of `seqlens_k`. Only a first prompt may be padded."""
    if seqlens_k is None or len(total_sequence_length) != 1 or query.rank != 3:
        raise ModelError("expected queries with three axes, seqlens_k and total_sequence_length")
    counts, [total] = (num_heads, kv_num_heads, kv_num_heads), total_sequence_length
    expect(min(counts) > 0, f"positive numbers of heads, got {counts}")
    expect(local_window_size != 0, "a local_window_size other than 0")
    depth = query.shape[2] // sum(counts)
    widths = [n * depth for n in counts]
    qkv = [query, key, value] if key and value else _split_last_axis(query, widths)
    q, k, v = map(split_heads, qkv, counts)
    batch, _, steps, _ = q.shape
    ends = seqlens_k.astype(INT64).reshape([batch, 1, 1, 1]) + 1
    start = fn.maximum(ends - steps, 0)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("expected cos_cache and sin_cache with do_rotary")
        if position_ids is None:
            positions = start.squeeze(2, 3) + fn.iota(q.graph, steps)
        else:
            positions = _rotary_positions(position_ids, batch, steps, total)
        q, k = (_rotated(x, positions, cos, sin, rotary_interleaved) for x in (q, k))
    expect(all(x.rank == 4 for x in (past_key, past_value) if x), "a past with four axes")
    length = dims.maximum(total, past_key.shape[2] if past_key else 0)
    k, v = _updated_cache(past_key, k, start, length), _updated_cache(past_value, v, start, length)
    # A query in the padding sees what the row's last token does.
    lag = fn.minimum(fn.positions(q, 2) + start, ends - 1) - fn.iota(q.graph, length)
    mask = Mask(lag >= 0) & (lag < local_window_size if local_window_size > 0 else None)
    if attention_bias is not None:
        padded = pad(attention_bias, [3], [0], [length - attention_bias.shape[-1]])
        mask &= padded.narrow(3, 0, length)
    if softcap > 0:
        scores = _soft_capped(attention.scores(q, k, scale or None), softcap)
        y, _ = attention.attend_with_scores(scores, v, mask)
    else:
        y = attention.attention(q, k, v, mask, scale or None)
        y = y if attention_bias is None else mask.zero_empty_rows(y)
    return [merge_heads(y.astype(q.dtype)), k, v]


def _updated_cache(past: Tensor | None, new: Tensor, start: Tensor, length: Dim) -> Tensor:
    """A KV cache of `length` positions: each row's `past` up to `start`, then `new`, then zeros."""
    cache = pad(past or new, [2], [0], [length - (past or new).shape[2]]).narrow(2, 0, length)
    step = fn.positions(cache, 2) - start
    source = fn.minimum(fn.maximum(step, 0), new.shape[2] - 1).squeeze(3)
    fresh = fn.take_nd(
        new, [fn.positions(new, 0).squeeze(3), fn.positions(new, 1).squeeze(3), source]
    )
    return fn.where(step < 0, cache, fn.where(step < new.shape[2], fresh, 0))


def _rotary_positions(ids: Tensor, batch: Dim, steps: Dim, total: Dim) -> Tensor:
    """Read `position_ids` as ONNX Runtime does: for a first prompt, count up from `ids[0, 0]`."""
    expect(ids.rank == 2, f"position_ids with two axes, got {ids.type}")
    ids.graph.require(ids.shape[0] - batch, f"position_ids {ids.type} needs {batch} rows")
    ids.graph.require_at_most(steps, ids.shape[1], f"position_ids {ids.type} is too short")
    flat = ids.astype(INT64).reshape([ids.size])
    given = flat.narrow(0, 0, batch * steps).reshape([batch, steps])
    counted = given.narrow(0, 0, 1).narrow(1, 0, 1) + fn.iota(ids.graph, steps)
    return fn.where(given.like(total).equal(steps), counted, given)


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Apply RoPE to heads. `positions`, of shape `[batch, steps]`, indexes `cos` and `sin`."""
    cos, sin = (fn.take(table, positions, 0).unsqueeze(1) for table in (cos, sin))
    return attention.rotate(x, cos, sin, interleaved)


@onnx_op("RotaryEmbedding", domain="com.microsoft")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Tensor:
    """If `position_ids` has fewer than two axes, it holds only the first position."""
    expect(x.rank in (3, 4) and cos.rank == 2, f"heads and a table, got {x.type} and {cos.type}")
    depth = rotary_embedding_dim or 2 * cos.shape[1]
    heads = x if x.rank == 4 else split_heads(x, num_heads or x.shape[2] // depth)
    if position_ids.rank < 2:
        position_ids = position_ids.reshape([1, 1]) + fn.iota(x.graph, heads.shape[2])
    cos, sin = (table.slice(1, 0, depth // 2) for table in (cos, sin))
    y = _rotated(heads, position_ids, cos, sin, interleaved)
    return y if x.rank == 4 else merge_heads(y)
