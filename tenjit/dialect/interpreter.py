"""The interpreter, which runs a graph with NumPy, and partial evaluation of small tensors.

The interpreter folds constants, and is the oracle that passes and kernels are tested against.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from mlir import ir

from tenjit.dialect import dims, indexing, ops
from tenjit.dialect.composites import Composite, Iterative
from tenjit.dialect.dims import Dim, Expr, Index, Variable
from tenjit.dialect.graph import Graph, Tensor
from tenjit.dialect.module import iteration_of, segments, terminator_of, trip_count
from tenjit.dialect.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    Array,
    DType,
    TensorType,
    as_pairs,
    from_pairs,
)
from tenjit.errors import InputError
from tenjit.limits import FOLDED_ELEMENTS, RANK


def evaluate(op: ops.Op, *arrays: Array) -> Array:
    """The result of one op whose attributes hold no symbols."""
    types = [TensorType(array.shape, array.dtype) for array in arrays]
    if isinstance(op, Composite):
        graph = Graph()
        inputs = [graph.add_input(name, type) for name, type in zip(op.operands, types)]
        graph.set_outputs({"result": op.expand(*inputs)})
        return interpret(graph, arrays)[0]
    with np.errstate(all="ignore"):
        return np.asarray(op.evaluate(*arrays)).astype(op.infer(*types).dtype, copy=False)


def specialize(op: ops.Op, sizes: Mapping[Variable, Dim]) -> ops.Op:
    """`op` with values in place of its symbols."""

    def bind(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(bind, value))
        return dims.substitute(value, sizes) if isinstance(value, Expr) else value

    fields = {f.name: bind(getattr(op, f.name)) for f in dataclasses.fields(op)}
    if isinstance(op, ops.View | ops.Update):
        over = op.shape if isinstance(op, ops.View) else op.extents
        renamed = zip(indexing.identity(over), indexing.identity(bind(over)))
        values = {**sizes, **{old: new for old, new in renamed if isinstance(old, Variable)}}
        fields["index"] = tuple(dims.substitute(entry, values) for entry in op.index)
    return type(op)(**fields)


def interpret(graph: Graph, inputs: Sequence[Array], seed: int = 0) -> list[Array]:
    """The outputs of `graph`, at any stage before code generation."""
    return Interpreter(graph, seed).run(inputs)


class Interpreter:
    def __init__(self, graph: Graph, seed: int = 0) -> None:
        self.graph, self.seed = graph, seed
        self.sizes: dict[Variable, Dim] = {}
        self.values: dict[ir.Value, Any] = {}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        graph, sizes = self.graph, self.sizes
        for name, type, array in zip(graph.input_names, graph.input_types, inputs, strict=True):
            given = zip(type.shape, array.shape)
            expected = [sizes.setdefault(d, n) if isinstance(d, Variable) else d for d, n in given]
            if (array.dtype, array.ndim, [*array.shape]) != (type.dtype, type.rank, expected):
                raise InputError(f"input {name!r} must be {type}")
        for requirement, _ in graph.requirements():
            specialize(requirement, sizes).evaluate()
        inputs = [x if x.dtype == t.dtype else as_pairs(x) for x, t in zip(inputs, graph.inputs)]
        outputs = zip(self._block(graph.body, inputs), graph.output_types)
        return [x if x.ndim == type.rank else from_pairs(x) for x, type in outputs]

    def _block(self, block: ir.Block, arguments: Sequence[Array] = ()) -> list[Any]:
        self._assign(block.arguments, arguments)
        for segment in segments(block):
            # Conditions go first, since an op may stand before the one that makes it valid.
            for operation in sorted(segment.operations, key=lambda op: op.name != "tj.require"):
                self._operation(operation)
            if segment.end != terminator_of(block):
                self._operation(segment.end)
        return [self.values[operand] for operand in segment.end.operands]

    def _assign(self, values: Sequence[ir.Value], arrays: Sequence[Array]) -> None:
        """Set `values` to `arrays`, and the symbols in their types to the arrays' sizes."""
        for value, array in zip(values, arrays):
            self.values[value] = array
            shape = self.graph.codec.decode_type(value.type).shape
            self.sizes.update((d, n) for d, n in zip(shape, array.shape) if isinstance(d, Variable))

    def _operation(self, operation: ir.Operation) -> None:
        operands = [self.values[operand] for operand in operation.operands]
        if operation.regions:
            self._assign(operation.results, self._regions(operation, operands))
        elif (result := self._op(self.graph.codec.decode_op(operation), operands)) is not None:
            self.values[operation.result] = result

    def _regions(self, operation: ir.Operation, operands: list[Any]) -> list[Array]:
        blocks = [region.blocks[0] for region in operation.regions]
        if operation.name != "scf.while":
            return self._block(blocks[0 if all(operands) else 1])
        count: Any = trip_count(self.graph, operation)
        most = None if count is None else dims.substitute(count, self.sizes)
        for iteration in itertools.count() if most is None else range(dims.estimate(most)):
            self.sizes[iteration_of(self.graph, operation)] = iteration
            continues, *operands = self._block(blocks[0], operands)
            if not continues:
                break
            operands = self._block(blocks[1], operands)
        return operands

    def _op(self, op: ops.Op, operands: list[Array]) -> Any:
        match op:
            case ops.Weight():
                return self.graph.weights[op.key]
            case ops.Seed(counted=counted):
                return np.array(1 if counted else self.seed, INT64)
            case ops.Rebind():
                return operands[0]
            case ops.Holds():
                return dims.substitute(op.nonzero, self.sizes) != 0
            case ops.Require():
                return specialize(op, self.sizes).evaluate()
            case ops.Bind():
                if not all(0 <= size <= dims.MAX_SIZE for size in operands[0]):
                    raise InputError(op.message)
                return self.sizes.update(zip(op.symbols, operands[0].tolist()))  # type: ignore[arg-type]
        return evaluate(specialize(op, self.sizes), *operands)


