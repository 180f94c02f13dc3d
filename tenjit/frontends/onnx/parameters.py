"""Values that the compiler must know, such as axes, in a model that takes them as inputs."""

from collections.abc import Iterable, Mapping

from tenjit.dialect import Tensor
from tenjit.dialect.dims import Variable
from tenjit.errors import ValuesNeeded

#: An input with more elements is data: nobody wants a compilation for each of its values.
LARGEST_PARAMETER = 64


def ask_for_inputs(tensors: Iterable[Tensor], bound: Mapping[Variable, Tensor], why: str) -> None:
    """Raise `ValuesNeeded` if small inputs decide `tensors`. `bound` has the tensor behind each of
    the sizes that the importer bound in mid-run."""
    reached, pending = set(), list(tensors)
    while pending:
        if (current := pending.pop()) not in reached:
            reached.add(current)
            symbols = current.op.variables if current.op else ()
            pending += [*current.operands, *(bound[s] for s in symbols if s in bound)]
    origins = [origin for origin in reached if origin.op is None]
    names = dict(zip(origins[0].graph.inputs, origins[0].graph.input_names)) if origins else {}
    if origins and all(origin in names and _is_small(origin) for origin in origins):
        needed = [name for origin, name in names.items() if origin in reached]
        raise ValuesNeeded(
            f"{why}, which needs the value of {', '.join(map(repr, needed))}", needed
        )


def _is_small(tensor: Tensor) -> bool:
    if isinstance(tensor.size, int):
        return tensor.size <= LARGEST_PARAMETER
    return tensor.rank == 1  # Its length is checked at the call.
