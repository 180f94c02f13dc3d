"""Ops that select elements by value: NonZero, Compress, Unique, TopK and NonMaxSuppression."""

import numpy as np

from tenjit.dialect import Tensor, control, dims, sorting
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import MAX_SIZE, Dim
from tenjit.frontends.onnx.registry import OnnxNode, expect, onnx_op

onnx_op("NonZero")(sorting.nonzero)


@onnx_op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return sorting.compress(x, condition, axis)


@onnx_op("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: bool = True) -> list[Tensor]:
    return list(sorting.unique(x, axis, sorted))


@onnx_op("TopK")
def top_k(
    x: Tensor,
    k: Tensor | int,
    *,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
    node: OnnxNode,
) -> list[Tensor]:
    """The results are always sorted, which `sorted=0` allows too."""
    [count] = [k] if isinstance(k, int) else node.sizes(k.reshape(()), "'k'")
    return list(sorting.top_k(x, count, axis, largest))


def _extents(boxes: Tensor, centred: bool) -> list[tuple[Tensor, Tensor]]:
    """Where the boxes begin and end, along each of the two axes."""
    columns = [boxes.narrow(-1, n, 1).squeeze(-1) for n in range(4)]
    if centred:
        return [(a - b * 0.5, a + b * 0.5) for a, b in zip(columns, columns[2:])]
    return [(fn.minimum(a, b), fn.maximum(a, b)) for a, b in zip(columns, columns[2:])]


def _intersection_over_union(these: Tensor, those: Tensor, centred: bool) -> Tensor:
    """The IoU of two sets of boxes, which is 0 for boxes that do not overlap."""
    first, second = _extents(these, centred), _extents(those, centred)
    height, width = (
        fn.maximum(fn.minimum(a_end, b_end) - fn.maximum(a_start, b_start), 0)
        for (a_start, a_end), (b_start, b_end) in zip(first, second)
    )
    a, b = ((y[1] - y[0]) * (x[1] - x[0]) for y, x in (first, second))
    shared = height * width
    return fn.where(shared > 0, shared / (a + b - shared), 0)


@onnx_op("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: bool = False,
    node: OnnxNode,
) -> Tensor:
    """Each iteration picks the best remaining box, for all classes and images at once."""
    expect(scores.rank == 3, f"scores for each image, class and box, got {scores.type}")
    images, _, count = scores.shape
    boxes = boxes.with_shape([images, count, 4], f"{boxes.type} are no boxes for {scores.type}")
    max_boxes, iou_threshold, score_threshold = (
        given.reshape(()) if given and given.size != 0 else None
        for given in (max_boxes, iou_threshold, score_threshold)
    )
    clamped = max_boxes and fn.minimum(fn.maximum(max_boxes, 0), MAX_SIZE)
    limit = node.integer(clamped, "the limit") if clamped else 0
    iterations = dims.minimum(*node.bind([limit], "too many boxes"), count)
    # A class with no boxes left picks index `count`, an extra box with no area.
    choices = fn.pad(boxes, [0, 0, 0], [0, 1, 0])
    indices, image = fn.positions(scores, 2), fn.iota(node.graph, images).unsqueeze(1)

    def any_of(alive: Tensor) -> Tensor:
        return fn.reduce(alive, "max", range(3))

    def pick(_: Dim, carries: list[Tensor]) -> control.Iteration:
        [alive] = carries
        best = fn.reduce(fn.where(alive, scores, -np.inf), "max", [2], keepdims=True)
        found = fn.reduce(fn.where(alive & scores.equal(best), indices, count), "min", [2])
        chosen = fn.take_nd(choices, [image, found]).unsqueeze(2)
        overlap = _intersection_over_union(chosen, boxes.unsqueeze(1), center_point_box)
        alive &= ~(overlap > (iou_threshold or 0)) & ~indices.equal(found.unsqueeze(2))
        return control.Iteration([alive], [found], any_of(alive))

    alive = scores > score_threshold if score_threshold else ~fn.isnan(scores)
    _, [picked] = control.loop(pick, [alive], iterations, any_of(alive))
    picked = picked.move_axis(0, 2)
    rows = sorting.nonzero(picked < count)
    box = fn.take_nd(picked, [rows.narrow(0, axis, 1) for axis in range(3)])
    return fn.concat([rows.narrow(0, 0, 2), box], 0).transpose([1, 0])
