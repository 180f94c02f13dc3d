"""ONNX's standard `onnx.backend` interface. Keywords are the options of `tenjit.compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tenjit import api
from tenjit.compiler import auto
from tenjit.errors import InputError, UnsupportedError
from tenjit.frontends.onnx.files import TensorReader
from tenjit.options import Options
from tenjit.runtime.inputs import Binder
from tenjit.runtime.model import Model

__all__ = ["Backend", "prepare", "run_model", "run_node", "supports_device"]

_DEVICES = {"CPU": "cpu", "CPU:0": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}


def _from_proto(value: Any) -> Any:
    return TensorReader(None).read(value) if isinstance(value, onnx.TensorProto) else value


def _as_list(inputs: Any) -> Sequence[Any]:
    return inputs if isinstance(inputs, list | tuple) else [inputs]


class PreparedModel(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._results = base.namedtupledict("Outputs", [info.name for info in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a list, a dictionary or one array. Index the results by position or by name."""
        args, named = ((), inputs) if isinstance(inputs, Mapping) else (_as_list(inputs), {})
        given = Binder(self.model.inputs).bind(args, named)
        return self._results(*self.model.execute(list(map(_from_proto, given))))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if device.upper() not in _DEVICES:
            raise UnsupportedError(f"the device must be one of {list(_DEVICES)}, got {device!r}")
        # ONNX's test runner passes its tolerances along with the options.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(api.compile(model, device=_DEVICES[device.upper()], **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the newest opset unless `opset_version` is given."""
        names = list(filter(None, node.input))
        given = [inputs[n] for n in names if n in inputs] if isinstance(inputs, Mapping) else inputs
        if len(given := _as_list(given)) != len(names):
            raise InputError(f"the node takes the inputs {names}, got {len(given)} of them")
        feeds = {name: np.asarray(_from_proto(value)) for name, value in zip(names, given)}
        infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        newest = 1 if node.domain not in ("", "ai.onnx") else onnx.defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        graph = helper.make_graph([node], node.op_type, infos, outputs)
        return cls.run_model(
            helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs
        )

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this machine can run a model on `device`, and not just compile for it."""
        chosen = _DEVICES.get(device.upper())
        return chosen == "cpu" or (chosen == "cuda" and auto.has_gpu(Options()))


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
