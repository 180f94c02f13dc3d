"""What to tell the user when torch cannot trace their function."""

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tenjit.errors import Error, UnsupportedError
from tenjit.frontends.torch.tracer import LIBRARIES

_BRANCH = (
    "Python needs the value of a tensor here, which is not known while tracing. Instead of `if`,"
    " write `torch.where(condition, a, b)` or `torch.cond`; or pass the value as a Python number"
)
_NUMPY = "a tensor's elements are not known while tracing: use torch's functions, not NumPy's"


def users_line(frames: Sequence[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    theirs = (f for f in reversed(frames) if not f.filename.startswith((*LIBRARIES, "<frozen")))
    return next((frame for frame in theirs if "contextlib" not in frame.filename), None)


def note_lines() -> None:
    """Have the trace that is on note the user's line for each op, and not only in a `forward`."""

    def keep(frames: traceback.StackSummary) -> traceback.StackSummary:
        return traceback.StackSummary.from_list(list(filter(None, [users_line(frames)])))

    get_proxy_mode().tracer._filter_traceback_frames = keep  # type: ignore[union-attr,method-assign]


def explained(error: Exception, origin: str) -> Exception:
    """What the function itself raises stays as it is."""
    frames = traceback.extract_tb(error.__traceback__)
    line = users_line(frames)
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        reason = _BRANCH
    elif ".numpy()" in reason or "data pointer" in reason:
        reason = _NUMPY
    elif isinstance(error, Error) or line is frames[-1]:
        return error
    else:
        reason = f"torch cannot trace this: {reason}"
    return UnsupportedError(f"{f'{line.filename}:{line.lineno}' if line else origin}: {reason}")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """torch's warnings here concern its own code."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\b|copyreg")
        yield


def origin_of(function: Any) -> str:
    """How errors that belong to no one line name the function."""
    if code := getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}: {code.co_qualname}"
    return type(function).__name__
