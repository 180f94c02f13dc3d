"""Loads and calls an artifact. Nothing here knows MLIR, ONNX or PyTorch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenjit.runtime.artifact import Artifact
    from tenjit.runtime.linked import LinkedExecutable


def link(artifact: "Artifact", threads: int | None = None) -> "LinkedExecutable":
    """Link an artifact into this process, as the executable for its device."""
    if artifact.device == "cpu":
        from tenjit.runtime.cpu import CpuExecutable

        return CpuExecutable(artifact, threads)
    from tenjit.runtime.cuda import CudaExecutable

    return CudaExecutable(artifact)
