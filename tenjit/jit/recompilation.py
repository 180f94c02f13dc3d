"""Logs why a jitted function is compiled again."""

import logging
import reprlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenjit.jit.arguments import Arguments, Fixed, Parameters, Spec

_log = logging.getLogger("tenjit")
_ROLES = {
    "array": "an array",
    "float": "a float",
    "scalar": "a NumPy scalar",
    "object": "an object",
}


class Compilation(NamedTuple):
    """What a function was compiled for."""

    arguments: Arguments
    #: What is compiled in of each captured name.
    captured: Mapping[str, Hashable]


def log_changes(
    origin: str, parameters: Parameters, earlier: Sequence[Compilation], now: Compilation
) -> None:
    """Name what sets `now` apart from the earlier compilation that is most like it."""
    if earlier and _log.isEnabledFor(logging.INFO):
        changes = min(([*_changes(parameters, x, now)] for x in reversed(earlier)), key=len)
        other = "the memory layout of its arguments, or other state that it depends on, changed"
        _log.info("compiling %s again: %s", origin, "; ".join(changes) or other)


def _changes(parameters: Parameters, old: Compilation, new: Compilation) -> Iterator[str]:
    names, before = (parameters.leaf_names(x.arguments) for x in (new, old))
    if names != before:
        yield f"the arguments were ({', '.join(before)}) and are ({', '.join(names)})"
    elif new.arguments[:2] != old.arguments[:2]:
        yield "the arguments come in other containers, or others of them by keyword"
    else:
        for name, was, now in zip(names, old.arguments.specs, new.arguments.specs):
            for aspect, *values in _aspects(was, now):
                yield f"the {aspect} of {name!r} changed from {values[0]} to {values[1]}"
    for name, content in new.captured.items():
        if (then := old.captured.get(name, content)) != content:
            shown = _show(then), _show(content)
            how = f" from {shown[0]} to {shown[1]}" if all(shown) and len({*shown}) > 1 else ""
            yield f"the captured {name or 'self'!r} changed{how}"
            break


def _aspects(was: Spec, now: Spec) -> Iterator[tuple[str, object, object]]:
    if was.role != now.role or was.role in ("int", "fixed"):
        yield from [("value", _value(was), _value(now))] if was != now else []
        return
    if was.type != now.type:  # That of a torch tensor has its device too.
        types = (x if isinstance(x, tuple) else (x,) for x in (was.type, now.type))
        yield from (x for x in zip(("dtype", "device"), *types) if x[1] != x[2])
    if was.sizes != now.sizes:
        yield "shape", was.sizes, now.sizes


def _value(spec: Spec) -> str:
    return _ROLES.get(spec.role) or (str(spec.sizes[0]) if spec.sizes else _show(spec.type))


def _show(content: Any) -> str:
    match content:
        case Fixed():
            return " ".join(reprlib.repr(content.value).split())
        case (np.dtype() as dtype, shape):
            return f"{dtype}{list(shape)}"
    return ""
