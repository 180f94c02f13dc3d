"""`tenjit.jit`, and `tenjit.compile` for functions."""

import contextlib
import functools
import operator
import sys
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, TypeVar

from tenjit.compiler import auto
from tenjit.compiler.interrupts import orderly_interrupts
from tenjit.compiler.options import Options
from tenjit.errors import InputError, memory_for
from tenjit.jit.arguments import Arguments, is_sketchable, sketch
from tenjit.jit.numpy.captures import Captures
from tenjit.jit.numpy.members import Inlined
from tenjit.jit.numpy.program import Program
from tenjit.jit.numpy.tracing import Request, Tracing, is_tracing
from tenjit.jit.recompilation import Occasion, log_changes
from tenjit.jit.signature import FunctionSignature
from tenjit.jit.specialization import History, Specializer
from tenjit.jit.torch import is_torch_call
from tenjit.runtime.executable import Executable
from tenjit.runtime.locks import new_lock
from tenjit.runtime.model import Model

_Value = TypeVar("_Value")

#: How many compilations a function keeps, and how many kinds of call it remembers the one for.
_VARIANTS, _CALLS = 128, 1024
#: How many sets of object arguments it keeps watching, and thereby alive.
_SCOPES = 32


def _remember(cache: dict[Any, _Value], key: Hashable, value: _Value, limit: int) -> _Value:
    if key not in cache and len(cache) >= limit:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.function if isinstance(function, Inlined) else function


@dataclass(eq=False)
class _Variant:
    """One compilation."""

    request: Request
    program: Program
    fingerprint: Hashable
    model: Model
    #: The result for a call's values.
    apply: Callable[[Sequence[Any]], Any]

    def fits(self, arguments: Arguments, values: Sequence[Any]) -> bool:
        return (
            arguments.without_sizes() == self.request.arguments.without_sizes()
            and self.program.fits([spec.sizes for spec in arguments.specs])
            and self.program.layout_of(values) == self.program.layout
        )

    def suits(self, values: Sequence[Any]) -> bool:
        """Whether it serves a call like one that it fitted, with arrays that lie elsewhere."""
        return not self.program.updates or self.program.layout_of(values) == self.program.layout


@dataclass
class _State:
    """The compilations that hold for one state of what the function captures."""

    variants: list[_Variant] = field(default_factory=list)
    by_call: dict[Hashable, _Variant] = field(default_factory=dict)
    #: Whether the function itself brought this state about, and needs compiling again for it.
    restless: bool = False