# Static values: partial evaluation of small tensors at compile time
#
# It covers constants, and arithmetic on sizes. Sizes are assumed to be small enough that int32
# holds them and float32 computes on them exactly.

Memo: TypeAlias = dict[Tensor, Array | None]

#: A tensor with more elements is data, and is not evaluated.
SIZE_LIMIT = 1024
#: Of float32's 24 bits, a constant may take this many. The rest are left for the size.
_COEFFICIENT_BITS = 10
#: A longer formula is left to a kernel: multiplying a size by itself doubles it each time.
_MAX_FORMULA_LENGTH = 1 << 14


def static_value(tensor: Tensor, memo: Memo | None = None, large: bool = False) -> Array | None:
    """The value of `tensor`, or None if it depends on the inputs' elements or, unless `large`
    allows that, is large.

    A constant comes as an array of the tensor's type. Integers and bools (0 or 1) that depend on
    sizes come as an object array of `Dim`s. A `memo` is valid until an op in it is erased.
    """
    memo = {} if memo is None else memo
    pending = [tensor]
    while pending:
        current = pending[-1]
        if current in memo:
            pending.pop()
        elif not (_is_evaluable(current) and (large or _is_small(current))):
            memo[current] = current.constant
        elif missing := [operand for operand in current.operands if operand not in memo]:
            pending += missing
        else:
            memo[current] = _compute(current, [memo[operand] for operand in current.operands])
    value = memo[tensor]
    return None if value is None or (value.dtype == object and tensor.dtype in FLOATS) else value


