"""An exported library's C interface for ctypes, and its manifest. See docs/export.md."""

import ctypes
import dataclasses
import json
import os
import struct
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, BinaryIO, Self

import numpy as np

from tenjit.errors import Error, InputError, ModelError, UnsupportedError
from tenjit.runtime.artifact import Kernel, TensorInfo

VERSION = 1
#: DLPack's device types.
CPU, CUDA = 1, 2
OPTION_THREADS, OPTION_GPU, OPTION_STREAM = 1, 2, 3
#: Reserved for `tenjit.load`. Its value is `signals.TABLE`.
OPTION_SIGNALS = -1


class Status(IntEnum):
    OK = 0
    BAD_CALL = 1
    BAD_TENSOR = 2
    UNSUPPORTED = 3
    NO_MEMORY = 4
    DEVICE_FAILED = 5
    #: Only with `OPTION_SIGNALS`.
    INTERRUPTED = 6


def error(status: int, message: bytes) -> Error:
    """The exception for a status and its message."""
    kinds: dict[int, type[Error]] = {
        Status.BAD_TENSOR: InputError,
        Status.UNSUPPORTED: UnsupportedError,
    }
    return kinds.get(status, Error)(message.decode(errors="replace"))


class Mode(IntEnum):
    """What `NAME_run` does with its outputs."""

    CONTEXT_BUFFERS = 0
    CALLER_BUFFERS = 1
    SHAPES_ONLY = 2


class Option(ctypes.Structure):
    _fields_ = (("key", c_int64), ("value", c_int64))


class DLTensor(ctypes.Structure):
    """DLPack's tensor, which the header calls `tenjit_tensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


#: The parameters of each `NAME_verb`. All return a status.
FUNCTIONS: dict[str, list[Any]] = {
    "create": [POINTER(c_void_p), c_int32, POINTER(Option), c_size_t],
    "run": [c_void_p, POINTER(DLTensor), c_size_t, POINTER(DLTensor), c_size_t, c_int32],
    "error": [c_void_p, POINTER(c_char_p)],
    "destroy": [c_void_p],
}


def dtype_of(dtype: np.dtype[Any]) -> tuple[int, int, int]:
    """DLPack's code, bits and lanes for `dtype`."""
    code = 4 if dtype.name == "bfloat16" else {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[dtype.kind]
    return code, dtype.itemsize * 8, 1


_MANIFEST_SECTION = ".tenjit.manifest"


@dataclass(frozen=True)
class LibraryManifest:
    """What an exported library says about itself, as JSON in an ELF section."""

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
        """Read the manifest of a library without running any of its code."""
        try:
            section = _read_section(file, _MANIFEST_SECTION)
        except EOFError:
            raise ModelError(f"{file.name}: the library is truncated") from None
        if section is None:
            raise ModelError(f"{file.name}: not a library that tenjit exported")
        try:
            fields = json.loads(section.rstrip(b"\0"))
            # Any other field may mean something else in a later version.
            if fields["abi"] > VERSION:
                raise UnsupportedError(
                    f"{file.name}: the library has ABI {fields['abi']}, and this tenjit knows up"
                    f" to {VERSION}: upgrade tenjit"
                )
            return cls(
                **{key: fields[key] for key in ("abi", "name", "prefix", "architecture", "device")},
                features=tuple(fields["features"]),
                inputs=tuple(map(_tensor_info, fields["inputs"])),
                outputs=tuple(map(_tensor_info, fields["outputs"])),
                kernels=tuple(Kernel(k["name"], tuple(k["ops"])) for k in fields["kernels"]),
            )
        except (ValueError, KeyError, TypeError):
            raise ModelError(f"{file.name}: the library's manifest is damaged") from None


def _tensor_info(fields: dict[str, Any]) -> TensorInfo:
    if fields["dtype"] == "bfloat16":
        import ml_dtypes  # noqa: F401  Importing it teaches NumPy the name.
    dtype = np.dtype(fields["dtype"])
    dtype_of(dtype)  # Raises if it is no element type.
    return TensorInfo(fields["name"], dtype, tuple(fields["shape"]))


_ELF_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_MACHINES = {62: "x86_64", 183: "aarch64"}
#: The fields that are read: e_phoff, e_shoff, e_phnum, e_shnum and e_shstrndx.
_HEADER = struct.Struct("<32xQQ8xH2xHH")
#: p_offset and p_filesz.
_SEGMENT = struct.Struct("<8xQ16xQ16x")
#: sh_name, sh_offset and sh_size.
_SECTION = struct.Struct("<I20xQQ24x")


def architecture(header: bytes) -> str:
    """The architecture of an ELF file, from its first bytes."""
    return _MACHINES[int.from_bytes(header[18:20], "little")]


def _read_section(file: BinaryIO, name: str) -> bytes | None:
    """The content of a section, or None if the file is not ELF or has no such section.

    Raises EOFError if the file is truncated. The dynamic loader would map the missing part all the
    same, and crash on touching it.
    """
    length = os.fstat(file.fileno()).st_size

    def check(offset: int, size: int) -> None:
        if offset + size > length:
            raise EOFError

    def read(offset: int, size: int) -> bytes:
        check(offset, size)
        return os.pread(file.fileno(), size, offset)

    def table(entry: struct.Struct, offset: int, count: int) -> list[tuple[int, ...]]:
        return list(entry.iter_unpack(read(offset, count * entry.size)))

    if length < len(_ELF_MAGIC) or read(0, len(_ELF_MAGIC)) != _ELF_MAGIC:
        return None
    segments_at, sections_at, segment_count, section_count, names_at = table(_HEADER, 0, 1)[0]
    for segment in table(_SEGMENT, segments_at, segment_count):
        check(*segment)
    sections = table(_SECTION, sections_at, section_count)
    names = read(*sections[names_at][1:]) if names_at < section_count else b""
    for name_at, offset, size in sections:
        if names.startswith(f"{name}\0".encode(), name_at):
            return read(offset, size)
    return None
