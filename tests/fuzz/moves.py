"""What programs are made of. A *move* is a function that adds a few steps to a draft, `d`."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from tenjit.dialect.types import FLOAT32, FLOATS, HALVES, INTEGERS, NUMBERS, widened
from tests.fuzz import oracle
from tests.fuzz.cases import Block
from tests.fuzz.drafts import REALS, TYPES, Draft, Misfit, Value

#: Each move is listed as often as it should be drawn. Failures shrink toward the first, a no-op.
MOVES = [lambda d: None]
MOST_MOVES = 6


def move(weight):
    def register(function):
        MOVES.extend([function] * weight)
        return function

    return register


@st.composite
def cases(draw, most_moves, **settings):
    d = Draft(draw, **settings)
    choices = MOVES + [with_narrow_weights] * (len(MOVES) // 2 if d.weights else 0)

    @st.composite
    def moves(draw):
        d.draw = draw
        any(d.attempt(d.pick(choices)) for _ in range(3))

    with oracle.quietly():
        d.input(d.shape(d.pick([1, 2, 2, 2, 3, 3, 4, 0])), d.pick(TYPES))
        draw(st.lists(moves(), min_size=2, max_size=most_moves))
        d.draw = draw
        return d.finish()


def _axis(d, x):
    return d.pick(range(x.rank))


def _along(axis, key):
    return "a[" + ":, " * axis + f"{key}]"


def _table(**texts):
    """Pairs of a step's text and its rule, from lists of texts by rule."""
    return [(text, rule) for rule, all in texts.items() for text in all]


def _calls(names, operands="a"):
    return [f"np.{name}({operands})" for name in names.split()]


# Element-wise


_UNARY = _table(
    exact=["-a", "abs(a)", "~a", *_calls("floor ceil rint trunc sqrt isnan isfinite"), "sign(a)"],
    contracted=["a * a", "a**2"],
    ordered=["np.maximum(a, 0)", "np.clip(a, 1, 3)"],
    math=_calls("exp expm1 log log1p tanh sinh cosh arcsinh arccosh arctanh arcsin arccos cbrt"),
    wavy=_calls("sin cos"),
    singular=["np.tan(a)", "a**3", "a**-0.5"],
)
_BINARY = _table(
    exact=["a + b", "a - b", "a + b", "b - a", "a < b", "a >= b"],
    contracted=["a * b", "b * a"],
    divided=["a / b"],
    ordered=_calls("maximum minimum", "a, b"),
    jumpy=["a == b", "a != b", "a % b", "np.fmod(a, b)", "np.logical_and(a, b)"],
    singular=["np.arctan2(a, b)", "np.power(a, b)"],
)
_ON_INTEGERS = _table(exact=["a & b", "a | b", "a ^ b", "a << b", "a >> b", "a // b"])
_LOOSER = {"a + b": "contracted", "a - b": "contracted", "b - a": "contracted", "a / b": "rescaled"}


def _arithmetic(d, text, rule, x, y):
    """Add a binary step. With a constant its rule is looser, as constants may be composed."""
    constant = any(not isinstance(z, Value) or z.is_constant for z in (x, y))
    return d.step(text, _LOOSER.get(text, rule) if constant else rule, x, y)


def _number(d, x):
    return d.pick([2, 1, 0, -1, 3, 7] + [0.5, -0.0, 0.1, -1.7, 1e4, math.inf] * (x.dtype in FLOATS))


@move(10)
def binary(d):
    x = d.value()
    y = d.beside(x, d.pick(TYPES) if d.one_in(6) else None)
    whole = x.dtype not in FLOATS and y.dtype not in FLOATS
    text, rule = d.pick(_BINARY + _ON_INTEGERS * 2 * whole)
    if "power" in text and whole:
        raise Misfit  # NumPy refuses a negative power, even one within an error bound.
    _arithmetic(d, text, rule, x, y)


