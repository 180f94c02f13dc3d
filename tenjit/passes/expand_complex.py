"""Replaces each complex tensor by two real ones, its real and its imaginary part.

So no later pass and no kernel knows complex numbers, and a vector holds parts of one kind. Only the
function's inputs and outputs keep their parts side by side, along a new last axis.
"""

from collections.abc import Sequence
from typing import Any

from mlir import ir

from tenjit.dialect import Graph, Tensor, TensorType, complex_math, control, ops
from tenjit.dialect import functions as fn
from tenjit.dialect.complex_math import Parts
from tenjit.dialect.dims import Dim
from tenjit.dialect.module import CONTROL_FLOW
from tenjit.dialect.types import BOOL, COMPLEXES, real_dtype
from tenjit.passes import Pass, rewrite
from tenjit.passes.dce import Dce

#: The ops that only add or move elements, and so act on each part by itself.
_BY_PARTS = (
    *(ops.Add, ops.Sub, ops.Neg, ops.Round, ops.Select, ops.Copy, ops.Reduce, ops.Scan),
    *(ops.View, ops.Gather, ops.Concat, ops.Scatter, ops.Update, ops.Rebind),
)


class ExpandComplex(Pass):
    def run(self, graph: Graph) -> None:
        if graph.codec.has_complex:
            rewrite(graph, _product_as_loop, on=ops.Reduce | ops.Scan)
            _Expansion(graph).run()
            Dce().run(graph)


def _product_as_loop(tensor: Tensor) -> Tensor | None:
    """A product of complex factors, which no reduction of one part can compute."""
    op, (x,) = tensor.op, tensor.operands
    assert isinstance(op, ops.Reduce | ops.Scan)
    if op.kind != "prod" or x.dtype not in COMPLEXES:
        return None
    axes = op.axes if isinstance(op, ops.Reduce) else (op.axis,)

    def iteration(k: Dim, carries: list[Tensor]) -> control.Iteration:
        factor = x.narrow(axis, k, 1).squeeze(axis)
        product = fn.where(fn.sizes(x.graph, [k]).squeeze(0).equal(0), factor, carries[0] * factor)
        return control.Iteration([product], [product] if isinstance(op, ops.Scan) else [])

    for axis in reversed(axes):
        ones = fn.full(x.graph, x.shape[:axis] + x.shape[axis + 1 :], 1, x.dtype)
        (x,), stacked = control.loop(iteration, [ones], x.shape[axis])
    return stacked[0].move_axis(0, axis).with_shape(tensor.shape, "") if stacked else x


