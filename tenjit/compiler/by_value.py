"""Compiles an ONNX model once for each value of the inputs that must be constants.

Some ops take as an input what the compiler needs at compile time, such as axes or scales.
"""

import copy
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from cachetools import LRUCache
from onnx import ModelProto
from onnx.external_data_helper import uses_external_data

from tenjit.compiler import driver
from tenjit.errors import Error, InputError, UnsupportedError, ValuesNeeded, memory_for
from tenjit.frontends.onnx import import_onnx
from tenjit.frontends.onnx.files import ParsedModel
from tenjit.frontends.onnx.importer import declared_signature
from tenjit.frontends.onnx.registry import LARGEST_PARAMETER
from tenjit.options import Options
from tenjit.runtime.artifact import TensorInfo
from tenjit.runtime.executable import Executable, Profile
from tenjit.runtime.inputs import Array, as_array, bind_sizes, is_on_gpu
from tenjit.runtime.memory import Workspace
from tenjit.runtime.threads import new_lock

#: How many compilations a model keeps loaded.
_VARIANTS = 64


class ByValueExecutable(Executable):
    """Compiles during a call, when it meets new values of those inputs.

    Its outputs, kernels and IR are those of the latest call. Before the first, the outputs are as
    the model declares them.
    """

    def __init__(
        self, source: Path | ModelProto | ParsedModel, options: Options, need: ValuesNeeded
    ) -> None:
        if not isinstance(source, ParsedModel):
            source = ParsedModel.read(copy.deepcopy(source))
        self._source, self._options = source.in_memory(), options
        inputs, outputs = declared_signature(self._source.model.graph, options.dims)
        self.inputs = tuple(TensorInfo(*entry) for entry in inputs)
        self.outputs, self.kernels = tuple(TensorInfo(*entry) for entry in outputs), ()
        self._reason, self._names = str(need), list(need.names)
        self._variants: LRUCache[Hashable, Executable] = LRUCache(_VARIANTS)
        self._latest: Executable | None = None
        self._workspace = Workspace()
        self._lock = new_lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """The pickle has the source, since its receiver must compile for the values it meets."""
        source = self._source
        if any(map(uses_external_data, source.model.graph.initializer)):
            raise UnsupportedError(
                f"cannot pickle {source.title}: it is compiled for each value of an input, and its"
                " weights are in other files. Compile `onnx.load(path)`, which holds them"
            )
        payloads = {name: bytes(payload) for name, payload in source.payloads.items()}
        need = self._reason, self._names
        return _unpickle, (source.model, payloads, self._options, *need)

    def execute(self, given: Sequence[Any]) -> list[Array]:
        return self._select(given).execute(given)

    def profile(self, given: Sequence[Any]) -> Profile:
        return self._select(given).profile(given)

    def ir(self, stage: str) -> str:
        if self._latest is None:
            raise Error(f"nothing is compiled before the first call: {self._reason}")
        return self._latest.ir(stage)

    def export(self, path: str | os.PathLike[str]) -> NoReturn:
        raise UnsupportedError(
            f"cannot export a model that is compiled for each value of an input: {self._reason}."
            " Give that input an initializer, which makes it a constant"
        )

    def _select(self, given: Sequence[Any]) -> Executable:
        """The executable for the values in `given`, which is compiled if need be."""
        named = {info.name: (info, value) for info, value in zip(self.inputs, given, strict=True)}
        with self._lock:
            while True:
                values = {name: self._parameter(*named[name]) for name in self._names}
                key = tuple((value.shape, value.tobytes()) for value in values.values())
                try:
                    variant = self._variants.get(key) or self._compile(values)
                    break
                except ValuesNeeded as need:  # The importer stops at the first value that it lacks.
                    self._names += need.names
            self._variants[key] = self._latest = variant
            self.outputs, self.kernels = variant.outputs, variant.kernels
        return variant

    def _parameter(self, info: TensorInfo, given: Any) -> Array:
        if is_on_gpu(given):
            raise InputError(f"the input {info.name!r} cannot be on a GPU: {self._reason}")
        array = as_array(info, given)
        bind_sizes([info], [array.shape])
        if array.size > LARGEST_PARAMETER:
            limit = f"can have at most {LARGEST_PARAMETER} elements"
            raise UnsupportedError(f"the input {info.name!r} {limit}: {self._reason}")
        return np.array(array)

    @memory_for("compiling")
    def _compile(self, values: Mapping[str, Array]) -> Executable:
        graph = import_onnx(self._source, self._options.dims, values)
        executable = driver.compile_graph(graph, self._source.title, self._options)
        executable.use_workspace(self._workspace)
        return executable


def _unpickle(
    model: ModelProto, payloads: Mapping[str, bytes], options: Options, *need: Any
) -> ByValueExecutable:
    views = {name: memoryview(payload) for name, payload in payloads.items()}
    return ByValueExecutable(ParsedModel(model, views, None), options, ValuesNeeded(*need))
