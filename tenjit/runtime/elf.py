"""Reads the little of an ELF file that must be known before it is safe to load."""

import os
import struct
from typing import BinaryIO

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_MACHINES = {62: "x86_64", 183: "aarch64"}
#: The offsets of the tables of segments and of sections, their lengths, and the section of names.
_HEADER = struct.Struct("<32xQQ8xH2xHH")
#: The offset and the size in the file.
_SEGMENT = struct.Struct("<8xQ16xQ16x")
#: The offset of the name, and the offset and the size in the file.
_SECTION = struct.Struct("<I20xQQ24x")


def architecture(header: bytes) -> str:
    return _MACHINES[int.from_bytes(header[18:20], "little")]


def read_section(file: BinaryIO, name: str) -> bytes | None:
    """None if the file is not ELF or has no such section. EOFError if any part of it is missing:
    the dynamic loader would map that part regardless, and crash on touching it."""
    length = os.fstat(file.fileno()).st_size

    def check(offset: int, size: int) -> None:
        if offset + size > length:
            raise EOFError

    def read(offset: int, size: int) -> bytes:
        check(offset, size)
        return os.pread(file.fileno(), size, offset)

    def table(entry: struct.Struct, offset: int, count: int) -> list[tuple[int, ...]]:
        return list(entry.iter_unpack(read(offset, count * entry.size)))

    if length < len(_MAGIC) or read(0, len(_MAGIC)) != _MAGIC:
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
