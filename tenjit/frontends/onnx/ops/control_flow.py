"""If, Loop and Scan."""

from collections.abc import Sequence
from dataclasses import replace

from tenjit.dialect import Tensor, control, dims
from tenjit.dialect import functions as fn
from tenjit.dialect.dims import MAX_SIZE, Dim
from tenjit.dialect.interpreter import static_value
from tenjit.dialect.types import BOOL
from tenjit.errors import Error, UnsupportedError
from tenjit.frontends.onnx.registry import (
    DimOrTensor,
    Ints,
    OnnxNode,
    OnnxValue,
    Subgraph,
    TensorList,
    expect,
    onnx_op,
    tensors_only,
)

#: A loop that carries a sequence is unrolled, up to this many iterations.
_MAX_UNROLLED = 1024


def _constant_condition(condition: Tensor, node: OnnxNode) -> bool | None:
    """The value of `condition`, if it is the same at every call."""
    value = static_value(condition, node.memo)
    if value is None or value.size != 1 or isinstance(value.item(), dims.Expr):
        return None
    return bool(value.item())


def _flattened(values: Sequence[OnnxValue]) -> list[Tensor]:
    """All the tensors in `values`, including the items of sequences."""
    parts = (value.items if isinstance(value, TensorList) else [value] for value in values)
    return [item for items in parts for item in items if isinstance(item, Tensor)]


def _unflattened(values: Sequence[OnnxValue], tensors: Sequence[Tensor]) -> list[OnnxValue]:
    """The inverse of `_flattened`: the structure of `values`, filled with `tensors`."""
    remaining = iter(tensors)

    def refill(value: OnnxValue) -> OnnxValue:
        if isinstance(value, TensorList):
            return replace(value, items=tuple(next(remaining) for _ in value.items))
        return next(remaining) if isinstance(value, Tensor) else value

    return list(map(refill, values))


@onnx_op("If")
def if_(
    condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph, node: OnnxNode
) -> list[OnnxValue]:
    if (constant := _constant_condition(condition, node)) is not None:
        return then_branch() if constant else else_branch()
    first: list[OnnxValue] = []

    def then() -> list[Tensor]:
        first.extend(then_branch())
        return _flattened(first)

    def otherwise() -> list[Tensor]:
        second = else_branch()
        for a, b in zip(first, second):
            if type(a) is not type(b) or len(_flattened([a])) != len(_flattened([b])):
                raise UnsupportedError("the two branches must give sequences and optionals alike")
        return _flattened(second)

    try:
        return _unflattened(first, control.branch(condition, then, otherwise))
    except Error as error:
        # A branch may be valid only when it is taken, or the two may differ in rank.
        node.request_values([condition], f"{error}; only one branch can be compiled")
        raise


@onnx_op("Loop")
def loop(*inputs: OnnxValue | None, body: Subgraph, node: OnnxNode) -> list[OnnxValue]:
    """A loop that carries only tensors is compiled as a loop. Any other is unrolled."""
    expect(len(inputs) >= 2, "a trip count and a condition, either of which may be omitted")
    trips, condition = (given if isinstance(given, Tensor) else None for given in inputs[:2])
    carries = [value for value in inputs[2:] if value is not None]
    expect(len(body.proto.output) > len(carries), "a body that gives a condition and each carry")
    true = node.graph.constant(True, BOOL).broadcast_to(condition.shape if condition else ())
    # A loop with a trip count and no condition ignores its body's condition.
    uses_condition = condition is not None or trips is None

    def trace_body(
        number: Dim, values: Sequence[OnnxValue]
    ) -> tuple[Tensor | None, list[OnnxValue], list[Tensor]]:
        again, *results = body(node.as_tensor(number), true, *values)
        collected = tensors_only(results[len(carries) :], "the scan outputs")
        [again] = tensors_only([again], "the condition")
        return again if uses_condition else None, results[: len(carries)], collected

    def iteration(number: Dim, values: list[Tensor]) -> control.Iteration:
        again, following, collected = trace_body(number, values)
        return control.Iteration(tensors_only(following, "the carries"), collected, again)

    if all(isinstance(value, Tensor) for value in carries):
        first, count = _flattened(carries), None
        if trips is not None:
            limit = _clamped(node.integer(trips, "the trip count"))
            [count] = node.bind([limit], "too many iterations")
        last, stacked = control.loop(iteration, first, count, condition, node.graph)
        return [*last, *stacked]

    def continues(condition: Tensor | None) -> bool:
        role = "in a loop that carries a sequence or an optional, the condition"
        return condition is None or all(node.constants(condition, role))

    role = "in a loop that carries a sequence or an optional, the trip count"
    max_trips = MAX_SIZE if trips is None else min(node.constants(trips, role), default=0)
    rows: list[list[Tensor]] = []
    while len(rows) < max_trips and continues(condition):
        if len(rows) == _MAX_UNROLLED:
            raise UnsupportedError(f"{role} must be at most {_MAX_UNROLLED}")
        condition, carries, collected = trace_body(len(rows), carries)
        rows.append(collected)
    return [*carries, *(fn.concat([x.unsqueeze(0) for x in column], 0) for column in zip(*rows))]


