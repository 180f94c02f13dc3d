"""`tenjit.jit` for modules."""

import copy
import dataclasses
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch import nn

from tenjit.jit.torch.function import TorchJitted
from tenjit.options import Options
from tenjit.runtime.model import Model


class JittedModule(nn.Module):
    """Stands in for a module. It subclasses the module's class and shares its `__dict__`.

    So the two agree on every attribute, and a method such as `generate` calls the compiled forward.
    """

    __slots__ = ("_tenjit", "_tenjit_encoder", "_tenjit_module")
    _tenjit: TorchJitted
    _tenjit_module: nn.Module
    _tenjit_encoder: Any

    def __init_subclass__(cls) -> None:
        """Skips the hook of the module's class, which might register or change the subclass."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(self)(...)`, as in a slice of a `Sequential`, makes a plain module."""
        return cls.__bases__[1](*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._tenjit_module(*args, **kwargs)
        return self._tenjit(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Asks the module, whose class may have changed since, as under a parametrization."""
        return getattr(self._tenjit_module, name)

    def __repr__(self) -> str:
        return repr(self._tenjit_module)

    @property
    def forward(self) -> Any:
        """The compiled `forward`. As in eager mode, calling it skips the module's own hooks."""
        plain = self._tenjit_module.forward
        if torch.compiler.is_dynamo_compiling():
            return plain
        return update_wrapper(partial(_forward, self._tenjit, plain), plain)

    @forward.setter
    def forward(self, function: Any) -> None:
        self._tenjit_module.forward = function

    def compile(self, /, *args: Any, **kwargs: Any) -> Model:  # type: ignore[override]
        """A snapshot of the module, for arguments like these."""
        return self._tenjit.compile(*args, **kwargs)

    def clear(self) -> None:
        """Drop what was compiled."""
        self._tenjit.clear()
        object.__setattr__(self, "_tenjit_encoder", None)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return jit_module, (self._tenjit_module, self._tenjit.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return jit_module(copy.deepcopy(self._tenjit_module, memo), self._tenjit.options)


def _forward(jitted: TorchJitted, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    return jitted.call(plain, args, kwargs)


def _get_encoder(self: JittedModule, *args: Any, **kwargs: Any) -> Any:
    """`generate` in `transformers` runs the encoder that this gives, outside `forward`."""
    encoder = self._tenjit_module.get_encoder(*args, **kwargs)  # type: ignore[operator]
    if encoder is self._tenjit_module:
        return self
    if not isinstance(encoder, nn.Module) or torch.compiler.is_dynamo_compiling():
        return encoder
    if getattr(self._tenjit_encoder, "_tenjit_module", None) is not encoder:
        options = dataclasses.replace(self._tenjit.options, static=(), dynamic={}, dims={})
        object.__setattr__(self, "_tenjit_encoder", jit_module(encoder, options))
    return self._tenjit_encoder


def jit_module(module: nn.Module, options: Options) -> nn.Module:
    module = module._tenjit_module if isinstance(module, JittedModule) else module
    kind: Any = type(module)
    stand_in = object.__new__(_class_for(kind))
    members = {"_tenjit": TorchJitted(module, options), "_tenjit_module": module}
    for name, value in {**members, "_tenjit_encoder": None, "__dict__": vars(module)}.items():
        object.__setattr__(stand_in, name, value)
    return stand_in


@cache
def _class_for(kind: Any) -> type[nn.Module]:
    """The stand-in's class. It keeps the name, by which `transformers` tells a model's task."""
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    names |= {"get_encoder": _get_encoder} if hasattr(kind, "get_encoder") else {}
    return type(kind)(kind.__name__, (JittedModule, kind), names)
