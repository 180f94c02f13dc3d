"""A program that the user exported, as a function that has been traced."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from tenjit.errors import Error, ModelError, UnsupportedError
from tenjit.frontends.torch.importer import Output, import_program
from tenjit.jit.arguments import AbstractValue, Parameters
from tenjit.jit.specialization import TraceRequest
from tenjit.jit.torch.snapshot import failures
from tenjit.jit.torch.snapshot.program import TorchProgram, name_signature
from tenjit.jit.torch.snapshot.results import path_name
from tenjit.jit.torch.tensors import abstractify, to_array


def load_program(path: Path) -> ExportedProgram:
    try:
        with failures.quiet(), path.open("rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except Exception as error:  # Its readers share no base.
        reason = str(error.__context__ or error).strip().partition("\n")[0]
        raise ModelError(f"{path}: torch cannot load it as an exported program: {reason}") from None


def _abstractify(value: Any, static: bool = False) -> AbstractValue:
    """Every number is compiled in, unless it was exported as a symbol and so is an input."""
    if isinstance(value, torch.SymInt):
        return AbstractValue("scalar")
    return abstractify(value, static or not isinstance(value, torch.Tensor))


class Exported:
    def __init__(self, exported: ExportedProgram, origin: str, dims: Mapping[str, int]) -> None:
        self.origin = origin
        specs = exported.graph_signature.input_specs
        nodes = exported.graph.find_nodes(op="placeholder")
        given = [pair for pair in zip(nodes, specs) if pair[1].kind == InputKind.USER_INPUT]
        examples = [getattr(spec.arg, "value", node.meta.get("val")) for node, spec in given]
        args, kwargs = pytree.tree_unflatten(examples, exported.call_spec.in_spec)
        self.parameters = Parameters(_with_signature(exported, len(args), kwargs), (), _abstractify)
        arguments, leaves = self.parameters.split(args, kwargs)
        if [*map(id, leaves)] != [*map(id, examples)]:
            raise UnsupportedError(f"{origin}: its inputs must be in tuples, lists and dicts")
        names = self.parameters.leaf_names(arguments)
        self.request = TraceRequest(arguments, names, [()] * len(names))
        labels = {
            node.name: _labels(example, name)
            for (node, _), example, name in zip(given, examples, names)
            if isinstance(example, torch.Tensor)
        }
        try:
            with failures.quiet():
                imported = import_program(exported, labels, dims)
        except Error as error:
            error.args = (f"{origin}: {error}",)
            raise
        self.graph = imported.graph

        hidden = [source for source in imported.inputs if isinstance(source, str)]
        #: The buffers that a call updates.
        self.state = [(exported.state_dict | exported.constants)[name] for name in hidden]
        names = names + hidden
        places = [
            s if isinstance(s, int) else len(leaves) + hidden.index(s) for s in imported.inputs
        ]
        structure = exported.call_spec.out_spec
        paths = pytree.tree_leaves_with_path(structure.unflatten(imported.outputs))
        results = [path_name("output", path) for path, leaf in paths if leaf.number is not None]
        name_signature(imported, [names[place] for place in places], results)
        returned = imported.outputs  # The program must not keep the graph alive.
        self.program = TorchProgram(
            names=names,
            inputs=[(place, to_array) for place in places],
            writes={places[number]: output for number, output in imported.updates},
            build=lambda outputs: structure.unflatten(map(partial(_leaf, outputs), returned)),
        )


def _leaf(outputs: Sequence[np.ndarray[Any, Any]], leaf: Output) -> Any:
    if leaf.number is None:
        return leaf.constant
    return outputs[leaf.number].item() if leaf.python_type else outputs[leaf.number]


def _labels(example: torch.Tensor, name: str) -> dict[int, str]:
    """The names of the `Dim`s, which a file does not keep, or else those that `jit` would give."""
    labels: dict[int, str] = {}
    for axis, size in enumerate(example.shape):
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
            solver = size.node.shape_env
            sources = solver.var_to_sources.get(size.node.expr, ())
            named = (solver.source_name_to_debug_name.get(source.name) for source in sources)
            labels[axis] = next(filter(None, named), f"{name}.shape{axis}")
    return labels


def _with_signature(exported: ExportedProgram, positional: int, keywords: Mapping[str, Any]) -> Any:
    """A stand-in for the `forward` that was exported."""
    known = exported.module_call_graph[0].signature.forward_arg_names or ()
    names = [*[name for name in known if name not in keywords][:positional]]
    names += [*(f"args_{n}" for n in range(len(names), positional)), *keywords]

    def forward() -> None: ...

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in names if name.isidentifier()]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return forward
