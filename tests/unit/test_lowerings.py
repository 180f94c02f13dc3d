"""Every op of the dialect has a way to become code, on each target."""

import pytest

from tenjit.compiler.codegen import elementwise
from tenjit.compiler.codegen.cpu import schedules as cpu
from tenjit.compiler.codegen.cuda import schedules as cuda
from tenjit.dialect import ops
from tenjit.dialect.composites import Rowwise
from tenjit.dialect.groups import ANCHORS
from tenjit.dialect.quantized import Dequantize

#: What is emitted by code of its own, and not through a table.
STRUCTURAL = (
    ops.Cast,
    ops.Bitcast,
    ops.Constant,
    ops.Weight,
    ops.Iota,
    ops.Sizes,
    ops.Require,
    ops.Bind,
    ops.Holds,
    ops.Rebind,
    ops.Seed,
    Dequantize,
    ops.View,
    ops.Gather,
    ops.CheckIndex,
)


@pytest.mark.parametrize("schedules", [cpu.SCHEDULES, cuda.SCHEDULES], ids=["cpu", "cuda"])
@pytest.mark.parametrize("op", ops.OPS.values(), ids=list(ops.OPS))
def test_each_op_has_exactly_one_lowering(op, schedules):
    ways = [op in elementwise.BODIES, op in schedules, issubclass(op, Rowwise), op in STRUCTURAL]
    assert sum(ways) == 1
    assert (op in schedules) == (op in ANCHORS)
