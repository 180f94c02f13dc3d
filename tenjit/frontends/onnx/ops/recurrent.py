"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any, Literal, TypeAlias

from tenjit.dialect import Tensor, control
from tenjit.dialect import functions as fn
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import arithmetic, nn, recurrent
from tenjit.frontends.decompositions.recurrent import Activation, Layer
from tenjit.frontends.onnx.registry import Floats, expect, onnx_op

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]

_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
#: Each activation, with the defaults of those of alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Floats]] = {
    "relu": (nn.relu, ()),
    "tanh": (fn.tanh, ()),
    "sigmoid": (fn.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "leakyrelu": (nn.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: fn.where(x > alpha, x, 0), (1,)),
    "scaledtanh": (lambda x, alpha, beta: fn.tanh(x * beta) * alpha, (1, 1)),
    "hardsigmoid": (nn.hard_sigmoid, (0.2, 0.5)),
    "elu": (nn.elu, (1,)),
    "softsign": (lambda x: x / (abs(x) + 1), ()),
    "softplus": (nn.softplus, ()),
}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    """Look up activations by name. Each consumes the next alpha and beta only if it takes them."""
    remaining = iter(alphas), iter(betas)

    def activation(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        coefficients = [next(values, default) for values, default in zip(remaining, defaults)]
        return lambda x: function(x, *coefficients)

    return list(map(activation, names))


def _clipping(activation: Activation, limit: float | None) -> Activation:
    return activation if limit is None else lambda x: activation(arithmetic.clip(x, -limit, limit))


def _recurrence(op_type: str, gates: int, defaults: Sequence[str]) -> Callable[..., list[Tensor]]:
    """The definition of RNN, GRU or LSTM, whose default activations are `defaults`."""

    def definition(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        p: Tensor | None = None,
        *,
        hidden_size: int | None = None,
        direction: Direction = "forward",
        layout: bool = False,
        activations: Sequence[str] = (),
        activation_alpha: Floats = (),
        activation_beta: Floats = (),
        clip: float | None = None,
        linear_before_reset: bool = False,
        input_forget: bool = False,
    ) -> list[Tensor]:
        expect(x.rank == r.rank == 3, f"three axes in X and R, got {x.type} and {r.type}")
        x = x.move_axis(0, 1) if layout else x
        steps, batch, features = x.shape
        directions = _IS_REVERSED[direction]
        units = r.shape[2] if hidden_size is None else hidden_size
        names = activations or [*defaults] * len(directions)
        count = len(defaults)
        expect(len(names) >= count * len(directions), f"{count} activation(s) for each direction")
        functions = _activations(names, activation_alpha, activation_beta)
        if sequence_lens:
            invalid = (sequence_lens < 0) | (sequence_lens > steps)
            [any_invalid] = control.bind_sizes(fn.reduce(invalid, "max", range(invalid.rank)), "")
            x.graph.require(any_invalid, "a sequence's length must be from 0 to that of the input")

        def for_direction(number: int, name: str, tensor: Tensor, *shape: Any) -> Tensor:
            message = f"expected {name} of shape {[len(directions), *shape]}, got {tensor.type}"
            checked = tensor.with_shape([len(directions), *shape], message)
            return checked.narrow(0, number, 1).squeeze(0)

        def trace_direction(number: int, reverse: bool) -> list[Tensor]:
            part, rows = partial(for_direction, number), gates * units

            def state(name: str, given: Tensor | None) -> Tensor:
                if given is None:
                    return fn.full(x.graph, (batch, units), 0, x.dtype)
                return part(name, given.move_axis(0, 1) if layout else given, batch, units)

            biases = [part("B", b, 2 * rows).narrow(0, n, rows) if b else None for n in (0, rows)]
            weights = part("W", w, rows, features), part("R", r, rows, units)
            layer = Layer(*weights, biases[0], biases[1], reverse, sequence_lens)
            own = functions[number * count :][:count]
            # The third is applied to an LSTM's cell state, which ONNX Runtime does not clip.
            own[:2] = [_clipping(function, clip) for function in own[:2]]
            hidden = state("initial_h", initial_h)
            if op_type == "RNN":
                return recurrent.rnn(layer, x, hidden, *own)
            if op_type == "GRU":
                return recurrent.gru(layer, x, hidden, "zrn", not linear_before_reset, *own)
            cell, peepholes = state("initial_c", initial_c), p and part("P", p, 3 * units)
            return recurrent.lstm(layer, x, hidden, cell, "iofg", own, peepholes, input_forget)

        results = zip(*starmap(trace_direction, enumerate(directions)))
        y, *last = (fn.concat([part.unsqueeze(-3) for part in both], -3) for both in results)
        if sequence_lens:
            last = [fn.where(sequence_lens.unsqueeze(1) > 0, state, 0) for state in last]
        return [result.move_axis(-2, 0) if layout else result for result in (y, *last)]

    return definition


onnx_op("RNN")(_recurrence("RNN", 1, ["Tanh"]))
onnx_op("GRU")(_recurrence("GRU", 3, ["Sigmoid", "Tanh"]))
onnx_op("LSTM")(_recurrence("LSTM", 4, ["Sigmoid", "Tanh", "Tanh"]))
