"""Sizes that a model holds in tensors. Each is known while importing, or is bound in mid-run."""

from collections.abc import Sequence
from typing import TypeAlias

from tenjit.dialect import Tensor, control, dims, indexing, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.graph import Graph
from tenjit.dialect.known import Memo, known_value
from tenjit.dialect.types import INT64
from tenjit.frontends.onnx.parameters import unknown_value

#: A size, or else the int64 scalar that will hold it.
Entry: TypeAlias = Dim | Tensor


def entries(tensor: Tensor, role: str, memo: Memo) -> list[Entry]:
    """The elements of an integer tensor. One that comes from data leaves the others known."""
    if (known := known_value(tensor, memo)) is not None:
        return known.ravel().tolist()
    if not isinstance(count := tensor.size, int):
        raise unknown_value(tensor, f"the length of {role}")
    flat, found = tensor.reshape([count]), []
    for number in range(count):
        size = _known_element(flat, (number,), memo)
        found.append(flat.narrow(0, number, 1).reshape(()).astype(INT64) if size is None else size)
    return found


def _known_element(tensor: Tensor, at: indexing.Position, memo: Memo) -> Entry | None:
    base, position = tensor.unview(at)
    if dims.variables(*position):
        return None
    if (known := known_value(base, memo)) is not None:
        return known.item(position)  # type: ignore[arg-type]
    if not isinstance(base.op, ops.Concat):
        return None
    (first, second), axis = base.operands, base.op.axis
    beyond = position[axis] - first.shape[axis]
    if not isinstance(beyond, int):
        return None
    if beyond < 0:
        return _known_element(first, position, memo)
    return _known_element(second, (*position[:axis], beyond, *position[axis + 1 :]), memo)


def as_tensor(graph: Graph, entry: Entry) -> Tensor:
    return entry if isinstance(entry, Tensor) else fn.sizes(graph, [entry]).reshape(())


def bind(given: Sequence[Entry], message: str | None) -> list[Dim]:
    """A negative entry that comes from data fails the call with `message`, if there is one."""
    late = [entry.reshape([1]) for entry in given if isinstance(entry, Tensor)]
    bound: Sequence[Dim] = ()
    if late:
        joined = fn.concat(late, 0)
        bound = control.bind_sizes(joined, message) if message else control.bind_integers(joined)
    symbols = iter(bound)
    return [next(symbols) if isinstance(entry, Tensor) else entry for entry in given]
