"""The files and arrays that subcommands read, make up and write.

Nothing is ever unpickled. An output is written whole or not at all, and never over an input.
"""

import io
import os
import re
import secrets
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, TypeAlias

import ml_dtypes
import numpy as np
import typer

import tenjit
from tenjit import hub
from tenjit.compiler.sources import fetch_external_data
from tenjit.errors import Error, InputError
from tenjit.files import find_data_file, inherit_permissions, reject_lfs_pointer
from tenjit.jit.torch import is_exported
from tenjit.runtime.artifact import TensorInfo
from tenjit.runtime.inputs import Array

Arrays: TypeAlias = dict[str, Array]

#: NumPy parses a header as Python source, and lets the parser's exceptions through.
_BAD_HEADER = (ValueError, TypeError, OverflowError, SyntaxError, TokenError)
_MALFORMED = (*_BAD_HEADER, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_inputs(flags: Iterable[str] | None) -> Arrays:
    """The arrays that `--input` flags give, each being `NAME=FILE.npy` or `FILE.npz`."""
    arrays: Arrays = {}
    for flag in flags or ():
        for name, array in _read(*_split(flag)).items():
            if name in arrays:
                raise typer.BadParameter(f"{name!r} is given twice", param_hint="--input")
            arrays[name] = array
    return arrays


def _split(flag: str) -> tuple[str | None, str]:
    """Split an `--input` into a name and a file. Either may hold `=`, so prefer a file that
    exists."""
    splits: list[tuple[str | None, str]] = [
        (flag[:at], flag[at + 1 :]) for at, char in enumerate(flag) if char == "="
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


def _read_array(file: Any) -> Array:
    # The format has no name for bfloat16. NumPy saves two raw bytes, and reads back no byte order.
    swapped = b"'>V2'" in file.peek(64)[:64]
    array = np.lib.format.read_array(file, allow_pickle=False)
    if array.dtype != np.dtype("V2"):
        return array
    bits = array.view(">u2" if swapped else "<u2")
    return bits.astype(np.uint16, copy=False).view(ml_dtypes.bfloat16)


def write_npz(path: Path, arrays: Arrays) -> None:
    # Not np.savez, which takes the names as keywords and so reserves some.
    with replaced(path, "the outputs") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


#: The made-up size of a symbol that is the first of an input's several axes, and of any other.
BATCH, LENGTH = 1, 128


def complete_inputs(
    inputs: Sequence[TensorInfo], given: Arrays, sizes: Mapping[str, int], varied: bool = False
) -> tuple[Arrays, dict[str, Any]]:
    """Make up the inputs that are not `given`. Returns all, and the JSON's account of them."""
    shapes = (zip(info.shape, given[info.name].shape) for info in inputs if info.name in given)
    implied = {name: size for shape in shapes for name, size in shape if isinstance(name, str)}
    sizes = choose_sizes(inputs, {**sizes, **implied})
    missing = [info for info in inputs if info.name not in given]
    figures = {"sizes": sizes, "made_up_inputs": [info.name for info in missing]}
    return given | make_inputs(missing, sizes, varied), figures


def choose_sizes(inputs: Sequence[TensorInfo], fixed: Mapping[str, int]) -> dict[str, int]:
    """A size for each symbol of `inputs`: the one in `fixed`, or else a default."""
    symbols = dict.fromkeys(n for info in inputs for n in info.shape if isinstance(n, str))
    if unknown := [name for name in fixed if name not in symbols]:
        free = ", ".join(map(repr, symbols)) or "none"
        raise InputError(f"{unknown[0]!r} is not a free symbol of the inputs; those are: {free}")
    leading = {info.shape[0] for info in inputs if len(info.shape) > 1}
    return {name: fixed.get(name, BATCH if name in leading else LENGTH) for name in symbols}


def make_inputs(
    inputs: Sequence[TensorInfo], sizes: Mapping[str, int], varied: bool = False
) -> Arrays:
    """Make up normally distributed floats, masks of ones, and integers that are 0, so that they can
    index any table. With `varied`, integers are 0 or 1."""
    generator = np.random.default_rng(0)
    feeds = {}
    for info in inputs:
        shape = [sizes[n] if isinstance(n, str) else n for n in info.shape]
        try:
            if "mask" in info.name.lower() or info.dtype.kind == "b":
                feeds[info.name] = np.ones(shape, info.dtype)
            elif info.dtype.kind in "iu":
                feeds[info.name] = generator.integers(0, 1 + varied, shape, info.dtype)
            elif info.dtype.kind == "c":
                feeds[info.name] = (generator.standard_normal([*shape, 2]) @ [1, 1j]).astype(
                    info.dtype
                )
            else:
                feeds[info.name] = generator.standard_normal(shape).astype(info.dtype)
        except ValueError:
            raise InputError(f"input {info.name!r} would be too large: {shape}") from None
    return feeds


def refuse_to_overwrite(
    outputs: Iterable[Path | None],
    source: str,
    inputs: Iterable[str] | None,
    is_language_model: bool,
) -> None:
    """Refuse an output that is, under any name, the model, its external data or an `--input`."""
    if not (existing := [path for path in outputs if path and os.path.isfile(path)]):
        return
    read = [Path(_split(flag)[1]) for flag in inputs or ()]
    read += tenjit.llm.download(source) if is_language_model else _model_files(source)
    for output in existing:
        if any(os.path.exists(path) and output.samefile(path) for path in read):
            raise typer.BadParameter(f"{output} is read by this command, and cannot be its output")


def _model_files(source: str) -> Iterator[Path]:
    yield (model := hub.fetch(source))
    if not is_exported(source) and model.suffix != ".so" and os.path.isfile(model):
        for location in fetch_external_data(source, model):
            with suppress(Error, OSError):  # It is for the importer to say what is wrong.
                yield find_data_file(model, location)


def descriptor_of(path: Path | None) -> int | None:
    """The descriptor that `path` names, as `/dev/stdout` and `/dev/fd/3` do."""
    found = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", str(path))
    return int(found[1]) if found else {"/dev/stdout": 1, "/dev/stderr": 2}.get(str(path))


@contextmanager
def replaced(path: Path, contents: str) -> Iterator[BinaryIO]:
    """Yield a temporary file, and then rename it to `path`. Errors name its `contents`."""
    try:
        # A device or a pipe must not be replaced, nor a file that the shell has opened for us.
        if (descriptor := descriptor_of(path)) or (path.exists() and not path.is_file()):
            yield (whole := io.BytesIO())  # A file that is open for appending cannot seek.
            with open(os.dup(descriptor) if descriptor else path, "wb") as file:
                file.write(whole.getbuffer())
            return
        final = Path(os.path.realpath(path))
        partial = final.with_name(f".tenjit-{secrets.token_hex(8)}{final.suffix}")
        try:
            if final.exists():
                partial.touch(0o600)
            with partial.open("wb") as file:
                yield file
            inherit_permissions(partial, final)
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"{path}: cannot write {contents}: {error.strerror}") from None
