"""Traces a call of a torch function with `torch.export`, into a `tj` graph and a `TorchProgram`."""

import contextlib
import dataclasses
import inspect
import operator
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from tenjit.dialect import Graph
from tenjit.errors import Error, InputError, UnsupportedError
from tenjit.frontends.torch.from_export import import_program
from tenjit.frontends.torch.tracer import LIBRARIES
from tenjit.jit.arguments import tree_flatten, tree_unflatten
from tenjit.jit.specialization import TraceRequest, int_as_shape
from tenjit.jit.torch import transformer
from tenjit.jit.torch.snapshot.blind_spots import BlindSpots, advice_for
from tenjit.jit.torch.snapshot.program import link
from tenjit.jit.torch.snapshot.state import ReachableState, TracedFloat, TracedResults, ValueNeeded
from tenjit.jit.torch.snapshot.strides import StrideWatcher
from tenjit.jit.torch.tensors import empty_with, to_array

_scalar = partial(np.asarray, dtype=np.float64)
_CPU = torch.device("cpu")


@dataclasses.dataclass
class _Input:
    """An input of the exported module, which stands for the leaf of the arguments at `index`."""

    index: int
    example: torch.Tensor
    convert: Callable[[Any], Any] = to_array
    #: The label of each symbolic axis.
    labels: dict[int, str] = dataclasses.field(default_factory=dict)


class _Flat(torch.nn.Module):
    """The module that is exported: tensors in, tensors out, the function's modules as children."""

    def __init__(self, modules: Sequence[torch.nn.Module], run: Callable[..., Any]) -> None:
        super().__init__()
        self.reached, self._run = torch.nn.ModuleList(modules), run

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._run(inputs)


