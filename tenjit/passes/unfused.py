"""Why a value goes through memory to its reader. `fuse` notes one wherever it says no."""

from enum import StrEnum

from tenjit.dialect import Tensor, ops


class Unfused(StrEnum):
    TWO_ANCHORS = "the reader needs loops of its own"
    OTHER_ROWS = "the reader reduces over other rows"
    GATHER = "the reader is a gather, which is never part of an epilogue"
    TAKEN = "the reader is already the epilogue of another kernel"
    NOT_ONE_TO_ONE = "an element of the reader is not made from just one of this result"
    UNFINISHED = "no element of a scatter is final before its last update"
    MANY_PARTS = "a concatenation of so many parts would repeat its epilogue too often"
    REDONE = "it is stored anyway, and the reader is a cheap step of the next reduction"
    FROM_MEMORY = "the reader takes its operands from memory"
    TABLE = "the reader gathers from it, at places that the data decides"
    COPY = "it is a copy, made so that it lies in memory as its reader needs it"
    TRANSPOSE = "the reader transposes it, which is faster in a loop of its own"
    TANGLED = "the views in between make an index map that is too costly to follow"
    SHARED = "it is needed elsewhere too, so it is computed once and stored"
    RECOMPUTED = "the reader's kernel would compute its elements too often"
    CYCLE = "the reader also needs a kernel that has to run in between"
    TOO_LARGE = "the kernel already has as many ops as one may"
    OTHER_SEGMENT = "a branch, a loop or a size that depends on the data lies in between"


def misfit(anchor: Tensor, reader: Tensor) -> Unfused:
    """What to call it when `reader` has no place in the epilogue of `anchor`."""
    match anchor.op, reader.op:
        case _, ops.Elementwise():
            return Unfused.NOT_ONE_TO_ONE
        case _, ops.Gather():
            return Unfused.GATHER
        case ops.Reduce(), ops.Reduce():
            return Unfused.OTHER_ROWS
    return Unfused.TWO_ANCHORS
