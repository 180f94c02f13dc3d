"""Makes up inputs for a model that is to be timed or checked."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tenjit.errors import InputError
from tenjit.runtime.artifact import TensorInfo

#: For a symbol that leads the axes of an input, and for any other.
BATCH, LENGTH = 1, 128


def sizes_of(inputs: Sequence[TensorInfo], feeds: Mapping[str, Any]) -> dict[str, int]:
    """The sizes that `feeds`, which may lack some inputs, give to symbols."""
    shapes = (zip(info.shape, np.shape(feeds[info.name])) for info in inputs if info.name in feeds)
    return {name: size for shape in shapes for name, size in shape if isinstance(name, str)}


def choose_sizes(inputs: Sequence[TensorInfo], known: Mapping[str, int]) -> dict[str, int]:
    """A size for each symbol of `inputs`."""
    symbols = dict.fromkeys(n for info in inputs for n in info.shape if isinstance(n, str))
    if unknown := [name for name in known if name not in symbols]:
        free = ", ".join(map(repr, symbols)) or "none"
        raise InputError(f"{unknown[0]!r} is not a free symbol of the inputs; those are: {free}")
    leading = {info.shape[0] for info in inputs if len(info.shape) > 1}
    return {name: known.get(name, BATCH if name in leading else LENGTH) for name in symbols}


def make_inputs(
    inputs: Sequence[TensorInfo], sizes: Mapping[str, int], varied: bool = False
) -> dict[str, np.ndarray[Any, Any]]:
    """Normal floats, integers that index any table, and masks that hide nothing. With
    `varied`, integers are 1 as well as 0."""
    generator = np.random.default_rng(0)
    feeds = {}
    for info in inputs:
        shape = [sizes[n] if isinstance(n, str) else n for n in info.shape]
        try:
            if "mask" in info.name.lower() or info.dtype.kind == "b":
                feeds[info.name] = np.ones(shape, info.dtype)
            elif info.dtype.kind in "iu":
                feeds[info.name] = generator.integers(0, 1 + varied, shape, info.dtype)
            else:
                feeds[info.name] = generator.standard_normal(shape).astype(info.dtype)
        except ValueError:
            raise InputError(f"input {info.name!r} would be too large: {shape}") from None
    return feeds
