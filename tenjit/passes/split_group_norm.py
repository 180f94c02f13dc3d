"""Computes a group normalisation's mean and variance from those of each channel.

A group normalisation reshapes channels and pixels into one axis, which suits only a channels-first
image. Statistics for each channel suit either layout, and leave the choice to `choose-layouts`.
"""

from tenjit.dialect import Graph, Tensor, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.composites import LayerNorm
from tenjit.dialect.dims import Dim
from tenjit.dialect.types import widened
from tenjit.passes import Pass, rewrite


class SplitGroupNorm(Pass):
    def run(self, graph: Graph) -> None:
        if not any(isinstance(tensor.op, ops.Sliding) for tensor in graph.tensors()):
            return
        results: set[Tensor] = set()

        def split(tensor: Tensor) -> Tensor | None:
            if isinstance(tensor.op, LayerNorm):
                if (image := _image(tensor)) is None:
                    return None
                result = _normalized(image, tensor.shape[1], tensor.op.epsilon)
            else:  # Exporters scale each group before they reshape it back.
                image = next((x.base for x in tensor.operands if x.base in results), None)
                if image is None or image.shape == tensor.shape:
                    return None
                if not _is_reshape(tensor.operands[0], image):
                    return None
                operands = (x.reshape(image.shape) if x.rank else x for x in tensor.operands)
                result = graph.emit(tensor.op, *operands)
            results.add(result)
            return result.reshape(tensor.shape)

        rewrite(graph, split, on=LayerNorm | ops.Elementwise)


def _is_reshape(view: Tensor, of: Tensor) -> bool:
    return view.size == of.size and of.reshape(view.shape).unview() == view.unview()


def _image(norm: Tensor) -> Tensor | None:
    """The input of `norm` as `[batch, channels, *space]`, if `norm` is over groups of channels."""
    assert isinstance(norm.op, LayerNorm)
    (x,), base = norm.operands, norm.operands[0].base
    if norm.op.axes != tuple(range(2, x.rank)) or min(x.rank, base.rank) < 3:
        return None
    for image in base, base.move_axis(-1, 1):
        channels, groups = image.shape[1], x.shape[1]
        fixed = isinstance(channels, int) and isinstance(groups, int) and channels > groups > 0
        divides = fixed and channels % groups == 0
        if divides and image.shape[0] == x.shape[0] and _is_reshape(x, image):
            return image
    return None


def _normalized(image: Tensor, groups: Dim, epsilon: float) -> Tensor:
    def over_group(values: Tensor) -> Tensor:
        grouped = values.reshape((image.shape[0], groups, image.shape[1] // groups))
        return fn.mean(grouped, [2], True).broadcast_to(grouped.shape).reshape(values.shape)

    x, space = image.astype(widened(image.dtype)), range(2, image.rank)
    mean, error, variance = fn.two_pass_moments(x, space)
    shift = mean - over_group(mean) + error
    shift -= over_group(shift)  # The mean over the group has a rounding error too.
    std = fn.sqrt(over_group(variance + shift * shift) + epsilon)
    return ((x - mean) * (1 / std) + (shift - error) / std).astype(image.dtype)
