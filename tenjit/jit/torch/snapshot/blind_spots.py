"""What `torch.export` misses without an error, so that its graph would compute something else.

It records only the calls that reach the dispatcher. A tensor's `.data` and `.grad` and the seeding
of a generator do not, and nor does a failure of the trace that the function catches.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

_DATA: Any = torch.Tensor.data
_GRAD: Any = torch.Tensor.grad


class Untraceable(RuntimeError):
    """A step that a graph cannot stand for. The message says what to write instead."""


def advice_for(error: Exception) -> str | None:
    """What to tell the user, if `error` is one that only a trace has, and the plain call not."""
    if isinstance(error, Untraceable):
        return str(error)
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        return (
            "Python needs the value of a tensor here, which is not known while tracing. Instead of"
            " `if`, write `torch.where(condition, a, b)` or `torch.cond`; or pass the value as a"
            " Python number"
        )
    if any(sign in str(error) for sign in (".numpy()", "data pointer", "not allocated yet")):
        return "a tensor's elements are not known while tracing: use torch's functions, not NumPy's"
    return None


class BlindSpots(TorchFunctionMode):
    """Traces reads of `.data`. The rest fails the trace, even if the function catches the error."""

    def __init__(self, arguments: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._arguments, self._tracer = arguments, get_proxy_mode().tracer  # type: ignore[union-attr]
        self._shape_env: Any = torch._guards.detect_fake_mode().shape_env  # type: ignore[union-attr]
        self._first_state = _generator_state()
        self._failure: Exception | None = None
        self._is_in_torch = False
        #: Whether an op that may draw followed a new seed.
        self.is_reseeded = False

    def __enter__(self) -> Self:
        make = self._shape_env._make_data_dependent_error

        def make_and_keep(*args: Any, **kwargs: Any) -> Exception:
            """A branch on `item()` is no call of torch's, which does catch some of its own."""
            error = make(*args, **kwargs)
            self._failure = self._failure or (None if self._is_in_torch else error)
            return error

        self._shape_env._make_data_dependent_error = make_and_keep
        return super().__enter__()

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        del self._shape_env._make_data_dependent_error
        if self._failure and raised[1] is not self._failure:
            raise self._failure

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It traces the bodies of `cond` and its like.
            return function(*args, **(kwargs or {}))
        last, self._is_in_torch = self._tracer.graph._root.prev, True
        try:
            result = self._call(function, args, kwargs or {})
        except Exception as error:
            self._failure = self._failure or (error if advice_for(error) else None)
            raise
        finally:
            self._is_in_torch = False
        while (last := last.next).op != "root":
            if torch.Tag.nondeterministic_seeded in getattr(last.target, "tags", ()):
                self.is_reseeded |= self._has_new_seed()
        return result

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function == _DATA.__get__:
            return args[0].detach()
        if function == _DATA.__set__:
            raise Untraceable("a snapshot cannot assign to `.data`: use `copy_`, or tenjit.jit")
        result = function(*args, **kwargs)
        is_about_grad = function in (_GRAD.__get__, _GRAD.__set__) and result is None
        if is_about_grad and any(args[0] is x for x in self._arguments):
            raise Untraceable(
                "a snapshot neither takes nor sets an argument's `.grad`: pass or return that as a"
                " tensor of its own, or use tenjit.jit"
            )
        return result

    def _has_new_seed(self) -> bool:
        """Fake tensors draw nothing, but another thread may, so a change is not enough."""
        state, seeded = _generator_state(), torch.Generator().manual_seed(torch.initial_seed())
        return state != self._first_state and state == _generator_state(seeded)


def _generator_state(generator: torch.Generator = torch.default_generator) -> bytes:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return generator.get_state().numpy().tobytes()
