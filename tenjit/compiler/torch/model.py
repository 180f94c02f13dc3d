"""A `Model` that takes and returns torch's tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tenjit.compiler.function_model import FunctionModel
from tenjit.errors import InputError
from tenjit.frontends.torch.capture import from_array, is_numpy, to_array
from tenjit.runtime.inputs import Array


class TorchModel(FunctionModel):
    #: Serves a call for which the trace does not hold, or else returns `NotImplemented`.
    otherwise: Callable[..., Any] | None = None
    _program: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._values(args, kwargs)
        try:
            return self._call(values)
        except InputError:
            if self.otherwise and (result := self.otherwise(args, kwargs)) is not NotImplemented:
                return result
            raise

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The buffers that a call updates may be left out: the model then uses its own."""
        program, first = self._program, len(self._request.names)
        hidden = {i.name: n for i, (n, _) in zip(self.inputs, program.inputs) if n >= first}
        if not hidden or not isinstance(feeds, Mapping) or hidden.keys() & feeds.keys():
            return super().run(feeds)
        state = self._captured(())
        results = super().run({**feeds, **{name: state[n - first] for name, n in hidden.items()}})
        outputs = list(results.values())
        for place in program.writes.keys() & hidden.values():
            program.write(state[place - first], outputs[program.writes[place]])
        return results

    def execute(self, given: Sequence[Any]) -> list[Array]:
        outputs = self._flat.execute(list(map(to_array, given)))
        is_torch = any(isinstance(x, torch.Tensor) for x in given) and not is_numpy(given)
        return list(map(from_array, outputs)) if is_torch else outputs

    def _call(self, values: Sequence[Any]) -> Any:
        return self._program.finish(self._flat.execute(self._program.arrays(values)), values)
