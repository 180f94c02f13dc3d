"""LSTM, GRU and RNN, each layer and direction as one loop over time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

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


aten("lstm.input")(_stacked(recurrent.lstm))
aten("gru.input")(_stacked(recurrent.gru))
aten("rnn_tanh.input")(_stacked(recurrent.rnn))
aten("rnn_relu.input")(_stacked(partial(recurrent.rnn, activation=activations.relu)))
