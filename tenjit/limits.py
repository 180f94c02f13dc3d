"""The largest programs that tenjit takes on. docs/limits.md explains each."""

from tenjit.errors import UnsupportedError

#: Of an ONNX model, counting those of a subgraph, and those of a function at each call.
NODES = 250_000
#: NumPy calls of a traced function, with its loops unrolled.
TRACED_CALLS = 50_000
#: Past so many of those calls in one loop that could not be rolled, there is a warning.
UNROLLED_CALLS = 2_000
#: Of rolled loops and branches on data within one another, in a traced function.
REGIONS = 40
#: Of subgraphs and function calls within one another. Protobuf itself stops at about 32.
NESTING = 24
#: A body is traced again when it changes a size, so each further loop can double the time.
NESTED_LOOPS = 8
#: Some of NumPy, which folds our constants, has no more.
RANK = 32
#: Of a tensor that an op takes as a list of numbers, such as the sizes of a Split.
LIST_LENGTH = 1 << 14
#: How many elements the folding of constants may add to a model.
FOLDED_ELEMENTS = 1 << 27


def check_rank(rank: int) -> None:
    if rank > RANK:
        raise UnsupportedError(f"a tensor has {rank} axes, and the limit is {RANK}")
