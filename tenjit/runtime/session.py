"""`Model.session`: calls that hand some outputs on as the next call's inputs."""

import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tenjit.errors import Error
from tenjit.runtime.artifact import TensorInfo
from tenjit.runtime.inputs import Array, as_array, in_order, is_on_gpu
from tenjit.runtime.memory import new_arrays

if TYPE_CHECKING:
    from tenjit.runtime.model import Model


class Session:
    """Call it with the model's other inputs, and it returns the other outputs.

    Naming a kept input in a call sets it. One that was never set starts as zeros, and is empty
    along any axis whose size no other input gives.
    """

    def __init__(self, model: "Model", state: Mapping[str, str]) -> None:
        if not isinstance(state, Mapping) or len(set(state.values())) < len(state):
            raise Error(f"state must give each kept input an output of its own, got {state!r}")
        self._model, self._lock = model, threading.Lock()
        #: The input that each kept output becomes.
        self._pairs = {
            _find(output, model.outputs, "output"): _find(input, model.inputs, "input")
            for input, output in state.items()
        }
        for output, input in self._pairs.items():
            new, old = model.outputs[output], model.inputs[input]
            if (new.dtype, len(new.shape)) != (old.dtype, len(old.shape)):
                raise Error(f"the output {new.name!r} ({new}) cannot become {old.name!r} ({old})")
        self._places = {model.inputs[n].name: n for n in self._pairs.values()}
        self._passed = [n for n, info in enumerate(model.inputs) if info.name not in self._places]
        self._passed_infos = [model.inputs[n] for n in self._passed]
        self.reset()

    def reset(self) -> None:
        """Forget the state."""
        self._kept: list[Any] = [None] * len(self._model.inputs)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each kept input, once there has been a call."""
        with self._lock:
            held = ((name, self._kept[n]) for name, n in self._places.items())
            return {name: np.array(value) for name, value in held if value is not None}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        infos = self._model.inputs
        settings = {self._places[name]: kwargs.pop(name) for name in kwargs.keys() & self._places}
        passed = in_order(self._passed_infos, args, kwargs)
        with self._lock:
            given = self._kept.copy()
            for number, value in zip(self._passed, passed):
                given[number] = value
            for number, value in settings.items():
                given[number] = _own_copy(infos[number], value)
            if any(given[number] is None for number in self._pairs.values()):
                self._start(given)
            outputs = self._model._advance(given, self._pairs)
            for output, input in self._pairs.items():
                self._kept[input] = outputs[output]
        results = tuple(x for number, x in enumerate(outputs) if number not in self._pairs)
        return results[0] if len(results) == 1 else results

    def _start(self, given: list[Any]) -> None:
        infos = self._model.inputs
        known = ((info, x) for info, x in zip(infos, given) if x is not None)
        sizes = {name: n for info, x in known for name, n in zip(info.shape, np.shape(x))}
        for number in (n for n in self._pairs.values() if given[n] is None):
            shape = tuple(n if isinstance(n, int) else sizes.get(n, 0) for n in infos[number].shape)
            (given[number],) = new_arrays([infos[number]], [shape], np.zeros)


def _find(name: str, infos: Sequence[TensorInfo], role: str) -> int:
    names = [info.name for info in infos]
    if name not in names:
        raise Error(f"there is no {role} {name!r}: the model has {', '.join(map(repr, names))}")
    return names.index(name)


def _own_copy(info: TensorInfo, value: Any) -> Array:
    if is_on_gpu(value):
        from tenjit.runtime.cuda.tensors import to_host, type_of

        value = to_host(value, type_of(value)[0])
    return as_array(info, value).copy()
