"""Runs a torch function on fake tensors, and collects its graph and its `TorchProgram`."""

import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import xxhash
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as symbolic_config

from tenjit.errors import InputError, UnsupportedError
from tenjit.frontends.torch.importer import import_program
from tenjit.jit import trees
from tenjit.jit.numpy.program import carrier
from tenjit.jit.numpy.tracing import Request
from tenjit.jit.torch.capture import effects, failures, sizes
from tenjit.jit.torch.capture.captures import TRACING, TorchCaptures
from tenjit.jit.torch.capture.floats import Float, ValueNeeded
from tenjit.jit.torch.capture.program import TorchProgram, name_signature
from tenjit.jit.torch.capture.results import Results
from tenjit.jit.torch.capture.tensors import to_array

_ACTIVE = contextvars.ContextVar("tracing torch", default=False)
is_tracing = _ACTIVE.get


class Updated(Exception):
    """The function writes to these captured tensors, so they cannot be constants."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names


@dataclasses.dataclass
class _Input:
    place: int
    example: torch.Tensor
    convert: Callable[[Any], Any] = to_array
    #: The label of each symbolic axis.
    labels: dict[int, str] = dataclasses.field(default_factory=dict)


class _Flat(torch.nn.Module):
    """What is exported: tensors in, tensors out, and every captured constant a buffer."""

    def __init__(self, constants: Sequence[torch.Tensor], run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run
        for number, tensor in enumerate(constants):
            self.register_buffer(f"t{number}", tensor.detach())

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self._run(inputs, list(self._buffers.values()))


class TorchTracing:
    """One trace of a function. It changes nothing outside; `effects` do that, when called."""

    def __init__(self, request: Request, captures: TorchCaptures) -> None:
        self._request, self._captures = request, captures
        self._names = [*request.names, *captures.names]
        self.origin = _origin(captures.roots[0])
        #: torch fixes a size that the function needs, so nothing has to be traced again.
        self.pinned: set[str] = set()
        given = [spec.sizes for spec in request.arguments.specs]
        self._trace(request.declared)
        if not request.snapshot and not self.program.fits(given):
            self._trace(frozenset())

    def fingerprint(self) -> Hashable:
        """Equal for traces that compute the same. Passes change the graph, so ask before them."""
        digest = xxhash.xxh3_128(str(self.graph).encode())
        for weight in self.graph.weights.values():
            digest.update(np.ascontiguousarray(weight).view(np.uint8).data)
        return digest.digest(), *self._results.form

    def _trace(self, general: frozenset[str]) -> None:
        """Sizes of 0 and 1 often take paths of their own, so they stay fixed. Only the `general`
        labels stand for them too, and are traced at a larger size."""
        self._inputs, self._general = self._examples(general), general
        # Without this, torch assumes that no symbol is 1, and keeps no record of having done so.
        honest = symbolic_config.patch(backed_size_oblivious=bool(general))  # type: ignore[attr-defined]
        with TRACING, honest, failures.quiet(), torch.inference_mode(False), torch.no_grad():
            exported = self._export()
            placeholders = exported.graph_signature.user_inputs
            labels = {str(name): each.labels for name, each in zip(placeholders, self._inputs)}
            sizes.note_squeezes(exported)
            imported = import_program(exported, labels)
        constants = list(self._captures.constants)
        if updated := [source for source in imported.inputs if isinstance(source, str)]:
            raise Updated([constants[int(name.removeprefix("t"))] for name in updated])
        self.graph = imported.graph
        self._check_symbols()
        inputs = [self._inputs[int(number)] for number in imported.inputs]
        names = [self._names[each.place] for each in inputs]
        name_signature(imported, names, self._results.names)
        writes = {inputs[number].place: output for number, output in imported.updates}
        self.program = TorchProgram(
            names=self._names,
            inputs=[(each.place, each.convert) for each in inputs],
            writes=writes,
            build=self._results.build,
            fits=sizes.Assumptions(self._sizes).hold,
            layout=self._request.layout,
            passed=[pair for pair in self._passed if pair[1] in writes],
        )

    def _check_symbols(self) -> None:
        for labels, traced in zip(self._request.sizes, self._sizes):
            for label, size in zip(labels, traced):
                least, most = sizes.bounds(size)
                if isinstance(label, str) and least != most:
                    sizes.require_least(self.graph, label, int(least))
                elif label in self._general:
                    raise UnsupportedError(
                        f"{self.origin} works only for {label} = {least}, because it uses that size"
                        " as a Python number or beside a fixed one: leave it out of dynamic"
                    )

    # Inputs

    def _examples(self, general: frozenset[str]) -> list[_Input]:
        request, inputs = self._request, []
        seen: dict[str, int] = {}
        for place, (spec, wanted) in enumerate(zip(request.arguments.specs, request.sizes)):
            labels, shape = {}, []
            for axis, (label, size) in enumerate(zip(wanted, spec.sizes)):
                if isinstance(label, int):
                    size = label
                elif (earlier := seen.setdefault(label, size)) != size:
                    raise InputError(
                        f"the axes called {label!r} have the sizes {earlier} and {size}"
                    )
                elif size > 1 or label in general:
                    labels[axis], size = label, max(size, 2)
                shape.append(size)
            if spec.role == "array":
                inputs.append(_Input(place, self._empty(place, shape, *spec.type), labels=labels))
            elif spec.role == "float":
                inputs.append(_Input(place, torch.empty((), dtype=torch.float64), _scalar))
            elif spec.role == "int" and labels:
                empty = torch.empty((*shape, 0), dtype=torch.bool)
                inputs.append(_Input(place, empty, carrier, labels))
        for place, x in enumerate(self._captures.arrays, len(request.names)):
            inputs.append(_Input(place, self._empty(place, x.shape, x.dtype, x.device)))
        return [each for each in inputs if self._first_alias(each.place) == each.place]

    def _empty(self, place: int, shape: Sequence[int], dtype: Any, device: Any) -> torch.Tensor:
        if place in self._request.layout.strided:  # So that a reshape copies it, as it would.
            return torch.empty((*shape[:-1], 2 * shape[-1] + 1), dtype=dtype, device=device)[
                ..., 1::2
            ]
        return torch.empty(tuple(shape), dtype=dtype, device=device)

    def _first_alias(self, place: int) -> int:
        return next((group[0] for group in self._request.layout.aliases if place in group), place)

    # The trace

    def _export(self) -> ExportedProgram:
        shapes = tuple(dict.fromkeys(each.labels, Dim.AUTO) or None for each in self._inputs)
        token = _ACTIVE.set(True)
        self._failure: Exception | None = None
        try:
            exported = torch.export.export(
                _Flat(list(self._captures.constants.values()), self._attempt),
                tuple(each.example for each in self._inputs),
                dynamic_shapes={"inputs": shapes} if any(shapes) else None,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        except Exception as error:
            self._failure = self._failure or error
        finally:
            _ACTIVE.reset(token)
        if isinstance(self._failure, ValueNeeded):
            raise self._failure
        if self._failure:
            explained = failures.explained(self._failure, self.origin)
            raise explained from (explained.__cause__ if explained is self._failure else None)
        return exported

    def _attempt(self, inputs: Sequence[Any], constants: Sequence[Any]) -> Any:
        """A failure is kept from `torch.export`, which would print the graph so far."""
        failures.note_lines()
        if any(each.labels for each in self._inputs):
            sizes.spare_convolutions(inputs[0].fake_mode)
        try:
            return self._run(inputs, constants)
        except Exception as error:
            self._failure = error
            return ()

    def _run(self, inputs: Sequence[Any], constants: Sequence[Any]) -> Any:
        captures, arguments = self._captures, self._request.arguments
        symbols: dict[str, Any] = {}
        for each, fake in zip(self._inputs, inputs):
            for axis, label in each.labels.items():
                torch._check(symbols.setdefault(label, fake.shape[axis]) == fake.shape[axis])
                torch._check(label in self._general or fake.shape[axis] >= 2)
        by_place = {each.place: fake for each, fake in zip(self._inputs, inputs)}
        values = [by_place.get(self._first_alias(place)) for place in range(len(self._names))]
        leaves = self._leaves(values)
        self._sizes = [
            tuple(leaf.shape) if spec.role == "array" else (leaf,)[: len(spec.sizes)]
            for spec, leaf in zip(arguments.specs, leaves)
        ]
        given = trees.unflatten((tuple, None, arguments.structures), iter(leaves))
        positional = len(given) - len(arguments.keywords)
        args, kwargs = given[:positional], dict(zip(arguments.keywords, given[positional:]))
        real = [*captures.arrays, *captures.constants.values()]
        fakes = dict(zip(map(id, real), [*values[len(leaves) :], *constants]))
        with captures.replaced(fakes) as changes, _masks_unread():
            returned = captures.roots[0](*args, **kwargs)
        effects.check_arguments(given, arguments.structures, leaves, self.origin)
        self.effects, updates = effects.of(changes, list(fakes.values()), inputs, self.origin)
        self._results = Results(returned)
        if updates:  # The old contents may be among the results, or among the new ones.
            self._results.tensors = [tensor.clone() for tensor in self._results.tensors]
            for change, content in [(change, change.new.clone()) for change in updates]:
                change.old.copy_(content)
        self._passed = [
            (output, place)
            for output, tensor in enumerate(self._results.tensors)
            for place, value in by_place.items()
            if tensor is value
        ]
        return tuple(self._results.tensors)

    def _leaves(self, values: Sequence[Any]) -> list[Any]:
        objects = iter(self._captures.roots[1:])
        makers: dict[str, Callable[[Any, Any], Any]] = {
            "array": lambda _, fake: fake,
            "float": lambda _, fake: Float(fake),
            "int": lambda spec, fake: spec.sizes[0] if fake is None else fake.shape[0],
            "fixed": lambda spec, _: spec.type.value,
            "object": lambda *_: next(objects),
        }
        specs = self._request.arguments.specs
        return [makers[spec.role](spec, value) for spec, value in zip(specs, values)]


def _masks_unread() -> Any:
    """`nn.Transformer` reads a mask's elements, only to pass on a hint that it is causal."""

    def as_told(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
        return is_causal is True

    return mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", as_told)


_scalar = partial(np.asarray, dtype=np.float64)


def _origin(function: Any) -> str:
    """How errors that belong to no one line name the function."""
    if code := getattr(getattr(function, "forward", function), "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}: {code.co_qualname}"
    return type(function).__name__