class TorchTracing:
    """One trace of `function` for `request`. `objects` are its arguments that are not data.

    Sizes of 0 and 1 often take paths of their own, so they stay fixed. The exception is an axis
    that the user declared dynamic, which is traced at a size of at least 2.
    """

    def __init__(self, request: TraceRequest, function: Any, objects: Sequence[Any]) -> None:
        self.request, self.function, self.objects = request, function, objects
        self.origin, self._state = origin_of(function), ReachableState(function, *objects)
        self._inputs = self._examples()
        # Without this, torch assumes that no symbol is 1, and keeps no record of having done so.
        size_oblivious = symbolic_config.patch(backed_size_oblivious=bool(request.declared))  # type: ignore[attr-defined]
        # Export records only the autocast regions inside the program, so `_run` enters them anew.
        self._casts = [d for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)]
        with (
            size_oblivious,
            quiet(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch._C._DisableAutocast(),
        ):
            exported = self._export()
            placeholders = exported.graph_signature.user_inputs
            labels = {str(name): each.labels for name, each in zip(placeholders, self._inputs)}
            _guard_squeezes(exported)
            imported = import_program(exported, labels)
        self.graph = imported.graph
        self._check_symbols()
        if self._is_reseeded and self.graph.draws:
            raise UnsupportedError(
                f"{self.origin} seeds the generator before it draws, which a snapshot cannot: draw"
                " those numbers outside, or use the option seed"
            )
        #: The buffers that a call updates.
        self.state = list(imported.buffers.values())
        # The path of a buffer starts with the two names that lead from `_Flat` to its module.
        names = [*request.names, *(f"self.{path.split('.', 2)[-1]}" for path in imported.buffers)]
        sources = [(each.index, each.convert) for each in self._inputs]
        program = link(exported, imported, sources, names, self.results.names, self.results.build)
        passed = [(output, index) for output, index in self._passed if index in program.writes]
        self.program = dataclasses.replace(
            program, layout=request.layout, passed=passed, observed=self._observed
        )

    def _check_symbols(self) -> None:
        """Make calls check each symbol's lower bound. Refuse a declared one that became fixed."""
        for labels, traced in zip(self.request.sizes, self._sizes):
            for label, size in zip(labels, traced):
                least, most = _bounds(size)
                if isinstance(label, str) and least != most:
                    _require_least(self.graph, label, int(least))
                elif label in self.request.declared:
                    raise UnsupportedError(
                        f"{self.origin} works only for {label} = {least}, because it uses that size"
                        " as a Python number or beside a fixed one: leave it out of dynamic"
                    )

    # Inputs

    def _examples(self) -> list[_Input]:
        """An uninitialised tensor for each argument that is a run-time value."""
        request, inputs = self.request, []
        seen: dict[str, int] = {}
        for index, (aval, wanted) in enumerate(zip(request.arguments.avals, request.sizes)):
            labels, shape = {}, []
            for axis, (label, size) in enumerate(zip(wanted, aval.sizes)):
                if isinstance(label, int):
                    size = label
                elif (earlier := seen.setdefault(label, size)) != size:
                    message = f"the axes called {label!r} have the sizes {earlier} and {size}"
                    raise InputError(message)
                elif size > 1 or label in request.declared:
                    labels[axis], size = label, max(size, 2)
                shape.append(size)
            if aval.role == "array":
                inputs.append(_Input(index, self._empty(index, shape, *aval.type), labels=labels))
            elif aval.role == "float":
                inputs.append(_Input(index, torch.empty((), dtype=torch.float64), _scalar))
            elif aval.role == "int" and labels:
                empty = torch.empty((*shape, 0), dtype=torch.bool)
                inputs.append(_Input(index, empty, int_as_shape, labels))
        return [each for each in inputs if self._first_alias(each.index) == each.index]

    def _empty(self, index: int, shape: Sequence[int], dtype: Any, device: Any) -> torch.Tensor:
        if pattern := dict(self.request.layout.patterns).get(index):
            return empty_with(pattern, shape, dtype, device)
        return torch.empty(tuple(shape), dtype=dtype, device=device)

    def _first_alias(self, index: int) -> int:
        return next((group[0] for group in self.request.layout.aliases if index in group), index)

    # The trace

    def _export(self) -> ExportedProgram:
        shapes = tuple(dict.fromkeys(each.labels, Dim.AUTO) or None for each in self._inputs)
        self._failure: Exception | ValueNeeded | None = None
        try:
            exported = torch.export.export(
                _Flat(self._state.modules, self._attempt),
                tuple(each.example for each in self._inputs),
                dynamic_shapes={"inputs": shapes} if any(shapes) else None,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        except Exception as error:
            self._failure = self._failure or error
        if isinstance(self._failure, ValueNeeded):
            raise self._failure
        if self._failure:
            reported = _explain(self._failure, self.origin)
            raise reported from (reported.__cause__ if reported is self._failure else None)
        return exported

    def _attempt(self, inputs: Sequence[Any]) -> Any:
        """`_run`, keeping a failure from `torch.export`, which would print the graph so far."""
        _record_lines()
        if any(each.labels for each in self._inputs):
            _unguard_convolutions(inputs[0].fake_mode)
        try:
            return self._run(inputs)
        except (Exception, ValueNeeded) as error:
            self._failure = error
            return ()

    def _run(self, inputs: Sequence[Any]) -> Any:
        """Call the function on the fake `inputs`, and return the tensors of its result."""
        arguments = self.request.arguments
        symbols: dict[str, Any] = {}
        for each, fake in zip(self._inputs, inputs):
            for axis, label in each.labels.items():
                torch._check(symbols.setdefault(label, fake.shape[axis]) == fake.shape[axis])
                torch._check(label in self.request.declared or fake.shape[axis] >= 2)
        by_index = {each.index: fake for each, fake in zip(self._inputs, inputs)}
        values = [by_index.get(self._first_alias(index)) for index in range(len(arguments.avals))]
        leaves = self._leaves(values)
        self._sizes = [
            tuple(leaf.shape) if aval.role == "array" else (leaf,)[: len(aval.sizes)]
            for aval, leaf in zip(arguments.avals, leaves)
        ]
        given = tree_unflatten((tuple, None, arguments.structures), iter(leaves))
        positional = len(given) - len(arguments.keywords)
        args, kwargs = given[:positional], dict(zip(arguments.keywords, given[positional:]))
        self._state.lend_attributes()
        buffers = self._state.buffers()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._state.undoing_leaks(inputs, self.origin))
            for device in self._casts:
                stack.enter_context(torch.autocast(device, cache_enabled=False))
            stack.enter_context(transformer.exportable())
            arrays = {n: x for n, x in by_index.items() if arguments.avals[n].role == "array"}
            watcher = stack.enter_context(StrideWatcher(arrays))
            blind_spots = stack.enter_context(BlindSpots(inputs))
            returned = self.function(*args, **kwargs)
        self._observed, self._is_reseeded = watcher.observed(), blind_spots.is_reseeded
        after: list[Any] = []
        unchanged = tree_flatten(given, after) == (tuple, None, arguments.structures)
        if not (unchanged and all(map(operator.is_, after, leaves))):
            raise UnsupportedError(
                f"{self.origin} changes a list or dict among its arguments, which a snapshot"
                " cannot: return the new values, or use tenjit.jit"
            )
        self.results = TracedResults(returned, {x.device for x in inputs if x.ndim} or {_CPU})
        if updates := self._state.undo_rebinding(buffers, inputs, self.origin):
            # Clone first: an old buffer may be a result, or the new value of another buffer.
            self.results.tensors = [tensor.clone() for tensor in self.results.tensors]
            for old, new in [(old, new.clone()) for old, new in updates]:
                old.copy_(new)
        self._passed = [
            (output, index)
            for output, tensor in enumerate(self.results.tensors)
            for index, value in by_index.items()
            if tensor is value
        ]
        return tuple(self.results.tensors)

    def _leaves(self, values: Sequence[Any]) -> list[Any]:
        """The leaves of the arguments, from the fake tensor, or None, for each."""
        objects = iter(self.objects)
        makers: dict[str, Callable[[Any, Any], Any]] = {
            "array": lambda _, fake: fake,
            "float": lambda _, fake: TracedFloat(fake.item()),
            "int": lambda aval, fake: aval.sizes[0] if fake is None else fake.shape[0],
            "static": lambda aval, _: aval.type.value,
            "object": lambda *_: next(objects),
        }
        avals = self.request.arguments.avals
        return [makers[aval.role](aval, value) for aval, value in zip(avals, values)]


# What torch assumes about symbolic sizes


def _unguard_convolutions(mode: Any) -> None:
    """Keep convolutions from adding guards on the sizes. A fake convolution asks, for example,
    whether the batch is 1, but only to choose among torch's own kernels."""
    dispatch = mode.dispatch

    def unrecorded(op: Any, *rest: Any) -> Any:
        if op is not torch.ops.aten.convolution.default:
            return dispatch(op, *rest)
        with mode.shape_env.suppress_guards():
            return dispatch(op, *rest)

    mode.dispatch = unrecorded


def _guard_squeezes(exported: ExportedProgram) -> None:
    """Record that a symbolic axis which `squeeze` kept is not 1. Torch assumes so silently."""
    for node in exported.graph.nodes:
        if getattr(node.target, "_opname", None) in ("squeeze", "squeeze_"):
            shape = node.args[0].meta["val"].shape
            axes = node.args[1] if len(node.args) > 1 else range(len(shape))
            for axis in [axes] if isinstance(axes, int) else axes:
                size = shape[axis] if shape else 1
                if not isinstance(size, int) and size.node.has_hint() and size.node.hint > 1:
                    torch._check(size >= 2)


def _bounds(size: int | torch.SymInt) -> tuple[Any, Any]:
    if isinstance(size, int):
        return size, size
    found = size.node.shape_env.bound_sympy(size.node.expr)
    return found.lower, found.upper


def _require_least(graph: Graph, label: str, least: int) -> None:
    """Make calls check a lower bound. The importer skips one of 2, which is often needless."""
    if least > 0 and label in graph.labels.values():
        message = f"the function was traced for {label} of at least {least}"
        graph.require_at_most(least, graph.symbol(label), message)


# Reporting a trace that failed


def users_line(frames: Sequence[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """The innermost frame that is the user's code."""
    theirs = (f for f in reversed(frames) if not f.filename.startswith((*LIBRARIES, "<frozen")))
    return next((frame for frame in theirs if "contextlib" not in frame.filename), None)


def _record_lines() -> None:
    """Make the current trace record the user's line for each op, even outside a `forward`."""

    def keep(frames: traceback.StackSummary) -> traceback.StackSummary:
        return traceback.StackSummary.from_list([line] if (line := users_line(frames)) else [])

    get_proxy_mode().tracer._filter_traceback_frames = keep  # type: ignore[union-attr,method-assign]


def _explain(error: Exception, origin: str) -> Exception:
    """The error to show for a failed trace. One that the function itself raised is kept."""
    frames = traceback.extract_tb(error.__traceback__)
    line = users_line(frames)
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if advice := advice_for(error):
        reason = advice
    elif isinstance(error, Error) or line is frames[-1]:
        return error
    else:
        reason = f"torch cannot trace this: {reason}"
    return UnsupportedError(f"{f'{line.filename}:{line.lineno}' if line else origin}: {reason}")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence torch's warnings, which here concern its own code."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\b|copyreg")
        yield


def origin_of(function: Any) -> str:
    """The name and location of `function`, for errors that belong to no single line."""
    if code := getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}: {code.co_qualname}"
    return type(function).__name__
