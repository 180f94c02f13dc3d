"""`tenjit.compile` for torch functions, modules and exported programs."""

import dataclasses
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tenjit.compiler.options import Options
from tenjit.errors import Error, InputError
from tenjit.frontends import hub
from tenjit.jit.arguments import Arguments
from tenjit.jit.function import build
from tenjit.jit.numpy.tracing import Request
from tenjit.jit.torch.capture import Exported, TorchCaptures, load_program
from tenjit.jit.torch.jit import TorchJitted, TorchSpecializer
from tenjit.jit.torch.model import TorchSignature
from tenjit.runtime.model import Model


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
    flat, state = build(exported, options, ()), exported.state
    parts = exported.parameters, exported.request, exported.program, lambda _: state
    return Model(flat, TorchSignature(flat.inputs, *parts))


def compile_torch_function(
    function: Callable[..., Any], example_inputs: Sequence[Any], options: Options
) -> Model:
    """All that `function` captures is compiled in, except for the tensors that it updates."""
    specializer = TorchSpecializer(function, options, snapshot=True)

    def trace() -> Any:
        arguments, leaves = specializer.parameters.split(example_inputs, {})
        captures = TorchCaptures(function, arguments.objects(leaves), specializer.live)
        values = leaves + captures.arrays
        return captures, values, *specializer.trace(arguments, values, captures, set())

    captures, values, request, tracing = specializer.persisting(trace, lambda: None)
    for effect in tracing.effects:
        effect()
    objects, state, program = captures.roots[1:], captures.arrays, tracing.program

    def captured(given: Sequence[Any]) -> list[Any]:
        if not all(map(operator.is_, given, objects)):
            raise InputError("an argument that is not a tensor or a number must be the example")
        return state

    flat = build(tracing, options, values)
    signature = TorchSignature(flat.inputs, specializer.parameters, request, program, captured)
    if request.declared:
        signature.otherwise = _for_small_sizes(
            function, options, request, objects, specializer.live
        )
    return Model(flat, signature)


def _for_small_sizes(
    function: Callable[..., Any], options: Options, request: Any, objects: Any, live: set[str]
) -> Callable[..., Any]:
    """Code often branches on whether a size is 1, and a trace has seen only the other branch. So
    such a call is compiled apart, provided that the snapshot can still be taken."""
    jitted = TorchJitted(function, dataclasses.replace(options, dynamic={}, dims={}))
    then = TorchCaptures(function, objects, live)

    def call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = jitted._specializer.parameters.split(args, kwargs)[0]
        if not _is_small_case(arguments, request):
            return NotImplemented
        unchanged = then.is_current() or TorchCaptures(function, objects, live).key == then.key
        return jitted(*args, **kwargs) if unchanged else NotImplemented

    return call


def _is_small_case(arguments: Arguments, request: Request) -> bool:
    """Whether a call has the signature that was asked for, and a symbol of 0 or 1."""
    if arguments.without_sizes()[-1] != request.arguments.without_sizes()[-1]:  # type: ignore[index]
        return False
    given = (size for spec in arguments.specs for size in spec.sizes)
    pairs = list(zip((size for sizes in request.sizes for size in sizes), given))
    symbols: dict[int | str, int] = {label: n for label, n in pairs if isinstance(label, str)}
    return (
        all(symbols.get(wanted, wanted) == n for wanted, n in pairs)
        and min(symbols.values(), default=2) < 2
    )
