"""What an exported library says about itself. docs/export.md describes the format."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, BinaryIO, Self

import numpy as np

from tenjit.errors import ModelError, UnsupportedError
from tenjit.runtime import abi, elf
from tenjit.runtime.artifact import Kernel, TensorInfo

_SECTION = ".tenjit.manifest"


@dataclass(frozen=True)
class Manifest:
    abi: int
    name: str
    #: What the names of the library's functions start with.
    prefix: str
    architecture: str
    device: str
    features: tuple[str, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    kernels: tuple[Kernel, ...]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), default=str)

    @classmethod
    def read(cls, file: BinaryIO) -> Self:
        """The manifest of a library, none of whose code is run."""
        try:
            section = elf.read_section(file, _SECTION)
        except EOFError:
            raise ModelError(f"{file.name}: the library is truncated") from None
        if section is None:
            raise ModelError(f"{file.name}: not a library that tenjit exported")
        try:
            fields = json.loads(section.rstrip(b"\0"))
            # Any other field may mean something else in a later version.
            if fields["abi"] > abi.VERSION:
                raise UnsupportedError(
                    f"{file.name}: the library has ABI {fields['abi']}, and this tenjit knows up"
                    f" to {abi.VERSION}: upgrade tenjit"
                )
            return cls(
                **{key: fields[key] for key in ("abi", "name", "prefix", "architecture", "device")},
                features=tuple(fields["features"]),
                inputs=tuple(map(_tensor, fields["inputs"])),
                outputs=tuple(map(_tensor, fields["outputs"])),
                kernels=tuple(Kernel(k["name"], tuple(k["ops"])) for k in fields["kernels"]),
            )
        except (ValueError, KeyError, TypeError):
            raise ModelError(f"{file.name}: the library's manifest is damaged") from None


def _tensor(fields: dict[str, Any]) -> TensorInfo:
    if fields["dtype"] == "bfloat16":
        import ml_dtypes  # noqa: F401  Importing it teaches NumPy the name.
    dtype = np.dtype(fields["dtype"])
    abi.dtype_of(dtype)  # Raises if it is no element type.
    return TensorInfo(fields["name"], dtype, tuple(fields["shape"]))
