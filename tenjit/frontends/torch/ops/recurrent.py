"""LSTM, GRU and RNN. Each layer and direction is an op of our own: one loop over time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tenjit.dialect import Tensor, control
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import widened
from tenjit.frontends.decompositions import nn, recurrent
from tenjit.frontends.torch.registry import aten, override
from tenjit.frontends.torch.vjp import vjp

_LAYERS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": recurrent.lstm,
    "gru": recurrent.gru,
    "rnn_tanh": recurrent.rnn,
    "rnn_relu": partial(recurrent.rnn, activation=nn.relu),
}


def _stacked(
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
    states, directions = first if name == "lstm" else [first], 1 + bidirectional
    each, last = len(parameters) // (layers * directions), []
    narrow = torch.get_autocast_dtype(device := x.device.type)
    is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    if is_cast:
        # Where a CPU runs a layer op by op, a sum with the old state keeps that state's type.
        is_fused = name == "lstm" and torch.backends.mkldnn.enabled and each % 2 == 0
        is_narrow = is_fused or name.startswith("rnn") or device != "cpu"
        dtype = narrow if is_narrow else torch.promote_types(narrow, states[-1].dtype)
        x, *states = (operand.to(dtype) for operand in (x, *states))
    x = x.transpose(0, int(batch_first))
    for depth in range(layers):
        x = torch.dropout(x, p, True) if train and p and depth else x
        for n in range(depth * directions, (depth + 1) * directions):
            own = [x, *(state[n] for state in states), *parameters[n * each : (n + 1) * each]]
            last.append(_forward(name, n % directions == 1, own))
        x = torch.cat([y for y, *_ in last[-directions:]], 2)
    hidden, *memory = map(torch.stack, [*zip(*last)][1:])
    if is_cast and each % 2:  # These come from a projection.
        x, hidden = x.to(narrow), hidden.to(narrow)
    return x.transpose(0, int(batch_first)), hidden, *memory


for _name in _LAYERS:
    override(f"{_name}.input")(partial(_stacked, _name))


def _split(name: str, operands: Sequence[Any]) -> tuple[Any, Sequence[Any], Sequence[Any]]:
    """The input, the states, and two weights, perhaps two biases, and perhaps a projection."""
    end = 3 if name == "lstm" else 2
    return operands[0], operands[1:end], operands[end:]


def _torchs(name: str, reverse: bool, operands: Sequence[Any]) -> list[Any]:
    """For a graph that is left to PyTorch."""
    x, states, parameters = _split(name, [each.to(operands[0].dtype) for each in operands])
    first = [state[None] for state in states] if name == "lstm" else states[0][None]
    settings = len(parameters) > 3, 1, 0.0, False, False, False
    y, *last = getattr(torch, name)(x.flip(0) if reverse else x, first, parameters, *settings)
    return [y.flip(0) if reverse else y, *(state[0].clone() for state in last)]


def _torchs_gradients(name: str, reverse: bool, operands: Any, cotangents: Any) -> list[Any]:
    """In doubles, which keeps oneDNN out: below autograd it saves nothing for a backward pass."""
    pull_back = torch.func.vjp(partial(_torchs, name, reverse), [x.double() for x in operands])[1]
    (gradients,) = pull_back([g.double() for g in cotangents])
    return [x.new_empty(x.shape).copy_(g) for x, g in zip(operands, gradients)]


_define: Any = partial(torch.library.custom_op, mutates_args=())
_SCHEMA = "(str name, bool reverse, Tensor[] operands{}) -> Tensor[]"
_forward = _define("tenjit::recurrent", _torchs, schema=_SCHEMA.format(""))
_backward = _define(
    "tenjit::recurrent_backward", _torchs_gradients, schema=_SCHEMA.format(", Tensor[] cotangents")
)
_backward.register_fake(lambda name, reverse, operands, _: [x.new_empty(x.shape) for x in operands])


@_forward.register_fake
def _(name: str, reverse: bool, operands: Sequence[Any]) -> list[Any]:
    x, states, _ = _split(name, operands)
    return [x.new_empty((x.shape[0], *states[0].shape)), *(x.new_empty(s.shape) for s in states)]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *ctx.settings, operands = inputs
    ctx.save_for_backward(*operands)


_forward.register_autograd(
    lambda ctx, cotangents: (None, None, _backward(*ctx.settings, ctx.saved_tensors, cotangents)),
    setup_context=_save,
)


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

    def ahead(time: Dim, states: list[Tensor]) -> control.Turn:
        return control.Turn(step(x.narrow(0, time, 1), *states, *parameters)[1:], states)

    def back(iteration: Dim, carries: list[Tensor]) -> control.Turn:
        given, g, *states = (
            each.narrow(0, steps - 1 - iteration, 1) for each in (x, of_outputs, *history)
        )
        primals = [given, *(state.squeeze(0) for state in states), *parameters]
        of_x, of_states, terms = _split(name, vjp(step, primals, [g, *carries[: len(first)]]))
        totals = [total + term for total, term in zip(carries[len(first) :], terms)]
        return control.Turn([*of_states, *totals], [of_x.squeeze(0)])

    _, history = control.loop(ahead, first, steps)
    zeros = [fn.full(x.graph, each.shape, 0, dtype) for each in parameters]
    gradients, (of_x,) = control.loop(back, [*of_last, *zeros], steps)
    return [of_x.slice(0, None, None, -direction), *gradients]
