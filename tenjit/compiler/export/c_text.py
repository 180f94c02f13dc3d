"""Spells any text in C, such that it stays text."""

import ctypes
import re
from collections.abc import Iterable

from tenjit.runtime.abi import FUNCTIONS

#: What could end a string or a comment, start a comment, form a trigraph, or is not plain ASCII.
_UNSAFE = re.compile(rb'[^ -~]|["\\?]|(?<=\*)/|/(?=\*)')


def escaped(text: str) -> str:
    """`text`, fit for a string literal or a comment."""
    encoded = text.encode(errors="backslashreplace")
    return _UNSAFE.sub(lambda match: b"\\%03o" % ord(match[0]), encoded).decode()


def string(text: str) -> str:
    return f'"{escaped(text)}"'


def _word(name: str) -> str:
    """Letters, digits and underscores. Other scripts keep their code points, to stay distinct."""
    spelt = re.sub(r"[^\x00-\x7f]", lambda match: f"u{ord(match[0]):04x}", name)
    return re.sub(r"\W", "_", spelt)


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """A different identifier for each name."""
    taken: list[str] = []
    for name in names:
        identifier = stem = prefix + _word(name)
        number = 1
        while identifier in taken:
            identifier = f"{stem}_{(number := number + 1)}"
        taken.append(identifier)
    return taken


def symbol_prefix(name: str) -> str:
    """What the public names of a model start with. `timer_create` is the C library's, and must
    not be replaced for a whole process because a model is called timer."""
    word, libc = _word(name), ctypes.CDLL("libc.so.6")
    reserved = word == "tenjit" or any(hasattr(libc, f"{word}_{verb}") for verb in FUNCTIONS)
    return f"model_{word}" if reserved or not word[0].isalpha() else word
