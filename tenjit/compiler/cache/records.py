"""The format of the cache's files: blobs, the JSON that refers to them, and a trailer.

Reading one runs no code, and builds nothing but plain values and the artifact's dataclasses.
"""

import contextlib
import dataclasses
import json
import mmap
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import xxhash

from tenjit.runtime import artifact
from tenjit.runtime.memory import allocate

#: A file ends with where its JSON starts, then a checksum of its name and all that comes before.
_OFFSET_BYTES, _CHECKSUM_BYTES = 8, 16
#: Smaller files are read, because each mapping keeps a file descriptor.
_MAP_FROM = 1 << 20

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


def encode(name: str, value: Any, head: Bytes | None = None) -> list[memoryview]:
    """The parts of the file that holds `value`, starting with `head`. Arrays are not copied."""
    encoder = _Encoder(head)
    text = json.dumps(encoder.encode(value)).encode()
    start, _ = encoder.add(text)
    parts = [*encoder.parts, memoryview(start.to_bytes(_OFFSET_BYTES))]
    return [*parts, memoryview(_checksum(name, parts))]


def decode(name: str, file: BinaryIO) -> Any:
    """The value that was encoded under `name`, or None if the file is damaged."""
    content = _content(file)
    body, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    if _checksum(name, [body.data]) != checksum.tobytes():
        return None
    text = body[int.from_bytes(body[-_OFFSET_BYTES:].tobytes()) : -_OFFSET_BYTES].tobytes()
    return json.loads(text, object_hook=lambda node: _decode(node, body))


def _checksum(name: str, parts: list[memoryview]) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    for part in parts:
        checksum.update(part)
    return checksum.digest()


def _content(file: BinaryIO) -> Bytes:
    size = os.fstat(file.fileno()).st_size
    if size < _MAP_FROM:
        content = allocate(size)
        return content[: file.readinto(content.data)]  # type: ignore[attr-defined]
    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with contextlib.suppress(OSError):  # The kernel may have been built without them.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class _Encoder:
    """What JSON has no type for becomes `{kind: content}`."""

    def __init__(self, head: Bytes | None) -> None:
        self.parts: list[memoryview] = [] if head is None else [head.data]
        self._head, self._size = head, sum(map(len, self.parts))

    def add(self, blob: bytes | Bytes) -> tuple[int, int]:
        if blob is self._head:
            return 0, len(blob)
        padding = bytes(-self._size % artifact.ALIGNMENT)
        start = self._size + len(padding)
        self.parts += [memoryview(padding), memoryview(blob)]  # type: ignore[arg-type]
        self._size = start + len(blob)
        return start, self._size

    def encode(self, value: Any) -> Any:
        match value:
            case None | str() | int() | float():
                return value
            case list():
                return [self.encode(item) for item in value]
            case tuple():
                return {"tuple": self.encode(list(value))}
            case frozenset():
                return {"frozenset": self.encode(list(value))}
            case Mapping():
                return {"dict": self.encode([list(item) for item in value.items()])}
            case bytes():
                return {"bytes": self.add(value)}
            case np.ndarray() if value.dtype == np.uint8 and value.ndim == 1:
                return {"array": self.add(value)}
            case np.dtype():
                return {"dtype": value.name}
            case _ if getattr(artifact, type(value).__name__, None) is type(value):
                fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
                return {type(value).__name__: self.encode(fields)}
        raise TypeError(f"a record cannot hold a {type(value).__name__}")


def _decode(node: dict[str, Any], body: Bytes) -> Any:
    ((kind, content),) = node.items()
    match kind:
        case "tuple":
            return tuple(content)
        case "frozenset":
            return frozenset(content)
        case "dict":
            return dict(content)
        case "bytes":
            return body[slice(*content)].tobytes()
        case "array":
            return body[slice(*content)]
        case "dtype":
            if content == "bfloat16":
                import ml_dtypes  # noqa: F401  (registers the name)
            return np.dtype(content)
    return getattr(artifact, kind)(*content)
