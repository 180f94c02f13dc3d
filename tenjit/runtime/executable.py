"""The time that each kernel of one call took.

`Executable`: what runs a compiled graph on a flat list of tensors.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tenjit.errors import printable
from tenjit.runtime.artifact import Artifact, Kernel, TensorInfo


@dataclass(frozen=True)
class KernelProfile:
    name: str
    ops: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int

    @property
    def gflops(self) -> float:
        return self.flops / max(self.seconds, 1e-9) / 1e9

    @property
    def gbps(self) -> float:
        return self.bytes / max(self.seconds, 1e-9) / 1e9


class Profile(tuple[KernelProfile, ...]):
    """An entry for each launch, in order. It prints as a table."""

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self)

    def __str__(self) -> str:
        lines = [f"{'kernel':<16}{'ms':>9}{'GFLOP/s':>9}{'GB/s':>8}  ops"]
        for k in self:
            ops = printable(" ".join(op.split(" ")[0] for op in k.ops))
            lines.append(f"{k.name:<16}{k.seconds * 1e3:9.3f}{k.gflops:9.1f}{k.gbps:8.1f}  {ops}")
        return "\n".join([*lines, f"{'total':<16}{self.seconds * 1e3:9.3f}"])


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
