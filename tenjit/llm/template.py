"""Renders a chat template: a Jinja program from the model's files, run in a sandbox."""

import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

import tenjit

#: The time limit for rendering. Real templates take milliseconds.
SECONDS = 5
#: The most bits or items that `*` or `**` may give, since nothing can interrupt one operation.
_LARGEST = 1 << 20


def render(template: str, messages: Sequence[Any], tokens: Mapping[str, str]) -> str:
    """The prompt, up to where the assistant speaks. `tokens` has `bos_token` and the like."""
    given = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
    try:
        with _time_limit():
            return _compiled(template).render({**tokens, **given})
    except _TimeIsUp:
        raise tenjit.Error(f"the chat template was stopped after {SECONDS} s") from None
    except Exception as error:  # A template is a program, and may raise anything.
        raise tenjit.InputError(f"the chat template failed: {error}") from None


class _TimeIsUp(BaseException):
    """Not an `Exception`, which Jinja would catch while it folds constants."""


@contextmanager
def _time_limit() -> Iterator[None]:
    """Raise `_TimeIsUp` after `SECONDS`. A trace function, unlike a signal, works in any thread."""
    deadline, previous = time.monotonic() + SECONDS, sys.gettrace()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line" and time.monotonic() > deadline:
            raise _TimeIsUp
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case "**", int(), int():
                size = left.bit_length() * right
            case "*", int(), int():
                size = left.bit_length() + right.bit_length()
            case "*", str() | [*_], int():
                size = len(left) * right
            case "*", int(), str() | [*_]:
                size = left * len(right)
            case _:
                size = 0
        if size > _LARGEST:
            raise OverflowError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    """The tag `{% generation %}`, which marks text for training and does not affect the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


@lru_cache(8)
def _compiled(template: str) -> Any:
    """Compile `template` with the settings and helpers that chat templates expect."""

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    helpers = {"raise_exception": raise_exception, "strftime_now": time.strftime}
    return sandbox.from_string(template, helpers)
