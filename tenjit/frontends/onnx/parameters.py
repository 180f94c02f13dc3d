"""Values that the compiler must know, such as axes, in a model that takes them as inputs."""

from tenjit.dialect import Tensor
from tenjit.errors import UnsupportedError, ValuesNeeded

#: An input with more elements is data: nobody wants a compilation for each of its values.
LARGEST_PARAMETER = 64


def unknown_value(tensor: Tensor, role: str) -> UnsupportedError:
    """The error for a `tensor` that has to be known and is not."""
    graph = tensor.graph
    names = dict(zip(graph.inputs, graph.input_names))
    reached, pending = set(), [tensor]
    while pending:
        if (current := pending.pop()) not in reached:
            reached.add(current)
            pending += current.operands
    origins = [origin for origin in reached if origin.op is None]
    if origins and all(origin in names and _is_small(origin) for origin in origins):
        needed = [name for origin, name in names.items() if origin in reached]
        listed = ", ".join(map(repr, needed))
        return ValuesNeeded(f"{role} must be known to compile, and depends on {listed}", needed)
    return UnsupportedError(
        f"{role} depends on run-time data; it must follow from constants, the sizes of inputs, or"
        f" inputs of at most {LARGEST_PARAMETER} elements"
    )


def _is_small(tensor: Tensor) -> bool:
    if isinstance(tensor.size, int):
        return tensor.size <= LARGEST_PARAMETER
    return tensor.rank == 1  # Its length is checked at the call.
