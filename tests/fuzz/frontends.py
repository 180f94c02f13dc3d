"""The ways into the compiler. Each imports a case, and says how a call runs the graph."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tenjit
from tenjit.dialect import Graph
from tenjit.dialect.interpreter import interpret
from tenjit.frontends.onnx import import_onnx
from tenjit.jit.numpy.tracing import SnapshotTrace, stable_trace
from tenjit.jit.specialization import Specializer, ValueHistory
from tests.fuzz import philox, to_onnx
from tests.fuzz.extensions import IN_DIALECT


class Imported(NamedTuple):
    #: None if there is nothing to compile, as when PyTorch's results are all views.
    graph: Graph | None
    #: `call(execute, number)` makes that call of the case, with `execute` to run the graph on
    #: arrays. It returns the results, and then the arguments as it leaves them.
    call: Callable[[Any, int], list[Any]]


class Retraced(Exception):
    """A second call did not fit the graph of the first, so the front end would trace again."""


@cache
def load_torch():
    """The module `to_torch`. Importing PyTorch takes seconds, so it waits until it is needed."""
    import torch._dynamo

    import tenjit.jit.torch.backend
    import tenjit.jit.torch.snapshot  # noqa: F401
    from tests.fuzz import to_torch

    torch.set_num_threads(1)  # A pool of threads would not survive the worker's fork.
    return to_torch


def require_expressible(frontend, step, scope):
    """Raises `Inexpressible` if `frontend` cannot be given `step`."""
    if frontend != "numpy":
        (to_onnx if frontend == "onnx" else load_torch()).require_expressible(step, scope)


def means_the_same(case):
    return case.frontend in ("numpy", "onnx") or load_torch().agrees_with_numpy(case)


def _arguments(case, number):
    arrays = case.arrays(number)
    return [arrays[x.name] for x in case.arguments]


def _options(case):
    return tenjit.Options(dynamic={x.name: x.symbols for x in case.arguments})


def _from_numpy(case):
    """As `tenjit.compile` traces a function."""
    scope = IN_DIALECT | {name.upper(): array for name, array in case.arrays(0).items()}
    exec(case.source, scope)
    specializer = Specializer(scope["program"], _options(case), snapshot=True)
    arguments, leaves = specializer.parameters.split(_arguments(case, 0), {})
    trace = partial(
        SnapshotTrace, scope["program"], leaves=leaves, history=ValueHistory(), for_model=True
    )
    with stable_trace(trace, specializer, arguments, set()) as tracing:
        program = tracing.program
    # The same arrays each time, so that the interpreter can reuse what it has computed from them.
    kept = [_arguments(case, number) for number in case.calls]

    def call(execute, number):
        inputs = program.arrays(kept[number])
        given = _arguments(case, number) if program.updates else kept[number]
        if program.layout_of(given) != program.layout:
            raise Retraced
        return [*program.finish(execute(inputs), given, inputs), *given]

    return Imported(tracing.graph, call)


def _from_onnx(case):
    kept = [_arguments(case, number) for number in case.calls]
    graph = import_onnx(to_onnx.to_onnx(case))
    return Imported(graph, lambda execute, number: [*execute(kept[number]), *kept[number]])


def _from_export(case):
    """As `tenjit.compile` imports a PyTorch function, by `torch.export`."""
    side = load_torch()
    from tenjit.jit.torch.snapshot import TorchSpecializer, _trace

    function = side.to_torch(case)
    specializer = TorchSpecializer(function, _options(case), snapshot=True)
    arguments, leaves = specializer.parameters.split(side.tensors_of(case, 0), {})
    tracing = _trace(function, specializer.request(arguments, set()), leaves)
    program = tracing.program

    def call(execute, number):
        given = side.tensors_of(case, number)
        if program.layout_of(given) != program.layout:
            raise Retraced
        results = program.finish(execute(program.arrays(given)), given)
        return [*map(side.to_array, [*results, *given])]

    return Imported(tracing.graph, call)


def _from_backend(case):
    """By `torch.compile`. The back end gets an executable that defers to each call's `execute`."""
    side = load_torch()
    import torch

    from tenjit.jit.torch.backend import compile_graph

    graphs, executable = [], mock.Mock()

    def keep_graph(graph, *_):
        graphs.append(graph)
        executable.inputs = [x.type for x in graph.inputs]
        executable.outputs = [x.type for x in graph.outputs]
        return executable

    def call(execute, number):
        executable.execute, given = execute, side.tensors_of(case, number)
        for x, tensor in zip(case.arguments, given):
            torch._dynamo.maybe_mark_dynamic(tensor, list(x.symbols))
        try:
            with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
                return [*map(side.to_array, [*compiled(*given), *given])]
        except torch._dynamo.exc.RecompileError:
            raise Retraced from None
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise error.inner_exception from None

    def interpreted(arrays):
        return [np.array(x, order="C") for x in interpret(graphs[0], arrays, philox.SEED)]

    torch._dynamo.reset()
    backend = partial(compile_graph, options=tenjit.Options(seed=philox.SEED))
    compiled = torch.compile(side.to_torch(case), backend=backend, fullgraph=True)
    with mock.patch("tenjit.compiler.driver.compile_graph", keep_graph):
        call(interpreted, 0)
    return Imported(graphs[0] if graphs else None, call)


IMPORTERS = {
    "numpy": _from_numpy,
    "onnx": _from_onnx,
    "export": _from_export,
    "backend": _from_backend,
}
