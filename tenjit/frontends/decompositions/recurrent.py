"""Recurrent layers, each in one direction. Inputs are `[time, batch, features]`.

The product with the input is taken for all times at once; only that with the state is in the loop.
A layer gives the hidden state at each time, and then its last states.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tenjit.dialect import Tensor, control
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import INT64, widened

Activation: TypeAlias = Callable[[Tensor], Tensor]
#: From the projected input at one time and the states, the next states: the hidden one first.
_Cell: TypeAlias = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Layer:
    """The weights have a row for each unit of each gate, a gate after the other."""

    input_weights: Tensor
    hidden_weights: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    reverse: bool = False
    #: Of each sequence in the batch. Beyond it the states stay, and the output is 0.
    lengths: Tensor | None = None


def rnn(layer: Layer, x: Tensor, hidden: Tensor, activation: Activation = fn.tanh) -> list[Tensor]:
    def cell(given: Tensor, hidden: Tensor) -> list[Tensor]:
        return [activation(given + _linear(hidden, layer.hidden_weights, layer.hidden_bias))]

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
    """`order` is that of the reset gate, the update gate z, and last the new state.

    With `reset_first`, the reset gate applies to the state rather than to its product.
    """
    weights, bias, units = layer.hidden_weights, layer.hidden_bias, hidden.shape[-1]

    def product(state: Tensor, first: int, gates: int) -> Tensor:
        rows = 0, first * units, gates * units
        return _linear(state, weights.narrow(*rows), bias.narrow(*rows) if bias else None)

    def cell(given: Tensor, hidden: Tensor) -> list[Tensor]:
        early = order[:2] if reset_first else order
        ins, recurrent = _gates(given, order), _gates(product(hidden, 0, len(early)), early)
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
    """`order` is that of the input, forget and output gates, and of the candidate g.

    The activations are for the gates, the candidate and the memory. `peepholes` weigh the memory
    into each gate, in the same order. If `coupled`, the memory forgets as much as it takes in.
    """
    gate, candidate, squash = activations

    def cell(given: Tensor, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        sums = _gates(given + _linear(hidden, layer.hidden_weights, layer.hidden_bias), order)

        def opening(name: str, seen: Tensor) -> Tensor:
            if peepholes is None:
                return gate(sums[name])
            weight = _gates(peepholes.astype(seen.dtype), order.replace("g", ""))[name]
            return gate(sums[name] + weight * seen)

        taken = opening("i", memory)
        kept = 1 - taken if coupled else opening("f", memory)
        memory = kept * memory + taken * candidate(sums["g"])
        hidden = opening("o", memory) * squash(memory)
        return [_linear(hidden, projection) if projection else hidden, memory]

    return _run(layer, cell, x, [hidden, memory])


def _linear(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    product = fn.matmul(x, weights.astype(x.dtype).transpose([1, 0]))
    return product + bias.astype(x.dtype) if bias else product


def _gates(joined: Tensor, order: str) -> dict[str, Tensor]:
    units = joined.shape[-1] // len(order)
    return {name: joined.narrow(-1, n * units, units) for n, name in enumerate(order)}


def _run(layer: Layer, cell: _Cell, x: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    steps, batch, _ = x.shape
    wide, direction = widened(x.dtype), -1 if layer.reverse else 1
    projected = _linear(x.astype(wide), layer.input_weights, layer.input_bias)

    def fitted(value: Tensor, *rest: Dim) -> Tensor:
        return value.with_shape((batch, *rest), f"{value.type} does not fit a batch of {batch}")

    def body(turn: Dim, old: list[Tensor]) -> control.Iteration:
        time = steps - 1 - turn if layer.reverse else turn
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
