"""Tells AOTAutograd which ops to take apart, and which to leave whole."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree

from tenjit.frontends.torch import ops  # noqa: F401  (registers the definitions)
from tenjit.frontends.torch.registry import (
    DECOMPOSITIONS,
    DEFINITIONS,
    OF_COMPLEX,
    OVERRIDES,
    overloads,
)

_KEYS = torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd
#: The arguments that the definitions take only with fixed sizes.
_FIXED = {"convolution": (1, 3, 4, 5, 7, 8), "slice.Tensor": (4,), "slice_scatter": (5,)}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Torch's own, for the ops that have no definition. One that only renames its op to a
    primitive would make the error name what the user never wrote."""
    rules: dict[Any, Callable[..., Any]] = decomposition_table
    table = {
        op: rule
        for op, rule in rules.items()
        if op not in DEFINITIONS and op not in OF_COMPLEX
        if op.namespace == "aten" and not op._schema.is_mutable and not _is_primitive(op._opname)
    }
    fixing = {next(overloads(name)): partial(_fix, places) for name, places in _FIXED.items()}
    return table | fixing | DECOMPOSITIONS


def _fix(places: tuple[int, ...], *args: Any, **_: Any) -> Any:
    """Have Dynamo guard on these arguments, or on their shapes. The op itself stays."""
    for value in pytree.tree_leaves([args[place] for place in places if place < len(args)]):
        for size in getattr(value, "shape", [value]):
            if isinstance(size, torch.SymInt) and size.node.has_hint():
                int(size)
    return NotImplemented


def _is_primitive(name: str) -> bool:
    name = name.removeprefix("special_").replace("erfinv", "erf_inv")
    return any(hasattr(torch.ops.prims, prefix + name) for prefix in ("", "bessel_"))


@contextlib.contextmanager
def overridden() -> Iterator[None]:
    """While torch traces, it has Python kernels that unroll a recurrent layer over time, or turn
    resampling into indexing. No table of decompositions reaches those: they run before autograd."""
    saved = {op: op.py_kernels for op in OVERRIDES}
    try:
        for op, kernel in OVERRIDES.items():
            op.py_kernels = {key: old for key, old in saved[op].items() if key not in _KEYS}
            keys = filter(op.has_kernel_for_dispatch_key, _KEYS[1:])
            op.py_kernels |= dict.fromkeys([_KEYS[0], *keys], kernel) if kernel else {}
            op._dispatch_cache.clear()
        # Or else the tokens that order side effects would be inputs, and None at each call.
        with torch._functorch.config.patch(unlift_effect_tokens=True):
            yield
    finally:
        for op, kernels in saved.items():
            op.py_kernels = kernels
            op._dispatch_cache.clear()
