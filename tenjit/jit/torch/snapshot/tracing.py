"""Exports a call of a torch function, and collects its graph and its `TorchProgram`.

What torch assumed of the symbolic sizes while it traced.

What to tell the user when torch cannot trace their function.
"""

import contextlib
import dataclasses
import inspect
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tenjit.dialect import Graph
from tenjit.errors import Error, InputError, UnsupportedError
from tenjit.frontends.torch.from_export import import_program
from tenjit.frontends.torch.ops.views import addressed
from tenjit.frontends.torch.tracer import LIBRARIES
from tenjit.jit.arguments import tree_flatten, tree_unflatten
from tenjit.jit.specialization import TraceRequest, int_as_shape
from tenjit.jit.torch.snapshot.program import TorchProgram, name_signature
from tenjit.jit.torch.snapshot.state import Float, Results, State, ValueNeeded
from tenjit.jit.torch.tensors import to_array


@dataclasses.dataclass
class _Input:
    place: int
    example: torch.Tensor
    convert: Callable[[Any], Any] = to_array
    #: The label of each symbolic axis.
    labels: dict[int, str] = dataclasses.field(default_factory=dict)


class _Flat(torch.nn.Module):
    """What is exported: tensors in, tensors out, and the function's modules as its children."""

    def __init__(self, modules: Sequence[torch.nn.Module], run: Callable[..., Any]) -> None:
        super().__init__()
        self.reached, self._run = torch.nn.ModuleList(modules), run

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._run(inputs)