def _is_evaluable(tensor: Tensor) -> bool:
    """Whether `tensor` has a fixed shape, and an op that is cheap enough to compute now."""
    if isinstance(tensor.op, ops.Constant | ops.Weight | ops.Conv | ops.Pool | ops.Gradient | None):
        return False
    if isinstance(tensor.op, Iterative) or dims.variables(*tensor.shape):
        return False
    used = tensor.op.variables
    return isinstance(tensor.op, ops.Sizes) or all(isinstance(v, Index) for v in used)


def _is_small(tensor: Tensor) -> bool:
    reads_all = not isinstance(tensor.op, ops.View | ops.Gather)
    if reads_all and any(dims.estimate(x.size) > FOLDED_ELEMENTS for x in tensor.operands):
        return False
    return dims.estimate(tensor.size) <= SIZE_LIMIT


def _compute(tensor: Tensor, operands: list[Any]) -> Array | None:
    op: Any = tensor.op
    if any(value is None for value in operands):
        return None
    try:
        if isinstance(op, ops.Sizes):
            result = np.array(op.values, object)
        elif all(value.dtype != object for value in operands):
            return evaluate(op, *operands)
        elif any(value.size > SIZE_LIMIT for value in operands):
            return None
        else:
            result = np.array(_symbolic(op, operands, tensor.dtype), object)
    except (_Inexpressible, InputError):  # A bad index is left for the call to report.
        return None
    if any(isinstance(entry, Expr | _Ratio) for entry in result.flat):
        return None if any(map(_is_too_large, result.flat)) else result
    try:
        return result.astype(tensor.dtype)
    except OverflowError:
        return None


def _is_too_large(entry: Any) -> bool:
    """Whether a formula overflows 64 bits, or has too high a degree or too many terms."""
    if isinstance(entry, _Ratio):
        return _is_too_large(entry.top) or _is_too_large(entry.bottom)
    if not isinstance(entry, int | Expr):
        return False
    overflows = any(not -(1 << 63) <= scale < 1 << 63 for scale in dims.terms(entry).values())
    degree = max(map(len, dims.terms(entry)), default=0)
    return overflows or degree > RANK or len(getattr(entry, "key", "")) > _MAX_FORMULA_LENGTH


class _Inexpressible(Exception):
    """The algebra of sizes has no exact formula for this value."""


def _symbolic(op: ops.Op, operands: list[Array], dtype: DType) -> Any:
    """`op` on arrays of which some hold symbolic integers."""
    if dtype not in (BOOL, INT32, INT64, FLOAT32, FLOAT64):
        raise _Inexpressible
    match op:
        case ops.View() | ops.Concat():
            return op.evaluate(*operands)
        case ops.Gather() if operands[1].dtype != object:
            return op.evaluate(*operands)
        case ops.Reduce() if dtype not in FLOATS:
            combine = np.frompyfunc(_ON_SIZES[type(op.combiner)], 2, 1)
            return reduce(lambda x, axis: combine.reduce(x, axis), op.axes[::-1], operands[0])
        case ops.Cast():
            return np.frompyfunc(lambda x: _cast(x, dtype), 1, 1)(*operands)
    rule = (_ON_RATIOS if dtype in FLOATS else _ON_SIZES).get(type(op))
    if rule is None:
        raise _Inexpressible
    entry = _ratio if dtype in FLOATS else _size
    return np.frompyfunc(lambda *xs: rule(*map(entry, xs)), len(operands), 1)(*operands)


def _size(value: Any) -> Dim:
    if isinstance(value, Expr):
        return value
    if isinstance(value, float | _Ratio):
        raise _Inexpressible
    return int(value)


def _quotient(a: Dim, b: Dim) -> Dim:
    """`a / b`, rounded toward zero."""
    if dims.is_nonnegative(b):
        return dims.floordiv(dims.maximum(a, 0), b) - dims.floordiv(dims.maximum(-a, 0), b)
    if dims.is_nonnegative(-b):
        return -_quotient(a, -b)
    raise _Inexpressible