@move(2)
def in_halves(d):
    """NumPy's ufuncs are traced in float32. The dialect's own ops round by themselves."""
    x = d.cast(d.value(), d.pick(HALVES))
    for _ in range(d.pick([1, 2, 3])):
        y = d.pick([2, 0.5, -1, 3]) if d.one_in(3) else d.beside(x)
        name, rule = d.pick([("add", "exact"), ("sub", "exact"), ("mul", "contracted")])
        loose = not isinstance(y, Value) or x.is_constant or y.is_constant
        x = d.step(f"unwidened({name!r}, a, b)", "contracted" if loose else rule, x, y)


@move(6)
def with_numbers(d):
    x = d.value()
    for _ in range(d.pick([1, 2, 3])):
        choices = _BINARY[:11] + _BINARY[6:9] + _ON_INTEGERS * (x.dtype in INTEGERS)
        x = _arithmetic(d, *d.pick(choices), x, _number(d, x))


@move(5)
def unary(d):
    d.step(*d.pick(_UNARY), d.value())


@move(3)
def select(d):
    x = d.value()
    mask, y = _mask(d, x), _number(d, x) if d.one_in(3) else d.beside(x)
    d.step(d.pick(["np.where(a, b, c)", "np.where(a, c, b)"]), "monotone", mask, x, y)


def _mask(d, x):
    if d.one_in(2):
        return d.beside(x, bool)
    return d.step(d.pick(["a > 0", "a < 2"]), "exact", x)


@move(4)
def convert(d):
    x = d.value()
    if x.dtype in NUMBERS and d.one_in(5):
        alike = [t.name for t in NUMBERS if t.itemsize == x.dtype.itemsize and t.kind != "V"]
        d.step(f"a.copy().view(np.{d.pick(alike)})", "bitcast", x)
    else:
        d.cast(x, d.pick(TYPES[8:]))


@move(1)
def positions(d):
    x = d.array()
    axis = d.pick([-1, 0])
    if math.prod(map(max, (*x.shape[:-1], x.shape[axis]))) > 2 * d.room:
        raise Misfit  # Before NumPy broadcasts a long column to gigabytes.
    places = d.step(f"baked(np.arange(a.shape[{axis}]))", "sized", x)
    _arithmetic(d, *d.pick(_BINARY[:8]), x, d.cast(places, x.dtype))


# Views and copies

_SLICES = ["1:", ":-1", "::2", "::-1", "1::3", "2:7", "-3:", "-2::-2", ":1", "0", "-1", "None"]


@move(5)
def slice_(d):
    x = d.array()
    d.step(_along(_axis(d, x), d.pick(_SLICES)), "viewed", x)


@move(4)
def transpose(d):
    x = d.array(2)
    d.step(f"a.transpose({d.shuffled(range(x.rank)[::-1])})", "viewed", x)


@move(5)
def reshape(d):
    x = d.array()
    sizes, axis = [f"a.shape[{n}]" for n in range(x.rank)], _axis(d, x)
    factors = [n for n in (2, 3, 4, 8, 16) if all(size % n == 0 for size in x.shape[axis])]
    match d.pick(["merge", "regroup", *["split"] * 2 * bool(factors)]):
        case "merge":
            sizes[axis : axis + 2] = [" * ".join(sizes[axis : axis + 2])]
            sizes = sizes if len(sizes) < x.rank else ["-1"]
        case "regroup":
            sizes = d.shuffled(sizes[::-1])
        case "split":
            factor = d.pick(factors)
            sizes[axis : axis + 1] = d.shuffled([f"{sizes[axis]} // {factor}", str(factor)])
    d.step(f"a.reshape({', '.join(sizes)})", "viewed", x)


@move(2)
def spread(d):
    x = d.array()
    axis, count = _axis(d, x), d.pick([2, 3, 8, 17])
    texts = [
        f"np.broadcast_to(a, ({count}, *a.shape))",
        f"np.broadcast_to(a[..., None], (*a.shape, {count}))",
        f"np.lib.stride_tricks.sliding_window_view(a, {min(count, 3)}, {axis})",
        f"np.diagonal(a, {d.pick([0, 1, -2])})",
    ]
    d.step(d.pick(texts), "viewed", x)


