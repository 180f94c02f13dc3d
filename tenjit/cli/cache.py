"""`tenjit cache info` and `tenjit cache clear`."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tenjit.cli import flags
from tenjit.errors import Error

if TYPE_CHECKING:
    from tenjit.compiler.cache.store import Store

app = typer.Typer(help="Show or empty the cache of compiled models.", no_args_is_help=True)


@app.command()
def info(as_json: flags.Json = False) -> None:
    """Show where the cache is, and how much it holds."""
    from tenjit.compiler.cache.store import MAX_BYTES

    with _opened("read") as store:
        figures = _figures(store, store.files()) | {"limit_bytes": MAX_BYTES}
    text = (
        f"folder   {figures['folder']}\nentries  {figures['entries']}\n"
        f"size     {figures['bytes'] / 2**20:.1f} MiB of at most {MAX_BYTES >> 30} GiB"
    )
    typer.echo(json.dumps(figures) if as_json else text)


@app.command()
def clear(as_json: flags.Json = False) -> None:
    """Remove all that the cache wrote. Running models keep working."""
    with _opened("clear") as store:
        figures = _figures(store, store.clear())
    entries = f"{figures['entries']} {'entry' if figures['entries'] == 1 else 'entries'}"
    text = f"Removed {entries}, {figures['bytes'] / 2**20:.1f} MiB, from {figures['folder']}"
    typer.echo(json.dumps(figures) if as_json else text)


@contextmanager
def _opened(action: str) -> Iterator["Store"]:
    from tenjit.compiler.cache.store import Store

    store = Store()
    try:
        yield store
    except OSError as error:
        raise Error(f"cannot {action} the cache in {store.folder}: {error.strerror}") from None


def _figures(store: "Store", files: Mapping[Path, os.stat_result]) -> dict[str, Any]:
    from tenjit.compiler.cache.store import ENTRY

    return {
        "folder": str(store.folder),
        "entries": sum(path.suffix == ENTRY for path in files),
        "bytes": sum(status.st_size for status in files.values()),
    }
