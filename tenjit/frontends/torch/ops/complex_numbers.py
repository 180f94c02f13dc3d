"""Ops on complex tensors, which are pairs of real ones, and the Fourier transforms.

Most ops need no complex definition: if an op is linear, its real definition applies to each part.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from tenjit.dialect import Tensor, dims, elementwise, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import arithmetic, linalg
from tenjit.frontends.torch.registry import DEFINITIONS, OF_COMPLEX, Ints, Node, aten, overloads
from tenjit.frontends.torch.values import Complex


def _parts(value: Any) -> tuple[Any, Any]:
    if isinstance(value, Complex | complex):
        return value.real, value.imag
    return value, value.like(0).broadcast_to(value.shape) if isinstance(value, Tensor) else 0


def _joined(real: Any, imag: Any) -> Any:
    return Complex(real, imag) if isinstance(real, Tensor) else [*map(Complex, real, imag)]


def _multilinear(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Define an op that is linear in each complex operand, by multiplying out. There is one term
    for each choice of a part, real or imaginary, of every complex operand."""
    count = sum(isinstance(leaf, Complex | complex) for leaf in pytree.tree_leaves(args))
    if not count or not node.example.is_complex():
        raise UnsupportedError("it cannot also convert to or from complex numbers")

    def term(*choice: int) -> Any:
        sides = iter(choice)
        chosen = map_aggregate(
            tuple(args), lambda x: _parts(x)[next(sides)] if isinstance(x, Complex | complex) else x
        )
        value = DEFINITIONS[node.source.target](node, chosen, kwargs)
        return -value if sum(choice) & 2 else value

    choices = list(itertools.product((0, 1), repeat=count))
    terms = ([term(*choice) for choice in choices if sum(choice) % 2 == odd] for odd in (0, 1))
    return _joined(*(reduce(operator.add, some) for some in terms))


def _by_parts(*positions: int) -> Callable[..., Any]:
    """Define an op by running it on the real parts, and again on the imaginary parts. The arguments
    at `positions` are the ones that hold elements. They may be real."""

    def definition(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def side(number: int) -> Any:
            chosen = [
                map_aggregate(value, lambda x: _parts(x)[number]) if n in positions else value
                for n, value in enumerate(args)
            ]
            return DEFINITIONS[node.source.target](node, chosen, kwargs)

        if node.example.dtype == torch.bool:
            return side(0).astype(node.dtype) | side(1).astype(node.dtype)
        return _joined(side(0), side(1)) if node.example.is_complex() else side(0)

    return definition


_RULES = {
    """alias clone contiguous detach detach_ lift_fresh_copy resolve_conj view reshape
    _unsafe_view lift_fresh view_as reshape_as expand_as resolve_neg
    flatten.using_ints unflatten.int permute transpose.int t mT movedim.int unsqueeze squeeze
    squeeze.dim squeeze.dims expand repeat slice.Tensor narrow select.int unbind.int split.Tensor
    split_with_sizes chunk flip roll diagonal unfold index.Tensor index_select gather neg sum
    sum.dim_IntList mean mean.dim cumsum mul.Tensor mul.Scalar matmul mm bmm mv dot
    einsum""": _multilinear,
    "zeros zeros_like new_zeros empty.memory_format empty_like new_empty": _by_parts(),
    "new_empty_strided empty_strided empty_permuted": _by_parts(),
    "_to_copy to.dtype to.dtype_layout to.device type_as cat stack": _by_parts(0),
    "add.Tensor sub.Tensor rsub.Scalar copy": _by_parts(0, 1),
    "slice_scatter select_scatter diagonal_scatter": _by_parts(0, 1),
    "constant_pad_nd index_put": _by_parts(0, 2),
    "pad": _by_parts(0, 3),
    "where.self": _by_parts(1, 2),
}
for _names, _rule in _RULES.items():
    OF_COMPLEX.update(dict.fromkeys(overloads(_names), _rule))


_complex = partial(aten, table=OF_COMPLEX)


@_complex("complex")
def from_parts(real: Tensor, imag: Tensor, *, node: Node) -> Complex:
    return Complex(real.broadcast_to(node.shape), imag.broadcast_to(node.shape))


@_complex("polar")
def polar(length: Tensor, angle: Tensor) -> Complex:
    return Complex(*(length * elementwise(op, angle) for op in (ops.Cos(), ops.Sin())))


_complex("view_as_real")(Complex.interleaved)
_complex("view_as_complex")(Complex.separated)
_complex("real")(lambda z: z.real)
_complex("imag")(lambda z: z.imag)
_complex("abs")(lambda z: arithmetic.hypot(z.real, z.imag))
_complex("angle")(lambda z: elementwise(ops.Atan2(), z.imag, z.real))
_complex("exp")(lambda z: polar(fn.exp(z.real), z.imag))
_complex("conj _conj conj_physical _conj_physical")(lambda z: Complex(z.real, -z.imag))


@_complex("sgn")
def direction(z: Complex) -> Complex:
    length = arithmetic.hypot(z.real, z.imag)
    return z.map(lambda part: fn.where(length.equal(0), 0, part / length))


@_complex("eq.Tensor eq.Scalar")
def equal(x: Complex, y: Any) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    return a.equal(c) & b.equal(d)


@_complex("div.Tensor div.Scalar")
def divide(x: Any, y: Any, *, node: Node) -> Complex:
    a, b, c, d = map(node.tensor, (*_parts(x), *_parts(y)))
    if not isinstance(y, Complex | complex):
        return Complex(a / c, b / c)
    length = arithmetic.hypot(c, d)  # Its square could overflow.
    c, d = c / length, d / length
    return Complex((a * c + b * d) / length, (b * c - a * d) / length)


def _along(x: Tensor, axes: Ints, transform: Callable[[Tensor], Tensor]) -> Tensor:
    for axis in axes:
        x = transform(x.move_axis(axis, -2)).move_axis(-2, axis)
    return x


def _normalized(y: Tensor, sizes: Sequence[Dim], mode: int, inverse: bool) -> Tensor:
    """Scale a transform by `size ** (-mode / 2)`. An inverse has already been divided by `size`."""
    size, power = dims.product(sizes), inverse - mode / 2
    if isinstance(size, int):
        return y * math.pow(size, power) if power else y
    return y * fn.power(y.like(size), y.like(power))


@_complex("_fft_r2c")
def real_transform(x: Tensor, axes: Ints, mode: int, onesided: bool) -> Complex:
    y = _along(x.unsqueeze(-1), axes[-1:], partial(linalg.dft, onesided=onesided))
    y = _along(y, axes[:-1], linalg.dft)
    return Complex.separated(_normalized(y, [x.shape[axis] for axis in axes], mode, False))


@_complex("_fft_c2c")
def transform(z: Complex, axes: Ints, mode: int, forward: bool) -> Complex:
    y = _along(z.interleaved(), axes, lambda rows: linalg.dft(rows, inverse=not forward))
    return Complex.separated(_normalized(y, [y.shape[axis] for axis in axes], mode, not forward))


@_complex("_fft_c2r")
def inverse_to_real(z: Complex, axes: Ints, mode: int, length: Dim) -> Tensor:
    y = z.interleaved().slice(axes[-1], 0, length // 2 + 1)
    y = _along(y, axes[:-1], lambda rows: linalg.dft(rows, inverse=True))
    y = _along(y, axes[-1:], lambda rows: linalg.real_inverse_dft(rows, length)).squeeze(-1)
    return _normalized(y, [y.shape[axis] for axis in axes], mode, True)
