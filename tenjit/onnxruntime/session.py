"""`InferenceSession`."""

import copy
import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from tenjit import api, hub
from tenjit.compiler import driver
from tenjit.compiler.by_value import ByValueExecutable
from tenjit.errors import Error, InputError, ModelError, UnsupportedError, ValuesNeeded, input_error
from tenjit.frontends.onnx import import_onnx
from tenjit.frontends.onnx.files import ParsedModel
from tenjit.onnxruntime.options import (
    CPU,
    Provider,
    RunOptions,
    SessionOptions,
    choose_provider,
)
from tenjit.options import Options
from tenjit.runtime.artifact import TensorInfo
from tenjit.runtime.model import Model
from tenjit.runtime.threads import new_lock

#: Before this version of the format, every initializer had to be listed among the inputs.
_FIRST_WITH_OVERRIDES = 4


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    #: A size is a number, a label, or None. An input of any rank has an empty list.
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def _completed(declared: NodeArg, inferred: TensorInfo, labels: Container[str]) -> NodeArg:
    """An output's description, with what the file leaves open taken from the compiled model."""
    known = [n if isinstance(n, int) or n in labels else None for n in inferred.shape]
    given = declared.shape if len(declared.shape) == len(known) else known
    code = onnx.helper.np_dtype_to_tensor_dtype(inferred.dtype)
    return NodeArg(declared.name, _type_name(code), [a or b for a, b in zip(given, known)])


def _type_name(code: int) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


class InferenceSession:
    """Compiles its model at once. It compiles again for each new set of overridden initializers,
    and for each rank of an input that declares none."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
        **options: Any,
    ) -> None:
        """`options` are tenjit's own, such as `precision`."""
        is_bytes = isinstance(path_or_bytes, bytes)
        source: Any = _parse(path_or_bytes) if isinstance(path_or_bytes, bytes) else path_or_bytes
        parsed = ParsedModel.read(source if is_bytes else hub.fetch(source))
        self._model_path = None if is_bytes else os.fspath(source)
        self._sess_options = sess_options or SessionOptions()
        self._provider = choose_provider(providers, provider_options)

        model, graph = parsed.model, parsed.model.graph
        stored = {tensor.name for tensor in graph.initializer}
        required = [info for info in graph.input if info.name not in stored]
        optional = [info for info in graph.input if info.name in stored]
        optional = optional if model.ir_version >= _FIRST_WITH_OVERRIDES else []
        self._inputs, self._overridable = (
            list(map(self._describe, x)) for x in (required, optional)
        )
        self._outputs = list(map(self._describe, graph.output))
        self._metadata = ModelMetadata(
            *(model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string),
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )
        #: The inputs whose presence or rank selects a compilation.
        self._selecting = [info.name for info in optional] + list(_without_shape(required))

        labels = {size.dim_param for info in required for size in info.type.tensor_type.shape.dim}
        device = "cpu" if self._provider == CPU else "cuda"
        keywords = {"device": device, **self._sess_options.for_tenjit(labels), **options}
        self._options, self._lock = Options.from_keywords(keywords), new_lock()
        self._source = parsed.in_memory() if self._selecting else None
        self._models: dict[tuple[tuple[str, int], ...], Model] = {}
        if not _without_shape(required):
            self._models[()] = compiled = api.compile(source, **keywords)
            inferred = {info.name: info for info in compiled.outputs}
            self._outputs = [_completed(x, inferred[x.name], labels) for x in self._outputs]

    def _describe(self, info: onnx.ValueInfoProto) -> NodeArg:
        tensor, pinned = info.type.tensor_type, self._sess_options._dims
        sizes = [
            size.dim_value if size.HasField("dim_value") else pinned.get(label, label or None)
            for size in tensor.shape.dim
            for label in [size.dim_param]
        ]
        shape = [None if n == -1 else n for n in sizes]
        return NodeArg(info.name, _type_name(tensor.elem_type), shape)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs with these names, or all of them."""
        if run_options and run_options.terminate:
            raise Error("the run was not started, as run_options.terminate is set")
        if missing := [x.name for x in self._inputs if x.name not in input_feed]:
            raise input_error(ValueError, f"the inputs {missing} are missing from the feed")
        outputs, output_names = [x.name for x in self._outputs], list(output_names or ())
        if unknown := [name for name in output_names if name not in outputs]:
            raise InputError(f"there is no output {unknown[0]!r}: the model has {outputs}")
        ranks = tuple((x, np.ndim(input_feed[x])) for x in self._selecting if x in input_feed)
        results = (self._models.get(ranks) or self._compile(ranks)).run(input_feed)
        return [results[name] for name in output_names or outputs]

    def _compile(self, ranks: tuple[tuple[str, int], ...]) -> Model:
        """Compile the model without the initializers of these inputs, which have these ranks."""
        assert self._source is not None
        with self._lock:
            if ranks not in self._models:
                source = replace(self._source, model=_fed(self._source.model, dict(ranks)))
                try:
                    graph = import_onnx(source, self._options.dims)
                    executable = driver.compile_graph(graph, source.title, self._options)
                except ValuesNeeded as need:
                    executable = ByValueExecutable(source, self._options, need)
                self._models[ranks] = Model(executable)
            return self._models[ranks]

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self._provider, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self.get_providers()}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        if choose_provider(providers, provider_options) != self._provider:
            raise UnsupportedError("a session cannot change its device: make a new one")

    def disable_fallback(self) -> None:
        """tenjit never falls back to another provider."""


def _parse(content: bytes) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        raise ModelError("the bytes are not an ONNX model, or a truncated one") from None


def _without_shape(inputs: Sequence[onnx.ValueInfoProto]) -> dict[str, onnx.ValueInfoProto]:
    tensors = (info for info in inputs if info.type.HasField("tensor_type"))
    return {info.name: info for info in tensors if not info.type.tensor_type.HasField("shape")}


def _fed(model: onnx.ModelProto, ranks: Mapping[str, int]) -> onnx.ModelProto:
    """A copy of `model` in which the caller gives the inputs that `ranks` names."""
    model = copy.deepcopy(model)
    for tensor in [x for x in model.graph.initializer if x.name in ranks]:
        model.graph.initializer.remove(tensor)
    for name, info in _without_shape(model.graph.input).items():
        info.type.tensor_type.shape.SetInParent()
        for _ in range(ranks.get(name, 0)):
            info.type.tensor_type.shape.dim.add()
    return model
