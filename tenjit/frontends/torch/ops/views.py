"""Ops that rearrange elements. A tensor here is a value, so a copy and a view are the same."""

from collections.abc import Sequence

from tenjit.dialect import Tensor, dims, indexing, shapes
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import Dim
from tenjit.errors import UnsupportedError
from tenjit.frontends.decompositions import movement
from tenjit.frontends.decompositions.arithmetic import bitcast
from tenjit.frontends.torch.registry import Dims, Ints, Node, Scalar, aten, fixed


def with_an_axis(x: Tensor) -> Tensor:
    """PyTorch lets a scalar have an axis 0. The tracer takes it off the result again."""
    return x if x.rank else x.unsqueeze(0)


@aten("alias clone contiguous detach detach_ lift_fresh_copy lift_fresh resolve_conj resolve_neg")
@aten("_to_copy to.dtype to.dtype_layout to.device to.other type_as prims::convert_element_type")
def same(x: Tensor) -> Tensor:
    return x


@aten("copy")
def copy(x: Tensor, source: Scalar, *, node: Node) -> Tensor:
    return movement.broadcast_for_assignment(node.tensor(source), x.shape)


@aten("view reshape _unsafe_view view_copy _reshape_alias")
def reshape(x: Tensor, shape: Dims) -> Tensor:
    return x.reshape(shape)


aten("_neg_view")(lambda x: -x)
aten("view_as reshape_as")(lambda x, other: x.reshape(other.shape))
aten("expand_as")(lambda x, other: x.broadcast_to(other.shape))
aten("permute permute_copy")(Tensor.transpose)
aten("t numpy_T")(lambda x: x.transpose(range(x.rank)[::-1]))
aten("mT")(lambda x: x.move_axis(-1, -2) if x.rank else x)
aten("movedim.int")(lambda x, source, place: with_an_axis(x).move_axis(source, place))
aten("repeat tile")(movement.tile)
aten("diagonal diagonal_copy")(movement.diagonal)
aten("unsqueeze")(lambda x, dim: x.unsqueeze(dim))


@aten("view.dtype")
def reinterpret(x: Tensor, *, node: Node) -> Tensor:
    if x.dtype.itemsize != node.dtype.itemsize:
        raise UnsupportedError(f"{x.dtype} and {node.dtype} differ in width")
    return bitcast(x, node.dtype)


@aten("flatten.using_ints")
def flatten(x: Tensor, first: int, last: int) -> Tensor:
    x = with_an_axis(x)
    first, end = shapes.axis(first, x.rank), shapes.axis(last, x.rank) + 1
    return x.reshape([*x.shape[:first], dims.product(x.shape[first:end]), *x.shape[end:]])


@aten("unflatten.int")
def unflatten(x: Tensor, dim: int, sizes: Dims) -> Tensor:
    dim, known = shapes.axis(dim, x.rank), dims.product(size for size in sizes if size != -1)
    sizes = [x.shape[dim] // known if size == -1 else size for size in sizes]
    return x.reshape([*x.shape[:dim], *sizes, *x.shape[dim + 1 :]])


@aten("transpose.int swapaxes swapdims")
def transpose(x: Tensor, a: int, b: int) -> Tensor:
    order = list(range(max(x.rank, 1)))
    order[a], order[b] = order[b], order[a]
    return with_an_axis(x).transpose(order)


@aten("squeeze squeeze.dim squeeze.dims")
def squeeze(x: Tensor, axes: int | Ints | None = None, *, node: Node) -> Tensor:
    """A symbolic axis stays, as it did when PyTorch traced the program."""
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return x.squeeze(*(axis for axis in listed if x.rank and x.shape[axis] == 1))


@aten("expand broadcast_to")
def expand(x: Tensor, shape: Dims) -> Tensor:
    own = (1,) * (len(shape) - x.rank) + x.shape
    return x.broadcast_to([kept if size == -1 else size for kept, size in zip(own, shape)])


@aten("prims::broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Dims, axes: Ints) -> Tensor:
    return x.unsqueeze(*set(range(len(shape))).difference(axes)).broadcast_to(shape)


@aten("repeat_interleave.self_int")
def repeat_each(x: Tensor, count: Dim, dim: int | None, *, output_size: Dim | None) -> Tensor:
    x = x.reshape([x.size]) if dim is None else with_an_axis(x)
    return movement.repeat_each(x, dim or 0, count)


@aten("slice.Tensor slice_copy.Tensor")
def slice_(x: Tensor, dim: int, start: Dim | None, stop: Dim | None, step: Dim) -> Tensor:
    return x.slice(dim, start, stop, *fixed([step], "the step"))


@aten("narrow")
def narrow(x: Tensor, dim: int, start: Dim, length: Dim) -> Tensor:
    message = f"{length} element(s) from {start} on are not within axis {dim} of {x.type}"
    start = shapes.wrap(start, x.shape[dim])
    for small, large in (0, start), (0, length), (start + length, x.shape[dim]):
        x.graph.require_at_most(small, large, message)
    return x.narrow(dim, start, length)


@aten("select.int select_copy.int")
def select(x: Tensor, dim: int, index: Dim) -> Tensor:
    return narrow(x, dim, index, 1).squeeze(dim)


@aten("unbind.int")
def unbind(x: Tensor, dim: int, *, node: Node) -> list[Tensor]:
    count = len(node.source.meta["val"])
    x.graph.require(x.shape[dim] - count, f"axis {dim} of {x.type} must have {count} elements")
    return [select(x, dim, index) for index in range(count)]


@aten("split_with_sizes split_with_sizes_copy split.sizes")
def split_with_sizes(x: Tensor, sizes: Dims, dim: int) -> list[Tensor]:
    return movement.pieces(x, dim, sizes)


@aten("split.Tensor")
def split(x: Tensor, size: Dim, dim: int, *, node: Node) -> list[Tensor]:
    whole = len(node.source.meta["val"]) - 1
    rest = x.shape[dim] - whole * size
    message = f"the program was exported for {whole + 1} parts of axis {dim} of {x.type}"
    x.graph.require_at_most(rest, size, message)
    return split_with_sizes(x, [size] * whole + [rest], dim)


@aten("chunk")
def chunk(x: Tensor, count: int, dim: int, *, node: Node) -> list[Tensor]:
    return split(x, dims.ceildiv(x.shape[dim], count), dim, node=node)


@aten("cat concat concatenate")
def cat(parts: Sequence[Tensor], dim: int, *, node: Node) -> Tensor:
    """An empty vector fits in with any shape."""
    kept = [node.tensor(part) for part in parts if part.shape != (0,)]
    return fn.concat(kept, dim) if kept else parts[0]


@aten("stack")
def stack(parts: Sequence[Tensor], dim: int, *, node: Node) -> Tensor:
    return fn.concat([node.tensor(part).unsqueeze(dim) for part in parts], dim)


@aten("flip")
def flip(x: Tensor, axes: Ints) -> Tensor:
    for axis in axes if x.rank else ():
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@aten("roll")
def roll(x: Tensor, shifts: Dims, axes: Ints) -> Tensor:
    if not axes:
        return roll(x.reshape([x.size]), shifts, [0]).reshape(x.shape)
    index = list(indexing.identity(x.shape))
    for shift, axis in zip(shifts, axes):
        index[axis] = dims.mod(index[axis] - shift, x.shape[axis])
    return x.view(x.shape, index)


@aten("unfold unfold_copy")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    return movement.sliding_windows(x, dim, size, step) if x.rank else x.broadcast_to([size])
