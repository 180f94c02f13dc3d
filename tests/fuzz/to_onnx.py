"""Writes a case as an ONNX model. Sizes are computed by `Shape` nodes, as exporters write them."""

import itertools
from functools import cache, partialmethod

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tenjit.dialect.types import FLOATS
from tests.fuzz.translation import Builder, Inexpressible, Proxy, as_axes, keys_by_axis

OPSET = 23
_ALIKE = "add floor ceil sqrt exp log tanh sinh cosh sin cos tan sign less equal greater"
_UFUNCS = {name: name.title() for name in _ALIKE.split()} | {
    **{f"arc{name}": f"A{name}" for name in ("sinh", "cosh", "tanh", "sin", "cos")},
    "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow", "matmul": "MatMul",
    "negative": "Neg", "absolute": "Abs", "rint": "Round", "isnan": "IsNaN",
    "maximum": "Max", "minimum": "Min", "logical_and": "And",
    "greater_equal": "GreaterOrEqual", "less_equal": "LessOrEqual",
}  # fmt: skip
_LOGIC = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}
_element_type = helper.np_dtype_to_tensor_dtype


def to_onnx(case):
    builder, arrays, scope = OnnxBuilder(), case.arrays(0), {}
    for x in case.inputs:
        name = builder.constant(arrays[x.name]) if x.layout == "constant" else x.name
        scope[x.name] = builder.proxy(name, arrays[x.name])
    builder.translate(case.steps, scope)
    inputs = [
        helper.make_tensor_value_info(
            x.name,
            _element_type(np.dtype(x.dtype)),
            [x.symbols.get(axis, size) for axis, size in enumerate(x.shapes[0])],
        )
        for x in case.arguments
    ]
    graph = builder.graph(inputs, [scope[name] for name in case.outputs])
    graph.initializer.extend(builder.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def require_expressible(step, scope):
    if not step.name:  # To try it would change the values in `scope`.
        raise Inexpressible("an update in place")
    builder = OnnxBuilder()
    builder.translate([step], {name: builder.proxy(name, x.value) for name, x in scope.items()})


@cache
def _takes(op, place, dtype):
    """Whether the standard lets the input at `place` have this type."""
    schema = onnx.defs.get_schema(op, OPSET)
    name = onnx.TensorProto.DataType.Name(_element_type(dtype)).lower()
    return f"tensor({name})" in schema.inputs[min(place, len(schema.inputs) - 1)].types


def _info(name, x):
    return helper.make_tensor_value_info(name, _element_type(x.dtype), [None] * x.ndim)


class OnnxBuilder(Builder):
    def __init__(self):
        super().__init__()
        self.nodes, self.initializers = [], []
        self.names = (f"t{number}" for number in itertools.count())

    def node(self, op, *inputs, outputs=1, **attributes):
        """An input is a proxy, a name, or integers. Returns the name of the last output."""
        for place, x in enumerate(inputs):
            if isinstance(x, Proxy) and not _takes(op, place, x.dtype):
                raise Inexpressible(f"{op} of {x.dtype}")
        given = [x if isinstance(x, Proxy | str) else self.constant(np.int64(x)) for x in inputs]
        made = list(itertools.islice(self.names, outputs))
        self.nodes.append(helper.make_node(op, list(map(str, given)), made, **attributes))
        return made[-1]

    def graph(self, inputs, results):
        outputs = [_info(self.node("Identity", x), x) for x in results]
        return helper.make_graph(self.nodes, next(self.names), inputs, outputs)

    def constant(self, array):
        self.initializers.append(numpy_helper.from_array(np.asarray(array), next(self.names)))
        return self.initializers[-1].name

    def number(self, value):
        return self.proxy(self.constant(value), value)

    def size(self, x, axis):
        return self.node("Gather", self.node("Shape", x), axis)

    def sizes(self, sizes):
        return self.node("Concat", *(self.node("Unsqueeze", n, [0]) for n in sizes), axis=0)

    # Element-wise ops

    def ufunc(self, name, x, *rest):
        match name:
            case _ if name in _UFUNCS:
                return self.node(_UFUNCS[name], x, *rest)
            case _ if name in _LOGIC:
                return self.node("Bitwise" * (x.dtype != bool) + _LOGIC[name], x, *rest)
            case "not_equal":
                return self.node("Not", self.node("Equal", x, *rest))
            case "isfinite":
                return self.node(
                    "Not", self.node("Or", self.node("IsNaN", x), self.node("IsInf", x))
                )
            case "fmod" | "remainder" if name == "fmod" or x.dtype not in FLOATS:
                return self.node("Mod", x, *rest, fmod=int(name == "fmod"))
            case "floor_divide" if x.is_size or x.dtype.kind == "u":
                return self.node("Div", x, *rest)
            case "left_shift" | "right_shift":
                return self.node("BitShift", x, *rest, direction=name.split("_")[0].upper())
        raise Inexpressible(name)

    def astype(self, x, dtype):
        return self.node("Cast", x, to=_element_type(np.dtype(dtype)))

    def where(self, condition, x, y):
        return self.node("Where", condition, self.widened(x), self.widened(y))

    def clip(self, *operands):
        return self.node("Clip", *map(self.widened, operands))

    def erf(self, x):
        return self.node("Erf", x)

    def arange(self, count):
        return self.node("Range", 0, count, 1)

    def uniform(self, x, *places):
        return self.node("RandomUniformLike", x)

    def normal(self, x, *places):
        return self.node("RandomNormalLike", x)

    # Views and copies

    def copy(self, x):
        return self.node("Identity", x)

    def getitem(self, x, key):
        if isinstance(key, Proxy):
            if key.ndim == 1:
                return self.node("Compress", x, key, axis=0)
            return self.node("GatherND", x, self.node("Transpose", self.node("NonZero", key)))
        for axis, each in keys_by_axis(key, x):
            if each is None:
                x = self.node("Unsqueeze", x, [axis])
            elif isinstance(each, int):
                x = self.node("Gather", x, each, axis=axis)
            elif (each.step or 1) < 0 and each.start is not None:
                raise Inexpressible("ONNX clamps a start before the first element differently")
            else:
                first, last = (0, 2**63 - 1) if (each.step or 1) > 0 else (-1, -(2**63))
                ends = [each.start or first], [last if each.stop is None else each.stop]
                x = self.node("Slice", x, *ends, [axis], [each.step or 1])
        return str(x)

    def transpose(self, x, order):
        return self.node("Transpose", x, perm=order)

    def reshape(self, x, *sizes):
        return self.node("Reshape", x, self.sizes(sizes), allowzero=1)

    def broadcast_to(self, x, sizes):
        return self.node("Expand", x, self.sizes(sizes))

    def concatenate(self, parts, axis=0):
        return self.node("Concat", *map(self.widened, parts), axis=axis)

    def stack(self, parts, axis):
        return self.node("Concat", *(self.node("Unsqueeze", x, [axis]) for x in parts), axis=axis)

    def pad(self, x, widths, mode="constant"):
        return self.node("Pad", x, np.transpose(widths).ravel(), mode=mode)

    def tile(self, x, count):
        return self.node("Tile", x, [1] * (x.ndim - 1) + [count])

    def tril(self, x, diagonal):
        if x.ndim < 2:
            raise Inexpressible("Trilu of a vector")
        return self.node("Trilu", x, diagonal, upper=0)

    def take(self, x, indices, axis):
        return self.node("Gather", x, indices, axis=axis)

    def take_along_axis(self, x, indices, axis):
        """NumPy broadcasts the other axes, whose sizes a loop may change. ONNX does not."""

        def expanded(y, other):
            sizes = self.node("ScatterElements", self.node("Shape", other), [axis], [1])
            return self.node("Expand", y, sizes)

        return self.node("GatherElements", expanded(x, indices), expanded(indices, x), axis=axis)

    # Reductions

    def _reduce(self, op, x, axis=None, keepdims=False):
        return self.node(op, self.widened(x), as_axes(axis, x), keepdims=keepdims)

    sum = partialmethod(_reduce, "ReduceSum")
    mean = partialmethod(_reduce, "ReduceMean")
    prod = partialmethod(_reduce, "ReduceProd")
    max = any = partialmethod(_reduce, "ReduceMax")
    min = all = partialmethod(_reduce, "ReduceMin")

    def cumsum(self, x, axis):
        return self.node("CumSum", self.widened(x), axis)

    def argmax(self, x, axis):
        return self.node("ArgMax", x, axis=axis, keepdims=0)

    def argmin(self, x, axis):
        return self.node("ArgMin", x, axis=axis, keepdims=0)

    def least(self, x, count):
        return self.node("TopK", x, [count], largest=0, outputs=2)

    def argsort(self, x, axis, kind):
        count = self.node("Shape", x, start=axis, end=axis + 1)
        return self.node("TopK", x, count, axis=axis, largest=0, outputs=2)

    def sort(self, x, axis):
        self.argsort(x, axis, "stable")
        return self.nodes[-1].output[0]

    def _window(self, op, inputs, sliding, **attributes):
        strides, dilations, before, after = sliding
        pads = [*before, *after]
        return self.node(op, *inputs, strides=strides, dilations=dilations, pads=pads, **attributes)

    def conv(self, x, w, sliding, groups):
        return self._window("Conv", [x, w], sliding, group=groups)

    def pool(self, x, kind, window, sliding):
        if kind != "max":
            raise Inexpressible("a pool that sums")
        return self._window("MaxPool", [x], sliding, kernel_shape=window)

    # Ops that stand for several steps

    def softmax(self, x, axis):
        return self.node("Softmax", x, axis=axis)

    def log_softmax(self, x, axis):
        return self.node("LogSoftmax", x, axis=axis)

    def _norm(self, op, x, epsilon):
        return self.node(op, x, self.number(np.ones(1, x.dtype)[0]), epsilon=epsilon)

    layer_norm = partialmethod(_norm, "LayerNormalization")
    rms_norm = partialmethod(_norm, "RMSNormalization")

    def gelu(self, x, approximate):
        return self.node("Gelu", x, approximate=approximate)

    def dequantize(self, x, scale, zero):
        return self.node("DequantizeLinear", x, self.number(np.float32(scale)), zero)

    # Control flow

    def block(self, block, scope):
        count, carry, outer = scope.get(block.count, block.count), scope[block.carry], self.nodes
        is_branch = getattr(count, "dtype", None) == bool  # noqa: E721
        self.nodes, inner = [], dict(scope)
        if not is_branch:
            inner[block.carry] = self.proxy(next(self.names), carry.example)
        self.translate(block.steps, inner)
        result = inner[block.steps[-1].name]
        if is_branch:
            taken, self.nodes = self.graph([], [result]), []
            skipped, self.nodes = self.graph([], [carry]), outer
            name = self.node("If", count, then_branch=taken, else_branch=skipped)
        else:
            number, going = (self.proxy(next(self.names), x) for x in (np.int64(0), np.True_))
            inputs = [_info(x.name, x) for x in (number, going, inner[block.carry])]
            body, self.nodes = self.graph(inputs, [going, result]), outer
            name = self.node("Loop", count, "", carry, body=body)
        return self.proxy(name, self.example_of(block, scope))
