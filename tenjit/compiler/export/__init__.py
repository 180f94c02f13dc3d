"""Links an artifact into a standalone library, with a header and an example program.

The artifact's object code goes in unchanged. `c/library.c` wraps it in the C interface. That file
is the same for every model, and reads tables that sources.py generates.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from tenjit.compiler.export.sources import Example, build_files, example_of, header_of, manifest_of
from tenjit.compiler.export.toolchain import find_compiler, link
from tenjit.errors import Error
from tenjit.files import inherit_permissions
from tenjit.runtime.abi import LibraryManifest
from tenjit.runtime.artifact import Artifact


def export(
    artifact: Artifact, path: str | os.PathLike[str], example: Example | None = None
) -> None:
    """Write `NAME.so`, `NAME.h` and `NAME_main.c`.

    Earlier files are replaced only once all three are complete, and by renaming, as a process may
    be using them. A user's own `NAME_main.c` stays as it is.
    """
    library, header, *program = output_files(path)
    manifest = manifest_of(artifact, library.stem)
    compiler = find_compiler(manifest.architecture)
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tenjit-", dir=library.parent) as name:
            scratch = Path(name).absolute()
            for file, content in build_files(artifact, manifest).items():
                (scratch / file).write_bytes(content)
            link(compiler, scratch, "library.so", soname=library.name)
            (scratch / "model.h").write_bytes(_with_checksum(header_of(manifest).encode()))
            (scratch / "example.c").write_bytes(
                _with_checksum(example_of(manifest, example).encode())
            )
            moves = [("model.h", header), *zip(["example.c"], program), ("library.so", library)]
            for file, destination in moves:
                inherit_permissions(scratch / file, destination)
                (scratch / file).replace(destination)
    except OSError as error:
        raise Error(f"{library}: cannot write the library: {error.strerror}") from None


def output_files(path: str | os.PathLike[str]) -> list[Path]:
    """The files to write: the library, the header and, unless a user's is there, the example."""
    if not isinstance(path, str | os.PathLike) or Path(path).suffix != ".so" or "\0" in str(path):
        raise Error(f"a library's path must be like DIR/NAME.so, got {str(path)!r}")
    library = Path(path)
    files = [library.with_name(library.stem + ending) for ending in (".so", ".h", "_main.c")]
    for file in tuple(files):
        try:
            if file.exists() and not file.is_file():
                raise Error(f"{file}: cannot replace it, as it is not a regular file")
            if file != library and _belongs_to_user(file, library):
                if file.suffix == ".h":
                    problem = "tenjit did not write it, or it was edited"
                    raise Error(f"{file}: {problem}: move it away, or name the library otherwise")
                files.remove(file)
        except OSError as error:
            raise Error(f"{file}: cannot write it: {error.strerror}") from None
    return files


_CHECKSUM_LINE = b"\n/* tenjit export replaces this file only while it is unedited: %s */\n"


def _with_checksum(content: bytes) -> bytes:
    """Add a last line by which a later export can tell that nobody has edited the file."""
    return content + _CHECKSUM_LINE % hashlib.sha256(content).hexdigest()[:16].encode()


def _belongs_to_user(file: Path, library: Path) -> bool:
    """Whether a user wrote or edited `file`, the header or the example of `library`."""
    if not file.exists():
        return file.is_symlink()
    content = file.read_bytes()
    if content == _with_checksum(content[: -len(_with_checksum(b""))]):
        return False
    # The first release wrote no checksum, but its files follow from their library's manifest.
    with contextlib.suppress(OSError, Error), library.open("rb") as opened:
        earlier = LibraryManifest.read(opened)
        return content not in (header_of(earlier).encode(), example_of(earlier).encode())
    return True