@move(3)
def join(d):
    x = d.array()
    axis = _axis(d, x)
    shape = (*x.shape[:axis], d.extent(64), *x.shape[axis + 1 :]) if d.one_in(2) else x.shape
    y = d.shaped(shape, x.dtype, d.one_in(5))
    parts = ", ".join(["b", *(d.pick("ab") for _ in range(d.pick([0, 0, 1, 4]))), "a"])
    function = "stack" if shape == x.shape and d.one_in(3) else "concatenate"
    d.step(f"np.{function}([{parts}], {axis})", "monotone", x, y)


@move(2)
def rearrange(d):
    x = d.array()
    axis, count = _axis(d, x), d.pick([1, 2, 3])
    widths = [
        (count, d.pick([0, 1, 5])) if n == axis or d.one_in(3) else (0, 0) for n in range(x.rank)
    ]
    texts = [
        f"np.pad(a, {widths})",
        f"np.pad(a, {widths}, {d.pick(['edge', 'reflect', 'wrap'])!r})",
        f"np.roll(a, {d.pick([1, -2, 9])}, {axis})",
        f"np.repeat(a, {count + 1}, {axis})",
        f"np.tile(a, {count + 1})",
        f"np.tril(a, {count - 2})",
    ]
    if "tril" in (text := d.pick(texts)) and x.rank == 1 and max(x.shape[0]) ** 2 > 2 * d.room:
        raise Misfit  # Before NumPy makes a square of gigabytes from it.
    d.step(text, "monotone", x)


# Reductions

_REDUCTIONS = _table(
    summed=["sum"] * 4, ordered=["max", "min", "max"], averaged=["mean"], multiplied=["prod"]
)


@move(6)
def reduce(d):
    x = d.array()
    axes = tuple(sorted(d.shuffled(range(x.rank)[::-1])[: d.pick([1, 1, 1, 2, 5])]))
    (name, rule), keeps = d.pick(_REDUCTIONS + _table(decided=["any", "all"])), d.one_in(2)
    y = d.step(f"np.{name}(a, {axes}, keepdims={keeps})", rule, x)
    if keeps and d.one_in(2):
        _arithmetic(d, *d.pick(_BINARY[:11]), x, y)


@move(2)
def scan(d):
    x = d.array()
    choices = _table(
        summed=["cumsum"] * 3,
        ordered=["maximum.accumulate", "minimum.accumulate"],
        multiplied=["cumprod"],
    )
    name, rule = d.pick(choices)
    d.step(f"np.{name}(a, {_axis(d, x)})", rule, x)


@move(3)
def order(d):
    x = d.array()
    axis = _axis(d, x)
    if x.dtype.kind == "V":
        raise Misfit  # ml_dtypes gives NaN no place in the order.
    choices = _table(
        decided=[
            *_calls("argmax argmin", f"a, {axis}"),
            f"np.argsort(a, {axis}, kind='stable')",
            f"least(a, {d.pick([1, 2, 5, 40])})",
        ],
        ordered=[f"np.sort(a, {axis})"],
    )
    d.step(*d.pick(choices), x)


# Indexing and updates


def _indices(d, x, shape, axis):
    """An operand, and the text that makes it indices along `axis` of `x`."""
    size, is_empty = f"a.shape[{axis}]", any(0 in extent for extent in x.shape)
    # A bad index into an empty array may or may not be an error.
    if any(not n and all(extent[call] for extent in shape) for call, n in enumerate(x.shape[axis])):
        raise Misfit
    text = d.pick([f"b % {size}", f"b % {size} - {size}", f"b % {size}" if is_empty else "b"])
    return d.shaped(shape, d.pick(["int64", "int64", "int32"]), d.one_in(4)), text


@move(4)
def gather(d):
    x = d.array()
    axis = _axis(d, x)
    if d.one_in(3):
        shape = (*x.shape[:axis], d.extent(17), *x.shape[axis + 1 :])
        indices, text = _indices(d, x, shape, axis)
        d.step(f"np.take_along_axis(a, {text}, {axis})", "indexed", x, indices)
    else:
        indices, text = _indices(d, x, d.shape(d.pick([1, 1, 2, 0]), 70), axis)
        d.step(f"np.take(a, {text}, {axis})", "indexed", x, indices)


