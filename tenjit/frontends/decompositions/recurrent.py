"""One direction of one recurrent layer: RNN, GRU or LSTM. Inputs are `[time, batch, features]`.

Each function returns the hidden state at every time step, followed by the final states. The input
is multiplied by its weights for all steps at once, so only the product with the state is in the
loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tenjit.dialect import Tensor, control
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT64, widened

Activation: TypeAlias = Callable[[Tensor], Tensor]
#: Maps one step's projected input and the states to the next states, the hidden one first.
_Step: TypeAlias = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Layer:
    """A layer's parameters. A weight matrix has a row for each unit, gate after gate."""

    input_weights: Tensor
    hidden_weights: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    reverse: bool = False
    #: The length of each sequence in the batch. Past it the states are held, and the output is 0.
    lengths: Tensor | None = None


def rnn(layer: Layer, x: Tensor, hidden: Tensor, activation: Activation = fn.tanh) -> list[Tensor]:
    def cell(projected_x: Tensor, hidden: Tensor) -> list[Tensor]:
        return [activation(projected_x + _linear(hidden, layer.hidden_weights, layer.hidden_bias))]

    return _run(layer, cell, x, [hidden])


def gru(
    layer: Layer,
    x: Tensor,
    hidden: Tensor,
    order: str = "rzn",
    reset_first: bool = False,
    gate: Activation = fn.sigmoid,
    candidate: Activation = fn.tanh,
) -> list[Tensor]:
    """A GRU. `order` lists the gates in the weights: reset r, update z, and always last, new n.
    With `reset_first`, the reset gate applies to the state before its product, not after."""
    weights, bias, units = layer.hidden_weights, layer.hidden_bias, hidden.shape[-1]

    def product(state: Tensor, first: int, gates: int) -> Tensor:
        rows = 0, first * units, gates * units
        return _linear(state, weights.narrow(*rows), bias.narrow(*rows) if bias else None)

    def cell(projected_x: Tensor, hidden: Tensor) -> list[Tensor]:
        fused = order[:2] if reset_first else order
        ins, recurrent = _gates(projected_x, order), _gates(product(hidden, 0, len(fused)), fused)
        reset, update = (gate(ins[name] + recurrent[name]) for name in "rz")
        memory = product(reset * hidden, 2, 1) if reset_first else reset * recurrent["n"]
        return [(1 - update) * candidate(ins["n"] + memory) + update * hidden]

    return _run(layer, cell, x, [hidden])


def lstm(
    layer: Layer,
    x: Tensor,
    hidden: Tensor,
    memory: Tensor,
    order: str = "ifgo",
    activations: Sequence[Activation] = (fn.sigmoid, fn.tanh, fn.tanh),
    peepholes: Tensor | None = None,
    coupled: bool = False,
    projection: Tensor | None = None,
) -> list[Tensor]:
    """An LSTM. `order` lists the gates in the weights: input i, forget f, output o, candidate g.

    The three `activations` are for the gates, the candidate and the cell state `memory`.
    `peepholes` weigh the cell state into each gate, in the same order. If `coupled`, the forget
    gate is one minus the input gate.
    """
    gate, candidate, squash = activations

    def cell(projected_x: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        sums = _gates(projected_x + _linear(hidden, layer.hidden_weights, layer.hidden_bias), order)

        def gate_value(name: str, seen: Tensor) -> Tensor:
            if peepholes is None:
                return gate(sums[name])
            weight = _gates(peepholes.astype(seen.dtype), order.replace("g", ""))[name]
            return gate(sums[name] + weight * seen)

        input_gate = gate_value("i", memory)
        forget_gate = 1 - input_gate if coupled else gate_value("f", memory)
        memory = forget_gate * memory + input_gate * candidate(sums["g"])
        hidden = gate_value("o", memory) * squash(memory)
        return [_linear(hidden, projection) if projection else hidden, memory]

    return _run(layer, cell, x, [hidden, memory])


def _linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    product = fn.matmul(x, weights.astype(x.dtype).transpose([1, 0]))
    return product + bias.astype(x.dtype) if bias else product


def _gates(joined: Tensor, order: str) -> dict[str, Tensor]:
    """Split the last axis into one part for each letter of `order`."""
    units = joined.shape[-1] // len(order)
    return {name: joined.narrow(-1, n * units, units) for n, name in enumerate(order)}


def _run(layer: Layer, cell: _Step, x: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """Loop `cell` over time, starting from `states`."""
    steps, batch, _ = x.shape
    wide, direction = widened(x.dtype), -1 if layer.reverse else 1
    projected = _linear(x.astype(wide), layer.input_weights, layer.input_bias)

    def fitted(value: Tensor, *rest: Dim) -> Tensor:
        return value.with_shape((batch, *rest), f"{value.type} does not fit a batch of {batch}")

    def body(iteration: Dim, old: list[Tensor]) -> control.Iteration:
        time = steps - 1 - iteration if layer.reverse else iteration
        new = cell(projected.narrow(0, time, 1).squeeze(0), *old)
        if lengths is None:
            return control.Iteration(new, new[:1])
        live = lengths.unsqueeze(1) > time
        held = [fn.where(live, after, before) for after, before in zip(new, old)]
        return control.Iteration(held, [fn.where(live, new[0], 0)])

    lengths = fitted(layer.lengths).astype(INT64) if layer.lengths else None
    first = [fitted(state, state.shape[-1]).astype(wide) for state in states]
    if steps == 1:
        only = body(0, first)
        last, outputs = list(only.carries), only.stacked[0].unsqueeze(0)
    else:
        last, [outputs] = control.loop(body, first, count=steps)
    return [y.astype(x.dtype) for y in (outputs.slice(0, None, None, direction), *last)]
