"""`tenjit.Model`, which is a `Signature` over an `Executable`, and its `Session`."""

import itertools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tenjit.errors import Error, InputError, memory_for
from tenjit.runtime.artifact import Kernel, TensorInfo
from tenjit.runtime.executable import Executable, Profile
from tenjit.runtime.inputs import Array, Binder, as_array, is_on_gpu
from tenjit.runtime.memory import zeros
from tenjit.runtime.pickling import stamped
from tenjit.runtime.threads import new_lock


class Model:
    """A compiled model. Call it with its inputs, by position or by name, from any thread."""

    def __init__(self, executable: Executable, signature: "Signature | None" = None) -> None:
        self.executable, self.signature = executable, signature or Signature(executable.inputs)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self.executable.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.executable.outputs

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry for each launch, in order."""
        return self.executable.kernels

    def __repr__(self) -> str:
        ins, outs = (", ".join(f"{t.name}: {t}" for t in ts) for ts in (self.inputs, self.outputs))
        return f"<tenjit.Model ({ins}) -> ({outs}), {len(self.kernels)} kernels>"

    def __reduce__(self) -> tuple[Any, ...]:
        return stamped(Model, self.executable, self.signature)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.signature.call(self.executable, args, kwargs)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Return the outputs by name, for inputs by name."""
        if not isinstance(feeds, Mapping):
            raise InputError(f"run takes a dictionary of inputs, got {type(feeds).__name__}")
        results = self.signature.run(self.executable, feeds)
        return {info.name: result for info, result in zip(self.outputs, results)}

    def execute(self, given: Sequence[Any]) -> list[Any]:
        """Return the list of outputs, for inputs in the order of `inputs`."""
        return self.executable.execute(given)

    def session(self, state: Mapping[str, str]) -> "Session":
        """A callable that keeps state between calls. `state` maps the name of each input to keep to
        that of the output which becomes its next value."""
        return Session(self.executable, state)

    def ir(self, stage: str) -> str:
        """The program's text at a stage: "imported", "fused", "lowered", "llvm", and "asm" or
        "ptx"."""
        return self.executable.ir(stage)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Each kernel's median time over a few calls, with its GFLOP/s and GB/s."""
        return self.executable.profile(self.signature.tensors(args, kwargs))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the library `NAME.so`, with `NAME.h` and the example `NAME_main.c` beside it."""
        self.executable.export(path)


class Signature:
    """Maps Python's arguments to an executable's inputs, and its outputs to a result.

    This base class is flat: inputs come by position or by name, and the result is one array or a
    tuple.
    """

    def __init__(self, inputs: Sequence[TensorInfo]) -> None:
        self._bind = Binder(inputs).bind

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The executable's inputs for a call."""
        return self._bind(args, kwargs)

    def call(self, executable: Executable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outputs = executable.execute(self._bind(args, kwargs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, executable: Executable, feeds: Mapping[str, Any]) -> list[Any]:
        """Return the outputs, for inputs under the executable's own names."""
        return executable.execute(self._bind((), feeds))


class Session:
    """A model that feeds some of its outputs back as the next call's inputs, such as a KV cache.

    Call it with the model's other inputs, and it returns the other outputs. Naming a kept input in
    a call sets it. One that was never set starts as zeros, and is empty along any axis whose size
    no other input gives. A call changes all of the state or none.
    """

    def __init__(self, executable: Executable, state: Mapping[str, str]) -> None:
        if not isinstance(state, Mapping) or len(set(state.values())) < len(state):
            raise Error(f"state must give each kept input an output of its own, got {state!r}")
        self._executable, self._names, self._lock = executable, dict(state), new_lock()
        #: Maps the number of each kept output to that of the input which it becomes.
        self._pairs = {
            _find(output, executable.outputs, "output"): _find(input, executable.inputs, "input")
            for input, output in state.items()
        }
        for output, input in self._pairs.items():
            new, old = executable.outputs[output], executable.inputs[input]
            if (new.dtype, len(new.shape)) != (old.dtype, len(old.shape)):
                raise Error(f"the output {new.name!r} ({new}) cannot become {old.name!r} ({old})")
        inputs, outputs = range(len(executable.inputs)), range(len(executable.outputs))
        kept = list(self._pairs.values())
        passed = [n for n in inputs if n not in kept]
        self._kept_inputs = [executable.inputs[n] for n in kept]
        self._bind = Binder([executable.inputs[n] for n in passed]).bind
        self._in_model_order = _picker([(passed + kept).index(n) for n in inputs])
        self._pick_kept = _picker(list(self._pairs))
        self._pick_results = _picker([n for n in outputs if n not in self._pairs])
        self._kept: Sequence[Any] = ()
        #: The `done` of `Executable.advance`. It is empty between calls, unless the last raised.
        self._done: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return *stamped(Session, self._executable, self._names), self.state

    def __setstate__(self, state: Mapping[str, Array]) -> None:
        self._kept = tuple(map(_own_copy, self._kept_inputs, state.values()))

    def reset(self) -> None:
        """Forget the state."""
        with self._lock:
            self._kept, self._done = (), []

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each kept input, once there has been a call."""
        with self._lock:
            return dict(zip(self._names, map(np.array, self._current_state())))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise Error(
                "a session cannot be called from inside its own call, as by a signal handler"
            )
        with self._lock:
            if self._done:
                self._kept, self._done = self._current_state(), []
            if self._kept and (not kwargs or self._names.keys().isdisjoint(kwargs)):
                given = self._in_model_order((*self._bind(args, kwargs), *self._kept))
            else:
                given = self._inputs_with_overrides(args, kwargs)
            outputs = self._executable.advance(given, self._pairs, self._done)
            self._kept, self._done = self._pick_kept(outputs), []
        results = self._pick_results(outputs)
        return results[0] if len(results) == 1 else results

    def _current_state(self) -> Sequence[Any]:
        """The kept inputs, even if the last call was interrupted after its work was done."""
        last = self._done[-1] if self._done else None
        return self._pick_kept(last) if type(last) is list else self._kept

    def _inputs_with_overrides(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """The model's inputs for a first call, or for one that sets some of the state."""
        kept = [
            _own_copy(info, kwargs.pop(info.name)) if info.name in kwargs else value
            for info, value in itertools.zip_longest(self._kept_inputs, self._kept)
        ]
        given = [*self._in_model_order((*self._bind(args, kwargs), *kept))]
        if not self._kept:
            self._fill_with_zeros(given)
        return tuple(given)

    def _fill_with_zeros(self, given: list[Any]) -> None:
        infos = self._executable.inputs
        present = ((info, x) for info, x in zip(infos, given) if x is not None)
        sizes = {name: n for info, x in present for name, n in zip(info.shape, np.shape(x))}
        for number in (n for n in self._pairs.values() if given[n] is None):
            shape = tuple(n if isinstance(n, int) else sizes.get(n, 0) for n in infos[number].shape)
            given[number] = zeros(infos[number], shape)


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`operator.itemgetter`, but it always returns a tuple."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return lambda items: (items[indices[0]],) if indices else ()


def _find(name: str, infos: Sequence[TensorInfo], role: str) -> int:
    names = [info.name for info in infos]
    if name not in names:
        raise Error(f"there is no {role} {name!r}: the model has {', '.join(map(repr, names))}")
    return names.index(name)


def _own_copy(info: TensorInfo, value: Any) -> Array:
    if is_on_gpu(value):
        from tenjit.runtime.cuda_tensors import to_host, type_of

        value = to_host(value, type_of(value)[0])
    with memory_for(f"a copy of {info.name!r}"):
        return as_array(info, value).copy()
