"""Chooses what the forward pass saves for the backward pass, and in which layout.

Eager mode saves each value that a derivative reads. Here a value that element-wise ops make from
others that are saved anyway is computed again: an activation, a norm's result or a dropout mask.
And images are saved channels-last, as the kernels on both sides have them.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tenjit.frontends.torch.from_aot import storage_order, typical
from tenjit.frontends.torch.ops.views import base_of, viewed

aten = torch.ops.aten

#: A value of fewer bytes is not worth computing again.
LEAST_BYTES = 1 << 15
#: A value is computed again from at most so many large tensors, and by at most so many ops.
MAX_SOURCES, MAX_OPS = 2, 32
#: An operand that is so many times smaller than its reader may be saved only for that.
SMALL = 16

_CHEAP = {aten.gelu, aten.silu, aten._to_copy, aten.arange, aten.native_layer_norm}
_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default
#: Keys of a node's metadata.
_IS_IMAGE, IS_REDONE = "tenjit_is_image", "tenjit_is_redone"


def nbytes(node: fx.Node) -> int:
    """The size of a node's tensor, or of the first of several, in the call that was traced."""
    x = node.meta.get("val")
    x = x[0] if x is not None and isinstance(x, tuple | list) and x else x
    if not isinstance(x, torch.Tensor):
        return 0
    sizes: Any = x.shape
    return (
        math.prod(n if isinstance(n, int) else n.node.hint or typical(n) for n in sizes)
        * x.itemsize
    )


def is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def is_view(node: fx.Node) -> bool:
    return viewed(node) is not None


def is_cheap(node: fx.Node) -> bool:
    """Whether a node costs about as much as reading its operands, and is the same each time."""
    op: Any = node.target
    if not isinstance(op, torch._ops.OpOverload) or node.is_impure():
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket in _CHEAP


def save_less(joint: fx.GraphModule, forward_outputs: int, parameters: Sequence[int]) -> None:
    """Have the backward half of `joint` read only what is to be saved. `parameters` are the
    positions of those arguments."""
    graph = joint.graph
    nodes = list(graph.nodes)
    tags = [node.meta.get("partitioner_tag") for node in nodes]
    if "is_forward" not in tags or any("recompute" in node.meta for node in nodes):
        return  # With checkpoints, the user has chosen.
    end = len(tags) - tags[::-1].index("is_forward")
    forward = dict.fromkeys(x for x in nodes[:end] if not x.name.startswith("tangents"))
    readers = [
        x for x, tag in zip(nodes[end:], tags[end:]) if tag == "is_backward" and not is_size(x)
    ]
    read = {base_of(x) for reader in readers for x in reader.all_input_nodes if x in forward}
    results: Any = graph.output_node().args[0]
    returned = {base_of(x) for x in results[:forward_outputs] if isinstance(x, fx.Node)}
    arguments = graph.find_nodes(op="placeholder")
    written = {
        node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)
    }
    steady = {arguments[n] for n in parameters} - written | set(filter(is_size, arguments))
    _mark_images(nodes)
    redone, copies = (
        _worth_redoing(list(forward), read, {*returned, *arguments} - steady),
        dict[fx.Node, fx.Node](),
    )

    def in_backward(node: fx.Node) -> fx.Node:
        if node in copies or node not in forward:
            return copies.get(node, node)
        if node in redone or is_view(node):
            copies[node] = graph.node_copy(node, in_backward)
            copies[node].meta |= {"partitioner_tag": "is_backward", IS_REDONE: True}
        elif is_image(node) and node not in returned:
            with graph.inserting_before(node.next):
                stored = channels_last(node)
            copies[node] = channels_first(stored, reader)
            copies[node].meta[IS_REDONE] = True
        return copies.get(node, node)

    for reader in readers:
        for operand in reader.all_input_nodes:
            with graph.inserting_before(reader):
                reader.replace_input_with(operand, in_backward(operand))
    joint.recompile()


def _worth_redoing(
    forward: list[fx.Node], read: set[fx.Node], exposed: set[fx.Node]
) -> set[fx.Node]:
    """The nodes to compute again where the backward pass needs them. Eager mode saves those in
    `read`. The caller holds those in `exposed`, and may change any that are not saved."""
    #: For each such node, the ops that it takes and the large saved tensors that they read.
    recipes: dict[fx.Node, tuple[set[fx.Node], set[fx.Node]]] = {}
    for node in forward:
        is_part = node.target is operator.getitem and node.args[0] in recipes
        if not (is_part or is_cheap(node)) or node in exposed or nbytes(node) < LEAST_BYTES:
            continue
        steps, sources = {node}, set[fx.Node]()
        for x in map(base_of, node.all_input_nodes):
            if x in recipes:
                steps, sources = steps | recipes[x][0], sources | recipes[x][1]
            elif nbytes(x) * SMALL > nbytes(node) or (x in exposed and x not in read):
                sources.add(x)
        is_gain = node not in read or all(nbytes(x) < SMALL * nbytes(node) for x in sources)
        if is_gain and sources <= read and len(sources) <= MAX_SOURCES and len(steps) <= MAX_OPS:
            recipes[node] = steps, sources
    return set(recipes)


# Layouts


def _mark_images(nodes: list[fx.Node]) -> None:
    """Mark what comes from a convolution and keeps its axes, which `choose-layouts` follows."""
    for node in nodes:
        example = node.meta.get("val")
        for x in node.all_input_nodes:
            before = x.meta.get("val")
            if isinstance(example, torch.Tensor) and isinstance(before, torch.Tensor):
                is_same = node.target in (aten.alias.default, aten.detach.default)
                if example.ndim != before.ndim or (is_view(node) and not is_same):
                    continue
            if node.target in _CONVOLUTIONS or _IS_IMAGE in x.meta:
                node.meta[_IS_IMAGE] = True


def is_image(node: fx.Node) -> bool:
    """Whether tenjit has the tensor channels-last, while torch has it row-major."""
    example = node.meta.get("val")
    if _IS_IMAGE not in node.meta or not isinstance(example, torch.Tensor):
        return False
    is_large = example.ndim > 2 and nbytes(node) >= LEAST_BYTES
    return is_large and storage_order(example) == list(range(example.ndim))


def channels_last(image: fx.Node) -> fx.Node:
    return _permuted(image, [0, *range(2, image.meta["val"].ndim), 1], image)


def channels_first(stored: fx.Node, reader: fx.Node) -> fx.Node:
    """Undo `channels_last`. To tenjit that is a view."""
    last = stored.meta["val"].ndim - 1
    image = _permuted(stored, [0, last, *range(1, last)], reader)
    image.meta[_IS_IMAGE] = True
    return image


def _permuted(node: fx.Node, order: list[int], beside: fx.Node) -> fx.Node:
    """A row-major copy with its axes in `order`, in the same half of the graph as `beside`."""
    row_major = {"memory_format": torch.contiguous_format}
    steps: Any = (aten.permute.default, [order], {}), (aten.clone.default, [], row_major)
    for op, arguments, keywords in steps:
        example = op(node.meta["val"], *arguments, **keywords)
        node = node.graph.call_function(op, (node, *arguments), keywords)
        node.meta.update(val=example, partitioner_tag=beside.meta.get("partitioner_tag"))
    return node