class _Expansion:
    """Builds the real ops beside the complex ones, which are all erased at the end."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.parts: dict[ir.Value, Parts] = {}
        self.dead: list[ir.Operation] = []
        #: The blocks that have new arguments, and how many old ones they have before those.
        self.old_arguments: list[tuple[ir.Block, int]] = []

    def run(self) -> None:
        graph, names = self.graph, self.graph.input_names
        for role, tensors in ("inputs", graph.inputs), ("outputs", graph.outputs):
            if numbers := tuple(n for n, x in enumerate(tensors) if x.dtype in COMPLEXES):
                graph.function.attributes[f"tj.complex_{role}"] = graph.codec.encode(numbers)
        self._inputs()
        self._block(graph.body)
        with graph.before(graph.terminator):
            for number, output in enumerate(graph.outputs):
                if output.dtype in COMPLEXES:
                    graph.terminator.operands[number] = fn.side_by_side(
                        *self.parts[output.value]
                    ).value
        for operation in reversed(self.dead):
            if operation.name == "tj.weight":
                graph.erase(Tensor(graph, operation.result))
            else:
                operation.erase()
        for block, count in self.old_arguments:
            for number in reversed(range(count)):
                block.erase_argument(number)
        graph.known.clear()
        graph.name_inputs(names)

    def _inputs(self) -> None:
        graph, inputs = self.graph, self.graph.inputs
        self.old_arguments.append((graph.body, len(inputs)))
        for old in inputs:
            if old.dtype not in COMPLEXES:
                old.value.replace_all_uses_with(graph.add_argument(graph.body, old.type).value)
                continue
            pairs = graph.add_argument(
                graph.body, TensorType((*old.shape, 2), real_dtype(old.dtype))
            )
            with graph.before(graph.body.operations[0].operation):
                self.parts[old.value] = Parts(*(pairs.narrow(-1, n, 1).squeeze(-1) for n in (0, 1)))

    def _block(self, block: ir.Block) -> None:
        for operation in [op.operation for op in block.operations][:-1]:
            if operation.name in CONTROL_FLOW:
                self._control_flow(operation)
            elif any(map(_is_complex, (*operation.operands, *operation.results))):
                self._op(Tensor(self.graph, operation.result))

    def _op(self, tensor: Tensor) -> None:
        operands = [self.parts.get(x.value, x) for x in tensor.operands]
        with self.graph.before(tensor.operation):
            new = _expand(tensor, operands)
            if isinstance(new, Parts):
                self.parts[tensor.value] = Parts(*(x.broadcast_to(tensor.shape) for x in new))
            else:
                tensor.value.replace_all_uses_with(new.broadcast_to(tensor.shape).value)
        self.dead.append(tensor.operation)

    # In a branch or a loop, a complex operand, argument or result becomes two in a row.

    def _control_flow(self, old: ir.Operation) -> None:
        new = self._rebuilt(old)
        self._connect(old.results, new.results)
        self.dead.append(old)
        for source, region in zip(old.regions, new.regions):
            source.blocks[0].append_to(region)
            block = region.blocks[0]
            arguments = list(block.arguments)
            added = [block.add_argument(type, old.location) for type in self._types(arguments)]
            self._connect(arguments, added)
            self.old_arguments.append((block, len(arguments)))
            self._block(block)
            self._rebuilt(terminator := block.operations[len(block.operations) - 1].operation)
            terminator.erase()

    def _rebuilt(self, old: ir.Operation) -> ir.Operation:
        """A copy of an `scf` op without its blocks, on the parts of its operands."""
        operands: list[ir.Value] = []
        for value in old.operands:
            operands += [x.value for x in self.parts[value]] if value in self.parts else [value]
        attributes = {name: old.attributes[name] for name in old.attributes}
        return ir.Operation.create(
            old.name,
            self._types(old.results),
            operands,
            attributes,
            regions=len(old.regions),
            loc=old.location,
            ip=ir.InsertionPoint(old),
        )

    def _types(self, values: Sequence[ir.Value]) -> list[ir.Type]:
        types = []
        for x in (Tensor(self.graph, value) for value in values):
            part = self.graph.codec.encode_type(TensorType(x.shape, real_dtype(x.dtype)))
            types += [part] * (2 if x.dtype in COMPLEXES else 1)
        return types

    def _connect(self, old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
        remaining = (Tensor(self.graph, value) for value in new)
        for value in old:
            if _is_complex(value):
                self.parts[value] = Parts(next(remaining), next(remaining))
            else:
                value.replace_all_uses_with(next(remaining).value)


def _is_complex(value: ir.Value) -> bool:
    type = value.type
    return isinstance(type, ir.RankedTensorType) and isinstance(type.element_type, ir.ComplexType)


def _expand(tensor: Tensor, operands: list[Any]) -> Parts | Tensor:
    """The real ops for one op. Among its `operands`, the complex ones are `Parts`."""
    op, graph, dtype = tensor.op, tensor.graph, real_dtype(tensor.dtype)
    assert op is not None
    match op, operands:
        case ops.Constant() | ops.Weight(), _:
            array = tensor.constant
            assert array is not None
            return Parts(graph.constant(array.real), graph.constant(array.imag))
        case ops.Complex(), _:
            return Parts(*operands)
        case ops.Real() | ops.Imag(), [z]:
            return z[isinstance(op, ops.Imag)]
        case ops.Cast(), [Tensor() as x]:
            return Parts(x.astype(dtype), graph.constant(0, dtype))
        case ops.Cast(), [z]:
            real, imag = (part.astype(dtype) for part in z)
            return real | imag if dtype == BOOL else Parts(real, imag)
        case ops.Abs(), [z]:
            return fn.hypot(*z)
        case ops.Equal(), [z, w]:
            return z.real.equal(w.real) & z.imag.equal(w.imag)
        case ops.Matmul(), [z, w]:
            return _matmul(z, w)
    if function := complex_math.FUNCTIONS.get(type(op)):
        return function(*operands)
    if not isinstance(op, _BY_PARTS):
        op.check_real(*(x.type for x in (tensor, *tensor.operands)))
    sides = ([x[side] if isinstance(x, Parts) else x for x in operands] for side in (0, 1))
    return Parts(*(graph.emit(op, *side) for side in sides))


def _matmul(z: Parts, w: Parts) -> Parts:
    """Four real products, or two if a factor is real or a vector."""
    if z.imag.scalar == 0:
        return Parts(fn.matmul(z.real, w.real), fn.matmul(z.real, w.imag))
    if w.imag.scalar == 0:
        return Parts(fn.matmul(z.real, w.real), fn.matmul(z.imag, w.real))
    if w.real.shape[-1] == 1 or z.real.shape[-2] == z.real.rank - 1 == 1:
        rows, columns = Parts(*(x.unsqueeze(-1) for x in z)), Parts(*(x.unsqueeze(-3) for x in w))
        return Parts(*(fn.reduce(x, "sum", [-2]) for x in complex_math.multiply(rows, columns)))
    (a, b), (c, d) = z, w
    return Parts(fn.matmul(a, c) - fn.matmul(b, d), fn.matmul(a, d) + fn.matmul(b, c))
