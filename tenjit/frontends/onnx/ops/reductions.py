"""Reductions and scans: the Reduce ops, ArgMax, ArgMin, CumSum and CumProd."""

from collections.abc import Callable

from tenjit.dialect import Tensor, ops, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.types import FLOAT64, FLOATS, INT64, DType, widened
from tenjit.frontends.decompositions.nn import log_sum_exp
from tenjit.frontends.onnx.registry import Ints, onnx_op

#: A function of a tensor, the axes to reduce, and `keepdims`.
Reducer = Callable[[Tensor, Ints, bool], Tensor]


def _combining(kind: ops.Kind) -> Reducer:
    return lambda x, axes, keep: fn.reduce(x, kind, axes, keep)


_sum = _combining("sum")


def _widely(reducer: Reducer, integers: DType | None = FLOAT64) -> Reducer:
    """Carry out all of `reducer` in float32 or wider, so that only its result is rounded.

    Integers are computed in the type `integers`, or with None in 64 bits.
    """

    def wide(x: Tensor, axes: Ints, keep: bool) -> Tensor:
        exact = x.dtype if x.dtype.itemsize == 8 else INT64
        dtype = widened(x.dtype) if x.dtype in FLOATS else exact if integers is None else integers
        return reducer(x.astype(dtype), axes, keep).astype(x.dtype)

    return wide


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes, keep: _sum(abs(x), axes, keep),
    "ReduceL2": _widely(lambda x, axes, keep: fn.sqrt(_sum(x * x, axes, keep))),
    "ReduceLogSum": _widely(lambda x, axes, keep: fn.log(_sum(x, axes, keep))),
    "ReduceLogSumExp": _widely(log_sum_exp),
    "ReduceMax": _combining("max"),
    "ReduceMean": _widely(fn.mean, None),
    "ReduceMin": _combining("min"),
    "ReduceProd": _combining("prod"),
    "ReduceSum": _sum,
    "ReduceSumSquare": _widely(lambda x, axes, keep: _sum(x * x, axes, keep), None),
}


def _reduction(reducer: Reducer) -> Callable[..., Tensor]:
    def definition(
        x: Tensor, axes: Ints = (), *, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Tensor:
        return reducer(x, axes if axes or noop_with_empty_axes else range(x.rank), keepdims)

    return definition


def _arg_extreme(kind: ops.Kind) -> Callable[..., Tensor]:
    def definition(
        x: Tensor, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Tensor:
        found = fn.arg_extreme(x, kind, axis, select_last_index)
        return found.unsqueeze(axis) if keepdims else found

    return definition


def _cumulative(kind: ops.Kind) -> Callable[..., Tensor]:
    def definition(
        x: Tensor, axis: int, *, exclusive: bool = False, reverse: bool = False
    ) -> Tensor:
        axis = shapes.axis(axis, x.rank)
        step, size = -1 if reverse else 1, x.shape[axis]
        x = x.slice(axis, None, None, step)
        if exclusive:
            before = [int(a == axis) for a in range(x.rank)]
            neutral = ops.Scan(kind, axis).neutral(x.dtype)
            x = fn.pad(x, before, [0] * x.rank, neutral).narrow(axis, 0, size)
        return fn.scan(x, kind, axis).slice(axis, None, None, step)

    return definition


for _op_type, _reducer in _REDUCERS.items():
    onnx_op(_op_type)(_reduction(_reducer))
onnx_op("ArgMax")(_arg_extreme("max"))
onnx_op("ArgMin")(_arg_extreme("min"))
onnx_op("CumSum")(_cumulative("sum"))
onnx_op("CumProd")(_cumulative("prod"))
