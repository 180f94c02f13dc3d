"""Writes a whole file, or leaves what was there. Never over what a command reads."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

from tenjit import hub
from tenjit.compiler.sources import fetch_external_data
from tenjit.errors import Error
from tenjit.files import find_data_file, inherit_permissions
from tenjit.jit.torch import is_exported


def spare_sources(outputs: Iterable[Path | None], source: str, inputs: Iterable[str] = ()) -> None:
    """Refuse an output that is, under any name, the model, its external data or an input."""
    if not (existing := [path for path in outputs if path and os.path.isfile(path)]):
        return
    read = [model := hub.fetch(source), *map(Path, inputs)]
    if not is_exported(source) and model.suffix != ".so" and os.path.isfile(model):
        for location in fetch_external_data(source, model):
            with suppress(Error, OSError):  # It is for the importer to say what is wrong.
                read.append(find_data_file(model, location))
    for output in existing:
        if any(os.path.exists(path) and output.samefile(path) for path in read):
            raise typer.BadParameter(f"{output} is read by this command, and cannot be its output")


@contextmanager
def replaced(path: Path, contents: str) -> Iterator[Path]:
    """Yields the file to write, which then takes the place of `path`."""
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            yield path
            return
        final = Path(os.path.realpath(path))
        partial = final.with_name(f".tenjit-{secrets.token_hex(8)}{final.suffix}")
        try:
            if final.exists():
                partial.touch(0o600)
            yield partial
            inherit_permissions(partial, final)
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"{path}: cannot write {contents}: {error.strerror}") from None