class _MasksUnread(torch.overrides.TorchFunctionMode):
    """`nn.Transformer` reads a mask's elements, only to pass on a hint that it is causal."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_test = function is torch.Tensor.__bool__
        if is_test and sys._getframe(1).f_code.co_name == "_detect_is_causal_mask":
            return False
        return function(*args, **kwargs or {})


class TorchTracing:
    def __init__(self, request: TraceRequest, function: Any, objects: Sequence[Any]) -> None:
        """Sizes of 0 and 1 often take paths of their own, so they stay fixed. Only the declared
        labels stand for them too, and are traced at a larger size."""
        self.request, self.function, self.objects = request, function, objects
        self.origin, self._state = origin_of(function), State(function, *objects)
        self._inputs = self._examples()
        # Without this, torch assumes that no symbol is 1, and keeps no record of having done so.
        honest = symbolic_config.patch(backed_size_oblivious=bool(request.declared))  # type: ignore[attr-defined]
        # Only a region inside the program is recorded, so autocast is entered again there.
        self._casts = [d for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)]
        with (
            honest,
            quiet(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch._C._DisableAutocast(),
        ):
            exported = self._export()
            placeholders = exported.graph_signature.user_inputs
            labels = {str(name): each.labels for name, each in zip(placeholders, self._inputs)}
            note_squeezes(exported)
            imported = import_program(exported, labels)
        self.graph = imported.graph
        self._check_symbols()
        hidden = [source for source in imported.inputs if isinstance(source, str)]
        #: The buffers that a call updates.
        self.state = [(exported.state_dict | exported.constants)[name] for name in hidden]
        names = [*request.names, *(f"self.{name.split('.', 2)[-1]}" for name in hidden)]
        inputs = [
            (self._inputs[s].place, self._inputs[s].convert)
            if isinstance(s, int)
            else (len(request.names) + hidden.index(s), to_array)
            for s in imported.inputs
        ]
        name_signature(imported, [names[place] for place, _ in inputs], self.results.names)
        writes = {inputs[number][0]: output for number, output in imported.updates}
        self.program = TorchProgram(
            names=names,
            inputs=inputs,
            writes=writes,
            build=self.results.build,
            addressed=[
                each.place
                for name, each in zip(placeholders, self._inputs)
                if name in {node.name for node in addressed(exported.graph)}
            ],
            layout=request.layout,
            passed=[pair for pair in self._passed if pair[1] in writes],
        )

    def _check_symbols(self) -> None:
        for labels, traced in zip(self.request.sizes, self._sizes):
            for label, size in zip(labels, traced):
                least, most = bounds(size)
                if isinstance(label, str) and least != most:
                    require_least(self.graph, label, int(least))
                elif label in self.request.declared:
                    raise UnsupportedError(
                        f"{self.origin} works only for {label} = {least}, because it uses that size"
                        " as a Python number or beside a fixed one: leave it out of dynamic"
                    )

    # Inputs

    def _examples(self) -> list[_Input]:
        request, inputs = self.request, []
        seen: dict[str, int] = {}
        for place, (aval, wanted) in enumerate(zip(request.arguments.avals, request.sizes)):
            labels, shape = {}, []
            for axis, (label, size) in enumerate(zip(wanted, aval.sizes)):
                if isinstance(label, int):
                    size = label
                elif (earlier := seen.setdefault(label, size)) != size:
                    raise InputError(
                        f"the axes called {label!r} have the sizes {earlier} and {size}"
                    )
                elif size > 1 or label in request.declared:
                    labels[axis], size = label, max(size, 2)
                shape.append(size)
            if aval.role == "array":
                inputs.append(_Input(place, self._empty(place, shape, *aval.type), labels=labels))
            elif aval.role == "float":
                inputs.append(_Input(place, torch.empty((), dtype=torch.float64), _scalar))
            elif aval.role == "int" and labels:
                empty = torch.empty((*shape, 0), dtype=torch.bool)
                inputs.append(_Input(place, empty, int_as_shape, labels))
        return [each for each in inputs if self._first_alias(each.place) == each.place]

    def _empty(self, place: int, shape: Sequence[int], dtype: Any, device: Any) -> torch.Tensor:
        if place in self.request.layout.strided:  # So that a reshape copies it, as it would.
            return torch.empty((*shape[:-1], 2 * shape[-1] + 1), dtype=dtype, device=device)[
                ..., 1::2
            ]
        return torch.empty(tuple(shape), dtype=dtype, device=device)

    def _first_alias(self, place: int) -> int:
        return next((group[0] for group in self.request.layout.aliases if place in group), place)

    # The trace

    def _export(self) -> ExportedProgram:
        shapes = tuple(dict.fromkeys(each.labels, Dim.AUTO) or None for each in self._inputs)
        self._failure: Exception | None = None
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
            reported = explained(self._failure, self.origin)
            raise reported from (reported.__cause__ if reported is self._failure else None)
        return exported

    def _attempt(self, inputs: Sequence[Any]) -> Any:
        """A failure is kept from `torch.export`, which would print the graph so far."""
        note_lines()
        if any(each.labels for each in self._inputs):
            spare_convolutions(inputs[0].fake_mode)
        try:
            return self._run(inputs)
        except Exception as error:
            self._failure = error
            return ()

    def _run(self, inputs: Sequence[Any]) -> Any:
        arguments = self.request.arguments
        symbols: dict[str, Any] = {}
        for each, fake in zip(self._inputs, inputs):
            for axis, label in each.labels.items():
                torch._check(symbols.setdefault(label, fake.shape[axis]) == fake.shape[axis])
                torch._check(label in self.request.declared or fake.shape[axis] >= 2)
        by_place = {each.place: fake for each, fake in zip(self._inputs, inputs)}
        values = [by_place.get(self._first_alias(place)) for place in range(len(arguments.avals))]
        leaves = self._leaves(values)
        self._sizes = [
            tuple(leaf.shape) if aval.role == "array" else (leaf,)[: len(aval.sizes)]
            for aval, leaf in zip(arguments.avals, leaves)
        ]
        given = tree_unflatten((tuple, None, arguments.structures), iter(leaves))
        positional = len(given) - len(arguments.keywords)
        args, kwargs = given[:positional], dict(zip(arguments.keywords, given[positional:]))
        buffers = self._state.buffers()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._state.kept_real(inputs, self.origin))
            for device in self._casts:
                stack.enter_context(torch.autocast(device, cache_enabled=False))
            with _MasksUnread():
                returned = self.function(*args, **kwargs)
        after: list[Any] = []
        unchanged = tree_flatten(given, after) == (tuple, None, arguments.structures)
        if not (unchanged and all(map(operator.is_, after, leaves))):
            raise UnsupportedError(
                f"{self.origin} changes a list or dict among its arguments, which a snapshot"
                " cannot: return the new values, or use tenjit.jit"
            )
        self.results = Results(returned, {x.device for x in inputs if x.ndim} or {_CPU})
        if updates := self._state.rebound(buffers, inputs, self.origin):
            # The old contents may be among the results, or among the new ones.
            self.results.tensors = [tensor.clone() for tensor in self.results.tensors]
            for old, new in [(old, new.clone()) for old, new in updates]:
                old.copy_(new)
        self._passed = [
            (output, place)
            for output, tensor in enumerate(self.results.tensors)
            for place, value in by_place.items()
            if tensor is value
        ]
        return tuple(self.results.tensors)

    def _leaves(self, values: Sequence[Any]) -> list[Any]:
        objects = iter(self.objects)
        makers: dict[str, Callable[[Any, Any], Any]] = {
            "array": lambda _, fake: fake,
            "float": lambda _, fake: Float(fake.item()),
            "int": lambda aval, fake: aval.sizes[0] if fake is None else fake.shape[0],
            "static": lambda aval, _: aval.type.value,
            "object": lambda *_: next(objects),
        }
        avals = self.request.arguments.avals
        return [makers[aval.role](aval, value) for aval, value in zip(avals, values)]


_scalar = partial(np.asarray, dtype=np.float64)
_CPU = torch.device("cpu")


Size = int | torch.SymInt


def spare_convolutions(mode: Any) -> None:
    """A fake convolution asks about sizes, such as whether the batch is 1, only to choose among
    torch's own kernels. The answers must not become conditions."""
    dispatch = mode.dispatch

    def unrecorded(op: Any, *rest: Any) -> Any:
        if op is not torch.ops.aten.convolution.default:
            return dispatch(op, *rest)
        with mode.shape_env.suppress_guards():
            return dispatch(op, *rest)

    mode.dispatch = unrecorded


