"""Ops that only rearrange elements, and so are views: Reshape, Transpose, Expand and the like."""

import operator
from functools import reduce
from typing import Literal

from tenjit.dialect import Tensor, dims, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import movement
from tenjit.frontends.onnx.registry import DimOrTensor, Ints, OnnxNode, Sizes, expect, onnx_op


@onnx_op("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: bool = False, node: OnnxNode) -> Tensor:
    target = node.integers(shape, "'shape'")
    if not allowzero:
        expect(0 not in target[x.rank :], f"an axis of {x.type} for each 0 in {target} to copy")
        target = _with_copied_sizes(x, target)
    if -1 not in target and any(isinstance(size, Tensor) for size in target):
        product = reduce(operator.mul, (abs(node.as_tensor(size)) for size in target))
        rest = product.like(x.size) / fn.maximum(product, 1)
        target = [fn.where(n.equal(-1), rest, n) if isinstance(n, Tensor) else n for n in target]
    return x.reshape(node.bind(target, f"cannot reshape {x.type} to a negative size"))


def _with_copied_sizes(x: Tensor, target: list[DimOrTensor]) -> list[DimOrTensor]:
    """Apply Reshape's rule that a size of 0 copies the size of `x` on the same axis.

    The rule also applies to a symbolic size that turns out to be 0 at a call.
    """
    exact, skipped = list(target), []
    for axis, (size, own) in enumerate(zip(target, x.shape)):
        if isinstance(size, Tensor):
            exact[axis] = fn.where(size.equal(0), own, size)
        elif isinstance(size, int):
            exact[axis] = size or own
        elif not (dims.is_nonnegative(size - 1) or _vanishes_with(own, size)):
            exact[axis] = size + own * dims.is_negative(size - 1)
            if _vanishes_with(x.size, size):
                skipped.append((axis, size))
    # In most models a target size is 0 only if `x` is empty. The exact formula would hide that it
    # equals other sizes, so use the plain size, and refuse the calls where that would be wrong.
    # Those are calls where the exact result is empty too: any other is an invalid Reshape.
    fixed = [n for n in exact if not isinstance(n, Tensor) and n != -1]
    fits = dims.is_negative(dims.product(fixed) - 1) if skipped and fixed == exact else 1
    for axis, size in skipped:
        message = f"pin {size} where it is 0 to reshape the empty {x.type} to {target}"
        x.graph.require(x.shape[axis] * dims.is_negative(size - 1) * fits, message)
        exact[axis] = size
    return exact


def _vanishes_with(dim: Dim, factor: Dim) -> bool:
    """Whether `dim` is sure to be 0 where `factor` is."""
    terms = list(dims.terms(factor))
    if len(terms) > 1:
        return dims.exact_quotient(dim, factor) is not None
    return all(
        dims.substitute(dim, {atom: 0}) == 0
        if isinstance(atom, dims.Variable)
        else dims.exact_quotient(dim, atom) is not None
        for atom in terms[0]
    )


@onnx_op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    expect(-x.rank <= axis <= x.rank, f"an axis of {x.type}, got {axis}")
    return x.reshape([dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@onnx_op("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if axes:
        return x.squeeze(*axes)
    if unsure := [n for n in x.shape if dims.variables(n) and not dims.is_nonnegative(n - 2)]:
        problem = f"without axes, the result's rank depends on whether {unsure[0]} is 1"
        raise UnsupportedError(f"{problem}; pin that dimension")
    return x.squeeze(*(axis for axis, size in enumerate(x.shape) if size == 1))


@onnx_op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return x.unsqueeze(*axes)


@onnx_op("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.transpose(range(x.rank)[::-1] if perm is None else perm)


@onnx_op("Expand")
def expand(x: Tensor, shape: Sizes) -> Tensor:
    for size in shape:
        x.graph.require_at_most(0, size, f"cannot expand to {shape}, which has a negative size")
    return x.broadcast_to(shapes.broadcast(x.graph, x.shape, tuple(shape)))


@onnx_op("Tile")
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    expect(len(repeats) == x.rank, f"a count for each axis of {x.type}, got {repeats}")
    return movement.tile(x, repeats)


def _check_image(x: Tensor, blocksize: int) -> None:
    expect(x.rank == 4, f"four axes, got {x.type}")
    expect(blocksize > 0, f"a positive blocksize, got {blocksize}")


@onnx_op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    _check_image(x, blocksize)
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        x = x.reshape([batch, blocksize, blocksize, depth, height, width]).move_axis(3, 1)
    blocks = x.reshape([batch, depth, blocksize, blocksize, height, width])
    shape = [batch, depth, height * blocksize, width * blocksize]
    return blocks.transpose([0, 1, 4, 2, 5, 3]).reshape(shape)


@onnx_op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    _check_image(x, blocksize)
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    message = f"cannot cut {x.type} into blocks of {blocksize}"
    x = x.with_shape([batch, channels, rows * blocksize, columns * blocksize], message)
    blocks = x.reshape([batch, channels, rows, blocksize, columns, blocksize])
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return blocks.transpose(order).reshape([batch, channels * blocksize**2, rows, columns])
