"""The `Signature` that takes and returns torch's tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tenjit.errors import InputError
from tenjit.jit.signature import FunctionSignature
from tenjit.jit.torch.tensors import from_array, is_numpy, to_array
from tenjit.runtime.executable import Executable


class TorchSignature(FunctionSignature):
    #: Serves a call for which the trace does not hold, or else returns `NotImplemented`.
    otherwise: Callable[..., Any] | None = None
    _program: Any

    def call(self, executable: Executable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        values = self._values(args, kwargs)
        try:
            return self.apply(executable, values)
        except InputError:
            if self.otherwise and (result := self.otherwise(args, kwargs)) is not NotImplemented:
                return result
            raise

    def run(self, executable: Executable, feeds: Mapping[str, Any]) -> list[Any]:
        """The buffers that a call updates may be left out: the model then uses its own."""
        program, first = self._program, len(self._request.names)
        hidden = {i.name: n for i, (n, _) in zip(self._inputs, program.inputs) if n >= first}
        hidden = hidden if hidden.keys().isdisjoint(feeds) else {}
        state = self._captured(())
        given = self._bind((), {**feeds, **{name: state[n - first] for name, n in hidden.items()}})
        outputs = executable.execute(list(map(to_array, given)))
        for place in program.writes.keys() & hidden.values():
            program.write(state[place - first], outputs[program.writes[place]])
        is_torch = any(isinstance(x, torch.Tensor) for x in given) and not is_numpy(given)
        return list(map(from_array, outputs)) if is_torch else outputs

    def apply(self, executable: Executable, values: Sequence[Any]) -> Any:
        return self._program.finish(executable.execute(self._program.arrays(values)), values)
