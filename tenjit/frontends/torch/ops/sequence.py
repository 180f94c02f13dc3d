"""Attention and recurrent layers, and their gradients.

PyTorch would decompose these while it traces: attention into one of several kernels, and a
recurrent layer into ops for each time step. So overrides replace them by the custom ops
`tenjit::attention` and `tenjit::recurrent`, which reach the importer whole. Each custom op also has
an eager implementation, for graphs that are left to PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from tenjit.dialect import Tensor, control
from tenjit.dialect import functions as fn
from tenjit.dialect.autodiff import vjp
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions import attention, nn, recurrent
from tenjit.frontends.torch.ops.creation import dropout
from tenjit.frontends.torch.ops.linalg import linear
from tenjit.frontends.torch.ops.nn import layer_norm
from tenjit.frontends.torch.registry import KINKS, Node, aten, decomposition, override

Eager: TypeAlias = torch.Tensor

#: Defines an op by its eager implementation. The schema follows from the annotations.
_custom_op: Any = partial(torch.library.custom_op, mutates_args=())
_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def _mask(q: Tensor, k: Tensor, attn_mask: Tensor | None, is_causal: bool) -> attention.Mask:
    return attention.Mask() & attn_mask & (attention.lag(q, k) >= 0 if is_causal else None)


@aten("scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool = True,
    node: Node,
) -> Tensor:
    """A query whose keys are all masked gives zeros."""
    mask = _mask(q, k, attn_mask, is_causal)
    if dropout_p:
        _, weights = attention.attend_with_scores(attention.scores(q, k, scale), v, mask)
        weights = dropout(weights, dropout_p, True, node=node)
        return fn.matmul(weights, attention.repeat_kv(v, q).astype(weights.dtype))
    y = attention.attention(q, k, v, mask, scale)
    return y if attn_mask is None else mask.zero_empty_rows(y)


@aten("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, *rest: Any, attn_mask: Any, scale: Any, node: Node
) -> list[Tensor]:
    """Attention, and the log-sum-exp of each query's scores if the backward pass reads it."""
    p, causal = rest
    y = scaled_dot_product_attention(q, k, v, attn_mask, p, causal, scale=scale, node=node)
    if not node.uses(1):
        return [y]
    scores = _mask(q, k, attn_mask, causal).apply(attention.scores(q, k, scale))
    total = nn.log_sum_exp(scores, [-1], keepdims=False)
    return [y, fn.where(total.equal(-math.inf), 0, total)]