def note_squeezes(exported: ExportedProgram) -> None:
    """`squeeze` keeps a symbolic axis, and torch does not record that it must then not be 1."""
    for node in exported.graph.nodes:
        if getattr(node.target, "_opname", None) in ("squeeze", "squeeze_"):
            shape = node.args[0].meta["val"].shape
            axes = node.args[1] if len(node.args) > 1 else range(len(shape))
            for axis in [axes] if isinstance(axes, int) else axes:
                size = shape[axis] if shape else 1
                if not isinstance(size, int) and size.node.has_hint() and size.node.hint > 1:
                    torch._check(size >= 2)


def bounds(size: Size) -> tuple[Any, Any]:
    if isinstance(size, int):
        return size, size
    found = size.node.shape_env.bound_sympy(size.node.expr)
    return found.lower, found.upper


def require_least(graph: Graph, label: str, least: int) -> None:
    """The importer passes over a lower bound of 2, which torch commonly assumes without need."""
    if least > 0 and label in graph.labels.values():
        message = f"the function was traced for {label} of at least {least}"
        graph.require_at_most(least, graph.symbol(label), message)


_BRANCH = (
    "Python needs the value of a tensor here, which is not known while tracing. Instead of `if`,"
    " write `torch.where(condition, a, b)` or `torch.cond`; or pass the value as a Python number"
)
_NUMPY = "a tensor's elements are not known while tracing: use torch's functions, not NumPy's"


def users_line(frames: Sequence[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    theirs = (f for f in reversed(frames) if not f.filename.startswith((*LIBRARIES, "<frozen")))
    return next((frame for frame in theirs if "contextlib" not in frame.filename), None)


def note_lines() -> None:
    """Have the trace that is on note the user's line for each op, and not only in a `forward`."""

    def keep(frames: traceback.StackSummary) -> traceback.StackSummary:
        return traceback.StackSummary.from_list(list(filter(None, [users_line(frames)])))

    get_proxy_mode().tracer._filter_traceback_frames = keep  # type: ignore[union-attr,method-assign]


def explained(error: Exception, origin: str) -> Exception:
    """What the function itself raises stays as it is."""
    frames = traceback.extract_tb(error.__traceback__)
    line = users_line(frames)
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        reason = _BRANCH
    elif ".numpy()" in reason or "data pointer" in reason:
        reason = _NUMPY
    elif isinstance(error, Error) or line is frames[-1]:
        return error
    else:
        reason = f"torch cannot trace this: {reason}"
    return UnsupportedError(f"{f'{line.filename}:{line.lineno}' if line else origin}: {reason}")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """torch's warnings here concern its own code."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\b|copyreg")
        yield


def origin_of(function: Any) -> str:
    """How errors that belong to no one line name the function."""
    if code := getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}: {code.co_qualname}"
    return type(function).__name__