def _clamped(count: DimOrTensor) -> DimOrTensor:
    """Clamp a trip count to the range of sizes. Exporters write "no limit" as the largest int64."""
    if isinstance(count, Tensor):
        return fn.minimum(fn.maximum(count, 0), MAX_SIZE)
    return min(max(count, 0), MAX_SIZE) if isinstance(count, int) else dims.maximum(count, 0)


def _reversed_if(x: Tensor, backward: int) -> Tensor:
    return x.slice(0, None, None, -1) if backward else x


def _with_same_length(tensors: Sequence[Tensor], what: str) -> list[Tensor]:
    """Require the first axes of `tensors` to be equal, and give them all the same `Dim`."""
    expect(all(x.rank for x in tensors), f"an axis for {what}")
    size = tensors[0].shape[0]
    return [x.with_shape((size, *x.shape[1:]), f"the inputs differ in {what}") for x in tensors]


def _row(x: Tensor, number: Dim) -> Tensor:
    return x.narrow(0, number, 1).squeeze(0)


def _scan(
    body: Subgraph, states: Sequence[Tensor], scanned: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    scanned = _with_same_length(scanned, "the number of steps")

    def step(number: Dim, states: list[Tensor]) -> control.Iteration:
        results = tensors_only(body(*states, *(_row(x, number) for x in scanned)), "the outputs")
        return control.Iteration(results[: len(states)], results[len(states) :])

    return control.loop(step, states, scanned[0].shape[0], graph=scanned[0].graph)


def _one_per_tensor(given: Ints, count: int, name: str) -> Ints:
    """A list attribute of Scan, which is all zeros by default."""
    expect(len(given) in (0, count), f"{count} entries in {name!r}, got {len(given)}")
    return given or [0] * count


@onnx_op("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Tensor]:
    expect(0 < num_scan_inputs <= len(inputs), f"from 1 to {len(inputs)} inputs to scan")
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes = _one_per_tensor(scan_input_axes, len(scanned), "scan_input_axes")
    reversals = _one_per_tensor(scan_input_directions, len(scanned), "scan_input_directions")
    moved = (x.move_axis(axis, 0) for x, axis in zip(scanned, axes))
    last, stacked = _scan(body, states, list(map(_reversed_if, moved, reversals)))
    axes = _one_per_tensor(scan_output_axes, len(stacked), "scan_output_axes")
    reversals = _one_per_tensor(scan_output_directions, len(stacked), "scan_output_directions")
    ordered = map(_reversed_if, stacked, reversals)
    return [*last, *(y.move_axis(0, axis) for y, axis in zip(ordered, axes))]


@onnx_op("Scan")
def batched_scan(
    *inputs: Tensor | None, body: Subgraph, num_scan_inputs: int, directions: Ints = ()
) -> list[Tensor]:
    """Scan in opset 8, which scans each row of a batch to its own length and pads with zeros."""
    expect(0 < num_scan_inputs < len(inputs), f"from 1 to {len(inputs) - 1} inputs to scan")
    given = _with_same_length([x for x in inputs if x is not None], "the batch's size")
    lengths = given.pop(0) if inputs[0] else None
    reversals = _one_per_tensor(directions, num_scan_inputs, "directions")

    def member(number: Dim, _: list[Tensor]) -> control.Iteration:
        rows = [_row(x, number) for x in given]
        states = rows[:-num_scan_inputs]
        scanned = _with_same_length(rows[-num_scan_inputs:], "their length")
        length = longest = scanned[0].shape[0]
        if lengths is not None:
            message = "a sequence's length must be from 0 to that of the input"
            [length] = control.bind_sizes(_row(lengths, number).reshape([1]), message)
            lengths.graph.require_at_most(length, longest, message)
        scanned = list(map(_reversed_if, (x.narrow(0, 0, length) for x in scanned), reversals))
        last, stacked = _scan(body, states, scanned)
        padded = [fn.pad(y, [0] * y.rank, [longest - length] + [0] * (y.rank - 1)) for y in stacked]
        return control.Iteration([], [*last, *padded])

    return control.loop(member, [], given[0].shape[0], graph=given[0].graph)[1]
