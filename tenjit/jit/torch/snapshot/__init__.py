"""`tenjit.compile` for torch functions, modules and exported programs, by way of `torch.export`.

Parameters become constants, so they are folded and packed.

A program that the user exported, as a function that has been traced.
"""

import dataclasses
import inspect
import operator
import os
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from tenjit import hub
from tenjit.compiler import driver
from tenjit.compiler.cache import keys
from tenjit.errors import Error, InputError, ModelError, UnsupportedError
from tenjit.frontends.torch.from_export import Output, import_program
from tenjit.jit.arguments import AbstractCall, AbstractValue, Parameters
from tenjit.jit.specialization import LeafAxis, Specializer, TraceRequest
from tenjit.jit.torch.snapshot import tracing
from tenjit.jit.torch.snapshot.program import TorchProgram, TorchSignature, name_signature
from tenjit.jit.torch.snapshot.state import ValueNeeded, path_name
from tenjit.jit.torch.snapshot.tracing import TorchTracing
from tenjit.jit.torch.tensors import abstractify, to_array
from tenjit.options import Options
from tenjit.runtime.model import Model


class TorchSpecializer(Specializer):
    def __init__(
        self, function: Any, options: Options, snapshot: bool, fixes_floats: bool = False
    ) -> None:
        signed = function.forward if isinstance(function, torch.nn.Module) else function
        super().__init__(signed, options, snapshot)
        self.parameters = Parameters(
            signed, options.static, partial(_abstractify_argument, fixes_floats)
        )


def _abstractify_argument(fixes_floats: bool, value: Any, static: bool = False) -> Any:
    return abstractify(value, static or (fixes_floats and isinstance(value, float)))


def compile_exported(source: Any, example_inputs: Sequence[Any], options: Options) -> Model:
    if example_inputs or options.dynamic or options.static:
        raise Error(
            "example inputs, dynamic and static are for functions: an exported program declares its"
            " own inputs, and dims pins their sizes"
        )
    origin = "the exported program"
    if isinstance(source, str | os.PathLike):
        origin = os.path.basename(source)
        source = load_program(hub.fetch(source))
    exported: Any = Exported(source, origin, options.dims)
    executable, state = driver.compile_graph(exported.graph, origin, options), exported.state
    parts = exported.parameters, exported.request, exported.program, lambda _: state
    return Model(executable, TorchSignature(executable.inputs, *parts))


def compile_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    changing: set[LeafAxis] | None = None,
    earlier: MutableMapping[Hashable, Model] | None = None,
) -> Model:
    """All that `function` captures is compiled in, except for the buffers that it updates. The
    `changing` axes are symbolic, and floats are run-time values, if the function allows that.
    An `earlier` model is given again if it came of the same trace."""
    for fixes_floats, axes in (False, changing or set()), (True, changing or set()), (True, set()):
        specializer = TorchSpecializer(function, options, True, fixes_floats)
        arguments, leaves = specializer.parameters.split(args, kwargs)
        try:
            tracing = _trace(function, specializer.request(arguments, axes), leaves)
            break
        except (ValueNeeded, UnsupportedError, TypeError):
            if not axes and not any(aval.role == "float" for aval in arguments.avals):
                raise
    request, objects, state = tracing.request, arguments.objects(leaves), tracing.state

    def captured(given: Sequence[Any]) -> list[Any]:
        if not all(map(operator.is_, given, objects)):
            raise InputError("an argument that is not a tensor or a number must be the example")
        return state

    digest = _digest(tracing) if earlier is not None or request.declared else None
    key = digest, arguments.without_sizes(), *request.sizes, *map(id, (*objects, *state))
    earlier = {} if earlier is None else earlier
    if (model := earlier.get(key)) is None:
        executable = driver.compile_graph(tracing.graph, tracing.origin, options, leaves)
        parts: Any = specializer.parameters, request, tracing.program, captured
        signature = TorchSignature(executable.inputs, *parts)
        if request.declared:
            signature.otherwise = _SmallSizes(tracing, digest, specializer.parameters, options)
        model = earlier[key] = Model(executable, signature)
    return model


def _trace(function: Callable[..., Any], request: TraceRequest, leaves: list[Any]) -> TorchTracing:
    """Again if it turns out to write to arguments that are strided, or are one tensor."""
    objects, tried = request.arguments.objects(leaves), set()
    while request.layout not in tried:
        tried.add(request.layout)
        tracing = TorchTracing(request, function, objects)
        if (layout := tracing.program.layout_of(leaves + tracing.state)) == request.layout:
            return tracing
        if any(max(group) >= len(leaves) for group in layout.aliases):
            break
        request = dataclasses.replace(request, layout=layout)
    raise UnsupportedError(f"{tracing.origin} updates a tensor that is also another: pass a copy")


class _SmallSizes:
    """Code often branches on whether a size is 1, and a trace has seen only the other branch. So
    such a call is compiled apart, provided that the function still traces as it did."""

    def __init__(
        self, tracing: TorchTracing, digest: Hashable, parameters: Parameters, options: Options
    ) -> None:
        self._traced = tracing.request, tracing.function, tracing.objects
        self._digest, self._parameters = digest, parameters
        self._options = dataclasses.replace(options, dynamic={}, dims={})
        self._models: dict[AbstractCall, Model] = {}

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        request, function, _ = self._traced
        if (arguments := self._parameters.split(args, kwargs)[0]) not in self._models:
            if not _is_small_case(arguments, request):
                return NotImplemented
            if _digest(TorchTracing(*self._traced)) != self._digest:
                return NotImplemented
            self._models[arguments] = compile_call(function, args, kwargs, self._options)
        return self._models[arguments](*args, **kwargs)


def _digest(tracing: TorchTracing) -> Hashable:
    return keys.digest(str(tracing.graph), tracing.graph.weights), *tracing.results.form


def _is_small_case(arguments: AbstractCall, request: TraceRequest) -> bool:
    """Whether a call has the signature that was asked for, and a symbol of 0 or 1."""
    if arguments.without_sizes()[-1] != request.arguments.without_sizes()[-1]:  # type: ignore[index]
        return False
    given = (size for aval in arguments.avals for size in aval.sizes)
    pairs = list(zip((size for sizes in request.sizes for size in sizes), given))
    symbols: dict[int | str, int] = {label: n for label, n in pairs if isinstance(label, str)}
    return (
        all(symbols.get(wanted, wanted) == n for wanted, n in pairs)
        and min(symbols.values(), default=2) < 2
    )


def load_program(path: Path) -> ExportedProgram:
    try:
        with tracing.quiet(), path.open("rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except Exception as error:  # Its readers share no base.
        reason = str(error.__context__ or error).strip().partition("\n")[0]
        raise ModelError(f"{path}: torch cannot load it as an exported program: {reason}") from None


def _abstractify_exported(value: Any, static: bool = False) -> AbstractValue:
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
        self.parameters = Parameters(
            _with_signature(exported, len(args), kwargs), (), _abstractify_exported
        )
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
            with tracing.quiet():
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