@decomposition("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(g: Any, q: Any, k: Any, v: Any, *rest: Any, **named: Any) -> Any:
    mask, scale = named.get("attn_mask"), named.get("scale")
    return tuple(_attention_gradients(g, q, k, v, mask, rest[-1], scale)[:3])


def _eager_attention(
    q: Eager, k: Eager, v: Eager, mask: Eager | None, causal: bool, scale: float | None, gqa: bool
) -> Eager:
    key = torch.DispatchKey.CompositeImplicitAutograd
    return _SDPA._op_dk(key, q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa)


_attention_op = _custom_op("tenjit::attention", _eager_attention)
_attention_op.register_fake(_eager_attention)
aten("tenjit::attention")(
    lambda q, k, v, mask, causal, scale, *, node: scaled_dot_product_attention(
        q, k, v, mask, 0, causal, scale=scale, node=node
    )
)


@override("scaled_dot_product_attention")
def _override_attention(
    q: Any,
    k: Any,
    v: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Use the custom op, where torch would choose a kernel by device, or plain products."""
    if not dropout_p:
        return _attention_op(q, k, v, attn_mask, is_causal, scale, enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, q.new_zeros(()), -math.inf)
    y, _ = torch.ops.aten._scaled_dot_product_attention_math(
        q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    # The fused kernels of a GPU put the positions outside the heads, and callers rely on that.
    return y.transpose(1, 2).contiguous().transpose(1, 2) if y.is_cuda and y.ndim == 4 else y


def _attention_gradients(
    g: Any, q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: Any
) -> list[Any]:
    """The gradients of `q`, `k`, `v` and the scores. The softmax weights are recomputed."""
    operands = q, k, v
    g, q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (g, *operands))
    heads = [x.shape[-3] if x.ndim > 2 else 1 for x in operands]
    groups = [1 if 1 in (heads[0], n) else heads[0] // n for n in heads]
    q, k, v = (x if n == 1 else x.repeat_interleave(n, -3) for x, n in zip((q, k, v), groups))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.where(q.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    terms = weights * (g @ v.mT)
    scores = terms - weights * terms.sum(-1, keepdim=True)
    found = scores @ k * scale, scores.mT @ q * scale, weights.mT @ g
    summed = (y if n == 1 else y.unflatten(-3, (-1, n)).sum(-3) for y, n in zip(found, groups))
    return [*(y.sum_to_size(x.shape).to(x.dtype) for y, x in zip(summed, operands)), scores]


def _save_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.settings = inputs[4:6]


def _attention_autograd(ctx: Any, g: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    with torch._C._DisableAutocast():
        *gradients, scores = _attention_gradients(g, *saved, *ctx.settings)
    of_mask = scores.sum_to_size(saved[3].shape) if ctx.needs_input_grad[3] else None
    return *gradients, of_mask, None, None, None


_attention_op.register_autograd(_attention_autograd, setup_context=_save_attention)


def _multi_head(
    inputs: list[Tensor], heads: int, parameters: Any, hidden: Tensor | None, kind: int | None
) -> tuple[Tensor, Tensor]:
    """Multi-head attention with its projections. Returns the result and the softmax weights. As in
    eager's fast path, any nonzero element of the mask hides a key, even in a mask of floats."""
    weight, bias, *last = parameters
    width = weight.shape[1]
    parts = ([p.narrow(0, n * width, width) for p in (weight, bias)] for n in range(3))
    q, k, v = (attention.split_heads(linear(x, *part), heads) for x, part in zip(inputs, parts))
    if hidden and kind == 1:  # A mask of padded keys, for each batch item.
        hidden = hidden.unsqueeze(1, 2)
    mask = attention.Mask() & (hidden and hidden.equal(0))
    y = linear(attention.merge_heads(attention.attention(q, k, v, mask)), *last)
    return y, nn.softmax(mask.apply(attention.scores(q, k)), [-1])


@aten("_native_multi_head_attention")
def multi_head_attention(q: Tensor, k: Tensor, v: Tensor, _: int, heads: int, *rest: Any) -> Any:
    *parameters, mask, gives_weights, averages, kind = rest
    y, weights = _multi_head([q, k, v], heads, parameters, mask, kind)
    return [y, fn.mean(weights, [1] if averages else [])] if gives_weights else [y]


@aten("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fused layer that `nn.TransformerEncoderLayer` calls in inference."""
    parameters, norms, dense = rest[:4], rest[7:11], rest[11:15]
    is_gelu, norm_first, epsilon = rest[4:7]

    def attend(x: Tensor) -> Tensor:
        return _multi_head([x] * 3, heads, parameters, *rest[15:])[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation: Any = nn.gelu if is_gelu else nn.relu
        return linear(activation(linear(x, *dense[:2])), *dense[2:])

    for block, (scale, bias) in (attend, norms[:2]), (feed_forward, norms[2:]):
        if norm_first:
            x = x + block(layer_norm(x, [width], scale, bias, epsilon))
        else:
            x = layer_norm(x + block(x), [width], scale, bias, epsilon)
    return x


# Recurrent layers


_LAYERS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": recurrent.lstm,
    "gru": recurrent.gru,
    "rnn_tanh": recurrent.rnn,
    "rnn_relu": partial(recurrent.rnn, activation=nn.relu),
}


def _override_recurrent(
    name: str,
    x: Any,
    first: Any,
    parameters: Sequence[Any],
    has_biases: bool,
    layers: int,
    p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, ...]:
    """A whole LSTM, GRU or RNN, as one `tenjit::recurrent` op for each layer and direction."""
    states, directions = first if name == "lstm" else [first], 1 + bidirectional
    count, last = len(parameters) // (layers * directions), []
    narrow = torch.get_autocast_dtype(device := x.device.type)
    is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    if is_cast:
        # Follow autocast. A CPU runs some layers op by op, and there the state keeps its type.
        is_fused = name == "lstm" and torch.backends.mkldnn.enabled and count % 2 == 0
        is_narrow = is_fused or name.startswith("rnn") or device != "cpu"
        dtype = narrow if is_narrow else torch.promote_types(narrow, states[-1].dtype)
        x, *states = (operand.to(dtype) for operand in (x, *states))
    x = x.transpose(0, int(batch_first))
    for depth in range(layers):
        x = torch.dropout(x, p, True) if train and p and depth else x
        for n in range(depth * directions, (depth + 1) * directions):
            own = [x, *(state[n] for state in states), *parameters[n * count : (n + 1) * count]]
            last.append(_recurrent_op(name, n % directions == 1, own))
        x = torch.cat([y for y, *_ in last[-directions:]], 2)
    hidden, *memory = map(torch.stack, [*zip(*last)][1:])
    if is_cast and count % 2:  # These come from a projection.
        x, hidden = x.to(narrow), hidden.to(narrow)
    return x.transpose(0, int(batch_first)), hidden, *memory


for _name in _LAYERS:
    override(f"{_name}.input")(partial(_override_recurrent, _name))


def _split(name: str, operands: Sequence[Any]) -> tuple[Any, Sequence[Any], Sequence[Any]]:
    """Split a layer's operands into the input, the states and the parameters. The parameters are
    two weights, then perhaps two biases, then perhaps a projection."""
    end = 3 if name == "lstm" else 2
    return operands[0], operands[1:end], operands[end:]


def _eager_layer(name: str, reverse: bool, operands: list[Eager]) -> list[Eager]:
    x, states, parameters = _split(name, [each.to(operands[0].dtype) for each in operands])
    first = [state[None] for state in states] if name == "lstm" else states[0][None]
    settings = len(parameters) > 3, 1, 0.0, False, False, False
    y, *last = getattr(torch, name)(x.flip(0) if reverse else x, first, parameters, *settings)
    return [y.flip(0) if reverse else y, *(state[0].clone() for state in last)]


def _eager_layer_backward(
    name: str, reverse: bool, operands: list[Eager], cotangents: list[Eager]
) -> list[Eager]:
    """Uses float64 to avoid oneDNN, which saves nothing for a backward pass below autograd."""
    forward, primals = partial(_eager_layer, name, reverse), [x.double() for x in operands]
    (gradients,) = torch.func.vjp(forward, primals)[1]([g.double() for g in cotangents])
    return [x.new_empty(x.shape).copy_(g) for x, g in zip(operands, gradients)]


_recurrent_op = _custom_op("tenjit::recurrent", _eager_layer)
_recurrent_backward_op = _custom_op("tenjit::recurrent_backward", _eager_layer_backward)
_recurrent_backward_op.register_fake(
    lambda name, reverse, operands, _: [x.new_empty(x.shape) for x in operands]
)


@_recurrent_op.register_fake
def _(name: str, reverse: bool, operands: Sequence[Any]) -> list[Any]:
    x, states, _ = _split(name, operands)
    return [x.new_empty((x.shape[0], *states[0].shape)), *(x.new_empty(s.shape) for s in states)]


def _save_layer(ctx: Any, inputs: Any, output: Any) -> None:
    *ctx.settings, operands = inputs
    ctx.save_for_backward(*operands)


def _recurrent_autograd(ctx: Any, cotangents: Any) -> tuple[Any, ...]:
    return None, None, _recurrent_backward_op(*ctx.settings, ctx.saved_tensors, cotangents)


_recurrent_op.register_autograd(_recurrent_autograd, setup_context=_save_layer)


@aten("tenjit::recurrent")
def layer(name: str, reverse: bool, operands: Sequence[Tensor]) -> list[Tensor]:
    x, states, (w, r, *rest) = _split(name, operands)
    projection = {"projection": rest.pop()} if len(rest) % 2 else {}
    b, c = rest or (None, None)
    return _LAYERS[name](recurrent.Layer(w, r, b, c, reverse), x, *states, **projection)


@aten("tenjit::recurrent_backward")
def layer_backward(
    name: str, reverse: bool, operands: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    """Back-propagation through time: one loop to recompute the states, and one back over them."""
    dtype = widened(operands[0].dtype)
    x, first, parameters = _split(name, [each.astype(dtype) for each in operands])
    of_outputs, *of_last = (g.astype(dtype) for g in cotangents)
    steps, direction = x.shape[0], -1 if reverse else 1
    x, of_outputs = (each.slice(0, None, None, direction) for each in (x, of_outputs))

    def step(*operands: Tensor) -> list[Tensor]:
        return layer(name, False, operands)

    def forward_step(time: Dim, states: list[Tensor]) -> control.Iteration:
        return control.Iteration(step(x.narrow(0, time, 1), *states, *parameters)[1:], states)

    def backward_step(iteration: Dim, carries: list[Tensor]) -> control.Iteration:
        time = steps - 1 - iteration
        given, g, *states = (each.narrow(0, time, 1) for each in (x, of_outputs, *history))
        primals = [given, *(state.squeeze(0) for state in states), *parameters]
        found = vjp(step, primals, [g, *carries[: len(first)]], KINKS)
        of_x, of_states, terms = _split(name, found)
        totals = [total + term for total, term in zip(carries[len(first) :], terms)]
        return control.Iteration([*of_states, *totals], [of_x.squeeze(0)])

    _, history = control.loop(forward_step, first, steps)
    zeros = [fn.full(x.graph, each.shape, 0, dtype) for each in parameters]
    gradients, (of_x,) = control.loop(backward_step, [*of_last, *zeros], steps)
    return [of_x.slice(0, None, None, -direction), *gradients]
