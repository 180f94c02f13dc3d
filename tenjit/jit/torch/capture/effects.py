"""What a trace did to Python's state: to do again, to drop, or to refuse."""

import operator
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from tenjit.errors import UnsupportedError
from tenjit.jit import trees
from tenjit.jit.numpy.members import assign
from tenjit.jit.torch.capture.captures import Change
from tenjit.jit.torch.capture.results import is_traced


def check_arguments(given: Any, structures: Any, leaves: Sequence[Any], origin: str) -> None:
    after: list[Any] = []
    unchanged = trees.flatten(given, after) == (tuple, None, structures)
    if not (unchanged and all(map(operator.is_, after, leaves))):
        raise UnsupportedError(
            f"{origin} changes a list or dict among its arguments: return the new values, or "
            "update tensors in place with `copy_`"
        )


def of(
    changes: Sequence[Change], captured: Sequence[Any], inputs: Sequence[Any], origin: str
) -> tuple[list[Callable[[], None]], list[Change]]:
    """The steps that make the changes for real, and the changes that replace a captured tensor
    with another like it, and so amount to an update. Call it while the trace is still on."""
    replaced = {id(fake) for fake in captured}
    caches, updates = set(), []
    for change in (change for change in changes if is_traced(change.new)):
        old, new = change.old, change.new
        if not _depends(new, [*inputs, old]):
            # Such as a table that is made on first use. Its owner must still take it for missing.
            caches.add(id(change.owner))
        elif id(old) in replaced and _is_like(new, old):
            updates.append(change)
        else:
            raise UnsupportedError(
                f"{origin} keeps a traced value in {change.name!r}, which outlives the call: "
                "return it, or update a buffer in place with `copy_`"
            )
    plain = (c for c in changes if id(c.owner) not in caches and not is_traced(c.new))
    return [partial(_apply, change) for change in plain], updates


def _is_like(new: Any, old: torch.Tensor) -> bool:
    return isinstance(new, torch.Tensor) and (new.dtype, new.shape) == (old.dtype, old.shape)


def _depends(value: Any, sources: Sequence[Any]) -> bool:
    """Whether `value` was computed from any of the tensors among `sources`, or may have been."""
    leaves = [leaf for leaf in pytree.tree_leaves(value) if is_traced(leaf)]
    if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return True
    pending, seen = _nodes(leaves), set()
    while pending:
        seen.add(node := pending.pop())
        pending += [earlier for earlier in node.all_input_nodes if earlier not in seen]
    return not seen.isdisjoint(_nodes(sources))


def _nodes(values: Sequence[Any]) -> list[torch.fx.Node]:
    tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    tensors = (x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor))
    slots = (proxy_tensor.get_proxy_slot(tensor, tracer, None) for tensor in tensors)
    return [slot.proxy.node for slot in slots if slot]


def _apply(change: Change) -> None:
    owner, key = change.owner, change.key
    if isinstance(owner, list | deque) and key >= len(owner):
        owner.append(change.new)
    else:
        assign(owner, key, change.new)
