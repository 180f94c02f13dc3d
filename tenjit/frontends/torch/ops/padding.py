"""Padding. A negative amount crops."""

from tenjit.dialect import Tensor, dims
from tenjit.frontends.decompositions import movement
from tenjit.frontends.torch.registry import Dims, Node, Scalar, aten
from tenjit.frontends.torch.vjp import pull_back

_PADDINGS: dict[str, movement.PadMode] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


@aten("pad")
def pad(x: Tensor, amounts: Dims, mode: str, value: Scalar | None, *, node: Node) -> Tensor:
    """`amounts` starts with the last axis."""
    axes, before, after = range(-1, -1 - len(amounts) // 2, -1), amounts[::2], amounts[1::2]
    if mode in ("reflect", "replicate"):  # These crop after they have padded.
        grown = [[dims.maximum(amount, 0) for amount in side] for side in (before, after)]
        x = movement.pad(x, axes, grown[0], grown[1], _PADDINGS[mode])
        cut = [[dims.minimum(amount, 0) for amount in side] for side in (before, after)]
        return movement.pad(x, axes, cut[0], cut[1])
    return movement.pad(x, axes, before, after, _PADDINGS[mode], node.tensor(value or 0))


@aten("constant_pad_nd")
def constant_pad(x: Tensor, amounts: Dims, value: Scalar, *, node: Node) -> Tensor:
    return pad(x, amounts, "constant", value, node=node)


@aten("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(x: Tensor, amounts: Dims, *, node: Node) -> Tensor:
    return pad(x, amounts, "reflect", 0, node=node)


@aten("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(x: Tensor, amounts: Dims, *, node: Node) -> Tensor:
    return pad(x, amounts, "replicate", 0, node=node)


@aten("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def replication_pad_backward(g: Tensor, x: Tensor, amounts: Dims, *, node: Node) -> Tensor:
    return pull_back(lambda x: replication_pad(x, amounts, node=node), x, g)


@aten("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward")
def reflection_pad_backward(g: Tensor, x: Tensor, amounts: Dims, *, node: Node) -> Tensor:
    return pull_back(lambda x: reflection_pad(x, amounts, node=node), x, g)
