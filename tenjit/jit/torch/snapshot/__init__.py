"""Snapshots: `tenjit.compile` of torch functions, modules and exported programs.

A snapshot is one graph from `torch.export`, in which the parameters are constants that the compiler
folds and packs. `tracing` exports a function, `state` looks after the Python objects around that
trace, `blind_spots` after what it would miss, `strides` finds what it assumes about the arguments'
strides, and `program` maps a call to a run of the graph.
"""

import dataclasses
import inspect
import operator
import os
import re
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
from tenjit.frontends.torch.from_aot import typical
from tenjit.frontends.torch.from_export import OutputLeaf, import_program, user_inputs
from tenjit.jit.arguments import AbstractCall, AbstractValue, Parameters
from tenjit.jit.specialization import LeafAxis, MemoryLayout, Specializer, TraceRequest
from tenjit.jit.torch.snapshot.program import TorchSignature, link
from tenjit.jit.torch.snapshot.state import ValueNeeded, path_name
from tenjit.jit.torch.snapshot.strides import observed_by
from tenjit.jit.torch.snapshot.tracing import TorchTracing, quiet
from tenjit.jit.torch.tensors import abstractify, to_array
from tenjit.options import Options
from tenjit.runtime.model import Model


def compile_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    changing: set[LeafAxis] | None = None,
    earlier: MutableMapping[Hashable, Model] | None = None,
) -> Model:
    """Compile `function` for arguments like these.

    All that it captures is compiled in, except the buffers that it updates. The `changing` axes are
    symbolic and floats are run-time values, unless the function cannot be traced so. `earlier`
    caches models by their trace.
    """
    # From the most general trace to the least.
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

    may_not_hold = request.declared or any(tracing.program.observed)
    digest = _digest(tracing) if earlier is not None or may_not_hold else None
    identities = map(id, (*objects, *state))
    key = digest, arguments.without_sizes(), request.layout, *request.sizes, *identities
    earlier = {} if earlier is None else earlier
    if (model := earlier.get(key)) is None:
        executable = driver.compile_graph(tracing.graph, tracing.origin, options, leaves)
        parts: Any = specializer.parameters, request, tracing.program, captured
        signature = TorchSignature(executable.inputs, *parts)
        if may_not_hold:
            parameters = specializer.parameters
            signature.fallback = _OtherVersions(tracing, digest, parameters, options, axes)
        model = earlier[key] = Model(executable, signature)
    return model


class TorchSpecializer(Specializer):
    """A `Specializer` that knows torch's values. With `fixes_floats`, floats are compiled in."""

    def __init__(
        self, function: Any, options: Options, snapshot: bool, fixes_floats: bool = False
    ) -> None:
        if isinstance(function, torch.nn.Module):
            _refuse_quantized(function)
        signed = function.forward if isinstance(function, torch.nn.Module) else function
        super().__init__(signed, options, snapshot)
        abstract = partial(_abstractify_argument, fixes_floats)
        self.parameters = Parameters(signed, options.static, abstract)


def _refuse_quantized(module: torch.nn.Module) -> None:
    for name, layer in module.named_modules():
        if re.match(
            r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!reference)", type(layer).__module__
        ):
            raise UnsupportedError(
                f"the layer {name!r} keeps its weights in a form that only PyTorch can read, as"
                ' after quantize_dynamic: pass the float model, with precision="int8"'
            )


def _abstractify_argument(fixes_floats: bool, value: Any, static: bool = False) -> Any:
    return abstractify(value, static or (fixes_floats and isinstance(value, float)))


