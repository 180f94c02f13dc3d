"""Writes a case as a PyTorch function.

PyTorch and NumPy differ in places, such as `sign(NaN)` or which results are views. So a program is
drawn only if eager PyTorch gives what the oracle does.
"""

import math
from functools import partialmethod

import numpy as np
import torch

from tenjit.dialect.types import BFLOAT16, FLOATS
from tests.fuzz import oracle
from tests.fuzz.translation import Builder, Inexpressible, Proxy, as_axes, keys_by_axis

_OPERATORS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**", "matmul": "@",
    "floor_divide": "//", "remainder": "%", "left_shift": "<<", "right_shift": ">>",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "equal": "==", "not_equal": "!=",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=",
}  # fmt: skip
_RENAMED = {"rint": "round", "invert": "bitwise_not"}
_GLOBALS = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "nan": math.nan}


def to_tensor(array):
    """A copy, with the same strides if they are positive."""
    array = np.asarray(array)
    bits = array.view(np.int16) if array.dtype == BFLOAT16 else array
    tensor = torch.from_numpy(bits.copy()).view(getattr(torch, array.dtype.name))
    if array.flags.c_contiguous or min(array.strides) <= 0:
        return tensor
    strides = [stride // array.itemsize for stride in array.strides]
    return torch.empty_strided(array.shape, strides, dtype=tensor.dtype).copy_(tensor)


def to_array(tensor):
    is_bfloat16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if is_bfloat16 else tensor.numpy()


def tensors_of(case, call):
    """The arguments of a call. An array that is passed twice is one tensor."""
    arrays = case.arrays(call)
    tensors = {id(array): to_tensor(array) for array in arrays.values()}
    return [tensors[id(arrays[x.name])] for x in case.arguments]


def source_of(case):
    builder = TorchBuilder()
    scope = {name: builder.proxy(name, array) for name, array in case.arrays(0).items()}
    builder.translate(case.steps, scope)
    lines = [*builder.lines, f"return {[scope[name] for name in case.outputs]}"]
    head = f"def program({', '.join(x.name for x in case.arguments)}):"
    return "\n    ".join([head, *lines])


def to_torch(case):
    arrays = case.arrays(0)
    scope = {x.name: to_tensor(arrays[x.name]) for x in case.inputs if x.layout == "constant"}
    exec(source_of(case), scope := scope | _GLOBALS | {"__name__": __name__})
    return scope["program"]


def require_expressible(step, scope):
    """Run the step in eager mode, on copies of its operands."""
    arrays = {name: scope[name].value for name in step.operands if name in scope}
    builder = TorchBuilder()
    proxies = {name: builder.proxy(name, x.copy()) for name, x in arrays.items()}
    builder.translate([step], proxies)
    divides = "//" in step.text or "%" in step.text or "fmod" in step.text
    if divides and not all(scope[name].is_exact for name in arrays):
        raise Inexpressible("an integer that may be 0 would make PyTorch raise")
    tensors = _GLOBALS | {name: to_tensor(array) for name, array in arrays.items()}
    try:
        exec("\n".join(builder.lines), tensors)
    except (RuntimeError, AttributeError, AssertionError) as error:
        raise Inexpressible(error) from None
    got = tensors[str(proxies[step.name or step.operands[0]])]
    if "Place(" not in step.text and oracle.complaint(to_array(got), oracle.evaluate(step, scope)):
        raise Inexpressible("PyTorch differs from NumPy")


def agrees_with_numpy(case):
    """Whether the whole program does in eager mode, where updates may reach other tensors."""
    if all(step.name for step in case.steps):
        return True
    program = to_torch(case)
    for call in case.calls:
        given = tensors_of(case, call)
        try:
            results = [*program(*given), *given]
        except (RuntimeError, UnboundLocalError):  # The second is `+=` on a constant.
            return False
        pairs = zip(map(to_array, results), oracle.expected(case, call))
        if any(oracle.complaint(got, want) for got, (_, want) in pairs):
            return False
    # A constant is a global here, so an update of it would reach the next call.
    constants = [x.name for x in case.inputs if x.layout == "constant"]
    return not any(program.__globals__[name]._version for name in constants)


def _type(dtype):
    return f"torch.{np.dtype(dtype).name}"


def _padding(widths):
    return [n for pair in reversed(list(widths)) for n in pair]


def _subscript(key):
    def spelt(each):
        if isinstance(each, slice):
            return ":".join("" if n is None else str(n) for n in (each.start, each.stop, each.step))
        return "..." if each is ... else repr(each)

    return ", ".join(map(spelt, key if isinstance(key, tuple) else [key]))


class TorchBuilder(Builder):
    """It writes lines of Python, since Dynamo reads a function's bytecode."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def let(self, expression):
        self.lines.append(f"t{len(self.lines)} = {expression}")
        return f"t{len(self.lines) - 1}"

    def call(self, function, *args, **kwargs):
        given = [*map(repr, args), *(f"{name}={x!r}" for name, x in kwargs.items())]
        return self.let(f"{function}({', '.join(given)})")

    def number(self, value):
        return float(value) if value.dtype in FLOATS else value.item()

    def size(self, x, axis):
        return f"{x}.shape[{axis}]"

    def converted(self, x, dtype):
        return x if getattr(x, "is_size", False) else super().converted(x, dtype)

    def tensor(self, x, dtype):
        return x if isinstance(x, Proxy) else self.let(f"torch.full((), {x}, dtype={_type(dtype)})")

    # Element-wise ops

    def ufunc(self, name, *operands):
        if name in _OPERATORS:
            return self.let(f"({operands[0]}) {_OPERATORS[name]} ({operands[1]})")
        dtype = next(x.dtype for x in operands if isinstance(x, Proxy))
        given = ", ".join(str(self.tensor(x, dtype)) for x in operands)
        return self.let(f"torch.{_RENAMED.get(name, name)}({given})")

    def in_place(self, name, x, y, out):
        if x is not out:
            raise Inexpressible("an update in a wider type")
        self.lines.append(f"{x} {_OPERATORS[name]}= {y}")

    def astype(self, x, dtype):
        return self.let(f"{x}.to({_type(dtype)})")

    def view(self, x, dtype):
        return self.let(f"{x}.view({_type(dtype)})")

    def where(self, condition, x, y):
        x, y = self.widened(x), self.widened(y)
        if isinstance(x, Proxy) and not isinstance(y, Proxy) and x.ndim >= condition.ndim:
            return self.let(f"{x}.masked_fill(~{condition}, {y})")
        return self.astype(self.call("torch.where", condition, x, y), self.example.dtype)

    def clip(self, *operands):
        return self.call("torch.clamp", *map(self.widened, operands))

    def uniform(self, x, *places):
        return self.let(f"torch.rand({x}.shape, dtype={x}.dtype)")

    def normal(self, x, *places):
        return self.call("torch.randn_like", x)

    erf = partialmethod(call, "torch.erf")
    arange = partialmethod(call, "torch.arange")

    # Views, copies and updates

    copy = partialmethod(call, "torch.clone")
    transpose = partialmethod(call, "torch.permute")
    broadcast_to = partialmethod(call, "torch.broadcast_to")
    diagonal = partialmethod(call, "torch.diagonal")
    concatenate = partialmethod(call, "torch.cat")
    stack = partialmethod(call, "torch.stack")
    roll = partialmethod(call, "torch.roll")
    repeat = partialmethod(call, "torch.repeat_interleave")
    tril = partialmethod(call, "torch.tril")

    def getitem(self, x, key):
        if not isinstance(key, Proxy):
            for axis, each in keys_by_axis(key, x):
                if isinstance(each, slice) and (each.step or 1) < 0:
                    forward = slice(
                        None if each.start is None else -1 - each.start, None, -each.step
                    )
                    x, key = self.let(f"{x}.flip({axis})"), (*[slice(None)] * axis, forward)
        return self.let(f"{x}[{_subscript(key)}]")

    def setitem(self, x, key, value):
        self.lines.append(f"{x}[{_subscript(key)}] = {self.converted(value, x.dtype)}")

    def add_at(self, x, indices, updates):
        self.lines.append(f"{x}.index_put_([{indices}], {updates}, accumulate=True)")

    def reshape(self, x, *sizes):
        return self.call("torch.reshape", x, sizes)

    def sliding_window_view(self, x, size, axis):
        return self.call(f"{x}.unfold", axis, size, 1)

    def tile(self, x, count):
        return self.call("torch.tile", x, [count])

    def pad(self, x, widths, mode="constant"):
        mode = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
        while len(widths) > 1 and widths[0] == (0, 0):
            widths = widths[1:]
        return self.call("F.pad", x, _padding(widths), mode)

    def take(self, x, indices, axis):
        if not indices.ndim:  # As a subscript it would become a Python number.
            return self.let(f"{x}.index_select({axis}, {indices}).squeeze({axis})")
        return self.getitem(x, (*[slice(None)] * axis, indices))

    def take_along_axis(self, x, indices, axis):
        return self.call("torch.gather", x, axis, indices)

    # Reductions

    def _reduce(self, function, x, axis=None, keepdims=False):
        return self.call(function, self.widened(x), as_axes(axis, x), keepdim=keepdims)

    sum = partialmethod(_reduce, "torch.sum")
    mean = partialmethod(_reduce, "torch.mean")
    max = partialmethod(_reduce, "torch.amax")
    min = partialmethod(_reduce, "torch.amin")
    any = partialmethod(_reduce, "torch.any")
    all = partialmethod(_reduce, "torch.all")
    argmax = partialmethod(call, "torch.argmax")
    argmin = partialmethod(call, "torch.argmin")
    cumsum = partialmethod(call, "torch.cumsum")
    cumprod = partialmethod(call, "torch.cumprod")

    def prod(self, x, axes, keepdims):
        return self.call("torch.prod", self.widened(x), *axes, keepdim=keepdims)

    def maximum_accumulate(self, x, axis):
        return self.let(f"torch.cummax({x}, {axis}).values")

    def minimum_accumulate(self, x, axis):
        return self.let(f"torch.cummin({x}, {axis}).values")

    def sort(self, x, axis):
        return self.let(f"torch.sort({x}, {axis}).values")

    def argsort(self, x, axis, kind):
        return self.call("torch.argsort", x, dim=axis, stable=True)

    def _padded(self, x, sliding, fill):
        """`x` with the padding that PyTorch's ops cannot add, and the rest of it."""
        _, _, before, after = sliding
        if before == after:
            return x, before
        return self.call("F.pad", x, _padding(zip(before, after)), value=fill), 0

    def conv(self, x, w, sliding, groups):
        (padded, padding), rank = self._padded(x, sliding, 0), x.ndim - 2
        return self.let(
            f"F.conv{rank}d({padded}, {w}, None, *{sliding[0], padding, sliding[1], groups})"
        )

    def pool(self, x, kind, window, sliding):
        padded, padding = self._padded(x, sliding, -math.inf if kind == "max" else 0)
        function, given = f"pool{len(window)}d", f"{padded}, {window}, {sliding[0]}, {padding}"
        if kind == "max":
            return self.let(f"F.max_{function}({given}, {sliding[1]})")
        if set(sliding[1]) != {1}:
            raise Inexpressible("a dilated sum")
        return self.let(f"F.avg_{function}({given}, divisor_override=1)")

    # Ops that stand for several steps

    softmax = partialmethod(call, "torch.softmax")
    log_softmax = partialmethod(call, "torch.log_softmax")

    def layer_norm(self, x, epsilon):
        return self.let(f"F.layer_norm({x}, {x}.shape[-1:], eps={epsilon})")

    def rms_norm(self, x, epsilon):
        return self.let(f"F.rms_norm({x}, {x}.shape[-1:], eps={epsilon})")

    def gelu(self, x, approximate):
        return self.call("F.gelu", x, approximate=approximate)

    def attention(self, q, k, v, scale):
        return self.call("F.scaled_dot_product_attention", q, k, v, scale=scale)
