"""What every model offers, whether it was compiled or loaded from a library."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tenjit.errors import InputError
from tenjit.runtime.artifact import Artifact, Kernel, TensorInfo
from tenjit.runtime.inputs import Array, Binder
from tenjit.runtime.profile import Profile
from tenjit.runtime.session import Session


class Model(ABC):
    """Call it with its inputs, by position or by name. It may be called from many threads."""

    def __init__(
        self,
        inputs: tuple[TensorInfo, ...],
        outputs: tuple[TensorInfo, ...],
        kernels: tuple[Kernel, ...],
    ) -> None:
        self._inputs, self._outputs, self._kernels = inputs, outputs, kernels
        self._bind = Binder(inputs).bind

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """One entry for each launch, in order."""
        return self._kernels

    @property
    def _artifact(self) -> Artifact | None:
        """What it runs, unless that came from a library."""
        return None

    def __repr__(self) -> str:
        ins, outs = (", ".join(f"{t.name}: {t}" for t in ts) for ts in (self.inputs, self.outputs))
        return f"<tenjit.Model ({ins}) -> ({outs}), {len(self.kernels)} kernels>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.execute(self._bind(args, kwargs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(feeds, Mapping):
            raise InputError(f"run takes a dictionary of inputs, got {type(feeds).__name__}")
        results = self.execute(self._bind((), feeds))
        return {info.name: result for info, result in zip(self.outputs, results)}

    def session(self, state: Mapping[str, str]) -> Session:
        """A callable that keeps inputs between calls: each takes the output that `state` names."""
        return Session(self, state)

    def _advance(self, given: Sequence[Any], state: Mapping[int, int]) -> list[Any]:
        """As `execute`. An output in `state` may overwrite its input, and stay on the device."""
        return self.execute(given)

    @abstractmethod
    def execute(self, given: Sequence[Any]) -> list[Array]:
        """The outputs for inputs in signature order."""

    @abstractmethod
    def ir(self, stage: str) -> str:
        """The program's text at a stage: "imported", "fused", "lowered", "llvm", and "asm" or
        "ptx"."""

    @abstractmethod
    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Each kernel's median time over a few calls, with its GFLOP/s and GB/s."""

    @abstractmethod
    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the library `NAME.so`, with `NAME.h` and the example `NAME_main.c` beside it."""
