"""How Winograd's method cuts up a convolution, and whether that pays.

The result is cut into *patches* of 4 x 4 pixels, and the window into *pieces* of 3 x 3 taps. Only
two axes are cut so. Along the others, and any with a stride, a patch and a piece are one long.
"""

import math
from dataclasses import dataclass, replace

from tenjit.codegen.cpu.winograd_transforms import POINTS, RESULTS, TAPS
from tenjit.codegen.products import Convolution
from tenjit.codegen.span import Span
from tenjit.dialect import dims
from tenjit.dialect.dims import Dim

#: What a transform costs for each vector at each point, in FMAs.
PIXEL_COST, FILTER_COST, RESULT_COST = 9, 5, 7
#: The products are shallow, and so further from the peak than a direct convolution's.
SLOWER = 1.2


@dataclass(frozen=True)
class Axis:
    """An axis of the result, cut into patches. A patch's pixels are a dilation apart."""

    size: Dim
    window: int
    stride: int
    dilation: int
    before: Dim
    #: The sizes of a patch, of a piece and of their transforms; all 1 if it is not transformed.
    results: int = 1
    taps: int = 1
    points: int = 1

    @property
    def patches(self) -> Dim:
        return dims.ceildiv(self.size, self.results * self.dilation) * self.dilation

    @property
    def pieces(self) -> int:
        return -(-self.window // self.taps)

    def first(self, patch: Dim) -> Dim:
        return patch // self.dilation * self.results * self.dilation + patch % self.dilation

    def pixels(self, patch: Dim) -> Span:
        """Those of the patch's that are inside the result."""
        left = dims.ceildiv(dims.maximum(self.size - self.first(patch), 0), self.dilation)
        return Span(0, dims.minimum(left, self.results), self.results)

    def under(self, patch: Dim, piece: Dim, point: Dim) -> Dim:
        reach = (piece * self.taps + point) * self.dilation
        return self.first(patch) * self.stride + reach - self.before


def cut(product: Convolution) -> list[Axis]:
    op, window = product.op, map(dims.estimate, product.window)
    sizes = product.anchor.shape[1:-1]
    axes = list(map(Axis, sizes, window, op.strides, op.dilations, op.pad_before))
    suited = [n for n, axis in enumerate(axes) if axis.stride == 1 and axis.window >= TAPS]
    for n in suited[-2:]:
        axes[n] = replace(axes[n], results=RESULTS, taps=TAPS, points=POINTS)
    return axes


def patch_count(product: Convolution) -> Dim:
    return dims.product([product.anchor.shape[0], *(axis.patches for axis in cut(product))])


def pays(product: Convolution, lanes: int) -> bool:
    """Whether it takes fewer FMAs, transforms included, than the direct way."""
    axes, channels = cut(product), dims.estimate(product.depth)
    patches = dims.estimate(patch_count(product))
    depth = channels * math.prod(axis.pieces for axis in axes)
    vectors = -(-dims.estimate(product.columns) // lanes)
    transforms = PIXEL_COST * depth // math.gcd(channels, lanes) + RESULT_COST * vectors
    each_point = patches * transforms + (patches + FILTER_COST) * depth * vectors
    direct = dims.estimate(product.rows) * product.taps * channels * vectors
    return SLOWER * math.prod(axis.points for axis in axes) * each_point < direct
