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
from tenjit.dialect.autodiff import Rules, vjp
from tenjit.dialect.composites import Attention
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions import attention, nn, recurrent
from tenjit.frontends.torch.ops.creation import dropout, dropout_mask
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
    return tuple(_attention_backward_op(g, q, k, v, mask, None, rest[-1], scale))


def _eager_attention(
    q: Eager,
    k: Eager,
    v: Eager,
    mask: Eager | None,
    kept: Eager | None,
    causal: bool,
    scale: float | None,
    gqa: bool,
) -> Eager:
    """`kept` is the mask of the weights that dropout leaves. They are not scaled up."""
    if kept is None:
        key = torch.DispatchKey.CompositeImplicitAutograd
        return _SDPA._op_dk(key, q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa)
    with torch._C._DisableAutocast():
        queries, keys, values = _for_each_head(q, k, v)
        y = (_eager_weights(queries, keys, mask, causal, scale) * kept @ values).to(q.dtype)
    # The fused kernels of a GPU put the positions outside the heads, and callers rely on that.
    return y.transpose(1, 2).contiguous().transpose(1, 2) if y.is_cuda and y.ndim == 4 else y


_attention_op = _custom_op("tenjit::attention", _eager_attention)
_attention_op.register_fake(_eager_attention)


@aten("tenjit::attention")
def _(q: Tensor, k: Tensor, v: Tensor, mask: Any, kept: Any, *rest: Any, node: Node) -> Tensor:
    causal, scale, _ = rest
    if kept is None:
        return scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, node=node)
    scores = attention.scores(q, k, scale)
    _, weights = attention.attend_with_scores(scores, v, _mask(q, k, mask, causal))
    values = attention.repeat_kv(v, q).astype(weights.dtype)
    return fn.matmul(weights * kept.astype(weights.dtype), values)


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
        return _attention_op(q, k, v, attn_mask, None, is_causal, scale, enable_gqa)
    torch._check(0 < dropout_p <= 1, lambda: f"dropout_p must be from 0 to 1, got {dropout_p}")
    batch = torch.broadcast_shapes(q.shape[:-2], (*k.shape[:-3], 1) if enable_gqa else k.shape[:-2])
    kept, factor = dropout_mask((*batch, q.shape[-2], k.shape[-2]), dropout_p, q.device)
    return _attention_op(q, k, v, attn_mask, kept, is_causal, scale, enable_gqa) * factor


def _group(q: Any, x: Any) -> Any:
    """How many heads of `q` share one of `x`, other than by broadcasting."""
    heads = [each.shape[-3] if each.ndim > 2 else 1 for each in (q, x)]
    return 1 if 1 in heads else heads[0] // heads[1]


def _for_each_head(*operands: Any) -> list[Any]:
    """`q`, `k` and `v` in float32 at least, each with the heads of `q`."""
    wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in operands]
    return [x if (n := _group(wide[0], x)) == 1 else x.repeat_interleave(n, -3) for x in wide]


def _eager_weights(q: Any, k: Any, mask: Any, causal: bool, scale: Any) -> Any:
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.where(q.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    return torch.ops.aten._safe_softmax(scores, -1)


def _attention_gradients(
    g: Any, operands: Sequence[Any], mask: Any, kept: Any, causal: bool, scale: Any
) -> list[Any]:
    """The gradients of `q`, `k`, `v` and the scores, in torch's own ops."""
    with torch._C._DisableAutocast():
        q, k, v = _for_each_head(*operands)
        weights, g = _eager_weights(q, k, mask, causal, scale), g.to(q.dtype)
        left = weights if kept is None else weights * kept
        terms, scale = left * (g @ v.mT), q.shape[-1] ** -0.5 if scale is None else scale
        scores = terms - weights * terms.sum(-1, keepdim=True)
        found = scores @ k * scale, scores.mT @ q * scale, left.mT @ g
    groups = [_group(operands[0], x) for x in operands]
    summed = (y if n == 1 else y.unflatten(-3, (-1, n)).sum(-3) for y, n in zip(found, groups))
    return [*(y.sum_to_size(x.shape).to(x.dtype) for y, x in zip(summed, operands)), scores]


def _eager_attention_backward(
    g: Eager,
    q: Eager,
    k: Eager,
    v: Eager,
    mask: Eager | None,
    kept: Eager | None,
    causal: bool,
    scale: float | None,
) -> list[Eager]:
    found = _attention_gradients(g, (q, k, v), mask, kept, causal, scale)
    return [torch.empty_like(x).copy_(y) for x, y in zip((q, k, v), found)]


_attention_backward_op = _custom_op("tenjit::attention_backward", _eager_attention_backward)
_attention_backward_op.register_fake(lambda g, *rest: [*map(torch.empty_like, rest[:3])])


@aten("tenjit::attention_backward")
def attention_backward(g: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    attn_mask, kept, causal, scale = rest
    mask = _mask(q, k, attn_mask, causal)

    def derivative(number: int, g: Tensor, y: Tensor, *operands: Tensor) -> Tensor:
        scores = (*y.shape[:-1], operands[1].shape[-2])
        return y.op.derivative(number, g, *operands, kept=kept and kept.broadcast_to(scores))

    rules: Rules = {Attention: [partial(derivative, number) for number in range(3)]}
    return vjp(lambda q, k, v: [attention.attention(q, k, v, mask, scale)], [q, k, v], [g], rules)


def _save_attention(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:7]


def _attention_autograd(ctx: Any, g: Any) -> tuple[Any, ...]:
    """The fused op has no gradient for the mask, and none of its own."""
    *operands, mask, kept = ctx.saved_tensors
    if not ctx.needs_input_grad[3] and not torch.is_grad_enabled():
        return *_attention_backward_op(g, *operands, mask, kept, *ctx.settings), *[None] * 5
    *gradients, scores = _attention_gradients(g, operands, mask, kept, *ctx.settings)
    of_mask = scores.sum_to_size(mask.shape) if ctx.needs_input_grad[3] else None
    return *gradients, of_mask, *[None] * 4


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