@move(1)
def compress(d):
    x = d.array()
    y = d.step("a[b]", "selected", x, d.shaped(x.shape[: d.pick([1, x.rank])], bool))
    if d.frontend in ("export", "backend"):
        d.values.remove(y)  # PyTorch cannot trace most ops on a size that depends on data.


@move(2)
def scatter(d):
    x = d.array()
    if d.one_in(2):
        x = d.step("a.copy()", "monotone", x)
    count = d.extent(130)
    indices, text = _indices(d, x, (count,), 0)
    updates = d.shaped((count, *x.shape[1:]), x.dtype)
    choices = _table(
        indexed=[f"a[{text}] = c"],
        scattered=[f"np.add.at(a, {text}, c)"] * (x.dtype not in HALVES),
        decided=[f"np.maximum.at(a, {text}, c)"] * (x.dtype not in FLOATS),
    )
    d.update(*d.pick(choices), x, indices, updates)


@move(3)
def update(d):
    x = d.array()
    if d.one_in(4):
        d.update("a[b] = c", "indexed", x, d.shaped(x.shape, bool), _number(d, x))
        return
    part = d.step(_along(_axis(d, x), d.pick(_SLICES)), "viewed", x) if d.one_in(2) else x
    y = _number(d, x) if d.one_in(4) else d.beside(part)
    choices = _table(monotone=["a[...] = b"], contracted=["a += b", "a *= b"])
    text, rule = d.pick(choices)
    if d.weights and text == "a *= b":
        raise Misfit  # A scale of a product would be folded in before its weights are rounded.
    d.update(text, rule, part, y)
    d.values.append(d.values.pop(d.values.index(x)))


# Products


def _affine(d, x, shape):
    """Scales and biases, as BatchNorm has them after a product."""
    for _ in range(d.pick([0, 0, 1, 2, 3])):
        y = d.pick([2, 0.1]) if d.one_in(3) else d.input(shape, x.dtype, constant=True)
        x = _arithmetic(d, *d.pick([*_BINARY[:4], *_BINARY[6:9]]), x, y)


def _weights(d, x, shape):
    """Weights for a product with `x`. Those of a float32 product may be stored as halves."""
    if x.dtype == FLOAT32 and d.one_in(6):
        return d.cast(d.input(shape, d.pick(HALVES), constant=True), x.dtype)
    return d.shaped(shape, x.dtype, d.one_in(2))


@move(4)
def matmul(d):
    x = d.array()
    if x.dtype.kind == "V" or x.dtype.kind == "b":
        x = d.cast(x, "float32")
    depth, columns = x.shape[-1], d.extent(300)
    if math.prod(map(max, (*x.shape, columns))) > 100 * d.room:
        raise Misfit
    batch = x.shape[:-2] if d.one_in(3) else ()
    choices = [("a @ b", (*batch, depth, columns))] * 3
    choices += [("a @ b.mT", (*batch, columns, depth)), ("a @ b", (depth,))]
    choices += [("b @ a", (*batch, columns, x.shape[-2:][0]))]
    text, shape = d.pick(choices)
    w = _weights(d, x, shape)
    if d.weights and (w.is_constant or x.is_constant):
        raise Misfit  # Only `with_narrow_weights` allows for their rounding.
    y = d.step(text, "folded" if w.is_constant or x.is_constant else "summed", x, w)
    if y.dtype in FLOATS:
        _affine(d, y, y.shape[-1:])


def with_narrow_weights(d):
    """A product whose constant matrix the option `weights` rounds."""
    by_blocks = d.weights.startswith("q")
    depth = d.pick([32, 64, 96, 256] + [2, 5, 17, 67] * (not by_blocks))
    columns, scale = d.pick([8, 2, 5, 33, 70]), d.pick([1, 1, 0.1, -0.5])
    text = d.pick(["a @ b", "a @ b.T", "b @ a"])
    batch = () if text == "b @ a" else d.shape(d.pick([1, 0, 2]), 40)
    x = d.shaped((*batch, d.fixed(depth)), "float32")
    shape = (depth, columns) if text == "a @ b" else (columns, depth)
    w = d.input(tuple(map(d.fixed, shape)), "float32", constant=True)
    if x.is_constant:
        raise Misfit
    rule = f"narrowed({d.weights!r}, {scale}, {int(text != 'a @ b')})"
    y = d.step(text if scale == 1 else f"({text}) * {scale}", rule, x, w)
    d.kept += x.name, y.name
    d.values.remove(w)  # A table that is tied to it would be rounded too.


