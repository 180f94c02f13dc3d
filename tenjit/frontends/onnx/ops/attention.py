"""Attention. Its function in the standard would not come down to the one kernel."""

from typing import Literal

from tenjit.dialect import Tensor
from tenjit.dialect import functions as fn
from tenjit.dialect.tensor import Operand
from tenjit.dialect.types import BOOL, FLOAT64, FLOATS
from tenjit.frontends.decompositions import attention
from tenjit.frontends.decompositions.attention import Mask, merge_heads, split_heads
from tenjit.frontends.decompositions.movement import pad
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.registry import Node, expect, onnx_op


def after(past: Tensor | None, new: Tensor) -> Tensor:
    """The keys or values of a cache, with those of this step."""
    return new if past is None else fn.concat([past, new], 2)


def capped(scores: Tensor, softcap: float) -> Tensor:
    return fn.tanh(scores / softcap) * softcap if softcap > 0 else scores


def _over_all_keys(mask: Tensor, q: Tensor, k: Tensor, opset: int) -> Tensor:
    """From opset 24 on, a mask may stop short of the last keys, which it then hides."""
    mask = mask if mask.dtype == BOOL or mask.dtype in FLOATS else mask.astype(q.dtype)
    if not mask.rank or opset < 24:
        return mask
    missing = k.shape[2] - mask.shape[-1]
    mask.graph.require_at_most(0, missing, f"the mask {mask.type} is longer than {k.type}")
    hidden = False if mask.dtype == BOOL else float("-inf")
    whole = pad(mask, [-1], [0], [missing], value=hidden)
    return whole.narrow(-1, 0, k.shape[2])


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
    softmax_precision: int = 1,  # It is never narrower than float32.
    node: Node,
) -> list[Tensor]:
    expect(q.rank == k.rank == v.rank in (3, 4), f"3 or 4 axes: {q.type}, {k.type}, {v.type}")
    expect((past_key is None) == (past_value is None), "both past_key and past_value, or neither")
    expect(not (past_key and nonpad_kv_seqlen), "either a past or nonpad_kv_seqlen, not both")
    expect(min(left_window_size, right_window_size) >= -1, "window sizes of -1 or more")
    if merged := q.rank == 3:
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    k, v = after(past_key, k), after(past_value, v)

    mask = Mask() & (attn_mask and _over_all_keys(attn_mask, q, k, node.opset))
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
        scores = capped(raw, softcap)
        y, weights = attention.attend_with_scores(scores, v, mask)
        stages = [[raw, scores, mask.apply(scores), weights][qk_matmul_output_mode]]
    y = y.astype(q.dtype)
    return [merge_heads(y) if merged else y, k, v, *(stage.astype(q.dtype) for stage in stages)]
