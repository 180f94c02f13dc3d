"""`tenjit.compile` for torch functions, modules and exported programs, by way of `torch.export`.

Parameters become constants, so they are folded and packed.
"""

import dataclasses
import operator
import os
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

import torch

from tenjit import hub
from tenjit.compiler import driver
from tenjit.compiler.cache import keys
from tenjit.errors import Error, InputError, UnsupportedError
from tenjit.jit.arguments import AbstractCall, Parameters
from tenjit.jit.specialization import LeafAxis, Specializer, TraceRequest
from tenjit.jit.torch.snapshot.exported import Exported, load_program
from tenjit.jit.torch.snapshot.floats import ValueNeeded
from tenjit.jit.torch.snapshot.signature import TorchSignature
from tenjit.jit.torch.snapshot.tracing import TorchTracing
from tenjit.jit.torch.tensors import abstractify
from tenjit.options import Options
from tenjit.runtime.model import Model


class TorchSpecializer(Specializer):
    def __init__(
        self, function: Any, options: Options, snapshot: bool, fixes_floats: bool = False
    ) -> None:
        signed = function.forward if isinstance(function, torch.nn.Module) else function
        super().__init__(signed, options, snapshot)
        self.parameters = Parameters(signed, options.static, partial(_abstractify, fixes_floats))


def _abstractify(fixes_floats: bool, value: Any, static: bool = False) -> Any:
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
