"""LSTM, GRU and RNN, each layer and direction as one loop over time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import fx

from tenjit.dialect import Tensor
from tenjit.dialect import functions as fn
from tenjit.frontends.shared import activations, recurrent
from tenjit.frontends.torch.ops.creation import dropout
from tenjit.frontends.torch.registry import Node, aten

Run: TypeAlias = Callable[..., list[Tensor]]


def _stacked(run: Run) -> Run:
    def definition(
        x: Tensor,
        first: Tensor | Sequence[Tensor],
        parameters: Sequence[Tensor],
        has_biases: bool,
        layers: int,
        p: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        *,
        node: Node,
    ) -> list[Tensor]:
        """Each layer and direction has two weights, perhaps two biases, perhaps a projection."""
        states, directions = [first] if isinstance(first, Tensor) else first, 1 + bidirectional
        each, common = len(parameters) // (layers * directions), 4 if has_biases else 2
        x, last = x.move_axis(0, 1) if batch_first else x, []
        for depth in range(layers):
            x, outputs = dropout(x, p, train and depth > 0, node=node).astype(x.dtype), []
            for number in range(depth * directions, (depth + 1) * directions):
                own = parameters[number * each : (number + 1) * each]
                w, r, *biases = own[:common]
                b, c = biases or (None, None)
                layer = recurrent.Layer(w, r, b, c, reverse=number % directions == 1)
                step = partial(run, projection=own[-1]) if each > common else run
                y, *ends = step(layer, x, *(s.narrow(0, number, 1).squeeze(0) for s in states))
                outputs.append(y)
                last.append([end.unsqueeze(0) for end in ends])
            x = fn.concat(outputs, 2)
        return [x.move_axis(0, 1) if batch_first else x, *(fn.concat(s, 0) for s in zip(*last))]

    return definition


_LAYERS = {
    "lstm": _stacked(recurrent.lstm),
    "gru": _stacked(recurrent.gru),
    "rnn_tanh": _stacked(recurrent.rnn),
    "rnn_relu": _stacked(partial(recurrent.rnn, activation=activations.relu)),
}
for _name, _definition in _LAYERS.items():
    aten(f"{_name}.input")(_definition)


def keep_recurrent_layers(module: fx.GraphModule) -> None:
    """In a graph of Dynamo's, make each layer that needs no gradient an op of our own, which
    AOTAutograd leaves whole. It would unroll torch's over time."""
    for name in _LAYERS:
        for node in module.graph.find_nodes(op="call_function", target=getattr(torch, name)):
            x, state, *rest = node.args
            given, y = x.meta["example_value"], node.meta["example_value"][0]
            is_plain = len(rest) == 7 and isinstance(rest[1], bool)  # And not packed.
            if is_plain and not y.requires_grad and y.dtype == given.dtype:
                node.target = torch.ops.tenjit.recurrent.default
                node.args = (name, x, list(state) if name == "lstm" else [state], *rest)
    module.recompile()


@torch.library.custom_op(
    "tenjit::recurrent",
    mutates_args=(),
    schema="(str name, Tensor x, Tensor[] state, Tensor[] parameters, bool has_biases, int layers,"
    " float p, bool train, bool bidirectional, bool batch_first) -> Tensor[]",
)
def _recurrent(name: str, x: Any, state: Any, *rest: Any) -> list[torch.Tensor]:
    return list(getattr(torch, name)(x, state if name == "lstm" else state[0], *rest))


@_recurrent.register_fake
def _(name: str, x: Any, state: Any, *rest: Any) -> list[torch.Tensor]:
    *_, bidirectional, batch_first = rest
    x = x.transpose(0, int(batch_first))
    y = x.new_empty((*x.shape[:2], state[0].shape[-1] * (1 + bidirectional)))
    return [y.transpose(0, int(batch_first)), *(s.new_empty(s.shape) for s in state)]


aten("tenjit::recurrent")(lambda name, *rest, node: _LAYERS[name](*rest, node=node))