@move(2)
def product_of_bytes(d):
    """A product of bytes: in integers, or dequantized first as in an ONNX model."""
    x = d.cast(d.array(2), d.pick(["uint8", "int8"]))
    if math.prod(map(max, x.shape)) > d.room // 8:
        raise Misfit
    w = d.input((x.shape[-1], d.extent(70)), d.pick(["int8", "uint8"]), constant=True)
    dtype = "int32" if d.weights else d.pick(["int32", "float32"])

    def centred(y):
        return d.step("a - b", "exact", d.cast(y, dtype), d.pick([0, 3, 128]))

    def dequantized(y):
        zero = d.input((), y.dtype, constant=True)
        steps = d.step("a - b", "exact", d.cast(y, dtype), d.cast(zero, dtype))
        result = d.step("a * b", "contracted", steps, 0.1)
        d.as_single_op("dequantize(c, b, d)", y, zero)
        return result

    d.step("a @ b", "folded", *map(centred if dtype == "int32" else dequantized, (x, w)))


@move(1)
def product_by_blocks(d):
    depth, rows, bits = (
        d.pick([32, 64, 96, 256]),
        d.pick([8, 1, 5, 33, 70]),
        d.pick([8, 4, 5, 6, 2]),
    )
    x = d.shaped((*d.shape(d.pick([1, 0, 2]), 40), d.fixed(depth)), "float32")
    w = d.step(f"quantized({rows}, {depth}, {bits})", "sized", x)
    d.step("a @ b.T", "by_blocks", x, w)
    d.values.remove(w)  # Another product with it would not know to allow for the rounding.


def _image(d):
    """A value of the shape `[batch, channels, *space]`, with a fixed number of channels."""
    if d.one_in(2):
        return d.value(
            lambda x: x.rank >= 3 and len(set(x.shape[1])) == 1 and 0 < x.shape[1][0] < 70
        )
    channels = d.fixed(d.pick([1, 3, 4, 8, 16, 20, 32, 64]))
    space = [d.extent(sizes=(5, 8, 3, 13, 19)) for _ in range(d.pick([2, 2, 2, 1]))]
    return d.input((d.extent(2), channels, *space), d.pick([*REALS, "int32"]))


