"""Ops that make a tensor from attributes and sizes: Constant, Shape, Range, OneHot and the like."""

from tenjit.dialect import Tensor, dims, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.dialect.interpreter import static_value
from tenjit.dialect.types import FLOAT32, FLOAT64, FLOATS, INT64, Array, widened
from tenjit.frontends.decompositions.movement import diagonal_offsets
from tenjit.frontends.onnx.files import element_type
from tenjit.frontends.onnx.registry import Floats, Ints, OnnxNode, Sizes, expect, onnx_op


@onnx_op("Constant")
def constant(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    node: OnnxNode,
) -> Tensor:
    options = [(value, None), (value_float, FLOAT32), (value_floats, FLOAT32)]
    options += [(value_int, INT64), (value_ints, INT64)]
    given = [(content, dtype) for content, dtype in options if content is not None]
    expect(len(given) == 1, f"exactly one value, got {len(given)}")
    return node.graph.constant(*given[0])


@onnx_op("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: Array | None = None, node: OnnxNode) -> Tensor:
    if value is None:
        return fn.full(node.graph, shape, 0, FLOAT32)
    expect(value.size == 1, f"a value of one element, got {value.size}")
    return fn.full(node.graph, shape, value.item(), value.dtype)


@onnx_op("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return fn.sizes(x.graph, x.shape[start:end])


@onnx_op("Size")
def size_of(x: Tensor) -> Tensor:
    return fn.sizes(x.graph, [x.size]).reshape(())


@onnx_op("Range")
def range_(
    start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1, node: OnnxNode
) -> Tensor:
    dtype = start.dtype
    start, limit, delta = (x.reshape(()).astype(widened(dtype)) for x in (start, limit, delta))
    step = static_value(delta, node.memo)
    expect(step is None or step.item() != 0, "a delta other than 0")
    count = None if dtype in FLOATS else _exact_length(start, limit, delta, node)
    if count is None:
        if dtype in FLOATS:
            steps = fn.ceil((limit - start).astype(FLOAT64) / delta.astype(FLOAT64)).astype(INT64)
        else:
            span, stride = limit.astype(INT64) - start.astype(INT64), delta.astype(INT64)
            is_forward = fn.sign(span).equal(fn.sign(stride))
            steps = fn.where(is_forward, (span - fn.sign(stride)) / stride + 1, 0)
        length = node.integer(steps, "the length")
        if isinstance(length, Tensor):
            length = fn.where(delta.equal(0), -1, fn.maximum(length, 0))
        [count] = node.bind([length], "a range's delta cannot be 0")
    result = fn.iota(node.graph, dims.maximum(count, 0)).astype(start.dtype)
    result = result if delta.scalar == 1 else result * delta
    return (result if start.scalar == 0 else result + start).astype(dtype)


def _exact_length(start: Tensor, limit: Tensor, delta: Tensor, node: OnnxNode) -> Dim | None:
    """The length of an integer range, which may be negative. None if no `Dim` expresses it."""
    first, last, step = (node.integer(x, "a bound") for x in (start, limit, delta))
    if isinstance(first, Tensor) or isinstance(last, Tensor) or isinstance(step, Tensor):
        return None
    sign = 1 if dims.is_nonnegative(step) else -1
    if not dims.is_nonnegative(step * sign):
        return None
    node.graph.require_at_most(1, step * sign, "a range's delta cannot be 0")
    return dims.ceildiv((last - first) * sign, step * sign)


@onnx_op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    expect(x.rank == 2, f"a matrix, got {x.type}")
    diagonal = diagonal_offsets(x).equal(k)
    return diagonal.astype(x.dtype if dtype is None else element_type(dtype))


@onnx_op("OneHot")
def one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, node: OnnxNode
) -> Tensor:
    [count] = node.sizes(depth.reshape(()).astype(INT64), "'depth'")
    node.graph.require_at_most(1, count, f"expected a positive depth, got {count}")
    axis = shapes.axis(axis, indices.rank + 1)
    hot = indices.astype(INT64).unsqueeze(-1)
    hit = fn.where(hot < 0, hot + count, hot).equal(fn.iota(node.graph, count))
    off, on = (values.reshape([2]).narrow(0, n, 1).reshape(()) for n in range(2))
    return fn.where(hit, on, off).move_axis(-1, axis)