def _trace(function: Callable[..., Any], request: TraceRequest, leaves: list[Any]) -> TorchTracing:
    """Trace `function`, and again if it matters that arguments are strided or aliased."""
    objects, tried = request.arguments.objects(leaves), set()
    is_symbolic = any(isinstance(size, str) for sizes in request.sizes for size in sizes)
    while request.layout not in tried:
        tried.add(request.layout)
        tracing = TorchTracing(request, function, objects)
        if (layout := tracing.program.layout_of(leaves + tracing.state)) == request.layout:
            return tracing
        if _has_gaps(layout) and is_symbolic:
            return tracing  # `_OtherVersions` serves arguments like these.
        if any(max(group) >= len(leaves) for group in layout.aliases):
            break
        request = dataclasses.replace(request, layout=layout)
    raise UnsupportedError(f"{tracing.origin} updates a tensor that is also another: pass a copy")


def _has_gaps(layout: MemoryLayout) -> bool:
    """A trace for such strides needs fixed sizes: torch would make a symbol of each gap too."""
    return any(gap for _, pattern in layout.patterns for _, gap in pattern)


class _OtherVersions:
    """Serves the calls that fit a model's sizes, but for which its trace does not hold.

    Code may branch on whether a size is 1, or depend on strides, and the trace has seen one case.
    Such a call gets a model of its own, provided that the function still traces as it did.
    """

    def __init__(
        self,
        tracing: TorchTracing,
        digest: Hashable,
        parameters: Parameters,
        options: Options,
        changing: set[LeafAxis],
    ) -> None:
        self._traced = tracing.request, tracing.function, tracing.objects
        self._program, self._state = tracing.program, tracing.state
        self._digest, self._parameters = digest, parameters
        self._options, self._changing = options, changing
        self._models: dict[Hashable, Model] = {}

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        request, function, _ = self._traced
        arguments, leaves = self._parameters.split(args, kwargs)
        if (symbols := _bind_symbols(arguments, request)) is None:
            return NotImplemented
        options, changing = self._options, self._changing
        layout = self._program.layout_of(leaves + self._state)
        key: Hashable = layout
        if symbols and (min(symbols.values()) < 2 or _has_gaps(layout)):
            options, changing = dataclasses.replace(options, dynamic={}, dims={}), set()
            key = layout, arguments
        elif layout == request.layout:
            return NotImplemented
        if key not in self._models:
            if _digest(TorchTracing(*self._traced)) != self._digest:
                return NotImplemented
            self._models[key] = compile_call(function, args, kwargs, options, changing)
        return self._models[key](*args, **kwargs)


def _digest(tracing: TorchTracing) -> Hashable:
    """A value that is equal for two traces if they compute the same, weights included."""
    return keys.digest(str(tracing.graph), tracing.graph.weights), *tracing.results.form


def _bind_symbols(arguments: AbstractCall, request: TraceRequest) -> dict[int | str, int] | None:
    """The size that a call has for each symbol of `request`, or None if it does not fit."""
    if arguments.without_sizes()[-1] != request.arguments.without_sizes()[-1]:  # type: ignore[index]
        return None
    given = (size for aval in arguments.avals for size in aval.sizes)
    pairs = list(zip((size for sizes in request.sizes for size in sizes), given))
    symbols: dict[int | str, int] = {label: n for label, n in pairs if isinstance(label, str)}
    return symbols if all(symbols.get(wanted, wanted) == n for wanted, n in pairs) else None


# Programs that the user exported


def compile_exported(source: Any, example_inputs: Sequence[Any], options: Options) -> Model:
    """Compile an `ExportedProgram`, or the `.pt2` file that holds one."""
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