def _sliding(d, x):
    """A window, and its strides, dilations and padding."""
    window = (d.pick([3, 1, 3, 2, 5]),) * (x.rank - 2)
    if d.one_in(2):
        ones, half = (1,) * len(window), tuple(n // 2 for n in window)
        return window, (ones, ones, half, half)
    window = tuple(d.pick([n, n, 1, 4]) for n in window)
    choices = [1, 2, 1, 3], [1, 1, 2], [0, 1, 2], [0, 1, 3]
    return window, tuple(tuple(d.pick(each) for _ in window) for each in choices)


@move(3)
def conv(d):
    x = _image(d)
    if x.dtype not in FLOATS:
        x = d.cast(d.cast(x, d.pick(["uint8", "int8", "int32"])), "int32")
    (window, sliding), channels = _sliding(d, x), x.shape[1][0]
    groups = d.pick([1, 1, 1, channels, math.gcd(channels, 2)])
    filters = groups * d.pick([1, 2] if groups > 2 else [4, 1, 7, 16, 32, 40])
    if math.prod(map(max, x.shape)) * math.prod(window) * filters // groups > 300 * d.room:
        raise Misfit
    _convolve(d, x, filters, window, sliding, groups)


@move(1)
def wide_conv(d):
    """A convolution with enough channels and pixels that Winograd's method pays."""
    window = d.pick([(3, 3), (3, 3), (3, 3), (5, 5), (3, 1), (4, 3), (3,)])
    space = [d.extent(sizes=(12, 8, 7, 15, 18)) for _ in window]
    x = d.input((d.extent(2), d.fixed(d.pick([32, 16, 24, 40])), *space), d.pick(REALS[:-1]))
    ones, padding = (1,) * len(window), tuple(d.pick([n // 2, 0]) for n in window)
    dilations = (2,) * len(window) if d.one_in(8) else ones
    _convolve(d, x, d.pick([32, 16, 40, 64]), window, (ones, dilations, padding, padding), 1)


def _convolve(d, x, filters, window, sliding, groups):
    channels = x.shape[1][0]
    if d.one_in(5):
        x = d.step(f"np.pad(a, {[(0, 0), (0, 0)] + [(1, 2)] * len(window)})", "monotone", x)
    shape = tuple(map(d.fixed, (filters, channels // groups, *window)))
    w = d.input(shape, x.dtype, constant=not (d.weights or d.one_in(3)))
    winograd = (
        widened(x.dtype) == FLOAT32 and groups == 1 and max(window) >= 3 and d.target != "cuda"
    )
    winograd &= d.inputs[-1].elements != "whole"  # Those give exact sums.
    rule = "by_patches" if winograd else "filtered" if w.is_constant else "convolved"
    y = d.step(f"conv(a, b, {sliding}, {groups})", rule, x, w)
    if y.dtype in FLOATS:
        _affine(d, y, tuple(map(d.fixed, (filters, *[1] * len(window)))))


@move(2)
def pool(d):
    x = _image(d)
    (window, sliding), (kind, rule) = (
        _sliding(d, x),
        d.pick([("max", "ordered"), ("sum", "summed")]),
    )
    if x.dtype not in NUMBERS:
        raise Misfit
    d.step(f"pool(a, {kind!r}, {window}, {sliding})", rule, x)


# Patterns that passes recognise, and then compute without rounding their parts


def _softmax(d, x, axis, exponential="math", logarithm=False):
    peak = d.step(f"a.max({axis}, keepdims=True)", "ordered", x)
    shifted = d.step("a - b", "contracted", x, peak)
    weights = d.step("np.exp(a)", exponential, shifted)
    total = d.step(f"a.sum({axis}, keepdims=True)", "summed", weights)
    if logarithm:
        y = d.step("a - b", "contracted", shifted, d.step("np.log(a)", "math", total))
    else:
        y = d.step("a / b", "rescaled", weights, total)
    d.as_single_op(f"{'log_' * logarithm}softmax(c, {axis})", x)
    return y


@move(1)
def softmax(d):
    x = d.real(1)
    _softmax(d, x, d.pick([-1, _axis(d, x)]), logarithm=d.one_in(3))


@move(1)
def norm(d):
    x = given = d.real(1)
    axis = d.pick([-1, _axis(d, x)])
    mean = f"a.mean({axis}, keepdims=True)"
    if is_centred := d.one_in(2):
        x = d.step("a - b", "contracted", x, d.step(mean, "averaged", x))
    variance = d.step(mean, "averaged", d.step("a * a", "contracted", x))
    root = d.step("np.sqrt(a)", "math", d.step("a + b", "contracted", variance, 2**-10))
    d.step("a / b", "rescaled", x, root)
    if axis == -1:
        d.as_single_op(f"{'layer' if is_centred else 'rms'}_norm(c, 2**-10)", given)


@move(1)
def gelu(d):
    x = d.real()

    def times(x, y):
        return d.step("a * b", "contracted", x, y)

    if by_erf := math.prod(map(max, x.shape)) < 3000 and d.one_in(2):
        gate = d.step("erf(a)", "math", times(x, math.sqrt(0.5)))
    else:
        inner = d.step("a + b", "contracted", x, times(times(times(x, x), x), 0.044715))
        gate = d.step("np.tanh(a)", "math", times(inner, math.sqrt(2 / math.pi)))
    times(times(x, 0.5), d.step("a + b", "contracted", gate, 1))
    d.as_single_op(f"gelu(c, {'none' if by_erf else 'tanh'!r})", x)


@move(2)
def attention(d):
    if d.one_in(2):
        q = d.real(2)
    else:
        shape = (d.extent(3), d.extent(70), d.fixed(d.pick([16, 8, 32, 5])))
        q = d.input(shape, d.pick(REALS))
    batch, keys, width = q.shape[:-2], d.extent(sizes=(3, 1, 17, 32, 40, 67, 150, 300)), q.shape[-1]
    if q.dtype.kind == "V" or math.prod(map(max, (*q.shape, keys))) > 20 * d.room:
        raise Misfit
    k = d.shaped((*batch, keys, width), q.dtype)
    v = d.shaped((*batch, keys, d.extent(33) if d.one_in(3) else width), q.dtype)
    if d.weights and (q.is_constant or k.is_constant or v.is_constant):
        raise Misfit
    scale = d.pick([0.125, 0.3])
    scores = d.step("a @ b.mT", "folded", q, k)
    scores = d.step("a * b", "contracted", scores, scale)
    if masking := d.pick([None, "fill", "bias"]):
        if d.one_in(2):
            mask = d.input(scores.shape[d.pick([-1, -2]) :], bool)
        else:
            text = f"np.arange(a.shape[-1]) <= np.arange(a.shape[-2])[:, None] + {d.pick([0, 20])}"
            mask = d.step(f"baked({text})", "sized", scores)
        fill = d.pick([-math.inf, -1e4, float(np.finfo(np.float32).min)])
        if masking == "fill":
            scores = d.step("np.where(a, b, c)", "monotone", mask, scores, fill)
        else:
            bias = d.cast(d.step("np.where(a, 0.0, b)", "monotone", mask, fill), q.dtype)
            scores = d.step("a + b", "hidden", scores, bias)
    d.step("a @ b", "attended", _softmax(d, scores, -1, "weighed"), v)
    if not masking:
        d.as_single_op(f"attention(c, d, b, {scale})", q, k)


# Random numbers


@move(2)
def random_numbers(d):
    x, place = d.real(), 1 + sum(line.count("Place(") for s in d.steps for line in s.lines())
    if d.one_in(2):
        y = d.step(f"uniform(a, Place({place}))", "sized", x)
    else:
        places = [f"Place({place + n})" for n in range(1 + (x.dtype == np.float64))]
        y = d.step(f"normal(a, {', '.join(places)})", "box_muller", x)
    if d.frontend in ("export", "backend"):
        d.kept += (y.name,)  # PyTorch drops an unused draw, and the later ones take its place.


# Control flow


@move(3)
def repeat(d):
    """Move the last steps into a branch or a loop."""
    steps = tuple(d.steps[-d.pick([1, 2, 3, 6]) :])
    if not steps or any(not s.name or getattr(s, "rule", "") == "selected" for s in steps):
        raise Misfit
    # With a carry in place of one of its parts, a pattern no longer equals its single op.
    steps = tuple(
        s if isinstance(s, Block) else replace(s, operands=s.used, single_op="") for s in steps
    )
    inner = {step.name for step in steps}
    if inner & set(d.kept):
        raise Misfit
    (last,) = (x for x in d.values if x.name == steps[-1].name)
    del d.steps[-len(steps) :]
    d.values = [x for x in d.values if x.name not in inner]
    read = {x for step in steps for x in step.operands}
    carry = d.value(lambda x: x.name in read and (x.dtype, x.rank) == (last.dtype, last.rank))
    # A loop makes symbols of the sizes that change, which these steps need to know.
    # It also traces its body again, which would give a random op another place.
    lines = "".join(line for step in steps for line in step.lines())
    rigid = "conv(" in lines or "Place(" in lines
    may_change = carry.shape != last.shape or any(isinstance(step, Block) for step in steps)
    # Each input of an ONNX model may have symbols of its own.
    may_change |= d.frontend == "onnx" and any(len(set(sizes)) > 1 for sizes in carry.shape)
    if d.one_in(2) or (rigid and may_change):
        text, x = d.pick(["a.any()", "a.all()", "a > 0"]), d.value()
        if text == "a > 0":  # A step of its own, as the order of a sum can change its sign.
            x = d.step("a.sum()", "summed", x)
        if x.is_constant and "Place(" in lines:
            raise Misfit  # A branch that is never taken is not traced.
        count = d.step(text, "decided", x).name
    elif d.one_in(2):
        count = d.step("a % 3", "exact", d.input((), "int64")).name
    else:
        count = d.pick([2, 1, 3])
    d.add(Block(d.new_name(), count, carry.name, steps))