def _remainder(a: Dim, b: Dim) -> Dim:
    if not dims.is_nonnegative(b):
        raise _Inexpressible
    return dims.mod(dims.maximum(a, 0), b) - dims.mod(dims.maximum(-a, 0), b)


def _differs(a: Dim, b: Dim) -> Dim:
    """1 if `a != b`, else 0."""
    return dims.minimum(dims.maximum(a - b, b - a, 0), 1)


def _on_bits(rule: Callable[[Dim, Dim], Dim]) -> Callable[[Dim, Dim], Dim]:
    """`rule`, restricted to operands that are provably 0 or 1."""

    def checked(a: Dim, b: Dim) -> Dim:
        if not all(dims.is_nonnegative(x) and dims.is_nonnegative(1 - x) for x in (a, b)):
            raise _Inexpressible
        return rule(a, b)

    return checked


_ON_SIZES: dict[type[ops.Op], Callable[..., Dim]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Div: _quotient,
    ops.Rem: _remainder,
    ops.Neg: operator.neg,
    ops.Abs: lambda x: dims.maximum(x, -x),
    ops.Min: dims.minimum,
    ops.Max: dims.maximum,
    ops.Copy: lambda x: x,
    ops.Equal: lambda a, b: 1 - _differs(a, b),
    ops.Less: lambda a, b: dims.is_negative(a - b),
    ops.LessEqual: lambda a, b: dims.is_negative(a - b - 1),
    ops.And: _on_bits(dims.minimum),
    ops.Or: _on_bits(dims.maximum),
    ops.Xor: _on_bits(_differs),
    ops.Select: lambda condition, a, b: b + condition * (a - b),
}


@dataclass(frozen=True)
class _Ratio:
    """A float that was computed from sizes: `top / bottom`, with `bottom` positive."""

    top: Dim
    bottom: int = 1

    def exact(self) -> _Ratio:
        """This ratio, if a float holds it exactly. If not, only its floor and ceiling are right."""
        if self.bottom.bit_count() != 1:
            raise _Inexpressible
        return self


def _ratio(value: Any) -> _Ratio:
    if isinstance(value, _Ratio):
        return value
    if not np.isfinite(value):
        raise _Inexpressible
    top, bottom = Fraction(value).as_integer_ratio()
    if max(abs(top) // (top & -top or 1), bottom).bit_length() > _COEFFICIENT_BITS:
        raise _Inexpressible
    return _Ratio(top, bottom)


def _add(a: _Ratio, b: _Ratio) -> _Ratio:
    return _Ratio(a.exact().top * b.bottom + b.exact().top * a.bottom, a.bottom * b.bottom)


def _divide(a: _Ratio, b: _Ratio) -> _Ratio:
    if not isinstance(b.top, int) or b.top == 0:
        raise _Inexpressible
    sign = 1 if b.top > 0 else -1
    return _Ratio(a.exact().top * b.exact().bottom * sign, a.bottom * abs(b.top))


_ON_RATIOS: dict[type[ops.Op], Callable[..., _Ratio]] = {
    ops.Add: _add,
    ops.Sub: lambda a, b: _add(a, _Ratio(-b.top, b.bottom)),
    ops.Mul: lambda a, b: _Ratio(a.exact().top * b.exact().top, a.bottom * b.bottom),
    ops.Div: _divide,
    ops.Neg: lambda x: _Ratio(-x.top, x.bottom),
    ops.Floor: lambda x: _Ratio(x.top // x.bottom),
}


def _cast(value: Any, dtype: DType) -> Any:
    if isinstance(value, float):
        return value if dtype in FLOATS else _cast(_ratio(value), dtype)
    ratio = value if isinstance(value, _Ratio) else _Ratio(_size(value))
    if dtype in FLOATS:
        return ratio if isinstance(ratio.top, Expr) else ratio.top / ratio.bottom
    return _differs(ratio.top, 0) if dtype == BOOL else _quotient(ratio.top, ratio.bottom)