class Jitted(Inlined):
    """A function that is compiled when it is called."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        function = _unwrapped(function)
        self.function, self._options = function, options
        self._specializer = Specializer(function, options, snapshot=False)
        self._lock = new_lock()
        self.clear()

    def clear(self) -> None:
        """Drop what was compiled."""
        with self._lock:
            self._scopes: dict[tuple[int, ...], tuple[Captures, _State]] = {}
            #: By a call's sketch. They go whenever `_scopes` changes, to keep nothing alive.
            self._shortcuts: dict[Hashable, tuple[Captures, _Variant]] = {}
            self._states: dict[Hashable, _State] = {}
            self._histories: dict[Hashable, History] = {}
            self._occasions: deque[Occasion] = deque(maxlen=_SCOPES)
            #: The same function, for the calls that make it a torch function.
            self._twin: Any = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self.function(*args, **kwargs)
        marks: list[Any] = [*kwargs]
        leaves: list[Any] = []
        sketch((*args, *kwargs.values()) if kwargs else args, marks, leaves)
        if (shortcut := self._shortcuts.get(key := tuple(marks))) and shortcut[0].is_current():
            captures, variant = shortcut
            values = leaves + captures.arrays
            if not variant.program.updates or variant.suits(values):
                return variant.apply(values)
        if twin := self._for_torch(args, kwargs):
            return twin(*args, **kwargs)
        arguments, found = self._specializer.parameters.split(args, kwargs)
        captures, variant = self._find(arguments, found)
        if is_sketchable(arguments, found, leaves):
            if len(self._shortcuts) >= _CALLS:
                self._shortcuts.clear()
            self._shortcuts[key] = captures, variant
        return variant.apply(found + captures.arrays)

    def compile(self, /, *args: Any, **kwargs: Any) -> Model:
        """The model that a call with these arguments runs."""
        if twin := self._for_torch(args, kwargs):
            return twin.compile(*args, **kwargs)
        return self._select(args, kwargs)[0].model

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a function does, it pickles without what was compiled."""
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return Jitted, (self.function, self._options)

    def _for_torch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not is_torch_call(self.function, args, kwargs):
            return None
        if self._twin is None:
            from tenjit.jit.torch.function import TorchJitted

            self._twin = TorchJitted(self.function, self._options)
        return self._twin

    def _capture(self, objects: Sequence[Any]) -> Any:
        return Captures(self.function, objects)

    def _select(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[_Variant, list[Any]]:
        arguments, leaves = self._specializer.parameters.split(args, kwargs)
        captures, variant = self._find(arguments, leaves)
        return variant, leaves + captures.arrays

    def _find(self, arguments: Arguments, leaves: list[Any]) -> tuple[Captures, _Variant]:
        captures, state = self._scope(arguments.objects(leaves))
        values = leaves + captures.arrays
        if (variant := state.by_call.get(arguments)) and variant.suits(values):
            return captures, variant
        with self._lock:
            fitting = (v for v in state.variants if v.fits(arguments, values))
            variant = next(fitting, None) or self._add_variant(arguments, values, captures, state)
            return captures, _remember(state.by_call, arguments, variant, _CALLS)

    def _scope(self, objects: Sequence[Any]) -> tuple[Captures, _State]:
        """What the function captures now, given these object arguments."""
        key = tuple(map(id, objects)) if objects else ()
        if (scope := self._scopes.get(key)) and scope[0].is_current():
            return scope
        captures = self._capture(objects)
        with self._lock:
            state = self._states.get(captures.key) or _State()
            _remember(self._states, captures.key, state, _VARIANTS)
            self._shortcuts.clear()
            return _remember(self._scopes, key, (captures, state), _SCOPES)

    @memory_for("compiling")
    @orderly_interrupts()
    def _add_variant(
        self, arguments: Arguments, values: Sequence[Any], captures: Captures, state: _State
    ) -> _Variant:
        family = arguments.without_sizes()
        history = _remember(self._histories, family, self._histories.get(family, History()), _CALLS)
        request, tracing = self._specializer.trace(
            arguments, values, captures, history.changing(arguments)
        )

        occasion = Occasion(arguments, captures.parts)
        log_changes(tracing.origin, self._specializer.parameters, self._occasions, occasion)
        self._occasions.append(occasion)
        key = captures.key

        def captured(objects: Sequence[Any]) -> list[Any]:
            now, state = self._scope(objects)
            if variant not in state.variants and now.key != key:
                raise InputError("what the function captures has changed: compile it again")
            return now.arrays

        fingerprint = tracing.fingerprint()
        flat = build(tracing, self._options, values)
        parameters, program = self._specializer.parameters, tracing.program
        signature = FunctionSignature(flat.inputs, parameters, request, program, captured)
        apply = functools.partial(signature.apply, flat)
        variant = _Variant(request, program, fingerprint, Model(flat, signature), apply)
        state.variants[:] = [*state.variants[1 - _VARIANTS :], variant]
        if tracing.effects:
            self._carry_over(tracing, captures, state)
        return variant

    def _carry_over(self, tracing: Tracing, captures: Captures, before: _State) -> None:
        """Apply a trace's side effects, and keep the compilations that they make no difference to.

        So counting calls costs nothing, and a result that depends on the count is still right.
        """
        for effect in tracing.effects:
            effect()
        captures, state = self._scope(captures.roots[1:])
        if state is before:
            return
        for variant in before.variants:
            with contextlib.suppress(Exception):  # Then it is for the next call to raise.
                again = self._specializer.tracing(variant.request, captures)
                if again.fingerprint() == variant.fingerprint:
                    state.variants.append(variant)
        state.restless = before.variants[-1] not in state.variants
        if state.restless and before.restless:
            warnings.warn(
                f"{tracing.origin} computes with Python state that it changes, so it is compiled "
                "at every call: pass that state as an argument, or keep it in an array",
                RuntimeWarning,
                stacklevel=6,
            )


class _Method(Inlined):
    """A jitted function, bound to an instance."""

    def __init__(self, jitted: Jitted, instance: Any) -> None:
        self._jitted, self._instance = jitted, instance

    @property
    def function(self) -> Callable[..., Any]:  # type: ignore[override]
        return MethodType(self._jitted.function, self._instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(self._instance, *args, **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> Model:
        return self._jitted.compile(self._instance, *args, **kwargs)

    def clear(self) -> None:
        self._jitted.clear()


def build(tracing: Any, options: Options, values: Sequence[Any]) -> Executable:
    return auto.for_graph(tracing.graph, tracing.origin, options, values)


def compile_function(
    fn: Callable[..., Any], example_inputs: Sequence[Any], options: Options
) -> Model:
    """Compile `fn` for arguments like the examples, with a snapshot of all that it captures."""
    fn = _unwrapped(fn)
    if is_torch_call(fn, example_inputs, {}):
        from tenjit.jit.torch.snapshot import compile_call

        return compile_call(fn, example_inputs, {}, options)
    specializer = Specializer(fn, options, snapshot=True)
    arguments, leaves = specializer.parameters.split(example_inputs, {})
    objects = arguments.objects(leaves)
    request, tracing = specializer.trace(arguments, leaves, Captures(fn, objects), set())
    for effect in tracing.effects:
        effect()

    def captured(given: Sequence[Any]) -> list[Any]:
        if not all(map(operator.is_, given, objects)):
            raise InputError("an argument that is not an array or a number must be the example")
        return []

    flat = build(tracing, options, leaves)
    parts = specializer.parameters, request, tracing.program, captured
    return Model(flat, FunctionSignature(flat.inputs, *parts))
