"""The `Signature` that takes and returns torch's tensors.

How a call of a torch function becomes a run of its graph, and back.

A call's *values* are the leaves of its arguments, followed by the captured tensors that are live.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tenjit.errors import InputError, UnsupportedError
from tenjit.frontends.torch.from_export import Imported
from tenjit.jit.signature import FunctionSignature
from tenjit.jit.specialization import MemoryLayout
from tenjit.jit.torch.snapshot.state import Build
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


@dataclass(frozen=True)
class TorchProgram:
    names: Sequence[str]
    #: For each input of the graph: a value, and what makes it an array.
    inputs: Sequence[tuple[int, Callable[[Any], Any]]]
    #: For each value that the function writes to, the output that holds its new content.
    writes: Mapping[int, int]
    build: Build
    #: The values whose storage the function reads by address.
    addressed: Sequence[int] = ()
    layout: MemoryLayout = MemoryLayout()  # noqa: RUF009
    #: For each output that is one of the values itself, that value.
    passed: Sequence[tuple[int, int]] = ()

    @property
    def updates(self) -> list[int]:
        """The values whose place in memory matters."""
        return [*self.writes, *self.layout.strided]

    def layout_of(self, values: Sequence[Any]) -> MemoryLayout:
        """Raises if the function's writes to `values` could not have torch's meaning."""
        tensors = {n: from_array(x) for n, x in enumerate(values) if _is_array(x)}
        aliases = set()
        for target in self.updates:
            if target not in tensors:
                raise InputError(f"{self.names[target]!r} must be a tensor: it is updated")
            same = [n for n, x in tensors.items() if _place(x) == _place(tensors[target])]
            for other in tensors.keys() - same:
                if _overlap(tensors[target], tensors[other]):
                    raise UnsupportedError(
                        f"{self.names[target]!r} is updated and partly overlaps "
                        f"{self.names[other]!r}: pass a copy of one"
                    )
            if len(same) > 1 and tensors[target].numel():
                aliases.add(tuple(same))
        strided = (place for place in self.updates if not tensors[place].is_contiguous())
        return MemoryLayout(frozenset(aliases), frozenset(strided))

    def arrays(self, values: Sequence[Any]) -> list[Any]:
        """The graph's inputs."""
        for place in self.addressed:
            if not (x := from_array(values[place])).is_contiguous() or x.storage_offset():
                problem = "is read with as_strided, so it must be contiguous and no slice"
                raise InputError(f"{self.names[place]!r} {problem}: pass a copy")
        return [convert(values[place]) for place, convert in self.inputs]

    @staticmethod
    def write(target: Any, content: Any) -> None:
        target = from_array(target)
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(from_array(content))

    def finish(self, outputs: list[Any], values: Sequence[Any]) -> Any:
        """Write the updates back, and give what the function would return."""
        for place, output in self.writes.items():
            self.write(values[place], outputs[output])
        if not is_numpy(values):
            outputs = list(map(from_array, outputs))
        for output, place in self.passed:
            value = values[place]
            outputs[output] = value.detach() if getattr(value, "requires_grad", 0) else value
        return self.build(outputs)


def name_signature(imported: Imported, inputs: Sequence[str], results: Sequence[str]) -> None:
    """Call the graph's inputs and outputs what the user does."""
    graph, inputs = imported.graph, _distinct(inputs)
    names = _distinct([*results, *(f"{inputs[number]}.updated" for number, _ in imported.updates)])
    graph.name_inputs(inputs)
    graph.set_outputs(dict(zip(names, graph.outputs, strict=True)))


def _distinct(names: Sequence[str]) -> list[str]:
    return [name + "_" * names[:place].count(name) for place, name in enumerate(names)]


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _place(tensor: torch.Tensor) -> Any:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_cuda or b.is_cuda:
        return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return np.shares_memory(to_array(a), to_array(b))
