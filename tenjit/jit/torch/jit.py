"""`tenjit.jit` for torch functions and modules."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from tenjit.compiler.options import Options
from tenjit.errors import UnsupportedError
from tenjit.jit.arguments import Arguments, Parameters, Spec
from tenjit.jit.function import Jitted
from tenjit.jit.specialization import Axis, Specializer
from tenjit.jit.torch import capture
from tenjit.jit.torch.capture import TorchCaptures, TorchTracing, Updated, ValueNeeded
from tenjit.jit.torch.model import TorchSignature

_Result = TypeVar("_Result")

#: How often a captured tensor may change before it becomes an input. A parameter never does.
_PATIENCE = 2


class TorchSpecializer(Specializer):
    """It learns from its traces what cannot be left to run time, and what cannot be compiled in."""

    tracing = TorchTracing

    def __init__(self, function: Callable[..., Any], options: Options, snapshot: bool) -> None:
        signed = function.forward if isinstance(function, torch.nn.Module) else function
        super().__init__(signed, options, snapshot)
        self.parameters = Parameters(signed, options.static, self._spec_of)
        #: The names of the captured tensors that are hidden inputs.
        self.live: set[str] = set()
        #: Axes that are known to change before they have done so.
        self.expected: set[Axis] = set()
        self._fixes_floats = self._has_floats = False

    def _spec_of(self, value: Any, static: bool = False) -> Spec:
        return capture.spec_of(value, static or (self._fixes_floats and isinstance(value, float)))

    def trace(
        self, arguments: Arguments, values: Sequence[Any], captures: Any, changing: set[Axis]
    ) -> Any:
        self._has_floats = any(spec.role == "float" for spec in arguments.specs)
        # The second attempt, with fixed sizes, comes through here too.
        expected, self.expected = self.expected, set()
        try:
            return super().trace(arguments, values, captures, changing | expected)
        finally:
            self.expected = expected

    def persisting(self, attempt: Callable[[], _Result], forget: Callable[[], None]) -> _Result:
        """Try again as long as there is a lesson in a failure."""
        try:
            return attempt()
        except Updated as updated:
            self.live.update(updated.names)
            forget()
            return self.persisting(attempt, forget)
        except (ValueNeeded, UnsupportedError, TypeError):
            if self._fixes_floats or not self._has_floats:
                raise
        self._fixes_floats = True
        return self.persisting(attempt, forget)


class TorchJitted(Jitted):
    _signature = TorchSignature
    _specializer: TorchSpecializer

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        super().__init__(function, options)
        self._specializer = TorchSpecializer(self.function, options, snapshot=False)
        self._stamps: dict[Hashable, Hashable] = {}
        self._changes: Counter[str] = Counter()
        #: The constants of each state, with what they were then.
        self._constants: dict[Hashable, list[tuple[torch.Tensor, Hashable]]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if capture.is_tracing():
            return self.function(*args, **kwargs)
        variant, values = self._select(args, kwargs)
        return variant.apply(values)

    def _for_torch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        return None

    def _select(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        select = super()._select
        return self._specializer.persisting(lambda: select(args, kwargs), self._scopes.clear)

    def _capture(self, objects: Sequence[Any]) -> TorchCaptures:
        live = self._specializer.live
        captures = TorchCaptures(self.function, objects, live)
        if restless := self._restless(captures):
            live.update(restless)
            captures = TorchCaptures(self.function, objects, live)
        with self._lock:
            self._drop_outdated(captures)
        return captures

    def _restless(self, captures: TorchCaptures) -> list[str]:
        """The constants that keep changing, and those whose changes torch keeps no count of."""
        for name, tensor in captures.constants.items():
            if not isinstance(tensor, torch.nn.Parameter):
                now = capture.stamp(tensor)
                self._changes[name] += self._stamps.setdefault(name, now) != now
                self._stamps[name] = now
        constants = captures.constants.items()
        return [n for n, x in constants if self._changes[n] >= _PATIENCE or x.is_inference()]

    def _drop_outdated(self, captures: TorchCaptures) -> None:
        """A version never comes back, so the weights that were packed from it can go. What stays
        keeps its tensors alive, since a key knows them only by their addresses."""
        self._constants[captures.key] = [(x, capture.stamp(x)) for x in captures.constants.values()]
        for key, constants in list(self._constants.items()):
            forgotten = key not in self._states and key != captures.key
            if forgotten or any(capture.stamp(tensor) != then for tensor, then in constants):
                del self._constants[key]
                self._states.pop(key, None)
