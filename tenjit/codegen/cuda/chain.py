"""Runs several device functions in one launch, where all but the first have hardly any blocks.

Between two products of a decoder lie a few kernels of one block each, which cost less than their
launches. In a *chain*, every block runs its part of the first function, the *head*, and then counts
itself done. The block that finishes last runs the blocks of the other functions, one after another.
No block waits for another, so they need not all fit on the GPU at once.

For each function in turn, a chain takes its number of blocks and then its own parameters.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from mlir import ir

from tenjit.codegen import builder as b
from tenjit.codegen.builder import Pointer, Value
from tenjit.codegen.cuda import DeviceFunction, mark_as_kernel, nvvm
from tenjit.codegen.cuda.loop import THREADS
from tenjit.dialect.types import INT32, INT64

#: The most blocks of a head, which all count on one word, and of each function after it.
HEAD_BLOCKS, TAIL_BLOCKS = 2048, 2
#: The word that counts finished blocks, from the start of the fault record. It is 0 between chains.
COUNTER = 3


def chain(program: b.Program, name: str, functions: Sequence[DeviceFunction]) -> DeviceFunction:
    """Define the chain of `functions`. Launch it with as many blocks as the first has."""

    def run(*parameters: Any) -> None:
        mark_as_kernel(b.current.get().scopes[0].owner, THREADS, all_registers=False)
        rest = iter(parameters)
        (blocks, *own), *later = ([*islice(rest, 1 + len(f.parameters))] for f in functions)
        _inline(functions[0], own, nvvm.special_register("ctaid"))
        flag = nvvm.shared_memory(program).to(INT64)
        with b.when(_finishes_last(own[0] + COUNTER, blocks, flag)):
            for function, (blocks, *own) in zip(functions[1:], later):
                with b.loop(0, b.variable(blocks)) as iteration:
                    _inline(function, own, b.number(iteration.index))

    types = tuple(type for function in functions for type in (None, *function.parameters))
    program.define(name, types, run, exported=True, returns=False)
    shared_bytes = max(INT64.itemsize, *(function.shared_bytes for function in functions))
    return DeviceFunction(name, functions[0].blocks, THREADS, shared_bytes, types)


def _finishes_last(counter: Pointer, blocks: Value, flag: Pointer) -> Value:
    """Whether this block is the last to get here. If so, it sees what all the others have written.

    A barrier must come before. The fences then cover every thread of the block.
    """
    with b.when(nvvm.special_register("tid").eq(0)):
        nvvm.fence()
        is_last = (nvvm.atomic_increment(counter) + 1).eq(blocks)
        nvvm.fence()
        flag[0] = is_last.astype(INT64)
        with b.when(is_last):
            counter[0] = 0
    nvvm.barrier()
    answer = flag[0].ne(0)
    nvvm.barrier()  # The next function may overwrite the flag.
    return answer


def _inline(function: DeviceFunction, arguments: Sequence[Pointer | Value], block: Value) -> None:
    """Emit a copy of the function's body for the block of that number, and then a barrier."""
    assert function.operation is not None
    copy = function.operation.clone(ir.InsertionPoint(function.operation)).operation
    body, number, end = copy.regions[0].blocks[0], block.astype(INT32), nvvm.barrier()
    for parameter, argument in zip(body.arguments, arguments, strict=True):
        parameter.replace_all_uses_with(argument.ssa)
    for operation in [each.operation for each in body.operations][:-1]:
        if operation.name == "nvvm.read.ptx.sreg.ctaid.x":
            operation.result.replace_all_uses_with(number.ssa)
        elif operation.name == "llvm.alloca":  # Only those in the entry block become registers.
            first = b.current.get().scopes[0].block.operations[0]
            operation.operands[0].owner.move_before(first)
            operation.move_before(first)
        else:
            operation.move_before(end)
    copy.erase()
