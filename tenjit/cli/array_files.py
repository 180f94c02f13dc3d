"""Reads and writes named arrays as .npy and .npz files. Nothing is ever unpickled."""

import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import typer

from tenjit.cli.output_files import replaced
from tenjit.errors import InputError
from tenjit.files import reject_lfs_pointer

Arrays: TypeAlias = dict[str, np.ndarray[Any, Any]]

#: NumPy reads a header as Python text, and lets what that raises through.
_BAD_HEADER = (ValueError, TypeError, OverflowError, SyntaxError, TokenError)
_MALFORMED = (*_BAD_HEADER, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_inputs(flags: Iterable[str]) -> Arrays:
    """The arrays that `--input` flags give, each being `NAME=FILE.npy` or `FILE.npz`."""
    arrays: Arrays = {}
    for flag in flags:
        for name, array in _read(*_split(flag)).items():
            if name in arrays:
                raise typer.BadParameter(f"{name!r} is given twice", param_hint="--input")
            arrays[name] = array
    return arrays


def input_files(flags: Iterable[str]) -> list[str]:
    return [_split(flag)[1] for flag in flags]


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
    reject_lfs_pointer(path, InputError)
    try:
        with open(path, "rb") as file:
            if name is not None:
                return {name: _read_array(file)}
            with zipfile.ZipFile(file) as archive:
                members = archive.namelist()
                arrays = {m.removesuffix(".npy"): _read_array(archive.open(m)) for m in members}
                if len(arrays) < len(members):
                    raise ValueError("two of its arrays have one name")
                return arrays
    except OSError as error:
        raise InputError(f"{expected}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path}: the array that it declares does not fit in memory") from None
    except _MALFORMED as error:
        raise InputError(f"{expected}: {error}") from None


def _read_array(file: Any) -> np.ndarray[Any, Any]:
    # The format has no name for bfloat16. NumPy saves two raw bytes, and reads back no byte order.
    swapped = b"'>V2'" in file.peek(64)[:64]
    array = np.lib.format.read_array(file, allow_pickle=False)
    if array.dtype != np.dtype("V2"):
        return array
    bits = array.view(">u2" if swapped else "<u2")
    return bits.astype(np.uint16, copy=False).view(ml_dtypes.bfloat16)


def write_npz(path: Path, arrays: Mapping[str, np.ndarray[Any, Any]]) -> None:
    """Write the whole file, or leave what was there."""
    with replaced(path, "the outputs") as partial:
        _write(partial, arrays)


def _write(path: Path, arrays: Mapping[str, np.ndarray[Any, Any]]) -> None:
    # Not np.savez, which takes the names as keywords and so reserves some.
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
