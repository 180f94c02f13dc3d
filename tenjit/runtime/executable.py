"""`Executable`: what runs a compiled graph on a flat list of tensors."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from tenjit.runtime.artifact import Artifact, Kernel, TensorInfo
from tenjit.runtime.profile import Profile


class Executable(ABC):
    """Its kinds are linked or loaded, on a CPU or a GPU, or chosen at each call by the inputs'
    sizes or values. It may be called from many threads."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    #: One entry for each launch, in order.
    kernels: tuple[Kernel, ...]
    #: What it runs, unless that came from a library.
    artifact: Artifact | None = None

    @abstractmethod
    def execute(self, given: Sequence[Any]) -> list[Any]:
        """The outputs for inputs in the graph's order."""

    def advance(self, given: Sequence[Any], state: Mapping[int, int], done: list[Any]) -> list[Any]:
        """As `execute`. An output in `state` may overwrite its input, and stay on the device.

        If this raises, the inputs are as they were, or else the outputs are the last item of
        `done`: a signal may come after the work and before the return.
        """
        return self.execute(given)

    @abstractmethod
    def ir(self, stage: str) -> str: ...

    @abstractmethod
    def profile(self, given: Sequence[Any]) -> Profile: ...

    @abstractmethod
    def export(self, path: str | os.PathLike[str]) -> None: ...
