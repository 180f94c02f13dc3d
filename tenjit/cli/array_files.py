"""Reads and writes named arrays as .npy and .npz files. Nothing is ever unpickled."""

import os
import secrets
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, TypeAlias

import ml_dtypes
import numpy as np
import typer

from tenjit.errors import Error, InputError

Arrays: TypeAlias = dict[str, np.ndarray[Any, Any]]

_MALFORMED = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def read_inputs(flags: Iterable[str]) -> Arrays:
    """The arrays that `--input` flags give, each being `NAME=FILE.npy` or `FILE.npz`."""
    arrays: Arrays = {}
    for flag in flags:
        for name, array in _read(*_split(flag)).items():
            if name in arrays:
                raise typer.BadParameter(f"{name!r} is given twice", param_hint="--input")
            arrays[name] = array
    return arrays


def _split(flag: str) -> tuple[str | None, str]:
    """The name and the file. Either may hold `=`, so the file that exists decides."""
    splits: list[tuple[str | None, str]] = [
        (flag[:place], flag[place + 1 :]) for place, char in enumerate(flag) if char == "="
    ]
    if not flag.endswith(".npy"):
        splits.append((None, flag))
    if not splits:
        raise typer.BadParameter(f"name the input: NAME={flag}", param_hint="--input")
    return next((split for split in splits if os.path.exists(split[1])), splits[0])


def _read(name: str | None, path: str) -> Arrays:
    expected = f"{path}: expected an {'.npz' if name is None else '.npy'} file of numbers"
    try:
        with open(path, "rb") as file:
            if name is not None:
                return {name: _read_array(file)}
            with zipfile.ZipFile(file) as archive:
                members = archive.namelist()
                return {m.removesuffix(".npy"): _read_array(archive.open(m)) for m in members}
    except OSError as error:
        raise InputError(f"{expected}: {error.strerror or error}") from None
    except _MALFORMED as error:
        raise InputError(f"{expected}: {error}") from None


def _read_array(file: IO[bytes]) -> np.ndarray[Any, Any]:
    array = np.lib.format.read_array(file, allow_pickle=False)
    # The format has no name for bfloat16, which NumPy saves as two raw bytes.
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array


def write_npz(path: Path, arrays: Mapping[str, np.ndarray[Any, Any]]) -> None:
    """Write the whole file, or leave what was there."""
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            _write(path, arrays)
            return
        final = Path(os.path.realpath(path))
        partial = final.with_name(f".tenjit-{secrets.token_hex(8)}.npz")
        try:
            _write(partial, arrays)
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"{path}: cannot write the outputs: {error.strerror}") from None


def _write(path: Path, arrays: Mapping[str, np.ndarray[Any, Any]]) -> None:
    # Not np.savez, which takes the names as keywords and so reserves some.
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