def load_program(path: Path) -> ExportedProgram:
    try:
        with quiet(), path.open("rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except Exception as error:  # Torch's loaders raise errors with no common base class.
        reason = str(error.__context__ or error).strip().partition("\n")[0]
        raise ModelError(f"{path}: torch cannot load it as an exported program: {reason}") from None


class Exported:
    """A program that the user exported, imported to the same attributes as a `TorchTracing` has."""

    def __init__(self, exported: ExportedProgram, origin: str, dims: Mapping[str, int]) -> None:
        nodes = user_inputs(exported)
        specs = [s for s in exported.graph_signature.input_specs if s.kind == InputKind.USER_INPUT]
        examples = [getattr(s.arg, "value", node.meta.get("val")) for node, s in zip(nodes, specs)]
        args, kwargs = pytree.tree_unflatten(examples, exported.call_spec.in_spec)
        forward = _with_signature(exported, len(args), kwargs)
        self.parameters = Parameters(forward, (), _abstractify_exported)
        arguments, leaves = self.parameters.split(args, kwargs)
        if [*map(id, leaves)] != [*map(id, examples)]:
            raise UnsupportedError(f"{origin}: its inputs must be in tuples, lists and dicts")
        names = self.parameters.leaf_names(arguments)
        self.request = TraceRequest(arguments, names, [()] * len(names))
        labels = {
            node.name: _labels(example, name)
            for node, example, name in zip(nodes, examples, names)
            if isinstance(example, torch.Tensor)
        }
        try:
            with quiet():
                imported = import_program(exported, labels, dims)
        except Error as error:
            error.args = (f"{origin}: {error}",)
            raise
        self.graph = imported.graph
        #: The buffers that a call updates.
        self.state = list(imported.buffers.values())
        structure, returned = exported.call_spec.out_spec, imported.outputs
        paths = pytree.tree_leaves_with_path(structure.unflatten(returned))
        results = [path_name("output", path) for path, leaf in paths if leaf.number is not None]

        def build(outputs: Sequence[Any]) -> Any:
            # This must not name `imported`, or the model would keep the graph alive.
            return structure.unflatten(map(partial(_leaf, outputs), returned))

        sources = [(index, to_array) for index in range(len(leaves))]
        names = [*names, *imported.buffers]
        program = link(exported, imported, sources, names, results, build)
        program = dataclasses.replace(program, observed=observed_by(exported, nodes))
        tensors = {n: _typical(x) for n, x in enumerate(examples) if isinstance(x, torch.Tensor)}
        layout = MemoryLayout(patterns=program.patterns_of(tensors))
        self.program = dataclasses.replace(program, layout=layout)


def _typical(example: torch.Tensor) -> torch.Tensor:
    """A tensor with the sizes and strides that `example` had in the export, and no elements."""
    shape, strides = ([*map(typical, sizes)] for sizes in (example.shape, example.stride()))
    return torch.empty_strided(shape, strides, device="meta")


def _abstractify_exported(value: Any, static: bool = False) -> AbstractValue:
    """Every number is compiled in, unless it was exported as a symbol and so is an input."""
    if isinstance(value, torch.SymInt):
        return AbstractValue("scalar")
    return abstractify(value, static or not isinstance(value, torch.Tensor))


def _leaf(outputs: Sequence[np.ndarray[Any, Any]], leaf: OutputLeaf) -> Any:
    if leaf.number is None:
        return leaf.constant
    return outputs[leaf.number].item() if leaf.python_type else outputs[leaf.number]


def _labels(example: torch.Tensor, name: str) -> dict[int, str]:
    """The label of each symbolic axis: its `Dim`'s name, or `NAME.shapeN` if a file lost that."""
    labels: dict[int, str] = {}
    for axis, size in enumerate(example.shape):
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
            shape_env = size.node.shape_env
            sources = shape_env.var_to_sources.get(size.node.expr, ())
            named = (shape_env.source_name_to_debug_name.get(source.name) for source in sources)
            labels[axis] = next(filter(None, named), f"{name}.shape{axis}")
    return labels


def _with_signature(exported: ExportedProgram, positional: int, keywords: Mapping[str, Any]) -> Any:
    """An empty function with the parameters of the `forward` that was exported."""
    recorded = exported.module_call_graph[0].signature.forward_arg_names or ()
    names = [*[name for name in recorded if name not in keywords][:positional]]
    names += [*(f"args_{n}" for n in range(len(names), positional)), *keywords]

    def forward() -> None: ...

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in names if name.isidentifier()]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return forward
