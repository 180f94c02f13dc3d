"""The stand-ins for sources of random numbers.

Each call takes one number from a real generator of NumPy's, and passes it to the graph as the seed
of all that the function draws from that generator.
"""

import random as python_random
import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tenjit.dialect import Graph, random
from tenjit.dialect.types import INT64, Array
from tenjit.frontends.numpy import random as samplers
from tenjit.frontends.numpy.context import current, is_traced_code, unsupported
from tenjit.frontends.numpy.conversion import as_tensor
from tenjit.frontends.numpy.tracers import Symbolic, call
from tenjit.jit.numpy.guards import MISSING, ValueSource
from tenjit.jit.numpy.library import LibraryStandIn, is_constant
from tenjit.jit.numpy.state import BaseWatcher

_SAMPLERS: dict[Any, type[samplers.Sampler]] = {
    np.random.Generator: samplers.Generator,
    np.random.RandomState: samplers.RandomState,
}
#: The functions that make a generator from a seed, and the class that they make.
_MAKERS = {np.random.default_rng: np.random.Generator, np.random.RandomState: np.random.RandomState}


def stand_in(watcher: BaseWatcher, source: ValueSource) -> Any:
    """What traced code sees for a source of random numbers or a part of one, or else `MISSING`."""
    value, guards = source.value, watcher.guards
    if (kind := type(value)) in _SAMPLERS:
        guards.require(f"type({source.variable}) is {guards.constant(kind)}")
        watcher.seen[id(value)] = generator = GeneratorStandIn(kind, source)
        return generator
    owner = getattr(value, "__self__", None) if "method" in kind.__name__ else None
    if type(owner) in _SAMPLERS:
        guards.require(f"{source.variable}.__name__ == {value.__name__!r}")
        held = guards.read(f"{source.variable}.__self__", owner, source.name)
        return getattr(watcher.wrap(held), value.__name__)
    if issubclass(kind, _SOURCES) or issubclass(type(owner), _SOURCES):
        guards.require(f"type({source.variable}) is {guards.constant(kind)}")
        return Untraceable(value)
    is_code = issubclass(kind, type) or "function" in kind.__name__
    if value is python_random or (is_code and str(value.__module__).startswith("numpy.random")):
        guards.require_same(source.variable, value)
        return (
            _Maker if value in _MAKERS else _Seeder if value is np.random.seed else Untraceable
        )(value)
    return MISSING


_SOURCES = (*_SAMPLERS, python_random.Random)


class Untraceable(LibraryStandIn):
    """The stand-in for any other source of random numbers, or a part of one."""

    def __init__(self, value: Any) -> None:
        self.__original__ = value

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__original__, name)
        return member if is_constant(member) else Untraceable(member)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _refuse()


def _refuse() -> NoReturn:
    raise unsupported(
        "these random numbers cannot be traced: use a Generator of NumPy's, or draw them outside"
    )


def _refuse_libraries() -> None:
    """A library that draws is left to run as it is, and so keeps NumPy's numbers."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    if (caller := next(filter(is_traced_code, frames), None)) and not caller.f_builtins.is_users:  # type: ignore[attr-defined]
        _refuse()


class _Seeder(Untraceable):
    """`np.random.seed`, which has to reach the real generator before the draws after it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current().for_model:  # type: ignore[attr-defined]
            raise unsupported("a Model cannot seed np.random: use np.random.default_rng(seed)")
        return current().graph_break(self, args, kwargs)


class _Maker(Untraceable):
    """`default_rng` or `RandomState`. The generator that it makes exists only in the trace."""

    def __call__(self, seed: Any = None) -> Any:
        _refuse_libraries()
        kind, trace = _MAKERS[self.__original__], current()
        if isinstance(seed, GeneratorStandIn) and seed.real_type is kind is np.random.Generator:
            return seed
        if trace.is_live:  # Real code may come to see it.
            return trace.graph_break(self, (seed,), {})
        if seed is None:
            return GeneratorStandIn(kind, None)
        if isinstance(seed, Symbolic):
            if (tensor := as_tensor(seed)).rank or tensor.dtype.kind not in "iu":
                raise unsupported("a seed that is traced must be one integer")
            trace.check(tensor >= 0, "a seed cannot be negative")
        else:
            tensor = trace.graph.constant(_as_seed(self.__original__, seed))
        return GeneratorStandIn(kind, None, random.Stream(tensor))


def _as_seed(make: Callable[[Any], Any], seed: Any) -> Array:
    """An int gives the same stream whether it is a constant or not."""
    if not all(
        isinstance(x, int | np.integer) for x in (seed if type(seed) in (list, tuple) else [seed])
    ):
        _refuse()
    generator = make(seed)  # NumPy checks it.
    return np.array(seed, INT64) if np.ndim(seed) == 0 and seed < 2**63 else draw_seed(generator)


def draw_seed(generator: Any) -> Array:
    return np.array(int(generator.random() * 2**53), INT64)


class GeneratorStandIn(LibraryStandIn):
    """The stand-in for a `Generator` or a `RandomState`. `origin` is the real one, if any."""

    def __init__(self, kind: type, origin: ValueSource | None, seed: random.Seed = None) -> None:
        self._kind, self.origin, self._seed = kind, origin, seed
        self._graph: Graph | None = None

    @property
    def __original__(self) -> Any:
        return self.origin.value if self.origin else _refuse()

    @property
    def real_type(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(member := getattr(self._kind, name)):
            return partial(self._draw, member)
        return Untraceable(getattr(self.__original__, name))

    def _draw(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        _refuse_libraries()
        return call(method, self, *args, **kwargs)

    def _for_numpy(self) -> samplers.Sampler:
        trace: Any = current()
        # What a snapshot captures is no input, so there the model draws its own seed.
        if (
            self.origin
            and self._graph is not trace.graph
            and trace.index_of(self.origin) is not None
        ):
            self._graph = trace.graph
            self._seed = random.Stream(trace.input(self.origin, (), INT64, draw_seed), depth=0)
        return _SAMPLERS[self._kind](self._seed)
