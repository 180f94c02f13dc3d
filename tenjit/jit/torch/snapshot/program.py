"""How a call of a snapshot becomes a run of its graph, and how the outputs become its result.

The *values* of a call are the leaves of its arguments, followed by the buffers that it updates.
Each is referred to by its index among them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.export import ExportedProgram

from tenjit.errors import InputError, UnsupportedError
from tenjit.frontends.torch.from_aot import storage_order, typical
from tenjit.frontends.torch.from_export import ImportedProgram, user_inputs
from tenjit.frontends.torch.ops.views import addressed
from tenjit.jit.signature import FunctionSignature
from tenjit.jit.specialization import MemoryLayout, StridePattern
from tenjit.jit.torch.snapshot.state import Build
from tenjit.jit.torch.snapshot.strides import ObservedStrides
from tenjit.jit.torch.tensors import from_array, is_numpy, is_permuted, stride_pattern, to_array
from tenjit.runtime.executable import Executable

#: The source of a graph input: the index of a value, and the function that converts it.
InputSource: TypeAlias = tuple[int, Callable[[Any], Any]]


class TorchSignature(FunctionSignature):
    """The `Signature` of a snapshot, which takes and returns torch's tensors."""

    #: Serves a call for which the trace does not hold, or returns `NotImplemented`.
    fallback: Callable[..., Any] | None = None
    _program: Any

    def call(self, executable: Executable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            return self.apply(executable, self._values(args, kwargs))
        except InputError:
            if self.fallback and (result := self.fallback(args, kwargs)) is not NotImplemented:
                return result
            raise

    def _check_layout(self, values: Sequence[Any]) -> None:
        super()._check_layout(values)
        self._check_strides(dict(enumerate(values)))

    def _check_strides(self, values: Mapping[int, Any]) -> None:
        """Refuse `values`, by index, if the function could tell their strides from the traced."""
        program, request = self._program, self._request
        if not any(program.observed):
            return
        patterns = {pair for pair in program.layout.patterns if pair[0] in values}
        if program.patterns_of(_tensors_among(values)) != patterns:
            raise InputError(
                "the function reads strides, or writes through a reshape, so the arguments must be"
                " contiguous or strided just as the examples were"
            )
        # A reshape that copied in the trace may be a view once an axis has one element.
        for index, _ in patterns:
            labels = request.sizes[index] if index < len(request.sizes) else ()  # Not a buffer's.
            if any(n == 1 and x in request.declared for x, n in zip(labels, values[index].shape)):
                name = request.names[index]
                raise InputError(f"{name!r} is strided and has a size of 1: make it contiguous")

    def run(self, executable: Executable, feeds: Mapping[str, Any]) -> list[Any]:
        """Run by names. If the updated buffers are left out, the model uses its own."""
        program, first = self._program, len(self._request.names)
        hidden = {i.name: n for i, (n, _) in zip(self._inputs, program.inputs) if n >= first}
        hidden = hidden if hidden.keys().isdisjoint(feeds) else {}
        state = self._captured(())
        given = self._checked_feeds({**feeds, **{x: state[n - first] for x, n in hidden.items()}})
        values = {index: value for (index, _), value in zip(program.inputs, given)}
        self._check_strides(values)
        for index, value in values.items():
            program.check_storage(index, value)
        outputs = executable.execute(list(map(to_array, given)))
        for index in program.writes.keys() & hidden.values():
            program.write(state[index - first], outputs[program.writes[index]])
        is_torch = any(isinstance(x, torch.Tensor) for x in given) and not is_numpy(given)
        return list(map(from_array, outputs)) if is_torch else outputs

    def apply(self, executable: Executable, values: Sequence[Any]) -> Any:
        return self._program.finish(executable.execute(self._program.arrays(values)), values)


@dataclass(frozen=True)
class TorchProgram:
    """The correspondence between the values of a call and the inputs and outputs of a graph."""

    names: Sequence[str]
    inputs: Sequence[InputSource]
    #: For each index that the function writes to, the output that holds the new content.
    writes: Mapping[int, int]
    build: Build
    #: For each index that `as_strided` reads: the storage order and offset that were traced.
    addressed: Mapping[int, tuple[list[int], int]]
    layout: MemoryLayout = MemoryLayout()  # noqa: RUF009
    #: The outputs that are updated arguments themselves, as pairs of an output and an index.
    passed: Sequence[tuple[int, int]] = ()
    observed: ObservedStrides = ObservedStrides()  # noqa: RUF009

    @property
    def updates(self) -> list[int]:
        return sorted(self.writes)

    def layout_of(self, values: Sequence[Any]) -> MemoryLayout:
        """How `values` alias and are strided, where that matters. A partial overlap is refused."""
        tensors = _tensors_among(dict(enumerate(values)))
        aliases = set()
        for target in self.updates:
            if target not in tensors:
                raise InputError(f"{self.names[target]!r} must be a tensor: it is updated")
            same = [n for n, x in tensors.items() if _memory_of(x) == _memory_of(tensors[target])]
            for other in tensors.keys() - same:
                if _overlap(tensors[target], tensors[other]):
                    raise UnsupportedError(
                        f"{self.names[target]!r} is updated and partly overlaps "
                        f"{self.names[other]!r}: pass a copy of one"
                    )
            if len(same) > 1 and tensors[target].numel():
                aliases.add(tuple(same))
        return MemoryLayout(frozenset(aliases), patterns=self.patterns_of(tensors))

    def patterns_of(
        self, tensors: Mapping[int, torch.Tensor]
    ) -> frozenset[tuple[int, StridePattern]]:
        """The pattern of each tensor that the function can tell from a contiguous one."""
        exact, order = self.observed
        return frozenset(
            (index, stride_pattern(x))
            for index, x in tensors.items()
            if not x.is_contiguous() and (index in exact or (index in order and is_permuted(x)))
        )

    def arrays(self, values: Sequence[Any]) -> list[Any]:
        """The graph's inputs."""
        for index in self.addressed:
            self.check_storage(index, values[index])
        return [convert(values[index]) for index, convert in self.inputs]

    def check_storage(self, index: int, value: Any) -> None:
        """Refuse a value that `as_strided` reads, unless it is stored as the traced one was."""
        if index not in self.addressed or not _is_array(value):
            return
        x, (order, offset) = from_array(value), self.addressed[index]
        if x.ndim != len(order):  # The executable reports that.
            return
        if not x.permute(order).is_contiguous() or x.storage_offset() != offset:
            is_plain = order == sorted(order) and not offset
            need = "contiguous and no slice: pass a copy" if is_plain else "stored as in the export"
            raise InputError(f"{self.names[index]!r} is read with as_strided, so it must be {need}")

    @staticmethod
    def write(target: Any, content: Any) -> None:
        target = from_array(target)
        with torch.inference_mode(target.is_inference()), torch.no_grad():
            target.copy_(from_array(content))

    def finish(self, outputs: list[Any], values: Sequence[Any]) -> Any:
        """Write the updates back, and return what the function would."""
        for index, output in self.writes.items():
            self.write(values[index], outputs[output])
        if not is_numpy(values):
            outputs = list(map(from_array, outputs))
        for output, index in self.passed:
            value = values[index]
            outputs[output] = value.detach() if getattr(value, "requires_grad", 0) else value
        return self.build(outputs)


def link(
    exported: ExportedProgram,
    imported: ImportedProgram,
    sources: Sequence[InputSource],
    names: Sequence[str],
    results: Sequence[str],
    build: Build,
) -> TorchProgram:
    """Make the program for an imported graph, and give the graph's signature the user's names.

    `sources` has an entry for each of the user's inputs of `exported`. `names` names the values of
    a call, and `results` the tensors that it returns.
    """
    buffers = list(imported.buffers)
    first_buffer = len(names) - len(buffers)
    inputs = [
        sources[key] if isinstance(key, int) else (first_buffer + buffers.index(key), to_array)
        for key in imported.inputs
    ]
    input_names = _distinct([names[index] for index, _ in inputs])
    updated = [f"{input_names[number]}.updated" for number, _ in imported.updates]
    graph = imported.graph
    graph.name_inputs(input_names)
    graph.set_outputs(dict(zip(_distinct([*results, *updated]), graph.outputs, strict=True)))

    writes = {inputs[number][0]: output for number, output in imported.updates}
    read = addressed(exported.graph)
    storages = {
        index: (storage_order(node.meta["val"]), typical(node.meta["val"].storage_offset()))
        for node, (index, _) in zip(user_inputs(exported), sources)
        if node in read
    }
    return TorchProgram(names, inputs, writes, build, storages)


def _distinct(names: Sequence[str]) -> list[str]:
    return [name + "_" * names[:index].count(name) for index, name in enumerate(names)]


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _tensors_among(values: Mapping[int, Any]) -> dict[int, torch.Tensor]:
    return {index: from_array(x) for index, x in values.items() if _is_array(x)}


def _memory_of(tensor: torch.Tensor) -> Any:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.is_cuda or b.is_cuda:
        return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return np.shares_memory(to_array(a), to_array(b))
